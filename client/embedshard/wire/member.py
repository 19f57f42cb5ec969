"""The session of a client in a group: its writes are numbered by the group's steps."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from embedshard.errors import Conflict, Error, Unavailable
from embedshard.group import Group
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.connection import Connection
from embedshard.wire.endpoint import Access
from embedshard.wire.messages import split_references, table_reference
from embedshard.wire.routing import Piece
from embedshard.wire.window import PendingWrite


class MemberConnection(Connection):
    """Carries pushes and reads. Assigns and deletes, which are no steps, go through an ordinary connection."""

    def __init__(self, address: str, access: Access, group: Group) -> None:
        self._group = group
        self._started = False  # the window is numbered by the group's steps
        self._ahead: list[pb.GroupStepReply] = []  # of shards that took steps which this rank has yet to push
        self._opened: set[bytes] = set()  # the tables that it has heard of until then
        self._gave_up = -1  # how many steps had settled when a slow rank last used up its time
        self._member = pb.Member(
            group=group.name,
            rank=group.rank,
            size=group.size,
            sum=group.reduce == "sum",
            staleness=group.staleness,
            id=secrets.token_hex(16),
            patience=access.timeout / 2,
        )
        self._individual = Connection(address, access)
        try:
            super().__init__(address, access, self._member)
        except BaseException:
            self._individual.close()
            raise
        try:
            self._wait(lambda: all(link.welcomed for link in self.links), 0)
        except BaseException:
            with suppress(Error):
                self.close()
            raise

    def saw(self, catalog: pb.Catalog) -> None:
        super().saw(catalog)
        self._individual.saw(catalog)
        if not self._started:
            self._opened |= {table_reference(table.id, table.epoch) for table in catalog.tables}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No step can complete without this rank, so the whole group rests at a step's end."""
        with super().paused(), self._individual.paused():
            yield

    def write(self, write: PendingWrite) -> None:
        if write.kind != pb.Write.PUSH:
            self._write_individually(write)
            return
        self._finish_individual_writes()
        if not self._started:
            self._start(_tables(write))
        if self._ahead:
            self._check_skipped(write)
        for shard, pieces in enumerate(write.pieces):
            if not pieces:
                pieces.append(Piece(shard, 0, pb.Block(), ()))
        super().write(write)

    def flush(self) -> None:
        super().flush()
        self._finish_individual_writes()

    def read(self, kind: Any, missing: Any, pieces: Sequence[Piece]) -> Iterator[tuple[int, memoryview]]:
        self._finish_individual_writes()
        return super().read(kind, missing, pieces)

    def _finish_individual_writes(self) -> None:
        """One that was interrupted or timed out is still under way, on streams that later calls would overtake."""
        if self._individual.window.writes or self._individual.window.failures:
            self._individual.flush()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._individual.close()

    def _write_individually(self, write: PendingWrite) -> None:
        self.flush()
        window = self._individual.window
        try:
            self._individual.write(write)
        finally:
            self.window.outdated |= window.outdated
            window.outdated = False

    def _start(self, tables: set[bytes]) -> None:
        """Number the first push, which has these tables. No shard takes another step without this rank.

        It completes a step that only some shards took if it has no tables but that step's. Otherwise it is from
        another job, or follows a restore, so no shard may skip it and that step is given up.
        """
        places = self._places()
        step, highest = min(place.step for place in places), max(place.step for place in places)
        if step < highest:
            taken = _taken(places, step + 1)
            completes = tables <= taken if tables else bool(self._opened & taken)
            proposal = pb.GroupStepRequest(member=self._member, proposed=step if completes else highest)
            agreed = self.call("GroupStep", proposal).agreed  # all ranks must number alike
            if agreed > step:
                step, places = agreed, self._places(at_least=agreed)
        window, acknowledged = self.window, [step] * len(self.links)
        ahead = [place for place in places if place.step > step]
        with window.changed:
            if not self._started:
                window.acknowledged = acknowledged
                window.settled = window.newest = step
                self._ahead = ahead
                self._started = True

    def _places(self, at_least: int = 0) -> list[pb.GroupStepReply]:
        request = pb.GroupStepRequest(member=self._member, at_least=at_least)
        return [self.call("GroupStep", request, shard) for shard in range(len(self.links))]

    def _check_skipped(self, write: PendingWrite) -> None:
        """Shards that are ahead will skip this push, so they must have taken it for all of its tables."""
        step = self.window.newest + 1
        self._ahead = [place for place in self._ahead if place.step >= step]
        if self._ahead and not _tables(write) <= _taken(self._ahead, step):
            raise Conflict(
                f"step {step} of group {self._group.name!r} was taken by only some shards before a worker died, "
                "and this push has tables that it did not have, or that were restored since; push that step's "
                "tables or client.push({}) first, or use a new group name"
            )

    def _check_patience(self, shards: set[int], started: float) -> None:
        super()._check_patience(shards, started)
        now, patience = time.monotonic(), self._group.step_timeout
        if not self._writable and self._gave_up == self.window.settled:  # closing after that very error
            patience = min(patience, self.timeout)
        for shard in sorted(shards):
            delay = self.links[shard].delay
            if delay is None or delay.heard < started:
                continue
            waiting = delay.waiting
            if waiting.absent and now - max(started, delay.since) >= self.timeout:
                advice = "which did not connect in that time; start the same rank again, or the whole group"
                raise self._late(waiting.step, waiting.absent, self.timeout, advice)
            if waiting.missing and now - started >= patience:
                self._gave_up = self.window.settled
                advice = (
                    "which did not push; every rank must push equally often, with client.push({}) if it has "
                    "nothing, and a slow one needs a longer step_timeout"
                )
                raise self._late(waiting.step, waiting.missing, patience, advice)

    def _late(self, step: int, ranks: Sequence[int], seconds: float, advice: str) -> Unavailable:
        names = ", ".join(f"rank {rank}" for rank in ranks[:16])
        more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
        return Unavailable(
            f"step {step} of group {self._group.name!r} waited {seconds:g} s for {names}{more}, {advice}"
        )


def _tables(write: PendingWrite) -> set[bytes]:
    return {
        table for pieces in write.pieces for piece in pieces for table in split_references(piece.block.tables)
    }


def _taken(places: Sequence[pb.GroupStepReply], step: int) -> set[bytes]:
    """The tables for which some shard has taken this step, or a later one."""
    return {table.reference for place in places for table in place.tables if table.step >= step}
