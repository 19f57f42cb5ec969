"""`embedshard checkpoint` and `embedshard restore`."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from embedshard_server.cli.options import DEFAULT_ADDRESS, LONG_TIMEOUT, Address, Timeout, option
from embedshard_server.cli.output import one_line, print_columns, printable

if TYPE_CHECKING:
    from embedshard import CheckpointInfo

Tables = Annotated[list[str] | None, option("--table", "Only this table. May be repeated.", "NAME")]


def checkpoint(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Save under this name.")] = None,
    tables: Tables = None,
    incremental: Annotated[
        bool, option("--incremental", "Save only the rows written since the last checkpoint.")
    ] = False,
    overwrite: Annotated[bool, option("--overwrite", "Replace a checkpoint of this name.")] = False,
    extra: Annotated[Path | None, option("--extra", "Save this file's bytes with it.", "FILE")] = None,
    keep_last: Annotated[
        int | None,
        option(
            "--keep-last",
            "Delete all but the newest N and their bases, after any save.",
            "N",
            min=1,
            max=2**31,
        ),
    ] = None,
    listing: Annotated[bool, option("--list", "List the checkpoints, oldest first.")] = False,
    delete: Annotated[str | None, option("--delete", "Delete this checkpoint.", "NAME")] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = LONG_TIMEOUT,
) -> None:
    """Save a running server's tables in its checkpoint folder; or list or delete checkpoints."""
    if (name is not None) + listing + (delete is not None) > 1:
        raise typer.BadParameter("give only one of NAME, --list and --delete")
    if name is None and not (listing or delete is not None or keep_last):
        raise typer.BadParameter("give a NAME to save under, or --list, --delete NAME or --keep-last N")
    if name is None and (tables or incremental or overwrite or extra):
        raise typer.BadParameter("--table, --incremental, --overwrite and --extra need a NAME to save under")

    import embedshard as es

    data = extra.read_bytes() if extra else None
    with es.connect(address, timeout=timeout) as client:
        if name is not None:
            with _waiting("Saving"):
                saved = client.checkpoint(
                    name, tables=tables or None, extra=data, incremental=incremental, overwrite=overwrite
                )
            _print_saved(saved)
        if delete is not None:
            client.delete_checkpoint(delete)
            print(f"Deleted {delete}.")
        if keep_last:
            for table in tables or ():  # a client prunes only for the tables that it has opened
                client.table(table)
            print(f"Deleted {', '.join(client.prune_checkpoints(keep_last)) or 'nothing'}.")
        if listing:
            _print_list(client.checkpoints())


def restore(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The checkpoint's name.")],
    tables: Tables = None,
    extra: Annotated[Path | None, option("--extra", "Write its extra bytes to this file.", "FILE")] = None,
    overwrite: Annotated[bool, option("--overwrite", "Replace that file if it exists.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = LONG_TIMEOUT,
) -> None:
    """Put a checkpoint's tables back on a running server, all in one step."""
    import embedshard as es

    with es.connect(address, timeout=timeout) as client, _draft_of(extra, overwrite) as draft:
        with _waiting("Restoring"):
            data = client.restore(name, tables=tables or None)
        print(printable(f"Restored {', '.join(tables) + ' from ' if tables else ''}{name}."))
        if extra and draft and data is not None:
            draft.write_bytes(data)
            draft.replace(extra)
        elif extra:
            print(
                printable(f"embedshard: {name} has no extra bytes, so {extra} was not written"),
                file=sys.stderr,
            )


@contextmanager
def _draft_of(path: Path | None, overwrite: bool) -> Iterator[Path | None]:
    """An empty file beside `path`, so that a mistake in it is found before any table is replaced."""
    from embedshard.errors import InvalidArgument

    if path is None:
        yield None
        return
    if path.exists() and not (overwrite and path.is_file()):
        way_out = "choose another, or pass --overwrite" if path.is_file() else "name a regular file"
        raise InvalidArgument(f"--extra {path} exists; {way_out}")
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".embedshard-")
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}; choose another --extra") from None
    os.close(descriptor)
    try:
        yield Path(draft)
    finally:
        Path(draft).unlink(missing_ok=True)


@contextmanager
def _waiting(what: str) -> Iterator[None]:
    from rich.console import Console

    try:
        with Console(stderr=True).status(what):
            yield
    except KeyboardInterrupt as interrupt:
        print("; ".join(["embedshard: interrupted", *getattr(interrupt, "__notes__", ())]), file=sys.stderr)
        raise


def _print_saved(saved: "CheckpointInfo") -> None:
    from embedshard_server.sizes import format_size

    size = format_size(saved.bytes) + (f" on top of {saved.base}" if saved.base else "")
    print(f"Saved {saved.name}: {len(saved.tables)} table(s), {saved.rows:,} rows, {size}.")


def _print_list(checkpoints: Sequence["CheckpointInfo"]) -> None:
    from embedshard_server.sizes import format_size

    rows = [
        (
            each.name,
            f"{each.created:%Y-%m-%d %H:%M:%S}",
            f"{each.rows:,}",
            format_size(each.bytes),
            each.base or "-",
            ", ".join(each.tables),
        )
        for each in checkpoints
        if not each.damage
    ]
    if rows:
        print_columns([("NAME", "CREATED (UTC)", "ROWS", "SIZE", "BASE", "TABLES"), *rows])
    for each in checkpoints:
        if each.damage:
            print(f"{each.name} cannot be read: {one_line(each.damage)}")
    if not checkpoints:
        print("No checkpoints yet.")
