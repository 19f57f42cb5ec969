"""The checkpoints that this server began, so that it builds only on its own past, and clears up after a crash.

A row's cut says when it was written only within one history. A data folder that was put back from a backup, or
copied, has the same ids as the one that went on to save other checkpoints; but it does not list those here.
"""

import logging
import time
from contextlib import suppress

from embedshard.errors import Error, StorageError
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability.checkpoint_folder import RETRY_SECONDS, CheckpointFolder
from embedshard_server.durability.storage import Storage

_SAVES = "saves.json"
_REMEMBERED = 100
_LONGEST_CHAIN = 100  # of checkpoints that build on each other; the next one is full

log = logging.getLogger("embedshard")


class Saves:
    """`home` is shard 0's folder, if it has one. To forget a save is safe: the next checkpoint is then larger."""

    def __init__(self, home: Storage | None, checkpoints: CheckpointFolder) -> None:
        self._home, self._checkpoints = home, checkpoints
        self._saves: list[stored.Save] = []
        self._loaded = time.monotonic()
        self._started: dict[str, float] = {}  # of the saves that began since then
        try:
            if home and home.exists(_SAVES):
                self._saves = list(home.document(stored.Saves, _SAVES).saves)
        except StorageError:
            log.warning(
                "%s cannot be read, so the next checkpoint is a full one", home and home.shown(_SAVES)
            )

    def note(self, manifest: stored.Manifest, *, finished: bool) -> None:
        save = stored.Save(name=manifest.name, id=manifest.id, finished=finished)
        self._saves = [*(other for other in self._saves if other.id != save.id), save]
        self._started[save.id] = time.monotonic()
        for oldest in self._saves[:-_REMEMBERED]:
            self._forget(oldest)
        if self._home:
            with suppress(Error):
                self._home.publish(stored.Saves(saves=self._saves), _SAVES)

    def sweep(self) -> None:
        """Delete the files of saves that were cut short. None may be running.

        Their extra bytes stay until the shard has run for an hour, which the time of day cannot be trusted to tell.
        """
        for save in [save for save in self._saves if not save.finished]:
            if time.monotonic() - self._started.get(save.id, self._loaded) < RETRY_SECONDS:
                self._checkpoints.abandon(save.name, save.id, keep_extra=True)
            else:
                self._forget(save)

    def _forget(self, save: stored.Save) -> None:
        if not save.finished:
            self._checkpoints.abandon(save.name, save.id, keep_extra=False)
        self._saves.remove(save)
        self._started.pop(save.id, None)

    def choose_base(self, manifest: stored.Manifest) -> stored.Manifest | None:
        """Build on the newest checkpoint that has some of these tables in their present epochs, if it is whole.

        One that was saved for other tables is another job's, which must stay free to delete it.
        """
        epochs = {(table.id, table.epoch) for table in manifest.tables}
        with suppress(StorageError):  # nothing should be built on a gap
            for save in reversed(self._saves):
                usable = save.finished and save.name != manifest.name
                if not (base := self._checkpoints.saved(save.name, save.id) if usable else None):
                    continue
                if (
                    manifest.own_tables
                    and base.own_tables
                    and set(base.own_tables).isdisjoint(manifest.own_tables)
                ):
                    continue
                if shared := {table.id for table in base.tables if (table.id, table.epoch) in epochs}:
                    if len(self._checkpoints.whole_chain(base, shared)) >= _LONGEST_CHAIN:
                        return None
                    manifest.base_name, manifest.base_id = base.name, base.id
                    manifest.based_tables.extend(sorted(shared))
                    return base
        return None
