"""What a shard does about an unexpected exception that has left its tables as they were."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from embedshard.errors import Error, Unavailable
from embedshard_server import ulimits
from embedshard_server.devices.base import DeviceFault
from embedshard_server.faults import fatal_on_error

log = logging.getLogger("embedshard")


@contextmanager
def contained(where: str, *expected: type[BaseException]) -> Iterator[None]:
    """Raise it as an `Error`, so that only this piece of work fails. Only a device that has failed ends the shard."""
    try:
        yield
    except DeviceFault:
        with fatal_on_error(where):
            raise
    except Exception as error:
        if isinstance(error, (Error, *expected)):
            raise
        # Python raises a plain RuntimeError when it cannot start a thread.
        if isinstance(error, MemoryError | OSError) or "start new thread" in str(error):
            raise Unavailable(
                f"it lacks memory, threads or files for {where}: {error!r}{ulimits.advice()}"
            ) from None
        log.error("%s failed unexpectedly", where, exc_info=True)
        raise Error(f"{where} failed unexpectedly with {error!r}; the shard's log has the details") from None
