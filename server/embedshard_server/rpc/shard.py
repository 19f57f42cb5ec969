"""One shard: its device, store and gRPC server, put together."""

import logging
import secrets
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import grpc

from embedshard.errors import Error
from embedshard.threads import Threads
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.bfloat16 import compile_conversions
from embedshard.wire.endpoint import SERVICE, TRANSPORT_OPTIONS
from embedshard_server.config import ShardConfig
from embedshard_server.devices import open_device
from embedshard_server.devices.budget import Budget
from embedshard_server.devices.memory_plan import MemoryPlan, plan_memory
from embedshard_server.durability import history, tmpfs
from embedshard_server.durability.checkpoint_folder import CheckpointFolder
from embedshard_server.durability.folder import ShardFolder
from embedshard_server.durability.log import Log
from embedshard_server.durability.snapshots import Snapshots
from embedshard_server.durability.state import ShardState
from embedshard_server.durability.storage import Storage
from embedshard_server.health_protocol import HEALTH
from embedshard_server.kernels.custom import load_rules
from embedshard_server.logs import event
from embedshard_server.metrics.readings import Readings, take_readings
from embedshard_server.rpc.calls import CallWatch
from embedshard_server.rpc.catalog import Catalog
from embedshard_server.rpc.checkpoints import Checkpoints
from embedshard_server.rpc.door import Door
from embedshard_server.rpc.exchange import Exchanges
from embedshard_server.rpc.exports import Exports
from embedshard_server.rpc.guard import Guard
from embedshard_server.rpc.health import health_handler, reflection_pool
from embedshard_server.rpc.intake import Intake
from embedshard_server.rpc.jobs import Jobs
from embedshard_server.rpc.network import Network
from embedshard_server.rpc.roster import PATIENCE, Roster
from embedshard_server.rpc.service import Service
from embedshard_server.rpc.streams import MOST_CALLS, Streams
from embedshard_server.rpc.upkeep import Upkeep
from embedshard_server.sizes import format_size
from embedshard_server.store.store import Store, deal_buckets

_PEER_TIMEOUT = 60.0
_SMALL_BUDGET = 2**28
# Seconds for clients to acknowledge a stop. gRPC ends other connections with an error, which clients print.
_STOP_GRACE = 0.1


