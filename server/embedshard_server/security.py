"""From the operator's tokens and certificates to those of the shards."""

import hmac
import ipaddress
import logging
import os
import secrets
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embedshard.errors import InvalidArgument
from embedshard.files import place_if_free
from embedshard.wire.credentials import Tls, check_token, read_token, token_in
from embedshard_server.certificates import rehearse
from embedshard_server.durability import disk
from embedshard_server.durability.folder import TOKEN
from embedshard_server.ident import describe_user

log = logging.getLogger("embedshard")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def bears(authorization: str, token: str | None) -> bool:
    """Whether that header has this token, in constant time."""
    given = authorization.encode(errors="replace")
    return bool(token) and hmac.compare_digest(given, f"Bearer {token}".encode())


def other_user_refusal(uid: int | None) -> str:
    """Why a server with no token refuses this caller, and how the caller can get in."""
    who = "it cannot tell the caller's user" if uid is None else f"the caller is {describe_user(uid)}"
    allowed = f"{describe_user(os.geteuid())} and root" if os.geteuid() else "root"
    return (
        f"this server has no token, so it lets in only {allowed}, but {who}; "
        "start it with --token-file FILE, and give the caller that token in EMBEDSHARD_TOKEN or EMBEDSHARD_TOKEN_FILE"
    )


@dataclass(frozen=True)
class Security:
    """A token is the one given here, or else its file's, or else its variable's."""

    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    token_file: str | None = None
    read_token_file: str | None = None
    tls: Tls = field(default_factory=Tls)
    require_client_cert: bool = False
    plaintext: bool = False

    def tls_fields(self, host: str) -> dict[str, Any]:
        """For `ShardConfig`."""
        tls = self.tls
        if not isinstance(tls, Tls):
            raise InvalidArgument("a server's tls= must be es.Tls(cert=..., key=...)")
        if self.require_client_cert and not (tls.ca and tls.cert):
            raise InvalidArgument(
                "--require-client-cert needs --tls-cert, --tls-key and --tls-ca; give all three"
            )
        if not tls.cert and not tls.key:
            if not is_loopback(host) and not self.plaintext:
                raise InvalidArgument(
                    f"host {host!r} is not a loopback address, so traffic must be encrypted: give --tls-cert and "
                    "--tls-key, or --plaintext on a network that you trust"
                )
            if tls.ca and not self.plaintext:
                raise InvalidArgument(
                    "--tls-ca encrypts nothing alone; add --tls-cert and --tls-key, or --plaintext"
                )
            return {}
        tls.read()
        ca, cert, key = (
            file and str(Path(file).expanduser().absolute()) for file in (tls.ca, tls.cert, tls.key)
        )
        fields = {"tls_ca": ca, "tls_cert": cert, "tls_key": key}
        own_name(**fields, mutual=self.require_client_cert)  # type: ignore[arg-type]
        return fields | {"require_client_cert": self.require_client_cert}

    def token_fields(self, host: str, data_dir: Path | None, *, alone: bool) -> dict[str, Any]:
        """For `ShardConfig`. A machine that is `alone` makes the token files that are missing."""
        token = _source(self.token, self.token_file, "EMBEDSHARD_TOKEN")
        reading = _source(self.read_token, self.read_token_file, "EMBEDSHARD_READ_TOKEN")
        if not token and not is_loopback(host):
            if not (alone and data_dir):
                raise InvalidArgument(
                    f"host {host!r} is not a loopback address, so the server needs a token"
                    f"{'' if alone else ', the same on every machine'}: set EMBEDSHARD_TOKEN, or give --token-file"
                )
            token = data_dir / TOKEN
        if token and token != reading:
            token, reading = (
                _token_from(at, alone) if isinstance(at, Path) else at for at in (token, reading)
            )
        if reading and token in (None, reading):
            raise InvalidArgument(
                "a read-only token needs a full token that differs from it: set EMBEDSHARD_TOKEN, or give --token-file"
            )
        return {"token": token, "read_token": reading}


def own_name(tls_ca: str | None, tls_cert: str, tls_key: str | None, *, mutual: bool) -> str | None:
    """The name in the shards' certificate. Raises unless they would accept it from each other."""
    try:
        return rehearse(tls_ca, tls_cert, tls_key, mutual=mutual)
    except ssl.SSLError as error:
        uses = "servers and clients" if mutual else "servers"
        raise InvalidArgument(
            f"shards would not accept the certificate {tls_cert} from each other "
            f"({getattr(error, 'verify_message', error.reason)}); it must be in date, meant for {uses}, and signed by "
            "the authority in --tls-ca"
        ) from None


def _source(given: str | None, file: str | None, variable: str) -> str | Path | None:
    """The token, or its file."""
    if given:
        return check_token(given, "a token")
    return Path(file).expanduser().absolute() if file else token_in(variable)


def _token_from(path: Path, alone: bool) -> str:
    if not path.exists():
        if not alone:
            raise InvalidArgument(
                f"{path} is missing; with several machines, put the same token in it on each"
            )
        disk.make_folder(path.parent)
        with disk.writing(path):
            descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".token-")
            draft = Path(name)
            try:
                with open(descriptor, "w") as file:
                    print(secrets.token_hex(32), file=file, flush=True)
                    os.fsync(descriptor)
                if place_if_free(draft, path):  # or else another server was first
                    log.warning("made a new token in %s", path)
            finally:
                draft.unlink(missing_ok=True)
            disk.sync(path.parent)
    return read_token(path)
