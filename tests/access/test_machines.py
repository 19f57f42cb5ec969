"""Two machines on loopback addresses of their own, with a full and a read-only token."""

import shutil
import socket

import pytest

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from embedshard_server.config import ShardConfig
from embedshard_server.durability.folder import DataFolder
from embedshard_server.machines import Machines
from embedshard_server.placement import place_shards
from embedshard_server.rpc.roster import _difference
from embedshard_server.rpc.shard import Shard
from embedshard_server.security import Security
from embedshard_server.supervisor import Supervisor
from tests.cli.processes import ROOT
from tests.proxy import Proxy, eventually
from tests.raw import SERVICE, RawShard, RawStream, block, failure

FULL, READER = "full", "reader"
IDS = range(20)


class Pair:
    def __init__(self, folder, devices):
        self.folder, self._devices, self.running, self.peers = folder, devices.split(",")[0], {}, []
        for host in ("127.0.0.2", "127.0.0.3"):
            with socket.create_server((host, 0)) as free:
                self.peers.append(f"{host}:{free.getsockname()[1]}")

    def start(self, rank, data=None, saved="saved"):
        machines = Machines(tuple(self.peers), rank)
        self.running[rank] = Supervisor.start(
            self.folder / (data or f"data-{rank}"),
            devices=self._devices,
            host=self.peers[rank].split(":")[0],
            port=machines.port,
            machines=machines,
            security=Security(FULL, READER),
            checkpoint_dir=self.folder / saved,
        )

    def stop(self, *ranks):
        for rank in ranks or list(self.running):
            self.running.pop(rank).stop()

    def connect(self, rank=0, token=FULL, **options):
        return es.connect(self.peers[rank], token=token, **options)


@pytest.fixture(scope="module")
def pair(tmp_path_factory, devices):
    """Its table "t" has each id's number as its row."""
    pair = Pair(tmp_path_factory.mktemp("machines"), devices)
    try:
        pair.start(1)
        with pytest.raises(es.Unavailable, match="shard 1 is waiting for"):
            pair.connect(1, timeout=0.2)
        pair.start(0)
        with pair.connect(1) as client:
            client.create_table("t", 1, optimizer=es.SGD(lr=1)).assign(IDS, IDS)
        yield pair
    finally:
        pair.stop()


def is_intact(client):
    table = client.table("t")
    return (table.lookup(IDS).ravel().tolist(), table.step, client.tables()) == (list(IDS), 0, ["t"])


def test_a_client_reaches_every_machine_through_any(pair):
    for rank in (0, 1):
        with pair.connect(rank) as client, RawShard(pair.peers[rank], FULL) as shard:
            assert [each.address for each in client.status().shards if each.rows] == pair.peers
            assert is_intact(client)
            assert shard.Lookup(table="t", ids=IDS).values == list(IDS)


def test_an_address_that_stands_for_all_machines_is_used_only_to_find_them(pair):
    with Proxy(pair.peers[1]) as balancer, es.connect(balancer.address, token=FULL) as client:
        assert [shard.address for shard in client.status().shards] == pair.peers


def test_a_read_only_client_reads_and_goes_on_after_a_refused_write(pair):
    with pair.connect(1, READER) as client:
        table = client.create_table("t", 1, optimizer=es.SGD(lr=1))
        for write in (
            lambda: table.push([1], [[1.0]]),
            lambda: table.assign([1], [[1.0]]),
            lambda: table.delete([1]),
            lambda: table.set_optimizer(es.SGD(lr=2)),
            lambda: client.create_table("new", 1),
            lambda: client.drop_table("t"),
            lambda: client.checkpoint("c"),
            lambda: pair.connect(1, READER, group=es.Group("g", rank=0, size=1)),
        ):
            with pytest.raises(es.PermissionDenied, match="read-only"):
                write()
        with pytest.raises(es.Conflict, match="width=1, not 2"):
            client.create_table("t", 2, optimizer=es.SGD(lr=1))
        assert sorted(i for ids, _ in table.scan() for i in ids) == list(IDS)
        assert is_intact(client) and client.status().tables


@pytest.mark.parametrize("rank", [0, 1])
def test_shards_refuse_a_read_only_token_all_else_and_log_nothing(pair, rank):
    def stored():
        return {path: hash(path.read_bytes()) for path in (pair.folder / f"data-{rank}").rglob("log-*")}

    reading = {"GetCluster", "GetStatus", "GetCatalog", "Lookup", "Scan", "Export", "Exchange"}
    with RawShard(pair.peers[rank], READER) as shard, RawShard(pair.peers[rank], FULL) as full:
        ids, table = shard.own_ids(1), shard.table("t")
        with RawStream(full, writer="trainer") as trainer:
            assert trainer.write(1, block(table, ids, ids), kind=pb.Write.ASSIGN)
            trainer.ask(awaited=1)
            before = stored()
            for method in {*SERVICE.methods_by_name, "AddedLater"} - reading:
                assert failure(shard.send, method, b"")[0] == "PERMISSION_DENIED", method
            with RawStream(shard) as stream:
                assert failure(stream.write, 1, block(table, ids, [1]))[0] == "PERMISSION_DENIED"
            assert list(shard.exchange([pb.Request(hello=shard.hello(writer="trainer"), goodbye=True)]))
            assert shard.Lookup(table="t", ids=IDS).values == list(IDS)
            assert before and stored() == before
            assert trainer.ask(awaited=1).acknowledged == 1


