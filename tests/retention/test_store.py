"""Policies in one shard's store."""

import numpy as np
import pytest

import embedshard as es
from embedshard.limits import BLOCK_BYTES
from embedshard_server.devices.budget import Budget
from embedshard_server.store import clock
from tests.kernels.harness import DEVICES, Shard, device_named
from tests.retention.model import POLICIES, TABLE, WIDTH, Model, assert_same, write_to_both


@pytest.fixture
def shard():
    with Shard(device_named("cpu")) as shard:
        yield shard


def push(shard, ids, name="t"):
    shard.push({name: (ids, np.ones((len(ids), WIDTH)))})


@pytest.mark.parametrize(
    ("device", "policies"),
    [*(("cpu", name) for name in POLICIES), *((d, "all") for d in DEVICES if d != "cpu")],
)
def test_random_writes_match_the_model(device, policies, wall):
    rng, model = np.random.default_rng(1), Model(wall, **POLICIES[policies])
    with Shard(device_named(device)) as shard:
        shard.create("t", WIDTH, **TABLE, **POLICIES[policies])
        for _ in range(100):
            write_to_both(shard, model, rng)
            wall.seconds += int(rng.integers(3))
            assert_same(shard, model)
    assert model.lost > 100


@pytest.mark.parametrize("policy", [es.LeastRecent(9000), es.LeastFrequent(9000)])
def test_a_large_table_evicts_exactly_the_lowest_rows(shard, wall, policy):
    rng, model = np.random.default_rng(2), Model(wall, evict=policy)
    shard.create("t", WIDTH, **TABLE, evict=policy)
    for _ in range(15):
        push(shard, ids := np.unique(rng.integers(30_000, size=1200)))
        model.write("push", ids, np.ones(len(ids)))
    assert model.lost > 2000
    assert sorted(np.concatenate([ids for ids, _ in shard.scan("t")]).tolist()) == sorted(model.values())


@pytest.mark.parametrize("policies", [{"expire": es.AfterSteps(2)}, {"evict": es.LeastRecent(1)}])
def test_a_row_that_comes_back_has_fresh_weights_and_state(shard, policies):
    shard.create("t", WIDTH, es.Adagrad(lr=0.5), **policies)
    first = shard.lookup("t", [7])
    push(shard, [7])
    once = shard.lookup("t", [7])
    for row_id in (7, 8, 9):
        push(shard, [row_id])
    assert (shard.lookup("t", [7]) == first).all()
    with pytest.raises(es.NotFound, match="no row for id 7"):
        shard.lookup("t", [7], "error")
    push(shard, [7])
    assert (shard.lookup("t", [7]) == once).all()


def test_tables_with_and_without_policies_share_a_push(shard):
    for name, policies in {"a": {}, "b": {"admit": es.AfterPushes(2)}, "c": {}}.items():
        shard.create(name, WIDTH, **TABLE, **policies)
    for _ in range(3):
        shard.push(dict.fromkeys("abc", ([5], np.ones((1, WIDTH)))))
    assert [shard.lookup(name, [5])[0, 0] for name in "abc"] == [-3, -2, -3]
    assert shard.table("a").family is shard.table("c").family


@pytest.mark.parametrize(
    "policies",
    [
        {"admit": es.AfterPushes(2, counters=1000)},
        {"expire": es.AfterSteps(20)},
        {"evict": es.LeastFrequent(5000)},
    ],
)
def test_endless_ids_take_bounded_memory_which_a_drop_returns(shard, policies):
    shard.create("t", WIDTH, **TABLE, **policies)
    used = []
    for step in range(300):
        push(shard, np.arange(500) + 500 * step)
        used.append(shard.host_budget.used)
    assert 0 < used[100] == used[-1]
    shard.drop("t")
    assert shard.host_budget.used == 0


def test_counters_beyond_the_budget_refuse_the_push():
    with Shard(device_named("cpu"), host_budget=Budget(2**20, "memory")) as shard:
        shard.create("t", WIDTH, **TABLE, admit=es.AfterPushes(2))
        with pytest.raises(es.Full, match="budget"):
            push(shard, [1])
        assert (shard.step("t"), shard.host_budget.used) == (1, 0)


def test_a_push_to_stored_rows_needs_no_counters():
    with Shard(device_named("cpu"), host_budget=Budget(2**20, "memory")) as shard:
        shard.create("t", WIDTH, **TABLE, admit=es.AfterPushes(2))
        shard.assign({"t": ([1], np.zeros((1, WIDTH)))})
        push(shard, [1])
        assert shard.lookup("t", np.array([1])).all()


def test_a_full_shard_makes_room_from_expired_rows(wall):
    with Shard(device_named("cpu"), host_budget=Budget(300_000, "memory")) as shard:
        shard.create("t", WIDTH, **TABLE, expire=es.AfterSeconds(5))
        push(shard, np.arange(6000))
        wall.seconds += 5
        push(shard, np.arange(6000, 12_000))
        assert shard.count("t") == 6000


def test_a_clock_that_goes_back_revives_nothing(shard, wall):
    shard.create("t", WIDTH, **TABLE, expire=es.AfterSeconds(5))
    push(shard, [1])
    wall.seconds += 5
    assert shard.count("t") == 0
    wall.seconds -= 5
    assert shard.count("t") == 0


@pytest.mark.parametrize("device", DEVICES)
def test_admission_takes_the_largest_block(device):
    ids = np.arange(BLOCK_BYTES // 4096)
    with Shard(device_named(device)) as shard:
        shard.create("t", 1024, **TABLE, admit=es.AfterPushes(2, counters=2**14))
        for chosen in (ids[1:], ids):
            shard.push({"t": (chosen, np.repeat(chosen[:, None] + 1, 1024, 1))})
        assert shard.lookup("t", ids[::51])[:, -1].tolist() == [0, *(-1 - ids[51::51])]


def test_a_jump_of_the_time_of_day_neither_expires_rows_nor_stops_expiry(shard, wall, monkeypatch):
    shard.create("t", WIDTH, **TABLE, expire=es.AfterSeconds(5))
    push(shard, [1])
    with monkeypatch.context() as patch:
        patch.setattr(clock.time, "time_ns", lambda: (wall.seconds + 10**8) * 10**9, raising=False)
        assert shard.count("t") == 1
    wall.seconds += 5
    assert shard.count("t") == 0


def test_rows_hardly_age_while_the_shard_is_frozen(shard, wall):
    shard.create("t", WIDTH, **TABLE, expire=es.AfterSeconds(60))
    push(shard, [1])
    wall.seconds += 10**5
    assert shard.count("t") == 1
