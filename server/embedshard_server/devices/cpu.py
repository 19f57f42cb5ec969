"""Rows in the host's memory, with kernels from numba."""

import mmap
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np

from embedshard.arrays import Values
from embedshard.errors import Full
from embedshard.memory_limits import host_memory
from embedshard_server.devices.budget import Budget
from embedshard_server.devices.memory_plan import MemoryPlan
from embedshard_server.kernels import for_cpu
from embedshard_server.kernels.variant import Kernel, Variant
from embedshard_server.sizes import format_size

_HUGE_PAGE = 2**21


class HostRows:
    """Grows by remapping its pages. No view of `array` may be alive then."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """`shape` is that of one row."""
        self._shape, self._dtype = shape, dtype
        self._row_bytes = int(np.prod(shape)) * dtype.itemsize
        # A shared mapping, the default, gives SIGBUS after a resize.
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.array: Any = self._view(0)

    def resize(self, rows: int) -> None:
        size, before = rows * self._row_bytes, len(self.array)
        page = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE  # Linux aligns whole huge pages for us
        self.array = None
        try:
            self._memory.resize(max(size + -size % page, page))
        except OSError as error:
            self.array = self._view(before)
            raise Full(f"the shard is full: the host cannot give it {format_size(size)} ({error})") from None
        with suppress(OSError):  # a kernel without huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.array = self._view(rows)

    def _view(self, rows: int) -> Any:
        flat = np.frombuffer(self._memory, self._dtype, rows * self._row_bytes // self._dtype.itemsize)
        return flat.reshape(rows, *self._shape)


class CpuDevice:
    def __init__(self, plan: MemoryPlan, budget: int | None = None) -> None:
        self.name = "cpu"
        self.model = platform.machine()
        self.memory = host_memory()
        self.budget = Budget(
            budget or plan.default_budget,
            "memory",
            plan.recovery_budget,
            0 if budget else plan.unshared_budget,
        )

    def compile(self, kernel: Kernel, variant: Variant) -> Kernel:
        return for_cpu.build(kernel, variant)

    def rows(self, columns: int, dtype: np.dtype[Any]) -> HostRows:
        return HostRows((columns,), dtype)

    def host_buffer(self, size: int) -> Any:
        return np.empty(size, np.uint8)

    def pinning(self, memory: memoryview) -> AbstractContextManager[None]:
        return nullcontext()

    def hold(self, values: Values) -> Values:
        return values

    def scratch(self, count: int, variant: Variant) -> Values:
        return np.empty((count, variant.width), variant.real)

    def fetch(
        self, launch: Kernel, variant: Variant, *arguments: Any, out: Values | None = None
    ) -> Callable[[], Values]:
        rows = self.scratch(arguments[-1], variant) if out is None else out
        launch(rows, *arguments)
        return lambda: rows

    def submit(self) -> None:
        """Kernels run as they are launched."""

    def synchronize(self) -> None:
        """A launch returns when its kernel has finished."""
