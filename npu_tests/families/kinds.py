"""The kinds of dtype, by which samples and references differ."""

import numpy as np

from op_test_base.dtypes import COMPLEX, FLOATS, HALVES, INTEGERS, finfo

INEXACT = (*FLOATS, *COMPLEX)
WHOLE = (*INTEGERS, "bool")
REAL = (*FLOATS, *WHOLE)
INDEX_TYPES = ("int32", "int64")


def is_complex(make):
    return make.dtype in COMPLEX


def is_signed(make):
    return make.dtype not in ("uint8", "bool")


def real_dtype(make):
    """That of a complex number's parts."""
    return finfo(np.dtype(make.dtype)).dtype.name if is_complex(make) else make.dtype


def complex_dtype(make):
    return "complex128" if real_dtype(make) == "float64" else "complex64"


def state_dtype(make):
    """Beside a half type, statistics and optimizer state are float32."""
    return "float32" if make.dtype in HALVES else make.dtype


def whole(make, *shape, low=-9, high=9, avoid=()):
    """Whole numbers in the dtype, whose sums and products no rounding touches."""
    return make.array(
        make(*shape, low=low if is_signed(make) else max(low, 0), high=high, avoid=avoid, dtype="int32")
    )


def signs(make, *shape):
    """1 or -1, as far as the dtype has both."""
    return np.where(make(*shape, dtype="bool") & is_signed(make), -1, 1)
