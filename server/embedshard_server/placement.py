"""From the operator's options to one configuration per shard."""

import os
import re
import uuid
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from embedshard.checkpoints.place import Place
from embedshard.errors import Error, InvalidArgument
from embedshard_server import ulimits
from embedshard_server.config import CHECKPOINT_DIR, MAX_SHARDS, ShardConfig, check_shard_count
from embedshard_server.devices.memory_plan import memory_of_others
from embedshard_server.durability import tmpfs
from embedshard_server.durability.folder import DataFolder
from embedshard_server.gpu_probe import find_gpus
from embedshard_server.machines import Machines
from embedshard_server.security import Security
from embedshard_server.sizes import parse_size

_MAX_PORT = 65535
_WITHOUT_THE_GPU = 'run on the CPU with --devices cpu (in Python, devices="cpu")'


def place_shards(
    *,
    shards: int | None = None,
    devices: str | Sequence[str] = "auto",
    host: str = "127.0.0.1",
    port: int = 0,
    memory_budget: int | str | None = None,
    optimizers: Sequence[str | os.PathLike[str]] = (),
    data: DataFolder | None = None,
    checkpoint_dir: str | os.PathLike[str] = CHECKPOINT_DIR,
    log_limit: int | str | None = None,
    security: Security | None = None,
    machines: Machines | None = None,
    metrics_port: int | None = None,
    log_format: str | None = None,
) -> list[ShardConfig]:
    """Deal this machine's shards out to the devices in turn, on consecutive ports (with port 0, on any free ones)."""
    if shortage := ulimits.shortage():
        raise InvalidArgument(shortage)
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    security, machines = security or Security(), machines or Machines()
    if log_format not in (None, "text", "json"):
        raise InvalidArgument(f"the log format is text or json, not {log_format!r}")
    tls = security.tls_fields(host)
    budget = None if memory_budget is None else parse_size(memory_budget)
    placed = _device_of_each_shard(
        devices, data.shards if shards is None and data and data.is_bound else shards
    )
    if not 0 <= port <= _MAX_PORT + 1 - len(placed):
        raise InvalidArgument(
            f"port {port} is out of range: shards take consecutive ports, so with {len(placed)} of them "
            f"the first must be from 1 to {_MAX_PORT + 1 - len(placed)}, or 0 for any free ports"
        )
    machines.check(host, port, len(placed))
    modules = [optimizers] if isinstance(optimizers, str | os.PathLike) else optimizers
    checkpoints = _checkpoint_location(checkpoint_dir)
    limit = None if log_limit is None else parse_size(log_limit)
    tokens = security.token_fields(host, data.path if data else None, alone=machines.count == 1)
    if data:
        data.use(len(placed), machines.rank, machines.count)
    others = memory_of_others(tmpfs.Folders(data.path if data else None, checkpoints).used())
    first = machines.rank * len(placed)
    cluster_id = data.cluster_id if data else uuid.uuid4().hex
    return [
        ShardConfig(
            cluster_id=cluster_id,
            index=first + index,
            shards=machines.count * len(placed),
            host=host,
            port=port + index if port else 0,
            device=device,
            shards_on_device=placed.count(device),
            memory_budget=budget,
            memory_of_others=others,
            optimizer_modules=tuple(os.fspath(module) for module in modules),
            data_dir=str(data.shard_path(first + index)) if data else None,
            checkpoint_dir=checkpoints,
            log_limit=limit,
            peers=machines.peers if machines.count > 1 else (),
            metrics_port=metrics_port,
            log_format=log_format,
            **tokens,
            **tls,
        )
        for index, device in enumerate(placed)
    ]


def _checkpoint_location(checkpoint_dir: str | os.PathLike[str]) -> str:
    """A file in the way would otherwise show only at the first save, which may be hours later."""
    place = Place(checkpoint_dir)
    for path in (Path(place.root), *Path(place.root).parents) if place.local else ():
        if os.path.isfile(path):
            raise InvalidArgument(
                f"{path} is a file, so it cannot hold checkpoints; choose another --checkpoint-dir"
            )
    return place.location


def _device_of_each_shard(devices: str | Sequence[str], shards: int | None) -> list[str]:
    if shards is not None:
        check_shard_count(shards)
    names = _visible_devices()[:shards] if devices == "auto" else _parse_devices(devices)
    count = shards or len(names)
    if count < len(names):
        raise InvalidArgument(
            f"{len(names)} devices ({','.join(names)}) need at least {len(names)} shards, not {count}; "
            "name fewer devices or start more shards"
        )
    if count > MAX_SHARDS:
        raise InvalidArgument(f"cannot start a shard on each of {count} devices; name at most {MAX_SHARDS}")
    return [names[index % len(names)] for index in range(count)]


def _parse_devices(devices: str | Sequence[str]) -> list[str]:
    names = [str(name).strip() for name in (devices.split(",") if isinstance(devices, str) else devices)]
    if not names or not all(re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", name) for name in names):
        raise InvalidArgument(
            f"{devices!r} does not name devices; use auto, cpu, or a list of GPUs such as cuda:0,cuda:1"
        )
    return ["cuda:0" if name == "cuda" else name for name in names]


def _visible_devices() -> list[str]:
    def unusable(cause: str, fix: str) -> Error:
        return Error(f"this machine has an NVIDIA GPU, but {cause}; {fix}, or {_WITHOUT_THE_GPU}")

    try:
        gpus = find_gpus()
    except OSError as error:
        raise unusable(str(error), "repair the driver until nvidia-smi works") from None
    if not gpus.visible:
        return ["cpu"]
    if not gpus.extra:
        raise unusable(
            f"its driver supports only CUDA {gpus.cuda}", "update the driver to one for CUDA 12 or later"
        )
    if not find_spec("cupy"):
        raise unusable(
            "CuPy is not installed", f"install embedshard's extra with `pip install '.[{gpus.extra}]'`"
        )
    return [f"cuda:{index}" for index in range(gpus.visible)]
