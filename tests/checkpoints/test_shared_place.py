"""Two servers that use one place, and pruning. Each `CheckpointFolder` here stands for a server."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import embedshard as es
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import checkpoint_folder, checkpoint_lock, disk, saves
from embedshard_server.durability.checkpoint_folder import CheckpointFolder
from embedshard_server.durability.storage import Storage
from tests.checkpoints.test_s3 import s3  # noqa: F401

YEAR = 365 * 86400


@pytest.fixture(params=["local", "s3"])
def servers(request, tmp_path):
    location = tmp_path / "place"
    if request.param == "s3":
        request.getfixturevalue("s3").mkdir("bucket")
        location = "s3://bucket/place"
    return CheckpointFolder(location), CheckpointFolder(location)


@pytest.fixture
def place(tmp_path):
    return CheckpointFolder(tmp_path / "place")


def begin(place, name, own=(), base=None, created="2026-01-01T00:00:00+00:00"):
    """Write the files of a checkpoint of the tables a and b, and return its manifest."""
    manifest = stored.Manifest(name=name, id=secrets.token_hex(16), created=created, own_tables=own)
    part = manifest.parts.add(steps={1: 0, 2: 0}, rows={1: 0, 2: 0})
    for table_id, table in enumerate("ab", 1):
        manifest.tables.add(id=table_id, spec=pb.TableSpec(name=table))
    part.files.append(place.write(name, f"{manifest.id}/shard-0-0123abcd-000000.safetensors", b"rows"))
    manifest.extra.append(place.write(name, f"{manifest.id}/extra-000000.bin", b"extra"))
    if base:
        manifest.base_name, manifest.base_id, manifest.based_tables[:] = base.name, base.id, [1, 2]
    return manifest


def save(place, name, **options):
    place.finish(manifest := begin(place, name, **options), overwrite=True)
    return manifest


def names(checkpoints):
    return [checkpoint.name for checkpoint in checkpoints]


def saves_with_files(place, name):
    return {path.split("/")[-2] for path in place.fs.find(place.path(name))} - {name}


def assert_whole(place, manifest):
    assert place.manifest(manifest.name).id == manifest.id
    assert [place.read(manifest.name, file) for file in checkpoint_folder.files_of(manifest)] == [
        b"rows",
        b"extra",
    ]


def meet_at_the_manifest(monkeypatch, first, first_call, second_call):
    """Run the second call while the first has made its checks and is about to write or remove a manifest."""
    with ThreadPoolExecutor(1) as thread:
        second = []

        def interrupted(method):
            def call(*arguments):
                if arguments[-1] == "manifest.json" and not second:
                    second.append(thread.submit(second_call))
                    time.sleep(0.3)  # long enough for it to do harm, if nothing holds it back
                method(*arguments)

            return call

        for name in ("publish", "remove"):
            monkeypatch.setattr(first, name, interrupted(getattr(first, name)))
        first_call()
        return second[0].exception()


def shift_clocks(monkeypatch, module, *, wall=0, monotonic=0):
    clocks = SimpleNamespace(
        time=lambda: time.time() + wall,
        time_ns=lambda: time.time_ns() + wall * 10**9,
        monotonic=lambda: time.monotonic() + monotonic,
        sleep=time.sleep,
    )
    monkeypatch.setattr(module, "time", clocks)


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_saves_of_one_name_one_wins_whole(servers, monkeypatch, overwrite):
    one, other = servers
    first, second = begin(one, "latest"), begin(other, "latest")
    error = meet_at_the_manifest(
        monkeypatch,
        one,
        lambda: one.finish(first, overwrite=overwrite),
        lambda: other.finish(second, overwrite=overwrite),
    )
    assert error is None if overwrite else isinstance(error, es.Conflict)
    other.abandon("latest", second.id, keep_extra=False)
    winner = second if overwrite else first
    assert_whole(one, winner)
    assert saves_with_files(one, "latest") == {winner.id}


def test_overwriting_a_damaged_checkpoint_never_empties_the_other_servers(place, monkeypatch):
    other = CheckpointFolder(place.location)
    save(place, "latest")
    place.write("latest", "manifest.json", b"damaged")
    first, second = begin(place, "latest"), begin(other, "latest")
    remove = place._remove_files

    def let_the_other_finish(saves):
        """The lock is free by the first server's last removal."""
        if isinstance(saves, list) and saves[0][1] == first.id:
            with pytest.raises(es.StorageError, match="missing"):
                other.finish(second, overwrite=True)
        remove(saves)

    monkeypatch.setattr(place, "_remove_files", let_the_other_finish)
    place.finish(first, overwrite=True)
    assert_whole(place, first)


