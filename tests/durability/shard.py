"""A shard with a data folder, driven in process."""

import numpy as np

from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.messages import optimizer_message, spec_message
from embedshard_server.durability.folder import ShardFolder
from embedshard_server.durability.log import Log
from embedshard_server.durability.snapshots import Snapshots
from embedshard_server.durability.state import ShardState
from embedshard_server.store.write import Write
from tests.kernels.harness import Shard, device_named

WRITER = "writer"


class DurableShard(Shard):
    """Opening it recovers it. Leaving it is a crash, after which the files hold all that was written to them."""

    def __init__(self, path):
        super().__init__(device_named("cpu"))
        self.folder = ShardFolder(path, path.parent.name, 0)
        self.state = ShardState(self.store, self.folder)
        self.journal = self.state.journal
        try:
            end = self.state.recover()
        except BaseException:
            self.folder.close()
            super().__exit__()
            raise
        self.journal.log = self.log = Log(self.folder, end, self.journal.log.weight)
        self.writer = self.journal.attach(WRITER, 0, print)
        self._entries = {entry.spec.name: entry for _, entry in self.state.entries.values()}
        self._table_ids = iter(range(self.state.catalog.last_table_id + 1, 2**16))

    def __exit__(self, *error):
        self.journal.log_clock(at_once=True)
        crash(self.log, self.folder)
        self.folder.close()
        super().__exit__()

    def write(self, kind, blocks):
        write = Write(self.store, kind)
        for block in blocks:
            write.add(block)
        self.journal.commit(self.writer, print, write)
        self.journal.wait(self.writer, self.writer.applied)
        if write.error:
            raise write.error

    def sweep(self):
        """As at a start, delete the files that do not count."""
        snapshots = Snapshots(self.state, self.folder, self.log, 2**60)
        snapshots.stop()
        return snapshots

    def snapshot(self, progress=lambda: None):
        """`progress` runs after each page."""
        snapshots = self.sweep()
        snapshots._check_running = progress
        snapshots._take()

    def _install(self, entries):
        tables = [
            pb.Table(
                id=entry.id,
                spec=spec_message(entry.spec),
                first_optimizer=optimizer_message(entry.first_optimizer),
            )
            for entry in entries.values()
        ]
        before = self.state.catalog
        last_id = max([before.last_table_id, *(table.id for table in tables)])
        self.state.install(pb.Catalog(version=before.version + 1, last_table_id=last_id, tables=tables))
        self._entries = entries


def crash(log, folder):
    """End the log's thread, and leave no note of where the log ends."""
    update = folder.update
    folder.update = lambda **fields: None if fields.keys() == {"durable"} else update(**fields)
    log.close()
    del folder.update


def contents(shard, name):
    """The step, and each row's bits by id."""
    pairs = [pair for ids, rows in shard.scan(name) for pair in zip(ids.tolist(), rows, strict=True)]
    return int(shard.step(name)), {row_id: row.tobytes() for row_id, row in pairs}


def write_at_random(shard, name, rng, ids=300):
    chosen = np.unique(rng.integers(ids, size=rng.integers(1, 40)))
    rows = rng.standard_normal((len(chosen), shard.table(name).spec.width))
    verb = rng.choice(["push", "push", "assign", "delete"])
    getattr(shard, verb)({name: chosen if verb == "delete" else (chosen, rows)})
