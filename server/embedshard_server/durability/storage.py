"""A place that is also written to."""

import fcntl
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from google.protobuf.message import Message
from xxhash import xxh3_64_hexdigest

from embedshard.checkpoints.documents import encode_document
from embedshard.checkpoints.place import Fetch, Place
from embedshard.errors import StorageError
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import disk, tmpfs
from embedshard_server.durability.buffers import Buffers

_FOLDER_ATTEMPTS = 5


class Storage(Place):
    def fetcher(self) -> Fetch:
        return partial(_read_direct, Buffers()) if self.local else super().fetcher()

    def write(self, folder: str, path: str, data: bytes | memoryview, xxh3: str = "") -> stored.File:
        """Write a file for a manifest in `folder` to list. It is safe once `sync` has been called for its folder."""
        file = stored.File(path=path, bytes=len(data), xxh3=xxh3 or xxh3_64_hexdigest(data))
        with self.trying("write", folder, path):
            if self.local:
                target = Path(self.path(folder, path))
                with tmpfs.room_for(target, len(data)):
                    _write_with_folders(target, data)
            else:
                self.fs.pipe_file(self.path(folder, path), bytes(data))
        return file

    def sync(self, *parts: str) -> None:
        if self.local and self.exists(*parts):
            with disk.writing(folder := Path(self.path(*parts))):
                disk.sync_path(folder)

    def publish(self, message: Message, *parts: str) -> None:
        """Write a document in one step."""
        with self.trying("write", *parts):
            if self.local:
                target = Path(self.path(*parts))
                disk.make_folder(target.parent)
                disk.replace_file(target, encode_document(message))
            else:
                self.fs.pipe_file(self.path(*parts), encode_document(message))

    def remove(self, *parts: str) -> None:
        """A file or a whole folder, if it is there."""
        path = self.path(*parts)
        with self.trying("delete", *parts):
            if self.local and os.path.isdir(path):
                shutil.rmtree(path)
            elif self.local:
                Path(path).unlink(missing_ok=True)
            else:  # not `rm`, which takes patterns
                for file in self.fs.find(path):
                    self.fs.rm_file(file)


def _write_with_folders(target: Path, data: bytes | memoryview) -> None:
    """Another server's deletion removes empty folders, and may take one that was only just made for this file."""
    for remaining in reversed(range(_FOLDER_ATTEMPTS)):
        try:
            disk.make_folder(target.parent)
            return disk.write_file(target, data)
        except StorageError as error:
            if not remaining or not isinstance(error.__context__, FileNotFoundError):
                raise


def _read_direct(buffers: Buffers, path: str, size: int) -> memoryview:
    """Past the page cache, if the file system allows: filling it with what is read once costs most of the time."""
    buffer, filled = buffers.take(size), 0
    with open(path, "rb", buffering=0) as file:
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        while filled < size and (count := file.readinto(buffer[filled : size + -size % disk.PAGE])):
            filled += count
    return buffer[:filled]
