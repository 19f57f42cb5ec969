"""Ask NVIDIA's driver about the visible GPUs, without CuPy and without initialising CUDA in this process.

The driver is asked in a child that runs this file, because a process that has initialised CUDA cannot fork safely.
That child sees only the standard library, so this module imports nothing else. Scripts run it too:

    gpu_probe.py          prints the number of GPUs, and fails if there is none
    gpu_probe.py extra    prints the package's extra that suits them, or nothing if there is none to use
"""

import ctypes
import glob
import os
import subprocess
import sys
from typing import NamedTuple

# Where one of these exists, a driver that fails is an error. A GPU may work without any of them: in a container under
# WSL2, or before the driver's first use has made the device files.
_SIGNS_OF_A_GPU = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")
_TIMEOUT = 60.0  # without persistence mode, the driver takes seconds for each card
_CUDA_ERROR_NO_DEVICE = 100
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # values of CUdevice_attribute
_TURING = 75  # the oldest compute capability that CUDA 13 compiles for


class Gpus(NamedTuple):
    visible: int = 0
    cuda: int = 0  # the newest major version of CUDA that the driver supports
    capability: int = 0  # of the oldest card: 75 is 7.5

    @property
    def extra(self) -> str | None:
        """The package's extra for these cards, or None if there are none or their driver is too old."""
        if self.cuda < 12:
            return None
        return "cuda13" if self.cuda >= 13 and self.capability >= _TURING else "cuda12"


def find_gpus() -> Gpus:
    """Describe the GPUs that CUDA_VISIBLE_DEVICES leaves; raise OSError if one is there but unusable."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Gpus()
    try:
        return _probe()
    except OSError:
        if any(glob.glob(pattern) for pattern in _SIGNS_OF_A_GPU):
            raise
        return Gpus()


def _probe() -> Gpus:
    try:
        probe = subprocess.run(
            [sys.executable, "-I", "-S", __file__, "driver"], capture_output=True, text=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"its driver did not answer within {_TIMEOUT:g} s") from None
    if probe.returncode != 0:
        raise OSError(probe.stderr.strip() or f"its driver crashed (status {probe.returncode})")
    return Gpus(*map(int, probe.stdout.split()))


def _ask_driver() -> Gpus:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"its driver library does not load ({error})")

    def check(status: int) -> None:
        if status != 0:
            text = ctypes.c_char_p()
            driver.cuGetErrorString(status, ctypes.byref(text))
            sys.exit(f"its driver reports CUDA error {status} ({(text.value or b'unknown').decode()})")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        check(driver[function](ctypes.byref(answer), *arguments))
        return answer.value

    def capability(index: int) -> int:
        device = ask("cuDeviceGet", index)
        major = ask("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
        return 10 * major + ask("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)

    status = driver.cuInit(0)
    if status == _CUDA_ERROR_NO_DEVICE and "CUDA_VISIBLE_DEVICES" in os.environ:
        return Gpus()
    check(status)
    if not (count := ask("cuDeviceGetCount")):
        return Gpus()
    return Gpus(count, ask("cuDriverGetVersion") // 1000, min(map(capability, range(count))))


def _required_count() -> int:
    try:
        if visible := _probe().visible:
            return visible
        cause = "none is visible"
    except OSError as error:
        cause = str(error)
    sys.exit(
        f"embedshard: this deployment needs an NVIDIA GPU, but {cause}; check that nvidia-smi works and that "
        "NVIDIA's Container Toolkit is installed, or deploy without deploy/gpu.yml to serve on the CPU"
    )


def _usable_extra() -> str:
    try:
        return _probe().extra or ""
    except OSError:  # the server reports a broken driver when it starts
        return ""


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            print(_required_count())
        case ["extra"]:
            print(_usable_extra())
        case ["driver"]:
            print(*_ask_driver())
        case _:
            sys.exit(__doc__)
