"""Run the fault test with many seeds, and count the faults: `python -m tests.faults.soak --seeds 40`."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.faults.mutants import MUTANTS
from tests.faults.run import KINDS, MOMENTS, draw_faults, run


def soak(seed, mutant):
    started = time.monotonic()
    layout = {"shards": (2, 1, 2, 3, 2, 1, 2, 2)[seed % 8], "tight_budget": seed % 5 in (0, 2)}
    with tempfile.TemporaryDirectory() as folder:
        result = run(folder, seed, draw_faults(seed), mutant=mutant, **layout)
        counts = result.fired, result.effects  # some are read from the folder
    print(f"seed {seed} passed in {time.monotonic() - started:.0f} s", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40, help="how many runs, of 25 faults each")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    jobs = os.cpu_count() + 1  # a run is idle at times, as while clients wait to connect again
    parser.add_argument("--jobs", type=int, default=jobs, help="how many runs at a time")
    parser.add_argument("--mutant", choices=MUTANTS, help="break the server in this way; the run should fail")
    options = parser.parse_args()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    fired, effects = Counter(), Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for counts in pool.map(
            partial(soak, mutant=options.mutant), range(options.first, options.first + options.seeds)
        ):
            fired += counts[0]
            effects += counts[1]
    print(f"\n{'':20}" + "".join(f"{moment:>12}" for moment in (*MOMENTS, "all")))
    for kind in KINDS:
        counts = [fired[kind, moment] for moment in MOMENTS]
        print(f"{kind:20}" + "".join(f"{count:12}" for count in (*counts, sum(counts))))
    print("\nBesides:", *(f"\n{count:10} {effect}" for effect, count in sorted(effects.items())))
    print(f"\n{fired.total()} faults, and no update lost or doubled, and no wrong row.")


if __name__ == "__main__":
    main()
