"""After a plain `pip install .`, an example says in one line what else it needs."""

import sys

import pytest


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
    run_here, card_without_cupy, tmp_path, monkeypatch, name, line
):
    monkeypatch.setenv("RANK", "0")
    for file in ("train.txt", "test.txt"):
        (tmp_path / file).write_text(f"{line}\n" * 5)
    data = tmp_path if name == "knowledge_graph" else tmp_path / "train.txt"
    with pytest.raises(
        SystemExit, match=r"^.*`pip install '\.\[cuda12\]'`, or run on the CPU with --devices cpu.*$"
    ):
        run_here(name, *([data] if line else []), measure="")
