"""A checkpoint's manifest, read in each way: listed, opened and restored. Its checksum is put right first."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import embedshard as es
from embedshard.checkpoints.calls import CheckpointInfo
from embedshard.checkpoints.documents import _checksum, decode_document, encode_document
from embedshard.checkpoints.place import MANIFEST
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability.checkpoint_folder import CheckpointFolder
from embedshard_server.durability.storage import Storage
from embedshard_server.rpc.catalog import Catalog
from embedshard_server.rpc.restore_plan import stage_part, tables_to_restore
from tests.fuzz.mutations import mutate_message
from tests.fuzz.target import Target, empty_shard

SAVED = Path(__file__).parents[1] / "fixtures" / "format-1" / "checkpoints"
NAME = "incremental"


class Manifest(Target):
    """The input is the manifest of an incremental checkpoint, which has its base's files too."""

    def __init__(self, folder):
        self._root = shutil.copytree(SAVED, folder / "checkpoints")
        shutil.copytree(SAVED / "base", self._root / NAME, dirs_exist_ok=True)
        self._place, self._scratch = CheckpointFolder(self._root), _Unsynced(folder / "scratch")
        self.seeds = [_repaired(path.read_bytes()) for path in sorted(SAVED.glob(f"*/{MANIFEST}"))]

    def mutate(self, data, random):
        with suppress(es.Error):
            manifest = decode_document(stored.Manifest, _repaired(data), "", "")
            mutate_message(manifest, random)
            return _repaired(encode_document(manifest))
        return data

    def feed(self, data):
        (self._root / NAME / MANIFEST).write_bytes(_repaired(data))
        repr(CheckpointInfo.of(self._place.listed(NAME)[0]))
        with suppress(es.Error):
            self._open()
        self._restore()

    def _open(self):
        checkpoint = es.open_checkpoint(self._root / NAME)
        for name in checkpoint.tables():
            with suppress(es.Error):
                table = checkpoint.table(name)
                pages = list(table.scan())
                assert len(table) == sum(len(ids) for ids, _ in pages)
                for ids, rows in pages[:1]:
                    assert table.lookup(ids).tobytes() == rows.tobytes()
        return checkpoint.extra

    def _restore(self):
        """As a server of one shard does. A fault after the commit ends the shard, and so is a finding."""
        manifest = self._place.manifest(NAME)
        tables = tables_to_restore(manifest, [], "job")
        chain = self._place.whole_chain(manifest, {table.source.table_id for table in tables})
        with empty_shard(self._scratch) as state:
            numbered = Catalog(state, []).numbered(tables)
            state.install(pb.Catalog(version=1, restoring="job"))
            state.stage("job", stage_part(tables, chain, 0, 1), self._place)
            state.install(pb.Catalog(version=2, tables=numbered))
            names = [(table.spec.name, table.words) for table in tables]
            assert len(set(names)) == len(names)


class _Unsynced(Storage):
    """Waiting for the disk would take most of the time."""

    def __init__(self, path):
        super().__init__(f"memory://{path}")


def _repaired(data):
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(data), dict):
            fields.pop("xxh3", None)
            return json.dumps({**fields, "xxh3": _checksum(fields)}, separators=(",", ":")).encode()
    return data
