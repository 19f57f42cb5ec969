"""`embedshard health`. Probes run it often, so it does not import the client, which loads a compiler."""

import os
import socket
import ssl
import sys
from typing import Annotated

import typer

from embedshard_server.certificates import context_for, name_of_peer, pem, trusted
from embedshard_server.cli.options import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Address, Timeout, option
from embedshard_server.cli.output import one_line


def health(
    address: Address = DEFAULT_ADDRESS,
    live: Annotated[
        bool, option("--live", "Ask only whether the shard runs, even if it is recovering.")
    ] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Exit with status 0 if every shard on a machine has recovered and serves. It needs no token."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise typer.BadParameter(f"an address is HOST:PORT, not {address!r}")
    if not 0 < timeout <= 1e7:
        raise typer.BadParameter(f"a timeout is a positive number of seconds, not {timeout}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout) as connection:
            trouble = None if live else _trouble(connection, address, timeout)
    except ConnectionRefusedError:
        trouble = "connection refused; is `embedshard serve` running there?"
    except socket.gaierror:
        trouble = "its host is unknown; check --address"
    except TimeoutError:
        trouble = f"it did not answer within {timeout:g} s"
    except (OSError, ValueError) as error:
        trouble = str(error)
    state = "live" if live else "ready"
    if trouble:
        print(one_line(f"embedshard: {address} is not {state}: {trouble}"), file=sys.stderr)
        raise typer.Exit(1)
    print(state)


def _trouble(connection: socket.socket, address: str, timeout: float) -> str | None:
    import grpc

    from embedshard_server.health_protocol import check_health

    ca, cert, key = (os.environ.get(f"EMBEDSHARD_TLS_{name}") or None for name in ("CA", "CERT", "KEY"))
    options: list[tuple[str, object]] = [("grpc.enable_http_proxy", 0)]
    if ca or cert:
        # A probe dials 127.0.0.1 and sends no secret, so any name will do that the right authority has signed.
        with context_for(ssl.PROTOCOL_TLS_CLIENT, ca, cert, key).wrap_socket(connection) as secured:
            options.append(("grpc.ssl_target_name_override", name_of_peer(secured) or address))
        own = [pem(file) for file in (key, cert) if file and cert]
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(trusted(ca, cert), *own), options)
    else:
        channel = grpc.insecure_channel(address, options)
    with channel:
        try:
            answer = check_health(channel, "", timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return f"it did not answer within {timeout:g} s; it may be recovering"
            return f"{error.details()}; if it uses TLS, check EMBEDSHARD_TLS_CA, _CERT and _KEY"
    if not answer.serving:
        return "another shard on its machine is recovering, or has ended"
    for shard in answer.full_shards:
        print(
            f"embedshard: shard {shard} is full: it serves lookups, but refuses writes that need more memory or disk",
            file=sys.stderr,
        )
    return None
