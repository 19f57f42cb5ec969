"""Has the guard admit each call, times it, counts refusals, and puts a deadline on waits for its client."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from embedshard.errors import Error
from embedshard.wire.endpoint import SERVICE
from embedshard.wire.messages import error_from, error_text, status_code
from embedshard_server.metrics.counts import counts
from embedshard_server.rpc.guard import Guard
from embedshard_server.rpc.small_request import small_request
from embedshard_server.rpc.streams import Seat, Streams


class CallWatch(grpc.ServerInterceptor):
    """Serves every method as a stream: for any other kind, gRPC waits for the request on a thread, for ever."""

    def __init__(self, streams: Streams, guard: Guard) -> None:
        self._streams, self._guard = streams, guard

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler: Any = continuation(handler_call_details) or grpc.stream_stream_rpc_method_handler(_unknown)
        service, _, method = handler_call_details.method.removeprefix("/").partition("/")
        # Callers choose the name, and only those of our own methods are few.
        name = method if service == SERVICE.full_name and method in SERVICE.methods_by_name else "other"

        def serve(requests: Iterator[Any], context: Any) -> Iterator[Any]:
            # An Exchange takes a seat of its own.
            seat = None if name == "Exchange" else self._streams.enter(context.cancel)
            try:
                if not self._admit(handler_call_details.method, context):
                    requests = small_request(context)
                if handler.request_deserializer:
                    requests = _decoded(requests, handler.request_deserializer, context)
                if seat and handler.unary_unary:
                    yield _answer(name, handler.unary_unary, next(requests, None), context, seat)
                elif seat and handler.unary_stream:
                    yield from _answers(name, handler.unary_stream, next(requests, None), context, seat)
                else:  # reflection is brief, so all of its time counts as a wait for the client
                    yield from handler.stream_stream(requests, context)
            finally:
                if seat:
                    self._streams.leave(seat)
                if context.code() not in (None, grpc.StatusCode.OK, grpc.StatusCode.UNIMPLEMENTED):
                    details = (context.details() or b"").decode(errors="replace")
                    counts.refuse(f"a call ({name})", error_from(context.code().value[0], details))

        return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)

    def _admit(self, method: str, context: grpc.ServicerContext) -> bool:
        try:
            return self._guard.admit(method, context)
        except Error as error:
            context.abort(status_code(error), error_text(error))


def _unknown(_requests: Iterator[bytes], context: Any) -> Any:
    """gRPC would give this answer itself, but to every caller, before the guard has seen the call."""
    context.abort(grpc.StatusCode.UNIMPLEMENTED, "there is no such method")


def _decoded(requests: Iterator[bytes], decode: Callable[[bytes], Any], context: Any) -> Iterator[Any]:
    """gRPC itself would log a traceback for each bad one, and answer with a status that clients retry."""
    try:
        yield from map(decode, requests)
    except DecodeError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"the request cannot be decoded: {error}")


def _answer(name: str, method: Any, request: Any, context: Any, seat: Seat) -> Any:
    if request is None:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "this method needs a request")
    seat.resume()
    try:
        return method(request, context)
    finally:
        seat.finish(name)
        seat.sending = True


def _answers(name: str, method: Any, request: Any, context: Any, seat: Seat) -> Iterator[bytes]:
    with closing(_answer(name, method, request, context, seat)) as replies:
        seat.resume()
        for reply in replies:
            seat.send(len(reply))
            yield reply
            seat.resume()
