"""Lines of a word and its numbers, parsed and printed by compiled loops."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numpy import uint64
from numpy.typing import NDArray

from embedshard.arrays import Ids, Values
from embedshard.compiled import compiled, inlined
from embedshard.strings import Octets

_TAB, _NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _E = b"\t\n +-.0e"
_LOWER_CASE = 0x20
_MOST_BYTES = 17  # of a float32 and the space after it, as in -0.000123456789 or 1099511600000.0

_RANGE = 64
_POWERS = np.array([float(f"1e{k}") for k in range(-_RANGE, _RANGE + 1)])
_EXACT = 22  # the last power of ten that float64 holds exactly

_strtod_l = types.ExternalFunction("strtod_l", types.float64(types.int64, types.int64, types.int64))


def parse_lines(text: bytes, width: int, real: np.dtype[Any]) -> tuple[Values, Ids, int, int]:
    """Parse whole lines, up to the first that is neither blank nor a word and `width` numbers.

    Returns float64 rows that round to the same `real` numbers as Python's `float` does; for each the start and
    end of its word and its line's index; the number of lines passed; and the offset of the faulty line, or -1.
    """
    assert text.endswith(b"\n")  # which ends every loop
    most = len(text) // (2 * width + 2) + 1
    rows, spans = np.empty((most, width)), np.empty((most, 3), np.int64)
    count, lines, fault = _parse(np.frombuffer(text, np.uint8), rows, spans, real == np.float32, _c_locale())
    return rows[:count], spans[:count], lines, fault


def print_lines(heads: list[bytes], rows: Values) -> Any:
    """For each row its head, its numbers in the few digits that give them back exactly, and a newline."""
    if rows.dtype == np.float64:
        lines = (
            head + " ".join(map(repr, row.tolist())).encode() for head, row in zip(heads, rows, strict=True)
        )
        return b"\n".join(lines) + b"\n"
    joined = np.frombuffer(b"".join(heads), np.uint8)
    text = np.empty(len(joined) + _MOST_BYTES * rows.size, np.uint8)
    return text[: _print(joined, np.fromiter(map(len, heads), np.int64, len(heads)), rows, text)].data


@functools.cache
def _c_locale() -> int:
    """So that the decimal point is a point, whatever locale the program has set."""
    if sys.platform == "win32":
        # Both functions must come from one C runtime, and a process may have several.
        runtime = ctypes.cdll.ucrtbase
        binding.add_symbol("strtod_l", ctypes.cast(runtime._strtod_l, ctypes.c_void_p).value)
        runtime._create_locale.restype = ctypes.c_void_p
        return runtime._create_locale(0, b"C")  # 0 is LC_ALL
    newlocale = ctypes.CDLL(None).newlocale
    newlocale.restype = ctypes.c_void_p
    return newlocale(0, b"C", None)


@inlined
def _is_gap(byte: Any) -> Any:
    return (byte == _SPACE) | (byte == _TAB)


@inlined
def _after_gap(text: Octets, at: int) -> int:
    while _is_gap(text[uint64(at)]):
        at += 1
    return at


@inlined
def _after_field(text: Octets, at: int) -> int:
    while not _is_gap(text[uint64(at)]) and text[uint64(at)] != _NEWLINE:
        at += 1
    return at


@inlined
def _digits(text: Octets, at: int, value: Any) -> tuple[Any, int]:
    """`value` with more digits, and their end. It stops growing at 10¹⁸ or more."""
    while True:
        digit = uint64(np.int64(text[uint64(at)]) - _ZERO)
        if digit > uint64(9):
            return value, at
        if value < uint64(10**18):
            value = value * uint64(10) + digit
        at += 1


@inlined
def _scaled(value: float, exponent: int) -> float:
    """`value`·10^`exponent`, correctly rounded if the power is exact."""
    return (
        value / _POWERS[uint64(_RANGE - exponent)]
        if exponent < 0
        else value * _POWERS[uint64(_RANGE + exponent)]
    )


@inlined
def _is_near_a_tie(value: float) -> bool:
    """Whether an error in its last bits could change the normal float32 that it rounds to."""
    return abs(np.int64(np.float64(value).view(np.int64) & (2**29 - 1)) - 2**28) <= 8  # type: ignore[return-value]


@inlined
def _number(text: Octets, start: int, single: bool, locale: int) -> tuple[float, int]:
    """The field's value and end. The end is -1 if it is not a decimal number."""
    sign = text[uint64(start)]
    first = start + ((sign == _MINUS) | (sign == _PLUS))
    mantissa, at = _digits(text, first, uint64(0))
    exponent, count = 0, at - first
    if text[uint64(at)] == _POINT:
        mantissa, end = _digits(text, at + 1, mantissa)
        exponent, at = at + 1 - end, end
        count -= exponent
    if text[uint64(at)] | _LOWER_CASE == _E:
        mark = text[uint64(at + 1)]
        digits = at + 1 + ((mark == _MINUS) | (mark == _PLUS))
        power, at = _digits(text, digits, uint64(0))
        exponent += int(np.int64(min(power, uint64(2**40)))) * (-1 if mark == _MINUS else 1)
        count *= at > digits
    if count == 0 or not (_is_gap(text[uint64(at)]) or text[uint64(at)] == _NEWLINE):
        return 0.0, -1
    if count <= 19 or mantissa < uint64(10**18):  # no digit was dropped
        exact = mantissa <= uint64(2**53) and abs(exponent) <= _EXACT
        if exact or (single and -37 <= exponent <= _EXACT):
            value = _scaled(float(mantissa), exponent)
            if exact or not _is_near_a_tie(value):
                return value * (1 - 2 * (sign == _MINUS)), at
    return _strtod_l(np.int64(text.ctypes.data) + start, 0, locale), at


