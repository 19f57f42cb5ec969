"""Which environment `make demo` and `make gpu-check` install and use, with stand-ins for the driver and for Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.libcuda import build_driver

ROOT = Path(__file__).parents[1]
PROBE = "server/embedshard_server/gpu_probe.py"
# It runs the probe, and only prints other commands. A virtual environment gets copies of it as its programs.
PYTHON = f"""#!/bin/sh
case "$*" in
*gpu_probe*) exec "{sys.executable}" "$@" ;;
"-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && cp "$0" "$3/bin/embedshard" ;;
*--needs) exit "$NEEDS_STATUS" ;;
"-m pip "*) echo "$0 $*"; exit "$PIP_STATUS" ;;
*) echo "$0 $*" ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml", PROBE):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)

    def run(*arguments, needs_status=0, pip_status=0, variables=(), **driver):
        """What pip was asked to install, if anything, and the last command."""
        environment = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": build_driver(tmp_path, **driver),
            "NEEDS_STATUS": str(needs_status),
            "PIP_STATUS": str(pip_status),
            **dict(variables),
        }
        command = ["make", "PYTHON=./python", *arguments]
        lines = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()
        installed = [line.partition("--editable ")[2].split()[0] for line in lines if "-m pip" in line]
        return installed, lines[-1]

    return run


def test_demo_installs_the_extra_for_the_driver_once_and_anew_after_an_upgrade(make):
    assert make("demo", version=12040) == ([".[cuda12]"], ".venv-demo-cuda12/bin/embedshard demo")
    assert make("demo", version=12040) == ([], ".venv-demo-cuda12/bin/embedshard demo")
    assert make("demo", version=13000) == ([".[cuda13]"], ".venv-demo-cuda13/bin/embedshard demo")


@pytest.mark.parametrize(
    ("arguments", "driver"),
    [
        ("", {"status": 803}),
        ("", {"version": 11080}),
        ("--devices cpu", {}),
        ("--steps 5 --devices=cpu", {}),
        ("--address localhost:7400", {}),
    ],
)
def test_demo_installs_no_cuda_extra_that_it_would_not_use(make, arguments, driver):
    command = f".venv-demo/bin/embedshard demo {arguments}".strip()
    assert make("demo", f"ARGS={arguments}", **driver) == (["."], command)


def test_gpu_check_installs_only_if_it_must_and_runs_even_if_it_cannot(make):
    check = "python -m benchmarks.gpu_check"
    assert make("gpu-check") == ([], f"./{check}")
    assert make("gpu-check", needs_status=1, pip_status=1) == ([".[cuda13,torch]"], f"./{check}")
    on_a_v100 = make("gpu-check", needs_status=1, capabilities=[70])
    assert on_a_v100 == ([".[cuda12,torch]"], f".venv-check-cuda12/bin/{check}")


def test_demo_goes_by_the_variables_unless_a_flag_overrules_them(make):
    on_cpu, remote = {"EMBEDSHARD_DEVICES": "cpu"}, {"EMBEDSHARD_ADDRESS": "localhost:7400"}
    assert make("demo", variables=on_cpu) == (["."], ".venv-demo/bin/embedshard demo")
    assert make("demo", variables=remote) == ([], ".venv-demo/bin/embedshard demo")
    assert make("demo", "ARGS=--devices cuda:0", variables=on_cpu)[0] == [".[cuda13]"]
    assert make("gpu-check", needs_status=1, variables=on_cpu | remote)[0] == [".[cuda13,torch]"]
