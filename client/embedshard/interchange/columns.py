"""Files of named arrays or columns: which are the rows, the ids and the words, and how they are read."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedshard.errors import InvalidState
from embedshard.interchange.listing import Listing
from embedshard.interchange.source import Piece, Reading, Source, Words, check_width, piece_rows, split_words
from embedshard.interchange.words import LONGEST_WORD
from embedshard.spec import DTYPES

_NAMES = {"rows": ("rows", "row"), "ids": ("ids", "id"), "words": ("words", "word", "word_lengths")}


class Array(NamedTuple):
    """An array in a file. `read(first, count)` gives a stretch along its first axis; ask for them in order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], NDArray[Any]]


class Tensor(NamedTuple):
    """An array to write, in stretches along its first axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    parts: Iterator[NDArray[Any]]

    def write(self, file: IO[bytes]) -> None:
        for part in self.parts:
            file.write(part.astype(self.dtype, copy=False).view(np.uint8).data)


def choose(kinds: Mapping[str, str], reading: Reading) -> tuple[str, str | None, str | None]:
    """The names of the rows, ids and words. `kinds` says which of these each name could be, or ""."""
    given = {"rows": reading.rows_from, "ids": reading.ids_from, "words": reading.words_from}
    listed = ", ".join(f"{name!r:.100}" for name in list(kinds)[:20]) + ", …" * (len(kinds) > 20)
    for role, name in given.items():
        if name is not None and not (isinstance(name, str) and name in kinds):
            raise InvalidState(f"it has no {name!r:.100}; set {role}_from to one of {listed}")
    usual = {role: next((name for name in names if name in kinds), None) for role, names in _NAMES.items()}
    rows = given["rows"] or usual["rows"]
    if rows is None:
        fitting = [name for name, kind in kinds.items() if kind == "rows"]
        if not fitting:
            raise InvalidState(f"it holds no rows of numbers, only {listed or 'nothing'}")
        if len(fitting) > 1:
            some = ", ".join(f"{name!r:.100}" for name in sorted(fitting, key=lambda n: "emb" not in n)[:20])
            raise InvalidState(
                f"it holds {len(fitting)} arrays of rows; set rows_from to one, such as {some}"
            )
        rows = fitting[0]
    keys = given if given["ids"] or given["words"] else usual
    if not (keys["ids"] or keys["words"] or given["rows"]):
        for name, kind in kinds.items():
            if kind in ("ids", "words") and name != rows:
                raise InvalidState(
                    f"{name!r:.100} may hold the {kind}: if so, set {kind}_from to it; "
                    f"if row i is id i, set rows_from to {rows!r:.100}"
                )
    return rows, keys["ids"], keys["words"]


def source_of(arrays: Mapping[str, Array], reading: Reading) -> Source:
    rows_name, ids_name, words_name = choose({name: _kind(array) for name, array in arrays.items()}, reading)
    for name in filter(None, (rows_name, ids_name, words_name)):
        if arrays[name].dtype.hasobject:
            raise InvalidState(
                f"{name!r:.100} holds pickled objects, which are never loaded; save plain numbers or strings"
            )
    rows = arrays[rows_name]
    if len(rows.shape) not in (1, 2) or not (rows.dtype.kind in "fiu" or rows.dtype.name in DTYPES):
        raise InvalidState(f"{_described(rows_name, rows)}; expected real numbers in the shape (rows, width)")
    count, width = rows.shape[0], check_width(math.prod(rows.shape[1:]))

    def column(name: str, kind: str) -> Array:
        if arrays[name].shape != (count,) or _kind(arrays[name]) != kind:
            expected = "integers" if kind == "ids" else "strings"
            raise InvalidState(
                f"{_described(name, arrays[name])}; expected {count} {expected}, one for each row"
            )
        return arrays[name]

    ids, step = column(ids_name, "ids") if ids_name else None, piece_rows(width, rows.dtype.itemsize)
    words: Callable[[int, int], Words] | None = None
    if words_name == "word_lengths":
        words = _PackedWords(column(words_name, "ids"), arrays.get("word_bytes"))
    elif words_name:
        strings = column(words_name, "words")
        words, step = _string_reader(strings), min(step, piece_rows(1, strings.dtype.itemsize or 1))

    def pieces(_real: np.dtype[Any]) -> Iterator[Piece]:
        for first in range(0, count, step):
            size = min(step, count - first)
            yield Piece(
                rows.read(first, size).reshape(size, width),
                ids.read(first, size) if ids else None,
                words(first, size) if words else None,
                np.arange(first, first + size),
                (first + size) / count,
            )

    return Source(width, rows.dtype.name if rows.dtype.name in DTYPES else "float32", "row", pieces)


def tensors_of(listing: Listing, dtype: np.dtype[Any]) -> dict[str, Tensor]:
    count = listing.count
    tensors = {
        "ids": Tensor((count,), np.dtype(np.int64), listing.ids()),
        "rows": Tensor((count, listing.spec.width), dtype, listing.rows()),
    }
    if listing.with_words:
        for name, spool in ("word_lengths", listing.word_lengths), ("word_bytes", listing.word_bytes):
            tensors[name] = Tensor((spool.size,), spool.dtype, spool.parts())
    return tensors


def common_dtype(listing: Listing) -> np.dtype[Any]:
    """The table's type, or for bfloat16, which few formats have, float32."""
    return listing.spec.real if listing.spec.dtype == "bfloat16" else np.dtype(listing.spec.dtype)


