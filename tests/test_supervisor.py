import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embedshard as es
from embedshard_server import children, supervisor
from embedshard_server.activity import Activity
from tests.cli.processes import (
    DEVICES,
    ROOT,
    children_of,
    python,
    read_until,
    running,
    still_running_after_a_while,
)

# No __main__ guard; the server starts in a thread that ends; a fork exits, and another outlives the script.
AWKWARD_SCRIPT = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
import embedshard as es

with ThreadPoolExecutor() as pool:
    server = pool.submit(es.local, 1, sys.argv[1]).result()
if os.fork() == 0:
    sys.exit()
os.wait()
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(es.connect(server.address).tables(), *server.pids, flush=True)
sys.stdin.read()
"""
CHILD = """
import ctypes, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
from embedshard_server.children import Parent
parent = Parent()
parent.send({"ready": True})
signal.sigwait([signal.SIGTERM])
"""
COMPUTE = "end = time.monotonic() + 2\nwhile time.monotonic() < end: pass"
OPTIMIZERS = (ROOT / "tests/kernels/own_optimizers.py").read_text()
DEADLOCK = "ctypes.PyDLL(None).sleep(1000)"  # PyDLL keeps the GIL
HANG_IN_SHARD_1 = """
import sys, time
frame = sys._getframe()
while "config" not in frame.f_locals:
    frame = frame.f_back
time.sleep(1000 * frame.f_locals["config"].index)
"""


def test_local_server_serves_until_it_is_closed(tmp_path, monkeypatch):
    for module in ("numpy", "json", "embedshard_server"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    monkeypatch.setenv("EMBEDSHARD_TOKEN", "sesame")
    with es.local(shards=2, devices=DEVICES) as server:
        client = es.connect(server.address)
        table = client.create_table("t", width=2, optimizer=es.SGD(lr=1), initializer=es.Zeros())
        table.push(np.arange(20), np.ones((20, 2), np.float32))
        assert (table.lookup(np.arange(20)) == -1).all()
        assert [shard.address for shard in client.status().shards] == server.addresses
        assert running(server.pids) == server.pids
        assert all(b"sesame" not in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in server.pids)
        with pytest.raises(es.AccessDenied):
            es.connect(server.address, token="wrong").tables()
    assert running(server.pids) == []
    server.close()


def test_shards_end_when_their_parent_is_killed_and_not_before(tmp_path):
    (tmp_path / "script.py").write_text(AWKWARD_SCRIPT)
    with python(tmp_path / "script.py", DEVICES) as script:
        pid = int(read_until(script, "[]").split()[-1])
        assert running([pid])
        script.kill()
        assert still_running_after_a_while([pid]) == []


def test_shard_that_dies_while_starting_is_named_and_none_is_left(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    before = children_of(os.getpid())
    with pytest.raises(es.Unavailable, match=r"shard [01] exited with status 3"):
        es.local(shards=2, devices="cpu")
    assert children_of(os.getpid()) <= before


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the limits on a child that does nothing to one second."""
    monkeypatch.setattr(children, "_SAMPLE_INTERVAL", 0.1)
    monkeypatch.setattr(children, "FREEZE_TIMEOUT", 1.0)
    for module in (children, supervisor):
        monkeypatch.setattr(module, "STALL_TIMEOUT", 1.0)


@pytest.fixture
def child_running(tmp_path, monkeypatch):
    """`child_running(code)` is a child that has said that it is ready, and runs `code` once it gets SIGTERM."""
    monkeypatch.syspath_prepend(tmp_path)
    started = []

    def start(code):
        (tmp_path / "program.py").write_text(CHILD + code)
        started.append(child := children.Child("worker", "program"))
        assert child.receive() == {"ready": True}
        return child

    yield start
    for child in started:
        child.process.kill()
        child.process.wait()


def test_start_that_computes_outlasts_the_limit(tmp_path, impatient):
    (tmp_path / "slow.py").write_text(f"import time\n{COMPUTE}\n{OPTIMIZERS}")
    with es.local(devices="cpu", optimizers=[tmp_path / "slow.py"]) as server:
        assert running(server.pids)


def test_start_that_hangs_fails_and_names_the_shard_that_hangs(tmp_path, impatient):
    (tmp_path / "hangs.py").write_text(HANG_IN_SHARD_1 + OPTIMIZERS)
    before = children_of(os.getpid())
    with pytest.raises(es.Unavailable, match="shard 1 made no progress for 1 s while it was starting"):
        es.local(shards=2, devices="cpu", optimizers=[tmp_path / "hangs.py"])
    assert children_of(os.getpid()) <= before


def test_start_that_spins_for_ever_fails_too(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "LONGEST_SILENCE", 1.0)
    (tmp_path / "spins.py").write_text("while True: pass")
    with pytest.raises(es.Unavailable, match="shard 0 made no progress for 1 s while it was starting"):
        es.local(devices="cpu", optimizers=[tmp_path / "spins.py"])


def test_process_that_gets_almost_no_cpu_is_still_working():
    core = {min(os.sched_getaffinity(0))}
    hog, starved = (
        subprocess.Popen(
            [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
        )
        for _ in range(2)
    )
    with hog, starved:
        try:
            for process in (hog, starved):
                process.stdout.readline()
                os.sched_setaffinity(process.pid, core)
            os.sched_setscheduler(starved.pid, os.SCHED_IDLE, os.sched_param(0))
            activity = Activity(starved.pid)
            assert all(activity.has_worked() for _ in range(20))
            starved.send_signal(signal.SIGSTOP)
            hog.kill()
            os.waitpid(starved.pid, os.WUNTRACED)
            assert not activity.has_worked()
        finally:
            hog.kill()
            starved.kill()


def test_wait_for_a_message_lasts_while_the_child_computes_and_no_longer(child_running, impatient):
    child = child_running(f"{COMPUTE}\nparent.send({{'done': True}})\ntime.sleep(1000)")
    child.process.terminate()
    assert children.next_message([child], 1.0) == (child, {"done": True})
    with pytest.raises(es.Unavailable, match="worker made no progress for 1 s"):
        children.next_message([child], 1.0)


def test_child_that_is_slow_to_stop_may_finish_even_if_it_was_suspended(child_running):
    child = child_running("time.sleep(5.5)")
    child.process.send_signal(signal.SIGSTOP)
    children.stop_children([child])
    assert child.process.returncode == 0


def test_a_second_ctrl_c_kills_a_child_that_is_still_stopping(child_running):
    child = child_running(
        "import os; time.sleep(0.2); os.kill(os.getppid(), signal.SIGUSR1); time.sleep(1000)"
    )
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            children.stop_children([child])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert child.process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        (DEADLOCK, "FREEZE_TIMEOUT"),
        ("time.sleep(1000)", "STALL_TIMEOUT"),
        ("while True: pass", "_LONGEST_STOP"),
    ],
    ids=["deadlock", "endless wait", "endless loop"],
)
def test_child_that_is_stuck_while_it_stops_is_killed(child_running, monkeypatch, code, limit):
    monkeypatch.setattr(children, "_SAMPLE_INTERVAL", 0.1)
    monkeypatch.setattr(children, limit, 0.5)
    child = child_running(code)
    children.stop_children([child])
    assert child.process.returncode == -signal.SIGKILL
