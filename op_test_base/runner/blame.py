"""Find the kernel that is wrong alone, by running a failure again with the others on Paddle's CPU."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from enum import Enum, auto

from op_test_base.core.findings import wrong_helpers
from op_test_base.core.launches import raising_kernel
from op_test_base.core.problem import Problem
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.operators import facts
from op_test_base.runner.history import DeviceHistory
from op_test_base.runner.orders import Reply


class Rerun(Enum):
    """How the failing call ends with some kernels on the CPU."""

    PASSES = auto()
    FAILS_ALIKE = auto()
    FAILS_OTHERWISE = auto()
    UNJUDGED = auto()


def narrowed(
    problem: Problem, dtype: str | None, history: DeviceHistory, rerun: Callable[[list[str]], Reply]
) -> Problem:
    """The problem with as few kernels as its failure needs. `rerun` makes its call with these on the CPU."""
    if len(problem.suspects) > 1:
        # Two of the suspects may each have a fault of their own, so only a like failure shares the answer.
        error = re.sub(r"\d+", "", problem.message.partition("\n")[0]) if problem.kind is Kind.RAISED else ""
        way = problem.run and (problem.run.mode, problem.run.given_forward)
        key = frozenset(problem.suspects), dtype, problem.kind, way, error
        if key not in history.blame_found:
            history.blame_found[key] = _search(
                problem, dtype, history, lambda on_cpu: _compared(problem, rerun(on_cpu), history)
            )
        blamed, suspects = history.blame_found[key]
        problem = replace(problem, blamed=list(blamed), suspects=list(suspects))
    history.blamed.update(problem.blamed)
    return problem


def _search(
    problem: Problem, dtype: str | None, history: DeviceHistory, rerun: Callable[[list[str]], Rerun]
) -> tuple[list[str], list[str]]:
    suspects = sorted(problem.suspects, key=lambda name: name not in history.blamed)
    movable = [name for name in suspects if history.can_move(name, dtype)]
    # In a program, the kernels after one on the CPU follow it there, so none can be tried alone.
    raiser = [name for name in movable if name == raising_kernel(problem.message)]
    left = raiser if raiser and rerun(raiser) is Rerun.PASSES else isolate(suspects, movable, rerun)
    if len(left) != 1:
        return [], left
    return [*left, *(others(left[0], movable, rerun) if left[0] in movable else [])], []


def _compared(problem: Problem, reply: Reply, history: DeviceHistory) -> Rerun:
    if death := reply.death:
        if facts.TO_HOST in wrong_helpers(history.findings) and problem.kind is not Kind.CRASH:
            return Rerun.UNJUDGED  # every kernel on the CPU needs it
        kind = Kind.RAISED if death.note.problem else death.kind
        return Rerun.FAILS_ALIKE if kind is problem.kind else Rerun.FAILS_OTHERWISE
    if (result := reply.result) and result.problems:
        return (
            Rerun.FAILS_ALIKE if _symptom(result.problems[0]) == _symptom(problem) else Rerun.FAILS_OTHERWISE
        )
    is_judged = (
        result and result.status is Status.PASS and result.calls.get(Status.PASS) and not result.omitted
    )
    # A variant that was lost on the way says nothing of the failure that was in it.
    return Rerun.PASSES if is_judged and problem.run not in reply.lost_variants else Rerun.UNJUDGED


def _symptom(problem: Problem) -> tuple[Kind | None, str]:
    return problem.kind, problem.mismatch.tensor if problem.mismatch else ""


def others(culprit: str, movable: Sequence[str], rerun: Callable[[list[str]], Rerun]) -> list[str]:
    """The other kernels that are wrong alone: with those found so far on the CPU, the call fails again."""
    found = [culprit]

    def rerun_without_them(on_cpu: list[str]) -> Rerun:
        return rerun([*found, *on_cpu])

    while (left := [name for name in movable if name not in found]) and rerun(found) is Rerun.FAILS_ALIKE:
        if rerun_without_them(left) is not Rerun.PASSES:
            break
        wrong = isolate(left, left, rerun_without_them)
        if len(wrong) > 1:
            break
        found += wrong
    return found[1:]


def isolate(
    suspects: Sequence[str], movable: Container[str], rerun: Callable[[list[str]], Rerun]
) -> list[str]:
    """The fewest suspects that the failure needs. Put the likeliest first.

    Only a kernel that the CPU has too is `movable`; `rerun` is given those to be run there.
    """
    pool = [kernel for kernel in suspects if kernel in movable]
    fixed = [kernel for kernel in suspects if kernel not in movable]
    control = rerun(pool) if pool else Rerun.FAILS_ALIKE
    if control is Rerun.FAILS_ALIKE:
        return fixed or list(suspects)
    if control is not Rerun.PASSES:  # Paddle cannot move one of them, such as an update in place in a program
        return next(([kernel] for kernel in pool if rerun([kernel]) is Rerun.PASSES), list(suspects))

    def fails_with(kept: Sequence[str]) -> bool:
        ending = rerun([kernel for kernel in pool if kernel not in kept])
        return ending in (Rerun.FAILS_ALIKE, Rerun.FAILS_OTHERWISE)

    left, middle = pool, 1  # the likeliest alone, and after that by halves
    while len(left) > 1:
        part = next(filter(fails_with, (left[:middle], left[middle:])), None)
        if part is None:
            return [*left, *fixed]
        left, middle = part, len(part) // 2
    return left
