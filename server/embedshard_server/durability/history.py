"""Find out whether a shard's folder was replaced by a copy from an earlier time.

Nothing in such a folder shows it. So each shard notes its own runs, and how far its log got in each, and the other
shards note what they have seen of that. A folder is outdated if another shard has seen more than the folder knows.
"""

import copy
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from embedshard.errors import Conflict, Error, StorageError
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import disk
from embedshard_server.durability.folder import SHARD, ShardFolder
from embedshard_server.durability.storage import Storage

_KEPT_RUNS = 256


def is_outdated(shard: int, own: pb.History, witness: pb.History) -> bool:
    """Whether the `witness` has seen something of this shard that is not in the shard's `own` history."""
    if shard not in witness.seen:
        return False
    seen = witness.seen[shard]
    if own.runs and seen.number < own.runs[0].number:  # too long ago to tell
        return False
    return not any(run.id == seen.id and run.position >= seen.position for run in own.runs)


def outdated_error(shard: int, witness: str) -> Conflict:
    return Conflict(
        f"the data folder of shard {shard} is from an earlier time than that of {witness}, so it lacks "
        "writes that were acknowledged; put back the folder that it replaced, or all shards' folders from one backup, "
        "or serve from empty folders and restore a checkpoint"
    )


def check_neighbours(folder: ShardFolder, shards: Iterable[int]) -> None:
    """Raise `Conflict` if the folder of one of these shards on the same machine shows that this one is outdated."""
    for shard, witness in neighbours(folder, shards):
        if is_outdated(folder.head.shard, folder.head.history, witness):
            raise outdated_error(folder.head.shard, f"shard {shard}")


def neighbours(folder: ShardFolder, shards: Iterable[int]) -> Iterator[tuple[int, pb.History]]:
    """The histories of these other shards on the same machine. A shard reports damage to its own folder itself."""
    machine = Storage(Path(folder.root).parent)
    for shard in shards:
        with suppress(StorageError):
            head = machine.document(stored.ShardFile, f"shard-{shard}", SHARD)
            if (head.cluster_id, head.shard) == (
                folder.head.cluster_id,
                shard,
            ) and shard != folder.head.shard:
                yield shard, head.history


def begin_run(folder: ShardFolder) -> None:
    """The last run goes on instead if the disk is full, or if it never served, so failed starts displace no run."""
    history = copy.copy(folder.head.history)
    if history.runs and not history.runs[-1].position:
        return
    number = history.runs[-1].number + 1 if history.runs else 1
    history.runs.add(number=number, id=secrets.randbits(64))
    del history.runs[:-_KEPT_RUNS]
    with suppress(Error):
        folder.update(history=history)


def record(folder: ShardFolder, position: int, others: Mapping[int, pb.History]) -> None:
    """Note that the log is on disk up to `position`, and the latest runs of other shards. One thread at a time."""
    history, own = copy.copy(folder.head.history), folder.head.shard
    if history.runs:
        history.runs[-1].position = position
    with suppress(Error, OSError):  # the next call tries again
        for shard, other in others.items():
            is_news = other.runs and other.runs[-1] != history.seen.get(shard)
            if is_news and not is_outdated(shard, other, history) and not is_outdated(own, history, other):
                # A neighbour's file can be read before its name is on disk, and a loss of power would then undo it.
                if (path := Path(folder.root).with_name(f"shard-{shard}")).exists():
                    disk.sync(path)
                history.seen[shard].CopyFrom(other.runs[-1])
        if history != folder.head.history:
            folder.update(history=history)
