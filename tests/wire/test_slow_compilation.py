"""A table whose kernels take longer to compile than its client waits."""

import threading

import pytest

import embedshard as es
from embedshard_server.config import ShardConfig
from embedshard_server.rpc.shard import Shard
from embedshard_server.store.store import Store
from tests.proxy import eventually


@pytest.fixture
def shard():
    """It runs in this process."""
    shard = Shard(ShardConfig("cluster", 0, 1))
    shard.recover()
    shard.start([shard.port], print)
    yield shard
    shard.stop()


def test_the_error_explains_the_wait_and_a_second_call_gets_the_table(shard, monkeypatch):
    compiled, prepare = threading.Event(), Store.prepare

    def prepare_slowly(store, entry):
        compiled.wait(60)
        return prepare(store, entry)

    monkeypatch.setattr(Store, "prepare", prepare_slowly)
    address = f"127.0.0.1:{shard.port}"
    try:
        with es.connect(address, timeout=2) as hasty, es.connect(address) as patient:
            with pytest.raises(es.Unavailable, match=r"within 2 s.*compile code.*try again.*timeout="):
                hasty.create_table("users", 4, initializer=es.Zeros())
            compiled.set()
            eventually(lambda: patient.tables() == ["users"])
            assert not patient.create_table("users", 4, initializer=es.Zeros()).lookup([1]).any()
    finally:
        compiled.set()


def test_a_server_that_has_stopped_is_not_said_to_compile(shard):
    with es.connect(f"127.0.0.1:{shard.port}", timeout=2) as client:
        shard.stop()
        with pytest.raises(es.Unavailable, match="refused") as raised:
            client.create_table("users", 4)
    assert "compile" not in str(raised.value)
