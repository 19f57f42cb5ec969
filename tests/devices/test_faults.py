"""A CUDA fault is never taken for a refusal, and ends the shard."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import embedshard as es
from embedshard.errors import Error, Unavailable
from embedshard_server.config import ShardConfig
from embedshard_server.devices.base import DeviceFault
from embedshard_server.kernels import loops
from embedshard_server.supervisor import Supervisor
from tests.devices.scenarios import LARGE, PAGE, WIDTH, numbers, shard_on
from tests.emulation import emulated_device

CALLS = (
    "allocate",
    "reserve",
    "map",
    "upload",
    "launch",
    "download",
    "record",
    "wait",
    "synchronize",
    "unmap",
)

# Python imports this at the start of the shard's process.
SITECUSTOMIZE = f"""
import sys
sys.path.append({str(Path(__file__).parents[2])!r})
from embedshard_server.devices import base, driver
from tests.emulation import EmulatedDriver

def failing_at_the_second_download(index):
    card = EmulatedDriver(index)
    card.inject("download", base.DeviceFault, 2)
    return card

driver.Driver = failing_at_the_second_download
"""


@pytest.mark.parametrize("call", CALLS)
def test_a_fault_in_any_call_surfaces(call):
    device = emulated_device()
    shard = shard_on(device)
    device.driver.inject(call, DeviceFault)
    with pytest.raises(DeviceFault, match="injected") as raised:
        shard.push({"t": (np.arange(LARGE), numbers(LARGE, 0))})
        shard.lookup("t", [1])
        shard.drop("t")
    assert not isinstance(raised.value, Error)


def test_a_kernel_that_faults_surfaces_at_the_next_lookup():
    shard = shard_on(emulated_device(page=PAGE))
    shard.push({"t": ([1], numbers(1, 0))})
    places = np.zeros((1, 3), np.int32)
    places[0, loops.SLOT] = 10**5
    family = shard.table("t").family
    family.assign(places, numbers(1, 0), np.zeros((1, 16), np.float32))
    with pytest.raises(DeviceFault, match="illegal memory access"):
        shard.lookup("t", [1])


def test_a_fault_ends_the_shard_process_loudly(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with Supervisor([ShardConfig("cluster", 0, 1, device="cuda:0")]) as supervisor:
        assert supervisor.shards[0].device == "cuda:0 (emulated GPU, 1.0 GiB)"
        with es.connect(supervisor.shards[0].address, timeout=60) as patient:
            table = patient.create_table("t", WIDTH, optimizer=es.SGD(lr=1.0), initializer=es.Zeros())
            table.push([3], numbers(1, 0))
            np.testing.assert_array_equal(table.lookup([3]), -numbers(1, 0))
        with es.connect(supervisor.shards[0].address, timeout=1) as client, pytest.raises(Unavailable):
            client.table("t").lookup([3])
        with pytest.raises(Unavailable, match=f"shard 0 exited with status {os.EX_SOFTWARE}"):
            supervisor.watch()
    log = capfd.readouterr().err
    assert "shard stops after a fault" in log
    assert "DeviceFault: cuda:0 failed: an injected fault" in log
