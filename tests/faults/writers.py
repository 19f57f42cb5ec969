"""Workers that push, assign and delete at random, each keeping a model of what it alone has done."""

import copy
from contextlib import suppress

import numpy as np

import embedshard as es
from tests.contents import stored
from tests.faults.worker import EXACT, LONG_LIFE, Mismatch, Worker, compare, compare_steps
from tests.kernels import reference

SUMS = {"name": "sums", **EXACT}
# Here the order and the step count matter too, so it has one writer.
ADAM = {"name": "adam", "width": 4, "optimizer": es.Adam(lr=0.5), "initializer": es.Zeros()}
SHARED_IDS = 14_000  # a push of them all takes several messages
OWN_IDS = 40
KEEP_LAST = 3
SEGMENT_CUT = "socket cut with a segment in flight"
SCAN, SCAN_RESTARTED = "scan", "scan across a restart"
PRUNED_AFTER_JUMP = "pruning of checkpoints from both sides of a clock jump"


class Writer(Worker):
    pause = 0.008

    def __init__(self, conditions, address, transport, seed, settings, ids):
        self.ids, self._settings = ids, settings
        self.model = reference.Table(settings["optimizer"], dict.fromkeys(ids, np.zeros(settings["width"])))
        self.model.stored = set()
        super().__init__(conditions, address, transport, seed)

    def _open(self):
        self.table = self.client.create_table(**self._settings)

    def actions(self):
        return {self.push: 30, self.assign: 4, self.delete: 4, self.look_up: 14, self.cut: 1}

    def push(self):
        ids = self._some(self.ids)
        self._write(self.table, "push", ids, self._rows(ids))

    def assign(self):
        ids = self._some(self.ids)
        self._write(self.table, "assign", ids, self._rows(ids))

    def delete(self):
        self._write(self.table, "delete", self._some(self.ids))

    def look_up(self, others=()):
        rows, refusals = self.table.lookup([*self.ids, *others])[: len(self.ids)], self.refusals
        self.flush()
        if self.refusals == refusals:  # or it may have seen a write that was lost, sent again and refused
            self.compare_rows(rows)

    def compare_rows(self, rows):
        # Adam's steps are about 0.1, and float32 rounds far less than this.
        compare(f"rows of {self.table.name}", rows, self.model.lookup(self.ids), 2e-3)

    def _settle(self, refused, verb, ids, *rows):
        taken = ~np.isin(self._conditions.shard_of(ids), list(refused))
        self._apply(verb, ids[taken], *(values[taken] for values in rows))

    def _apply(self, verb, ids, *rows):
        getattr(self.model, verb)(ids, *rows)
        (self.model.stored.difference_update if verb == "delete" else self.model.stored.update)(ids.tolist())

    def _some(self, ids, most=12):
        return self._random.choice(ids, self._random.integers(1, most), replace=False)

    def _rows(self, ids):
        shape = len(ids), self._settings["width"]
        return np.float32([-3, -2, -1, 1, 2, 3])[self._random.integers(6, size=shape, dtype=np.uint8)]


class Sharer(Writer):
    """Pushes to rows that others push to as well, and has negative ids of its own in the same table."""

    def __init__(self, conditions, address, transport, seed, number):
        self.pushed = np.zeros((SHARED_IDS, SUMS["width"]), np.float32)
        self.touched = np.zeros(SHARED_IDS, bool)
        self._scan, self._written = None, set()
        super().__init__(
            conditions, address, transport, seed, SUMS, -1 - np.arange(OWN_IDS) - number * OWN_IDS
        )

    def actions(self):
        own = {self.push_large: 0.7, self.push_shared: 40, self.reconnect: 0.3, self.cut_in_flight: 3}
        return own | super().actions() | {self.export_shared: 0.1, self.scan_a_page: 14}

    def look_up(self):
        """Among so many rows that they travel in a segment."""
        super().look_up(np.arange(self._random.integers(600, 900)))

    def cut_in_flight(self):
        ids = self._random.integers(SHARED_IDS - 600) + np.arange(600)
        self._write(self.table, "push", ids, self._rows(ids))
        write = self._unsettled[-1][0]
        self.done[SEGMENT_CUT] += bool(self.cut() and write.segment)

    def push_shared(self):
        ids = self._some(200, 100)
        self._write(self.table, "push", ids, self._rows(ids))

    def push_large(self):
        ids = np.arange(self._random.integers(1000), SHARED_IDS)
        self._write(self.table, "push", ids, self._rows(ids))

    def scan_a_page(self):
        """A scan is nearly always under way, so that faults strike between its pages."""
        self._scan = self._scan or self._slow_scan()
        if not next(self._scan, False):
            self._scan = None

    def _slow_scan(self):
        self.flush()
        expected, restarts, pages = self._begin_listing(), self._conditions.shard_starts(), []
        for page in self.table.scan():
            pages.append(page)
            yield True
        self.flush()
        self._check_listing("a scan", pages, expected)
        if len(pages) > 2 * self._conditions.shards:
            self.done[SCAN] += 1
            self.done[SCAN_RESTARTED] += self._conditions.shard_starts() > restarts

    def export_shared(self):
        """While the other sharers write."""
        self._finish_scan()
        self.flush()
        expected = self._begin_listing()
        if exported := self._export("sums"):
            self._check_listing("an export", [exported], expected)

    def _begin_listing(self):
        """The ids that this worker knows to be stored."""
        self._written = set()
        return np.int64([*self.model.stored, *self.touched.nonzero()[0]])

    def _check_listing(self, what, pages, expected):
        """No id comes twice, none of those stored throughout is missing, and its own untouched rows are right."""
        nothing = np.empty(0, np.int64), np.empty((0, SUMS["width"]))
        ids, rows = map(np.concatenate, zip(nothing, *pages, strict=True))
        compare(f"distinct ids in {what}", len(np.unique(ids)), len(ids))
        compare(f"ids that {what} lacks", np.setdiff1d(expected, [*ids, *self._written]), [])
        untouched = set(self.ids.tolist()) - self._written
        own = np.isin(ids, list(untouched))
        compare(f"own ids in {what}", np.sort(ids[own]), sorted(untouched & self.model.stored))
        if own.any():
            compare(f"own rows in {what}", rows[own], self.model.lookup(ids[own]))

    def _finish_scan(self):
        while self._scan:
            self.scan_a_page()

    def reconnect(self):
        self._finish_scan()
        self.flush()
        self.client.close()
        self._connect()

    def verify(self, client):
        self.compare_rows(client.table("sums").lookup(self.ids))

    def _settle(self, refused, verb, ids, *rows):
        self._written.update(ids[ids < 0].tolist())
        super()._settle(refused, verb, ids, *rows)

    def _apply(self, verb, ids, *rows):
        if len(ids) and ids[0] >= 0:
            self.pushed[ids] += rows[0]
            self.touched[ids] = True
            self.model.step += 1
        else:
            super()._apply(verb, ids, *rows)


