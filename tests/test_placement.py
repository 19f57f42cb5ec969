import sys

import pytest

import embedshard as es
from embedshard_server import gpu_probe
from embedshard_server.placement import place_shards
from tests.libcuda import NO_DEVICE, build_driver


def devices_of(**options):
    return [config.device for config in place_shards(**options)]


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    """The folder from which a machine with signs of a GPU loads its driver."""
    monkeypatch.setattr(gpu_probe, "_SIGNS_OF_A_GPU", [str(tmp_path)])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def test_shards_are_dealt_to_devices_in_turn_on_consecutive_ports():
    configs = place_shards(shards=3, devices="cuda:2, cuda:0", port=9000)
    assert [(c.index, c.shards, c.port, c.device, c.shards_on_device) for c in configs] == [
        (0, 3, 9000, "cuda:2", 2),
        (1, 3, 9001, "cuda:0", 1),
        (2, 3, 9002, "cuda:2", 2),
    ]
    assert len({config.cluster_id for config in configs}) == 1


def test_port_zero_lets_every_shard_choose():
    assert [config.port for config in place_shards(shards=2, devices="cpu")] == [0, 0]


@pytest.mark.parametrize(("size", "count"), [("8GiB", 2**33), ("1.5 gb", 1_500_000_000), (4096, 4096)])
def test_memory_budget_takes_units(size, count):
    assert place_shards(devices="cpu", memory_budget=size)[0].memory_budget == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "'0.0.0.0' is not a loopback"),
        ({"host": "trainer-3"}, "'trainer-3' is not a loopback"),
        ({"devices": "gpu0"}, "'gpu0' does not name devices"),
        ({"devices": "cuda:0,"}, "does not name devices"),
        ({"devices": "cuda:0,cuda:1", "shards": 1}, "need at least 2 shards"),
        ({"shards": 0}, "cannot start 0 shards"),
        ({"shards": 1.5}, "cannot start 1.5 shards"),
        ({"shards": 65}, "from 1 to 64"),
        ({"shards": 2, "port": 65535}, "from 1 to 65534"),
        ({"port": -1}, "port -1"),
        ({"memory_budget": "8 gigs"}, "'8 gigs' is not a size"),
        ({"memory_budget": 0}, "0 is not a size"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(es.InvalidArgument, match=message):
        place_shards(**{"devices": "cpu"} | options)


def test_without_signs_of_a_gpu_the_driver_decides(libraries, monkeypatch):
    """A container under WSL2 has the driver's library, and none of NVIDIA's files in /dev or /proc."""
    monkeypatch.setattr(gpu_probe, "_SIGNS_OF_A_GPU", [])
    (libraries / "libcuda.so.1").write_text("not a library")
    assert devices_of() == ["cpu"]
    build_driver(libraries, status=NO_DEVICE)
    assert devices_of() == ["cpu"]
    build_driver(libraries)
    assert devices_of() == ["cuda:0", "cuda:1", "cuda:2"]


def test_auto_takes_every_gpu_that_the_driver_shows(libraries):
    build_driver(libraries)
    assert devices_of() == ["cuda:0", "cuda:1", "cuda:2"]
    assert devices_of(shards=2) == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("driver", "message"),
    [({"status": 803}, r"error 803 \(as the test asked\)"), ({"version": 11080}, "only CUDA 11; update")],
)
def test_failing_or_old_driver_is_an_error_and_not_a_fallback(libraries, driver, message):
    build_driver(libraries, **driver)
    with pytest.raises(es.Error, match=f"{message}.*--devices cpu"):
        place_shards()


def test_broken_driver_is_an_error_unless_the_gpus_are_hidden(libraries, monkeypatch):
    (libraries / "libcuda.so.1").write_text("not a library")
    with pytest.raises(es.Error, match="driver library does not load"):
        place_shards()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices_of() == ["cpu"]


@pytest.mark.parametrize(
    ("version", "capabilities", "extra"),
    [
        (13000, [75, 120], "cuda13"),
        (14010, [90], "cuda13"),
        (12090, [90], "cuda12"),
        (13000, [90, 70], "cuda12"),  # the second is a V100
    ],
)
def test_without_cupy_the_error_names_the_extra_for_the_driver_and_the_oldest_card(
    libraries, monkeypatch, version, capabilities, extra
):
    build_driver(libraries, version=version, capabilities=capabilities)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(es.Error, match=rf"pip install '\.\[{extra}\]'.*--devices cpu"):
        place_shards()
