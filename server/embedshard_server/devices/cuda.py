"""Rows in a GPU's memory, with kernels from CuPy.

Three streams overlap uploads, kernels and downloads, and the host waits only for rows that it is about to send.
All transfers go through pinned buffers that are allocated once.
"""

import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from embedshard.arrays import Values, address_of
from embedshard.errors import Full
from embedshard.limits import BLOCK_BYTES
from embedshard_server.devices.budget import Budget
from embedshard_server.devices.driver import Driver
from embedshard_server.kernels import for_cuda
from embedshard_server.kernels.variant import Kernel, Variant

_SHARE = 0.9  # of the card's memory; the rest is for CUDA itself and for writes on their way
_BUFFERS = 8  # in each direction
_THREADS = 256
_ALIGNMENT = 256
_LARGEST_MAPPING = 2**25


class _Buffer:
    """Pinned memory, as much on the card, and an event for the last work that uses either."""

    def __init__(self, driver: Driver) -> None:
        self.host = driver.pinned(BLOCK_BYTES)
        self.address = address_of(self.host)
        self.device = driver.allocate(BLOCK_BYTES)
        self.done = driver.event()
        self.in_use: Any = None  # memory that must not be handed out again before `done`

    def view(self, count: int, variant: Variant) -> Values:
        """Rows whose `base` is new, and lives for as long as any view of them does."""
        return np.frombuffer(self.host.data, variant.real, count * variant.width).reshape(count, -1)


