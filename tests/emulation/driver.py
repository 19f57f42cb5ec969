"""A stand-in for `Driver` that takes every liberty a card may take, and refuses what a card refuses."""

import ctypes
import threading
import weakref
from collections import Counter
from functools import wraps
from typing import NamedTuple

import numpy as np

from embedshard.errors import Full
from embedshard_server.devices.base import DeviceFault
from tests.emulation import memory
from tests.emulation.compiler import HostKernel
from tests.emulation.streams import Event, Stream

_POOL_UNIT = 512  # CuPy's pool rounds sizes up to this

_thread = threading.local()  # `card` is the name of the current one


def _call(method):
    """One call at a time, counted, on a thread that has entered the card; and none at all after a fault."""
    name = method.__name__

    @wraps(method)
    def call(self, *arguments):
        with self._lock:
            self.calls[name] += 1
            if error := self.planned.pop((name, self.calls[name]), None):
                raise self._full() if error is Full else self._fail("an injected fault")
            if self.fault:
                raise self._fail(self.fault)
            entered = name == "enter" or getattr(_thread, "card", None) == self.name
            self._require(entered, f"{name} on a thread where the card is not current")
            return method(self, *arguments)

    return call


class Copy(NamedTuple):
    """A real driver copies host memory that is not `pinned` once more, with the CPU."""

    upload: bool
    host: int
    size: int
    pinned: bool


class Allocation:
    def __init__(self, ptr):
        self.ptr = ptr


