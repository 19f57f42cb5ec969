"""The optimizer that pushes a model's embedding gradients, and steps its dense parameters."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from embedshard.client import Client
from embedshard.errors import InvalidArgument, InvalidState
from embedshard.table import Table
from embedshard.torch.distributed import Ranks
from embedshard.torch.handle import Handle, is_handle, read, weak_hook
from embedshard.torch.remote import remote_modules
from embedshard.torch.rows import total
from embedshard.wire.routing import Known


class _TableGroup(dict[str, Any]):
    """A parameter group that refuses settings that a push could not carry."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in ("momentum", "betas", "weight_decay", "eps"):
            raise InvalidArgument(
                f"table {self['table']!r}: only lr can change from step to step, not {key}; give OneCycleLR or "
                "CyclicLR cycle_momentum=False, and change other settings with table.set_optimizer"
            )
        super().__setitem__(key, value)


class _ZeroGrad:
    """A dense optimizer's `zero_grad`, which goes on clearing the handles that were taken out of it."""

    def __init__(self, dense: torch.optim.Optimizer) -> None:
        self._own = weakref.WeakMethod(dense.zero_grad)
        self.taken_out: list[torch.Tensor] = []

    def __call__(self, set_to_none: bool = True) -> None:
        for parameter in self.taken_out:
            parameter.grad = None
        if (own := self._own()) is not None:
            own(set_to_none)


