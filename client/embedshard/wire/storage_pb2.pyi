from . import embedshard_pb2 as _embedshard_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class File(_message.Message):
    __slots__ = ("path", "bytes", "xxh3", "tables", "step_shifts", "time_shift")
    class StepShiftsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    PATH_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    XXH3_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    STEP_SHIFTS_FIELD_NUMBER: _ClassVar[int]
    TIME_SHIFT_FIELD_NUMBER: _ClassVar[int]
    path: str
    bytes: int
    xxh3: str
    tables: _containers.RepeatedScalarFieldContainer[int]
    step_shifts: _containers.ScalarMap[int, int]
    time_shift: int
    def __init__(self, path: _Optional[str] = ..., bytes: _Optional[int] = ..., xxh3: _Optional[str] = ..., tables: _Optional[_Iterable[int]] = ..., step_shifts: _Optional[_Mapping[int, int]] = ..., time_shift: _Optional[int] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("store_id", "cut", "files", "steps", "rows", "time", "writes")
    class StepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class RowsEntry(_message.Message):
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
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    store_id: str
    cut: int
    files: _containers.RepeatedCompositeFieldContainer[File]
    steps: _containers.ScalarMap[int, int]
    rows: _containers.ScalarMap[int, int]
    time: int
    writes: _containers.ScalarMap[int, int]
    def __init__(self, store_id: _Optional[str] = ..., cut: _Optional[int] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., steps: _Optional[_Mapping[int, int]] = ..., rows: _Optional[_Mapping[int, int]] = ..., time: _Optional[int] = ..., writes: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("name", "id", "created", "tables", "parts", "extra", "base_name", "base_id", "based_tables", "own_tables", "sequence")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    BASE_NAME_FIELD_NUMBER: _ClassVar[int]
    BASE_ID_FIELD_NUMBER: _ClassVar[int]
    BASED_TABLES_FIELD_NUMBER: _ClassVar[int]
    OWN_TABLES_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    created: str
    tables: _containers.RepeatedCompositeFieldContainer[_embedshard_pb2.Table]
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    extra: _containers.RepeatedCompositeFieldContainer[File]
    base_name: str
    base_id: str
    based_tables: _containers.RepeatedScalarFieldContainer[int]
    own_tables: _containers.RepeatedScalarFieldContainer[str]
    sequence: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., created: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[_embedshard_pb2.Table, _Mapping]]] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., extra: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., base_name: _Optional[str] = ..., base_id: _Optional[str] = ..., based_tables: _Optional[_Iterable[int]] = ..., own_tables: _Optional[_Iterable[str]] = ..., sequence: _Optional[int] = ...) -> None: ...

class ClusterFile(_message.Message):
    __slots__ = ("cluster_id", "shards", "machines", "rank")
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    MACHINES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    cluster_id: str
    shards: int
    machines: int
    rank: int
    def __init__(self, cluster_id: _Optional[str] = ..., shards: _Optional[int] = ..., machines: _Optional[int] = ..., rank: _Optional[int] = ...) -> None: ...

class ShardFile(_message.Message):
    __slots__ = ("cluster_id", "shard", "store_id", "snapshot", "end_segment", "segment_bytes", "durable", "roster", "history")
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    END_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    cluster_id: str
    shard: int
    store_id: str
    snapshot: str
    end_segment: int
    segment_bytes: int
    durable: int
    roster: _containers.RepeatedScalarFieldContainer[str]
    history: _embedshard_pb2.History
    def __init__(self, cluster_id: _Optional[str] = ..., shard: _Optional[int] = ..., store_id: _Optional[str] = ..., snapshot: _Optional[str] = ..., end_segment: _Optional[int] = ..., segment_bytes: _Optional[int] = ..., durable: _Optional[int] = ..., roster: _Optional[_Iterable[str]] = ..., history: _Optional[_Union[_embedshard_pb2.History, _Mapping]] = ...) -> None: ...

