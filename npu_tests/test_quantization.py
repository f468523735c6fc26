"""Quantization for training and inference. test_cast.py has the simplest kernels, and the round trip."""

import numpy as np

from npu_tests.families.adjust import stated_gradient
from npu_tests.families.elementwise import ALIGNED, LARGE, USUAL
from npu_tests.families.legacy import append, new_tensor, translated
from npu_tests.families.quantization import STEP, levels, quantizable, top_level
from op_test_base import OpTest, Sample, legacy_op
from op_test_base.dtypes import HALVES

import paddle
from paddle import _C_ops

SHAPES = (USUAL, LARGE, ALIGNED)


def largest(x, axis=None):
    """In a shape that broadcasts against x."""
    return np.abs(x).max(tuple(one for one in range(x.ndim) if one != axis), keepdims=True)


def quantized(x, scale, bits=8):
    return np.round(np.clip(x / scale, -1, 1) * top_level(bits))


def along(scales, x, axis):
    return scales.reshape([-1 if one == axis else 1 for one in range(x.ndim)])


class Fake(OpTest):
    """Returns levels as floats, or with `restores` the values that they stand for.

    The gradient passes through.
    """

    restores = False
    differentiable = differentiable_outputs = [0]
    axes = "*"

    def result(self, x, scale, bits):
        return quantized(x, scale, bits) * (scale / top_level(bits) if self.restores else 1)

    def reference_grad(self, upstream, *args):
        return [upstream[0], *[None] * 3]


@stated_gradient
class TestQuantizeAndRestore(Fake):
    kernels = ["fake_quantize_dequantize_abs_max", "fake_quantize_dequantize_abs_max_grad"]
    restores = True

    def api(self, x, bits):
        return _C_ops.fake_quantize_dequantize_abs_max(x, bits, 1)

    def reference(self, x, bits):
        return self.result(x, largest(x), bits), largest(x).ravel()

    def samples(self, make):
        for shape, bits, sign in ((USUAL, 8, -1), (USUAL, 4, 1), (LARGE, 8, 1), (ALIGNED, 4, -1)):
            yield Sample(quantizable(make, *shape, bits=bits, sign=sign), bits)

    def real_size_samples(self, make):
        return (Sample(quantizable(make, *shape), 8).on_kink() for shape in make.lengths("rows columns"))


@stated_gradient
class TestQuantizeByChannel(Fake):
    kernels = ["fake_channel_wise_quantize_abs_max"]

    def api(self, x, bits, axis):
        return _C_ops.fake_channel_wise_quantize_abs_max(x, bits, 1, axis, False)

    def reference(self, x, bits, axis):
        return self.result(x, largest(x, axis), bits), largest(x, axis).ravel()

    def samples(self, make):
        for shape, bits, axis in (
            ((5, 5, 3), 8, 0),
            ((5, 5, 3), 8, 1),
            ((5, 5, 3), 4, 0),
            (LARGE, 8, 1),
            (ALIGNED, 4, 0),
        ):
            yield Sample(quantizable(make, *shape, bits=bits, sign=-1, axis=axis), bits, axis)

    def real_size_samples(self, make):
        for shape in make.lengths("channels width=3"):
            yield Sample(quantizable(make, *shape, sign=-1, axis=0), 8, 0).on_kink()


class TestQuantizeAndRestoreByChannel(TestQuantizeByChannel):
    kernels = [
        "fake_channel_wise_quantize_dequantize_abs_max",
        "fake_channel_wise_quantize_dequantize_abs_max_grad",
    ]
    restores = True

    def api(self, x, bits, axis):
        return _C_ops.fake_channel_wise_quantize_dequantize_abs_max(x, bits, 1, axis)


def moving_average(x, total, count, rate):
    total, count = rate * total + largest(x).ravel(), rate * count + 1
    return total / count, count, total


@stated_gradient
class TestQuantizeByMovingAverage(Fake):
    """The scale is a moving average of the largest size, which here comes out as half or all of it."""

    kernels = ["fake_quantize_moving_average_abs_max"]

    def api(self, x, total, count, rate, bits):
        return getattr(_C_ops, self.kernels[0])(x, total, total, count, rate, bits, False, 1)

    def reference(self, x, total, count, rate, bits):
        scale, *state = moving_average(x, total, count, rate)
        return self.result(x, scale, bits), scale, *state

    def samples(self, make):
        for shape, bits, rate, count, share in (
            (USUAL, 8, 0.5, 2, 2),
            (USUAL, 4, 0.25, 4, 1),
            (LARGE, 8, 0.5, 2, 2),
            (ALIGNED, 4, 0.5, 2, 2),
        ):
            x = quantizable(make, *shape, bits=bits)
            total = top_level(bits) * STEP * (share - 1) / rate
            if share == 1:  # the scale is halved, so the levels double and the largest are clipped
                x = make.array(np.round(x / STEP) * STEP)
            yield Sample(x, make.array([total]), make.array([count]), rate, bits)


