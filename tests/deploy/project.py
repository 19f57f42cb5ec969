"""docker-compose.yml's services as plain processes."""

from contextlib import contextmanager

import numpy as np
import yaml

import embedshard as es
from tests.deploy.containers import IMAGE, ROOT, Container, free_ports

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
SERVICES = COMPOSE["services"]
GPU = yaml.safe_load((ROOT / "deploy" / "gpu.yml").read_text())["services"]["server"]
IDS = np.arange(100)


class Project:
    """Its volumes are folders. Other containers find the server at 127.0.0.2, and the host at 127.0.0.1."""

    def __init__(self, folder):
        self.volumes, self._folder = folder / "volumes", folder
        self.driver = folder / "nvidia"  # where Google Kubernetes Engine mounts it
        self.port = port = free_ports(18)
        self.network = {"7400": port, "9400": port + 16, "server": "127.0.0.2"}
        for name in COMPOSE["volumes"]:
            (self.volumes / name).mkdir(parents=True)

    def container(self, name, override=None, **variables):
        service = SERVICES[name] | (override or {})
        replacements = self.mounts(name) | self.network | {"/usr/local/nvidia": self.driver}
        command = [*service.get("entrypoint", IMAGE.entrypoint), *service.get("command", IMAGE.command)]
        own = {name: value for name, value in service.get("environment", {}).items() if value is not None}
        environment = IMAGE.environment | own | variables
        command = [word.replace("$$", "$") for word in command]
        return Container(self._folder / name, command, environment, replacements)

    def mounts(self, name):
        pairs = (mount.split(":")[:2] for mount in SERVICES[name]["volumes"])
        return {target: (ROOT if source[0] == "." else self.volumes) / source for source, target in pairs}

    @contextmanager
    def up(self, override=None, **variables):
        service = SERVICES["server"]
        container = self.container("server", override, **{"EMBEDSHARD_DEVICES": "cpu", **variables})
        with container.running(int(service["stop_grace_period"].removesuffix("s"))):
            container.wait_for(service["healthcheck"]["test"][1:])
            yield container

    def connect(self, host="127.0.0.1", volume="token"):
        return es.connect(f"{host}:{self.port}", token=(self.volumes / volume / "token").read_text())

    def write_rows(self):
        with self.connect() as client:
            client.create_table("kept", 1).assign(IDS, IDS[:, None])

    def check_rows(self, shards):
        """As a reader in another container."""
        with self.connect("127.0.0.2", "read-token") as client:
            assert (client.table("kept").lookup(IDS)[:, 0] == IDS).all()
            assert [shard.rows > 0 for shard in client.status().shards] == [True] * shards
