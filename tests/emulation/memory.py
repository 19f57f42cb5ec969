"""Address space for emulated cards.

Addresses come from one vast inaccessible range and are given out once, with gaps between them. So a kernel
that strays, or uses memory that is gone, faults as it would on a card and cannot harm the test process.
"""

import ctypes
import mmap
import os
import threading
from pathlib import Path

from embedshard.wire import memfd

POISON = 0xFF  # NaN in every floating type, and -1 as an index

_SPACE = 2**44
_TILE = 2**23
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t


def _mmap(address, size, protection, flags, file=-1):
    address = _libc.mmap(address, size, protection, flags | mmap.MAP_PRIVATE, file, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), "mmap failed")
    return address


_poison = memfd.create("poison")
os.write(_poison, bytes([POISON]) * _TILE)
_lock = threading.Lock()
_unused = _mmap(None, _SPACE, 0, mmap.MAP_ANONYMOUS) + _SPACE // 4


def addresses(size, alignment=mmap.PAGESIZE):
    """The start of `size` inaccessible bytes."""
    global _unused
    with _lock:
        start = _unused + -_unused % alignment
        _unused = start + size + _TILE
    return start


def fill(address, size):
    """Make the bytes accessible, and full of poison. Pages cost nothing until they are touched."""
    for offset in range(0, size, _TILE):
        _mmap(
            address + offset, min(_TILE, size - offset), mmap.PROT_READ | mmap.PROT_WRITE, _MAP_FIXED, _poison
        )


def revoke(address, size):
    _mmap(address, size, 0, mmap.MAP_ANONYMOUS | _MAP_FIXED)


def file_at(address, size):
    """The device and inode of the writable mapping that holds these bytes of this process, or None."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, device, inode = line.split()[:5]
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address and address + size <= end and "w" in access:
            return device, inode
    return None
