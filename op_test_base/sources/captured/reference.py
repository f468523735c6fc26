"""What a captured call should give: Paddle's CPU in float64, on the very same inputs.

A model's values are not chosen to be well-conditioned, so the error of Paddle's CPU in the call's own
precision is allowed too. A result within the tolerance of that one is therefore right whatever float64
says, and float64, which is dear at real sizes, is computed only for the others.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import signatures
from op_test_base.backend.errors import Caught
from op_test_base.backend.tensors import overwrite
from op_test_base.capture.drift import on_host
from op_test_base.capture.invocation import Invocation, dtype_name
from op_test_base.core.call import Case, Observation
from op_test_base.core.errors import first_line
from op_test_base.core.vocabulary import Mode
from op_test_base.engine.on_cpu import CpuFunction, retyped
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Difference, Expected
from op_test_base.oracle.rounding import Rounding
from op_test_base.oracle.tolerance import Rule, finite_size, rms

import paddle

_BLOCK = 1 << 15  # elements that stay in the processor's cache
_SINGLE_EPS = float(np.finfo(np.float32).eps)
_JUMP = 0.01  # of a result's size: no rounding moves it so far
_CPU_ERRORS = 4  # a device may be off by so many times what Paddle's CPU is off by in the same precision
_SINGLE = dict.fromkeys(dtypes.HALVES, "float32")

Results = list[np.ndarray | None]


@dataclass
class RealSize(Expected):
    """Its `values` are the CPU's in the call's own precision; `precise` gives the judge in float64."""

    precise: Callable[[], Expected] | None = None
    others: Callable[[], Iterable[Expected | None]] = tuple  # that are right too

    def judge(self, got: np.ndarray | None) -> float:
        try:
            return self._judge(got)
        except Difference:
            for other in filter(None, self.others()):
                with contextlib.suppress(Difference):
                    return other.judge(got)
            raise

    def _judge(self, got: np.ndarray | None) -> float:
        assert self.values is not None and self.precise
        if got is None or (got.shape, got.dtype) != (self.shape, self.dtype):
            return super().judge(got)
        if (units := _within(got, self.values, self.rule)) is not None:
            return units
        precise = self.precise()
        if precise.values is None or precise.shape != self.shape:
            return precise.judge(got)
        got, own = self._beside_the_cpu(got, self.values, precise.values)
        if (units := _within(got, precise.values, self.rule, own)) is not None:
            return units
        moved = precise.spread or (lambda _: np.zeros(()))
        try:
            return replace(precise, spread=lambda _: own + moved(1)).judge(got)
        except Difference as difference:
            # One draw is too small by chance in a few elements, never in most.
            if got.size > _BLOCK // 16 and difference.details["wrong"] > got.size // 2:
                raise
        return replace(precise, spread=lambda draws: own + moved(draws)).judge(got)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.values is not None and self.precise
        values, allowed = self.precise().bounds()
        with np.errstate(all="ignore"):
            return values, allowed + (self.rule.allowed and _CPU_ERRORS * finite_size(self.values - values))

    def tells_gross_errors(self) -> bool:
        head = None if self.values is None else self.values.reshape(-1)[:_BLOCK]
        is_clear = head is not None and Expected(head.shape, self.dtype, head, self.rule).tells_gross_errors()
        return is_clear or super().tells_gross_errors()

    def _beside_the_cpu(
        self, got: np.ndarray, plain: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        """Where rounding makes the CPU's result jump, either value is right. Elsewhere its error counts."""
        if not self.rule.allowed:
            return np.where(got == plain, dtypes.narrow(values, got.dtype), got), 0.0
        with np.errstate(all="ignore"):
            size, error = finite_size(values), np.abs(plain - values)
            jumps = ~(error <= _JUMP * (size + rms(size)))
            if jumps.any():
                plain, wide = dtypes.widen(plain), dtypes.widen(got)
                follows = np.abs(wide - plain) <= self.rule.allowed * self.rule.unit(plain)
                follows |= (wide == plain) | (np.isnan(wide) & np.isnan(plain))
                got = np.where(jumps & follows, dtypes.narrow(values, got.dtype), got)
                # A result that is all cancellation, as the gradient of a bias before a norm is, has no size.
                is_noise = jumps.mean() > 0.5 and rms(size) < rms(finite_size(error))
                error = finite_size(error if is_noise else error * ~jumps)
        return got, (error + rms(np.asarray(error))) * (_CPU_ERRORS / self.rule.allowed)


