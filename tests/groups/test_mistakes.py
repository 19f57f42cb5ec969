"""Ranks that disagree, dawdle or send what they should not."""

import numpy as np
import pytest

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from tests.raw import RawShard, RawStream, block, failure

IDS = np.arange(40)
ONES = np.ones((len(IDS), 4), np.float32)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"rank": 2}, "rank must be an integer from 0 to 1, not 2"),
        ({"rank": "0"}, "rank must be an integer"),
        ({"size": 0}, "size must be an integer from 1"),
        ({"reduce": "max"}, "'mean' or 'sum', not 'max'"),
        ({"staleness": -1}, "staleness must be an integer from 0"),
        ({"step_timeout": float("nan")}, "step_timeout must be a number"),
        ({"name": ""}, "a name must be"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(es.InvalidArgument, match=complaint):
        es.Group(**{"name": "job", "rank": 0, "size": 2, **settings})


def test_connect_takes_only_a_group(server):
    with pytest.raises(es.InvalidArgument, match=r"es\.Group\(name"):
        es.connect(server.address, group="job")


def test_second_worker_with_one_rank_is_refused_and_the_first_goes_on(join, ranks):
    first, second = ranks()
    second.push(IDS, ONES)
    with pytest.raises(es.Conflict, match="another worker is connected as rank 1"):
        join(1, timeout=1)
    first.push(IDS, ONES)
    assert (first.lookup(IDS) == -1).all()


@pytest.mark.parametrize(("name", "value"), [("size", 3), ("reduce", "sum"), ("staleness", 1)])
def test_ranks_that_disagree_about_the_group_are_named(join, name, value):
    join(0)
    with pytest.raises(es.Conflict, match=f"rank 1 has {name}={value!r}, but rank 0 has {name}="):
        join(1, timeout=1, **{name: value})


@pytest.mark.parametrize(("lr", "said"), [(0.25, "0.25"), (None, "none")])
def test_every_rank_hears_that_learning_rates_differed_and_nothing_changes(ranks, table, lr, said):
    handles = ranks(3)
    for handle, own in zip(handles, (0.5, 0.5, lr), strict=True):
        handle.push(IDS, ONES, lr=own)
    for handle in handles:
        with pytest.raises(
            es.InvalidArgument, match=rf"was refused: .*rank 0 gave 0.5 and rank 2 gave {said}"
        ):
            handle.client.flush()
        handle.push(IDS, ONES, lr=2)
    assert (handles[0].lookup(IDS) == -2).all()
    assert table.step == 1


def test_all_ranks_hear_of_one_ranks_dropped_table_and_the_other_tables_step(ranks, new_table, client):
    first, second = ranks()
    gone = second.client.table(new_table().name)
    client.drop_table(gone.name)
    first.push(IDS, ONES)
    gone.push(IDS, ONES)
    for handle in (first, second):
        with pytest.raises(es.NotFound, match=r"table .* was dropped.*other tables have taken it"):
            handle.client.flush()
    assert (first.lookup(IDS) == -0.5).all()


@pytest.mark.parametrize("wait", [lambda table: table.lookup(IDS), lambda table: table.client.flush()])
def test_slow_rank_gets_the_step_timeout_and_may_still_push(join, table, wait):
    waiting, slow = join(0, timeout=0.6, step_timeout=0.9).table(table.name), join(1)
    waiting.push(IDS, ONES)
    with pytest.raises(
        es.Unavailable, match=r"step 1 of group .* waited 0.9 s for rank 1, which did not push"
    ):
        wait(waiting)
    slow.push({})
    slow.flush()
    assert (waiting.lookup(IDS) == -0.5).all()


def test_shard_checks_each_rank_s_part(server, table, name):
    member = pb.Member(group=name, rank=0, size=1, id="raw")
    with RawShard(server.address) as shard, RawStream(shard, member=member) as stream:
        entry, ids = shard.table(table.name), shard.own_ids(2)
        stream.write(1, block(entry, ids[::-1], ONES[:2]))
        reply = stream.write(2, block(entry, ids, ONES[:2] * np.inf))
        unsorted, infinite = (refusal.error.message for refusal in reply.refusals)
        assert unsorted.startswith("rank 0: ") and "must ascend" in unsorted and "holds inf" in infinite
        assert failure(shard.GroupStep, member=member, at_least=2**60)[0] == "INVALID_ARGUMENT"
        assert failure(stream.write, 3, block(entry, ids), kind=pb.Write.DELETE)[0] == "FAILED_PRECONDITION"
        assert failure(RawStream, shard, member=pb.Member(group=name, id="raw"))[0] == "INVALID_ARGUMENT"
    assert len(table) == 0


def test_part_that_is_too_large_refuses_the_step_which_still_counts(server_with, join, name):
    address = server_with(1).address
    table = join(0, address=address).create_table(name, 4, optimizer=es.SGD(lr=1.0))
    member = pb.Member(group=join.name, rank=1, size=2, id="raw")
    with RawShard(address) as shard, RawStream(shard, member=member) as stream:
        entry = shard.table(name)
        stream.write(1, block(entry, [1], ONES[:1]), end=pb.Write.MORE, declared_bytes=2**60)
        stream.write(1, block(entry, [2], ONES[:1]))
        table.push(IDS, ONES)
        with pytest.raises(es.Full, match="rank 1: a write of"):
            table.client.flush()
    assert (len(table), table.step) == (0, 1)


@pytest.mark.parametrize("next_call", ["push", "lookup"])
def test_an_interrupted_assign_is_not_overtaken(join, table, monkeypatch, next_call):
    own, ids = join(0, 1).table(table.name), np.arange(100)
    individual = own.client._connection._individual

    def interrupt(sequence):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        # It strikes once the assign is handed over. Its streams are slow, and send it only when they are asked to.
        patch.setattr(individual, "_settle", interrupt)
        for link in individual.links:
            patch.setattr(link, "wake", lambda urgent: None)
        with pytest.raises(KeyboardInterrupt):
            own.assign(ids, np.full((100, 4), 100))
    if next_call == "push":
        own.push(ids, -np.ones((100, 4)))
        own.client.flush()
    assert np.unique(own.lookup(ids)).tolist() == [101 if next_call == "push" else 100]
