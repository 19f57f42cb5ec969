"""How much memory a shard may take."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedshard.errors import Full
from embedshard_server.sizes import format_size


class Budget:
    """`available` is the most that can be taken safely, for memory that is handed out whether or not it exists.

    `earlier_limit` is how high the limit may have been at an earlier start, when other programs held less memory.
    """

    def __init__(self, limit: int, what: str, available: int = 2**63, earlier_limit: int = 0) -> None:
        self.limit = limit
        self.used = self._overdraft = 0
        self._what, self._available = what, available
        self._earlier_limit = earlier_limit

    @contextmanager
    def overdraft(self) -> Iterator[None]:
        """Exceed the limit for rows that are in the log already.

        The budget may be smaller than when they were written. And a folder of format 1 can hold two budgets of rows,
        since writes could take the memory that a restore needed.
        """
        most = min(max(self.limit, self._earlier_limit) * 9 // 4, self._available)
        self._overdraft = max(most - self.limit, 0)
        try:
            yield
        finally:
            self._overdraft = 0

    def claim(self, size: int) -> None:
        """Take `size` more bytes, or give some back if it is negative."""
        if size > 0 and self.used + size > self.limit + self._overdraft:
            raise Full(
                f"the shard is full: it needs {format_size(size)} more {self._what}, and has used "
                f"{format_size(self.used)} of its budget of {format_size(self.limit)}; "
                "delete rows, add shards or raise --memory-budget"
            )
        self.used += size
