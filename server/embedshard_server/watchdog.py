"""Finds shards that are frozen, names them in the log, and kills them so that the supervisor restarts them."""

import logging
import threading
from dataclasses import dataclass

from embedshard_server import children
from embedshard_server.children import Child, Progress
from embedshard_server.logs import event

_INTERVAL = 0.25


@dataclass
class _Watched:
    progress: Progress
    reported: str = ""  # the event that was last logged about its present silence


class Watchdog:
    """Watches from its own thread until `stop`. Unless it `kills`, it only logs.

    A shard that is busy is never killed. Its heartbeat needs no lock but the GIL, and a thread that holds the GIL for
    long, as a compiler does, is seen to work.
    """

    def __init__(self, *, kills: bool) -> None:
        self._kills = kills
        self._shards: dict[int, _Watched] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="embedshard-watchdog", daemon=True)
        self._thread.start()

    def watch(self, shard: int, child: Child) -> None:
        with self._lock:
            self._shards[shard] = _Watched(Progress(child))

    def forget(self, shard: int) -> None:
        """Call this before the shard's process is reaped."""
        with self._lock:
            self._shards.pop(shard, None)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            with self._lock:
                for shard, watched in self._shards.items():
                    if watched.progress.child.process.poll() is None:
                        self._check(shard, watched)

    def _check(self, shard: int, watched: _Watched) -> None:
        progress, child = watched.progress, watched.progress.child
        progress.update(heartbeat_is_progress=True)
        silence = f"has not responded for {progress.silent_seconds:.0f} s"

        def report(name: str, message: str) -> None:
            if watched.reported != name:
                watched.reported = name
                pid = child.process.pid
                event(
                    name, f"{child.name} (pid {pid}) {message}", level=logging.WARNING, shard=shard, pid=pid
                )

        if progress.is_frozen and self._kills:
            report("frozen", f"is frozen: it {silence}, and does no work; killing it")
            child.process.kill()
        elif progress.is_frozen:
            report(
                "frozen", f"is frozen: it {silence}; it is not restarted, because its rows are only in memory"
            )
        elif progress.silent_seconds >= 2 * children.FREEZE_TIMEOUT and not watched.reported:
            report(
                "unresponsive", f"{silence}, but it is computing or waiting for a device; leaving it running"
            )
        elif watched.reported and not progress.silent_seconds:
            report("responsive", "responds again")
            watched.reported = ""
