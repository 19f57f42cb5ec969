"""Gather and each optimizer's kernel, beside the device's copy bandwidth and PyTorch's sparse optimizers.

    python -m benchmarks.kernels [--devices cuda:0|cpu] [--quick]

Each launch has as many rows as a client puts in a full block, which is the largest launch that a shard makes for it;
only a group's merged step makes launches of twice as many.

The rows are at random slots of a table, no row is used twice, and all arrays are already on the device. On a GPU the
times are the card's alone: launches are queued while it is busy with other work. Bytes are those that the formula
needs: each weight and state value read and written once, and each gradient read once. PyTorch gets the same rows, as
a coalesced gradient with sorted indices.
"""

import argparse
import math
import statistics
import time
from types import SimpleNamespace

import numpy as np
import torch

import embedshard as es
from embedshard.spec import TableSpec
from embedshard.wire.routing import Bundle, Known
from embedshard_server.devices import open_device
from embedshard_server.kernels import initializers, loops
from embedshard_server.kernels.optimizers import RULES, rule_for
from embedshard_server.kernels.rule import COEFFICIENTS
from embedshard_server.kernels.variant import Variant

WIDTHS = (128, 16, 33)
WARM_UP = 2  # rounds that are not counted
CASES = {
    "gather": (None, None),
    "SGD": (es.SGD(), torch.optim.SGD),
    "SGD, momentum": (es.SGD(momentum=0.9), None),
    "Adagrad": (es.Adagrad(), torch.optim.Adagrad),
    "RowwiseAdagrad": (es.RowwiseAdagrad(), None),
    "SparseAdam": (es.SparseAdam(), torch.optim.SparseAdam),
    "Adam": (es.Adam(), None),
    "AdamW": (es.AdamW(), None),
    "RowwiseAdam": (es.RowwiseAdam(), None),
    "Ftrl": (es.Ftrl(), None),
    "Lion": (es.Lion(), None),
}


def block_rows(width):
    """How many rows of this width a client puts in a full block."""
    spec = TableSpec.checked("table", width, None, None, None, 0, "float32")
    return Bundle([Known(1, 0, spec)], None).block_rows


