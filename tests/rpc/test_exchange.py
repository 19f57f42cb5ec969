"""The stream's rules, from a client that may break them."""

import numpy as np
import pytest

from embedshard.wire import embedshard_pb2 as pb
from tests.contents import state
from tests.raw import RawStream, block, code_name, failure, int64s

MORE, ABORT = pb.Write.MORE, pb.Write.ABORT
ONES = np.ones((3, 4))
UNTOUCHED = (0, [], b"")


@pytest.fixture
def table(new_table):
    return new_table(rows=1000)


@pytest.fixture
def known(shard, table):
    return shard.table(table.name)


@pytest.fixture
def ids(shard):
    return shard.own_ids(3)


@pytest.fixture
def push(known, ids):
    return block(known, ids, ONES)


@pytest.fixture
def stream(shard, name):
    with RawStream(shard, writer=name) as stream:
        yield stream


def refusals(reply):
    return [(refusal.sequence, code_name(refusal.error)) for refusal in reply.refusals]


def test_a_requests_reads_follow_its_writes(stream, known, ids, push):
    rows, found = block(known, ids[::-1] + ids[:1]), block(known, ids[:2])
    first = block(known, ids[:1], [[1, 2, 3, 4]])
    reply = stream.ask(
        writes=[pb.Write(sequence=1, block=push[0]), pb.Write(sequence=2, block=first[0])],
        reads=[pb.Read(ticket=9, kind=pb.Read.CONTAINS, block=found[0]), pb.Read(ticket=4, block=rows[0])],
        data=push[1] + first[1] + found[1] + rows[1],
    )
    assert (reply.acknowledged, [(r.ticket, r.size) for r in reply.results]) == (2, [(9, 2), (4, 64)])
    assert reply.data[:2] == b"\1\1"
    assert np.frombuffer(reply.data[8:], "<f4").tolist() == [-1] * 8 + [-2, -3, -4, -5] * 2


def test_a_number_that_was_seen_is_skipped_also_on_a_later_stream(shard, stream, table, name, ids, push):
    assert [stream.write(sequence, push).acknowledged for sequence in (1, 1, 2, 1)] == [1, 1, 2, 2]
    with RawStream(shard, writer=name, acknowledged=1, store_id=stream.welcome.store_id) as later:
        assert later.welcome.acknowledged == 2
        later.write(2, push, end=MORE, declared_bytes=2 * push[0].size)
        assert [later.write(sequence, push).acknowledged for sequence in (2, 3)] == [2, 3]
    assert (table.lookup(ids) == -3).all()


def test_a_refusal_is_repeated_until_it_is_confirmed(shard, stream, table, name, known, ids, push):
    expected = [(1, "INVALID_ARGUMENT")]
    assert refusals(stream.write(1, block(known, ids[::-1], ONES))) == expected
    assert refusals(stream.write(1, push)) == refusals(stream.write(2, push)) == expected
    with RawStream(shard, writer=name) as later:
        assert refusals(later.welcome) == expected
        assert refusals(later.write(3, push, confirmed=1)) == []
    assert (table.lookup(ids) == -2).all() and table.step == 2


def test_a_new_stream_ends_the_old_one_and_drops_its_half_of_a_write(shard, stream, table, name, known, ids):
    halves = block(known, ids[:1], ONES[:1]), block(known, ids[1:], ONES[1:])
    declared = sum(half[0].size for half in halves)
    stream.write(1, halves[0], end=MORE, declared_bytes=declared)
    assert not any(stream.read(block(known, ids)).data)
    with RawStream(shard, writer=name) as later:
        assert failure(stream.write, 1, halves[1])[0] in ("CANCELLED", "UNAVAILABLE")
        assert state(table) == UNTOUCHED
        later.write(1, halves[0], end=MORE, declared_bytes=declared)
        assert later.write(1, halves[1]) == pb.Reply(acknowledged=1, answered=3)
    assert (table.lookup(ids) == -1).all() and table.step == 1


@pytest.mark.parametrize("ending", ["abort", "nan", "repeated ids", "unknown table"])
def test_a_write_of_several_pieces_is_refused_whole(shard, stream, new_table, table, push, ids, ending):
    other = new_table()
    first = block(shard.table(other.name), ids, ONES)
    last = {
        "nan": block(shard.table(table.name), ids, ONES * np.nan),
        "repeated ids": first,
        "unknown table": block(pb.Table(id=2**40, epoch=1), ids, ONES),
    }.get(ending, push)
    stream.write(1, first, end=MORE, declared_bytes=2 * push[0].size)
    stream.read(block(shard.table(table.name), ids))
    reply = stream.write(1, last, end=ABORT if ending == "abort" else pb.Write.COMMIT)
    assert (reply.acknowledged, len(reply.refusals)) == (1, 1)
    assert state(table) == UNTOUCHED
    assert state(other) == UNTOUCHED


def test_a_write_larger_than_any_memory_is_refused_and_the_stream_goes_on(stream, table, known, ids, push):
    stream.write(1, push, end=MORE, declared_bytes=2**63)
    assert refusals(stream.write(1, block(known, [], []))) == [(1, "RESOURCE_EXHAUSTED")]
    assert stream.write(2, push).acknowledged == 2
    assert (table.lookup(ids) == -1).all()


