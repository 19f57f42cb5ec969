"""The small parameter that stands for a table among a model's parameters.

Backward keeps the rows' gradient aside and makes the parameter's gradient `[norm of the rows, PROBE]`. Clipping
and loss scaling see the right norm, and whatever rescales or clears the gradient does so to the probe too,
which tells what to do to the rows.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from embedshard.errors import InvalidArgument, InvalidState
from embedshard.table import Table
from embedshard.torch.rows import Rows, total
from embedshard.torch.staging import download, upload

PROBE = 2.0**-30  # adds nothing to a norm, and can still shrink by 2**-96 in float32
_MOST_MISSED_STEPS = 20
_CLEARED = (0.0, 0.0)

Reading = Sequence[float]  # the two elements of a handle's gradient, on the host

_other_steps = 0  # taken by optimizers that push nothing


def is_handle(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "embedshard_table")


def after_backward(callback: Any) -> None:
    """During a backward pass: call this when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def weak_hook(method: Callable[[], Any]) -> Callable[[Any], Any]:
    """A hook that calls `method`, but does not keep its object, and so the client, alive."""
    reference = weakref.WeakMethod(method)
    return lambda _: None if (alive := reference()) is None else alive()


current_pass = torch._C._current_graph_task_id


class Handle:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.parameter = torch.nn.Parameter(torch.zeros(2, dtype=torch.float32))
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.stepped = False
        self._rows: Rows | None = None
        # The norm that was put into the parameter's gradient; a tensor until it is read.
        self._shown: Any = None
        self._read_ahead: tuple[int, Reading] | None = None  # by another handle, during that backward pass
        self._arrived: dict[int, list[Rows]] = {}  # by backward pass
        self._incoming: tuple[Rows | None, Rows] | None = None
        self._missed, self._passed_over, self._other_steps = 0, False, _other_steps
        self.parameter.register_hook(weak_hook(self._gather))
        self.parameter.register_post_accumulate_grad_hook(weak_hook(self._keep))
        self.parameter.requires_grad_(table.spec.optimizer is not None)
        self.parameter.embedshard_table = table.name

    @property
    def trainable(self) -> bool:
        return self.parameter.requires_grad and self.table.spec.optimizer is not None

    def receive(self, rows: Rows) -> torch.Tensor:
        """During backward: note one lookup's gradient, and return a stand-in for autograd to pass on."""
        key = current_pass()
        if key not in self._arrived:
            after_backward(functools.partial(self._end_pass, key))
        self._arrived.setdefault(key, []).append(rows)
        return self.parameter.new_zeros(2)

    def gradient(self, reading: Reading) -> Rows | None:
        """The rows as the parameter's gradient, from `read`, has them: rescaled, or None if it was cleared."""
        norm, probe = reading
        if norm == 0 and probe == 0:
            self.discard()
            return None
        if self._shown is None:
            raise InvalidState(
                f"table {self.table.name!r}: its parameter's gradient was set by hand, which carries no rows; "
                "call loss.backward() instead of assigning what torch.autograd.grad returns"
            )
        factor = probe / PROBE
        if math.isfinite(norm) and not math.isclose(norm, self._shown * factor, rel_tol=1e-4, abs_tol=1e-30):
            raise InvalidState(
                f"table {self.table.name!r}: its gradient was changed other than by scaling, as by "
                "clip_grad_value_, which cannot reach its rows; apply that to the dense parameters only, and "
                "have the server clip, as in optimizer=es.Adagrad(lr=0.05, clip_value=1.0)"
            )
        return None if self._rows is None else self._rows.scaled(factor)

    def show(self, rows: Rows | None, norm: float | torch.Tensor) -> None:
        """Make `rows` the gradient, with `norm` as what torch sees of it."""
        self._rows, self._shown, self._read_ahead = rows, norm, None
        self.parameter.grad = self._standing_for(norm)

    def discard(self) -> None:
        self._rows = self._shown = self._incoming = None

    def for_step(self, reading: Reading) -> Rows | None:
        """`gradient`, unless another rank's is not finite. The push checks this rank's, and names the id."""
        rows, self.stepped = self.gradient(reading), True
        if not math.isfinite(self._shown or 0) and (rows is None or math.isfinite(rows.norm)):
            raise InvalidState(
                f"table {self.table.name!r}: another rank's gradient is not finite; skip this step with "
                "zero_grad(), or let a GradScaler do so"
            )
        return rows

    def _standing_for(self, norm: float | torch.Tensor) -> torch.Tensor:
        if isinstance(norm, torch.Tensor):
            pair = functional.pad(norm.float().view(1), (0, 1), value=PROBE)
        else:
            pair = torch.tensor((norm, PROBE), dtype=torch.float32, device="cpu")
        return upload(pair, self.parameter.device)

    def _read_on_host(self) -> Reading | None:
        """None if the gradient or the norm is on a device."""
        grad = self.parameter.grad
        if isinstance(self._shown, torch.Tensor) or not (grad is None or grad.is_cpu):
            return None
        return _CLEARED if grad is None else grad.tolist()

    def _read_in_backward(self) -> Reading:
        """If that means a wait for the GPU, read the optimizer's other handles there too, which will be next."""
        if (reading := self._read_on_host()) is not None:
            return reading
        key, ahead, self._read_ahead = current_pass(), self._read_ahead, None
        if ahead is not None and ahead[0] == key:
            return ahead[1]
        others = [
            handle
            for optimizer in self.optimizers
            for handle in optimizer._all_handles
            if handle is not self and handle.parameter.device == self.parameter.device
        ]
        own, *readings = read([self, *others])
        for handle, reading in zip(others, readings, strict=True):
            handle._read_ahead = key, reading
        return own

    def _gather(self) -> torch.Tensor | None:
        """All of a pass's lookups have arrived. `torch.autograd.grad` gets this far, but not to `_keep`."""
        if not (parts := self._arrived.pop(current_pass(), None)):
            return None
        reading = self._read_in_backward()
        had_finite = self._shown is not None and math.isfinite(self._shown)
        earlier, new = self.gradient(reading), total(parts)
        self._passed_over = had_finite and (earlier is None or self._other_steps != _other_steps)
        self._incoming = earlier, new
        return self._standing_for(new.norm)

    def _keep(self) -> None:
        self._read_ahead = None
        if self._incoming is None:
            return
        (earlier, rows), self._incoming = self._incoming, None
        if earlier is None and self._shown is None:  # autograd has just stored what `_gather` gave
            self._rows, self._shown = rows, rows.norm
        else:
            rows = total([rows] if earlier is None else [earlier, rows])
            self.show(rows, rows.norm)
        if not (self.stepped and self.optimizers):
            self._check_pushed()

    def _end_pass(self, key: int) -> None:
        self._arrived.pop(key, None)
        self._incoming = None

    def _check_pushed(self) -> None:
        frozen = "To keep the table as it is, call requires_grad_(False) on its layer"
        if not self.optimizers:
            raise InvalidState(
                f"table {self.table.name!r} got a gradient, but nothing would push it; before backward, write "
                f"optimizer = embedshard.torch.Optimizer(model, dense=your_optimizer). {frozen}"
            )
        self._missed += self._passed_over
        self._other_steps = _other_steps
        if self._missed >= _MOST_MISSED_STEPS:
            raise InvalidState(
                f"table {self.table.name!r} has had gradients for {self._missed} steps, and none was pushed; "
                f"call step() on the embedshard.torch.Optimizer, which also steps its dense one. {frozen}"
            )


