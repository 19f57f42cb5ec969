"""Share one large piece of compiled work among a few threads."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from embedshard.background import Background

Result = TypeVar("Result")

_MOST_THREADS = 4  # memory, not arithmetic, is the limit


@functools.cache
def _helpers() -> Background:
    """`OMP_NUM_THREADS` limits them as it does torch's. torchrun sets it to 1."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(int(wanted) if wanted.isdecimal() else cores, cores, _MOST_THREADS) - 1
    return Background("embedshard-team", count)


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def spread(work: Callable[[int], Result], parts: int) -> list[Result]:
    """`work(part)` for each part, in no order. The caller works too, and never waits for a helper to start."""
    helpers, numbers = _helpers(), iter(range(parts))
    locks = [threading.Lock() for _ in range(min(helpers.size, parts - 1))]  # each held while a helper works
    results, failures = list[Result](), list[Exception]()

    def take_parts() -> None:
        for part in numbers:
            results.append(work(part))

    def help_out(lock: AbstractContextManager[bool]) -> None:
        with lock:
            try:
                take_parts()
            except Exception as failure:
                failures.append(failure)

    def await_helpers() -> None:
        for lock in locks:
            with lock:
                pass

    try:
        for lock in locks:
            helpers.submit(functools.partial(help_out, lock))
        take_parts()
        await_helpers()
    except BaseException:  # the work may refer to memory by its address, so none may outlast this call
        list(numbers)
        await_helpers()
        raise
    if failures:
        raise failures[0]
    return results
