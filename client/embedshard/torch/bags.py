"""Bags whose ids are tensors, and their pooling with torch on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from embedshard.arrays import Ids, as_ids
from embedshard.errors import DimensionMismatch, InvalidArgument
from embedshard.features.bags import Bags, _bounds, as_bags
from embedshard.torch.remote import CPU
from embedshard.torch.staging import download, upload


def id_tensor(ids: Any, what: str = "ids") -> torch.Tensor:
    """int64 ids, on the device where they are. uint64 is reinterpreted."""
    if not isinstance(ids, torch.Tensor):
        return torch.tensor(as_ids(ids, what), device="cpu")
    if ids.is_nested or ids.layout != torch.strided:
        raise InvalidArgument(f"{what} must be a dense tensor; give ragged bags as flat ids with offsets")
    if ids.dtype is torch.int64:
        return ids
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
        raise InvalidArgument(
            f"{what} must be integers, not {ids.dtype}, which may have rounded them; load them as torch.int64"
        )
    return ids.view(torch.int64) if ids.dtype is torch.uint64 else ids.long()


class TensorBags(NamedTuple):
    """A batch of bags as `nn.EmbeddingBag` takes them, on any device: flat ids with offsets, or else 2-D ids.

    `weights` have the shape of `ids` and may need a gradient. Every `padding_idx` is left out.
    """

    ids: torch.Tensor
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    padding_idx: int | None = None
    include_last_offset: bool = False


def with_ids_on_host(features: Sequence[Any]) -> list[Any]:
    """The features with their ids and offsets on the host, from one wait for the GPU. Weights stay where they are."""
    parts = download([part for x in features for part in (x[:2] if isinstance(x, TensorBags) else (x, None))])
    return [
        TensorBags(ids, offsets, *feature[2:]) if isinstance(feature, TensorBags) else ids
        for feature, ids, offsets in zip(features, parts[::2], parts[1::2], strict=True)
    ]


class FlatBags(NamedTuple):
    """Checked bags without padding. `bounds` has each one's start, and then `len(ids)`.

    `ids` and `bounds` are on the host, and `weights` on the device where the bags will be pooled.
    """

    ids: torch.Tensor
    bounds: torch.Tensor
    weights: torch.Tensor | None

    @classmethod
    def of(cls, feature: Any, device: torch.device) -> FlatBags:
        """From `TensorBags`, a tensor of ids, or anything else that a layout takes, after `with_ids_on_host`."""
        if isinstance(feature, torch.Tensor):
            feature = TensorBags(feature)
        if not isinstance(feature, TensorBags):
            bags = as_bags(feature)
            ids, bounds, weights = (x if x is None else torch.tensor(x, device="cpu") for x in bags._parts())
            return cls(ids, bounds, None if weights is None else upload(weights, device))
        ids, weights = id_tensor(feature.ids), feature.weights
        if weights is not None:
            if not isinstance(weights, torch.Tensor):
                weights = torch.as_tensor(weights, device="cpu")
            if weights.shape != ids.shape:
                raise DimensionMismatch(
                    f"weights have shape {tuple(weights.shape)}; expected {tuple(ids.shape)}, one for each id"
                )
            weights = upload(weights, device).flatten()
        ids, bounds = ids.flatten(), _checked_bounds(ids, feature)
        if feature.padding_idx is None:
            return cls(ids, bounds, weights)
        kept = ids != feature.padding_idx
        bounds = functional.pad(kept.cumsum(0), (1, 0))[bounds]
        if weights is not None:  # a mask would wait for the GPU
            weights = weights.index_select(0, upload(kept.nonzero()[:, 0], device))
        return cls(ids[kept], bounds, weights)

    def on_host(self) -> Bags:
        return Bags(self.ids.numpy(), self.bounds.numpy(), self.weights, include_last_offset=True)


def unpadded_ids(feature: Any) -> Ids:
    """The flat ids of anything that `FlatBags.of` takes."""
    if isinstance(feature, TensorBags):
        feature = feature._replace(weights=None)
    return FlatBags.of(feature, CPU).ids.numpy()


def pool(
    rows: torch.Tensor, positions: torch.Tensor, bounds: torch.Tensor, weights: torch.Tensor | None, mode: str
) -> torch.Tensor:
    """`(batch, width)` for flat bags whose id `i` has row `positions[i]`. Backward merges into `rows` by sorting."""
    offsets = bounds[:-1]
    if not len(positions):  # zeros that still lead back to the rows and the weights
        nothing = rows[:0].sum(0) + (0 if weights is None else weights.sum().to(rows.dtype))
        return nothing.repeat(len(offsets), 1)
    if weights is None and mode != "sqrtn":
        return functional.embedding_bag(positions, rows, offsets, mode=mode)
    weights = rows.new_ones(len(positions)) if weights is None else weights.to(rows.dtype)
    sums = functional.embedding_bag(positions, rows, offsets, mode="sum", per_sample_weights=weights)
    if mode == "sum":
        return sums
    terms, each = (
        weights if mode == "mean" else weights.square(),
        torch.arange(len(weights), device=rows.device),
    )
    totals = functional.embedding_bag(each, terms[:, None], offsets, mode="sum")
    empty = totals == 0
    totals = totals.masked_fill(empty, 1)
    return (sums / (totals if mode == "mean" else totals.sqrt())).masked_fill(empty, 0)


def _checked_bounds(ids: torch.Tensor, bags: TensorBags) -> torch.Tensor:
    if ids.ndim not in ((1, 2) if bags.offsets is None else (1,)):
        raise DimensionMismatch(
            f"ids have shape {tuple(ids.shape)}; pass flat ids with offsets, or (batch, position) ids without"
        )
    if bags.offsets is None:
        return torch.arange(len(ids) + 1, device="cpu") * (ids.shape[1] if ids.ndim == 2 else 1)
    offsets = as_ids(id_tensor(bags.offsets, "offsets"), "offsets")
    return torch.from_numpy(_bounds(offsets, len(ids), bags.include_last_offset))


def trains_weights(feature: Any) -> bool:
    """Whether it has weights that need a gradient, which only pooling with torch gives."""
    weights = feature.weights if isinstance(feature, TensorBags) else None
    return isinstance(weights, torch.Tensor) and weights.requires_grad and torch.is_grad_enabled()
