"""The stream to a shard on the same host: a Unix socket, over which segments can be lent.

A round trip costs a tenth of gRPC's. The `.proto` specifies the frames, under `Door`.
"""

import hashlib
import select
import socket
import struct
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from embedshard.errors import Error, Full, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.messages import error_from
from embedshard.wire.segments import Segment
from embedshard.wire.vigil import Vigil

HEADER = struct.Struct("<II")  # a frame's kind, and its length or a segment's slot
MESSAGE, SEGMENT, END = range(3)


def this_network() -> bytes:
    """How the name of a door in this network namespace begins. In any other, anybody could have taken that name."""
    boot, namespace = (
        Path("/proc/sys/kernel/random/boot_id").read_text(),
        Path("/proc/self/ns/net").readlink(),
    )
    return hashlib.sha256(f"{boot.strip()} {namespace}".encode()).digest()[:16]


def address_of_door(name: bytes) -> bytes:
    return b"\0embedshard-" + name.hex().encode()


def receive_exactly(connection: socket.socket, size: int) -> bytes:
    """From a blocking socket. Raises `OSError` if it ends first."""
    data = connection.recv(size, socket.MSG_WAITALL) if size else b""
    while len(data) < size:  # a signal came
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += more
    return data


class NearbyStream:
    """Like `Stream`, but a send that fits the socket's buffer has ended when `start` returns."""

    def __init__(self, door: pb.Door) -> None:
        """Raises `OSError` unless the shard is in this network namespace."""
        if not door.name.startswith(this_network()):
            raise ConnectionRefusedError
        self.receiving = self.over = False
        self.error: Error | None = None
        self._unsent: deque[bytes | memoryview | Segment] = deque()
        self._lent: dict[int, int] = {}  # each slot's segment, by its serial
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.setblocking(False)
            self._socket.connect(address_of_door(door.name))
            self._socket.send(door.key, socket.MSG_NOSIGNAL)
            self._socket.setblocking(True)
            self._events = select.epoll(1)
            self._events.register(self._socket, select.EPOLLIN)
        except OSError:
            self._socket.close()
            raise
        self._vigil = Vigil(self._events.fileno())
        self.sending = False

    @property
    def busy(self) -> bool:
        return not self.over and (self.sending or self.receiving)

    def lend(self, segments: Iterable[Segment]) -> None:
        """Have the shard map these before the next message."""
        for segment in segments:
            if self._lent.get(segment.slot) != segment.serial:
                self._lent[segment.slot] = segment.serial
                self._unsent.append(segment)

    def start(self, message: bytes | None, *, receive: bool) -> None:
        self.receiving |= receive
        if message is not None and not self.over:
            self._unsent.append(HEADER.pack(MESSAGE, len(message)) + message)
            self._send()

    def wait(self) -> bytes | bool:
        """Block until a message has come, which is returned, or until something else has happened."""
        try:
            self._vigil.begin()
            events = self._events.poll(-1, 1)[0][1]
            self._vigil.end()
            if events == select.EPOLLOUT:
                return True
            kind, size = HEADER.unpack(receive_exactly(self._socket, HEADER.size))
            data = receive_exactly(self._socket, size)
        except IndexError:
            return True
        except OSError:
            return False
        if kind == MESSAGE:
            return data
        ending = pb.Error.FromString(data)
        self.error = self.error or error_from(ending.code, ending.message)
        return False

    def finish(self, event: bytes | bool) -> bytes | None:
        if event is False:
            self.abandon(Unavailable("the stream ended"))
        elif self.sending:
            self._send()
        if isinstance(event, bool):
            return None
        self.receiving = False
        return event

    def cancel(self, error: Error) -> None:
        self.error = self.error or error
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:  # it has been released
            return

    def abandon(self, error: Error) -> None:
        self.over = True
        self.cancel(error)

    def release(self) -> None:
        """Also in a forked child, whose copy would hide its parent's death from the shard."""
        self._events.close()
        self._socket.close()

    def _send(self) -> None:
        try:
            self._fill_socket()
            if self.sending != bool(self._unsent):
                self.sending = bool(self._unsent)
                self._events.modify(self._socket, select.EPOLLIN | select.EPOLLOUT * self.sending)
        except OSError as error:
            # A sandbox or a limit refuses the call, and would on a new socket too. `Full` moves the link to gRPC.
            self.abandon(Full(f"cannot send on the local socket: {error}"))

    def _fill_socket(self) -> None:
        """Send as much as the socket takes without blocking."""
        unsent, flags = self._unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        try:
            while unsent:
                part = unsent[0]
                if isinstance(part, Segment):
                    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", part.descriptor)
                    self._socket.sendmsg([HEADER.pack(SEGMENT, part.slot)], [rights], flags)
                elif (sent := self._socket.send(part, flags)) < len(part):
                    unsent[0] = memoryview(part)[sent:]
                    break
                unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # the shard may have said why, so read to the end
            unsent.clear()
            self.receiving = True
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
