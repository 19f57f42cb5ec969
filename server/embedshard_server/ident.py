"""Finds the Unix user at the other end of a TCP connection within this machine, by asking the kernel."""

import functools
import os
import pwd
import socket
import struct
import threading
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_ANY_STATE = _NO_COOKIE = 2**32 - 1
_LISTEN = 10
# From linux/inet_diag.h, each after a netlink header: inet_diag_req_v2, and the fields of inet_diag_msg that matter.
_QUESTION = struct.Struct("=IHH8x BB2xI 2s2s16s16s4xII")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xII")
_asking = threading.Lock()  # so that each thread reads the answer to its own question


class _End(NamedTuple):
    host: IPv4Address | IPv6Address
    port: int


class _Socket(NamedTuple):
    state: int
    uid: int
    inode: int


def uid_of(peer: Address, own: Address) -> int | None:
    """The owner of the socket at `peer` that is connected to `own`, or None if no process on this machine has one.

    The answer is never cached, because another user may get the same port as soon as the connection has closed.
    """
    source, target = _end(*peer), _end(*own)
    if target.host.is_unspecified:  # a client of this machine normally has the address that it dialled
        target = target._replace(host=source.host)
    if source.host.version != target.host.version:
        return None
    kernel = _sock_diag()
    found = _ask_netlink(kernel, source, target) if kernel else _search_proc(source, target)
    # A socket that its process has closed has no inode, and may be reported as root's. If no connection matches,
    # netlink reports a listener on the peer's port instead.
    return found.uid if found and found.inode and found.state != _LISTEN else None


def is_trusted(uid: int | None) -> bool:
    """Whether this is the server's own user, or root."""
    return uid in (0, os.geteuid())


@functools.lru_cache(256)
def describe_user(uid: int) -> str:
    try:
        return f"user {pwd.getpwuid(uid).pw_name} (uid {uid})"
    except KeyError:
        return f"uid {uid}"


@functools.lru_cache(1024)
def _end(host: str, port: int) -> _End:
    address = ip_address(host.partition("%")[0])
    return _End(getattr(address, "ipv4_mapped", None) or address, port)


@functools.cache
def _sock_diag() -> socket.socket | None:
    """A netlink socket that stays open, because a call may come when clients have taken every descriptor.

    It is None where that does not work: gVisor has no sock_diag, systemd can forbid it, and a kernel without its TCP
    module finds no socket at all.
    """
    with suppress(OSError), ExitStack() as on_failure, socket.create_server(("127.0.0.1", 0)) as listener:
        kernel = on_failure.enter_context(
            socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        )
        if _ask_netlink(kernel, _end(*listener.getsockname()), _end("0.0.0.0", 0)):
            on_failure.pop_all()
            return kernel
    return None


def _ask_netlink(kernel: socket.socket, source: _End, target: _End) -> _Socket | None:
    """One lookup in the kernel's hash table. For IPv4 it also finds IPv6 sockets with mapped addresses."""
    family = socket.AF_INET if source.host.version == 4 else socket.AF_INET6
    question = _QUESTION.pack(
        *(_QUESTION.size, _SOCK_DIAG_BY_FAMILY, _REQUEST),
        *(family, socket.IPPROTO_TCP, _ANY_STATE),
        *(source.port.to_bytes(2), target.port.to_bytes(2), source.host.packed, target.host.packed),
        *(_NO_COOKIE, _NO_COOKIE),
    )
    with _asking:
        kernel.send(question)
        kind, *fields = _ANSWER.unpack_from(kernel.recv(4096).ljust(_ANSWER.size))
    return _Socket(*fields) if kind == _SOCK_DIAG_BY_FAMILY else None


def _search_proc(source: _End, target: _End) -> _Socket | None:
    """Read the list of all sockets, which takes milliseconds on Linux."""
    for path, size in (("/proc/net/tcp6", 16), ("/proc/net/tcp", 4)):
        wanted = [_as_in_proc(source, size), _as_in_proc(target, size)]
        with suppress(FileNotFoundError), open(path) as lines:  # a kernel without IPv6
            for fields in map(str.split, lines):
                if fields[1:3] == wanted and int(fields[9]):
                    return _Socket(int(fields[3], 16), int(fields[7]), int(fields[9]))
    return None


def _as_in_proc(end: _End, size: int) -> str:
    packed = end.host.packed if len(end.host.packed) >= size else bytes(10) + b"\xff\xff" + end.host.packed
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{end.port:04X}"