def test_bad_blocks_are_refused_with_the_table_and_the_value(shards, stream, new_table, table, known, ids):
    a, b, _ = ids
    foreign, beyond = shards[0].own_ids(1)[0], shards[1].own_ids(1000)[-1]
    wide, frozen = (shards[1].table(t.name) for t in (new_table(33), new_table(optimizer=None)))
    own, two = int64s(known.id, known.epoch), int64s(3, 0)
    cases = [
        (block(known, [b, a], ONES[:2]), "INVALID_ARGUMENT", f"{a} follows {b}"),
        (block(known, [a, a], ONES[:2]), "INVALID_ARGUMENT", f"{a} follows {a}"),
        (block(known, [foreign], ONES[:1]), "INVALID_ARGUMENT", f"id {foreign} does not belong"),
        (block(known, [a, beyond], ONES[:2]), "OUT_OF_RANGE", f"id {beyond} "),
        (block(known, ids, ONES * [[1], [np.nan], [1]]), "INVALID_ARGUMENT", f"id {b} holds nan"),
        (block(known, ids, ONES * [[1], [2**41], [1]]), "INVALID_ARGUMENT", f"id {b} holds 2.199"),
        (block(known, ids, ONES[:, :3]), "OUT_OF_RANGE", "width 4"),
        (block(known, ids, ONES, counts=int64s(-1)), "INVALID_ARGUMENT", "-1"),
        (block(known, ids, ONES, counts=int64s(2**61 + 3)), "INVALID_ARGUMENT", str(2**61 + 3)),
        (block(known, ids, ONES, rates=np.float64("nan").tobytes()), "INVALID_ARGUMENT", "nan"),
        (block(known, ids, ONES, tables=int64s(known.id, known.epoch + 1)), "ABORTED", "replaced"),
        (block(known, ids, ONES, tables=own + int64s(wide.id, 1), counts=two), "INVALID_ARGUMENT", "differ"),
    ]
    unnamed = [
        (block(frozen, ids, ONES), "INVALID_ARGUMENT", "no optimizer"),
        (block(known, ids, ONES, tables=int64s(-1, 1)), "NOT_FOUND", "table"),
        (block(known, ids, ONES, tables=own * 2, counts=two), "INVALID_ARGUMENT", "twice"),
        (block(known, ids, ONES, tables=own[:9]), "INVALID_ARGUMENT", "tables"),
        (block(known, ids, ONES, tables=b""), "INVALID_ARGUMENT", "table"),
        (block(known, ids, ONES, counts=b""), "INVALID_ARGUMENT", "counts"),
    ]
    for sequence, (bad, code, text) in enumerate(cases + unnamed, 1):
        reply = stream.write(sequence, bad, confirmed=sequence - 1)
        assert refusals(reply) == [(sequence, code)], text
        assert text in reply.refusals[0].error.message
        assert sequence > len(cases) or table.name in reply.refusals[0].error.message
    assert state(table) == UNTOUCHED


def test_a_bad_read_fails_alone(shards, stream, known, ids):
    reads = [block(known, shards[0].own_ids(1)), block(known, ids, counts=int64s(2)), block(known, ids)]
    reply = stream.ask(reads=[pb.Read(block=read[0]) for read in reads], data=b"".join(r[1] for r in reads))
    assert [code_name(result.error) for result in reply.results] == ["INVALID_ARGUMENT", "OUT_OF_RANGE", "OK"]
    assert reply.data == bytes(48)


def test_a_broken_protocol_ends_the_stream_and_changes_nothing(shard, table, known, ids, push):
    hello = pb.Request(hello=shard.hello())

    def write(data=push[1], sequence=1, **fields):
        return pb.Request(writes=[pb.Write(sequence=sequence, block=push[0], **fields)], data=data)

    begun = write(end=MORE, declared_bytes=2 * push[0].size)
    for requests in (
        [write()],
        [hello, hello],
        [hello, b"\xff\xff"],
        [hello, write(sequence=0)],
        [hello, write(sequence=2)],
        [hello, write(data=push[1][:-8])],
        [hello, write(kind=9)],
        [hello, write(end=9)],
        [hello, write(end=MORE, declared_bytes=8)],
        [hello, begun, write(sequence=2)],
        [hello, begun, write(kind=pb.Write.ASSIGN)],
        [hello, pb.Request(reads=[pb.Read(kind=9)])],
    ):
        assert failure(list, shard.exchange(requests))[0] == "FAILED_PRECONDITION", requests
    list(shard.exchange([hello, begun]))
    assert state(table) == UNTOUCHED


@pytest.mark.parametrize(
    "fields", [{"cluster_id": "other"}, {"shard": 0}, {"store_id": "other"}, {"acknowledged": 1}], ids=str
)
def test_a_hello_that_expects_another_state_is_data_loss(shard, name, fields):
    assert failure(RawStream, shard, writer=name, **fields)[0] == "DATA_LOSS"


def test_a_writer_is_forgotten_after_its_goodbye(shard, stream, name, push):
    stream.write(1, push)
    stream.send(goodbye=True)
    list(stream.replies)
    assert failure(RawStream, shard, writer=name, acknowledged=1)[0] == "DATA_LOSS"
