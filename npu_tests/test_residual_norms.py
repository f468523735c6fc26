"""Norms that are fused with a sum, an embedding, dropout or an activation. Paddle has none for the CPU."""

import numpy as np
from scipy.special import expit

from npu_tests.test_fused import rms_norm, rms_norm_grad
from op_test_base import OpTest, Sample, device_test, distributions
from op_test_base.dtypes import HALVES, widen

import paddle
import paddle.incubate.nn.functional as fused
from paddle import _C_ops

UP_TO_FLOAT32 = [*HALVES, "float32"]
NOT_FINITE = ("nan", "infinite")


def standardised(x, epsilon, axes=-1):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def layer_norm(x, scale, shift, epsilon):
    return standardised(x, epsilon) * (1 if scale is None else scale) + (0 if shift is None else shift)


def draw_epsilon(make):
    """With the size of values at which it shows."""
    return make.choice([(2.0**-17, 2), (2.0**-10, 2**-5), (2.0**-17, 2**-8)], "epsilon and size")


def draw_shape(make, ranks=(3,), least_width=3):
    """Of fewer than three columns, the terms of a norm's gradient cancel."""
    *rows, width = make.dims(ranks=ranks, least=1)
    return *rows, max(width, least_width)


class TestFusedRmsNormExt(OpTest):
    """The result has the dtype of the weight."""

    kernels = ["fused_rms_norm_ext", "fused_rms_norm_ext_grad"]
    dtypes = UP_TO_FLOAT32
    differentiable_outputs = [0]

    def api(self, *arguments):
        return _C_ops.fused_rms_norm_ext(*arguments)

    def reference(self, x, weight, epsilon):
        return rms_norm(x, weight, epsilon), ((x * x).mean(-1).ravel() + epsilon) ** -0.5

    def reference_grad(self, upstream, *arguments):
        return rms_norm_grad(upstream[0], *arguments)

    def random_sample(self, make):
        shape, (epsilon, size) = draw_shape(make, (2, 3, 4, 5)), draw_epsilon(make)
        dtype = "float32" if make.flag("weight in float32") else make.dtype
        x = make.values("x", shape, ["huge", "negative", *NOT_FINITE], low=-size, high=size)
        return Sample(x, make(shape[-1], dtype=dtype), epsilon).returns(dtype, "float32")


class TestFusedBiasDropoutResidualLayerNorm(OpTest):
    """The declared samples leave nothing to chance: all is kept, or all is dropped."""

    api = fused.fused_bias_dropout_residual_layer_norm
    kernels = ["fused_bias_dropout_residual_layer_norm", "fused_bias_dropout_residual_layer_norm_grad"]
    dtypes = UP_TO_FLOAT32

    def gain(self, rate, training, mode):
        return 1 if mode == "upscale_in_train" and not training else 1 - rate

    def reference(self, x, residual, bias, scale, shift, rate, epsilon, training, mode):
        sums = (x if bias is None else x + bias) * self.gain(rate, training, mode) + residual
        return layer_norm(sums, scale, shift, epsilon)

    def reference_grad(self, upstream, x, residual, bias, scale, shift, rate, epsilon, training, mode):
        gain = self.gain(rate, training, mode)
        sums = (x if bias is None else x + bias) * gain + residual
        normal, scaled = standardised(sums, epsilon), upstream * (1 if scale is None else scale)
        of_sums = scaled - scaled.mean(-1, keepdims=True) - normal * (scaled * normal).mean(-1, keepdims=True)
        of_sums /= np.sqrt(sums.var(-1, keepdims=True) + epsilon)
        terms = zip((bias, scale, shift), (of_sums * gain, upstream * normal, upstream))
        return [of_sums * gain, of_sums, *(term.sum((0, 1)) for given, term in terms if given is not None)]

    def random_sample(self, make):
        # The gradient kernel reads the sum as it was rounded, and a few columns may hardly differ.
        shape, (epsilon, size) = draw_shape(make, least_width=7 if make.gradient else 3), draw_epsilon(make)
        forms = {"nothing dropped": (0.0, True), "all dropped": (1.0, True), "inference": (0.25, False)}
        rate, training = make.choice(dict(list(forms.items())[: 3 - make.gradient]), "dropout")
        given = make.choice(["bias scale shift", "", "bias", "scale shift"], "given")
        sample = Sample(
            make(*shape, low=-size, high=size),
            make.values("residual", shape, NOT_FINITE, low=-size, high=size),
            make(shape[-1], low=-size, high=size) if "bias" in given else None,
            *(make(shape[-1], dtype="float32") if name in given else None for name in ("scale", "shift")),
            rate,
            epsilon,
            training,
            make.choice(["upscale_in_train", "downscale_in_infer"], "mode"),
        )
        # In a program, Paddle cannot build the gradient without all three of them.
        return sample.only_in("dygraph") if make.gradient and len(given.split()) < 3 else sample

    @device_test(kernels, ["float32"])
    def test_dropout(self, make):
        """Two columns that dropout cannot change show each row's mean and variance, and so its mask."""
        rate, shape = 0.25, (4, 32, 66)
        x, residual, upstream = make(*shape, low=1, high=2), np.zeros(shape, "float32"), make(*shape)
        x[..., :2], residual[..., 1] = 0, 1
        masks = []
        for mode, gain in (("upscale_in_train", 1 / (1 - rate)), ("downscale_in_infer", 1)):
            paddle.seed(len(masks) + 1)
            sample = Sample(x, residual, None, None, None, rate, 2.0**-17, True, mode).wrt(0, 1)
            seen = self.observe(fused.fused_bias_dropout_residual_layer_norm, sample, "dygraph", [upstream])
            y = widen(seen.outputs[0])
            mask = (y - y[..., :1]) / (y[..., 1:2] - y[..., :1]) - residual > 0.5
            arguments = widen(x) * mask * gain, widen(residual), None, None, None, 0.0, 2.0**-17, True, mode
            self.assert_close(seen.outputs[0], self.reference(*arguments), dtype="float32")
            _, of_sums = self.reference_grad(widen(upstream), *arguments)
            self.assert_close(seen.gradients[1], of_sums, "the gradient of the residual", dtype="float32")
            masks.append(mask[..., 2:])
            of_x = of_sums[..., 2:] * masks[-1] * gain
            self.assert_close(seen.gradients[0][..., 2:], of_x, "the gradient of x", dtype="float32")
            distributions.assert_frequencies(masks[-1].sum(), masks[-1].size, 1 - rate)
            distributions.assert_frequencies(masks[-1].sum((0, 1)), shape[0] * shape[1], 1 - rate)
        assert not np.array_equal(*masks), "two seeds give the same mask"


