"""Expected results under a classic file's own tolerances."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import Device
from op_test_base.core.call import Case
from op_test_base.core.legacy_operator import LegacyOperator
from op_test_base.core.vocabulary import Kind
from op_test_base.oracle import gradient
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Difference, Expected
from op_test_base.oracle.expected_gradients import as_real, expected_gradients, true_gradient
from op_test_base.oracle.rounding import Rounding
from op_test_base.oracle.tolerance import Rule, finite_size, rms
from op_test_base.sources.classic.description import float_attributes, half_of
from op_test_base.sources.classic.reference import WiderOperator

# Paddle's op_test.py raises a file's tolerances to these, and files are written to that: (atol, rtol).
_LEAST = {"float16": (1e-3, 1e-3), "bfloat16": (1e-2, 1e-2)}
_LEAST_RTOL = 1e-5
_PLAIN_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}
_BFLOAT16_OUTPUT_ATOL = 0.03
_SINGLE_EPS = float(np.finfo(np.float32).eps)
_SMALL_GRADIENT = 1e-3  # below it, that file holds max_relative_error as an absolute bound
HALF_REFERENCE = "the file's 16-bit outputs were not met; the same operator in higher precision was"
CONDITIONING = "the file's tolerance is less than rounding the inputs moves the result"


def _bounded(values: np.ndarray, dtype: np.dtype, bound: np.ndarray | float, accuracy: Accuracy) -> Expected:
    """The file's bound holds, and not the derived tolerance, unless the device file relaxes that."""
    wide = values.astype(np.int64) if values.dtype.kind in "biu" else dtypes.widen(values)
    rule = accuracy.rule(dtype)
    if rule.strict is None:
        rule = Rule(allowed=1.0, strict=rule)
    return Expected(values.shape, dtype, wide, rule, bound=bound)


def never_too_loose(expected: Expected, accuracy: Accuracy) -> Expected:
    """Without the file's bound, if that would let zeros pass."""
    return (
        replace(expected, rule=accuracy.rule(expected.dtype), bound=0.0)
        if expected.is_too_loose()
        else expected
    )


def _size(values: np.ndarray) -> np.ndarray:
    return finite_size(dtypes.widen(values) if dtypes.is_inexact(values.dtype) else values.astype(np.float64))


