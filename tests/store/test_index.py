"""The index against a dict."""

import functools

import numpy as np
import pytest

import embedshard as es
from embedshard.hashing import GOLDEN, mix
from embedshard_server.devices.budget import Budget
from embedshard_server.kernels.loops import AGE, SLOT
from embedshard_server.store.index import Index

TABLES = 3
SALTS = np.arange(2, 2 + TABLES, dtype=np.uint64) * GOLDEN


class Checked:
    """An index beside a dict from (table, id) to slot. Each call checks that they agree."""

    def __init__(self, budget=2**30):
        self.budget, self.rows = Budget(budget, "memory"), np.zeros(TABLES, np.int64)
        self.index, self.slots = Index(self.budget, self.rows, SALTS), {}

    def locate(self, keys):
        keys = sorted(keys)
        counts = np.bincount([table for table, _ in keys], minlength=TABLES)
        ids = np.array([row_id for _, row_id in keys], np.int64)
        places, absent = self.index.locate(np.arange(TABLES), counts, ids)
        assert places[:, SLOT].tolist() == [self.slots.get(key, -1) for key in keys]
        assert absent == sum(key not in self.slots for key in keys)
        return keys, ids, places, absent

    def insert(self, keys):
        keys, ids, places, absent = self.locate(keys)
        self.index.make_room(absent)
        self.index.records.resize(self.index.slots_for(absent))
        self.index.insert(np.arange(TABLES), ids, places)
        for key, slot in zip(keys, places[:, SLOT].tolist(), strict=True):
            assert self.slots.setdefault(key, slot) == slot
        assert len(set(self.slots.values())) == len(self.slots)
        return places

    def remove(self, keys):
        self.index.remove(self.locate(keys)[2])
        for key in keys:
            self.slots.pop(key, None)

    def check_scans(self):
        for table in range(TABLES):
            found, cursor = [], 0
            while cursor is not None:
                ids, places, cursor = self.index.scan(table, cursor, 7)
                found += zip(ids.tolist(), places[:, SLOT].tolist(), strict=True)
            assert sorted(found) == sorted((i, slot) for (t, i), slot in self.slots.items() if t == table)
            assert self.rows[table] == len(found)


@functools.cache
def inverse_of(factor):
    return pow(factor, -1, 2**64)


def key_with_hash(table, wanted):
    """Run the index's hash backwards."""
    x = wanted ^ wanted >> 31 ^ wanted >> 62
    x = x * inverse_of(0x94D049BB133111EB) % 2**64
    x = (x ^ x >> 27 ^ x >> 54) * inverse_of(0xBF58476D1CE4E5B9) % 2**64
    x = x ^ x >> 30 ^ x >> 60
    assert mix(np.array([x], np.uint64))[0] == wanted
    return table, int(np.uint64(x ^ int(SALTS[table])).view(np.int64))


def keys_with_tags(tags):
    return [
        key_with_hash(table, tag << 32 | low) for tag in tags for table in range(TABLES) for low in range(8)
    ]


def in_every_table(ids):
    return [(table, row_id) for table in range(TABLES) for row_id in ids]


UNIVERSES = {
    "consecutive ids": in_every_table(range(-150, 150)),
    "extreme ids": in_every_table([-(2**63), -2, -1, 0, 1, 2**63 - 1, *(i << 56 for i in range(1, 100))]),
    "one tag": keys_with_tags([12345]),
    "tags that wrap round the end": keys_with_tags([0, 1, 2**26, 2**32 - 2**26, 2**32 - 2, 2**32 - 1]),
}


def test_crafted_keys_do_share_a_tag():
    checked = Checked()
    checked.insert(UNIVERSES["one tag"])
    assert set((checked.index._entries >> np.uint64(32)).tolist()) == {0, 12345}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("universe", UNIVERSES)
def test_index_behaves_like_a_dict(universe, seed):
    rng, keys, checked, peak = np.random.default_rng(seed), UNIVERSES[universe], Checked(), 0
    for step in range(80):
        chosen = [keys[i] for i in (rng.random(len(keys)) < rng.random() * min(step / 40, 0.6)).nonzero()[0]]
        (checked.insert if rng.random() < 0.55 else checked.remove)(chosen)
        checked.locate(keys)
        peak = max(peak, len(checked.slots))
        assert checked.index.slots_for(0) == peak  # a free slot is used before a new one
        if step % 10 == 9:
            checked.check_scans()
    assert peak > len(keys) / 2


def test_endless_turnover_does_not_grow_the_index():
    checked = Checked()
    checked.insert(in_every_table(range(30)))
    used = checked.budget.used
    for first in range(0, 3000, 10):
        checked.remove(in_every_table(range(first, first + 10)))
        checked.insert(in_every_table(range(first + 30, first + 40)))
    checked.check_scans()
    assert (checked.budget.used, checked.index.slots_for(0)) == (used, 90)


def test_refused_growth_leaves_the_index_whole():
    checked = Checked(budget=8 * 128)
    checked.insert(in_every_table(range(32)))
    with pytest.raises(es.Full):
        checked.insert([(0, 32)])
    checked.locate(in_every_table(range(40)))
    checked.index.release()
    assert checked.budget.used == 0


def test_age_is_the_steps_since_the_last_write_and_saturates():
    checked, keys = Checked(), in_every_table([5])
    checked.index.stamp(np.array([10, 20, 30]), checked.insert(keys))
    places = checked.locate(keys)[2]
    checked.index.stamp(np.array([11, 27, 2**40]), places)
    assert places[:, AGE].tolist() == [1, 7, 2**31 - 1]
