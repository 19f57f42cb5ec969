"""Keep rows' ages when they move to other shards.

A row is stamped with its shard's step and clock. Shards' clocks differ, and so do their steps once a killed worker's
last pushes have reached only some of them. So a stamp moves by the difference between the old shard and the new one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from embedshard.wire import storage_pb2 as stored


def overlapping(old_shards: int, shard: int, shards: int) -> range:
    """The old shards that had buckets which are now this shard's."""
    # Buckets are dealt out in turn, so two shards have some in common only if their numbers agree modulo this.
    common = math.gcd(old_shards, shards)
    return range(shard % common, old_shards, common)


def inherited_steps(parts: Sequence[stored.Part]) -> dict[int, int]:
    """By table id, the step from which a shard goes on that takes rows from these parts."""
    return {table_id: max(part.steps.get(table_id, 0) for part in parts) for table_id in parts[0].steps}


def shift(files: Iterable[stored.File], part: stored.Part, steps: Mapping[int, int], time: int) -> None:
    """Note in files of this part's shard how their stamps change for a shard that is at these steps and this time."""
    for file in files:
        file.time_shift = time - part.time
        for table_id in file.tables:
            if behind := steps[table_id] - part.steps[table_id]:
                file.step_shifts[table_id] = behind
