"""Specs and errors to and from their protobuf messages."""

import struct
from collections.abc import Mapping

from grpc import StatusCode

from embedshard import errors
from embedshard.initializers import initializer_from
from embedshard.optimizers import Optimizer, optimizer_from
from embedshard.policies import SETTINGS, Policy, policy_from
from embedshard.spec import TableSpec
from embedshard.wire import embedshard_pb2 as pb

MISSING = {"init": pb.MISSING_INIT, "zeros": pb.MISSING_ZEROS, "error": pb.MISSING_ERROR}

# Subclasses come before their bases.
_CODES: dict[type[errors.Error], StatusCode] = {
    errors.DimensionMismatch: StatusCode.OUT_OF_RANGE,
    errors.NotFound: StatusCode.NOT_FOUND,
    errors.Conflict: StatusCode.ALREADY_EXISTS,
    errors.Replaced: StatusCode.ABORTED,
    errors.InvalidArgument: StatusCode.INVALID_ARGUMENT,
    errors.Full: StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
    errors.StateLost: StatusCode.DATA_LOSS,
    errors.StorageError: StatusCode.UNIMPLEMENTED,
    errors.PermissionDenied: StatusCode.PERMISSION_DENIED,
    errors.AccessDenied: StatusCode.UNAUTHENTICATED,
    errors.ProtocolError: StatusCode.FAILED_PRECONDITION,
    errors.Error: StatusCode.UNKNOWN,
}
_CLASSES = {code.value[0]: kind for kind, code in _CODES.items()} | {
    code.value[0]: errors.Unavailable
    for code in (StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED, StatusCode.INTERNAL)
}
_STALE = errors.NotFound, errors.Replaced


def missing_code(missing: object) -> "pb.Missing":
    if not isinstance(missing, str) or missing not in MISSING:
        raise errors.InvalidArgument(f"missing must be 'init', 'zeros' or 'error', not {missing!r}")
    return MISSING[missing]


def status_code(error: errors.Error) -> StatusCode:
    return next(code for kind, code in _CODES.items() if isinstance(error, kind))


def error_text(error: errors.Error) -> str:
    """Short enough for a call's status: gRPC reports a longer one as a lack of resources."""
    return str(error).encode(errors="backslashreplace")[:2000].decode(errors="ignore")


def error_message(error: errors.Error) -> pb.Error:
    return pb.Error(code=status_code(error).value[0], message=error_text(error))


def error_from(code: int, message: str) -> errors.Error:
    return _CLASSES.get(code, errors.Error)(message)


def refusal_error(what: str, refusals: Mapping[int, pb.Error], shards: int) -> errors.Error:
    """The error for a write that these shards refused, and the others applied."""
    # A table that was dropped or replaced is so on every shard, and each applies the write to its other tables.
    refused = sorted(shard for shard, error in refusals.items() if _CLASSES.get(error.code) not in _STALE)
    first = refusals[min(refused or refusals)]
    applied = [shard for shard in range(shards) if shard not in refused]
    partly = refused and applied
    outcome = f"was refused by shards {refused} and applied by shards {applied}" if partly else "was refused"
    return error_from(first.code, f"{what} {outcome}: {first.message}")


def optimizer_message(optimizer: Optimizer | None) -> pb.Recipe | None:
    return pb.Recipe(kind=optimizer.kind, numbers=optimizer.hyperparameters()) if optimizer else None


def optimizer_of(recipe: pb.Recipe) -> Optimizer | None:
    return optimizer_from(recipe.kind, recipe.numbers) if recipe.ByteSize() else None


def table_reference(table_id: int, epoch: int) -> bytes:
    """How a block names a table."""
    return struct.pack("<qq", table_id, epoch)


def split_references(references: bytes) -> list[bytes]:
    return [references[at : at + 16] for at in range(0, len(references), 16)]


def _policy_message(policy: Policy | None) -> pb.Recipe | None:
    return pb.Recipe(kind=type(policy).__name__, numbers=vars(policy)) if policy else None


def _policy_of(recipe: pb.Recipe) -> Policy | None:
    return policy_from(recipe.kind, recipe.numbers) if recipe.ByteSize() else None


def spec_message(spec: TableSpec) -> pb.TableSpec:
    return pb.TableSpec(
        name=spec.name,
        width=spec.width,
        optimizer=optimizer_message(spec.optimizer),
        initializer=pb.Recipe(kind=type(spec.initializer).__name__, numbers=vars(spec.initializer)),
        rows=spec.rows,
        seed=spec.seed,
        dtype=spec.dtype,
        **{setting: _policy_message(getattr(spec, setting)) for setting in SETTINGS},
    )


def spec_of(message: pb.TableSpec) -> TableSpec:
    recipe = message.initializer
    return TableSpec.checked(
        message.name,
        message.width,
        optimizer_of(message.optimizer),
        initializer_from(recipe.kind, recipe.numbers) if recipe.ByteSize() else None,
        message.rows if message.HasField("rows") else None,
        message.seed,
        message.dtype or "float32",
        **{setting: _policy_of(getattr(message, setting)) for setting in SETTINGS},
    )
