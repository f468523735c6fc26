"""The gradients that a call should give, from a function that computes it in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from op_test_base import dtypes
from op_test_base.core.call import Case
from op_test_base.oracle import gradient
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.gradient import Arrays, Cotangents, NoGradient, Precision, TrueGradient
from op_test_base.oracle.rounding import Rounding
from op_test_base.oracle.tolerance import Rule


@dataclass
class Reference:
    forward: gradient.Forward
    backward: gradient.Backward | None  # believed only where central differences of `forward` agree
    inputs: Arrays  # in float64
    precision: Precision = Precision.DOUBLE
    is_confirmed: bool = False  # on other inputs


def true_gradient(
    reference: Reference, wrt: Sequence[int], cotangents: Cotangents, rng: np.random.Generator
) -> TrueGradient:
    wide = as_real(cotangents)
    return gradient.true_gradient(
        reference.forward,
        reference.backward,
        reference.inputs,
        wrt,
        wide,
        rng,
        reference.precision,
        reference.is_confirmed,
    )


def expected_gradients(
    truth: TrueGradient,
    inputs: Arrays,
    case: Case,
    rule_of: Callable[[np.dtype, float], Rule],
    is_selection: bool = False,
) -> dict[int, Expected]:
    """The gradient of each input in `case.wrt`, with its tolerance. `inputs` are the reference's.

    An operator that selects has a gradient that only jumps when its inputs move; that is no rounding.
    """
    count, backward = len(inputs), truth.backward
    heads = [position for position, array in enumerate(case.cotangents) if array is not None]
    everything = [*inputs, *as_real([case.cotangents[head] for head in heads])]

    def recompute(arrays: list[np.ndarray]) -> list[np.ndarray]:
        assert backward
        upstream = dict(zip(heads, arrays[count:]))
        return backward(arrays[:count], [upstream.get(head) for head in range(len(case.cotangents))])

    held = frozenset(range(count) if is_selection else ())
    rounding = Rounding(recompute, everything, truth.values, bool(truth.eps), held)
    gradients = {}
    for index, position in enumerate(case.wrt):
        dtype, values = case.inputs[position].dtype, truth.values[index]
        rule = rule_of(dtype, truth.eps)
        if not dtypes.is_inexact(dtype):
            values = np.trunc(np.round(values, 4))
        undecided = truth.undecided[index] if truth.undecided else None
        expected = Expected(values.shape, dtype, values, rule, undecided=undecided)
        gradients[position] = rounding.allowed_in(expected, index) if backward else expected
    return gradients


def require_smooth(gradients: dict[int, Expected]) -> dict[int, Expected]:
    for expected in gradients.values():
        if expected.undecided is not None and expected.undecided.size and expected.undecided.mean() > 0.5:
            raise NoGradient("most elements lie on a kink or in a tie")
    return gradients


def as_real(arrays: Cotangents) -> list[np.ndarray]:
    """Integers too are differentiated as float64."""

    def convert(array: np.ndarray) -> np.ndarray:
        return dtypes.widen(array) if dtypes.is_inexact(array.dtype) else array.astype(np.float64)

    return [None if array is None else convert(array) for array in arrays]  # type: ignore[misc]
