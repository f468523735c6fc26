"""The rounding that a result of a test written by hand may carry, derived as for any other call."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.errors import Caught
from op_test_base.core.call import Case, Observation
from op_test_base.core.vocabulary import Mode
from op_test_base.engine.on_cpu import CpuFunction
from op_test_base.operators import facts
from op_test_base.oracle.compare import DRAWS_BEFORE_BLAME, Expected
from op_test_base.oracle.rounding import Rounding

_CALLS_KEPT = 4


class Allowances:
    """A result of `observe` has a call, which can be repeated on the CPU. Of others only shapes are known."""

    def __init__(self, kernels: Sequence[str]) -> None:
        self._kernels = kernels
        self._shapes: set[tuple[int, ...]] = set()
        self._calls: deque[_ObservedCall] = deque(maxlen=_CALLS_KEPT)

    def note_inputs(self, arrays: Sequence[np.ndarray]) -> None:
        self._shapes.update(array.shape for array in arrays)

    def note_call(self, case: Case, mode: Mode, seen: Observation) -> None:
        self._calls.append(_ObservedCall(case, CpuFunction(case, [mode], self._kernels), seen))

    def allowed_in(self, expected: Expected, got: object) -> Expected:
        for call in self._calls:
            for position, result in enumerate(call.results):
                if result is got:
                    return call.allowed_in(expected, position)
        if not any(kernel in facts.SUMS_OVER_AXES for kernel in self._kernels):
            return expected
        gone = (Counter(shape) - Counter(expected.shape) for shape in self._shapes)
        terms = max((math.prod(lengths.elements()) for lengths in gone), default=0)
        return replace(expected, terms=lambda _: terms)


class _ObservedCall:
    def __init__(self, case: Case, on_cpu: CpuFunction, seen: Observation) -> None:
        self._case, self._on_cpu = case, on_cpu
        self.results = [*seen.outputs, *seen.gradients.values()]

    def allowed_in(self, expected: Expected, position: int) -> Expected:
        def spread(draws: int) -> np.ndarray:
            if draws < DRAWS_BEFORE_BLAME or not self._is_known(position):
                return np.zeros(())
            return self._rounding.spread(position, expected.rule.eps, draws)

        def terms(is_rough: bool) -> np.ndarray | float:
            return self._rounding.terms(position, is_rough) if self._is_known(position) else 0.0

        return replace(expected, spread=spread, terms=terms)

    def _is_known(self, position: int) -> bool:
        theirs, ours = self._reference[position] if self._reference else None, self.results[position]
        return theirs is not None and ours is not None and theirs.shape == ours.shape

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        arrays = (*self._case.inputs, *self._case.cotangents)
        return [dtypes.widen(array) for array in arrays if array is not None]

    @cached_property
    def _rounding(self) -> Rounding:
        return Rounding(self._compute, self._arrays, self._reference, self._on_cpu.is_single)

    @cached_property
    def _reference(self) -> list[np.ndarray | None]:
        """Empty if the CPU cannot make the call, or if the operator is random. No rounding is added then."""
        with Caught() as caught:
            first, second = self._compute(self._arrays), self._compute(self._arrays)
        if caught.error:
            return []
        is_same = all(
            one is None or other is None or np.allclose(one, other, 1e-12, 0, equal_nan=True)
            for one, other in zip(first, second)
        )
        return first if is_same and len(first) == len(self.results) else []

    def _compute(self, arrays: list[np.ndarray]) -> list[np.ndarray | None]:
        count = len(self._case.inputs)
        rest = iter(arrays[count:])
        upstream = [None if array is None else next(rest) for array in self._case.cotangents]
        seen = self._on_cpu.observe(arrays[:count], upstream)
        results = (*seen.outputs, *seen.gradients.values())
        return [None if array is None else dtypes.widen(array) for array in results]
