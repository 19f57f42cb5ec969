"""Linux's memory files, from libc: conda's builds of Python have neither the call nor its constants."""

import ctypes
import errno
import os

ADD_SEALS, GET_SEALS = 1033, 1034  # for fcntl
SEAL_SHRINK, SEAL_GROW, SEAL_WRITE = 2, 4, 8
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2


def create(name: str) -> int:
    """The descriptor of an empty one that can be sealed."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):  # before glibc 2.27
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    descriptor = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def seal_size(descriptor: int) -> None:
    """Forbid every process to shrink or grow a memory file."""
    import fcntl  # here, because Windows has no such module

    fcntl.fcntl(descriptor, ADD_SEALS, SEAL_SHRINK | SEAL_GROW)
