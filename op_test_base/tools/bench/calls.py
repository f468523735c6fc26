"""The calls of a test that are worth timing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from op_test_base.core.call import Call
from op_test_base.model.suite import Captured
from op_test_base.sampling.lengths import Axis, long_in_turn
from op_test_base.sampling.make import Make
from op_test_base.sources.declared import bodies
from op_test_base.sources.declared.description import Check, forward_kernels
from op_test_base.sources.declared.plan import Plan, class_seed

_LONG = 1 << 16
_BLOCK = 16
_BULK = 1.125  # where all axes are long, the call does this power of the work of one long axis


@dataclass
class Source:
    calls: Iterable[tuple[Call, int]]  # each with the number of times that a model made it
    forward: Sequence[str] = ()  # the kernels that run before a backward call
    asks_cpu: bool = True
    is_captured: bool = False


def source_of(test: Any) -> Source | None:
    if isinstance(test, Captured):
        return Source(test.counted_calls(), test.forward_kernels, is_captured=True) if test.replays else None
    method = getattr(type(test), test._testMethodName)
    if method.body is bodies.run_check:
        check, _ = method.arguments
        calls = ((call, 1) for call in _of_declared(type(test), *method.arguments))
        return Source(calls, forward_kernels(type(test), check), bodies.runs_on_cpu(type(test)))
    return None


def _of_declared(test_class: Any, check: Check, dtype: str) -> Iterator[Call]:
    """Those of real sizes, or else the largest that the test has."""
    plan, seen = Plan(test_class, check, dtype), set()
    make = _OnAndOffBlocks(dtype, class_seed(test_class, check, dtype, "bench"), check.is_gradient)
    for call in plan.real_size_calls(make):
        if call.description not in seen:
            seen.add(call.description)
            yield call
    if not seen:
        fixed = [call for call in plan.calls() if not (call.sample and call.sample.is_random)]
        yield from sorted(fixed, key=lambda call: call.elements)[-1:]


class _OnAndOffBlocks(Make):
    """Lengths that no seed changes, in pairs: on a multiple of the usual block sizes, and one past it."""

    def in_turn(self, axes: Sequence[Axis], is_further: bool = False) -> Iterator[dict[str, int]]:
        on = [_on_block(axis) for axis in axes]
        off = [replace(axis, longest=(axis.longest or _LONG) + _can_grow(axis)) for axis in on]
        pairs = [(a.by_axis, b.by_axis) for a, b in zip(long_in_turn(on, _LONG), long_in_turn(off, _LONG))]
        if not pairs or (is_further and self.dtype != "float32"):
            return
        bulk = {
            axis.name: _bulk_length([first[axis.name] for first, _ in pairs], len(pairs)) for axis in axes
        }
        yield bulk
        if self.dtype == "float32" and not is_further:
            yield {axis.name: bulk[axis.name] + _can_grow(axis) for axis in on}
            yield from (lengths for pair in pairs for lengths in pair)


def _can_grow(axis: Axis) -> bool:
    return axis.longest is None or axis.longest != axis.short


def _on_block(axis: Axis) -> Axis:
    """With room for one more element."""
    if axis.longest is None or not _can_grow(axis):
        return axis
    return replace(axis, longest=max(_rounded(axis.longest - 1), axis.short or 1))


def _bulk_length(in_turn: Sequence[int], turns: int) -> int:
    shortest, longest = min(in_turn), max(in_turn)
    return max(shortest, _rounded(min(longest, math.ceil(longest ** (_BULK / turns)))))


def _rounded(length: int) -> int:
    return length - length % _BLOCK if length >= _BLOCK else length
