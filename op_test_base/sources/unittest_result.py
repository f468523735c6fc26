"""From what unittest reports of one test, and the test's tally, to its Result."""

from __future__ import annotations

import math
import unittest
from dataclasses import replace
from typing import Any

from op_test_base.backend.errors import missing_kernel
from op_test_base.core.errors import Reported, SetupError, explain
from op_test_base.core.problem import Problem, call_hash
from op_test_base.core.result import Result
from op_test_base.core.tally import Tally
from op_test_base.core.vocabulary import Kind, Status


class UnittestResult(unittest.TestResult):
    """Keeps only text, since an exception holds its frames, and they hold the test's tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._errors: list[tuple[str, Kind, str]] = []  # outside the engine: what tells it apart, kind, text
        self.skips: list[str] = []
        self._broken: str | None = None
        self._is_reported = False
        self._absent: str | None = None  # a kernel that the test needs, and that neither device nor CPU has
        self._shown: Result | None = None

    @property
    def texts(self) -> list[str]:
        """Of the errors that the engine knows nothing of."""
        return [text for _, _, text in self._errors] + ([self._broken] if self._broken else [])

    @property
    def has_passed(self) -> bool:
        return not (self.texts or self.skips or self._is_reported or self._absent)

    def run(self, case: unittest.TestCase) -> None:
        try:
            case(self)
        finally:
            if isinstance(tally := getattr(case, "_tally", None), Tally):
                self._shown = tally.result

    def add(self, error: BaseException, context: str = "") -> None:
        if isinstance(error, SetupError):
            self._broken = str(error)
        elif isinstance(error, unittest.SkipTest) or type(error).__name__ == "Skipped":  # pytest's
            self.skips.append(str(error))
        elif isinstance(error, Reported):
            self._is_reported = True
        elif not isinstance(error, AssertionError) and (kernel := missing_kernel(error)):
            self._absent = kernel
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
        self.skips.append(str(reason))

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self.skips.append("marked as an expected failure: " + explain(err[1]))

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._errors.append(("", Kind.ERROR, "marked as an expected failure, but it passed"))

    def result(self, listed: Result) -> Result:
        """`listed` is what was known before the test ran. Raises SetupError if the run cannot go on."""
        if self._broken:
            raise SetupError(self._broken)
        shown = self._shown or listed
        result = replace(
            shown,
            id=listed.id,
            plain=listed.plain and not shown.kernels,
            kernels=shown.kernels or listed.kernels,
            dtype=shown.dtype or listed.dtype,
            problems=list(shown.problems) if self._is_reported else [],  # else the test has caught them
            units=shown.units if shown.units is None or math.isfinite(shown.units) else None,
        )
        for what, kind, text in self._errors:
            problem = Problem.of_test(
                kind, result.kernels, call_hash(listed.id.partition("::")[2], what), text
            )
            result.problems.append(problem.suspecting([] if kind is Kind.ERROR else result.kernels))
        if result.problems:
            return replace(result, status=Status.FAIL, message="")
        if self._absent:
            reason = f"the test needs a kernel {self._absent} that is not there for its place and dtype"
            return replace(result, status=Status.UNSUPPORTED, message=reason)
        if self.skips:
            is_unsupported = result.status is Status.UNSUPPORTED
            return result if is_unsupported else replace(result, status=Status.SKIPPED, message=self.skips[0])
        if not result.compared:  # so it credits no kernel
            return Result(listed.id, Status.PASS, plain=True, calls=result.calls)
        return replace(result, status=Status.PASS, message="")
