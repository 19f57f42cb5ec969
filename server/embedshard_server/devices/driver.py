"""All that the server uses of CuPy and the CUDA driver: allocate, copy, launch, wait.

Addresses are plain integers. A call that takes memory raises `Full` if there is none; any
other CUDA error is a `DeviceFault`.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from embedshard.errors import Error, Full
from embedshard_server.devices.base import DeviceFault

Method = TypeVar("Method", bound=Callable[..., Any])

_OUT_OF_MEMORY = 2  # in both the runtime's and the driver's numbering
_BUSY = 46  # a card in exclusive mode that another process has
_OLD_DRIVER, _NO_DEVICE = 35, 100  # the runtime reports an absent driver as an old one, of version 0
_FIND_A_CARD = (
    "check that `nvidia-smi` lists a GPU here and CUDA_VISIBLE_DEVICES leaves it, or pass --devices cpu"
)
_MAKE_ROOM = "stop other programs on it, put fewer shards on it, or choose another with --devices"
_MAY_REFUSE = ("pinned", "allocate", "reserve", "map", "compile")  # the rest run in the middle of a write
_INSTALL = (
    "install the extra that matches `nvidia-smi`'s CUDA version, [cuda12] or [cuda13], or pass --devices cpu"
)
_OTHER_COMPILER = (
    "this NVRTC does not know the card; one from before Turing, such as a V100, needs the extra [cuda12]"
)


def _allow_for_no_cache() -> None:
    """CuPy makes its cache folder when it is imported, and fails if it cannot."""
    try:
        os.makedirs(
            os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True
        )
    except OSError:
        os.environ.update(CUPY_CACHE_DIR=os.sep, CUPY_CACHE_IN_MEMORY="1")


def _translated(method: Method) -> Method:
    @wraps(method)
    def call(self: "Driver", *arguments: Any) -> Any:
        try:
            return method(self, *arguments)
        except (MemoryError, RuntimeError) as error:  # CuPy's errors derive from these
            lacking = isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY
            if lacking and method.__name__ in _MAY_REFUSE:
                raise Full(
                    f"the shard is full: {self.name} is out of memory; delete rows, add GPUs, "
                    "or stop other programs on this one"
                ) from None
            raise DeviceFault(f"{self.name} failed in {method.__name__}: {error}") from error

    return cast(Method, call)


class Driver:
    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self._index = index
        _allow_for_no_cache()
        try:
            import cupy
            from cuda.bindings import driver
        except ImportError as error:
            cause = " ".join(str(error.__cause__ or error).split())  # CuPy wraps the cause in a banner
            raise Error(f"cannot use {self.name}: {cause}; {_INSTALL}") from None
        self._cupy, self._runtime, self._driver = cupy, cupy.cuda.runtime, driver
        try:
            count = self._runtime.getDeviceCount()
            if index >= count:
                raise Error(
                    f"there is no {self.name}: {count} GPU(s) are visible, numbered from 0; "
                    "check --devices and CUDA_VISIBLE_DEVICES"
                )
            self.enter()
            self.model: str = self._runtime.getDeviceProperties(index)["name"].decode()
            self.memory: int = self._runtime.memGetInfo()[1]
            self._pool = cupy.cuda.MemoryPool()
            self._describe_memory()
            self.compile('extern "C" __global__ void probe() {}', "probe", ())
        except Error:
            raise
        except Exception as error:  # no driver, one that is too old, no NVRTC, a card that is busy or lost
            cause = " ".join(str(error).split())
            status = getattr(error.__cause__ or error, "status", None)
            taken = status in (_OUT_OF_MEMORY, _BUSY)
            fix = _MAKE_ROOM if taken else f"update the NVIDIA driver, or {_INSTALL}"
            if "--gpu-architecture" in cause:
                fix = _OTHER_COMPILER
            elif status == _OLD_DRIVER and not self._runtime.driverGetVersion():
                cause, fix = "no NVIDIA driver was found", _FIND_A_CARD
            elif status == _NO_DEVICE:
                fix = _FIND_A_CARD
            raise Error(f"cannot use {self.name}: {cause}; {fix}") from None

    def _describe_memory(self) -> None:
        driver = self._driver
        self._physical = driver.CUmemAllocationProp()
        self._physical.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._physical.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self._index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.page: int = self._checked(driver.cuMemGetAllocationGranularity(self._physical, minimum))

    def _checked(self, outcome: tuple[Any, ...]) -> Any:
        if status := int(outcome[0]):
            raise self._cupy.cuda.driver.CUDADriverError(status)
        return outcome[-1]

    @_translated
    def enter(self) -> None:
        """Make the card current on this thread. A thread must do so before any other call."""
        self._runtime.setDevice(self._index)

    @_translated
    def free_memory(self) -> int:
        return self._runtime.memGetInfo()[0]

    # Memory

    @_translated
    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Page-locked host memory, for as long as the process lives."""
        address = self._runtime.hostAlloc(size, 0)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def register(self, address: int, size: int) -> bool:
        """Pin host memory that exists already, and say whether the driver did so.

        A driver or a sandbox may refuse with one of several errors. One that means a broken card is not lost here,
        because the next call reports it again.
        """
        try:
            self._runtime.hostRegister(address, size, 0)
        except self._runtime.CUDARuntimeError:
            return False
        return True

    @_translated
    def unregister(self, address: int) -> None:
        """Undo one `register`. The memory must still be mapped, and no queued copy may use it."""
        self._runtime.hostUnregister(address)

    @_translated
    def allocate(self, size: int) -> Any:
        """Device memory at `.ptr`. Once it is unreferenced it may be handed out again, whatever still uses it."""
        return self._pool.malloc(size)

    @_translated
    def trim(self) -> None:
        """Give back what `allocate` keeps for reuse."""
        self._pool.free_all_blocks()

    @_translated
    def reserve(self, size: int) -> int:
        """A range of addresses with no memory behind it. Sizes here are multiples of `page`."""
        return int(self._checked(self._driver.cuMemAddressReserve(size, 0, 0, 0)))

    @_translated
    def unreserve(self, address: int, size: int) -> None:
        self._checked(self._driver.cuMemAddressFree(address, size))

    @_translated
    def map(self, address: int, size: int) -> None:
        """Put new memory behind reserved addresses."""
        driver = self._driver
        handle = self._checked(driver.cuMemCreate(size, self._physical, 0))
        try:
            self._checked(driver.cuMemMap(address, size, 0, handle, 0))
        finally:
            driver.cuMemRelease(handle)  # the mapping keeps it alive
        try:
            self._checked(driver.cuMemSetAccess(address, size, [self._access], 1))
        except RuntimeError:
            driver.cuMemUnmap(address, size)
            raise

    @_translated
    def unmap(self, address: int, size: int) -> None:
        """Undo one `map`. Nothing may still use the memory."""
        self._checked(self._driver.cuMemUnmap(address, size))

    # Work, which is queued on a stream and done later

    @_translated
    def stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    @_translated
    def event(self) -> Any:
        return self._cupy.cuda.Event(disable_timing=True)

    @_translated
    def compile(self, code: str, name: str, options: tuple[str, ...]) -> Any:
        """Build with NVRTC, or load from CuPy's cache on disk."""
        try:
            return self._cupy.RawKernel(code, name, options).kernel
        except OSError:  # that disk is full or read-only
            os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
            return self._cupy.RawKernel(code, name, options).kernel

    @_translated
    def launch(self, kernel: Any, blocks: int, threads: int, arguments: Sequence[int], stream: Any) -> None:
        """Every argument is passed as 64 bits. Calling `kernel` itself would also ask CUDA for the current card."""
        count = len(arguments)
        words = (ctypes.c_uint64 * count)(*arguments)
        first = ctypes.addressof(words)
        pointers = (ctypes.c_uint64 * count)(*range(first, first + 8 * count, 8))
        self._cupy.cuda.driver.launchKernel(
            kernel.ptr, blocks, 1, 1, threads, 1, 1, 0, stream.ptr, ctypes.addressof(pointers), 0
        )

    @_translated
    def upload(self, target: int, source: int, size: int, stream: Any) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyHostToDevice, stream.ptr)

    @_translated
    def download(self, target: int, source: int, size: int, stream: Any) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDeviceToHost, stream.ptr)

    @_translated
    def record(self, event: Any, stream: Any) -> None:
        """Make `event` stand for all that is queued on `stream` so far."""
        event.record(stream)

    @_translated
    def wait(self, event: Any) -> None:
        """Block until what `event` stands for is done."""
        event.synchronize()

    @_translated
    def synchronize(self, stream: Any) -> None:
        """Block until all that is queued on `stream` is done."""
        stream.synchronize()
