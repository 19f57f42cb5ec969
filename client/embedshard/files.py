"""File operations that the client and the server share, and that some systems support only in part."""

import os
from contextlib import suppress
from pathlib import Path
from typing import IO


def drop_cached_pages(file: IO[bytes], start: int = 0) -> None:
    """Ask the kernel to write the file's pages from `start` on, and to drop those that are written. It may decline."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def place_if_free(draft: Path, path: Path) -> bool:
    """Give a finished file the name `path`, or return False if that is taken. `draft` may be left for the caller."""
    try:
        os.link(draft, path)  # unlike a rename, it spares a file that has appeared meanwhile
    except OSError:
        if path.exists():
            return False
        draft.rename(path)  # this file system has no links
    return True