class Bench:
    def __init__(self, device_name, launches, rounds, copy_bytes):
        """Each of the `rounds` is the time of so many `launches`. A copy of `copy_bytes` gives the bandwidth."""
        self.device = open_device(device_name)
        self.launches, self.rounds = launches, rounds
        self.on_gpu = device_name != "cpu"
        if self.on_gpu:
            torch.cuda.set_device(device_name)
            torch.cuda.set_stream(torch.cuda.ExternalStream(self.device.stream.ptr))
        else:
            torch.set_num_threads(1)
        self.source = self.random(copy_bytes // 4)
        self.target = torch.empty_like(self.source)
        self.copy_time = math.inf  # copies keep the card busy without a head start
        self.copy_time = self.microseconds(lambda _: self.target.copy_(self.source))
        self.bandwidth = 2 * copy_bytes / self.copy_time  # bytes read plus bytes written, per microsecond

    def slots(self, width):
        """A row of slots for each launch. Together they are all the slots of a table."""
        count = block_rows(width)
        total = (WARM_UP + self.rounds) * self.launches * count
        return np.random.default_rng(0).permutation(total).reshape(-1, count)

    def random(self, *shape):
        return torch.rand(*shape, device=self.device.name)

    def argument(self, tensor):
        """A tensor as a kernel of ours takes it."""
        return SimpleNamespace(ptr=tensor.data_ptr(), owner=tensor) if self.on_gpu else tensor.numpy()

    def uploaded(self, array):
        return self.argument(torch.from_numpy(array).to(self.device.name))

    def microseconds(self, run):
        """The median time of `run(k)`, which makes launch number `k`."""
        times, head_start = [], 0
        for turn in range(WARM_UP + self.rounds):
            if self.on_gpu:
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                for _ in range(head_start):  # keeps the card busy while the launches are queued
                    self.target.copy_(self.source)
                start.record()
            began = time.perf_counter()
            for k in range(turn * self.launches, (turn + 1) * self.launches):
                run(k)
            self.device.submit()
            took = (time.perf_counter() - began) * 1e6
            if turn == WARM_UP - 1:
                head_start = math.ceil(2 * took / self.copy_time)
            if self.on_gpu:
                end.record()
                self.device.synchronize()
                took = start.elapsed_time(end) * 1e3
            times.append(took)
        return statistics.median(times[WARM_UP:]) / self.launches

    def ours(self, optimizer, width):
        """Microseconds, and bytes moved."""
        variant, slots = Variant("float32", width, rule_for(optimizer, RULES)), self.slots(width)
        count = slots.shape[1]
        stored = [self.argument(self.random(slots.size, array.columns)) for array in variant.stored()]
        values = self.argument(self.random(count, width))
        ids, keys = self.uploaded(slots[0]), self.uploaded(np.zeros(1, np.uint64))
        places = [self.uploaded(np.stack([own, 0 * own, 0 * own + 1], 1).astype(np.int32)) for own in slots]
        if optimizer is None:
            gather = self.device.compile(loops.gather, variant)
            initial = self.uploaded(np.zeros((1, initializers.PARAMETERS), np.float32))
            took = self.microseconds(
                lambda k: gather(values, stored[0], places[k], ids, keys, initial, count)
            )
            return took, 2 * 4 * width * count
        settings = SimpleNamespace(**optimizer.hyperparameters())
        coefficients = list(variant.rule.coefficients(settings, settings.lr, 10))
        hyper = self.uploaded(np.array([coefficients + [0] * (COEFFICIENTS - len(coefficients))], np.float32))
        update = self.device.compile(loops.update, variant)
        took = self.microseconds(lambda k: update(*stored, places[k], values, hyper, ids, keys, count))
        return took, 4 * (width + 2 * sum(array.columns for array in variant.stored())) * count

    def pytorch(self, kind, width):
        """Microseconds for an optimizer's step, or with no `kind` for `index_select`."""
        slots = self.slots(width)
        weights, values = self.random(slots.size, width), self.random(slots.shape[1], width)
        indices = torch.from_numpy(np.sort(slots)).to(self.device.name)
        if kind is None:
            return self.microseconds(lambda k: torch.index_select(weights, 0, indices[k], out=values))
        optimizer = kind([weights.requires_grad_()])
        gradients = [
            torch.sparse_coo_tensor(own[None], values, weights.shape, is_coalesced=True) for own in indices
        ]

        def step(k):
            weights.grad = gradients[k]
            optimizer.step()

        return self.microseconds(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", default="cuda:0")
    parser.add_argument("--quick", action="store_true", help="few launches, to see that it runs")
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()
    if options.quick:
        bench = Bench(options.devices, launches=1, rounds=1, copy_bytes=2**20)
    elif options.devices == "cpu":
        bench = Bench(options.devices, launches=32, rounds=3, copy_bytes=2**27)
    else:
        bench = Bench(options.devices, launches=16, rounds=9, copy_bytes=2**28)
    sizes = ", ".join(f"{block_rows(width):,} at width {width}" for width in WIDTHS)
    print(f"{bench.device.model}: a large copy moves {bench.bandwidth / 1e3:,.0f} GB/s.")
    print(f"Each launch has a full block of float32 rows: {sizes}.")
    print("Targets on a GPU at width 128: 80% of the copy, and 2× PyTorch's optimizers.\n")
    print("| kernel | " + " | ".join(f"width {width}: µs | of copy | × PyTorch" for width in WIDTHS) + " |")
    print("| --- |" + " ---: |" * 3 * len(WIDTHS))
    for name, (optimizer, peer) in CASES.items():
        cells = []
        for width in WIDTHS:
            took, moved = bench.ours(optimizer, width)
            ratio = f"{bench.pytorch(peer, width) / took:.1f}" if peer or not optimizer else ""
            cells += [f"{took:.1f}", f"{moved / took / bench.bandwidth:.0%}", ratio]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
