"""When a client uses shared memory, when it falls back, and what it leaves behind."""

import errno
import gc
import mmap
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import link, segments
from embedshard.wire import nearby as client_side
from embedshard_server.rpc import lent
from tests.cli.processes import read_until
from tests.proxy import eventually
from tests.raw import RawShard, RawStream
from tests.wire.nearby import cut_sockets, nearby, segments_of
from tests.wire.test_lost_shards import patiently, stopped

IDS, WIDTH = np.arange(3000), 64
ROWS = np.random.default_rng(0).integers(9, size=(len(IDS), WIDTH)).astype(np.float32)

WORKER = """
import sys
import numpy as np
import embedshard as es
client = es.connect(sys.argv[1])
table, ids = client.table(sys.argv[2]), np.arange(3000)
for _ in range(3):
    table.push(ids, np.ones((3000, 64)))
    rows = table.lookup(ids)
print("rows", np.unique(rows), "segments", bool(client._connection.window.segments._alive), flush=True)
input()
"""


@pytest.fixture
def wide(new_table):
    return new_table(WIDTH)


@pytest.fixture
def lent_to(server):
    """`lent_to()` is the segments that each shard has mapped since the test began."""
    before = [segments_of(pid) for pid in server.pids]
    return lambda: [segments_of(pid) - earlier for pid, earlier in zip(server.pids, before, strict=True)]


def take_steps(table, steps=3):
    first = table.lookup(IDS)
    for step in range(1, steps + 1):
        table.push(IDS, ROWS)
        assert np.array_equal(table.lookup(IDS), first - step * ROWS)


def own_segments(client):
    return list(client._connection.window.segments._alive.values())


def test_only_auto_lends_segments_and_nothing_outlives_the_client(server, wide, transport, lent_to):
    def held():
        gc.collect()
        threads = {thread for thread in threading.enumerate() if thread.name.startswith("embedshard")}
        descriptors = {entry.name for entry in os.scandir("/proc/self/fd") if "memfd" in os.readlink(entry)}
        return threads | descriptors | segments_of(os.getpid())

    before = held()
    with es.connect(server.address, transport=transport) as client:
        take_steps(client.table(wide.name))
        client.prefetch({wide.name: IDS}).result()
        assert nearby(client) == list(map(bool, lent_to())) == [transport == "auto"] * 2
    eventually(lambda: held() <= before and not any(lent_to()))


def test_segments_are_used_again(client, wide):
    nearby(client)
    serials = set()
    for _ in range(10):
        take_steps(wide, 1)
        client.flush()
        serials |= {segment.serial for segment in own_segments(client)}
    assert 0 < len(serials) <= 2


def test_a_groups_assigns_do_not_use_up_its_segments(server, wide, name):
    with es.connect(server.address, group=es.Group(name, rank=0, size=1)) as client:
        table = client.table(wide.name)
        for _ in range(8):
            table.assign(IDS, ROWS)
        assert len(own_segments(client)) <= 2
        take_steps(table)


def test_a_large_batch_may_have_no_ids_for_a_shard(server, client, wide):
    nearby(client)
    with RawShard(server.address) as shard:
        ids = shard.own_ids(len(IDS))
    wide.push(ids, ROWS)
    assert np.array_equal(wide.lookup(ids), -ROWS) and own_segments(client)


def test_an_unreachable_door_leaves_that_shard_on_grpc(server, wide, monkeypatch, lent_to):
    with RawShard(server.address) as shard, RawStream(shard, nearby=True) as stream:
        shut = stream.welcome.door.name
    address = client_side.address_of_door
    monkeypatch.setattr(client_side, "address_of_door", lambda name: address(name) + b"x" * (name == shut))
    with es.connect(server.address) as client:
        assert nearby(client) == [False, True]
        take_steps(client.table(wide.name))
        assert list(map(bool, lent_to())) == [False, True]


