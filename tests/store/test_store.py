"""The store against a dict: tables that come and go, growth, budgets and refusals."""

import numpy as np
import pytest

import embedshard as es
from embedshard.limits import BLOCK_ROWS
from embedshard_server.devices import open_device
from embedshard_server.devices.budget import Budget
from embedshard_server.store.write import Kind
from tests.kernels.harness import DEVICES, EXTREME_IDS, Shard, device_named

WIDTH = 33
FIRST = 7
# With whole numbers these are exact. Tables "a" to "c" are one family, and "d" is another.
OPTIMIZERS = {"a": es.SGD(lr=1), "b": es.SGD(lr=2), "c": es.SGD(lr=3), "d": es.SGD(lr=4, momentum=1e-30)}


@pytest.fixture
def shard():
    """With one budget for rows and index, as a shard on the CPU has."""
    device = open_device("cpu")
    with Shard(device, host_budget=device.budget) as shard:
        for name in OPTIMIZERS:
            create(shard, name)
        yield shard


def create(shard, name):
    shard.create(name, WIDTH, OPTIMIZERS[name], es.Constant(FIRST))


def ones(ids):
    return ids, np.ones((len(ids), WIDTH))


def contents(shard, name):
    pairs = [pair for ids, rows in shard.scan(name) for pair in zip(ids.tolist(), rows.tolist(), strict=True)]
    assert len(pairs) == len(dict(pairs)) == shard.count(name)
    return dict(pairs)


def everything(shard):
    return {name: contents(shard, name) for name in OPTIMIZERS}


def steps(shard):
    return [shard.step(name) for name in OPTIMIZERS]


def play(shard, seed):
    """Write at random, and compare every table with a dict after each write. Returns how many found no room."""
    rng = np.random.default_rng(seed)
    universe = np.unique([*EXTREME_IDS, *range(60)])
    model, counted, refused = {name: {} for name in OPTIMIZERS}, dict.fromkeys(OPTIMIZERS, 0), 0
    for turn in range(60):
        action = rng.choice(["push", "assign", "delete", "drop"], p=[0.45, 0.2, 0.25, 0.1])
        parts = {}
        for name in rng.permutation(list(OPTIMIZERS))[: rng.integers(1, 5)].tolist():
            ids = universe[rng.random(len(universe)) < rng.random() * min(turn / 30, 0.7)]
            parts[name] = ids.tolist(), rng.integers(1, 9, (len(ids), WIDTH))
            counted[name] += action == "push"
        try:
            if action == "drop":
                name = next(iter(parts))
                shard.drop(name)
                create(shard, name)
                model[name], counted[name] = {}, 0
            elif action == "delete":
                shard.delete({name: ids for name, (ids, _) in parts.items()})
                for name, (ids, _) in parts.items():
                    model[name] = {row_id: row for row_id, row in model[name].items() if row_id not in ids}
            else:
                getattr(shard, action)(parts)
                for name, (ids, rows) in parts.items():
                    for row_id, row in zip(ids, rows, strict=True):
                        stepped = model[name].get(row_id, FIRST) - OPTIMIZERS[name].lr * row
                        model[name][row_id] = (stepped if action == "push" else row).tolist()
        except es.Full:
            refused += 1
        assert everything(shard) == model
        assert steps(shard) == list(counted.values())
        asked = rng.choice(universe, 20).tolist()
        for name, rows in shard.lookup_together(dict.fromkeys(model, asked)).items():
            assert rows.tolist() == [model[name].get(row_id, [FIRST] * WIDTH) for row_id in asked]
            assert shard.contains(name, asked).tolist() == [row_id in model[name] for row_id in asked]
        assert shard.host_budget.used <= shard.host_budget.limit
    return refused


@pytest.mark.parametrize("name", DEVICES)
def test_store_behaves_like_a_dict_and_gives_its_memory_back(name):
    device = device_named(name)
    before = device.budget.used
    with Shard(device) as shard:
        for table in OPTIMIZERS:
            create(shard, table)
        assert play(shard, 0) == 0
        assert device.budget.used > before
    assert (device.budget.used, shard.host_budget.used) == (before, 0)