class TestAddGroupNormSilu(OpTest):
    """The channels come last. With a residual, the sum is a second result."""

    kernels = ["add_group_norm_silu"]
    dtypes = HALVES

    def api(self, x, residual, scale, shift, epsilon, groups, activation):
        results = _C_ops.add_group_norm_silu(x, residual, scale, shift, epsilon, groups, "NHWC", activation)
        return results[: 1 + (residual is not None)]

    def reference(self, x, residual, scale, shift, epsilon, groups, activation):
        sums = x if residual is None else x + residual
        grouped = sums.reshape(len(x), -1, groups, x.shape[-1] // groups)
        y = standardised(grouped, epsilon, (1, 3)).reshape(x.shape) * scale + shift
        return [y * expit(y) if activation else y, sums][: 1 + (residual is not None)]

    def random_sample(self, make):
        make.allow(1 / 8)
        leading, (epsilon, size) = (
            make.dims(ranks=(3, 2, 4), least=1, typical=(2, 5), minor=True),
            draw_epsilon(make),
        )
        groups, each = make.choice([(2, 4), (1, 6), (3, 3), (32, 10)], "groups")
        groups = min(groups, 2) if np.prod(leading) > 512 else groups
        shape = (*leading, groups * each)
        residuals = {"whole": shape, "for each channel": (*[1] * len(leading), shape[-1]), "none": None}
        residual = make.choice(residuals, "residual")
        return Sample(
            make.values("x", shape, NOT_FINITE, low=-size, high=size),
            residual and make(*residual, low=-size, high=size),
            *make(2, shape[-1]),
            epsilon,
            groups,
            make.choice(["silu", ""], "activation"),
        )


class TestSkipLayernorm(OpTest):
    kernels = ["skip_layernorm"]
    dtypes = UP_TO_FLOAT32
    modes = ["static"]

    def api(self, x, y, scale, shift, epsilon):
        return _C_ops.skip_layernorm(x, y, scale, shift, epsilon, 2)

    def reference(self, x, y, *others):
        return layer_norm(x + y, *others)

    def random_sample(self, make):
        shape, (epsilon, size) = draw_shape(make), draw_epsilon(make)
        x = make.values("x", shape, ["negative", "huge", *NOT_FINITE], low=-size, high=size)
        return Sample(x, make(*shape, low=-size, high=size), *make(2, shape[-1]), epsilon)


class TestFusedEmbeddingEltwiseLayernorm(OpTest):
    kernels = ["fused_embedding_eltwise_layernorm"]
    dtypes = UP_TO_FLOAT32
    modes = ["static"]

    def api(self, *arguments):
        return _C_ops.fused_embedding_eltwise_layernorm(*arguments)

    def reference(self, ids, tables, shift, scale, epsilon):
        return layer_norm(sum(table[rows[..., 0]] for rows, table in zip(ids, tables)), scale, shift, epsilon)

    def random_sample(self, make):
        make.allow(1 / 4)
        (*rows, width), (epsilon, size) = draw_shape(make), draw_epsilon(make)
        words = make.choice([(11, 5, 2), (7, 3), (9, 2, 2, 1)], "tables")
        ids = [make.indices(count, *rows, 1) for count in words]
        tables = [make(count, width, low=-size, high=size) for count in words]
        return Sample(
            ids, [*tables[:-1], make.varied("table", tables[-1], NOT_FINITE)], *make(2, width), epsilon
        )