def test_a_door_that_gives_no_welcome_is_left_for_grpc(server, wide, monkeypatch):
    class Refused(client_side.NearbyStream):
        def __init__(self, door):
            super().__init__(pb.Door(name=door.name, key=bytes(32)))

    monkeypatch.setattr(link, "NearbyStream", Refused)
    with es.connect(server.address) as client:
        take_steps(client.table(wide.name))
        assert nearby(client) == [False, False]


def unshared(flags, *command):
    if not shutil.which("unshare") or subprocess.run(["unshare", flags, "true"], check=False).returncode:
        pytest.skip("needs namespaces of its own")
    return ["unshare", flags, *command]


def test_in_another_network_namespace_the_key_is_given_to_nobody(server):
    """There any process could have taken the door's name."""
    script = """
import select, socket, sys
from embedshard.wire import embedshard_pb2 as pb, nearby
door, namesake = pb.Door.FromString(sys.stdin.buffer.read()), socket.socket(socket.AF_UNIX)
namesake.bind(nearby.address_of_door(door.name))
namesake.listen()
try:
    nearby.NearbyStream(door)
except OSError:
    print("fell back; callers:", len(select.select([namesake], [], [], 0)[0]))
"""
    with RawShard(server.address) as shard, RawStream(shard, nearby=True) as stream:
        door = stream.welcome.door.SerializeToString()
    outcome = subprocess.run(unshared("-rn", sys.executable, "-c", script), input=door, capture_output=True)
    assert outcome.stdout == b"fell back; callers: 0\n", outcome.stderr


def test_a_worker_needs_no_dev_shm_and_leaves_nothing_when_it_is_killed(server, wide, lent_to):
    fill = 'mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/full && exec "$@"'
    command = unshared("-rm", "sh", "-c", fill, "sh", sys.executable, "-c", WORKER, server.address, wide.name)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as worker:
        try:
            assert read_until(worker, "rows") == "rows [-3.] segments True\n"
            assert all(lent_to())
        finally:
            worker.kill()
    eventually(lambda: not any(lent_to()))
    assert (wide.lookup(IDS) == -3).all()


