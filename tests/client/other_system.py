"""A worker that runs with Linux's own facilities taken away.

    python other_system.py SYSTEM ADDRESS NEW_TABLE CHECKPOINT_FOLDER

SYSTEM is "darwin" or "win32". On a real macOS or Windows it is "native", and nothing is taken away.
"""

import ctypes
import fnmatch
import sys
from pathlib import Path
from types import SimpleNamespace

NOT_ON_MACOS = {
    "mmap": "MAP_POPULATE MADV_REMOVE MADV_HUGEPAGE",
    "os": "posix_f* sched_* memfd_create O_DIRECT fdatasync",
    "select": "epoll EPOLL*",
    "socket": "MSG_NOSIGNAL",
}
NOT_ON_WINDOWS = {
    "mmap": "MAP_* MADV_* PROT_*",
    "os": "posix_* sched_* memfd_create O_DIRECT* fdatasync fork register_at_fork sysconf* pread* pwrite*",
    "select": "epoll EPOLL* poll POLL*",
    "socket": "AF_UNIX MSG_NOSIGNAL MSG_DONTWAIT SCM_*",
}


def imitate(system):
    """Other libraries are loaded first, since these builds of them do need Linux."""
    import concurrent.futures.thread  # noqa: F401
    import multiprocessing.util  # noqa: F401

    import fsspec  # noqa: F401
    import grpc  # noqa: F401
    import numba
    import typer  # noqa: F401
    from numba.core.caching import FunctionCache

    numba.njit(lambda: 0)()
    FunctionCache.save_overload = lambda *_: None  # it would replace the code that other tests load
    sys.platform = system
    for name, patterns in (NOT_ON_WINDOWS if system == "win32" else NOT_ON_MACOS).items():
        module = __import__(name)
        for pattern in patterns.split():
            for attribute in fnmatch.filter(dir(module), pattern):
                delattr(module, attribute)
    if system == "win32":
        sys.modules["fcntl"] = sys.modules["resource"] = None
        kernel32 = SimpleNamespace(GlobalMemoryStatusEx=lambda status: status.__setitem__(1, 2**33))
        ctypes.windll = SimpleNamespace(kernel32=kernel32)
        external = numba.types.ExternalFunction.__init__
        # Loading compiled code that calls a function of libc, such as poll or madvise, now ends the process.
        numba.types.ExternalFunction.__init__ = lambda self, name, signature: external(
            self,
            f"absent_{name}" if sys._getframe(1).f_globals["__name__"].startswith("embedshard") else name,
            signature,
        )

    def hide_proc(event, arguments):
        if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(arguments[0])

    sys.addaudithook(hide_proc)


def work(address, name, checkpoints):
    import numpy as np

    import embedshard as es
    from embedshard_server import cli

    ids = np.random.default_rng(0).integers(5000, size=40_000)
    counts = np.bincount(ids)[ids, None]
    with es.connect(address) as client:
        table = client.create_table(name, 64, optimizer=es.SGD(lr=1.0), initializer=es.Zeros())
        table.push(ids, np.ones((len(ids), 64), np.float32))
        assert (table.lookup(ids) == -counts).all()
        assert (client.prefetch({name: ids}).result()[name] == -counts).all()
        assert len(table.lookup(es.hash_ids(["a", "b"]))) == 2
        layout = es.OutputLayout.concatenated({"bags": es.Feature(table)})
        assert (layout.lookup(client, {"bags": ids.reshape(-1, 2)})[0] == -counts[::2] - counts[1::2]).all()
        client.checkpoint(name, tables=[name])
    assert (es.open_checkpoint(Path(checkpoints, name)).table(name).lookup(ids) == -counts).all()
    assert cli.run(["status", "--address", address]) == 0

    for command in (["serve"], ["demo"], ["reshard", "--shards", "2"]):
        assert cli.run(command) == 1
    try:
        es.local()
    except es.Error as error:
        print(error, file=sys.stderr)


if __name__ == "__main__":
    if sys.argv[1] != "native":
        imitate(sys.argv[1])
    work(*sys.argv[2:])
