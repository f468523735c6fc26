"""Norms of vectors, and scaling by them."""

import numpy as np

from npu_tests.families.adjust import each_sample
from npu_tests.families.elementwise import Binary
from npu_tests.families.gradient import WithRealUpstream
from npu_tests.families.kinds import REAL, is_complex, real_dtype, signs
from npu_tests.families.reduction import Reduction, as_list, spread, with_nan
from op_test_base import OpTest, Sample, Tolerance, value_classes
from op_test_base.dtypes import COMPLEX, HALVES

import paddle


def hard_to_square(make):
    """The dtype holds the norm of the last axis, but half precision fails on the way to it."""
    yield "long", make(4099, low=0.7, high=1)
    yield "large", make(2, 17, low=200, high=400)
    yield "small", make(2, 17, low=1e-4, high=2e-4)


class TestPNorm(OpTest):
    kernels = ["p_norm", "p_norm_grad"]

    def api(self, x, p, axis=None, keepdim=False):
        """`vector_norm` passes an epsilon of 1e-12, which shows in a float64 gradient."""
        return paddle._C_ops.p_norm(x, p, -1 if axis is None else axis, 2.0**-100, keepdim, axis is None)

    def reference(self, x, p, axis=None, keepdim=False):
        if axis is None:
            return np.linalg.norm(x.ravel(), p).reshape([1] * x.ndim if keepdim else [])
        return np.linalg.norm(x, p, axis, keepdim)

    def reference_grad(self, upstream, x, p, axis=None, keepdim=False):
        ratio = np.abs(x) / spread(self.reference(x, p, axis), x, axis)
        return spread(upstream, x, axis) * np.sign(x) * (ratio == 1 if np.isinf(p) else ratio ** (p - 1))

    def random_sample(self, make):
        shape, axis = make.dims_and_axis((3, 1, 2, 4, 5), least_along=1)
        # Below 1 the norm of a long vector leaves the range of float16.
        p = make.choice([2.0, 1.0, 3.0, 4.0, *[0.5, -1.5] * (make.dtype != "float16")], "p")
        x = make.values("x", shape, ["negative", *value_classes.SIZES * (p in (1, 2))], avoid=[0])
        return Sample(
            x, p, None if all(shape) and make.flag("as a vector") else axis, make.flag("keepdim")
        ).named(f"p = {p}")

    def samples(self, make):
        for p in (np.inf, -np.inf):
            yield Sample(
                make.array(make.rng.permutation(np.arange(-20.25, 30)).reshape(3, 17)), p, 1
            ).on_kink()
        yield Sample(make.array([[0, 2, -3], [0, 0, 0]]), 0.0, 1).wrt()
        yield Sample(make(avoid=[0]), 2.0).named("0-D")
        for label, x in hard_to_square(make):
            yield Sample(x, 2.0, -1).named(label)
        yield Sample(with_nan(make(3, 5)), 2.0, 1).named("nan").on_kink()
        yield Sample(make.array([[1, -np.inf], [3, 4]]), 2.0, 1).named("infinite").on_kink()

    def invalid_samples(self, make):
        yield Sample(make(2, 3), 2.0, 2)


def with_cancelling_terms(sample, make):
    x, axis = sample.args
    norms = np.sqrt(np.sum(x.astype(float) ** 2, axis) + sample.kwargs.get("epsilon", 2.0**-40))
    reason = "two terms of size 1 / norm cancel, and one is divided by the cube of the rounded norm"
    floor = 1 / np.min(norms, initial=np.inf, where=np.isfinite(norms))
    return sample.within(Tolerance(reason=reason, floor=floor, dtypes=HALVES, gradient=True))


@each_sample(with_cancelling_terms)
class TestNorm(OpTest):
    """Scales each vector along an axis to length 1."""

    kernels = ["norm", "norm_grad"]
    differentiable_outputs = [0]

    def api(self, x, axis, epsilon=2.0**-40, is_test=False):
        out, norm = paddle._C_ops.norm(x, axis, epsilon, is_test)
        return out if is_test else (out, norm)

    def reference(self, x, axis, epsilon=2.0**-40, is_test=False):
        norm = np.sqrt(np.sum(x * x, axis, keepdims=True) + epsilon)
        return x / norm if is_test else (x / norm, norm)

    def reference_grad(self, upstream, x, axis, epsilon=2.0**-40):
        out, norm = self.reference(x, axis, epsilon)
        return (upstream[0] - out * np.sum(upstream[0] * out, axis, keepdims=True)) / norm

    def random_sample(self, make):
        """Among many short vectors around 0, one would be so short that its gradient drowns the others."""
        shape, axis = make.dims_and_axis((3, 1, 2, 4, 5), least=1, least_along=1 + 2 * make.gradient)
        x = make.varied("x", make.array(signs(make, *shape) * make(*shape, low=0.5)), ["huge", "negative"])
        attributes = {"is_test": True} if not make.gradient and make.flag("is_test") else {}
        return Sample(x, axis, epsilon=make.choice([2.0**-40, 0.125, 0.375], "epsilon"), **attributes)

    def samples(self, make):
        yield Sample(make.array([[0, 0], [3, -4]]), 1, epsilon=0.25)
        for label, x in hard_to_square(make):
            yield Sample(x, -1).named(label)
        yield Sample(with_nan(make(3, 5)), 1).named("nan").on_kink()
        yield Sample(make.array([[1, -np.inf], [3, 4]]), 1).named("infinite").on_kink()
        yield Sample(make(0, 3), 1).named("empty")


