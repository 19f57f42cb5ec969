"""A thread pool that keeps working when the system refuses it another thread."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any, TypeVar

from embedshard.memory_limits import process_limits

Result = TypeVar("Result")


class Threads(Executor):
    """Runs each task at once, on up to `most` threads. `ThreadPoolExecutor` would raise if one could not start.

    Here the task then waits for a thread that is running, or for a later `grow`. If there is no thread at all, the
    caller runs the task itself, unless `in_caller` is false.
    """

    def __init__(self, most: int, *, in_caller: bool = True) -> None:
        self._most, self._in_caller = most, in_caller
        self._lock = threading.Lock()
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._warned = False

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Future[Result]:
        future: Future[Result] = Future()

        def task() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(function(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)
            finally:
                with self._lock:
                    self._unfinished -= 1

        with self._lock:
            self._unfinished += 1
        self.grow()
        if self._threads or not self._in_caller:
            self._tasks.put(task)
        else:
            task()
        return future

    def grow(self) -> None:
        """Start a thread for each task that has none, as far as the system allows."""
        with self._lock:
            while len(self._threads) < min(self._unfinished, self._most):
                thread = threading.Thread(target=self._work, daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    self._warn_of_ulimits()
                    return
                self._threads.append(thread)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the threads once the tasks so far are done."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _warn_of_ulimits(self) -> None:
        """Only for a shard's calls, whose clients see nothing but a timeout while they wait."""
        if self._in_caller or self._warned or not (limits := process_limits()):
            return
        self._warned = True
        logging.getLogger("embedshard").warning(
            "calls are waiting because no thread can start, and %s; raise the limit, connect fewer clients or lower "
            "--memory-budget",
            " and ".join(f"{name} (ulimit) is {size // 2**20} MiB" for name, size in limits.items()),
        )

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # or its result would stay in memory until the next task
