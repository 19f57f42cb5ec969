"""A shard's tables, and reads of them."""

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedshard.arrays import Ids, Values
from embedshard.errors import InvalidArgument, NotFound, Replaced
from embedshard.hashing import BUCKETS, GOLDEN
from embedshard.limits import TABLES
from embedshard.optimizers import CLIPPING, Optimizer
from embedshard.policies import AfterSeconds
from embedshard.spec import TableSpec
from embedshard_server.devices.base import Device
from embedshard_server.devices.budget import Budget
from embedshard_server.kernels import loops
from embedshard_server.kernels.optimizers import rule_for
from embedshard_server.kernels.rule import Rule
from embedshard_server.kernels.variant import Variant
from embedshard_server.store.blocks import Block, Part, check_ids, split
from embedshard_server.store.capture import Capture
from embedshard_server.store.clock import Clock
from embedshard_server.store.family import Family
from embedshard_server.store.index import Numbers, Places, places_of
from embedshard_server.store.memory import Memory
from embedshard_server.store.plan import Plan, Table
from embedshard_server.store.recent import Recent
from embedshard_server.store.retention import Surroundings
from embedshard_server.store.usage import Usage, add_counts

Missing = Literal["init", "zeros", "error"]

_CACHED_PLANS = 256


def deal_buckets(shards: int) -> NDArray[np.int32]:
    """Each bucket's shard. Part of the stored format."""
    return (np.arange(BUCKETS) % shards).astype(np.int32)


class Entry(NamedTuple):
    """A table in the catalog."""

    id: int
    epoch: int
    spec: TableSpec
    first_optimizer: Optimizer | None
    adopts: int | None = None  # the table whose rows this epoch begins with, which it replaces
    salt: int = 0  # of the index's hash


