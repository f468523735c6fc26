"""From what unittest reports of one test, and the test's evidence, to its Result."""

from __future__ import annotations

import dataclasses
import math
import traceback
import unittest
from collections.abc import Callable
from typing import Any

import pytest

from op_test_base.records.errors import SetupError, Unsupported
from op_test_base.records.evidence import Evidence, Subject
from op_test_base.records.results import Result

MESSAGE_LIMIT = 12_000
_HIDDEN_PACKAGES = ("unittest", "_pytest", "pluggy", "importlib", "parameterized", "_frozen_importlib")


def explain(error: BaseException) -> str:
    """The error first, then the frames that led to it, without the test machinery's own."""
    if isinstance(error, AssertionError) and type(error).__module__.startswith("op_test_base"):
        return str(error)  # a check's own failure says all that there is to say
    frames = [
        (frame, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if not (name := frame.f_globals.get("__name__", "")).startswith(_HIDDEN_PACKAGES)
        and not name.startswith(
            "op_test_base" if isinstance(error, AssertionError) else "op_test_base.runner"
        )
    ]
    text = "".join(traceback.format_exception_only(error)).strip().removeprefix("AssertionError: ")
    if len(text) > MESSAGE_LIMIT:
        text = f"{text[: MESSAGE_LIMIT // 2]}\n[...]\n{text[-MESSAGE_LIMIT // 2 :]}"
    stack = traceback.StackSummary.extract(iter(frames[-12:])).format()
    return "".join([text, "\n", *stack]).rstrip()


class Outcome(unittest.TestResult):
    """Keeps only text, since an exception holds its frames, and they hold the test's tensors."""

    def __init__(self, announce: Callable[..., None] = lambda **_: None) -> None:
        super().__init__()
        self.announce = announce  # given a classic test's kernels and dtype, in case it then crashes
        self.problems: list[str] = []
        self.skips: list[str] = []
        self.broken: str | None = None  # a SetupError: the run cannot go on
        self.evidence: Evidence | None = None

    def add(self, error: BaseException, context: str = "") -> None:
        if isinstance(error, SetupError):
            self.broken = str(error)
        elif isinstance(error, (unittest.SkipTest, pytest.skip.Exception)):
            self.skips.append(str(error))
        else:
            self.problems.append(context + explain(error))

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
        self.problems.append("marked as an expected failure, but it passed")

    def result(self, test_id: str, subject: Subject, plain: bool) -> Result:
        result = Result(test_id, "pass")
        result.status, result.message = self._status()
        evidence = self.evidence or Evidence()
        if result.status == "pass" and not evidence.samples:
            result.plain = True  # no kernel was witnessed, so none is credited
            return result
        for name, value in dataclasses.asdict(evidence).items():
            if name in vars(result):
                setattr(
                    result, name, None if isinstance(value, float) and not math.isfinite(value) else value
                )
        result.kernels = list(evidence.kernels or subject.kernels)
        result.dtype = evidence.dtype or subject.dtype
        result.plain = plain
        return result

    def _status(self) -> tuple[str, str]:
        if self.problems:
            more = [f"... and {len(self.problems) - 5} more"] if len(self.problems) > 5 else []
            return "fail", "\n\n".join(self.problems[:5] + more)
        for reason in self.skips:
            if reason.startswith(Unsupported.PREFIX):
                return "unsupported", reason.removeprefix(Unsupported.PREFIX)
        return ("skipped", self.skips[0]) if self.skips else ("pass", "")
