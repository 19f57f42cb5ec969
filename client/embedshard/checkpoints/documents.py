"""Small stored files: a protobuf message as JSON, with the format's version and a checksum."""

import json
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message
from xxhash import xxh3_64_hexdigest

from embedshard.errors import StorageError

FORMAT = 2

Document = TypeVar("Document", bound=Message)


def encode_document(message: Message) -> bytes:
    fields = {"format": FORMAT, **json_format.MessageToDict(message, preserving_proto_field_name=True)}
    return json.dumps({**fields, "xxh3": _checksum(fields)}, indent=1).encode() + b"\n"


def decode_document(kind: type[Document], raw: bytes, path: str, advice: str) -> Document:
    """`path` and `advice` are for errors."""
    try:
        fields = json.loads(raw)
        if fields["format"] > FORMAT:
            raise StorageError(
                f"{path} has format {fields['format']}, and this version of embedshard reads up to {FORMAT}; upgrade it"
            )
        if fields.pop("xxh3") != _checksum(fields):
            raise StorageError(f"{path} was altered: its checksum is wrong; {advice}")
        del fields["format"]
        return json_format.ParseDict(fields, kind())
    except (ValueError, TypeError, LookupError, RecursionError, json_format.ParseError):
        raise StorageError(f"{path} is cut short, or is not embedshard's; {advice}") from None


def _checksum(fields: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
