"""What all commands share."""

import re

import pytest

from tests.cli.processes import python

WHILE_LOADING = """
import ctypes, os, runpy, signal, sys, time

signal.signal(signal.SIGINT, signal.default_int_handler)

def ctrl_c():
    signal.raise_signal(signal.SIGINT)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "typer":
        %s()
        time.sleep(20)

sys.addaudithook(interrupt)
runpy.run_module("embedshard_server", run_name="__main__")
"""


@pytest.mark.parametrize("where", ["ctrl_c", "ctypes.CFUNCTYPE(None)(ctrl_c)"], ids=["import", "callback"])
def test_ctrl_c_ends_the_command_quietly_wherever_it_lands(where):
    with python("-c", WHILE_LOADING % where) as command:
        assert (*command.communicate(timeout=30), command.returncode) == ("", "", 130)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_serve_ends_with_status_0_on_a_signal_while_it_loads_and_another_while_it_exits(name):
    stop = f"(lambda: signal.raise_signal(signal.{name}))"
    with python(
        "-c", f"import atexit, signal; atexit.register({stop})\n{WHILE_LOADING % stop}", "serve"
    ) as serve:
        assert (*serve.communicate(timeout=30), serve.returncode) == ("", "", 0)


def test_version(embedshard):
    status, output, _ = embedshard("--version")
    assert status == 0 and re.fullmatch(r"embedshard \d\S+\n", output)


def test_a_missing_file_is_named_in_plain_words(refusal):
    assert "cannot use 'nope': No such file" in refusal("checkpoint", "c", "--extra", "nope")
    assert "nope is not a data folder" in refusal("reshard", "--shards", 2, "--data-dir", "nope")


def test_grpc_is_told_to_keep_quiet_before_it_loads(monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    report = "(lambda: sys.exit(os.environ['GRPC_VERBOSITY']))"
    with python("-c", WHILE_LOADING % report) as command:
        assert command.communicate(timeout=30) == ("", "NONE\n")
