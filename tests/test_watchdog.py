"""A frozen shard is named and restarted, and a healthy one never is."""

import os
import signal
import time

import numpy as np
import pytest

import embedshard as es
from embedshard_server import children, watchdog
from tests.cli.processes import ROOT, python, read_until, running
from tests.metrics.watched import eventually

# Loaded by a shard as a module of optimizers. A signal then has the shard's main thread do one of these.
TROUBLES = """
import ctypes, gc, signal, sys, threading, time

def deadlock(*_):
    for _ in range(20):  # each waits for the GIL, and so wakes 200 times a second
        threading.Thread(target=lambda: [time.sleep(0.01) for _ in iter(int, 1)], daemon=True).start()
    ctypes.PyDLL(None).sleep(1000)  # PyDLL keeps the GIL

def stay_busy(*_):
    store = next(found for found in gc.get_objects() if type(found).__name__ == "Store")
    with store.lock:
        time.sleep(2)
    sys.setswitchinterval(1000)  # keeps the GIL
    time.sleep(0.3)
    end = time.monotonic() + 4
    while time.monotonic() < end:
        pass
    sys.setswitchinterval(0.005)

signal.signal(signal.SIGUSR1, deadlock)
signal.signal(signal.SIGUSR2, lambda *_: threading.Thread(target=stay_busy).start())
"""
SUPERVISOR = """
import sys, embedshard as es
from embedshard_server import children
children._SAMPLE_INTERVAL, children.FREEZE_TIMEOUT = 0.2, 3.0
with es.local(devices="cpu", data_dir=sys.argv[1]) as server:
    for _ in range(2):
        print("pid", *server.pids, flush=True)
        sys.stdin.readline()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(children, "_SAMPLE_INTERVAL", 0.2)
    monkeypatch.setattr(children, "FREEZE_TIMEOUT", 1.0)
    monkeypatch.setattr(watchdog, "_INTERVAL", 0.05)
    (tmp_path / "troubles.py").write_text(TROUBLES + (ROOT / "tests/kernels/own_optimizers.py").read_text())
    return lambda **options: es.local(devices="cpu", optimizers=[tmp_path / "troubles.py"], **options)


def logged(caplog, event):
    return [record.getMessage() for record in caplog.records if getattr(record, "event", "") == event]


@pytest.mark.parametrize("freeze", [signal.SIGSTOP, signal.SIGUSR1], ids=["SIGSTOP", "deadlock"])
def test_frozen_shard_is_named_and_restarted_and_its_clients_go_on(start, tmp_path, caplog, freeze):
    with start(shards=2, data_dir=tmp_path / "data") as server, es.connect(server.address) as client:
        table, ids = (
            client.create_table("t", 1, optimizer=es.SGD(lr=1), initializer=es.Zeros()),
            np.arange(50),
        )
        table.push(ids, np.ones((50, 1), np.float32))
        client.flush()
        healthy, frozen = server.pids
        os.kill(frozen, freeze)
        eventually(lambda: logged(caplog, "frozen"))
        table.push(ids, np.ones((50, 1), np.float32))
        assert (table.lookup(ids) == -2).all()
        assert running([healthy, frozen]) == [healthy]
    (message,) = logged(caplog, "frozen")
    assert message.startswith(f"shard 1 (pid {frozen}) is frozen")


def test_shard_that_freezes_while_it_restarts_is_restarted_again(start, tmp_path, caplog):
    with start(data_dir=tmp_path / "data") as server, es.connect(server.address) as client:
        (first,) = server.pids
        os.kill(first, signal.SIGKILL)
        (second,) = eventually(lambda: set(server.pids) - {first})
        os.kill(second, signal.SIGSTOP)
        assert f"(pid {second})" in eventually(lambda: logged(caplog, "frozen"))[0]
        assert client.tables() == []


def test_frozen_shard_in_memory_is_named_and_keeps_its_rows(start, caplog):
    with start() as server, es.connect(server.address) as client:
        client.create_table("t", 1).assign([7], [[3]])
        client.flush()
        os.kill(server.pids[0], signal.SIGSTOP)
        assert "only in memory" in eventually(lambda: logged(caplog, "frozen"))[0]
        os.kill(server.pids[0], signal.SIGCONT)
        eventually(lambda: logged(caplog, "responsive"))
        assert client.table("t").lookup([7]).item() == 3


def test_shard_that_holds_its_lock_or_computes_with_the_gil_is_left_running(start, tmp_path, caplog):
    with start(data_dir=tmp_path / "data") as server:
        pids = server.pids
        os.kill(pids[0], signal.SIGUSR2)
        eventually(lambda: logged(caplog, "responsive") or logged(caplog, "frozen"))
        assert logged(caplog, "unresponsive") and not logged(caplog, "frozen")
        assert running(pids) == pids


def test_pause_of_the_whole_server_is_not_held_against_a_shard(tmp_path):
    with python("-c", SUPERVISOR, tmp_path) as supervisor:
        shard = int(read_until(supervisor, "pid").split()[-1])
        time.sleep(0.5)
        os.kill(shard, signal.SIGSTOP)
        time.sleep(0.6)  # the supervisor has read the last heartbeat
        supervisor.send_signal(signal.SIGSTOP)
        time.sleep(3)
        supervisor.send_signal(signal.SIGCONT)
        time.sleep(0.3)  # it wakes first, and finds the shard still stopped
        os.kill(shard, signal.SIGCONT)
        assert supervisor.communicate("\n\n", timeout=60) == (f"pid {shard}\n", "")
