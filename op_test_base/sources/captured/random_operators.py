"""Calls that draw random numbers have no one right result. These are the things that must hold of any."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import signatures
from op_test_base.capture.invocation import Invocation
from op_test_base.core.call import Call, Observation
from op_test_base.oracle.compare import Difference, Expected

_ALARM = 1e-9  # the chance that a right kernel fails
_FARTHEST = 9.0  # deviations, which one normal value in 4e18 exceeds
_SLACK = 0.02  # for the rounding of a sum, in any dtype
_COMPARED = 1 << 16  # elements


def loosened(call: Call, invocation: Invocation) -> Call | None:
    """The call, judged by what holds for every draw. None if nothing is known to."""
    drawn: list[Any] = list(call.outputs)
    shapes = [each and Expected(each.shape, each.dtype) for each in drawn]
    if signatures.stem(invocation.op) == "dropout":
        gradients = dict(call.gradients)
        verify_mask = _dropout(call, invocation, gradients)
        return replace(call, outputs=shapes, verify=verify_mask, find_gradients=lambda: gradients)
    if call.case.wrt:
        return None

    def verify(seen: Observation) -> None:
        _within_reach(seen.outputs[0], invocation)
        _within_support(seen.outputs[0], invocation, call.case.inputs)
        _alike(seen.outputs[0], drawn[0].values)

    return replace(call, outputs=shapes, verify=verify)


def _within_reach(got: Any, invocation: Invocation) -> None:
    """Even a single value can be one that the distribution never gives."""
    given = signatures.named(invocation.op, invocation.args, invocation.kwargs)
    match signatures.stem(invocation.op).removesuffix("_inplace"), given:
        case "randint", {"low": int(low), "high": int(high)}:
            high -= 1
        case "uniform", {"min": int(low) | float(low), "max": int(high) | float(high)} if not given.get(
            "diag_num"
        ):
            pass
        case "gaussian", {"mean": int(mean) | float(mean), "std": int(std) | float(std)}:
            low, high = mean - _FARTHEST * abs(std), mean + _FARTHEST * abs(std)
        case "truncated_gaussian_random", {"a": int(low) | float(low), "b": int(high) | float(high)}:
            pass
        case "exponential" | "standard_gamma" | "poisson" | "binomial", _:
            low, high = (
                0,
                dtypes.finfo(got.dtype).max if dtypes.is_inexact(got.dtype) else np.iinfo(got.dtype).max,
            )
        case "bernoulli" | "dirichlet" | "gumbel_softmax", _:
            low, high = 0, 1 + _SLACK
        case _:
            return
    values, (least, most) = got.real, dtypes.narrow([low, high], got.dtype).real
    outside = values[~((values >= least) & (values <= most))]
    assert not outside.size, f"it holds {outside[0]}, which lies outside {low:.7g} to {high:.7g}"


def _within_support(got: Any, invocation: Invocation, inputs: Sequence[np.ndarray]) -> None:
    """What the operands rule out, value by value."""
    given = signatures.named(invocation.op, invocation.args, invocation.kwargs)
    stem, values = signatures.stem(invocation.op), dtypes.widen(got)
    x = dtypes.widen(inputs[0]) if inputs else values
    if stem in ("bernoulli", "poisson", "binomial"):
        assert (values == np.round(values)).all(), "it holds a value that is no whole number"
    match stem:
        case "multinomial" if values.size:
            weights, drawn = np.atleast_2d(x, values.astype(np.int64))
            assert drawn.min() >= 0 and drawn.max() < weights.shape[1], (
                "it holds a category that does not exist"
            )
            assert np.take_along_axis(weights, drawn, 1).all(), "it holds a category whose weight is 0"
            assert given.get("replacement") or np.diff(np.sort(drawn)).all(), "it holds a category twice"
        case "randperm" if got.dtype.name not in dtypes.HALVES:
            assert np.array_equal(np.sort(values), np.arange(values.size)), "it is no permutation"
        case "bernoulli":
            assert (values == x)[(x == 0) | (x == 1)].all(), "it holds a value whose chance is 0"
        case "binomial":
            assert (values <= x).all(), "it holds more successes than trials"
        case "dirichlet" | "gumbel_softmax" if values.size:
            totals = values.sum(given.get("axis", -1))
            assert (np.abs(totals - 1) <= _SLACK).all(), "its shares do not add up to 1"
        case "rrelu":
            ends = x * given["lower"], x * given["upper"]
            least, most = (np.where(x < 0, pick(*ends), x) for pick in (np.minimum, np.maximum))
            slack = 4 * (dtypes.finfo(got.dtype).eps * np.abs(x) + dtypes.finfo(got.dtype).smallest_subnormal)
            assert not ((values < least - slack) | (values > most + slack)).any(), (
                "it holds a slope out of bounds"
            )


def _alike(got: Any, on_cpu: np.ndarray) -> None:
    """Two samples of one distribution, by the bound of Dvoretzky, Kiefer and Wolfowitz on each."""
    count = min(got.size, _COMPARED)
    picked = np.linspace(0, got.size - 1, count).astype(np.int64)
    ours, theirs = (
        np.sort(dtypes.widen(dtypes.narrow(array.flat[picked], got.dtype)).real) for array in (got, on_cpu)
    )
    assert np.isfinite(ours).all() or not np.isfinite(theirs).all(), "it holds NaN or an infinity"
    points = np.concatenate([ours, theirs])
    gap = np.abs(ours.searchsorted(points, "right") - theirs.searchsorted(points, "right")).max(initial=0)
    rounding = 2 * float(dtypes.finfo(got.dtype).eps) if dtypes.is_inexact(got.dtype) else 0
    assert gap <= math.sqrt(2 * count * math.log(4 / _ALARM)) + rounding * count, (
        f"its distribution differs from the CPU's by {gap / count:.1%}: it has the mean {ours.mean():.3g} "
        f"and the deviation {ours.std():.3g}, against {theirs.mean():.3g} and {theirs.std():.3g}"
    )


def rate_and_scale(dropout: Invocation, arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    given = signatures.named(dropout.op, dropout.args, dropout.kwargs)
    rate = float(arrays[given["p"]["tensor"]].item()) if isinstance(given["p"], dict) else given["p"]
    return rate, 1 / (1 - rate) if given["mode"] == "upscale_in_train" and rate < 1 else 1.0


def _dropout(call: Call, invocation: Invocation, gradients: dict[int, Any]) -> Callable[[Observation], None]:
    output, x = call.outputs[0], dtypes.widen(call.case.inputs[0])
    rate, scale = rate_and_scale(invocation, call.case.inputs)
    assert isinstance(output, Expected)
    rule = output.rule

    def verify(seen: Observation) -> None:
        got: Any = seen.outputs[0]
        is_telling, kept = dtypes.narrow(x * scale, got.dtype) != 0, got != 0
        try:
            Expected(x.shape, got.dtype, x * scale * kept, rule).judge(got)
        except Difference as difference:
            raise AssertionError(f"what it keeps {difference}") from None
        count, dropped = int(is_telling.sum()), int((is_telling & ~kept).sum())
        margin = math.sqrt(count * math.log(2 / _ALARM) / 2)
        assert abs(dropped - rate * count) <= margin, (
            f"it drops {dropped} of {count} elements at the rate {rate}"
        )
        if call.case.wrt:  # the gradient is judged next, and has to go by the same mask
            values = dtypes.widen(call.case.cotangents[0]) * scale * kept  # type: ignore[arg-type]
            gradients[0] = Expected(x.shape, got.dtype, values, rule, undecided=~is_telling)

    return verify
