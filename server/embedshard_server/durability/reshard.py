"""Convert a stopped data folder to another number of shards."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from embedshard.errors import InvalidArgument
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.config import check_shard_count
from embedshard_server.devices import open_device
from embedshard_server.durability import ages, history, snapshots
from embedshard_server.durability.folder import CLUSTER, RELAYOUT, DataFolder, ShardFolder
from embedshard_server.durability.row_files import FILE_BYTES, RowWriter
from embedshard_server.durability.state import ShardState
from embedshard_server.kernels.custom import load_rules
from embedshard_server.store.capture import Page
from embedshard_server.store.loading import owners_of
from embedshard_server.store.store import Store, deal_buckets


def reshard(
    path: str | os.PathLike[str],
    shards: int,
    optimizer_modules: Sequence[str] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> int | None:
    """Returns the number of rows, or None if the folder has that many shards already.

    Until the last step the folder is as it was, so it needs room for a second copy.
    One old shard at a time is recovered, in the host's memory. `progress` hears how many of them are done.
    """
    check_shard_count(shards)
    if not Path(path, CLUSTER).expanduser().exists():
        raise InvalidArgument(f"{path} is not a data folder: it has no {CLUSTER}; name one with --data-dir")
    with DataFolder(path) as data:
        if data.machines > 1:
            raise InvalidArgument(f"{path} has only one of {data.machines} machines' rows; {RELAYOUT}")
        data.sweep()  # after a conversion that was killed
        if data.shards == shards:
            return None
        try:
            paths = data.lay_out(shards)
            rows = _convert(data, paths, optimizer_modules, progress)
        except BaseException:
            data.sweep()
            raise
        data.switch_to(paths)
        return rows


def _convert(
    data: DataFolder,
    paths: list[Path],
    optimizer_modules: Sequence[str],
    progress: Callable[[int, int], None],
) -> int:
    old_shards, rules, owners = data.shards or 0, load_rules(optimizer_modules), deal_buckets(len(paths))
    name, catalog, rows = snapshots.new_name(), pb.Catalog(), 0
    parts: list[stored.Part] = []  # the steps, the time and the writes of each old shard
    files: list[list[list[stored.File]]] = [[] for _ in paths]  # by new shard, and then by old shard
    with ExitStack() as stack:
        folders = [
            stack.enter_context(closing(ShardFolder(path, path.parent.name, shard)))
            for shard, path in enumerate(paths)
        ]
        size = min(FILE_BYTES, 4 * FILE_BYTES // len(paths))  # each writer keeps a few files in memory
        writers = [
            stack.enter_context(RowWriter(folder, name, "rows", file_bytes=size)) for folder in folders
        ]
        for shard in range(old_shards):
            progress(shard, old_shards)
            device = open_device("cpu")
            store = Store(device, device.budget, rules, deal_buckets(old_shards), shard)
            with closing(ShardFolder(data.shard_path(shard), data.cluster_id, shard)) as folder:
                history.check_neighbours(folder, range(old_shards))
                state = ShardState(store, folder)
                state.recover()
                if shard == 0:
                    catalog = state.catalog
                elif state.catalog.version < catalog.version:
                    state.replay_catalog(catalog)
            capture = store.capture(dict.fromkeys(store.tables, 0))
            for page in capture.pages():
                owner = owners_of(page.ids, owners)
                for target, writer in enumerate(writers):
                    if len(chosen := (owner == target).nonzero()[0]):
                        writer.add(
                            Page(page.tables[chosen], {key: c[chosen] for key, c in page.columns.items()})
                        )
            parts.append(stored.Part(steps=capture.steps, time=capture.time, writes=capture.writes))
            for own, writer in zip(files, writers, strict=True):
                own.append(writer.finish()[sum(map(len, own)) :])
            rows += sum(
                capture.rows[table.id] for table in catalog.tables if not (table.words or table.pending)
            )
            store.install([])
        for shard, folder in enumerate(folders):
            sources = ages.overlapping(old_shards, shard, len(paths))
            part = stored.Part(
                store_id=folder.head.store_id,
                steps=ages.inherited_steps([parts[old] for old in sources]),
                time=max(parts[old].time for old in sources),
                writes={table.id: sum(old.writes[table.id] for old in parts) for table in catalog.tables},
            )
            for old in sources:
                ages.shift(files[shard][old], parts[old], part.steps, part.time)
                part.files.extend(files[shard][old])
            snapshots.publish(folder, stored.Snapshot(name=name, catalog=catalog, part=part))
    progress(old_shards, old_shards)
    return rows
