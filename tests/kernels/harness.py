"""A shard's store driven in process, on any device, with no gRPC."""

import functools
import itertools
import os
from dataclasses import replace

import numpy as np

from embedshard.hashing import BUCKETS
from embedshard.spec import TableSpec
from embedshard_server.devices import open_device
from embedshard_server.devices.budget import Budget
from embedshard_server.kernels.optimizers import RULES
from embedshard_server.store.blocks import Block
from embedshard_server.store.store import Entry, Store
from embedshard_server.store.write import Kind, Write

DEVICES = os.environ.get("EMBEDSHARD_TEST_DEVICES", "cpu,emulated").split(",")
EXTREME_IDS = np.array([-(2**63), -2, -1, 0, 2**63 - 1])


@functools.cache
def device_named(name):
    """One of each for the whole run, so that each kernel is compiled once."""
    if name == "emulated":
        from tests.emulation import emulated_device

        return emulated_device()
    return open_device(name)


def stored_bits(values):
    """For comparisons in which 0.0 and -0.0 differ."""
    return values.view(f"u{values.itemsize}")


class Shard:
    """Owns every bucket. Writes take `{table name: (ascending ids, values)}` and raise their refusal."""

    def __init__(self, device, rules=RULES, host_budget=None):
        self.host_budget = host_budget or Budget(2**40, "memory")
        self.store = Store(device, self.host_budget, rules, np.zeros(BUCKETS, np.int32), 0)
        self._entries = {}
        self._table_ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.store.install([])

    def create(
        self, name, width, optimizer=None, initializer=None, *, seed=0, dtype="float32", rows=None, **policies
    ):
        spec = TableSpec.checked(name, width, optimizer, initializer, rows, seed, dtype, **policies)
        self._install({**self._entries, name: Entry(next(self._table_ids), 0, spec, optimizer)})

    def set_optimizer(self, name, optimizer):
        entry = self._entries[name]
        self._install({**self._entries, name: entry._replace(spec=replace(entry.spec, optimizer=optimizer))})

    def drop(self, name):
        self._install({other: entry for other, entry in self._entries.items() if other != name})

    def table(self, name):
        return self.store.table(self._entries[name].id)

    def step(self, name):
        return self.store.steps[self.table(name).number]

    def count(self, name):
        return self.store.counts()[self.table(name).id]

    def push(self, gradients, lr=None):
        """`lr` maps some of the tables to a rate for this push."""
        self.write(Kind.PUSH, [self.block(gradients, lr)])

    def assign(self, rows):
        self.write(Kind.ASSIGN, [self.block(rows)])

    def delete(self, ids):
        self.write(Kind.DELETE, [self.block({name: (own, None) for name, own in ids.items()})])

    def write(self, kind, blocks):
        write = Write(self.store, kind)
        for block in blocks:
            write.add(block)
        with self.store.lock:
            write.prepare()
            write.apply()
        if write.error:
            raise write.error

    def lookup_together(self, ids, missing="init"):
        block = self.block({name: (own, None) for name, own in ids.items()})
        rows = np.concatenate([result() for result in self.store.lookup(block, missing)])
        return dict(zip(ids, np.split(rows, np.cumsum([len(own) for own in ids.values()])), strict=False))

    def lookup(self, name, ids, missing="init"):
        return self.lookup_together({name: ids}, missing)[name]

    def contains(self, name, ids):
        return np.concatenate(self.store.contains(self.block({name: (ids, None)})))

    def scan(self, name):
        """Each page's ids and rows."""
        cursor = 0
        while cursor is not None:
            ids, rows, cursor = self.store.scan(self._entries[name].id, cursor)
            yield ids, rows.copy()

    def block(self, parts, lr=None):
        entries = [self._entries[name] for name in parts]
        ids = [np.asarray(own, np.int64) for own, _ in parts.values()]
        values = [np.asarray(own, entries[0].spec.real) for _, own in parts.values() if own is not None]
        return Block(
            np.array([(entry.id, entry.epoch) for entry in entries], np.int64).tobytes(),
            np.array([len(own) for own in ids], np.int64).tobytes(),
            np.array([lr.get(name, -1) for name in parts], np.float64).tobytes() if lr else b"",
            b"".join(array.tobytes() for array in ids + values),
        )

    def _install(self, entries):
        self.store.install(entries.values())
        self._entries = entries
