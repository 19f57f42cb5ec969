"""The rows that an export holds, in the order in which it writes them. They are kept in temporary files."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np

from embedshard.arrays import Ids, Values
from embedshard.errors import InvalidArgument
from embedshard.hashing import hash_ids
from embedshard.interchange.download import Pages
from embedshard.interchange.progress import Report
from embedshard.interchange.source import Words, piece_rows, split_words
from embedshard.interchange.spool import SortedRows, Spool
from embedshard.spec import TableSpec

_IDS_AT_ONCE = 2**16


class Vocabulary:
    """All of a table's words, whether or not they have rows. A word's rank is its place in the import."""

    def __init__(self, batches: Iterable[list[bytes]], folder: Path, files: ExitStack) -> None:
        self.ids, by_id, ranks = (Spool(np.int64, folder, files) for _ in range(3))
        self.lengths, self.bytes = Spool(np.int32, folder, files), Spool(np.uint8, folder, files)
        for words in batches:
            ids = hash_ids(words)
            for spool in (self.ids, by_id, ranks):
                spool.add(ids)
            self.lengths.add(np.fromiter(map(len, words), np.int32, len(words)))
            self.bytes.add(np.frombuffer(b"".join(words), np.uint8))
        self._by_id, self._ranks = by_id.mapped(), ranks.mapped()
        self._by_id.sort()
        for first in range(0, self.ids.size, _IDS_AT_ONCE):
            ids = self.ids.read(first, _IDS_AT_ONCE)
            self._ranks[_find(self._by_id, ids)] = np.arange(first, first + len(ids))

    def ranks(self, ids: Ids) -> Ids:
        """Those of these ids' words, and -1 for an id that has none."""
        found = _find(self._by_id, ids)
        return np.where(found < 0, -1, self._ranks[found]) if self.ids.size else found


class Listing:
    """Rows with words come first, in the order of their import, and then the others by ascending id."""

    def __init__(self, spec: TableSpec, format: str, folder: Path, files: ExitStack, report: Report) -> None:
        self.spec, self.format = spec, format
        self.count = 0
        self.with_words = 0  # how many rows have one
        self.word_lengths = Spool(np.int32, folder, files)
        self.word_bytes = Spool(np.uint8, folder, files)
        self._ids = Spool(np.int64, folder, files)
        self._by_rank, self._by_id = (SortedRows(spec.width, spec.real, folder, files) for _ in range(2))
        self._report = report

    def fill(self, pages: Pages, vocabulary: Vocabulary, skip_wordless: bool) -> None:
        for ids, rows in pages:
            ranks = vocabulary.ranks(ids)
            has_word = ranks >= 0
            if has_word.all():
                self._by_rank.add(ranks, rows)
                continue
            if has_word.any():
                self._by_rank.add(ranks[has_word], rows[has_word])
                ids, rows = ids[~has_word], rows[~has_word]
            if not skip_wordless:
                self._by_id.add(ids, rows)
        self._by_rank.finish()
        self._by_id.finish()
        self._list_words(vocabulary)
        self.with_words = self._ids.size
        for first in range(0, len(self._by_id.keys), _IDS_AT_ONCE):
            self._ids.add(ids := self._by_id.keys[first : first + _IDS_AT_ONCE])
            if self.with_words:
                self.word_lengths.add(np.full(len(ids), -1))
        self.count = self._ids.size
        if self.format == "npy":
            self.count = self.spec.rows or self._check_no_gap()

    def ids(self) -> Iterator[Ids]:
        return self._ids.parts()

    def rows(self) -> Iterator[Values]:
        """Each piece is read while the one before is written."""
        if self.format == "npy" and self.spec.rows:
            pieces = self._with_first_values()
        else:
            pieces = (rows for _, rows in chain(self._by_rank.pieces(), self._by_id.pieces()))
        with ThreadPoolExecutor(1, "embedshard-export") as thread:
            ahead, done = thread.submit(next, pieces, None), 0
            while (rows := ahead.result()) is not None:
                ahead = thread.submit(next, pieces, None)
                yield rows
                done += len(rows)
                self._report(done / self.count)

    def pieces(self) -> Iterator[tuple[Ids, Values, Words | None]]:
        row = byte = 0
        for rows in self.rows():
            words = None
            if self.with_words:
                lengths = self.word_lengths.read(row, len(rows))
                data = self.word_bytes.read(byte, int(lengths.clip(0).sum())).tobytes()
                words = split_words(data, lengths)
                byte += len(data)
            yield self._ids.read(row, len(rows)), rows, words
            row += len(rows)

    def _list_words(self, vocabulary: Vocabulary) -> None:
        """List the words that have a row."""
        byte = 0
        for first in range(0, vocabulary.ids.size, _IDS_AT_ONCE):
            ids, lengths = (
                vocabulary.ids.read(first, _IDS_AT_ONCE),
                vocabulary.lengths.read(first, _IDS_AT_ONCE),
            )
            data = vocabulary.bytes.read(byte, int(lengths.sum()))
            byte += len(data)
            has_row = _find(self._by_rank.keys, np.arange(first, first + len(ids))) >= 0
            self._ids.add(ids[has_row])
            self.word_lengths.add(lengths[has_row])
            self.word_bytes.add(data[has_row.repeat(lengths)])

    def _check_no_gap(self) -> int:
        """The number of rows, if their ids are 0, 1, 2..."""
        for first in range(0, self.count, _IDS_AT_ONCE):
            found = _find(self._by_id.keys, np.arange(first, min(first + _IDS_AT_ONCE, self.count)))
            if found.min() < 0:
                raise InvalidArgument(
                    f"in a .npy file row i is id i, but table {self.spec.name!r} has {self.count:,} rows and none "
                    f"for id {first + found.argmin()}; export to .npz, .safetensors or .parquet, which keep ids "
                    "and words"
                )
        return self.count

    def _with_first_values(self) -> Iterator[Values]:
        """The rows of all ids below `count`. A lookup of those that were not stored could see a later write."""
        from embedshard.checkpoints.reader import first_values

        step, first = piece_rows(self.spec.width, self.spec.real.itemsize), 0
        nothing = np.empty(0, np.int64), np.empty((0, self.spec.width), self.spec.real)
        for ids, stored in chain(self._by_id.pieces(), [nothing]):
            end = int(ids[-1]) + 1 if len(ids) else self.count
            for start in range(first, end, step):
                stop = min(start + step, end)
                inside = slice(*ids.searchsorted([start, stop]))
                rows = stored[inside]
                if len(rows) < stop - start:
                    rows = first_values(self.spec, np.arange(start, stop))
                    rows[ids[inside] - start] = stored[inside]
                yield rows
            first = end


def _find(ascending: Ids, ids: Ids) -> Ids:
    """Each id's index in `ascending`, or -1."""
    found = np.full(len(ids), -1)
    if len(ascending):
        order = ids.argsort()  # a search in order stays within the cache
        found[order] = ascending.searchsorted(ids[order]).clip(max=len(ascending) - 1)
        found[ascending[found] != ids] = -1
    return found
