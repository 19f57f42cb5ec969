"""A folder that behaves as the worst disk that POSIX allows: only what was fsynced survives a loss of power.

The processes that use it replace their file functions with `patches`. An fsync then copies the file, or the folder's
list of names, to the "platter", by inode number. All state is in files, so it is shared and outlives `kill -9`.
"""

import builtins
import errno
import fcntl
import io
import json
import os
import re
import shutil
import stat
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from embedshard_server.durability import disk

SECTOR = 512
DROPPED, TORN, REORDERED, UNNAMED = LOSSES = (
    "unsynced page dropped",
    "unsynced page torn",
    "unsynced page kept after a lost one",
    "unsynced folder entry undone",
)

_real = SimpleNamespace(**vars(os))
_real_open, _real_fallocate = io.open, disk.fallocate


class SimulatedDisk:
    """The files are in `root`. The rest of `folder` is the simulation's."""

    def __init__(self, folder):
        self._folder = Path(folder).resolve()
        self.root = self._folder / "disk"
        self._platter = self._folder / "platter"
        self._deleted = self._folder / "deleted"  # keeps inode numbers from being used again
        self._full, self._trap, self._failing = (self._folder / name for name in ("full", "trap", "failing"))
        self._matches = Counter()
        for path in (self.root, self._platter, self._deleted):
            path.mkdir(parents=True, exist_ok=True)

    # For the test

    def fill(self):
        """Until `free`, nothing that needs new space succeeds."""
        self._full.touch()

    def free(self):
        self._full.unlink()

    def set_trap(self, pattern, skip=0):
        """Hold one thread just before a call whose "FUNCTION PATH" matches, after `skip` such calls of its process."""
        draft = self._folder / "draft"
        draft.write_text(json.dumps([pattern, skip, time.monotonic()]))
        draft.replace(self._trap)

    def trapped(self):
        """The id of the process that is held, if one is."""
        return next((int(path.suffix[1:]) for path in self._folder.glob("sprung.*")), None)

    def release(self, *, failing=False):
        """Let the held call go on, or fail it with an I/O error."""
        self._trap.unlink(missing_ok=True)
        if failing:
            self._failing.touch()
        for path in self._folder.glob("sprung.*"):
            path.unlink()

    def has_failed(self):
        return not self._failing.exists()

    def sync_everything(self):
        for folder in (self._platter, self._deleted):
            shutil.rmtree(folder)
            folder.mkdir()
        for path in (self.root, *self.root.rglob("*")):
            self._persist(str(path))

    def lose_power(self, random, survival):
        """With no process running, undo what was not synced, but for a share of `survival`. Counts what was lost."""
        losses, after = Counter(), self._folder / "after"
        paths = {
            path.stat().st_ino: path for path in (self.root, *self.root.rglob("*"), *self._deleted.iterdir())
        }

        def rebuild(inode, target):
            target.mkdir(0o700)
            synced = json.loads(self._synced(inode) or "{}")
            current = _listing(paths[inode])
            for name in sorted(synced.keys() | current.keys()):
                child = (current if random.random() < survival else synced).get(name)
                losses[UNNAMED] += child != current.get(name)
                if child is not None and paths[child].is_dir():
                    rebuild(child, target / name)
                elif child is not None:
                    old, new = self._synced(child), paths[child].read_bytes()
                    (target / name).write_bytes(_mix(old, new, random, survival, losses))

        rebuild(self.root.stat().st_ino, after)
        shutil.rmtree(self.root)
        after.rename(self.root)
        self.sync_everything()
        return +losses

    def _synced(self, inode):
        path = self._platter / str(inode)
        return path.read_bytes() if path.exists() else b""

    # For the processes that use the disk

    def patches(self):
        """Each is a module, a name in it, and what to put there."""
        wrappers = {
            "open": self._open,
            "mkdir": self._mkdir,
            "pwrite": self._pwrite,
            "fsync": self._sync,
            "fdatasync": self._sync,
            "replace": self._replace,
            "unlink": self._unlink,
            "rmdir": self._rmdir,
        }
        for name, wrapper in wrappers.items():
            yield os, name, self._wrap(name, getattr(_real, name), wrapper)
        yield disk, "fallocate", self._wrap("posix_fallocate", _real_fallocate, self._fallocate)
        for module in (builtins, io):
            yield module, "open", self._wrap("read", _real_open, lambda path, call, *_: call())

    def _wrap(self, name, function, wrapper):
        def wrapped(subject, *arguments, **options):
            path = _path(subject, options.get("dir_fd"))
            if not f"{path}/".startswith(f"{self.root}/"):
                return function(subject, *arguments, **options)
            self._pass_trap(f"{name} {path.removeprefix(str(self.root))}")
            return wrapper(path, lambda: function(subject, *arguments, **options), *arguments)

        return wrapped

    def _pass_trap(self, call):
        sprung = self._folder / f"sprung.{os.getpid()}"
        try:
            pattern, skip, token = json.loads(self._trap.read_text())
            self._matches[token] += (matched := bool(re.search(pattern, call)))
            if not matched or self._matches[token] <= skip:
                return
            _real.rename(self._trap, sprung)
        except FileNotFoundError:
            return
        while sprung.exists():
            time.sleep(0.002)
        with suppress(FileNotFoundError):
            _real.unlink(self._failing)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def _need_room(self, needed):
        if needed and self._full.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _open(self, path, call, flags, *_):
        self._need_room(flags & os.O_CREAT and not os.path.exists(path))
        return call()

    def _mkdir(self, path, call, *_):
        self._need_room(not os.path.exists(path))
        return call()

    def _allocate(self, path, call, offset, size):
        self._need_room(offset + size > os.path.getsize(path))
        return call()

    def _fallocate(self, path, call, size):
        return self._allocate(path, call, 0, size)

    def _pwrite(self, path, call, data, offset):
        return self._allocate(path, call, offset, len(data))

    def _sync(self, path, call):
        with suppress(FileNotFoundError):  # it is open, but deleted
            self._persist(path)

    def _replace(self, path, call, target):
        self._keep_inode(target)
        return call()

    def _unlink(self, path, call):
        self._keep_inode(path)
        return call()

    def _rmdir(self, path, call):
        if os.listdir(path):
            return call()
        return _real.rename(path, self._deleted / str(os.stat(path).st_ino))

    def _keep_inode(self, path):
        with suppress(FileNotFoundError, FileExistsError):
            os.link(path, self._deleted / str(os.stat(path).st_ino))

    def _persist(self, path):
        descriptor = _real.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # or an older copy might overtake a newer one
            status = os.fstat(descriptor)
            copy, gone = self._platter / f"{status.st_ino}.partial", set()
            if stat.S_ISDIR(status.st_mode):
                listing = _listing(descriptor)
                gone = {*json.loads(self._synced(status.st_ino) or "{}").values()} - {*listing.values()}
                copy.write_text(json.dumps(listing))
            else:
                copy.write_bytes(os.pread(descriptor, status.st_size, 0))
            _real.replace(copy, copy.with_suffix(""))
            for inode in gone:
                self._forget(inode)
        finally:
            os.close(descriptor)

    def _forget(self, inode):
        """Give back the space of what can no longer come back."""
        kept = self._deleted / str(inode)
        if is_folder := kept.is_dir():
            for child in json.loads(self._synced(inode) or "{}").values():
                self._forget(child)
        with suppress(FileNotFoundError):
            _real.unlink(self._platter / str(inode))
        with suppress(FileNotFoundError):
            (_real.rmdir if is_folder else _real.unlink)(kept)


def _path(subject, folder_descriptor):
    if isinstance(subject, int):
        return os.readlink(f"/proc/self/fd/{subject}")
    return os.path.join(_path(folder_descriptor, None) if folder_descriptor else "", os.fsdecode(subject))


def _listing(folder):
    with os.scandir(folder) as entries:
        return {entry.name: entry.inode() for entry in entries}


def _mix(old, new, random, survival, losses):
    """A file after a crash: each changed page is old, new, or some sectors of each."""
    if old == new:
        return new
    size, page = len(new if random.random() < survival else old), 8 * SECTOR
    losses[DROPPED] += len(range(size, len(new), page))
    mixed, new, lost = bytearray(old.ljust(size, b"\0")[:size]), new.ljust(size, b"\0")[:size], False
    for start in range(0, size, page):
        if mixed[start : start + page] == (whole := new[start : start + page]):
            continue
        if random.random() < survival:
            mixed[start : start + page] = whole
            losses[REORDERED] += lost
            continue
        torn = random.random() < survival
        for sector in random.sample(range(start, start + page, SECTOR), 4 * torn):
            mixed[sector : sector + SECTOR] = new[sector : sector + SECTOR]
        losses[TORN if torn else DROPPED] += 1
        lost = True
    return bytes(mixed)
