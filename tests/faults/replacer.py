"""A worker whose pushes name two tables, one of which another client drops, imports and restores meanwhile."""

import time
from collections import defaultdict
from contextlib import contextmanager, suppress

import numpy as np

import embedshard as es
from tests.contents import stored
from tests.faults.worker import EXACT, LONG_LIFE, Worker, as_rows, compare, compare_steps

IDS = 3000  # in each table. A tight budget has no room for all of both.
STALE_PUSH = "push that met"


class Model:
    """Positive whole numbers by id, and 0 for an id that has no row."""

    def __init__(self):
        self.values, self.step = np.zeros(IDS), 0

    def check(self, table):
        ids, rows = stored(table)
        compare(f"ids of {table.name}", ids, self.values.nonzero()[0])
        compare(f"rows of {table.name}", rows, as_rows(self.values[ids]))


class Replacer(Worker):
    """The table `steady` must take every push on every shard that is not full, whatever happens to `replaced`.

    It also fills and empties both tables. `replaced` shares its arrays with `sums`, and `steady` has its own.
    """

    pause = 0.02

    def __init__(self, conditions, address, transport, seed, *, grouped):
        self.group = es.Group("replacer", rank=0, size=1) if grouped else None
        self._steady = Model()
        self._replaced = defaultdict(Model)  # by the table's id and epoch
        self._saved, self._saves, self._change = None, 0, None
        super().__init__(conditions, address, transport, seed)

    def _open(self):
        self.client.create_table("steady", expire=LONG_LIFE, **EXACT)
        self.client.create_table("replaced", **EXACT)

    def actions(self):
        return {
            self.fill_both: 3,
            self.save_replaced: 1,
            self.drop_during_pushes: 1,
            self.restore_during_pushes: 2,
            self.import_during_pushes: 1,
            self.empty_one: 3,
            self.check_both: 3,
        }

    def fill_both(self):
        self._push(IDS, IDS)
        self.flush()

    def empty_one(self):
        """Deletes wait for the shards and can be repeated, so the other client makes them."""
        self.flush()
        ids = self._random.choice(IDS, int(IDS * self._random.choice([0.5, 0.95])), replace=False)
        name, model = [("steady", self._steady), ("replaced", self._current())][self._random.integers(2)]
        self._insist("delete", lambda: self.other.table(name).delete(ids))
        model.values[ids] = 0

    def check_both(self):
        self.flush()
        self.verify(self.other)

    def save_replaced(self):
        self.flush()
        self._saves += 1
        name = f"replaced-{self._saves}"
        if self._try("save", lambda: self.other.checkpoint(name, tables=["replaced"])):
            self._saved = name, self._current().values.copy()
            self._try("pruning", lambda: self.other.prune_checkpoints(3))

    def restore_during_pushes(self):
        """The pushes add rows to `steady`, and so compete for the memory that the restore needs."""
        if self._saved:
            name, values = self._saved
            self._replace("restore", lambda: self.other.restore(name, tables=["replaced"]), values, IDS // 8)

    def import_during_pushes(self):
        ids, values = self._ids(IDS // 2), np.zeros(IDS)
        values[ids] = self._random.integers(1, 100, len(ids))
        np.savez(path := self._conditions.folder / "import.npz", ids=ids, rows=as_rows(values[ids]))
        self._replace("import", lambda: self.other.import_table("replaced", path), values)

    def drop_during_pushes(self):
        def drop_and_create():
            self.other.drop_table("replaced")
            while not self._try("creation", lambda: self.other.create_table("replaced", **EXACT)):
                time.sleep(0.05)

        self._replace("drop", drop_and_create, np.zeros(IDS))

    def _replace(self, change, job, values, steady_rows=20):
        self.flush()
        before, self._change = self._current(), change
        succeeded = self._during(lambda: self._try(change, job), lambda: self._push(steady_rows, 20))
        compare(f"whether the {change} replaced the table", self._current() is not before, succeeded)
        if succeeded:
            self._current().values += values
            self._replaced = defaultdict(Model, {_version(self.other.table("replaced")): self._current()})
            self.done[f"{change} during pushes"] += 1
        self.client.table("replaced")
        self.verify(self.other)

    def _push(self, steady_rows, replaced_rows):
        ids = {"steady": self._ids(steady_rows), "replaced": self._ids(replaced_rows)}
        amount = self._random.integers(1, 4)
        self._pushing = ids, amount
        self.client.push({name: (own, as_rows(np.full(len(own), -amount))) for name, own in ids.items()})

    @property
    def _writing(self):
        """It is read as the push is sent, by when the client may have moved on to a new table."""
        return *self._pushing, _version(self.client._by_name["replaced"])

    def _settle(self, refused, ids, amount, version):
        full = [shard for shard, error in refused.items() if isinstance(error, es.Full)]
        for model, own, left_out in [
            (self._steady, ids["steady"], full),
            (self._replaced[version], ids["replaced"], list(refused)),
        ]:
            model.values[own[~np.isin(self._conditions.shard_of(own), left_out)]] += amount
            model.step += 1
        if len(full) < len(refused):
            self.done[f"{'group ' * bool(self.group)}{STALE_PUSH} a table's {self._change}"] += 1

    @contextmanager
    def _maybe_refused(self):
        with super()._maybe_refused(), suppress(*[es.NotFound, es.Replaced] * self._doing.endswith("pushes")):
            yield

    def _ids(self, most):
        return self._random.choice(IDS, self._random.integers(most // 2, most), replace=False)

    def _current(self):
        return self._replaced[_version(self.other.table("replaced"))]

    def verify(self, client):
        steady, replaced = client.table("steady"), client.table("replaced")
        self._steady.check(steady)
        compare_steps(steady, self._steady.step)
        self._replaced[_version(replaced)].check(replaced)


def _version(table):
    return table._known.id, table._known.epoch
