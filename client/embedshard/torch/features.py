"""A layer for all of a model's features, which costs one round trip to each shard."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from embedshard.client import Client
from embedshard.errors import DimensionMismatch, InvalidArgument
from embedshard.features.layout import OutputLayout
from embedshard.torch.bags import (
    FlatBags,
    TensorBags,
    id_tensor,
    trains_weights,
    unpadded_ids,
    with_ids_on_host,
)
from embedshard.torch.lookups import pooled_rows, pooled_with_torch, prefetch_unique
from embedshard.torch.remote import CPU, RemoteModule, is_host


class EmbeddingFeatures(RemoteModule):
    """Turns a dict of features into the tuple of `layout`'s outputs.

    A feature is a tensor of `(batch,)` or `(batch, position)` ids, `TensorBags`, or anything else that
    `OutputLayout.lookup` takes, such as `es.Bags` or lists of strings.
    """

    def __init__(self, client: Client, layout: OutputLayout) -> None:
        if not isinstance(client, Client) or not isinstance(layout, OutputLayout):
            raise InvalidArgument(
                f"expected a client and a layout, not a {type(client).__name__} and a {type(layout).__name__}; "
                "write EmbeddingFeatures(client, es.OutputLayout({'user': es.Feature(users)}))"
            )
        tables = {name: client.table(name) for name in layout._tables}
        for name, feature in layout.features.items():
            if feature.width != (width := tables[feature.table].spec.width):
                raise DimensionMismatch(
                    f"feature {name!r} has width {feature.width}, but table {feature.table!r} has width {width}; "
                    "write es.Feature(table), which takes the table's"
                )
        super().__init__(list(tables.values()))
        self.layout = layout
        self._by_table = [layout._names[first:last] for first, last in itertools.pairwise(layout._firsts)]

    @torch.compiler.disable
    def forward(self, features: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """The layout's outputs for each feature's bags, by name, in one round trip to each shard."""
        device = self._checked_device(features)
        if is_host(device) and not any(map(trains_weights, features.values())):
            outputs = pooled_rows(self, self.layout, _converted(features, _for_host))
        else:
            outputs = self._with_torch(_converted(features, lambda x: FlatBags.of(x, device)), device)
        return tuple(x if x.dtype is self._dtype else x.to(self._dtype) for x in outputs)

    @torch.compiler.disable
    def prefetch(self, features: Mapping[str, Any]) -> None:
        """As `Embedding.prefetch`."""
        device, ids = self._checked_device(features), _converted(features, unpadded_ids)
        by_table = [np.concatenate([ids[name] for name in names]) for names in self._by_table]
        prefetch_unique(self, by_table, device)

    def _checked_device(self, features: Mapping[str, Any]) -> torch.device:
        """Check the features' names, and return the device of their outputs."""
        self.layout._check_names(features)
        return self._device_for(x.ids if isinstance(x, TensorBags) else x for x in features.values())

    def _with_torch(self, bags: Mapping[str, FlatBags], device: torch.device) -> list[torch.Tensor]:
        layout = self.layout
        sizes = [len(bags[name].bounds) - 1 for name in layout._names]
        layout._check_sizes(sizes)
        by_table = [[(bags[x], layout.features[x].combiner) for x in names] for names in self._by_table]
        found = pooled_with_torch(self, by_table, device)
        placed: list[list[tuple[int, torch.Tensor]]] = [[] for _ in layout.outputs]
        for name, pooled in zip(layout._names, found, strict=True):
            for at in layout.features[name].locations:
                length = layout.outputs[at.tensor_index][1]
                placed[at.tensor_index].append((at.dim0_offset * length + at.dim1_offset, pooled))
        return [
            _laid_out(copies, found[0].new_zeros(()).expand(sizes[0], height * length)).view(-1, length)
            for copies, (height, length) in zip(placed, layout.outputs, strict=True)
        ]

    def extra_repr(self) -> str:
        return f"features={list(self.layout.features)}, outputs={list(self.layout.outputs)}"


def _converted(features: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Bring the features' ids to the host, and convert each feature. An error names its feature."""
    converted = {}
    for name, feature in zip(features, with_ids_on_host(list(features.values())), strict=True):
        try:
            converted[name] = convert(feature)
        except InvalidArgument as error:
            raise type(error)(f"feature {name!r}: {error}") from None
    return converted


def _for_host(feature: Any) -> Any:
    if isinstance(feature, TensorBags):
        return FlatBags.of(feature, CPU).on_host()
    return id_tensor(feature).numpy() if isinstance(feature, torch.Tensor) else feature


def _laid_out(copies: list[tuple[int, torch.Tensor]], zeros: torch.Tensor) -> torch.Tensor:
    """`zeros` plus each copy from its column on. Those that do not overlap are joined in one operation."""
    result = None
    waiting = sorted(copies, key=lambda copy: copy[0])
    while result is None or waiting:
        parts, end, overlapping = [], 0, []
        for column, pooled in waiting:
            if column < end:
                overlapping.append((column, pooled))
            else:
                parts += [zeros[:, end:column], pooled]
                end = column + pooled.shape[1]
        joined = torch.cat([*parts, zeros[:, end:]], dim=1)
        result, waiting = joined if result is None else result + joined, overlapping
    return result
