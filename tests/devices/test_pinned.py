"""Pinned memory is bounded and is not handed out twice, and the stand-in driver notices its misuse."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from embedshard.arrays import address_of
from embedshard.errors import Full
from embedshard_server.devices import cuda
from embedshard_server.devices.base import DeviceFault
from embedshard_server.devices.pinned import SLAB_BYTES, PinnedPool
from tests.devices.scenarios import PAGE, WIDTH, numbers, shard_on
from tests.devices.streams import Stream, rows_of
from tests.emulation import EmulatedDriver, emulated_device


def is_pinned(pool, array):
    return pool.holds(address_of(array))


def test_a_slab_is_used_again_only_when_no_view_of_it_is_left():
    driver = EmulatedDriver()
    pool = PinnedPool(driver.pinned, 2 * SLAB_BYTES)
    view = pool.take(100).data[8:]
    other = pool.take(SLAB_BYTES)
    assert is_pinned(pool, other) and not is_pinned(pool, pool.take(SLAB_BYTES))
    del view
    assert is_pinned(pool, pool.take(SLAB_BYTES))
    assert driver.calls["pinned"] == 2


def test_arrays_from_the_pool_do_not_overlap():
    pool, sizes = (
        PinnedPool(EmulatedDriver().pinned, SLAB_BYTES),
        (0, 1, 257, SLAB_BYTES // 2, SLAB_BYTES + 1, 3),
    )
    arrays = [pool.take(size) for size in sizes]
    for number, array in enumerate(arrays):
        array[:] = number
    for number, size in enumerate(sizes):
        assert_array_equal(arrays[number], np.full(size, number, np.uint8))


def test_a_host_that_cannot_pin_more_gives_ordinary_memory():
    driver = EmulatedDriver()
    pool = PinnedPool(driver.pinned, SLAB_BYTES)
    driver.inject("pinned", Full)
    assert [is_pinned(pool, pool.take(8)) for _ in range(2)] == [False, True]


def test_segments_beyond_the_limit_are_not_registered_until_others_are_given_up(monkeypatch):
    monkeypatch.setattr(cuda, "_MOST_REGISTERED", 3 * PAGE)
    device = emulated_device()
    shard = shard_on(device)
    shard.assign({"t": ([5], numbers(1, 0))})
    for _ in range(2):
        with Stream(shard) as stream:
            for slot, segment in enumerate([stream.lend(slot, 2 * PAGE) for slot in range(3)]):
                stream.ask(reads=[read := stream.read(segment, slot, {"t": [5]})])
                assert_array_equal(rows_of(read, segment, WIDTH), numbers(1, 0))
            assert list(device.driver.registered.values()) == [2 * PAGE]
        assert not device.driver.registered


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (lambda card: card.driver.register(card.address, PAGE), "pinned already"),
        (lambda card: card.driver.unregister(card.address + PAGE), "only the start"),
        (lambda card: card.download(card.address + 2 * PAGE - 8), "partly pinned"),
        (lambda card: (card.download(card.address), card.driver.unregister(card.address)), "was queued"),
        (lambda card: (card.memory.close(), card.driver.unregister(card.address)), "unmapped"),
        (lambda card: (card.download(card.address), card.memory.close(), card.finish()), "unmapped"),
    ],
)
def test_the_stand_in_refuses_a_misuse_of_registered_memory(misuse, reason):
    class Card:
        driver, memory = EmulatedDriver(), mmap.mmap(-1, 3 * PAGE)
        stream, source = driver.stream(), driver.allocate(16)
        address = address_of(np.frombuffer(memory, np.uint8))

        def download(self, target):
            self.driver.download(target, self.source.ptr, 16, self.stream)

        def finish(self):
            self.driver.synchronize(self.stream)

    Card.driver.register(Card.address, 2 * PAGE)
    with pytest.raises(DeviceFault, match=reason):
        misuse(Card())
