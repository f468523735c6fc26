"""Find the kernel that is wrong alone, by running a failure again with the others on Paddle's CPU."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

Fails = Callable[[list[str]], bool]  # whether it fails in the same way with these kernels on the CPU


class Inconclusive(Exception):
    """A run with kernels on the CPU could not be judged."""


def isolate(suspects: Sequence[str], movable: Container[str], fails: Fails) -> list[str]:
    """The fewest suspects that still fail among themselves, or none if the failure needs none of them.

    Put the likeliest first. Only a kernel that the CPU has too is `movable`.
    """
    pool = [kernel for kernel in suspects if kernel in movable]
    fixed = [kernel for kernel in suspects if kernel not in movable]

    def fails_with(kept: Sequence[str]) -> bool:
        return fails([kernel for kernel in pool if kernel not in kept])

    if not pool or fails_with([]):
        return fixed
    left, middle = pool, 1  # the likeliest alone, and after that by halves
    while len(left) > 1:
        part = next(filter(fails_with, (left[:middle], left[middle:])), None)
        if part is None:
            return [*left, *fixed]
        left, middle = part, len(part) // 2
    return left
