from types import SimpleNamespace

import pytest

from embedshard_server.store import clock


@pytest.fixture
def wall(monkeypatch):
    """The time that stores in this process see: set `wall.seconds`."""
    wall = SimpleNamespace(seconds=1_000_000)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic_ns=lambda: wall.seconds * 10**9))
    return wall