def test_a_save_can_be_cancelled_until_its_checks_are_over(place):
    def cancelled():
        raise es.Unavailable("cancelled")

    save(place, "taken")
    with pytest.raises(es.Conflict):
        place.finish(begin(place, "taken"), overwrite=False, commit=cancelled)
    with pytest.raises(es.Unavailable, match="cancelled"):
        place.finish(begin(place, "new"), overwrite=False, commit=cancelled)
    assert names(place.listed()) == ["taken"]


def test_deleting_and_pruning_spare_another_servers_unfinished_save(servers):
    one, other = servers
    for remove in (lambda: one.delete("x"), lambda: one.prune(1)):
        save(one, "x"), save(one, "y")
        unfinished = begin(other, "x")
        assert names(remove()) == ["x"]
        other.finish(unfinished, overwrite=False)
        assert_whole(one, unfinished)


def test_save_is_refused_if_its_base_goes_first(servers, monkeypatch):
    one, other = servers
    child = begin(other, "child", base=save(other, "base"))
    error = meet_at_the_manifest(
        monkeypatch, one, lambda: one.delete("base"), lambda: other.finish(child, overwrite=False)
    )
    assert isinstance(error, es.Unavailable) and "'base', the base of 'child', was deleted" in str(error)
    save(one, "base")
    with pytest.raises(es.Unavailable, match="deleted or overwritten"):
        other.finish(child, overwrite=False)
    assert names(one.listed()) == ["base"]


@pytest.mark.parametrize("remove", [CheckpointFolder.delete, save])
def test_base_stays_if_the_save_that_builds_on_it_finishes_first(servers, monkeypatch, remove):
    one, other = servers
    child = begin(one, "child", base=(base := save(one, "base")))
    error = meet_at_the_manifest(
        monkeypatch, one, lambda: one.finish(child, overwrite=False), lambda: remove(other, "base")
    )
    assert isinstance(error, es.Conflict)
    assert_whole(one, base)


def test_a_copied_data_folder_does_not_clear_away_a_save_as_it_finishes(servers, monkeypatch):
    one, other = servers
    manifest = begin(one, "x")
    meet_at_the_manifest(
        monkeypatch,
        one,
        lambda: one.finish(manifest, overwrite=False),
        lambda: other.abandon("x", manifest.id, keep_extra=False),
    )
    assert_whole(one, manifest)


def test_save_goes_on_if_its_new_folder_is_removed_as_empty(place, monkeypatch):
    write_file, removed = disk.write_file, []

    def late(path, data):
        if not removed:
            removed.append(path.parent.rmdir())
        write_file(path, data)

    monkeypatch.setattr(disk, "write_file", late)
    assert_whole(place, save(place, "x"))


def test_checkpoint_that_is_deleted_during_a_listing_is_not_called_damaged(place, monkeypatch):
    save(place, "x")
    document = place.document
    monkeypatch.setattr(
        place, "document", lambda kind, *parts: place.remove(*parts) or document(kind, *parts)
    )
    assert place.listed() == []


def test_files_of_a_dead_servers_save_go_once_they_have_been_the_same_for_an_hour(place, monkeypatch):
    dead, slow = begin(place, "x"), begin(place, "x")
    save(place, "x")
    shift_clocks(monkeypatch, checkpoint_folder, wall=YEAR)
    current = save(place, "x")
    assert saves_with_files(place, "x") == {dead.id, slow.id, current.id}
    place.write("x", f"{slow.id}/shard-0-0123abcd-000001.safetensors", b"more")
    shift_clocks(monkeypatch, checkpoint_folder, monotonic=3601)
    save(place, "y")
    assert saves_with_files(place, "x") == {slow.id, current.id}


def test_wait_for_the_lock_ends_and_names_it(servers, monkeypatch):
    one, other = servers
    save(one, "x")
    monkeypatch.setattr(checkpoint_lock, "_WAIT_SECONDS", 0.1)
    with one._lock.held(), pytest.raises(es.Unavailable, match=r"another server holds .*place/\.lock"):
        other.delete("x")
    assert names(other.delete("x")) == ["x"]


