"""What a connected client sees when its shard stops."""

from embedshard_server.config import ShardConfig
from embedshard_server.rpc import shard as shard_module
from tests.cli.processes import python, read_until

CLIENT = """
import sys, embedshard as es
with es.connect(sys.argv[1], transport="grpc") as client:
    client.create_table("users", 2).lookup([1])
    print("connected", flush=True)
    sys.stdin.read()
"""


def test_a_stop_puts_no_line_of_grpcs_in_a_clients_output(monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    monkeypatch.setattr(shard_module, "_STOP_GRACE", 1.5)  # enough on a loaded machine
    shard = shard_module.Shard(ShardConfig("cluster", 0, 1))
    shard.recover()
    shard.start([shard.port], print)
    with python("-c", CLIENT, f"127.0.0.1:{shard.port}") as client:
        try:
            read_until(client, "connected")
        finally:
            shard.stop()
        assert client.communicate(timeout=60) == ("", "")