def _within(got: np.ndarray, values: np.ndarray, rule: Rule, more: Any = 0.0) -> float | None:
    """The error in units, if it is allowed without the sensitivity term. `more` is added to the unit."""
    got, values = got.reshape(-1), values.reshape(-1)
    if got.dtype == bool:
        got = got.view(np.uint8)  # an unwritten byte is neither True nor False
    if np.array_equal(got, values):
        return 0.0
    if not rule.allowed:
        return None
    more, worst = np.broadcast_to(np.reshape(more, -1), got.shape), 0.0
    with np.errstate(all="ignore"):
        size = math.sqrt(abs(np.vdot(values, values)) / values.size)
        if not math.isfinite(size):
            size = rms(finite_size(dtypes.widen(values)))
            same = (got == values) | (np.isnan(got) & np.isnan(values))
            got, values = np.where(same, got.dtype.type(0), got), np.where(same, 0, values)
        floor = size + rule.smallest / rule.eps
        for start in range(0, got.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            error, unit = (
                np.abs(got[block].astype(values.dtype, copy=False) - values[block]),
                np.abs(values[block]),
            )
            unit += floor + (more[block] / rule.eps if more.strides[0] else float(more[0]) / rule.eps)
            if not (units := float((error / unit).max()) / rule.eps) <= rule.allowed:
                return None
            worst = max(worst, units)
    return worst


@contextlib.contextmanager
def _saved_through(change: Callable[[Any], Any]) -> Iterator[None]:
    """Of the tensors that the block keeps for a backward pass. Paddle never lets go of a hook."""
    held = [change]
    try:
        with paddle.autograd.saved_tensors_hooks(lambda tensor: held[0](tensor), lambda tensor: tensor):
            yield
    finally:
        held.clear()


class CpuRefusal(Exception):
    """Paddle's CPU raises on a call, which therefore has no reference."""


class CpuReference:
    """The reference of one Case, whose function is the invocation's. Raises CpuRefusal."""

    def __init__(self, invocation: Invocation, case: Case, accuracy: Accuracy) -> None:
        self._invocation, self._case, self.accuracy = invocation, case, accuracy
        self._heads = [at for at, array in enumerate(case.cotangents) if array is not None]
        self._output_eps, self._rng = 0.0, np.random.default_rng(0)
        kernels = [signatures.stem(invocation.op)]
        self._in_double = CpuFunction(replace(case, function=self._widened), [Mode.DYGRAPH], kernels)
        single = retyped(case, _SINGLE)
        on_cpu = CpuFunction(
            replace(single, function=partial(self._retyped, _SINGLE)), [Mode.DYGRAPH], kernels
        )
        with Caught() as caught:
            self._plain = self._flat(on_cpu.observe(single.inputs, single.cotangents))
        if caught.error:  # it may have this call in float64 alone
            with Caught() as caught:
                self._plain, on_cpu = self._precise, self._in_double
        if caught.error:
            raise CpuRefusal(first_line(caught.error)) from caught.error
        self._eps = _SINGLE_EPS * on_cpu.is_single

    @property
    def values(self) -> Results:
        return self._plain[: len(self._plain) - len(self._case.wrt)]

    def outputs(self, stated: Sequence[str | None]) -> list[Expected | None]:
        """`stated` are the dtypes that the outputs should have; None leaves one unchecked."""
        private = facts.FREE_OUTPUTS.get(signatures.stem(self._invocation.op), ())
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
        values = self._plain[index]
        assert values is not None
        rule = self.accuracy.rule(dtype, is_gradient=is_gradient, eps=self._eps)
        rule = rule if dtypes.is_inexact(values.dtype) else Rule()
        is_sorting = signatures.stem(self._invocation.op) in facts.SORTING and (index or is_gradient)

        def precise() -> Expected:
            wide = self._precise[index]
            ties = partial(self._ties, index) if is_sorting else None
            expected = Expected(np.shape(wide), dtype, wide, rule, find_kinks=ties)  # type: ignore[arg-type]
            return self._rounding.allowed_in(expected, index)

        return RealSize(values.shape, dtype, values, rule, precise=precise)

    @cached_property
    def _wide(self) -> list[np.ndarray]:
        return [
            dtypes.widen(each) for each in (*self._case.inputs, *self._case.cotangents) if each is not None
        ]

    @cached_property
    def _precise(self) -> Results:
        return self._compute(self._wide)

    @cached_property
    def _rounding(self) -> Rounding:
        return Rounding(
            self._compute,
            self._wide,
            self._precise,
            self._in_double.is_single,
            rounded_function=lambda eps: partial(self._compute, eps=eps),
        )

    def _widened(self, tensors: Sequence[Any]) -> list[Any]:
        is_double = any(dtype_name(tensor.dtype) in ("float64", "complex128") for tensor in tensors)
        types = dict.fromkeys(dtypes.FLOATS, "float64") if is_double else _SINGLE
        if not (self._output_eps and self._heads):
            return self._retyped(types, tensors)
        # A gradient kernel reads forward results, such as a softmax or a saved mean: they are rounded inputs.
        done = {0, *(tensor.data_ptr() for tensor in tensors)}

        def rounded(tensor: Any) -> Any:
            array = on_host(tensor)
            if array is not None and dtypes.is_inexact(array.dtype) and tensor.data_ptr() not in done:
                done.add(tensor.data_ptr())
                factors = 1 + self._output_eps * self._rng.choice([-1.0, 1.0], array.shape)
                overwrite(tensor, dtypes.narrow(array * factors, array.dtype))
            return tensor

        with _saved_through(rounded):
            return list(map(rounded, self._retyped(types, tensors)))

    def _retyped(self, types: dict[str, str], tensors: Sequence[Any]) -> list[Any]:
        """A dtype among the attributes follows that of the operands."""
        function: Callable[..., list[Any]] = self._case.function
        outputs = function(
            tensors, None if signatures.stem(self._invocation.op) in facts.CONVERTS_DTYPE else types
        )
        # An output of another dtype than its upstream gradient would not be differentiated.
        for at in self._heads:
            if (name := dtype_name(outputs[at].dtype)) != types.get(name, name):
                outputs[at] = outputs[at].astype(types[name])
        return outputs

    def _compute(self, arrays: Sequence[np.ndarray], eps: float = 0.0) -> Results:
        count, self._output_eps = len(self._case.inputs), eps
        upstream = dict(zip(self._heads, arrays[count:]))
        cotangents = [upstream.get(at) for at in range(len(self._case.cotangents))]
        results = self._flat(self._in_double.observe(arrays[:count], cotangents))
        return [None if array is None else dtypes.widen(array) for array in results]

    def _flat(self, seen: Observation) -> Results:
        gradients = [
            np.zeros(self._case.inputs[at].shape) if found is None else found
            for at, found in seen.gradients.items()
        ]
        return [
            array.astype(np.float32) if array is not None and array.dtype.name in _SINGLE else array
            for array in (*seen.outputs, *gradients)
        ]

    def _ties(self, index: int) -> np.ndarray:
        """The elements that depend on the order of equal inputs."""
        first, results = self._wide[0].astype(np.float64), self._precise[index]
        assert results is not None
        found = np.zeros(results.shape, bool)
        ramp = np.linspace(-1, 1, first.size).reshape(first.shape)
        for order in (ramp, -ramp, np.random.default_rng(0).uniform(-1, 1, first.shape)):
            moved = first + 1e-9 * order * np.maximum(finite_size(first), 1e-30)
            found |= self._compute([moved, *self._wide[1:]])[index] != results
        return found
