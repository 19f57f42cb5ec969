"""Predict ratings with a small network in JAX. The server trains the embeddings, and the step the layers.

python examples/jax_ratings.py ratings.dat
"""

import argparse
from pathlib import Path

import numpy as np
from datafiles import Ratings, read_ratings
from running import add_server_options, needs_extra, server_address

import embedshard as es

with needs_extra("jax"):
    import jax
    import jax.numpy as jnp

    from embedshard.jax import Embeddings

USERS, ITEMS = "network-users", "network-items"
WIDTH, HIDDEN, BATCH, DENSE_RATE = 16, 32, 256, 0.02

Arrays = dict[str, jax.Array]


@jax.jit
def squared_error(layers: Arrays, rows: Arrays, positions: Arrays, values: jax.Array) -> jax.Array:
    inputs = jnp.concatenate([rows[name][positions[name]] for name in (USERS, ITEMS)], axis=1)
    predicted = jnp.tanh(inputs @ layers["hidden"]) @ layers["output"] + layers["bias"]
    return jnp.mean((predicted - values) ** 2)


@jax.jit
def step(layers: Arrays, rows: Arrays, positions: Arrays, values: jax.Array) -> tuple[Arrays, Arrays]:
    """The new layers, and the rows' gradient."""
    of_layers, of_rows = jax.grad(squared_error, argnums=(0, 1))(layers, rows, positions, values)
    return jax.tree.map(lambda w, g: w - DENSE_RATE * g, layers, of_layers), of_rows


def train(client: es.Client, training: Ratings, held_out: Ratings, epochs: int) -> None:
    for name in (USERS, ITEMS):
        client.create_table(name, WIDTH, optimizer=es.SGD(lr=2.0), initializer=es.Normal(std=0.01))
    embeddings = Embeddings(client)
    rng = np.random.default_rng(0)
    layers = {
        "hidden": jnp.array(rng.normal(0, (2 * WIDTH) ** -0.5, (2 * WIDTH, HIDDEN))),
        "output": jnp.array(rng.normal(0, HIDDEN**-0.5, HIDDEN)),
        "bias": jnp.array(training.values.mean()),
    }

    def report(when: str) -> None:
        batch = embeddings.lookup({USERS: held_out.users, ITEMS: held_out.items})
        error = squared_error(layers, batch.rows, batch.positions, held_out.values)
        print(f"{when}: held-out RMSE {float(error) ** 0.5:.4f}")

    report("before training")
    count = len(training.values)
    for epoch in range(1, epochs + 1):
        # Repeats fill the last batch, so that every batch has one shape.
        for positions in np.resize(rng.permutation(count), (-(-count // BATCH), BATCH)):
            users, items, values = training.take(positions)
            batch = embeddings.lookup({USERS: users, ITEMS: items})
            layers, gradients = step(layers, batch.rows, batch.positions, values)
            batch.push(gradients)
        report(f"epoch {epoch}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="lines of user::item::rating[::time]")
    add_server_options(parser)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    training, held_out = read_ratings(args.data)
    with server_address(args) as address, es.connect(address) as client:
        train(client, training, held_out, args.epochs)


if __name__ == "__main__":
    main()
