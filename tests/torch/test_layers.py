import numpy as np
import pytest
import torch
from torch import nn

import embedshard as es
from embedshard.torch import Embedding, EmbeddingBag, EmbeddingFeatures, Optimizer, TensorBags
from embedshard.wire.connection import Connection

IDS, OFFSETS = torch.tensor([3, 1, 3, 0, 5]), torch.tensor([0, 1, 1, 5])


def step_matches(remote, local, call):
    """The same outputs, and one step of SGD at rate 1 with the same gradient."""
    optimizer, found, expected = Optimizer(remote), call(remote).cpu(), call(local)
    torch.testing.assert_close(found, expected)
    gradient = torch.randn_like(expected)
    torch.autograd.backward([found, expected], [gradient, gradient])
    optimizer.step()
    rows = torch.from_numpy(remote.table.lookup(range(len(local.weight))))
    torch.testing.assert_close(rows, local.weight - local.weight.grad)


@pytest.mark.parametrize(("shape", "width"), [((), 1), ((9,), 33), ((2, 3, 2), 1025), ((0,), 4), ((2, 0), 4)])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_embedding_matches_torch(new_table, device, shape, width, padding_idx):
    local, ids = nn.Embedding(4, width, padding_idx), torch.randint(4, shape, dtype=torch.int32)
    remote = Embedding.from_pretrained(local, new_table(width)).to(device)
    step_matches(remote, local, lambda layer: layer(ids).relu_())


def test_float64_table_and_strided_ids(new_table, device):
    local, ids = nn.Embedding(4, 4).double(), torch.randint(4, (3, 5)).T
    remote = Embedding.from_pretrained(local, new_table(dtype="float64")).to(device)
    step_matches(remote, local, lambda layer: layer(ids))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("form", ["offsets", "last", "2-D"])
def test_bag_matches_torch(table, device, mode, padding_idx, form):
    local = nn.EmbeddingBag(6, 4, mode=mode, padding_idx=padding_idx, include_last_offset=form == "last")
    inputs = (torch.tensor([[3, 3], [1, 3], [0, 5]]),) if form == "2-D" else (IDS, OFFSETS)
    step_matches(EmbeddingBag.from_pretrained(local, table).to(device), local, lambda layer: layer(*inputs))


class Weighted(nn.Embedding):
    """The formulas, for IDS and OFFSETS."""

    def forward(self, mode, weights):
        shares = torch.tensor([[1.0, 0, 0, 0, 0], [0] * 5, [0, 1, 1, 1, 1], [0] * 5]) * weights
        totals = {"sum": torch.ones(4), "mean": shares.sum(1), "sqrtn": shares.norm(dim=1)}[mode]
        return shares @ self.weight[IDS] / totals.where(totals != 0, 1)[:, None]


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weights", ["none", "fixed", "trained"])
def test_weighted_bag_follows_its_formula(table, device, mode, weights):
    local, values = Weighted(6, 4), torch.ones(5) if weights == "none" else torch.rand(5) + 0.5
    remote = EmbeddingBag.from_pretrained(local, table, mode=mode).to(device)
    ours, theirs = (values.clone().requires_grad_(weights == "trained") for _ in range(2))
    given = None if weights == "none" else ours
    step_matches(remote, local, lambda x: x(mode, theirs) if x is local else x(IDS, OFFSETS, given))
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_weights_that_sum_to_zero_give_zeros_and_no_gradient(table, device):
    bag = EmbeddingBag.from_pretrained(torch.ones(2, 4), table, freeze=False).to(device)
    optimizer, pooled = Optimizer(bag), bag([[0, 1]], None, torch.tensor([[1.0, -1.0]]))
    pooled.sum().backward()
    optimizer.step()
    assert not pooled.any() and (table.lookup([0, 1]) == 1).all()


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "sqrtn"])
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_empty_and_all_padding_batches_give_zeros_and_still_step(new_table, device, mode, shape):
    bag = EmbeddingBag(new_table(rows=5, initializer=es.Constant(1)), mode=mode, padding_idx=-1).to(device)
    optimizer, pooled = Optimizer(bag), bag(torch.full(shape, -1))
    pooled.sum().backward()
    optimizer.step()
    assert pooled.shape == (shape[0], 4) and not pooled.any()
    assert (len(bag.table), bag.table.step) == (0, 1)


