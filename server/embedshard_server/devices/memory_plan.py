"""Divides the host's memory among a shard's rows, its writes on their way, and the processes themselves."""

from dataclasses import dataclass

from embedshard.errors import InvalidArgument
from embedshard.memory_limits import Limit, available_memory, process_limits, shared_limit
from embedshard_server.sizes import format_size
from embedshard_server.ulimits import mapped_bytes

_MIB = 2**20
# These were read from /proc/PID/status of a shard that had compiled all of its kernels, and rounded up.
_SERVER_BYTES = 192 * _MIB  # the supervisor, a health probe, and the libraries that all processes share
_SUPERVISOR_BYTES = 64 * _MIB  # the part of that which is in use before any shard starts
_SHARD_BYTES = 192 * _MIB
_CUDA_BYTES = 512 * _MIB  # an allowance for the driver, the compiler and pinned buffers
_BUFFER_BYTES = 192 * _MIB  # for gRPC's messages and the files of snapshots; a small shard fills fewer
_LEAST_ROOM = 16 * _MIB


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes in bytes, for one shard. None depends on the moment, so a restarted shard gets the same plan."""

    default_budget: int  # for rows and their index
    unshared_budget: int  # the default if other programs and files on tmpfs took no memory
    largest_budget: int  # leaves only the least that writes need
    recovery_budget: int  # leaves nothing for requests, which do not run during a recovery
    largest_write: int
    backlog: int  # for records that wait for the log, and again for old rows that wait for each snapshot or checkpoint
    files: int  # for the server's files on tmpfs


def memory_of_others(own_files: int) -> int:
    """The memory that other programs hold now, before any shard starts. `own_files` is the server's bytes on tmpfs."""
    return max(shared_limit().size - available_memory() - own_files - _SUPERVISOR_BYTES, 0)


def plan_memory(
    sharers: int, budget: int | None = None, *, on_gpu: bool = False, others: int = 0, tmpfs_copies: int = 0
) -> MemoryPlan:
    """Plan for one of `sharers` shards on this machine. Raises if they, or the host memory `budget`, cannot fit.

    The default budget leaves out the bytes that `others` hold, and room for `tmpfs_copies` of the rows in files.
    Neither makes the plan raise or limits a recovery, so a data folder that opened once opens again.
    """
    room, limit = _room(sharers, _CUDA_BYTES * on_gpu)
    cause = f"{limit.source} is {format_size(limit.size)}"
    if room < _LEAST_ROOM:
        fitting = sum(_room(count, _CUDA_BYTES * on_gpu)[0] >= _LEAST_ROOM for count in range(1, sharers))
        raise InvalidArgument(
            f"there is too little memory for {sharers} shard(s): {cause}, which has room for {fitting}; "
            f"allow {format_size(_LEAST_ROOM - room)} more for each shard"
        )
    whole, largest = room, _without_buffers(room) * 15 // 16 // _MIB * _MIB
    if budget and budget > largest:
        raise InvalidArgument(
            f"a memory budget of {format_size(budget)} for each of {sharers} shard(s) does not fit: {cause}, and the "
            f"server itself needs a part of it; give --memory-budget {largest // _MIB}MiB or less, or allow more memory"
        )
    free = max(_shared_room(sharers, _CUDA_BYTES * on_gpu, others), _LEAST_ROOM)
    # The rows take at most three quarters of their share, and so does each copy of them.
    room = _without_buffers(min(whole, max(free * 4 // (4 + 3 * tmpfs_copies), _LEAST_ROOM)))
    default = room * 3 // 4
    # Half of the rest is for one large write. Small writes, the log, a snapshot and a checkpoint get an eighth each.
    rest = room - max(default, budget or 0)
    return MemoryPlan(
        default_budget=default,
        unshared_budget=_without_buffers(whole) * 3 // 4,
        largest_budget=largest,
        recovery_budget=whole,
        largest_write=rest // 2,
        backlog=rest // 8,
        files=max(free - (budget or default) - rest - min(_BUFFER_BYTES, room // 2), 0),
    )


def _without_buffers(room: int) -> int:
    return room - min(_BUFFER_BYTES, room // 3)


def _shared_room(sharers: int, extra: int, others: int = 0) -> int:
    """What the machine or the control group leaves to a shard after the process itself."""
    return (shared_limit().size - others - _SERVER_BYTES) // sharers - _SHARD_BYTES - extra


def _room(sharers: int, extra: int) -> tuple[int, Limit]:
    """What the tightest limit leaves to a shard after the process itself, and that limit."""
    rooms = [(_shared_room(sharers, extra), shared_limit())]
    for name, size in process_limits().items():
        rooms.append((size - mapped_bytes(name) - extra, Limit(size, f"{name} (ulimit)")))
    return min(rooms)
