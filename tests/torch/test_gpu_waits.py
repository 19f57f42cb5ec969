"""How often a step waits for the worker's GPU, and that the copies which do not wait are safe."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import embedshard as es
from embedshard.torch import Embedding, EmbeddingBag, EmbeddingFeatures, Optimizer, PrefetchLoader, TensorBags
from embedshard.torch.distributed import Ranks
from tests.torch.gpus import SimulatedGpu

IDS, OFFSETS = torch.tensor([3, 1, 3, 0, 5, 1]), torch.tensor([0, 1, 1])
COUNTS = [1, 4]  # of tables


def many_features(tables, device):
    """A layer with three kinds of feature on each table, and its input, with the ids on `device`."""
    ids, offsets = IDS.to(device), OFFSETS.to(device)
    kinds = {
        "sum": ids[::2],
        "mean": TensorBags(ids.view(3, 2).int(), padding_idx=3),
        "sqrtn": TensorBags(ids, offsets, torch.arange(1.0, 7).to(device), padding_idx=0),
    }
    features = {f"{table.name} {kind}": es.Feature(table, kind) for table in tables for kind in kinds}
    layer = EmbeddingFeatures(tables[0].client, es.OutputLayout.concatenated(features))
    return layer, {name: kinds[name.split()[1]] for name in features}


def waits_of(gpu, call, *arguments):
    with gpu.counting() as waits:
        result = call(*arguments)
    return len(waits), result


def waits_in_a_step(gpu, optimizer, forward):
    """Of forward, of backward with clipping, and of `step` with `zero_grad`."""
    in_forward, loss = waits_of(gpu, lambda: sum(x.square().sum() for x in forward()))
    in_backward, _ = waits_of(gpu, lambda: (loss.backward(), optimizer.clip_grad_norm_(1.0)))
    return in_forward, in_backward, waits_of(gpu, lambda: (optimizer.step(), optimizer.zero_grad()))[0]


@pytest.fixture(params=COUNTS)
def tables(request, new_table):
    return [new_table(initializer=es.Constant(1)) for _ in range(request.param)]


@pytest.mark.parametrize("ids_on_gpu", [False, True])
def test_features_wait_once_for_their_ids_and_step_once_for_all_rows(gpu, tables, ids_on_gpu):
    layer, features = many_features(tables, gpu.device if ids_on_gpu else "cpu")
    optimizer = Optimizer(layer.to(gpu.device))
    for _ in range(2):
        assert waits_in_a_step(gpu, optimizer, lambda: layer(features)) == (ids_on_gpu, 0, 1)
    assert all(table.step == 2 and (table.lookup([1, 3, 5]) < 1).all() for table in tables)


@pytest.mark.parametrize("ids_on_gpu", [False, True])
def test_separate_layers_wait_only_for_their_own_ids(gpu, tables, ids_on_gpu):
    ids, offsets = (x.to(gpu.device if ids_on_gpu else "cpu") for x in (IDS, OFFSETS))
    plain = nn.ModuleList(Embedding(table, padding_idx=x) for table in tables for x in (None, 3))
    bags = nn.ModuleList(
        EmbeddingBag(table, mode=x, padding_idx=3) for table in tables for x in ("max", "sqrtn")
    )
    optimizer = Optimizer(nn.ModuleList([plain, bags]).to(gpu.device))
    waits = waits_in_a_step(gpu, optimizer, lambda: [x(ids) for x in plain] + [x(ids, offsets) for x in bags])
    assert waits == (ids_on_gpu * (len(plain) + len(bags)), 0, 1)


@pytest.mark.parametrize("ids_on_gpu", [False, True])
def test_a_prefetch_waits_once_for_its_ids(gpu, tables, ids_on_gpu):
    layer, features = many_features(tables, gpu.device if ids_on_gpu else "cpu")
    optimizer = Optimizer(layer.to(gpu.device))
    assert waits_of(gpu, layer.prefetch, features)[0] == ids_on_gpu
    assert waits_in_a_step(gpu, optimizer, lambda: layer(features)) == (ids_on_gpu, 0, 1)
    assert not layer._source._pending
    with gpu.counting() as waits:
        for batch in PrefetchLoader([features] * 3, layer.prefetch):
            layer(batch)[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(waits) == 3 * (2 * ids_on_gpu + 1)


def test_backward_into_earlier_gradients_waits_once_and_merges_as_the_host_does(gpu, tables, new_table):
    def train(tables, device):
        layer, features = many_features(tables, "cpu")
        optimizer, waits = Optimizer(layer.to(device)), []
        for turn in range(4):
            waits.append(waits_of(gpu, layer(features)[0].square().sum().backward)[0])
            optimizer.clip_grad_norm_(1.0)
            if turn == 2:  # the last pass adds to rows that are on the host by then
                optimizer.step()
        optimizer.step()
        return waits, [table.lookup(IDS) for table in tables]

    waits, rows = train(tables, gpu.device)
    assert waits == [0, 1, 1, 1]
    np.testing.assert_allclose(
        rows, train([new_table(initializer=es.Constant(1)) for _ in tables], "cpu")[1], atol=1e-5
    )


def test_a_layer_on_the_host_with_ids_on_the_gpu_waits_once_in_backward(gpu, tables):
    layer, features = many_features(tables, gpu.device)
    assert waits_in_a_step(gpu, Optimizer(layer), lambda: layer(features)) == (1, 1, 0)
    assert all((table.lookup([1, 3, 5]) < 1).all() for table in tables)


def test_ranks_agree_on_all_norms_in_two_waits(gpu, server, tables, name, monkeypatch):
    wrapper = SimpleNamespace(require_backward_grad_sync=True, process_group=None)
    monkeypatch.setattr(Ranks, "_wrapper", lambda _: wrapper)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group: tensor.mul_(2))
    with es.connect(server.address, group=es.Group(name, rank=0, size=2)) as member:
        layer, features = many_features([member.table(table.name) for table in tables], "cpu")
        optimizer = Optimizer(layer.to(gpu.device))
        assert waits_of(gpu, layer(features)[0].sum().backward)[0] == 2 and optimizer._ranks.agreed


@pytest.mark.parametrize("prefetched", [False, True])
def test_only_unique_rows_cross_and_a_lookup_fills_pinned_memory_itself(layer, optimizer, prefetched):
    ids = torch.tensor([4, 7] * 500)
    with SimulatedGpu() as gpu:
        layer.to(gpu.device)
        if prefetched:
            layer.prefetch(ids)
        layer(ids).sum().backward()
        optimizer.step()
    assert [copy for copy in gpu.copies if len(copy[1]) == 2] == [("up", (2, 4)), ("down", (2, 4))]
    assert gpu.host_copies == [(1000,)]  # the ids' positions


def test_lookups_that_queue_behind_a_busy_gpu_keep_their_own_rows_and_weights(gpu, table):
    table.assign(range(20), np.arange(20.0)[:, None].repeat(4, 1))
    bag = EmbeddingBag(table, mode="sum").to(gpu.device)
    optimizer, outputs = Optimizer(bag), []
    ids, weights = torch.empty(1, 1, dtype=torch.int64, pin_memory=True), torch.empty(1, 1, pin_memory=True)
    gpu.keep_busy()
    for number in range(20):
        outputs.append(bag(ids.fill_(number), None, weights.fill_(number + 1)))
    gpu.keep_busy()
    torch.cat(outputs).sum().backward()
    optimizer.step()
    assert torch.cat(outputs)[:, 0].tolist() == [number * (number + 1) for number in range(20)]
    assert (table.lookup(range(20)) == -1).all()


def test_the_simulated_gpu_counts_what_waits_on_cuda_and_delivers_downloads_late():
    with SimulatedGpu() as gpu:
        waits, ids = waits_of(gpu, IDS.to, gpu.device)
        assert waits == 1
        for call in (ids.tolist, ids.unique, ids[0].item, lambda: ids[ids > 0], lambda: ids[OFFSETS]):
            assert waits_of(gpu, call)[0] == 1
        waits, copy = waits_of(gpu, lambda: ids.to("cpu", non_blocking=True))
        assert waits == 0 and not torch.equal(copy, IDS)
        torch.cuda.current_stream(gpu.device).synchronize()
        assert torch.equal(copy, IDS)
