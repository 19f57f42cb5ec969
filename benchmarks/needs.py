"""What `gpu_check` needs of a machine, and whether it is there. This module imports only the standard library.

Each need is tried in a process of its own, so a package that is installed but broken, too old for another one, or built
without CUDA is found too, even if importing it crashes.
"""

import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

_TIMEOUT = 120  # seconds; the first import of torch from a network disk is slow
_PACKAGES = {
    "grpcio": "grpc",
    "protobuf": "google.protobuf",
    "numpy": "numpy",
    "numba": "numba",
    "ml-dtypes": "ml_dtypes",
    "xxhash": "xxhash",
    "fsspec": "fsspec",
    "prometheus-client": "prometheus_client",
}
SERVER = (*_PACKAGES, "the server", "the device")  # without one of these, no stage can run


@dataclass(frozen=True)
class Found:
    """By the name of each need, either its version (if it has one) or why it cannot be used."""

    versions: dict[str, str]
    missing: dict[str, str]

    def __str__(self) -> str:
        present = (f"{name} {version}" for name, version in self.versions.items() if version)
        lines = [f"Python {sys.version.split()[0]}, {', '.join(present)}."]
        return "\n".join(lines + [f"- Missing: {name} ({cause})" for name, cause in self.missing.items()])


def programs(device: str) -> dict[str, str]:
    """For each need, a program that fails without it, and otherwise prints its version."""

    def package(name: str, module: str) -> str:
        return f"import {module}, importlib.metadata as m; print(m.version({name!r}))"

    optional = {"pytest": "pytest", "pytest-xdist": "xdist", "typer": "typer", "rich": "rich"}
    return {
        **{name: package(name, module) for name, module in (_PACKAGES | optional).items()},
        "the server": "import embedshard_server.supervisor, embedshard_server.rpc.shard",
        "the device": f"from embedshard_server.devices import open_device; open_device({device!r})",
        "torch": f"import torch, embedshard.torch; torch.zeros(1, device={device!r}); print(torch.__version__)",
    }


def find(programs: Mapping[str, str], environment: Mapping[str, str]) -> Found:
    """Run the programs side by side."""

    def attempt(program: str) -> tuple[bool, str]:
        command = [sys.executable, "-c", program]
        try:
            done = subprocess.run(
                command, env=environment, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
            )
        except subprocess.TimeoutExpired:
            return False, f"it did not load within {_TIMEOUT} s"
        last_line = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
        if done.returncode:
            return False, last_line or f"exit status {done.returncode}"
        return True, last_line

    found = Found({}, {})
    with ThreadPoolExecutor() as pool:
        for name, (works, text) in zip(programs, pool.map(attempt, programs.values()), strict=True):
            (found.versions if works else found.missing)[name] = text
    return found
