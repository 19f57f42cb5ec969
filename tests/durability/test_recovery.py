"""A shard comes back from its snapshot and its log as it was, or not at all."""

import errno
import json
import os
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from embedshard_server.durability import disk as real_disk
from embedshard_server.durability.checkpoint_folder import CheckpointFolder
from embedshard_server.durability.folder import DataFolder
from embedshard_server.rpc.checkpoints import Checkpoints
from tests.durability.folders import SEGMENT, files_in, flip, lay_out
from tests.durability.shard import WRITER, DurableShard, contents, write_at_random

WIDTH = 4


class Killed(BaseException):
    pass


def train(shard, seed, writes=10):
    if not shard.store.tables:
        shard.create("t", WIDTH, es.Adam(lr=0.5))
    rng = np.random.default_rng(seed)
    for _ in range(writes):
        write_at_random(shard, "t", rng)
    return contents(shard, "t")


def push_a_segment(shard):
    ids = np.arange(SEGMENT // (8 + 4 * WIDTH))
    shard.push({"t": (ids, np.ones((len(ids), WIDTH)))})


def stop_the_last_sync(monkeypatch, failure):
    """Raise once, where the next new shard.json has its name but its folder has not been synced."""
    replace, sync = os.replace, os.fsync

    def fail(descriptor):
        monkeypatch.setattr(os, "fsync", sync)
        raise failure

    def replace_and_arm(source, target):
        replace(source, target)
        if target.name in ("shard.json", "cluster.json"):
            monkeypatch.setattr(os, "replace", replace)
            monkeypatch.setattr(os, "fsync", fail)

    monkeypatch.setattr(os, "replace", replace_and_arm)


def test_training_through_restarts_and_snapshots_is_bit_equal_to_training_without(tmp_path, path):
    with DurableShard(lay_out(tmp_path / "steady")[0]) as steady:
        expected = [train(steady, seed) for seed in range(4)]
    for seed in range(4):
        with DurableShard(path) as shard:
            assert shard.writer.applied == 10 * seed
            assert train(shard, seed) == expected[seed]
            if seed % 2:
                shard.snapshot()


@pytest.mark.parametrize("snapshot", [False, True])
def test_refusal_is_repeated_after_a_restart_until_it_is_confirmed(path, snapshot):
    with DurableShard(path) as shard:
        before = train(shard, 0, writes=2)
        with pytest.raises(es.InvalidState):
            shard.push({"t": ([1], np.full((1, WIDTH), np.nan))})
        if snapshot:
            shard.snapshot()
    with DurableShard(path) as shard:
        reply = shard.journal.settled(shard.writer)
        assert (reply.acknowledged, [refusal.sequence for refusal in reply.refusals]) == (3, [3])
        assert contents(shard, "t") == before
        shard.writer.confirmed = 3
        train(shard, 1, writes=1)
    with DurableShard(path) as shard:
        assert not shard.journal.settled(shard.writer).refusals


def test_writer_that_said_goodbye_is_forgotten(path):
    with DurableShard(path) as shard:
        train(shard, 0)
        shard.journal.detach(shard.writer, print, forever=True)
    with DurableShard(path) as shard, pytest.raises(es.StateLost):
        shard.journal.attach(WRITER, 10, print)


def test_table_that_is_dropped_during_a_snapshot_stays_dropped(path):
    with DurableShard(path) as shard:
        train(shard, 0)
        shard.create("other", 64, es.SGD(lr=1))
        shard.assign({"other": (np.arange(50), np.ones((50, 64)))})

        def replace_other():
            if shard.count("other") == 50:
                shard.push({"other": ([3], np.ones((1, 64)))})
                shard.drop("other")
                shard.create("other", 64, es.SGD(lr=1))
                shard.assign({"other": ([7], np.ones((1, 64)))})

        shard.snapshot(replace_other)
        expected = contents(shard, "t"), contents(shard, "other")
        assert list(expected[1][1]) == [7]
    with DurableShard(path) as shard:
        assert (contents(shard, "t"), contents(shard, "other")) == expected


def test_bad_snapshot_or_head_is_named_and_nothing_is_changed(tmp_path, path):
    (other,) = lay_out(tmp_path / "other")
    for seed, each in enumerate([other, path]):
        with DurableShard(each) as shard:
            expected = train(shard, seed)
            shard.snapshot()
    harms = [
        lambda file, foreign: file.unlink(),
        lambda file, foreign: os.truncate(file, file.stat().st_size // 2),
        lambda file, foreign: os.truncate(file, 0),
        lambda file, foreign: flip(file, file.stat().st_size - 8),
        lambda file, foreign: shutil.copy(foreign, file),
    ]
    for pattern in "shard.json", "snapshot-*/manifest.json", "snapshot-*/rows-*":
        (file,), (foreign,) = path.glob(pattern), other.glob(pattern)
        whole = file.read_bytes()
        for harm in harms:
            harm(file, foreign)
            harmed = files_in(path)
            with pytest.raises(es.StorageError, match=f"{file} .*backup"):
                DurableShard(path)
            assert files_in(path) == harmed
            file.write_bytes(whole)
    with DurableShard(path) as shard:
        assert contents(shard, "t") == expected


@pytest.mark.parametrize("pattern", ["../../cluster.json", "shard.json", "snapshot-*/manifest.json"])
def test_newer_format_is_refused(path, pattern):
    with DurableShard(path) as shard:
        shard.snapshot()
    (file,) = path.glob(pattern)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with (
        pytest.raises(es.StorageError, match=f"{file.name} has format 99.*upgrade"),
        DataFolder(path.parents[1]),
    ):
        DurableShard(path)


def test_missing_shard_folder_is_not_made_anew(path):
    shutil.rmtree(path)
    with pytest.raises(es.StorageError, match=f"{path}/shard.json is missing"):
        DurableShard(path)
    assert not path.exists()


def test_full_disk_refuses_writes_and_counts_their_steps_until_there_is_room(disk, path):
    with DurableShard(path) as shard:
        step, rows = train(shard, 0)
        disk.fill()
        for _ in range(3):
            with pytest.raises(es.Full, match="free some space"):
                shard.push({"t": (np.arange(32_000), np.ones((32_000, WIDTH)))})
        with pytest.raises(es.Full):
            shard.snapshot()
    with DurableShard(path) as shard:
        assert contents(shard, "t") == (step + 3, rows)
        disk.free()
        push_a_segment(shard)
        shard.snapshot()
        expected = contents(shard, "t")
    disk.lose_power(random.Random(0), 0)
    with DurableShard(path) as shard:
        assert contents(shard, "t") == expected


def test_disk_too_full_for_a_refusal_puts_writes_and_shard_0s_decisions_off(disk, path):
    with DurableShard(path) as shard:
        train(shard, 0, writes=0)
        disk.fill()
        with pytest.raises(es.Unavailable, match="cannot even record a refusal"):
            for _ in range(1000):
                applied = shard.writer.applied
                with suppress(es.Full):
                    shard.delete({"t": [1]})
        assert shard.writer.applied == applied
        newer = pb.Catalog(version=shard.state.catalog.version + 1)
        with pytest.raises(es.Full):
            shard.state.install(newer)
        shard.store.shard = 1
        with pytest.raises(es.Unavailable, match="the disk is full"):
            shard.state.install(newer)
        assert shard.store.tables
        disk.free()
        shard.state.install(newer)
        assert not shard.store.tables


def test_kill_before_the_heads_last_sync_and_then_a_loss_of_power_loses_nothing(disk, path, monkeypatch):
    with DurableShard(path) as shard:
        train(shard, 0)
        for _ in range(3):
            push_a_segment(shard)
        expected = contents(shard, "t")
        shard.log.make_room(2 * SEGMENT)
        stop_the_last_sync(monkeypatch, Killed)
        with pytest.raises(Killed):
            shard.snapshot()
    disk.fill()  # so that the next start cannot write a head of its own
    with DurableShard(path) as shard:
        shard.sweep()  # deletes the log that the new snapshot covers
        assert not shard.folder.segment(0).exists()
    disk.free()
    disk.lose_power(random.Random(0), 0)
    with DurableShard(path) as shard:
        assert contents(shard, "t") == expected
        assert shard.folder.head.snapshot


def test_data_folder_whose_creation_was_killed_at_the_last_step_is_safe_once_opened(disk, monkeypatch):
    with DataFolder(disk.root / "new") as data:
        paths = data.lay_out(1)
        stop_the_last_sync(monkeypatch, Killed)
        with pytest.raises(Killed):
            data.switch_to(paths)
    DataFolder(disk.root / "new").close()
    disk.lose_power(random.Random(0), 0)
    with DataFolder(disk.root / "new") as data:
        assert data.shards == 1


def test_extra_bytes_outlive_a_loss_of_power_before_their_save_has_finished(disk, path):
    place = CheckpointFolder(disk.root / "checkpoints")
    with DurableShard(path) as shard:
        piece = pb.ExtraPiece(name="save", id="0" * 32, data=b"epoch 3")
        Checkpoints(shard.state, None, [], place, probe=False).write_extra(piece)
    disk.lose_power(random.Random(0), 0)
    assert list(files_in(disk.root / "checkpoints").values()) == [b"epoch 3"]


def test_a_late_repeat_of_extra_bytes_leaves_their_file_alone(path, tmp_path, monkeypatch):
    piece = pb.ExtraPiece(name="save", id="0" * 32, data=b"epoch 3")
    with DurableShard(path) as shard:
        checkpoints = Checkpoints(shard.state, None, [], CheckpointFolder(tmp_path / "saves"), probe=False)
        first = checkpoints.write_extra(piece)
        with monkeypatch.context() as patch:
            patch.setattr(real_disk, "write_file", lambda file, _: file.write_bytes(b""))  # as it begins
            assert checkpoints.write_extra(piece) == first
    assert list(files_in(tmp_path / "saves").values()) == [b"epoch 3"]


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
@pytest.mark.parametrize("action", [DurableShard.snapshot, lambda shard: shard.log.make_room(4 * SEGMENT)])
def test_failure_of_the_heads_last_sync_ends_the_shard_and_deletes_nothing(
    path, monkeypatch, ending, code, action
):
    with DurableShard(path) as shard:
        expected = train(shard, 0)
        shard.log.make_room(2 * SEGMENT)  # so that the log's own thread has no reason to change the head
        stop_the_last_sync(monkeypatch, OSError(code, os.strerror(code)))
        with ending():
            action(shard)
    with DurableShard(path) as shard:
        assert contents(shard, "t") == expected
