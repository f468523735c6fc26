"""What a captured call should give: Paddle's CPU in float64, on the very same inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.captured import operators
from op_test_base.captured.invocation import Invocation, dtype_name
from op_test_base.checks.compare import Difference, Expected
from op_test_base.checks.tolerance import Rule, Sensitivity, finite_size, rms
from op_test_base.engine.accuracy import Accuracy
from op_test_base.engine.reference import OnCpu, retyped
from op_test_base.records.call import Case, Observation
from op_test_base.records.vocabulary import Mode

_BLOCK = 1 << 14  # elements that stay in the processor's cache
_SINGLE_EPS = float(np.finfo(np.float32).eps)
_JUMP = 0.01  # of a result's size: no rounding moves it so far
_CPU_ERRORS = 4  # a device may be off by so many times what Paddle's CPU is off by in the same precision
_KEEP_DTYPE = ("cast", "view_dtype")

Results = list[np.ndarray | None]


@dataclass
class RealSize(Expected):
    """The usual judgement, with short cuts for the clear cases: a pass over millions of elements is dear.

    A model's values are not chosen to be well-conditioned, so Paddle's CPU in the call's own precision is
    asked too: `plain` gives its result.
    """

    plain: Callable[[], np.ndarray | None] | None = None

    def judge(self, got: np.ndarray | None) -> float:
        if got is None or self.values is None or (got.shape, got.dtype) != (self.shape, self.dtype):
            return super().judge(got)
        if (units := self._plainly_within(got.reshape(-1), self.values.reshape(-1))) is not None:
            return units
        got, spread = self._beside_the_cpu(got, self.values)
        usual = Expected(self.shape, self.dtype, self.values, self.rule, spread, find_kinks=self.find_kinks)
        try:
            return replace(usual, spread=lambda _: spread(1)).judge(got)
        except Difference as difference:
            # One draw is too small by chance in a few elements, never in most.
            if got.size > _BLOCK // 16 and difference.details["wrong"] > got.size // 2:
                raise
        return usual.judge(got)

    def tells_gross_errors(self) -> bool:
        head = None if self.values is None else self.values.reshape(-1)[:_BLOCK]
        is_clear = head is not None and Expected(head.shape, self.dtype, head, self.rule).tells_gross_errors()
        return is_clear or super().tells_gross_errors()

    def _plainly_within(self, got: np.ndarray, values: np.ndarray) -> float | None:
        """The error in units, if it is allowed even without the sensitivity term."""
        if values.dtype != np.float64 or not self.rule.allowed or not got.size:
            return 0.0 if got.tobytes() == dtypes.narrow(values, got.dtype).tobytes() else None
        with np.errstate(all="ignore"):
            floor = math.sqrt(values.dot(values) / values.size) + self.rule.smallest / self.rule.eps
            worst = 0.0
            for start in range(0, got.size if math.isfinite(floor) else 0, _BLOCK):
                part = values[start : start + _BLOCK]
                error = np.abs(got[start : start + _BLOCK].astype(np.float64) - part)
                error /= np.abs(part) + floor
                if not (units := float(error.max()) / self.rule.eps) <= self.rule.allowed:
                    return None
                worst = max(worst, units)
        return worst if math.isfinite(floor) else None

    def _beside_the_cpu(self, got: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, Callable[[int], Any]]:
        """Where rounding makes the CPU's result jump, either value is right. Elsewhere its error counts."""
        moved = self.spread or (lambda _: np.zeros(()))
        plain = self.plain and self.plain()
        if plain is None or plain.shape != values.shape:
            return got, moved
        if not self.rule.allowed:
            return np.where(got == plain, dtypes.narrow(values, got.dtype), got), moved
        with np.errstate(all="ignore"):
            plain, wide = dtypes.widen(plain), dtypes.widen(got)
            size, error = finite_size(values), np.abs(plain - values)
            jumps = ~(error <= _JUMP * (size + rms(size)))
            follows = np.abs(wide - plain) <= self.rule.allowed * self.rule.unit(plain)
            follows |= (wide == plain) | (np.isnan(wide) & np.isnan(plain))
            got = np.where(jumps & follows, dtypes.narrow(values, got.dtype), got)
            # A result that is all cancellation, such as the gradient of a bias before a norm, has no size.
            error = finite_size(
                error if jumps.mean() > 0.5 and rms(size) < rms(finite_size(error)) else error * ~jumps
            )
        own = (error + rms(error)) * (_CPU_ERRORS / self.rule.allowed)
        return got, lambda draws: own + moved(draws)


