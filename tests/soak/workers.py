"""The soak's clients, a process each. Every row that one reads is compared with a model."""

import copy
import faulthandler
import itertools
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import embedshard as es
from tests.contents import stored
from tests.faults.machine import PATIENCE
from tests.retention import model
from tests.soak.board import RANKS, WRITERS, Board
from tests.soak.lanes import LARGE_EVERY, SHARDS, WIDTH, Lane, same, shard_of
from tests.wire.nearby import TRANSPORTS, cut_sockets

TOKEN, READ_TOKEN = "for-the-soak", "for-the-soak-to-read"
# The tables that each pair of workers shares, and their dtypes.
PAIRS = {
    RANKS: {"group": "float32", "group-16": "float16"},
    WRITERS: {"free": "float32", "free-16": "bfloat16"},
}

_PAUSE = 0.03  # seconds after each round, on average, so that all together take about one core
_ROUNDS_PER_VISIT = 50  # of the clients that come and go
_ROUNDS_PER_CHECKPOINT, _CHAIN = 16, 4
_SECONDS = 2.0
_POLICIES = {
    "admission": {"admit": es.AfterPushes(3, counters=2**16)},
    "expiry by steps": {"expire": es.AfterSteps(12)},
    "LeastRecent": {"evict": es.LeastRecent(512)},
    "LeastFrequent": {"evict": es.LeastFrequent(512), "expire": es.AfterSteps(40)},
}


@dataclass(frozen=True)
class Setting:
    seed: int
    board: Board
    addresses: list[str]  # the shards'
    proxies: list[str]  # one in front of each
    tls: es.Tls
    checkpoints: Path

    def connect(self, address=None, token=TOKEN, **options):
        return es.connect(
            address or self.addresses[0], token=token, tls=self.tls, timeout=PATIENCE, **options
        )

    def lanes(self):
        return {worker: Lane(self.seed, pair.index(worker)) for pair in PAIRS for worker in pair}


def check_tables(setting, client, source, least):
    """Every row of the pairs' tables, in a checkpoint or on an idle server. `least` has each worker's step."""
    lanes = setting.lanes()
    for pair, tables in PAIRS.items():
        steps = {}  # a push is one step of both tables, and in the group of both lanes
        for name in tables:
            ids, rows = stored(source.table(name))
            for worker in pair:
                lane, whole = lanes[worker], np.zeros((len(lanes[worker].ids), WIDTH), np.float32)
                assert np.isin(ids, lane.ids).all(), f"{name} of {source} has rows that nobody wrote"
                whole[lane.ids.searchsorted(ids)] = rows
                limits = least[worker], setting.board[worker, "sent"]
                what = f"{worker} in {name} of {source}"
                found = lane.steps(what, whole, shard_of(client, lane.ids), *limits)
                same(f"the steps of {what}", found, steps.setdefault(pair == RANKS or worker, found))


def acknowledged(board):
    return {worker: board[worker, "acknowledged"] for pair in PAIRS for worker in pair}


class Worker:
    def __init__(self, name, setting):
        self.name, self.setting, self.board = name, setting, setting.board
        self.random = np.random.default_rng([setting.seed, *name.encode()])
        self.lanes, self.client = setting.lanes(), None

    def count(self, event, times=1):
        self.board[self.name, event] += times

    def connect(self, *address, **options):
        if self.client:
            self.client.close()
        self.client = self.setting.connect(*address, **options)
        self.count("connections made")
        segments = self.client._connection.window.segments
        take = segments.take

        def counted(size):
            self.count("blocks in shared memory", bool(segment := take(size)))
            return segment

        segments.take = counted

    def rounds(self):
        for number in itertools.count():
            yield number
            self.count("rounds")
            time.sleep(self.random.uniform(0, 2 * _PAUSE))

    def stopping(self):
        return self.board[self.name, "stop"]

    def watch(self):
        """Cut streams when told to, whatever the client is doing, and never outlive the driver."""
        cuts = self.board[self.name, "cut"]
        while multiprocessing.parent_process().is_alive():
            if self.client and cuts < self.board[self.name, "cut"]:
                cuts += 1
                self.count("same-host streams cut", len(cut_sockets(self.client)))
            time.sleep(0.05)
        os._exit(1)


