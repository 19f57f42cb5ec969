"""The image's pinned versions agree with pyproject.toml. `make pins` writes them anew."""

import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.deploy.containers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
CUDA_EXTRAS = [extra for extra in EXTRAS if extra.startswith("cuda")]


def requirements(*extras):
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]
    return {canonicalize_name(each.name): each.specifier for each in map(Requirement, lines)}


@pytest.mark.parametrize("cuda", CUDA_EXTRAS)
def test_all_that_an_image_can_install_is_pinned_to_a_version_that_the_project_allows(cuda):
    lines = (ROOT / "deploy" / "pins" / f"{cuda}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for name, allowed in requirements(cuda, *EXTRAS.keys() - {"test", *CUDA_EXTRAS}).items():
        assert name in pins and pins[name] in allowed, (
            f"{name}{allowed} is not what is pinned; run `make pins`"
        )


@pytest.mark.parametrize("name", ["grpcio", "numba", "torch"])
def test_packages_whose_internals_are_used_stop_at_the_release_that_is_tested(name):
    tested, allowed = Version(version(name)), requirements("torch")[name]
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}" not in allowed
