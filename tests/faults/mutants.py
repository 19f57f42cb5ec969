"""Ways to break the server, each of which the fault test must notice.

`make test` tries some. For any of them: `python -m tests.faults.soak --seeds 1 --first 2 --mutant NAME`.
"""

import os
import secrets
import time
from contextlib import nullcontext


def _replace(owner, **replacements):
    """Fail on a name that the server no longer has, rather than leave the server as it is."""
    for name, replacement in replacements.items():
        getattr(owner, name)
        setattr(owner, name, replacement)


def _no_fsync():
    os.fdatasync = lambda descriptor: None  # only the log uses it


def _no_duplicate_check():
    from embedshard_server.rpc.exchange import _Exchange

    receive = _Exchange._receive

    def take_as_new(exchange, piece, block):
        writer = exchange._writer
        if piece.sequence <= writer.applied:
            writer.applied = piece.sequence - 1
            writer.unsynced.clear()  # or the shard would fail on a negative count before the model could
        receive(exchange, piece, block)

    _Exchange._receive = take_as_new


def _stale_table_refuses_all():
    from embedshard_server.store import stale

    _replace(stale, only_tables=lambda *_: None)


def _scan_order_changes():
    from embedshard_server.durability import state

    entry_of, salt = state.entry_of, secrets.randbits(64)
    state.entry_of = lambda table: entry_of(table)._replace(salt=salt)


def _export_keeps_no_old_rows():
    from embedshard_server.store.capture import Capture

    _replace(Capture, preserve=lambda *_: None)


def _restore_levels_steps():
    from embedshard_server.rpc import restore_plan

    stage_part = restore_plan.stage_part

    def with_largest_step(tables, *arguments):
        stage = stage_part(tables, *arguments)
        for staged, table in zip(stage.tables, tables, strict=True):
            staged.source.step = table.source.step
        return stage

    restore_plan.stage_part = with_largest_step


def _ages_by_time_of_day():
    from embedshard_server.store import clock

    _replace(clock, _now=lambda: time.time_ns() // 10**6, _LONGEST_GAP=2**62)


def _checkpoints_by_time_of_day():
    from embedshard_server.durability.checkpoint_folder import CheckpointFolder

    in_sequence = CheckpointFolder._in_sequence
    CheckpointFolder._in_sequence = lambda *arguments: sorted(
        in_sequence(*arguments), key=lambda entry: entry[1].created
    )


def _no_memory_kept_for_a_restore():
    from embedshard_server.store.memory import Memory

    _replace(Memory, _promised=lambda *_: 0, for_logged_rows=lambda _: nullcontext())


def _compaction_moves_no_rows():
    from embedshard_server.store.family import Family

    _replace(Family, copy_rows=lambda *_: None)


MUTANTS = {
    mutate.__name__.strip("_").replace("_", "-"): mutate
    for mutate in (
        _no_fsync,
        _no_duplicate_check,
        _stale_table_refuses_all,
        _scan_order_changes,
        _export_keeps_no_old_rows,
        _restore_levels_steps,
        _ages_by_time_of_day,
        _checkpoints_by_time_of_day,
        _no_memory_kept_for_a_restore,
        _compaction_moves_no_rows,
    )
}
