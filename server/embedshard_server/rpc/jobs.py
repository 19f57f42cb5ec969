"""Work that takes longer than a call should: it runs on a thread of its own, and callers ask how it is going."""

import math
import threading
import time
from collections.abc import Callable
from contextvars import copy_context

from google.protobuf.message import Message

from embedshard.errors import Error, InvalidArgument, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import deadline
from embedshard.wire.messages import error_message
from embedshard_server.durability.folder import RANDOM_ID
from embedshard_server.durability.state import ShardState
from embedshard_server.failures import contained
from embedshard_server.rpc.waits import Waits

_POLL = 0.5
_REMEMBERED = 256
# A job that is ready waits to hear from its caller for as long as the lease, within these bounds, in seconds.
_LEAST_WAIT, _MOST_WAIT = 5.0, 30.0


def check_job_id(job_id: str) -> str:
    if not RANDOM_ID.fullmatch(job_id):
        raise InvalidArgument("a job's id is 32 hexadecimal digits")
    return job_id


class RunningJob:
    """A job as its work sees it. `changed` guards it."""

    def __init__(self, changed: threading.Condition, lease: float) -> None:
        self.state = pb.JobState()
        self.cancelled = False
        self.needs_renewal = False
        self._changed, self._lease = changed, lease
        self._heard = self._ready = -math.inf

    def begin(self) -> None:
        self.report(begun=True)

    def check(self) -> None:
        if self.cancelled:
            raise Unavailable("the job was cancelled, because its caller gave up or fell silent")

    def commit(self) -> None:
        """Call it just before the job takes effect. It raises unless the caller shows that it is still waiting."""
        with self._changed:
            self._ready = time.monotonic()
            self.needs_renewal = not self._is_leased()
            self._changed.notify_all()
            self.cancelled |= not self._changed.wait_for(
                lambda: self.cancelled or self._is_leased(), min(max(self._lease, _LEAST_WAIT), _MOST_WAIT)
            )
            self.needs_renewal = False
            self.check()
            self.report(committed=True)

    def hear(self, request: pb.JobRequest) -> None:
        self._heard = max(self._heard, request.heard or -math.inf)
        self.cancelled |= request.cancel and not self.state.committed
        self._changed.notify_all()

    def has_news(self, request: pb.JobRequest) -> bool:
        """A caller renews the lease by repeating the time of a fresh answer."""
        wanted = request.cancel or (self.needs_renewal and not self._is_leased())
        return wanted or self.state.done or self.state.begun > request.begun

    def report(self, **fields: object) -> None:
        with self._changed:
            self.state.MergeFrom(pb.JobState(**fields))  # type: ignore[arg-type]
            self._changed.notify_all()

    def _is_leased(self) -> bool:
        return not self._lease or self._heard >= max(self._ready, time.monotonic() - self._lease)


Work = Callable[[pb.JobRequest, RunningJob], Message]


class Jobs:
    def __init__(self, state: ShardState, work: Work, waits: Waits) -> None:
        self._state, self._work, self._waits = state, work, waits
        self._changed = threading.Condition()
        self._jobs: dict[tuple[str, int], RunningJob] = {}

    def run(self, request: pb.JobRequest) -> pb.JobState:
        check_job_id(request.id)
        with self._changed:
            job = self._jobs.get((request.id, request.attempt))
            if job is None:
                if not request.HasField("job"):
                    lost = Unavailable(f"shard {self._state.store.shard} restarted during the job")
                    return pb.JobState(done=True, error=error_message(lost))
                job = self._start(request)
            job.hear(request)
            self._changed.wait_for(lambda: job.has_news(request), _POLL)
            answer = pb.JobState(
                progress=self._state.progress, time=time.monotonic(), waiting_for=self._waits.names()
            )
            answer.MergeFrom(job.state)
            return answer

    def _start(self, request: pb.JobRequest) -> RunningJob:
        if len(self._jobs) >= _REMEMBERED:
            oldest = next((key for key, job in self._jobs.items() if job.state.done), None)
            if oldest is None:
                raise InvalidArgument(f"{_REMEMBERED} jobs are waiting already")
            del self._jobs[oldest]
        job = RunningJob(self._changed, request.lease)
        threading.Thread(
            target=copy_context().run, args=(self._do, request, job), name="job", daemon=True
        ).start()
        self._jobs[request.id, request.attempt] = job
        return job

    def _do(self, request: pb.JobRequest, job: RunningJob) -> None:
        deadline.set(math.inf)  # the job outlasts the call that started it
        try:
            with contained("a job"):
                job.report(result=self._work(request, job).SerializeToString(), done=True)
        except Error as error:
            job.report(error=error_message(error), done=True)
