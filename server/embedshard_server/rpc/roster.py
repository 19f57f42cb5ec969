"""How shards on several machines find that they are one cluster.

A new shard serves nothing until it has heard from every other. It then stores their store ids, the roster, for good,
and after a restart waits for nobody. A store id comes with a data folder, so a wiped or foreign one is not on it.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from embedshard.errors import AccessDenied, Conflict, Error, Unavailable
from embedshard.optimizers import BUILT_IN
from embedshard.threads import Threads
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import Endpoint
from embedshard_server.config import ShardConfig
from embedshard_server.durability import history
from embedshard_server.durability.state import ShardState
from embedshard_server.faults import fatal_on_error

PATIENCE = 1.0  # for one answer
_PAUSE = 0.1
_REMINDER = 30.0

log = logging.getLogger("embedshard")


class Roster:
    """`peers` are for it alone, and have a short timeout. `fail` ends the shard if it proves not to belong."""

    def __init__(
        self,
        config: ShardConfig,
        state: ShardState,
        peers: Sequence[Endpoint],
        optimizers: Iterable[str],
        fail: Callable[[Error], None],
    ) -> None:
        self._fail = fail
        self._config, self._folder, self._peers = config, state.folder, peers
        self._identity = pb.Identity(
            peers=config.peers,
            shards=config.shards,
            shard=config.index,
            durable=bool(state.folder),
            store_id=state.journal.store_id,
            roster=state.folder.head.roster if state.folder else (),
            optimizers=sorted(set(optimizers).difference(BUILT_IN)),
        )
        self._heard = {config.index: self._identity.store_id}
        self._histories: dict[int, pb.History] = {}  # heard from other machines, and not yet recorded
        self._awaited = "the other machines" if config.peers else ""

    @property
    def identity(self) -> pb.Identity:
        identity = pb.Identity(history=self._folder.head.history if self._folder else None)
        identity.MergeFrom(self._identity)
        return identity

    def histories(self, *, ask: bool) -> dict[int, pb.History]:
        """The histories of the other shards on this machine, and those heard from other machines since the last call.

        With `ask`, it first asks one shard on the next machine.
        """
        config, heard = self._config, dict[int, pb.History]()
        if not self._folder:
            return heard
        if ask and config.peers and not self._awaited:
            try:
                self._hear((config.index + len(config.neighbours)) % config.shards, newcomer=False)
            except Conflict as error:
                self._fail(error)
        while self._histories:
            heard.update([self._histories.popitem()])
        return heard | dict(history.neighbours(self._folder, config.neighbours))

    def answer(self, request: pb.GetIdentityRequest) -> pb.Identity:
        own, asker = self.identity, request.asker
        comparable = own.roster and asker.roster == own.roster
        if comparable and history.is_outdated(own.shard, own.history, asker.history):
            self._fail(history.outdated_error(own.shard, f"shard {asker.shard}"))
        return own

    def check(self) -> None:
        if awaited := self._awaited:
            raise Unavailable(f"the cluster is new, and shard {self._config.index} is waiting for {awaited}")

    def join(self, joined: Callable[[str], None]) -> None:
        """Before serving: raise `Conflict` if a running machine disagrees, so that it is the newcomer that stops.

        `joined` gets the cluster's id before `check` passes: at once, unless the cluster is new.
        """
        if not self._config.peers:
            joined(self._config.cluster_id)
            return
        self._ask((s for s in range(len(self._peers)) if s not in self._config.neighbours), newcomer=True)
        if self.identity.roster:
            self._open(joined)
        threading.Thread(target=self._meet, args=(joined,), name="roster", daemon=True).start()

    def _meet(self, joined: Callable[[str], None]) -> None:
        shards, remind = range(len(self._peers)), time.monotonic() + 2 * PATIENCE
        with fatal_on_error("meeting the other machines"):
            try:
                # A new shard asks all each time: one that it has heard may have stopped, and come back as another.
                while troubles := self._ask(s for s in shards if self._awaited or s not in self._heard):
                    self._awaited = self._awaited and troubles[0]
                    if time.monotonic() > remind and self._config.index == self._config.neighbours[0]:
                        log.warning("waiting for %d shard(s), first %s", len(troubles), troubles[0])
                        remind = time.monotonic() + _REMINDER
                    time.sleep(_PAUSE if self._awaited else PATIENCE)
                if self._awaited:
                    roster = [self._heard[shard] for shard in shards]
                    if self._folder:
                        self._folder.update(roster=roster)
                    identity = pb.Identity(roster=roster)  # other threads are reading the old one
                    identity.MergeFrom(self._identity)
                    self._identity = identity
                    self._open(joined)
            except Error as error:
                self._fail(error)

    def _open(self, joined: Callable[[str], None]) -> None:
        joined(hashlib.sha256("".join(self.identity.roster).encode()).hexdigest()[:32])
        self._awaited = ""

    def _ask(self, shards: Iterable[int], *, newcomer: bool = False) -> list[str]:
        """What keeps those of them that do not answer and agree from doing so."""
        with Threads(64) as pool:
            others = (shard for shard in shards if shard != self._config.index)
            return list(filter(None, pool.map(lambda shard: self._hear(shard, newcomer), others)))

    def _hear(self, shard: int, newcomer: bool) -> str | None:
        peer, settled = self._peers[shard], bool(self.identity.roster)
        try:
            other = peer.call("GetIdentity", pb.GetIdentityRequest(asker=self.identity))
        except AccessDenied:
            difference, yields = "refuses this machine's token; give every machine the same one", newcomer
        except Error as error:
            return f"{peer.name}: {str(error).rpartition(peer.name)[2].lstrip(': ')}"
        else:
            own = self.identity
            if not (difference := _difference(own, other, shard)):
                if history.is_outdated(own.shard, own.history, other.history):
                    raise history.outdated_error(own.shard, peer.name)
                if history.is_outdated(shard, other.history, own.history):
                    # It stops once it hears from this one.
                    return f"{peer.name}, whose data folder is from an earlier time"
                self._heard[shard], self._histories[shard] = other.store_id, other.history
                return None
            # A shard that is in a cluster outranks one that is not; between equals, the one that ran first stays.
            yields = newcomer if settled == bool(other.roster) else not settled
        if yields:
            raise Conflict(f"cannot join the cluster: {peer.name} {difference}")
        return f"{peer.name}, which {difference}"


def _difference(own: pb.Identity, other: pb.Identity, shard: int) -> str:
    machines = len(own.peers)
    if other.peers != own.peers:
        theirs = f"--peers {','.join(other.peers)}" if other.peers else "no --peers"
        return f"has {theirs}, but this machine has --peers {','.join(own.peers)}; give all the same list"
    if other.shards != own.shards:
        return (
            f"is on a machine with {other.shards // machines} shard(s), but this one has {own.shards // machines}; "
            "give all the same --shards"
        )
    if other.shard != shard:
        return (
            f"says that it is shard {other.shard}; give each machine its own place in --peers as its --rank"
        )
    if other.durable != own.durable:
        return "differs from this machine about --in-memory; give it to all or to none"
    if other.optimizers != own.optimizers:
        return (
            f"has the added optimizers {list(other.optimizers)}, but this machine has {list(own.optimizers)}; "
            "give all the same --optimizers"
        )
    advice = "put the right folder back, or start every machine on an empty one and restore a checkpoint"
    if own.roster and other.roster and own.roster != other.roster:
        return f"has a data folder from another cluster than this machine's; {advice}"
    if other.roster and other.roster[own.shard] != own.store_id:
        return f"knew this machine with other data: its data folder was wiped or replaced, or it had none; {advice}"
    if own.roster and own.roster[shard] != other.store_id:
        return f"has lost its data; {advice}"
    return ""
