"""Learn a knowledge graph's embeddings (DistMult) with workers that never wait for each other.

python examples/knowledge_graph.py wn18rr/ --workers 2
python examples/knowledge_graph.py wn18rr/ --local
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from datafiles import read_triples
from running import add_server_options, needs_extra, server_address

import embedshard as es

with needs_extra("torch"):
    import torch
    from torch import Tensor, nn

    from embedshard.torch import Embedding, Optimizer

WIDTH, BATCH, NEGATIVES, RATE, STD, L3 = 64, 512, 512, 0.3, 0.01, 0.05


class DistMult(nn.Module):
    """A triple scores `sum(head * relation * tail)`. The two layers may be local or on a server."""

    def __init__(self, entities: nn.Module, relations: nn.Module) -> None:
        super().__init__()
        self.entities, self.relations = entities, relations

    def forward(self, triples: Tensor, negatives: Tensor) -> Tensor:
        """The loss of picking each tail, and each head, from among the same random entities."""
        rows = self.entities(torch.cat([triples[:, 0], triples[:, 2], negatives]))
        head, tail, others = rows.split([len(triples), len(triples), len(negatives)])
        relation = self.relations(triples[:, 1])
        true = (head * relation * tail).sum(dim=1).repeat(2)
        false = torch.cat([head * relation, tail * relation]) @ others.T
        penalty = torch.cat([head, relation, tail]).abs().pow(3).sum() / len(triples)
        return nn.functional.softplus(false.logsumexp(dim=1) - true).mean() + L3 * penalty


def on_server(client: es.Client) -> DistMult:
    settings = {"optimizer": es.Adagrad(lr=RATE), "initializer": es.Normal(std=STD)}
    tables = (client.create_table(name, WIDTH, **settings) for name in ("graph-entities", "graph-relations"))
    return DistMult(*map(Embedding, tables))


def in_process(entities: int, relations: int) -> DistMult:
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()  # the default, but Adagrad warns unless it is said
    weights = (STD * torch.randn(count, WIDTH) for count in (entities, relations))
    return DistMult(*(nn.Embedding.from_pretrained(w, freeze=False, sparse=True) for w in weights))


def train(
    model: DistMult, optimizer: torch.optim.Optimizer, triples: Tensor, entities: int, epochs: int
) -> None:
    for _ in range(epochs):
        for batch in triples[torch.randperm(len(triples))].split(BATCH):
            model(batch, torch.randint(entities, (NEGATIVES,))).backward()
            optimizer.step()
            optimizer.zero_grad()


def work(rank: int, workers: int, address: str, triples: Tensor, entities: int, epochs: int) -> None:
    """One worker's share. Its client has no group, so each of its pushes is a step of its own."""
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    with es.connect(address) as client:
        model = on_server(client)
        train(model, Optimizer(model), triples[rank::workers], entities, epochs)


@torch.no_grad()
def report(model: DistMult, test: Tensor, known: Tensor, entities: int) -> None:
    """Rank each test triple's tail, and its head, among all entities but the other true answers."""
    rows, ranks = model.entities(torch.arange(entities)), []
    for columns in ([0, 1, 2], [2, 1, 0]):
        answers = defaultdict(list)
        for given, relation, answer in known[:, columns].tolist():
            answers[given, relation].append(answer)
        for batch in test[:, columns].split(256):
            scores = (rows[batch[:, 0]] * model.relations(batch[:, 1])) @ rows.T
            for row, (given, relation, answer) in zip(scores, batch.tolist(), strict=True):
                at_least_as_good = ~(row < row[answer])
                at_least_as_good[answers[given, relation]] = False
                ranks.append(1 + int(at_least_as_good.count_nonzero()))
    rank = torch.tensor(ranks)
    print(f"filtered MRR {(1 / rank).mean():.4f}, hits at 10 {(rank <= 10).float().mean():.4f}")


def read_graph(folder: Path) -> tuple[list[Tensor], int, int]:
    """Numbered triples to train on, to test on and any to validate on; how many entities and relations there are."""
    entities: dict[str, int] = defaultdict(lambda: len(entities))
    relations: dict[str, int] = defaultdict(lambda: len(relations))
    paths = [folder / "train.txt", folder / "test.txt", *folder.glob("valid.txt")]
    parts = [[(entities[h], relations[r], entities[t]) for h, r, t in read_triples(path)] for path in paths]
    return [torch.tensor(part) for part in parts], len(entities), len(relations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt, test.txt and perhaps valid.txt")
    add_server_options(parser)
    parser.add_argument("--local", action="store_true", help="train in one process, with nn.Embedding")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()
    if args.local and args.address:
        parser.error("--local uses no server, so it takes no --address")
    if args.workers < 1:
        parser.error(f"--workers must be at least 1, not {args.workers}")
    parts, entities, relations = read_graph(args.data)
    with ExitStack() as stack:
        if args.local:
            model = in_process(entities, relations)
            train(model, torch.optim.Adagrad(model.parameters(), RATE), parts[0], entities, args.epochs)
        else:
            address = stack.enter_context(server_address(args))
            model = on_server(stack.enter_context(es.connect(address)))
            torch.multiprocessing.spawn(
                work, (args.workers, address, parts[0], entities, args.epochs), args.workers
            )
        report(model, parts[1], torch.cat(parts), entities)


if __name__ == "__main__":
    main()
