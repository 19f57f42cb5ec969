"""Files on tmpfs take memory, so the server's folders there are treated as a small disk that can be full."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embedshard.checkpoints.place import Place
from embedshard.errors import Full
from embedshard.memory_limits import is_tmpfs
from embedshard_server.sizes import format_size

# How many times over each kind of folder must be able to hold the rows.
_DATA_COPIES = 4  # two snapshots, the log, and the copy that a restore makes
_CHECKPOINT_COPIES = 2  # a checkpoint and the one that replaces it
_TEMPORARY_COPIES = 1  # the copy that a restore makes on a server without a data folder


class Folders:
    """Those of a machine's folders that are on tmpfs. All of its shards share them."""

    def __init__(self, data_dir: Path | None, checkpoint_dir: str) -> None:
        checkpoints, temporary = Place(checkpoint_dir), Path(tempfile.gettempdir())
        self.copies = 0
        self._roots: list[Path] = []
        self._temporary: Path | None = None
        if data_dir and is_tmpfs(data_dir):
            self.copies += _DATA_COPIES
            self._roots.append(data_dir)
        if checkpoints.local and is_tmpfs(Path(checkpoints.root)):
            self.copies += _CHECKPOINT_COPIES
            self._roots.append(Path(checkpoints.root))
        if not data_dir and is_tmpfs(temporary):
            self.copies += _TEMPORARY_COPIES
            self._temporary = temporary

    def used(self) -> int:
        """The bytes of their files. A folder that is inside another counts once."""
        scratch = self._temporary.glob("embedshard-" + "[0-9a-f]" * 32) if self._temporary else ()
        return sum(dict(_file_sizes([*self._roots, *scratch])).values())


_lock = threading.Lock()
_quota: tuple[Folders, int] | None = None


def set_quota(folders: Folders, size: int) -> None:
    """From now on, this process keeps the files in `folders` within `size` bytes."""
    global _quota
    _quota = (folders, size) if folders.copies else None


def free_bytes(folder: Path | str) -> int:
    """The room for new files in `folder`, on any file system."""
    free = shutil.disk_usage(folder).free
    return min(free, _quota[1] - _quota[0].used()) if _quota and is_tmpfs(Path(folder)) else free


@contextmanager
def room_for(path: Path, size: int) -> Iterator[None]:
    """Write `size` bytes to `path` in this block. It raises `Full` first if they would exceed the quota."""
    if not _quota or not is_tmpfs(path):
        yield
        return
    folders, quota = _quota
    with _lock:
        if (used := folders.used()) + size > quota:
            raise Full(
                f"there is no room for {path}: it is on tmpfs, whose files take memory, and the server's files there "
                f"have {format_size(used)} of the {format_size(quota)} that its rows leave; delete checkpoints, "
                "move the folder to a disk, or allow more memory"
            )
        yield


def _file_sizes(roots: Iterable[Path]) -> Iterator[tuple[tuple[int, int], int]]:
    for root in roots:
        for folder, _, names in os.walk(root):
            for name in names:
                with suppress(OSError):  # it was deleted meanwhile
                    status = os.lstat(os.path.join(folder, name))
                    yield (status.st_dev, status.st_ino), status.st_blocks * 512
