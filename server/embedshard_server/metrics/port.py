"""A machine's /metrics. It lets in the same callers as the shards do, because table names are users' data."""

import socket
import ssl
import sys
import threading
from contextlib import suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.registry import Collector

from embedshard.errors import Error
from embedshard.limits import check_integer
from embedshard_server.config import ShardConfig
from embedshard_server.ident import is_trusted, uid_of
from embedshard_server.logs import log
from embedshard_server.security import bears, other_user_refusal

_DEADLINE = 30.0  # for a whole connection
_MOST_CONNECTIONS = 64  # then a new one ends the oldest


class MetricsPort(ThreadingTCPServer):
    """Serves from its creation until `close`."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, config: ShardConfig, collector: Collector) -> None:
        port = check_integer("the metrics port", config.metrics_port, 0, 65535)
        self.address_family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        self.tokens = [token for token in (config.token, config.read_token) if token]
        self.checks_unix_user = config.checks_unix_user
        self._deadlines: dict[Any, threading.Timer] = {}  # by connection, the oldest first
        registry = CollectorRegistry(auto_describe=False)
        registry.register(collector)
        try:
            self._tls = _tls_context(config)
            super().__init__((config.host, port), _Handler.factory(registry))
        except OSError as error:
            raise Error(
                f"cannot serve metrics on port {port}: {error}; choose another --metrics-port"
            ) from None
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"{'https' if self._tls else 'http'}://{host}:{self.server_address[1]}/metrics"
        threading.Thread(target=self.serve_forever, args=(0.1,), name="metrics", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def get_request(self) -> tuple[Any, Any]:
        connection, peer = self.socket.accept()
        if self._tls:  # the handshake is left to the connection's own thread
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        for oldest in list(self._deadlines)[: 1 - _MOST_CONNECTIONS]:
            _cut(oldest)
        self._deadlines[connection] = deadline = threading.Timer(_DEADLINE, _cut, [connection])
        deadline.daemon = True
        deadline.start()
        return connection, peer

    def close_request(self, request: Any) -> None:
        self._deadlines.pop(request).cancel()
        request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # which is the client's doing
            log.exception("a scrape failed")


class _Handler(MetricsHandler):
    server: MetricsPort

    def do_GET(self) -> None:
        given, tokens = self.headers.get("Authorization", ""), self.server.tokens
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, "the metrics are at /metrics")
        elif tokens and not any(bears(given, token) for token in tokens):
            self.send_error(HTTPStatus.UNAUTHORIZED, "send either token as a Bearer credential")
        elif self.server.checks_unix_user and not is_trusted(uid := self._uid()):
            self.send_error(HTTPStatus.FORBIDDEN, explain=other_user_refusal(uid))
        else:
            super().do_GET()

    def _uid(self) -> int | None:
        return uid_of(self.client_address[:2], self.connection.getsockname()[:2])


def _tls_context(config: ShardConfig) -> ssl.SSLContext | None:
    if not config.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(config.tls_cert, config.tls_key)
    if config.require_client_cert:
        context.load_verify_locations(config.tls_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _cut(connection: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, which another thread is using
