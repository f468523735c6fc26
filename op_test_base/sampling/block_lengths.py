"""The lengths at which calls are timed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from op_test_base.sampling.lengths import Axis, long_in_turn
from op_test_base.sampling.make import Make

_LONG = 1 << 16
_BLOCK = 16
_BULK = 1.125  # where all axes are long, the call does this power of the work of one long axis
_LARGEST = 1.3125  # 2^21 elements, where the kernel takes far longer than its launch


class OnAndOffBlocks(Make):
    """Lengths that no seed changes, in pairs: on a multiple of the usual block sizes, and one past it."""

    def in_turn(self, axes: Sequence[Axis], is_further: bool = False) -> Iterator[dict[str, int]]:
        on = [_on_block(axis) for axis in axes]
        off = [replace(axis, longest=(axis.longest or _LONG) + _can_grow(axis)) for axis in on]
        pairs = list(zip(long_in_turn(on, _LONG), long_in_turn(off, _LONG)))
        if not pairs or (is_further and self.dtype != "float32"):
            return
        yield (bulk := _all_long(on, _BULK))
        if self.dtype == "float32" and not is_further:
            yield {axis.name: bulk[axis.name] + _can_grow(axis) for axis in on}
            yield from (lengths for pair in pairs for lengths in pair)


def largest(axes: Sequence[Axis]) -> list[dict[str, int]]:
    """Nothing, if the axes' own bounds allow no more than `in_turn` gives."""
    on = [_on_block(axis) for axis in axes]
    return [lengths] if (lengths := _all_long(on, _LARGEST)) != _all_long(on, _BULK) else []


def _can_grow(axis: Axis) -> bool:
    return axis.longest is None or axis.longest != axis.short


def _on_block(axis: Axis) -> Axis:
    """With room for one more element."""
    if axis.longest is None or not _can_grow(axis):
        return axis
    return replace(axis, longest=max(_rounded(axis.longest - 1), axis.short or 1))


def _all_long(axes: Sequence[Axis], power: float) -> dict[str, int]:
    turns, lengths = list(long_in_turn(axes, _LONG)), {}
    for axis in axes if turns else ():
        shortest, longest = (each(turn[axis.name] for turn in turns) for each in (min, max))
        most = longest if axis.longest or power == _BULK else math.inf
        lengths[axis.name] = max(
            shortest, _rounded(int(min(most, math.ceil(longest ** (power / len(turns))))))
        )
    return lengths


def _rounded(length: int) -> int:
    return length - length % _BLOCK if length >= _BLOCK else length
