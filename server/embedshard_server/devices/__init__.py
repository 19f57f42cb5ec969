"""Where rows live and kernels run: the host's memory, or a GPU's."""

from embedshard_server.devices.base import Device
from embedshard_server.devices.memory_plan import MemoryPlan, plan_memory


def open_device(
    name: str, sharers: int = 1, budget: int | None = None, plan: MemoryPlan | None = None
) -> Device:
    """Open "cpu" or "cuda:N" for one of the `sharers` shards on it. Without a `budget` it takes a fair share.

    `plan` is for the host's memory, which the shards on all devices share. By default only these do.
    """
    plan = plan or plan_memory(sharers)
    if name == "cpu":
        from embedshard_server.devices.cpu import CpuDevice

        return CpuDevice(plan, budget)
    from embedshard_server.devices.driver import Driver

    driver = Driver(int(name.removeprefix("cuda:")))  # first, because it explains a missing CuPy
    from embedshard_server.devices.cuda import CudaDevice

    return CudaDevice(driver, plan, sharers, budget)
