"""A gRPC channel to one shard."""

import logging
import math
import os
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from embedshard.errors import Error, InvalidArgument, StateLost, Unavailable
from embedshard.limits import MESSAGE_BYTES
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.interrupts import make_interruptible
from embedshard.wire.messages import error_from
from embedshard.wire.stream import Stream

SERVICE = pb.DESCRIPTOR.services_by_name["Embeddings"]
_EXCHANGE = f"/{SERVICE.full_name}/Exchange"
RETRY_PAUSE = 0.02
CLUSTER_KEY = "embedshard-cluster"
GRACE = 3.0  # seconds for which a closed port is tried again, when no restart is expected
_REDIAL = 1.0  # seconds between attempts to resolve a host name that is not known yet
_QUIET_WAIT = 5.0  # seconds for which a new client waits for a silent server before it says so

# For both ends of a connection.
TRANSPORT_OPTIONS = (
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.enable_channelz", 0),
)
_CHANNEL_OPTIONS = (
    *TRANSPORT_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # it would capture even localhost
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or clients would share a connection, and its backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
)
_UNKNOWN_HOST, _BAD_HANDSHAKE = "resol", "andshake failed"  # parts of gRPC's messages
_HOPELESS = {
    "Connection refused": "connection refused; is `embedshard serve` running there?",
    _UNKNOWN_HOST: "its host is unknown",
    _BAD_HANDSHAKE: "the TLS handshake failed; the server must use TLS, with a certificate for that host from an "
    "authority in tls= or EMBEDSHARD_TLS_CA",
}
# Hopeless only if the shard has never answered. That is all a client sees of a server that refuses its TLS, and of a
# proxy, such as Docker's for a published port, whose server does not listen yet.
_HUNG_UP = dict.fromkeys(
    ("Socket closed", "reset by peer", "Broken pipe"),
    "it hung up; it may be down behind a proxy, or it may need TLS, or a client certificate from its authority: "
    "see tls=, or EMBEDSHARD_TLS_CA, _CERT and _KEY",
)

# What a shard answers when it has waited in vain for another shard on its caller's behalf.
_RELAYED_TIMEOUT = re.compile(r"(shard \d+ at \S+) did not answer within \S+ s(.*)")

# gRPC's own handlers for fork crash about one child in a hundred, even a DataLoader worker that never uses it. It
# reads this when the first channel is made.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# When the caller on whose behalf this thread works will give up, by `time.monotonic`.
deadline = ContextVar("deadline", default=math.inf)
# True while a command runs that a person has typed. Its clients report an absent server at once.
interactive = ContextVar("interactive", default=False)


@dataclass(frozen=True)
class Access:
    """How to dial, how long to wait, and how rows travel."""

    timeout: float
    token: str | None = field(default=None, repr=False)
    credentials: grpc.ChannelCredentials | None = None
    server_name: str | None = None  # the name to find in the certificate, if not the dialled host
    nearby: bool = False  # use shared memory with shards on this host
    narrow: bool = False  # lookups and pushes travel as bfloat16
    # Wait the whole timeout for a shard that has never answered, as it may be starting.
    awaits_start: bool = False


def split_address(address: object) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InvalidArgument(f"an address is HOST:PORT, such as 'localhost:7400', not {address!r}")
    return host, int(port)


def error_of(failure: Any) -> Error:
    """A failed call's `grpc.RpcError` as one of ours."""
    return error_from(failure.code().value[0], failure.details() or failure.code().name)


