"""Python runs this first in every server process of the fault test, so the product needs no hook."""

import gc
import os
import sys

from tests.faults import shard_hooks
from tests.faults.clock import SimulatedClock
from tests.faults.disk import SimulatedDisk
from tests.faults.mutants import MUTANTS

folder = os.environ["FAULT_TEST_FOLDER"]
for module, name, replacement in (*SimulatedDisk(folder).patches(), *SimulatedClock(folder).patches()):
    setattr(module, name, replacement)
if "embedshard_server.shard_process" in sys.orig_argv:
    gc.disable()  # as a shard does for its imports; it switches collection on again itself
    shard_hooks.install(folder)
    if mutant := os.environ["FAULT_TEST_MUTANT"]:
        try:
            MUTANTS[mutant]()
        except Exception as error:  # Python would print it and go on
            sys.exit(f"mutant {mutant} does not fit the server: {error!r}")
