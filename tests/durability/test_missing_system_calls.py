"""File systems and sandboxes that lack `flock`, `posix_fadvise` or hard links."""

import errno
import fcntl
import os
import re
import stat

import numpy as np
import pytest

import embedshard as es
from embedshard_server.durability.checkpoint_lock import FileLock
from embedshard_server.durability.folder import DataFolder
from embedshard_server.durability.storage import Storage
from embedshard_server.placement import place_shards
from embedshard_server.security import Security
from tests.durability.folders import lay_out
from tests.durability.test_log import append, read


@pytest.fixture
def refuse(monkeypatch):
    """`refuse(os, "link", errno.EPERM)` makes that call fail, and returns a list that gains each attempt."""

    def patch(module, name, number):
        attempts = []

        def fail(*arguments):
            attempts.append(arguments)
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(module, name, fail)
        return attempts

    return patch


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_data_folder_without_locks_is_named_with_the_way_out(refuse, tmp_path, number):
    refuse(fcntl, "flock", number)
    message = rf"{re.escape(str(tmp_path))} .*flock.*{os.strerror(number)}.*--data-dir.*--in-memory"
    with pytest.raises(es.StorageError, match=message):
        DataFolder(tmp_path)


def test_a_checkpoint_folder_without_locks_is_named_with_the_way_out(refuse, tmp_path):
    refuse(fcntl, "flock", errno.ENOSYS)
    message = rf"{re.escape(str(tmp_path))} .*flock.*--checkpoint-dir"
    with pytest.raises(es.StorageError, match=message), FileLock(Storage(tmp_path, "")).held():
        pass


def test_an_export_needs_no_fadvise(refuse, client, table, tmp_path):
    attempts = refuse(os, "posix_fadvise", errno.ENOSYS)
    table.assign(range(3), np.ones((3, 4)))
    client.export_table(table.name, tmp_path / "out.npy")
    assert attempts and np.load(tmp_path / "out.npy").tolist() == [[1] * 4] * 3


def test_the_log_is_read_without_fadvise(refuse, tmp_path):
    attempts = refuse(os, "posix_fadvise", errno.ENOSYS)
    (shard,) = lay_out(tmp_path)
    append(shard, [b"record"])
    assert read(shard)[0] == [b"record"] and attempts


def test_a_token_file_is_made_without_hard_links(refuse, tmp_path):
    attempts, file = refuse(os, "link", errno.EOPNOTSUPP), tmp_path / "token"
    (config,) = place_shards(devices="cpu", security=Security(token_file=file))
    assert attempts and config.token == file.read_text().strip()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and list(tmp_path.iterdir()) == [file]
