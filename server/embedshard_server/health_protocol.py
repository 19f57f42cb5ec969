"""gRPC's standard health check, `grpc.health.v1`, for the shards and for `embedshard health`.

Its messages are declared here because stock GPU images lack the package grpcio-health-checking. They live in a
descriptor pool of their own, so a process may import that package too.
"""

from typing import Any, NamedTuple

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from google.protobuf.message_factory import GetMessageClass

HEALTH = "grpc.health.v1.Health"
CHECK = f"/{HEALTH}/Check"
FULL_SHARDS_KEY = "embedshard-full-shards"  # in a reply's trailing metadata, once for each shard that is full

HEALTH_FILE = text_format.Parse(
    """
    name: "grpc/health/v1/health.proto" package: "grpc.health.v1" syntax: "proto3"
    message_type { name: "HealthCheckRequest" field { name: "service" number: 1 type: TYPE_STRING } }
    message_type {
      name: "HealthCheckResponse"
      field { name: "status" number: 1 type: TYPE_ENUM type_name: ".grpc.health.v1.HealthCheckResponse.ServingStatus" }
      enum_type {
        name: "ServingStatus"
        value { name: "UNKNOWN" number: 0 }
        value { name: "SERVING" number: 1 }
        value { name: "NOT_SERVING" number: 2 }
        value { name: "SERVICE_UNKNOWN" number: 3 }
      }
    }
    service {
      name: "Health"
      method {
        name: "Check"
        input_type: ".grpc.health.v1.HealthCheckRequest"
        output_type: ".grpc.health.v1.HealthCheckResponse"
      }
    }
    """,
    descriptor_pb2.FileDescriptorProto(),
)
_pool = descriptor_pool.DescriptorPool()
_pool.Add(HEALTH_FILE)
HealthCheckRequest: Any = GetMessageClass(_pool.FindMessageTypeByName("grpc.health.v1.HealthCheckRequest"))
HealthCheckResponse: Any = GetMessageClass(_pool.FindMessageTypeByName("grpc.health.v1.HealthCheckResponse"))


class Health(NamedTuple):
    serving: bool
    full_shards: list[str]


def check_health(
    channel: grpc.Channel, service: str, timeout: float, metadata: tuple[tuple[str, str], ...] = ()
) -> Health:
    """Make one health check. Raises `grpc.RpcError` if the shard does not answer."""
    check: Any = channel.unary_unary(
        CHECK, HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString
    )
    reply, call = check.with_call(HealthCheckRequest(service=service), timeout=timeout, metadata=metadata)
    full = [value for key, value in call.trailing_metadata() if key == FULL_SHARDS_KEY]
    return Health(reply.status == reply.SERVING, full)
