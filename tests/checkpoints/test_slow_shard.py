"""Restores, saves and changes of the catalog while one shard of two is frozen."""

import os
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import embedshard as es
from embedshard.wire.jobs import Job
from tests.durability.folders import lay_out
from tests.proxy import eventually
from tests.raw import RawShard, RawStream, block, code_name

SUMS = {"width": 64, "optimizer": es.SGD(lr=1), "initializer": es.Zeros()}
SAVED = np.arange(12_000)  # they take most of both shards' budgets
FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("slow")


@pytest.fixture(scope="module")
def server(start, data):
    lay_out(data / "data", 2, 2**22)
    with start(
        2, data_dir=data / "data", checkpoint_dir=data / "checkpoints", memory_budget="2MiB"
    ) as server:
        with es.connect(server.address) as client:
            client.create_table("saved", **SUMS).assign(SAVED, np.ones((len(SAVED), 64)))
            client.checkpoint("large")
            client.drop_table("saved")
        yield server


@pytest.fixture
def client(server):
    with es.connect(server.address) as client:
        yield client
        for name in client.tables():
            client.drop_table(name)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def is_promised(shard):
    return shard.GetStatus().memory_used > 2**20


def assign_on(shard, name, count):
    """The refusals of an assign of so many new rows to one shard."""
    with RawStream(shard) as stream:
        rows = block(shard.table(name), shard.own_ids(count), np.ones((count, 64)))
        stream.write(1, rows, kind="ASSIGN")
        return [code_name(refusal.error) for refusal in stream.ask(awaited=1).refusals]


def test_writes_cannot_take_the_memory_that_a_restore_needs(server, client):
    client.create_table("greedy", **SUMS)
    with ThreadPoolExecutor(1) as thread, RawShard(server.addresses[0]) as first:
        with frozen(server.pids[1]):
            restore = thread.submit(client.restore, "large")
            eventually(lambda: is_promised(first))
            assert assign_on(first, "greedy", 4000) == ["RESOURCE_EXHAUSTED"]
        restore.result()
    assert (client.table("saved").lookup(SAVED) == 1).all()


def test_a_restore_that_timed_out_names_the_shard_and_never_happens(server, client):
    table = client.create_table("saved", **SUMS)
    table.assign([1], np.full((1, 64), 7))
    with es.connect(server.address, timeout=2) as hasty, RawShard(server.addresses[0]) as first:
        with (
            frozen(server.pids[1]),
            pytest.raises(es.Unavailable, match=r"^shard 1 .*the restore was cancelled$"),
        ):
            hasty.restore("large")
        client.checkpoint("after", overwrite=True)  # jobs take turns, so the restore has ended by then
        assert (len(table), table.lookup(1)[0]) == (1, 7)
        eventually(lambda: not any(shard.memory_used > 2**20 for shard in client.status().shards))
        assert assign_on(first, "saved", 4000) == []


def test_a_save_that_timed_out_never_happens(server, client):
    client.create_table("t", **SUMS)
    with (
        es.connect(server.address, timeout=2) as hasty,
        frozen(server.pids[1]),
        pytest.raises(es.Unavailable, match=r"^shard 1 .*the save was cancelled$"),
    ):
        hasty.checkpoint("late")
    client.checkpoint("after", overwrite=True)
    assert "late" not in [each.name for each in client.checkpoints()]


def test_an_interrupted_restore_is_cancelled_and_says_so(server, client, embedshard, monkeypatch):
    poll = Job.poll

    def start_and_interrupt(job):
        poll(job)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Job, "poll", start_and_interrupt)
        status, _, errors = embedshard("restore", "large", "--address", server.address)
    assert (status, errors) == (130, "embedshard: interrupted; the restore was cancelled\n")
    client.checkpoint("after", overwrite=True)
    assert client.tables() == []


def test_a_job_whose_caller_has_fallen_silent_never_happens(server, client):
    with RawShard(server.address) as shard:
        last = shard.RunJob(id="a" * 32, attempt=1, restore={"name": "large"}, lease=5)
        eventually(lambda: shard.RunJob(id="a" * 32, attempt=1, begun=True, heard=last.time).done)
        assert "cancelled" in shard.RunJob(id="a" * 32, attempt=1).error.message
    assert client.tables() == []


def test_an_existing_table_is_opened_at_once_and_a_change_names_the_frozen_shard(server, client):
    client.create_table("old", **SUMS)
    with es.connect(server.address, timeout=2) as hasty, frozen(server.pids[1]):
        assert hasty.create_table("old", **SUMS).name == "old"
        with pytest.raises(es.Unavailable, match=r"^shard 1 "):
            hasty.drop_table("old")


def test_a_folder_of_format_1_that_a_restore_overfilled_opens_whole(start, tmp_path):
    with tarfile.open(FIXTURE / "overfilled.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for _ in range(2):  # from the log, and then from a snapshot
        with start(2, data_dir=tmp_path / "data", memory_budget="2MiB", log_limit=1) as server:
            with es.connect(server.address) as client:
                assert (client.table("saved").lookup(SAVED, missing="error") == 1).all()
                assert len(client.table("greedy")) == 6000
            eventually(lambda: len(list(tmp_path.glob("data/*/*/snapshot-*/manifest.json"))) >= 2)
