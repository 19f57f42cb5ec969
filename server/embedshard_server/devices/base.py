"""What the store needs from a device.

A kernel's arrays may be host arrays, which it only reads, or arrays that came from this device. Kernels run in the
order of their launches, but perhaps after the launch has returned; host arrays may be reused at once. One thread at
a time may launch, fetch, resize or use the scratch. Everything else may be called from several threads at a time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from embedshard.arrays import Values
from embedshard_server.devices.budget import Budget
from embedshard_server.kernels.variant import Kernel, Variant

# Below this size, values in ordinary memory reach a GPU in fewer calls than those in a `host_buffer`.
SMALL_BYTES = 2**17


class DeviceFault(Exception):
    """The device failed, and the rows on it can no longer be trusted."""


class Rows(Protocol):
    """An array that changes its number of rows without a second copy of itself."""

    @property
    def array(self) -> Any:
        """What a kernel takes. It is valid until the next `resize`."""

    def resize(self, rows: int) -> None:
        """Keep the rows that remain; new ones hold anything. Raises `Full`, and changes nothing then."""


class Device(Protocol):
    name: str
    model: str
    memory: int
    budget: Budget

    def compile(self, kernel: Kernel, variant: Variant) -> Kernel:
        """A function that launches the kernel on 1 to `BLOCK_ROWS` rows."""

    def rows(self, columns: int, dtype: np.dtype[Any]) -> Rows:
        """An array with no rows yet."""

    def host_buffer(self, size: int) -> NDArray[np.uint8]:
        """Uninitialized host memory, of the kind from which `hold` moves values with no further copy on the host."""

    def pinning(self, memory: memoryview) -> AbstractContextManager[None]:
        """Within this context, `fetch` fills an `out` in `memory` with no copy on the host, if the device can.

        Leaving the context waits until no fetch writes there any more.
        """

    def hold(self, values: Values) -> Any:
        """Start moving a block's values to the device, for later launches. They must not change. Raises `Full`."""

    def scratch(self, count: int, variant: Variant) -> Any:
        """Room for a block's values, valid until the next call. It cannot fail for lack of memory."""

    def fetch(
        self, launch: Kernel, variant: Variant, *arguments: Any, out: Values | None = None
    ) -> Callable[[], Values]:
        """Launch a kernel that fills its first parameter. The result waits for those rows, on the host or in `out`."""

    def submit(self) -> None:
        """Start the kernels launched so far. Until then, or the next fetch, a device may collect them in a batch."""

    def synchronize(self) -> None:
        """Wait for every kernel and fetch so far."""
