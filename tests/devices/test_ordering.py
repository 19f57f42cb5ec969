"""`CudaDevice` waits wherever it must, and the emulated card notices when it does not."""

import ast
import inspect
from collections import Counter
from types import ModuleType

import pytest

from embedshard.errors import Full
from embedshard_server.devices import cuda
from embedshard_server.devices.base import DeviceFault
from embedshard_server.devices.memory_plan import plan_memory
from tests.devices.scenarios import SCENARIOS
from tests.emulation import EmulatedDriver, emulated_device

ORDERING = ("record", "wait", "synchronize", "_keep")


def orderings(tree):
    """The statements that order work, or keep its memory alive, under names like `fetch-record-1`."""
    found, seen = {}, Counter()
    for function in ast.walk(tree):
        for statement in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(attr=what))) if what in ORDERING:
                    found[statement] = f"{function.name}-{what}"  # the innermost function comes last
    named = {}
    for statement, name in found.items():
        seen[name] += 1
        named[f"{name}-{seen[name]}"] = statement
    return named


def opener_without(name):
    """Like `emulated_device`, from a copy of the device's source in which one statement does nothing."""
    tree, module = ast.parse(inspect.getsource(cuda)), ModuleType("mutant")
    if name:
        orderings(tree)[name].value = ast.Constant(None)
    exec(compile(ast.fix_missing_locations(tree), cuda.__file__, "exec"), vars(module))
    return lambda **card: module.CudaDevice(EmulatedDriver(**card), plan_memory(1))


def run_all(open_device):
    for scenario in SCENARIOS:
        scenario(open_device)


NAMES = list(orderings(ast.parse(inspect.getsource(cuda))))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_rows_are_right_however_late_the_card_works(scenario):
    scenario(emulated_device)


def test_the_copy_of_the_source_works_and_has_every_kind_of_ordering():
    run_all(opener_without(None))
    assert {name.split("-")[1] for name in NAMES} == set(ORDERING)


@pytest.mark.parametrize("name", NAMES)
def test_a_scenario_fails_without(name):
    with pytest.raises((AssertionError, DeviceFault, Full)):
        run_all(opener_without(name))
