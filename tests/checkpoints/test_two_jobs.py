"""Two jobs share a server, with a table each. Neither may lose anything to the other."""

import threading

import numpy as np
import pytest

import embedshard as es
from tests.proxy import eventually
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


def test_a_resume_spares_a_table_that_the_other_job_made_anew(a, b):
    add(b)
    a.client.checkpoint("a-0")
    b.client.drop_table("b")
    b = b.client.create_table("b", **SUMS)
    with pytest.raises(es.Conflict, match=r"also has \['b'\]"):
        a.client.restore("a-0")
    assert values(b) == [0]


@pytest.mark.parametrize("other", [{"width": 8}, {"optimizer": es.Adam(lr=1)}])
def test_a_new_servers_table_with_other_settings_is_spared(a, b, connect, other):
    a.client.checkpoint("a-0")
    client = connect(3)
    spec = client.create_table("b", **SUMS | other).spec
    with pytest.raises(es.Conflict, match=r"also has \['b'\]"):
        client.restore("a-0")
    assert client.table("b").spec == spec


def test_a_client_that_has_only_restored_prunes_for_those_tables(a, b, connect):
    for name in ("a-0", "a-1", "b-0", "b-1"):
        (a if name < "b" else b).client.checkpoint(name)
    resumed = connect(2)
    resumed.restore("a-1")
    assert resumed.prune_checkpoints(keep_last=1) == ["a-0"]


def test_restoring_a_checkpoint_of_all_tables_does_not_make_them_the_jobs_own(a, b, connect):
    connect(2).checkpoint("nightly")
    a.client.restore("nightly")
    assert a.client.checkpoint("a-0").own_tables == ("a",)


def test_an_accumulator_starts_on_the_new_rows_once_it_has_raised(a, connect):
    a.client.checkpoint("a-0")
    connect(2).restore("a-0")
    accumulator = a.accumulator()
    with pytest.raises(es.Replaced):
        a.push(IDS, ADD_ONE)
        eventually(lambda: a.client._connection.window.outdated)
        accumulator.add(IDS, ADD_ONE)
    accumulator.add(IDS, ADD_ONE)
    accumulator.push()
    assert values(a) == [1]


def test_the_command_prunes_for_the_tables_that_it_names(a, b, saving_server, embedshard):
    for name in ("a-0", "b-0", "b-1"):
        (a if name < "b" else b).client.checkpoint(name)
    embedshard("checkpoint", "a-1", "--table", "a", "--keep-last", "1", "--address", saving_server(2).address)
    assert [each.name for each in a.client.checkpoints()] == ["b-0", "b-1", "a-1"]


def test_an_incremental_checkpoint_never_needs_the_other_jobs(a, b):
    a.client.checkpoint("a-0")
    assert b.client.checkpoint("b-0", incremental=True).base is None
    assert a.client.checkpoint("a-1", incremental=True).base == "a-0"


def test_an_accumulator_keeps_its_sum_off_restored_rows(a, connect):
    a.client.checkpoint("a-0")
    accumulator = a.accumulator()
    accumulator.add(IDS, ADD_ONE)
    connect(2).restore("a-0")
    assert values(a) == [0]
    accumulator.add(IDS, ADD_ONE)
    accumulator.push()
    with pytest.raises(es.Replaced):
        a.client.flush()
    accumulator.add(IDS, ADD_ONE)
    accumulator.push()
    assert values(a) == [1]
