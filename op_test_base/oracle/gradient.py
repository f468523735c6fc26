"""The first half of a gradient check: find the true float64 gradient on the CPU.

An analytic gradient is believed if central differences along a few random directions agree with it. That
costs the same for any number of elements. The device is then compared with it, element by element.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from op_test_base import dtypes

Arrays = Sequence[np.ndarray]
Cotangents = Sequence["np.ndarray | None"]
Forward = Callable[[Arrays], Sequence["np.ndarray | None"]]
Backward = Callable[[Arrays, Cotangents], list[np.ndarray]]

_NUDGE = 1e-4
_NUDGES = 4
_JUMP = 1e-2
_MOST_ELEMENTS = 20_000


@dataclass(frozen=True)
class Differences:
    """How central differences are taken, and how near to them a gradient must be."""

    steps: tuple[float, ...]  # relative; the later ones get past a nearby kink, or past rounding
    directions: int
    agreement: float
    rounding: float  # of a result, relative


DOUBLE = Differences((1e-6, 1e-7, 1e-5), 2, 2e-6, 16 * float(np.finfo(np.float64).eps))
SINGLE = Differences((1e-3, 1e-4, 1e-2), 3, 2e-2, 4 * float(np.finfo(np.float32).eps))


class Precision(Enum):
    """What a reference computes in."""

    DOUBLE = auto()
    MIXED = auto()  # some float64 kernels hold a float32 inside, which drowns a fine step
    SINGLE = auto()


class NoGradient(Exception):
    """The true gradient could not be established, so the device cannot be judged."""


@dataclass
class TrueGradient:
    values: list[np.ndarray]
    backward: Backward | None  # the verified function, if there is one
    undecided: list[np.ndarray] = field(default_factory=list)  # elements on a kink or in a tie
    eps: float = 0.0  # the accuracy of `values`, where that is less than float64's


def draw_cotangent(shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    """Random, so that a kernel which ignores, permutes or averages it shows; never near zero."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.7)
    signs = 1 if dtype.kind == "u" else 2 * rng.integers(0, 2, shape) - 1
    if not dtypes.is_inexact(dtype):
        return np.asarray(signs * rng.integers(1, 6, shape)).astype(dtype)
    values = signs * rng.uniform(0.25, 1.5, shape)
    return dtypes.narrow(values + 1j * rng.uniform(-1, 1, shape) if dtype.kind == "c" else values, dtype)


def true_gradient(
    forward: Forward,
    backward: Backward | None,
    inputs: Arrays,
    wrt: Sequence[int],
    cotangents: Cotangents,
    rng: np.random.Generator,
    precision: Precision = Precision.DOUBLE,
    is_confirmed: bool = False,
) -> TrueGradient:
    """`backward`'s gradient if differences confirm it; else differences taken element by element.

    One direction is enough for a function that `is_confirmed` on other inputs.
    """
    is_small = sum(inputs[position].size for position in wrt) <= _MOST_ELEMENTS
    if backward is None:
        if not is_small:
            raise NoGradient(f"inputs of over {_MOST_ELEMENTS:,} elements need a reference_grad")
        return _by_differences(forward, inputs, wrt, cotangents)
    try:
        values = backward(inputs, cotangents)
    except Exception as error:  # in the test's reference, or on Paddle's CPU
        doubt = f"raised {type(error).__name__}: {str(error).strip()[:300]}"
    else:
        first = replace(DOUBLE, directions=1) if is_confirmed else DOUBLE
        if precision is not Precision.SINGLE and agrees(forward, inputs, wrt, cotangents, values, rng, first):
            return TrueGradient(values, backward)
        if precision is not Precision.DOUBLE and agrees(
            forward, inputs, wrt, cotangents, values, rng, SINGLE
        ):
            return TrueGradient(values, backward, eps=float(np.finfo(np.float32).eps))
        if precision is Precision.SINGLE:
            raise NoGradient("the reference's float32 gradient disagrees with central differences")
        for _ in range(_NUDGES):  # among many ties, a nudge may leave one as close as a step
            nearby = _moved(inputs, wrt, [_NUDGE * _direction(inputs[position], rng) for position in wrt])
            if agrees(forward, nearby, wrt, cotangents, backward(nearby, cotangents), rng):
                return TrueGradient(values, backward, kinks(backward, inputs, wrt, cotangents, values, rng))
        doubt = "disagrees with central differences"
    if not is_small:
        raise NoGradient(
            f"the float64 gradient on the CPU {doubt}, and the inputs are too large to do without"
        )
    warnings.warn(f"the float64 gradient on the CPU {doubt}; using slow differences instead", stacklevel=2)
    return _by_differences(forward, inputs, wrt, cotangents)


