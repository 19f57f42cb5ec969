"""A server with no token lets in only its own Unix user and root."""

import contextlib
import os
import socket
import stat

import numpy as np
import pytest

import embedshard as es
from embedshard_server import ident
from embedshard_server.ident import uid_of
from tests.cli.processes import python
from tests.metrics.watched import watched_server

OTHER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act as another user")

# It first does everything as root, so that all modules are loaded: the other user may be unable to read them.
VISITOR = f"""
import os, sys, grpc, embedshard as es
from embedshard_server.health_protocol import check_health
from tests.metrics.watched import get

def visit():
    try:
        with es.connect(sys.argv[1], transport="grpc") as client:
            print("tables", client.tables())
    except es.AccessDenied as error:
        print("denied:", error)
    with grpc.insecure_channel(sys.argv[1]) as channel:
        print("serving", check_health(channel, "", 30).serving)
    print("metrics", get(sys.argv[2], os.environ.get("EMBEDSHARD_TOKEN"))[0])

visit()
os.setuid({OTHER})
visit()
"""


def visit(server, **variables):
    """What root gets, and what another user gets."""
    with python("-c", VISITOR, server.address, server.url, **variables) as visitor:
        output, errors = visitor.communicate(timeout=120)
    assert visitor.returncode == 0, errors
    return output.splitlines()[:3], output.splitlines()[3:]


@as_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_another_user_gets_only_health_checks_and_is_told_how_to_get_in(tmp_path, host):
    listening_on(host).close()
    with watched_server(tmp_path, "--host", host, "--in-memory") as server:
        own, (tables, *rest) = visit(server)
    assert own == ["tables []", "serving True", "metrics 200"]
    assert tables.startswith("denied:") and f"uid {OTHER}" in tables and "--token-file" in tables
    assert rest == ["serving True", "metrics 403"]


@as_root
def test_a_token_lets_any_user_in(tmp_path):
    with watched_server(tmp_path, "--in-memory", EMBEDSHARD_TOKEN="sesame") as server:
        own, other = visit(server, EMBEDSHARD_TOKEN="sesame")
    assert own == other == ["tables []", "serving True", "metrics 200"]


def listening_on(host):
    try:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        pytest.skip(f"this machine has no {host}")


@pytest.fixture(params=["netlink", "/proc/net"])
def owner(request, monkeypatch):
    """The user that `connected` acts as. A sandbox without netlink has to use /proc/net."""
    if request.param == "/proc/net":
        monkeypatch.setattr(ident, "_sock_diag", lambda: None)
    elif not ident._sock_diag():
        pytest.skip("this kernel has no sock_diag")
    return os.geteuid() or OTHER


@contextlib.contextmanager
def connected(uid, host, dialled):
    """A client's socket, and its address and the server's as the server sees them."""
    with listening_on(host) as listener:
        before = os.geteuid()
        os.seteuid(uid)
        try:
            client = socket.socket(socket.AF_INET6 if ":" in dialled else socket.AF_INET)
        finally:
            os.seteuid(before)
        with client:
            client.connect((dialled, listener.getsockname()[1]))
            accepted, peer = listener.accept()
            with accepted:
                yield client, peer[:2], accepted.getsockname()[:2]


@pytest.mark.parametrize(
    ("host", "dialled"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::1", "::1"),
    ],
)
def test_a_socket_has_its_owner_until_it_is_closed_and_then_none(owner, host, dialled):
    if ":" in dialled:
        listening_on("::1").close()
    with connected(owner, host, dialled) as (client, peer, own):
        assert uid_of(peer, own) == owner
        assert uid_of(peer, (own[0], own[1] ^ 1)) is None
        client.shutdown(socket.SHUT_WR)
        assert uid_of(peer, own) == owner
        client.close()  # the kernel keeps it for a while, as root's
        assert uid_of(peer, own) is None


def test_a_listener_on_the_peers_port_is_not_taken_for_the_peer(owner):
    with listening_on("127.0.0.1") as listener:
        assert uid_of(listener.getsockname(), ("127.0.0.1", 1)) is None


def test_nothing_that_a_server_writes_is_open_to_others_or_has_a_name_to_guess(
    tmp_path, monkeypatch, devices
):
    (temporary := tmp_path / "temporary").mkdir(0o700)
    monkeypatch.setenv("TMPDIR", str(temporary))
    before = os.umask(0)
    try:
        for data_dir in (tmp_path / "data", None):
            options = {"data_dir": data_dir, "checkpoint_dir": tmp_path / "checkpoints"}
            with (
                es.local(devices=devices.split(",")[0], **options) as server,
                es.connect(server.address) as client,
            ):
                client.create_table("t", 1).assign([1], np.ones((1, 1)))
                client.checkpoint("saved", extra=b"weights", overwrite=True)
                client.restore("saved")
                assert [
                    path for path in tmp_path.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077
                ] == []
                names = [path.name for path in temporary.iterdir()]
                assert len(names) == (data_dir is None)
                assert not any(server._supervisor.cluster_id in name for name in names)
    finally:
        os.umask(before)
    assert list(temporary.iterdir()) == []
