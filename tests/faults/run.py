"""One run of the fault test: writers at work, a list of faults, and then a comparison with the writers' models.

The seed decides the layout, the writes and the faults. How the processes interleave is left to chance.
"""

import math
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import embedshard as es
from tests.faults import shard_hooks
from tests.faults.clock import YEAR
from tests.faults.machine import PATIENCE, Machine
from tests.faults.replacer import Replacer
from tests.faults.retention import Evicter, Survivor
from tests.faults.worker import Conditions
from tests.faults.writers import SHARED_IDS, Owner, Sharer, verify_shared_rows
from tests.proxy import FAULTS, Proxy
from tests.wire.nearby import TRANSPORTS

_CHANGE = "(open|mkdir|posix_fallocate|pwrite|fsync|replace|unlink|rmdir)"
# The calls that a fault strikes just before, and how many of them it may let pass first.
MOMENTS = {
    "log write": (r"pwrite .*/log-", 20),
    "log fsync": (r"fdatasync ", 20),
    "log growth": (rf"(posix_fallocate|fsync) .*/log-|{_CHANGE} .*/shard(\.json.*|-\d+)$", 12),
    "snapshot": (rf"{_CHANGE} .*/snapshot-|unlink .*/log-", 24),
    "checkpoint": (rf"{_CHANGE} /checkpoints", 30),
    "restore": (r"/restore-", 24),
    "recovery": (r"read /data.*/(log|rows|layer)-", 6),
}
KINDS = (
    "kill one shard",
    "kill all shards",
    "kill the supervisor",
    "kill everything",
    "power loss",
    "cut connections",
    "full disk",
    "I/O error",
)
JUMP_FORWARD, JUMP_BACK = "clock set forward", "clock set back"
_SHARERS = 3
_FAULTS_IN_A_JOB = 2  # a client gives up a job that restarts have broken ten times
_TIGHT_BUDGET = 330 * (SHARED_IDS + 3500)  # for all shards. A row takes about 330 bytes.


def draw_faults(seed):
    """25 pairs of a kind and a moment."""
    rng = random.Random(seed)
    kinds = rng.sample(KINDS, counts=[3, 1, 1, 1, 5, 6, 4, 4], k=25)
    moments = rng.choices(list(MOMENTS), [2, 2, 2, 3, 3, 3, 1], k=len(kinds))
    return list(zip(kinds, moments, strict=True))


def run(folder, seed, faults, *, awaited=(), **layout):
    """Raise if the server and a model disagree, or anything failed that should not. Returns the `Run`.

    The workers go on after the last fault until each of the `awaited` effects has happened.
    """
    with ExitStack() as stack:
        this = Run(stack, folder, seed, **layout)
        try:
            this.play(faults, awaited)
        except BaseException as failure:
            failure.add_note(f"Seed {seed}, after {dict(this.fired)}. The server said:")
            failure.add_note(this.machine.output()[-4000:])
            raise
        return this


