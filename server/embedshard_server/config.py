"""What one shard process is told when it starts."""

from dataclasses import dataclass, field
from numbers import Integral

DATA_DIR = "embedshard-data"
CHECKPOINT_DIR = "embedshard-checkpoints"
MAX_SHARDS = 64  # each is a process on this machine


def check_shard_count(shards: object) -> None:
    if not (isinstance(shards, Integral) and 1 <= int(shards) <= MAX_SHARDS):
        from embedshard.errors import InvalidArgument  # here, or `health` would load the client's compiler

        raise InvalidArgument(f"cannot start {shards!r} shards; choose a whole number from 1 to {MAX_SHARDS}")


@dataclass(frozen=True)
class ShardConfig:
    cluster_id: str  # with several machines only this one's; `Roster` has the one that clients see
    index: int
    shards: int  # on all machines
    host: str = "127.0.0.1"
    port: int = 0  # 0 takes any free port
    device: str = "cpu"  # or "cuda:N"
    shards_on_device: int = 1  # how many shards share the device's memory
    memory_budget: int | None = None  # bytes of the device's memory for this shard; None takes a fair share
    memory_of_others: int = 0  # bytes of the host's memory that other programs held when the server started
    optimizer_modules: tuple[str, ...] = ()  # importable names or paths of Python files
    data_dir: str | None = None  # this shard's own folder in the data folder; None keeps its state in memory
    checkpoint_dir: str = CHECKPOINT_DIR  # a folder or an fsspec URL
    log_limit: int | None = None  # bytes of log that bring on a snapshot; None follows the tables' size
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    tls_cert: str | None = None  # these three are paths
    tls_key: str | None = None
    tls_ca: str | None = None
    require_client_cert: bool = False
    peers: tuple[str, ...] = ()  # with several machines, the HOST:PORT of each one's first shard
    metrics_port: int | None = None  # as `serve` was told
    log_format: str | None = None  # "text" or "json"; None shows only warnings and errors

    @property
    def checks_unix_user(self) -> bool:
        """Whether only the server's own user and root get in, because nothing else proves who a caller is."""
        return not self.token and not self.require_client_cert

    @property
    def neighbours(self) -> range:
        """The shards on this machine, this one included."""
        count = self.shards // (len(self.peers) or 1)
        first = self.index - self.index % count
        return range(first, first + count)
