"""The error of each element of a result. Reproducers hold this source too, so it needs only NumPy."""

from __future__ import annotations

import numpy as np


def element_errors(
    got: np.ndarray, values: np.ndarray, rounded: np.ndarray, largest: float, signed_zeros: bool
) -> np.ndarray:
    """`rounded` is `values` in the result's dtype. `largest` is that dtype's; 0 asks for equality."""
    with np.errstate(all="ignore"):
        is_equal = (got == rounded) | ((got != got) & (rounded != rounded))
        flipped = np.zeros((), bool)
        if signed_zeros and got.dtype.kind == "f":
            flipped = (got == 0) & (values == 0) & (np.signbit(got) != np.signbit(values))
        if not largest or is_equal.all():
            return np.where(is_equal & ~flipped, 0.0, np.inf)
        if got.dtype.kind == "f" and np.isinf(got).any():
            # A value within the tolerance of the largest finite one may round up to infinity.
            got = np.clip(got, -largest, largest)
        errors = np.where(is_equal, 0.0, np.abs(got - values))
        errors[np.isnan(errors) | flipped] = np.inf
        return errors


def after_overflow(got: np.ndarray, values: np.ndarray, reaches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The elements that an overflow `reaches` and has left finite, and the result with the others mended."""
    is_finite = np.isfinite(got)
    return reaches & is_finite, np.where(is_finite, got, values)