class TestSquaredL2Norm(OpTest):
    kernels = ["squared_l2_norm", "squared_l2_norm_grad"]

    def api(self, x):
        return paddle._C_ops.squared_l2_norm(x)

    def reference(self, x):
        return np.sum(x * x).reshape(1)

    def reference_grad(self, upstream, x):
        return 2 * x * upstream[0]

    def random_sample(self, make):
        return Sample(make.values("x", make.dims(least=1), value_classes.SMOOTH))

    def samples(self, make):
        yield Sample(make(4099, low=0.7, high=1)).named("long")
        yield Sample(with_nan(make(3, 5))).named("nan").on_kink()
        yield Sample(make.array([1, -np.inf])).named("infinite").on_kink()
        yield Sample(make(0, 3)).named("empty")


class TestClipByNorm(OpTest):
    api = paddle.nn.clip.clip_by_norm
    kernels = ["clip_by_norm"]

    def reference(self, x, max_norm):
        return x * max_norm / np.maximum(np.linalg.norm(x.ravel()), max_norm)

    def random_sample(self, make):
        return Sample(
            make.values("x", make.dims(least=1), value_classes.FINITE),
            make.real("max_norm", 0.375, 1 / 64, 300),
        )

    def samples(self, make):
        yield Sample(make(3, 17), 64.0).named("within the bound")
        yield Sample(make.array([3, -4]), 5.0).named("on the bound")
        yield Sample(make.array([0, 0]), 1.0)
        for label, x in hard_to_square(make):
            yield Sample(x, 2.0**-11 if label == "small" else 1.5).named(label)
        yield Sample(with_nan(make(3, 5)), 1.0).named("nan")
        yield Sample(make.array([1, -np.inf]), 1.0).named("infinite")
        yield Sample(make(0, 3), 1.0).named("empty")

    def invalid_samples(self, make):
        yield Sample(make(3), -1.0).raises(ValueError)


class TestDgcClipByNorm(TestClipByNorm):
    """From the step at which compression begins."""

    kernels = ["dgc_clip_by_norm"]
    invalid_samples = None

    def api(self, x, max_norm):
        return paddle._C_ops.dgc_clip_by_norm(x, paddle.full([1], 3, x.dtype), max_norm, 2.0)


class TestL1Norm(TestSquaredL2Norm):
    kernels = ["l1_norm", "l1_norm_grad"]

    def api(self, x):
        return paddle._C_ops.l1_norm(x)

    def reference(self, x):
        return np.sum(np.abs(x))

    def reference_grad(self, upstream, x):
        return np.sign(x) * upstream


class TestFrobeniusNorm(Reduction):
    """The root of the sum of squares."""

    kernels = ["frobenius_norm", "frobenius_norm_grad"]
    except_dtypes = {"grad": COMPLEX}

    def api(self, x, axis=(), keepdim=False):
        return paddle._C_ops.frobenius_norm(x, as_list(axis), keepdim, not as_list(axis))

    def function(self, x, axis, keepdims):
        return np.sqrt(np.sum(np.abs(x) ** 2, axis, keepdims=keepdims))

    def values(self, make, *shape):
        """For a float64 gradient, so large that the 1e-12 which Paddle adds to the norm is lost."""
        scale = 2**20 if make.gradient and real_dtype(make) == "float64" else 1
        return make.array(make(*shape, avoid=[0]).real * scale)

    def reference_grad(self, upstream, x, axis=None, keepdim=False):
        return spread(upstream / Reduction.reference(self, x, axis, keepdim), x, axis) * x

    def special_samples(self, make):
        if is_complex(make):
            yield Sample(make(3, 5), axis=-1).named("off the real axis").wrt()
            return
        for label, x in hard_to_square(make):
            yield Sample(x, axis=-1).named(label)
        yield Sample(with_nan(make(3, 5)), axis=1).named("nan")


class TestFrobeniusNormGradOfComplex(WithRealUpstream, TestFrobeniusNorm):
    kernels, except_dtypes = ["frobenius_norm_grad"], {"all": REAL}

    def forward(x, **attributes):
        return TestFrobeniusNorm.api(None, x, **attributes)


class TestDist(Binary):
    api = paddle.dist
    kernels = ["dist", "dist_grad"]
    reference_grad = None

    def reference(self, x, y, p=2.0):
        return np.linalg.norm((x - y).ravel(), p)

    def edge_samples(self, make):
        for p in (1.0, 3.0, np.inf, -np.inf):
            x = make.distinct(3, 5)
            # The gradient looks for the difference that equals the result, so no rounding may take part.
            y = make.array(x / 2 if np.isinf(p) else np.full(5, 0.125))
            yield Sample(x, y, p).named(f"p = {p}")
        yield Sample(make.array([1, 2, 3]), make.array([1, 0, 0]), 0.0).wrt()
        yield Sample(with_nan(make(3, 5)), make(5)).named("nan")


class TestRenorm(OpTest):
    """Scales down each slice along an axis whose norm is over the bound."""

    api, inplace_api = paddle.renorm, paddle.renorm_
    kernels = ["renorm", "renorm_grad"]
    axes = "abc a=2 b=1 c=1"

    def reference(self, x, p, axis, max_norm):
        others = tuple(one for one in range(x.ndim) if one != axis % x.ndim)
        return x * np.minimum(max_norm / np.sum(np.abs(x) ** p, others, keepdims=True) ** (1 / p), 1)

    def samples(self, make):
        x = make(3, 5, 7, avoid=[0])
        x[1] /= 16  # one slice within the bound
        for p, axis, max_norm in ((2.0, 0, 1.5), (1.0, 1, 2.5), (3.0, -1, 0.375)):
            yield Sample(x, p, axis, max_norm)
        for shape in ((5, 257), (2, 4, 2, 2, 8)):
            yield Sample(make(*shape), 2.0, 1 - len(shape) // 2, 0.5)
        yield Sample(make(0, 3), 2.0, 1, 1.0).named("empty")
