"""The classes of a tensor's values. Each is made from ordinary ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from op_test_base import dtypes

ORDINARY = "ordinary"
SIZES = ("tiny", "huge")
# What an operator can take, by how little it does to its operands.
SMOOTH = (*SIZES, "negative")
FINITE = (*SMOOTH, "far from 0", "ties", "whole", "sparse")
ANY = (*FINITE, "nan", "infinite")
_NOT_FINITE = ("nan", "infinite", "masked")
_QUARTERS = 4  # of an octave


def offered(kinds: Sequence[str], dtype: str, is_gradient: bool) -> tuple[str, ...]:
    if dtype in dtypes.FLOATS:
        found = [kind for kind in kinds if not (is_gradient and kind in _NOT_FINITE)]
    elif dtype in dtypes.INTEGERS:
        found = [kind for kind in kinds if kind in ("ties", "sparse", *["negative"] * (dtype != "uint8"))]
    else:
        found = [kind for kind in kinds if kind in SIZES and dtype != "bool"]
    return ORDINARY, *found


def changed(
    values: np.ndarray, kind: str, rng: np.random.Generator, number: Callable[[int, int], int]
) -> np.ndarray:
    """`number` chooses how far, between two bounds."""
    wide, is_narrow = np.array(dtypes.widen(values)), values.dtype == np.float16
    if kind in SIZES:
        octaves = number(_QUARTERS, _QUARTERS * (4 if is_narrow else 24)) / _QUARTERS
        wide = wide * 2.0 ** (octaves if kind == "huge" else -octaves)
    elif kind == "far from 0":
        wide = wide + 2 ** number(2, 3 if values.dtype.name in dtypes.HALVES else 8)
    elif kind == "negative":
        wide = -np.abs(wide)
    elif kind == "whole":
        wide = np.round(wide * 4)
    elif kind == "sparse":
        wide = np.where(rng.random(wide.shape) < 0.5, 0, wide)
    elif kind == "masked":
        wide = np.where(rng.random(wide.shape) < 0.3, -np.inf, wide)
    elif wide.size and kind == "ties":
        # With few digits, since a long sum of equal terms would else round the same way at every step.
        wide = rng.choice(np.round(wide.ravel()[:3] * 8) / 8, wide.shape)
    elif wide.size:
        wide.flat[rng.integers(wide.size, size=2)] = (
            np.nan if kind == "nan" else rng.choice([np.inf, -np.inf])
        )
    return dtypes.narrow(np.asarray(wide), values.dtype)