class EmulatedDriver:
    """`calls` counts calls by name, `done` the launches that have run so far, and `copies` lists every copy."""

    def __init__(self, index=0, *, memory=2**30, page=2**21, may_register=True):
        self.name, self.model, self.memory, self.page = f"cuda:{index}", "emulated GPU", memory, page
        self.calls, self.done, self.fault = Counter(), 0, None
        self.planned = {}  # the injected errors that are still to come
        self.may_register, self.copies = may_register, []
        self.taken = 0  # by other programs
        # Sizes, by address.
        self.reserved, self.mapped, self.pooled, self.page_locked, self.registered = {}, {}, {}, {}, {}
        self._files = {}  # what was mapped at each registered address
        self._copying = Counter()  # queued copies, by host address
        self._idle = []  # the addresses in the pool that are not handed out
        self._hosts = []
        self._lock = threading.RLock()
        weakref.finalize(self, _revoke_all, self.mapped, self.pooled).atexit = False
        self.enter()

    def inject(self, name, error, nth=1):
        """Make the `nth` call of a method from now raise `Full`, or a `DeviceFault` that is there to stay."""
        self.planned[name, self.calls[name] + nth] = error

    def peek(self, address, size):
        """The card's bytes as they are now, whatever is still queued."""
        return np.frombuffer(ctypes.string_at(address, size), np.uint8)

    def _full(self):
        return Full(f"the shard is full: {self.name} is out of memory")

    def _fail(self, reason):
        self.fault = self.fault or reason
        return DeviceFault(f"{self.name} failed: {self.fault}")

    def _require(self, condition, reason):
        if not condition:
            raise self._fail(reason)

    def _free(self):
        return self.memory - self.taken - sum(self.mapped.values()) - sum(self.pooled.values())

    @_call
    def enter(self):
        _thread.card = self.name

    @_call
    def free_memory(self):
        return self._free()

    # Memory

    @_call
    def pinned(self, size):
        address = memory.addresses(size)
        memory.fill(address, size)
        host = (ctypes.c_char * size).from_address(address)
        weakref.finalize(host, memory.revoke, address, size).atexit = False
        self._hosts.append(host)
        self.page_locked[address] = size
        return np.frombuffer(host, np.uint8)

    @_call
    def register(self, address, size):
        self._require(memory.file_at(address, size), "the memory to register is not a writable mapping")
        self._require(
            not _overlaps(self.page_locked | self.registered, address, size), "it is pinned already"
        )
        if self.may_register:
            self.registered[address], self._files[address] = size, memory.file_at(address, size)
        return self.may_register

    @_call
    def unregister(self, address):
        self._require(address in self.registered, "only the start of registered memory can be unregistered")
        self._require_mapped(address)
        size = self.registered.pop(address)
        busy = any(address <= host < address + size for host in self._copying)
        self._require(not busy, "memory was unregistered while a copy of it was queued")

    def _require_mapped(self, address):
        same = memory.file_at(address, self.registered[address]) == self._files[address]
        self._require(same, "memory was unmapped while it was registered")

    @_call
    def allocate(self, size):
        if not size:
            return Allocation(0)
        size += -size % _POOL_UNIT
        address = next((address for address in self._idle[::-1] if self.pooled[address] == size), None)
        if address:
            self._idle.remove(address)
        else:
            if size > self._free():
                self.trim()
            if size > self._free():
                raise self._full()
            address = memory.addresses(size)
            memory.fill(address, size)
            self.pooled[address] = size
        allocation = Allocation(address)
        weakref.finalize(allocation, _recycle, self._idle, address, size).atexit = False
        return allocation

    @_call
    def trim(self):
        while self._idle:
            address = self._idle.pop()
            memory.revoke(address, self.pooled.pop(address))

    @_call
    def reserve(self, size):
        self._require(size > 0 and size % self.page == 0, "a reservation must be whole pages")
        address = memory.addresses(size, self.page)
        self.reserved[address] = size
        return address

    @_call
    def unreserve(self, address, size):
        self._require(self.reserved.get(address) == size, "only a whole reservation can be freed")
        self._require(not _overlaps(self.mapped, address, size), "the addresses are still mapped")
        del self.reserved[address]

    @_call
    def map(self, address, size):
        self._require(
            size > 0 and size % self.page == address % self.page == 0, "a mapping must be whole pages"
        )
        self._require(_covers(self.reserved, address, size), "the addresses are not reserved")
        self._require(not _overlaps(self.mapped, address, size), "the addresses are mapped already")
        if size > self._free():
            raise self._full()
        memory.fill(address, size)
        self.mapped[address] = size

    @_call
    def unmap(self, address, size):
        self._require(self.mapped.get(address) == size, "only a whole mapping can be undone")
        memory.revoke(address, self.mapped.pop(address))

    # Work

    @_call
    def stream(self):
        return Stream()

    @_call
    def event(self):
        return Event()

    @_call
    def compile(self, code, name, options):
        return HostKernel(code, name)

    @_call
    def launch(self, kernel, blocks, threads, arguments, stream):
        self._require(0 < blocks < 2**31 and threads in range(32, 1025, 32), "invalid launch configuration")
        self._require(all(type(word) is int for word in arguments), "every argument must be an int")
        words, turn = list(arguments), self.calls["launch"] - 1

        def run():
            fault = kernel.run(blocks, threads, words, turn)
            self.done += 1
            self._require(not fault, fault)

        stream.add(run)

    @_call
    def upload(self, target, source, size, stream):
        self._copy(Copy(True, source, size, self._is_pinned(source, size)), target, stream)

    @_call
    def download(self, target, source, size, stream):
        self._copy(Copy(False, target, size, self._is_pinned(target, size)), source, stream)

    def _is_pinned(self, host, size):
        ranges = self.page_locked | self.registered
        within_one = any(start <= host and host + size <= start + length for start, length in ranges.items())
        self._require(within_one or not _overlaps(ranges, host, size), "a copy's memory is partly pinned")
        return within_one

    def _copy(self, copy, device, stream):
        self.copies.append(copy)
        self._copying[copy.host] += 1

        def run():
            inside = _covers(self.pooled | self.mapped, device, copy.size)
            self._require(inside, "a copy leaves the card's memory")
            for start, length in self.registered.items():
                if start <= copy.host < start + length:
                    self._require_mapped(start)
            ctypes.memmove(*((device, copy.host) if copy.upload else (copy.host, device)), copy.size)
            self._copying -= Counter([copy.host])

        stream.add(run)
        if not copy.pinned:  # the driver blocks, which is a wait like any other
            self.calls["pageable"] += 1
            stream.complete()

    @_call
    def record(self, event, stream):
        event.record(stream)

    @_call
    def wait(self, event):
        event.complete()

    @_call
    def synchronize(self, stream):
        stream.complete()


def _overlap(ranges, address, size):
    return sum(
        max(0, min(address + size, start + length) - max(address, start)) for start, length in ranges.items()
    )


def _overlaps(ranges, address, size):
    return _overlap(ranges, address, size) > 0


def _covers(ranges, address, size):
    return _overlap(ranges, address, size) == size


def _recycle(idle, address, size):
    """Whoever gets the memory next may overwrite it at once."""
    memory.fill(address, size)
    idle.append(address)


def _revoke_all(*groups):
    for ranges in groups:
        for address, size in ranges.items():
            memory.revoke(address, size)
