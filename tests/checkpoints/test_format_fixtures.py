"""Files that earlier versions wrote must open in this one."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import embedshard as es
from tests.checkpoints.recorded import plain_push, record, step_further

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED_FORMATS = [1]
EXTRA = {"base": b"first", "incremental": bytes(range(256))}


@pytest.fixture(params=RELEASED_FORMATS)
def fixture(request):
    return FIXTURES / f"format-{request.param}"


@pytest.fixture
def expected(fixture):
    return json.loads((fixture / "expected.json").read_text())


def assert_close(actual, expected):
    """For rows that were computed here, perhaps on another kind of device."""
    assert actual.keys() == expected.keys()
    for name, table in actual.items():
        assert table | {"rows": None} == expected[name] | {"rows": None}
        np.testing.assert_allclose(table["rows"], expected[name]["rows"], rtol=1e-5, atol=1e-6, err_msg=name)


def assert_has_its_words(client, tmp_path):
    client.export_table("words", tmp_path / "words.txt", format="glove", overwrite=True)
    lines = (tmp_path / "words.txt").read_text().splitlines()
    assert sorted(line.split()[0] for line in lines) == ["a", "東京"]


def test_data_folder_is_served(fixture, expected, start, tmp_path):
    with tarfile.open(fixture / "data.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with start(2, data_dir=tmp_path / "data") as server, es.connect(server.address) as client:
        assert_close(record(client), expected["data"])
        for writer in ("in-the-snapshot", "in-the-log"):
            plain_push(server, writer)  # again, which must change nothing
        assert client.table("sums").lookup(range(10)).tolist() == [[-2]] * 10
        assert_close(step_further(client), expected["data, a step further"])
        assert_has_its_words(client, tmp_path)


@pytest.mark.parametrize("name", EXTRA)
def test_checkpoint_is_read_and_restored(fixture, expected, connect, folder, tmp_path, name):
    checkpoint = es.open_checkpoint(fixture / "checkpoints" / name)
    assert (checkpoint.extra, record(checkpoint)) == (EXTRA[name], expected[name])

    shutil.copytree(fixture / "checkpoints", folder)
    client = connect(3)
    assert (client.restore(name), record(client)) == (EXTRA[name], expected[name])
    assert_close(step_further(client), expected[f"{name}, a step further"])
    assert_has_its_words(client, tmp_path)
