"""The Compose files, as far as they can be checked quickly and with no other program. `make docker-check` runs them."""

import re
from pathlib import PurePath

import pytest

import embedshard as es
from tests.deploy.containers import IMAGE, ROOT
from tests.deploy.project import COMPOSE, GPU, SERVICES, Project
from tests.libcuda import NO_DEVICE, build_driver


def test_services_run_with_their_own_commands_and_variables(tmp_path):
    project, text = Project(tmp_path), tmp_path / "text"
    text.write_text(" ".join(first + second for first in "abcde" for second in "vwxyz" * 40))
    with project.up(EMBEDSHARD_SHARDS="2") as server:
        project.write_rows()
        project.check_rows(shards=2)
        with pytest.raises(es.AccessDenied):
            es.connect(f"127.0.0.1:{project.port}", token="guessed")
        demo = project.container("demo", EMBEDSHARD_TEXT=str(text), EMBEDSHARD_STEPS="10").run()
        assert demo.returncode == 0, demo.stderr
        with project.connect() as client:
            assert client.table("demo-words").step == 20
            client.checkpoint("first")
    assert (project.volumes / "checkpoints" / "first").is_dir() and any((project.volumes / "data").iterdir())
    assert (project.volumes / "token" / "token").read_text().strip() not in server.output()
    assert server.run(SERVICES["server"]["healthcheck"]["test"][1:]).returncode == 1


def test_with_the_gpu_file_the_server_still_runs_other_commands(tmp_path):
    done = Project(tmp_path).container("server", GPU | {"command": ["reshard", "--help"]}).run()
    assert done.returncode == 0 and "--shards" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("command", "variables"), [([], {}), ([], {"EMBEDSHARD_SHARDS": "2"}), (["--shards=2"], {})]
)
def test_with_the_gpu_file_the_server_does_not_start_without_a_gpu(tmp_path, command, variables):
    project = Project(tmp_path)
    build_driver(project.driver / "lib64", status=NO_DEVICE)
    done = project.container("server", GPU | {"command": ["serve", *command]}, **variables).run()
    assert done.returncode == 1 and re.fullmatch(
        r"embedshard: .* needs an NVIDIA GPU.*error 100.*\n", done.stderr
    )
    assert not any((project.volumes / "data").iterdir())


def test_the_image_finds_a_driver_that_is_mounted_at_usr_local_nvidia(tmp_path):
    project = Project(tmp_path)
    build_driver(project.driver / "lib64")
    done = project.container("server").run(["python", "-m", "embedshard_server.gpu_probe"])
    assert done.stdout == "3\n", done.stderr


def test_all_that_the_server_writes_lies_in_a_volume_that_its_user_owns():
    uid = IMAGE.last["USER"].partition(":")[0]
    assert int(uid) and IMAGE.last["RUN"].startswith(f"install -d -o {uid} ")
    assert SERVICES["prometheus"]["user"] == IMAGE.last["USER"]
    mounted = {mount.split(":")[1] for mount in SERVICES["server"]["volumes"]}
    assert mounted <= set(IMAGE.last["RUN"].split())
    variables = IMAGE.environment | SERVICES["server"]["environment"]
    paths = {
        name: PurePath(value) for name, value in variables.items() if re.search("(HOME|_DIR|_FILE)$", name)
    }
    assert {"NUMBA_CACHE_DIR", "CUPY_CACHE_DIR"} < paths.keys()
    assert all(any(map(path.is_relative_to, mounted)) for path in paths.values())


def test_ports_are_on_loopback_images_are_pinned_and_mounts_exist():
    assert re.search(r":\d+\.\d+\.\d+-", IMAGE.last["FROM"])
    for service in SERVICES.values():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(re.fullmatch(r"127\.0\.0\.1:([\d-]+):\1", port) for port in service.get("ports", ()))
        for source in (mount.split(":")[0] for mount in service["volumes"]):
            assert source in COMPOSE["volumes"] or (ROOT / source).exists()