class StatedOutputs:
    """Judges outputs by `self.outputs`. The CPU is asked only about what a file cannot be held to."""

    def __init__(
        self,
        call: LegacyOperator,
        device: Device,
        accuracy: Accuracy,
        atol: float,
        rtol: float,
        has_scalars: bool,
    ) -> None:
        self._has_scalars, self._accuracy, self._half = has_scalars, accuracy, half_of(call)
        self._call, self._device, self._atol, self._rtol = call, device, atol, rtol
        self.relaxed: list[str] = []

    def expected(self, position: int) -> Expected:
        stated = self._call.outputs[position].array
        values = None if stated.dtype.kind in "OUS" else stated
        return _Deferred(
            stated.shape,
            stated.dtype,
            values,
            Rule(allowed=1.0),
            ask=lambda got: self._judge(position, got),
            largest=lambda: never_too_loose(
                self._within_tolerance(_largest(stated), stated.dtype), self._accuracy
            ),
        )

    @cached_property
    def _wider(self) -> WiderOperator | None:
        return WiderOperator.find(self._call, self._device)

    def _judge(self, position: int, got: np.ndarray | None) -> float:
        stated = self._call.outputs[position].array
        if got is None and not stated.size:
            return 0.0  # how files say that the operator leaves an output alone
        if got is None or stated.dtype.kind in "OUS":
            raise Difference(
                Kind.MISSING, "is missing" if got is None else "has no array in self.outputs to compare with"
            )
        if not self._has_scalars and stated.size == got.size == 1:
            stated = stated.reshape(got.shape)
        dtype = self._right_dtype(position, got.dtype)
        if got.dtype == stated.dtype == dtype and np.array_equal(got, stated):
            return 0.0
        if stated.size and self._within_tolerance(_largest(stated), dtype).is_too_loose():
            return self._judge_as_declared(position, got, dtype)
        if got.dtype == dtype and (share := self._plainly_within(got, stated)) is not None:
            return share
        expected = self._within_tolerance(stated, dtype)
        try:
            return expected.judge(got) / expected.allowed
        except Difference:
            wider = self._wider
            if wider is None or (wide := wider.outputs[position]) is None:
                raise
            if self._half:  # files compute these carelessly: Paddle's op_test.py never reads them
                with contextlib.suppress(Difference):
                    share = (
                        self._allowing_rounding(self._within_tolerance(wide, dtype), position).judge(got)
                        / expected.allowed
                    )
                    self.relaxed.append(HALF_REFERENCE)
                    return share
            if wide.shape != stated.shape or not dtypes.is_inexact(dtype):
                raise
        share = self._allowing_rounding(expected, position).judge(got) / expected.allowed
        self.relaxed.append(CONDITIONING)
        return share

    def _judge_as_declared(self, position: int, got: np.ndarray, dtype: np.dtype) -> float:
        """The file's tolerance would let zeros pass, so the derived one holds, around the CPU's result."""
        stated, wider, rule = self._call.outputs[position].array, self._wider, self._accuracy.rule(dtype)
        wide = wider.outputs[position] if wider else None
        if wider is None or wide is None or wide.shape != stated.shape:
            expected = Expected(stated.shape, dtype, dtypes.widen(stated), rule)
        else:
            self._within_tolerance(stated, dtype).judge(got)
            rounding = Rounding(wider.forward, wider.inputs, wider.outputs, wider.is_single(position))
            rule = rule.with_eps(_SINGLE_EPS) if rule.eps and wider.is_single(position) else rule
            expected = rounding.allowed_in(Expected(wide.shape, dtype, wide, rule), position)
        return expected.judge(got) / (expected.allowed or 1)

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
        half = self._half
        least_atol = _LEAST[half.name][0] if half else 0.0
        if dtype == dtypes.BFLOAT16:
            least_atol = _BFLOAT16_OUTPUT_ATOL
        return max(self._atol, least_atol), max(self._rtol, _LEAST.get(dtype.name, (0.0, _LEAST_RTOL))[1])

    def _within_tolerance(self, values: np.ndarray, dtype: np.dtype) -> Expected:
        atol, rtol = self._bounds(dtype)
        if not dtypes.is_inexact(dtype) and not dtypes.is_inexact(values.dtype):
            rtol = 0.0  # an integer that is off by one is wrong, however large
        return _bounded(values, dtype, atol + rtol * _size(values), self._accuracy)

    def _allowing_rounding(self, expected: Expected, position: int) -> Expected:
        """Where terms cancel or are many, a tolerance that held on one device need not on another."""
        wider, rule = self._wider, Rule.of(expected.dtype)
        assert wider
        rounding = Rounding(wider.forward, wider.inputs, wider.outputs, wider.is_single(position))
        # A result that jumps, as floor's does, is not rounded: only small movements count.
        sizes = [_size(array).max(initial=0.0) for array in (*wider.inputs, np.asarray(expected.values))]
        limit = rule.allowed * rule.eps * max(sizes)
        growth = rule.growth(partial(rounding.terms, position))
        of_sum = np.where(growth > 1, rule.allowed * growth * rule.unit(np.asarray(expected.values)), 0.0)
        return replace(
            expected,
            spread=lambda draws: (
                (np.minimum(rule.allowed * rounding.spread(position, rule.eps, draws), limit) + of_sum)
                / expected.allowed
            ),
        )

    def _right_dtype(self, position: int, got: np.dtype) -> np.dtype:
        """Files are lax about the dtype of `self.outputs`, so where in doubt Paddle's CPU decides."""
        stated = self._call.outputs[position].array.dtype
        given = {array.dtype for array in self._call.arrays}
        if got == stated and (got in given or got.itemsize < 8):
            return got
        wider = self._wider
        wide = wider.raw_outputs[position] if wider else None
        if wide is None:
            return got if got in given else stated
        if not dtypes.is_inexact(wide.dtype):
            return wide.dtype
        floats = [array.dtype for array in self._call.arrays if dtypes.is_inexact(array.dtype)]
        named = [dtype for key, dtype in float_attributes(self._call).items() if key != "in_dtype"]
        if named or not floats:
            return (named or [wide.dtype])[0] if got not in floats else got
        # The CPU ran wider, so it settles only whether the result is complex; the inputs give the width.
        widths = {dtypes.finfo(dtype).dtype for dtype in floats}
        if position and self._half:
            widths.add(np.dtype(np.float32))  # a statistic, such as a mean
        is_complex = wide.dtype.kind == "c"
        if dtypes.is_inexact(got) and (got.kind == "c") == is_complex and dtypes.finfo(got).dtype in widths:
            return got
        width = dtypes.finfo(floats[0]).dtype
        return np.promote_types(width, np.complex64) if is_complex else width


