"""An export is one moment of its table, whatever happens while it is under way."""

import os
import shutil
import signal
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import embedshard as es
from embedshard.interchange import download
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import error_of
from embedshard_server.rpc import exports
from tests.durability.folders import lay_out
from tests.interchange.samples import import_words
from tests.kernels.harness import Shard, device_named
from tests.proxy import Proxy, eventually
from tests.wire.test_lost_shards import stopped

WIDTH = 1024
IDS = np.arange(8000) * 7919  # with this width, more than gRPC buffers


def numbered(ids, width=WIDTH):
    return np.broadcast_to(np.asarray(ids, np.float32)[:, None], (len(ids), width))


def once(action):
    """A progress function that acts when the first rows have arrived."""
    calls = []

    def progress(done):
        calls.append(done)
        if len(calls) == 1:
            action()

    progress.calls = calls
    return progress


def assert_holds(path, ids):
    with np.load(path) as file:
        assert np.array_equal(file["ids"], np.sort(ids))
        assert np.array_equal(file["rows"], numbered(file["ids"], file["rows"].shape[1]))


def spill_files(pid):
    """The files without a name that a process has open."""
    targets = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(descriptor))
    return {target for target in targets if target.endswith("(deleted)") and "memfd" not in target}


@pytest.fixture(scope="module")
def durable(tmp_path_factory, devices):
    folder = tmp_path_factory.mktemp("exported") / "data"
    lay_out(folder, 1, 2**22)
    with es.local(1, devices.split(",")[0], data_dir=folder, token="full", read_token="reader") as server:
        with es.connect(server.address, token="full") as client:
            table = client.create_table("users", WIDTH)
            table.assign(-1 - IDS[:800], numbered(IDS[:800]))
            table.assign(IDS, numbered(IDS))
            table.delete(-1 - IDS[:800])  # so that a restart from a snapshot changes every row's slot
        yield server


@pytest.fixture
def wide(client, new_table):
    """`wide(**options)` is a table that has `IDS`, and is dropped after the test."""
    with ExitStack() as stack:

        def create(**options):
            table = new_table(WIDTH, **options)
            stack.callback(client.drop_table, table.name)
            table.assign(IDS, numbered(IDS))
            return table

        yield create


def test_export_with_a_read_only_token_has_every_row_though_a_shard_restarts(durable, monkeypatch):
    begin, attempts = download._Streams.begin, []
    monkeypatch.setattr(download._Streams, "begin", lambda self: attempts.append(1) or begin(self))
    progress = once(lambda: os.kill(durable.pids[0], signal.SIGKILL))
    with es.connect(durable.address, token="reader", timeout=120) as client:
        assert client.export_table("users", "out.npz", progress=progress) == len(IDS)
    assert_holds("out.npz", IDS)
    assert len(attempts) > 1 and progress.calls == sorted(progress.calls)


def test_export_gives_up_on_a_connection_that_keeps_breaking(durable, monkeypatch):
    monkeypatch.setattr(download, "_ATTEMPTS", 2)
    with (
        Proxy(durable.address) as proxy,
        es.connect(proxy.address, token="reader", transport="grpc") as client,
        pytest.raises(es.Unavailable, match="broke off 2 times, the last time at shard 0"),
    ):
        client.export_table("users", "out.npz", progress=lambda _: proxy.cut())
    assert os.listdir() == []


def test_export_names_the_shard_that_is_frozen(client, server, wide):
    table, endpoint = wide(), client._connection.links[1].endpoint

    def freeze():
        frozen.enter_context(stopped(server.pids[1]))
        endpoint._timeout = 0.3

    with ExitStack() as frozen, pytest.raises(es.Unavailable, match=r"shard 1 at .* did not answer"):
        client.export_table(table.name, "out.npz", progress=once(freeze))
    endpoint._timeout = 60


def test_export_under_eviction_has_only_rows_that_were_stored(client, server, wide):
    table = wide(evict=es.LeastRecent(len(IDS)))
    stored = IDS[table.contains(IDS)]
    with es.connect(server.address) as other:
        progress = once(lambda: other.table(table.name).push(IDS + 1, numbered(IDS)))
        assert client.export_table(
            table.name, "out.npz", progress=lambda done: (progress(done), other.flush())
        )
    assert table.contains(stored).mean() < 0.1
    assert_holds("out.npz", stored)


