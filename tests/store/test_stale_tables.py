"""A write that names a table which was dropped is still applied to its other tables."""

import gc
import weakref

import numpy as np
import pytest

import embedshard as es
from embedshard_server.devices.budget import Budget
from embedshard_server.store.step import Share, merged
from embedshard_server.store.write import Kind, Write
from tests.durability.folders import lay_out
from tests.durability.shard import DurableShard
from tests.kernels.harness import Shard, device_named

TABLE = {"width": 4, "optimizer": es.SGD(lr=1), "initializer": es.Zeros()}


@pytest.fixture
def shard():
    with Shard(device_named("cpu")) as shard:
        for name in "abc":
            shard.create(name, **TABLE)
        yield shard


def three_tables(shard):
    gradients = {"a": [1, 2], "b": [1, 2, 3], "c": [4]}
    return shard.block({name: (ids, np.outer(ids, np.ones(4))) for name, ids in gradients.items()}, {"c": 10})


def finish(write):
    write.prepare()
    write.apply()
    return write.error


@pytest.mark.parametrize("dropped", ["before the block came", "after the block came"])
def test_the_other_tables_take_the_push(shard, dropped):
    write, block = Write(shard.store, Kind.PUSH), three_tables(shard)
    if dropped == "after the block came":
        write.add(block)
    shard.drop("b")
    shard.create("b", **TABLE)
    if dropped == "before the block came":
        write.add(block)
    error = finish(write)
    assert isinstance(error, es.NotFound) and "other tables have taken it" in str(error)
    assert (shard.lookup("a", [1, 2])[:, 0].tolist(), shard.lookup("c", [4])[0, 0]) == ([-1, -2], -40)
    assert ([shard.step(name) for name in "abc"], shard.count("b")) == ([1, 0, 1], 0)


@pytest.mark.parametrize("expected", [es.Full, es.NotFound])
def test_a_refused_write_is_freed_without_the_garbage_collector(expected):
    with Shard(device_named("cpu"), host_budget=Budget(100_000, "memory")) as shard:
        shard.create("a", **TABLE)
        write, block = (
            Write(shard.store, Kind.PUSH),
            shard.block({"a": (np.arange(4000), np.ones((4000, 4)))}),
        )
        if expected is es.NotFound:
            shard.drop("a")
        gc.disable()
        try:
            write.add(block)
            assert isinstance(finish(write), expected)
            remains = weakref.ref(write)
            del write
            assert remains() is None
        finally:
            gc.enable()


def test_a_full_shard_still_counts_the_step_of_the_other_tables(shard):
    write = Write(shard.store, Kind.PUSH)
    write.refuse(es.Full("no room"))
    write.add(three_tables(shard))
    shard.drop("b")
    assert isinstance(finish(write), es.Full)
    assert [(shard.step(name), shard.count(name)) for name in "ac"] == [(1, 0), (1, 0)]


def test_a_table_that_is_stale_for_one_rank_takes_no_ranks_gradient(shard):
    shares = [Share(shard.store), Share(shard.store)]
    shares[0].add(three_tables(shard))
    shard._install(shard._entries | {"b": shard._entries["b"]._replace(epoch=1)})
    shares[1].add(three_tables(shard))
    assert isinstance(finish(merged(shard.store, shares, mean=False)), es.Replaced)
    assert shard.lookup("a", [1, 2])[:, 0].tolist() == [-2, -4]
    assert ([shard.step(name) for name in "abc"], shard.count("b")) == ([1, 0, 1], 0)


def test_recovery_has_both_the_rows_and_the_refusal(tmp_path):
    (path,) = lay_out(tmp_path)
    with DurableShard(path) as shard:
        for name in "abc":
            shard.create(name, **TABLE)
        block = three_tables(shard)
        shard.drop("b")
        with pytest.raises(es.NotFound):
            shard.write(Kind.PUSH, [block])
    with DurableShard(path) as shard:
        assert shard.lookup("a", [1, 2])[:, 0].tolist() == [-1, -2]
        assert [refusal.sequence for refusal in shard.journal.settled(shard.writer).refusals] == [1]