class Run:
    """`fired` counts faults by kind and moment, and `effects` what came of them or happened besides."""

    def __init__(self, stack, folder, seed, *, shards=2, tight_budget=False, mutant=None, log_limit=None):
        self.fired, self._effects = Counter(), Counter()
        self._stack, self._seed, self._random = stack, seed, random.Random(seed)
        self.machine = Machine(
            folder,
            shards=shards,
            segment_bytes=self._random.choice([2**18, 2**19, 2**20]),
            log_limit=log_limit or self._random.choice(["1MiB", "4MiB", "12MiB"]),
            memory_budget=_TIGHT_BUDGET // shards if tight_budget else None,
            mutant=mutant,
        )
        stack.callback(self.machine.kill_everything)
        self._disk = self.machine.disk
        self._writers, self._proxies = [], []
        self._conditions = Conditions(self.machine.addresses, Path(folder), tight_budget, self.machine.starts)
        self._clock_offset, self._others_flushed = 0, []

    @property
    def effects(self):
        counters = [writer.done for writer in self._writers] + [proxy.faults for proxy in self._proxies]
        seen_by_shards = shard_hooks.counts(self._conditions.folder)
        return sum((counter.copy() for counter in counters), self._effects + seen_by_shards)

    def play(self, faults, awaited):
        self.machine.start()
        self._start_writers()
        for kind, moment in faults:
            self._await_flushes()
            self._move_clock()
            pid = self._await_moment(moment)
            getattr(self, "_" + kind.lower().replace(" ", "_").replace("/", ""))(pid)
            self._disk.release()
            self.fired[kind, moment] += 1
        self._await_flushes()
        self._move_clock()
        try:
            self._wait_until(lambda: time.sleep(0.05) or not set(awaited) - self.effects.keys())
        except AssertionError as error:
            error.add_note(f"These had yet to happen: {set(awaited) - self.effects.keys()}")
            raise
        for writer in self._writers:
            writer.stopping.set()
        self._wait_until(lambda: not any(writer.is_alive() for writer in self._writers))
        self._power_loss(None, survival=0)  # all that was acknowledged must be on disk by now
        with es.connect(self.machine.addresses[0], timeout=PATIENCE) as client:
            verify_shared_rows(client, self._writers[:_SHARERS])
            for writer in self._writers[:-1]:
                writer.verify(client)
            client.drop_table("steady")  # the owner's restores need room
            self._writers[-1].verify(client)

    def _move_clock(self):
        """To another of: the real time, a year ahead, and a year ago."""
        before = self._clock_offset
        self._clock_offset = self._random.choice([offset for offset in (-YEAR, 0, YEAR) if offset != before])
        self.machine.clock.set(self._clock_offset)
        self._conditions.clock_jumps += 1
        self._effects[JUMP_FORWARD if self._clock_offset > before else JUMP_BACK] += 1

    def _start_writers(self):
        """Each dials one shard through a proxy that breaks its connections now and then.

        Some stay on gRPC. The others move to the shards' doors, and break those streams themselves.
        """
        addresses = self.machine.addresses
        kinds = [partial(Sharer, number=number) for number in range(_SHARERS)]
        kinds += [partial(Replacer, grouped=self._seed % 3 == 0), Evicter, Survivor, Owner]
        for number, kind in enumerate(kinds):
            seed = self._seed * 100 + number
            proxy = Proxy(addresses[(number + 1) % len(addresses)], seed=seed, lifetimes=(2e4, 1e8))
            self._proxies.append(self._stack.enter_context(proxy))
            transport = TRANSPORTS[(number + (self._seed if number >= _SHARERS else 0)) % 2]
            writer = kind(self._conditions, proxy.address, transport, seed)
            if transport == "grpc":  # so that even a short run meets one
                proxy.plan((FAULTS[seed % len(FAULTS)], 2000))
            self._writers.append(writer)
            self._stack.callback(writer.abandon)
        for writer in self._writers:
            writer.start()

    def _wait_until(self, condition):
        def check():
            reached = condition()
            for writer in self._writers:
                if writer.failure:
                    raise writer.failure
            return reached

        self.machine.wait_until(check)

    def _flushed(self, writers=None):
        """A condition: these workers, by default the sharers, have finished a flush that they began after now."""
        before = {writer: writer.flushes for writer in writers or self._writers[:_SHARERS]}
        return lambda: all(writer.flushes > flushes + 1 for writer, flushes in before.items())

    def _await_flushes(self):
        """The sharers show that every shard serves. The other workers' jobs take longer, and may span a few faults."""
        self._others_flushed.append(self._flushed(self._writers[_SHARERS:]))
        self._wait_until(self._flushed())
        if len(self._others_flushed) > _FAULTS_IN_A_JOB:
            self._wait_until(self._others_flushed.pop(0))

    def _await_moment(self, moment):
        """Hold a shard's thread at that moment, and return the shard's process id."""
        pattern, most = MOMENTS[moment]
        skip = self._random.randrange(most)
        self._disk.set_trap(pattern, skip)
        while moment == "recovery" and not self._disk.trapped():
            self._crash(self._random.sample(self.machine.shard_pids(), 1), "kill to start a recovery")
            recovered = self._flushed()
            self._wait_until(lambda: self._disk.trapped() or recovered())  # noqa: B023
            if not self._disk.trapped():  # it had fewer files than that
                self._disk.set_trap(pattern)
        self._wait_until(self._disk.trapped)
        time.sleep(self._random.choice([0, 0.01, 0.05]))  # its other threads go on
        return self._disk.trapped()

    def _crash(self, pids, effect):
        self.machine.kill(pids)
        self._effects[effect] += len(pids)

    # The kinds of fault. `pid` is the shard that is being held.

    def _kill_one_shard(self, pid):
        """Usually that one."""
        self.machine.kill([self._random.choice([pid, pid, *self.machine.shard_pids()])])

    def _kill_all_shards(self, pid):
        self.machine.kill(self.machine.shard_pids())

    def _kill_the_supervisor(self, pid):
        self.machine.kill_supervisor()
        self._disk.release()
        self.machine.start()

    def _kill_everything(self, pid):
        self.machine.kill_everything()
        self._disk.release()
        self.machine.start()

    def _power_loss(self, pid, survival=None):
        self.machine.kill_everything()
        self._disk.release()
        survival = self._random.choice([0, 0.5, 0.5, 0.9, 0.99]) if survival is None else survival
        self._effects.update(self._disk.lose_power(self._random, survival))
        self.machine.start()

    def _cut_connections(self, pid):
        """With the log held, clients send again what the shard has applied but cannot yet acknowledge."""
        time.sleep(0.05)
        before = {proxy: set(proxy._connections) for proxy in self._proxies}
        for proxy in self._proxies:
            proxy.cut()
        for writer in self._writers:
            writer.cut()
        deadline = time.monotonic() + 0.5  # a client with nothing to send does not come back
        self._wait_until(
            lambda: (
                time.monotonic() > deadline or all(proxy._connections - cut for proxy, cut in before.items())
            )
        )
        time.sleep(0.2)

    def _full_disk(self, pid):
        """Until a write has been refused; sometimes a shard has to start on it too."""
        before = sum(writer.told_disk_full for writer in self._writers)
        with self._unsound():
            self._disk.fill()
            self._disk.release()
            self._wait_until(lambda: sum(writer.told_disk_full for writer in self._writers) > before)
            if self._random.random() < 0.3:
                self._crash([pid], "kill on a full disk")
                time.sleep(2)
            self._disk.free()

    def _io_error(self, pid):
        with self._unsound():
            self._disk.release(failing=True)
            self._wait_until(self._disk.has_failed)

    @contextmanager
    def _unsound(self):
        self._conditions.sound_since = math.inf
        yield
        self._conditions.sound_since = time.monotonic()