def array_at(file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array in C order."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def read(first: int, count: int) -> NDArray[Any]:
        if file.tell() != offset + first * row_bytes:
            file.seek(offset + first * row_bytes)
        data = file.read(count * row_bytes)
        if len(data) < count * row_bytes:
            raise InvalidState("it is cut short")
        return np.ndarray((count, *shape[1:]), dtype, data)

    return Array(shape, dtype, read)


def check_utf8(words: Words, first: int) -> Words:
    try:
        b"\n".join(filter(None, words)).decode()
    except UnicodeDecodeError as error:
        ends = np.cumsum([len(word) + 1 if word else 0 for word in words])
        at = ends.searchsorted(error.start, "right")
        raise InvalidState(f"row {first + at}: the word {words[at]!r:.80} is not UTF-8") from None
    return words


def _kind(array: Array) -> str:
    if len(array.shape) == 2 and (array.dtype.kind == "f" or array.dtype.name in DTYPES):
        return "rows"
    if len(array.shape) == 1 and array.dtype.kind in "iuUSO":
        return "ids" if array.dtype.kind in "iu" else "words"
    return "rows" if array.dtype.hasobject and array.shape else ""


def _described(name: str, array: Array) -> str:
    return f"{name!r:.100} holds {array.dtype!s:.100} in the shape {array.shape}"


def _string_reader(strings: Array) -> Callable[[int, int], Words]:
    if strings.dtype.itemsize > 4 * LONGEST_WORD:
        raise InvalidState(f"its strings are {strings.dtype}; a word has at most {LONGEST_WORD:,} bytes")

    def read(first: int, count: int) -> Words:
        array = strings.read(first, count)
        if array.dtype.kind == "S":
            return check_utf8(array.tolist(), first)
        if array.view(f"{array.dtype.byteorder}u4").max(initial=0) > 0x10FFFF:
            raise InvalidState(f"it is damaged: a word from row {first} on is not Unicode")
        return check_utf8([word.encode(errors="surrogatepass") for word in array.tolist()], first)

    return read


class _PackedWords:
    def __init__(self, lengths: Array, data: Array | None) -> None:
        if data is None or len(data.shape) != 1 or data.dtype != np.uint8:
            raise InvalidState("'word_lengths' needs 'word_bytes' beside it, a flat array of uint8")
        self._lengths, self._data, self._at = lengths, data, 0

    def __call__(self, first: int, count: int) -> Words:
        lengths = self._lengths.read(first, count).astype(np.int64)
        start, self._at = self._at, self._at + int(lengths.clip(0, LONGEST_WORD).sum())
        left, last = self._data.shape[0] - self._at, first + count == self._lengths.shape[0]
        if lengths.min() < -1 or lengths.max() > LONGEST_WORD or left < 0 or (last and left):
            raise InvalidState("it is damaged: 'word_lengths' does not fit 'word_bytes'")
        return check_utf8(split_words(self._data.read(start, self._at - start).tobytes(), lengths), first)