class DeviceRows:
    """Grows by mapping more memory behind a range of addresses as large as the card, so it never moves.

    CUDA frees only whole mappings. So each is one page, or at most an eighth of the memory before it and at most
    `_LARGEST_MAPPING`, and a shrunken array keeps less than that beyond its rows.
    """

    def __init__(self, device: "CudaDevice", row_bytes: int) -> None:
        self._device, self._driver, self._row_bytes = device, device.driver, row_bytes
        self._reserved = device.memory + -device.memory % self._driver.page
        self._ends = [0]  # of the mappings
        self.ptr = 0

    @property
    def array(self) -> "DeviceRows":
        return self

    def resize(self, rows: int) -> None:
        driver, size = self._driver, rows * self._row_bytes
        driver.enter()
        size += -size % driver.page
        if size > self._reserved:
            raise Full(f"the shard is full: {driver.name} is too small for {rows} rows; add GPUs")
        before = self._ends[-1]
        try:
            self._grow(size)
        except Full:
            self._shrink(before)
            raise
        self._shrink(size)

    def _grow(self, size: int) -> None:
        driver, page = self._driver, self._driver.page
        while (end := self._ends[-1]) < size:
            self.ptr = self.ptr or driver.reserve(self._reserved)
            length = min(max(min(end // 8, _LARGEST_MAPPING) // page, 1) * page, size - end)
            self._device.insisting(driver.map, self.ptr + end, length)
            self._ends.append(end + length)

    def _shrink(self, size: int) -> None:
        """Free the mappings that lie wholly beyond the first `size` bytes."""
        kept = bisect_left(self._ends, size) + 1
        if len(self._ends) > kept:
            self._device.synchronize()
        while len(self._ends) > kept:
            end = self._ends.pop()
            self._driver.unmap(self.ptr + self._ends[-1], end - self._ends[-1])
        if self.ptr and not size:
            self._driver.unreserve(self.ptr, self._reserved)
            self.ptr = 0


class CudaDevice:
    def __init__(self, driver: Driver, sharers: int = 1, budget: int | None = None) -> None:
        self.driver = driver
        self.name, self.model, self.memory = driver.name, driver.model, driver.memory
        self.budget = Budget(
            budget or int(driver.free_memory() * _SHARE / sharers), f"memory on {driver.name}"
        )
        self._uploads, self.kernels, self._downloads = driver.stream(), driver.stream(), driver.stream()
        self._lock = threading.Lock()  # for the ring and the upload stream, which `hold` uses from any thread
        self._ring = deque(_Buffer(driver) for _ in range(_BUFFERS))
        self._outputs = [_Buffer(driver) for _ in range(_BUFFERS)]
        self._last_output = _Buffer(driver)
        self._scratch = driver.allocate(BLOCK_BYTES)
        self._uploaded = driver.event()
        self._launched = driver.event()
        self._compiled: dict[str, Any] = {}

    def compile(self, kernel: Kernel, variant: Variant) -> Kernel:
        self.driver.enter()
        source = for_cuda.transpile(kernel, variant)
        if source.code not in self._compiled:
            self._compiled[source.code] = self.driver.compile(source.code, for_cuda.ENTRY, for_cuda.OPTIONS)
        function = self._compiled[source.code]
        return lambda *arguments: self.launch(function, source.lanes, arguments)

    def rows(self, columns: int, dtype: np.dtype[Any]) -> DeviceRows:
        return DeviceRows(self, columns * dtype.itemsize)

    def hold(self, values: Values) -> Any:
        driver, data = self.driver, values.reshape(-1).view(np.uint8)
        driver.enter()
        held = self.insisting(driver.allocate, len(data))
        with self._lock:
            for start in range(0, len(data), BLOCK_BYTES):
                buffer, part = self._next_buffer(held), data[start : start + BLOCK_BYTES]
                buffer.host[: len(part)] = part
                driver.upload(held.ptr + start, buffer.address, len(part), self._uploads)
                driver.record(buffer.done, self._uploads)
        return held

    def scratch(self, count: int, variant: Variant) -> Any:
        return self._scratch

    def launch(self, function: Any, lanes: int, arguments: tuple[Any, ...]) -> None:
        """Upload the host arrays among `arguments` in one copy, and queue the kernel behind every upload so far."""
        driver, count = self.driver, arguments[-1]
        driver.enter()
        with self._lock:
            buffer, addresses, size = self._next_buffer(arguments), [], 0
            for argument in arguments[:-1]:
                if isinstance(argument, np.ndarray):
                    np.ndarray(argument.shape, argument.dtype, buffer.host, size)[...] = argument
                    addresses.append(buffer.device.ptr + size)
                    size += argument.nbytes + -argument.nbytes % _ALIGNMENT
                else:
                    addresses.append(argument.ptr)
            if size:
                driver.upload(buffer.device.ptr, buffer.address, size, self._uploads)
            driver.record(self._uploaded, self._uploads)
            driver.follow(self.kernels, self._uploaded)
            driver.launch(
                function, -(-count * lanes // _THREADS), _THREADS, [*addresses, count], self.kernels
            )
            driver.record(buffer.done, self.kernels)

    def fetch(
        self, launch: Kernel, variant: Variant, *arguments: Any, out: Values | None = None
    ) -> Callable[[], Values]:
        driver = self.driver
        buffer = self._outputs.pop() if self._outputs else self._last_output
        rows = buffer.view(arguments[-1], variant)
        launch(buffer.device, *arguments)
        driver.record(self._launched, self.kernels)
        driver.follow(self._downloads, self._launched)
        driver.download(buffer.address, buffer.device.ptr, rows.nbytes, self._downloads)
        driver.record(buffer.done, self._downloads)

        def result() -> Values:
            driver.wait(buffer.done)
            if out is None:
                return rows
            out[...] = rows
            return out

        if buffer is self._last_output:  # slow readers have all the others: they must not hold this one too
            copy = result().copy() if out is None else result()
            return lambda: copy
        weakref.finalize(rows.base, self._outputs.append, buffer)
        return result

    def insisting(self, take_memory: Callable[..., Any], *arguments: int) -> Any:
        """If the card is full, try again once finished writes have given their memory back."""
        try:
            return take_memory(*arguments)
        except Full:
            self.synchronize()
            self.driver.trim()
            return take_memory(*arguments)

    def synchronize(self) -> None:
        """Wait for every kernel and upload so far, and let go of the memory that they used."""
        with self._lock:
            for _ in self._ring.copy():
                self._next_buffer(None)

    def _next_buffer(self, in_use: Any) -> _Buffer:
        buffer = self._ring[0]
        self._ring.rotate(-1)
        self.driver.wait(buffer.done)
        buffer.in_use = in_use
        return buffer
