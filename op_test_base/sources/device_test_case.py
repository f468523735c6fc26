"""A test of a device as a unittest case: keep evidence, and report each bad call as a subtest."""

from __future__ import annotations

import contextlib
import inspect
import os
import shlex
import unittest
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from op_test_base.backend import current, internals
from op_test_base.core import settings
from op_test_base.core.errors import Reported
from op_test_base.core.evidence import Evidence
from op_test_base.core.problem import Problem
from op_test_base.core.subject import Subject
from op_test_base.engine.session import Session, Stop
from op_test_base.formats import device_file
from op_test_base.formats.header import SUITE
from op_test_base.probes import basics as probes
from op_test_base.sources import nothing_passed
from op_test_base.supervisor import progress

__unittest = __tracebackhide__ = True

_reported_probes: set[str] = set()


class DeviceTestCase(unittest.TestCase):
    @cached_property
    def evidence(self) -> Evidence:
        return Evidence()

    def run(self, result: Any = None) -> Any:
        self.evidence = Evidence()  # a test may be run more than once
        try:
            return super().run(result)
        finally:
            if not progress.is_supervised():
                nothing_passed.count(self.evidence, result)

    def _open(self, subject: Subject, forward: Sequence[str] = ()) -> Session:
        name = f"{type(self).__name__}.{self._testMethodName}"
        if not progress.is_supervised():  # the runner has checked them, against the tests of every file
            device_file.current().check_names_once(
                lambda: {*internals.registry.kernel_names(), *current().custom_operators()}
            )
        return Session(current(), subject, self.evidence, name, forward)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Around a test's body. Each problem that it leaves fails a subtest of its own."""
        try:
            with contextlib.suppress(Stop, Reported):
                yield
        except unittest.SkipTest:
            if not self.evidence.problems:
                raise
        finally:
            self._report_probes()
        for problem in self.evidence.problems:
            with self.subTest(problem.fingerprint):
                raise self._failure(problem)

    def _report_probes(self) -> None:
        """The runner reports a wrong probe under its own name. Without one, the first test has to."""
        for finding in () if progress.is_supervised() else probes.findings_so_far(current()):
            if finding.problem and finding.probe not in _reported_probes:
                _reported_probes.add(finding.probe)
                with self.subTest(finding.probe.title):
                    raise self._failure(finding.problem)

    def _failure(self, problem: Problem) -> Reported:
        return Reported(
            f"{problem.describe(current().name, self.evidence.dtype)}\n  rerun: {self._rerun_command()}"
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
