"""Shards that are unreachable, stopped, dead or restarted. Each wait ends, with an error that names the shard."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from embedshard_server.placement import place_shards
from embedshard_server.supervisor import Supervisor
from tests.raw import SERVICE, RawShard, failure

IDS, ONES = np.arange(20), np.ones((20, 4))


def create(client, name="users"):
    return client.create_table(name, 4, optimizer=es.SGD(lr=1), initializer=es.Zeros())


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def patiently(call):
    """With the short timeouts of these tests, a busy machine can make a healthy shard late."""
    for _ in range(40):
        with suppress(es.Unavailable):
            return call()
    return call()


@pytest.fixture
def impatient(server, transport):
    client = patiently(lambda: es.connect(server.address, timeout=0.4, transport=transport))
    yield client
    patiently(client.flush)
    client.close()


@pytest.fixture
def port():
    """A socket that holds a port. Connections are refused until it listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def test_a_port_that_stays_closed_is_named_as_the_cause(port):
    address = f"127.0.0.1:{port.getsockname()[1]}"
    with pytest.raises(es.Unavailable, match=f"{address}: connection refused"):
        es.connect(address, timeout=0.5)


def test_a_port_that_never_answers_is_reported_at_the_timeout(port):
    port.listen()
    address = f"127.0.0.1:{port.getsockname()[1]}"
    with pytest.raises(es.Unavailable, match=f"{address} did not answer within 0.2 s"):
        es.connect(address, timeout=0.2)


def test_a_stopped_shard_is_named_and_gets_its_pushes_when_it_goes_on(server, impatient, table):
    own = patiently(lambda: impatient.table(table.name))
    with RawShard(server.address) as shard:
        elsewhere = shard.own_ids(3)
    patiently(lambda: own.lookup(IDS))
    with stopped(server.pids[1]):
        own.push(IDS, ONES)
        assert (patiently(lambda: own.lookup(elsewhere)) == -1).all()
        for call in (impatient.flush, lambda: own.lookup(IDS), lambda: own.delete([-1])):
            with pytest.raises(es.Unavailable, match=f"shard 1 at {server.addresses[1]} did not answer"):
                call()
    assert (patiently(lambda: own.lookup(IDS)) == -1).all() and table.step == 1


def test_calls_that_a_shard_passes_on_name_the_stopped_one_and_can_be_repeated(server, table):
    named, request = f"shard 1 at {server.addresses[1]}", pb.LookupRequest(table=table.name, ids=IDS)
    with (
        es.connect(server.address, timeout=2) as waiting,
        RawShard(server.address) as gateway,
        ThreadPoolExecutor(1) as pool,
        stopped(server.pids[1]),
    ):
        lookup = gateway.channel.unary_unary(f"/{SERVICE.full_name}/Lookup")
        plain = pool.submit(failure, lookup, request.SerializeToString(), timeout=2)
        with pytest.raises(es.Unavailable, match=named):
            waiting.table(table.name).set_optimizer(es.SGD(lr=2))
        assert named in plain.result()[1]
    table.set_optimizer(es.SGD(lr=2))
    table.push(IDS, ONES)
    assert (table.lookup(IDS) == -2).all()


def test_pushes_to_a_stopped_shard_meet_back_pressure_and_none_is_lost(server, impatient, table):
    own, accepted = patiently(lambda: impatient.table(table.name)), 0
    with stopped(server.pids[1]), pytest.raises(es.Unavailable, match="did not answer"):
        while accepted < 10_000:
            own.push(IDS, ONES)
            accepted += 1
    patiently(impatient.flush)
    assert (table.lookup(IDS) == -accepted).all()


def test_a_dead_shard_is_named_by_every_call(devices):
    with es.local(shards=2, devices=devices) as server, RawShard(server.address) as gateway:
        with es.connect(server.address) as creator:
            create(creator)
        client = patiently(lambda: es.connect(server.address, timeout=1))
        table, named = patiently(lambda: client.table("users")), f"shard 1 at {server.addresses[1]}"
        patiently(lambda: table.lookup(IDS))
        os.kill(server.pids[1], signal.SIGKILL)
        table.push(IDS, ONES)
        for call in (lambda: table.lookup(IDS), client.flush, client.status, client.close):
            with pytest.raises(es.Unavailable, match=named):
                call()
        for code, message in (
            failure(gateway.Lookup, table="users", ids=IDS),
            failure(gateway.Push, table="users", ids=IDS, values=ONES.ravel()),
        ):
            assert code == "UNAVAILABLE" and named in message


def test_a_server_restarted_on_the_same_port_is_an_error_for_the_clients_that_knew_it(devices):
    def start(port):
        return Supervisor(place_shards(shards=1, devices=devices.split(",")[0], port=port))

    with ExitStack() as stack:
        with start(0) as first:
            address = first.shards[0].address
            writer, reader, maker = (stack.enter_context(es.connect(address)) for _ in range(3))
            tables = [create(writer), reader.table("users")]
            tables[0].assign(IDS, ONES)
            tables[1].lookup(IDS)
        stack.enter_context(start(int(address.rpartition(":")[2])))
        fresh = create(stack.enter_context(es.connect(address)))
        with pytest.raises(es.StateLost, match=f"shard 0 at {address}"):
            create(maker)
        for table in tables:
            with pytest.raises(es.StateLost, match=f"shard 0 at {address}"):
                table.lookup(IDS)
            with pytest.raises(es.StateLost):
                table.push(IDS, ONES)
        assert (len(fresh), fresh.step) == (0, 0)
