"""A server on this machine that lasts as long as a script or a test needs it."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from embedshard.errors import Error, InvalidState
from embedshard.wire.credentials import Tls

if TYPE_CHECKING:
    from embedshard_server.supervisor import Supervisor


def require_linux(what: str) -> None:
    """Refuse to start shards elsewhere, before importing a server module fails with a less helpful error."""
    if sys.platform != "linux":
        raise InvalidState(
            f"{what} needs Linux, and this system is {sys.platform!r}; run the server on Linux, in Docker or in "
            "WSL 2, and reach it from here with es.connect(address)"
        )


class LocalServer:
    """Shards in child processes, which end with `close`, or else with this process. See `local`."""

    def __init__(self, supervisor: "Supervisor") -> None:
        self._supervisor = supervisor
        self._owner = os.getpid()
        self.addresses = [shard.address for shard in supervisor.shards]
        self.address = self.addresses[0]
        self.devices = [shard.device for shard in supervisor.shards]
        atexit.register(self.close)

    @property
    def pids(self) -> list[int]:
        """The shards' processes now."""
        return [shard.pid for shard in self._supervisor.shards]

    def _restart_shards(self) -> None:
        try:
            self._supervisor.watch()
        except Error as error:
            logging.getLogger("embedshard").error("%s", error)
            self._supervisor.stop()

    def close(self) -> None:
        """Flush and close this process's clients of the server, then stop it; raise the first failed push.

        Does nothing the second time, or in a forked child: the server belongs to the process that started it.
        """
        from embedshard.wire.connection import close_all

        if os.getpid() != self._owner:
            return
        atexit.unregister(self.close)
        with self._supervisor:
            close_all(self._supervisor.cluster_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Error as failed_push:
            if error is None:
                raise
            error.add_note(f"Closing the local server failed too: {failed_push}")

    def __repr__(self) -> str:
        return f"LocalServer(address={self.address!r}, devices={self.devices})"


def local(
    shards: int | None = None,
    devices: str | Sequence[str] = "auto",
    memory_budget: int | str | None = None,
    optimizers: Sequence[str | os.PathLike[str]] = (),
    data_dir: str | os.PathLike[str] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    log_limit: int | str | None = None,
    *,
    token: str | None = None,
    read_token: str | None = None,
    tls: Tls | None = None,
    require_client_cert: bool = False,
) -> LocalServer:
    """Start a server on free loopback ports, and return once it answers.

    Its tables are in memory and vanish when it closes, unless they have a `data_dir`; then a shard that dies is
    restarted, too. Checkpoints go to `checkpoint_dir`, by default `./embedshard-checkpoints`.

    `devices` is "auto" (every visible GPU, else the CPU), "cpu" or a list such as "cuda:0,cuda:1"; by
    default each gets one shard. `memory_budget` is per shard, in bytes or as "8GiB". `optimizers` names
    modules or Python files that define optimizers of your own.

    `token` and `read_token` default to `EMBEDSHARD_TOKEN` and `EMBEDSHARD_READ_TOKEN`. `tls` has the server's
    certificate and key, and for `require_client_cert` the authority of clients' certificates.
    """
    require_linux("es.local()")
    from embedshard_server.config import CHECKPOINT_DIR
    from embedshard_server.security import Security
    from embedshard_server.supervisor import Supervisor

    supervisor = Supervisor.start(
        data_dir,
        shards=shards,
        devices=devices,
        memory_budget=memory_budget,
        optimizers=optimizers,
        checkpoint_dir=checkpoint_dir or CHECKPOINT_DIR,
        log_limit=log_limit,
        security=Security(token, read_token, tls=tls or Tls(), require_client_cert=require_client_cert),
    )
    server = LocalServer(supervisor)
    if data_dir is not None:
        threading.Thread(target=server._restart_shards, name="embedshard-supervisor", daemon=True).start()
    return server
