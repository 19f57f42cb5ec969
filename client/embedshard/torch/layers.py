"""`nn.Embedding` and `nn.EmbeddingBag`, on a table."""

from typing import Any, ClassVar, Self

import numpy as np
import torch

from embedshard import limits
from embedshard.errors import Conflict, DimensionMismatch, InvalidArgument
from embedshard.features.layout import Feature, OutputLayout
from embedshard.optimizers import optimizer_from
from embedshard.table import Table
from embedshard.torch.bags import FlatBags, TensorBags, id_tensor, trains_weights, unpadded_ids
from embedshard.torch.lookups import (
    expanded_rows,
    expanded_with_torch,
    pooled_rows,
    pooled_with_torch,
    prefetch_unique,
)
from embedshard.torch.remote import RemoteModule, is_host
from embedshard.torch.staging import download

_MODES = ("sum", "mean", "max", "sqrtn")
_ASSIGNED_BYTES = 2**26  # at a time


class _OneTable(RemoteModule):
    _OPTIONS: ClassVar[tuple[str, ...]] = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq")

    def __init__(
        self,
        table: Table,
        *sizes: Any,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if sizes or not isinstance(table, Table):
            raise InvalidArgument(
                f"{type(self).__name__} takes a table and then options by name, not {(table, *sizes)!r:.100}; write "
                f"{type(self).__name__}(client.create_table('users', width=64, optimizer=es.Adagrad(lr=0.05)))"
            )
        if scale_grad_by_freq:
            raise InvalidArgument(
                "scale_grad_by_freq is not supported; leave it out, and use es.Adagrad to damp frequent ids"
            )
        if padding_idx is not None:
            padding_idx = limits.check_integer("padding_idx", padding_idx, -(2**63), 2**63 - 1)
        if max_norm is not None:
            _bound_norm(table, max_norm, norm_type)
        super().__init__([table])
        self.table, self.padding_idx = table, padding_idx
        self.to(device=device, dtype=dtype)

    @property
    def embedding_dim(self) -> int:
        return self.table.spec.width

    @property
    def num_embeddings(self) -> int | None:
        """The table's `rows`: None if any int64 is an id."""
        return self.table.spec.rows

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, table: Table, *, freeze: bool | None = None, **options: Any
    ) -> Self:
        """Assign a local layer's weights, or a 2-D tensor, to ids 0, 1, ... of `table`, and make a layer on it.

        A local layer passes on its options, and whether it is frozen. A tensor is frozen unless `freeze` is
        False, as in torch.
        """
        if isinstance(embeddings, torch.nn.Embedding | torch.nn.EmbeddingBag):
            own = {name: getattr(embeddings, name) for name in cls._OPTIONS if hasattr(embeddings, name)}
            embeddings = embeddings.weight
            options = {**own, "device": embeddings.device, **options}
            freeze = not embeddings.requires_grad if freeze is None else freeze
        if not isinstance(embeddings, torch.Tensor | np.ndarray) or not isinstance(table, Table):
            raise InvalidArgument(
                "from_pretrained takes a local layer or its weights, and then a table; write "
                f"{cls.__name__}.from_pretrained(layer, client.create_table('users', width=64))"
            )
        spec = table.spec
        if embeddings.ndim != 2 or embeddings.shape[1] != spec.width:
            raise DimensionMismatch(
                f"table {spec.name!r} has width {spec.width}, but the weights have shape "
                f"{tuple(embeddings.shape)}; expected (rows, {spec.width})"
            )
        if len(embeddings) - 1 > spec.id_range[1]:
            raise spec.id_error(len(embeddings) - 1)
        if freeze is False and spec.optimizer is None:
            raise InvalidArgument(f"{spec.frozen_error()}, or pass freeze=True")
        layer = cls(table, **options)
        count = max(_ASSIGNED_BYTES // (spec.width * spec.real.itemsize), 1)
        for first in range(0, len(embeddings), count):
            part = embeddings[first : first + count]
            table.assign(np.arange(first, first + len(part)), part)
        return layer.requires_grad_(freeze is False)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, width={self.embedding_dim}{padding}"


class Embedding(_OneTable):
    """`Embedding(table, **options)`: a row for each id, with the options of `nn.Embedding`.

    `padding_idx` is a literal id, which gives zeros. `max_norm` has the server bound each row after its step.
    """

    @torch.compiler.disable
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Rows of shape `input.shape + (width,)`, in one round trip."""
        ids, device = self._ids(input), self._device_for([input])
        if not is_host(device):
            return expanded_with_torch(self, ids.numpy(), self.padding_idx, device).to(self._dtype)
        if self.padding_idx is None:
            return expanded_rows(self, ids.numpy()).to(self._dtype)
        kept = ids != self.padding_idx
        rows = expanded_rows(self, ids[kept].numpy()).to(self._dtype)
        return rows.new_zeros((*ids.shape, rows.shape[1])).masked_scatter_(kept[..., None], rows)

    @torch.compiler.disable
    def prefetch(self, input: torch.Tensor) -> None:
        """Start to fetch the rows for a later `forward` of these ids, whose result is the same without this."""
        ids, device = self._ids(input).numpy(), self._device_for([input])
        if self.padding_idx is not None:
            ids = ids[ids != self.padding_idx]
        if is_host(device):
            self._source.prefetch([ids])
        else:
            prefetch_unique(self, [ids.ravel()], device)

    def _ids(self, input: Any) -> torch.Tensor:
        """Checked, and on the host."""
        ids = id_tensor(input, self.table._ids_noun)
        return ids if ids.is_cpu else download([ids])[0]


class EmbeddingBag(_OneTable):
    """A pooled row for each bag, with the options of `nn.EmbeddingBag` and `Embedding`.

    `mode` may also be "sqrtn", and `per_sample_weights` go with every mode but "max".
    """

    _OPTIONS = (*_OneTable._OPTIONS, "mode", "include_last_offset")

    def __init__(
        self, table: Table, *sizes: Any, mode: str = "mean", include_last_offset: bool = False, **options: Any
    ) -> None:
        if mode not in _MODES:
            raise InvalidArgument(f"mode must be 'sum', 'mean', 'max' or 'sqrtn', not {mode!r}")
        super().__init__(table, *sizes, **options)
        self.mode, self.include_last_offset = mode, include_last_offset
        self._layouts = {x: OutputLayout({"bags": Feature(table, x)}) for x in _MODES if x != "max"}

    @torch.compiler.disable
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A pooled row for each bag, from the arguments that `nn.EmbeddingBag` takes, in one round trip."""
        given, device = self._given(input, offsets, per_sample_weights), self._device_for([input])
        bags = FlatBags.of(given, device)
        if is_host(device) and self.mode != "max" and not trains_weights(given):
            pooled = pooled_rows(self, self._layouts[self.mode], {"bags": bags.on_host()})[0]
        else:
            (pooled,) = pooled_with_torch(self, [[(bags, self.mode)]], device)
        return pooled.to(self._dtype)

    @torch.compiler.disable
    def prefetch(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> None:
        """As `Embedding.prefetch`."""
        ids = unpadded_ids(self._given(input, offsets, per_sample_weights))
        prefetch_unique(self, [ids], self._device_for([input]))

    def _given(self, input: Any, offsets: Any, weights: Any) -> TensorBags:
        ids = id_tensor(input, self.table._ids_noun)
        if offsets is None and ids.ndim == 1:
            raise DimensionMismatch("flat ids need offsets; pass each bag's start, or (batch, position) ids")
        if weights is not None and self.mode == "max":
            raise InvalidArgument("mode 'max' takes no per_sample_weights; use 'sum', 'mean' or 'sqrtn'")
        ids, offsets = download([ids, offsets])
        return TensorBags(ids, offsets, weights, self.padding_idx, self.include_last_offset)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _bound_norm(table: Table, max_norm: float, norm_type: float) -> None:
    optimizer = table.spec.optimizer
    if norm_type != 2:
        raise InvalidArgument(f"the server bounds only Euclidean norms; use norm_type=2, not {norm_type!r}")
    if optimizer is None:
        raise InvalidArgument(f"max_norm acts after a step, and {table.spec.frozen_error()}")
    if optimizer.max_norm is None:
        table.set_optimizer(
            optimizer_from(optimizer.kind, {**optimizer.hyperparameters(), "max_norm": max_norm})
        )
    elif optimizer.max_norm != max_norm:
        raise Conflict(
            f"table {table.name!r} has max_norm={optimizer.max_norm:g}, not {max_norm!r}; leave the layer's out, "
            "or change the table's with set_optimizer"
        )
