"""The shard's end of a gRPC stream, which receives the next request and sends the last reply while it works.

grpcio's public handlers do one thing at a time, and always sleep while they wait. This uses the layer beneath them.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any

from grpc._cython import cygrpc

from embedshard.wire.vigil import Vigil


class _Gone(Exception):
    """The client has gone."""


class _Batches:
    """Operations of one kind, one at a time. The server's polling thread calls this when one ends."""

    def __init__(self, call: Any, outcome: Callable[[Any], Any]) -> None:
        """`outcome` takes what `wait` needs from an event, which holds the operation's message."""
        self._call, self._outcome, self._vigil = call, outcome, Vigil()
        self._ended: SimpleQueue[Any] = SimpleQueue()

    def __call__(self, event: Any) -> tuple[None, tuple[()]]:
        self._ended.put(self._outcome(event))
        self._vigil.ring()
        return None, ()

    def start(self, operation: Any) -> None:
        if self._call.start_server_batch((operation,), self) != cygrpc.CallError.ok:
            raise _Gone

    def wait(self) -> Any:
        self._vigil.begin()
        outcome = self._ended.get()
        self._vigil.end()
        return outcome


class Duplex:
    """For a handler that neither reads its requests nor yields replies. `context.cancel` ends any wait here."""

    def __init__(self, context: Any) -> None:
        context.send_initial_metadata(())
        self._receives = _Batches(context._rpc_event.call, lambda event: event.batch_operations[0].message())
        self._sends = _Batches(context._rpc_event.call, lambda event: event.success)
        self._sending = False

    def serve(self, replies_to: Callable[[Iterator[bytes]], Generator[bytes, None, None]]) -> None:
        """Until the stream ends. A client that goes away is no error."""
        with suppress(_Gone), closing(replies_to(self._requests())) as replies:
            for reply in replies:
                self._send(reply)
                del reply  # an idle stream holds no message

    def _requests(self) -> Iterator[bytes]:
        """They end once the last reply has gone."""
        self._receives.start(cygrpc.ReceiveMessageOperation(0))
        while (request := self._receives.wait()) is not None:
            self._receives.start(cygrpc.ReceiveMessageOperation(0))
            yield request
            del request
        self._finish_sending()

    def _send(self, reply: bytes) -> None:
        """Wait only for the reply before this one."""
        self._finish_sending()
        self._sends.start(cygrpc.SendMessageOperation(reply, 0))
        self._sending = True

    def _finish_sending(self) -> None:
        sending, self._sending = self._sending, False
        if sending and not self._sends.wait():
            raise _Gone
