"""Two jobs share a server, with a table each. Neither may lose anything to the other."""

import threading

import numpy as np
import pytest

import embedshard as es
from tests.raw import RawShard

IDS, ADD_ONE = np.arange(100), np.full((100, 4), -1.0)
SUMS = {"width": 4, "optimizer": es.SGD(lr=1), "initializer": es.Zeros()}


@pytest.fixture
def a(connect):
    return connect(2).create_table("a", **SUMS)


@pytest.fixture
def b(connect):
    return connect(2).create_table("b", **SUMS)


def add(table, times=1):
    for _ in range(times):
        table.push(IDS, ADD_ONE)
    table.client.flush()


def values(table):
    return np.unique(table.lookup(IDS)).tolist()


def test_a_checkpoint_has_all_tables_and_knows_its_own(a, b, connect):
    saved = [a.client.checkpoint("x"), a.client.checkpoint("y", tables=["b"]), connect(2).checkpoint("z")]
    both = ("a", "b")
    assert [(each.tables, each.own_tables) for each in saved] == [
        (both, ("a",)),
        (("b",), ("b",)),
        (both, both),
    ]


def test_pruning_spares_the_other_jobs_checkpoints(a, b, connect):
    for name in ("b-0", "b-1"):
        b.client.checkpoint(name)
    for epoch in range(3):
        a.client.checkpoint(f"a-{epoch}")
    assert a.client.prune_checkpoints(keep_last=2) == ["a-0"]
    assert connect(2).prune_checkpoints(keep_last=1) == ["b-0", "a-1"]


def test_pruning_spares_another_servers_table_of_the_same_name_unless_it_was_restored_from_it(a, connect):
    a.client.checkpoint("theirs")
    client = connect(3)
    client.create_table("a", **SUMS)
    for name in ("ours-0", "ours-1"):
        client.checkpoint(name)
    assert client.prune_checkpoints(keep_last=1) == ["ours-0"]
    client.restore("theirs")
    client.checkpoint("resumed")
    assert client.prune_checkpoints(keep_last=1) == ["theirs", "ours-1"]


@pytest.mark.parametrize("write", ["push", "assign", "delete", "restore"])
def test_a_resume_refuses_to_roll_back_the_other_jobs_table(a, b, write):
    add(b)
    b.client.checkpoint("b-0")
    add(a)
    add(b)
    a.client.checkpoint("a-0")
    add(a)
    {
        "push": lambda: add(b),
        "assign": lambda: b.assign(IDS, 0 * ADD_ONE),
        "delete": lambda: b.delete(IDS),
        "restore": lambda: b.client.restore("b-0", tables=["b"]),
    }[write]()
    before = values(b)
    with pytest.raises(es.Conflict, match=r"saved for \['a'\], but also has \['b'\].*tables="):
        a.client.restore("a-0")
    assert (values(a), values(b)) == ([2], before)
    a.client.restore("a-0", tables=["a"])
    assert (values(a), values(b)) == ([1], before)


def test_a_resume_leaves_an_unchanged_table_alone(a, b):
    add(b)
    a.client.checkpoint("a-0")
    batch = b.client.lookup({"b": IDS})
    for _ in range(2):
        add(a)
        a.client.restore("a-0")
    batch.push({"b": ADD_ONE})
    assert (values(a), values(b)) == ([0], [2])


@pytest.mark.parametrize("created", [False, True])
def test_a_new_server_gets_every_table_again_and_again(a, b, connect, created):
    add(b)
    for epoch in range(2):
        add(a)
        a.client.checkpoint(f"a-{epoch}")
    client = connect(3)
    if created:
        client.create_table("b", **SUMS)
    for epoch in (1, 0, 1):
        client.restore(f"a-{epoch}")
        assert (values(client.table("a")), values(client.table("b"))) == ([epoch + 1], [1])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("change", ["restore", "import", "drop"])
def test_replacing_one_table_never_tears_a_push_to_another(
    connect, saving_server, tmp_path, new_name, change, grouped
):
    admin, server = connect(3), saving_server(3)
    admin.create_table("a", **SUMS).assign(IDS, ADD_ONE)
    admin.checkpoint("a")
    admin.export_table("a", tmp_path / "a.npz")
    changes = {
        "restore": lambda: admin.restore("a"),
        "import": lambda: admin.import_table("a", tmp_path / "a.npz"),
        "drop": lambda: admin.drop_table("a"),
    }
    group = es.Group(new_name(), rank=0, size=1) if grouped else None
    with es.connect(server.address, group=group) as client:
        keep, pushes, refused = client.create_table("keep", **SUMS), 0, 0
        for _ in range(4):
            client.create_table("a", **SUMS)
            batch = client.lookup({"a": IDS, "keep": IDS})
            (thread := threading.Thread(target=changes[change])).start()
            for _ in range(10**5):
                batch.push({"a": ADD_ONE, "keep": ADD_ONE})
                pushes += 1
                try:
                    client.flush()
                except (es.Replaced, es.NotFound):
                    refused += 1
                    break
            thread.join()
        assert (refused, values(keep)) == (4, [pushes])
    for address in server.addresses:
        with RawShard(address) as shard:
            assert shard.GetStatus().steps[shard.table("keep").id] == pushes
