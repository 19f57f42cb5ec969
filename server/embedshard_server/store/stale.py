"""Take the tables that were dropped or replaced out of a write.

Shards learn of a new catalog at different moments. If a shard refused a whole write for one stale table, the write's
other tables would get it only on the shards that had not learnt yet. So every shard applies it to those tables.
"""

import numpy as np

from embedshard.errors import Error, NotFound, Replaced, detached
from embedshard_server.store.blocks import Block, only_tables
from embedshard_server.store.store import Store


def stale_tables(store: Store, block: Block) -> dict[int, Error]:
    """By table id, why the block cannot be written to it. Raises for a table or an epoch that never existed."""
    errors: dict[int, Error] = {}
    for table_id, epoch in np.frombuffer(block.tables, np.int64).reshape(-1, 2).tolist():
        try:
            store.table(table_id, epoch)
        except (NotFound, Replaced) as error:
            current = store.tables.get(table_id)
            if not (0 <= epoch < current.epoch if current else 0 < table_id <= store.last_table_id):
                raise
            errors[table_id] = detached(error)
    return errors


def without_stale(store: Store, block: Block, stale: dict[int, Error], *, with_values: bool) -> Block | None:
    """Add the block's stale tables to `stale`, and return the block without any table in there, unless none is left."""
    references = np.frombuffer(block.tables, np.int64).reshape(-1, 2)
    with store.lock:
        stale |= stale_tables(store, block)
        kept = np.array([table_id not in stale for table_id in references[:, 0].tolist()])
        if kept.all() or not kept.any():
            return block if kept.all() else None
        row_bytes = store.plan(references[kept].tobytes()).row_bytes if with_values else 0
    return only_tables(block, kept, row_bytes)
