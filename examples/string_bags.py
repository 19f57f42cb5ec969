"""Learn whether a product matches a search, from bags of strings, with NumPy alone.

`python examples/string_bags.py` starts a temporary server; `--address HOST:PORT` uses one that is running.
The data is made up: each word and tag belongs to a topic, and a product matches a search on its own topic.
"""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray
from running import add_server_options, server_address

import embedshard as es

TOPICS, WORDS_PER_TOPIC, WIDTH = 8, 50, 16
BATCH, STEPS = 256, 150


def examples(rng: np.random.Generator, count: int) -> tuple[dict[str, Any], NDArray[np.bool_]]:
    """Three features, each in another form, and whether each pair matches."""

    def words(topic: int, most: int) -> list[str]:
        return [f"word-{topic}-{x}" for x in rng.integers(WORDS_PER_TOPIC, size=rng.integers(1, most + 1))]

    wanted, matches = rng.integers(TOPICS, size=count), rng.random(count) < 0.5
    offered = np.where(matches, wanted, (wanted + rng.integers(1, TOPICS, count)) % TOPICS)
    titles = [words(topic, 8) for topic in offered]
    tagged = np.flatnonzero(rng.random(count) < 0.7)
    features = {
        "search": [words(topic, 4) for topic in wanted],
        "title": es.Bags.from_lists(titles, weights=[[0.8**k for k in range(len(x))] for x in titles]),
        "tags": es.SparseArray(
            [(row, 0) for row in tagged], [f"tag-{x}" for x in offered[tagged]], (count, 1)
        ),
    }
    return features, matches


def train(client: es.Client) -> None:
    words = client.create_table("search-words", WIDTH, optimizer=es.Adagrad(lr=0.2))
    tags = client.create_table("search-tags", WIDTH, optimizer=es.Adagrad(lr=0.2))
    # Output 0 is the search. Output 1 is the product: its title and tags overlap, so they are summed.
    layout = es.OutputLayout(
        {
            "search": es.Feature(words, "mean", [es.OutputLocation(tensor_index=0)]),
            "title": es.Feature(words, "sqrtn", [es.OutputLocation(tensor_index=1)]),
            "tags": es.Feature(tags, "sum", [es.OutputLocation(tensor_index=1)]),
        },
        outputs=[(1, WIDTH), (1, WIDTH)],
    )
    rng = np.random.default_rng(0)
    held_out, answers = examples(rng, 2000)

    def accuracy() -> float:
        search, product = layout.lookup(client, held_out)
        return float(np.mean(((search * product).sum(axis=1) > 1) == answers))

    print(f"before training: accuracy {accuracy():.3f}")
    for _ in range(STEPS):
        features, matches = examples(rng, BATCH)
        outputs = layout.lookup(client, features)
        search, product = outputs
        probability = 1 / (1 + np.exp(1 - (search * product).sum(axis=1)))
        error = (probability - matches)[:, None] / BATCH  # the gradient of the mean logistic loss
        outputs.push([error * product, error * search])
    print(f"after {STEPS} steps: accuracy {accuracy():.3f}, with {len(words)} words and {len(tags)} tags")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_options(parser)
    with server_address(parser.parse_args()) as address, es.connect(address) as client:
        train(client)


if __name__ == "__main__":
    main()
