"""Inputs for quantization, on which rounding has one answer."""

import numpy as np

STEP = 2.0**-5


def top_level(bits):
    return 2 ** (bits - 1) - 1


def levels(make, *shape, top=127):
    """Within 0.2 of whole numbers, so that not even bfloat16 rounds one to a half."""
    return make(*shape, low=-top, high=top, dtype="int32") + make(*shape, low=-0.2, high=0.2, dtype="float64")


def quantizable(make, *shape, bits=8, sign=1, axis=None):
    """The largest size is the top level times STEP.

    With an axis, every other channel along it is half as large.
    """
    values = np.moveaxis(levels(make, *shape, top=top_level(bits) - 1), axis or 0, 0)
    values[(slice(None) if axis is not None else -1, *[-1] * (len(shape) - 1))] = sign * top_level(bits)
    if axis is not None:
        values[1::2] /= 2
    return make.array(np.moveaxis(values, 0, axis or 0) * STEP).copy()