def _by_differences(
    forward: Forward, inputs: Arrays, wrt: Sequence[int], cotangents: Cotangents
) -> TrueGradient:
    found = [by_element(forward, inputs, position, cotangents) for position in wrt]
    return TrueGradient([values for values, _ in found], None, [kink for _, kink in found], eps=1e-7)


def agrees(
    forward: Forward,
    inputs: Arrays,
    wrt: Sequence[int],
    cotangents: Cotangents,
    gradients: Arrays,
    rng: np.random.Generator,
    differences: Differences = DOUBLE,
) -> bool:
    def along_a_direction(position: int, gradient: np.ndarray, step: float) -> bool:
        direction = _direction(inputs[position], rng)
        above, below = (forward(_moved(inputs, [position], [sign * step * direction])) for sign in (1, -1))
        slope, size = _slope(above, below, cotangents, 2 * step)
        terms = (np.conj(gradient) * direction).real
        allowed = differences.agreement * np.linalg.norm(terms.ravel()) + differences.rounding * size
        return bool(abs(slope - terms.sum()) <= allowed)

    with np.errstate(all="ignore"):
        return all(
            gradient.shape == inputs[position].shape
            and any(
                all(along_a_direction(position, gradient, step) for _ in range(differences.directions))
                for step in differences.steps
            )
            for position, gradient in zip(wrt, gradients)
        )


def kinks(
    backward: Backward,
    inputs: Arrays,
    wrt: Sequence[int],
    cotangents: Cotangents,
    gradients: Arrays,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """The elements whose gradient jumps when the inputs barely move."""
    jumps = [np.zeros(gradient.shape, bool) for gradient in gradients]
    for _ in range(_NUDGES):
        offsets = [DOUBLE.steps[0] * _direction(inputs[position], rng) for position in wrt]
        for sign in (1, -1):
            nearby = backward(_moved(inputs, wrt, [sign * offset for offset in offsets]), cotangents)
            jumps = [jump | _differ(here, there) for jump, here, there in zip(jumps, gradients, nearby)]
    return jumps


def by_element(
    forward: Forward, inputs: Arrays, position: int, cotangents: Cotangents
) -> tuple[np.ndarray, np.ndarray]:
    """Central differences for each element of one input, and where the two sides of them disagree."""
    array, centre = inputs[position], forward(inputs)
    steps = 1e-5 * _scale(array)
    right, left = np.zeros_like(array), np.zeros_like(array)
    for index in np.ndindex(array.shape):
        for axis in (1, 1j) if np.iscomplexobj(array) else (1,):
            offset = np.zeros_like(array)
            offset[index] = axis * steps[index]
            above, below = (forward(_moved(inputs, [position], [sign * offset])) for sign in (1, -1))
            right[index] += axis * _slope(above, centre, cotangents, steps[index])[0]
            left[index] += axis * _slope(centre, below, cotangents, steps[index])[0]
    return np.asarray((right + left) / 2), _differ(right, left)


def _slope(above: Cotangents, below: Cotangents, cotangents: Cotangents, width: float) -> tuple[float, float]:
    """The difference quotient of cotangent . output, and the size of its terms, which were rounded."""
    rise = size = 0.0
    for high, low, cotangent in zip(above, below, cotangents):
        if cotangent is not None:
            if high is None or low is None or not high.shape == low.shape == cotangent.shape:
                return np.nan, 0.0
            rise += float(np.vdot(cotangent, high - low).real)
            size += float(np.linalg.norm((cotangent * high).ravel()))
    return rise / width, size / width


def _differ(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    size = np.abs(one) + np.abs(other)
    return np.asarray(~(np.abs(one - other) <= _JUMP * (size + 1e-3 * size.max(initial=0.0))))


def _scale(array: np.ndarray) -> np.ndarray:
    """Steps are relative, so that small inputs keep their sign and stay in the operator's domain."""
    size = np.abs(array)
    return np.where(size > 0, size, size.max(initial=0.0) or 1.0)


def _direction(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    direction = rng.uniform(-1, 1, array.shape)
    if np.iscomplexobj(array):
        direction = direction + 1j * rng.uniform(-1, 1, array.shape)
    return direction * _scale(array)


def _moved(inputs: Arrays, positions: Sequence[int], offsets: Arrays) -> list[np.ndarray]:
    moved = list(inputs)
    for position, offset in zip(positions, offsets):
        moved[position] = np.asarray(inputs[position] + offset)
    return moved
