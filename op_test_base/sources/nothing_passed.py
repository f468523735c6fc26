"""Under plain unittest and pytest, a run in which the device had no kernel to test is no success."""

from __future__ import annotations

import unittest
from collections.abc import Collection
from typing import Any

from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Word

NOTHING_PASSED = (
    "NOTHING PASSED: no kernel test passed. The device lacks the kernels, or the tests were skipped."
)


class Mark(Word):
    PASSED = "passed"
    ATTEMPTED = "attempted"


def mark_of(test: object) -> Mark | None:
    """Of a test of a device that has run."""
    return getattr(test, "_device_mark", None)


def count(test: unittest.TestCase, shown: Result, result: Any) -> None:
    if not (shown.kernels or shown.missing or shown.callbacks):
        return
    mark = vars(test)["_device_mark"] = Mark.PASSED if shown.compared else Mark.ATTEMPTED
    if isinstance(result, unittest.TestResult):
        if not hasattr(result, "_device_marks"):
            _judge_at_the_end(result)
        vars(result)["_device_marks"].add(mark)


def is_empty_handed(marks: Collection[str]) -> bool:
    return bool(marks) and Mark.PASSED not in marks


def _judge_at_the_end(result: unittest.TestResult) -> None:
    """unittest has no hook for a verdict on the whole run, other than this method of its result."""
    marks: set[Mark] = set()
    stop = result.stopTestRun

    def stop_and_judge() -> None:
        if is_empty_handed(marks) and result.wasSuccessful():
            verdict = unittest.FunctionTestCase(stop_and_judge, description="the verdict on the device")
            result.failures.append((verdict, NOTHING_PASSED))
        stop()

    vars(result).update(_device_marks=marks, stopTestRun=stop_and_judge)
