"""Each shard's part in saving and restoring a checkpoint."""

from collections.abc import Callable

from google.protobuf.message import DecodeError, Message

from embedshard.checkpoints.calls import check_checkpoint_name
from embedshard.errors import Conflict, InvalidArgument, StorageError
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import row_files
from embedshard_server.durability.state import ShardState
from embedshard_server.durability.storage import Storage
from embedshard_server.rpc.jobs import check_job_id


def probe_name(job: str) -> str:
    return f".probe-{check_job_id(job)}"


def do_part(
    state: ShardState, checkpoints: Storage, request: pb.JobRequest, begun: Callable[[], None]
) -> Message:
    try:
        part = stored.PartJob.FromString(request.part)
    except DecodeError:
        raise InvalidArgument("a job's part must be a PartJob") from None
    if part.HasField("save"):
        if part.save.probed and not checkpoints.exists(probe_name(part.job)):
            raise StorageError(
                f"its {checkpoints.shown()} is not the place that shard 0 saves to; give every machine a "
                "--checkpoint-dir that all of them reach, such as a shared mount or s3://bucket/path"
            )
        # An earlier attempt may still be writing files of its own.
        prefix = f"{check_job_id(part.job)}/shard-{state.store.shard}-{request.id[:8]}"
        return _save(state, checkpoints, part.save, prefix, begun)
    if part.HasField("stage"):
        _check_stage(part.stage)
        begun()
        state.stage(check_job_id(part.job), part.stage, checkpoints)
    return pb.JobState()


def _save(
    state: ShardState, checkpoints: Storage, part: stored.SavePart, prefix: str, begun: Callable[[], None]
) -> stored.Part:
    writer = row_files.RowWriter(checkpoints, check_checkpoint_name(part.name), prefix)
    capture = state.journal.capture(part.since)
    begun()
    saved = row_files.save(capture, writer, state.journal.store_id, state.note_progress)
    if capture.lost:
        raise Conflict(
            f"table {capture.lost[0]!r} was dropped or replaced while it was being saved; save again"
        )
    state.journal.log.wait(state.journal.log.appended)  # a later checkpoint may build on this cut
    return saved


def _check_stage(part: stored.StagePart) -> None:
    tables = {table.source.table_id for table in part.tables}
    files = [file for layer in part.layers for file in layer.files]
    if not tables or not part.layers or not all(tables.issuperset(file.tables) for file in files):
        raise InvalidArgument("a restore's layers must be for its tables")
    for layer in part.layers:
        check_checkpoint_name(layer.name)
