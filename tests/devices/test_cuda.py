"""Staging, growth and the lack of memory, with a store on the emulated card."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import embedshard as es
from embedshard.errors import Full
from embedshard.limits import BLOCK_BYTES, BLOCK_ROWS
from embedshard_server.devices.pinned import SLAB_BYTES
from embedshard_server.store.write import Kind
from tests.devices.scenarios import (
    LARGE,
    MANY,
    PAGE,
    ROWS_IN_PAGE,
    WIDTH,
    calls_during,
    leave_free,
    numbers,
    shard_on,
    start_lookup,
)
from tests.emulation import emulated_device
from tests.kernels.harness import Shard

ADAM = es.Adam(lr=0.1)  # three arrays


def test_a_push_returns_before_the_card_has_done_it():
    device = emulated_device()
    shard_on(device).push({"t": ([1, 2], numbers(2, 0))})
    assert device.driver.done == 0 < device.driver.calls["launch"]


def test_host_arrays_may_change_once_a_lookup_has_started():
    shard, ids = shard_on(emulated_device()), np.arange(5)
    shard.assign({"t": (ids, numbers(5, 0))})
    block = shard.block({"t": (ids, None)})
    data = bytearray(block.data)
    (result,) = shard.store.lookup(block._replace(data=data), "error")
    data[:] = bytes(len(data))
    assert_array_equal(result(), numbers(5, 0))


def test_steady_traffic_takes_no_more_memory():
    device, ids = emulated_device(), np.arange(9)
    shard, driver = shard_on(device), device.driver

    def traffic():
        for _ in range(MANY):
            shard.push({"t": (ids, numbers(9, 0))})
            shard.lookup("t", ids)

    traffic()
    free = driver.free_memory()
    calls = calls_during(driver, traffic)
    assert driver.free_memory() == free
    assert not calls.keys() & {"pinned", "map", "event", "stream", "compile"}


def test_a_view_of_fetched_rows_keeps_its_values():
    shard = shard_on(emulated_device())
    shard.assign({"t": ([0, 1, 2], numbers(3, 0))})
    view = memoryview(start_lookup(shard, [0, 1])()[1])
    for _ in range(MANY):
        shard.lookup("t", [2, 2])
    assert_array_equal(view, numbers(3, 0)[1])


def test_lookups_that_nobody_waits_for_do_not_pile_up():
    device = emulated_device()
    shard = shard_on(device)
    shard.assign({"t": ([0], numbers(1, 0))})
    for _ in range(3 * MANY):
        start_lookup(shard, [0])
    assert 0 < device.driver.calls["launch"] - device.driver.done <= 16


def test_a_thread_makes_each_card_current_when_it_turns_to_it():
    devices = [emulated_device(index=index) for index in range(2)]
    shards = [shard_on(device) for device in devices]

    def work():
        for shard in shards * 2:
            shard.push({"t": ([0], numbers(1, 0))})
            shard.lookup("t", [0])

    with ThreadPoolExecutor(1) as thread:
        assert calls_during(devices[0].driver, lambda: thread.submit(work).result())["enter"] == 2


@pytest.mark.parametrize("width", [1, BLOCK_BYTES // 4 // 64])
def test_the_largest_blocks_fit_the_buffers(width):
    shard, count = Shard(emulated_device()), min(BLOCK_ROWS, BLOCK_BYTES // (4 * width))
    shard.create("t", width, es.SGD(lr=1.0), es.Zeros())
    ids, gradient = np.arange(count), np.arange(count * width, dtype=np.float32).reshape(count, width)
    shard.push({"t": (ids, gradient)})
    assert_array_equal(shard.lookup("t", ids), -gradient)


def test_values_larger_than_a_slab_of_pinned_memory_arrive():
    device = emulated_device()
    driver, values = device.driver, np.arange(SLAB_BYTES // 8 + 3, dtype=np.int64).reshape(-1, 1)
    held = device.hold(values)
    device.synchronize()
    assert_array_equal(driver.peek(held.ptr, values.nbytes).view(np.int64), values[:, 0])


def test_threads_may_push_and_look_up_at_once():
    shard = shard_on(emulated_device(page=PAGE))

    def work(worker):
        ids, expected = np.arange(50) + 50 * worker, 0
        for step in range(15):
            shard.push({"t": (ids, numbers(50, [worker, step]))})
            expected -= numbers(50, [worker, step])
            assert_array_equal(shard.lookup("t", ids), expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_many_tables_take_as_many_launches_and_copies_as_one():
    device, names = emulated_device(), [f"t{number}" for number in range(26)]
    shard, ids = shard_on(device, *names), np.arange(3)
    gradients = {name: (ids, numbers(3, seed)) for seed, name in enumerate(names)}
    shard.push(gradients)
    one = calls_during(device.driver, lambda: shard.push({"t0": (ids, np.zeros((3, WIDTH)))}))
    assert calls_during(device.driver, lambda: shard.push(gradients)) == one
    assert one["launch"] == 1
    rows = {}
    calls = calls_during(device.driver, lambda: rows.update(shard.lookup_together(dict.fromkeys(names, ids))))
    assert (calls["upload"], calls["launch"], calls["download"]) == (1, 1, 1)
    for name in names:
        assert_array_equal(rows[name], -2 * gradients[name][1])


def test_a_push_has_one_upload_also_when_its_arguments_outgrow_their_pinned_buffer():
    device, ids = emulated_device(), np.arange(LARGE - 1)
    shard, steps = shard_on(device), BLOCK_BYTES // numbers(LARGE, 0).nbytes
    for step in range(steps):
        shard.push({"t": (ids + step * len(ids), numbers(len(ids), step))})
    assert (device.driver.calls["upload"], device.driver.calls["launch"]) == (steps, 3 * steps)
    for step in range(steps):
        assert_array_equal(shard.lookup("t", ids + step * len(ids)), -numbers(len(ids), step))


def test_a_write_whose_arguments_exceed_one_upload_is_applied_whole():
    device, ids = emulated_device(), np.arange(LARGE - 1)
    shard, values = shard_on(device), [numbers(len(ids), seed) for seed in range(20)]
    blocks = [shard.block({"t": (ids + k * len(ids), own)}) for k, own in enumerate(values)]
    shard.write(Kind.ASSIGN, blocks)
    assert device.driver.calls["upload"] == 2
    for k, own in enumerate(values):
        assert_array_equal(shard.lookup("t", ids + k * len(ids)), own)


def test_a_block_with_no_rows_launches_nothing():
    device = emulated_device()
    shard = shard_on(device)
    shard.push({"t": ([], np.empty((0, WIDTH)))})
    assert shard.store.lookup(shard.block({"t": ([], None)}), "init") == []
    assert (shard.step("t"), device.driver.calls["launch"]) == (1, 0)


def test_rows_grow_in_place_to_fill_the_card():
    device, count = emulated_device(page=PAGE), 60 * ROWS_IN_PAGE
    shard, driver, values = shard_on(device), device.driver, numbers(count, 0)
    leave_free(driver, values.nbytes)  # no room for a second copy
    for ids in np.split(np.arange(count), 60):
        shard.assign({"t": (ids, values[ids])})
    assert (driver.calls["reserve"], driver.calls["unmap"], driver.calls["download"]) == (1, 0, 0)
    assert_array_equal(shard.lookup("t", np.arange(count)), values)


def test_dropping_the_last_table_of_a_kind_gives_its_memory_back():
    device = emulated_device(page=PAGE)
    shard, driver = shard_on(device, "t", "u", optimizer=ADAM), device.driver
    for name in "tu":
        shard.push({name: (np.arange(200), numbers(200, 0))})
    shard.drop("t")
    assert sum(driver.mapped.values()) >= device.budget.used >= 200 * 3 * WIDTH * 4
    shard.drop("u")
    assert (driver.mapped, driver.reserved, device.budget.used) == ({}, {}, 0)


@pytest.mark.parametrize("kept", [1, 5 * 2**20 + 1, 100 * 2**20 + 1, 700 * 2**20 + 1])
def test_shrinking_an_array_that_grew_at_once_gives_its_memory_back(kept):
    device = emulated_device()
    rows, driver = device.rows(1, np.dtype(np.uint8)), device.driver
    rows.resize(900 * 2**20)
    rows.resize(kept)
    assert kept <= sum(driver.mapped.values()) < kept + min(max(kept // 8, driver.page), 2**25)


def test_shrinking_keeps_the_rows_that_remain_and_growing_again_works():
    device, ids = emulated_device(page=PAGE), np.arange(20 * ROWS_IN_PAGE)
    shard, values = shard_on(device), numbers(len(ids), 0)
    shard.assign({"t": (ids, values)})
    weights = shard.table("t").family._arrays[0]
    weights.resize(100)
    assert sum(device.driver.mapped.values()) == 2 * PAGE
    weights.resize(len(ids))
    assert_array_equal(shard.lookup("t", ids[:100]), values[:100])


def test_an_array_that_cannot_grow_all_the_way_takes_no_memory():
    device = emulated_device(page=PAGE)
    rows, driver = device.rows(1, np.dtype(np.uint8)), device.driver
    rows.resize(PAGE)
    before = driver.mapped.copy()
    leave_free(driver, 5 * PAGE)
    with pytest.raises(Full):
        rows.resize(7 * PAGE)
    assert driver.mapped == before


def test_shards_on_one_card_share_less_than_its_free_memory():
    alone, sharing = emulated_device(memory=2**30), emulated_device(sharers=4, memory=2**30)
    assert 2**29 < alone.budget.limit < alone.driver.free_memory()
    assert sharing.budget.limit == alone.budget.limit // 4


def test_a_write_past_the_budget_is_refused_and_one_within_it_is_not():
    device = emulated_device(budget=100 * WIDTH * 4, page=PAGE)
    shard = shard_on(device)
    shard.assign({"t": (np.arange(99), numbers(99, 0))})
    with pytest.raises(Full, match=r"memory on cuda:0.*--memory-budget"):
        shard.assign({"t": ([0, 99, 100], numbers(3, 1))})
    shard.assign({"t": ([99], numbers(1, 1))})
    assert_array_equal(shard.lookup("t", np.arange(100)), np.concatenate([numbers(99, 0), numbers(1, 1)]))


def test_a_budget_larger_than_the_card_is_refused_at_the_card():
    device = emulated_device(budget=2**40, memory=2**27)
    rows = device.rows(WIDTH, np.dtype(np.float32))
    with pytest.raises(Full, match="cuda:0 is too small"):
        rows.resize(2**27 // (4 * WIDTH) + 1)
    assert not device.driver.mapped


class Crowded:
    """A store with rows of one kind, and a push of two blocks that grows those and starts another kind."""

    def __init__(self):
        self.device = emulated_device(page=16 * PAGE)
        self.driver, self.ids = self.device.driver, np.arange(LARGE)
        self.shard = shard_on(self.device, optimizer=ADAM)
        self.shard.create("u", WIDTH, es.SGD(lr=1.0), es.Zeros())
        self.shard.push({"t": (self.ids[:50], numbers(50, 0))})

    def push(self):
        rows = (self.ids, numbers(len(self.ids), 1))
        self.shard.write(Kind.PUSH, [self.shard.block({name: rows}) for name in "tu"])

    def count_a_step(self):
        self.shard.push({name: ([], np.empty((0, WIDTH))) for name in "tu"})

    def rows(self):
        return np.stack([self.shard.lookup(name, self.ids) for name in "tu"])


@pytest.mark.parametrize("call", ["allocate", "reserve", "map"])
def test_running_out_of_memory_anywhere_refuses_the_write_and_changes_nothing(call):
    reference = Crowded()
    before = reference.rows()
    reference.count_a_step()  # a push that finds no room is still one
    points = calls_during(reference.driver, reference.push)[call]
    assert points > 0
    for nth in range(1, points + 1):
        store = Crowded()
        for later in range(nth, nth + 20):  # every attempt to make do fails too
            store.driver.inject(call, Full, later)
        with pytest.raises(Full, match="cuda:0 is out of memory"):
            store.push()
        assert (store.shard.count("t"), store.shard.count("u")) == (50, 0)
        assert_array_equal(store.rows(), before)
        store.driver.planned.clear()
        store.push()
        assert_array_equal(store.rows(), reference.rows())
        store.shard.store.install([])
        assert (store.driver.mapped, store.driver.reserved, store.device.budget.used) == ({}, {}, 0)


def test_a_full_card_still_serves_lookups_and_deletes():
    store = Crowded()
    before = store.rows()
    store.driver.trim()
    leave_free(store.driver, 0)
    with pytest.raises(Full):
        store.push()
    assert_array_equal(store.rows(), before)
    store.shard.delete({"t": store.ids})
    assert store.shard.count("t") == 0


def test_earlier_pushes_do_not_crowd_out_later_ones():
    device, ids = emulated_device(page=PAGE), np.arange(LARGE)
    shard = shard_on(device)
    leave_free(device.driver, 3 * LARGE * WIDTH * 4)  # the rows, and two pushes on their way
    for _ in range(10):
        shard.push({"t": (ids, numbers(len(ids), 0))})
    assert_array_equal(shard.lookup("t", ids), -10 * numbers(len(ids), 0))
