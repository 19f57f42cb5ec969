"""The client needs nothing that only Linux has. What does need Linux says so."""

import ntpath
import os
from types import SimpleNamespace

import pytest

import embedshard as es
from embedshard.checkpoints import reader
from tests.cli.processes import ROOT, python


@pytest.fixture(scope="module")
def saving(devices, tmp_path_factory):
    """A server's address, and its checkpoint folder."""
    folder = tmp_path_factory.mktemp("checkpoints")
    with es.local(1, devices.split(",")[0], checkpoint_dir=folder) as server:
        yield server.address, folder


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_a_worker_needs_nothing_of_linux_and_a_server_says_that_it_does(saving, system, tmp_path):
    address, folder = saving
    with python(
        ROOT / "tests/client/other_system.py", system, address, system, folder, cwd=tmp_path
    ) as worker:
        output, errors = worker.communicate(timeout=170)
    assert worker.returncode == 0, errors
    assert system in output
    for what in ("`embedshard serve`", "`embedshard demo`", "`embedshard reshard`", "es.local()"):
        assert f"{what} needs Linux, and this system is {system!r}" in errors


def test_a_checkpoint_opens_where_paths_have_backslashes(saving, monkeypatch):
    address, folder = saving
    with es.connect(address) as client:
        client.checkpoint("backslashes", extra=b"found")
    paths = SimpleNamespace(realpath=lambda path: path.replace("/", "\\"), split=ntpath.split)
    monkeypatch.setattr(reader, "os", SimpleNamespace(path=paths, PathLike=os.PathLike))
    place = reader.Place
    monkeypatch.setattr(reader, "Place", lambda path: place(str(path).replace("\\", "/")))
    assert es.open_checkpoint(folder / "backslashes").extra == b"found"