def test_a_wiped_machine_is_refused_and_the_right_one_comes_back(pair):
    with pair.connect() as client:
        client.checkpoint("shared")
        pair.stop(1)
        with pytest.raises(es.Conflict, match=f"shard 0 at {pair.peers[0]} .*wiped"):
            pair.start(1, data="wiped")
        pair.start(1, saved="elsewhere")
        assert is_intact(client)
        with pytest.raises(es.StorageError, match="--checkpoint-dir that all of them reach"):
            client.checkpoint("split")
    assert {path.name for path in (pair.folder / "saved").iterdir()} == {".lock", "shared"}
    assert not (pair.folder / "elsewhere").exists()
    assert es.open_checkpoint(pair.folder / "saved" / "shared").table("t").lookup(
        IDS
    ).ravel().tolist() == list(IDS)


@pytest.mark.parametrize("first", ["the others", "the old copy"])
def test_a_machine_with_an_old_copy_of_its_folder_stops(pair, first):
    pair.stop(1)
    shutil.copytree(pair.folder / "data-1", pair.folder / f"old before {first}")
    pair.start(1)
    with RawShard(pair.peers[0], FULL) as witness, RawShard(pair.peers[1], FULL) as shard:
        run = shard.GetIdentity().history.runs[-1].id
        eventually(lambda: witness.GetIdentity().history.seen[1].id == run)
    pair.stop(1)
    with pytest.raises(es.Conflict, match="folder of shard 1 is from an earlier time than that of shard 0"):
        if first == "the old copy":
            pair.stop(0)
        pair.start(1, data=f"old before {first}")
        pair.start(0)
        pair.running[1].watch()
    if first == "the old copy":
        pair.stop(1)
    pair.start(1)
    with pair.connect() as client:
        assert is_intact(client)


def test_a_shard_tells_the_others_which_optimizers_it_adds():
    shard = Shard(ShardConfig("c", 0, 1, optimizer_modules=(str(ROOT / "examples" / "rmsprop.py"),)))
    shard.start([shard.port], print)
    try:
        with RawShard(f"127.0.0.1:{shard.port}") as raw:
            assert raw.GetIdentity().optimizers == ["RMSprop"]
    finally:
        shard.stop()


def test_a_folder_that_has_served_keeps_its_place(pair, tmp_path, refusal):
    shutil.copytree(pair.folder / "data-1", tmp_path / "copy", ignore=shutil.ignore_patterns("log-*"))
    with DataFolder(tmp_path / "copy") as data:
        for layout in [(1, 0, 2), (2, 1, 2), (1, 1, 3), (1, 0, 1)]:
            with pytest.raises(es.InvalidArgument, match=r"made for 1 shard\(s\) on rank 1 of 2 machines"):
                data.use(*layout)
    assert "save a checkpoint" in refusal("reshard", "--shards", 2, "--data-dir", "copy")


def test_a_folder_that_never_joined_takes_corrected_options(tmp_path):
    with DataFolder(tmp_path) as data:
        data.use(2, 0, 3)
        place_shards(devices="cpu", port=2, data=data, machines=Machines(("localhost:1", "localhost:2"), 1))
        assert [path.name for path in tmp_path.glob("*/shard-*")] == ["shard-1"]
    with DataFolder(tmp_path / "single") as data:
        data.use(1)
        with pytest.raises(es.InvalidArgument, match="a single machine"):
            data.use(1, 0, 2)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"peers": ["b:1", "a:1"]}, "the same list"),
        ({"peers": []}, "no --peers"),
        ({"shards": 4}, "the same --shards"),
        ({"shard": 0}, "its --rank"),
        ({"durable": False}, "--in-memory"),
        ({"optimizers": ["RMSprop"]}, "the same --optimizers"),
        ({"roster": ["c", "d"], "store_id": "d"}, "another cluster"),
        ({"roster": [], "store_id": "d"}, "lost its data"),
    ],
)
def test_each_disagreement_is_named(other, message):
    common = {"peers": ["a:1", "b:1"], "shards": 2, "durable": True, "roster": ["a", "b"]}
    own, agreeing = pb.Identity(**common, store_id="a"), common | {"shard": 1, "store_id": "b"}
    assert _difference(own, pb.Identity(**agreeing), 1) == ""
    assert message in _difference(own, pb.Identity(**agreeing | other), 1)
