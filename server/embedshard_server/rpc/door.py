"""The Unix socket at which clients on this host continue the streams that they began over gRPC."""

import hmac
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress

from embedshard.errors import Error, Full, InvalidArgument, ProtocolError
from embedshard.limits import MESSAGE_BYTES
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.messages import error_message
from embedshard.wire.nearby import (
    END,
    HEADER,
    MESSAGE,
    SEGMENT,
    address_of_door,
    receive_exactly,
    this_network,
)
from embedshard.wire.vigil import Vigil, compile_vigil
from embedshard_server.failures import contained
from embedshard_server.rpc.lent import Lent

_KEY_BYTES = 32
_KNOCK = 5.0  # seconds in which a caller must give its key
_MOST_STRANGERS = 64  # callers that have not given it yet; the oldest gives way
_BUFFER = 2**22  # the system allows less by default


class Door:
    """Any local user can connect, so each role has a key, which only an authenticated stream hands out."""

    def __init__(self, serve: Callable[..., Generator[bytes, None, None]]) -> None:
        compile_vigil()
        self._serve = serve
        self._name = this_network() + secrets.token_bytes(16)
        self._keys = {writable: secrets.token_bytes(_KEY_BYTES) for writable in (False, True)}
        self._strangers = dict[socket.socket, None]()
        self._open: dict[socket.socket, threading.Thread] = {}
        self._closing = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address_of_door(self._name))
        self._listener.listen(socket.SOMAXCONN)
        self._thread = threading.Thread(target=self._accept, name="door", daemon=True)
        self._thread.start()

    def offer(self, writable: bool) -> pb.Door:
        return pb.Door(name=self._name, key=self._keys[writable])

    def close(self) -> None:
        """End every stream, and wait for that."""
        self._closing = True
        _hang_up(self._listener)
        self._thread.join(1)
        deadline = time.monotonic() + 2
        for connection in (streams := self._open.copy()):
            _hang_up(connection)
        for thread in streams.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _accept(self) -> None:
        while not self._closing:
            try:
                connection, _ = self._listener.accept()
                self._strangers[connection] = None
                for oldest in list(self._strangers)[:-_MOST_STRANGERS]:
                    self._strangers.pop(oldest, None)
                    _hang_up(oldest)
                try:
                    threading.Thread(
                        target=self._attend, args=(connection,), name="nearby", daemon=True
                    ).start()
                except RuntimeError:  # out of threads for now
                    connection.close()
            except OSError:  # closing, or out of descriptors for now
                time.sleep(0 if self._closing else 0.1)

    def _attend(self, connection: socket.socket) -> None:
        self._open[connection] = threading.current_thread()
        try:
            with connection, suppress(ConnectionError, Error), contained("a stream", ConnectionError):
                if (writable := self._role(connection)) is not None and not self._closing:
                    self._exchange(connection, writable)
        finally:
            del self._open[connection]

    def _role(self, connection: socket.socket) -> bool | None:
        try:
            connection.settimeout(_KNOCK)
            given = connection.recv(_KEY_BYTES)
            connection.settimeout(None)
        except OSError:
            return None
        finally:
            self._strangers.pop(connection, None)
        return next((role for role, key in self._keys.items() if hmac.compare_digest(key, given)), None)

    def _exchange(self, connection: socket.socket, writable: bool) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        lent = Lent()
        replies = self._serve(
            _requests(connection, lent), lambda: _hang_up(connection), writable=writable, lent=lent
        )
        try:
            with contained("a stream", ConnectionError):
                for reply in replies:
                    connection.sendall(HEADER.pack(MESSAGE, len(reply)) + reply)
        except Error as error:
            ending = error_message(error).SerializeToString()
            with suppress(BlockingIOError):
                connection.send(HEADER.pack(END, len(ending)) + ending, socket.MSG_DONTWAIT)
        finally:
            replies.close()


def _requests(connection: socket.socket, lent: Lent) -> Iterator[bytes]:
    vigil = Vigil(connection.fileno())
    while True:
        vigil.begin()
        header, descriptors, _, _ = socket.recv_fds(connection, HEADER.size, 1)
        vigil.end()
        try:
            kind, number = HEADER.unpack(header + receive_exactly(connection, HEADER.size - len(header)))
            if kind == SEGMENT and descriptors:
                lent.map(number, descriptors[0])
                continue
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        if kind == SEGMENT:
            raise Full("it cannot map a segment: it came with no descriptor, or the shard has too many")
        if kind != MESSAGE:
            raise ProtocolError(f"a frame has the unknown kind {kind}")
        if number > MESSAGE_BYTES:
            raise InvalidArgument(f"a message has at most {MESSAGE_BYTES} bytes, not {number}")
        yield receive_exactly(connection, number)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
