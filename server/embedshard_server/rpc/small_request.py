"""Receives the request of an unauthenticated health check, without letting its sender fill the shard's memory.

gRPC has one size limit for all methods, and it lets a message of any size in for as long as a handler waits for it.
Until a handler does, flow control lets in only the start. So this takes a request only if it has already arrived whole.
Like `duplex`, it uses the layer beneath grpcio's public handlers, which can only wait.
"""

import threading
import time
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any

import grpc
from grpc._cython import cygrpc

_MOST_BYTES = 1024
_ARRIVAL_TIME = 0.05  # for a client that sends its request in a later packet than its headers
_HANDOVER_TIME = 0.002  # for gRPC to hand over a message that it has
_receiving = threading.Lock()  # a large request flows in meanwhile, so let that be one at a time


def small_request(context: Any) -> Iterator[bytes]:
    """Yield the call's request, if it has one. Abort the call if the request is large or late."""
    time.sleep(_ARRIVAL_TIME)
    events: SimpleQueue[Any] = SimpleQueue()

    def start(*operations: Any) -> None:
        if context._rpc_event.call.start_server_batch(operations, deliver) != cygrpc.CallError.ok:
            events.put(())

    def deliver(event: Any) -> tuple[None, tuple[()]]:
        events.put(event.batch_operations)
        return None, ()

    with _receiving:
        start(cygrpc.ReceiveMessageOperation(0))
        try:
            received = events.get(timeout=_HANDOVER_TIME)
        except Empty:
            start()  # the polling thread may just be behind; an empty batch ends at once, after all that it has queued
            received = events.get()
    request = received[0].message() if received else None
    if not received or len(request or b"") > _MOST_BYTES:
        context.abort(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"without a token, a health check's request must have at most {_MOST_BYTES} bytes and be sent at once",
        )
    if request is not None:
        yield request