class Optimizer(torch.optim.Optimizer):
    """Trains the tables of `model`'s remote layers, each by its own rule, and with `dense` the other parameters.

    `dense` may be made from all of `model.parameters()`. `param_groups` has its groups, and then one for each
    table, with the table's name as "table" and its learning rate as "lr".
    """

    def __init__(self, model: torch.nn.Module, dense: torch.optim.Optimizer | None = None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidArgument(
                f"Optimizer takes the model itself, not a {type(model).__name__}; write Optimizer(model)"
            )
        if isinstance(dense, Optimizer):  # `optimizer = Optimizer(model, dense=optimizer)`, run a second time
            dense = dense.dense
        if not isinstance(dense, torch.optim.Optimizer | None):
            raise InvalidArgument(
                f"dense must be like torch.optim.Adam(model.parameters()), not a {type(dense).__name__}"
            )
        self._model = model
        self.dense: torch.optim.Optimizer | None = None
        self._handles = _tied_handles(model)
        self._layers = [(layer, list(layer._handles)) for layer in remote_modules(model)]
        self._all_handles = [handle for handles in self._handles.values() for handle in handles]
        self._ranks = Ranks(model, self._all_handles)
        self._table_groups = [
            _TableGroup(
                params=[handle.parameter for handle in handles], table=table.name, lr=_rate(table) or 0.0
            )
            for table, handles in self._handles.items()
        ]
        self.param_groups: list[dict[str, Any]] = []
        super().__init__(self._table_groups, {})
        # With "momentum" here, a scheduler that would cycle it gets as far as the table groups' explanation.
        self.defaults = {"lr": (dense or self).param_groups[0]["lr"], "momentum": None}
        self.dense = dense
        if dense is not None:
            _take_out_handles(dense)
            dense.register_load_state_dict_post_hook(weak_hook(self._link))
        self._link()
        for handle in self._all_handles:
            handle.optimizers.add(self)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push every table's gradient, as one step for each client, and then step `dense`.

        It does not wait for the shards. In a group, every worker must call it, with gradients or without.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if any(layer._handles != handles for layer, handles in self._layers):
            raise InvalidState(
                "a later Optimizer tied this one's layers to others on their table, so it no longer gets their "
                "gradients; step the later one, or create this one after it"
            )
        self._ranks.before_step()
        readings = dict(zip(self._all_handles, read(self._all_handles, values=True), strict=True))
        pushes: dict[Client, tuple[list[Known], dict[str, Any], dict[str, float]]] = {}
        for (table, handles), group in zip(self._handles.items(), self._table_groups, strict=True):
            tables, gradients, rates = pushes.setdefault(table.client, ([], {}, {}))
            if parts := [
                rows for handle in handles if (rows := handle.for_step(readings[handle])) is not None
            ]:
                summed = total(parts)
                tables.append(summed.table)
                gradients[table.name] = summed.ids, summed.values
                if group["lr"] or _rate(table) is not None:
                    rates[table.name] = float(group["lr"])
        for client, push in pushes.items():
            client._push(*push)
        if self.dense is not None:
            self.dense.step()
        return loss

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients of the tables, and of `dense`'s parameters."""
        self._ranks.agreed = False
        for handle in self._all_handles:
            handle.parameter.grad = None
            handle.discard()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    @torch.compiler.disable
    def clip_grad_norm_(self, max_norm: float, *, error_if_nonfinite: bool = False) -> torch.Tensor:
        """Clip the whole model's gradient by its exact Euclidean norm over all ranks, and return that norm.

        In a group it is collective: every worker must call it.
        """
        self._ranks.show_exact_norms()
        parameters = self._model.parameters()
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, error_if_nonfinite=error_if_nonfinite)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add dense parameters."""
        if isinstance(param_group, _TableGroup):
            super().add_param_group(param_group)
        elif self.dense is None:
            raise InvalidArgument("dense parameters need their own rule; write Optimizer(model, dense=...)")
        else:
            self.dense.add_param_group(param_group)
            _take_out_handles(self.dense)
            self._link()

    def state_dict(self) -> dict[str, Any]:
        """The state of `dense`, and every group's settings. The tables' own state is in the server's checkpoints."""
        saved = {"state": {}, "param_groups": []} if self.dense is None else self.dense.state_dict()
        tables = [{**group, "params": []} for group in self._table_groups]
        return {**saved, "param_groups": [*saved["param_groups"], *tables]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Put back what `state_dict` gave, for the same tables."""
        tables = [group for group in state_dict["param_groups"] if "table" in group]
        others = [group for group in state_dict["param_groups"] if "table" not in group]
        saved, own = ([group["table"] for group in groups] for groups in (tables, self._table_groups))
        if saved != own or bool(others) != (self.dense is not None):
            raise InvalidState(
                f"the state_dict is for tables {saved} {'with' if others else 'without'} a dense optimizer, and "
                f"this optimizer has tables {own}; build it as it was built when saved"
            )
        if self.dense is not None:
            self.dense.load_state_dict({**state_dict, "param_groups": others})
        for group, settings in zip(self._table_groups, tables, strict=True):
            group.update(settings, params=group["params"])
        self._link()

    def _link(self) -> None:
        """Share the very groups and state of `dense`, so that a scheduler's changes reach it."""
        if self.dense is not None:
            self.param_groups = [*self.dense.param_groups, *self._table_groups]
            self.state = self.dense.state

    def __getstate__(self) -> NoReturn:
        raise InvalidArgument("an embedshard Optimizer cannot be copied or pickled; save its state_dict()")


def _tied_handles(model: torch.nn.Module) -> dict[Table, list[Handle]]:
    """By table. Its layers get one handle, so that its norm is that of their sum, unless only some are frozen."""
    found: dict[Table, dict[bool, Handle]] = {}
    for layer in remote_modules(model):
        for index, handle in enumerate(layer._handles):
            if handle.table.spec.optimizer is not None:
                layer._use(index, found.setdefault(handle.table, {}).setdefault(handle.trainable, handle))
    if not found:
        raise InvalidArgument(
            "the model has no embedshard layer whose table has an optimizer; use embedshard.torch.Embedding on a "
            "table that was created with one, such as optimizer=es.Adagrad(lr=0.05)"
        )
    if len({(table._connection.cluster_id, table.name) for table in found}) < len(found):
        raise InvalidArgument(
            "the model reaches one table through two clients; build its layers from one client"
        )
    return {table: list(handles.values()) for table, handles in found.items()}


def _rate(table: Table) -> float | None:
    """None for a custom optimizer that has no learning rate."""
    optimizer = table.spec.optimizer
    return None if optimizer is None else optimizer.hyperparameters().get("lr")


def _take_out_handles(dense: torch.optim.Optimizer) -> None:
    for group in dense.param_groups:
        kept = [not is_handle(parameter) for parameter in group["params"]]
        for parameter in filter(is_handle, group["params"]):
            dense.state.pop(parameter, None)
            if not isinstance(dense.zero_grad, _ZeroGrad):
                dense.zero_grad = _ZeroGrad(dense)
            dense.zero_grad.taken_out.append(parameter)
        for key in {"params", "param_names"} & group.keys():
            group[key][:] = itertools.compress(group[key], kept)