@pytest.mark.parametrize("seed", range(1, 5))
def test_store_at_its_budget_behaves_like_a_dict_that_skips_refused_writes(shard, seed):
    shard.host_budget.limit = 20_000
    assert 0 < play(shard, seed) < 30


@pytest.mark.parametrize("name", DEVICES)
def test_rows_and_state_survive_growth_and_come_back_in_pages(name):
    with Shard(device_named(name)) as shard:
        shard.create("t", WIDTH, es.SGD(lr=1, momentum=1), es.Zeros())
        blocks = np.split(np.arange(18_000), [1, 10, 100, 1000, 9000])  # past 2 MiB, which is one page
        for _ in range(2):
            for ids in blocks:
                shard.push({"t": (ids, -ids[:, None].repeat(WIDTH, 1))})
        pages = list(shard.scan("t"))
    ids, rows = (np.concatenate(part) for part in zip(*pages, strict=True))
    assert len(pages) > 1
    np.testing.assert_array_equal(np.sort(ids), np.arange(18_000))
    np.testing.assert_array_equal(rows, 3 * ids[:, None].repeat(WIDTH, 1))


def test_dropped_table_leaves_its_slots_to_its_family(shard):
    shard.push({"a": ones(range(500)), "b": ones(range(500))})
    used, kept = shard.host_budget.used, contents(shard, "b")
    stale = shard.block({"a": ones([1])})
    shard.drop("a")
    create(shard, "a")
    shard.push({"c": ones(range(500))})
    assert (contents(shard, "a"), contents(shard, "b"), shard.host_budget.used) == ({}, kept, used)
    with pytest.raises(es.NotFound, match="dropped"):
        shard.write(Kind.PUSH, [stale])


def test_lookups_store_nothing(shard):
    shard.assign({"a": ones([1])})
    used = shard.host_budget.used
    assert shard.lookup("a", [2, 1])[:, 0].tolist() == [FIRST, 1]
    assert shard.lookup("a", [2, 1], "zeros")[:, 0].tolist() == [0, 1]
    with pytest.raises(es.NotFound, match="'b' has no row for id 1"):
        shard.lookup_together({"a": [1], "b": [1]}, "error")
    assert (shard.count("a"), shard.step("a"), shard.host_budget.used) == (1, 0, used)


def test_full_shard_counts_the_step_changes_no_row_and_goes_on(shard):
    shard.push({"a": ones(range(10)), "d": ones(range(10))})
    used = shard.host_budget.limit = shard.host_budget.used
    before = everything(shard)
    with pytest.raises(es.Full, match="--memory-budget"):
        shard.push({"a": ones(range(10)), "d": ones(range(11))})
    with pytest.raises(es.Full):
        shard.assign({"a": ones(range(11))})
    assert (everything(shard), steps(shard), shard.host_budget.used) == (before, [2, 0, 0, 2], used)
    shard.delete({"a": [0]})
    shard.push({"a": ones(range(1, 11))})
    assert shard.lookup("a", [0, 1, 10])[:, 0].tolist() == [FIRST, FIRST - 2, FIRST - 1]


def test_refused_write_keeps_none_of_the_budget(shard):
    shard.host_budget.limit = 20_000
    with pytest.raises(es.Full):
        shard.push({"a": ones(range(100)), "d": ones(range(100))})
    shard.push({"d": ones(range(50))})  # this fits an empty shard
    assert shard.count("d") == 50


def test_budget_can_be_filled_to_the_last_row(shard):
    row, index = 4 * WIDTH + 24, 8 * 256
    shard.host_budget.limit = 150 * row + index
    for row_id in range(150):
        shard.push({"a": ones([row_id])})
    with pytest.raises(es.Full):
        shard.push({"a": ones([150])})


