"""Memory that one table frees serves any other."""

import numpy as np
import pytest

import embedshard as es
from embedshard_server.devices import open_device
from tests.durability.folders import lay_out
from tests.durability.shard import DurableShard, contents
from tests.kernels.harness import DEVICES, Shard, device_named


def numbered(ids, width):
    ids = np.asarray(ids)
    return ids, np.repeat(ids[:, None] % 200, width, 1)


@pytest.fixture
def shard():
    """Its budget holds about 3,500 rows of width 64."""
    device = open_device("cpu", budget=2**20)
    with Shard(device, host_budget=device.budget) as shard:
        yield shard


@pytest.mark.parametrize("freed_by", ["drop", "delete", "delete of a third", "expiry"])
def test_freed_memory_serves_a_table_of_another_width(shard, freed_by):
    shard.create("big", 64, es.SGD(), expire=es.AfterSteps(1) if freed_by == "expiry" else None)
    shard.create("tiny", 64, es.SGD())
    shard.create("other", 32)
    shard.assign({"big": numbered(range(3300), 64)})
    shard.assign({"tiny": numbered([7], 64)})  # in the last slot
    with pytest.raises(es.Full):
        shard.assign({"other": numbered(range(2000), 32)})
    assert shard.store.memory.is_full()
    if freed_by == "drop":
        shard.drop("big")
    elif freed_by == "expiry":
        shard.push({"big": numbered([], 64)})
    else:
        shard.delete({"big": range(3300 if freed_by == "delete" else 1100)})
    shard.assign({"other": numbered(range(2000), 32)})
    assert not shard.store.memory.is_full()
    assert (shard.lookup("tiny", [7]) == 7).all()
    assert (shard.lookup("other", range(2000)) == numbered(range(2000), 32)[1]).all()


def test_a_dropped_table_gives_its_memory_back_at_once(shard):
    shard.create("big", 64)
    shard.create("tiny", 64)
    shard.assign({"big": numbered(range(3000), 64), "tiny": numbered([7], 64)})
    shard.drop("big")
    assert shard.host_budget.used < 1000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("device", DEVICES)
def test_rows_that_were_moved_train_like_rows_that_were_not(device, dtype):
    def train(crowded):
        rng, ids = np.random.default_rng(0), np.arange(40)
        with Shard(device_named(device)) as shard:
            for name in ("crowd", "t"):
                shard.create(name, 33, es.Adam(mode="dormancy_decay"), dtype=dtype)
            if crowded:
                shard.assign({"crowd": numbered(range(500), 33)})
            for step in range(8):
                chosen = ids[rng.random(40) < 0.5]
                shard.push({"t": (chosen, rng.standard_normal((len(chosen), 33)))})
                if step == 4:
                    shard.drop("crowd")
                    assert shard.table("t").family.index.slots_for(0) <= 40
            return contents(shard, "t")

    assert train(crowded=True) == train(crowded=False)


@pytest.mark.parametrize("pages_before", [0, 3, 30])
def test_a_capture_has_every_row_once_though_rows_move(shard, pages_before):
    shard.create("t", 4, es.SGD(lr=1))
    shard.table("t").family.block_rows = 16
    shard.table("t").family.compile_copiers()
    shard.assign({"t": numbered(range(600), 4)})
    with shard.store.lock:
        capture = shard.store.capture({shard.table("t").id: 0})
    pages = capture.pages()
    taken = [next(pages) for _ in range(pages_before)]
    kept = np.arange(5, 600, 6)
    shard.delete({"t": np.setdiff1d(np.arange(600), kept)})
    assert shard.table("t").family.index.slots_for(0) == len(kept)
    shard.push({"t": numbered([*kept[::2], *range(600, 700)], 4)})
    taken += pages
    ids, rows = (np.concatenate([page.columns[name] for page in taken]) for name in ("id", "weights"))
    assert sorted(ids) == list(range(600))
    assert (rows == numbered(ids, 4)[1]).all()


def test_a_scan_has_every_row_once_across_compaction_growth_and_restarts(tmp_path):
    (path,) = lay_out(tmp_path)
    kept, found, cursor = np.arange(0, 3000, 5), [], 0
    with DurableShard(path) as shard:
        for name in ("earlier", "t"):
            shard.create(name, 4)
        shard.drop("earlier")
        shard.assign({"t": numbered(range(3000), 4)})
    for life in range(10**3):
        with DurableShard(path) as shard:
            shard.table("t").family.block_rows = 256
            ids, _, cursor = shard.store.scan(shard.table("t").id, cursor)
            found += ids.tolist()
            if cursor is None:
                break
            if life == 1:
                shard.delete({"t": np.setdiff1d(np.arange(3000), kept)})
            if life == 3:
                shard.assign({"t": numbered(range(3000, 4000), 4)})
            shard.snapshot()
    assert life > 3
    assert len(found) == len(set(found))
    assert set(found) >= set(kept)
