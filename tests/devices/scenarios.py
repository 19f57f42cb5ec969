"""Uses of a `CudaDevice` that go wrong if any of its waits is missing. Each takes a way to open one."""

import numpy as np
from numpy.testing import assert_array_equal

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from embedshard_server.devices.pinned import SLAB_BYTES
from embedshard_server.store.write import Kind
from tests.devices.streams import Stream, rows_of
from tests.kernels.harness import Shard

WIDTH = 16
PAGE = 4096
ROWS_IN_PAGE = PAGE // (4 * WIDTH)
MANY = 40  # more than twice as many copies as a device lets wait on its stream
LARGE = 2**17 // (4 * WIDTH)  # rows that get an upload of their own


def shard_on(device, *names, optimizer=None):
    """By default a table's rows are minus the sum of their gradients."""
    shard = Shard(device)
    for name in names or ["t"]:
        shard.create(name, WIDTH, optimizer or es.SGD(lr=1.0), es.Zeros())
    return shard


def numbers(count, seed):
    """Small whole numbers, whose sums are exact."""
    return np.random.default_rng(seed).integers(-99, 99, (count, WIDTH)).astype(np.float32)


def start_lookup(shard, ids, name="t"):
    (result,) = shard.store.lookup(shard.block({name: (ids, None)}), "error")
    return result


def calls_during(driver, action):
    before = driver.calls.copy()
    action()
    return driver.calls - before


def leave_free(driver, size):
    """Let other programs take the rest of the card."""
    driver.taken += driver.free_memory() - size


def many_pushes_before_one_lookup(open_device):
    shard, expected = shard_on(open_device()), np.zeros((2 * MANY, WIDTH), np.float32)
    for step in range(MANY):
        ids, gradient = np.arange(step, step + 20), numbers(20, step)
        shard.push({"t": (ids, gradient)})
        expected[ids] -= gradient
    assert_array_equal(shard.lookup("t", np.arange(2 * MANY)), expected)


def one_write_of_many_blocks(open_device):
    shard, values = shard_on(open_device()), numbers(5 * MANY, 0)
    ids = np.arange(len(values))
    shard.write(Kind.ASSIGN, [shard.block({"t": (own, values[own])}) for own in np.split(ids, MANY)])
    assert_array_equal(shard.lookup("t", ids), values)


def many_lookups_between_writes_read_last_to_first(open_device):
    shard, ids, results = shard_on(open_device()), np.arange(7), []
    for step in range(MANY):
        shard.assign({"t": (ids, numbers(7, step))})
        results.append(start_lookup(shard, ids))
    for step, rows in [(step, results[step]()) for step in reversed(range(MANY))]:
        assert_array_equal(rows, numbers(7, step))


def lookups_that_nobody_reads(open_device):
    shard, values = shard_on(open_device()), numbers(MANY + 1, 0)
    shard.assign({"t": (np.arange(MANY + 1), values)})
    for row in range(MANY):
        start_lookup(shard, [row])
    assert_array_equal(shard.lookup("t", [MANY]), values[MANY:])


def dropping_a_table_with_work_under_way(open_device):
    shard, ids = shard_on(open_device(page=PAGE)), np.arange(3 * ROWS_IN_PAGE)
    shard.assign({"t": (ids, numbers(len(ids), 0))})
    result = start_lookup(shard, ids)
    shard.push({"t": (ids, numbers(len(ids), 1))})
    shard.drop("t")
    assert_array_equal(result(), numbers(len(ids), 0))
    shard.create("u", WIDTH, es.SGD(lr=1.0), es.Zeros())
    assert not shard.lookup("u", ids).any()


def growing_into_the_memory_of_earlier_writes(open_device):
    device, ids = open_device(page=PAGE), np.arange(LARGE + ROWS_IN_PAGE)
    shard, values = shard_on(device), numbers(len(ids), 0)
    old, new = np.split(ids, [LARGE])
    shard.assign({"t": (old, values[old])})
    leave_free(device.driver, 0)
    shard.assign({"t": (new, values[new])})
    assert_array_equal(shard.lookup("t", ids), values)


