"""A test of a device as a unittest case: keep its tally, and report each bad call as a subtest."""

from __future__ import annotations

import contextlib
import inspect
import os
import shlex
import unittest
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

from op_test_base.backend import current, internals
from op_test_base.core import settings
from op_test_base.core.errors import Reported, StopTest
from op_test_base.core.problem import Problem
from op_test_base.core.subject import Subject
from op_test_base.core.tally import Tally
from op_test_base.engine.context import Context
from op_test_base.engine.limits import check_conditions
from op_test_base.formats import device_file
from op_test_base.formats.header import SUITE
from op_test_base.probes.health import health_of
from op_test_base.sources import nothing_passed
from op_test_base.sources.checker import Checker
from op_test_base.supervisor.watchdog import Watchdog

__unittest = __tracebackhide__ = True


class DeviceTestCase(unittest.TestCase):
    """Its own names are private, since a vendor's subclass may set any public one."""

    @cached_property
    def _tally(self) -> Tally:
        return Tally()

    @cached_property
    def _watchdog(self) -> Watchdog:
        return Watchdog()

    def _supervise(self, watchdog: Watchdog) -> None:
        """For the runner, before it runs the test."""
        self._watchdog = watchdog
        health_of(current()).adopt(watchdog.attempt.findings)

    def run(self, result: Any = None) -> Any:
        self._tally = Tally()  # a test may be run more than once
        try:
            return super().run(result)
        finally:
            if not self._watchdog.is_on:
                nothing_passed.count(self, self._tally.result, result)

    def _context(self, subject: Subject) -> Context:
        if not self._watchdog.is_on:  # the runner has checked them, against the tests of every file
            _check_names_in(device_file.current().path)
        return Context(current(), subject, f"{type(self).__name__}.{self._testMethodName}", self._watchdog)

    def _checker(self, subject: Subject) -> Checker:
        return Checker(self._context(subject), self._tally)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Around a test's body. Each problem that it leaves fails a subtest of its own."""
        try:
            with contextlib.suppress(StopTest, Reported):
                yield
        except unittest.SkipTest:
            if not self._tally.result.problems:
                raise
        finally:
            self._report_probes()
        for problem in self._tally.result.problems:
            with self.subTest(problem.fingerprint):
                raise self._failure(problem)

    def _report_probes(self) -> None:
        """The runner reports a wrong probe under its own name. Without one, the first test has to."""
        for finding in health_of(current()).take_unreported():
            if finding.problem:
                with self.subTest(finding.probe.title):
                    raise self._failure(finding.problem)

    def _failure(self, problem: Problem) -> Reported:
        return Reported(
            f"{problem.describe(current().name, self._tally.result.dtype)}\n  rerun: {self._rerun_command()}"
        )

    def _rerun_command(self) -> str:
        module = type(self).__module__
        source = getattr(inspect.getmodule(type(self)), "__file__", None)
        place = (
            module.replace(".", "/") + ".py"
            if module.startswith(f"{SUITE}.") or not source
            else os.path.relpath(source)
        )
        words = ["npu-qualify", "run", f"{place}::{type(self).__name__}::{self._testMethodName}"]
        words += ["--device", current().name, "--level", settings.level(), "--seed", str(settings.seed())]
        if os.environ.get(settings.DEVICE_FILE):
            words += ["--device-file", os.environ[settings.DEVICE_FILE]]
        return shlex.join(words + ["--fluid"] * settings.fluid())


@cache
def _check_names_in(path: str) -> None:
    if path:
        known = {*internals.registry.kernel_names(), *current().custom_operators()}
        device_file.current().check_names(known)
        check_conditions()
