"""An export appears whole or not at all."""

import errno
import os
import stat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import embedshard as es


@pytest.fixture
def filled(table, small_pieces):
    table.assign(np.arange(200), np.ones((200, 4)))
    return table.name


def fail_with(error):
    def fail(*_):
        raise error

    return fail


def test_a_file_is_replaced_only_when_asked_and_keeps_its_mode(client, filled):
    path = Path("out.npy")
    path.write_text("mine")
    path.chmod(0o600)
    with pytest.raises(es.Conflict, match=r"out\.npy.*set overwrite"):
        client.export_table(filled, path)
    assert path.read_text() == "mine"
    client.export_table(filled, path, overwrite=True)
    assert np.load(path).shape == (200, 4) and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("links", [True, False])
def test_a_file_that_appears_meanwhile_is_spared(client, filled, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", fail_with(PermissionError()))
    with pytest.raises(es.Conflict):
        client.export_table(filled, "out.npy", progress=lambda _: Path("out.npy").write_text("mine"))
    client.export_table(filled, "other.npy")
    assert Path("out.npy").read_text() == "mine" and sorted(os.listdir()) == ["other.npy", "out.npy"]


@pytest.mark.parametrize("format", ["npy", "npz", "safetensors", "parquet", "glove"])
def test_an_interrupt_or_a_full_disk_leaves_the_earlier_file_alone(client, filled, monkeypatch, format):
    Path("out").write_text("mine")
    options = {"format": format, "overwrite": True, "numeric_ids": format == "glove"}
    with pytest.raises(KeyboardInterrupt):
        client.export_table(filled, "out", progress=fail_with(KeyboardInterrupt()), **options)
    monkeypatch.setattr(os, "fsync", fail_with(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(es.StorageError, match="'out': No space"):
        client.export_table(filled, "out", **options)
    assert os.listdir() == ["out"] and Path("out").read_text() == "mine"


def test_npy_refuses_ids_with_gaps_and_arrays_beyond_the_disk(client, filled, new_table):
    client.table(filled).delete([7])
    with pytest.raises(es.InvalidArgument, match=r"none for id 7; export to \.npz"):
        client.export_table(filled, "out.npy")
    with pytest.raises(es.StorageError, match="the disk has"):
        client.export_table(new_table(rows=2**60).name, "out.npy")
    assert os.listdir() == []


def test_a_missing_table_or_folder_and_a_special_file_are_refused(client, filled):
    os.mkfifo("pipe.npy")
    with pytest.raises(es.NotFound, match="no table 'absent'"):
        client.export_table("absent", "out.npy")
    with pytest.raises(es.NotFound, match=r"nowhere/out\.npy"):
        client.export_table(filled, "nowhere/out.npy")
    with pytest.raises(es.InvalidArgument, match="not a plain file"):
        client.export_table(filled, "pipe.npy", overwrite=True)


def test_no_folder_is_opened_on_windows(client, filled, monkeypatch):
    synced = []
    monkeypatch.setattr("embedshard.interchange.exporting.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(stat.S_ISDIR(os.fstat(file).st_mode)))
    client.export_table(filled, "out.npy")
    assert synced == [False]
