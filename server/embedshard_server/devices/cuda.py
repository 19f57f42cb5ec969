"""Rows in a GPU's memory, with kernels from CuPy.

All copies and kernels go to one stream, so they run in the order in which they were queued, and memory on the card
can be used again at once. Host memory cannot: the device refers to it until a wait shows that the card is done with it.

CUDA copies between the card and any host memory. If that is pinned the card does so alone, and otherwise the driver
goes through a buffer of its own. So a lack of pinned memory costs time, and never changes a result.
"""

import itertools
import math
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from embedshard.arrays import Values, address_of
from embedshard.errors import Full
from embedshard.limits import BLOCK_BYTES
from embedshard_server.devices.base import SMALL_BYTES
from embedshard_server.devices.budget import Budget
from embedshard_server.devices.driver import Driver
from embedshard_server.devices.memory_plan import MemoryPlan
from embedshard_server.devices.pinned import ALIGNMENT, SLAB_BYTES, Bytes, PinnedPool
from embedshard_server.kernels import for_cuda
from embedshard_server.kernels.variant import Kernel, Variant

_SHARE = 0.9  # of the card's memory; the rest is for CUDA itself and for writes on their way
_THREADS = 256
_LARGEST_MAPPING = 2**25
_EVENTS = 16
_MOST_QUEUED = 16  # copies that a write lets the host get ahead of the card
# Limits on a shard's pinned memory, in bytes.
_MOST_IN_TRANSIT = 2**26  # kernels' arguments, and rows that come or go in messages
_MOST_IN_WRITES = 2**28  # blocks that wait to be applied and logged
_MOST_REGISTERED = 2**32  # clients' shared memory

_thread = threading.local()  # `driver` is the one whose card is current


