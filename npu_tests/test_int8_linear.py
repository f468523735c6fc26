"""Linear layers in int8, and the kernels around them. Paddle has none of them for the CPU."""

import numpy as np

from op_test_base import OpTest, Sample, legacy_op
from op_test_base.dtypes import HALVES

from paddle.nn import quant


class TestWeightDequantize(OpTest):
    """A device packs its weights as it likes, so they come from its own weight_quantize.

    Each weight is a whole multiple of a power of two, and so is kept exactly.
    """

    kernels = ["weight_dequantize"]
    dtypes = HALVES

    def api(self, weight, algo, group_size):
        packed, scale = quant.weight_quantize(weight, algo, 80, group_size)
        return quant.weight_dequantize(packed, scale, algo, group_size=group_size)

    def reference(self, weight, algo, group_size):
        return weight

    def random_sample(self, make):
        algo, most = make.choice(
            {"int8": ("weight_only_int8", 127), "int4": ("weight_only_int4", 7)}, "levels"
        )
        group_size = make.choice([-1, 64, 128], "group size")
        inputs, outputs = make.choice([(128, 64), (384, 64), (128, 320)], "shape", minor=True)
        group = group_size if group_size > 0 else inputs
        levels = make.rng.integers(-most, most + 1, (inputs, outputs))
        levels[::group] = most
        scales = 2.0 ** make.rng.integers(-2, 1, (inputs // group, outputs)) / (most + 1)
        return Sample(make.array(levels * np.repeat(scales, group, 0)), algo, group_size)


class TestLlmInt8Linear(OpTest):
    """Columns of x with an outlier keep their values. The others lie on their row's levels already."""

    api = quant.llm_int8_linear
    kernels = ["llm_int8_linear"]
    dtypes = HALVES

    def reference(self, x, weight, bias, scales, threshold):
        return x @ (weight.T * scales) + (0 if bias is None else bias)

    def random_sample(self, make):
        make.allow(1 / 64)
        rows = make.dims("rows", (1, 2, 3, 4), least=1, most=1025, typical=(2, 3), minor=True)
        inputs, outputs = make.choice([(64, 32), (128, 16), (1088, 16), (64, 272)], "weight")
        threshold = make.choice([6.0, 2.0], "threshold")
        levels, weight = (
            make.rng.integers(-127, 128, (*rows, inputs)),
            make(outputs, inputs, low=-127, high=127, dtype="int8"),
        )
        levels[..., 0] = 127
        x = levels * 2.0 ** make.rng.integers(-8, -5, (*rows, 1))
        if make.flag("outliers", True):
            # Their weights are small, so that the other columns still show in the result.
            x[..., 5::29] = make.choice([0.99, 20], "outlier size") * threshold + 1 + x[..., 5::29] / 4
            weight[:, 5::29] //= 64
        scales = make(outputs, low=2**-9, high=2**-7, dtype="float32")
        return Sample(
            make.array(x), weight, make(outputs) if make.flag("bias", True) else None, scales, threshold
        )


class TestQuantLinear(OpTest):
    """It rounds x to levels and multiplies integers. A scale is the inverse of a largest value."""

    api = legacy_op("quant_linear", ["x", "w", "bias"], ["out"])
    kernels = ["quant_linear"]
    dtypes = [*HALVES, "float32"]
    modes = ["legacy"]

    def reference(self, x, weight, bias, scale_in, scale_weights, quant_max_bound, **attributes):
        rows = x.shape[: attributes["in_num_col_dims"]]
        levels = x.reshape(*rows, -1) * scale_in * quant_max_bound
        levels = (
            np.trunc(levels + np.copysign(0.5, levels)) if attributes["quant_round_type"] else np.rint(levels)
        )
        levels = np.clip(levels, attributes["quant_min_bound"], quant_max_bound)
        out = levels @ weight / (quant_max_bound**2 * scale_in * np.array(scale_weights))
        out = out if bias is None else out + bias
        return np.maximum(out, 0) if attributes["activation_type"] else out

    def random_sample(self, make):
        make.allow(1 / 4)
        rows, inputs, outputs = (
            make.length(name, typical, least=1, most=most, minor=True)
            for name, typical, most in (("rows", 3, None), ("inputs", 8, 4099), ("outputs", 4, 1025))
        )
        forms = {
            "matrix": ((rows, inputs), 1),
            "batch": ((2, rows, inputs), 2),
            "flattened": ((rows, 1, inputs), 1),
            "images": ((1, rows, 2, 1, inputs), 3),
        }
        shape, row_axes = make.choice(forms, "form")
        top, bottom = make.choice([(127.0, -127.0), (16.0, -8.0)], "bounds")
        return Sample(
            make.array(make.rng.integers(-80, 81, shape) / 32),  # with ties, and beyond the bounds
            make(inputs, outputs, low=bottom, high=top, dtype="int8"),
            make(outputs) if make.choice([True, False], "bias") else None,
            in_num_col_dims=row_axes,
            activation_type=make.choice(["", "relu"], "activation"),
            padding_weights=False,
            scale_in=make.choice([0.5, 0.25], "scale"),
            scale_weights=(0.5 + np.arange(outputs) % 5 / 4).tolist(),
            quant_round_type=make.choice([1, 0], "rounding"),
            quant_max_bound=top,
            quant_min_bound=bottom,
        ).at_face_value()


class TestApplyPerChannelScale(OpTest):
    api, reference = quant.apply_per_channel_scale, np.multiply
    kernels = ["apply_per_channel_scale"]
    dtypes = HALVES

    def random_sample(self, make):
        make.allow(1 / 8)
        rows = make.length("rows", least=1)
        channels = 8 * make.length("eighths of the channels", 2, least=1)  # Paddle's reads 16 bytes at once
        return Sample(make.values("x", (rows, channels)), make(channels))
