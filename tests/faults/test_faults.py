"""A few runs of the fault test. `make soak` makes many."""

import pytest

import embedshard as es
from tests.faults import retention, shard_hooks, writers
from tests.faults.disk import DROPPED, UNNAMED
from tests.faults.replacer import STALE_PUSH
from tests.faults.run import JUMP_BACK, JUMP_FORWARD, KINDS, MOMENTS, run
from tests.faults.worker import IN_SEGMENT, NO_DISK, NO_MEMORY, SOCKET_CUT, Mismatch
from tests.proxy import FAULTS

# Each run ends with a loss of power too.
RUNS = {
    1: [("power loss", "snapshot"), ("cut connections", "log fsync"), ("kill one shard", "recovery")],
    2: [("kill all shards", "checkpoint"), ("kill the supervisor", "log write")],
    3: [("full disk", "log growth"), ("I/O error", "checkpoint"), ("kill everything", "restore")],
}
LAYOUTS = {1: {"shards": 1}, 2: {"shards": 2}, 3: {"shards": 2, "tight_budget": True}}
# A run goes on until these have happened, and fails if they do not.
AWAITED = {
    1: [retention.EXPORT, retention.EXPIRED_AFTER_JUMP, writers.PRUNED_AFTER_JUMP, writers.SCAN_RESTARTED],
    2: [
        *(f"{STALE_PUSH} a table's {change}" for change in ("drop", "import", "restore")),
        retention.TORN,
        retention.DRIFT_RESTORED,
    ],
    3: [
        f"group {STALE_PUSH} a table's drop",
        f"write {NO_DISK}",
        f"write {NO_MEMORY}",
        shard_hooks.COMPACTED,
        shard_hooks.RACED,
    ],
}
_ALWAYS = [SOCKET_CUT, writers.SEGMENT_CUT, f"look_up {IN_SEGMENT}", JUMP_FORWARD, JUMP_BACK]


def test_runs_have_every_kind_of_fault_and_every_moment():
    kinds, moments = zip(*(fault for faults in RUNS.values() for fault in faults), strict=True)
    assert (set(kinds), set(moments)) == (set(KINDS), set(MOMENTS))


@pytest.mark.parametrize("seed", RUNS)
def test_no_update_is_lost_or_doubled_and_no_row_is_wrong(tmp_path, seed):
    awaited = {*AWAITED[seed], *_ALWAYS}
    result = run(tmp_path, seed, RUNS[seed], awaited=awaited, **LAYOUTS[seed])
    effects = result.effects
    assert list(result.fired.elements()) == RUNS[seed]
    assert awaited <= effects.keys()
    assert effects.keys() & FAULTS
    if "power loss" in dict(RUNS[seed]):
        assert effects.keys() & {DROPPED, UNNAMED}


def test_fault_test_fails_without_the_fsync(tmp_path):
    with pytest.raises((AssertionError, es.StateLost), match=r"acknowledged|but expected"):
        run(tmp_path, 0, [], shards=1, mutant="no-fsync", log_limit="8GiB")  # a snapshot would hide it


@pytest.mark.parametrize(
    ("mutant", "shards", "faults", "complaint"),
    [
        ("no-duplicate-check", 1, [("cut connections", "log fsync")] * 3, "but expected|never had together"),
        ("stale-table-refuses-all", 1, [], "of steady"),
        ("restore-levels-steps", 2, [], "killed client's pushes|pushes applied"),
    ],
)
def test_fault_test_notices_a_mutant(tmp_path, mutant, shards, faults, complaint):
    with pytest.raises(Mismatch, match=complaint):
        run(tmp_path, 1, faults, awaited=["the mismatch"], shards=shards, mutant=mutant)
