"""Arrays in temporary files, and the sorting of more rows than fit in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embedshard.arrays import Ids, Values
from embedshard.errors import StorageError
from embedshard.interchange.source import PIECE_BYTES, piece_rows
from embedshard.recycling import recycled

_RUN_PIECES = 8  # so many pieces are sorted, or merged, in memory at once


class Spool:
    """A growing array in a file that has no name, and so vanishes however the process ends."""

    def __init__(self, dtype: DTypeLike, folder: Path, files: ExitStack) -> None:
        self.dtype, self.size = np.dtype(dtype), 0
        self._file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115

    def add(self, values: NDArray[Any]) -> None:
        self._file.seek(self.size * self.dtype.itemsize)
        self._file.write(np.ascontiguousarray(values, self.dtype).data)
        self.size += values.size

    def read(self, first: int, count: int) -> NDArray[Any]:
        return self.read_into(first, np.empty(min(count, self.size - first), self.dtype))

    def read_into(self, first: int, out: NDArray[Any]) -> NDArray[Any]:
        self._file.seek(first * self.dtype.itemsize)
        if self._file.readinto(out.data) != out.nbytes:
            raise StorageError("a temporary file beside it was cut short")
        return out

    def parts(self) -> Iterator[NDArray[Any]]:
        count = PIECE_BYTES // self.dtype.itemsize
        return (self.read(first, count) for first in range(0, self.size, count))

    def mapped(self) -> NDArray[Any]:
        """The values, in memory that the system can page out. After a change to them, use no other method."""
        if not self.size:
            return np.empty(0, self.dtype)
        self._file.flush()
        return np.asarray(np.memmap(self._file, self.dtype, "r+", 0, self.size))


class SortedRows:
    """A merge sort of rows by distinct keys. Each row is written to the disk once, and read once."""

    def __init__(self, width: int, dtype: np.dtype[Any], folder: Path, files: ExitStack) -> None:
        self._width, self._piece = width, piece_rows(width, dtype.itemsize)
        self._rows = Spool(dtype, folder, files)  # in runs, each of which is sorted
        self._keys, self._all_keys = Spool(np.int64, folder, files), Spool(np.int64, folder, files)
        self._run = _RUN_PIECES * self._piece
        self._held_rows, self._held_keys = np.empty((self._run, width), dtype), np.empty(self._run, np.int64)
        self._held = 0
        self.keys: Ids = np.empty(0, np.int64)  # ascending, after `finish`

    def add(self, keys: Ids, rows: Values) -> None:
        while count := min(len(keys), self._run - self._held):
            room = slice(self._held, self._held + count)
            self._held_keys[room], self._held_rows[room] = keys[:count], rows[:count]
            keys, rows, self._held = keys[count:], rows[count:], room.stop
            if self._held == self._run:
                self._write_run()

    def finish(self) -> None:
        self._write_run()
        self.keys = self._all_keys.mapped()
        self.keys.sort()

    def pieces(self) -> Iterator[tuple[Ids, Values]]:
        """Keys and their rows, in ascending order."""
        run_keys = self._keys.mapped()
        runs = [
            range(len(run_keys))[first : first + self._run] for first in range(0, len(run_keys), self._run)
        ]
        for first in range(0, len(self.keys), self._run):
            last = self.keys[first : first + self._run][-1]
            for number, unread in enumerate(runs):
                keys = run_keys[unread.start : unread.stop]
                if count := int(keys.searchsorted(last, "right")):
                    room = slice(self._held, self._held + count)
                    self._held_keys[room] = keys[:count]
                    self._rows.read_into(unread.start * self._width, self._held_rows[room])
                    runs[number], self._held = unread[count:], room.stop
            yield from self._take_held()

    def _write_run(self) -> None:
        for keys, rows in self._take_held():
            self._keys.add(keys)
            self._all_keys.add(keys)
            self._rows.add(rows)

    def _take_held(self) -> Iterator[tuple[Ids, Values]]:
        order, self._held = self._held_keys[: self._held].argsort(), 0
        for first in range(0, len(order), self._piece):
            chosen = order[first : first + self._piece]
            rows = recycled((len(chosen), self._width), self._rows.dtype)
            # With the default mode, NumPy would fill a temporary array first.
            yield self._held_keys[chosen], self._held_rows.take(chosen, 0, rows, "clip")
