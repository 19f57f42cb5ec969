"""Count what only a shard can see, and make its scans' pages small."""

import os
from collections import Counter
from pathlib import Path

COMPACTED, RACED = "memory compacted", "new rows while a restore's memory is kept"
_PAGE_ROWS = 1000  # so that a small table has several pages on each shard


def install(folder):
    from embedshard_server.store.index import Index
    from embedshard_server.store.memory import Memory

    events = os.open(Path(folder, "events"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    scan, close_gaps, reserve = Index.scan, Index.close_gaps, Memory.reserve

    def counted_close_gaps(index, sources, targets):
        if len(sources):
            os.write(events, f"{COMPACTED}\n".encode())
        close_gaps(index, sources, targets)

    def counted_reserve(memory, new_rows):
        if memory.promises and any(new_rows.values()):
            os.write(events, f"{RACED}\n".encode())
        reserve(memory, new_rows)

    Index.scan = lambda index, number, cursor, most: scan(index, number, cursor, min(most, _PAGE_ROWS))
    Index.close_gaps, Memory.reserve = counted_close_gaps, counted_reserve


def counts(folder):
    return Counter(Path(folder, "events").read_text().splitlines())
