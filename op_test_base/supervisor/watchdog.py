"""Tell the supervisor each step before it is taken, with a deadline that suits this device."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace

from op_test_base.core.attempt import Attempt, Note, Step
from op_test_base.core.problem import Problem
from op_test_base.supervisor import child, patience

# Any call may be compiled, since nearly each has a new shape. Once a kernel has hung, it gets less.
_IDLE_SECONDS, _AFTER_A_HANG_SECONDS = 60.0, 3.0
_SLOWER_THAN_SO_FAR, _SLOWER_AFTER_A_HANG = 10, 3
_LEAST_COMPILATION_SECONDS = 0.5
_SLOWER_THAN_THE_REFERENCE = 100


class Watchdog:
    """Of one attempt at one test. Without an attempt, as under plain unittest, nobody is told anything."""

    def __init__(self, attempt: Attempt | None = None) -> None:
        self.is_on, self.attempt = attempt is not None, attempt or Attempt()
        self.slowest = self.attempt.slowest
        self.has_met_a_busy_card = False  # in a process that the test started
        self._steps: list[Step] = []  # in a test written by hand, one may be taken inside another

    @contextlib.contextmanager
    def taking(self, step: Step, effort: float | None = 0.0) -> Iterator[None]:
        """`effort` is the seconds that the reference took; None leaves the step to the test's own timeout."""
        if not self.is_on:
            yield
            return
        if step.variant and effort is not None:
            step = replace(step, seconds=self._seconds(step, effort))
        self._steps.append(step)
        self._announce(step)
        started = time.perf_counter()
        try:
            yield
        finally:
            self._steps.pop()
            if step.seconds:
                self.slowest = max(self.slowest, taken := time.perf_counter() - started)
                if taken > _LEAST_COMPILATION_SECONDS and not self._steps:
                    child.spare(taken)
            self._announce(self._steps[-1] if self._steps else None, keeps_note=step.call is not None)

    def _has_hung(self, step: Step) -> bool:
        return not set(step.kernels).isdisjoint(self.attempt.hung)

    def _seconds(self, step: Step, effort: float) -> float:
        has_hung, timeout = self._has_hung(step), self.attempt.timeout
        least = (_AFTER_A_HANG_SECONDS if has_hung else _IDLE_SECONDS) * patience.scale(timeout)
        so_far = (_SLOWER_AFTER_A_HANG if has_hung else _SLOWER_THAN_SO_FAR) * self.slowest
        return min(timeout, max(least, so_far) + _SLOWER_THAN_THE_REFERENCE * effort)

    def _announce(self, step: Step | None, keeps_note: bool = False) -> None:
        """A call's step stands until the next, since a spoiled heap kills a process as it frees tensors."""
        if step or not keeps_note:
            child.note(Note(step))
        if step and step.seconds:
            child.allow(step.seconds, step.seconds if self._has_hung(step) else self.attempt.timeout)
        else:
            child.allow(None)

    def leave_step(self) -> None:
        """From here on, a death is in the test's own code."""
        if self.is_on:
            child.note(Note())

    def abandon(self, problem: Problem) -> None:
        """The device is unusable after this problem. Under a runner, the test goes on in a fresh process."""
        if self.is_on and problem.call is not None:
            child.note(Note(problem=problem))
            os._exit(0)
