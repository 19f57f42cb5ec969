"""One shard's folder is replaced by a copy from an earlier time."""

import shutil
from contextlib import closing

import numpy as np
import pytest
from google.protobuf import json_format

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability.folder import ShardFolder
from embedshard_server.durability.history import begin_run, is_outdated
from embedshard_server.durability.reshard import reshard
from tests.durability.folders import files_in, lay_out

IDS = np.arange(100)


@pytest.fixture(scope="module")
def backups(tmp_path_factory):
    """A data folder after one run, and the same after another."""
    folder = tmp_path_factory.mktemp("backups")
    lay_out(folder / "later", 2)
    for value in (1, 2):
        if value == 2:
            shutil.copytree(folder / "later", folder / "earlier")
        with (
            es.local(devices="cpu", data_dir=folder / "later") as server,
            es.connect(server.address) as client,
        ):
            client.create_table("t", 1).assign(IDS, np.full(len(IDS), value))
    return folder


def mix(backups, target, outdated):
    shutil.copytree(backups / "later", target)
    (path,) = target.glob(f"*/shard-{outdated}")
    shutil.rmtree(path)
    shutil.copytree(backups / "earlier" / path.relative_to(target), path)
    return path


@pytest.mark.parametrize("outdated", [0, 1])
def test_the_start_is_refused_with_the_shards_name(backups, tmp_path, outdated):
    path = mix(backups, tmp_path / "data", outdated)
    before = files_in(path)
    with pytest.raises(es.Conflict, match=f"folder of shard {outdated} is from an earlier time"):
        es.local(devices="cpu", data_dir=tmp_path / "data")
    assert files_in(path) == before


def test_resharding_is_refused(backups, tmp_path):
    mix(backups, tmp_path / "data", 1)
    with pytest.raises(es.Conflict, match="folder of shard 1 is from an earlier time"):
        reshard(tmp_path / "data", 3)


def test_a_whole_backup_is_served(backups, tmp_path):
    shutil.copytree(backups / "earlier", tmp_path / "data")
    with es.local(devices="cpu", data_dir=tmp_path / "data") as server, es.connect(server.address) as client:
        assert (client.table("t").lookup(IDS) == 1).all()


@pytest.mark.parametrize(
    ("seen", "outdated"),
    [
        ((5, 50, 100), False),
        ((6, 60, 150), False),
        ((2, 20, 0), False),  # before the runs that are kept
        ((6, 60, 201), True),  # the copy was made while the shard ran
        ((6, 61, 150), True),  # the copy has been started too
        ((7, 70, 0), True),
    ],
)
def test_a_folder_is_outdated_if_another_has_seen_more(seen, outdated):
    def run(number, run_id, position):
        return pb.Run(number=number, id=run_id, position=position)

    own = pb.History(runs=[run(5, 50, 100), run(6, 60, 200)])
    assert is_outdated(1, own, pb.History(seen={1: run(*seen)})) == outdated


def test_shards_note_each_others_runs_before_they_serve(backups, tmp_path):
    shutil.copytree(backups / "earlier", tmp_path / "running")
    with es.local(devices="cpu", data_dir=tmp_path / "running"):
        heads = [(path / "shard.json").read_text() for path in tmp_path.glob("running/*/shard-?")]
    histories = [
        json_format.Parse(head, stored.ShardFile(), ignore_unknown_fields=True).history for head in heads
    ]
    assert [[run.number for run in history.seen.values()] for history in histories] == [[2], [2]]


def test_starts_that_never_serve_displace_no_run(backups, tmp_path):
    shutil.copytree(backups / "earlier", tmp_path / "data")
    (path,) = tmp_path.glob("data/*/shard-0")
    with closing(ShardFolder(path, path.parent.name, 0)) as folder:
        for _ in range(3):
            begin_run(folder)
        assert [run.number for run in folder.head.history.runs] == [1, 2]