def large_pushes_that_nobody_waits_for(open_device):
    device, ids = open_device(), np.arange(LARGE)
    shard = shard_on(device)
    before = device.driver.free_memory()
    for step in range(MANY // 2):
        shard.push({"t": (ids, numbers(LARGE, step))})
    assert before - device.driver.free_memory() < 2**21 + 10 * numbers(LARGE, 0).nbytes
    assert_array_equal(shard.lookup("t", ids), -sum(numbers(LARGE, step) for step in range(MANY // 2)))


def pinned_memory_wanted_while_copies_of_it_are_queued(open_device):
    """Other requests take all pinned memory that seems to be free, and overwrite it."""
    device, ids = open_device(), np.arange(LARGE)
    shard, values = shard_on(device), numbers(LARGE, 0)

    def overwrite(pool):
        for array in [pool.take(SLAB_BYTES) for _ in range(3)]:
            array[: 2**20] = 0xFF

    block = shard.block({"t": (ids, values)})
    data = device.host_buffer(len(block.data))
    data[:] = memoryview(block.data)
    shard.write(Kind.ASSIGN, [block._replace(data=data.data)])
    del data
    overwrite(device._writes)
    assert_array_equal(shard.lookup("t", ids), values)

    device._transit.take(SLAB_BYTES)  # so that the rows of the next lookup start a slab
    start_lookup(shard, ids)
    taken = [device._transit.take(SLAB_BYTES) for _ in range(3)]
    for array in taken:
        array[: 2**20] = 0
    device.synchronize()
    assert not any(array[: 2**20].any() for array in taken)


def a_stream_that_ends_while_a_download_is_under_way(open_device):
    device, ids = open_device(), np.arange(4 * LARGE)
    shard = shard_on(device)
    with Stream(shard) as stream:
        segment = stream.lend(0, 2**21)
        # The shard answers a large read with a reply of its own, after it has started the next.
        reply = stream.ask(reads=[stream.read(segment, 0, {"t": ids}, at) for at in (0, 2**20)])
        assert len(reply.results) == 1 and device.driver.done < device.driver.calls["launch"]
    assert not device.driver.registered
    assert not shard.lookup("t", [0]).any()


def a_segment_that_is_replaced(open_device):
    device = open_device()
    shard = shard_on(device)
    shard.assign({"t": ([0, 1, 2], values := numbers(3, 0))})
    with Stream(shard) as stream:
        for row in range(3):
            segment = stream.lend(0, PAGE)
            stream.ask(reads=[read := stream.read(segment, 0, {"t": [row]})])
            assert_array_equal(rows_of(read, segment, WIDTH), values[row : row + 1])
            assert len(device.driver.registered) == 1 and device.driver.copies[-1].pinned


def a_read_that_is_refused_after_its_first_download(open_device):
    shard = shard_on(open_device())
    shard.create("u", WIDTH, es.Adam(), es.Zeros())  # of another kind, so it has a launch of its own
    shard.assign({"t": ([0], numbers(1, 0))})
    with Stream(shard) as stream:
        segment = stream.lend(0, PAGE)
        read = stream.read(segment, 0, {"t": [0], "u": [0]}, missing=pb.MISSING_ERROR)
        assert "no row" in stream.ask(reads=[read]).results[0].error.message
        segment[:] = bytes(PAGE)  # the client uses it for something else
    assert segment[:] == bytes(PAGE)


SCENARIOS = (
    many_pushes_before_one_lookup,
    one_write_of_many_blocks,
    many_lookups_between_writes_read_last_to_first,
    lookups_that_nobody_reads,
    dropping_a_table_with_work_under_way,
    growing_into_the_memory_of_earlier_writes,
    large_pushes_that_nobody_waits_for,
    pinned_memory_wanted_while_copies_of_it_are_queued,
    a_stream_that_ends_while_a_download_is_under_way,
    a_segment_that_is_replaced,
    a_read_that_is_refused_after_its_first_download,
)
