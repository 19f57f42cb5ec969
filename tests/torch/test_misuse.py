"""Each error says what to write instead."""

import pytest
import torch
from torch import nn

import embedshard as es
from embedshard.torch import Embedding, EmbeddingBag, EmbeddingFeatures, Optimizer

IDS = torch.arange(5)


def test_backward_with_no_optimizer(layer):
    with pytest.raises(
        es.InvalidState, match=r"embedshard\.torch\.Optimizer\(model.*requires_grad_\(False\)"
    ):
        layer(IDS).sum().backward()


@pytest.mark.parametrize("cleared", ["everything", "dense only"])
def test_loop_that_steps_only_the_dense_optimizer(layer, cleared):
    model = nn.Sequential(layer, nn.Linear(4, 1))
    optimizer = Optimizer(model, dense=torch.optim.SGD(model.parameters()))
    with pytest.raises(es.InvalidState, match=r"none was pushed; call step\(\)"):
        for _ in range(25):
            model(IDS).sum().backward()
            optimizer.dense.step()
            (model if cleared == "everything" else optimizer.dense).zero_grad()


def test_long_accumulation_and_many_skipped_steps_are_no_misuse(layer, optimizer):
    for _ in range(25):
        (layer(IDS).sum() * torch.inf).backward()
        optimizer.zero_grad()
    for _ in range(25):
        layer(IDS).sum().backward()
    optimizer.step()
    assert layer.table.lookup(0)[0] == -25


def test_handle_in_another_optimizer(layer, optimizer):
    other = torch.optim.Adam(layer.parameters())
    other.step()  # harmless without a gradient
    layer(IDS).sum().backward()
    with pytest.raises(es.InvalidArgument, match=r"Optimizer\(model, dense=Adam\(model\.parameters"):
        other.step()


def test_clipping_by_value(layer, optimizer):
    layer(IDS).sum().backward()
    nn.utils.clip_grad_value_(layer.parameters(), 0.5)
    with pytest.raises(es.InvalidState, match=r"clip_grad_value_.*clip_value=1\.0"):
        optimizer.step()
    assert len(layer.table) == 0


def test_gradient_set_by_hand(layer, optimizer):
    (layer.handle.grad,) = torch.autograd.grad(layer(IDS).sum(), layer.handle)
    with pytest.raises(es.InvalidState, match=r"call loss\.backward\(\)"):
        optimizer.step()


def test_one_table_through_two_clients(server, table):
    with es.connect(server.address) as other, pytest.raises(es.InvalidArgument, match="from one client"):
        Optimizer(nn.ModuleList([Embedding(table), Embedding(other.table(table.name))]))


def test_exact_clipping_in_a_group_without_torch_distributed(server, table, name):
    with es.connect(server.address, group=es.Group(name, rank=0, size=2)) as member:
        optimizer = Optimizer(Embedding(member.table(table.name)))
        with pytest.raises(es.InvalidArgument, match="init_process_group"):
            optimizer.clip_grad_norm_(1.0)


def test_optimizer_state_of_other_tables(optimizer, new_table):
    with pytest.raises(es.InvalidState, match="as it was built when saved"):
        optimizer.load_state_dict(Optimizer(Embedding(new_table())).state_dict())


def features_on(table, **given):
    layout = es.OutputLayout({"a": es.Feature(table), "b": es.Feature(table)})
    return EmbeddingFeatures(table.client, layout)(given)


