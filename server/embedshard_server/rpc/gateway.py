"""Plain `Lookup` and `Push`: this shard does for the caller what a client would, with one stream a shard."""

import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import grpc
import numpy as np

from embedshard.arrays import Ids, address_of
from embedshard.errors import DimensionMismatch, Error, InvalidArgument
from embedshard.limits import MESSAGE_BYTES, PLAIN_IDS
from embedshard.transfer import rates
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import Endpoint, deadline, error_of
from embedshard.wire.framing import Data, Encoder, decode, long_varint
from embedshard.wire.messages import MISSING, error_from, refusal_error
from embedshard.wire.outgoing import Outgoing
from embedshard.wire.routing import Bundle, Known, Piece, Route, ShardMap
from embedshard_server.rpc.exchange import Exchanges
from embedshard_server.rpc.guard import writable
from embedshard_server.rpc.relays import Relays, Replies
from embedshard_server.store.blocks import order_error

_TIMEOUT = 60.0
_VALUES_TAG = {4: b"\x12", 8: b"\x1a"}  # of LookupReply's packed fields, by the size of an element


class Gateway:
    def __init__(self, exchanges: Exchanges, peers: Sequence[Endpoint], shard_map: ShardMap) -> None:
        self._exchanges = exchanges
        self._peers, self._relays = peers, Relays(peers)
        self._shard_map = shard_map

    def lookup(self, request: pb.LookupRequest) -> bytes:
        """An encoded `LookupReply`."""
        bundle = self._bundle(request.table)
        if request.missing not in MISSING.values():
            raise InvalidArgument(
                f"table {request.table!r}: missing must be a value of Missing, not {request.missing}"
            )
        if len(request.ids) * bundle.row_bytes > MESSAGE_BYTES - 16:
            raise InvalidArgument(
                f"table {request.table!r}: {len(request.ids)} rows do not fit in a reply of 64 MiB; ask for fewer"
            )
        route = Route(bundle, [_ids(request)])
        rows = np.empty((len(route.given), bundle.width), bundle.real)
        addresses, pieces = np.array([address_of(rows)]), route.pieces()
        outgoing: dict[int, Outgoing] = {}
        for ticket, piece in enumerate(pieces):
            if piece.block.size:
                outgoing.setdefault(piece.shard, Outgoing()).read(
                    ticket, pb.Read.ROWS, request.missing, piece
                )
        with closing(self._exchange(outgoing, "", 0)) as replies:
            for _, reply, data in replies:
                for result in reply.results:
                    if result.HasField("error"):
                        raise error_from(result.error.code, result.error.message)
                    route.expand(pieces[result.ticket], data.take(result.size), addresses)
        header = pb.LookupReply(width=bundle.width).SerializeToString()
        parts: list[Any] = [header, _VALUES_TAG[rows.itemsize], long_varint(rows.nbytes), rows]
        return b"".join(parts)

    def push(self, request: pb.PushRequest) -> pb.PushReply:
        if bool(request.writer) != bool(request.sequence):
            raise InvalidArgument("a push needs both a writer and a sequence number from 1 up, or neither")
        sequence, shards = request.sequence or 1, self._shard_map.shards
        outgoing = {shard: Outgoing() for shard in range(shards)}
        invalid = None
        try:
            pieces = self._pieces(request)
        except InvalidArgument as error:
            if not request.writer:
                raise
            invalid = error
        for shard, own in outgoing.items():
            if invalid:  # the number is used up all the same
                own.abort(sequence)
            else:
                own.write(sequence, pb.Write.PUSH, [piece for piece in pieces if piece.shard == shard])
        refusals = {
            shard: refusal.error
            for shard, reply, _ in self._exchange(outgoing, request.writer, sequence - 1)
            for refusal in reply.refusals
            if refusal.sequence == sequence or not request.writer  # a relay has numbers of its own
        }
        if refusals:
            raise invalid or refusal_error("the push", refusals, shards)
        return pb.PushReply()

    def _pieces(self, request: pb.PushRequest) -> list[Piece]:
        bundle = self._bundle(request.table)
        spec, ids = bundle.specs[0], _ids(request)
        if spec.optimizer is None:
            raise spec.frozen_error()
        given = len(request.values) + len(request.double_values)
        if given != len(ids) * spec.width or (request.values and request.double_values):
            raise DimensionMismatch(
                f"table {spec.name!r} has width {spec.width}, so {len(ids)} ids need {len(ids) * spec.width} "
                f"numbers in one of values and double_values, not {given}"
            )
        if len(falls := (ids[1:] <= ids[:-1]).nonzero()[0]):
            raise order_error(spec.name, ids[falls[0]], ids[falls[0] + 1])
        with np.errstate(over="ignore"):
            values = np.array(request.values or request.double_values, spec.real)
        route = Route(bundle, [ids])
        merged = np.empty((len(ids), spec.width), spec.real)
        route.merge(np.array([address_of(values)]), merged, gradient=True)
        return route.pieces(merged, rates([spec], request.lr) if request.HasField("lr") else b"")

    def _bundle(self, name: str) -> Bundle:
        entry = self._exchanges.catalog.find(name)
        return Bundle([Known(entry.id, entry.epoch, entry.spec)], self._shard_map)

    def _exchange(
        self, outgoing: dict[int, Outgoing], writer: str, confirmed: int
    ) -> Generator[tuple[int, pb.Reply, Data], None, None]:
        """Each shard's replies. A shard's failure is raised once the others have finished."""
        failures: list[Error] = []
        with ExitStack() as stack:
            streams = {
                shard: stack.enter_context(closing(self._start(shard, own, writer, confirmed)))
                for shard, own in outgoing.items()
            }
            # The other shards are at work while this one does its own part.
            for shard in sorted(streams, key=lambda shard: shard != self._exchanges.store.shard):
                try:
                    for reply, data in streams[shard]:
                        yield shard, reply, data
                except (grpc.RpcError, Error) as failure:
                    error = failure if isinstance(failure, Error) else error_of(failure)
                    failures.append(type(error)(f"{self._peers[shard].name}: {error}"))
        if failures:
            raise failures[0]

    def _start(self, shard: int, own: Outgoing, writer: str, confirmed: int) -> Replies:
        exchanges, requests = self._exchanges, own.requests()
        until = min(time.monotonic() + _TIMEOUT, deadline.get())
        first = requests[0][0]
        first.hello.CopyFrom(pb.Hello(cluster_id=exchanges.cluster_id, shard=shard, writer=writer))
        first.hello.in_doubt.after, first.hello.in_doubt.through = confirmed, confirmed + 1
        first.catalog_version = exchanges.catalog.version
        requests[-1][0].awaited = max((write.sequence for write in requests[-1][0].writes), default=0)
        if confirmed:  # last, so that a number which leaves a gap confirms nothing
            requests.append((pb.Request(confirmed=confirmed), Encoder()))
        encoded = (encoder.finish(request) for request, encoder in requests)
        if shard == exchanges.store.shard:
            replies = exchanges.serve(encoded, lambda: None, writable=writable.get())
        elif writer or len(requests) > 1:  # a name belongs to one stream, and a relay sends only once
            replies = self._peers[shard].exchange(encoded, until - time.monotonic())
        else:
            return self._relays.start(*requests[0], until)
        return (decode(pb.Reply, raw) for raw in replies)


def _ids(request: pb.LookupRequest | pb.PushRequest) -> Ids:
    if len(request.ids) > PLAIN_IDS:
        raise InvalidArgument(
            f"table {request.table!r}: a call has {len(request.ids):,} ids; send at most {PLAIN_IDS:,} in each"
        )
    return np.array(request.ids, np.int64)
