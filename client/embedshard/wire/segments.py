"""Shared memory that a client lends to the shards on its host, for large blocks."""

import itertools
import mmap
import os
import threading
import weakref
from contextlib import ExitStack, suppress

import numpy as np

from embedshard.limits import SEGMENT_BYTES, SEGMENTS
from embedshard.wire import memfd

SMALLEST = 2**17  # less than this travels faster inside its message
_MOST_BYTES = 2**29  # in all

_serials = itertools.count(1)


class Segment:
    """Memory with no name, so that it ends with the last process that has it. Sealed, so that no access can fault."""

    def __init__(self, slot: int, size: int) -> None:
        self.slot, self.size, self.serial = slot, size, next(_serials)
        with ExitStack() as on_failure:
            self.descriptor = memfd.create("embedshard")
            on_failure.callback(os.close, self.descriptor)
            os.posix_fallocate(self.descriptor, 0, size)
            memfd.seal_size(self.descriptor)
            self._memory = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            on_failure.pop_all()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.array = np.frombuffer(self._memory, np.uint8)
        self.view = self.array.data.toreadonly()

    def empty(self) -> None:
        """Free the memory now, though shards keep it mapped until its slot has another segment.

        Where the system cannot do that, as under gVisor, the memory is freed when the last process unmaps it.
        Never use the segment again: a shard's GPU may still write to the old pages, which it has pinned.
        """
        with suppress(OSError):
            self._memory.madvise(mmap.MADV_REMOVE)


class Segments:
    """A segment is given back once no shard can still use it. If that is in doubt, dropping it is always safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._alive: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
        self._free: list[Segment] = []  # the last has been used most recently, and may be in the cache

    def take(self, size: int) -> Segment | None:
        """None if there is no room for one, and the data must travel in messages."""
        if size > SEGMENT_BYTES:
            return None
        with self._lock:
            for segment in reversed(self._free):
                if size <= segment.size <= 4 * size:
                    self._free.remove(segment)
                    return segment
            size = min((size + size // 4) // mmap.PAGESIZE * mmap.PAGESIZE, SEGMENT_BYTES)
            while (
                len(self._alive) == SEGMENTS or size + sum(x.size for x in self._alive.values()) > _MOST_BYTES
            ):
                if not self._free:
                    return None
                oldest = self._free.pop(0)
                oldest.empty()
                del self._alive[oldest.slot]
            try:
                segment = Segment(min(set(range(SEGMENTS)).difference(self._alive)), size)
            except OSError:
                return None
            self._alive[segment.slot] = segment
            return segment

    def give_back(self, segment: Segment) -> None:
        with self._lock:
            if self._alive.get(segment.slot) is segment:  # a group's assign is settled by another connection
                self._free.append(segment)

    def close(self) -> None:
        with self._lock:
            while self._free:
                self._free.pop().empty()  # a forked child may have it too
