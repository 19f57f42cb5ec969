"""What the fault test's clients have in common: each is a thread that takes random actions and keeps a model."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import embedshard as es
from embedshard.hashing import bucket_of
from embedshard.wire.messages import error_from
from tests.faults.machine import PATIENCE
from tests.wire.nearby import cut_sockets

# Sums of small whole numbers are exact, so every interleaving has the same result. With one width, the tables share
# their kernels, which keeps a shard's start short.
EXACT = {"width": 64, "optimizer": es.SGD(lr=1), "initializer": es.Zeros()}
LONG_LIFE = es.AfterSeconds(86_400)  # longer than a run, and shorter than a jump of the clock
SOCKET_CUT, IN_SEGMENT = "socket cut", "in a segment"
NO_DISK, NO_MEMORY = "refused for lack of disk space", "refused for lack of memory"


class Mismatch(AssertionError):
    """The server and a model disagree."""


def compare(what, found, expected, tolerance=0):
    if np.shape(found) != np.shape(expected) or not np.allclose(found, expected, 0, tolerance):
        raise Mismatch(f"{what}: found\n{found}\nbut expected\n{expected}")


def shard_steps(table):
    return [status.steps[table._known.id] for status in table._statuses()]


def compare_steps(table, expected):
    """`expected` is for all shards, or for each."""
    steps = shard_steps(table)
    compare(f"each shard's step of {table.name}", steps, np.broadcast_to(expected, len(steps)))


def as_rows(values):
    """A row for each value, which it has in every column."""
    return np.repeat(np.float32(values)[:, None], EXACT["width"], 1)


@dataclass
class Conditions:
    """What the run tells its workers."""

    addresses: list[str]
    folder: Path  # for the clients' own files
    tight_budget: bool
    shard_starts: Callable[[], int]
    sound_since: float = -math.inf  # when the disk last stopped failing
    clock_jumps: int = 0

    @property
    def shards(self):
        return len(self.addresses)

    def shard_of(self, ids):
        return bucket_of(np.asarray(ids)) % self.shards

    def ids_by_shard(self, count, first=0):
        """An array with `count` ids of each shard."""
        ids = first + np.arange(4 * self.shards * count + 100)
        return np.array([ids[self.shard_of(ids) == shard][:count] for shard in range(self.shards)])


class Worker(threading.Thread):
    """`flushes` counts the times that all of its writes were acknowledged, and `done` what has happened to it.

    A subclass has `actions()`, which maps methods to their weights; `_open()`, which creates its tables;
    `_settle(refused, *description)`, which puts an acknowledged write into the model; and `verify(client)`.
    """

    pause: float  # the mean of the seconds between actions
    group = None

    def __init__(self, conditions, address, transport, seed):
        super().__init__(daemon=True)
        self.flushes = self.refusals = self.told_disk_full = 0
        self.failure = None
        self.stopping = threading.Event()
        self.done = Counter()
        self._conditions, self._address, self._transport = conditions, address, transport
        self._random, self._unsettled, self._doing = np.random.default_rng(seed), deque(), "start"
        self._connect()

    def _connect(self):
        self.client = es.connect(self._address, timeout=PATIENCE, transport=self._transport, group=self.group)
        self._open()
        self._window = self.client._connection.window
        add = self._window.add

        def note(write):  # errors tell which shards refused a write only in words
            self._unsettled.append((write, *self._writing))
            return add(write)

        self._window.add = note
        segments = self._window.segments
        take = segments.take

        def count(size):
            if segment := take(size):
                self.done[f"{self._doing} {IN_SEGMENT}"] += 1
            return segment

        segments.take = count

    @cached_property
    def other(self):
        """A second client, for what this worker's writes race with. No proxy cuts its connections."""
        return es.connect(self._conditions.addresses[0], timeout=PATIENCE, transport=self._transport)

    def run(self):
        try:
            actions, weights = zip(*self.actions().items(), strict=True)
            pending = list(actions)  # each comes once at first, so that a short run has them all
            while not self.stopping.is_set():
                if not pending:
                    pending = list(self._random.choice(actions, 64, p=np.divide(weights, sum(weights))))
                action = pending.pop(0)
                self._doing = action.__name__
                with self._maybe_refused():
                    action()
                    self.done[action.__name__] += 1
                time.sleep(self._random.exponential(self.pause))
            self.flush()
        except BaseException as failure:
            self.failure = failure

    def cut(self):
        """The proxy breaks streams over gRPC, and this the others."""
        self.done[SOCKET_CUT] += len(cut := cut_sockets(self.client))
        return cut

    def flush(self):
        while self._window.settled < self._window.newest or self._window.failures:
            with self._maybe_refused():
                self.client.flush()
        while self._unsettled:
            write, *description = self._unsettled.popleft()
            errors = {shard: error_from(error.code, error.message) for shard, error in write.refusals.items()}
            for error in errors.values():
                self._note_refusal("write", error)
            self.refusals += bool(errors)
            self._settle(errors, *description)
        self.flushes += 1

    def abandon(self):
        """Stop, without waiting for a server that may be gone."""
        self.stopping.set()
        for client in filter(None, [self.client, vars(self).get("other")]):
            close_without_flush(client)

    def _note_refusal(self, what, error):
        if not isinstance(error, es.Full):
            return
        if "--memory-budget" not in str(error):
            self.done[f"{what} {NO_DISK}"] += 1
        elif self._conditions.tight_budget:
            self.done[f"{what} {NO_MEMORY}"] += 1
        else:
            raise AssertionError("a shard ran out of an ample budget") from error

    @contextmanager
    def _maybe_refused(self):
        """The model hears of a refusal in `flush`."""
        try:
            yield
        except es.Full as error:
            self.told_disk_full += "--memory-budget" not in str(error)

    def _write(self, table, verb, *arrays):
        self._writing = verb, *arrays
        getattr(table, verb)(*arrays)

    def _try(self, what, job):
        """Whether the job succeeded. It may fail only for lack of memory, or while the disk fails."""
        started = time.monotonic()
        try:
            job()
        except (es.Full, es.StorageError) as error:
            self._note_refusal(what, error)
            if "--memory-budget" not in str(error) and self._conditions.sound_since < started:
                raise AssertionError(f"a {what} failed on a sound disk") from error
            return False
        return True

    def _insist(self, what, job):
        while not self._try(what, job):
            self.flush()
            time.sleep(0.05)

    def _during(self, job, write):
        """Run `job` on another thread, call `write` until it ends, flush, and return the job's result."""
        thread = ThreadPoolExecutor(1)
        result = thread.submit(job)
        thread.shutdown(wait=False)
        while not result.done():
            for _ in range(4):
                with self._maybe_refused():
                    write()
                time.sleep(0.002)
            self.flush()
        return result.result()

    def _export(self, name):
        """The ids and the rows in an export by the other client, or None if the disk made it fail."""
        path = self._conditions.folder / f"{self.name}.npz"
        if not self._try("export", lambda: self.other.export_table(name, path, overwrite=True)):
            return None
        with np.load(path) as arrays:
            return arrays["ids"], arrays["rows"]


def close_without_flush(client):
    client._connection._unusable = "this client was abandoned"
    client.close()
