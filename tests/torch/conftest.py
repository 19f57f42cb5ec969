import pytest
import torch

from embedshard.torch import Embedding, Optimizer
from tests.torch.gpus import RealGpu, SimulatedGpu


@pytest.fixture
def gpu(devices):
    """The worker's GPU: a real one if the servers have one, else a simulated one."""
    real = devices.startswith("cuda") and torch.cuda.is_available()
    with RealGpu(devices.split(",")[0]) if real else SimulatedGpu() as gpu:
        yield gpu


@pytest.fixture(params=["host", "gpu"])
def device(request):
    """Once for each way of expanding and merging: the client's compiled code on the host, and torch on a GPU."""
    return torch.device("cpu") if request.param == "host" else request.getfixturevalue("gpu").device


@pytest.fixture
def layer(table):
    """Its rows are minus the sum of their gradients."""
    return Embedding(table)


@pytest.fixture
def optimizer(layer):
    return Optimizer(layer)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """More threads only spin on tensors this small."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
