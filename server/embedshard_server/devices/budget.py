"""How much memory a shard may take."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedshard.errors import Full
from embedshard.memory_limits import host_memory as host_memory
from embedshard_server.devices.memory_plan import plan_memory
from embedshard_server.sizes import format_size


def host_share(sharers: int) -> int:
    """The most host memory that one of `sharers` shards can fill with rows, and still have room to work."""
    return plan_memory(sharers).default_budget


class Budget:
    def __init__(self, limit: int, what: str) -> None:
        self.limit = limit
        self.used = 0
        self._what = what

    @contextmanager
    def overdraft(self) -> Iterator[None]:
        """For rows that are promised already, whose arrays may by chance grow in other steps this time."""
        limit = self.limit
        self.limit += limit // 4
        try:
            yield
        finally:
            self.limit = limit

    def claim(self, size: int) -> None:
        """Take `size` more bytes, or give some back if it is negative."""
        if size > 0 and self.used + size > self.limit:
            raise Full(
                f"the shard is full: it needs {format_size(size)} more {self._what}, and has used "
                f"{format_size(self.used)} of its budget of {format_size(self.limit)}; "
                "delete rows, add shards or raise --memory-budget"
            )
        self.used += size
