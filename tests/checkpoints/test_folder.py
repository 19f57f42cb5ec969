import json
import stat
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import embedshard as es
from embedshard.checkpoints.place import Place
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import saves
from embedshard_server.durability.checkpoint_folder import CheckpointFolder
from embedshard_server.durability.storage import Storage
from tests.checkpoints.training import IDS, everything, files_under, row_files, train
from tests.manual import code_blocks


def test_existing_checkpoint_is_overwritten_only_when_asked(client, users, folder):
    client.checkpoint("latest", extra=b"first")
    train(client, [0])
    before = files_under(folder)
    for extra in (None, b"second"):
        with pytest.raises(es.Conflict, match=r"'latest' exists; .* overwrite=True"):
            client.checkpoint("latest", extra=extra)
    with pytest.raises(es.NotFound):
        client.checkpoint("latest", tables=["absent"], extra=b"second", overwrite=True)
    assert files_under(folder) == before

    saved = everything(client)
    client.checkpoint("latest", extra=b"third", overwrite=True)
    train(client, [1])
    assert (client.restore("latest"), everything(client)) == (b"third", saved)
    assert set(before) & set(files_under(folder)) == {folder / ".lock", folder / "latest" / "manifest.json"}


def test_checkpoints_are_listed_by_age_deleted_and_pruned(client, users, folder):
    assert client.checkpoints() == []
    train(client, [0])
    saved = [client.checkpoint(name) for name in ("z", "größe=1", "a", "m")]
    assert client.checkpoints() == saved
    assert (saved[0].rows, saved[0].tables) == (len(users), ("users",))
    assert saved[0].bytes == sum(file.stat().st_size for file in row_files(folder / "z"))

    (folder / "z" / "notes.txt").write_text("the user's own")
    client.delete_checkpoint("a")
    assert client.prune_checkpoints(1) == ["z", "größe=1"]
    assert client.checkpoints() == saved[-1:]
    assert sorted(path.name for path in folder.iterdir()) == [".lock", "m", "z"]
    assert files_under(folder / "z") == [folder / "z" / "notes.txt"]
    for call in (client.delete_checkpoint, client.restore):
        with pytest.raises(es.NotFound, match=r"no checkpoint 'a': .* there are: m$"):
            call("a")
    with pytest.raises(es.InvalidArgument, match="keep_last must be an integer from 1"):
        client.prune_checkpoints(0)


def test_name_is_never_a_path(client, users, folder):
    names = [
        "",
        ".",
        "..",
        "../up",
        "a/b",
        str(folder / "x"),
        "a\\b",
        "~",
        "*",
        "-x",
        "a b",
        "a\n",
        "\0",
        "x" * 129,
    ]
    for name in [*names, "東" * 100, None, Path("a")]:
        for call in (client.checkpoint, client.restore, client.delete_checkpoint):
            with pytest.raises(es.InvalidArgument, match="is not a checkpoint name"):
                call(name)
    for name in names:  # from a client that does not check
        for method, request in [
            ("WriteExtra", pb.ExtraPiece(name=name, id="0" * 32)),
            ("ReadExtra", pb.ExtraPiece(name=name)),
            ("DeleteCheckpoints", pb.DeleteCheckpointsRequest(name=name)),
            ("ListCheckpoints", pb.ListCheckpointsRequest(name=name)),
        ]:
            with pytest.raises(es.InvalidArgument, match="is not a checkpoint name"):
                client._connection.call(method, request)
    assert list(folder.parent.iterdir()) == []


def test_only_the_owner_may_read_checkpoints(client, users, folder):
    train(client, [0])
    client.checkpoint("private", extra=b"secret")
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [folder, *folder.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_place_that_cannot_be_written_is_an_error_and_the_server_goes_on(client, users, folder):
    train(client, [0])
    folder.mkdir()
    (folder / "taken").write_text("a file")
    for extra in (None, b"x"):
        with pytest.raises(es.StorageError, match=f"cannot write {folder}/taken"):
            client.checkpoint("taken", extra=extra)
    assert (folder / "taken").read_text() == "a file"
    assert client.checkpoint("free").rows == len(users)


def test_place_that_the_shards_do_not_share_is_an_error(start):
    with start(2, checkpoint_dir="memory://own") as server, es.connect(server.address) as client:
        client.create_table("users", 2).assign(IDS, np.ones((len(IDS), 2)))
        with pytest.raises(
            es.StorageError, match=r"shard-1-.* is missing; .* one place that all shards share"
        ):
            client.checkpoint("split")
        assert client.checkpoints() == []


def test_password_in_a_url_stays_out_of_errors():
    with pytest.raises(es.InvalidArgument, match=r"cannot use unknown://me:\*\*\*@host/path") as raised:
        Place("unknown://me:secret@host/path")
    assert "secret" not in str(raised.value)


def test_files_of_a_save_that_a_crash_cut_short_are_swept_and_no_others(
    client, users, folder, tmp_path, monkeypatch
):
    train(client, [0])
    client.checkpoint("done")
    checkpoints = CheckpointFolder(folder)
    finished, unfinished = checkpoints.manifest("done"), stored.Manifest(name="cut", id="1" * 32)
    checkpoints.write(
        "elsewhere", f"{'2' * 32}/shard-0-0123abcd-000000.safetensors", b"another server is saving this"
    )
    kept = files_under(folder)
    for file in ("shard-0-0123abcd-000000.safetensors", "extra-000000.bin"):
        checkpoints.write("cut", f"{unfinished.id}/{file}", b"x")
    before_the_crash = saves.Saves(Storage(tmp_path), checkpoints)
    for manifest in (finished, unfinished):
        before_the_crash.note(manifest, finished=False)

    saves.Saves(Storage(tmp_path), checkpoints).sweep()
    assert {path.name for path in set(files_under(folder)) ^ set(kept)} == {"extra-000000.bin"}
    monkeypatch.setattr(saves, "RETRY_SECONDS", 0)
    saves.Saves(Storage(tmp_path), checkpoints).sweep()
    assert files_under(folder) == kept and not (folder / "cut").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_safetensors_package_reads_weights_and_state(client, folder, dtype):
    table = client.create_table("users", 5, optimizer=es.Adagrad(lr=0.1), dtype=dtype)
    table.push(IDS, np.full((len(IDS), 5), 3))
    client.checkpoint("plain")
    table_id, seen = json.loads((folder / "plain" / "manifest.json").read_text())["tables"][0]["id"], []
    for path in row_files(folder / "plain"):
        with safe_open(path, "numpy") as file:
            columns = {name.removeprefix(f"{table_id}/"): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        assert (
            columns.keys() == {"id", "step", "weights", "state.sum"}
            and columns["weights"].dtype.name == dtype
        )
        assert np.array_equal(columns["weights"].astype(np.float32), table.lookup(columns["id"]))
        assert (columns["state.sum"] == 9).all() and (columns["step"] == 1).all()
        seen += columns["id"].tolist()
    assert sorted(seen) == sorted(IDS)


def test_documented_lines_read_a_checkpoint_without_embedshard(client, users, folder):
    (code,) = code_blocks("format.md")
    assert "embedshard" not in code
    exec(code, scope := {})
    client.create_table("items", 3, optimizer=es.Adagrad())
    for step in range(3):
        train(client, [step])
        users.delete(IDS[20 * step : 20 * step + 20])
        client.checkpoint(f"c{step}", incremental=True)
    rows = scope["read_table"](folder / "c2", "users")
    assert len(rows) == len(users)
    assert np.array_equal(list(rows.values()), users.lookup(list(rows), missing="error"))
