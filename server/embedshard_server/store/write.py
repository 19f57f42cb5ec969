"""One push, assign or delete, from its first block until it is applied."""

from enum import IntEnum

import numpy as np
from numba import boolean

from embedshard.compiled import array_type, compiled_for
from embedshard.errors import Error, Full, NotFound, Replaced, detached
from embedshard_server.kernels.loops import SLOT
from embedshard_server.store.blocks import Block, Part, check_ids, check_values, order_error, split
from embedshard_server.store.family import Family
from embedshard_server.store.governed import GovernedWrite
from embedshard_server.store.index import Numbers, Places
from embedshard_server.store.plan import Plan
from embedshard_server.store.stale import without_stale
from embedshard_server.store.store import Store
from embedshard_server.store.usage import add_counts


class Kind(IntEnum):
    PUSH = 0
    ASSIGN = 1
    DELETE = 2


class Write:
    """Call `add` for each block; then, holding the store's lock throughout, `prepare` and `apply`.

    Nothing raises for a client's mistake: `refusal` holds it, and `apply` then changes no row. After `prepare`
    the outcome is decided, which is the moment at which a log can record it. Tables that were dropped or replaced
    are no such mistake: they are left out, and `stale` says why.
    """

    def __init__(self, store: Store, kind: Kind) -> None:
        self.kind = kind
        self.refusal: Error | None = None
        self.stale: dict[int, Error] = {}  # by table id
        self.size = 0  # of its blocks' data
        self._store = store
        self._received: list[Block] = []
        self._blocks: list[tuple[bytes, Plan, list[Part]]] = []
        self._located: list[tuple[Part, Places, int]] = []
        self._governed: dict[int, GovernedWrite] = {}  # for tables with a policy, by number

    @property
    def error(self) -> Error | None:
        """What the writer must be told."""
        if self.refusal or not self.stale:
            return self.refusal
        first = next(iter(self.stale.values()))
        return (
            type(first)(f"{first}. Its other tables have taken it, so do not repeat it")
            if self._blocks
            else first
        )

    def refuse(self, error: Error) -> None:
        """The first reason stands, except that an invalid push is never a step, however full the shard is."""
        if self.refusal is None or (isinstance(self.refusal, Full) and not isinstance(error, Full)):
            self.refusal = detached(error)
        self._received = []
        for _, _, parts in self._blocks:
            for part in parts:
                part.values = None

    def effective_blocks(self) -> list[Block]:
        """After `prepare`: blocks that, as a write of their own, do to the store just what this one does."""
        if not self.refusal:
            return self._received
        plans = {references: plan for references, plan, _ in self._blocks if self._is_step()}
        return [Block(references, bytes(8 * plan.count), b"", b"") for references, plan in plans.items()]

    def table_ids(self) -> set[int]:
        return {
            table_id
            for references, _, _ in self._blocks
            for table_id in np.frombuffer(references, np.int64)[::2].tolist()
        }

    def _is_step(self) -> bool:
        return self.kind == Kind.PUSH and (not self.refusal or isinstance(self.refusal, Full))

    def add(self, block: Block) -> None:
        """Check a block and start moving it to the device. Its data must not change afterwards."""
        if self.refusal and not isinstance(self.refusal, Full):
            return
        store = self._store
        try:
            try:
                plan = self._plan(block.tables)
            except (NotFound, Replaced):
                if rest := without_stale(store, block, self.stale, with_values=self.kind != Kind.DELETE):
                    self.add(rest)
                return
            parts = split(plan, block, with_values=self.kind != Kind.DELETE)
            self._blocks.append((block.tables, plan, parts))
            if not self.refusal:
                self._received.append(block)
                self.size += len(block.data)
            for part in parts:
                check_ids(part, store.owners, store.shard, ascending=True)
                if part.values is not None:
                    check_values(part, gradient=self.kind == Kind.PUSH)
            for part in parts:
                if self.refusal:  # keep only what counting the step needs, not the message behind it
                    part.ids, part.counts, part.values = (
                        np.empty(0, np.int64),
                        np.zeros_like(part.counts),
                        None,
                    )
                elif part.values is not None and len(part.ids) and not self._needs_admission(part):
                    part.values = store.device.hold(part.values)
        except Error as error:
            self.refuse(error)

    def prepare(self) -> None:
        """Finish the checks, and reserve all the memory that `apply` needs."""
        if self.refusal and not isinstance(self.refusal, Full):
            return
        try:
            self._follow_catalog()
            if len(self._blocks) > 1:
                self._check_order()
            if not self.refusal:
                self._store.tick()  # once, so that the whole write has the time that is logged
                self._store.memory.insist(self._locate)
        except Error as error:
            if isinstance(error, Full):
                self._store.memory.note_refusal()
            self.refuse(error)

    def apply(self) -> None:
        store, step = self._store, self._is_step()
        if self._blocks and (step or not self.refusal):
            numbers = [part.section.numbers for _, _, parts in self._blocks for part in parts]
            # A table that several blocks name still steps once.
            named = numbers[0] if len(numbers) == 1 else np.unique(np.concatenate(numbers))
            _count_write(store.steps, store.writes, named, step)
        if not self.refusal:
            self._change_rows()
        for governed in self._governed.values():
            governed.finish()
        if self.kind == Kind.DELETE:
            store.memory.shrink({part.section.family for part, _, _ in self._located})
        store.device.submit()

    def _follow_catalog(self) -> None:
        """It may have changed since the blocks were added."""
        try:
            for references, plan, parts in self._blocks:
                if (current := self._plan(references)) is not plan:
                    for part, section in zip(parts, current.sections, strict=True):
                        part.section = section
        except (NotFound, Replaced):
            blocks = self.effective_blocks()
            self._received, self._blocks, self.size = [], [], 0
            for block in blocks:
                self.add(block)

    def _change_rows(self) -> None:
        self._store.era += self.kind != Kind.PUSH
        if self.kind == Kind.ASSIGN:
            for governed in self._governed.values():
                governed.retention.count_assign()
        for part, places, absent in self._located:
            add_counts(self._store.usage.written, part.section.numbers, part.counts)
            if not (retention := part.section.retention):
                self._change(part, places, absent)
                continue
            governed = self._governed[int(part.section.numbers[0])]
            for admitted, own in governed.admit(part, places, push=self.kind == Kind.PUSH):
                new = (own[:, SLOT] < 0).nonzero()[0]
                self._change(admitted, own, len(new))
                if self.kind != Kind.DELETE:
                    retention.stamp(own, new, push=self.kind == Kind.PUSH)

    def _change(self, part: Part, places: Places, absent: int) -> None:
        for capture in self._store.captures:
            capture.preserve(part.section.family, places)
        if self.kind == Kind.DELETE:
            part.section.family.index.remove(places)
        else:
            self._write_rows(part, places, absent)

    def _needs_admission(self, part: Part) -> bool:
        """Then its values stay on the host, where those of ids that are not admitted can be left out."""
        return bool(part.section.retention and part.section.retention.admit and self.kind == Kind.PUSH)

    def _plan(self, references: bytes) -> Plan:
        plan = self._store.plan(references)
        if plan.frozen and self.kind == Kind.PUSH:
            raise plan.frozen.frozen_error()
        return plan

    def _check_order(self) -> None:
        """Each table's ids must ascend from block to block too."""
        parts = [part for _, _, parts in self._blocks for part in parts if len(part.ids)]
        last = np.full(len(self._store.steps), np.iinfo(np.int64).min)
        seen = np.zeros(len(last), bool)
        for part in parts:
            present = part.counts.nonzero()[0]
            numbers, ends = part.section.numbers[present], part.counts.cumsum()[present]
            firsts = ends - part.counts[present]
            falls = seen[numbers] & (part.ids[firsts] <= last[numbers])
            if falls.any():
                k = falls.argmax()
                raise order_error(part.spec_at(firsts[k]).name, last[numbers[k]], part.ids[firsts[k]])
            seen[numbers], last[numbers] = True, part.ids[ends - 1]

    def _locate(self) -> None:
        new_rows: dict[Family, int] = {}
        self._located, self._governed = [], {}
        for _, _, parts in self._blocks:
            for part in parts:
                section = part.section
                if section.retention and (number := int(section.numbers[0])) not in self._governed:
                    self._governed[number] = GovernedWrite(self._store, section.family, number)
                if len(part.ids):
                    places, absent = self._store.recent.locate(part)
                    if section.retention:
                        absent += self._governed[number].prepare(places, push=self.kind == Kind.PUSH)
                    self._located.append((part, places, absent))
                    if absent and self.kind != Kind.DELETE:
                        new_rows[section.family] = new_rows.get(section.family, 0) + absent
        if new_rows:
            self._store.memory.reserve(new_rows)

    def _write_rows(self, part: Part, places: Places, absent: int) -> None:
        section, family = part.section, part.section.family
        steps = self._store.steps.take(section.numbers)
        if self.kind == Kind.ASSIGN:
            family.index.insert(section.numbers, part.ids, places)
            family.index.stamp(steps, places, self._store.cut)
            family.assign(places, part.values, section.hyper(steps + 1, None))
            return
        hyper, values = section.hyper(steps, part.rates), part.values
        if absent:
            new = (places[:, SLOT] < 0).nonzero()[0]
            first_values = family.first_values(
                places.take(new, 0), part.ids[new], section.keys, section.initial
            )
            family.index.insert(section.numbers, part.ids, places)
            family.assign(places.take(new, 0), first_values, hyper)
        family.index.stamp(steps, places, self._store.cut)
        if section.clips:
            values = family.clipped(places, values, section.limits)
        family.update(places, values, hyper, part.ids, section.rounding_keys(steps))
        if section.renorms:
            family.renorm(places, section.limits)


_TOTALS = array_type(np.int64, writable=True)


@compiled_for(_TOTALS, _TOTALS, array_type(np.int64), boolean)
def _count_write(steps: Numbers, writes: Numbers, numbers: Numbers, is_step: bool) -> None:
    for number in numbers:
        steps[number] += is_step
        writes[number] += 1
