"""`embedshard demo`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from embedshard_server.cli.options import Devices, option
from embedshard_server.cli.output import print_columns, print_shards, printable

if TYPE_CHECKING:
    from embedshard_server.demo.corpus import Corpus

_SHARDS = 2
_NEIGHBOURS = 6
_FOR_ANOTHER_SERVER = ("TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY")
_DOCSTRING_WORDS = ("directory", "socket", "thread", "exception", "month", "gzip", "stdout", "red")


def demo(
    text: Annotated[
        Path | None, option("--text", "Learn from this UTF-8 file instead of Python's docstrings.", "FILE")
    ] = None,
    words: Annotated[
        list[str] | None, option("--word", "Show this word's neighbours. May be repeated.", "WORD")
    ] = None,
    steps: Annotated[int, option("--steps", "Training steps for each worker.", "N", min=1)] = 1500,
    devices: Devices = "auto",
    address: Annotated[
        str | None, option("--address", "Train on this server, instead of on a temporary one.", "HOST:PORT")
    ] = None,
) -> None:
    """Train word vectors with two workers, on two shards of its own or on a running server."""
    import embedshard as es
    from embedshard_server.demo import training
    from embedshard_server.demo.display import TrainingDisplay
    from embedshard_server.demo.skipgram import CONTEXTS, WORDS
    from embedshard_server.placement import place_shards
    from embedshard_server.supervisor import Supervisor

    corpus = _read_corpus(text)
    if words:
        shown = [corpus.find(word) for word in words]
    elif text is None:
        shown = [word for word in _DOCSTRING_WORDS if word in corpus.vocabulary]
    else:
        shown = corpus.topical_words(len(_DOCSTRING_WORDS))

    with ExitStack() as stack:
        shards = []
        if not address:
            for name in _FOR_ANOTHER_SERVER:  # the workers inherit this
                os.environ.pop(f"EMBEDSHARD_{name}", None)
            configs = place_shards(shards=max(_SHARDS, len(devices.split(","))), devices=devices)
            server = stack.enter_context(Supervisor(configs))
            print_shards(server.shards, devices)
            address, shards = server.shards[0].address, server.children
        client = stack.enter_context(es.connect(address))
        if not shards:
            print(f"The tables {WORDS!r} and {CONTEXTS!r} will stay on the server at {printable(address)}.")
        print(f"\nTraining skip-gram vectors with {training.WORKERS} worker processes.", flush=True)
        with TrainingDisplay(steps * training.WORKERS) as display:
            training.create_tables(client)
            training.run_workers(address, corpus, steps, display.add, watching=shards)
        neighbours = training.neighbours(client, corpus, shown, _NEIGHBOURS)
    print()
    print_columns([("WORD", "NEAREST"), *((word, ", ".join(near)) for word, near in neighbours.items())])


def _read_corpus(path: Path | None) -> "Corpus":
    from embedshard_server.demo.corpus import Corpus, read_docstrings, read_text

    source = "the docstrings of Python's standard library" if path is None else repr(str(path))
    corpus = Corpus.from_text(read_docstrings() if path is None else read_text(path), source)
    counts = f"{len(corpus.tokens):,} words ({len(corpus.vocabulary):,} different)"
    print(f"Read {counts} from {printable(source)}.", flush=True)
    return corpus
