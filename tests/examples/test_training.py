"""Each example learns a pattern that was planted in a small file."""

import numpy as np
import pytest
import torch

import embedshard as es


def write(path, rows, separator):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


@pytest.fixture
def ratings(tmp_path):
    """Biases explain some of each rating. The rest, of size 1, is the product of two tastes."""
    rng = np.random.default_rng(0)
    biases, tastes = rng.normal(0, 1.5, (2, 40)), rng.choice([-1, 1], (2, 40))
    users, items = rng.integers(40, size=(2, 4000))
    values = 5 + biases[0, users] + biases[1, items] + tastes[0, users] * tastes[1, items]
    return write(tmp_path / "ratings.dat", zip(users, items, values, strict=True), "::")


def test_matrix_factorisation_learns_more_than_biases_on_a_server_of_its_own(
    run_here, ratings, card_without_cupy
):
    errors = run_here("matrix_factorisation", ratings, "--epochs=15", "--devices=cpu", measure="RMSE")
    assert errors[0] > 2 and errors[-1] < 0.5


def test_matrix_factorisation_takes_16_bits(run_here, ratings, server, client, monkeypatch):
    options, connect = {}, es.connect
    monkeypatch.setattr(es, "connect", lambda address, **x: options.update(x) or connect(address, **x))
    flags = "--address", server.address, "--epochs=3", "--dtype=float16", "--wire-dtype=bfloat16"
    errors = run_here("matrix_factorisation", ratings, *flags, measure="RMSE")
    assert errors[0] > 2 and errors[-1] < 1.2
    assert (client.table("factor-users").spec.dtype, options) == ("float16", {"wire_dtype": "bfloat16"})


def test_jax_network_learns_ratings(run_here, ratings, server, client):
    errors = run_here("jax_ratings", ratings, "--address", server.address, measure="RMSE")
    assert errors[0] > 2 and errors[-1] < 1.2
    assert len(client.table("network-users")) == 40


def test_graph_workers_learn_what_one_local_process_does(run_here, tmp_path, server, client):
    pairs = np.random.default_rng(0).permutation(400).reshape(-1, 2)
    triples = [(a, "married", b) for a, b in pairs] + [(b, "married", a) for a, b in pairs]
    write(tmp_path / "train.txt", triples[50:], "\t")
    write(tmp_path / "test.txt", triples[:50], "\t")
    [untrained] = run_here("knowledge_graph", tmp_path, "--local", "--epochs=0", measure="MRR")
    [local] = run_here("knowledge_graph", tmp_path, "--local", measure="MRR")
    [remote] = run_here("knowledge_graph", tmp_path, "--address", server.address, measure="MRR")
    assert untrained < 0.1 and local > 0.9 and remote > 0.9
    assert client.table("graph-entities").step == 2 * 20


def test_graph_ranks_leave_out_other_true_answers_and_count_ties_against(example, capsys):
    graph, layer = example("knowledge_graph"), torch.nn.Embedding.from_pretrained
    model = graph.DistMult(layer(torch.tensor([[1.0], [2.0], [3.0], [2.0]])), layer(torch.ones(1, 1)))
    known = torch.tensor([[0, 0, 1], [0, 0, 2]])
    graph.report(model, known[:1], known, 4)
    assert "MRR 0.3750" in capsys.readouterr().out  # the tail is second, and the head fourth


def test_click_model_learns_from_bags_with_two_ranks_in_step(torchrun, tmp_path, server, client):
    rng, samples = np.random.default_rng(0), []
    for clicked in rng.integers(2, size=1281):  # 1,025 to train on, so rank 1 has no share of the last batch
        bag = " ".join(f"word{x}" for x in 2 * rng.integers(20, size=rng.integers(1, 5)) + clicked)
        samples.append([clicked, *rng.integers(5, size=10), bag, "" if rng.random() < 0.5 else "a b"])
    data = write(tmp_path / "clicks.tsv", samples, "\t")
    losses = torchrun("click_model", data, "--address", server.address, "--epochs=10", measure="log loss")
    assert losses[0] > 0.6 and losses[-1] < 0.1
    assert len(client.table("click-feature-10")) == 40
    assert client.table("click-feature-10").step == 10 * 5  # and not a step for each rank
