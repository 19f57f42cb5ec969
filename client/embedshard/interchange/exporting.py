"""Write a table to a file, which appears whole or not at all."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from embedshard.errors import Conflict, InvalidArgument, Replaced, StorageError
from embedshard.files import drop_cached_pages, place_if_free
from embedshard.interchange import formats
from embedshard.interchange.download import Pages, download
from embedshard.interchange.importing import naming, pinned
from embedshard.interchange.listing import Listing, Vocabulary
from embedshard.interchange.progress import Report, reporter
from embedshard.interchange.words import stored_words
from embedshard.limits import check_name
from embedshard.spec import TableSpec
from embedshard.wire import embedshard_pb2 as pb

if TYPE_CHECKING:
    from embedshard.client import Client

_WRITEBACK_BYTES = 2**25  # more than a piece takes in any format
_EXISTS = "it exists; choose another name, or set overwrite"


def export_table(
    client: "Client",
    name: str,
    path: Any,
    format: str | None,
    overwrite: bool,
    numeric_ids: bool,
    skip_wordless: bool,
    progress: bool | Report,
) -> int:
    path = formats.as_path(path)
    client.flush()
    catalog = client._connection.call("GetCatalog", pb.GetCatalogRequest(name=check_name(name)))
    table, *words = (pinned(client, table) for table in catalog.tables)
    with naming(f"cannot export to {str(path)!r}"), ExitStack() as stack:
        format = formats.format_of(path, format)
        formats.check_applies(format, formats.TEXT, numeric_ids=numeric_ids, skip_wordless=skip_wordless)
        module, path = formats.module_of(format), Path(os.path.realpath(path))
        report = stack.enter_context(reporter(progress, f"Exporting {name}"))
        file = stack.enter_context(_new_file(path, overwrite))

        shown = 0.0

        def advance(done: float) -> None:
            """The bar does not go back when the download begins again."""
            nonlocal shown
            report(shown := max(shown, done))

        def after_piece(done: float) -> None:
            _start_writeback(file)
            advance(0.5 + done / 2)

        def take(pages: Pages) -> Listing:
            with ExitStack() as attempt:
                listing = Listing(table.spec, format, path.parent, attempt, after_piece)
                listing.fill(pages, vocabulary, skip_wordless)
                stack.push(attempt.pop_all())
            return listing

        needs_words = format in formats.TEXT and not numeric_ids
        if needs_words and not words and (skip_wordless or len(table)):
            raise _no_words(name)
        if format == "npy":
            _check_room(table.spec, path.parent)
        try:
            by_words = words and format != "npy" and (skip_wordless or not numeric_ids)
            vocabulary = Vocabulary(stored_words(words[0]) if by_words else [], path.parent, stack)
            listing = download(client._connection, table._known, take, lambda done: advance(done / 2))
            if numeric_ids:
                listing.with_words = 0
            elif needs_words:
                _check_words(listing)
            module.write(file, listing)
        except Replaced as error:
            raise Replaced(f"a restore or an import replaced table {name!r} meanwhile; try again") from error
        report(1.0)
    return listing.count


def _no_words(name: str) -> InvalidArgument:
    return InvalidArgument(f"table {name!r} has no words; set numeric_ids to begin each line with its id")


def _check_words(listing: Listing) -> None:
    if listing.count and not listing.with_words:
        raise _no_words(listing.spec.name)
    if wordless := listing.count - listing.with_words:
        raise InvalidArgument(
            f"{wordless:,} of the {listing.count:,} rows of table {listing.spec.name!r} have no word; set "
            "skip_wordless to leave them out, or export to .npz, .safetensors or .parquet, which keep ids too"
        )


def _check_room(spec: TableSpec, folder: Path) -> None:
    """In a .npy file, a table with `rows` set can stand for an array far larger than what it stores."""
    least, disk = 2 * (spec.rows or 0) * spec.width, shutil.disk_usage(folder)
    if disk.total and least > disk.free:
        raise StorageError(
            f"{spec.rows:,} rows take {least:,} bytes or more, and the disk has {disk.free:,} free; "
            "the other formats hold only the rows that are stored"
        )


@contextmanager
def _new_file(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        raise InvalidArgument("it is not a plain file")
    if path.exists() and not overwrite:
        raise Conflict(_EXISTS)
    partial = path.with_name(f".embedshard-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            partial.replace(path)
        elif not place_if_free(partial, path):
            raise Conflict(_EXISTS)
        _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    if sys.platform != "win32":  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _start_writeback(file: IO[bytes]) -> None:
    """Let the disk work alongside the export, rather than all at the final fsync."""
    drop_cached_pages(file, max(file.tell() - _WRITEBACK_BYTES, 0))
