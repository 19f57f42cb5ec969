"""The lock that servers hold while they add a manifest to a shared place, or remove one from it."""

import os
import random
import secrets
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embedshard.errors import StorageError, Unavailable
from embedshard.wire.endpoint import deadline
from embedshard_server.durability import disk
from embedshard_server.durability.storage import Storage

LOCK = ".lock"  # which is not a checkpoint name
LEASE_SECONDS = 30.0

_WAIT_SECONDS = 45.0  # longer than a dead server's lease


class FileLock:
    """For a local folder. The kernel releases it when its process ends."""

    def __init__(self, place: Storage) -> None:
        self._place = place

    @contextmanager
    def held(self) -> Iterator[None]:
        path = Path(self._place.path(LOCK))
        disk.make_folder(path.parent)
        with disk.writing(path):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            with suppress(OSError):  # whoever may save here needs the file, but only its owner can say so
                writers = path.parent.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
                os.fchmod(descriptor, 0o600 | writers | writers << 1)
            for _ in _attempts(self._place):
                if disk.try_lock(descriptor, path.parent, "serve with another --checkpoint-dir"):
                    break
            yield
        finally:
            disk.unlock(descriptor)

    def check(self) -> None:
        """A file lock cannot be lost."""


class LeaseLock:
    """For an object store, whose listings must show all finished writes, as those of S3 do.

    A server writes a claim and then lists the claims. It has the lock if its own is the only one, and otherwise
    withdraws it. The holder keeps rewriting its claim, and the others delete a claim that they have seen unchanged
    for a whole lease. Each server measures that with its own monotonic clock, so no time of day matters.
    """

    def __init__(self, place: Storage) -> None:
        self._place = place
        self._seen: dict[tuple[str, bytes], float] = {}  # since when each other claim has had these contents
        self._renewed = 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        claim, released = secrets.token_hex(16), threading.Event()
        try:
            for _ in _attempts(self._place):
                if self._acquire(claim):
                    break
            renewer = threading.Thread(target=self._renew, args=(claim, released), daemon=True)
            renewer.start()
            try:
                yield
            finally:
                released.set()
                renewer.join()
        finally:
            with suppress(StorageError):  # then its lease runs out
                self._place.remove(LOCK, claim)

    def check(self) -> None:
        """Call this before each change. Half of the lease is left for the change to arrive."""
        if self._has_lapsed():
            raise Unavailable(
                f"the server could not renew its lock on {self._place.shown()} for {LEASE_SECONDS / 2:g} s; try again"
            )

    def _has_lapsed(self) -> bool:
        return time.monotonic() - self._renewed > LEASE_SECONDS / 2

    def _acquire(self, claim: str) -> bool:
        started = time.monotonic()
        self._place.write(LOCK, claim, b"0")
        others = [other for other in self._place.entries(LOCK) if other != claim]
        if others:
            self._place.remove(LOCK, claim)
            self._remove_expired(others)
        else:
            self._renewed = started
        return not others

    def _remove_expired(self, claims: list[str]) -> None:
        place, seen = self._place, {}
        for claim in claims:
            asked = time.monotonic()
            with place.trying("read", LOCK, claim), suppress(FileNotFoundError):
                key = claim, place.fs.cat_file(place.path(LOCK, claim))
                seen[key] = self._seen.get(key, time.monotonic())
                if asked - seen[key] > LEASE_SECONDS:
                    place.remove(LOCK, claim)
        self._seen = seen

    def _renew(self, claim: str, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / 10):
            started = time.monotonic()
            with suppress(StorageError):
                self._place.write(LOCK, claim, secrets.token_bytes(8))
                if self._has_lapsed():  # another server may have had the lock meanwhile
                    return
                self._renewed = started


def _attempts(place: Storage) -> Iterator[None]:
    """Yield after pauses that grow at random, and raise when this wait, or the caller's, has lasted too long."""
    end, longest = min(time.monotonic() + _WAIT_SECONDS, deadline.get()), 0.02
    yield
    while time.monotonic() + longest < end:
        time.sleep(random.uniform(0, longest))
        longest = min(2 * longest, 1.0)
        yield
    raise Unavailable(
        f"another server holds {place.shown(LOCK)} while it finishes or deletes a checkpoint; try again, and "
        "restart that server if it is frozen"
    )