def refuse(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@pytest.mark.parametrize(
    "hinder",
    [
        lambda patch: patch.setattr("embedshard.wire.memfd.create", refuse),
        lambda patch: patch.setattr("ctypes.CDLL", lambda *_, **__: object()),
        lambda patch: patch.setattr(os, "posix_fallocate", refuse),
        lambda patch: patch.setattr("fcntl.fcntl", refuse),
        lambda patch: patch.setattr(mmap, "mmap", refuse),
        lambda patch: patch.setattr(segments, "SEGMENT_BYTES", ROWS.nbytes // 2),
        lambda patch: patch.setattr(segments, "_MOST_BYTES", ROWS.nbytes // 2),
    ],
    ids=[
        "memfd refused",
        "old libc",
        "no memory",
        "no seals",
        "no mmap",
        "too large for one",
        "too large for all",
    ],
)
def test_without_segments_rows_travel_in_messages(client, wide, monkeypatch, hinder, lent_to):
    assert all(nearby(client))
    hinder(monkeypatch)
    take_steps(wide)
    assert all(nearby(client)) and not any(lent_to())


def test_segments_work_where_their_pages_cannot_be_freed_early(server, wide, monkeypatch):
    """gVisor has no MADV_REMOVE, which a client uses when it replaces a segment and when it closes."""
    refusals = []

    class Sandboxed(mmap.mmap):
        def madvise(self, *_):
            refusals.append(None)
            refuse()

    monkeypatch.setattr(mmap, "mmap", Sandboxed)
    monkeypatch.setattr(segments, "SEGMENTS", 1)
    with es.connect(server.address) as client:
        assert all(nearby(client))
        table = client.table(wide.name)
        table.assign(IDS[:600], ROWS[:600])
        assert np.array_equal(table.lookup(IDS)[:600], ROWS[:600])
        assert len(refusals) == 1
    assert len(refusals) == 2


@pytest.mark.parametrize(
    "hinder",
    [
        lambda patch: patch.setattr(socket.socket, "sendmsg", refuse),
        lambda patch: patch.setattr(socket.socket, "connect", refuse),
        lambda patch: patch.setattr("select.epoll", refuse),
        lambda patch: patch.setattr("pathlib.Path.readlink", refuse),
    ],
    ids=["no passing of descriptors", "no Unix sockets", "no epoll", "no /proc"],
)
def test_where_a_sandbox_refuses_a_call_for_the_socket_rows_travel_over_grpc(
    server, wide, monkeypatch, hinder
):
    hinder(monkeypatch)
    with es.connect(server.address, timeout=20) as client:
        take_steps(client.table(wide.name))
        assert nearby(client) == [False, False]


def test_a_python_that_was_built_without_memfds_shares_memory(monkeypatch):
    for name in ("os.memfd_create", "fcntl.F_ADD_SEALS", "fcntl.F_GET_SEALS", "fcntl.F_SEAL_SHRINK"):
        monkeypatch.delattr(name, raising=False)
    segment, mapped = segments.Segment(0, 4096), lent.Lent()
    mapped.map(0, segment.descriptor)
    segment.array[8] = 7
    assert mapped.view(0, 8, 1)[0] == 7


def test_a_shard_that_cannot_map_segments_is_reached_over_grpc(server, wide):
    with es.connect(server.address, timeout=5) as client:
        table, pid = client.table(wide.name), server.pids[1]
        assert all(nearby(client))
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            take_steps(table)
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert nearby(client) == [True, False]


def test_a_stopped_shard_cannot_mix_up_segments_when_it_goes_on(server, wide, monkeypatch):
    """Lookups time out and pushes pile up beyond the slots, all in segments that it has yet to touch."""
    monkeypatch.setattr(segments, "SEGMENTS", 3)
    with patiently(lambda: es.connect(server.address, timeout=0.2)) as client:
        table = patiently(lambda: client.table(wide.name))
        patiently(lambda: table.assign(IDS, ROWS))
        assert all(nearby(client))
        with stopped(server.pids[1]):
            with pytest.raises(es.Unavailable, match="shard 1"):
                table.lookup(IDS)
            for step in range(1, 7):
                table.push(IDS[step:], step * ROWS[step:])
            assert len(own_segments(client)) == 3
        steps = np.minimum(IDS, 6)[:, None]
        assert np.array_equal(patiently(lambda: table.lookup(IDS)), ROWS * (1 - steps * (steps + 1) // 2))
        patiently(client.flush)


def test_threads_get_their_own_rows_while_sockets_break_and_slots_change_hands(client, wide, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENTS", 4)
    assert all(nearby(client))

    def work(thread):
        rng, cuts = np.random.default_rng(thread), 0
        ids, expected = IDS + thread * len(IDS), np.zeros_like(ROWS)
        for step in range(40):
            pushed, wanted = (rng.permutation(len(IDS))[: rng.choice([5, 600, 3000])] for _ in range(2))
            wide.push(ids[pushed], ROWS[pushed] + step)
            expected[pushed] -= ROWS[pushed] + step
            cuts += len(cut_sockets(client)) if rng.random() < 0.15 else 0
            assert np.array_equal(wide.lookup(ids[wanted]), expected[wanted])
        return cuts

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(work, range(3))) > 5
    assert wide.step == 120 and all(nearby(client))


def test_a_forked_child_does_not_keep_a_closed_clients_memory(server, wide):
    with es.connect(server.address) as client:
        nearby(client)
        take_steps(client.table(wide.name))
        copies = [os.dup(segment.descriptor) for segment in own_segments(client)]  # as a child has
    blocks = [os.fstat(copy).st_blocks for copy in copies]
    for copy in copies:
        os.close(copy)
    assert blocks and not any(blocks)
