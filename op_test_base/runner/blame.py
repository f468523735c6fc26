"""Find the kernel that is wrong alone, by running a failure again with the others on Paddle's CPU."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from enum import Enum, auto


class Rerun(Enum):
    """How the failing call ends with some kernels on the CPU."""

    PASSES = auto()
    FAILS_ALIKE = auto()
    FAILS_OTHERWISE = auto()
    UNJUDGED = auto()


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
