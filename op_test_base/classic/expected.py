"""Expected results under a classic file's own tolerances."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from op_test_base import dtypes
from op_test_base.checks import gradient
from op_test_base.checks.compare import Difference, Expected
from op_test_base.checks.gradient import Cotangents, TrueGradient
from op_test_base.checks.tolerance import Rule, Sensitivity, finite_size, rms
from op_test_base.classic.call import Call
from op_test_base.classic.program import Backward
from op_test_base.classic.twin import Twin
from op_test_base.device import Device

# Paddle's op_test.py raises a file's tolerances to these, and files are written to that: (atol, rtol).
_LEAST = {"float16": (1e-3, 1e-3), "bfloat16": (1e-2, 1e-2)}
_LEAST_RTOL = 1e-5
_PLAIN_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}
_BFLOAT16_OUTPUT_ATOL = 0.03
_SMALL_GRADIENT = 1e-3  # below it, that file holds max_relative_error as an absolute bound
HALF_REFERENCE = "the file's 16-bit outputs were not met; the same operator in higher precision was"
CONDITIONING = "the file's tolerance is less than rounding the inputs moves the result"


@dataclass
class Bounded(Expected):
    """An absolute bound for each element. Its one unit is that bound."""

    bound: np.ndarray | float = 0.0

    def unit(self, values: np.ndarray, draws: int) -> np.ndarray:
        return np.asarray(self.bound + (self.spread(draws) if draws and self.spread else 0.0))


def _bounded(values: np.ndarray, dtype: np.dtype, bound: np.ndarray | float) -> Bounded:
    wide = values.astype(np.int64) if values.dtype.kind in "biu" else dtypes.widen(values)
    return Bounded(values.shape, dtype, wide, Rule(allowed=1.0), bound=bound)


def _size(values: np.ndarray) -> np.ndarray:
    return finite_size(dtypes.widen(values) if dtypes.is_inexact(values.dtype) else values.astype(np.float64))


class Outputs:
    """Judges outputs by `self.outputs`. The CPU is asked only about what a file cannot be held to."""

    def __init__(self, call: Call, device: Device, atol: float, rtol: float, has_scalars: bool) -> None:
        self._has_scalars = has_scalars
        self._call, self._device, self._atol, self._rtol = call, device, atol, rtol
        self.relaxed: list[str] = []

    def expected(self, position: int) -> Expected:
        stated = self._call.outputs[position].array
        return _Deferred(
            stated.shape, stated.dtype, rule=Rule(allowed=1.0), ask=lambda got: self._judge(position, got)
        )

    @cached_property
    def _twin(self) -> Twin | None:
        return Twin.find(self._call, self._device)

    def _judge(self, position: int, got: np.ndarray | None) -> float:
        stated = self._call.outputs[position].array
        if got is None and not stated.size:
            return 0.0  # how files say that the operator leaves an output alone
        if got is None or stated.dtype.kind in "OUS":
            raise Difference("is missing" if got is None else "has no array in self.outputs to compare with")
        if not self._has_scalars and stated.size == got.size == 1:
            stated = stated.reshape(got.shape)
        dtype = self._right_dtype(position, got.dtype)
        if got.dtype == stated.dtype == dtype and np.array_equal(got, stated):
            return 0.0
        if got.dtype == dtype and (share := self._plainly_within(got, stated)) is not None:
            return share
        expected = self._within_tolerance(stated, dtype)
        try:
            return expected.judge(got)
        except Difference:
            twin = self._twin
            if twin is None or (wide := twin.outputs[position]) is None:
                raise
            if self._call.half:  # files compute these carelessly: Paddle's op_test.py never reads them
                with contextlib.suppress(Difference):
                    share = self._allowing_rounding(self._within_tolerance(wide, dtype), position).judge(got)
                    self.relaxed.append(HALF_REFERENCE)
                    return share
            if wide.shape != stated.shape or not dtypes.is_inexact(dtype):
                raise
        share = self._allowing_rounding(expected, position).judge(got)
        self.relaxed.append(CONDITIONING)
        return share

    def _plainly_within(self, got: np.ndarray, stated: np.ndarray) -> float | None:
        """The usual case, without copies in float64: finite floats that use at most half of the tolerance."""
        if got.shape != stated.shape or not got.size or {got.dtype, stated.dtype} - _PLAIN_FLOATS:
            return None
        atol, rtol = self._bounds(got.dtype)
        got, stated = got.ravel(), stated.ravel()
        with np.errstate(all="ignore"):
            error, bound = np.subtract(got, stated), np.abs(stated)
            np.abs(error, out=error)
            bound *= rtol
            bound += max(atol, float(np.finfo(bound.dtype).smallest_subnormal))
            share = float(np.divide(error, bound, out=error).max())
        return share if share <= 0.5 else None

    def _bounds(self, dtype: np.dtype) -> tuple[float, float]:
        half = self._call.half
        least_atol = _LEAST[half.name][0] if half else 0.0
        if dtype == dtypes.BFLOAT16:
            least_atol = _BFLOAT16_OUTPUT_ATOL
        return max(self._atol, least_atol), max(self._rtol, _LEAST.get(dtype.name, (0.0, _LEAST_RTOL))[1])

    def _within_tolerance(self, values: np.ndarray, dtype: np.dtype) -> Bounded:
        atol, rtol = self._bounds(dtype)
        if not dtypes.is_inexact(dtype) and not dtypes.is_inexact(values.dtype):
            rtol = 0.0  # an integer that is off by one is wrong, however large
        return _bounded(values, dtype, atol + rtol * _size(values))

    def _allowing_rounding(self, expected: Bounded, position: int) -> Bounded:
        """Where terms cancel, a tolerance that held for one seed's data need not hold for another's."""
        twin, rule = self._twin, Rule.of(expected.dtype)
        assert twin
        moved = Sensitivity(twin.forward, twin.inputs, twin.outputs, rule.eps)
        # A result that jumps, as floor's does, is not rounded: only small movements count.
        sizes = [_size(array).max(initial=0.0) for array in (*twin.inputs, np.asarray(expected.values))]
        limit = rule.allowed * rule.eps * max(sizes)
        return replace(
            expected, spread=lambda draws: np.minimum(rule.allowed * moved.spread(position, draws), limit)
        )

    def _right_dtype(self, position: int, got: np.dtype) -> np.dtype:
        """Files are lax about the dtype of `self.outputs`, so where in doubt Paddle's CPU decides."""
        stated = self._call.outputs[position].array.dtype
        given = {array.dtype for array in self._call.arrays}
        if got == stated and (got in given or got.itemsize < 8):
            return got
        twin = self._twin
        wide = twin.raw_outputs[position] if twin else None
        if wide is None:
            return got if got in given else stated
        if not dtypes.is_inexact(wide.dtype):
            return wide.dtype
        floats = [array.dtype for array in self._call.arrays if dtypes.is_inexact(array.dtype)]
        named = [dtype for key, dtype in self._call.float_attributes().items() if key != "in_dtype"]
        if named or not floats:
            return (named or [wide.dtype])[0] if got not in floats else got
        # The CPU ran wider, so it settles only whether the result is complex; the inputs give the width.
        widths = {dtypes.finfo(dtype).dtype for dtype in floats}
        if position and self._call.half:
            widths.add(np.dtype(np.float32))  # a statistic, such as a mean
        is_complex = wide.dtype.kind == "c"
        if dtypes.is_inexact(got) and (got.kind == "c") == is_complex and dtypes.finfo(got).dtype in widths:
            return got
        width = dtypes.finfo(floats[0]).dtype
        return np.promote_types(width, np.complex64) if is_complex else width


