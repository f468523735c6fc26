"""The ways a test or a command ends other than by passing."""

from __future__ import annotations

import difflib
import traceback
import unittest
from collections.abc import Iterable

_AROUND_A_TEST = ("op_test_base.runner", "op_test_base.sources.classic.traced")
_MOST_MESSAGE = 12_000
_MACHINERY = (
    "unittest",
    "_pytest",
    "pluggy",
    "importlib",
    "parameterized",
    "_frozen_importlib",
    "contextlib",
    "runpy",
    "op_test_base.capture.running",
    "op_test_base.capture.hooks",
)


class SetupError(Exception):
    """A wrong call, a bad file or a broken environment: nothing can be said about the kernels."""


class Unsupported(unittest.SkipTest):
    """The device has no such kernel, so Paddle would use the CPU. A skip to unittest and pytest."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"unsupported: {reason}")
        self.reason = reason


class StopTest(Exception):
    """The test cannot go on. Its problems say why."""


class Reported(AssertionError):
    """A failure that the test's result already holds as a Problem."""


def did_you_mean(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a sentence about a wrong name, or nothing if no choice is near."""
    close = difflib.get_close_matches(name.lower(), sorted(choices), n=1, cutoff=cutoff)
    return f"; did you mean `{close[0]}`?" if close else ""


def first_line(error: BaseException) -> str:
    """The error on one line, without the C++ stack that Paddle may put first."""
    lines = [line.strip() for line in str(error).rpartition("Error Message Summary:")[2].splitlines()]
    return f"{type(error).__name__}: {next((line for line in lines if line.strip('-')), '')[:200]}"


def explain(error: BaseException) -> str:
    """The error first, then the frames that led to it, without the test machinery's own."""
    ours = ("op_test_base",) if isinstance(error, AssertionError) else _AROUND_A_TEST
    frames = [
        (frame, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith((*_MACHINERY, *ours))
    ]
    text = "".join(traceback.format_exception_only(error)).strip().removeprefix("AssertionError: ").strip()
    if len(text) > _MOST_MESSAGE:
        text = f"{text[: _MOST_MESSAGE // 2]}\n[...]\n{text[-_MOST_MESSAGE // 2 :]}"
    return "".join([text, "\n", *traceback.StackSummary.extract(iter(frames[-12:])).format()]).rstrip()
