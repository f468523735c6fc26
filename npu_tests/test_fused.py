"""Fused kernels other than attention. Paddle has none of them for every CPU."""

import math

import numpy as np
from scipy.special import erf, expit

from op_test_base import OpTest, Sample, Unspecified, device_test, value_classes
from op_test_base.dtypes import FLOATS, HALVES

import paddle
import paddle.incubate.nn.functional as fused
import paddle.nn.functional as F


def spoilt(array, value):
    """With one element that must reach its results: loss scaling looks for it there."""
    array.flat[1] = value
    return array


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


# Until Paddle had a plain RMS norm, the kernel of the fused one went by that name.
FUSED_RMS_NORM = "fused_rms_norm_quant" if hasattr(F, "rms_norm") else "rms_norm"


def rms_norm(x, weight, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def rms_norm_grad(upstream, x, weight, epsilon):
    rms = np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
    normal, scaled = x / rms, upstream * weight
    of_x = (scaled - normal * (scaled * normal).mean(-1, keepdims=True)) / rms
    return of_x, (upstream * normal).reshape(-1, len(weight)).sum(0)


class TestRmsNorm(OpTest):
    kernels = ["rms_norm", "rms_norm_grad"]
    dtypes = FLOATS
    reference = staticmethod(rms_norm)
    reference_grad = staticmethod(rms_norm_grad)

    def api(self, x, weight, epsilon):
        if hasattr(F, "rms_norm"):
            return F.rms_norm(x, weight.shape, weight, epsilon)[0]
        return paddle._C_ops.rms_norm(x, None, None, weight, None, epsilon, x.ndim - 1, -1.0, 0, 0.0, 0.0)[0]

    def random_sample(self, make):
        shape, epsilon = (
            make.dims(ranks=(2, 3, 4, 5), least=1),
            make.choice([2.0**-17, 2.0**-10, 2.0**-20], "epsilon"),
        )
        shape = (*shape[:-1], max(shape[-1], 3 * make.gradient))  # of fewer, the terms of the gradient cancel
        return Sample(make.values("x", shape, value_classes.SMOOTH), make(shape[-1]), epsilon)

    def samples(self, make):
        for epsilon in (2.0**-17, 2.0**-10):
            yield Sample(make(3, 17, low=-0.01, high=0.01), make(17), epsilon)
        yield Sample(make(3, 33, low=-400, high=400), make(33), 2.0**-17).named("squares overflow float16")
        yield Sample(make.array([[np.nan, 1], [0, 0], [2, 3]]), make(2), 2.0**-17).named("nan")


class TestFusedRmsNorm(OpTest):
    """With a residual, the sum that is normalised is a second result. Paddle gives that form no gradient."""

    kernels = [FUSED_RMS_NORM, f"{FUSED_RMS_NORM}_grad"]
    shares_operands = True
    dtypes = [*HALVES, "float32"]

    def api(self, x, weight, shift, epsilon, bias=None, residual=None):
        results = fused.fused_rms_norm(x, weight, shift, epsilon, x.ndim - 1, bias, residual)
        return results[0] if residual is None else results[:2]

    def reference(self, x, weight, shift, epsilon, bias=0, residual=None):
        x = x if residual is None else x + bias + residual
        out = rms_norm(x, weight, epsilon) + (0 if shift is None else shift)
        return out if residual is None else (out, x)

    def reference_grad(self, upstream, x, weight, shift, epsilon):
        of_shift = [] if shift is None else [upstream.reshape(-1, len(shift)).sum(0)]
        return [*rms_norm_grad(upstream, x, weight, epsilon), *of_shift]

    def random_sample(self, make):
        shape, epsilon = (
            make.dims(ranks=(2, 3, 4, 5), least=1),
            make.choice([2.0**-17, 2.0**-10, 2.0**-20], "epsilon"),
        )
        shape = (*shape[:-1], max(shape[-1], 3 * make.gradient))
        terms = {"residual": make(*shape)} if not make.gradient and make.flag("residual") else {}
        terms |= {"bias": make(shape[-1])} if terms and make.flag("bias") else {}
        shift = make(shape[-1]) if make.flag("shift", True) else None
        return Sample(make.values("x", shape, value_classes.SMOOTH), make(shape[-1]), shift, epsilon, **terms)

    def samples(self, make):
        for epsilon in (2.0**-17, 2.0**-10):
            yield Sample(make(3, 17, low=-0.01, high=0.01), make(17), None, epsilon)
        yield Sample(spoilt(make(3, 17), np.nan), make(17), None, 2.0**-17).named("nan")
        yield Sample(make(3, 33, low=-400, high=400), make(33), None, 2.0**-17).named(
            "squares overflow float16"
        )


class TestFusedBiasAct(OpTest):
    """int32 is the result of a quantised product, which the kernel scales back to float16."""

    api = fused.fused_bias_act
    kernels = ["fused_bias_act"]
    dtypes = [*HALVES, "float32", "int32"]

    def reference(self, x, bias=None, dequant_scales=1, act_method="gelu", compute_dtype="default"):
        x = x * dequant_scales + (0 if bias is None else bias)
        if act_method == "gelu":
            return gelu(x)
        gate, value = np.split(x, 2, -1)
        return (gelu(gate) if act_method == "geglu" else gate * expit(gate)) * value

    def sample(self, make, rows, width, biased=True, **attributes):
        result = "float16" if make.is_integer else make.dtype
        bias = make(width, dtype=result) if biased else None
        if make.is_float:
            return Sample(make(rows, width), bias, **attributes)
        x, scales = (
            make(rows, width, low=-70_000, high=70_000),
            make(width, low=1e-5, high=3e-5, dtype="float32"),
        )
        return Sample(x, bias, scales, compute_dtype="fp16", **attributes).returns(result)

    def random_sample(self, make):
        rows, width = make.length("rows", least=1), make.length("width", 24, least=1)
        method = make.choice(["swiglu", "geglu", "gelu"], "act_method")
        return self.sample(make, rows, 2 * width, make.flag("bias", True), act_method=method)

    def samples(self, make):
        if make.is_float:
            yield Sample(make(2, 3, 1, 2, 16), make(16), act_method="swiglu")
            yield Sample(spoilt(make(3, 48), np.nan), make(48), act_method="swiglu").named("nan")


class TestFusedGemmEpilogue(OpTest):
    kernels = ["fused_gemm_epilogue", "fused_gemm_epilogue_grad"]
    dtypes = FLOATS
    axes = "mk kn n m=2 k=2 n=2"

    def api(self, x, y, bias, trans_x=False, trans_y=False, activation="none"):
        return paddle._C_ops.fused_gemm_epilogue(x, y, bias, trans_x, trans_y, activation)[0]

    def reference(self, x, y, bias, trans_x=False, trans_y=False, activation="none"):
        out = (x.T if trans_x else x) @ (y.T if trans_y else y) + bias
        return {"none": out, "relu": np.maximum(out, 0), "gelu": gelu(out)}[activation]

    def reference_grad(self, upstream, x, y, bias, trans_x=False, trans_y=False, activation="none"):
        left, right = x.T if trans_x else x.reshape(-1, x.shape[-1]), y.T if trans_y else y
        upstream = upstream.reshape(-1, len(bias))
        of_x, of_y = upstream @ right.T, left.T @ upstream
        return of_x.T if trans_x else of_x.reshape(x.shape), of_y.T if trans_y else of_y, upstream.sum(0)

    def samples(self, make):
        yield Sample(make(5, 17), make(17, 9), make(9))
        for trans_x, trans_y in ((False, False), (True, False), (False, True), (True, True)):
            yield Sample(make(7, 7), make(7, 7), make(7), trans_x, trans_y)
        yield Sample(make(2, 3, 1, 2, 5), make(5, 3), make(3))
        yield Sample(make(33, 35), make(35, 37), make(37))
        yield Sample(make(16, 16), make(16, 16), make(16))
        for value in (np.nan, np.inf):
            yield Sample(spoilt(make(5, 17), value), make(17, 9, avoid=[0]), make(9)).named(str(value))
        yield Sample(make(1, 4099, low=0.5, high=1.5), make(4099, 1, low=0.5, high=1.5), make(1)).named(
            "long sum"
        )
        # Gradients are checked without an activation, as fused_linear asks for them.
        yield Sample(make(8, 16), make(16, 128), make(128), activation="relu").wrt()
        if make.dtype in HALVES:  # Paddle does not say which gelu; the tanh form is within 0.0005 of this one
            yield Sample(make(8, 16), make(16, 128), make(128), activation="gelu").wrt()


class TestFusedLinearParamGradAdd(OpTest):
    """Adds a linear layer's gradients to those accumulated so far."""

    kernels = ["fused_linear_param_grad_add"]
    dtypes = FLOATS
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in only one of x and upstream
    updates = [2, 3]
    axes = "mk mn kn n"

    def api(self, x, upstream, of_weight=None, of_bias=None, multi_precision=False, has_bias=True):
        totals = paddle._C_ops.fused_linear_param_grad_add(
            x, upstream, of_weight, of_bias, multi_precision, has_bias
        )
        return totals[: 1 + has_bias]

    def reference(self, x, upstream, of_weight=None, of_bias=None, multi_precision=False, has_bias=True):
        x, upstream = (array.reshape(-1, array.shape[-1]) for array in (x, upstream))
        terms = [(x.T @ upstream, of_weight), (upstream.sum(0), of_bias)]
        return [new if old is None else new + old for new, old in terms[: 1 + has_bias]]

    def samples(self, make):
        yield Sample(make(5, 17), make(5, 9), make(17, 9), make(9))
        yield Sample(make(5, 17), make(5, 9))
        for value in (np.nan, np.inf):
            yield Sample(make(5, 17, avoid=[0]), spoilt(make(5, 9), value)).named(str(value))
        yield Sample(make(5, 17), make(5, 9), make(17, 9), has_bias=False)
        yield Sample(make(2, 3, 2, 33), make(2, 3, 2, 35), make(33, 35), make(35))
        yield Sample(make(16, 16), make(16, 16), make(16, 16), make(16))
        yield Sample(*make(2, 4099, 1, low=0.5, high=1.5)).named("long sum")
        if make.dtype in HALVES:
            totals = make(17, 9, dtype="float32"), make(9, dtype="float32")
            yield Sample(make(5, 17), make(5, 9), *totals, multi_precision=True).returns("float32", "float32")


class TestFusedFcElementwiseLayernorm(OpTest):
    kernels = ["fused_fc_elementwise_layernorm"]
    modes = ["static"]  # dygraph lacks the operator, and Paddle cannot build it with a -1 in x alone
    dtypes = [*HALVES, "float32"]
    axes = "mk kn mn n n n n=3"

    def api(self, x, weight, y, bias, scale, shift, activation, epsilon):
        return paddle._C_ops.fused_fc_elementwise_layernorm(
            x, weight, y, bias, scale, shift, x.ndim - 1, activation, epsilon, x.ndim - 1
        )[0]

    def reference(self, x, weight, y, bias, scale, shift, activation, epsilon):
        product = x @ weight + bias
        total = (np.maximum(product, 0) if activation else product) + y
        return rms_norm(total - total.mean(-1, keepdims=True), scale, epsilon) + shift

    def sample(self, make, rows, inputs, outputs, activation="", epsilon=2.0**-17):
        x, weight, y = make(*rows, inputs), make(inputs, outputs), make(*rows, outputs)
        return Sample(x, weight, y, *make(3, outputs), activation, epsilon)

    def samples(self, make):
        for attributes in ({}, {"activation": "relu"}, {"epsilon": 0.5}):
            yield self.sample(make, [3], 5, 17, **attributes)
        yield self.sample(make, [2, 3, 2], 16, 256)


class TestFusedConv2dAddAct(OpTest):
    kernels = ["fused_conv2d_add_act"]
    modes = ["static", "dynamic"]  # only inference passes make this operator, so dygraph has none
    dtypes = [*HALVES, "float32"]
    axes = "nchw fc.. f h=3 w=2"

    def api(self, x, filters, bias, residual=None, stride=1, padding=0, activation="relu"):
        geometry = [stride] * 2, [padding] * 2, "EXPLICIT", [1, 1], 1, "NCHW"
        return paddle._C_ops.fused_conv2d_add_act(
            x, filters, bias, residual, *geometry, activation, [], False, 32, 0.0
        )[0]

    def reference(self, x, filters, bias, residual=0, stride=1, padding=0, activation="relu"):
        x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
        windows = np.lib.stride_tricks.sliding_window_view(x, filters.shape[2:], (2, 3))[
            :, :, ::stride, ::stride
        ]
        total = np.einsum("nchwij,ocij->nohw", windows, filters) + bias[:, None, None] + residual
        return np.maximum(total, 0) if activation == "relu" else total

    def samples(self, make):
        for attributes in ({}, {"activation": "identity"}, {"stride": 2}, {"padding": 1}):
            yield Sample(make(2, 3, 7, 6), make(5, 3, 3, 2), make(5), **attributes)
        yield Sample(make(1, 16, 9, 9), make(17, 16, 1, 1), make(17), make(1, 17, 9, 9))


def nucleus(probabilities, top_p):
    """Which tokens may be drawn: the likeliest, until together they reach top_p."""
    falling = -np.sort(-probabilities)
    is_needed = np.cumsum(falling, -1) - falling < top_p.reshape(-1, 1)
    return probabilities >= np.where(is_needed, falling, np.inf).min(-1, keepdims=True)


class TestTopPSampling(OpTest):
    api = paddle.tensor.top_p_sampling
    kernels = ["top_p_sampling"]
    dtypes = [*HALVES, "float32"]

    def reference(self, probabilities, top_p, threshold=0):
        return Unspecified((len(top_p), 1)), Unspecified((len(top_p), 1), "int64")

    def verify(self, outputs, probabilities, top_p, threshold=0):
        scores, tokens = outputs
        assert ((tokens >= 0) & (tokens < probabilities.shape[1])).all(), "a token is out of range"
        assert np.take_along_axis(nucleus(probabilities, top_p), tokens, 1).all(), "a token is beyond top_p"
        assert (scores == np.take_along_axis(probabilities, tokens, 1)).all(), "a score is not its token's"
        assert (scores.ravel() >= threshold).all(), "a score is under the threshold"

    def sample(self, make, rows, tokens, top_p, **arguments):
        """Four tokens hold 15/16, in powers of two. Each top_p lies well between two of their sums."""
        row = np.concatenate([[1 / 2, 1 / 4, 1 / 8, 1 / 16], np.full(tokens - 4, 1 / 16 / (tokens - 4))])
        return Sample(
            make.array(make.rng.permuted(np.tile(row, (rows, 1)), axis=1)),
            make.array(np.resize(top_p, rows)),
            **arguments,
        )

    def samples(self, make):
        yield self.sample(make, 33, 17, [0.125, 0.625, 0.8125, 0.90625])
        yield self.sample(make, 4, 256, 0.8125)
        yield self.sample(make, 2, 1031, 0.125).named("only the likeliest")
        yield self.sample(make, 65, 17, 0.90625, threshold=make.array([0.1875] * 65))

    def real_size_samples(self, make):
        for rows, tokens in make.lengths("rows tokens=6"):
            yield self.sample(make, rows, tokens, [0.125, 0.625, 0.8125])

    @device_test(["top_p_sampling"], dtypes=["float16", "float32"])
    def test_likelier_tokens_are_drawn_more_often(self, make):
        """Whether the last token of the nucleus counts whole or only up to top_p is open: allow both."""
        rows, top_p = 4096, 0.8125
        scores = self.observe(paddle.tensor.top_p_sampling, self.sample(make, rows, 8, top_p)).outputs[0]
        margin = math.sqrt(math.log(4 / 1e-8) / (2 * rows))  # Hoeffding: a false alarm in under 1e-8 of runs
        for probability in (1 / 2, 1 / 4):
            share = np.mean(scores == probability)
            self.assertTrue(
                probability / 0.875 - margin < share < probability / top_p + margin,
                f"top_p_sampling drew a token of probability {probability} in {share:.1%} of {rows} rows",
            )