@dataclass
class _Deferred(Expected):
    """What is expected depends on what came, or is worth working out only after a difference."""

    ask: Callable[[np.ndarray | None], float] = lambda got: 0.0

    def judge(self, got: np.ndarray | None) -> float:
        return self.ask(got)


def stated_gradient(values: np.ndarray, like: np.ndarray, relative: float, atol: float) -> Expected:
    """One of `user_defined_grads`, under the rule that its author tuned it to."""
    size = _size(values)
    if like.dtype == dtypes.BFLOAT16:
        least_atol, least_rtol = _LEAST["bfloat16"]
        return _bounded(values, like.dtype, max(atol, least_atol) + max(relative, least_rtol) * size)
    relative = max(relative, _LEAST.get(like.dtype.name, (0.0, 0.0))[1])
    return _bounded(values, like.dtype, relative * np.where(size < _SMALL_GRADIENT, 1.0, size))


def forward_output(values: np.ndarray, like: np.ndarray, relative: float) -> Expected:
    """Loose: it only decides whether a wrong gradient is the fault of the forward kernel."""
    return _relative(values, like.dtype, Rule.of(like.dtype), relative)


def _relative(values: np.ndarray, dtype: np.dtype, rule: Rule, relative: float) -> Bounded:
    """Under a random upstream gradient some elements cancel, so small ones are held to the typical size."""
    size = _size(values)
    return _bounded(
        values, dtype, np.maximum(relative * np.maximum(size, rms(size)), rule.allowed * rule.unit(values))
    )


def true_gradients(
    call: Call, twin: Twin, truth: TrueGradient, backward: Backward, relative: float, rng: np.random.Generator
) -> dict[int, Expected]:
    """Link 2. Kinks and ties cost runs to find, so they are looked for only after a difference."""
    upstream: Cotangents = [None if array is None else dtypes.widen(array) for array in backward.upstream]
    float_types = [
        array.dtype for array in (*call.arrays, *backward.upstream) if array is not None and array.size > 1
    ]

    def expected(index: int, dtype: np.dtype) -> Expected:
        values = truth.values[index]
        rule = Rule.of(dtype, *float_types).with_eps(truth.eps)
        first = _relative(values, dtype, rule, relative)
        first.undecided = ~np.isfinite(values) | (truth.undecided[index] if truth.undecided else False)

        def ask(got: np.ndarray | None) -> float:
            try:
                return first.judge(got)
            except Difference as difference:
                if truth.backward is None or not difference.details:
                    raise
            kinks = gradient.kinks(twin.backward, twin.inputs, backward.wrt, upstream, truth.values, rng)
            moved = Sensitivity(
                lambda arrays: twin.backward(arrays, upstream), twin.inputs, truth.values, rule.eps
            )
            return replace(
                first,
                undecided=first.undecided | kinks[index],
                spread=lambda draws: rule.allowed * moved.spread(index, draws),
            ).judge(got)

        return _Deferred(values.shape, dtype, values, first.rule, ask=ask)

    return {
        position: expected(index, call.inputs[position].array.dtype)
        for index, position in enumerate(backward.wrt)
    }
