"""The limits that clients and shards both enforce. `docs/limits.md` lists them for users."""

import math
from numbers import Integral, Real
from typing import Any

from embedshard.errors import InvalidArgument

# Gradients and weights stay within this size, and hyperparameters within theirs, so that no optimizer's
# float32 state can overflow, whatever it holds already. That lets a client refuse a push on its own.
LARGEST_VALUE = 2.0**40
LARGEST_FLOAT16 = 65504.0
LARGEST_RATE = 2.0**20
LARGEST_DECAY = 2.0**10
SMALLEST_EPS = 1.2e-38  # GPUs flush anything smaller to zero

WIDTH = 2**17
NAME_BYTES = 255
TABLES = 4096

BLOCK_ROWS = 2**15
BLOCK_BYTES = 2**21
MESSAGE_BYTES = 2**26
SEGMENTS = 32  # that a client has lent at a time
SEGMENT_BYTES = 2**28
PLAIN_IDS = 2**22  # in one `Lookup` or `Push`

STREAMS = 2048
IDLE_WRITERS = 4 * STREAMS  # that a shard remembers though they have no stream; and as many groups
UNACKNOWLEDGED_WRITES = 1024  # of one client
REQUEST_BYTES = 2**24  # on a stream
REQUEST_OPERATIONS = 2**16  # reads and pieces of writes
WRITE_BLOCKS = 2**18


def check_number(name: str, value: Any, low: float, high: float, *, below: bool = False) -> float:
    """`value` as a float, if it lies from `low` up to `high`, or to just `below` it."""
    try:
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        number = math.inf
    if not low <= number <= high or (below and number == high):
        bound = "below" if below else "at most"
        raise InvalidArgument(
            f"{name} must be a number, at least {low:g} and {bound} {high:g}, not {value!r}"
        )
    return number


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    """`value` as an int, if it lies from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InvalidArgument(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def check_name(name: Any) -> str:
    """A table's name, if it is printable text of a bounded length."""
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= NAME_BYTES:
        raise InvalidArgument(f"a name must be 1 to {NAME_BYTES} bytes of printable text, not {name!r:.300}")
    return name