def test_index_budget_on_the_host_is_separate_from_the_devices():
    device = open_device("cpu")
    with Shard(device, host_budget=Budget(1000, "host memory")) as shard:
        create(shard, "a")
        with pytest.raises(es.Full, match="host memory"):
            shard.push({"a": ones(range(100))})
        assert (device.budget.used, shard.host_budget.used, shard.count("a")) == (0, 0, 0)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "row_bytes"),
    [
        (None, "float32", 4 * WIDTH),
        (es.SGD(), "bfloat16", 2 * WIDTH),
        (es.SGD(momentum=0.9), "float32", 8 * WIDTH),
        (es.RowwiseAdagrad(), "float32", 4 * WIDTH + 4),
        (es.RowwiseAdam(), "float32", 8 * WIDTH + 4),
        (es.Adam(), "float64", 24 * WIDTH),
    ],
    ids=str,
)
def test_a_row_costs_its_weights_its_state_and_a_small_index(optimizer, dtype, row_bytes):
    device = open_device("cpu")
    with Shard(device) as shard:
        shard.create("t", WIDTH, optimizer, dtype=dtype)
        for rows in range(100, 4000, 100):
            shard.assign({"t": ones(range(rows - 100, rows))})
            assert row_bytes <= device.budget.used / rows <= row_bytes * 9 / 8
            assert 34 <= shard.host_budget.used / rows <= 49


def spoiled(value):
    ids, rows = ones([3, 4])
    rows[1, -1] = value
    return ids, rows


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"d": spoiled(np.nan)}, es.InvalidState, "'d'.* id 4 holds nan"),
        ({"b": ones([1]), "c": spoiled(-np.inf)}, es.InvalidState, "'c'.* id 4 holds -inf"),
        ({"b": spoiled(2.0**41)}, es.InvalidState, "'b'.* id 4"),
        ({"b": ones([4, 3])}, es.InvalidState, "'b'.* 3 follows 4"),
        ({"b": ones([4, 4])}, es.InvalidState, "'b'.* 4 follows 4"),
        ({"b": ones([1]), "a": ones([2])}, es.InvalidState, "'a'.* 2 follows 2"),
        ({"b": ([1], np.ones(WIDTH + 1))}, es.DimensionMismatch, "'b' has width 33"),
        ({"b": (range(BLOCK_ROWS + 1), [])}, es.InvalidArgument, "'b'.* rows"),
        ({"bounded": ones([9, 10])}, es.DimensionMismatch, "'bounded'.* id 10"),
        ({"frozen": ones([1])}, es.InvalidArgument, "'frozen' has no optimizer"),
    ],
)
def test_invalid_block_refuses_the_whole_push_and_is_no_step(shard, bad, error, message, full):
    shard.create("bounded", WIDTH, es.SGD(), rows=10)
    shard.create("frozen", WIDTH)
    shard.push({"a": ones([1])})
    if full:
        shard.host_budget.limit = shard.host_budget.used
    before = everything(shard), steps(shard)
    with pytest.raises(error, match=message):
        shard.write(Kind.PUSH, [shard.block({"a": ones([1, 2])}), shard.block(bad)])
    assert (everything(shard), steps(shard)) == before


def test_push_in_several_blocks_is_one_step(shard):
    parts = [{"a": ones([1, 2])}, {"d": ones([1]), "a": ones([])}, {"a": ones([3]), "b": ones([])}]
    shard.write(Kind.PUSH, [shard.block(part) for part in parts])
    assert steps(shard) == [1, 1, 0, 1]
    assert contents(shard, "a") == {row_id: [FIRST - 1] * WIDTH for row_id in (1, 2, 3)}


def test_ids_of_another_shard_are_refused(shard):
    shard.store.owners[:] = 1
    for call in (lambda: shard.push({"a": ones([5])}), lambda: shard.lookup("a", [5])):
        with pytest.raises(es.InvalidArgument, match="id 5 does not belong to shard 0"):
            call()
    assert (shard.count("a"), shard.step("a")) == (0, 0)
