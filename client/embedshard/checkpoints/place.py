"""Read checkpoints, or a shard's own files, from a local folder or an fsspec URL."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import fsspec
from xxhash import xxh3_64_hexdigest

from embedshard.checkpoints.calls import is_checkpoint_name
from embedshard.checkpoints.documents import Document, decode_document
from embedshard.checkpoints.soundness import is_sound_manifest
from embedshard.errors import Error, InvalidArgument, NotFound, StorageError
from embedshard.wire import storage_pb2 as stored

MANIFEST = "manifest.json"

# A password, which may hold slashes, and a query, which may hold a signature.
_SECRETS = re.compile(r"://[^/:@]*:(.+)@|://[^?]*\?(.+)")

# Gives the contents of the file at a path, which has this size.
Fetch = Callable[[str, int], bytes | memoryview]
Chain = list[tuple[stored.Manifest, set[int]]]


class Place:
    """Paths are relative to it. `advice` tells the user what to do about a damaged file here."""

    def __init__(self, location: str | os.PathLike[str], advice: str = "use another checkpoint") -> None:
        location = os.fspath(location)
        self.local = "://" not in location or location.startswith("file://")
        self.advice = advice
        self._secrets = [] if self.local else [s for found in _SECRETS.findall(location) for s in found if s]
        try:
            if self.local:
                self.fs: Any = fsspec.filesystem("file")
                self.root = self.location = os.path.abspath(
                    os.path.expanduser(location.removeprefix("file://"))
                )
            else:
                self.fs, self.root = fsspec.url_to_fs(location, use_listings_cache=False)
                self.location = location.rstrip("/")
        except (ImportError, ValueError) as error:
            remedy = "; pip install 'embedshard[s3]'" if isinstance(error, ImportError) else ""
            raise InvalidArgument(
                self._masked(f"cannot use {location}: {error}{remedy if location.startswith('s3') else ''}")
            ) from None

    def path(self, *parts: str) -> str:
        """As `fs` takes it."""
        return posixpath.join(self.root, *parts)

    def shown(self, *parts: str) -> str:
        return posixpath.join(self._masked(self.location), *parts)

    def _masked(self, text: str) -> str:
        """Errors go to clients and into logs."""
        for secret in self._secrets:
            for piece in (secret, *(part for part in secret.split("/") if len(part) > 2)):
                text = text.replace(piece, "***")
        return text

    @contextmanager
    def trying(self, verb: str, *parts: str) -> Iterator[None]:
        """Name the file in whatever a file system raises; remote ones have errors of their own."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and verb == "read":
                raise StorageError(f"{self.shown(*parts)} is missing; {self.advice}") from None
            raise StorageError(f"cannot {verb} {self.shown(*parts)}: {self._masked(str(error))}") from None

    def exists(self, *parts: str) -> bool:
        with self.trying("look for", *parts):
            try:
                self.fs.info(self.path(*parts))  # `fs.exists` takes any failure for a no
            except (FileNotFoundError, NotADirectoryError):
                return False
            return True

    def entries(self, *parts: str) -> list[str]:
        """The names in a folder, if it is there."""
        with self.trying("list", *parts):
            try:
                return sorted(
                    posixpath.basename(path.rstrip("/")) for path in self.fs.ls(self.path(*parts), False)
                )
            except FileNotFoundError:
                return []

    def document(self, kind: type[Document], *parts: str) -> Document:
        with self.trying("read", *parts):
            return decode_document(kind, self.fs.cat_file(self.path(*parts)), self.shown(*parts), self.advice)

    def fetcher(self) -> Fetch:
        """For a run of reads."""
        return lambda path, _size: self.fs.cat_file(path)

    def read(self, folder: str, file: stored.File, fetch: Fetch | None = None) -> bytes | memoryview:
        """A file that a manifest in `folder` lists, once it is found to be just that file."""
        if file.path.startswith("/") or ".." in re.split(r"[/\\]", file.path):
            raise StorageError(f"{self.shown(folder, file.path)} lies outside its checkpoint; {self.advice}")
        with self.trying("read", folder, file.path):
            path = self.path(folder, file.path)
            self._check_size(folder, file, self.fs.size(path))
            raw = (fetch or self.fetcher())(path, file.bytes)
        if xxh3_64_hexdigest(raw) != file.xxh3:
            raise self.altered(folder, file)
        return raw

    def altered(self, folder: str, file: stored.File) -> StorageError:
        shown = self.shown(folder, file.path)
        return StorageError(
            f"{shown} was altered, or is from another save: its checksum is wrong; {self.advice}"
        )

    def check_sizes(self, folder: str, files: Iterable[stored.File]) -> None:
        """Find a missing or short file at once, without reading any."""
        with self.trying("list", folder):
            found = self.fs.find(self.path(folder), detail=True)
        for file in files:
            with self.trying("read", folder, file.path):
                path = self.path(folder, file.path)
                listed = found.get(path, {}).get("size") == file.bytes  # a listing does not follow links
                self._check_size(folder, file, file.bytes if listed else self.fs.size(path))

    def _check_size(self, folder: str, file: stored.File, size: int) -> None:
        if size != file.bytes:
            shown = self.shown(folder, file.path)
            raise StorageError(f"{shown} has {size} bytes, but was saved with {file.bytes}; {self.advice}")

    def checkpoint_names(self) -> list[str]:
        """A folder without a manifest is a save that never finished."""
        return [name for name in self.entries() if is_checkpoint_name(name) and self.exists(name, MANIFEST)]

    def require(self, name: str) -> None:
        if not self.exists(name, MANIFEST):
            names = ", ".join(self.checkpoint_names()[-20:]) or "none"
            raise NotFound(
                f"there is no checkpoint {name!r}: {self.shown(name, MANIFEST)} is missing; there are: {names}"
            )

    def manifest(self, name: str) -> stored.Manifest:
        """Its name is its folder's, which may have been renamed."""
        self.require(name)
        try:
            manifest = self.document(stored.Manifest, name, MANIFEST)
        except StorageError:
            self.require(name)  # one that another server has just deleted is not damaged
            raise
        manifest.name = name
        if not is_sound_manifest(manifest):
            raise StorageError(f"{self.shown(name, MANIFEST)} is not a checkpoint's manifest; {self.advice}")
        return manifest

    def whole_chain(self, manifest: stored.Manifest, table_ids: set[int]) -> Chain:
        """The checkpoint and then its bases, each with those of the tables that it has rows for.

        Raises for a gap, and for a missing or short file of those tables.
        """
        chain = [(manifest, table_ids)]
        while table_ids := table_ids & set(manifest.based_tables):
            name, needs = manifest.base_name, f"checkpoint {manifest.name!r} is incremental, and its base"
            if not is_checkpoint_name(name) or not self.exists(name, MANIFEST):
                raise StorageError(
                    f"{needs} {self.shown(name, MANIFEST)} is missing; put it back, or {self.advice}"
                )
            wanted, manifest = manifest.base_id, self.manifest(name)
            if manifest.id != wanted or any(manifest.id == later.id for later, _ in chain):
                raise StorageError(
                    f"{needs} {self.shown(name, MANIFEST)} is from another save; {self.advice}"
                )
            chain.append((manifest, table_ids))
        for manifest, table_ids in chain:
            files = (file for part in manifest.parts for file in part.files)
            self.check_sizes(manifest.name, (file for file in files if table_ids.intersection(file.tables)))
        return chain
