import contextlib

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import embedshard as es
from embedshard.prefetch import Prefetch
from embedshard.torch import Embedding, EmbeddingBag, EmbeddingFeatures, Optimizer, PrefetchLoader, TensorBags
from tests.wire.test_prefetch import await_prefetches

ROWS = 30


@pytest.fixture
def calls(monkeypatch):
    """The client's prefetches, and the uses of them, in order."""
    seen = []
    for owner, verb in ((es.Client, "prefetch"), (Prefetch, "result")):
        real = getattr(owner, verb)
        monkeypatch.setattr(
            owner, verb, lambda *x, real=real, **k: seen.append(real.__name__) or real(*x, **k)
        )
    return seen


class Everything(nn.Module):
    def __init__(self, new_table):
        super().__init__()
        self.tables = [new_table(optimizer=es.Adagrad(0.1), initializer=es.Constant(x)) for x in (0.5, -0.3)]
        first, second = self.tables
        self.plain, self.padded = Embedding(first), Embedding(second, padding_idx=3)
        self.mean, self.max = EmbeddingBag(first, padding_idx=3), EmbeddingBag(second, mode="max")
        features = {"a": es.Feature(first), "b": es.Feature(second, "sqrtn"), "c": es.Feature(first, "mean")}
        self.features = EmbeddingFeatures(first.client, es.OutputLayout.concatenated(features))

    def calls(self, ids):
        words = [[str(x) for x in bag] for bag in ids.tolist()]
        return [
            (self.plain, ids[:, 0]),
            (self.plain, ids[:, 1]),
            (self.padded, ids),
            (self.mean, ids.flatten(), torch.arange(len(ids)) * 2, ids.flatten() / 7),
            (self.max, ids),
            (self.features, {"a": ids[:, 2], "b": TensorBags(ids, padding_idx=5), "c": words}),
        ]

    def prefetch(self, ids):
        for layer, *arguments in self.calls(ids):
            layer.prefetch(*arguments)

    def forward(self, ids):
        outputs = [layer(*arguments) for layer, *arguments in self.calls(ids)]
        # On CUDA, the backward of "max" adds in no fixed order. Whole numbers have one sum in every order.
        outputs[4].register_hook(torch.round)
        return torch.cat([x.flatten() for x in (*outputs[:-1], *outputs[-1])])


def test_two_epochs_are_bit_equal_to_the_plain_loop(new_table, device, calls, client):
    loader, runs = DataLoader(torch.randint(ROWS, (30, 3)), batch_size=8), []
    for ahead in (False, True):
        model, seen = Everything(new_table).to(device), []
        optimizer, batches = Optimizer(model), PrefetchLoader(loader, model.prefetch) if ahead else loader
        for _ in range(2):
            for ids in batches:
                outputs = model(ids)
                (outputs * torch.arange(len(outputs), device=device)).sin().sum().backward()
                seen += [outputs, *(parameter.grad for parameter in model.parameters())]
                await_prefetches(client)  # the early rows have come, and go stale
                optimizer.step()
                optimizer.zero_grad()
        runs.append([x.cpu() for x in seen] + [torch.from_numpy(x.lookup(range(ROWS))) for x in model.tables])
    assert all(map(torch.equal, *runs)) and len(batches) == 4
    assert calls.count("prefetch") == calls.count("result") == 2 * 4 * 6


def test_next_batch_starts_once_this_one_has_its_rows(layer, calls):
    for ids in PrefetchLoader([[0], [1], [2]], layer.prefetch):
        calls.append("forward")
        layer(ids)
        calls.append("compute")
    step = ["forward", "result", "prefetch", "compute"]
    assert calls == ["prefetch", *step, *step, "forward", "result", "compute"]


def test_push_between_the_loader_and_forward_is_seen(layer):
    for step, ids in enumerate(PrefetchLoader([[0]] * 3, layer.prefetch), 1):
        layer.table.push([0], torch.ones(1, 4))
        assert layer(ids)[0, 0] == -step


def test_ids_that_changed_or_have_another_shape_are_looked_up(layer, calls):
    layer.table.assign([0, 1], [[5] * 4, [6] * 4])
    layer.prefetch(ids := torch.tensor([0]))
    assert layer(ids[None]).shape == (1, 1, 4) and layer(ids.add_(1))[0, 0] == 6
    assert layer([0])[0, 0] == layer([0])[0, 0] == 5
    assert calls == ["prefetch", "result"]


def test_unused_prefetches_stay_bounded(layer, calls):
    for _ in PrefetchLoader(torch.arange(20), layer.prefetch):
        assert len(layer._source._pending) == 1
    for ids in range(20):
        layer.prefetch([ids])
    assert len(layer._source._pending) == 8
    layer([19])
    assert calls[-1] == "result"


def test_loader_keeps_all_of_a_batch_however_many(layer, calls):
    for batch in PrefetchLoader(torch.arange(24).view(2, 12), lambda x: list(map(layer.prefetch, x))):
        list(map(layer, batch))
    assert calls.count("result") == 24


@pytest.mark.parametrize("ending", ["break", "body", "loader", "function"])
def test_any_ending_leaves_nothing_behind(layer, ending):
    def loader():
        yield from ([0], [1])
        if ending == "loader":
            raise KeyError
        yield [2.5 if ending == "function" else 2]

    errors, done = {"function": es.InvalidArgument, "body": KeyError, "loader": KeyError}, []
    with pytest.raises(errors[ending]) if ending in errors else contextlib.nullcontext():
        for ids in PrefetchLoader(loader(), layer.prefetch):
            layer(ids)
            done += ids
            if ending == "body":
                raise KeyError
            if ending == "break":
                break
    assert done == ([0, 1] if ending == "loader" else [0]) and not layer._source._pending
    layer.prefetch([7])
    assert len(layer._source._pending) == 1


def test_empty_loader_and_a_layer_in_place_of_the_function(layer):
    assert list(PrefetchLoader([], layer.prefetch)) == []
    with pytest.raises(es.InvalidArgument, match=r"model\.users\.prefetch"):
        PrefetchLoader([], layer)


@pytest.mark.parametrize("prefetched", [False, True])
def test_layer_refuses_a_new_table_of_its_dropped_one_s_name(client, layer, prefetched):
    if prefetched:
        layer.prefetch([0])
    client.drop_table(layer.table.name)
    client.create_table(layer.table.name, 4)
    with pytest.raises(es.NotFound, match="dropped"):
        layer([0])