class Trainer(Worker):
    """Trains its lane of its pair's tables. The first of a pair uses shared memory, and the second gRPC."""

    def __init__(self, name, setting):
        super().__init__(name, setting)
        self.pair = next(pair for pair in PAIRS if name in pair)
        self.lane, self.tables, number = self.lanes[name], PAIRS[self.pair], self.pair.index(name)
        self.address = setting.proxies[self.pair == WRITERS] if number else None
        self.options = {
            "transport": TRANSPORTS[number],
            "wire_dtype": "bfloat16" if name in ("rank 1", "writer 0") else None,
            "group": es.Group("soak", rank=number, size=2) if self.pair == RANKS else None,
        }

    def run(self):
        self.connect(self.address, **self.options)
        step = self.resume()
        batch = self.client.lookup(self.by_table(self.lane.ids[self.lane.due(step + 1)]))
        for number in self.rounds():
            step += 1
            if self.name != "rank 1" and self.stopping():
                self.board[self.name, "last step"] = step
            coming, early = self.lane.due(step + 1), self.random.random() < 0.5
            ids = self.by_table(self.lane.ids[coming])
            upcoming = self.client.prefetch(ids) if early else None
            time.sleep(self.random.choice([0, 0.005]))  # so that the early rows are often out of date
            gradients = self.by_table(self.gradient(self.lane.due(step), step - 1, step))
            self.sending(step)
            batch.push(gradients)
            least = acknowledged(self.board)
            batch = upcoming.result() if early else self.client.lookup(ids)
            self.count("prefetches" if early else "lookups")
            self.check(batch, coming, step, least)
            # Rank 0 has named the last step before it pushed its part, which this lookup has waited for.
            last = step == self.board["rank 0" if self.pair == RANKS else self.name, "last step"]
            if last or self.random.random() < 1 / LARGE_EVERY:
                self.client.flush()
                self.board[self.name, "acknowledged"] = step
            if last:
                return
            if self.name == "writer 0" and number % _ROUNDS_PER_VISIT == _ROUNDS_PER_VISIT - 1:
                self.connect(self.address, **self.options)
                batch = self.client.lookup(ids)

    def resume(self):
        """The step to go on from. A killed worker's last pushes may have reached only one shard."""
        lane, shards = self.lane, shard_of(self.client, self.lane.ids)
        batch = self.client.lookup(self.by_table(lane.ids))
        limits = self.board[self.name, "acknowledged"], self.board[self.name, "sent"]
        steps, others = (
            lane.steps(f"{name} at a start", batch[name], shards, *limits) for name in self.tables
        )
        same("the steps of tables that are pushed together", steps, others)
        if self.pair == RANKS:  # the group's next push completes the step
            return steps.min()
        self.client.push(self.by_table((lane.ids, self.gradient(lane.all, steps[shards], steps.max()))))
        return steps.max()

    def by_table(self, value):
        return dict.fromkeys(self.tables, value)

    def gradient(self, places, before, after):
        return self.lane.gradient(places, before, after) * (
            2 if self.pair == RANKS else 1
        )  # they take the mean

    def sending(self, step):
        self.board[self.name, "sent"] = max(step, self.board[self.name, "sent"])
        self.count("group pushes" if self.pair == RANKS else "asynchronous pushes")
        self.count("pushes in bfloat16", bool(self.options["wire_dtype"]))
        self.count("pushes over gRPC", not any(link.nearby for link in self.client._connection.links))

    def check(self, batch, places, step, least):
        for name, worker in itertools.product(self.tables, self.pair):
            exact = worker == self.name or self.pair == RANKS
            limits = (step, step) if exact else (least[worker], self.board[worker, "sent"])
            self.lanes[worker].check(f"{worker} in {name}", places, batch[name], *limits)


