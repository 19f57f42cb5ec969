"""Starting, watching and stopping the shard processes of one machine."""

import dataclasses
import logging
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from embedshard.errors import Conflict, Error, Unavailable
from embedshard.memory_limits import oom_kills, shared_limit
from embedshard_server.children import (
    LONGEST_SILENCE,
    STALL_TIMEOUT,
    Child,
    Message,
    Progress,
    ready_children,
    stop_children,
)
from embedshard_server.config import ShardConfig
from embedshard_server.durability.folder import DataFolder
from embedshard_server.logs import event
from embedshard_server.metrics.families import Families
from embedshard_server.metrics.port import MetricsPort
from embedshard_server.metrics.scrapes import Scrapes
from embedshard_server.placement import place_shards
from embedshard_server.sizes import format_size
from embedshard_server.watchdog import Watchdog

_POLL = 0.1
# A shard that keeps ending by itself has a fault that restarts do not cure.
_MOST_FAILURES, _FAILURE_WINDOW = 5, 60.0


@dataclasses.dataclass(frozen=True)
class RunningShard:
    index: int
    address: str
    device: str  # as the shard describes it
    pid: int


class Supervisor:
    """One process per shard. They all serve once the constructor returns; if it raises, none is left."""

    def __init__(self, configs: Sequence[ShardConfig]) -> None:
        self.cluster_id = configs[0].cluster_id
        self.children: list[Child] = []
        self._configs = list(configs)
        self._data: DataFolder | None = None  # from `start`, and locked until `stop`
        self._devices: dict[int, str] = {}
        self._starting: dict[int, Progress] = {}  # the shards that do not serve yet
        self._heard = 0.0  # when one of them was last started or heard from
        self._bound: set[int] = set()  # those of them that have reported their port
        self._failures: list[list[float]] = [[] for _ in configs]
        self._failed_starts = [0] * len(configs)  # in a row
        self._oom_kills = [0] * len(configs)  # the control group's count when each shard was last started
        self._stopping = threading.Event()
        self._watching = threading.Lock()
        self._scrapes = Scrapes(config.index for config in configs)
        self.metrics: MetricsPort | None = None
        self._watchdog = Watchdog(kills=bool(configs[0].data_dir))
        try:
            if configs[0].metrics_port is not None:
                self.metrics = MetricsPort(configs[0], Families(self._scrapes.gather))
            for index in range(len(configs)):
                self.children.append(self._spawn(index))
            while self._starting:
                for index in self._news():
                    self._hear(index)
        except BaseException:
            self.stop()
            raise

    @classmethod
    def start(cls, data_dir: str | os.PathLike[str] | None, **options: Any) -> Self:
        """With the options of `place_shards`. Without a `data_dir`, the state is in memory."""
        with ExitStack() as on_failure:
            data = None if data_dir is None else on_failure.enter_context(DataFolder(data_dir))
            if data and data.shards is None:
                on_failure.callback(data.take_back)
            supervisor = cls(place_shards(data=data, **options))
            supervisor._data = data
            on_failure.pop_all()
        return supervisor

    @property
    def shards(self) -> list[RunningShard]:
        return [
            RunningShard(
                config.index,
                _address(config.host, config.port),
                self._devices[index],
                child.process.pid,
            )
            for index, (config, child) in enumerate(zip(self._configs, self.children, strict=False))
        ]

    def watch(self) -> None:
        """Until `stop`, restart shards that end. Raises if one had its state in memory, or keeps failing."""
        with self._watching:
            while not self._stopping.is_set():
                for index in self._news():
                    try:
                        self._hear(index)
                    except Conflict:  # with other machines, which a restart would not cure
                        raise
                    except Error as death:
                        self._restart(index, death)

    def stop(self) -> None:
        """End every shard, by force if need be, and wait for that. Calling it again does nothing."""
        self._stopping.set()
        self._watchdog.stop()
        with self._watching:
            children, self.children = self.children, []
            metrics, self.metrics = self.metrics, None
        stop_children(children)
        if metrics:
            metrics.close()
        if self._data:
            self._data.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _spawn(self, index: int) -> Child:
        config = self._configs[index]
        self._oom_kills[index] = oom_kills()
        child = Child(
            f"shard {config.index}",
            "embedshard_server.shard_process",
            import_from_cwd=bool(config.optimizer_modules),
        )
        child.send(dataclasses.asdict(config))
        self._starting[index], self._heard = Progress(child), time.monotonic()
        self._bound.discard(index)
        return child

    def _news(self) -> list[int]:
        """The shards that have said something, or ended."""
        self._check_starts()
        serving = (index for index in range(len(self.children)) if index not in self._starting)
        self._scrapes.ask({self._configs[index].index: self.children[index] for index in serving})
        return [self.children.index(child) for child in ready_children(self.children, _POLL)]

    def _check_starts(self) -> None:
        """Raise if no shard that is starting does any work. One may be idle while it waits for the others."""
        for progress in self._starting.values():
            progress.update()
        idle = (
            min((progress.idle_seconds for progress in self._starting.values()), default=0) >= STALL_TIMEOUT
        )
        if idle or (self._starting and time.monotonic() - self._heard > LONGEST_SILENCE):
            seconds = STALL_TIMEOUT if idle else LONGEST_SILENCE
            stuck = self.children[min(self._starting.keys() - self._bound or self._starting)]
            raise Unavailable(f"{stuck.name} made no progress for {seconds:.0f} s while it was starting")

    def _receive(self, index: int) -> Message:
        """The OOM killer leaves no trace in a shard's own log, so a death by SIGKILL is explained here."""
        try:
            return self.children[index].receive()
        except Unavailable as death:
            if self.children[index].process.poll() != -signal.SIGKILL:
                raise
            limit = shared_limit()
            cause = (
                "when memory ran out"
                if self._ran_out_of_memory(index)
                else "either on purpose or because memory ran out"
            )
            raise Unavailable(
                f"{death}, {cause} ({limit.source} is {format_size(limit.size)}; "
                "to avoid running out, lower --memory-budget or allow more memory)"
            ) from None

    def _ran_out_of_memory(self, index: int) -> bool:
        """Whether the shard died of SIGKILL, and the OOM killer has struck in the control group since its start."""
        killed = self.children[index].process.poll() == -signal.SIGKILL
        return killed and oom_kills() > self._oom_kills[index]

    def _hear(self, index: int) -> None:
        message = self._receive(index)
        if "readings" in message:
            self._scrapes.hear(self._configs[index].index, message["readings"])
            return
        if index in self._starting:
            self._starting[index].idle_seconds, self._heard = 0.0, time.monotonic()
        if "port" in message:
            self._bound.add(index)
            self._configs[index] = dataclasses.replace(self._configs[index], port=message["port"])
            restarted = index in self._devices
            self._devices[index] = message["device"]
            if len(self._devices) == len(self._configs):
                for child in [self.children[index]] if restarted else self.children:
                    child.send({"ports": [config.port for config in self._configs]})
        elif "conflict" in message:
            raise Conflict(message["conflict"])
        elif "serving" in message:
            del self._starting[index]
            self._watchdog.watch(self._configs[index].index, self.children[index])
            self._failed_starts[index] = 0

    def _restart(self, index: int, death: Error) -> None:
        if not self._data:
            raise Unavailable(f"{death}; its rows are lost, so the server has stopped") from None
        dead, now = self.children[index], time.monotonic()
        killed = dead.process.poll() in (0, -signal.SIGKILL, -signal.SIGTERM)
        self._watchdog.forget(self._configs[index].index)
        stop_children([dead])
        if not killed or self._ran_out_of_memory(index):
            self._failures[index] = [
                *(then for then in self._failures[index] if now - then < _FAILURE_WINDOW),
                now,
            ]
        # However slowly, and even if it is killed: that is how a recovery that does not fit in memory ends.
        self._failed_starts[index] += index in self._starting
        if max(len(self._failures[index]), self._failed_starts[index]) >= _MOST_FAILURES:
            raise Unavailable(
                f"{death}; it failed {_MOST_FAILURES} times, so the server has stopped"
            ) from None
        shard = self._configs[index].index
        event("restart", f"{death}; restarting it", level=logging.WARNING, shard=shard)
        self._scrapes.restarts[shard] += 1
        self.children[index] = self._spawn(index)
        self._watchdog.watch(shard, self.children[index])


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
