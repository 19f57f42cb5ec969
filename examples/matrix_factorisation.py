"""Predict ratings by biased matrix factorisation, in PyTorch.

python examples/matrix_factorisation.py ratings.dat
"""

import argparse
from pathlib import Path

import numpy as np
from datafiles import Ratings, read_ratings
from running import add_server_options, needs_extra, server_address

import embedshard as es

with needs_extra("torch"):
    import torch

    from embedshard.torch import Embedding, Optimizer

FACTORS, BATCH, L2 = 32, 256, 0.1


class Factorisation(torch.nn.Module):
    """A user's or an item's row is its bias, and then its factors."""

    def __init__(self, client: es.Client, mean: float, dtype: str) -> None:
        super().__init__()
        settings = {"optimizer": es.SGD(lr=0.01), "initializer": es.Normal(std=0.01), "dtype": dtype}
        self.users = Embedding(client.create_table("factor-users", 1 + FACTORS, **settings))
        self.items = Embedding(client.create_table("factor-items", 1 + FACTORS, **settings))
        self.mean = mean

    def forward(self, ratings: Ratings) -> tuple[torch.Tensor, torch.Tensor]:
        """Each prediction's error, and the penalty on the rows that were used."""
        user, item = self.users(torch.from_numpy(ratings.users)), self.items(torch.from_numpy(ratings.items))
        predicted = self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(dim=1)
        return predicted - torch.from_numpy(ratings.values), user.square().sum() + item.square().sum()


def train(client: es.Client, training: Ratings, held_out: Ratings, epochs: int, dtype: str) -> None:
    model = Factorisation(client, float(training.values.mean()), dtype)
    optimizer = Optimizer(model)
    print(f"the mean rating: held-out RMSE {np.sqrt(np.mean((held_out.values - model.mean) ** 2)):.4f}")
    rng = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        order = rng.permutation(len(training.values))
        for first in range(0, len(order), BATCH):
            errors, penalty = model(training.take(order[first : first + BATCH]))
            ((errors.square().sum() + L2 * penalty) / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            errors, _ = model(held_out)
        print(f"epoch {epoch}: held-out RMSE {errors.square().mean().sqrt():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="lines of user::item::rating[::time]")
    add_server_options(parser)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="as stored"
    )
    parser.add_argument("--wire-dtype", choices=["float32", "bfloat16"], default="float32", help="as sent")
    args = parser.parse_args()
    training, held_out = read_ratings(args.data)
    with server_address(args) as address, es.connect(address, wire_dtype=args.wire_dtype) as client:
        train(client, training, held_out, args.epochs, args.dtype)


if __name__ == "__main__":
    main()