def test_lease_of_a_dead_server_runs_out_and_a_frozen_one_then_changes_nothing(tmp_path, monkeypatch):
    one, other = (CheckpointFolder(f"memory://{tmp_path}") for _ in range(2))
    first, second = begin(one, "x"), begin(other, "x")

    def freeze(_):
        with monkeypatch.context() as patch, pytest.raises(es.Unavailable):
            patch.setattr(checkpoint_lock, "_WAIT_SECONDS", 0)
            other.finish(second, overwrite=False)
        shift_clocks(monkeypatch, checkpoint_lock, monotonic=checkpoint_lock.LEASE_SECONDS + 1)
        other.finish(second, overwrite=False)

    monkeypatch.setattr(checkpoint_lock.LeaseLock, "_renew", lambda *_: None)
    monkeypatch.setattr(one, "_check_complete", freeze)
    with pytest.raises(es.Unavailable, match="could not renew its lock"):
        one.finish(first, overwrite=False)
    assert_whole(one, second)


def test_holder_of_a_lease_keeps_changing_its_claim(tmp_path, monkeypatch):
    place = CheckpointFolder(f"memory://{tmp_path}")
    monkeypatch.setattr(checkpoint_lock, "LEASE_SECONDS", 0.5)
    with place._lock.held():
        (claim,) = place.fs.find(place.path(".lock"))
        for _ in range(3000):
            if place.fs.cat_file(claim) != b"0":
                break
            time.sleep(0.01)
        assert place.fs.cat_file(claim) != b"0"
    assert place.entries(".lock") == []


def test_no_jump_of_the_clock_changes_the_order(place, monkeypatch):
    for name, created in [("old-2", "2099-02-01T00:00:00+00:00"), ("old-1", "2099-01-01T00:00:00+00:00")]:
        place.publish(begin(place, name, created=created), name, "manifest.json")  # as in format 1
    for name, years in [("now", 0), ("future", 1), ("past", -1), ("newest", 0)]:
        shift_clocks(monkeypatch, checkpoint_folder, wall=years * YEAR)
        save(place, name, created=f"{2026 + years}-01-01T00:00:00+00:00")
    assert names(place.listed()) == ["old-1", "old-2", "now", "future", "past", "newest"]
    assert names(place.prune(1)) == ["old-1", "old-2", "now", "future", "past"]


@pytest.mark.parametrize("years", [-1, 1])
def test_extra_bytes_of_an_unfinished_save_stay_for_an_hour_whatever_the_clock_says(
    place, tmp_path, monkeypatch, years
):
    manifest = begin(place, "x")
    saves.Saves(Storage(tmp_path), place).note(manifest, finished=False)
    shift_clocks(monkeypatch, saves, wall=years * YEAR)
    restarted = saves.Saves(Storage(tmp_path), place)
    restarted.sweep()
    assert place.entries("x", manifest.id) == ["extra-000000.bin"]
    shift_clocks(monkeypatch, saves, wall=years * YEAR, monotonic=3601)
    restarted.sweep()
    assert not place.exists("x")


def test_unfinished_save_is_cleared_away_when_it_is_forgotten(place):
    noted = saves.Saves(None, place)
    noted.note(begin(place, "x"), finished=False)
    for number in range(100):
        noted.note(stored.Manifest(name="y", id=str(number)), finished=True)
    assert not place.exists("x")


@pytest.mark.parametrize(
    ("opened", "deleted"),
    [
        ([], ["both-0", "a-0", "b-1"]),
        (["a", "b"], ["both-0", "a-0", "b-1"]),
        (["a"], ["a-0"]),
        (["b"], ["b-1"]),
        (["c"], []),
    ],
)
def test_pruning_counts_for_each_own_table_and_leaves_other_jobs_alone(place, opened, deleted):
    save(place, "both-0")
    base = save(place, "b-0", own=["b"])
    for name in ("a-0", "b-1", "b-2", "b-3", "a-1", "a-2"):
        save(place, name, own=[name[0]], base=base if name == "a-1" else None)
    assert [list(checkpoint.own_tables) for checkpoint in place.listed()[:2]] == [["a", "b"], ["b"]]
    assert names(place.prune(2, dict.fromkeys(opened, 0))) == deleted
    assert len(place.listed()) == 8 - len(deleted)


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_real_servers_race_for_one_name(connect, folder, overwrite):
    clients = [connect(1), connect(2)]
    for number, client in enumerate(clients):
        client.create_table("t", 1).assign(range(100), [[number]] * 100)
    with ThreadPoolExecutor(2) as threads:
        for round_number in range(10):
            name = f"c{round_number}"
            calls = [threads.submit(client.checkpoint, name, overwrite=overwrite) for client in clients]
            errors = [call.exception() for call in calls]
            assert sorted(isinstance(error, es.Conflict) for error in errors) == [False, not overwrite]
            (winner,) = set(es.open_checkpoint(folder / name).table("t").lookup(range(100)).ravel())
            assert errors[int(winner)] is None and len(list((folder / name).iterdir())) == 2
