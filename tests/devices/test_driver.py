"""`Driver` calls CuPy and cuda.bindings as they declare, and explains what stops it. No GPU is needed."""

import ast
import ctypes
import inspect
import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import cupy
import pytest
from cuda.bindings import driver as bindings
from cupy.cuda import runtime

from embedshard.errors import Error, Full
from embedshard_server.devices.base import DeviceFault
from embedshard_server.devices.driver import Driver
from embedshard_server.kernels.trial import _run_nvrtc
from tests.cli.processes import python
from tests.emulation import EmulatedDriver

SUCCESS, OUT_OF_MEMORY, ILLEGAL_ADDRESS, OLD_DRIVER, NO_DEVICE = 0, 2, 700, 35, 100
PAGE, ADDRESS, HANDLE, STREAM = 2**21, 2**46, 77, 88
HOST = ctypes.create_string_buffer(64)


def declared(function):
    """A compiled function's signature, which Cython leaves on the first line of its docstring."""
    text = re.sub(r": \w+\[[^,]*\]", "", function.__doc__.splitlines()[0])
    parameters = [part.partition("=") for part in re.search(r"\((.*)\)", text)[1].split(",") if part]
    names = [name.split(":")[0].split()[-1] + ("=None" if default else "") for name, default, _ in parameters]
    return inspect.signature(eval(f"lambda {', '.join(name for name in names if name != 'self')}: None"))


class BadStatus(RuntimeError):
    """Like CuPy's `CUDADriverError`, which needs a driver to word its message."""

    def __init__(self, status):
        self.status = status


class Libraries:
    """Stands in for each function that needs a card, and records its arguments under their declared names."""

    def __init__(self, monkeypatch):
        self.calls, self.results, self._monkeypatch = [], {}, monkeypatch
        self.replace(runtime, getDeviceCount=2, setDevice=None, memGetInfo=(300, 800), memcpyAsync=None)
        self.replace(runtime, getDeviceProperties={"name": b"Card"}, hostAlloc=ctypes.addressof(HOST))
        done = (bindings.CUresult(SUCCESS),)
        self.replace(bindings, cuMemGetAllocationGranularity=(*done, PAGE), cuMemCreate=(*done, HANDLE))
        self.replace(
            bindings, cuMemAddressReserve=(*done, bindings.CUdeviceptr(ADDRESS)), cuMemAddressFree=done
        )
        self.replace(bindings, cuMemMap=done, cuMemRelease=done, cuMemSetAccess=done, cuMemUnmap=done)
        self.replace(runtime, hostRegister=None, hostUnregister=None, driverGetVersion=11080)
        self.replace(cupy.cuda.driver, launchKernel=None)
        self.replace(cupy, RawKernel=SimpleNamespace(kernel="function"))
        for kind in ("Stream", "Event"):
            monkeypatch.setattr(cupy.cuda, kind, mock.create_autospec(getattr(cupy.cuda, kind)))
        monkeypatch.setattr(cupy.cuda.driver, "CUDADriverError", BadStatus)

    def replace(self, module, **results):
        self.results |= results
        for name in results:
            self._monkeypatch.setattr(module, name, self._recorder(name, declared(getattr(module, name))))

    def _recorder(self, name, signature):
        def call(*arguments, **keywords):
            self.calls.append((name, dict(signature.bind(*arguments, **keywords).arguments)))
            if isinstance(self.results[name], Exception):
                raise self.results[name]
            return self.results[name]

        return call

    def take(self):
        calls, self.calls = self.calls, []
        return calls


@pytest.fixture
def libraries(monkeypatch):
    return Libraries(monkeypatch)


@pytest.fixture
def driver(libraries):
    driver = Driver(1)
    libraries.take()
    return driver


def refusal(index=0):
    with pytest.raises(Error) as raised:
        Driver(index)
    assert "\n" not in str(raised.value)
    assert raised.value.__cause__ is None
    return str(raised.value)