def verify_shared_rows(client, sharers):
    sums = client.table("sums")
    touched = np.logical_or.reduce([writer.touched for writer in sharers]).nonzero()[0]
    own = [row_id for writer in sharers for row_id in writer.model.stored]
    compare("ids of sums", stored(sums)[0], sorted([*own, *touched]))
    compare("shared rows", sums.lookup(np.arange(SHARED_IDS)), -sum(writer.pushed for writer in sharers))
    compare_steps(sums, sum(writer.model.step for writer in sharers))


class Owner(Writer):
    """Has a table to itself, which it also saves and restores. With some seeds its rows expire after a day."""

    def __init__(self, conditions, address, transport, seed):
        self.saved = {}  # the models of the last checkpoints
        self._jumps_by_save = []
        settings = ADAM | {"expire": LONG_LIFE if np.random.default_rng(seed).random() < 0.5 else None}
        super().__init__(conditions, address, transport, seed, settings, np.arange(OWN_IDS))

    def actions(self):
        return super().actions() | {self.checkpoint: 2, self.restore: 2}

    def checkpoint(self):
        self.flush()
        name, everything = f"save-{len(self._jumps_by_save)}", self._random.random() < 0.2
        self._jumps_by_save.append(self._conditions.clock_jumps)
        options = {"tables": None if everything else ["adam"], "incremental": self._random.random() < 0.5}
        # Another worker may drop or replace a table of its own meanwhile.
        with suppress(*[es.Conflict] * everything):
            if self._try("save", lambda: self.client.checkpoint(name, extra=name.encode(), **options)):
                self.saved = dict([*self.saved.items(), (name, copy.deepcopy(self.model))][-KEEP_LAST:])
                self._try("pruning", self._prune)

    def _prune(self):
        """A save that reported a failure of the disk may count all the same, so the listing says what there is."""
        before = sorted(self._listed())
        newest = before[-KEEP_LAST:]
        self.saved = {name: model for name, model in self.saved.items() if _number(name) in newest}
        self.client.prune_checkpoints(KEEP_LAST)
        after = self._listed()
        compare("the newest checkpoints, oldest first", after[-KEEP_LAST:], newest)
        if len(after) < len(before):
            self.done[PRUNED_AFTER_JUMP] += len({self._jumps_by_save[number] for number in before}) > 1

    def _listed(self):
        names = [checkpoint.name for checkpoint in self.client.checkpoints()]
        return [_number(name) for name in names if name.startswith("save-")]

    def restore(self):
        self.flush()
        if self.saved:
            name = str(self._random.choice(list(self.saved)))
            if self._try("restore", lambda: self.client.restore(name, tables=["adam"])):
                self.model = copy.deepcopy(self.saved[name])
            self.look_up()

    def verify(self, client):
        """The table, and the last checkpoints."""
        adam = client.table("adam")
        for name, model in [(None, self.model), *self.saved.items()]:
            if name and client.restore(name, tables=["adam"]) != name.encode():
                raise Mismatch(f"checkpoint {name} has another's extra bytes")
            self.model = model
            self.compare_rows(adam.lookup(self.ids))
            compare("ids of adam", stored(adam)[0], sorted(model.stored))
            compare_steps(adam, model.step)


def _number(checkpoint):
    return int(checkpoint.removeprefix("save-"))
