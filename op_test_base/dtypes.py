"""Paddle's dtype names, and the NumPy types behind them."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
COMPLEX = ("complex64", "complex128")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
E4M3 = "float8_e4m3fn"
FLOAT8 = (E4M3, "float8_e5m2")  # only tests written by hand take them
ALL = (*FLOATS, *COMPLEX, *INTEGERS, "bool")

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or dtype == BFLOAT16


@cache
def finfo(dtype: np.dtype) -> Any:
    return ml_dtypes.finfo(dtype)


def widen(array: np.ndarray) -> np.ndarray:
    """Floats as float64 and complex numbers as complex128; integers and booleans as they are."""
    if not is_inexact(array.dtype):
        return array
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def narrow(values: Any, dtype: np.dtype | str) -> np.ndarray:
    """Round to a dtype; what is too large for it becomes infinite."""
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)
