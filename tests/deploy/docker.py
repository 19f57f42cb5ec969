"""`make docker-check`: run the commands of docs/deploy.md on this machine's Docker engine.

The check is a Compose project with a random name. It builds an image of its own and starts with empty volumes, and at
the end it removes both. It needs the ports that docker-compose.yml publishes to be free.
"""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import embedshard as es

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "deploy.md").read_text()
ADDRESS = "localhost:7400"
TIMEOUT = 3600  # seconds for a command or a request; an emulated machine builds and compiles slowly
IDS = np.array([7, 2**60, -3])
GRADIENTS = np.arange(12, dtype=np.float32).reshape(3, 4)


class Project:
    """Runs shell commands in which `docker compose` means the check's own project, whatever the user has configured."""

    def __init__(self):
        self.name = f"embedshard-check-{secrets.token_hex(4)}"
        self._started = time.monotonic()
        self._environment = os.environ | {
            "COMPOSE_PROJECT_NAME": self.name,
            "COMPOSE_FILE": str(ROOT / "docker-compose.yml"),  # and so no override file
            "COMPOSE_DISABLE_ENV_FILE": "true",
            "COMPOSE_PROFILES": "",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }

    def say(self, text):
        print(f"[{time.monotonic() - self._started:5.0f} s] {text}", flush=True)

    def run(self, command, **options):
        self.say("$ " + command.strip().replace("\n", "\n          $ "))
        options = {"cwd": ROOT, "check": True, "timeout": TIMEOUT, **options}
        return subprocess.run(
            ["sh", "-ec", command], env=self._environment, stdin=subprocess.DEVNULL, text=True, **options
        )

    def output(self, command):
        return self.run(command, stdout=subprocess.PIPE).stdout

    def run_documented(self, command, **options):
        assert command in PAGE, f"docs/deploy.md does not show `{command}`"
        self.run(command, **options)

    def volumes(self):
        return self.output(f"docker volume ls --quiet --filter name={self.name}_").split()

    def check_that_it_shares_nothing(self):
        """Removing the project's volumes is safe only if Compose names all of them after the project."""
        config = json.loads(self.output("docker compose config --format json"))
        names = [config["name"], *(volume["name"] for volume in config["volumes"].values())]
        if shared := [name for name in names if not name.startswith(self.name)]:
            sys.exit(f"docker-check did not start: it would share {', '.join(shared)} with other deployments")


def check(project, folder):
    first_commands = re.search(r"(?s)```sh\n(.*?)```", PAGE)[1]
    project.run(f'{first_commands}printf %s "$EMBEDSHARD_TOKEN" > "{folder}/token"')

    with es.connect(ADDRESS, token=(folder / "token").read_text(), timeout=TIMEOUT) as client:
        project.say("Pushing through the published port")
        table = client.create_table("kept", 4, optimizer=es.SGD(lr=1), initializer=es.Zeros())
        table.push(IDS, GRADIENTS)
        client.flush()
        np.testing.assert_array_equal(table.lookup(IDS), -GRADIENTS)

        project.run_documented("docker compose kill server")
        project.run_documented("docker compose up --detach --wait")
        project.say("Reading the recovered rows, and pushing again with the same client")
        np.testing.assert_array_equal(table.lookup(IDS), -GRADIENTS)
        table.push(IDS, GRADIENTS)

    project.run_documented("docker compose exec server embedshard checkpoint NAME")
    project.run_documented("docker compose cp server:/var/lib/embedshard/checkpoints .", cwd=folder)
    saved = es.open_checkpoint(folder / "checkpoints" / "NAME").table("kept")
    assert saved.step == 2, f"the checkpoint has {saved.step} steps after two pushes"
    np.testing.assert_array_equal(saved.lookup(IDS), -2 * GRADIENTS)

    project.run_documented("docker compose down")
    assert f"{project.name}_data" in project.volumes(), "`docker compose down` deleted the tables"


def main():
    for name in [name for name in os.environ if name.startswith("EMBEDSHARD_")]:
        del os.environ[name]  # the user's settings are for another server
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the project is removed then too
    project = Project()
    if project.run(
        "docker compose version && docker version --format '{{.Server.Version}}'", check=False
    ).returncode:
        sys.exit("docker-check needs a running Docker engine, and Docker Compose 2 or later")
    project.check_that_it_shares_nothing()
    try:
        with tempfile.TemporaryDirectory() as folder:
            check(project, Path(folder))
    except Exception:
        project.run("docker compose logs", check=False)
        raise
    finally:
        project.run("docker compose down --volumes --rmi local", check=False)
    assert not project.volumes(), "`docker compose down --volumes` left volumes behind"
    project.say("docker-check passed")


if __name__ == "__main__":
    main()