def _plan(config: ShardConfig) -> MemoryPlan:
    """An operator who gives a budget has allowed for other programs, and for folders on tmpfs."""
    sharers, on_gpu = len(config.neighbours), config.device != "cpu"
    if config.memory_budget:
        return plan_memory(sharers, None if on_gpu else config.memory_budget, on_gpu=on_gpu)
    folders = tmpfs.Folders(Path(config.data_dir).parent if config.data_dir else None, config.checkpoint_dir)
    plan = plan_memory(sharers, on_gpu=on_gpu, others=config.memory_of_others, tmpfs_copies=folders.copies)
    tmpfs.set_quota(folders, plan.files * sharers)
    is_small = plan.default_budget < min(_SMALL_BUDGET, plan.unshared_budget // 2)
    if is_small and config.index == config.neighbours[0]:
        logging.getLogger("embedshard").warning(
            "each shard's budget of host memory is only %s, since other programs hold %s%s; "
            "--memory-budget overrules that",
            format_size(plan.default_budget),
            format_size(config.memory_of_others),
            " and the server has folders on tmpfs" if folders.copies else "",
        )
    return plan


class Shard:
    """Creating it opens the device and binds the port, and raises `Error` if either fails."""

    def __init__(self, config: ShardConfig) -> None:
        self._config = config
        on_cpu = config.device == "cpu"
        memory = _plan(config)
        device = open_device(config.device, config.shards_on_device, config.memory_budget, memory)
        self.device = (
            device.name if on_cpu else f"{device.name} ({device.model}, {format_size(device.memory)})"
        )
        host_budget = (
            device.budget
            if on_cpu
            else Budget(
                memory.default_budget,
                "host memory for its index",
                memory.recovery_budget,
                memory.unshared_budget,
            )
        )
        owners = deal_buckets(config.shards)
        self._rules = load_rules(config.optimizer_modules)
        self._store = Store(device, host_budget, self._rules, owners, config.index)
        self._guard = Guard(config, lambda: (config.host, self.port))
        self._streams, self._stopping = Streams(), threading.Event()
        self._intake = Intake(memory.largest_write)
        self._threads = Threads(MOST_CALLS, in_caller=False)  # gRPC's one polling thread hands calls to these
        self._server = grpc.server(
            self._threads,  # type: ignore[arg-type]
            interceptors=[CallWatch(self._streams, self._guard)],
            options=[
                *TRANSPORT_OPTIONS,
                ("grpc.compression_enabled_algorithms_bitset", 1),  # none, or a small message could grow huge
                ("grpc.so_reuseport", 0),  # or two servers would share a port silently
            ],
            maximum_concurrent_rpcs=MOST_CALLS,
        )
        self._network = Network(config)
        self.port = self._network.listen(self._server)
        self._checkpoint_folder = CheckpointFolder(config.checkpoint_dir)
        # Made only when a restore needs it. The name is random, so that no other user can make it first.
        scratch = Storage(Path(tempfile.gettempdir(), f"embedshard-{secrets.token_hex(16)}"))
        self._storage = (
            ShardFolder(config.data_dir, config.cluster_id, config.index) if config.data_dir else scratch
        )
        self._state = ShardState(self._store, self._storage)
        self._state.journal.backlog = memory.backlog
        if self._state.folder:
            history.check_neighbours(self._state.folder, config.neighbours)
        self._snapshots: Snapshots | None = None

    @property
    def progress(self) -> int:
        """It moves for as long as `recover` gets on."""
        return self._state.progress

    def recover(self) -> None:
        """Bring back what is in the data folder, which takes time, and raise `Error` if that fails."""
        state = self._state
        if state.folder:
            end = state.recover()
            state.journal.log = log = Log(state.folder, end, state.journal.log.weight)
            self._snapshots = Snapshots(state, state.folder, log, self._config.log_limit)
            if not self._config.peers:  # before any shard starts, so that each notes the others' new runs
                history.begin_run(state.folder)

    def start(self, own_ports: list[int], fail: Callable[[Error], None]) -> None:
        """Start serving, given the ports on this machine. `fail` ends the shard if it later proves not to belong."""
        config, store, network = self._config, self._store, self._network
        ports = network.ports(own_ports)
        peers = network.dial(ports, _PEER_TIMEOUT)
        cluster = pb.Cluster(
            shard=config.index,
            hosts=network.hosts,
            ports=ports,
            buckets=store.owners.tolist(),
            durable=bool(config.data_dir),
        )
        others = network.dial(ports, PATIENCE) if config.peers else []
        roster = Roster(config, self._state, others, self._rules, fail)
        catalog = Catalog(self._state, peers)
        exchanges = Exchanges(
            config.cluster_id, store, self._state.journal, catalog, self._intake, self._streams
        )
        compile_conversions()
        self._door = Door(exchanges.serve)
        exchanges.offer_door = self._door.offer
        checkpoints = Checkpoints(
            self._state, catalog, peers, self._checkpoint_folder, probe=bool(config.peers)
        )
        jobs = Jobs(self._state, checkpoints.work, catalog.waits)
        exports = Exports(store, catalog, config.data_dir)
        service = Service(cluster, exchanges, peers, checkpoints, jobs, self._guard, roster, exports)
        neighbours = [peers[shard] for shard in config.neighbours if shard != config.index]
        health = health_handler(config.index, self._state.is_full, neighbours)
        self._server.add_generic_rpc_handlers([service.handler(), health])
        _enable_reflection(self._server)

        def joined(cluster_id: str) -> None:
            cluster.cluster_id = exchanges.cluster_id = cluster_id
            for peer in peers:
                peer.belongs_to(cluster_id, restarts=cluster.durable)
            arguments = self._stopping, fail
            threading.Thread(target=catalog.keep_in_step, args=arguments, name="catalog", daemon=True).start()

        roster.join(joined)
        if self._state.folder and config.peers:  # only now have the running machines checked the folder
            history.begin_run(self._state.folder)
        self._upkeep = Upkeep(self._state, roster, self._threads)
        threading.Thread(
            target=self._streams.watch, args=(self._stopping,), name="stalls", daemon=True
        ).start()
        self._server.start()

    def readings(self) -> Readings:
        own = {"open_streams": self._streams.count, "intake_bytes": self._intake.reserved}
        return take_readings(self._state) | own

    def stop(self) -> None:
        """End every call, and close the log. Clients keep what was not acknowledged."""
        self._stopping.set()
        self._server.stop(_STOP_GRACE).wait(_STOP_GRACE + 2)
        self._door.close()
        if self._snapshots:
            self._snapshots.stop()
        self._upkeep.stop()
        if not self._state.folder:
            self._storage.remove()


def _enable_reflection(server: grpc.Server) -> None:
    """Only tools such as grpcurl need it, and stock GPU images lack its package."""
    try:
        from grpc_reflection.v1alpha import reflection, reflection_pb2
    except Exception as error:  # a version that does not match protobuf's raises an error of protobuf's own
        event("no_reflection", f"gRPC's server reflection is off: {error}", level=logging.WARNING)
    else:
        services = [SERVICE.full_name, HEALTH, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, server, reflection_pool(reflection_pb2.DESCRIPTOR))