class Truth:
    """The reference of one Case, whose function is the invocation's. Raises what the CPU raises."""

    def __init__(self, invocation: Invocation, case: Case, accuracy: Accuracy) -> None:
        self._invocation, self._case, self._accuracy = invocation, case, accuracy
        self._heads = [at for at, array in enumerate(case.cotangents) if array is not None]
        self._on_cpu = OnCpu(replace(case, function=partial(self._widened, case.function)), [Mode.DYGRAPH])
        self._wide = [dtypes.widen(array) for array in (*case.inputs, *case.cotangents) if array is not None]
        self._results = self._compute(self._wide)
        self._moved = cache(partial(Sensitivity, self._compute, self._wide, self._results))

    @property
    def values(self) -> Results:
        return self._results[: len(self._results) - len(self._case.wrt)]

    def outputs(self, stated: Sequence[str | None]) -> list[Expected | None]:
        """`stated` are the dtypes that the outputs should have; None leaves one unchecked."""
        private = operators.PRIVATE_OUTPUTS.get(operators.stem(self._invocation.op), ())
        return [
            self._expected(at, np.dtype(name)) if name and values is not None and at not in private else None
            for at, (values, name) in enumerate(zip(self.values, [*stated, *[None] * len(self.values)]))
        ]

    def gradients(self) -> dict[int, Expected]:
        return {
            at: self._expected(index, self._case.inputs[at].dtype, is_gradient=True)
            for index, at in enumerate(self._case.wrt, len(self.values))
        }

    def _expected(self, index: int, dtype: np.dtype, is_gradient: bool = False) -> RealSize:
        values = self._results[index]
        assert values is not None
        rule = self._accuracy.rule(dtype, is_gradient=is_gradient, eps=_SINGLE_EPS * self._on_cpu.is_single)
        rule = rule if dtypes.is_inexact(values.dtype) else Rule()
        is_sorting = operators.stem(self._invocation.op) in operators.SORTING and (index or is_gradient)
        return RealSize(
            values.shape,
            dtype,
            values,
            rule,
            lambda draws: self._moved(rule.eps).spread(index, draws),
            find_kinks=partial(self._ties, index) if is_sorting else None,
            plain=lambda: self._plain[index],
        )

    def _widened(self, function: Callable[..., list[Any]], tensors: Sequence[Any]) -> list[Any]:
        """A dtype among the attributes follows that of the operands."""
        is_double = any(dtype_name(tensor.dtype) in ("float64", "complex128") for tensor in tensors)
        wide = "float64" if is_double else "float32"
        retype = dict.fromkeys(dtypes.FLOATS if is_double else dtypes.HALVES, wide)
        outputs = function(tensors, None if operators.stem(self._invocation.op) in _KEEP_DTYPE else retype)
        # An output of another dtype than its upstream gradient would not be differentiated.
        for at in self._heads:
            if (name := dtype_name(outputs[at].dtype)) in dtypes.FLOATS and name != wide:
                outputs[at] = outputs[at].astype(wide)
        return outputs

    def _compute(self, arrays: Sequence[np.ndarray]) -> Results:
        count = len(self._case.inputs)
        upstream = dict(zip(self._heads, arrays[count:]))
        cotangents = [upstream.get(at) for at in range(len(self._case.cotangents))]
        return self._flat(self._on_cpu.observe(arrays[:count], cotangents))

    def _flat(self, seen: Observation) -> Results:
        gradients = [
            np.zeros(self._case.inputs[at].shape) if found is None else found
            for at, found in seen.gradients.items()
        ]
        return [None if array is None else dtypes.widen(array) for array in (*seen.outputs, *gradients)]

    @cached_property
    def _plain(self) -> Results:
        case = retyped(self._case, dict.fromkeys(dtypes.HALVES, "float32"))
        on_cpu = OnCpu(replace(case, function=partial(self._widened, case.function)), [Mode.DYGRAPH])
        try:
            return self._flat(on_cpu.observe(case.inputs, case.cotangents))
        except Exception:  # it has this call in float64 alone
            return [None] * len(self._results)

    def _ties(self, index: int) -> np.ndarray:
        """The elements that depend on the order of equal inputs."""
        first, results = self._wide[0].astype(np.float64), self._results[index]
        assert results is not None
        found = np.zeros(results.shape, bool)
        ramp = np.linspace(-1, 1, first.size).reshape(first.shape)
        for order in (ramp, -ramp, np.random.default_rng(0).uniform(-1, 1, first.shape)):
            moved = first + 1e-9 * order * np.maximum(finite_size(first), 1e-30)
            found |= self._compute([moved, *self._wide[1:]])[index] != results
        return found