def test_padding_is_a_literal_id_and_extreme_ids_are_distinct_rows(new_table, device):
    layer = Embedding(new_table(1, initializer=es.Constant(9)), padding_idx=-1).to(device)
    ids, optimizer = torch.tensor([-1, 0, -2, 2**63 - 1, -(2**63)]), Optimizer(layer)
    (layer(ids)[:, 0] @ torch.arange(1.0, 6, device=device)).backward()
    optimizer.step()
    assert layer(ids.view(torch.uint64))[:, 0].tolist() == [0, 7, 6, 5, 4]
    assert not layer.table.contains(-1)


def test_max_norm_bounds_rows_after_their_step(table):
    layer = Embedding(table, max_norm=1.0)
    optimizer = Optimizer(layer)
    layer([0]).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(table.lookup(0), -0.5, rtol=1e-5)
    with pytest.raises(es.Conflict, match="set_optimizer"):
        Embedding(table, max_norm=2.0)


def test_pretrained_tensor_is_frozen_as_in_torch_and_a_layer_keeps_its_state(table, monkeypatch):
    monkeypatch.setattr("embedshard.torch.layers._ASSIGNED_BYTES", 32)
    weights = torch.randn(5, 4)
    assert not Embedding.from_pretrained(weights, table).handle.requires_grad
    np.testing.assert_array_equal(table.lookup(range(5)), weights)
    assert not Embedding.from_pretrained(nn.Embedding.from_pretrained(weights), table).handle.requires_grad


def layout_on(first, second):
    at = es.OutputLocation
    features = {
        "one": es.Feature(first, "sum", [at(0, 0, 1), at(1, 1, 0)]),
        "words": es.Feature(second, "sqrtn", [at(0, 0, 3)]),
        "ragged": es.Feature(first, "mean", [at(0, 0, 1)]),
    }
    return es.OutputLayout(features, [(1, 7), (2, 4), (1, 2)])


def test_features_match_the_numpy_layout_in_one_round_trip(client, new_table, device, monkeypatch):
    tables = [new_table(width, initializer=es.Normal(std=1)) for width in (4, 3)]
    layout, weights = layout_on(*tables), torch.rand(5)
    model = EmbeddingFeatures(client, layout).to(device)
    optimizer = Optimizer(model)
    features = {"one": torch.tensor([1, 3, 3, 9]), "words": [["a"], [], ["b", "a"], ["c"]]}
    expected = layout.lookup(client, {**features, "ragged": es.Bags(IDS, OFFSETS, weights)})
    gradients = [torch.randn(output.shape) for output in expected]
    merged = expected.backward(gradients)
    after = {name: client.table(name).lookup(x.indices) - x.values for name, x in merged.items()}
    trips = []
    for verb in ("read", "write"):
        real = getattr(Connection, verb)
        monkeypatch.setattr(Connection, verb, lambda *x, real=real: trips.append(real.__name__) or real(*x))
    outputs = model({**features, "ragged": TensorBags(IDS.to(device), OFFSETS, weights)})
    torch.autograd.backward([output.cpu() for output in outputs[:2]], gradients[:2])
    optimizer.step()
    assert trips == ["read", "write"]
    for found, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(found.numpy(force=True), wanted, atol=1e-5)
    for name, gradient in merged.items():
        np.testing.assert_allclose(client.table(name).lookup(gradient.indices), after[name], atol=1e-5)


def test_features_step_only_the_trainable_tables_that_the_loss_used(client, new_table, device):
    tables = {"used": new_table(), "unused": new_table(), "frozen": new_table(optimizer=None)}
    model = EmbeddingFeatures(client, es.OutputLayout({k: es.Feature(x) for k, x in tables.items()})).to(
        device
    )
    optimizer, outputs = Optimizer(model), model(dict.fromkeys(tables, IDS))
    (outputs[0] + outputs[2]).sum().backward()
    optimizer.step()
    assert [(table.step, len(table)) for table in tables.values()] == [(1, 4), (0, 0), (0, 0)]


def test_features_train_their_weights(client, new_table):
    model = EmbeddingFeatures(
        client, es.OutputLayout({"x": es.Feature(new_table(initializer=es.Constant(2)))})
    )
    weights = torch.ones(2, 2, requires_grad=True)
    (pooled,) = model.requires_grad_(False)(
        {"x": TensorBags(IDS[:4].view(2, 2), None, weights, padding_idx=3)}
    )
    pooled.sum().backward()
    assert weights.grad.tolist() == [[0, 8], [0, 8]]
