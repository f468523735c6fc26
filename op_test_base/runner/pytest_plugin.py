"""Under plain pytest: set the device up before any file can import Paddle, and refuse an empty success."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from op_test_base import bootstrap
from op_test_base.core.errors import SetupError
from op_test_base.sources import nothing_passed

_PROPERTY = "npu-qualify"


def pytest_load_initial_conftests() -> None:
    try:
        bootstrap.prepare()
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Verdict())


class _Verdict:
    def __init__(self) -> None:
        self._marks: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """A test's properties reach the controlling process under xdist too."""
        test = getattr(item, "instance", None)
        try:
            return (yield)
        finally:
            if mark := nothing_passed.mark_of(test):
                item.user_properties.append((_PROPERTY, mark.value))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._marks.update(str(mark) for name, mark in report.user_properties if name == _PROPERTY)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if nothing_passed.is_empty_handed(self._marks) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if nothing_passed.is_empty_handed(self._marks):
            terminalreporter.write_line(nothing_passed.NOTHING_PASSED, red=True)