class Endpoint:
    def __init__(self, address: str, access: Access, role: str) -> None:
        self.address = address
        self.name = f"{role} at {address}"
        # Whether the shard comes back after it dies, so that a closed port is worth waiting at.
        self.restarts = False
        self._access, self._timeout = access, access.timeout
        self._starting = access.awaits_start  # until the shard first answers
        self._interactive = interactive.get()
        self._metadata: tuple[tuple[str, str], ...] = (
            (("authorization", f"Bearer {access.token}"),) if access.token else ()
        )
        self._trouble = ""
        self._hopeless = _HOPELESS | _HUNG_UP
        if access.credentials:  # of a name's addresses, gRPC reports only the last
            self._hopeless["Connection refused"] += " Is its certificate for that host?"
        self._closed_since: float | None = None
        self._dial()

    def _dial(self) -> None:
        address, access = self.address, self._access
        renamed = [("grpc.ssl_target_name_override", access.server_name)] if access.server_name else []
        self._channel = (
            grpc.secure_channel(address, access.credentials, [*_CHANNEL_OPTIONS, *renamed])
            if access.credentials
            else grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        make_interruptible(self._channel)
        self._dialled = time.monotonic()

    def call(self, method: str, request: Any, *, connecting: bool = False) -> Any:
        """Make a unary call that is safe to repeat, again and again until the timeout.

        `connecting` marks a client's first call, which logs a warning if it has to wait for the server. It also
        replaces the channel while the host is unknown, so no other thread may be using it: gRPC itself waits ever
        longer between attempts to resolve a name, up to two minutes.
        """
        reply = GetMessageClass(SERVICE.methods_by_name[method].output_type)
        started = time.monotonic()
        timeout = min(self._timeout, deadline.get() - started)
        announce_wait = connecting and not self._interactive
        while True:
            attempt = min(timeout, _QUIET_WAIT) if announce_wait else timeout
            send: Any = self._channel.unary_unary(
                f"/{SERVICE.full_name}/{method}", type(request).SerializeToString, reply.FromString
            )
            try:
                answer = send(request, timeout=started + attempt - time.monotonic(), metadata=self._metadata)
            except grpc.RpcError as failure:
                error = error_of(failure)
                if isinstance(error, StateLost):
                    raise self.ended_by(error) from None
                if not isinstance(error, Unavailable):
                    raise error from None
                if failure.code() != grpc.StatusCode.DEADLINE_EXCEEDED:  # which would hide an earlier cause
                    self.failed(error)
            else:
                self.answered()
                return answer
            self.check_patience(started, timeout)
            if announce_wait:
                announce_wait = False
                self._announce_wait(timeout)
            time.sleep(RETRY_PAUSE)
            if connecting and _UNKNOWN_HOST in self._trouble and time.monotonic() - self._dialled > _REDIAL:
                self.close()
                self._dial()

    @property
    def is_silent(self) -> bool:
        """Whether all that is known of a failed call is that this shard, or one that it waits for, took too long."""
        relayed = _RELAYED_TIMEOUT.fullmatch(self._trouble)
        return not (relayed[2] if relayed else self._trouble)

    def _announce_wait(self, timeout: float) -> None:
        if _BAD_HANDSHAKE not in self._trouble:  # which is raised after a moment
            logging.getLogger("embedshard").warning(
                "Waiting up to %g s for %s, which may still be starting: %s",
                timeout,
                self.name,
                self._cause() or "it has not answered yet",
            )

    def _cause(self) -> str:
        """Why the last attempt failed, in plain words if the failure is a known one."""
        return next((cause for sign, cause in self._hopeless.items() if sign in self._trouble), self._trouble)

    def belongs_to(self, cluster_id: str, *, restarts: bool) -> None:
        """From now on, have any other cluster at this address refuse the calls."""
        self.restarts = restarts
        self._metadata += ((CLUSTER_KEY, cluster_id),)

    def ended_by(self, error: Error) -> Error:
        advice = "; connect again to use what it has now" if isinstance(error, StateLost) else ""
        return type(error)(f"{self.name}: {error}{advice}")

    def stream(self) -> Stream:
        """Open a stream that the caller drives."""
        return Stream(self._channel, _EXCHANGE, self._metadata)

    def exchange(self, requests: Iterator[bytes], timeout: float) -> Any:
        """Send encoded requests from gRPC's own threads, and iterate over the replies."""
        start: Any = self._channel.stream_stream(_EXCHANGE)
        return start(requests, timeout=timeout, metadata=self._metadata)

    def replies(self, method: str, request: Any) -> Any:
        """Start a call that has a stream of replies and no deadline. The caller iterates over it, or cancels it."""
        reply = GetMessageClass(SERVICE.methods_by_name[method].output_type)
        start: Any = self._channel.unary_stream(
            f"/{SERVICE.full_name}/{method}", type(request).SerializeToString, reply.FromString
        )
        return start(request, metadata=self._metadata)

    def answered(self) -> None:
        self._trouble, self._closed_since, self._hopeless = "", None, _HOPELESS
        self._starting = False

    def failed(self, error: Unavailable) -> None:
        self._trouble = str(error).removeprefix("failed to connect to all addresses; last error: ")
        if not any(sign in self._trouble for sign in self._hopeless):
            self._closed_since = None
        elif self._closed_since is None:
            self._closed_since = time.monotonic()

    def check_patience(self, started: float, timeout: float | None = None) -> None:
        """Raise if a wait for this shard that began at `started` has gone on for too long."""
        now, closed_since, trouble = time.monotonic(), self._closed_since, self._trouble
        timeout = self._timeout if timeout is None else timeout
        if closed_since is not None and not self.restarts:
            if self._starting and self._interactive:
                grace = 0.0
            elif self._starting and _BAD_HANDSHAKE not in trouble:  # waiting would not mend a certificate
                grace = timeout
            else:
                grace = min(GRACE, timeout / 2)
            if now - closed_since >= grace or now - started >= timeout:
                raise Unavailable(f"cannot reach {self.name}: {self._cause()}")
        if now - started >= timeout:
            if other := _RELAYED_TIMEOUT.fullmatch(trouble):
                raise Unavailable(
                    f"{other[1]} did not answer within {timeout:.3g} s{other[2]}, and {self.name} is waiting for it"
                )
            raise Unavailable(
                f"{self.name} did not answer within {timeout:.3g} s" + f" ({trouble})" * bool(trouble)
            )

    def close(self) -> None:
        self._channel.close()
