"""Blocks' data on their way in and out of a stream: in messages or in segments, in full or in 16 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from embedshard.errors import Error, InvalidArgument, ProtocolError
from embedshard.limits import BLOCK_BYTES, BLOCK_ROWS
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.bfloat16 import narrow_in_place, widen
from embedshard.wire.framing import Data
from embedshard.wire.messages import MISSING
from embedshard_server.devices.base import SMALL_BYTES, Device
from embedshard_server.rpc.lent import Lent
from embedshard_server.store.blocks import Block
from embedshard_server.store.changes import changes
from embedshard_server.store.store import Store

_MISSING: dict[int, Any] = {code: name for name, code in MISSING.items()}
_LARGEST_BLOCK = 8 * BLOCK_ROWS + BLOCK_BYTES

Arrays = Callable[[], Sequence[Any]]


def written_block(write: pb.Write, data: Data, lent: Lent, device: Device, *, alone: bool) -> Block:
    """With its values in full, in memory that the client cannot reach. It is `alone` if its write has no other."""
    message = write.block
    if write.HasField("place"):
        place = write.place
        if not place.size <= message.size <= _LARGEST_BLOCK:
            raise ProtocolError(f"a block of {message.size} bytes is too large, or smaller than its values")
        ids = lent.view(place.segment, place.ids, message.size - place.size)
        values = lent.view(place.segment, place.rows, place.size)
    elif message.bfloat16:
        whole = data.take(message.size)
        size = 8 * sum(np.frombuffer(message.counts, np.int64, len(message.counts) // 8).tolist())
        ids, values = whole[:size], whole[size:]
    else:
        return Block(message.tables, message.counts, message.rates, data.take(message.size))
    size = len(ids) + len(values) * (1 + message.bfloat16)
    # The checks, the log and the upload all use this one copy. A small write's values go with their launch instead.
    small = alone and len(values) * (1 + message.bfloat16) < SMALL_BYTES
    own = np.empty(size, np.uint8) if small else device.host_buffer(size)
    own[: len(ids)] = ids
    if not message.bfloat16:
        own[len(ids) :] = values
    elif len(ids) % 8 or len(values) % 2:
        raise ProtocolError("a block's data is not ids of 8 bytes and values of 2")
    else:
        widen(values, own[len(ids) :])
    return Block(message.tables, message.counts, message.rates, own.data)


def read_block(read: pb.Read, data: Data, lent: Lent, device: Device) -> tuple[Block, memoryview | None]:
    """Its ids, and the room for its result if that is to go into a segment."""
    message = read.block
    if read.kind not in (pb.Read.ROWS, pb.Read.CONTAINS, pb.Read.CHANGES) or read.missing not in _MISSING:
        raise ProtocolError(f"read {read.ticket} has an unknown kind or rule for missing rows")
    if not read.HasField("place"):
        return Block(message.tables, message.counts, message.rates, data.take(message.size)), None
    place = read.place
    if message.size > _LARGEST_BLOCK or place.rows % 8:
        raise ProtocolError(f"read {read.ticket} is too large, or the room for its result is not aligned")
    ids = lent.view(place.segment, place.ids, message.size).tobytes()
    room = lent.view(place.segment, place.rows, place.size)
    if read.kind != pb.Read.CONTAINS and not message.bfloat16:  # only then does the device write there itself
        lent.pin(place.segment, device)
    return Block(message.tables, message.counts, b"", ids), room


def start_read(store: Store, read: pb.Read, block: Block, room: memoryview | None) -> Arrays:
    """The result waits for the arrays that answer a read. They are in `room` then, if there is one."""
    first: list[Any] = []
    if read.kind == pb.Read.CONTAINS:
        found = store.contains(block)
        return lambda: _put(found, room)
    if read.kind == pb.Read.CHANGES:
        version, changed, block = changes(store, block, read.block.since)
        first = [version, changed, np.zeros(-len(changed) % 8, bool)]
    if read.block.bfloat16:
        if store.plan(block.tables).real != np.float32:
            raise InvalidArgument("the rows of a float64 table cannot travel as bfloat16")
        waits = store.lookup(block, _MISSING[read.missing])
        return lambda: _put([*first, *(narrow_in_place(wait()) for wait in waits)], room)
    if room is not None and first:
        room = room[sum(array.nbytes for array in _put(first, room)) :]
    try:
        waits = store.lookup(block, _MISSING[read.missing], room)
    except Error:
        if room is not None:  # the rows of the block's first tables must not land there after the refusal
            store.device.synchronize()
        raise
    return lambda: first + [wait() for wait in waits]


def _put(arrays: Sequence[Any], room: memoryview | None) -> Sequence[Any]:
    if room is not None:
        if (size := sum(array.nbytes for array in arrays)) > len(room):
            raise ProtocolError(f"a result of {size} bytes has a place of only {len(room)}")
        for array in arrays:
            room[: array.nbytes], room = array.reshape(-1).view(np.uint8), room[array.nbytes :]
    return arrays
