"""What a restore does: which tables it replaces, and which files each shard reads."""

import copy
import secrets
from collections.abc import Iterable, Mapping, Sequence

from xxhash import xxh3_64_intdigest

from embedshard.checkpoints.layers import layers_of, saved_tables, step_of
from embedshard.checkpoints.place import Chain
from embedshard.errors import Conflict
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import ages


def other_tables(manifest: stored.Manifest) -> list[pb.Table]:
    """Those that a checkpoint has, but was not saved for."""
    own = set(manifest.own_tables)
    return [table for table in manifest.tables if own and not table.words and table.spec.name not in own]


def harmless_names(
    manifest: stored.Manifest,
    others: Iterable[pb.Table],
    current: Mapping[str, pb.Table],
    statuses: Sequence[pb.ShardStatus],
    store_id: str,
) -> list[str]:
    """Of a checkpoint's `others`, the names of those that the server lacks, or that a new server has only created.

    The rest must be on the server just as they are in the checkpoint, and are left alone. Otherwise it raises.
    """
    names, written = list[str](), list[str]()
    for saved in others:
        table = current.get(name := saved.spec.name)
        if table and _contents(table, statuses) == _contents(saved, manifest.parts):
            continue
        is_in_use = table and (
            manifest.parts[0].store_id == store_id  # then it was dropped, and made anew on purpose
            or _settings(table) != _settings(saved)
            or table.HasField("source")
            or any(status.writes[table.id] for status in statuses)
        )
        (written if is_in_use else names).append(name)
    if written:
        raise Conflict(
            f"checkpoint {manifest.name!r} was saved for {list(manifest.own_tables)!r:.500}, but also has "
            f"{written!r:.500}, whose later changes a restore would discard; name the tables to restore with tables= "
            "(--table)"
        )
    return names


def _settings(table: pb.Table) -> pb.TableSpec:
    """Without the optimizer's hyperparameters, which may change during training."""
    spec = copy.copy(table.spec)
    spec.optimizer.CopyFrom(pb.Recipe(kind=spec.optimizer.kind))
    return spec


def _contents(table: pb.Table, shards: Sequence[stored.Part] | Sequence[pb.ShardStatus]) -> int:
    """A number that is equal only for tables with the same rows."""
    writes = [shard.writes.get(table.id, 1) for shard in shards]  # format 1 did not count them
    if table.source.contents and not any(writes):
        return table.source.contents
    return xxh3_64_intdigest(repr((table.id, table.epoch, table.salt, writes)).encode())


def tables_to_restore(manifest: stored.Manifest, names: Sequence[str], job: str) -> list[pb.Table]:
    """As they will be in the catalog, but without ids."""
    return [
        pb.Table(
            spec=table.spec,
            first_optimizer=table.first_optimizer,
            words=table.words,
            salt=secrets.randbits(64),
            lineage=table.lineage,
            source=pb.Source(
                job=job,
                table_id=table.id,
                step=step_of(manifest, table.id),
                contents=_contents(table, manifest.parts),
            ),
        )
        for table in saved_tables(manifest, names)
    ]


def stage_part(
    tables: Sequence[pb.Table], chain: Chain, shard: int, shards: int, unwritten: Iterable[int] = ()
) -> stored.StagePart:
    def overlapping(manifest: stored.Manifest) -> Sequence[stored.Part]:
        return [manifest.parts[old] for old in ages.overlapping(len(manifest.parts), shard, shards)]

    stage = stored.StagePart(tables=tables, layers=layers_of(chain, overlapping), unwritten=unwritten)
    newest = overlapping(chain[0][0])
    steps = ages.inherited_steps(newest)
    for table in stage.tables:
        table.source.step = steps[table.source.table_id]
    for (manifest, _), layer in zip(chain, stage.layers, strict=True):
        # A base comes from the same shards, and its rows have aged until the newest checkpoint. Times are made to
        # count back from 0, and the shard adds its own clock when it loads the rows.
        for own, part in zip(overlapping(manifest), newest, strict=False):
            paths = {file.path for file in own.files}
            ages.shift((file for file in layer.files if file.path in paths), part, steps, 0)
    return stage
