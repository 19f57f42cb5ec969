"""The place for checkpoints: a folder for each name, with a manifest that is written last and deleted first.

Several servers may share a place. Each save writes its files to a subfolder of its own, and a server holds the
place's lock while it checks the manifests and changes them.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from embedshard.checkpoints.place import MANIFEST
from embedshard.errors import Conflict, Error, NotFound, StorageError, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability.checkpoint_lock import FileLock, LeaseLock
from embedshard_server.durability.folder import CLUSTER, RANDOM_ID
from embedshard_server.durability.storage import Storage

_SAVED_FILE = re.compile(r"shard-\d+-[0-9a-f]{8}-\d+\.safetensors|extra-\d+\.bin")
RETRY_SECONDS = 3600  # for which a client may still try a save again, with the extra bytes that it has sent

# The files of a save: its checkpoint's name, its id, and their names.
_SaveFiles = tuple[str, str, tuple[str, ...]]
# It hears the name of each checkpoint as that is deleted.
Deleted = Callable[[str], object]


def files_of(manifest: stored.Manifest) -> list[stored.File]:
    return [*(file for part in manifest.parts for file in part.files), *manifest.extra]


def summary(manifest: stored.Manifest) -> pb.Checkpoint:
    tables = [table for table in manifest.tables if not table.words]
    names = sorted(table.spec.name for table in tables)
    return pb.Checkpoint(
        name=manifest.name,
        id=manifest.id,
        created=manifest.created,
        tables=names,
        own_tables=sorted(manifest.own_tables) or names,
        rows=sum(part.rows.get(table.id, 0) for table in tables for part in manifest.parts),
        bytes=sum(file.bytes for file in files_of(manifest)),
        base=manifest.base_name,
        extra_pieces=len(manifest.extra),
    )


def _is_extra(file: str) -> bool:
    return file.startswith("extra-")


class CheckpointFolder(Storage):
    def __init__(self, location: str | os.PathLike[str]) -> None:
        super().__init__(location)
        self._lock = FileLock(self) if self.local else LeaseLock(self)
        # Saves with no manifest, and since when they are unchanged.
        self._strays: dict[_SaveFiles, float] = {}

    def listed(self, name: str | None = None) -> list[pb.Checkpoint]:
        """In the order in which they were saved, after those that cannot be read."""
        return [checkpoint for _, checkpoint in self._in_sequence(name)]

    def _in_sequence(self, name: str | None = None) -> list[tuple[int, pb.Checkpoint]]:
        if name is not None:
            self.require(name)
        found = []
        for each in self.checkpoint_names() if name is None else [name]:
            try:
                manifest = self.manifest(each)
                found.append((manifest.sequence, summary(manifest)))
            except StorageError as error:
                found.append((0, pb.Checkpoint(name=each, damage=str(error))))
            except NotFound:  # deleted just now
                if name is not None:
                    raise
        return sorted(found, key=lambda entry: (entry[0], entry[1].created))

    def saved(self, name: str, save_id: str) -> stored.Manifest | None:
        """The manifest of this very save, if it finished and is still there. Raises if that cannot be told."""
        with suppress(NotFound):
            if (manifest := self.manifest(name)).id == save_id:
                return manifest
        return None

    def check_free(self, name: str, *, overwrite: bool) -> None:
        """Refuse a save early. Another server may yet take the name, so `finish` checks again."""
        if self._is_taken(name, overwrite=overwrite):
            self._check_unneeded(name, self.listed())

    def finish(
        self, manifest: stored.Manifest, *, overwrite: bool, commit: Callable[[], object] = lambda: None
    ) -> None:
        """Set a checkpoint's `sequence` and make it count, if its name is free and its files and base are here.

        `commit` is called when nothing is left to wait for or to check, and may still raise.
        """
        name = manifest.name
        self.sync(name, manifest.id)
        with self._lock.held():
            self._is_taken(name, overwrite=overwrite)
            found = self._in_sequence()
            listed = [checkpoint for _, checkpoint in found]
            if replaced := [checkpoint for checkpoint in listed if checkpoint.name == name]:
                self._check_unneeded(name, listed)
            self._check_complete(manifest)
            # The time only orders it against checkpoints that cannot be read now, or are copied here later.
            last = found[-1][0] if found else 0
            manifest.sequence = min(max(last + 1, time.time_ns() // 1000), 2**64 - 1)
            commit()
            self._lock.check()
            self.publish(manifest, name, MANIFEST)
            kept = {file.path for file in files_of(manifest)}
            unused: list[_SaveFiles] = []
            with suppress(Error):  # what is left takes room, and does no other harm
                own = self._saved_files(name, manifest.id)
                unused = [
                    (name, manifest.id, tuple(file for file in own if f"{manifest.id}/{file}" not in kept))
                ]
                unused += self._release(name, replaced, current=manifest.id)
        with suppress(Error):
            self._remove_files(unused)

    def abandon(self, name: str, save_id: str, *, keep_extra: bool) -> None:
        """Delete the files of a save, if it is certain that it did not finish."""
        with suppress(Error):
            files = [
                file for file in self._saved_files(name, save_id) if not (keep_extra and _is_extra(file))
            ]
            if not files:
                self._remove_files([(name, save_id, ())])
                return
            with self._lock.held():
                if not self.saved(name, save_id):
                    self._remove_files([(name, save_id, tuple(files))])

    def delete(self, name: str, on_deleted: Deleted = lambda name: None) -> list[pb.Checkpoint]:
        if not self.exists(name):
            return []
        with self._lock.held():
            listed = self.listed()
            self._check_unneeded(name, listed)
            deleted = [checkpoint for checkpoint in listed if checkpoint.name == name]
            if self._is_link(name):
                with self.trying("delete", name):
                    os.unlink(self.path(name))
                on_deleted(name)
                return deleted
            unused = self._unpublish(deleted, on_deleted)
        self._remove_files(unused)
        return deleted

    def prune(
        self,
        keep_last: int,
        opened: Mapping[str, int] | None = None,
        store_id: str = "",
        on_deleted: Deleted = lambda name: None,
    ) -> list[pb.Checkpoint]:
        """Keep the last `keep_last` checkpoints of each own table, with their bases, and delete the others.

        If the caller has `opened` any tables, which are given with their lineages, only their checkpoints count.
        `store_id` is that of this server's shard 0.
        """
        if not self.entries():
            return []
        with self._lock.held():
            listed = self.listed()
            if damaged := next((checkpoint for checkpoint in listed if checkpoint.damage), None):
                raise StorageError(
                    f"nothing was deleted, because checkpoint {damaged.name!r} may need any of the others: "
                    f"{damaged.damage.removesuffix(self.advice).removesuffix('; ')}; delete it by name, or put it right"
                )
            others = {each.name for each in listed if opened and not self._is_for(each, opened, store_id)}
            kept = self._to_keep(listed, keep_last, others)
            deleted = [checkpoint for checkpoint in listed if checkpoint.name not in kept]
            unused = self._unpublish(reversed(deleted), on_deleted)  # each before its base
        self._remove_files(unused)
        return deleted

    def _is_for(self, checkpoint: pb.Checkpoint, opened: Mapping[str, int], store_id: str) -> bool:
        """Whether all of its own tables are among these. Another server may have unrelated tables of the same names."""
        if not opened.keys() >= set(checkpoint.own_tables):
            return False
        manifest = self.manifest(checkpoint.name)
        own = (
            table for table in manifest.tables if table.spec.name in checkpoint.own_tables and not table.words
        )
        return manifest.parts[0].store_id == store_id or all(
            table.lineage in (0, opened[table.spec.name]) for table in own
        )

    def _to_keep(self, listed: list[pb.Checkpoint], keep_last: int, others: set[str]) -> set[str]:
        """A checkpoint that has lost a file or its base is not one of the last. Links stay, with their targets."""
        by_name = {checkpoint.name: checkpoint for checkpoint in listed}
        linked = {checkpoint.id for checkpoint in listed if self._is_link(checkpoint.name)}
        kept: set[str] = set()
        counted: Counter[str] = Counter()
        for checkpoint in reversed(listed):
            # Checkpoints that have no table count together.
            name, own = checkpoint.name, list(checkpoint.own_tables) or [""]
            among_last = name not in others and any(counted[table] < keep_last for table in own)
            if among_last and not self._is_link(name) and self._is_whole(name):
                counted.update(own)
            if among_last or checkpoint.id in linked or name in others:
                while name in by_name and name not in kept:
                    kept.add(name)
                    name = by_name[name].base
        return kept

    def _is_taken(self, name: str, *, overwrite: bool) -> bool:
        """Whether a save would replace a checkpoint. Raises if it may not."""
        if self.exists(name, CLUSTER) or self._is_link(name):
            raise Conflict(f"{self.shown(name)} exists, and is a data folder or a link; choose another name")
        taken = self.exists(name, MANIFEST)
        if taken and not overwrite:
            raise Conflict(
                f"checkpoint {name!r} exists; choose another name, or pass overwrite=True (--overwrite)"
            )
        return taken

    def _check_complete(self, manifest: stored.Manifest) -> None:
        if manifest.base_name and not self.saved(manifest.base_name, manifest.base_id):
            raise Unavailable(  # the next attempt chooses another base, or none
                f"checkpoint {manifest.base_name!r}, the base of {manifest.name!r}, was deleted or overwritten "
                "during the save; save again"
            )
        try:
            self.check_sizes(manifest.name, files_of(manifest))
        except StorageError as error:
            raise StorageError(
                f"{str(error).removesuffix(self.advice)}--checkpoint-dir must be one place that all shards share, "
                "and that no other program changes during a save"
            ) from None

    def _is_whole(self, name: str) -> bool:
        try:
            manifest = self.manifest(name)
            self.check_sizes(name, files_of(manifest))
            self.whole_chain(manifest, {table.id for table in manifest.tables})
        except StorageError:
            return False
        return True

    def _is_link(self, *parts: str) -> bool:
        return self.local and os.path.islink(self.path(*parts))

    def _unpublish(self, checkpoints: Iterable[pb.Checkpoint], on_deleted: Deleted) -> list[_SaveFiles]:
        """Remove manifests. The files that are returned may take long to remove, and need no lock."""
        unused = []
        for checkpoint in checkpoints:
            self._lock.check()
            self.remove(checkpoint.name, MANIFEST)
            on_deleted(checkpoint.name)
            self.sync(checkpoint.name)
            self.remove(checkpoint.name, f"{MANIFEST}.partial")
            unused += self._release(checkpoint.name, [checkpoint], current=None)
            self._remove_if_empty(checkpoint.name)
        return unused

    def _check_unneeded(self, name: str, listed: Iterable[pb.Checkpoint]) -> None:
        if needing := [checkpoint.name for checkpoint in listed if checkpoint.base == name]:
            raise Conflict(
                f"checkpoint {name!r} is the base of {needing[0]!r}, which is incremental; delete that first"
            )

    def _release(self, name: str, gone: list[pb.Checkpoint], current: str | None) -> list[_SaveFiles]:
        """The files of the checkpoint that has just lost its manifest, if one has. Hold the lock.

        Any other subfolder may belong to a save that is under way on another server. It is removed only once it
        has been the same for an hour. Only what a save can have made is touched: the user's files may be there too.
        """
        unused, now = [], time.monotonic()
        for save_id in self.entries(name):
            if not RANDOM_ID.fullmatch(save_id) or save_id == current or self._is_link(name, save_id):
                continue
            files = tuple(self._saved_files(name, save_id))
            if any(checkpoint.damage for checkpoint in gone):
                # Nothing says which files were its own. If these are another save's, that save is then refused.
                self._remove_files([(name, save_id, files)])
            elif any(checkpoint.id == save_id for checkpoint in gone):
                # A client that never heard of its save's end tries again, and must not find files that then vanish.
                self._remove_files([(name, save_id, tuple(filter(_is_extra, files)))])
                unused.append((name, save_id, tuple(file for file in files if not _is_extra(file))))
            else:
                self._strays.setdefault((name, save_id, files), now)
        for stray in [stray for stray, since in self._strays.items() if now - since >= RETRY_SECONDS]:
            del self._strays[stray]
            with suppress(StorageError):
                if tuple(self._saved_files(*stray[:2])) == stray[2] and not self.saved(*stray[:2]):
                    self._remove_files([stray])
        return unused

    def _remove_files(self, saves: Iterable[_SaveFiles]) -> None:
        for name, save_id, files in saves:
            for file in files:
                self.remove(name, save_id, file)
            self._remove_if_empty(name, save_id)
            self._remove_if_empty(name)

    def _saved_files(self, name: str, save_id: str) -> list[str]:
        return [entry for entry in self.entries(name, save_id) if _SAVED_FILE.fullmatch(entry)]

    def _remove_if_empty(self, *parts: str) -> None:
        if self.local:
            with suppress(OSError):
                self.fs.rmdir(self.path(*parts))
