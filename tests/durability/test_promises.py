"""A shard keeps the memory for a restore from the moment it is ready until the restore ends, through restarts too."""

from pathlib import Path

import numpy as np
import pytest

import embedshard as es
from embedshard.checkpoints.place import Place
from embedshard.wire import embedshard_pb2 as pb
from embedshard_server.devices import open_device
from embedshard_server.rpc.restore_plan import stage_part, tables_to_restore
from tests.durability import shard as durable
from tests.durability.shard import DurableShard

SAVED = Place(Path(__file__).parents[1] / "fixtures" / "format-1" / "checkpoints")
JOB = "a" * 32


@pytest.fixture(autouse=True)
def small_device(monkeypatch):
    monkeypatch.setattr(durable, "device_named", lambda name: open_device(name, budget=4000))


def change_catalog(shard, tables=(), restoring=""):
    before = shard.state.catalog
    tables = [*before.tables, *tables]
    shard.state.install(pb.Catalog(version=before.version + 1, tables=tables, restoring=restoring))


def stage(shard, unwritten=()):
    manifest = SAVED.manifest("base")
    (table,) = tables_to_restore(manifest, ["adam"], JOB)
    table.id, table.epoch = 100, 1
    change_catalog(shard, restoring=JOB)
    shard.state.stage(
        JOB, stage_part([table], SAVED.whole_chain(manifest, {table.source.table_id}), 0, 1, unwritten), SAVED
    )
    return table


def fill(shard):
    with pytest.raises(es.Full):
        for row_id in range(shard.count("greedy"), 1000):
            shard.assign({"greedy": ([row_id], np.ones((1, 25)))})
    return shard.count("greedy")


@pytest.mark.parametrize("ending", ["commit", "give up"])
def test_the_promise_outlasts_a_restart_and_ends_with_the_restore(path, ending):
    with DurableShard(path) as shard:
        shard.create("greedy", 25)
        table = stage(shard)
    with DurableShard(path) as shard:
        beside_the_promise = fill(shard)
        change_catalog(shard, [table] if ending == "commit" else [])
        budget = shard.store.device.budget
        assert budget.used <= budget.limit
        if ending == "commit":
            assert shard.store.counts()[table.id] == len(es.open_checkpoint(SAVED.path("base")).table("adam"))
            assert fill(shard) == beside_the_promise
        else:
            assert fill(shard) > beside_the_promise
            assert not list(path.glob("restore-*"))


def test_a_table_that_is_created_under_the_restored_tables_id_takes_none_of_its_room(path):
    with DurableShard(path) as shard:
        shard._table_ids = iter([100])
        shard.create("namesake", 3, es.Adam(mode="dormancy_decay"), dtype="float64")
        stage(shard)
        family, rows = (
            shard.table("namesake").family,
            len(es.open_checkpoint(SAVED.path("base")).table("adam")),
        )
        with pytest.raises(es.Full):
            for row_id in range(1000):
                shard.assign({"namesake": ([row_id], np.ones((1, 3)))})
        assert family._capacity - family.index.stored >= rows


def test_a_restore_that_does_not_fit_never_stops_a_start(path, monkeypatch):
    with DurableShard(path) as shard:
        stage(shard)
    monkeypatch.setattr(durable, "device_named", lambda name: open_device(name, budget=100))
    with DurableShard(path) as shard:
        change_catalog(shard)
        assert not list(path.glob("restore-*"))


def test_a_table_that_a_restore_takes_for_unwritten_stays_so(path):
    row = {"other": ([1], np.ones((1, 4)))}
    with DurableShard(path) as shard:
        shard.create("other", 4)
        stage(shard, [shard.table("other").id])
    with DurableShard(path) as shard:
        with pytest.raises(es.Unavailable, match="about to replace"):
            shard.assign(row)
        change_catalog(shard)
        shard.assign(row)
        with pytest.raises(es.Conflict, match=r"'other'.*written to during the restore"):
            stage(shard, [shard.table("other").id])
