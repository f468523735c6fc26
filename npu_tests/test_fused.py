"""Fused kernels of language models, other than attention. Paddle has none of them for the CPU.

tests/test_fused_references.py checks the references against plain Paddle operators.
"""

import math

import numpy as np
from scipy.special import erf, expit

from op_test_base import OpTest, Sample, Unspecified, device_test
from op_test_base.dtypes import FLOATS, HALVES

import paddle
import paddle.incubate.nn.functional as fused
import paddle.nn.functional as F


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


class TestRmsNorm(OpTest):
    kernels = ["rms_norm"]
    dtypes = [*HALVES, "float32"]

    def api(self, x, weight, epsilon):
        if hasattr(F, "rms_norm"):
            return F.rms_norm(x, weight.shape, weight, epsilon)[0]
        # In older Paddles the kernel of this name belongs to the fused function.
        return paddle._C_ops.rms_norm(x, None, None, weight, None, epsilon, x.ndim - 1, -1.0, 0, 0.0, 0.0)[0]

    def reference(self, x, weight, epsilon):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight

    def samples(self, make):
        for shape in ((3, 17), (4, 256), (1, 4099), (2, 3, 1, 2, 33)):
            yield Sample(make(*shape), make(shape[-1]), 2.0**-17)
        for epsilon in (2.0**-17, 2.0**-10):
            yield Sample(make(3, 17, low=-0.01, high=0.01), make(17), epsilon)
        yield Sample(make(3, 33, low=-400, high=400), make(33), 2.0**-17).named("squares overflow float16")
        yield Sample(make.array([[np.nan, 1], [0, 0], [2, 3]]), make(2), 2.0**-17).named("nan")


class TestFusedBiasAct(OpTest):
    """int32 is the result of a quantised product, which the kernel scales back to float16."""

    api = fused.fused_bias_act
    kernels = ["fused_bias_act"]
    dtypes = [*HALVES, "int32"]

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

    def samples(self, make):
        for act_method in ("swiglu", "geglu", "gelu"):
            yield self.sample(make, 3, 48, act_method=act_method)
        yield self.sample(make, 3, 48, biased=False, act_method="swiglu")
        yield self.sample(make, 4, 512, act_method="swiglu")
        yield self.sample(make, 17, 144, act_method="swiglu")


class TestFusedGemmEpilogue(OpTest):
    kernels = ["fused_gemm_epilogue", "fused_gemm_epilogue_grad"]
    dtypes = FLOATS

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
    updates = [2, 3]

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
        yield Sample(make(5, 17), make(5, 9), make(17, 9), has_bias=False)
        yield Sample(make(2, 3, 2, 33), make(2, 3, 2, 35), make(33, 35), make(35))
        yield Sample(make(16, 16), make(16, 16), make(16, 16), make(16))
        yield Sample(*make(2, 4099, 1, low=0.5, high=1.5)).named("long sum")
        if make.dtype in HALVES:
            totals = make(17, 9, dtype="float32"), make(9, dtype="float32")
            yield Sample(make(5, 17), make(5, 9), *totals, multi_precision=True).returns("float32", "float32")


def nucleus(probabilities, top_p):
    """Which tokens may be drawn: the likeliest, until together they reach top_p."""
    likelier = probabilities[:, None, :] > probabilities[:, :, None]
    return (likelier * probabilities[:, None, :]).sum(-1) < top_p.reshape(-1, 1)


class TestTopPSampling(OpTest):
    api = paddle.tensor.top_p_sampling
    kernels = ["top_p_sampling"]
    dtypes = ["float16", "float32"]

    def reference(self, probabilities, top_p):
        return Unspecified((len(top_p), 1)), Unspecified((len(top_p), 1), "int64")

    def verify(self, outputs, probabilities, top_p):
        scores, tokens = outputs
        assert ((tokens >= 0) & (tokens < probabilities.shape[1])).all(), "a token is out of range"
        assert np.take_along_axis(nucleus(probabilities, top_p), tokens, 1).all(), "a token is beyond top_p"
        assert (scores == np.take_along_axis(probabilities, tokens, 1)).all(), "a score is not its token's"

    def sample(self, make, rows, tokens, top_p):
        """Four tokens hold 15/16, in powers of two. Each top_p lies well between two of their sums."""
        row = np.concatenate([[1 / 2, 1 / 4, 1 / 8, 1 / 16], np.full(tokens - 4, 1 / 16 / (tokens - 4))])
        return Sample(
            make.array(make.rng.permuted(np.tile(row, (rows, 1)), axis=1)), make.array(np.resize(top_p, rows))
        )

    def samples(self, make):
        yield self.sample(make, 33, 17, [0.125, 0.625, 0.8125, 0.90625])
        yield self.sample(make, 4, 256, 0.8125)
        yield self.sample(make, 2, 1031, 0.125).named("only the likeliest")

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
