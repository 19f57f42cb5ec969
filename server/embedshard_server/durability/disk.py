"""Local files that are whole and on disk when the call returns."""

import ctypes
import errno
import fcntl
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embedshard.errors import Full, StorageError

PAGE = 4096  # direct writes come in whole pages, from memory that is aligned to them
_ZERO_BYTES = 2**22  # in one write
_LIBC = ctypes.CDLL(None, use_errno=True)


def aligned(size: int) -> mmap.mmap:
    """Memory for direct writes, with room to pad `size` bytes."""
    memory = mmap.mmap(-1, size + PAGE - size % PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Raise `Full` if the disk is, and `StorageError` for any other failure."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Full(f"the disk is full: there is no room for {path}; free some space") from None
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


def open_direct(path: Path, flags: int = 0) -> int:
    """Open for writes that bypass the page cache, which cost a tenth of the CPU, if the file system has them."""
    descriptor = os.open(path, os.O_WRONLY | flags, 0o600)
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    return descriptor


def allocate(descriptor: int, size: int) -> None:
    """Reserve disk space for an empty file, which then reads as `size` zeros.

    Some file systems, such as NFS before version 4.2, can reserve space only by writing it. `os.posix_fallocate` does
    that one byte for each block, which is slow and which O_DIRECT forbids.
    """
    try:
        fallocate(descriptor, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        zeros = memoryview(aligned(_ZERO_BYTES))
        for offset in range(0, size, _ZERO_BYTES):
            write_at(descriptor, zeros[: min(_ZERO_BYTES, size + -size % PAGE - offset)], offset)


def fallocate(descriptor: int, size: int) -> None:
    """The system call of that name, which Python does not offer."""
    while _LIBC.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        if (number := ctypes.get_errno()) != errno.EINTR:
            raise OSError(number, os.strerror(number))


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def sync(path: Path) -> None:
    """A file's contents, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_path(folder: Path) -> None:
    """A folder, and each one on the way to it: a process may have died between making a name and syncing it."""
    sync(folder)
    for parent in folder.parents:
        with suppress(PermissionError):  # then it is not ours
            if parent.stat().st_dev == folder.stat().st_dev:
                sync(parent)


def make_folder(path: Path) -> None:
    """With its parents, for this user alone."""
    if not path.is_dir():
        make_folder(path.parent)
        with writing(path):
            path.mkdir(0o700, exist_ok=True)
            sync(path.parent)


def write_file(path: Path, data: bytes | memoryview, *, size: int | None = None) -> None:
    """Write a file, reserving `size` bytes for it if that is more. Its name is safe only once its folder is synced.

    A view of the start of memory from `aligned` is written without a copy.
    """
    memory = data.obj if isinstance(data, memoryview) else None
    if not isinstance(memory, mmap.mmap):
        memory = aligned(len(data))
        memory[: len(data)] = data
    with writing(path):
        descriptor = open_direct(path, os.O_CREAT | os.O_TRUNC)
        try:
            if size:
                allocate(descriptor, size)
            write_at(descriptor, memoryview(memory)[: len(data) + -len(data) % PAGE], 0)
            os.ftruncate(descriptor, size or len(data))
            os.fsync(descriptor)
        except OSError:
            path.unlink()
            raise
        finally:
            os.close(descriptor)


def replace_file(path: Path, data: bytes) -> None:
    """Write a file so that a crash leaves either the old one or the new one."""
    partial = path.with_name(f"{path.name}.partial")
    write_file(partial, data)
    with writing(path):
        # Once, so that nothing after the replacement needs a descriptor.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # what the new file refers to comes first
            os.replace(partial, path)
            os.fsync(folder)
        finally:
            os.close(folder)


def lock(folder: Path, patience: float) -> int:
    """Keep other processes out until `unlock`, or until this process ends."""
    with writing(folder):
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + patience
    try:
        while not try_lock(descriptor, folder, "use another --data-dir or --in-memory"):
            if time.monotonic() >= deadline:
                raise StorageError(
                    f"{folder} is in use by another server; stop it, or choose another --data-dir"
                )
            time.sleep(0.05)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def try_lock(descriptor: int, folder: Path, advice: str) -> bool:
    """Take the lock on a folder's lock file, unless it is held. `advice` is for a file system that has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise StorageError(
            f"cannot lock {folder} against other servers: flock failed ({error.strerror}); "
            f"mount its file system with support for flock, or {advice}"
        ) from None
    return True


def unlock(descriptor: int) -> None:
    with suppress(OSError):  # a file system that has no locks
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child would keep it locked
    os.close(descriptor)
