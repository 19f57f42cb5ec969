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
    """`available` is the most that can be taken safely, for memory that is handed out whether or not it exists."""

    def __init__(self, limit: int, what: str, available: int = 2**63) -> None:
        self.limit = limit
        self.used = 0
        self._what, self._available = what, available

    @contextmanager
    def overdraft(self) -> Iterator[None]:
        """Raise the limit for rows that are in the log already.

        The budget may be a little smaller than at the last start. And a folder of format 1 can hold two budgets of
        rows, since writes could take the memory that a restore needed.
        """
        limit = self.limit
        second_budget = min(limit, max(self._available - limit, 0))
        self.limit += limit // 4 + second_budget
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
