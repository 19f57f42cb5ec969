from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Missing(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MISSING_INIT: _ClassVar[Missing]
    MISSING_ZEROS: _ClassVar[Missing]
    MISSING_ERROR: _ClassVar[Missing]
MISSING_INIT: Missing
MISSING_ZEROS: Missing
MISSING_ERROR: Missing

class GetClusterRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Cluster(_message.Message):
    __slots__ = ("cluster_id", "shard", "ports", "buckets", "durable", "hosts", "read_only")
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    cluster_id: str
    shard: int
    ports: _containers.RepeatedScalarFieldContainer[int]
    buckets: _containers.RepeatedScalarFieldContainer[int]
    durable: bool
    hosts: _containers.RepeatedScalarFieldContainer[str]
    read_only: bool
    def __init__(self, cluster_id: _Optional[str] = ..., shard: _Optional[int] = ..., ports: _Optional[_Iterable[int]] = ..., buckets: _Optional[_Iterable[int]] = ..., durable: bool = ..., hosts: _Optional[_Iterable[str]] = ..., read_only: bool = ...) -> None: ...

class GetIdentityRequest(_message.Message):
    __slots__ = ("asker",)
    ASKER_FIELD_NUMBER: _ClassVar[int]
    asker: Identity
    def __init__(self, asker: _Optional[_Union[Identity, _Mapping]] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("peers", "shards", "shard", "durable", "store_id", "roster", "optimizers", "history")
    PEERS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZERS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedScalarFieldContainer[str]
    shards: int
    shard: int
    durable: bool
    store_id: str
    roster: _containers.RepeatedScalarFieldContainer[str]
    optimizers: _containers.RepeatedScalarFieldContainer[str]
    history: History
    def __init__(self, peers: _Optional[_Iterable[str]] = ..., shards: _Optional[int] = ..., shard: _Optional[int] = ..., durable: bool = ..., store_id: _Optional[str] = ..., roster: _Optional[_Iterable[str]] = ..., optimizers: _Optional[_Iterable[str]] = ..., history: _Optional[_Union[History, _Mapping]] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("runs", "seen")
    class SeenEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Run
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Run, _Mapping]] = ...) -> None: ...
    RUNS_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[Run]
    seen: _containers.MessageMap[int, Run]
    def __init__(self, runs: _Optional[_Iterable[_Union[Run, _Mapping]]] = ..., seen: _Optional[_Mapping[int, Run]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("number", "id", "position")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    number: int
    id: int
    position: int
    def __init__(self, number: _Optional[int] = ..., id: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ("catalog_version",)
    CATALOG_VERSION_FIELD_NUMBER: _ClassVar[int]
    catalog_version: int
    def __init__(self, catalog_version: _Optional[int] = ...) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ("device", "device_name", "memory_used", "memory_budget", "memory_total", "rows", "steps", "store_id", "writes")
    class RowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class StepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class WritesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BUDGET_FIELD_NUMBER: _ClassVar[int]
    MEMORY_TOTAL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    device: str
    device_name: str
    memory_used: int
    memory_budget: int
    memory_total: int
    rows: _containers.ScalarMap[int, int]
    steps: _containers.ScalarMap[int, int]
    store_id: str
    writes: _containers.ScalarMap[int, int]
    def __init__(self, device: _Optional[str] = ..., device_name: _Optional[str] = ..., memory_used: _Optional[int] = ..., memory_budget: _Optional[int] = ..., memory_total: _Optional[int] = ..., rows: _Optional[_Mapping[int, int]] = ..., steps: _Optional[_Mapping[int, int]] = ..., store_id: _Optional[str] = ..., writes: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Recipe(_message.Message):
    __slots__ = ("kind", "numbers")
    class NumbersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    numbers: _containers.ScalarMap[str, float]
    def __init__(self, kind: _Optional[str] = ..., numbers: _Optional[_Mapping[str, float]] = ...) -> None: ...

class TableSpec(_message.Message):
    __slots__ = ("name", "width", "optimizer", "initializer", "rows", "seed", "dtype", "admit", "expire", "evict")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    INITIALIZER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ADMIT_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    name: str
    width: int
    optimizer: Recipe
    initializer: Recipe
    rows: int
    seed: int
    dtype: str
    admit: Recipe
    expire: Recipe
    evict: Recipe
    def __init__(self, name: _Optional[str] = ..., width: _Optional[int] = ..., optimizer: _Optional[_Union[Recipe, _Mapping]] = ..., initializer: _Optional[_Union[Recipe, _Mapping]] = ..., rows: _Optional[int] = ..., seed: _Optional[int] = ..., dtype: _Optional[str] = ..., admit: _Optional[_Union[Recipe, _Mapping]] = ..., expire: _Optional[_Union[Recipe, _Mapping]] = ..., evict: _Optional[_Union[Recipe, _Mapping]] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("id", "epoch", "spec", "first_optimizer", "words", "pending", "source", "salt", "lineage")
    ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FIRST_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    id: int
    epoch: int
    spec: TableSpec
    first_optimizer: Recipe
    words: bool
    pending: bool
    source: Source
    salt: int
    lineage: int
    def __init__(self, id: _Optional[int] = ..., epoch: _Optional[int] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ..., first_optimizer: _Optional[_Union[Recipe, _Mapping]] = ..., words: bool = ..., pending: bool = ..., source: _Optional[_Union[Source, _Mapping]] = ..., salt: _Optional[int] = ..., lineage: _Optional[int] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("job", "table_id", "step", "contents")
    JOB_FIELD_NUMBER: _ClassVar[int]
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    job: str
    table_id: int
    step: int
    contents: int
    def __init__(self, job: _Optional[str] = ..., table_id: _Optional[int] = ..., step: _Optional[int] = ..., contents: _Optional[int] = ...) -> None: ...

class Catalog(_message.Message):
    __slots__ = ("version", "tables", "last_table_id", "restoring")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    LAST_TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    RESTORING_FIELD_NUMBER: _ClassVar[int]
    version: int
    tables: _containers.RepeatedCompositeFieldContainer[Table]
    last_table_id: int
    restoring: str
    def __init__(self, version: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ..., last_table_id: _Optional[int] = ..., restoring: _Optional[str] = ...) -> None: ...

class GetCatalogRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class SetOptimizerRequest(_message.Message):
    __slots__ = ("table_id", "optimizer")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    optimizer: Recipe
    def __init__(self, table_id: _Optional[int] = ..., optimizer: _Optional[_Union[Recipe, _Mapping]] = ...) -> None: ...

class DropTableRequest(_message.Message):
    __slots__ = ("table_id",)
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    def __init__(self, table_id: _Optional[int] = ...) -> None: ...

class FinishImportRequest(_message.Message):
    __slots__ = ("table_id", "with_words")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    WITH_WORDS_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    with_words: bool
    def __init__(self, table_id: _Optional[int] = ..., with_words: bool = ...) -> None: ...

class SyncCatalogRequest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class SyncCatalogReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class JobRequest(_message.Message):
    __slots__ = ("id", "attempt", "begun", "catalog_version", "save", "restore", "part", "lease", "heard", "cancel")
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    CATALOG_VERSION_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    HEARD_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    id: str
    attempt: int
    begun: bool
    catalog_version: int
    save: SaveJob
    restore: RestoreJob
    part: bytes
    lease: float
    heard: float
    cancel: bool
    def __init__(self, id: _Optional[str] = ..., attempt: _Optional[int] = ..., begun: bool = ..., catalog_version: _Optional[int] = ..., save: _Optional[_Union[SaveJob, _Mapping]] = ..., restore: _Optional[_Union[RestoreJob, _Mapping]] = ..., part: _Optional[bytes] = ..., lease: _Optional[float] = ..., heard: _Optional[float] = ..., cancel: bool = ...) -> None: ...

class SaveJob(_message.Message):
    __slots__ = ("name", "tables", "incremental", "overwrite", "extra", "opened")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    INCREMENTAL_FIELD_NUMBER: _ClassVar[int]
    OVERWRITE_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    name: str
    tables: _containers.RepeatedScalarFieldContainer[str]
    incremental: bool
    overwrite: bool
    extra: _containers.RepeatedCompositeFieldContainer[ExtraPiece]
    opened: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., incremental: bool = ..., overwrite: bool = ..., extra: _Optional[_Iterable[_Union[ExtraPiece, _Mapping]]] = ..., opened: _Optional[_Iterable[str]] = ...) -> None: ...

class RestoreJob(_message.Message):
    __slots__ = ("name", "tables", "checkpoint_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    tables: _containers.RepeatedScalarFieldContainer[str]
    checkpoint_id: str
    def __init__(self, name: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., checkpoint_id: _Optional[str] = ...) -> None: ...

class JobState(_message.Message):
    __slots__ = ("begun", "done", "error", "result", "progress", "time", "committed", "waiting_for")
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    begun: bool
    done: bool
    error: Error
    result: bytes
    progress: int
    time: float
    committed: bool
    waiting_for: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, begun: bool = ..., done: bool = ..., error: _Optional[_Union[Error, _Mapping]] = ..., result: _Optional[bytes] = ..., progress: _Optional[int] = ..., time: _Optional[float] = ..., committed: bool = ..., waiting_for: _Optional[_Iterable[str]] = ...) -> None: ...

class ListCheckpointsRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class Checkpoints(_message.Message):
    __slots__ = ("checkpoints",)
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    checkpoints: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    def __init__(self, checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("name", "id", "created", "tables", "rows", "bytes", "base", "extra_pieces", "damage", "own_tables")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    EXTRA_PIECES_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    OWN_TABLES_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    created: str
    tables: _containers.RepeatedScalarFieldContainer[str]
    rows: int
    bytes: int
    base: str
    extra_pieces: int
    damage: str
    own_tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., created: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., rows: _Optional[int] = ..., bytes: _Optional[int] = ..., base: _Optional[str] = ..., extra_pieces: _Optional[int] = ..., damage: _Optional[str] = ..., own_tables: _Optional[_Iterable[str]] = ...) -> None: ...

class DeleteCheckpointsRequest(_message.Message):
    __slots__ = ("name", "keep_last", "opened")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEEP_LAST_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    name: str
    keep_last: int
    opened: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., keep_last: _Optional[int] = ..., opened: _Optional[_Iterable[str]] = ...) -> None: ...

class ExtraPiece(_message.Message):
    __slots__ = ("name", "id", "index", "data", "bytes", "xxh3", "overwrite")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    XXH3_FIELD_NUMBER: _ClassVar[int]
    OVERWRITE_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    index: int
    data: bytes
    bytes: int
    xxh3: str
    overwrite: bool
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., index: _Optional[int] = ..., data: _Optional[bytes] = ..., bytes: _Optional[int] = ..., xxh3: _Optional[str] = ..., overwrite: bool = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("table", "ids", "missing")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    missing: Missing
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ..., missing: _Optional[_Union[Missing, str]] = ...) -> None: ...

class LookupReply(_message.Message):
    __slots__ = ("width", "values", "double_values")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    DOUBLE_VALUES_FIELD_NUMBER: _ClassVar[int]
    width: int
    values: _containers.RepeatedScalarFieldContainer[float]
    double_values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, width: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., double_values: _Optional[_Iterable[float]] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("table", "ids", "values", "double_values", "lr", "writer", "sequence")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    DOUBLE_VALUES_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    double_values: _containers.RepeatedScalarFieldContainer[float]
    lr: float
    writer: str
    sequence: int
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ..., double_values: _Optional[_Iterable[float]] = ..., lr: _Optional[float] = ..., writer: _Optional[str] = ..., sequence: _Optional[int] = ...) -> None: ...

class PushReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ("table_id", "cursor", "catalog_version", "epoch")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    CATALOG_VERSION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    cursor: int
    catalog_version: int
    epoch: int
    def __init__(self, table_id: _Optional[int] = ..., cursor: _Optional[int] = ..., catalog_version: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class ScanReply(_message.Message):
    __slots__ = ("ids", "values", "cursor")
    IDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    ids: bytes
    values: bytes
    cursor: int
    def __init__(self, ids: _Optional[bytes] = ..., values: _Optional[bytes] = ..., cursor: _Optional[int] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("table_id", "epoch", "catalog_version")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CATALOG_VERSION_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    epoch: int
    catalog_version: int
    def __init__(self, table_id: _Optional[int] = ..., epoch: _Optional[int] = ..., catalog_version: _Optional[int] = ...) -> None: ...

class ExportReply(_message.Message):
    __slots__ = ("rows", "ids", "values")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    rows: int
    ids: bytes
    values: bytes
    def __init__(self, rows: _Optional[int] = ..., ids: _Optional[bytes] = ..., values: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("hello", "catalog_version", "confirmed", "writes", "reads", "goodbye", "awaited", "data")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    CATALOG_VERSION_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    catalog_version: int
    confirmed: int
    writes: _containers.RepeatedCompositeFieldContainer[Write]
    reads: _containers.RepeatedCompositeFieldContainer[Read]
    goodbye: bool
    awaited: int
    data: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., catalog_version: _Optional[int] = ..., confirmed: _Optional[int] = ..., writes: _Optional[_Iterable[_Union[Write, _Mapping]]] = ..., reads: _Optional[_Iterable[_Union[Read, _Mapping]]] = ..., goodbye: bool = ..., awaited: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("cluster_id", "shard", "store_id", "writer", "acknowledged", "member", "nearby", "in_doubt")
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    NEARBY_FIELD_NUMBER: _ClassVar[int]
    IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
    cluster_id: str
    shard: int
    store_id: str
    writer: str
    acknowledged: int
    member: Member
    nearby: bool
    in_doubt: SequenceRange
    def __init__(self, cluster_id: _Optional[str] = ..., shard: _Optional[int] = ..., store_id: _Optional[str] = ..., writer: _Optional[str] = ..., acknowledged: _Optional[int] = ..., member: _Optional[_Union[Member, _Mapping]] = ..., nearby: bool = ..., in_doubt: _Optional[_Union[SequenceRange, _Mapping]] = ...) -> None: ...

class SequenceRange(_message.Message):
    __slots__ = ("after", "through")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    after: int
    through: int
    def __init__(self, after: _Optional[int] = ..., through: _Optional[int] = ...) -> None: ...

class Door(_message.Message):
    __slots__ = ("name", "key")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    key: bytes
    def __init__(self, name: _Optional[bytes] = ..., key: _Optional[bytes] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("segment", "ids", "rows", "size")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    segment: int
    ids: int
    rows: int
    size: int
    def __init__(self, segment: _Optional[int] = ..., ids: _Optional[int] = ..., rows: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("group", "rank", "size", "sum", "staleness", "id", "patience")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    group: str
    rank: int
    size: int
    sum: bool
    staleness: int
    id: str
    patience: float
    def __init__(self, group: _Optional[str] = ..., rank: _Optional[int] = ..., size: _Optional[int] = ..., sum: bool = ..., staleness: _Optional[int] = ..., id: _Optional[str] = ..., patience: _Optional[float] = ...) -> None: ...

class GroupStepRequest(_message.Message):
    __slots__ = ("member", "at_least", "proposed")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    AT_LEAST_FIELD_NUMBER: _ClassVar[int]
    PROPOSED_FIELD_NUMBER: _ClassVar[int]
    member: Member
    at_least: int
    proposed: int
    def __init__(self, member: _Optional[_Union[Member, _Mapping]] = ..., at_least: _Optional[int] = ..., proposed: _Optional[int] = ...) -> None: ...

class GroupStepReply(_message.Message):
    __slots__ = ("step", "agreed", "tables")
    STEP_FIELD_NUMBER: _ClassVar[int]
    AGREED_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    step: int
    agreed: int
    tables: _containers.RepeatedCompositeFieldContainer[SteppedTable]
    def __init__(self, step: _Optional[int] = ..., agreed: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[SteppedTable, _Mapping]]] = ...) -> None: ...

class SteppedTable(_message.Message):
    __slots__ = ("reference", "step")
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    reference: bytes
    step: int
    def __init__(self, reference: _Optional[bytes] = ..., step: _Optional[int] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("step", "missing", "absent")
    STEP_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    step: int
    missing: _containers.RepeatedScalarFieldContainer[int]
    absent: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, step: _Optional[int] = ..., missing: _Optional[_Iterable[int]] = ..., absent: _Optional[_Iterable[int]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("tables", "counts", "rates", "size", "bfloat16", "since")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    RATES_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    BFLOAT16_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    tables: bytes
    counts: bytes
    rates: bytes
    size: int
    bfloat16: bool
    since: bytes
    def __init__(self, tables: _Optional[bytes] = ..., counts: _Optional[bytes] = ..., rates: _Optional[bytes] = ..., size: _Optional[int] = ..., bfloat16: bool = ..., since: _Optional[bytes] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("sequence", "kind", "end", "block", "declared_bytes", "place")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PUSH: _ClassVar[Write.Kind]
        ASSIGN: _ClassVar[Write.Kind]
        DELETE: _ClassVar[Write.Kind]
    PUSH: Write.Kind
    ASSIGN: Write.Kind
    DELETE: Write.Kind
    class End(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COMMIT: _ClassVar[Write.End]
        MORE: _ClassVar[Write.End]
        ABORT: _ClassVar[Write.End]
    COMMIT: Write.End
    MORE: Write.End
    ABORT: Write.End
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    DECLARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    kind: Write.Kind
    end: Write.End
    block: Block
    declared_bytes: int
    place: Place
    def __init__(self, sequence: _Optional[int] = ..., kind: _Optional[_Union[Write.Kind, str]] = ..., end: _Optional[_Union[Write.End, str]] = ..., block: _Optional[_Union[Block, _Mapping]] = ..., declared_bytes: _Optional[int] = ..., place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ("ticket", "kind", "missing", "block", "place")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ROWS: _ClassVar[Read.Kind]
        CONTAINS: _ClassVar[Read.Kind]
        CHANGES: _ClassVar[Read.Kind]
    ROWS: Read.Kind
    CONTAINS: Read.Kind
    CHANGES: Read.Kind
    TICKET_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    kind: Read.Kind
    missing: Missing
    block: Block
    place: Place
    def __init__(self, ticket: _Optional[int] = ..., kind: _Optional[_Union[Read.Kind, str]] = ..., missing: _Optional[_Union[Missing, str]] = ..., block: _Optional[_Union[Block, _Mapping]] = ..., place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("store_id", "acknowledged", "refusals", "results", "answered", "waiting", "door", "data")
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    DOOR_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    store_id: str
    acknowledged: int
    refusals: _containers.RepeatedCompositeFieldContainer[Refusal]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    answered: int
    waiting: Waiting
    door: Door
    data: bytes
    def __init__(self, store_id: _Optional[str] = ..., acknowledged: _Optional[int] = ..., refusals: _Optional[_Iterable[_Union[Refusal, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., answered: _Optional[int] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., door: _Optional[_Union[Door, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("sequence", "error")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    error: Error
    def __init__(self, sequence: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("ticket", "size", "error", "placed")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PLACED_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    size: int
    error: Error
    placed: bool
    def __init__(self, ticket: _Optional[int] = ..., size: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., placed: bool = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