class Saves(_message.Message):
    __slots__ = ("saves",)
    SAVES_FIELD_NUMBER: _ClassVar[int]
    saves: _containers.RepeatedCompositeFieldContainer[Save]
    def __init__(self, saves: _Optional[_Iterable[_Union[Save, _Mapping]]] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("name", "id", "started", "finished")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    started: int
    finished: bool
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., started: _Optional[int] = ..., finished: bool = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("catalog", "part", "writers", "position", "previous", "name", "forgotten")
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    catalog: _embedshard_pb2.Catalog
    part: Part
    writers: _containers.RepeatedCompositeFieldContainer[WriterState]
    position: int
    previous: int
    name: str
    forgotten: bytes
    def __init__(self, catalog: _Optional[_Union[_embedshard_pb2.Catalog, _Mapping]] = ..., part: _Optional[_Union[Part, _Mapping]] = ..., writers: _Optional[_Iterable[_Union[WriterState, _Mapping]]] = ..., position: _Optional[int] = ..., previous: _Optional[int] = ..., name: _Optional[str] = ..., forgotten: _Optional[bytes] = ...) -> None: ...

class WriterState(_message.Message):
    __slots__ = ("writer", "sequence", "refusals", "tables")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    writer: str
    sequence: int
    refusals: _containers.RepeatedCompositeFieldContainer[_embedshard_pb2.Refusal]
    tables: _containers.RepeatedCompositeFieldContainer[_embedshard_pb2.SteppedTable]
    def __init__(self, writer: _Optional[str] = ..., sequence: _Optional[int] = ..., refusals: _Optional[_Iterable[_Union[_embedshard_pb2.Refusal, _Mapping]]] = ..., tables: _Optional[_Iterable[_Union[_embedshard_pb2.SteppedTable, _Mapping]]] = ...) -> None: ...

class LogRecord(_message.Message):
    __slots__ = ("time", "write", "catalog", "goodbye", "cut")
    TIME_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    time: int
    write: LoggedWrite
    catalog: CatalogChange
    goodbye: str
    cut: int
    def __init__(self, time: _Optional[int] = ..., write: _Optional[_Union[LoggedWrite, _Mapping]] = ..., catalog: _Optional[_Union[CatalogChange, _Mapping]] = ..., goodbye: _Optional[str] = ..., cut: _Optional[int] = ...) -> None: ...

class LoggedWrite(_message.Message):
    __slots__ = ("writer", "sequence", "confirmed", "kind", "blocks", "refusal")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    writer: str
    sequence: int
    confirmed: int
    kind: _embedshard_pb2.Write.Kind
    blocks: _containers.RepeatedCompositeFieldContainer[_embedshard_pb2.Block]
    refusal: _embedshard_pb2.Error
    def __init__(self, writer: _Optional[str] = ..., sequence: _Optional[int] = ..., confirmed: _Optional[int] = ..., kind: _Optional[_Union[_embedshard_pb2.Write.Kind, str]] = ..., blocks: _Optional[_Iterable[_Union[_embedshard_pb2.Block, _Mapping]]] = ..., refusal: _Optional[_Union[_embedshard_pb2.Error, _Mapping]] = ...) -> None: ...

class CatalogChange(_message.Message):
    __slots__ = ("changed", "dropped")
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    changed: _embedshard_pb2.Catalog
    dropped: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, changed: _Optional[_Union[_embedshard_pb2.Catalog, _Mapping]] = ..., dropped: _Optional[_Iterable[int]] = ...) -> None: ...

class PartJob(_message.Message):
    __slots__ = ("save", "stage", "job")
    SAVE_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    save: SavePart
    stage: StagePart
    job: str
    def __init__(self, save: _Optional[_Union[SavePart, _Mapping]] = ..., stage: _Optional[_Union[StagePart, _Mapping]] = ..., job: _Optional[str] = ...) -> None: ...

class SavePart(_message.Message):
    __slots__ = ("name", "since", "probed")
    class SinceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    PROBED_FIELD_NUMBER: _ClassVar[int]
    name: str
    since: _containers.ScalarMap[int, int]
    probed: bool
    def __init__(self, name: _Optional[str] = ..., since: _Optional[_Mapping[int, int]] = ..., probed: bool = ...) -> None: ...

class StagePart(_message.Message):
    __slots__ = ("tables", "layers", "store_id", "relative_times", "unwritten", "counted")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_TIMES_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[_embedshard_pb2.Table]
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    store_id: str
    relative_times: bool
    unwritten: _containers.RepeatedScalarFieldContainer[int]
    counted: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tables: _Optional[_Iterable[_Union[_embedshard_pb2.Table, _Mapping]]] = ..., layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ..., store_id: _Optional[str] = ..., relative_times: bool = ..., unwritten: _Optional[_Iterable[int]] = ..., counted: _Optional[_Iterable[int]] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("name", "files", "rows")
    class RowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    name: str
    files: _containers.RepeatedCompositeFieldContainer[File]
    rows: _containers.ScalarMap[int, int]
    def __init__(self, name: _Optional[str] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., rows: _Optional[_Mapping[int, int]] = ...) -> None: ...
