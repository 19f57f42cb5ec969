"""Shard 0 leads the saving and restoring of checkpoints, and lists and deletes them."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from google.protobuf.message import Message
from xxhash import xxh3_64_hexdigest

from embedshard.checkpoints.calls import check_checkpoint_name
from embedshard.errors import Conflict, Error, InvalidArgument, NotFound, StorageError, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard.wire.endpoint import Endpoint
from embedshard_server.durability.checkpoint_folder import CheckpointFolder, summary
from embedshard_server.durability.saves import Saves
from embedshard_server.durability.state import ShardState, meanwhile_error
from embedshard_server.logs import event
from embedshard_server.rpc import restore_plan
from embedshard_server.rpc.catalog import Catalog
from embedshard_server.rpc.checkpoint_parts import do_part, probe_name
from embedshard_server.rpc.crew import Crew
from embedshard_server.rpc.guard import caller
from embedshard_server.rpc.jobs import RunningJob, check_job_id

_TURN_PATIENCE = 0.2  # then the caller asks again, so that no deletion happens after it has given up


class Checkpoints:
    def __init__(
        self,
        state: ShardState,
        catalog: Catalog,
        peers: Sequence[Endpoint],
        folder: CheckpointFolder,
        *,
        probe: bool,
    ) -> None:
        self._probe = probe  # whether to see before each save that all shards have the same folder
        self._state, self._catalog, self._peers, self._folder = state, catalog, peers, folder
        self._saves = Saves(state.folder, folder)
        self._lock = threading.Lock()  # one save, restore or deletion at a time
        self._extra_lock = threading.Lock()
        self._extras: deque[tuple[str, str, str]] = deque(maxlen=1024)  # the latest pieces written

    def listed(self, request: pb.ListCheckpointsRequest) -> pb.Checkpoints:
        name = check_checkpoint_name(request.name) if request.HasField("name") else None
        return pb.Checkpoints(checkpoints=self._folder.listed(name))

    def delete(self, request: pb.DeleteCheckpointsRequest) -> pb.Checkpoints:
        if not self._lock.acquire(timeout=_TURN_PATIENCE):
            awaited = "".join(f", which is waiting for {name}" for name in self._catalog.waits.names()[:1])
            raise Unavailable(f"a checkpoint is being saved, restored or deleted{awaited}")

        def log(name: str) -> None:
            _log("checkpoint_deleted", name, f"deleted checkpoint {name!r}")

        try:
            self._saves.sweep()
            if request.keep_last:
                lineages = {
                    table.spec.name: table.lineage for table in self._catalog.visible() if not table.words
                }
                opened = {name: lineages.get(name, 0) for name in request.opened}
                deleted = self._folder.prune(request.keep_last, opened, self._state.journal.store_id, log)
            else:
                deleted = self._folder.delete(check_checkpoint_name(request.name), log)
        finally:
            self._lock.release()
        return pb.Checkpoints(checkpoints=deleted)

    def write_extra(self, piece: pb.ExtraPiece) -> pb.ExtraPiece:
        """A call whose connection broke may go on after its repeat has returned, and must then leave the file alone."""
        name, path = check_checkpoint_name(piece.name), _extra_path(piece.id, piece.index)
        written = pb.ExtraPiece(index=piece.index, bytes=len(piece.data), xxh3=xxh3_64_hexdigest(piece.data))
        with self._extra_lock:
            if (key := (name, path, written.xxh3)) in self._extras:
                return written
            if not piece.index:
                self._folder.check_free(name, overwrite=piece.overwrite)
            try:
                self._folder.write(name, path, piece.data, written.xxh3)
                self._folder.sync(name, piece.id)  # a save that is tried again does not send it again
            except Error:
                self._folder.abandon(name, piece.id, keep_extra=False)
                raise
            self._extras.append(key)
        return written

    def read_extra(self, piece: pb.ExtraPiece) -> pb.ExtraPiece:
        manifest = self._manifest(piece.name, piece.id)
        if piece.index >= len(manifest.extra):
            raise NotFound(f"checkpoint {piece.name!r} has only {len(manifest.extra)} extra pieces")
        return pb.ExtraPiece(data=bytes(self._folder.read(piece.name, manifest.extra[piece.index])))

    def work(self, request: pb.JobRequest, running: RunningJob) -> Message:
        self._catalog.catch_up(request.catalog_version)
        if request.HasField("part"):
            return do_part(self._state, self._folder, request, running.begin)
        if self._state.store.shard:
            raise InvalidArgument("only shard 0 saves and restores checkpoints")
        if request.HasField("restore"):
            running.begin()
        with self._lock:
            saving, started = request.HasField("save"), time.monotonic()
            kind, name = ("checkpoint", request.save.name) if saving else ("restore", request.restore.name)
            try:
                running.check()
                result = self._save(request, running) if saving else self._restore(request, running)
            except Error as error:
                _log(f"{kind}_failed", name[:300], f"{kind} {name!r:.300} failed: {error}")
                raise
            seconds = round(time.monotonic() - started, 3)
            _log(kind, name, f"{kind} {name!r} took {seconds} s", seconds=seconds)
            return result

    def _save(self, request: pb.JobRequest, running: RunningJob) -> pb.Checkpoint:
        folder, job = self._folder, request.save
        name = check_checkpoint_name(job.name)
        with suppress(StorageError):
            if earlier := folder.saved(name, request.id):  # an earlier attempt got that far
                running.report(committed=True)
                folder.sync(name)  # but perhaps no further
                return summary(earlier)
        manifest = stored.Manifest(name=name, id=request.id)
        for piece in job.extra:
            manifest.extra.add(path=_extra_path(request.id, piece.index), bytes=piece.bytes, xxh3=piece.xxh3)
        self._saves.sweep()
        try:
            folder.check_free(name, overwrite=job.overwrite)
            crew = self._begin_save(job, manifest)
            running.begin()
            manifest.parts.extend(stored.Part.FromString(result) for result in crew.results())
            manifest.created = datetime.now(UTC).isoformat(timespec="microseconds")
            folder.finish(manifest, overwrite=job.overwrite, commit=running.commit)
        except Exception as error:
            # The client sends its extra bytes only once, however many attempts it makes.
            final = isinstance(error, Error) and not isinstance(error, Unavailable)
            folder.abandon(name, request.id, keep_extra=not final)
            raise
        self._saves.note(manifest, finished=True)
        return summary(manifest)

    def _begin_save(self, job: pb.SaveJob, manifest: stored.Manifest) -> Crew:
        catalog = self._catalog
        with catalog.changing:  # until every shard has begun, so that all save the same tables
            chosen = [table for name in dict.fromkeys(job.tables) for table in catalog.get(name).tables]
            manifest.tables.extend(chosen or catalog.visible())
            saved = {table.spec.name for table in manifest.tables}
            manifest.own_tables.extend(sorted(saved.intersection(job.tables or job.opened)))
            base = self._saves.choose_base(manifest) if job.incremental else None
            self._saves.note(manifest, finished=False)
            parts = {shard: _save_part(manifest, base, shard) for shard in range(len(self._peers))}
            if not self._probe:
                return self._crew(parts, catalog.version)
            for part in parts.values():
                part.save.probed = True
            self._folder.publish(stored.File(), probe_name(manifest.id))
            try:
                return self._crew(parts, catalog.version)
            finally:
                with suppress(StorageError):
                    self._folder.remove(probe_name(manifest.id))

    def _restore(self, request: pb.JobRequest, running: RunningJob) -> pb.Catalog:
        catalog, job, shards = self._catalog, request.restore, len(self._peers)
        # Half of it tells the client's job. The rest is new, as the log may still need an earlier attempt's files.
        source = request.id[:16] + secrets.token_hex(8)
        with catalog.changing:
            if any(table.source.job.startswith(source[:16]) for table in catalog.visible()):
                running.report(committed=True)  # by an earlier attempt
                return catalog.commit([], [], None, self._load_elsewhere)
        manifest = self._manifest(job.name, job.checkpoint_id)
        others = {} if job.tables else self._harmless_others(manifest)
        tables = restore_plan.tables_to_restore(
            manifest, [*(job.tables or manifest.own_tables), *others], source
        )
        chain = self._folder.whole_chain(manifest, {table.source.table_id for table in tables})
        if not tables:
            return pb.Catalog(version=catalog.version)
        with catalog.changing:
            catalog.numbered(tables)
        with catalog.restoring(source):
            unwritten = [table.id for found in others.values() for table in found]
            stages = (
                restore_plan.stage_part(tables, chain, shard, shards, unwritten) for shard in range(shards)
            )
            parts = {shard: stored.PartJob(job=source, stage=stage) for shard, stage in enumerate(stages)}
            self._crew(parts, catalog.version).results(running.check)
            with catalog.changing:
                if changed := [name for name, found in others.items() if catalog.named(name) != found]:
                    raise meanwhile_error(changed[0])
                names = {table.spec.name for table in tables}
                replaced = [table for table in catalog.visible() if table.spec.name in names]
                catalog.numbered(tables)
                running.commit()
                return catalog.commit(tables, replaced, None, self._load_elsewhere, restoring="")

    def _harmless_others(self, manifest: stored.Manifest) -> dict[str, list[pb.Table]]:
        """By name, the tables to restore beside the checkpoint's own, each with what the catalog has of it now."""
        if not (others := restore_plan.other_tables(manifest)):
            return {}
        catalog, statuses = self._catalog, []
        with catalog.changing:
            current = {table.spec.name: table for table in catalog.visible() if not table.words}
            for peer in self._peers:
                with catalog.waits.on(peer):
                    statuses.append(
                        peer.call("GetStatus", pb.GetStatusRequest(catalog_version=catalog.version))
                    )
            names = restore_plan.harmless_names(
                manifest, others, current, statuses, self._state.journal.store_id
            )
            return {name: catalog.named(name) for name in names}

    def _load_elsewhere(self, version: int) -> None:
        try:
            self._crew({shard: stored.PartJob() for shard in range(1, len(self._peers))}, version).results()
        except Error as error:
            raise Unavailable(f"the restore counts, but a shard has yet to load its rows: {error}") from None

    def _crew(self, parts: Mapping[int, stored.PartJob], version: int) -> Crew:
        return Crew(self._peers, parts, version, self._state.note_progress, self._catalog.waits)

    def _manifest(self, name: str, checkpoint_id: str) -> stored.Manifest:
        manifest = self._folder.manifest(check_checkpoint_name(name))
        if checkpoint_id not in ("", manifest.id):
            raise Conflict(
                f"checkpoint {name!r} was overwritten while it was being restored; restore it again"
            )
        return manifest


def _log(kind: str, checkpoint: str, message: str, **fields: Any) -> None:
    event(kind, f"{message}, for {caller.get()}", checkpoint=checkpoint, caller=caller.get(), **fields)


def _extra_path(job_id: str, index: int) -> str:
    return f"{check_job_id(job_id)}/extra-{index:06}.bin"


def _save_part(manifest: stored.Manifest, base: stored.Manifest | None, shard: int) -> stored.PartJob:
    since = {table.id: 0 for table in manifest.tables}
    if base:
        since |= dict.fromkeys(manifest.based_tables, base.parts[shard].cut)
    return stored.PartJob(job=manifest.id, save=stored.SavePart(name=manifest.name, since=since))
