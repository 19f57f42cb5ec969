"""`make compose-check`: it needs docker-compose, prometheus and a C compiler, and no Docker engine."""

import json
import os
import urllib.request
from contextlib import suppress

import pytest

from tests.deploy.containers import ROOT, Container, output_of, translated
from tests.deploy.project import GPU, SERVICES, Project
from tests.libcuda import build_driver

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize(
    ("profile", "added"),
    [
        ("", []),
        ("demo", ["demo"]),
        ("monitoring", ["prometheus", "grafana"]),
        ("*", ["demo", "prometheus", "grafana"]),
    ],
)
def test_compose_accepts_the_files(profile, added, gpu):
    files = ["-f", "docker-compose.yml", "-f", "deploy/gpu.yml"] if gpu else []
    environment = {"PATH": os.environ["PATH"], "COMPOSE_PROFILES": profile}
    config = json.loads(
        output_of("docker-compose", *files, "config", "--format=json", cwd=ROOT, env=environment)
    )
    assert config["services"].keys() == {"server", *added}
    server = config["services"]["server"]
    assert config["volumes"]["data"]["name"] == "embedshard_data"
    assert [port["target"] for port in server["ports"]] == [*range(7400, 7416), 9400]
    if gpu:
        assert server["build"] == {
            "context": str(ROOT),
            "dockerfile": "Dockerfile",
            "args": {"EXTRAS": "s3,cuda13"},
        }
        devices = server["deploy"]["resources"]["reservations"]["devices"]
        assert devices == [{"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}]


def test_the_gpu_switch_gives_each_card_a_shard_and_keeps_the_rows(tmp_path):
    """A stand-in for the driver counts three cards, and the shards stay on the CPU."""
    project = Project(tmp_path)
    build_driver(project.driver / "lib64")
    with project.up(GPU):  # as a first start; there is nothing to convert
        project.write_rows()
    with project.up():
        project.check_rows(shards=1)
    with project.up(GPU):
        project.check_rows(shards=3)
    with project.up():
        project.check_rows(shards=3)


def test_prometheus_scrapes_the_server_with_the_read_only_token(tmp_path):
    project = Project(tmp_path)
    address, mounts = f"127.0.0.1:{project.port + 17}", project.mounts("prometheus")
    inside, config = next(iter(mounts.items()))
    mounts[inside] = tmp_path / config.name
    mounts[inside].write_text(translated(config.read_text(), mounts | project.network))
    command = ["prometheus", *SERVICES["prometheus"]["command"], f"--web.listen-address={address}"]

    def scraped():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            suppress(OSError),
            opener.open(f"http://{address}/api/v1/label/table/values", timeout=5) as reply,
        ):
            return "kept" in json.load(reply)["data"]

    with project.up(), Container(tmp_path / "prometheus", command, {}, mounts).running() as prometheus:
        project.write_rows()
        prometheus.wait_until(scraped)
