"""Which ids get a row, and for how long: the `admit`, `expire` and `evict` settings of a table."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from embedshard.errors import InvalidArgument
from embedshard.limits import check_integer, check_number

_MOST = 2**40
_MOST_COUNTERS = 2**30


@dataclass(frozen=True)
class Policy:
    """The base of the policies."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            label, most = f"{type(self).__name__}'s {name}", _MOST_COUNTERS if name == "counters" else _MOST
            if name == "seconds":
                object.__setattr__(self, name, check_number(label, value, 0.001, most))
            else:
                object.__setattr__(self, name, check_integer(label, value, 1, most))


@dataclass(frozen=True)
class AfterPushes(Policy):
    """Admit an id at the `pushes`-th push that names it, and drop its gradients until then.

    About `counters` ids are counted at a time, over all shards, at 24 bytes each. Newer ids displace older ones.
    """

    pushes: int
    counters: int = 2**20


@dataclass(frozen=True)
class AfterSteps(Policy):
    """Expire a row once the table has taken `steps` steps since the row's last write."""

    steps: int


@dataclass(frozen=True)
class AfterSeconds(Policy):
    """Expire a row once its table has been served for `seconds` since the row's last write."""

    seconds: float


@dataclass(frozen=True)
class LeastRecent(Policy):
    """Keep at most `rows` rows, over all shards. Evict those whose last write is the most steps ago."""

    rows: int


@dataclass(frozen=True)
class LeastFrequent(Policy):
    """Keep at most `rows` rows, over all shards. Evict those written least often, and of those the least recent."""

    rows: int


SETTINGS: dict[str, tuple[type[Policy], ...]] = {
    "admit": (AfterPushes,),
    "expire": (AfterSteps, AfterSeconds),
    "evict": (LeastRecent, LeastFrequent),
}
_KINDS = {kind.__name__: kind for kinds in SETTINGS.values() for kind in kinds}


def check_policy(table: str, setting: str, policy: Any) -> None:
    """`table` begins the error's message."""
    if policy is not None and type(policy) not in SETTINGS[setting]:
        choices = " or ".join(f"es.{kind.__name__}({fields(kind)[0].name}=...)" for kind in SETTINGS[setting])
        raise InvalidArgument(f"{table} {setting} must be {choices}, not {policy!r:.200}")


def policy_from(kind: str, numbers: Mapping[str, float]) -> Policy:
    """From its class's name and its fields, as they travel."""
    if kind not in _KINDS:
        raise InvalidArgument(f"there is no policy {kind!r:.100}; there are {', '.join(_KINDS)}")
    names = [field.name for field in fields(_KINDS[kind])]
    if names[0] not in numbers or not set(numbers) <= set(names):
        raise InvalidArgument(f"{kind} takes {' and optionally '.join(names)}, not {sorted(numbers)!r:.200}")
    return _KINDS[kind](**{name: int(x) if x.is_integer() else x for name, x in numbers.items()})
