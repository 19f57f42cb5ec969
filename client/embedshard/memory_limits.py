"""How much memory this process may use: the machine's, that of its control groups, and its own resource limits."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_OWN_PROCESS = Path("/proc/self")
_MACHINE_MEMORY = Path("/proc/meminfo")
# Version 1 reports the lowest limit of all ancestors in memory.stat, including those that a container cannot see.
_CGROUP_LIMITS = {
    "memory.max": r"^(\d+)",
    "memory.high": r"^(\d+)",
    "memory.limit_in_bytes": r"^(\d+)",
    "memory.stat": r"(?m)^hierarchical_memory_limit (\d+)",
}


class Limit(NamedTuple):
    size: int  # in bytes
    source: str  # what sets it, in words for an error


@functools.cache
def host_memory() -> int:
    """The lowest of all limits on this process's memory, in bytes."""
    return min(shared_limit().size, *process_limits().values(), sys.maxsize)


def shared_limit() -> Limit:
    """The memory that this process shares with its children: the machine's, or the lowest limit of a control group."""
    limits = [limit for folder in _cgroup_folders() for limit in _limits_in(folder)]
    return min([Limit(_physical_memory(), "the machine's memory"), *limits])


def process_limits() -> dict[str, int]:
    """The resource limits that are set, by name. Each child process has the whole of such a limit to itself."""
    if sys.platform != "linux":  # macOS does not enforce them, and Windows has none
        return {}
    import resource

    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in ("RLIMIT_DATA", "RLIMIT_AS")}
    return {name: size for name, size in limits.items() if size != resource.RLIM_INFINITY}


def available_memory() -> int:
    """What is left now of the machine's memory and of each control group's limit, whichever is least.

    Cached files count as available, since Linux drops them when it needs to. Files on tmpfs do not. Half of the
    machine always counts, since its reading leaves out swap and ZFS's cache, and on a desktop is soon out of date.
    """
    found = re.search(r"(?m)^MemAvailable: *(\d+) kB", _text(_MACHINE_MEMORY))
    left = [max(int(found[1]) * 1024, _physical_memory() // 2) if found else _physical_memory()]
    for folder in _cgroup_folders():
        counters = dict(re.findall(r"(?m)^(\w+) (\d+)$", _text(folder / "memory.stat")))
        names = ("anon", "shmem") if "anon" in counters else ("total_rss", "total_shmem")  # version 2, or 1
        used = sum(int(counters.get(name, 0)) for name in names)
        left += [limit.size - used for limit in _limits_in(folder)]
    return min(left)


def is_tmpfs(path: Path) -> bool:
    """Whether files at `path`, which need not exist yet, are kept in memory."""
    for folder in (path, *path.absolute().parents):
        with suppress(OSError):
            device = folder.stat().st_dev
            mount = rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs|devtmpfs) "
            return bool(re.search(mount, _text(_OWN_PROCESS / "mountinfo")))
    return False


def oom_kills() -> int:
    """How many processes of this one's control group the OOM killer has ended, or 0 if Linux does not tell."""
    for folder in _cgroup_folders():
        for name in ("memory.events", "memory.oom_control"):
            if found := re.search(r"(?m)^oom_kill (\d+)", _text(folder / name)):
                return int(found[1])
    return 0


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total physical memory
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _limits_in(folder: Path) -> Iterator[Limit]:
    for name, pattern in _CGROUP_LIMITS.items():
        if found := re.search(pattern, _text(folder / name)):
            yield Limit(int(found[1]), f"the limit in {folder / name}")


def _cgroup_folders() -> Iterator[Path]:
    """This process's control groups for memory, of both versions, and all of their ancestors that it can see."""
    own = {}
    for line in _text(_OWN_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_OWN_PROCESS / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if (group := own.get(filesystem.partition(" ")[0])) is not None:
            root, mount_point = (_unescaped(field) for field in mount.split(" ")[3:5])
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, ancestor) for ancestor in (below, *below.parents))


def _unescaped(field: str) -> str:
    """Linux writes a space or a backslash in mountinfo as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
