"""Everything that embedshard raises."""


class Error(Exception):
    """The base of every embedshard error."""


def detached(error: Error) -> Error:
    """A copy to keep. The original's traceback, and its causes', would keep their frames' arrays in memory."""
    return type(error)(*error.args)


class InvalidArgument(Error, ValueError):
    """A call was refused because of its arguments, and changed nothing."""


class InvalidState(InvalidArgument):
    """Data breaks a rule of its own type: unsorted indices, lengths that differ, a NaN."""


class DimensionMismatch(InvalidArgument):
    """A shape or an index does not fit the table or array that it is meant for."""


class NotFound(InvalidArgument, LookupError):
    """A table or a row does not exist."""


class Conflict(InvalidArgument):
    """A name is taken by something that differs from what was asked for."""


class Replaced(InvalidArgument):
    """A write was made for a table's earlier contents, which a restore or an import has replaced."""


class StorageError(Error):
    """A stored file is missing, damaged, foreign or of a newer format, or cannot be written."""


class Full(Error):
    """A shard has no room for a write. It goes on serving what it has."""


class Unavailable(Error):
    """A shard did not answer in time. Writes that are under way are kept and sent again."""


class StateLost(Error):
    """A shard came back without writes that it had acknowledged, or is another shard altogether."""


class AccessDenied(Error):
    """The server refused the token."""


class PermissionDenied(AccessDenied):
    """The token is read-only, and the call would change something."""


class ProtocolError(Error):
    """The other side sent something that the protocol forbids."""
