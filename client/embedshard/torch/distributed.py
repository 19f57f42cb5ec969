"""Tables under `DistributedDataParallel`: the shards merge the rows, and the ranks agree on their norms.

Handles stay out of DDP's buckets, so that neither an unused table nor a compression hook can upset it.
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from embedshard.errors import InvalidArgument
from embedshard.torch.handle import Handle, after_backward, current_pass, gradients, is_handle, weak_hook
from embedshard.torch.remote import remote_modules
from embedshard.torch.rows import Rows, squares
from embedshard.torch.staging import download, upload

_wrappers: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def _on_wrapping(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    """Called whenever a module gets a child, and so before a new DDP chooses the parameters to reduce."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or module is None:
        return
    if not (layers := remote_modules(module)):
        return
    _check_groups((handle for layer in layers for handle in layer._handles), parent)
    for path, parameter in module.named_parameters(remove_duplicate=False):
        if is_handle(parameter):
            parent.parameters_to_ignore.update((path, f".{path}"))  # DDP spells the root's in both ways
    if not any(x.requires_grad and not is_handle(x) for x in module.parameters()):
        # DDP refuses to have nothing to reduce, but does not mind if none of it is ever used.
        layers[0].register_parameter(
            "unused", torch.nn.Parameter(layers[0]._handles[0].parameter.new_zeros(1))
        )
    for layer in layers:
        _wrappers[layer] = weakref.ref(parent)


register_module_module_registration_hook(_on_wrapping)


def _check_groups(handles: Iterable[Handle], wrapper: DistributedDataParallel) -> None:
    size = distributed.get_world_size(wrapper.process_group)
    for handle in handles:
        group = handle.table.client.group
        if handle.trainable and (group is None or group.size != size):
            has = "no group" if group is None else f"a group of {group.size}"
            raise InvalidArgument(
                f"table {handle.table.name!r} is trained under DistributedDataParallel of size {size}, but its "
                f"client has {has}; write es.connect(address, group=es.Group.from_torch())"
            )


class Ranks:
    """The other workers that train a model's `handles`, which every rank lists in the same order."""

    def __init__(self, model: torch.nn.Module, handles: Sequence[Handle]) -> None:
        self._handles = handles
        self._layers = remote_modules(model)
        self._inner = next((x for x in model.modules() if isinstance(x, DistributedDataParallel)), None)
        if self._inner is not None:
            _check_groups(handles, self._inner)
        groups = [handle.table.client.group for handle in handles]
        self._shares = [1 / x.size if x is not None and x.reduce == "mean" else 1.0 for x in groups]
        self.size = max((group.size for group in groups if group is not None), default=1)
        self._passes: set[int] = set()  # under way; a reentrant checkpoint runs one inside another
        self.agreed = False  # on the norms of this step
        if self.size > 1:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    hook = parameter.register_post_accumulate_grad_hook(weak_hook(self._notice))
                    weakref.finalize(self, hook.remove)

    def before_step(self) -> None:
        """A rank that ran no backward pass still owes the others its part."""
        if (wrapper := self._wrapper()) is not None:
            _check_groups(self._handles, wrapper)  # a table may have been frozen when it was wrapped
        if self.size > 1 and not self.agreed:
            self._agree()
        self.agreed = False

    def show_exact_norms(self) -> None:
        """Collective: give each handle the norm of the gradient that the shards will apply."""
        if self.size == 1:
            return
        wrapper = self._wrapper()
        workers = None if wrapper is None else wrapper.process_group
        if not distributed.is_initialized() or distributed.get_world_size(workers) != self.size:
            raise InvalidArgument(
                f"the norm over a group of {self.size} is found with torch.distributed; first call "
                "torch.distributed.init_process_group with the same workers"
            )
        if not self.agreed:
            self._agree()
        own = gradients(self._handles, values=True)
        ids: list[Any] = [None] * self.size
        distributed.all_gather_object(ids, [None if rows is None else rows.ids for rows in own], workers)
        used = [k for k in range(len(own)) if any(theirs[k] is not None for theirs in ids)]
        parts = [
            _summands(own[k], [x[k] for x in ids if x[k] is not None], self._handles[k].table.spec.width)
            for k in used
        ]
        if not parts:
            return
        sums = self._summed(np.concatenate(parts), workers)
        for k, part in zip(
            used, np.split(sums, np.cumsum([len(x) for x in parts[:-1]], dtype=int)), strict=True
        ):
            self._handles[k].show(own[k], math.sqrt(part[0] + squares(part[None, 1:])) * self._shares[k])

    def _wrapper(self) -> DistributedDataParallel | None:
        outer = (_wrappers[layer]() for layer in self._layers if layer in _wrappers)
        return next((wrapper for wrapper in outer if wrapper is not None), self._inner)

    def _notice(self) -> None:
        if (key := current_pass()) not in self._passes:
            self._passes.add(key)
            after_backward(lambda: self._passes.remove(key))
            after_backward(self._agree)

    def _agree(self) -> None:
        """When DDP reduces, give each handle the ranks' mean norm, which is at least the norm of their mean."""
        wrapper = self._wrapper()
        if wrapper is None or not wrapper.require_backward_grad_sync:
            return
        own = gradients(self._handles)
        mine = np.array([(0.0, 0.0) if rows is None else (1.0, rows.norm) for rows in own])
        sums = self._summed(mine, wrapper.process_group).tolist()
        for handle, rows, share, (users, norm) in zip(self._handles, own, self._shares, sums, strict=True):
            if users:
                handle.show(rows, norm * share)
        self.agreed = True

    def _summed(self, numbers: Any, workers: Any) -> Any:
        tensor = upload(torch.from_numpy(numbers), self._handles[0].parameter.device)
        distributed.all_reduce(tensor, group=workers)
        return download([tensor])[0].numpy()


def _summands(rows: Rows | None, ids_by_rank: list[Any], width: int) -> Any:
    """The squares of the rows that only this rank has, and then its rows for the ids that several ranks have."""
    ids, counts = np.unique(np.concatenate(ids_by_rank), return_counts=True)
    shared = ids[counts > 1]
    summands = np.zeros(1 + len(shared) * width)
    if rows is not None:
        among = np.isin(rows.ids, shared)
        summands[0] = squares(rows.values[~among])
        summands[1:].reshape(-1, width)[np.searchsorted(shared, rows.ids[among])] = rows.values[among]
    return summands
