"""A worker that starts before its server waits for it. A command that a person types does not."""

import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import pytest

import embedshard as es
from embedshard.wire import endpoint
from embedshard_server import cli
from tests.proxy import Proxy, eventually

FAILURES = 12  # of a client, before its server appears


@pytest.fixture
def failures(monkeypatch):
    """Why each attempt to reach a shard has failed. The grace for a shard that has died is over at once."""
    seen, own = [], weakref.WeakSet()  # a client that an earlier test left open may still be trying too
    create, failed = endpoint.Endpoint.__init__, endpoint.Endpoint.failed

    def creating(self, *arguments, **options):
        own.add(self)
        create(self, *arguments, **options)

    def failing(self, error):
        if self in own:
            seen.append(str(error))
        failed(self, error)

    monkeypatch.setattr(endpoint, "GRACE", 0)
    monkeypatch.setattr(endpoint.Endpoint, "__init__", creating)
    monkeypatch.setattr(endpoint.Endpoint, "failed", failing)
    return seen


@pytest.fixture
def closed():
    """An address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    ("published", "cause"), [(False, "refused"), (True, "")], ids=["closed port", "proxy that hangs up"]
)
def test_connect_waits_for_a_server_that_is_not_listening_yet(server, table, failures, published, cause):
    with ExitStack() as stack:
        pool, port = stack.enter_context(ThreadPoolExecutor(1)), stack.enter_context(socket.socket())
        port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        if published:
            address = stack.enter_context(Proxy(address)).address
        connecting = pool.submit(es.connect, address, timeout=30, transport="grpc")
        eventually(lambda: len(failures) >= FAILURES or connecting.done())
        stack.enter_context(forwarding(port, server.address))
        with connecting.result() as client:
            assert not client.table(table.name).lookup(range(10)).any()
    assert cause in failures[0]


@contextmanager
def forwarding(port, target):
    """Listen on a bound socket, and pass its connections on."""
    host, number = target.split(":")

    def copy(source, sink):
        with source, suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                near, far = port.accept()[0], socket.create_connection((host, int(number)))
                for ends in (near, far), (far, near):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    port.listen()
    threading.Thread(target=accept, daemon=True).start()
    try:
        yield
    finally:
        port.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def name_server(monkeypatch):
    """The only DNS server that gRPC asks. It denies the first `FAILURES` lookups, and then answers 127.0.0.1."""
    stopping, denied = threading.Event(), []

    def serve():
        while not stopping.is_set():
            with suppress(TimeoutError):
                query, sender = dns.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                wanted, known = question == b"\x06server\x04test\0\0\1\0\1", len(denied) >= FAILURES
                if wanted and not known:
                    denied.append(query)
                found = wanted and known
                header = query[:2] + bytes([0x81, 0x80 if known else 0x83, 0, 1, 0, found, 0, 0, 0, 0])
                record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton("127.0.0.1")
                dns.sendto(header + question + record * found, sender)

    with socket.socket(type=socket.SOCK_DGRAM) as dns, ThreadPoolExecutor(1) as pool:
        dns.bind(("127.0.0.1", 0))
        dns.settimeout(0.05)
        dial, resolver = grpc.insecure_channel, f"dns://127.0.0.1:{dns.getsockname()[1]}/"
        monkeypatch.setattr(
            grpc, "insecure_channel", lambda address, options: dial(resolver + address, options)
        )
        pool.submit(serve)
        yield denied
        stopping.set()


def test_connect_waits_for_a_name_that_does_not_resolve_yet(server, failures, name_server, monkeypatch):
    """Left to itself, gRPC would take several minutes to ask this often."""
    monkeypatch.setattr(endpoint, "_REDIAL", 0.01)
    with es.connect(server.address.replace("127.0.0.1", "server.test."), timeout=30) as client:
        assert len(client.status().shards) == 2
    assert len(name_server) == FAILURES


def test_a_name_that_never_resolves_is_named_as_the_cause(name_server):
    with pytest.raises(es.Unavailable, match=r"other.test.:7400: its host is unknown"):
        es.connect("other.test.:7400", timeout=1)


def test_connect_does_not_wait_for_a_failed_tls_handshake_to_mend(server, failures):
    with pytest.raises(es.Unavailable, match="handshake failed"):
        es.connect(server.address, tls=True, timeout=30)
    assert len(failures) < FAILURES


@pytest.mark.parametrize(
    "command",
    [
        "status",
        "lookup users 1",
        "bench",
        "checkpoint --list",
        "restore c",
        "export users u.npy",
        "import users u.npy",
    ],
)
def test_a_typed_command_fails_at_the_first_refusal(closed, failures, monkeypatch, capsys, tmp_path, command):
    monkeypatch.setattr(endpoint, "GRACE", 30)
    monkeypatch.chdir(tmp_path)
    assert cli.run([*command.split(), "--address", closed, "--timeout", "30"]) == 1
    assert f"{closed}: connection refused" in capsys.readouterr().err
    assert len(failures) == 1 and not endpoint.interactive.get()


def test_the_demo_waits_for_its_server_like_any_worker(
    closed, failures, monkeypatch, tmp_path, capsys, caplog
):
    def pause(_):
        if len(failures) >= FAILURES:
            raise KeyboardInterrupt

    monkeypatch.setattr(endpoint.time, "sleep", pause)
    (text := tmp_path / "text").write_text(" ".join(a + b for a in "abcdefgh" for b in "ijklmnop") * 200)
    assert cli.run(["demo", "--address", closed, "--text", str(text)]) == 130
    assert caplog.messages == [
        f"Waiting up to 60 s for the server at {closed}, which may still be starting: connection refused; is "
        "`embedshard serve` running there?"
    ]
    assert "tables" not in capsys.readouterr().out


def test_a_wait_for_a_silent_server_is_announced_once(monkeypatch, caplog):
    monkeypatch.setattr(endpoint, "_QUIET_WAIT", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(es.Unavailable, match="within 2 s"):
        es.connect(f"127.0.0.1:{silent.getsockname()[1]}", timeout=2)
    (message,) = caplog.messages
    assert message.startswith("Waiting up to 2 s") and message.endswith("it has not answered yet")
