"""Rows keep their age through checkpoints and resharding, however far the shards' steps and clocks differ."""

import time

import numpy as np
import pytest

import embedshard as es
from embedshard_server.durability.reshard import reshard
from tests.contents import stored
from tests.proxy import eventually
from tests.raw import RawShard, RawStream, block

IDS, ONES = np.arange(200), np.ones((200, 4))
ADAM = es.Adam(lr=0.1, mode="dormancy_decay")


def drift(server, name, steps):
    """As if a worker was killed when its last pushes had reached only shard 0."""
    with RawShard(server.addresses[0]) as shard, RawStream(shard) as stream:
        for sequence in range(1, steps + 1):
            stream.write(sequence, block(shard.table(name), [], []))


def age_in_two_halves(server, table):
    """Afterwards the first half of the ids is 3 steps old, and the second half is new."""
    drift(server, table.name, 30)
    table.push(IDS[:100], ONES[:100])
    for _ in range(3):
        table.push(IDS[100:], ONES[100:])
    table.client.flush()


def rows_as_steps_pass(table):
    counts = [len(table)]
    for _ in range(5):
        table.push([], ONES[:0])
        counts.append(len(table))
    return counts


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("shards", [1, 2, 3])
def test_a_restore_expires_rows_when_they_would_have(server, client, connect, shards, incremental):
    age_in_two_halves(server, client.create_table("t", 4, optimizer=es.SGD(), expire=es.AfterSteps(5)))
    client.checkpoint("base")
    assert bool(client.checkpoint("drifted", incremental=incremental).base) == incremental
    other = connect(shards)
    other.restore("drifted")
    assert rows_as_steps_pass(other.table("t")) == [200, 200, 100, 100, 100, 0]


def test_resharding_expires_rows_when_they_would_have(start, tmp_path):
    with start(2, data_dir=tmp_path) as server, es.connect(server.address) as client:
        age_in_two_halves(server, client.create_table("t", 4, optimizer=es.SGD(), expire=es.AfterSteps(5)))
    reshard(tmp_path, 1)
    with start(1, data_dir=tmp_path) as server, es.connect(server.address) as client:
        assert rows_as_steps_pass(client.table("t")) == [200, 200, 100, 100, 100, 0]


def test_training_goes_on_with_the_same_bits_after_a_restore(server, client):
    table = client.create_table("t", 4, optimizer=ADAM)
    age_in_two_halves(server, table)
    client.checkpoint("drifted")
    table.push(IDS, ONES)
    uninterrupted = stored(table)[1]
    client.restore("drifted")
    table.push(IDS, ONES)
    np.testing.assert_array_equal(stored(table)[1], uninterrupted)


def test_rows_do_not_age_in_a_checkpoint(client, connect):
    table = client.create_table("t", 4, expire=es.AfterSeconds(3))
    restorer = connect(3)
    restorer.create_table("t", 4, expire=es.AfterSeconds(3))  # so that its kernels are ready
    table.assign(IDS, ONES)
    assert client.checkpoint("young").rows == len(IDS)
    eventually(lambda: len(table) == 0)
    for each in (client, restorer):
        each.restore("young")
        assert len(each.table("t")) == len(IDS)
    eventually(lambda: len(restorer.table("t")) == 0)


def test_rows_age_only_while_the_server_runs(start, tmp_path):
    with start(1, data_dir=tmp_path) as server, es.connect(server.address) as client:
        short = client.create_table("short", 4, expire=es.AfterSeconds(0.2))
        long = client.create_table("long", 4, expire=es.AfterSeconds(4))
        short.assign(IDS, ONES)
        long.assign(IDS, ONES)
        written = time.monotonic()
        eventually(lambda: len(short) == 0)
    time.sleep(max(written + 4 - time.monotonic(), 0))
    with start(1, data_dir=tmp_path) as server, es.connect(server.address) as client:
        assert (len(client.table("short")), len(client.table("long"))) == (0, len(IDS))
