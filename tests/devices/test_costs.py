"""What requests cost on a card, counted with a real client and a whole shard on the stand-in driver.

`test_driver.py` shows that each method counted here is one call of CUDA.
"""

import os
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import embedshard as es
from embedshard.arrays import address_of
from embedshard.wire import segments
from embedshard_server.config import ShardConfig
from embedshard_server.devices import cuda, open_device
from embedshard_server.devices.pinned import SLAB_BYTES
from embedshard_server.durability.frame_writer import FrameWriter
from embedshard_server.rpc import shard as shards
from tests.devices.scenarios import WIDTH, calls_during, numbers
from tests.durability.folders import lay_out
from tests.emulation import emulated_device
from tests.proxy import eventually
from tests.wire.nearby import TRANSPORTS, nearby

WIDE = 1024
IDS = np.arange(300)  # of wide rows: a whole block of 1 MiB, and a second one


def wide_rows(seed, count=300):
    return np.tile(numbers(count, seed), WIDE // WIDTH)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """`with serve(device) as address` runs a shard with a log in this process. A second one has the same data."""
    (folder,) = lay_out(tmp_path / "data", segment_bytes=2**23)
    faults = []
    monkeypatch.setattr(os, "_exit", faults.append)

    @contextmanager
    def run(device):
        monkeypatch.setattr(shards, "open_device", lambda *_: device)
        config = ShardConfig(
            folder.parent.name, 0, 1, data_dir=str(folder), checkpoint_dir=str(tmp_path), log_limit=2**40
        )
        shard = shards.Shard(config)
        try:
            shard.recover()
            shard.start([shard.port], faults.append)
            yield f"127.0.0.1:{shard.port}"
        finally:
            shard.stop()
            shard._storage.close()

    yield run
    assert not faults


@pytest.fixture
def connect(serve):
    """`connect(width, optimizer)` gives a table on a new emulated card, with its client and driver."""
    with ExitStack() as stack:

        def open_table(width, optimizer=None, *, card=None, **options):
            device = emulated_device(**card or {})
            running = stack.enter_context(ExitStack())
            client = running.enter_context(es.connect(running.enter_context(serve(device)), **options))
            assert nearby(client) == [options.get("transport") != "grpc"]
            table = client.create_table(
                "t", width, optimizer=optimizer or es.SGD(lr=1.0), initializer=es.Zeros()
            )

            def push(ids, gradient):
                table.push(ids, gradient)
                client.flush()

            return SimpleNamespace(
                table=table, client=client, push=push, driver=device.driver, stop=running.close
            )

        yield open_table


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_small_lookup_makes_four_calls_and_one_wait(connect, transport):
    shard, ids = connect(WIDTH, transport=transport), np.arange(20)
    shard.push(ids[:10], numbers(10, 0))
    for _ in range(40):
        calls = calls_during(shard.driver, lambda: shard.table.lookup(ids))
        assert calls == {"upload": 1, "launch": 1, "download": 1, "record": 1, "wait": 1}


@pytest.mark.parametrize(
    ("settings", "new_rows", "launches", "options"),
    [
        ({}, False, 1, {}),
        ({}, False, 1, {"transport": "grpc"}),
        ({}, True, 3, {}),
        ({"clip_norm": 1.0}, False, 2, {}),
        ({"clip_norm": 1.0, "max_norm": 1.0}, True, 5, {}),
        ({"clip_norm": 1.0, "max_norm": 1.0}, True, 5, {"group": es.Group("g", rank=0, size=1)}),
    ],
    ids=["plain", "grpc", "new rows", "clipping", "everything", "everything in a group"],
)
def test_a_small_push_is_one_upload_and_its_launches_and_seldom_waits(
    connect, settings, new_rows, launches, options
):
    shard, ids = connect(WIDTH, es.SGD(lr=1.0, **settings), **options), np.arange(20)
    shard.push(ids, numbers(20, 0))  # maps the table's first page
    waits = []
    for step in range(1, 33):
        calls = calls_during(shard.driver, lambda: shard.push(ids + step * new_rows, numbers(20, step)))  # noqa: B023
        waits.append(calls.pop("synchronize", 0))
        assert calls == {"upload": 1, "launch": launches}
    assert (max(waits), sum(waits)) == (1, 2)


def test_a_small_block_in_shared_memory_needs_no_upload_of_its_own(connect):
    shard, ids = connect(16), np.arange(1900)  # with their ids, these rows are enough for a segment
    for _ in range(2):
        calls = calls_during(shard.driver, lambda: shard.push(ids, np.ones((len(ids), 16))))
    assert calls == {"upload": 1, "launch": 1}


def test_memory_that_the_card_never_writes_to_is_not_pinned(connect):
    shard = connect(WIDE, wire_dtype="bfloat16")
    shard.table.lookup(IDS)
    shard.table.contains(np.arange(10**5))
    assert shard.driver.calls["register"] == 0


def test_small_steps_keep_their_counts_while_the_pinned_memory_is_used_many_times_over(connect):
    shard, ids, gradient = connect(WIDE), IDS[:24], wide_rows(0, 24)
    steps = 2 * SLAB_BYTES // gradient.nbytes
    shard.push(ids, gradient)

    def train():
        for step in range(1, steps + 1):
            assert_array_equal(shard.table.lookup(ids), -step * gradient)
            shard.table.push(ids, gradient)
        shard.client.flush()

    each = {"upload": 2, "launch": 2, "download": 1, "record": 1, "wait": 1}
    assert calls_during(shard.driver, train) == {name: count * steps for name, count in each.items()}


def test_a_large_lookup_is_downloaded_straight_into_the_clients_memory(connect):
    shard = connect(WIDE)
    shard.push(IDS, wide_rows(0))
    assert not shard.driver.registered  # the card never touches the segment of a push
    for _ in range(3):
        shard.driver.copies.clear()
        assert_array_equal(shard.table.lookup(IDS), -wide_rows(0))
        ((start, size),) = shard.driver.registered.items()
        downloads = [copy for copy in shard.driver.copies if not copy.upload]
        assert all(start <= copy.host < start + size and copy.pinned for copy in downloads)
        assert sum(copy.size for copy in downloads) == wide_rows(0).nbytes
    assert shard.driver.calls["register"] == 1


@pytest.mark.parametrize("options", [{}, {"group": es.Group("g", rank=0, size=1)}], ids=["alone", "group"])
def test_a_large_push_is_uploaded_from_the_memory_that_the_log_writes(connect, monkeypatch, options):
    shard, logged, add_record = connect(WIDE, **options), [], FrameWriter.add_record

    def note(writer, parts):
        logged.extend(np.frombuffer(part, np.uint8) for part in parts[1:])
        add_record(writer, parts)

    monkeypatch.setattr(FrameWriter, "add_record", note)
    shard.push(IDS[:260], wide_rows(0, 260))  # the second block is small
    ends = {address_of(data) + len(data) for data in logged}
    values = [copy for copy in shard.driver.copies if copy.host + copy.size in ends]
    assert sum(copy.size for copy in values) == wide_rows(0, 260).nbytes
    assert all(copy.pinned for copy in shard.driver.copies)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_slow_log_gets_the_right_data_and_pinned_memory_stays_bounded(
    connect, serve, monkeypatch, transport
):
    monkeypatch.setattr(cuda, "_MOST_IN_WRITES", SLAB_BYTES)
    monkeypatch.setattr(cuda, "_MOST_IN_TRANSIT", 4 * SLAB_BYTES)
    shard, disk_works, add_record = (
        connect(WIDE, transport=transport),
        threading.Event(),
        FrameWriter.add_record,
    )
    monkeypatch.setattr(FrameWriter, "add_record", lambda *record: (disk_works.wait(), add_record(*record)))
    expected = -sum(wide_rows(step) for step in range(10))  # more than the one slab holds
    try:
        for step in range(10):
            shard.table.push(IDS, wide_rows(step))
            shard.table.lookup([0])  # the card has finished with the push, and only the log needs it
        assert_array_equal(shard.table.lookup(IDS), expected)
    finally:
        disk_works.set()
    shard.stop()
    assert sum(shard.driver.page_locked.values()) <= 5 * SLAB_BYTES
    assert all(copy.pinned for copy in shard.driver.copies)
    with serve(open_device("cpu")) as address, es.connect(address) as client:
        assert_array_equal(client.table("t").lookup(IDS), expected)


def test_rows_are_right_where_the_driver_refuses_to_register_memory(connect):
    shard = connect(WIDE, card={"may_register": False})
    for step in (1, 2):
        shard.push(IDS, wide_rows(0))
        assert_array_equal(shard.table.lookup(IDS), -step * wide_rows(0))
    assert shard.driver.calls["pageable"] == 4
    assert shard.driver.calls["register"] <= 2  # once for each segment


def test_segments_that_the_client_has_freed_do_not_stay_pinned(connect, monkeypatch):
    monkeypatch.setattr(segments, "_MOST_BYTES", 1_600_000)
    shard = connect(WIDE)
    for count in (40, 200, 300):  # the last frees both earlier segments, and takes the slot of one
        assert not shard.table.lookup(IDS[:count]).any()
    assert len(shard.driver.registered) == 1
    shard.client.close()
    eventually(lambda: not shard.driver.registered)
