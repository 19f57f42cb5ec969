"""A file system with no `fallocate`, as NFS before 4.2. A seccomp filter has the kernel answer as it would there."""

import platform

import pytest

from tests.cli.processes import python

SYSTEM_CALLS = {"x86_64": 285, "aarch64": 47}
SCRIPT = """
import ctypes, errno, resource, signal, struct, sys
from pathlib import Path
import embedshard as es
from embedshard_server.durability import disk

LOAD, IF_EQUAL, RETURN, ERRNO, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
rules = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, int(sys.argv[2]))]
rules += [(RETURN, 0, 0, ERRNO | errno.EOPNOTSUPP), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2
assert prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, FILTER, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0

def writes():
    return int(Path("/proc/self/io").read_text().partition("syscw:")[2].split()[0])

path, size, before = Path(sys.argv[1], "segment"), 9 * 2**20 + 100, writes()
disk.write_file(path, b"title", size=size)
assert writes() - before < 20
assert path.read_bytes() == b"title".ljust(size, bytes(1))
assert path.stat().st_blocks * 512 >= size

resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, 2**22))
try:
    disk.write_file(path, b"title", size=size)
except es.Full:
    print("full; left behind:", path.exists())
"""


@pytest.mark.skipif(platform.machine() not in SYSTEM_CALLS, reason="needs the number of the system call")
def test_space_is_reserved_by_a_few_large_writes_where_there_is_no_fallocate(tmp_path):
    with python("-c", SCRIPT, tmp_path, SYSTEM_CALLS[platform.machine()]) as script:
        assert script.communicate(timeout=120) == ("full; left behind: False\n", "")
