"""Workers on tables whose rows are evicted or expire."""

import time

import numpy as np

import embedshard as es
from tests.contents import stored
from tests.faults.machine import PATIENCE
from tests.faults.worker import (
    EXACT,
    LONG_LIFE,
    Mismatch,
    Worker,
    as_rows,
    close_without_flush,
    compare,
    compare_steps,
    shard_steps,
)

EXPORT, EXPORT_RESTARTED = "export during evictions", "export across a restart"
EXPIRED_AFTER_JUMP = "short-lived row expired after a clock jump"
KILLED, TORN, DRIFT_RESTORED = (
    "client killed",
    "client killed with shards apart",
    "restore of shards' unequal steps",
)

_BLOCK, _KEPT_BLOCKS, _BLOCKS = 16, 16, 40
_SHORT_LIFE = 0.03
_STEPS_TO_LIVE, _MOST_DOOMED_PUSHES, _AGING_IDS = 24, 12, 90


class Evicter(Worker):
    """Pushes to a capped table while another client exports it. It also sees to it that short-lived rows expire.

    A push gives each shard one block of rows, and an eviction takes whole blocks, so the model has no ties to break.
    """

    pause = 0.1

    def __init__(self, conditions, address, transport, seed):
        self._ids = conditions.ids_by_shard(_BLOCKS * _BLOCK).reshape(conditions.shards, _BLOCKS, _BLOCK)
        # For each shard, its states since the last export began: values by block, least recent first.
        self._states = [[{}] for _ in range(conditions.shards)]
        self._pushes = self._evictions = 0
        super().__init__(conditions, address, transport, seed)

    def _open(self):
        cap = es.LeastRecent(self._conditions.shards * _KEPT_BLOCKS * _BLOCK)
        self._table = self.client.create_table("capped", expire=LONG_LIFE, evict=cap, **EXACT)
        self.other.create_table("brief", expire=es.AfterSeconds(_SHORT_LIFE), **EXACT)

    def actions(self):
        return {self.fill_capped: 1, self.export_capped: 2, self.await_expiry: 1}

    def fill_capped(self):
        for _ in range(_KEPT_BLOCKS):
            with self._maybe_refused():
                self._push()
        self.flush()

    def export_capped(self):
        self.flush()
        self._states = [states[-1:] for states in self._states]
        before = self.refusals, self._evictions, self._conditions.shard_starts()
        exported = self._during(lambda: self._export("capped"), self._push)
        # After a refusal, the export may have seen a write that was lost, sent again and refused.
        if exported and self.refusals == before[0]:
            self._check("an export", *exported)
            self.done[EXPORT] += self._evictions > before[1]
            self.done[EXPORT_RESTARTED] += self._conditions.shard_starts() > before[2]

    def await_expiry(self):
        """A shard that restarts takes its clock back a little, so one life may not be enough."""
        self.flush()
        table, ids = self.other.table("brief"), self._ids[:, 0, 0]
        jumps = self._conditions.clock_jumps
        if self._try("write", lambda: table.assign(ids, as_rows(ids))):
            for _ in range(50):
                time.sleep(_SHORT_LIFE)
                self.flush()
                if not table.contains(ids).any():
                    self.done[EXPIRED_AFTER_JUMP] += bool(jumps)
                    return
            raise Mismatch("a row with a short life does not expire")

    def _push(self):
        self._pushes += 1
        ids = self._ids[:, self._pushes % _BLOCKS].ravel()
        self._writing = (self._pushes,)
        self._table.push(ids, as_rows(np.full(len(ids), -self._pushes)))

    def _settle(self, refused, push):
        for shard, states in enumerate(self._states):
            if shard not in refused:
                state, block = states[-1].copy(), push % _BLOCKS
                state[block] = state.pop(block, 0) + push
                if len(state) > _KEPT_BLOCKS:
                    state = dict(list(state.items())[-(_KEPT_BLOCKS * 15 // 16) :])
                    self._evictions += 1
                states.append(state)

    def _check(self, what, ids, rows):
        """Each shard's rows must be those of one of its states."""
        compare(f"distinct ids in {what}", len(np.unique(ids)), len(ids))
        compare(f"columns in {what}", rows, as_rows(rows[:, 0]))
        for shard, states in enumerate(self._states):
            own = self._conditions.shard_of(ids) == shard
            found = dict(zip(ids[own].tolist(), rows[own, 0].tolist(), strict=True))
            blocks = self._ids[shard].tolist()
            if not any(
                found == {i: state[block] for block in state for i in blocks[block]} for state in states
            ):
                raise Mismatch(f"{what} has rows that shard {shard} never had together: {found}")

    def verify(self, client):
        self._states = [states[-1:] for states in self._states]
        self._check("the capped table", *stored(client.table("capped")))


class Survivor(Worker):
    """Shares a table whose rows expire by steps with clients that are killed while they push.

    Such a client's k-th push adds 1 to column k of a tally row on each shard. The table is then saved and restored,
    which shuts out pushes that are still on their way, so the model knows again where each shard is.
    """

    pause = 0.03

    def __init__(self, conditions, address, transport, seed):
        self._tallies = conditions.ids_by_shard(1, first=_AGING_IDS)[:, 0]
        self._saves = 0
        self._shard_of = conditions.shard_of(np.arange(_AGING_IDS))
        self._steps = np.zeros(conditions.shards, np.int64)
        self._values, self._written_at = np.zeros(_AGING_IDS), np.full(_AGING_IDS, -_STEPS_TO_LIVE)
        super().__init__(conditions, address, transport, seed)

    def _open(self):
        self._table = self.client.create_table("aging", expire=es.AfterSteps(_STEPS_TO_LIVE), **EXACT)

    def actions(self):
        return {self.push_aging: 5, self.kill_a_client: 1, self.check_ages: 3}

    def push_aging(self):
        for _ in range(6):
            ids = self._random.choice(_AGING_IDS, 4, replace=False)
            self._write(self._table, "push", ids, as_rows([-1] * len(ids)))

    def check_ages(self):
        self.flush()
        self.verify(self.client)

    def kill_a_client(self):
        self.flush()
        started, tallies = time.monotonic(), self._tallies
        if not self._try("write", lambda: self.other.table("aging").assign(tallies, as_rows(0 * tallies))):
            return
        sent, acknowledged = self._push_and_die()
        self._insist("save", self._save)
        self._insist("restore", lambda: self.other.restore(f"aging-{self._saves}"))
        self._try("pruning", lambda: self.other.prune_checkpoints(1))

        applied = shard_steps(self.client.table("aging")) - self._steps
        compare("pushes applied", applied, applied.clip(acknowledged, sent))
        found, prefixes = self._table.lookup(tallies), np.arange(EXACT["width"]) < applied[:, None]
        if self._conditions.sound_since > started:  # a push that a full disk refused is a step all the same
            prefixes &= found != 0
        compare("a killed client's pushes", found, prefixes)
        self._steps += applied
        self.check_ages()
        self.done[KILLED] += 1
        self.done[TORN] += bool(np.ptp(applied))
        self.done[DRIFT_RESTORED] += bool(np.ptp(self._steps) and self._alive().any())

    def _save(self):
        self._saves += 1
        self.other.checkpoint(f"aging-{self._saves}", tables=["aging"])

    def _push_and_die(self):
        """Returns how many pushes a new client made, and how many of them each shard had acknowledged."""
        client = es.connect(self._address, timeout=PATIENCE, transport=self._transport)
        table, connection = client.table("aging"), client._connection
        count = self._random.integers(4, _MOST_DOOMED_PUSHES)
        with self._maybe_refused():
            for push in range(count):
                if push == count // 2:  # from here on, one shard's pushes stay in the client
                    self._random.choice(connection.links)._is_due = lambda _: False
                    connection.check = connection.check_open  # after a refusal, it would wait for that shard
                gradients = np.zeros((len(self._tallies), EXACT["width"]))
                gradients[:, push] = -1
                table.push(self._tallies, gradients)
                if not push:
                    client.flush()
                time.sleep(self._random.exponential(0.002))
        outcome = connection.window.newest, connection.window.acknowledged.copy()
        for link in connection.links:
            link._pack = lambda _: None  # it sends nothing more, not even a goodbye
            link.begin_close()
            link._attempt.stream.cancel(es.Unavailable("killed"))
        close_without_flush(client)
        return outcome

    def _alive(self):
        return self._steps[self._shard_of] - self._written_at < _STEPS_TO_LIVE

    def _settle(self, refused, verb, ids, rows):
        ids = ids[~np.isin(self._shard_of[ids], list(refused))]
        self._values[ids] = self._values[ids] * self._alive()[ids] + 1
        self._steps += 1
        self._written_at[ids] = self._steps[self._shard_of[ids]]

    def verify(self, client):
        table = client.table("aging")
        compare_steps(table, self._steps)
        compare("rows of aging", table.lookup(np.arange(_AGING_IDS)), as_rows(self._values * self._alive()))
