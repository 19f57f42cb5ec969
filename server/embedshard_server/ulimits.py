"""What a shard needs of `ulimit -d` and `ulimit -v`, and the words for errors about them.

This imports only the standard library, because a limit may be too low to load NumPy or numba.
"""

import os
import resource
import threading

_MIB = 2**20
_FLAGS = {"RLIMIT_DATA": "-d", "RLIMIT_AS": "-v"}
# These were read from /proc/PID/status of a shard that had compiled all of its kernels, and rounded up. The limits
# also count memory that is mapped but never touched, such as the stacks of threads.
_MAPPED_BYTES = {"RLIMIT_DATA": 480 * _MIB, "RLIMIT_AS": 1056 * _MIB}
_USUAL_STACK = 8 * _MIB
_SMALL_STACK = 2 * _MIB  # what glibc gives a thread when ulimit -s is unlimited
_OWN_THREADS = 24  # the sizes above include a usual stack for each
_GRPC_THREADS = min(os.cpu_count() or 1, 16)  # gRPC starts a thread for each core


def mapped_bytes(name: str) -> int:
    """How much of the limit `name` a shard takes before it has any rows."""
    return _MAPPED_BYTES[name] + _GRPC_THREADS * _stack() + _OWN_THREADS * (_stack() - _USUAL_STACK)


def shrink_stacks() -> None:
    """Under a limit, give new threads small stacks, so that the clients' threads leave room for those of a save."""
    if _limits():
        threading.stack_size(_SMALL_STACK)


def shortage() -> str | None:
    """An error message if a limit is too low for a shard even to start."""
    for name, size in _limits().items():
        if size < mapped_bytes(name):
            way_out = "raise that limit"
            if _stack() > _USUAL_STACK:
                way_out += f", or lower ulimit -s, which gives each thread a stack of {_stack() // _MIB} MiB"
            return (
                f"there is too little memory: {_describe(name, size)}, and a shard needs "
                f"{mapped_bytes(name) // _MIB} MiB before it has any rows; {way_out}"
            )
    return None


def advice() -> str:
    """The end of an error about a lack of memory or threads. It is empty if neither limit is set."""
    if not (limits := _limits()):
        return ""
    return (
        f"; {' and '.join(_describe(name, size) for name, size in limits.items())}, of which each connected "
        f"client's thread takes {_SMALL_STACK // _MIB} MiB; raise the limit, connect fewer clients "
        "or lower --memory-budget"
    )


def _describe(name: str, size: int) -> str:
    return f"{name} (ulimit {_FLAGS[name]}) is {size // _MIB} MiB"


def _limits() -> dict[str, int]:
    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in _FLAGS}
    return {name: size for name, size in limits.items() if size != resource.RLIM_INFINITY}


def _stack() -> int:
    """glibc gives each thread a stack of the size of `ulimit -s`, or a small one if that is unlimited (-1)."""
    return max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK)