class _Launch(NamedTuple):
    function: Any
    blocks: int
    words: list[int]
    on_card: list[Any]  # the arguments whose addresses are among `words`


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
        self._device.enter()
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
    def __init__(self, driver: Driver, plan: MemoryPlan, sharers: int = 1, budget: int | None = None) -> None:
        self.driver = driver
        self.name, self.model, self.memory = driver.name, driver.model, driver.memory
        self.enter()
        self.budget = Budget(
            budget or int(driver.free_memory() * _SHARE / sharers), f"memory on {driver.name}"
        )
        self.stream = driver.stream()
        # Recording an event again only makes an earlier waiter wait for later work on the same stream.
        self._events = itertools.cycle([driver.event() for _ in range(_EVENTS)])
        # Two pools, so that a huge write or a slow disk cannot take the pinned memory that lookups need.
        self._transit = PinnedPool(driver.pinned, _MOST_IN_TRANSIT, at_start=3 * SLAB_BYTES)
        self._writes = PinnedPool(driver.pinned, min(_MOST_IN_WRITES, plan.default_budget // 32))
        self._registrable = min(_MOST_REGISTERED, plan.default_budget // 8)  # bytes that are left
        self._arguments, self._scratch, self._fetched = (driver.allocate(BLOCK_BYTES) for _ in range(3))
        self._compiled: dict[str, Any] = {}
        self._lock = threading.RLock()  # guards `_registrable` and the fields below
        self._launches: list[_Launch] = []  # not yet given to the driver
        self._staging = self._transit.take(BLOCK_BYTES)  # starts with those launches' host arrays
        self._staged = 0
        self._in_use: deque[Any] = deque()  # what queued work refers to, oldest first
        self._released = 0  # how many have left `_in_use`

    def enter(self) -> None:
        """Make the card current on this thread, unless it is already."""
        if getattr(_thread, "driver", None) is not self.driver:
            self.driver.enter()
            _thread.driver = self.driver

    def compile(self, kernel: Kernel, variant: Variant) -> Kernel:
        self.enter()
        source = for_cuda.transpile(kernel, variant)
        if source.code not in self._compiled:
            self._compiled[source.code] = self.driver.compile(source.code, for_cuda.ENTRY, for_cuda.OPTIONS)
        function = self._compiled[source.code]
        return lambda *arguments: self.launch(function, source.lanes, arguments)

    def rows(self, columns: int, dtype: np.dtype[Any]) -> DeviceRows:
        return DeviceRows(self, columns * dtype.itemsize)

    def host_buffer(self, size: int) -> Bytes:
        self.enter()
        return self._writes.take(size)

    @contextmanager
    def pinning(self, memory: memoryview) -> Iterator[None]:
        self.enter()
        address, size = address_of(np.frombuffer(memory, np.uint8)), len(memory)
        with self._lock:
            self._registrable -= size
            allowed = self._registrable >= 0
        if not (registered := allowed and self.driver.register(address, size)):
            with self._lock:
                self._registrable += size
        try:
            yield
        finally:
            self.synchronize()
            if registered:
                self.driver.unregister(address)
                with self._lock:
                    self._registrable += size

    def hold(self, values: Values) -> Any:
        self.enter()
        if not self._writes.holds(address_of(values)):
            if values.nbytes < SMALL_BYTES:
                return values  # they go to the card in one upload with their launch's other arguments
            given, values = values, self._in_transit(values.shape, values.dtype)
            values[...] = given
        held = self.insisting(self.driver.allocate, values.nbytes)
        self.driver.upload(held.ptr, address_of(values), values.nbytes, self.stream)
        with self._lock:
            self._keep(values, held)
            self._limit_queue(_MOST_QUEUED)
        return held

    def scratch(self, count: int, variant: Variant) -> Any:
        return self._scratch

    def launch(self, function: Any, lanes: int, arguments: tuple[Any, ...]) -> None:
        """Copy the host arrays among `arguments` to pinned memory, and note the launch for `submit`."""
        self.enter()
        *arrays, count = arguments
        size = sum(array.nbytes + ALIGNMENT for array in arrays if isinstance(array, np.ndarray))
        with self._lock:
            if self._staged + size > BLOCK_BYTES:
                self._queue_launches()
            if self._staged + size > len(self._staging):
                staged, self._staging = self._staging[: self._staged], self._transit.take(BLOCK_BYTES)
                self._staging[: len(staged)] = staged
            words, on_card = [], []
            for array in arrays:
                if isinstance(array, np.ndarray):
                    np.ndarray(array.shape, array.dtype, self._staging, self._staged)[...] = array
                    words.append(self._arguments.ptr + self._staged)
                    self._staged += array.nbytes + -array.nbytes % ALIGNMENT
                else:
                    words.append(array.ptr)
                    on_card.append(array)
            self._launches.append(_Launch(function, -(-count * lanes // _THREADS), [*words, count], on_card))

    def submit(self) -> None:
        with self._lock:
            self._queue_launches()
            self._limit_queue(_MOST_QUEUED)

    def fetch(
        self, launch: Kernel, variant: Variant, *arguments: Any, out: Values | None = None
    ) -> Callable[[], Values]:
        self.enter()
        driver = self.driver
        rows = self._in_transit((arguments[-1], variant.width), variant.real) if out is None else out
        with self._lock:
            self._limit_queue(2 * _MOST_QUEUED)  # reached only if many results are never waited for
            launch(self._fetched, *arguments)
            self._queue_launches()
            driver.download(address_of(rows), self._fetched.ptr, rows.nbytes, self.stream)
            self._keep(rows)
            done, finished = next(self._events), self._released + len(self._in_use)
            driver.record(done, self.stream)

        def result() -> Values:
            self.enter()
            driver.wait(done)
            with self._lock:
                self._release(finished)
            return rows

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
        self.enter()
        with self._lock:
            self._queue_launches()
            self.driver.synchronize(self.stream)
            self._release(self._released + len(self._in_use))

    def _in_transit(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Values:
        return self._transit.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    # Callers of the methods below hold `_lock`.

    def _queue_launches(self) -> None:
        """Give the driver the launches so far, behind one upload of all their host arrays."""
        if not self._launches:
            return
        self.enter()
        launches, self._launches = self._launches, []
        staged, self._staging, self._staged = self._staging[: self._staged], self._staging[self._staged :], 0
        if len(staged):
            self.driver.upload(self._arguments.ptr, address_of(staged), len(staged), self.stream)
        for launch in launches:
            self.driver.launch(launch.function, launch.blocks, _THREADS, launch.words, self.stream)
        self._keep(staged, launches)

    def _keep(self, *memory: Any) -> None:
        """Keep the memory of work that was just queued from being freed, or used for anything else."""
        self._in_use.append(memory)

    def _limit_queue(self, most: int) -> None:
        if len(self._in_use) >= most:
            self.synchronize()

    def _release(self, finished: int) -> None:
        """Let go of the first `finished` things that were ever kept."""
        while self._released < finished:
            self._in_use.popleft()
            self._released += 1
