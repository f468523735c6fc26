"""Conversions between dtypes, and quantization to int8 and back."""

import numpy as np

from npu_tests.families.elementwise import ALIGNED, LARGE, USUAL
from npu_tests.families.quantization import levels, quantizable, top_level
from op_test_base import OpTest, Sample, dtypes

import paddle


class TestCast(OpTest):
    """Floats that an integer type cannot hold have no defined result, and are left out."""

    api = paddle.cast
    kernels = ["cast"]
    exact = True

    def reference(self, x, dtype):
        return dtypes.narrow(x, dtype)

    def values(self, make, target, *shape):
        return make(*shape, low=0 if target == "uint8" else -100, high=100)

    def edges(self, make, target):
        if not make.is_float:
            return make.extremes()
        if target in dtypes.INTEGERS:
            # Truncation, not rounding, and the largest power of two that both types hold.
            power = min(np.iinfo(target).bits - 2, int(make.limits.maxexp) - 1)
            values = np.array([0.5, 0.99, 1.5, 2.5, 2.0**power * (1 + float(make.limits.eps))])
            return make.array(values if target == "uint8" else [*values, *-values])
        # Halfway between two numbers of each narrower type: ties go to the even one.
        ties = [1 + odd * 2.0**-bits for bits in (8, 11, 24) for odd in (1, 3)]
        return np.concatenate([make.extremes(), make.array([*ties, 65519, 65520])])

    def random_sample(self, make):
        names = dtypes.COMPLEX if make.dtype in dtypes.COMPLEX else ("float32", "int32", *dtypes.ALL)
        target = make.choice([name for name in dict.fromkeys(names) if name != make.dtype], "to")
        return Sample(self.values(make, target, *make.dims()), target).returns(target).named(f"to {target}")

    def samples(self, make):
        if make.dtype in ("float32", "float64", "bfloat16"):
            # No rounding takes part, so this is judged even where Paddle's CPU rounds wrongly.
            values = make.array(make(3, 17, dtype="bfloat16", avoid=[0]))
            yield Sample(values, "float16").returns("float16").named("values that float16 holds")
        is_complex = make.dtype in dtypes.COMPLEX
        # A cast to the same dtype launches no kernel.
        targets = [name for name in (dtypes.COMPLEX if is_complex else dtypes.ALL) if name != make.dtype]
        for target in targets:
            values = self.values(make, target, 33)
            if not is_complex:
                values = np.concatenate([values, self.edges(make, target)])
            yield Sample(values, target).returns(target).named(f"to {target}")


class TestQuantizeByAbsMax(OpTest):
    """The largest absolute value becomes the top level; the levels are returned as floats."""

    kernels = ["fake_quantize_abs_max"]
    exact = True
    axes = "*"

    def api(self, x, bits):
        return paddle._C_ops.fake_quantize_abs_max(x, bits, 1)

    def reference(self, x, bits):
        largest = np.abs(x).max()
        return np.round(x / largest * top_level(bits)), largest.reshape(1)

    def samples(self, make):
        for shape, bits, sign in [(USUAL, 8, -1), (USUAL, 4, 1), (LARGE, 8, 1), (ALIGNED, 8, -1)]:
            yield Sample(quantizable(make, *shape, bits=bits, sign=sign), bits)


class TestDequantizeByAbsMax(OpTest):
    kernels = ["fake_dequantize_max_abs"]
    axes = "*"

    def api(self, levels, largest, top):
        return paddle._C_ops.fake_dequantize_max_abs(levels, largest, top)

    def reference(self, levels, largest, top):
        return levels * largest / top

    def samples(self, make):
        for shape, top in [(USUAL, 127.0), (USUAL, 7.0), (LARGE, 127.0), (ALIGNED, 127.0)]:
            yield Sample(make.array(np.round(levels(make, *shape, top=top))), make(1, low=1), top)


class TestInt8RoundTrip(OpTest):
    """Quantize, store as int8, flatten, and restore: nothing moves by more than half a level."""

    kernels = ["fake_quantize_abs_max", "cast", "fake_dequantize_max_abs"]
    dtypes = ["float32"]

    def api(self, x):
        levels, largest = paddle._C_ops.fake_quantize_abs_max(x, 8, 1)
        stored = paddle.flatten(levels.astype("int8"), 1)
        return stored, paddle._C_ops.fake_dequantize_max_abs(stored.astype("float32"), largest, 127.0)

    def reference(self, x):
        level = np.abs(x).max() / 127
        stored = np.round(x / level).reshape(len(x), -1)
        return stored.astype("int8"), stored * level

    def samples(self, make):
        yield Sample(quantizable(make, 3, 5, 7, sign=-1))
