"""The client's side of saving, restoring, listing and deleting checkpoints."""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, KeysView, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from embedshard.errors import InvalidArgument, Unavailable
from embedshard.limits import check_integer, check_name
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.connection import Connection
from embedshard.wire.jobs import Job

EXTRA_PIECE = 2**24

_ATTEMPTS = 10
_NAME = re.compile(r"\w[\w.=+,@-]{0,127}")


@dataclass(frozen=True)
class CheckpointInfo:
    """`own_tables` are those of its `tables` that it was saved for. `bytes` counts its files, without its `base`'s.

    If its manifest has `damage`, only the name is known.
    """

    name: str
    created: datetime | None
    tables: tuple[str, ...]
    rows: int
    bytes: int
    base: str | None
    damage: str | None
    own_tables: tuple[str, ...] = ()

    @classmethod
    def of(cls, message: pb.Checkpoint) -> "CheckpointInfo":
        created = datetime.fromisoformat(message.created) if message.created else None
        sizes = message.rows, message.bytes
        return cls(
            message.name,
            created,
            tuple(message.tables),
            *sizes,
            message.base or None,
            message.damage or None,
            tuple(message.own_tables),
        )


def is_checkpoint_name(name: Any) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and len(name.encode()) <= 255


def check_checkpoint_name(name: Any) -> str:
    if not is_checkpoint_name(name):
        raise InvalidArgument(
            f"{name!r:.200} is not a checkpoint name: that is up to 128 letters, digits and any of _.=+,@-, starting "
            "with a letter, a digit or _. It is never a path: the server's --checkpoint-dir chooses the place"
        )
    return name


def save(
    connection: Connection,
    name: str,
    tables: Sequence[str] | None,
    extra: Any,
    incremental: bool,
    overwrite: bool,
    opened: Iterable[str],
) -> CheckpointInfo:
    job = pb.SaveJob(
        name=check_checkpoint_name(name),
        tables=_names(tables),
        incremental=bool(incremental),
        overwrite=bool(overwrite),
        opened=sorted(opened),
    )
    if not isinstance(extra, bytes | bytearray | memoryview | None):
        raise InvalidArgument(f"extra must be bytes, not {type(extra).__name__}")
    job_id = secrets.token_hex(16)
    if extra is not None:
        data = memoryview(extra if isinstance(extra, bytes) else bytes(extra))
        for index, start in enumerate(range(0, max(len(data), 1), EXTRA_PIECE)):
            part = bytes(data[start : start + EXTRA_PIECE])
            piece = pb.ExtraPiece(name=name, id=job_id, index=index, data=part, overwrite=job.overwrite)
            job.extra.append(connection.call("WriteExtra", piece))
    result = _run(connection, pb.JobRequest(id=job_id, save=job))
    return CheckpointInfo.of(pb.Checkpoint.FromString(result))


def restore(
    connection: Connection, name: str, tables: Sequence[str] | None
) -> tuple[bytes | None, list[str]]:
    """Returns the checkpoint's extra bytes, and the tables that the caller asked for or that it was saved for."""
    job = pb.RestoreJob(name=check_checkpoint_name(name), tables=_names(tables))
    found = _find(connection, name)
    job.checkpoint_id = found.id
    pieces = [  # first, so that nothing is restored if they are damaged
        connection.call("ReadExtra", pb.ExtraPiece(name=name, id=found.id, index=index)).data
        for index in range(found.extra_pieces)
    ]
    result = _run(connection, pb.JobRequest(id=secrets.token_hex(16), restore=job))
    connection.saw(pb.Catalog.FromString(result))
    return b"".join(pieces) if pieces else None, list(job.tables or found.own_tables)


def listed(connection: Connection) -> list[CheckpointInfo]:
    reply = connection.call("ListCheckpoints", pb.ListCheckpointsRequest())
    return [CheckpointInfo.of(message) for message in reply.checkpoints]


def delete(connection: Connection, name: str) -> None:
    _find(connection, check_checkpoint_name(name))
    connection.call("DeleteCheckpoints", pb.DeleteCheckpointsRequest(name=name))


def prune(connection: Connection, keep_last: int, opened: Iterable[str]) -> list[str]:
    keep_last = check_integer("keep_last", keep_last, 1, 2**31)
    request = pb.DeleteCheckpointsRequest(keep_last=keep_last, opened=sorted(opened))
    return [message.name for message in connection.call("DeleteCheckpoints", request).checkpoints]


def _find(connection: Connection, name: str) -> pb.Checkpoint:
    return connection.call("ListCheckpoints", pb.ListCheckpointsRequest(name=name)).checkpoints[0]


def _names(tables: Sequence[str] | None) -> list[str]:
    if tables is None:
        return []
    if not isinstance(tables, list | tuple | set | frozenset | KeysView) or not tables:
        raise InvalidArgument(
            f"tables must be a list of one or more names, or None for all, not {tables!r:.200}"
        )
    return [check_name(name) for name in tables]


def _run(connection: Connection, request: pb.JobRequest) -> bytes:
    """Run a job to its end, starting it again if a shard restarts under it. Once this raises, the job is over."""
    endpoint, request.lease = connection.links[0].endpoint, connection.timeout / 2
    while True:
        request.attempt += 1
        job = Job(endpoint, request, connection.timeout)
        with ExitStack() as stack:
            with connection.paused():
                request.catalog_version = connection.links[0].catalog_version
                stack.enter_context(
                    _cancelled_on_failure(job, "save" if request.HasField("save") else "restore")
                )
                while not job.state.begun and not job.state.done:
                    job.poll()
            while not job.state.done:
                job.poll()
        error = job.error()
        if error is None:
            return job.state.result
        if not isinstance(error, Unavailable) or not endpoint.restarts or request.attempt == _ATTEMPTS:
            raise error
        time.sleep(min(connection.timeout, 60) * 2.0 ** (request.attempt - _ATTEMPTS))  # in all, one timeout


@contextmanager
def _cancelled_on_failure(job: Job, noun: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        outcome = {
            True: f"the {noun} was cancelled",
            False: f"the {noun} has taken effect all the same",
            None: f"the {noun} was cancelled, unless it had taken effect already",
        }[job.cancel(wait=isinstance(error, Unavailable))]
        if isinstance(error, Unavailable):
            raise Unavailable(f"{error}; {outcome}") from None
        error.add_note(outcome)
        raise
