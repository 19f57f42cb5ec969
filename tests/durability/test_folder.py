"""The data folder as a whole."""

import os
import resource
import shutil
import stat

import pytest

import embedshard as es
from embedshard_server.durability.folder import DataFolder
from tests.durability.folders import files_in, flip, lay_out, opened
from tests.durability.shard import DurableShard


@pytest.mark.parametrize("existing", [False, True])
def test_only_its_owner_may_read_it(tmp_path, existing):
    root = tmp_path / "data"
    if existing:
        root.mkdir(0o755)
    with DurableShard(lay_out(root)[0]) as shard:
        shard.create("t", 4)
        shard.snapshot()
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (root, *root.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_second_server_is_locked_out(tmp_path):
    with (
        DataFolder(tmp_path),
        pytest.raises(es.StorageError, match=f"{tmp_path} is in use by another server"),
    ):
        es.local(devices="cpu", data_dir=tmp_path)


def test_closing_unlocks_it_though_a_forked_child_has_the_descriptor(tmp_path):
    with DataFolder(tmp_path) as data:
        inherited = os.dup(data._lock)
    with DataFolder(tmp_path) as data:
        assert data.shards is None
    os.close(inherited)


def test_other_shard_count_is_refused_with_the_way_out(tmp_path):
    lay_out(tmp_path, 2)
    before = files_in(tmp_path)
    with pytest.raises(es.InvalidArgument, match=r"cluster\.json was made for 2 .*reshard --shards 3"):
        es.local(shards=3, devices="cpu", data_dir=tmp_path)
    assert files_in(tmp_path) == before


def test_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(es.InvalidArgument, match=r"not a data folder: it has 'thesis\.tex'"):
        DataFolder(tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


@pytest.mark.parametrize(
    "harm",
    [os.unlink, lambda file: os.truncate(file, 20), lambda file: flip(file, 40)],
    ids=["missing", "short", "altered"],
)
def test_bad_cluster_file_is_named_and_no_data_is_deleted(path, harm):
    root = path.parents[1]
    with DurableShard(path) as shard:
        shard.create("t", 4)
    harm(root / "cluster.json")
    before = files_in(root)
    with pytest.raises(es.StorageError, match=f"{root}/cluster.json .*backup"):
        es.local(devices="cpu", data_dir=root)
    assert files_in(root) == before


def test_creation_that_was_cut_short_starts_again(tmp_path):
    with DataFolder(tmp_path) as data:
        (abandoned,) = data.lay_out(1)
    assert len(lay_out(tmp_path, 2)) == 2
    assert not abandoned.parent.exists()


def test_swapped_shard_folders_are_refused(tmp_path):
    first, second = lay_out(tmp_path, 2)
    shutil.rmtree(first)
    second.rename(first)
    with pytest.raises(es.StorageError, match=f"{first}/shard.json belongs to another shard"):
        opened(first)


def test_having_no_descriptor_to_spare_does_not_end_a_shard(path, ending):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with opened(path) as folder:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(es.StorageError, match="open files"):
                folder.update(durable=1)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert folder.head.durable == 0
