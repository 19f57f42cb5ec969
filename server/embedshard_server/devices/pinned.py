"""A bounded pool of pinned (page-locked) host memory, which a GPU reads and writes with no help from the CPU."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from embedshard.arrays import address_of
from embedshard.errors import Full

Bytes = NDArray[np.uint8]

SLAB_BYTES = 2**23
ALIGNMENT = 256


class PinnedPool:
    """Cuts arrays from slabs, one after another. A slab is used again once no array refers to any part of it.

    So the log, a slow reader and a queued copy each protect their data just by keeping a reference to it.
    """

    def __init__(self, allocate: Callable[[int], Bytes], limit: int, at_start: int = 0) -> None:
        """The pool has `at_start` bytes at once, and grows on demand to `limit` bytes."""
        self._allocate = allocate
        self._most_slabs = limit // SLAB_BYTES
        self._lock = threading.Lock()
        # A finalizer appends to this on any thread, without the lock.
        self._idle = [allocate(SLAB_BYTES) for _ in range(at_start // SLAB_BYTES)]
        self._starts = [address_of(slab) for slab in self._idle]  # of every slab
        self._rest: Bytes = np.empty(0, np.uint8)  # the unused end of the current slab

    def take(self, size: int) -> Bytes:
        """Return `size` uninitialized bytes. They are ordinary memory if the pool is used up."""
        with self._lock:
            if size > len(self._rest):
                self._rest = np.empty(0, np.uint8)  # the current slab may now be idle itself
                if size > SLAB_BYTES or not self._has_idle_slab():
                    return np.empty(size, np.uint8)
                slab = self._idle.pop()
                self._rest = np.frombuffer(slab.data, np.uint8)  # every view of this has it as its base
                weakref.finalize(self._rest, self._idle.append, slab).atexit = False
            taken, self._rest = self._rest[:size], self._rest[size + -size % ALIGNMENT :]
            return taken

    def holds(self, address: int) -> bool:
        return any(start <= address < start + SLAB_BYTES for start in self._starts)

    def _has_idle_slab(self) -> bool:
        """Add a slab if there is none, and if the limit and the driver allow it."""
        if not self._idle and len(self._starts) < self._most_slabs:
            with suppress(Full):
                slab = self._allocate(SLAB_BYTES)
                self._starts.append(address_of(slab))
                self._idle.append(slab)
        return bool(self._idle)
