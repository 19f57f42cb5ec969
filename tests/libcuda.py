"""A stand-in for NVIDIA's driver library, which answers what `gpu_probe` asks and nothing else."""

import shutil
import subprocess

import pytest

_SOURCE = """
int capabilities[] = {CAPABILITIES};
int cuInit(int flags) { return STATUS; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = sizeof capabilities / sizeof *capabilities; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? capabilities[device] / 10 : capabilities[device] % 10;
    return attribute != 75 && attribute != 76;
}
int cuGetErrorString(int status, const char **text) { *text = "as the test asked"; return 0; }
"""
NO_DEVICE = 100


def build_driver(folder, status=0, version=13000, capabilities=(90, 90, 90)):
    """Write libcuda.so.1 for cards of these compute capabilities, and return the folder, for LD_LIBRARY_PATH."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder.mkdir(parents=True, exist_ok=True)
    macros = [
        f"-DSTATUS={status}",
        f"-DVERSION={version}",
        f"-DCAPABILITIES={','.join(map(str, capabilities))}",
    ]
    command = ["cc", "-shared", "-fPIC", *macros, "-o", folder / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return str(folder)
