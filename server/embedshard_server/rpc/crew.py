"""Shard 0 gives the shards their parts of a job, and waits for them."""

import secrets
from collections.abc import Callable, Mapping, Sequence

from embedshard.errors import Unavailable
from embedshard.threads import Threads
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard.wire.endpoint import Endpoint
from embedshard.wire.jobs import Job
from embedshard_server.rpc.waits import Waits

_PATIENCE = 120.0  # for a shard's part to get on


class Crew:
    """Creating it starts the parts, which are given by shard, and waits until each has begun or ended."""

    def __init__(
        self,
        peers: Sequence[Endpoint],
        parts: Mapping[int, stored.PartJob],
        catalog_version: int,
        note_progress: Callable[[], None],
        waits: Waits,
    ) -> None:
        self._peers, self._note_progress, self._waits = peers, note_progress, waits
        # Not the client's id, or a shard 0 that restarts would get the answers to what it asked before.
        job_id = secrets.token_hex(16)

        def start(shard: int) -> Job:
            part = parts[shard].SerializeToString()
            request = pb.JobRequest(id=job_id, catalog_version=catalog_version, part=part)
            job = Job(peers[shard], request, _PATIENCE)
            self._poll(shard, job, lambda: job.state.begun)
            return job

        with Threads(len(peers)) as pool:
            self._jobs = dict(zip(parts, pool.map(start, parts), strict=True))

    def results(self, check: Callable[[], None] = lambda: None) -> list[bytes]:
        """Wait for all, so that none still writes when a failure is cleaned up; unless `check` raises."""
        for shard, job in self._jobs.items():
            self._poll(shard, job, check)
        failures = [(shard, error) for shard, job in self._jobs.items() if (error := job.error())]
        if failures:  # first of all, one that another attempt would not cure
            shard, error = min(failures, key=lambda failure: isinstance(failure[1], Unavailable))
            raise type(error)(f"{self._peers[shard].name}: {error}")
        return [job.state.result for job in self._jobs.values()]

    def _poll(self, shard: int, job: Job, enough: Callable[[], object]) -> None:
        with self._waits.on(self._peers[shard]):
            while not job.state.done and not enough():
                before = job.state.progress
                job.poll()
                if shard and job.state.progress != before:  # shard 0's own progress is the one that is noted
                    self._note_progress()