class Store:
    """Holds the buckets that `owners` gives to `shard`. `lock` guards the rows; the methods here take it."""

    def __init__(
        self,
        device: Device,
        host_budget: Budget,
        rules: Mapping[str, Rule],
        owners: NDArray[np.int32],
        shard: int,
    ) -> None:
        self.lock = threading.RLock()
        self.device = device
        self.owners, self.shard = owners, shard
        self.tables: dict[int, Table] = {}
        self.last_table_id = 0
        self.steps = np.zeros(TABLES, np.int64)  # by number, like `rows`
        self.rows = np.zeros(TABLES, np.int64)  # that have a slot; see `counts`
        self.writes = np.zeros(TABLES, np.int64)  # of any kind, in the table's present epoch
        self._salts = np.zeros(TABLES, np.uint64)
        self.usage = Usage()
        self.clock = Clock()
        self.era = secrets.randbits(62)  # moves on with each assign and delete
        self.cut = 0  # rises with each capture
        self.captures: list[Capture] = []
        self.host_budget = host_budget
        self.recent = Recent()
        self._dropped: dict[int, str] = {}  # the names of the latest, for errors
        self._rules = rules
        self._families: dict[object, Family] = {}
        budgets = device.budget, host_budget
        self.memory = Memory(budgets, self._families, self.rows, self.captures, self._sweep)
        self._around = Surroundings(
            self.steps, self.rows, self._salts, self.clock, host_budget, shard, int(owners.max()) + 1
        )
        self._plans: dict[bytes, Plan] = {}
        self.shortest_life: float | None = None  # in seconds, among the tables that expire by the clock

    # The catalog. One thread at a time changes it.

    def prepare(self, entry: Entry) -> Family:
        """Check that a table can be served, and compile its kernels. Other tables are served meanwhile."""
        spec, optimizer = entry.spec, entry.spec.optimizer
        variant = Variant(spec.dtype, spec.width, rule_for(entry.first_optimizer, self._rules))
        kernels: list[Any] = [loops.gather, loops.assign]
        if optimizer:
            if variant.rule.defaults and (
                unknown := optimizer.hyperparameters().keys() - variant.rule.defaults.keys() - set(CLIPPING)
            ):
                raise InvalidArgument(
                    f"{optimizer.kind} has no setting {min(unknown)!r}; it has {', '.join(variant.rule.defaults)}"
                )
            kernels.append(loops.update)
            kernels += [loops.clip] if optimizer.clip_value or optimizer.clip_norm else []
            kernels += [loops.renorm] if optimizer.max_norm else []
        policies = spec.admit, spec.expire, spec.evict
        key = (variant, spec.name, policies) if any(policies) else variant
        if key not in self._families:
            self._families[key] = Family(variant, self.device, self._around, spec if any(policies) else None)
        for kernel in kernels:
            self._families[key].compile(kernel)
        return self._families[key]

    def install(self, entries: Iterable[Entry], last_table_id: int = 0) -> None:
        """Make these the tables. The rows of all others, and of earlier epochs, are freed.

        `last_table_id` is the highest id that any table has had.
        """
        wanted = {entry.id: entry for entry in entries}
        changed = [(entry, self.prepare(entry)) for entry in self.changes(wanted.values())]
        self._check_heirs(changed, wanted)
        with self.lock:
            before, self.last_table_id = self.tables, max([self.last_table_id, last_table_id, *wanted])
            tables = {table_id: table for table_id, table in before.items() if table_id in wanted}
            numbers = {table_id: table.number for table_id, table in tables.items()}
            for entry, family in changed:
                if entry.id not in before or before[entry.id].epoch != entry.epoch:
                    numbers.pop(entry.id, None)
                    if entry.adopts in before:
                        numbers[entry.id] = before[entry.adopts].number
                tables[entry.id] = Table(entry.id, entry.epoch, entry.spec, -1, family)
            kept = set(numbers.values())
            families = {table.family for table in tables.values()} | self.memory.promises.keys()
            for table in before.values():
                if table.number not in kept:
                    self._free(table, clear=table.family in families)
            self.memory.shrink(
                {table.family for table in before.values() if table.number not in kept} & families
            )
            free = (number for number in range(TABLES) if number not in kept)
            for entry, _ in changed:
                number = numbers[entry.id] if entry.id in numbers else next(free)
                tables[entry.id] = replace(tables[entry.id], number=number)
                if entry.id not in numbers:
                    self._salts[number] = entry.salt or (entry.adopts or entry.id) * int(GOLDEN) % 2**64
            self.tables, self._plans, self.recent = tables, {}, Recent()
            self.release_unused_families()
            policies = (table.spec.expire for table in tables.values())
            self.shortest_life = min(
                (p.seconds for p in policies if isinstance(p, AfterSeconds)), default=None
            )

    def release_unused_families(self) -> None:
        """Free those that have neither a table nor a promise. Hold `lock`."""
        used = {table.family for table in self.tables.values()} | self.memory.promises.keys()
        for key in [key for key, family in self._families.items() if family not in used]:
            self._families.pop(key).release()

    def _check_heirs(self, changed: Iterable[tuple[Entry, Family]], wanted: Mapping[int, Entry]) -> None:
        """Rows that stay must keep their family, and have one table."""
        inherited: set[int] = set()
        for entry, family in changed:
            same = entry.id in self.tables and self.tables[entry.id].epoch == entry.epoch
            if source := self.tables.get(entry.id if same else entry.adopts or 0):
                shared = source.id in inherited or (source.id != entry.id and source.id in wanted)
                if source.family is not family or shared:
                    raise InvalidArgument(
                        f"table {entry.spec.name!r} cannot have the rows of table {source.id}"
                    )
                inherited.add(source.id)

    def changes(self, entries: Iterable[Entry]) -> list[Entry]:
        """Those that differ from the tables here."""
        return [
            entry
            for entry in entries
            if not (table := self.tables.get(entry.id))
            or table.spec is not entry.spec
            or table.epoch != entry.epoch
        ]

    def _free(self, table: Table, *, clear: bool) -> None:
        for capture in self.captures:
            capture.forget(table)
        if table.family.retention:
            table.family.retention.forget(table.number)
        if clear:
            table.family.index.clear(table.number)
        if promise := self.memory.promises.get(table.family):
            promise.replaced.discard(table.number)
        self.rows[table.number] = self.steps[table.number] = self.writes[table.number] = 0
        self.usage.clear(table.number)
        self._dropped[table.id] = table.spec.name
        if len(self._dropped) > TABLES:
            del self._dropped[next(iter(self._dropped))]

    def table(self, table_id: int, epoch: int | None = None) -> Table:
        table = self.tables.get(table_id)
        if table is None:
            name = repr(self._dropped[table_id]) if table_id in self._dropped else f"with id {table_id}"
            raise NotFound(
                f"table {name} was dropped; if its name is in use again, client.table(name) finds it"
            )
        if epoch not in (None, table.epoch):
            raise Replaced(
                f"table {table.spec.name!r} was replaced by a restore or an import, and this request was made "
                "for its earlier rows; look them up again"
            )
        return table

    def plan(self, references: bytes) -> Plan:
        """For a block's tables. It holds only for as long as `lock` is held, or this keeps returning it."""
        plan = self._plans.get(references)
        if plan is None:
            if len(references) % 16 or len(references) > 16 * TABLES:
                raise InvalidArgument(f"a block's tables are up to {TABLES} pairs of int64")
            pairs = np.frombuffer(references, np.int64).reshape(-1, 2).tolist()
            with self.lock:
                plan = Plan([self.table(table_id, epoch) for table_id, epoch in pairs])
                if len(self._plans) >= _CACHED_PLANS:
                    self._plans = {}
                self._plans[references] = plan
        return plan

    def capture(self, since: Mapping[int, int]) -> Capture:
        """Begin to save these tables, by id, as they are now; each from a cut on, or from 0.

        Hold `lock`, and `tick` first.
        """
        self.cut += 1
        tables = {self.table(table_id): cut for table_id, cut in since.items()}
        rows = {table.id: self._count(table) for table in tables}
        return Capture(
            self.lock, self.captures, self.cut, self.clock.latest, tables, self.steps, self.writes, rows
        )

    # Expiry and eviction. Hold `lock`.

    def tick(self) -> None:
        """Bring the clock up to date, if any table expires by it."""
        if self.shortest_life:
            self.clock.tick()

    def discard(self, family: Family, slots: Numbers) -> None:
        """Delete the rows in these slots."""
        for start in range(0, len(slots), family.block_rows):
            places = places_of(slots[start : start + family.block_rows])
            for capture in self.captures:
                capture.preserve(family, places)
            family.index.remove(places)

    def sweep(self, family: Family, number: int, among: range | None = None) -> None:
        """Free the slots of a table's expired rows, among these slots or all. No reader can tell."""
        if family.retention:
            self.discard_expired(family, number, family.retention.expired(number, among))

    def discard_expired(self, family: Family, number: int, slots: Numbers) -> None:
        if len(slots):
            self.discard(family, slots)
            self.usage.expired[number] += len(slots)

    def _sweep(self) -> None:
        for table in self.tables.values():
            self.sweep(table.family, table.number)

    def evict(self, family: Family, number: int) -> None:
        """Bring a table under its cap, if it is over it. Expired rows that still have a slot count as rows."""
        if family.retention and family.retention.overfull(number):
            victims = family.retention.victims(number)
            self.discard(family, victims)
            self.usage.evicted[number] += len(victims)

    # Reads

    def counts(self) -> dict[int, int]:
        """By table id, the rows that have not expired."""
        with self.lock:
            self.tick()
            return {table.id: self._count(table) for table in self.tables.values()}

    def _count(self, table: Table) -> int:
        retention = table.family.retention
        return int(self.rows[table.number]) - (len(retention.expired(table.number)) if retention else 0)

    def lookup(
        self, block: Block, missing: Missing, room: memoryview | None = None
    ) -> list[Callable[[], Values]]:
        """Start reading a block's present rows, perhaps into `room`. Each result waits for the next stretch."""
        results, out = [], None
        with self.lock:
            for part in self.parts(block):
                section = part.section
                if room is not None:
                    out, room = _rows_in(room, len(part.ids), section.family.variant)
                places, absent = self.locate(part)
                if absent and missing == "error":
                    row = int(places[:, loops.SLOT].argmin())
                    raise NotFound(f"table {part.spec_at(row).name!r} has no row for id {part.ids[row]}")
                add_counts(self.usage.read, section.numbers, part.counts)
                initial = np.zeros_like(section.initial) if missing == "zeros" else section.initial
                results.append(section.family.read(places, part.ids, section.keys, initial, out))
                self.recent.remember(part, places, absent)
        return results

    def contains(self, block: Block) -> list[NDArray[np.bool_]]:
        with self.lock:
            return [self.locate(part)[0][:, loops.SLOT] >= 0 for part in self.parts(block)]

    def scan(self, table_id: int, cursor: int, epoch: int | None = None) -> tuple[Ids, Values, int | None]:
        """A page of a table's rows, and the cursor for the next one unless it is the last."""
        with self.lock:
            table = self.table(table_id, epoch)
            plan = self.plan(np.array([table.id, table.epoch]).tobytes())
            section = plan.sections[0]
            ids, places, following = table.family.index.scan(table.number, cursor, table.family.block_rows)
            if retention := section.retention:
                self.tick()
                alive = retention.alive(places[:, loops.SLOT], retention.horizon(table.number))
                ids, places = ids[alive], places[alive]
            if not len(ids):
                return ids, np.empty((0, plan.width), plan.real), following
            rows = table.family.read(places, ids, section.keys, section.initial)
        return ids, rows(), following

    def locate(self, part: Part) -> tuple[Places, int]:
        """As `Index.locate`, but expired rows are absent. Hold `lock`."""
        section = part.section
        places, absent = section.family.index.locate(section.numbers, part.counts, part.ids)
        if section.retention:
            self.tick()
            absent += len(section.retention.hide_expired(int(section.numbers[0]), places))
        return places, absent

    def parts(self, block: Block) -> list[Part]:
        """A read's checked ids, without the parts that have none. Hold `lock`."""
        parts = [part for part in split(self.plan(block.tables), block, with_values=False) if len(part.ids)]
        for part in parts:
            check_ids(part, self.owners, self.shard, ascending=False)
        return parts


def _rows_in(room: memoryview, count: int, variant: Variant) -> tuple[Values, memoryview]:
    """Rows at the start of `room`, and the rest of it."""
    size = count * variant.width * variant.real.itemsize
    if size > len(room):
        raise InvalidArgument(f"{count} rows of width {variant.width} do not fit in {len(room)} bytes")
    return np.ndarray((count, variant.width), variant.real, room), room[size:]
