"""Cut the log's records into frames, and write them into its segments."""

import errno
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embedshard_server.durability import disk, frames
from embedshard_server.durability.folder import ShardFolder
from embedshard_server.durability.frames import FRAME, FRAME_BYTES, Mark

_LONG_COPY = 2**18


class FrameWriter:
    """`mark` is the end of what is written, and `synced` of what is on disk. The segments must be there."""

    def __init__(self, folder: ShardFolder, end: Mark) -> None:
        self.mark = end
        self.synced = end.position
        self._folder = folder
        self._segment_bytes = folder.head.segment_bytes
        self._run = secrets.randbits(64)
        self._buffer = memoryview(disk.aligned(FRAME_BYTES))
        self._filled = FRAME.size
        self._fresh = True
        self._descriptor = self._segment = -1
        if end.position:  # what recovery read may have been in a cache, and is about to be acknowledged
            last = folder.segment((end.position - 1) // self._segment_bytes)
            if last.exists():
                disk.sync(last)

    def add_record(self, parts: Sequence[Any]) -> None:
        self._fresh |= self._filled == FRAME.size
        capacity = self._capacity()
        for part in parts:
            while self._filled + len(part) > capacity:
                fitting = capacity - self._filled
                self._put(part[:fitting])
                part = part[fitting:]
                self.end_frame()
                capacity = self._capacity()
            self._put(part)

    def end_frame(self) -> None:
        if self._filled > FRAME.size:
            self._write_frame()

    def witness(self) -> None:
        """An empty frame that says that all before it is on disk, so that damage there is not taken for a torn tail."""
        self._write_frame()

    def sync(self) -> None:
        if self.synced < self.mark.position:
            os.fdatasync(self._descriptor)
            self.synced = self.mark.position

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = self._segment = -1

    def _put(self, part: Any) -> None:
        """NumPy lets requests have the GIL meanwhile."""
        start, self._filled = self._filled, self._filled + len(part)
        if len(part) < _LONG_COPY:
            self._buffer[start : self._filled] = part
        else:
            np.frombuffer(self._buffer, np.uint8, len(part), start)[:] = np.frombuffer(part, np.uint8)

    def _capacity(self) -> int:
        position = frames.frame_start(self.mark.position, self._segment_bytes)
        return min(FRAME_BYTES, self._segment_bytes - position % self._segment_bytes)

    def _write_frame(self) -> None:
        position = frames.frame_start(self.mark.position, self._segment_bytes)
        number, offset = divmod(position, self._segment_bytes)
        if number != self._segment or position - self.synced >= frames.UNSYNCED_BYTES:
            self.sync()
        if number != self._segment:
            self.close()
            self._descriptor, self._segment = _open_patiently(self._folder.segment(number)), number
        frame = self._buffer[: self._filled]
        after = frames.seal(frame, Mark(position, self.mark.previous), self._run, self.synced, self._fresh)
        disk.write_at(self._descriptor, self._buffer[: after.position - position], offset)
        self.mark, self._filled, self._fresh = after, FRAME.size, False


def _open_patiently(path: Path) -> int:
    """Wait while clients have every file descriptor. Their writes time out meanwhile, and nothing is lost."""
    while True:
        try:
            return disk.open_direct(path)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        time.sleep(0.1)
