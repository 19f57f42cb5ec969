import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.libcuda import build_driver

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    """`example("datafiles")` imports a module of the examples' folder."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def figures(output, measure):
    return [float(figure) for figure in re.findall(rf"{measure} ([\d.]+)", output)]


@pytest.fixture
def run_here(example, monkeypatch, capsys):
    """Run an example in this process, which has its libraries loaded, and give each `measure` that it prints."""

    def run(name, *arguments, measure):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        example(name).main()
        return figures(capsys.readouterr().out, measure)

    return run


@pytest.fixture
def torchrun(tmp_path):
    """Like `run_here`, with two ranks on loopback."""

    def run(name, *arguments, measure):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        loopback = ["--standalone", "--local-addr=127.0.0.1"]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = [*launcher, *loopback, EXAMPLES / f"{name}.py", *arguments]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment, cwd=tmp_path
        ) as job:
            try:
                output = job.communicate(timeout=150)[0]
            finally:
                job.terminate()  # unlike a kill, it lets the launcher end its workers
        assert job.returncode == 0
        return figures(output, measure)

    return run


@pytest.fixture
def card_without_cupy(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", build_driver(tmp_path, version=12080))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setitem(sys.modules, "cupy", None)
