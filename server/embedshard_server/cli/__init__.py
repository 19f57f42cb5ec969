"""The `embedshard` command. Each subcommand is a module, which imports what is slow only when it runs."""

import functools
import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from embedshard_server.cli import (
    bench,
    checkpoints,
    demo,
    health,
    interchange,
    lookup,
    reshard,
    serve,
    status,
)
from embedshard_server.cli.output import one_line

Command = Callable[..., None]


def _interactive(command: Command) -> Command:
    """Have a command report an absent server at once, whereas a worker waits for the server to start."""

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        from embedshard.wire.endpoint import interactive

        earlier = interactive.set(True)
        try:
            command(**options)
        finally:
            interactive.reset(earlier)

    return run_command


def _linux_only(command: Command) -> Command:
    """For a command that runs shards, or works on their data folder."""

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        from embedshard.local import require_linux

        require_linux(f"`embedshard {command.__name__}`")
        command(**options)

    return run_command


app = typer.Typer(
    help="An embedding parameter server that shards tables across GPUs.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(_linux_only(serve.serve))
app.command()(_linux_only(demo.demo))
app.command()(_interactive(status.status))
app.command()(health.health)
app.command()(_interactive(bench.bench))
app.command(context_settings={"ignore_unknown_options": True})(_interactive(lookup.lookup))  # -5 is an id
app.command()(_interactive(checkpoints.checkpoint))
app.command()(_interactive(checkpoints.restore))
app.command()(_linux_only(reshard.reshard))
app.command("import")(_interactive(interchange.import_table))
app.command("export")(_interactive(interchange.export_table))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"embedshard {version('embedshard')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text, on a terminal that lacks its letters
    exit_status = run(sys.argv[1:])
    gc.freeze()  # or Python's last collections, over all of numba, take a third of a short command's time
    return exit_status


def run(arguments: list[str]) -> int:
    """Run one command and return its exit status. A failure is one line on stderr."""
    try:
        return app(arguments or ["--help"], prog_name="embedshard", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, exit_status = f"{error.format_message()} (see --help)", 2
    except Exception as error:
        from embedshard.errors import Error

        if not isinstance(error, Error | OSError):
            raise
        message, exit_status = str(error), 1
        if isinstance(error, OSError) and error.filename:
            message = f"cannot use {error.filename!r}: {error.strerror}"
    print(f"embedshard: {one_line(message)}", file=sys.stderr)
    return exit_status
