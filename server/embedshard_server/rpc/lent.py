"""The segments that a client on this host has lent to one stream."""

import fcntl
import functools
import mmap
import os
from contextlib import ExitStack

from embedshard.errors import Full, ProtocolError
from embedshard.limits import SEGMENT_BYTES, SEGMENTS
from embedshard.wire import memfd
from embedshard_server.devices.base import Device


@functools.cache
def _plain_memory() -> int:
    """The device of ordinary memfds. One of huge pages can fault when those run out."""
    with open(memfd.create("probe"), "rb") as probe:
        return os.fstat(probe.fileno()).st_dev


class Lent:
    """The client may write to them at any time, so what they hold is copied before it is checked."""

    def __init__(self) -> None:
        self._views: dict[int, memoryview] = {}
        self._pinned: set[int] = set()  # slots
        self._pins = ExitStack()

    def map(self, slot: int, descriptor: int) -> None:
        """Put a segment in the place of the slot's last one. `Full` tells the client to go back to gRPC."""
        if slot >= SEGMENTS:
            raise ProtocolError(f"a segment's slot must be below {SEGMENTS}, not {slot}")
        # A client frees the pages of idle segments to make room for a new one, and does not say which.
        # Pinned pages would stay in memory, so all are unpinned, and those still in use are pinned again.
        self.unpin()
        try:
            plain = os.fstat(descriptor).st_dev == _plain_memory()
            if not plain or not fcntl.fcntl(descriptor, memfd.GET_SEALS) & memfd.SEAL_SHRINK:
                raise ProtocolError("a segment must be a memfd that is sealed against shrinking")
            if not 0 < (size := os.fstat(descriptor).st_size) <= SEGMENT_BYTES:
                raise ProtocolError(f"a segment must have 1 to {SEGMENT_BYTES} bytes, not {size}")
            self._views[slot] = memoryview(mmap.mmap(descriptor, size))
        except OSError as error:
            raise Full(f"it cannot map a segment: {error}") from None

    def view(self, slot: int, start: int, size: int) -> memoryview:
        whole = self._views.get(slot)
        if whole is None or start + size > len(whole):
            raise ProtocolError(f"segment {slot} has no {size} bytes at offset {start}")
        return whole[start : start + size]

    def pin(self, slot: int, device: Device) -> None:
        """Let the device write rows straight into a mapped segment, until `unpin`."""
        if slot not in self._pinned:
            self._pins.enter_context(device.pinning(self._views[slot]))
            self._pinned.add(slot)

    def unpin(self) -> None:
        """Wait for the rows that are on their way into any segment, and unpin all. Call it when the stream ends."""
        self._pinned.clear()
        self._pins.close()
