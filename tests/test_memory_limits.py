"""Finding the limits on memory, and staying within them."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

import embedshard as es
from embedshard import memory_limits, threads
from embedshard.memory_limits import Limit, shared_limit
from embedshard_server import supervisor, ulimits
from embedshard_server.config import ShardConfig
from embedshard_server.devices import memory_plan, open_device
from embedshard_server.devices.memory_plan import plan_memory
from embedshard_server.rpc.shard import Shard
from tests.cli.processes import EMBEDSHARD, python, read_until, shard_pids

MIB, GIB = 2**20, 2**30
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"
NO_V1_LIMIT = 9223372036854771712


@pytest.mark.parametrize(
    ("membership", "root", "filesystem", "files"),
    [
        ("0::/slurm/job/step", "/", V2, {"slurm/job/memory.max": MIB, "slurm/job/step/memory.max": "max"}),
        (
            "0::/system.slice/a:b",
            "/",
            V2,
            {"system.slice/a:b/memory.high": MIB, "system.slice/memory.max": GIB},
        ),
        ("0::/", "/", V2, {"memory.max": MIB, "other/memory.max": 1}),
        (
            "5:cpu:/other\n4:memory:/slurm/job\n0::/",
            "/",
            V1,
            {
                "slurm/memory.limit_in_bytes": MIB,
                "slurm/job/memory.limit_in_bytes": NO_V1_LIMIT,
                "other/memory.limit_in_bytes": 1,
            },
        ),
        ("4:memory:/docker/id/inner", "/docker/id", V1, {"inner/memory.limit_in_bytes": MIB}),
        ("4:memory:/pod/id", "/pod/id", V1, {"memory.stat": f"cache 1\nhierarchical_memory_limit {MIB}"}),
    ],
    ids=["Slurm", "systemd", "container", "Slurm on v1", "container on v1", "hidden ancestor on v1"],
)
def test_lowest_limit_of_any_control_group_is_found(
    tmp_path, monkeypatch, membership, root, filesystem, files
):
    mount = tmp_path / "mount point"
    for name, content in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(f"{content}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    escaped = str(mount).replace(" ", r"\040")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/root rw\n2 1 0:30 {root} {escaped} rw shared:4 - {filesystem}\n"
    )
    monkeypatch.setattr(memory_limits, "_OWN_PROCESS", tmp_path)
    assert shared_limit() == (MIB, f"the limit in {mount / next(iter(files))}")


def test_clients_on_macos_and_windows_find_the_machines_memory(tmp_path, monkeypatch):
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def report_memory(status):
        assert ctypes.sizeof(status) == status[0] == 64
        status[1] = 7 * GIB

    with monkeypatch.context() as patch:
        patch.setattr(memory_limits, "_OWN_PROCESS", tmp_path / "missing")
        patch.setitem(sys.modules, "resource", None)
        patch.setattr(sys, "platform", "darwin")
        assert memory_limits.host_memory.__wrapped__() == physical
        patch.setattr(sys, "platform", "win32")
        patch.delattr(os, "sysconf")
        windll = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=report_memory))
        patch.setattr(ctypes, "windll", windll, raising=False)
        assert memory_limits.host_memory.__wrapped__() == 7 * GIB


@pytest.fixture
def limited(monkeypatch):
    def limit(shared, **per_process):
        monkeypatch.setattr(memory_plan, "shared_limit", lambda: Limit(shared, "the job's limit"))
        monkeypatch.setattr(memory_plan, "process_limits", lambda: per_process)

    return limit


@pytest.mark.parametrize(("limit", "shards"), [(512 * MIB, 1), (GIB, 2), (4 * GIB, 8), (512 * GIB, 8)])
def test_rows_writes_and_processes_fit_together_with_any_budget_that_is_accepted(limited, limit, shards):
    limited(limit)
    for budget in (None, MIB, plan_memory(shards).largest_budget):
        plan = plan_memory(shards, budget)
        on_their_way = plan.largest_write * 5 // 4 + 3 * plan.backlog
        process = 175 * MIB  # of a shard that has compiled its kernels
        assert shards * ((budget or plan.default_budget) + on_their_way + process) + 160 * MIB < limit


def test_shards_divide_a_control_group_but_each_has_a_whole_resource_limit(limited):
    limited(64 * GIB)
    assert plan_memory(4).default_budget < plan_memory(1).default_budget / 4
    for name in ("RLIMIT_DATA", "RLIMIT_AS"):
        limited(64 * GIB, **{name: 4 * GIB})
        assert GIB < plan_memory(4).default_budget == plan_memory(1).default_budget < 3 * GIB


@pytest.mark.parametrize(("limit", "shards"), [(2 * GIB, 1), (4 * GIB, 2), (8 * GIB, 4)])
def test_recovery_has_room_for_the_rows_that_format_1_allowed_by_default(limited, limit, shards):
    limited(limit)
    budget, rows = open_device("cpu", shards).budget, limit * 3 // 4 // shards
    with budget.overdraft():
        budget.claim(rows)
        with pytest.raises(es.Full):
            budget.claim(limit // shards - rows)


def test_a_shard_shares_the_hosts_memory_with_the_shards_on_other_devices(limited):
    limited(16 * GIB)
    shard = Shard(ShardConfig("c", 0, 2, shards_on_device=1))
    assert shard.readings()["memory_budget_bytes"] < 8 * GIB


def test_limit_that_leaves_no_room_is_named(limited):
    limited(GIB)
    with pytest.raises(
        es.InvalidArgument,
        match=r"8 shard.*limit is 1.0 GiB, which has room for 4; allow 104.0 MiB more for each shard$",
    ):
        plan_memory(8)


def test_budget_beyond_the_memory_stops_the_start_and_says_what_would_fit():
    with pytest.raises(es.Error, match=r"1000.0 TiB .* does not fit: .* give --memory-budget \d+MiB or less"):
        es.local(devices="cpu", memory_budget="1000TiB")


def under_ulimits(**limits):
    """Arguments for Python that run the arguments after them under these resource limits."""
    settings = "".join(
        f"resource.setrlimit(resource.{name}, ({size}, {size})); " for name, size in limits.items()
    )
    return (
        "-c",
        f"import os, resource, sys; {settings}os.execv(sys.executable, [sys.executable, *sys.argv[1:]])",
    )


def test_local_server_names_a_stack_limit_that_leaves_no_room_for_threads():
    script = "import embedshard as es; es.local(devices='cpu')"
    launcher = under_ulimits(RLIMIT_STACK=GIB, RLIMIT_AS=8 * GIB)
    with python(*launcher, "-c", script, OPENBLAS_NUM_THREADS="1") as process:
        error = process.communicate(timeout=60)[1].splitlines()[-1]
    assert "(ulimit -v) is 8192 MiB" in error and "lower ulimit -s" in error


def test_calls_that_get_no_thread_log_the_ulimit_once(monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "process_limits", lambda: {"RLIMIT_DATA": GIB})
    monkeypatch.setattr(threading.Thread, "start", refuse)
    pool = threads.Threads(4, in_caller=False)
    pool.submit(int)
    pool.submit(int)
    assert caplog.text.count("RLIMIT_DATA (ulimit) is 1024 MiB; raise the limit") == 1


def test_shard_that_is_full_under_a_resource_limit_still_checkpoints_and_recovers(tmp_path):
    launcher = under_ulimits(RLIMIT_DATA=ulimits.mapped_bytes("RLIMIT_DATA") + 220 * MIB)
    serve = [*EMBEDSHARD, "serve", "--port", 0, "--devices", "cpu"]
    with python(*launcher, *serve, cwd=tmp_path, OPENBLAS_NUM_THREADS="1") as server:
        output = read_until(server, "Serving at")
        with es.connect(output.split()[-1]) as client:
            table = client.create_table("t", 64, optimizer=es.SGD(lr=1))
            gradients, rows = np.ones((20_000, 64), np.float32), 0
            with pytest.raises(es.Full, match="of its budget"):
                while True:
                    table.push(np.arange(rows, rows + len(gradients)), gradients)
                    client.flush()
                    rows += len(gradients)
            with ExitStack() as idle:
                for _ in range(64):
                    idle.enter_context(es.connect(output.split()[-1], timeout=20)).table("t").lookup([0])
                assert client.checkpoint("full").rows == rows > 0
            os.kill(shard_pids(output)[0], signal.SIGKILL)
            assert len(table) == rows
        server.terminate()
        server.wait()


@pytest.fixture
def control_group(tmp_path, monkeypatch):
    """The folder of a stand-in control group with a limit of 2 GiB, which only this process sees."""
    group = tmp_path / "group"
    group.mkdir()
    (group / "memory.max").write_text(f"{2 * GIB}\n")
    (group / "cgroup").write_text("0::/\n")
    (group / "mountinfo").write_text(f"2 1 0:30 / {group} rw - {V2}\n")
    monkeypatch.setattr(memory_limits, "_OWN_PROCESS", group)
    return group


def test_only_kills_by_the_oom_killer_count_as_failures_and_each_names_the_limit(
    tmp_path, monkeypatch, control_group, caplog
):
    def kill_later():
        os.kill(first, signal.SIGKILL)
        while server.shards[0].pid == first or server._starting:
            time.sleep(0.02)
        (control_group / "memory.events").write_text("oom 9\noom_kill 4\n")
        os.kill(server.shards[0].pid, signal.SIGKILL)
        if not ended.wait(20):
            server.stop()

    monkeypatch.setattr(supervisor, "_MOST_FAILURES", 1)
    (control_group / "memory.events").write_text("oom 8\noom_kill 3\n")
    limit = (
        f"(the limit in {control_group}/memory.max is 2.0 GiB; to avoid running out, lower --memory-budget"
    )
    with supervisor.Supervisor.start(tmp_path / "data", devices="cpu") as server:
        first, ended = server.shards[0].pid, threading.Event()
        threading.Thread(target=kill_later, daemon=True).start()
        with pytest.raises(es.Unavailable, match="so the server has stopped") as stopped:
            server.watch()
        ended.set()
    assert f"either on purpose or because memory ran out {limit}" in caplog.text
    assert f"signal 9 (Killed), when memory ran out {limit}" in str(stopped.value)


@pytest.mark.parametrize(
    "statistics",
    [
        f"anon {700 * MIB}\nfile {GIB}\nshmem {100 * MIB}\nanon_thp {MIB}\n",
        f"cache {GIB}\nrss 1\nshmem 1\ntotal_rss {700 * MIB}\ntotal_shmem {100 * MIB}\n",
    ],
    ids=["v2", "v1"],
)
def test_available_memory_leaves_out_what_linux_cannot_reclaim(control_group, monkeypatch, statistics):
    (control_group / "memory.stat").write_text(statistics)
    monkeypatch.setattr(memory_limits, "_MACHINE_MEMORY", control_group / "meminfo")
    monkeypatch.setattr(memory_limits, "_physical_memory", lambda: 1500 * MIB)
    for machine, expected in ((8 * GIB, 2 * GIB - 800 * MIB), (GIB, GIB), (MIB, 750 * MIB)):
        (control_group / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable:   {machine // 1024} kB\n")
        assert memory_limits.available_memory() == expected


@pytest.mark.parametrize("copies", [0, 1, 6])
@pytest.mark.parametrize(("limit", "shards", "others"), [(1500 * MIB, 1, 700 * MIB), (64 * GIB, 8, 20 * GIB)])
def test_rows_writes_and_files_fit_beside_other_programs(limited, limit, shards, others, copies):
    limited(limit)
    plan = plan_memory(shards, others=others, tmpfs_copies=copies)
    assert plan.files >= copies * plan.default_budget
    shard = plan.default_budget + 2 * plan.largest_write + plan.files + 175 * MIB
    assert plan.largest_write > 0 and others + shards * shard + 160 * MIB < limit


@pytest.fixture
def small_job(tmp_path, control_group, monkeypatch):
    """A control group of 700 MiB that the shards see too."""
    (control_group / "memory.max").write_text(f"{700 * MIB}\n")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import pathlib, embedshard.memory_limits as limits\n"
        f"limits._OWN_PROCESS = pathlib.Path({str(control_group)!r})\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    return control_group


def fill(client):
    """Push new rows until the shard is full, and return their number."""
    table = client.create_table("t", 64, optimizer=es.SGD(lr=1))
    gradients = np.ones((4096, 64), np.float32)
    with pytest.raises(es.Full, match="of its budget"):
        while True:
            table.push(np.arange(len(gradients)) + len(table), gradients)
            client.flush()
    return len(table)


def test_default_budget_leaves_out_the_callers_memory_and_a_fuller_folder_still_opens(
    tmp_path, small_job, capfd
):
    with es.local(devices="cpu", data_dir=tmp_path / "data") as server, es.connect(server.address) as client:
        rows = fill(client)
    (small_job / "memory.stat").write_text(f"anon {330 * MIB}\n")
    with es.local(devices="cpu", data_dir=tmp_path / "data") as server, es.connect(server.address) as client:
        assert len(client.table("t")) == rows
    with es.local(devices="cpu") as server, es.connect(server.address) as client:
        assert 0 < fill(client) < rows / 4
    assert "since other programs hold 266" in capfd.readouterr().err


def test_a_given_budget_overrules_the_room_for_other_programs_and_tmpfs(tmp_path, small_job):
    (small_job / "memory.max").write_text(f"{2 * GIB}\n")
    (small_job / "memory.stat").write_text(f"anon {1900 * MIB}\nshmem 0\n")
    device = tmp_path.stat().st_dev
    with open(small_job / "mountinfo", "a") as mounts:
        mounts.write(f"3 1 {os.major(device)}:{os.minor(device)} / {tmp_path} rw - tmpfs tmpfs rw\n")
    with (
        es.local(devices="cpu", data_dir=tmp_path / "data", memory_budget="1GiB") as server,
        es.connect(server.address) as client,
    ):
        table = client.create_table("t", 64)
        table.assign(np.arange(2**16), np.ones((2**16, 64)))
        assert len(table) == 2**16


def test_files_on_tmpfs_get_room_and_are_refused_before_they_exceed_the_memory(tmp_path, small_job):
    (small_job / "memory.max").write_text(f"{900 * MIB}\n")
    device, kept = tmp_path.stat().st_dev, tmp_path / "kept"
    with open(small_job / "mountinfo", "a") as mounts:
        mounts.write(f"3 1 {os.major(device)}:{os.minor(device)} / {tmp_path} rw - tmpfs tmpfs rw\n")
    with (
        es.local(devices="cpu", data_dir=kept / "data", checkpoint_dir=kept / "checkpoints") as server,
        es.connect(server.address) as client,
    ):
        rows = fill(client)
        client.checkpoint("first")
        client.restore("first")
        with pytest.raises(es.Full, match="is on tmpfs"):
            for number in range(15):
                client.checkpoint(f"more-{number}")
        files = sum(path.stat().st_size for path in kept.rglob("*"))
        assert files + rows * 256 < (900 - 384) * MIB
        client.delete_checkpoint("more-0")
        assert client.checkpoint("last").rows == rows


@pytest.mark.parametrize(
    ("command", "limits", "named"),
    [
        ("serve", {"RLIMIT_DATA": 100 * MIB}, "(ulimit -d) is 100 MiB"),
        ("demo", {"RLIMIT_AS": 300 * MIB}, "(ulimit -v) is 300 MiB"),
        ("serve", {"RLIMIT_STACK": GIB, "RLIMIT_AS": 8 * GIB}, "lower ulimit -s"),
    ],
)
def test_ulimit_too_low_for_the_imports_is_named_in_one_line(tmp_path, command, limits, named):
    with python(*under_ulimits(**limits), *EMBEDSHARD, command, cwd=tmp_path) as process:
        (line,) = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 1 and line.startswith("embedshard: ") and named in line


def test_work_that_gets_no_thread_names_the_ulimit_and_a_way_out():
    script = (
        "from embedshard_server.failures import contained\n"
        "with contained('a job'): raise RuntimeError('cannot start new thread')"
    )
    with python(*under_ulimits(RLIMIT_DATA=4 * GIB), "-c", script, OPENBLAS_NUM_THREADS="1") as process:
        error = process.communicate(timeout=60)[1].splitlines()[-1]
    assert "(ulimit -d) is 4096 MiB" in error and "raise the limit, connect fewer clients" in error
