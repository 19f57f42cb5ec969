"""Who may call what."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

import grpc

from embedshard.errors import AccessDenied, Unavailable
from embedshard.wire.endpoint import SERVICE
from embedshard.wire.read_only import read_only_error
from embedshard_server.config import ShardConfig
from embedshard_server.health_protocol import CHECK
from embedshard_server.ident import Address, describe_user, is_trusted, uid_of
from embedshard_server.security import bears, other_user_refusal

# In a handler: whether its caller may change anything.
writable = ContextVar("writable", default=False)
# In a handler: who its caller is, for the log. An example is "user ada (uid 1000) at 127.0.0.1:51234".
caller = ContextVar("caller", default="the server itself")

# All that a read-only token may call. CreateTable and Exchange refuse the rest of what they do themselves.
_READING = {"GetCluster", "GetStatus", "GetCatalog", "CreateTable", "Lookup", "Scan", "Export", "Exchange"}
_FOR_READERS = {CHECK, *(f"/{SERVICE.full_name}/{name}" for name in _READING)} | {
    f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")
}
# The log never names the callers of these, so their user is looked up only if it decides whether they get in.
_FREQUENT = {CHECK, *(f"/{SERVICE.full_name}/{name}" for name in ("Lookup", "Push"))}


class Guard:
    """Decides about a call before its request is read. `own_address` gives the address that the shard listens on."""

    def __init__(self, config: ShardConfig, own_address: Callable[[], Address]) -> None:
        self._token, self._read_token = config.token, config.read_token
        self._checks_user = config.checks_unix_user
        self._own_address = own_address

    def may_write(self, metadata: Iterable[Any]) -> bool:
        """For a call that has been admitted."""
        return not self._token or _bears(metadata, self._token)

    def admit(self, method: str, context: grpc.ServicerContext) -> bool:
        """Set `caller`, and return whether it is authenticated. Raises if it may not call `method`."""
        address = unquote(context.peer().partition(":")[2])
        uid = self._uid_at(address) if self._checks_user or method not in _FREQUENT else None
        caller.set(address if uid is None else f"{describe_user(uid)} at {address}")
        metadata = context.invocation_metadata()
        if self._checks_user and not is_trusted(uid):
            refusal = other_user_refusal(uid)
        elif self.may_write(metadata):
            return True
        elif not _bears(metadata, self._read_token):
            refusal = "the token is missing or wrong; set EMBEDSHARD_TOKEN or EMBEDSHARD_TOKEN_FILE"
        elif method in _FOR_READERS:
            return True
        else:
            raise read_only_error(f"call {method.rpartition('/')[2]:.100}")
        if method != CHECK:
            raise AccessDenied(refusal)
        return False

    def _uid_at(self, address: str) -> int | None:
        host, _, port = address.rpartition(":")
        try:
            return uid_of((host.strip("[]"), int(port)), self._own_address())
        except ValueError:  # gRPC no longer knows the address of a caller that has gone
            return None
        except OSError as error:  # such as having no free descriptor
            if self._checks_user:
                raise Unavailable(f"it cannot look up the caller's Unix user: {error.strerror}") from None
            return None


def _bears(metadata: Iterable[Any], token: str | None) -> bool:
    return bears(dict(metadata).get("authorization", ""), token)