@dataclass
class _Deferred(Expected):
    """What is expected depends on what came. Its `largest` element alone says whether zeros would pass."""

    ask: Callable[[np.ndarray | None], float] = lambda got: 0.0
    largest: Callable[[], Expected] | None = None

    def judge(self, got: np.ndarray | None) -> float:
        return self.ask(got)

    def is_too_loose(self) -> bool:
        return bool(self.compared and self.largest and self.largest().is_too_loose())

    def tells_gross_errors(self) -> bool:
        return bool(self.compared and self.largest and self.largest().tells_gross_errors())


def _largest(values: np.ndarray) -> np.ndarray:
    size = finite_size(values) if values.dtype in _PLAIN_FLOATS else _size(values)
    return values.ravel()[[size.argmax()]]


def stated_gradient(
    values: np.ndarray, like: np.ndarray, accuracy: Accuracy, relative: float, atol: float
) -> Expected:
    """One of `user_defined_grads`, under the rule that its author tuned it to."""
    size = _size(values)
    if like.dtype == dtypes.BFLOAT16:
        least_atol, least_rtol = _LEAST["bfloat16"]
        return _bounded(
            values, like.dtype, max(atol, least_atol) + max(relative, least_rtol) * size, accuracy
        )
    relative = max(relative, _LEAST.get(like.dtype.name, (0.0, 0.0))[1])
    return _bounded(values, like.dtype, relative * np.where(size < _SMALL_GRADIENT, 1.0, size), accuracy)


def true_gradients(
    case: Case, wider: WiderOperator, accuracy: Accuracy, relative: float, rng: np.random.Generator
) -> dict[int, Expected]:
    """The engine's own, with the file's `max_relative_error` where that allows more."""
    reference = wider.reference(case.cotangents)
    truth = true_gradient(reference, case.wrt, case.cotangents, rng)
    coarsest = Rule.of(
        *(each.dtype for each in (*case.inputs, *case.cotangents) if each is not None and each.size > 1)
    )
    gradients = expected_gradients(
        truth, reference.inputs, case, lambda dtype, eps: accuracy.rule(dtype, eps=max(eps, coarsest.eps))
    )

    # Files' data is not kept off kinks and ties. They cost runs to find, so that waits for a difference.
    @cache
    def kinks() -> list[np.ndarray]:
        assert reference.backward
        return gradient.kinks(
            reference.backward, reference.inputs, case.wrt, as_real(case.cotangents), truth.values, rng
        )

    for index, (values, each) in enumerate(zip(truth.values, gradients.values())):
        # Under a random upstream gradient some elements cancel, so small ones are held to the typical size.
        size = _size(values)
        each.bound = relative * np.maximum(size, rms(size))
        each.undecided = ~np.isfinite(values) | (False if each.undecided is None else each.undecided)
        # A gradient kernel may start from a forward result that has underflowed.
        for bound in (float(dtypes.finfo(each.dtype).tiny), 0.0):
            each.bound = bound if each.is_too_loose() else each.bound
        each.find_kinks = partial(lambda at: kinks()[at], index) if truth.backward else None
    return gradients