class TestQuantizeAndRestoreByMovingAverage(TestQuantizeByMovingAverage):
    kernels = [
        "fake_quantize_dequantize_moving_average_abs_max",
        "fake_quantize_dequantize_moving_average_abs_max_grad",
    ]
    restores = True


class TestMovingAverageScale(OpTest):
    kernels = ["moving_average_abs_max_scale"]
    modes = ["legacy"]
    axes = "*"

    def api(self, x, total, count, rate):
        slots = ["X", "InAccum", "InState"], ["Out", "OutScale", "OutState", "OutAccum"]
        return legacy_op("moving_average_abs_max_scale", *slots)(x, total, count, moving_rate=rate)

    def reference(self, x, *state):
        return x, *moving_average(x, *state)

    def samples(self, make):
        for shape, rate in ((USUAL, 0.875), (USUAL, 0.25), (LARGE, 0.875), (ALIGNED, 0.875)):
            yield Sample(make(*shape, high=1), make(1, low=1), make(1, low=1), rate)


class TestQuantizeByRange(OpTest):
    """The scale is the largest size in a window of steps.

    The first step has only its own and the last scale.
    """

    kernels = ["fake_quantize_range_abs_max"]
    exact = True
    axes = "*"

    def api(self, x, scale, step, bits, is_test):
        results = _C_ops.fake_quantize_range_abs_max(x, scale, step, 4, bits, is_test, 1)
        return results[: 2 - is_test]

    def reference(self, x, scale, step, bits, is_test):
        scale = scale if is_test else np.maximum(scale, largest(x).ravel())
        return (quantized(x, scale, bits), scale)[: 2 - is_test]

    def samples(self, make):
        for shape, bits, share, is_test in (
            (USUAL, 8, 0.5, False),
            (USUAL, 4, 1, True),
            (LARGE, 8, 1, False),
            (ALIGNED, 8, 0.5, False),
        ):
            scale = make.array([share * top_level(bits) * STEP])
            yield Sample(quantizable(make, *shape, bits=bits), scale, np.array([0]), bits, is_test)


class TestStraightThroughGrad(OpTest):
    """The gradient of the fake quantizers in a legacy program."""

    kernels = ["straight_through_estimator_grad"]
    modes, exact, reference = ["legacy"], True, np.copy
    axes = "*"

    def api(self, upstream):
        return append(self.kernels[0], {"Out@GRAD": upstream}, {"X@GRAD": new_tensor(upstream.dtype)})

    def samples(self, make):
        yield from (Sample(make(*shape)) for shape in (*SHAPES, ()))
        yield Sample(make.extremes()).named("extremes")


class Linear(OpTest):
    """The operators of an exported model.

    Their scale is the value of the top level; an axis of -1 has one for all.
    """

    modes = ["static"]
    op_type = None
    axes = "*"

    def legacy_api(self, x, scale, zero, axis, bits):
        limits = {"bit_length": bits, "qmin": -top_level(bits) - 1, "qmax": top_level(bits)}
        return legacy_op(self.op_type, ["X", "Scale", "ZeroPoint"], ["Y"])(
            x, scale, zero, quant_axis=axis, **limits
        )[0]

    api = translated(legacy_api)

    def samples(self, make):
        dtype = make.dtype if make.is_float else "float32"
        for shape, bits, axis in (
            ((5, 5, 3), 8, -1),
            ((5, 5, 3), 4, -1),
            ((5, 5, 3), 8, 0),
            ((5, 5, 3), 8, 1),
            (LARGE, 8, 1),
            (ALIGNED, 8, -1),
        ):
            scale = np.resize([1, 0.5], shape[axis] if axis >= 0 else 1) * top_level(bits) * STEP
            x = self.values(make, *shape, bits=bits, axis=None if axis < 0 else axis)
            yield Sample(x, make.array(scale, dtype), np.zeros(len(scale), dtype), axis, bits)


class TestQuantizeLinear(Linear):
    kernels, exact, values = ["quantize_linear"], True, staticmethod(quantizable)
    op_type = "quantize_linear"

    def reference(self, x, scale, zero, axis, bits):
        return quantized(x, along(scale, x, axis), bits)


class TestLegacyQuantizeLinear(TestQuantizeLinear):
    api, kernels, modes = Linear.legacy_api, ["quantize_linear_deprecated_infer"], ["legacy"]


