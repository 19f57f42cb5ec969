import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import embedshard as es
from embedshard.wire.endpoint import SERVICE
from embedshard_server.config import ShardConfig
from embedshard_server.health_protocol import (
    CHECK,
    HEALTH,
    HealthCheckRequest,
    check_health,
)
from embedshard_server.rpc.health import CAPACITY
from embedshard_server.rpc.shard import Shard
from tests.cli.processes import python, read_until


def test_a_shard_is_live_before_its_recovery_and_ready_only_after_it(embedshard, refusal):
    shard = Shard(ShardConfig("cluster", 0, 1))
    health = ["health", "--address", f"127.0.0.1:{shard.port}"]
    assert embedshard(*health, "--live")[:2] == (0, "live\n")
    assert "may be recovering" in refusal(*health, "--timeout", 0.1)
    shard.recover()
    shard.start([shard.port], print)
    try:
        assert embedshard(*health)[:2] == (0, "ready\n")
    finally:
        shard.stop()
    assert "is not live: connection refused; is `embedshard serve` running" in refusal(*health, "--live")


def test_bad_flags_are_one_plain_line(refusal):
    assert "HOST:PORT" in refusal("health", "--address", "localhost")
    assert "positive" in refusal("health", "--timeout", "nan")


@pytest.fixture(scope="module")
def guarded():
    with es.local(devices="cpu", token="sesame") as server, grpc.insecure_channel(server.address) as channel:
        yield server, channel


def status_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, timeout=60, **options)
    return caught.value.code().name


def test_a_probe_with_no_token_gets_the_answer_for_the_service_that_it_names(guarded):
    _, channel = guarded
    assert check_health(channel, "", 60).serving and check_health(channel, SERVICE.full_name, 60).serving
    assert status_of(check_health, channel, "other") == "NOT_FOUND"


def test_a_probe_with_no_token_is_not_waited_for_and_must_be_small(guarded):
    def never():
        time.sleep(5)
        yield b""

    _, channel = guarded
    assert status_of(channel.stream_unary(CHECK), never()) == "RESOURCE_EXHAUSTED"
    assert status_of(check_health, channel, "x" * 2000) == "RESOURCE_EXHAUSTED"


def test_huge_requests_with_no_token_do_not_reach_the_shards_memory(guarded):
    def peak():
        return (
            int(Path(f"/proc/{server.pids[0]}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        )

    server, channel = guarded
    huge, before = HealthCheckRequest(service="x" * 60 * 2**20).SerializeToString(), peak()
    for _ in range(3):
        assert status_of(channel.unary_unary(CHECK), huge) == "RESOURCE_EXHAUSTED"
        assert status_of(channel.unary_unary(f"/{SERVICE.full_name}/Lookup"), huge) == "UNAUTHENTICATED"
    assert status_of(channel.unary_unary(CHECK), huge, compression=grpc.Compression.Gzip) == "UNIMPLEMENTED"
    assert peak() - before < 2 * len(huge)  # receiving one whole takes three copies


def test_the_server_and_the_command_need_no_health_package(tmp_path):
    (tmp_path / "grpc_health.py").write_text("raise ImportError('it is not installed')")
    run = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); from embedshard_server.__main__ import main; main()"
    )
    with python("-c", run, tmp_path, "serve", "--port", 0, "--shards", 2, "--in-memory") as server:
        address = read_until(server, "Serving at").split()[-1]
        with python("-c", run, tmp_path, "health", "--address", address, "--timeout", 60) as probe:
            assert probe.communicate(timeout=120) == ("ready\n", "")


def test_reflection_describes_the_standard_messages(server):
    standard = pytest.importorskip("grpc_health.v1.health_pb2")  # and both can be loaded in one process
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol=HEALTH)
    with grpc.insecure_channel(server.address) as channel:
        (reply,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([request]), timeout=60
        )
    ours = FileDescriptorProto.FromString(reply.file_descriptor_response.file_descriptor_proto[0])
    theirs = FileDescriptorProto.FromString(standard.DESCRIPTOR.serialized_pb)
    assert (ours.package, ours.service[0].name) == (theirs.package, theirs.service[0].name)
    assert ours.service[0].method[0] == theirs.service[0].method[0]
    for own in ours.message_type:
        (other,) = (message for message in theirs.message_type if message.name == own.name)
        assert own.enum_type == other.enum_type
        assert [(f.name, f.number, f.type) for f in own.field] == [
            (f.name, f.number, f.type) for f in other.field
        ]


def test_a_full_shard_is_named_and_stays_in_service(embedshard, devices):
    with (
        es.local(shards=2, devices=devices, memory_budget="4MiB", token="sesame") as server,
        es.connect(server.address, token="sesame") as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        command = ["health", "--address", server.address, "--timeout", 60]
        assert embedshard(*command) == (0, "ready\n", "")
        assert check_health(channel, CAPACITY, 60) == (True, [])
        table = client.create_table("t", 64, optimizer=es.SGD(lr=1))
        with pytest.raises(es.Full):
            for start in range(0, 10**6, 1000):
                table.assign(np.arange(start, start + 1000), np.ones((1000, 64), np.float32))
        with pytest.raises(es.Full):  # now on both shards
            table.assign(np.arange(-20_000, 0), np.ones((20_000, 64), np.float32))
        assert check_health(channel, "", 60) == (True, ["0", "1"])
        assert check_health(channel, SERVICE.full_name, 60) == (True, ["0"])
        assert check_health(channel, CAPACITY, 60) == (False, ["0", "1"])
        status, output, errors = embedshard(*command)
        assert (status, output) == (0, "ready\n")
        assert "shard 0 is full" in errors and "shard 1 is full" in errors
        client.drop_table("t")
        assert check_health(channel, CAPACITY, 60) == (True, [])