def test_the_stand_in_has_the_methods_of_the_driver():
    def methods(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {name: list(inspect.signature(method).parameters) for name, method in found if name[0] != "_"}

    assert methods(Driver).items() <= methods(EmulatedDriver).items()


def test_every_library_function_that_the_driver_calls_is_checked_here(libraries):
    calls = [
        node.func for node in ast.walk(ast.parse(inspect.getsource(Driver))) if isinstance(node, ast.Call)
    ]
    names = {call.attr for call in calls if re.search(r"(runtime|driver)\.[a-z]\w+$", ast.unparse(call))}
    assert names == libraries.results.keys() - {"RawKernel"}


def test_opening_makes_the_card_current_and_describes_it(libraries):
    driver = Driver(1)
    assert (driver.name, driver.model, driver.memory, driver.page) == ("cuda:1", "Card", 800, PAGE)
    assert driver.free_memory() == 300
    names = [name for name, _ in libraries.calls]
    assert names.index("setDevice") < names.index("memGetInfo")
    calls = dict(libraries.calls)
    assert calls["setDevice"] == calls["getDeviceProperties"] == {"device": 1}


def test_copies_name_their_ends_direction_and_stream(driver, libraries):
    driver.upload(10, 20, 30, SimpleNamespace(ptr=STREAM))
    driver.download(10, 20, 30, SimpleNamespace(ptr=STREAM))
    assert libraries.take() == [
        ("memcpyAsync", {"dst": 10, "src": 20, "size": 30, "kind": kind, "stream": STREAM})
        for kind in (runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost)
    ]


def test_pinned_memory_is_a_writable_view(driver, libraries):
    driver.pinned(64)[:] = 7
    assert HOST.raw == bytes([7]) * 64
    assert libraries.take() == [("hostAlloc", {"size": 64, "flags": runtime.hostAllocDefault})]


def test_streams_ignore_the_default_one_and_a_record_or_a_wait_is_one_call(driver, libraries):
    stream, event = driver.stream(), driver.event()
    driver.record(event, stream)
    driver.wait(event)
    driver.synchronize(stream)
    cupy.cuda.Stream.assert_called_once_with(non_blocking=True)
    cupy.cuda.Event.assert_called_once_with(disable_timing=True)
    assert event.method_calls == [mock.call.record(stream), mock.call.synchronize()]
    assert stream.method_calls == [mock.call.synchronize()]
    assert libraries.take() == []


def test_a_kernel_is_built_with_its_options(driver, libraries):
    assert driver.compile("text", "entry", ("-x",)) == "function"
    assert libraries.take() == [("RawKernel", {"code": "text", "name": "entry", "options": ("-x",)})]


def test_a_launch_is_one_call_with_a_pointer_to_each_argument(driver, libraries, monkeypatch):
    record, words = cupy.cuda.driver.launchKernel, []

    def launch(*arguments):
        record(*arguments)
        pointers = (ctypes.POINTER(ctypes.c_uint64) * 2).from_address(
            libraries.calls[0][1].pop("kernel_params")
        )
        words.extend(pointer[0] for pointer in pointers)

    monkeypatch.setattr(cupy.cuda.driver, "launchKernel", launch)
    assert inspect.isdatadescriptor(cupy.cuda.Function.ptr)
    driver.launch(SimpleNamespace(ptr=HANDLE), 3, 256, [ADDRESS, 5], SimpleNamespace(ptr=STREAM))
    shape = {"grid_dim_x": 3, "grid_dim_y": 1, "grid_dim_z": 1}
    shape |= {"block_dim_x": 256, "block_dim_y": 1, "block_dim_z": 1}
    rest = {"f": HANDLE, "shared_mem_bytes": 0, "stream": STREAM, "extra": 0}
    assert (libraries.take(), words) == ([("launchKernel", shape | rest)], [ADDRESS, 5])


def test_host_memory_is_registered_and_unregistered_by_its_start(driver, libraries):
    assert driver.register(ADDRESS, PAGE) is True
    driver.unregister(ADDRESS)
    assert libraries.take() == [
        ("hostRegister", {"ptr": ADDRESS, "size": PAGE, "flags": 0}),
        ("hostUnregister", {"ptr": ADDRESS}),
    ]


@pytest.mark.parametrize("status", [1, OUT_OF_MEMORY, 304, 800, 801])
def test_a_refusal_to_register_is_not_a_fault(driver, libraries, status):
    """The statuses are invalid value, out of memory, operating system, not permitted and not supported."""
    libraries.results["hostRegister"] = runtime.CUDARuntimeError(status)
    assert driver.register(ADDRESS, PAGE) is False


def test_mapped_memory_is_on_this_card_and_writable_and_owned_by_its_mapping(driver, libraries):
    address = driver.reserve(4 * PAGE)
    driver.map(address, PAGE)
    driver.unmap(address, PAGE)
    driver.unreserve(address, 4 * PAGE)
    calls = libraries.take()
    physical, (access,) = calls[1][1].pop("prop"), calls[4][1].pop("desc")
    assert type(address) is int
    assert calls == [
        ("cuMemAddressReserve", {"size": 4 * PAGE, "alignment": 0, "addr": 0, "flags": 0}),
        ("cuMemCreate", {"size": PAGE, "flags": 0}),
        ("cuMemMap", {"ptr": ADDRESS, "size": PAGE, "offset": 0, "handle": HANDLE, "flags": 0}),
        ("cuMemRelease", {"handle": HANDLE}),
        ("cuMemSetAccess", {"ptr": ADDRESS, "size": PAGE, "count": 1}),
        ("cuMemUnmap", {"ptr": ADDRESS, "size": PAGE}),
        ("cuMemAddressFree", {"ptr": ADDRESS, "size": 4 * PAGE}),
    ]
    assert physical.type == bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    assert access.flags == bindings.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (physical.location, access.location):
        assert (location.type, location.id) == (bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 1)


@pytest.mark.parametrize(
    ("failing", "undone_by"),
    [("cuMemCreate", []), ("cuMemMap", ["cuMemRelease"]), ("cuMemSetAccess", ["cuMemUnmap"])],
)
def test_a_mapping_that_finds_no_memory_leaves_nothing_behind(driver, libraries, failing, undone_by):
    libraries.results[failing] = (bindings.CUresult(OUT_OF_MEMORY), None)
    with pytest.raises(Full, match="cuda:1 is out of memory; delete rows"):
        driver.map(ADDRESS, PAGE)
    names = [name for name, _ in libraries.take()]
    assert names[names.index(failing) + 1 :] == undone_by


def test_the_pool_hands_out_memory_and_reports_its_lack_as_full(monkeypatch, libraries):
    pool = mock.create_autospec(cupy.cuda.MemoryPool, instance=True)
    monkeypatch.setattr(cupy.cuda, "MemoryPool", lambda: pool)
    driver = Driver(0)
    assert driver.allocate(5) is pool.malloc.return_value
    driver.trim()
    assert pool.mock_calls == [mock.call.malloc(5), mock.call.free_all_blocks()]
    pool.malloc.side_effect = cupy.cuda.memory.OutOfMemoryError(5, 0)
    with pytest.raises(Full):
        driver.allocate(5)


def test_any_other_error_is_a_fault_that_names_the_card_and_the_cause(driver):
    event = mock.Mock(**{"synchronize.side_effect": runtime.CUDARuntimeError(ILLEGAL_ADDRESS)})
    with pytest.raises(DeviceFault, match=r"cuda:1 failed in wait: .*illegal memory access"):
        driver.wait(event)


def test_a_full_card_refuses_a_new_kernel(driver, libraries):
    libraries.results["RawKernel"] = BadStatus(OUT_OF_MEMORY)  # from loading the module
    with pytest.raises(Full):
        driver.compile("text", "entry", ())


def test_a_launch_that_fails_is_a_fault_even_for_lack_of_memory(driver, libraries):
    """The write that it belongs to is half applied by then, so it cannot be refused."""
    libraries.results["launchKernel"] = BadStatus(OUT_OF_MEMORY)
    with pytest.raises(DeviceFault):
        driver.launch(SimpleNamespace(ptr=HANDLE), 1, 32, [], SimpleNamespace(ptr=STREAM))


@pytest.mark.parametrize("module", ["cupy", "cuda.bindings"])
def test_a_missing_library_is_named_with_the_extra_to_install(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert re.fullmatch(rf"cannot use cuda:0: .*{module}.*install.*cuda13.*--devices cpu", refusal())


@pytest.mark.parametrize(
    ("status", "version", "cause"),
    [(OLD_DRIVER, 0, "no NVIDIA driver"), (NO_DEVICE, 13000, "no CUDA-capable")],
)
def test_a_machine_without_a_card_is_not_told_to_update_its_driver(libraries, status, version, cause):
    libraries.results["driverGetVersion"] = version
    libraries.results["getDeviceCount"] = runtime.CUDARuntimeError(status)
    message = refusal()
    assert re.search(rf"{cause}.*nvidia-smi.*--devices cpu", message) and "update" not in message


def test_an_old_driver_is_named_with_the_way_out(libraries):
    libraries.results["getDeviceCount"] = runtime.CUDARuntimeError(OLD_DRIVER)
    assert re.search(r"cuda:0: .*driver version is insufficient.*update the NVIDIA driver", refusal())


def test_a_compiler_that_does_not_load_is_reported_at_the_start(libraries):
    libraries.results["RawKernel"] = RuntimeError("no libnvrtc.so\n  anywhere")
    assert re.search(r"cannot use cuda:0: .*no libnvrtc.so anywhere.*install", refusal())


def test_a_card_that_cuda_13_has_dropped_is_told_of_the_other_extra(libraries):
    with pytest.raises(Error) as rejected:
        _run_nvrtc("", ("-arch=sm_35",))
    libraries.results["RawKernel"] = cupy.cuda.compiler.CompileException(
        str(rejected.value), "", "", (), "nvrtc"
    )
    assert "V100, needs the extra [cuda12]" in refusal()


def test_a_kernel_that_cannot_be_cached_is_kept_in_memory(driver, monkeypatch):
    def build(*_):
        if not cupy.cuda.compiler._get_bool_env_variable("CUPY_CACHE_IN_MEMORY", False):
            raise OSError("No space left on device")
        return SimpleNamespace(kernel="function")

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    monkeypatch.setattr(cupy, "RawKernel", build)
    assert driver.compile("text", "entry", ()) == "function"


def test_cupy_loads_without_a_cache_folder():
    script = "from embedshard_server.devices import open_device; open_device('cuda:99')"
    with python("-c", script, CUPY_CACHE_DIR=f"{os.devnull}/cache") as process:
        assert re.search(r"cuda:99.*--devices", process.communicate(timeout=60)[1].splitlines()[-1])


def test_a_wrong_index_is_told_how_many_cards_there_are(libraries):
    assert re.search(r"no cuda:2: 2 GPU.*--devices", refusal(2))


def test_the_real_libraries_refuse_a_card_that_is_not_there():
    assert re.search(r"cuda:99.*--devices", refusal(99))


@pytest.mark.parametrize("status", [OUT_OF_MEMORY, 46], ids=["full", "taken"])
def test_a_busy_card_is_not_blamed_on_the_driver(libraries, status):
    libraries.results["setDevice"] = runtime.CUDARuntimeError(status)
    assert "fewer shards" in refusal()


def test_entering_is_one_call_that_makes_the_shards_own_card_current(driver, libraries):
    driver.enter()
    assert libraries.take() == [("setDevice", {"device": 1})]
