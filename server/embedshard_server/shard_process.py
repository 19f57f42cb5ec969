"""The program of one shard: open, report the port, recover, learn the other shards' ports, serve until stopped."""

import gc
import logging
import os
import resource
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NoReturn

from embedshard.errors import Conflict, Error
from embedshard_server import ulimits
from embedshard_server.children import Parent
from embedshard_server.config import ShardConfig
from embedshard_server.logs import event, logging_as

_REPORT_INTERVAL = 1.0


def main() -> None:
    ulimits.shrink_stacks()
    parent = Parent()
    fields = parent.receive()
    fields.update(optimizer_modules=tuple(fields["optimizer_modules"]), peers=tuple(fields["peers"]))
    config = ShardConfig(**fields)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each client has a socket
    logging.captureWarnings(bool(config.log_format))
    with logging_as(config.log_format, config.index):
        _serve(parent, config)


def _serve(parent: Parent, config: ShardConfig) -> None:
    def fail(error: Error) -> NoReturn:
        if isinstance(error, Conflict):
            parent.send({"conflict": str(error)})
        parent.fail(error)

    try:
        gc.disable()  # what is imported stays, so no collection need ever look at it
        from embedshard_server.rpc.shard import Shard  # slow, so only once we would notice being orphaned

        gc.freeze()
        gc.enable()
        shard = Shard(config)
        parent.send({"port": shard.port, "device": shard.device})
        with ThreadPoolExecutor(1) as thread:
            recovery, progress = thread.submit(shard.recover), shard.progress
            while wait([recovery], _REPORT_INTERVAL).not_done:
                if progress != (progress := shard.progress):
                    parent.send({"progress": progress})
            recovery.result()
        shard.start(parent.receive()["ports"], fail)
    except Error as error:
        fail(error)
    event(
        "start",
        f"started on port {shard.port}, on {shard.device}",
        port=shard.port,
        device=shard.device,
        pid=os.getpid(),
    )
    parent.send({"serving": True})
    parent.wait_for_stop(lambda: {"readings": shard.readings()})
    shard.stop()
    parent.exit(0)


if __name__ == "__main__":
    main()
