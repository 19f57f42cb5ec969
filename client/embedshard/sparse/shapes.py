"""Check shapes, and allocate dense arrays only where they fit in memory."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embedshard.errors import DimensionMismatch, InvalidArgument
from embedshard.memory_limits import host_memory

Shape = tuple[int, ...]

MOST_ELEMENTS = 2**63 - 1
_MOST_AXES = 63  # one below NumPy's limit, which its coordinate functions need


def check_type(value: Any, kind: type, what: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgument(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")


def as_tuple(items: Any, what: str) -> tuple[Any, ...]:
    """The items of a sequence, or a lone item."""
    if isinstance(items, set | frozenset):
        raise InvalidArgument(f"{what} cannot be the set {items!r:.80}, which has no order; pass a list")
    return tuple(items) if np.iterable(items) and not isinstance(items, str) else (items,)


def as_integer(value: Any, what: str) -> int:
    """A Python or NumPy integer; never a float or a bool."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidArgument(f"{what} must be an integer, not {value!r}")


def as_length(value: Any, what: str, least: int = 0) -> int:
    """An integer from `least` up that fits int64."""
    length = as_integer(value, what)
    if not least <= length <= MOST_ELEMENTS:
        raise DimensionMismatch(f"{what} is {length}; it must be at least {least} and fit in int64")
    return length


def as_shape(shape: Any) -> Shape:
    """One or more lengths, whose product fits int64."""
    given = as_tuple(shape, "a shape")
    if not 1 <= len(given) <= _MOST_AXES:
        raise DimensionMismatch(
            f"shape {given} has {len(given)} axes; it needs axis 0, and at most {_MOST_AXES}"
        )
    lengths, size = [], 1
    for axis, value in enumerate(given):
        lengths.append(as_length(value, f"the length of axis {axis}"))
        size *= max(lengths[-1], 1)
        if size > MOST_ELEMENTS:
            raise DimensionMismatch(
                f"shape {given} overflows int64 at axis {axis}; it must hold under 2**63 elements"
            )
    return tuple(lengths)


def check_fits(shape: Shape, dtype: DTypeLike, advice: str = "keep it sparse") -> None:
    """Refuse a dense array that is larger than memory."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) > host_memory():
        raise _too_large(f"a dense {np.dtype(dtype)} array of shape {shape} takes", size, advice)


def check_all_fit(shapes: list[Shape], dtype: DTypeLike, advice: str) -> None:
    """Refuse dense arrays that together are larger than memory."""
    if (size := sum(map(math.prod, shapes)) * np.dtype(dtype).itemsize) > host_memory():
        raise _too_large(f"dense {np.dtype(dtype)} arrays of shapes {shapes!r:.200} take", size, advice)


def _too_large(subject: str, size: int, advice: str) -> InvalidArgument:
    return InvalidArgument(
        f"{subject} {size / 2**30:,.1f} GiB, but there is {host_memory() / 2**30:,.1f} GiB of memory; {advice}"
    )


def zeros(shape: Shape, dtype: DTypeLike, advice: str = "keep it sparse") -> NDArray[Any]:
    """`np.zeros`, after `check_fits`."""
    check_fits(shape, dtype, advice)
    return np.zeros(shape, dtype)


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Make an array that nobody else holds read-only, and return a view of it."""
    array.setflags(write=False)
    return array.view()
