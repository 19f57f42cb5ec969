"""A shard outlives a time in which the system gives it no threads, and a handler that runs out of memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import embedshard as es
from tests.raw import RawShard, failure

RMSPROP = Path(__file__).parents[2] / "examples" / "rmsprop.py"
# Shards run it as a part of a module of optimizers.
SCARCITY = """
import os, threading
from embedshard_server.store.store import Store

def failing(method, flag, error):
    def call(*arguments):
        if os.path.exists(os.path.join(os.path.dirname(__file__), flag)):
            open(os.path.join(os.path.dirname(__file__), "struck"), "w").close()
            raise error
        return method(*arguments)
    return call

threading.Thread.start = failing(threading.Thread.start, "threads", RuntimeError("can't start new thread"))
Store.scan = failing(Store.scan, "memory", MemoryError())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scarce")


@pytest.fixture(scope="module")
def server(folder):
    (folder / "scarcity.py").write_text(RMSPROP.read_text() + SCARCITY)
    with es.local(
        2, "cpu", optimizers=[folder / "scarcity.py"], checkpoint_dir=folder / "checkpoints"
    ) as server:
        yield server


@contextmanager
def lacking(folder, what):
    (folder / what).touch()
    try:
        yield
    finally:
        (folder / what).unlink()
    (folder / "struck").unlink()


def test_no_call_ends_a_shard_that_cannot_start_a_thread(server, table, folder):
    table.assign([1], np.ones((1, 4)))
    table.client.checkpoint("before")
    with lacking(folder, "threads"), es.connect(server.address, timeout=1) as hasty:
        calls = [
            lambda: hasty.checkpoint("during"),
            lambda: hasty.create_table("during", 4),
            lambda: hasty.prune_checkpoints(5),
            lambda: es.connect(server.address, timeout=1, transport="grpc").table(table.name).lookup([1]),
        ]
        with ThreadPoolExecutor(8) as pool:
            for future in [pool.submit(call) for call in 2 * calls]:
                with suppress(es.Unavailable, es.Conflict):
                    future.result()
    assert table.lookup([1]).tolist() == [[1] * 4]
    assert table.client.checkpoint("after").rows == 1


def test_a_handler_that_runs_out_of_memory_fails_alone(server, table, folder):
    with lacking(folder, "memory"), RawShard(server.address) as shard:
        code, message = failure(shard.Scan, table_id=shard.table(table.name).id)
    assert (code, "MemoryError" in message) == ("UNAVAILABLE", True)
    assert list(table.scan()) == []
