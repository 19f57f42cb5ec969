"""A shard's end of a same-host stream, run on the test's own thread so that the test decides when it goes on."""

import mmap
from collections import deque

import numpy as np

from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.framing import decode
from embedshard_server.durability.state import ShardState
from embedshard_server.durability.storage import Storage
from embedshard_server.rpc.catalog import Catalog
from embedshard_server.rpc.exchange import Exchanges
from embedshard_server.rpc.intake import Intake
from embedshard_server.rpc.lent import Lent
from tests.wire.nearby import memfd


class Stream:
    """`shard` is a `tests.kernels.harness.Shard`. `replies` is the shard's generator; closing it ends the stream."""

    def __init__(self, shard):
        self._shard, self._lent, self._requests = shard, Lent(), deque()
        state = ShardState(shard.store, Storage("unused"))
        exchanges = Exchanges("c", shard.store, state.journal, Catalog(state, []), Intake(2**30))
        self.replies = exchanges.serve(
            iter(self._requests.popleft, None), print, writable=True, lent=self._lent
        )
        self.ask(hello=pb.Hello(cluster_id="c"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.replies.close()

    def lend(self, slot, size):
        """Return the client's mapping of a new segment."""
        with memfd(size) as file:
            self._lent.map(slot, file.fileno())
            return mmap.mmap(file.fileno(), size)

    def ask(self, **fields):
        """Send a request, and return its first reply."""
        self._requests.append(pb.Request(**fields).SerializeToString())
        return decode(pb.Reply, next(self.replies))[0]

    def read(self, segment, slot, ids, at=0, **fields):
        """A read of `{table name: ids}`. The ids are put at offset `at` of the segment, and the rows follow them."""
        block = self._shard.block({name: (own, None) for name, own in ids.items()})
        rows = at + len(block.data)
        segment[at:rows] = block.data
        return pb.Read(
            block=pb.Block(tables=block.tables, counts=block.counts, size=len(block.data)),
            place=pb.Place(segment=slot, ids=at, rows=rows, size=len(segment) - rows),
            **fields,
        )


def rows_of(read, segment, width):
    """Copy a read's result out of its segment."""
    count = read.block.size // 8
    return np.frombuffer(segment, np.float32, count * width, read.place.rows).reshape(count, width).copy()