def read(handles: Sequence[Handle], *, values: bool = False) -> list[Reading]:
    """Each handle's reading, from one wait for the GPU. Norms come to the host too, and with `values` the rows."""
    # On the CPU nothing needs copying. Rows whose norm has been read may still be on a GPU.
    at_hand: list[Any] = [handle._read_on_host() for handle in handles]
    if None not in at_hand and not any(x._rows and isinstance(x._rows.values, torch.Tensor) for x in handles):
        return at_hand
    wanted: list[Any] = []
    for handle in handles:
        rows = handle._rows
        wanted += handle.parameter.grad, handle._shown, rows.values if rows is not None and values else None
    fetched, readings = download(wanted), []
    for index, handle in enumerate(handles):
        (grad, norm, copy), rows = fetched[3 * index : 3 * index + 3], handle._rows
        if rows is not None and isinstance(norm, torch.Tensor):  # then it is the rows' own
            handle._shown = norm.item()
            handle._rows = rows = rows._replace(norm=handle._shown)
        if rows is not None and isinstance(copy, torch.Tensor):
            handle._rows = rows._replace(values=copy.numpy())
        readings.append(_CLEARED if grad is None else grad.tolist())
    return readings


def gradients(handles: Sequence[Handle], *, values: bool = False) -> list[Rows | None]:
    """`Handle.gradient` of each, after one `read`."""
    return list(map(Handle.gradient, handles, read(handles, values=values)))


def _before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimizer that shares a handle could clear it too soon, or have a `GradScaler` unscale it twice."""
    global _other_steps
    # Every optimizer in the process comes here, and a compiled step must not get a graph break for it.
    if torch.compiler.is_compiling() or hasattr(optimizer, "_handles"):
        return
    _other_steps += 1
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if is_handle(parameter) and parameter.grad is not None:
            kind = type(optimizer).__name__
            raise InvalidArgument(
                f"{kind} holds the parameter of table {parameter.embedshard_table!r}, and cannot train its "
                f"rows; write optimizer = embedshard.torch.Optimizer(model, dense={kind}(model.parameters(), ...))"
            )


register_optimizer_step_pre_hook(_before_any_step)


def tracked(handles: Sequence[Handle]) -> list[torch.Tensor | None]:
    """Each one's parameter, or None if it needs no gradient now."""
    return [handle.parameter if handle.trainable else None for handle in handles]
