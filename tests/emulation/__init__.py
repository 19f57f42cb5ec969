"""A GPU made of host parts, so that the CUDA path runs in tests on any machine."""

from embedshard_server.devices.cuda import CudaDevice
from embedshard_server.devices.memory_plan import plan_memory
from tests.emulation.driver import EmulatedDriver


def emulated_device(sharers=1, budget=None, **card):
    """The real `CudaDevice` on an `EmulatedDriver`, which takes the other arguments and is its `.driver`."""
    return CudaDevice(EmulatedDriver(**card), plan_memory(sharers), sharers, budget)
