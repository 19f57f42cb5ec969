"""Policies through snapshots and the log, in process."""

import numpy as np
import pytest

import embedshard as es
from tests.durability.folders import lay_out
from tests.durability.shard import DurableShard, contents
from tests.retention.model import POLICIES, TABLE, WIDTH, Model, assert_same, write_to_both


@pytest.mark.parametrize("policies", ["all", "capped steps", "seconds"])
def test_recovery_matches_the_model_though_rows_go_during_snapshots(tmp_path, wall, policies):
    (path,) = lay_out(tmp_path)
    rng, model = np.random.default_rng(3), Model(wall, **POLICIES[policies])

    def write(count):
        for _ in range(count):
            write_to_both(shard, model, rng)
            wall.seconds += int(rng.integers(2))

    with DurableShard(path) as shard:
        shard.create("t", WIDTH, **TABLE, **POLICIES[policies])
    for life in range(5):
        with DurableShard(path) as shard:
            assert_same(shard, model)
            write(12)
            if life % 2:
                family = shard.table("t").family
                family.block_rows = 16  # so that writes come between the snapshot's pages
                shard.snapshot(lambda: write(1))
            write(2)
            wall.seconds += 1
    assert model.lost > 100


def test_a_snapshot_holds_the_rows_of_its_moment_though_all_are_evicted(tmp_path):
    (path,) = lay_out(tmp_path)
    with DurableShard(path) as shard:
        shard.create("t", WIDTH, **TABLE, evict=es.LeastRecent(10))
        shard.push({"t": (np.arange(10), np.ones((10, WIDTH)))})
        capture = shard.journal.capture({shard.table("t").id: 0})
        shard.push({"t": (np.arange(10, 20), np.ones((10, WIDTH)))})
        assert not shard.contains("t", np.arange(10)).any()
        assert sorted(row_id for page in capture.pages() for row_id in page.ids) == list(range(10))
        capture.close()


def test_crowded_counters_decide_alike_after_a_snapshot(tmp_path):
    def run(path, interrupted):
        rng = np.random.default_rng(4)
        for half in range(2):
            with DurableShard(path) as shard:
                if not half:
                    shard.create("t", WIDTH, **TABLE, admit=es.AfterPushes(3, counters=64))
                for _ in range(15):
                    ids = np.unique(rng.integers(200, size=40))
                    shard.push({"t": (ids, np.ones((len(ids), WIDTH)))})
                if interrupted:
                    shard.snapshot()
                result = contents(shard, "t")
        return result

    plain = run(lay_out(tmp_path / "plain")[0], interrupted=False)
    assert 20 < len(plain[1]) < 170  # with room for every counter, nearly all 200 are admitted
    assert run(lay_out(tmp_path / "other")[0], interrupted=True) == plain


@pytest.mark.parametrize("policy", [es.LeastRecent(15), es.LeastFrequent(15)])
def test_a_table_that_is_only_assigned_keeps_its_latest_rows(tmp_path, policy):
    (path,) = lay_out(tmp_path)
    for life in range(6):
        with DurableShard(path) as shard:
            if not life:
                shard.create("t", WIDTH, **TABLE, evict=policy)
            for first in (10 * life, 10 * life + 5):
                shard.assign({"t": (np.arange(first, first + 5), np.ones((5, WIDTH)))})
            assert sorted(contents(shard, "t")[1]) == list(range(first + 5))[-15:]
            if life % 2:
                shard.snapshot()
