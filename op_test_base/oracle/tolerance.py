"""How far a result may lie from its float64 reference. Derived from the dtype and the data, not guessed.

One unit is  eps * |ref|  +  eps * rms(ref)  +  how far ref moves when the inputs move by eps.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from op_test_base import dtypes

# Honest float32 code stays within 8 units, and an error of 0.2 % is over 1,700.
UNITS = 32.0
# Half precision is computed in float32 and rounded once (0.3 units); a float16 accumulator reaches 11.
HALF_UNITS = 4.0
_HALF_EPS = 2.0**-11
_TERMS = 2500  # a long sum is allowed UNITS for so many of its terms
LONG_SUM = 2 * _TERMS


@dataclass(frozen=True)
class Rule:
    """The terms of the unit for one tensor."""

    eps: float = 0.0  # 0 asks for equality
    allowed: float = 0.0
    smallest: float = 0.0  # the spacing of numbers near zero
    floor: float = 0.0
    signed_zeros: bool = False
    strict: Rule | None = None  # the derived rule, if this one was loosened from it

    @classmethod
    @cache
    def of(cls, *types: np.dtype) -> Rule:
        """The rule of the coarsest of these dtypes."""
        limits = [dtypes.finfo(dtype) for dtype in types if dtypes.is_inexact(dtype)]
        if not limits:
            return cls()
        smallest = max(float(limit.smallest_subnormal) for limit in limits)
        return cls(smallest=smallest).with_eps(max(float(limit.eps) for limit in limits))

    def with_eps(self, eps: float) -> Rule:
        if eps <= self.eps:
            return self
        return replace(self, eps=eps, allowed=HALF_UNITS if eps >= _HALF_EPS else UNITS)

    def loosened(self, units: float | None = None, floor: float = 0.0) -> Rule:
        return replace(self, allowed=max(self.allowed, units or 0), floor=max(self.floor, floor))

    def growth(self, terms: Callable[[], np.ndarray | float]) -> np.ndarray | float:
        """By how much each element's allowance grows, given the number of terms that it sums.

        Added one after another, terms gather an error that grows with their number, if they have one sign.
        The half types add up in float32, where that error is far below their own rounding.
        """
        if not 0 < self.eps < _HALF_EPS:
            return 1.0
        return np.maximum(np.floor_divide(terms(), _TERMS) * UNITS / self.allowed, 1.0)

    def unit(self, reference: np.ndarray) -> np.ndarray:
        size = finite_size(reference)
        return self.eps * size + (self.eps * (rms(size) + self.floor) + self.smallest)


def finite_size(values: np.ndarray) -> np.ndarray:
    size = np.asarray(np.abs(values))
    size[~np.isfinite(size)] = 0
    return size


def rms(size: np.ndarray) -> float:
    largest = size.max(initial=0.0)
    if not largest:
        return 0.0
    scaled = (size / largest).ravel()  # squares of large float64 values would overflow
    return float(largest * np.sqrt(scaled.dot(scaled) / scaled.size))