def test_expired_rows_and_counts_of_pushes_are_no_rows(client, new_table):
    table = new_table(admit=es.AfterPushes(3), expire=es.AfterSteps(2))
    table.assign([1, 2], numbered([1, 2], 4))
    for row in (7, 8, 9):
        table.push([row], np.ones((1, 4)))
    table.assign([3], numbered([3], 4))
    assert client.export_table(table.name, "out.npz") == 1
    assert_holds("out.npz", [3])


def test_npy_has_first_values_for_rows_that_are_written_only_later(client, new_table, small_pieces):
    table = new_table(rows=300, initializer=es.Normal(), dtype="bfloat16")
    table.assign(np.r_[40:110, 200], np.ones((71, 4)))
    before = table.lookup(range(300))
    client.export_table(table.name, "out.npy", progress=once(lambda: table.assign(range(300), before + 1)))
    assert np.array_equal(np.load("out.npy"), before)


def test_export_is_one_cut_of_its_own_clients_pushes(client, table):
    ids, ended = np.arange(64), threading.Event()

    def train():
        while not ended.wait(0.0001):
            table.push(ids, np.full((64, 4), -1))

    table.push(ids, np.full((64, 4), -1))
    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(20):
            client.export_table(table.name, "out.npy", overwrite=True)
            assert len(np.unique(np.load("out.npy"))) == 1
    finally:
        ended.set()
        trainer.join()


def test_table_that_is_replaced_before_its_rows_have_arrived_fails_the_export(client, wide):
    name = wide().name
    with pytest.raises(es.Replaced, match="meanwhile"):
        client.export_table(name, "out.npz", progress=once(lambda: import_words(client, name, ["a"])))
    assert os.listdir() == ["words.npz"]


def test_reader_that_stalls_holds_up_no_write_and_leaves_nothing_behind(server_with, name):
    server, ids = server_with(1), np.arange(48_000)  # more than a capture may keep in memory
    with es.connect(server.address) as client:
        table, link = client.create_table(name, WIDTH), client._connection.links[0]
        for part in np.split(ids, 12):
            table.assign(part, numbered(part))
        before = spill_files(server.pids[0])
        request = pb.ExportRequest(table_id=table._known.id, epoch=table._known.epoch)
        slow, dead = (link.endpoint.replies("Export", request) for _ in range(2))
        assert next(slow).rows == next(dead).rows == len(ids)
        for part in np.split(ids, 12):
            table.delete(part)
        eventually(lambda: len(spill_files(server.pids[0]) - before) == 2)
        dead.cancel()
        eventually(lambda: len(spill_files(server.pids[0]) - before) == 1)
        seen = []
        for reply in slow:
            seen.append(np.frombuffer(reply.ids, np.int64))
            assert np.array_equal(
                np.frombuffer(reply.values, np.float32).reshape(-1, WIDTH), numbered(seen[-1])
            )
        assert np.array_equal(np.sort(np.concatenate(seen)), ids)
        eventually(lambda: not spill_files(server.pids[0]) - before)
        client.drop_table(name)


def test_export_of_an_unknown_table_or_epoch_is_refused(client, table):
    endpoint, known = client._connection.links[0].endpoint, table._known
    for kind, table_id, epoch in [(es.NotFound, 2**64 - 1, 0), (es.Replaced, known.id, known.epoch + 1)]:
        assert isinstance(
            error_of(
                endpoint.replies("Export", pb.ExportRequest(table_id=table_id, epoch=epoch)).exception()
            ),
            kind,
        )


def test_export_fails_rather_than_fill_the_shards_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with Shard(device_named("cpu")) as shard:
        shard.create("t", 4)
        shard.table("t").family.compile_copiers()
        shard.assign({"t": (np.arange(100), np.ones((100, 4)))})
        table, catalog = shard.table("t"), SimpleNamespace(catch_up=lambda _: None)
        request = pb.ExportRequest(table_id=table.id, epoch=table.epoch)
        replies = exports.Exports(shard.store, catalog, tmp_path).serve(request)
        next(replies)
        shard.assign({"t": (np.arange(100), np.zeros((100, 4)))})
        eventually(lambda: not shard.store.captures)
        with pytest.raises(es.Full, match="over half of the free space"):
            next(replies)
