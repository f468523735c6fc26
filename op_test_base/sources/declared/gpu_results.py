"""What Paddle's GPU kernels give for a call of a declared operator, where that is right too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from op_test_base import dtypes
from op_test_base.core.call import Call, SecondReading
from op_test_base.operators.gpu_kernels import READINGS, Behaviour, Reading
from op_test_base.oracle import gradient, half_sums
from op_test_base.oracle.compare import Expected


@cache
def reading_of(kernels: tuple[str, ...], dtype: str) -> Reading | None:
    """Of a class that tests one operator, in these kernels."""
    for reading in READINGS if dtype in dtypes.FLOATS else ():
        is_due = dtype in dtypes.HALVES or reading.behaviour is not Behaviour.ADDS_IN_HALF_PRECISION
        if is_due and kernels and all(kernel in reading.kernels for kernel in kernels):
            return reading
    return None


@dataclass(frozen=True)
class GpuResults:
    reading: Reading
    reference: Callable[[gradient.Arrays], list]
    inputs: Sequence[np.ndarray]  # in float64
    backward: gradient.Backward | None  # if the reading is that of the gradient kernel

    def added_to(self, call: Call) -> Call:
        find = partial(self._with_gradients if self.backward else self._with_output, call)
        is_under_test = self.backward or not call.case.wrt
        return replace(call, on_gpu=SecondReading(self.reading if is_under_test else None, cache(find)))

    def _with_output(self, call: Call) -> Call | None:
        exact = call.outputs[0] if call.outputs else None
        if not isinstance(exact, Expected) or exact.values is None:
            return None
        if self.reading.behaviour is Behaviour.ADDS_IN_HALF_PRECISION:
            sums = half_sums.of_scatter(self.reference, self.inputs) if exact.allowed else None
            other = sums.in_any_order(exact) if sums else None
        else:
            other = self._with_nan_at_a_bound(exact)
        return call.with_case(call.case, outputs=[other, *call.outputs[1:]]) if other else None

    def _with_nan_at_a_bound(self, exact: Expected) -> Expected | None:
        x, *rest = self.inputs
        if not np.isnan(x).any():
            return None
        ends = [self.reference([np.where(np.isnan(x), end, x), *rest])[0] for end in (-np.inf, np.inf)]
        is_lower = self.reading.behaviour is Behaviour.NAN_TO_LOWER_BOUND
        return replace(
            exact, values=np.asarray((np.minimum if is_lower else np.maximum)(*ends)), _accepted=None
        )

    def _with_gradients(self, call: Call) -> Call | None:
        if len(call.case.wrt) != 1 or len(call.outputs) != 1 or (upstream := call.case.cotangents[0]) is None:
            return None
        (position,), inputs = call.case.wrt, self.inputs
        exact = call.gradients[position]
        assert self.backward and isinstance(exact, Expected)

        def gather(array: np.ndarray) -> np.ndarray:
            return self.reference([*inputs[:position], array, *inputs[position + 1 :]])[0]

        sums = half_sums.of_gather_gradient(gather, exact.shape, dtypes.widen(upstream))
        if sums is None:
            return None
        # An operator may divide each sum, say by the number of its terms.
        counts = np.bincount(sums.targets, minlength=inputs[position].size).reshape(exact.shape)
        scale = self.backward(inputs, [np.ones(upstream.shape)])[0] / np.maximum(counts, 1)
        other = sums.in_any_order(exact, scale)
        return replace(call, find_gradients=lambda: {position: other}) if other else None
