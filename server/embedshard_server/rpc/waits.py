"""Which other shards this one is waiting for, so that an error can name them instead of this one."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedshard.wire.endpoint import Endpoint


class Waits:
    def __init__(self) -> None:
        self._names: dict[object, str] = {}

    @contextmanager
    def on(self, peer: Endpoint) -> Iterator[None]:
        self._names[key := object()] = peer.name
        try:
            yield
        finally:
            del self._names[key]

    def names(self) -> list[str]:
        """The shard that has been waited for longest comes first."""
        return list(dict.fromkeys(self._names.copy().values()))
