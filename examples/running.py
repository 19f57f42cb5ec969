"""The framework and the server that an example needs. If either is missing, it ends with one line that says why."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import embedshard as es


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the imports of a framework, which has an extra of the same name."""
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"{error}: this example needs embedshard's {extra} extra; run `pip install '.[{extra}]'`")


def add_server_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", help="a running server's HOST:PORT; by default a temporary one starts")
    parser.add_argument(
        "--devices",
        default="auto",
        help="the temporary server's: auto (every visible GPU, else the CPU), cpu, or cuda:0,cuda:1",
    )


@contextmanager
def server_address(options: argparse.Namespace) -> Iterator[str]:
    """The address from `--address`, or else that of a temporary server, which ends with the block."""
    if options.address:
        try:
            yield options.address
        except es.Unavailable as error:
            sys.exit(str(error))
        return
    try:
        server = es.local(devices=options.devices)
    except es.Error as error:
        sys.exit(str(error))
    with server:
        yield server.address
