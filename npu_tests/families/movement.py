"""What the operators that only move or select elements have in common."""

from typing import Any

from op_test_base import OpTest, Sample


class Movement(OpTest):
    shares_operands = True
    exact = True


def verbatim(*args: Any, **kwargs: Any) -> Sample:
    """A sample of `make.extremes`, which a kernel that multiplies by a mask or casts on the way alters."""
    return Sample(*args, **kwargs).named("extremes").exactly(signed_zeros=True)


def any_axis(make: Any, rank: int) -> int:
    return int(make.rng.integers(-rank, rank))


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return tuple(size if position == axis % len(shape) else old for position, old in enumerate(shape))
