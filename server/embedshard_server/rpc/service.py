"""The `Embeddings` service: each method, and what becomes of its errors."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from embedshard.errors import Error, NotFound, StateLost
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import CLUSTER_KEY, SERVICE, Endpoint, deadline
from embedshard.wire.messages import error_text, status_code
from embedshard.wire.read_only import read_only_error
from embedshard.wire.routing import ShardMap
from embedshard_server.failures import contained
from embedshard_server.logs import event
from embedshard_server.rpc.catalog import check_same
from embedshard_server.rpc.checkpoints import Checkpoints
from embedshard_server.rpc.duplex import Duplex
from embedshard_server.rpc.exchange import OTHER_SHARD, Exchanges
from embedshard_server.rpc.exports import Exports
from embedshard_server.rpc.gateway import Gateway
from embedshard_server.rpc.guard import Guard, caller, writable
from embedshard_server.rpc.jobs import Jobs
from embedshard_server.rpc.roster import Roster


class Service:
    def __init__(
        self,
        cluster: pb.Cluster,
        exchanges: Exchanges,
        peers: Sequence[Endpoint],
        checkpoints: Checkpoints,
        jobs: Jobs,
        guard: Guard,
        roster: Roster,
        exports: Exports,
    ) -> None:
        self._exports = exports
        self._guard, self._roster = guard, roster
        self._checkpoints, self._jobs = checkpoints, jobs
        self._cluster = cluster
        self._exchanges = exchanges
        self._store, self._catalog = exchanges.store, exchanges.catalog
        self._peers = peers
        self._gateway = Gateway(exchanges, peers, ShardMap(cluster))

    def handler(self) -> grpc.GenericRpcHandler:
        catalog = self._catalog
        of_shard_0: dict[str, Callable[[Any], Any]] = {
            "GetCatalog": lambda request: catalog.get(request.name if request.HasField("name") else None),
            "CreateTable": catalog.create,
            "SetOptimizer": catalog.set_optimizer,
            "DropTable": lambda request: catalog.drop(request.table_id),
            "BeginImport": catalog.begin_import,
            "FinishImport": catalog.finish_import,
            "ListCheckpoints": self._checkpoints.listed,
            "DeleteCheckpoints": self._checkpoints.delete,
            "WriteExtra": self._checkpoints.write_extra,
            "ReadExtra": self._checkpoints.read_extra,
        }
        if self._store.shard:
            of_shard_0 = {name: self._passed_on(name) for name in of_shard_0}
        unary = of_shard_0 | {
            "CreateTable": lambda spec: (
                of_shard_0["CreateTable"](spec)
                if writable.get()
                else _existing(of_shard_0["GetCatalog"], spec)
            ),
            "GetCluster": self._get_cluster,
            "GetIdentity": self._roster.answer,
            "GetStatus": self._status,
            "SyncCatalog": self._sync,
            "GroupStep": self._exchanges.groups.step,
            "RunJob": self._jobs.run,
            "Lookup": self._gateway.lookup,
            "Push": self._gateway.push,
            "Scan": self._scan,
        }
        handlers = {name: self._unary(name, method) for name, method in unary.items()}
        handlers["Exchange"] = grpc.stream_stream_rpc_method_handler(self._exchange)
        handlers["Export"] = grpc.unary_stream_rpc_method_handler(self._export, pb.ExportRequest.FromString)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    def _passed_on(self, name: str) -> Callable[[Any], Any]:
        def forward(request: Any) -> Any:
            if name in (
                "DropTable",
                "DeleteCheckpoints",
                "FinishImport",
            ):
                # Shard 0 sees only this shard as the caller.
                event(
                    "forwarded",
                    f"passed {name} on to shard 0, for {caller.get()}",
                    method=name,
                    caller=caller.get(),
                )
            return self._peers[0].call(name, request)

        return forward

    def _unary(self, name: str, method: Callable[[Any], Any]) -> Any:
        def handle(request: Any, context: grpc.ServicerContext) -> bytes:
            with self._guarded(context):
                self._admit(name, context)
                reply = method(request)
            return reply if isinstance(reply, bytes) else reply.SerializeToString()

        request_type = GetMessageClass(SERVICE.methods_by_name[name].input_type)
        return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString)

    def _admit(self, name: str, context: grpc.ServicerContext) -> None:
        if name != "GetIdentity":
            self._roster.check()
        if dict(context.invocation_metadata()).get(CLUSTER_KEY) not in (None, self._cluster.cluster_id):
            raise StateLost(OTHER_SHARD)
        # Give up on other shards before the caller gives up on this one, so that it hears who is to blame.
        deadline.set(time.monotonic() + 0.8 * context.time_remaining())

    def _export(self, request: pb.ExportRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._guarded(context):
            self._admit("Export", context)
            yield from self._exports.serve(request)

    def _exchange(self, _requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._guarded(context):
            deadline.set(math.inf)  # the thread has served other calls
            self._roster.check()
            Duplex(context).serve(
                partial(self._exchanges.serve, cancel=context.cancel, writable=writable.get())
            )
        return iter(())

    @contextmanager
    def _guarded(self, context: grpc.ServicerContext) -> Iterator[None]:
        writable.set(self._guard.may_write(context.invocation_metadata()))
        try:
            with contained("a call", grpc.RpcError):  # the latter: the client went away
                yield
        except Error as error:
            context.abort(status_code(error), error_text(error))

    def _get_cluster(self, _: pb.GetClusterRequest) -> pb.Cluster:
        cluster = copy.copy(self._cluster)
        cluster.read_only = not writable.get()
        return cluster

    def _sync(self, request: pb.SyncCatalogRequest) -> pb.SyncCatalogReply:
        self._catalog.catch_up(request.version)
        return pb.SyncCatalogReply()

    def _status(self, request: pb.GetStatusRequest) -> pb.ShardStatus:
        self._catalog.catch_up(request.catalog_version)
        store, device = self._store, self._store.device
        with store.lock:
            return pb.ShardStatus(
                store_id=self._exchanges.journal.store_id,
                device=device.name,
                device_name=device.model,
                memory_used=device.budget.used,
                memory_budget=device.budget.limit,
                memory_total=device.memory,
                rows=store.counts(),
                steps={table.id: int(store.steps[table.number]) for table in store.tables.values()},
                writes={table.id: int(store.writes[table.number]) for table in store.tables.values()},
            )

    def _scan(self, request: pb.ScanRequest) -> pb.ScanReply:
        self._catalog.catch_up(request.catalog_version)
        epoch = request.epoch if request.HasField("epoch") else None
        ids, rows, cursor = self._store.scan(request.table_id, request.cursor, epoch)
        return pb.ScanReply(ids=ids.tobytes(), values=rows.tobytes(), cursor=cursor)


def _existing(get_catalog: Callable[[pb.GetCatalogRequest], pb.Catalog], spec: pb.TableSpec) -> pb.Catalog:
    """CreateTable for a caller that may only read."""
    try:
        catalog = get_catalog(pb.GetCatalogRequest(name=spec.name))
    except NotFound:
        raise read_only_error(f"create table {spec.name!r:.300}, which does not exist") from None
    check_same(catalog.tables[0], spec)
    return catalog
