"""Lookups as autograd functions. Each takes the parameters of its tables' handles, and hands them merged rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from embedshard.arrays import Ids, Values, address_of, as_values
from embedshard.features.layout import OutputLayout
from embedshard.features.pooling import group_and_locate
from embedshard.recycling import recycled
from embedshard.sparse.grouping import Offsets, group
from embedshard.sparse.merging import merge
from embedshard.torch.bags import FlatBags, pool
from embedshard.torch.handle import tracked
from embedshard.torch.remote import RemoteModule
from embedshard.torch.rows import Rows
from embedshard.torch.staging import download, is_gpu, upload, upload_rows


def expanded_rows(layer: RemoteModule, ids: Ids) -> torch.Tensor:
    """On the host: a row for each id, copied straight from the shards' messages."""
    return _Expanded.apply(layer, ids, *tracked(layer._handles))


def pooled_rows(layer: RemoteModule, layout: OutputLayout, features: Mapping[str, Any]) -> Any:
    """On the host: the outputs of a layout that has the layer's tables, in their order."""
    return _Pooled.apply(layer, layout, features, *tracked(layer._handles))


def expanded_with_torch(
    layer: RemoteModule, ids: Ids, padding_idx: int | None, device: torch.device
) -> torch.Tensor:
    """On any device: a row for each id, and zeros for `padding_idx`."""
    kept = ... if padding_idx is None else ids.ravel() != padding_idx
    (rows,), found = _unique_rows(layer, [ids.ravel()[kept]], device)
    padding = None
    if padding_idx is not None:  # it gets a last row of its own
        padding, rows = len(rows), functional.pad(rows, (0, 0, 0, 1))
        found, unpadded = np.full(ids.size, padding), found
        found[kept] = unpadded
    return functional.embedding(upload(torch.from_numpy(found), device).view(ids.shape), rows, padding)


def pooled_with_torch(
    layer: RemoteModule, by_table: Sequence[Sequence[tuple[FlatBags, str]]], device: torch.device
) -> list[torch.Tensor]:
    """On any device: the pooled rows of each table's features, which are pairs of bags and a mode."""
    ids = [np.concatenate([bags.ids.numpy() for bags, _ in own]) for own in by_table]
    found, positions = _unique_rows(layer, ids, device)
    features = [(rows, *feature) for rows, own in zip(found, by_table, strict=True) for feature in own]
    bounds = [bags.bounds for _, bags, _ in features]
    sizes = [len(bags.ids) for _, bags, _ in features] + list(map(len, bounds))
    parts = upload(torch.cat([torch.from_numpy(positions), *bounds]), device).split(sizes)
    return [
        pool(rows, parts[index], parts[len(features) + index], bags.weights, mode)
        for index, (rows, bags, mode) in enumerate(features)
    ]


def prefetch_unique(layer: RemoteModule, ids: Sequence[Ids], device: torch.device) -> None:
    """For any of these but `expanded_rows`, from each table's flat ids."""
    layer._source.prefetch([group(own).ids for own in ids], pinned=is_gpu(device))


def _unique_rows(layer: RemoteModule, ids: Sequence[Ids], device: torch.device) -> tuple[Any, Offsets]:
    """Each table's rows for its distinct ids, from one round trip, and each id's position among its table's rows.

    The host finds the duplicates: `torch.unique` would wait for the GPU once for each table, to learn its size.
    """
    unique, _, _, bounds, positions = group_and_locate(np.concatenate(ids), np.cumsum([0, *map(len, ids)]))
    return _Unique.apply(layer, np.split(unique, bounds[1:-1]), device, *tracked(layer._handles)), positions


def _on_host(gradient: torch.Tensor, real: np.dtype[Any]) -> Values:
    return as_values(gradient.numpy(force=True), real, "the gradient")


class _Expanded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: RemoteModule, ids: Ids, _parameter: torch.Tensor | None) -> torch.Tensor:
        (name,) = layer._source.names
        batch = layer._source.lookup({name: ids})
        (ctx.handle,), (ctx.route,) = layer._handles, batch._routes
        return torch.from_numpy(batch[name])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        route = ctx.route
        given = _on_host(gradient, route.bundle.real)
        rows = recycled((len(route.ids), route.bundle.width), given.dtype)
        merge(np.array([address_of(given)]), route.starts, route.order, route.bounds, rows, False, np.inf)
        return None, None, ctx.handle.receive(Rows.of(route.bundle.tables[0], route.ids, rows))


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: RemoteModule,
        layout: OutputLayout,
        features: Mapping[str, Any],
        *_parameters: Any,
    ) -> tuple[torch.Tensor, ...]:
        batch = layout.lookup(layer._source, features)  # type: ignore[arg-type]
        ctx.set_materialize_grads(False)
        # Not the batch, which would keep the outputs' memory until backward.
        ctx.handles, ctx.layout, ctx.pooling = layer._handles, layout, batch._pooling
        ctx.shapes, ctx.real, ctx.tables = batch._shapes, batch._real, batch._batch._as_read()
        return tuple(map(torch.from_numpy, batch))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        layout = ctx.layout
        arrays = [
            np.zeros(shape, ctx.real) if gradient is None else _on_host(gradient, ctx.real)
            for gradient, shape in zip(gradients, ctx.shapes, strict=True)
        ]
        merged = ctx.pooling.backward(layout._plan, arrays, layout._widths)
        reached = set(layout._tables)
        if any(gradient is None for gradient in gradients):
            reached = {
                feature.table
                for feature in layout.features.values()
                if any(gradients[at.tensor_index] is not None for at in feature.locations)
            }
        parts = zip(ctx.handles, ctx.needs_input_grad[3:], ctx.pooling.ids, merged, strict=True)
        return (None,) * 3 + tuple(
            handle.receive(Rows.of(ctx.tables[handle.table.name], ids, rows))
            if needed and handle.table.name in reached
            else None
            for handle, needed, ids, rows in parts
        )


class _Unique(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: RemoteModule, ids: Sequence[Ids], device: torch.device, *parameters: Any
    ) -> tuple[torch.Tensor, ...]:
        names = layer._source.names
        ctx.handles, ctx.ids = layer._handles, ids
        ctx.set_materialize_grads(False)
        batch = layer._source.lookup(dict(zip(names, ids, strict=True)), pinned=is_gpu(device))
        ctx.tables = batch._as_read()
        rows = tuple(upload_rows(batch[name], device) for name in names)
        ctx.mark_non_differentiable(*(x for x, given in zip(rows, parameters, strict=True) if given is None))
        return rows

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        # Rows can stay on a GPU only if their handle, which needs their norm now, is there too.
        stay = [
            gradient is not None and is_gpu(gradient.device) and gradient.device == handle.parameter.device
            for handle, gradient in zip(ctx.handles, gradients, strict=True)
        ]
        copies = download([None if stays else x for stays, x in zip(stay, gradients, strict=True)])
        results: list[torch.Tensor | None] = [None] * 3
        for handle, ids, gradient, copy in zip(ctx.handles, ctx.ids, gradients, copies, strict=True):
            if gradient is None:
                results.append(None)
                continue
            values = (
                gradient.detach().contiguous() if copy is None else _on_host(copy, handle.table.spec.real)
            )
            results.append(handle.receive(Rows.of(ctx.tables[handle.table.name], ids, values)))
        return tuple(results)
