"""Follow a job that runs on a shard for longer than a call should last."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from embedshard.errors import Error, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import Endpoint, deadline
from embedshard.wire.messages import error_from

_CANCEL_TIMEOUT = 2.0


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Have this thread's calls give up after so long, at the latest."""
    token = deadline.set(min(deadline.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        deadline.reset(token)


class Job:
    """It may take any time, but must get on every `timeout` seconds."""

    def __init__(self, endpoint: Endpoint, request: pb.JobRequest, timeout: float) -> None:
        self.state = pb.JobState()
        self._endpoint, self._request, self._timeout = endpoint, request, timeout
        self._moved = self._answered = 0.0

    def poll(self) -> None:
        """Start the job, or wait a little for news of it."""
        before, request = self.state, self._request
        if self._answered:
            request = pb.JobRequest(
                id=request.id, attempt=request.attempt, begun=before.begun, heard=before.time
            )
        self.state = state = self._endpoint.call("RunJob", request)
        self._answered = time.monotonic()
        if not self._moved or (state.progress, state.begun, state.done) != (
            before.progress,
            before.begun,
            before.done,
        ):
            self._moved = self._answered
        elif self._answered - self._moved > self._timeout:
            name = state.waiting_for[0] if state.waiting_for else self._endpoint.name
            raise Unavailable(f"{name} has made no progress for {self._timeout:g} s")

    def cancel(self, *, wait: bool) -> bool | None:
        """Give the job up. Returns whether that was in time, or None if the shard cannot say.

        If the shard cannot be told, `wait` waits until the lease has run out, after which the job cannot take effect.
        """
        request = pb.JobRequest(id=self._request.id, attempt=self._request.attempt, cancel=True)
        try:
            with within(_CANCEL_TIMEOUT):
                state = self._endpoint.call("RunJob", request)
        except (Error, ValueError):  # the latter is grpcio's, if another thread has closed the channel
            if wait and self._answered:
                time.sleep(max(self._answered + self._request.lease - time.monotonic(), 0))
            return None
        if state.committed:
            return False
        # A shard that has restarted knows nothing of the job, and an earlier attempt may have taken effect too.
        return True if state.time and request.attempt == 1 else None

    def error(self) -> Error | None:
        failed = self.state.HasField("error")
        return error_from(self.state.error.code, self.state.error.message) if failed else None
