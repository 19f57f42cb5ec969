"""What every layer with remote tables shares: handles, devices and dtypes, and `state_dict`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import torch

from embedshard.errors import InvalidArgument, InvalidState
from embedshard.hashing import hash_ids
from embedshard.table import Table
from embedshard.torch.handle import Handle
from embedshard.torch.prefetching import Source

CPU = torch.device("cpu")


def is_host(device: torch.device) -> bool:
    """On the host the client's compiled code expands and merges rows. Elsewhere torch does."""
    return device.type == "cpu"


class NoLocalRows(InvalidArgument, AttributeError):
    """A remote layer was asked for its `weight`."""


class RemoteModule(torch.nn.Module):
    """Has a parameter for each table: `handle` if there is one, else `handle_0`, `handle_1`, ..."""

    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__()
        self._handles = [Handle(table) for table in tables]
        self._source = Source(tables)
        self._keys = ["handle"] if len(tables) == 1 else [f"handle_{i}" for i in range(len(tables))]
        self._dtype = torch.float64 if any(t.spec.dtype == "float64" for t in tables) else torch.float32
        for index, handle in enumerate(self._handles):
            self._use(index, handle)

    def _use(self, index: int, handle: Handle) -> None:
        self._handles[index] = handle
        self.register_parameter(self._keys[index], handle.parameter)

    def _device_for(self, inputs: Iterable[Any]) -> torch.device:
        """The inputs' if any has left the host, else the layer's."""
        devices = (x.device for x in inputs if isinstance(x, torch.Tensor) and not x.is_cpu)
        return next(devices, self._handles[0].parameter.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and the like set the outputs' device and dtype. Handles move, but stay float32."""
        like = fn(torch.empty(0, dtype=self._dtype, device=self._handles[0].parameter.device))
        self._dtype = like.dtype
        for parameter in self._parameters.values():
            grad, parameter.grad = parameter.grad, None
            parameter.data = parameter.data.to(like.device)
            parameter.grad = None if grad is None else grad.to(like.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for key, handle in zip(self._keys, self._handles, strict=True):
            destination[prefix + key] = torch.tensor(_state_of(handle.table))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + key for key in self._keys]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        for key, handle in zip(keys, self._handles, strict=True):
            if key in state_dict:
                _check_state(handle.table, key, state_dict[key].tolist())
            else:
                missing_keys.append(key)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise NoLocalRows(
                "a remote layer has no weight, since its rows are on the server; read them with "
                "table.lookup(ids), and set them with create_table's initializer or table.assign(ids, values)"
            )
        return super().__getattr__(name)

    def __getstate__(self) -> NoReturn:
        raise InvalidArgument(
            f"{type(self).__name__} cannot be copied or pickled, since its rows are on the server; to share "
            "them, make another layer on the same table, and to save them use state_dict() and client.checkpoint"
        )


def remote_modules(model: torch.nn.Module) -> list[RemoteModule]:
    return [module for module in model.modules() if isinstance(module, RemoteModule)]


def _state_of(table: Table) -> list[int]:
    """An identity that survives checkpoints and resharding, and the step."""
    spec = table.spec
    return [int(hash_ids([f"{spec.name}\n{spec.width}\n{spec.seed}"])[0]), table.step]


def _check_state(table: Table, key: str, saved: Any) -> None:
    identity, step = _state_of(table)
    anyway = f"to load the rest anyway, delete {key!r} from it and pass strict=False"
    if not isinstance(saved, list) or len(saved) != 2 or saved[0] != identity:
        raise InvalidState(
            f"the state_dict was saved with another table than {table.name!r} (its name, width or seed differs); "
            f"build the model on the tables that it was saved with, or {anyway}"
        )
    if saved[1] != step and not table._connection.read_only:
        # A reader follows the trainers, and cannot restore.
        raise InvalidState(
            f"the state_dict was saved when table {table.name!r} was at step {saved[1]}, but it is at step {step}; "
            f"first call client.restore with the checkpoint that was saved with it, or {anyway}"
        )
