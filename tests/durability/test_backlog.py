"""Writes that wait for slow storage take no more memory than the shard can spare."""

import threading

import numpy as np
import pytest

import embedshard as es
from embedshard_server.durability import disk, log
from embedshard_server.store import capture
from tests.durability.shard import DurableShard

ROWS = {"t": (np.arange(1000), np.ones((1000, 16), np.float32))}


@pytest.fixture
def shard(path):
    with DurableShard(path) as shard:
        shard.create("t", width=16, optimizer=es.SGD(lr=1))
        shard.push(ROWS)
        shard.journal.backlog = 2**15
        yield shard


def test_a_write_waits_once_the_logs_queue_has_the_memory_that_can_be_spared(shard, monkeypatch):
    resumed, write_at = threading.Event(), disk.write_at
    with monkeypatch.context() as patch:
        patch.setattr(disk, "write_at", lambda *arguments: resumed.wait() and write_at(*arguments))
        patch.setattr(log, "_PATIENCE", 0.01)
        patch.setattr(shard.journal, "wait", lambda *_: None)  # a push does not wait to be acknowledged
        try:
            shard.push(ROWS)
            with pytest.raises(es.Unavailable, match="has not finished a write"):
                shard.push(ROWS)
        finally:
            resumed.set()


def test_a_save_that_stalls_is_given_up_once_it_has_the_memory_that_can_be_spared(shard, monkeypatch):
    monkeypatch.setattr(capture, "_PATIENCE", 0.01)
    with shard.store.lock:
        stalled = shard.store.capture({shard.table("t").id: 0})
    shard.push(ROWS)
    shard.push(ROWS)
    with pytest.raises(es.StorageError, match="did not keep up"):
        list(stalled.pages())
