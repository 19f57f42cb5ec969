"""Copies between the host and the worker's GPU, through pinned memory.

An upload never waits for the GPU, and a download of any number of tensors waits once. Pinned memory comes from
torch's caching allocator, which does not reuse a block until the copies that were queued from it have run. It
recognises a block by its tensor, so an upload must start from that tensor, and never from `torch.from_numpy` of it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from embedshard.arrays import Values

GPU_TYPES = ("cuda",)  # other devices get plain, blocking copies


def is_gpu(device: torch.device) -> bool:
    return device.type in GPU_TYPES


def download(items: Sequence[Any]) -> Sequence[Any]:
    """`items`, with a host copy in place of each dense tensor that is on a device."""
    away = [
        index
        for index, item in enumerate(items)
        if isinstance(item, torch.Tensor)
        and not (item.is_cpu or item.is_nested)
        and item.layout == torch.strided
    ]
    if not away:
        return items
    copies = list(items)
    for index in away:  # torch pins the result of a non-blocking copy
        tensor = items[index].detach().contiguous()
        copies[index] = tensor.to("cpu", non_blocking=is_gpu(tensor.device))
    for device in filter(is_gpu, {items[index].device for index in away}):
        torch.cuda.current_stream(device).synchronize()
    return copies


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`. The caller may change `tensor` as soon as this returns."""
    if not (tensor.is_cpu and is_gpu(device)):
        return tensor.to(device)
    return _pinned(tensor.shape, tensor.dtype).copy_(tensor).to(device, non_blocking=True)


def pinned_rows(count: int, width: int, dtype: np.dtype[Any]) -> Values:
    """An array for a lookup to fill, which `upload_rows` sends without another copy on the host."""
    return _pinned((count, width), getattr(torch, dtype.name)).numpy()


def upload_rows(rows: Values, device: torch.device) -> torch.Tensor:
    """Send a lookup's result to a device. Nothing may write to `rows` afterwards."""
    if isinstance(rows.base, torch.Tensor) and is_gpu(device):  # it is from `pinned_rows`
        return rows.base.to(device, non_blocking=True)
    return upload(torch.from_numpy(rows), device)


def _pinned(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
