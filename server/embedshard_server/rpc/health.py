"""The standard health check, for one shard or for all of a machine's."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool

from embedshard.wire.endpoint import SERVICE, Endpoint
from embedshard_server.health_protocol import (
    FULL_SHARDS_KEY,
    HEALTH,
    HEALTH_FILE,
    Health,
    HealthCheckRequest,
    HealthCheckResponse,
    check_health,
)

# A full shard still serves lookups, so only this service reports it. Orchestrators ask for the others.
CAPACITY = "embedshard.capacity"
_TIMEOUT = 2.0


def health_handler(
    shard: int, is_full: Callable[[], bool], neighbours: Sequence[Endpoint]
) -> grpc.GenericRpcHandler:
    """A shard answers only once it has recovered. Other machines do not count, so that any can come up first."""

    def check(request: Any, context: grpc.ServicerContext) -> Any:
        if request.service not in ("", CAPACITY, SERVICE.full_name):
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        answers = [Health(True, [str(shard)] if is_full() else [])]
        if request.service != SERVICE.full_name:
            end = time.monotonic() + min(_TIMEOUT, 0.8 * context.time_remaining())
            answers += [_health_of(neighbour, end - time.monotonic()) for neighbour in neighbours]
        full = sorted((number for answer in answers for number in answer.full_shards), key=int)
        context.set_trailing_metadata(tuple((FULL_SHARDS_KEY, number) for number in full))
        serving = all(answer.serving for answer in answers) and not (full and request.service == CAPACITY)
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")

    method = grpc.unary_unary_rpc_method_handler(
        check, HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
    )
    return grpc.method_handlers_generic_handler(HEALTH, {"Check": method})


def reflection_pool(*files: FileDescriptor) -> DescriptorPool:
    """A pool from which reflection can describe the health service, the embeddings service and these `files`."""
    pool = DescriptorPool()
    pool.Add(HEALTH_FILE)
    for file in (SERVICE.file, *files):
        pool.AddSerializedFile(file.serialized_pb)
    return pool


def _health_of(shard: Endpoint, timeout: float) -> Health:
    try:
        return check_health(shard._channel, SERVICE.full_name, timeout, shard._metadata)
    except grpc.RpcError:
        return Health(False, [])
