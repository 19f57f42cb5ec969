"""Child processes that run one of this package's modules and never outlive their parent.

Parent and child talk in JSON messages over a private socket pair, so nothing secret is in `ps`.
`Child` is the parent's end and `Parent` the child's. The child also sends a heartbeat, on an eventfd.
"""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

import embedshard
from embedshard.errors import Error, Unavailable
from embedshard_server.activity import Activity

Message = dict[str, Any]

STALL_TIMEOUT = 180.0  # for a child that starts or stops to do no work at all
FREEZE_TIMEOUT = 15.0  # for a child to send no heartbeat and do no work either
LONGEST_SILENCE = 3600.0  # for a child that computes but sends nothing: it may be spinning for ever
_LONGEST_STOP = 3600.0  # even for a child that works, since it may be in an endless loop
_EXIT_TIMEOUT = 5.0  # for a process that is already ending, or whose parent was killed
_HEARTBEAT_INTERVAL = 0.2
_SAMPLE_INTERVAL = 1.0

# Defaults only: a variable that the operator has set wins.
_TUNING = {
    # glibc would otherwise unmap each freed 1 MiB frame, and fault its pages in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
    "MALLOC_ARENA_MAX": "4",  # each keeps its own peak, and by default there are 8 for each core
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "NONE",
}


class Child:
    """A running `python -m module`. Its `name` stands for it in errors."""

    def __init__(self, name: str, module: str, *, import_from_cwd: bool = False) -> None:
        self.name = name
        self._beats = 0
        ours, theirs = socket.socketpair()
        self.heartbeats = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "rb", 0)  # noqa: SIM115
        descriptors = [theirs.fileno(), self.heartbeats.fileno()]
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**_TUNING, **os.environ, "PYTHONPATH": _import_path(import_from_cwd)},
                start_new_session=True,  # the terminal's Ctrl-C is for the parent, which stops us in order
            )
            self.channel = _channel(ours)

    def send(self, message: Mapping[str, Any]) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports the death, with its cause
            self.channel.send_bytes(json.dumps(message).encode())

    def receive(self) -> Message:
        """Read the message that is waiting; raise if it reports a failure, or if the child has ended."""
        try:
            message: Message = json.loads(self.channel.recv_bytes())
        except (EOFError, OSError):  # the latter if it ended in the middle of a message
            raise Unavailable(f"{self.name} {self._ending()}") from None
        if "error" in message:
            raise Error(f"{self.name}: {message['error']}")
        return message

    def count_heartbeats(self) -> int:
        """How many the child has sent so far."""
        received = int.from_bytes(self.heartbeats.read(8) or b"", sys.byteorder)
        self._beats += received
        return self._beats

    def _ending(self) -> str:
        try:
            status = self.process.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


class Progress:
    """Measures for how long a child has been idle, and for how long it has sent no heartbeat.

    Time counts only while `update` is being called. A pause of this process, or of the whole machine, is therefore
    never held against the child.
    """

    def __init__(self, child: Child) -> None:
        self.child = child
        self.idle_seconds = self.silent_seconds = 0.0
        self._activity = Activity(child.process.pid)
        self._sampled, self._beats = time.monotonic(), 0

    def update(self, *, heartbeat_is_progress: bool = False) -> None:
        """Call this at least once a second. With `heartbeat_is_progress` it costs a healthy child only one read."""
        if (elapsed := time.monotonic() - self._sampled) < _SAMPLE_INTERVAL:
            return
        self._sampled += elapsed
        elapsed = min(elapsed, 2 * _SAMPLE_INTERVAL)
        before, self._beats = self._beats, self.child.count_heartbeats()
        heard = self._beats != before
        self.silent_seconds = 0.0 if heard else self.silent_seconds + elapsed
        worked = (heard and heartbeat_is_progress) or self._activity.has_worked()
        self.idle_seconds = 0.0 if worked else self.idle_seconds + elapsed

    @property
    def is_frozen(self) -> bool:
        """Whether the child is stopped or deadlocked. A wait for a disk does not count, since no restart helps it."""
        stuck = min(self.idle_seconds, self.silent_seconds) >= FREEZE_TIMEOUT
        return stuck and not self._activity.waits_for_device


def ready_children(children: Sequence[Child], timeout: float | None) -> list[Child]:
    """Wait until some have a message or have ended."""
    with selectors.DefaultSelector() as selector:
        for child in children:
            selector.register(child.channel, selectors.EVENT_READ, child)
        return [key.data for key, _ in selector.select(timeout)]


