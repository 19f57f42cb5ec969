"""A pytest plugin for `gpu_check`. It skips a test, or a file of tests, that imports a package which is missing."""

from collections.abc import Generator
from importlib.util import find_spec
from typing import Any

import pytest


def _skip_if_a_package_is_missing(report: Any, error: BaseException | None, file: object) -> None:
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    # If the top-level package is there, the import itself is wrong, and that is a failure.
    if isinstance(error, ModuleNotFoundError) and error.name and not find_spec(error.name.partition(".")[0]):
        report.outcome, report.longrepr = "skipped", (str(file), 0, f"Skipped: needs the module {error.name}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if report.failed:
        _skip_if_a_package_is_missing(report, report.call.excinfo.value, collector.path)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if report.failed and call.excinfo:
        _skip_if_a_package_is_missing(report, call.excinfo.value, item.path)
    return report