class Reader(Worker):
    """Has the read-only token. It must see whole rows, with every write that has been acknowledged."""

    def run(self):
        for number in self.rounds():
            if self.stopping():
                return
            if number % _ROUNDS_PER_VISIT == 0:
                self.connect(token=READ_TOKEN, transport=TRANSPORTS[number // _ROUNDS_PER_VISIT % 2])
                with pytest.raises(es.Error, match="read-only"):
                    self.client.table("free").delete(self.lanes["writer 0"].ids)
                self.count("read-only writes refused")
            for pair, tables in PAIRS.items():
                lane, least = self.lanes[pair[0]], acknowledged(self.board)
                places = self.random.choice(lane.all, self.random.choice([1, 64, 256, 256, 4096]))
                batch = self.client.lookup(dict.fromkeys(tables, lane.ids[places]))
                for name, worker in itertools.product(tables, pair):
                    limits = least[worker], self.board[worker, "sent"]
                    self.lanes[worker].check(f"{worker} in {name}", places, batch[name], *limits)
                self.count("read-only lookups")


class Keeper(Worker):
    """Writes endless ids to the tables with policies, and saves, checks, prunes and restores checkpoints."""

    def run(self):
        self.connect()
        self.models, self.timed = {}, deque()
        self.served, self.last_flush = 0.0, None
        for name, policies in _POLICIES.items():
            self.client.create_table(name, model.WIDTH, **model.TABLE, **policies)
            if evict := policies.get("evict"):
                policies = policies | {"evict": type(evict)(evict.rows // SHARDS)}
            self.models[name] = [model.Model(SimpleNamespace(seconds=0), **policies) for _ in range(SHARDS)]
        self.client.create_table("timed", WIDTH, **model.TABLE, expire=es.AfterSeconds(_SECONDS))
        saved = None
        for number in self.rounds():
            if self.stopping():
                return self.check_policies(self.client)
            for name in _POLICIES:
                self.write(name, number)
            self.write_timed(number)
            checkpoints, since = divmod(number, _ROUNDS_PER_CHECKPOINT)
            if since == 0:
                self.check_policies(self.client)
                saved = self.save(f"round-{number}", incremental=checkpoints % _CHAIN > 0)
            elif since == 5 and checkpoints % (2 * _CHAIN) == _CHAIN - 1:
                name, self.models = saved
                assert self.client.restore(name, tables=list(_POLICIES)) == name.encode()
                self.last_flush = None  # rows do not age while a shard loads a restore
                self.check_policies(self.client)
                self.count("restores")
        return None

    def write(self, name, number):
        """Ids go out of fashion, except admission's: the model's counters never run short."""
        ids = np.unique(self.random.integers(600, size=100)) + (0 if name == "admission" else 30 * number)
        verb = self.random.choice(["push"] * 8 + ["assign", "delete"])
        values, table = self.random.integers(-4, 5, len(ids)), self.client.table(name)
        rows = np.repeat(values[:, None], model.WIDTH, 1).astype(np.float32)
        getattr(table, verb)(ids, *([] if verb == "delete" else [rows]))
        shards, expected = shard_of(self.client, ids), {}
        for shard, own in enumerate(self.models[name]):
            lost = own.lost
            own.write(verb, ids[shards == shard], values[shards == shard])
            expected |= own.values()
            self.count(f"losses to {name}", own.lost - lost)
        same(
            f"{name} after a {verb}",
            table.lookup(ids)[:, 0],
            [expected.get(each, 0) for each in ids.tolist()],
        )
        self.count("writes under a policy")

    def write_timed(self, number):
        """A row is written at some time between the push and its acknowledgement, so only those are sure.

        Rows age only while their shard serves. So `served` adds up the times from one flush to the next push in
        which no stream broke.
        """
        table, ids = self.client.table("timed"), number * 256 + np.arange(256)
        pushed = time.monotonic()
        table.push(ids, np.ones((len(ids), WIDTH), np.float32))
        self.client.flush()
        streams = [(link, link.streams) for link in self.client._connection.links]
        if self.last_flush and self.last_flush[1] == streams:
            self.served += pushed - self.last_flush[0]
        self.last_flush = time.monotonic(), streams
        self.timed.append((ids, pushed, self.served))
        ids, pushed, _ = self.timed[self.random.integers(len(self.timed))]
        rows = table.lookup(ids)
        if time.monotonic() < pushed + _SECONDS - 0.01:
            same("rows that have not expired", rows, np.full_like(rows, -1))
        while self.timed and self.served > self.timed[0][2] + _SECONDS + 0.01:
            ids = self.timed.popleft()[0]
            assert not table.contains(ids).any(), f"rows outlived their {_SECONDS} s"
            self.count("losses to expiry by seconds", len(ids))

    def save(self, name, incremental):
        least = acknowledged(self.board)
        info = self.client.checkpoint(name, extra=name.encode(), incremental=incremental)
        self.count("incremental checkpoints" if info.base else "full checkpoints")
        self.count("checkpoints pruned", len(self.client.prune_checkpoints(keep_last=2)))
        checkpoint = es.open_checkpoint(self.setting.checkpoints / name)
        self.check_policies(checkpoint)
        check_tables(self.setting, self.client, checkpoint, least)
        return name, copy.deepcopy(self.models)

    def check_policies(self, source):
        for name, models in self.models.items():
            ids, rows = stored(source.table(name))
            expected = sorted(pair for own in models for pair in own.values().items())
            same(f"{name} of {source}", np.c_[ids, rows[:, -1]], np.reshape(expected, (-1, 2)))


def work(name, setting):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver ends us
    faulthandler.register(signal.SIGUSR1)
    try:
        worker = {"keeper": Keeper, "reader": Reader}.get(name, Trainer)(name, setting)
        threading.Thread(target=worker.watch, daemon=True).start()
        worker.run()
        worker.client.close()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # without waiting for acknowledgements
