"""A data folder, and each shard's folder in it."""

import os
import re
import secrets
import threading
from pathlib import Path
from typing import Any, Self

from embedshard.errors import Error, InvalidArgument, StorageError
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import disk
from embedshard_server.durability.storage import Storage
from embedshard_server.faults import fatal_on_error

ADVICE = "put the data folder back from a backup, or serve from an empty one and restore a checkpoint"
RELAYOUT = "to change the layout, save a checkpoint and restore it on a server with empty data folders"
CLUSTER, SHARD, TOKEN = "cluster.json", "shard.json", "token"
SEGMENT_BYTES = 2**25
RANDOM_ID = re.compile(r"[0-9a-f]{32}")

_NOT_DATA = re.compile(r"lock|lost\+found|cluster\.json\.partial|(read.)?token|\.token-\w+")
_ORPHAN_PATIENCE = 10.0  # a killed server's shards take a moment to notice


class DataFolder:
    """Locked against other servers until it is closed. `shards` is None until `create` or `switch_to`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        disk.make_folder(self.path)
        self._storage = Storage(self.path, ADVICE)
        self._require_ours()
        self._lock = disk.lock(self.path, 0.5)
        try:
            self._storage.sync()  # what an earlier server left may not be on disk yet
            found = self._storage.exists(CLUSTER)
            self._cluster = self._storage.document(stored.ClusterFile, CLUSTER) if found else None
        except BaseException:
            self.close()
            raise

    def _require_ours(self) -> None:
        entries = {name for name in self._storage.entries() if not _NOT_DATA.fullmatch(name)}
        if CLUSTER in entries:
            return
        if strangers := sorted(name for name in entries if not self._is_cluster(name)):
            raise InvalidArgument(
                f"{self.path} is not a data folder: it has {strangers[0]!r} but no {CLUSTER}; choose an empty folder"
            )
        if self._has_writes():
            raise StorageError(f"{self.path / CLUSTER} is missing; {ADVICE}")

    def _has_writes(self) -> bool:
        return any(self.path.glob("*/shard-*/log-*")) or any(self.path.glob("*/shard-*/snapshot-*"))

    def _is_cluster(self, name: str) -> bool:
        """Whether this is a folder that `lay_out` made. Other programs use random names too."""
        path = self.path / name
        if not RANDOM_ID.fullmatch(name) or path.is_symlink() or not path.is_dir():
            return False
        return all(re.fullmatch(r"shard-\d+", entry.name) and entry.is_dir() for entry in path.iterdir())

    @property
    def shards(self) -> int | None:
        return self._cluster.shards if self._cluster else None

    @property
    def machines(self) -> int:
        return (self._cluster and self._cluster.machines) or 1

    @property
    def is_bound(self) -> bool:
        """To its layout. One for several machines is not until it has a roster, because it has never served."""
        return bool(self._cluster) and (self.machines == 1 or any(head.roster for head in self._heads()))

    @property
    def cluster_id(self) -> str:
        assert self._cluster
        return self._cluster.cluster_id

    def shard_path(self, shard: int) -> Path:
        return self.path / self.cluster_id / f"shard-{shard}"

    def use(self, shards: int, rank: int = 0, machines: int = 1) -> None:
        """Make a new folder ready for that many shards on this machine, or check that it was made for them."""
        cluster = self._cluster
        if cluster and (cluster.shards, cluster.rank, self.machines) == (shards, rank, machines):
            return
        if not cluster or not self.is_bound:
            self.switch_to(self.lay_out(shards, rank), rank, machines)
        elif max(self.machines, machines) > 1:
            raise InvalidArgument(
                f"{self.path} was made for {_role(cluster.shards, cluster.rank, self.machines)}, not for "
                f"{_role(shards, rank, machines)}; check --data-dir, --peers, --rank and --shards, or {RELAYOUT}"
            )
        else:
            raise InvalidArgument(
                f"{self.path / CLUSTER} was made for {self.shards} shard(s), not {shards}; serve it with "
                f"--shards {self.shards}, or convert it with `embedshard reshard --shards {shards}`"
            )

    def take_back(self) -> None:
        """Undo the first `use` after a failed start, unless a write got in, so that the next may have other shards."""
        if self._cluster and self.machines == 1 and not self._has_writes():
            self._storage.remove(CLUSTER)
            self._storage.sync()  # or a crash could leave it without its shards' folders
            self._storage.remove(self.cluster_id)
            self._cluster = None

    def lay_out(self, shards: int, rank: int = 0) -> list[Path]:
        """Empty folders for the shards of a new cluster, which do not count yet."""
        cluster_id, indices = secrets.token_hex(16), range(rank * shards, (rank + 1) * shards)
        for shard in indices:
            head = stored.ShardFile(
                cluster_id=cluster_id,
                shard=shard,
                store_id=secrets.token_hex(16),
                segment_bytes=SEGMENT_BYTES,
            )
            self._storage.publish(head, cluster_id, f"shard-{shard}", SHARD)
        return [self.path / cluster_id / f"shard-{shard}" for shard in indices]

    def switch_to(self, shard_paths: list[Path], rank: int = 0, machines: int = 1) -> None:
        """Make folders from `lay_out` the ones that count, in one step, and delete any others."""
        with disk.writing(self.path):
            self.path.chmod(0o700)
        cluster = stored.ClusterFile(cluster_id=shard_paths[0].parent.name, shards=len(shard_paths))
        if machines > 1:
            cluster.rank, cluster.machines = rank, machines
        self._storage.publish(cluster, CLUSTER)
        self._cluster = cluster
        self.sweep()

    def sweep(self) -> None:
        """Delete the folders of clusters that do not count, once the one that does is seen to be there."""
        self._heads()
        for name in self._storage.entries():
            if name != self.cluster_id and self._is_cluster(name):
                self._storage.remove(name)

    def _heads(self) -> list[stored.ShardFile]:
        cluster = self._cluster or stored.ClusterFile()
        return [
            self._storage.document(stored.ShardFile, cluster.cluster_id, f"shard-{shard}", SHARD)
            for shard in range(cluster.rank * cluster.shards, (cluster.rank + 1) * cluster.shards)
        ]

    def close(self) -> None:
        if self._lock >= 0:
            disk.unlock(self._lock)
            self._lock = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _role(shards: int, rank: int, machines: int) -> str:
    return f"{shards} shard(s) on " + (
        f"rank {rank} of {machines} machines" if machines > 1 else "a single machine"
    )


class ShardFolder(Storage):
    """`head` says which of its files count."""

    def __init__(self, path: str | os.PathLike[str], cluster_id: str, shard: int) -> None:
        super().__init__(path, ADVICE)
        self.document(stored.ShardFile, SHARD)  # a missing folder is better reported before it is locked
        self._locked = disk.lock(Path(self.root), _ORPHAN_PATIENCE)
        self._changing = threading.Lock()
        try:
            self.sync()  # files are about to be used and deleted on the word of a head that may not be on disk yet
            self.head = self.document(stored.ShardFile, SHARD)
            if (self.head.cluster_id, self.head.shard) != (cluster_id, shard):
                raise StorageError(
                    f"{self.shown(SHARD)} belongs to another shard or another data folder; {ADVICE}"
                )
        except BaseException:
            self.close()
            raise

    def update(self, **fields: Any) -> None:
        """Change the head, on disk too. If it raises, the old one still counts."""
        with self._changing:
            head = stored.ShardFile()
            head.CopyFrom(self.head)
            for name in fields:
                head.ClearField(name)
            head.MergeFrom(stored.ShardFile(**fields))
            path = Path(self.path(SHARD))
            with disk.writing(path):
                inode = path.stat().st_ino
            try:
                self.publish(head, SHARD)
            except Error:
                # If only the last fsync failed, either head may count, and cleaning up could delete its files.
                with fatal_on_error(self.shown(SHARD)):
                    if path.stat().st_ino != inode:
                        raise
                raise
            self.head = head

    def segment(self, number: int) -> Path:
        return Path(self.root, f"log-{number:010}")

    def close(self) -> None:
        disk.unlock(self._locked)