BAD_INPUT = {
    "load them as torch.int64": lambda table: Embedding(table)(IDS.float()),
    "not torch.bool": lambda table: EmbeddingBag(table)(IDS[None].bool()),
    "hash_ids": lambda table: Embedding(table)(["a"]),
    "flat ids with offsets": lambda table: Embedding(table)(IDS.to_sparse()),
    "expected 0 <= id < 5": lambda table: Embedding(table)(IDS + 1),
    "flat ids need offsets": lambda table: EmbeddingBag(table)(IDS),
    r"\(batch, position\) ids without": lambda table: EmbeddingBag(table)(IDS[None], IDS[:1]),
    "must not fall": lambda table: EmbeddingBag(table)(IDS, torch.tensor([0, 3, 2])),
    "only 5 ids": lambda table: EmbeddingBag(table)(IDS, torch.tensor([0, 6])),
    "the first must be 0": lambda table: EmbeddingBag(table)(IDS, torch.tensor([1])),
    "offsets must be integers": lambda table: EmbeddingBag(table)(IDS, torch.zeros(1)),
    "must end with 5": lambda table: EmbeddingBag(table, include_last_offset=True)(IDS, IDS[:2]),
    "one for each id": lambda table: EmbeddingBag(table)(IDS[None], None, torch.ones(5)),
    "use 'sum'": lambda table: EmbeddingBag(table, mode="max")(IDS[None], None, torch.ones(1, 5)),
    "'b' is missing": lambda table: features_on(table, a=IDS),
    "one for every sample": lambda table: features_on(table, a=IDS, b=IDS[:2]),
    "feature 'b'.*torch.int64": lambda table: features_on(table, a=IDS, b=IDS.float()),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input(new_table, device, message, monkeypatch):
    monkeypatch.setattr("embedshard.torch.remote.RemoteModule._device_for", lambda *_: device)
    with pytest.raises(es.InvalidArgument, match=message):
        BAD_INPUT[message](new_table(rows=5))


BAD_SETUP = {
    r"Embedding\(client.create_table": lambda new: Embedding(1000, 64),
    "options by name": lambda new: Embedding(new(), 64),
    "es.Adagrad to damp": lambda new: Embedding(new(), scale_grad_by_freq=True),
    "use norm_type=2": lambda new: Embedding(new(), max_norm=1, norm_type=1),
    "max_norm acts after a step": lambda new: Embedding(new(optimizer=None), max_norm=1),
    "padding_idx must": lambda new: Embedding(new(), padding_idx=0.5),
    "'max' or 'sqrtn'": lambda new: EmbeddingBag(new(), mode="median"),
    r"table.assign\(ids": lambda new: nn.init.normal_(Embedding(new()).weight),
    "and then a table": lambda new: Embedding.from_pretrained(new(), torch.ones(2, 4)),
    r"expected \(rows, 4\)": lambda new: Embedding.from_pretrained(torch.ones(2, 3), new()),
    "expected 0 <= id < 1": lambda new: Embedding.from_pretrained(torch.ones(2, 4), new(rows=1)),
    "freeze=True": lambda new: Embedding.from_pretrained(nn.Embedding(2, 4), new(optimizer=None)),
    r"write EmbeddingFeatures\(client": lambda new: EmbeddingFeatures(new(), {}),
    r"write es.Feature\(table\)": lambda new: EmbeddingFeatures(
        (table := new()).client, es.OutputLayout({"a": es.Feature(table.name, width=3)})
    ),
    r"write Optimizer\(model\)": lambda new: Optimizer(Embedding(new()).parameters()),
    "dense must be like": lambda new: Optimizer(Embedding(new()), dense=es.Adam()),
    "use embedshard.torch.Embedding": lambda new: Optimizer(nn.Embedding(2, 4)),
    r"dense=\.\.\.": lambda new: Optimizer(Embedding(new())).add_param_group({"params": []}),
}


@pytest.mark.parametrize("message", BAD_SETUP)
def test_bad_setup(new_table, message):
    with pytest.raises(es.InvalidArgument, match=message):
        BAD_SETUP[message](new_table)


@pytest.mark.parametrize("accumulated", [False, True])
@pytest.mark.parametrize("pooled", [False, True])
def test_gradients_for_rows_that_were_replaced_are_refused(
    client, new_table, tmp_path, device, pooled, accumulated
):
    replaced, kept = new_table(), new_table()
    replaced.assign(IDS, torch.zeros(5, 4))
    client.export_table(replaced.name, tmp_path / "t.npz")
    layers = nn.ModuleList((EmbeddingBag if pooled else Embedding)(x) for x in (replaced, kept)).to(device)
    optimizer = Optimizer(layers)

    def backward():
        sum(layer(IDS[:, None]).sum() for layer in layers).backward()

    backward()
    client.import_table(replaced.name, tmp_path / "t.npz")
    if accumulated:
        backward()
    optimizer.step()
    with pytest.raises(es.Replaced):
        client.flush()
    assert (replaced.lookup(0)[0], kept.lookup(0)[0]) == (0, -1 - accumulated)
    optimizer.zero_grad()
    backward()
    optimizer.step()
    assert replaced.lookup(0)[0] == -1
