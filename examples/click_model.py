"""Predict clicks from many features, each a bag of words, with synchronous workers under DDP.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/click_model.py clicks.tsv
"""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from datafiles import read_clicks, split
from numpy.typing import NDArray
from running import add_server_options, needs_extra, server_address

import embedshard as es

with needs_extra("torch"):
    import torch
    from torch import distributed, nn

    from embedshard.torch import EmbeddingFeatures, Optimizer

WIDTH, HIDDEN, BATCH = 16, 64, 256  # all ranks share a batch


class ClickModel(nn.Module):
    """A table for each feature, and a small network on their pooled rows, side by side."""

    def __init__(self, client: es.Client, features: int) -> None:
        super().__init__()
        settings = {"optimizer": es.Adagrad(lr=0.05), "initializer": es.Normal(std=0.01)}
        self.names = [f"click-feature-{k}" for k in range(features)]
        pooled = {
            name: es.Feature(client.create_table(name, WIDTH, **settings), "mean") for name in self.names
        }
        self.features = EmbeddingFeatures(client, es.OutputLayout.concatenated(pooled))
        self.network = nn.Sequential(nn.Linear(features * WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, features: list[es.Bags]) -> torch.Tensor:
        [inputs] = self.features(dict(zip(self.names, features, strict=True)))
        return self.network(inputs).squeeze(1)


def train(
    client: es.Client, labels: NDArray[np.float32], features: list[list[list[str]]], epochs: int
) -> None:
    rank, size = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(ClickModel(client, len(features)))
    optimizer = Optimizer(model, dense=torch.optim.Adam(model.parameters(), lr=3e-3))
    training, held_out = split(len(labels))

    def summed_loss(model: nn.Module, samples: NDArray[np.int64]) -> torch.Tensor:
        logits = model([es.Bags.from_lists([feature[k] for k in samples]) for feature in features])
        targets = torch.from_numpy(labels[samples])
        return nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")

    @torch.no_grad()
    def report(when: str) -> None:
        loss = summed_loss(model.module, held_out[rank::size])
        distributed.all_reduce(loss)
        if rank == 0:
            print(f"{when}: held-out log loss {loss / len(held_out):.4f}", flush=True)

    report("before training")
    rng = np.random.default_rng(0)  # the same on every rank
    for epoch in range(1, epochs + 1):
        order = rng.permutation(training)
        for first in range(0, len(order), BATCH):
            batch = order[first : first + BATCH]
            # DDP and the group both average over ranks. Every rank steps, even if its share is empty.
            (summed_loss(model, batch[rank::size]) * size / len(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        report(f"epoch {epoch}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="lines of 0 or 1 and then features, each after a tab")
    add_server_options(parser)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun; --help shows how")
    labels, features = read_clicks(args.data)
    with ExitStack() as stack:
        # Rank 0 starts the server before the ranks meet, so that a failure is reported once.
        address = [stack.enter_context(server_address(args)) if os.environ["RANK"] == "0" else None]
        distributed.init_process_group("gloo")
        distributed.broadcast_object_list(address)
        with es.connect(address[0], group=es.Group.from_torch(name="clicks")) as client:
            train(client, labels, features, args.epochs)
        distributed.barrier()  # a temporary server must outlast every rank's client
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