def next_message(
    children: Sequence[Child], timeout: float, *, watching: Sequence[Child] = ()
) -> tuple[Child, Message]:
    """Wait for a message from any of the children; raise as soon as one of them, or of `watching`, ends.

    It also raises once none of them has done any work for `timeout` seconds, or after `LONGEST_SILENCE`.
    """
    everyone = [*watching, *children]
    activities = [Activity(child.process.pid) for child in everyone]
    idle_seconds, deadline = 0.0, time.monotonic() + LONGEST_SILENCE
    while idle_seconds < timeout and time.monotonic() < deadline:
        for child in ready_children(everyone, _SAMPLE_INTERVAL):
            return child, child.receive()
        worked = [activity.has_worked() for activity in activities]
        idle_seconds = 0.0 if any(worked) else idle_seconds + _SAMPLE_INTERVAL
    names = ", ".join(child.name for child in children)
    raise Unavailable(
        f"{names} made no progress for {timeout if idle_seconds >= timeout else LONGEST_SILENCE:.0f} s"
    )


def stop_children(children: Sequence[Child]) -> None:
    """Ask the children to end, wait while they finish, and reap them all.

    A child is killed only if it is stuck, or if this wait is interrupted, as by a second Ctrl-C.
    """
    deadline = time.monotonic() + _LONGEST_STOP
    try:
        for child in children:
            child.process.terminate()
            child.process.send_signal(signal.SIGCONT)  # a stopped process handles no other signal
        ending = [Progress(child) for child in children if child.process.poll() is None]
        while ending and time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                ending[0].child.process.wait(_SAMPLE_INTERVAL)
            for progress in ending:
                progress.update()
            ending = [
                progress
                for progress in ending
                if progress.child.process.poll() is None
                and not progress.is_frozen
                and progress.idle_seconds < STALL_TIMEOUT
            ]
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.channel.close()
            child.heartbeats.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver; nothing more to try
                child.process.wait(_EXIT_TIMEOUT)


class Parent:
    """The process that started this one. Once constructed, its end is also ours."""

    def __init__(self) -> None:
        descriptor, heartbeats, pid = map(int, sys.argv[1:])
        os.set_inheritable(heartbeats, False)
        with socket.socket(fileno=descriptor) as end:
            self._channel = _channel(end)
        threading.Thread(
            target=_beat_until_orphaned, args=(heartbeats, pid), name="heartbeat", daemon=True
        ).start()

    def send(self, message: Mapping[str, Any]) -> None:
        try:
            self._channel.send_bytes(json.dumps(message).encode())
        except ConnectionError:
            self.exit(1)

    def receive(self) -> Message:
        try:
            message: Message = json.loads(self._channel.recv_bytes())
        except (EOFError, ConnectionError):
            self.exit(1)
        return message

    def wait_for_stop(self, answer: Callable[[], Message]) -> None:
        """Send an `answer` to each message until SIGTERM, which from now on no longer ends this process by itself."""
        # Any thread may get the signal, which then does not interrupt this one. It always writes to this pipe.
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGTERM, lambda *_: None)
        with contextlib.suppress(EOFError, OSError):
            while True:
                if signals not in wait([signals, self._channel]):
                    self._channel.recv_bytes()
                    self._channel.send_bytes(json.dumps(answer()).encode())
                elif os.read(signals, 1)[0] == signal.SIGTERM:
                    return

    def fail(self, error: Error) -> NoReturn:
        """Have the parent raise `error`, and end."""
        self.send({"error": str(error)})
        self.exit(1)

    def exit(self, status: int) -> NoReturn:
        """End now, without waiting for other threads."""
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def _channel(end: socket.socket) -> Connection:
    end.setblocking(True)  # whatever `socket.setdefaulttimeout` was told
    return Connection(os.dup(end.fileno()))


def _beat_until_orphaned(heartbeats: int, parent: int) -> None:
    # The usual ways fall short: a process that the parent forked holds the socket open after the
    # parent's death, and PR_SET_PDEATHSIG fires as soon as the thread that started us ends.
    while os.getppid() == parent:
        os.eventfd_write(heartbeats, 1)
        time.sleep(_HEARTBEAT_INTERVAL)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_EXIT_TIMEOUT)
    os._exit(1)


def _import_path(with_cwd: bool) -> str:
    """This process's import path, on which the working directory can shadow nothing."""
    cwd = Path.cwd()
    entries = [path for entry in sys.path if (path := Path(entry).resolve()) != cwd]
    entries += [Path(file).resolve().parents[1] for file in (embedshard.__file__, __file__)]
    if with_cwd:
        entries.append(cwd)
    return os.pathsep.join(dict.fromkeys(map(str, entries)))
