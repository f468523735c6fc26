"""Tell the supervisor each step before it is taken, with a deadline that suits this device."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from op_test_base.core.attempt import Attempt, Step
from op_test_base.core.problem import Problem
from op_test_base.supervisor import child

_FIRST_SECONDS = 60.0  # a kernel may be compiled at its first call
_LEAST_SECONDS = 10.0
_AFTER_A_HANG_SECONDS = 3.0
_SLOWER_THAN_SO_FAR = 10
_SLOWER_THAN_THE_REFERENCE = 100

_attempts: list[Attempt] = []
_steps: list[Step] = []  # in a test written by hand, one may be taken inside another
_unsupervised = Attempt()
_warm: set[tuple[object, ...]] = set()


def attempt() -> Attempt:
    """The runner's, or without one a plain first attempt."""
    return _attempts[-1] if _attempts else _unsupervised


def is_supervised() -> bool:
    return bool(_attempts)


@contextlib.contextmanager
def unsupervised() -> Iterator[None]:
    """For calls that are none of the test's own: nothing that the runner knows holds for them."""
    leave_step()
    held, _attempts[:] = list(_attempts), []
    try:
        yield
    finally:
        _attempts[:] = held


@contextlib.contextmanager
def attempting(given: Attempt) -> Iterator[None]:
    _attempts.append(given)
    try:
        yield
    finally:
        _attempts.pop()


@contextlib.contextmanager
def taking(step: Step, effort: float | None = 0.0) -> Iterator[None]:
    """`effort` is the seconds that the reference took; None leaves the step to the test's own timeout."""
    if not _attempts:
        yield
        return
    current, key = _attempts[-1], (*step.kernels, step.dtype, step.variant and step.variant.mode)
    if step.variant and effort is not None:
        least = _LEAST_SECONDS if key in _warm else _FIRST_SECONDS
        least = _AFTER_A_HANG_SECONDS if set(step.kernels) & set(current.hung) else least
        step.seconds = max(least, _SLOWER_THAN_SO_FAR * current.slowest) + _SLOWER_THAN_THE_REFERENCE * effort
    _steps.append(step)
    _announce(step)
    started = time.perf_counter()
    try:
        yield
    finally:
        _steps.pop()
        _announce(_steps[-1] if _steps else None, keeps_note=step.call is not None)
        if step.seconds:
            _warm.add(key)
            current.slowest = max(current.slowest, time.perf_counter() - started)


def _announce(step: Step | None, keeps_note: bool = False) -> None:
    """A call's step stands until the next, since a spoiled heap kills the process as tensors are freed."""
    if step or not keeps_note:
        child.note(step and {"step": step})
    child.allow(step.seconds if step else None)


def leave_step() -> None:
    """From here on, a death is in the test's own code."""
    if _attempts:
        child.note(None)


def abandon(problem: Problem) -> None:
    """The device is unusable after this problem. Under a runner, the test goes on in a fresh process."""
    if _attempts and problem.call is not None:
        child.note({"problem": problem})
        os._exit(0)
