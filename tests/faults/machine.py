"""`embedshard serve` with a simulated disk and clock, and on ports that stay the same when it is started again."""

import os
import random
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.cli.processes import DEVICES, EMBEDSHARD, ROOT, children_of, running
from tests.durability.folders import lay_out
from tests.faults.clock import SimulatedClock
from tests.faults.disk import SimulatedDisk
from tests.proxy import eventually

PATIENCE = 120  # seconds; a first start compiles


class Machine:
    def __init__(self, folder, *, shards, segment_bytes, log_limit, memory_budget=None, mutant=None):
        self.disk, self.clock = SimulatedDisk(folder), SimulatedClock(folder)
        self.clock.set(0)
        self._folder, self._output = folder, Path(folder, "output")
        lay_out(self.disk.root / "data", shards, segment_bytes)
        self.disk.sync_everything()
        port = free_ports(shards)
        self.addresses = [f"127.0.0.1:{port + shard}" for shard in range(shards)]
        path = [Path(__file__).with_name("site"), ROOT / "client", ROOT / "server", ROOT]
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("EMBEDSHARD_")},
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "FAULT_TEST_FOLDER": str(folder),
            "FAULT_TEST_MUTANT": mutant or "",
            "EMBEDSHARD_PORT": str(port),
            "EMBEDSHARD_DEVICES": ",".join(DEVICES.split(",")[:shards]),
            "EMBEDSHARD_DATA_DIR": str(self.disk.root / "data"),
            "EMBEDSHARD_CHECKPOINT_DIR": str(self.disk.root / "checkpoints"),
            "EMBEDSHARD_LOG_LIMIT": log_limit,
        }
        if memory_budget:
            self._environment["EMBEDSHARD_MEMORY_BUDGET"] = str(memory_budget)
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile the source
        self._supervisor = None
        self._orphans = []

    def start(self):
        self._output.touch()
        starts = self.output().count("Serving at")
        with self._output.open("a") as output:
            self._supervisor = subprocess.Popen(
                [sys.executable, *EMBEDSHARD, "serve"],
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env=self._environment,
            )
        self.wait_until(lambda: self.output().count("Serving at") > starts)

    def output(self):
        return self._output.read_text()

    def starts(self):
        """How often a shard has begun to serve."""
        return self.output().count(": recovered ")

    def wait_until(self, condition):
        def check():
            assert self._supervisor.poll() is None, "the server has stopped"
            return condition()

        eventually(check, PATIENCE)

    def shard_pids(self):
        return sorted(running(children_of(self._supervisor.pid)))

    def kill(self, pids):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        # A process's first thread may end before its others have.
        eventually(lambda: not running(task.name for pid in pids for task in _threads(pid)))

    def kill_supervisor(self):
        """Its shards are left to notice by themselves."""
        if self._supervisor and self._supervisor.poll() is None:
            self._supervisor.send_signal(signal.SIGSTOP)  # so that it starts no shard that we miss
            os.waitid(os.P_PID, self._supervisor.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            self._orphans = [*running(self._orphans), *self.shard_pids()]
            self._supervisor.kill()
            self._supervisor.wait()

    def kill_everything(self):
        self.kill_supervisor()
        self.kill(running(self._orphans))
        self._orphans = []


def _threads(pid):
    try:
        return list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return []


def free_ports(count):
    """Below the ports that the system hands out, so that nothing takes one while its shard is down."""
    for first in random.sample(range(20_000, 30_000), 20):
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError(f"found no {count} free ports in a row")
