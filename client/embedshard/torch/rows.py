"""A table's gradient: a merged row for each distinct id."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from embedshard.arrays import Ids, Values
from embedshard.compiled import compiled
from embedshard.sparse.coo import CooGradient
from embedshard.sparse.grouping import group
from embedshard.torch.staging import upload
from embedshard.wire.routing import Known


class Rows(NamedTuple):
    """Distinct ids in any order, contiguous values that nobody changes, and their Euclidean norm.

    The ids are always on the host. Values and norm that were computed on a GPU stay there, as tensors, until they
    are needed, so that backward does not wait for the GPU.
    """

    table: Known  # as it was when the rows were read
    ids: Ids
    values: Any  # an array, or a tensor on a GPU
    norm: Any  # a float, or a tensor on that GPU

    @classmethod
    def of(cls, table: Known, ids: Ids, values: Any) -> Rows:
        if isinstance(values, torch.Tensor):
            return cls(table, ids, values, torch.linalg.vector_norm(values, dtype=torch.float64))
        return cls(table, ids, values, math.sqrt(squares(values)))

    def scaled(self, factor: float) -> Rows:
        if factor == 1:
            return self
        with np.errstate(all="ignore"):  # a push refuses what is not finite
            return Rows(self.table, self.ids, self.values * factor, self.norm * abs(factor))


def total(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    if len({part.table.epoch for part in parts}) > 1:  # the table was replaced, so the shards refuse the push
        return min(parts, key=lambda part: part.table.epoch)
    if devices := [part.values.device for part in parts if isinstance(part.values, torch.Tensor)]:
        return _total_on(devices[0], parts)
    merged = CooGradient.from_unsorted(
        np.concatenate([part.ids for part in parts]), np.concatenate([part.values for part in parts])
    )
    return Rows.of(parts[0].table, merged.indices, merged.values)


def _total_on(device: torch.device, parts: Sequence[Rows]) -> Rows:
    """Each id's rows are summed as a bag, which unlike `index_add` gives the same bits every time."""
    ids, starts, order, _ = group(np.concatenate([part.ids for part in parts]))
    given = [x.values if isinstance(x.values, torch.Tensor) else torch.from_numpy(x.values) for x in parts]
    values = torch.cat([upload(x, device) for x in given])
    if len(ids):
        positions, offsets = (upload(torch.from_numpy(x), device) for x in (order, starts[:-1]))
        values = functional.embedding_bag(positions, values, offsets, mode="sum")
    return Rows.of(parts[0].table, ids, values)


@compiled
def squares(values: Values) -> float:
    """Their sum, in float64. A sum for each column lets the loop vectorise."""
    sums = np.zeros(values.shape[1], np.float64)
    for i in range(len(values)):
        row = values[i]
        for column in range(len(row)):
            sums[column] += np.float64(row[column]) * np.float64(row[column])
    result = 0.0
    for column in range(len(sums)):
        result += sums[column]
    return result
