"""softmax, log_softmax, and softmax under a mask."""

import numpy as np
import scipy.special

from npu_tests.families.adjust import FROM_ROUNDED_RESULT
from npu_tests.families.logits import hard_rows
from npu_tests.families.reduction import limit_on_the_cpu, with_nan
from op_test_base import OpTest, Sample

import paddle
import paddle.nn.functional as F


class Normalised(OpTest):
    def random_sample(self, make):
        is_slow = "log_softmax" in self.kernels and limit_on_the_cpu()
        shape, axis = make.dims_and_axis((2, 1, 3, 4, 5, 6, 0), most_along=2049 if is_slow else None)
        kinds = [
            "tiny",
            "negative",
            "ties",
            *["nan"] * bool(shape),
            *["far from 0", "masked"] * (not make.gradient),
        ]
        x = make.values("x", shape, kinds)
        if make.kinds.get("x") == "masked" and x.size:  # a row of nothing else has no result
            np.moveaxis(np.atleast_1d(x), axis, 0)[-1] = 0.5
        return Sample(x, axis=axis).tagged("nan in any row", make.kinds.get("x") == "nan")

    def samples(self, make):
        # Terms of one size, so many that a half-precision sum of them stops growing.
        yield Sample(make(1, 4099, low=-0.25, high=0)).named("long")
        # exp overflows, or is 0 throughout, unless each row's own maximum is subtracted.
        yield (
            Sample(make.array(make(3, 17, dtype="float64") + [[100], [-120], [0]])).named("far from 0").wrt()
        )
        yield Sample(make.array([[1000, 0, -1000], [-1000, -1000, -2000]])).named("far apart").wrt()
        yield Sample(make.array([[0.5, -np.inf, 1], [-np.inf, 2, -np.inf]])).named("masked").on_kink()
        yield Sample(with_nan(make(3, 5))).named("nan").on_kink()
        yield from hard_rows(make)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=2).raises(ValueError)
        yield Sample(make(2, 3), axis=-3).raises(ValueError)


class TestSoftmax(Normalised):
    api = F.softmax
    inplace_api = F.softmax_
    kernels = ["softmax", "softmax_grad"]
    tolerance = FROM_ROUNDED_RESULT

    def reference(self, x, axis=-1):
        return scipy.special.softmax(x, axis) if x.size else x

    def reference_grad(self, upstream, x, axis=-1):
        out = self.reference(x, axis)
        return out * (upstream - np.sum(upstream * out, axis, keepdims=True))


class TestLogSoftmax(Normalised):
    api = F.log_softmax
    kernels = ["log_softmax", "log_softmax_grad"]

    def reference(self, x, axis=-1):
        return scipy.special.log_softmax(x, axis) if x.size else x

    def reference_grad(self, upstream, x, axis=-1):
        return upstream - np.exp(self.reference(x, axis)) * np.sum(upstream, axis, keepdims=True)


class TestLogSoftmaxBesideAMask(OpTest):
    """The results that are not masked, which Paddle's CPU gets right."""

    kernels = ["log_softmax"]

    def api(self, x):
        return F.log_softmax(x)[:, -5:].clone()

    def reference(self, x):
        return scipy.special.log_softmax(x, -1)[:, -5:]

    def samples(self, make):
        for width in (17, 4201):
            x = make(2, width)
            x[:, :-5] = -np.inf
            yield Sample(x).once()


class TestMaskedSoftmax(OpTest):
    """Attention scores [batch, heads, queries, keys], plus a mask that all heads share."""

    kernels = ["fused_softmax_mask", "fused_softmax_mask_grad"]
    differentiable = [0]
    axes = "bhQK b.QK b=1..1025 h=1..1025 Q=8..8192 K=32..8192"

    def api(self, x, mask):
        return paddle._C_ops.fused_softmax_mask(x, mask)

    def reference(self, x, mask):
        return scipy.special.softmax(x + mask, -1)

    def samples(self, make):
        for batch, heads, *sizes in ((2, 3, 8, 32), (1, 2, 8, 96), (1, 1, 16, 64)):
            mask = make(batch, 1, *sizes)
            mask[..., 1::3] = -1e4
            yield Sample(make(batch, heads, *sizes), mask)
        yield Sample(make(1, 1, 8, 32, low=98, high=102), make(1, 1, 8, 32)).named("far from 0").wrt()
        yield Sample(with_nan(make(2, 2, 8, 32)), make(2, 1, 8, 32)).named("nan")