@inlined
def _word_with_gaps(text: Octets, start: int, end: int, width: int, locale: int) -> int:
    """The end of a word of several fields, in a line that ends at `end`, or -1.

    A number among its later fields is more likely a number too many, unless the line's first tab ends the word.
    """
    for _ in range(width):
        while end > start and _is_gap(text[end - 1]):
            end -= 1
        while end > start and not _is_gap(text[end - 1]):
            end -= 1
    tabbed = False
    while end > start and _is_gap(text[end - 1]):
        end -= 1
        tabbed |= text[end] == _TAB
    for at in range(start, end):
        if text[at] == _TAB:
            return -1
        if text[at] == _SPACE and not tabbed and _number(text, at + 1, True, locale)[1] >= 0:
            return -1
    return end if end > start else -1


@compiled
def _parse(text: Octets, rows: Values, spans: Ids, single: bool, locale: int) -> tuple[int, int, int]:
    count = line = at = 0
    width = rows.shape[1]
    while at < len(text):
        start = at = _after_gap(text, at)
        if text[at] != _NEWLINE:
            word_end = _after_field(text, start)
            for attempt in range(2):
                at, column = _after_gap(text, word_end), 0
                while column < width:
                    rows[count, uint64(column)], end = _number(text, at, single, locale)
                    if end < 0:
                        break
                    at, column = _after_gap(text, end), column + 1
                if column == width and text[at] == _NEWLINE:
                    break
                while text[at] != _NEWLINE:
                    at += 1
                word_end = _word_with_gaps(text, start, at, width, locale)
                if attempt or word_end < 0:
                    return count, line, start
            spans[count, 0], spans[count, 1], spans[count, 2] = start, word_end, line
            count += 1
        at, line = at + 1, line + 1
    return count, line, -1


@inlined
def _shortest(value: float) -> tuple[Any, int]:
    """For a positive float32: digits, and the power of ten to multiply them by. Nine digits always suffice."""
    power = ((np.float64(value).view(np.int64) >> 52) - 1023) * 1233 >> 12
    power += value >= _POWERS[uint64(_RANGE + power + 1)]
    exponent = int(power) - 8
    digits = np.rint(value * _POWERS[uint64(_RANGE - exponent)])
    if exponent >= -_EXACT:
        for shorter in range(exponent + 1, exponent + 4):
            rounded = np.rint(value * _POWERS[uint64(_RANGE - shorter)])
            back = _scaled(rounded, shorter)
            if np.float32(back) != value or _is_near_a_tie(back):
                break
            digits, exponent = rounded, shorter
    whole = uint64(digits)
    while whole % uint64(10) == 0:
        whole, exponent = whole // uint64(10), exponent + 1
    return whole, exponent


@inlined
def _put(text: Octets, at: int, digits: Any, before: int, after: int) -> int:
    """Write digits with a point among them, padded with zeros on the left."""
    point = at + before
    for place in range(point + after, point, -1):
        text[uint64(place)], digits = _ZERO + digits % uint64(10), digits // uint64(10)
    text[uint64(point)] = _POINT
    for place in range(point - 1, at - 1, -1):
        text[uint64(place)], digits = _ZERO + digits % uint64(10), digits // uint64(10)
    return point + 1 + after


@compiled
def _print(heads: Octets, lengths: Ids, rows: NDArray[Any], text: Octets) -> int:
    """Every number has a point, so that no line looks like a header."""
    at = head = 0
    for row in range(len(rows)):
        for _ in range(lengths[row]):
            text[at] = heads[head]
            at, head = at + 1, head + 1
        for value in rows[row]:
            text[uint64(at)] = _MINUS
            at += np.signbit(value)
            digits, exponent = _shortest(np.float64(abs(value))) if value else (uint64(0), 0)
            count = 1
            for k in range(1, 9):
                count += digits >= _POWERS[_RANGE + k]
            if count + exponent < -3:
                at = _put(text, at, digits * uint64(10 if count == 1 else 1), 1, max(count - 1, 1))
                power = 1 - count - exponent
                text[at], text[at + 1], text[at + 2], text[at + 3] = (
                    _E,
                    _MINUS,
                    _ZERO + power // 10,
                    _ZERO + power % 10,
                )
                at += 4
            elif exponent < 0:
                at = _put(text, at, digits, max(count + exponent, 1), -exponent)
            else:
                at = _put(text, at, digits * uint64(_POWERS[_RANGE + exponent + 1]), count + exponent, 1)
            text[uint64(at)] = _SPACE
            at += 1
        text[at - 1] = _NEWLINE
    return at