class TestLegacyQuantizeLinearInTraining(TestQuantizeByChannel):
    kernels = ["quantize_linear_deprecated_train"]
    modes = ["legacy"]

    def api(self, x, bits, axis):
        operator = legacy_op("quantize_linear", ["X", "Scale", "ZeroPoint"], ["Y", "OutScale"])
        unused = paddle.zeros([x.shape[axis]], x.dtype)
        return operator(
            x, unused, unused, quant_axis=axis, bit_length=bits, qmax=top_level(bits), is_test=False
        )


class TestLegacyDequantizeLinear(Linear):
    api, op_type = Linear.legacy_api, "dequantize_linear"
    kernels, modes = ["dequantize_linear_deprecated"], ["legacy"]

    def values(self, make, *shape, bits, axis):
        return make.array(np.round(levels(make, *shape, top=top_level(bits))))

    def reference(self, x, scale, zero, axis, bits):
        return x * along(scale, x, axis) / top_level(bits)


class TestDequantizeByChannel(OpTest):
    kernels = ["fake_channel_wise_dequantize_max_abs"]
    axes = "cab c"

    def api(self, x, scales, bits, axis):
        return _C_ops.fake_channel_wise_dequantize_max_abs(x, scales, bits, axis, 1)

    def reference(self, x, scales, bits, axis):
        """A second scale is that of the activations, which were multiplied with the weights."""
        return x * np.prod(
            [along(scale, x, axis) / top_level(each) * np.ones(x.shape) for scale, each in zip(scales, bits)],
            0,
        )

    def samples(self, make):
        for shape, bits, axis in (
            ((5, 5, 3), [8], 0),
            ((5, 5, 3), [4], 1),
            ((5, 5, 3), [8, 4], 1),
            (LARGE, [8], 1),
            (ALIGNED, [8], 0),
        ):
            scales = [make(size, low=1) for size in (shape[axis], 1)[: len(bits)]]
            yield Sample(make.array(np.round(levels(make, *shape))), scales, bits, axis)


class TestDequantizeIntegers(OpTest):
    kernels = ["dequantize_abs_max"]
    axes = "*"

    def api(self, x, scale, top):
        return _C_ops.dequantize_abs_max(x, scale, top)

    def reference(self, x, scale, top):
        return x * scale / top

    def samples(self, make):
        for shape, top in ((USUAL, 127.0), (USUAL, 7.0), (LARGE, 127.0), (ALIGNED, 127.0)):
            yield Sample(
                make(*shape, low=make.limits.min, high=make.limits.max), make(1, low=1, dtype="float32"), top
            )


class TestDequantizeLog(OpTest):
    """The low seven bits choose a size from a table, and the eighth is the sign."""

    kernels, exact = ["dequantize_log"], True
    axes = "ab -"

    def api(self, x, table):
        return _C_ops.dequantize_log(x, table)

    def reference(self, x, table):
        return np.where(x < 0, -1, 1) * table[x & 127]

    def samples(self, make):
        for shape in SHAPES:
            yield Sample(make(*shape, low=-128, high=127), make(128, dtype="float32"))


class TestLookupTableDequant(OpTest):
    """Each row of the table is its lowest and highest value, then bytes, four to a float32."""

    kernels = ["lookup_table_dequant"]
    except_dtypes = {"all": HALVES}
    axes = "v. n.<v"

    def api(self, table, ids, padding):
        return _C_ops.lookup_table_dequant(table, ids, padding)

    def reference(self, table, ids, padding):
        low, high, codes = table[:, :1], table[:, 1:2], table[:, 2:].astype("float32").view("uint8")
        return np.where(ids == padding, 0, (low + (high - low) * codes / 256)[ids[:, 0]])

    def samples(self, make):
        for rows, width, count, padding in ((5, 3, 9, -1), (5, 3, 9, 2), (33, 9, 35, -1), (16, 4, 16, -1)):
            table = np.hstack([make(rows, 1, high=-1), make(rows, 1, low=1), make(rows, width)])
            yield Sample(table, np.arange(count)[::-1, None] % rows, padding)


class TestWeightQuantize(OpTest):
    """Each column is scaled to int8, and the result is transposed.

    The other algorithms lay it out for CUDA.
    """

    kernels = ["weight_quantize"]
    modes = ["dygraph", "static"]
    axes = "AB A=64..16384 B=16..16384"

    def api(self, x):
        return _C_ops.weight_quantize(x, "llm.int8", 80, -1)

    def reference(self, x):
        return quantized(x, largest(x, 1)).T.astype("int8"), largest(x, 1).ravel() / 127

    def samples(self, make):
        for shape in ((64, 16), (128, 48)):
            yield Sample(quantizable(make, *shape, axis=1)).returns(None, "float32")
