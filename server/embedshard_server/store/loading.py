"""Put saved rows back into a table. Hold the store's lock."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from embedshard.arrays import Ids
from embedshard.hashing import bucket_of
from embedshard_server.kernels.loops import SLOT
from embedshard_server.store.family import Family
from embedshard_server.store.index import Numbers
from embedshard_server.store.plan import Table
from embedshard_server.store.store import Store


def fits(family: Family, columns: Mapping[str, Any]) -> bool:
    """Whether these are the columns of a file for this family's rows."""
    count = len(columns["id"])
    expected: dict[str, Any] = {"id": ("int64", (count,)), "step": ("int64", (count,))}
    expected |= {name: (own.dtype, (count, own.width)) for name, own in family.columns.items()}
    expected |= dict.fromkeys(family.policy_columns, ("int64", (count,)))
    if "cut" in columns:
        expected["cut"] = "int32", (count,)
    return {name: (column.dtype.name, column.shape) for name, column in columns.items()} == expected


def owners_of(ids: Ids, owners: Any) -> Any:
    return owners[bucket_of(ids)]


def load_counters(store: Store, table: Table, counters: Numbers) -> None:
    """Of ids that the table has neither a row nor a counter for."""
    retention = table.family.retention
    if retention and retention.admit:
        store.memory.insist(partial(retention.make_counters, table.number))
        retention.counters[table.number].load(counters)


def load_rows(store: Store, table: Table, columns: Mapping[str, Any]) -> None:
    """Store rows that the table does not have yet."""
    family, numbers = table.family, np.array([table.number])
    for start in range(0, len(columns["id"]), family.block_rows):
        block = {name: column[start : start + family.block_rows] for name, column in columns.items()}
        store.memory.insist(partial(store.memory.reserve, {family: len(block["id"])}))
        places, _ = family.index.locate(numbers, np.array([len(block["id"])]), block["id"])
        family.index.insert(numbers, block["id"], places)
        family.load(places, block)
        family.index.records.array["step"][places[:, SLOT]] = block["step"]
        family.index.records.array["cut"][places[:, SLOT]] = block.get("cut", 0)
