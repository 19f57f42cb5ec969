"""The writers that a shard has forgotten, in a fixed amount of memory.

A writer that dies never says goodbye, so a shard keeps only so many. Of the others, a Bloom filter holds the name and
the last sequence number. It never misses one, so a forgotten writer's repeat is never taken for a new write. It can
mistake a new writer for a forgotten one, which is then refused: after 100,000 writers, about one in 10⁹.
"""

import zlib

from xxhash import xxh3_128_intdigest

_BITS = 2**24
_PROBES = 10


class Forgotten:
    def __init__(self, saved: bytes = b"") -> None:
        self._bytes = bytearray(zlib.decompress(saved)) if saved else None

    def add(self, name: str, sequence: int) -> None:
        self._bytes = self._bytes or bytearray(_BITS // 8)
        for bit in (*_bits(name, 0), *_bits(name, sequence)):
            self._bytes[bit // 8] |= 1 << bit % 8

    def has(self, name: str, sequence: int = 0) -> bool:
        """Whether this writer may have been forgotten: at this sequence number, or else at any."""
        filled = self._bytes
        return filled is not None and all(filled[bit // 8] >> bit % 8 & 1 for bit in _bits(name, sequence))

    def copy(self) -> bytes:
        """Quick enough for under a lock. Pass the result to `compressed`."""
        return bytes(self._bytes or b"")


def compressed(copy: bytes) -> bytes:
    return copy and zlib.compress(copy, 1)


def _bits(name: str, sequence: int) -> list[int]:
    start, stride = divmod(xxh3_128_intdigest(name.encode(), sequence), 2**64)
    return [(start + probe * (stride | 1)) % _BITS for probe in range(_PROBES)]
