"""From what unittest reports of one test, and the test's evidence, to its Result."""

from __future__ import annotations

import math
import unittest
from typing import Any

from op_test_base.core.errors import Reported, SetupError, Unsupported, explain
from op_test_base.core.evidence import Evidence
from op_test_base.core.problem import Problem, call_hash, fingerprint
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.runner.orders import Listed


class UnittestResult(unittest.TestResult):
    """Keeps only text, since an exception holds its frames, and they hold the test's tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._errors: list[tuple[str, Kind, str]] = []  # outside the engine: what tells it apart, kind, text
        self._skips: list[str] = []
        self._broken: str | None = None
        self._is_reported = False
        self._evidence = Evidence()

    def run(self, case: unittest.TestCase) -> None:
        try:
            case(self)
        finally:
            if isinstance(evidence := getattr(case, "evidence", None), Evidence):
                self._evidence = evidence

    def add(self, error: BaseException, context: str = "") -> None:
        if isinstance(error, SetupError):
            self._broken = str(error)
        elif isinstance(error, unittest.SkipTest) or type(error).__name__ == "Skipped":  # pytest's
            self._skips.append(str(error))
        elif isinstance(error, Reported):
            self._is_reported = True
        else:
            kind = Kind.INVALID if isinstance(error, AssertionError) else Kind.ERROR
            self._errors.append((context + type(error).__name__, kind, context + explain(error)))

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.add(err[1])

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.add(err[1], subtest.id().removeprefix(test.id()).strip() + " ")

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self._skips.append(str(reason))

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._skips.append("marked as an expected failure: " + explain(err[1]))

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._errors.append(("", Kind.ERROR, "marked as an expected failure, but it passed"))

    def result(self, test: Listed) -> Result:
        """Raises SetupError if the run cannot go on. The controller words the message of the problems."""
        if self._broken:
            raise SetupError(self._broken)
        result, evidence = test.result("pass", ""), self._evidence
        evidence.kernels, evidence.dtype = evidence.kernels or result.kernels, evidence.dtype or result.dtype
        if not self._is_reported:  # the test expected them, and caught them
            evidence.problems.clear()
        result.adopt(evidence)
        result.units = result.units if result.units is None or math.isfinite(result.units) else None
        for what, kind, text in self._errors:
            name = fingerprint(result.kernels, call_hash(test.id.partition("::")[2], what), kind)
            suspects = [] if kind is Kind.ERROR else list(result.kernels)
            result.problems.append(Problem(Status.FAIL, suspects=suspects, fingerprint=name, message=text))
        if result.problems:
            result.status = "fail"
        elif unsupported := [reason for reason in self._skips if reason.startswith(Unsupported.PREFIX)]:
            result.status, result.message = "unsupported", unsupported[0].removeprefix(Unsupported.PREFIX)
        elif self._skips:
            result.status, result.message = "skipped", self._skips[0]
        elif not result.compared:  # so it credits no kernel
            return Result(test.id, "pass", plain=True, calls=result.calls)
        return result
