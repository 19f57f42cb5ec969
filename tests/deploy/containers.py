"""Containers without an engine: their real commands and variables, run as plain processes.

Paths are moved into a folder, as the mounts say. Ports are exchanged for free ones, and names for loopback addresses.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
PATIENCE = 150


class Dockerfile:
    """`steps` are its instructions and their arguments, with the ARGs' defaults put in."""

    def __init__(self):
        text = re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", "")
        for name, value in re.findall(r"(?m)^ARG (\w+)=(.*)", text):
            text = text.replace(f"${{{name}}}", value)
        self.steps = re.findall(r"(?m)^(\w+) (.*)", text)
        self.last = dict(self.steps)
        self.environment = dict(word.split("=", 1) for word in shlex.split(self.last["ENV"]))
        self.entrypoint, self.command = json.loads(self.last["ENTRYPOINT"]), json.loads(self.last["CMD"])


IMAGE = Dockerfile()


def free_ports(count):
    """The first of as many consecutive ports, below those that the system hands out."""
    for first in range(20000 + os.getpid() % 500 * 20, 32000, count):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise AssertionError("no free ports")


def translated(text, replacements):
    """In one pass, the longest first, and only where a word or a path begins."""
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)"
    return re.sub(rf"(?<![\w/.-])({pattern})(?![\w-])", lambda found: str(replacements[found[1]]), text)


class Container:
    """The test environment's programs, with their compiled kernels, stand in for the image's."""

    def __init__(self, folder, command, environment, replacements=None):
        replacements = replacements or {}
        self.command, self._replacements, self._folder = command, replacements, folder
        folder.mkdir(parents=True, exist_ok=True)
        self.environment = {name: translated(value, replacements) for name, value in environment.items()}
        self.environment["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
        self.environment["PYTHONPATH"] = f"{ROOT / 'client'}{os.pathsep}{ROOT / 'server'}"
        self.environment.pop("NUMBA_CACHE_DIR", None)
        if "7400" in replacements:  # the port that the commands take by default
            port = replacements["7400"]
            self.environment |= {"EMBEDSHARD_PORT": str(port), "EMBEDSHARD_ADDRESS": f"127.0.0.1:{port}"}

    def run(self, command=None):
        options = self._options(command or self.command)
        return subprocess.run(**options, capture_output=True, text=True, timeout=PATIENCE)

    @contextmanager
    def running(self, grace=60, *, clean=True):
        """It must end on SIGTERM within `grace` seconds, and if `clean` with status 0."""
        with (self._folder / "output").open("a") as output:
            self._process = subprocess.Popen(**self._options(self.command), stdout=output, stderr=output)
        try:
            yield self
            self._process.terminate()
            assert self._process.wait(grace) == 0 or not clean, self.output()
        finally:
            self._process.kill()
            self._process.wait()

    def output(self):
        return (self._folder / "output").read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self._process.poll() is None and time.monotonic() < deadline, self.output()
            time.sleep(0.3)

    def wait_for(self, probe):
        self.wait_until(lambda: self.run(probe).returncode == 0)

    def _options(self, command):
        arguments = [translated(word, self._replacements) for word in command]
        return {"args": arguments, "env": self.environment, "cwd": self._folder, "stdin": subprocess.DEVNULL}


def output_of(*command, **options):
    done = subprocess.run(command, **{"capture_output": True, "text": True, "timeout": 600, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
