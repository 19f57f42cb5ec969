"""Writers that never say goodbye take bounded room, and their repeats are never applied twice."""

import numpy as np
import pytest

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from embedshard_server.durability import journal
from embedshard_server.store.write import Kind, Write
from tests.durability.shard import DurableShard

LIMIT = 3


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(journal, "IDLE_WRITERS", LIMIT, raising=False)


def write_and_die(shard, writer, writes=1):
    for _ in range(writes):
        write = Write(shard.store, Kind.PUSH)
        write.add(shard.block({"t": ([1], -np.ones((1, 1)))}))
        shard.journal.commit(writer, print, write)
    shard.journal.wait(writer, writer.applied)
    shard.journal.detach(writer, print, forever=False)


def crowd(shard, prefix):
    for number in range(10):
        write_and_die(shard, shard.journal.attach(f"{prefix}-{number}", 0, print))


@pytest.fixture(params=["running", "recovered from the log", "recovered from a snapshot"])
def shard(request, path):
    """The writer "old" has made 5 writes, and has since been forgotten."""
    with DurableShard(path) as shard:
        shard.create("t", 1, es.SGD(lr=1), es.Zeros())
        write_and_die(shard, shard.journal.attach("old", 0, print), 5)
        crowd(shard, "later")
        if request.param == "running":
            yield shard
            return
        if request.param == "recovered from a snapshot":
            shard.snapshot()
    with DurableShard(path) as shard:
        yield shard


def test_only_the_latest_writers_are_kept(shard):
    assert [state.writer for state in shard.journal.writers()] == ["later-7", "later-8", "later-9"]


@pytest.mark.parametrize("in_doubt", [None, (0, 1), (0, 5), (4, 5), (3, 9)])
def test_a_forgotten_writer_cannot_repeat_a_write(shard, in_doubt):
    sequences = in_doubt and pb.SequenceRange(after=in_doubt[0], through=in_doubt[1])
    with pytest.raises(es.StateLost, match="forgotten"):
        shard.journal.attach("old", 0, print, sequences)


@pytest.mark.parametrize("through", [5, 8])
def test_a_forgotten_writer_goes_on_if_it_had_heard_of_every_write_that_arrived(shard, through):
    sequences = pb.SequenceRange(after=5, through=through)
    writer = shard.journal.attach("old", 5, print, sequences)
    assert writer.applied == 5
    write_and_die(shard, writer, 4)
    crowd(shard, "last")
    with pytest.raises(es.StateLost, match="forgotten"):
        shard.journal.attach("old", 0, print, pb.SequenceRange(after=5, through=6))


def test_a_group_is_displaced_only_by_other_groups_and_then_refused(shard):
    write_and_die(shard, shard.journal.attach_group("g", print), 2)
    crowd(shard, "last")
    writer = shard.journal.attach_group("g", print)
    assert writer.applied == 2
    write_and_die(shard, writer)
    for number in range(LIMIT):
        write_and_die(shard, shard.journal.attach_group(f"g-{number}", print))
    with pytest.raises(es.Conflict, match="choose a new name"):
        shard.journal.attach_group("g", print)
