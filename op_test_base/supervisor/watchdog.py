"""Tell the supervisor each step before it is taken, with a deadline that suits this device."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace

from op_test_base.core.attempt import Attempt, Note, Step
from op_test_base.core.problem import Problem
from op_test_base.supervisor import child

_FIRST_SECONDS = 60.0  # a kernel may be compiled at its first call
_LEAST_SECONDS = 10.0
_AFTER_A_HANG_SECONDS = 3.0
_SLOWER_THAN_SO_FAR = 10
_SLOWER_THAN_THE_REFERENCE = 100


class Watchdog:
    """Of one attempt at one test. Without an attempt, as under plain unittest, nobody is told anything.

    `warm` holds the kernels that have run in this process, and is shared with the watchdogs of other tests.
    """

    def __init__(self, attempt: Attempt | None = None, warm: set[object] | None = None) -> None:
        self.is_on, self.attempt = attempt is not None, attempt or Attempt()
        self.slowest = self.attempt.slowest
        self._warm = set() if warm is None else warm
        self._steps: list[Step] = []  # in a test written by hand, one may be taken inside another

    @contextlib.contextmanager
    def taking(self, step: Step, effort: float | None = 0.0) -> Iterator[None]:
        """`effort` is the seconds that the reference took; None leaves the step to the test's own timeout."""
        if not self.is_on:
            yield
            return
        key = (*step.kernels, step.dtype, step.variant and step.variant.mode)
        if step.variant and effort is not None:
            least = _LEAST_SECONDS if key in self._warm else _FIRST_SECONDS
            least = _AFTER_A_HANG_SECONDS if set(step.kernels) & set(self.attempt.hung) else least
            seconds = max(least, _SLOWER_THAN_SO_FAR * self.slowest) + _SLOWER_THAN_THE_REFERENCE * effort
            step = replace(step, seconds=seconds)
        self._steps.append(step)
        _announce(step)
        started = time.perf_counter()
        try:
            yield
        finally:
            self._steps.pop()
            _announce(self._steps[-1] if self._steps else None, keeps_note=step.call is not None)
            if step.seconds:
                self._warm.add(key)
                self.slowest = max(self.slowest, time.perf_counter() - started)

    def leave_step(self) -> None:
        """From here on, a death is in the test's own code."""
        if self.is_on:
            child.note(Note())

    def abandon(self, problem: Problem) -> None:
        """The device is unusable after this problem. Under a runner, the test goes on in a fresh process."""
        if self.is_on and problem.call is not None:
            child.note(Note(problem=problem))
            os._exit(0)


def _announce(step: Step | None, keeps_note: bool = False) -> None:
    """A call's step stands until the next, since a spoiled heap kills the process as tensors are freed."""
    if step or not keeps_note:
        child.note(Note(step))
    child.allow(step.seconds if step else None)
