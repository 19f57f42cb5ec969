"""A bad checkpoint gives an error that names the file and the way out, and never a table."""

import os
import re
import shutil

import numpy as np
import pytest

import embedshard as es
from tests.checkpoints.training import IDS, everything, flip_a_bit, rewrite, row_files, train

FILES = {
    "rows": lambda checkpoint: row_files(checkpoint)[-1],
    "extra": lambda checkpoint: next(checkpoint.glob("*/extra-*")),
    "manifest": lambda checkpoint: checkpoint / "manifest.json",
}
HARMS = {
    "missing": lambda path, _: path.unlink(),
    "empty": lambda path, _: path.write_bytes(b""),
    "short": lambda path, _: os.truncate(path, path.stat().st_size - 5),
    "altered": lambda path, _: flip_a_bit(path),
    "foreign": lambda path, _: path.write_text('{"weights": [1, 2, 3]}'),
    "from another save": lambda path, other: shutil.copy(other, path),
}


@pytest.fixture
def saved(client, users, folder):
    """The folder of a checkpoint, beside another whose files are as large."""
    client.create_table("items", 8, optimizer=es.Adagrad())
    users.assign(IDS, np.ones((len(IDS), 8)))
    client.table("items").assign(IDS, np.ones((len(IDS), 8)))
    for step, name in enumerate(["other", "saved"]):
        train(client, [step])
        client.checkpoint(name, extra=name.encode() * 4)
    train(client, [2])
    return folder / "saved"


def assert_refused(client, checkpoint, message):
    before = everything(client)
    with pytest.raises((es.StorageError, es.NotFound), match=message):
        client.restore(checkpoint.name)
    with pytest.raises((es.StorageError, es.NotFound), match=message):
        opened = es.open_checkpoint(checkpoint)
        opened.table("users").lookup(IDS), opened.extra
    assert everything(client) == before
    train(client, [3])  # and the handles still work
    client.flush()


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", FILES)
def test_bad_file_is_named_and_the_tables_stay(client, saved, file, harm):
    path = FILES[file](saved)
    HARMS[harm](path, FILES[file](saved.with_name("other")))
    if (file, harm) == ("manifest", "from another save"):
        message = f"{saved}/.* is missing; use another checkpoint"
    elif (file, harm) == ("manifest", "missing"):
        message = f"{path} is missing; (there are: other|name a checkpoint's folder)"
    else:
        message = f"{re.escape(str(path))} .*; use another checkpoint"
    assert_refused(client, saved, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(format=99, news=1), "manifest.json has format 99, .* upgrade it"),
        (lambda fields: fields.pop("parts"), "manifest.json is not a checkpoint's manifest"),
        (lambda fields: fields.update(created="soon"), "manifest.json is not a checkpoint's manifest"),
        (lambda fields: fields["parts"][1].pop("files"), r"saved lack \d+ rows"),
    ],
)
def test_manifest_with_a_right_checksum_is_still_checked(client, saved, change, message):
    rewrite(saved / "manifest.json", change)
    assert_refused(client, saved, message)


def test_manifest_cannot_lead_out_of_its_folder(client, saved):
    def lead_out(fields):
        file = fields["parts"][0]["files"][0]
        file["path"] = f"../saved/{file['path']}"

    rewrite(saved / "manifest.json", lead_out)
    assert_refused(client, saved, "lies outside its checkpoint")


def test_rows_that_do_not_fit_the_manifests_table_are_refused(client, saved):
    def widen(fields):
        for table in fields["tables"]:
            table["spec"]["width"] = 9

    rewrite(saved / "manifest.json", widen)
    assert_refused(client, saved, r"safetensors (does not have the columns|lacks the weights)")


def test_base_that_lacks_rows_is_found_before_anything_is_replaced(client, saved):
    client.checkpoint("more", incremental=True)
    rewrite(saved / "manifest.json", lambda fields: fields["parts"][1].pop("files"))
    assert_refused(client, saved.with_name("more"), r"more lack \d+ rows")


def test_shards_whose_files_were_sound_give_back_the_room_that_they_made(client, users, folder):
    users.assign(np.arange(50_000), np.ones((50_000, 8)))
    client.checkpoint("large")
    client.drop_table("users")
    client.create_table("users", 8, optimizer=es.Adagrad(lr=0.1))
    flip_a_bit(row_files(folder / "large")[-1])
    with pytest.raises(es.StorageError, match=r"shard 1 at .* was altered"):
        client.restore("large")
    assert client.status().shards[0].memory_used < 25_000 * 64  # the index stays


def test_unreadable_checkpoint_is_listed_stops_pruning_and_can_be_deleted(client, saved):
    client.checkpoint("more", incremental=True)
    client.checkpoint("newest")
    flip_a_bit(saved.with_name("more") / "manifest.json")
    damaged = client.checkpoints()[0]
    assert (damaged.name, damaged.created) == ("more", None) and "more/manifest.json" in damaged.damage
    with pytest.raises(es.StorageError, match=r"nothing was deleted, .*'more' .* delete it by name"):
        client.prune_checkpoints(1)
    client.delete_checkpoint("more")
    assert client.prune_checkpoints(1) == ["other", "saved"]
