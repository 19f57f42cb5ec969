"""After a plain `pip install .`, an example says in one line what else it needs."""

import functools
import socket
import sys

import pytest

import embedshard as es


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("matrix_factorisation", "torch"),
        ("click_model", "torch"),
        ("knowledge_graph", "torch"),
        ("jax_ratings", "jax"),
    ],
)
def test_a_missing_framework_is_named_with_its_extra(example, monkeypatch, name, extra):
    monkeypatch.setitem(sys.modules, extra, None)  # importing it fails
    monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(SystemExit, match=rf"^.*run `pip install '\.\[{extra}\]'`$"):
        example(name)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("matrix_factorisation", "a::b::1"),
        ("jax_ratings", "a::b::1"),
        ("click_model", "1\ta"),
        ("knowledge_graph", "a\tb\tc"),
        ("string_bags", None),
    ],
)
def test_a_card_without_cupy_is_named_with_its_extra(
    example, run_here, request, tmp_path, monkeypatch, name, line
):
    example(name)  # first, since torch imports CuPy if it is in sys.modules at all
    request.getfixturevalue("card_without_cupy")
    monkeypatch.setenv("RANK", "0")
    for file in ("train.txt", "test.txt"):
        (tmp_path / file).write_text(f"{line}\n" * 5)
    data = tmp_path if name == "knowledge_graph" else tmp_path / "train.txt"
    with pytest.raises(
        SystemExit, match=r"^.*`pip install '\.\[cuda12\]'`, or run on the CPU with --devices cpu.*$"
    ):
        run_here(name, *([data] if line else []), measure="")


def test_an_absent_server_is_awaited_aloud_and_then_named(run_here, monkeypatch, caplog):
    monkeypatch.setattr(es, "connect", functools.partial(es.connect, timeout=1))
    with socket.socket() as closed, pytest.raises(SystemExit, match=r"^cannot reach .* refused.*$"):
        closed.bind(("127.0.0.1", 0))
        run_here("string_bags", "--address", f"127.0.0.1:{closed.getsockname()[1]}", measure="")
    assert "Waiting up to 1 s for the server" in caplog.text
