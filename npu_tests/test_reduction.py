"""Sums, means, products, extremes, all and any."""

import numpy as np
import scipy.special

from npu_tests.families.adjust import eager_only, stated_gradient
from npu_tests.families.elementwise import expanded_from, sum_to
from npu_tests.families.gradient import WithRealUpstream
from npu_tests.families.kinds import INDEX_TYPES, INEXACT, REAL, WHOLE, is_complex, signs
from npu_tests.families.logits import hard_rows
from npu_tests.families.reduction import (
    RawReduction,
    Reduction,
    as_list,
    axes,
    legacy_reduction,
    spread,
    swamped,
    with_nan,
)
from op_test_base import OpTest, Sample, Tolerance, value_classes
from op_test_base.dtypes import HALVES, INTEGERS

import paddle
from paddle import _C_ops

WIDENED = ("bool", "int32")  # their sums are int64


def additive_samples(make):
    """What goes wrong when many numbers are added up."""
    yield Sample(swamped(make, 4099)).named("long")
    yield Sample(make(4099, 2, low=0.5, high=1), axis=0).named("long")
    if make.is_float:
        yield Sample(with_nan(make(3, 5)), axis=1).named("nan").on_kink()
        yield Sample(make.array([[np.inf, 1], [np.inf, -np.inf], [2, -np.inf]]), axis=1).named("infinite")
        yield Sample(make.array([[np.inf, 1], [2, 3]]), axis=0).named("infinite")
        yield Sample(make.array(np.full((2, 3), 64.0) * float(make.limits.smallest_subnormal)), axis=1).wrt()


def total(x, axis=None, keepdim=False, dtype=None):
    if x.dtype.kind in "iub":
        dtype = dtype or ("int64" if x.dtype in WIDENED else x.dtype)
        return np.sum(x, axes(x, axis), dtype, keepdims=keepdim)
    return np.sum(x, axes(x, axis), keepdims=keepdim)


class Sum(Reduction):
    function = staticmethod(np.sum)
    kinds = value_classes.ANY

    def special_samples(self, make):
        yield from additive_samples(make)
        if make.dtype in INDEX_TYPES:
            yield Sample(make.array([[make.limits.max // 2, 3, -1], [-(2**24) - 1, 0, 2]]), axis=1)
        if make.dtype == "float16":
            yield Sample(make.array([[6e4, 6e4, -6e4, -5e4]]), axis=1).named("overflow on the way").wrt()


class TestSum(Sum):
    api = paddle.sum
    kernels = ["sum", "sum_grad"]

    def reference(self, x, axis=None, keepdim=False, dtype=None):
        return total(x, axis, keepdim, dtype)

    def reference_grad(self, upstream, x, axis=None, **attributes):
        return spread(upstream, x, axis)

    def sample(self, make, *shape, **attributes):
        if make.gradient and make.dtype in WIDENED:
            attributes["dtype"] = make.dtype  # else the result, which selects sum_grad, is int64
        return super().sample(make, *shape, **attributes)

    def random_sample(self, make):
        sample = super().random_sample(make)
        wider = {"float32": "float64", **dict.fromkeys(HALVES, "float32")}.get(make.dtype)
        if wider and not make.gradient and make.flag("wider dtype"):
            sample.kwargs["dtype"] = wider
            sample.returns(wider).tagged("empty, to a wider dtype", not sample.args[0].size)
        return sample

    def special_samples(self, make):
        yield from super().special_samples(make)
        if make.dtype == "int32":
            yield Sample(make.array([2**31 - 1, 2**31 - 2, 5])).named("int64 accumulator")
            yield Sample(make(3, 17), axis=1, dtype="int32")
        if make.dtype in HALVES:
            large = make(3, 17, low=1e4, high=6e4)
            yield Sample(large, axis=1, dtype="float32").returns("float32").named("wider dtype")
        if make.dtype == "float32":
            yield Sample(make(3, 17), axis=1, dtype="float64").returns("float64").named("wider dtype")
            # Only a float64 accumulator keeps the 1.
            yield Sample(make.array([2**30, 1, -(2**30)]), dtype="float64").returns("float64").exactly().wrt()


class TestSumRaw(RawReduction, Sum):
    api = legacy_reduction("reduce_sum", reduce_all=True)
    kernels = ["sum_raw"]

    def reference(self, x, axis=None, keepdim=False):
        return total(x, keepdim=keepdim)


class TestNansum(TestSum):
    kernels = ["nansum", "nansum_grad"]

    def api(self, x, axis=None, keepdim=False, dtype=None):
        """`paddle.nansum` composes it of other kernels."""
        dtype = getattr(paddle, dtype) if dtype else paddle.base.core.DataType.UNDEFINED
        return _C_ops.nansum(x, as_list(axis), dtype, keepdim)

    def reference(self, x, **attributes):
        return total(np.where(x == x, x, np.zeros_like(x)), **attributes)

    def reference_grad(self, upstream, x, axis=None, **attributes):
        return spread(upstream, x, axis) * (x == x)


class TestReduceAs(OpTest):
    """The sum that undoes broadcasting to the shape of a second tensor."""

    api = paddle.reduce_as
    kernels = ["reduce_as", "reduce_as_grad"]
    except_dtypes = {"grad": WIDENED}
    differentiable = [0]

    def reference(self, x, target):
        return sum_to(x, target.shape).astype(total(x).dtype)

    def reference_grad(self, upstream, x, target):
        return np.broadcast_to(upstream, x.shape), None

    def random_sample(self, make):
        shape = make.dims(ranks=(3, 1, 2, 4, 5), least=1)
        target = expanded_from(make, shape)
        return Sample(make(*shape), make(*target)).tagged("nothing to add", np.prod(shape) == np.prod(target))

    def samples(self, make):
        yield Sample(make(3, 3), make(3, 3)).named("nothing to add")
        yield Sample(swamped(make, 4099), make(1)).named("long")
        if make.is_float:
            yield Sample(with_nan(make(3, 5)), make(3, 1)).named("nan").on_kink()


class TestReduceAsGrad(TestReduceAs):
    """Called directly, since a backward pass brings these dtypes an upstream gradient of int64."""

    kernels, dtypes, except_dtypes = ["reduce_as_grad"], WIDENED, {}

    def api(self, x, upstream):
        return _C_ops.reduce_as_grad(x, upstream, upstream)

    def reference(self, x, upstream):
        return np.broadcast_to(upstream, x.shape)


class Mean(Reduction):
    kinds = value_classes.ANY

    def function(self, x, axis, keepdims):
        """The mean of integers is truncated."""
        return np.sum(x, axis, keepdims=keepdims) / np.prod([x.shape[one] for one in axis])

    def sample(self, make, *shape, **attributes):
        if make.dtype in WHOLE and not all(shape):
            shape, attributes = (2, 0), {"axis": 0}  # an empty axis would divide by zero
        return super().sample(make, *shape, **attributes)

    def reference_grad(self, upstream, x, axis=None, keepdim=False):
        return spread(upstream, x, axis) * upstream.size / x.size if x.size else x

    def special_samples(self, make):
        yield from additive_samples(make)
        if make.dtype == "float16":
            yield Sample(make(2, 17, low=3e4, high=6e4), axis=1).named("overflow on the way")


@eager_only("bool")
class TestMean(Mean):
    api = paddle.mean
    kernels = ["mean", "mean_grad"]
    except_dtypes = {"grad": ["bool"]}


@stated_gradient
class TestMeanGradOfBool(TestMean):
    """Any share of a true upstream gradient is true."""

    except_dtypes = {"all": (*INEXACT, *INTEGERS), "output": ["bool"]}
    invalid_samples = None

    def reference_grad(self, upstream, x, axis=None, keepdim=False):
        return spread(upstream, x, axis)


class TestMeanRaw(RawReduction, Mean):
    api = legacy_reduction("reduce_mean", reduce_all=True)
    kernels = ["mean_raw"]


class TestMeanAll(RawReduction, Mean):
    kernels = ["mean_all", "mean_all_grad"]
    modes = OpTest.modes

    def api(self, x):
        return _C_ops.mean_all(x)

    def samples(self, make):
        for sample in super().samples(make):
            sample.kwargs.clear()
            yield sample.tagged("long", sample.args[0].size > 100)

    def random_sample(self, make):
        x = make.values("x", make.dims(least=1))
        return Sample(x).tagged("long", x.size > 16)


class TestWeightedAverage(OpTest):
    kernels = ["sum", "sum_grad"]
    dtypes = ["float32"]

    def api(self, x, weights, axis):
        return paddle.sum(x * weights, axis) / paddle.sum(weights, axis)

    def reference(self, x, weights, axis):
        return np.average(x, axis, weights)

    def samples(self, make):
        for axis in (-1, 0, None):
            yield Sample(make(5, 33), make(5, 33, low=0.5), axis)


class Product(Reduction):
    function = staticmethod(np.prod)

    def values(self, make, *shape):
        """Near 1 or -1, so that the product of hundreds neither overflows nor vanishes."""
        signs = make.rng.choice([-1, 1], shape)
        if make.is_integer and make.gradient:
            return make.array(signs)  # other factors have a sample of their own
        if make.is_integer:
            return make.array(signs * np.where(make.rng.random(shape) < 6 / max(signs.size, 12), 2, 1))
        if is_complex(make):
            signs = np.exp(2j * np.pi * make.rng.random(shape))
        return make.array(signs * np.exp(make.rng.uniform(-1, 1, shape) / np.sqrt(1 + signs.size / 16)))

    def special_samples(self, make):
        yield Sample(make(33, 3, avoid=[0]), axis=-1).named("integer factors" if make.is_integer else "")
        yield Sample(self.values(make, 1031))
        zeros = Sample(make.array([[2, 0, 3], [0, 5, 0], [2, -3, 4]]), axis=1).named("zeros")
        yield zeros.wrt() if make.is_integer else zeros  # Paddle's integer prod_grad dies dividing by 0
        if make.is_float:
            yield Sample(with_nan(make(3, 5)), axis=1).named("nan")
            yield Sample(make.array([[np.inf, -2], [np.inf, 0], [1, 3]]), axis=1).named("infinite")
        elif make.is_integer:
            yield Sample(make.array([[make.limits.max // 8, -7], [1, 1]]), axis=1)


class TestProd(Product):
    api = paddle.prod
    kernels = ["prod", "prod_grad"]

    def reference_grad(self, upstream, x, axis=None, keepdim=False):
        """The product of the other elements, which a zero does not hide."""
        nonzero = np.where(x == 0, 1, x)
        others = spread(np.prod(nonzero, axes(x, axis)), x, axis) / nonzero
        other_zeros = spread(np.sum(x == 0, axes(x, axis)), x, axis) - (x == 0)
        return spread(upstream, x, axis) * np.where(other_zeros, 0, others).conj()


class TestProdGradOfComplex(WithRealUpstream, TestProd):
    forward, kernels, except_dtypes = paddle.prod, ["prod_grad"], {"all": REAL}

    def values(self, make, *shape):
        return make.array(np.abs(super().values(make, *shape)) * signs(make, *shape))

    def special_samples(self, make):
        return ()


class TestProdInfer(Product):
    api = legacy_reduction("reduce_prod", reduce_all=False)
    kernels = ["prod_infer"]
    modes = ["legacy"]

    def sample(self, make, *shape, axis=0, **attributes):
        return super().sample(make, *shape, axis=[] if axis is None else axis, **attributes)


class Extreme(Reduction):
    has_identity = False
    exact = True
    has_slow_gradient = True

    def sample(self, make, *shape, **attributes):
        reduced = axes(np.broadcast_to(0, shape), attributes.get("axis"))
        if make.gradient and make.dtype in HALVES and np.prod(shape) > 4099:  # too many to be distinct
            lots = make.rng.random(shape)
            x = np.where(
                lots == lots.max(reduced, keepdims=True), self.function([-3, 3]), make(*shape).astype(float)
            )
            sample = Sample(make.array(x), **attributes)
        elif make.dtype != "bool":
            x = make.distinct(*shape)
            sample = Sample(x if make.gradient else make.varied("x", x), **attributes)
        else:
            # One True for each result, so no ties; or, where no gradient is taken, often none.
            x = np.asarray(make.rng.random(shape))
            x = (x == x.max(reduced, keepdims=True, initial=0)) & (make.gradient | make(*shape))
            sample = Sample(make.array(x), **attributes).on_kink()
        # Paddle's gradient is wrong there in all four operators; TestMax keeps a sample of it.
        sample.tagged("an axis of one", 1 in shape)
        return sample.wrt() if len(shape) > 4 and len(reduced) > 1 else sample

    def reference_grad(self, upstream, x, axis=None, keepdim=False):
        """Each of several equal extremes gets the whole gradient."""
        return spread(upstream, x, axis) * (x == spread(self.reference(x, axis), x, axis))

    def special_samples(self, make):
        if make.dtype == "bool":
            yield Sample(make.array([False] * 33)).wrt()
            yield Sample(make.array([False] * 1030 + [True])).on_kink()
            return
        # Of one sign, so that a running extreme which starts at 0, or padding, shows.
        for sign in (1, -1):
            yield Sample(make.array(sign * make.rng.permutation(np.arange(1, 52)).reshape(3, 17)), axis=1)
            yield Sample(make.array(np.append(make(1030, dtype="float32"), sign * 9))).named("last")
        yield Sample(make.array([[1, 5, 5, 1], [3, 3, 3, 3], [-2, 0, 7, -2]]), axis=1).named("ties").on_kink()
        if make.is_integer:
            top = make.limits.max
            yield Sample(make.array([[top - 2, top - 1, top - 3], [1 - top, -top, 2 - top]]), axis=1).wrt()
            return
        close = 1 + float(make.limits.eps) * np.array([[1, 2, 0], [2, 0, 1]])
        yield Sample(make.array(close), axis=1).named("nearly equal").on_kink()
        tiny = float(make.limits.smallest_subnormal)
        yield Sample(make.array([[-np.inf] * 2, [np.inf] * 2, [tiny, -tiny]]), axis=1).named("infinite")
        yield Sample(make.array([[-np.inf, 1], [np.inf, 1]]), axis=1).named("infinite")
        yield Sample(with_nan(make(3, 17)), axis=1).named("nan")


class TestMax(Extreme):
    api = paddle.max
    function = staticmethod(np.max)
    kernels = ["max", "max_grad"]
    dtypes = [..., "bool"]

    def special_samples(self, make):
        yield from super().special_samples(make)
        yield self.sample(make, 2, 3, 2, 5, 3, axis=[1, 3], keepdim=True).named("two axes of five").wrt(0)


class TestMin(Extreme):
    api = paddle.min
    function = staticmethod(np.min)
    kernels = ["min", "min_grad"]


class TestMaxRaw(RawReduction, Extreme):
    api = legacy_reduction("reduce_max", reduce_all=True)
    function = staticmethod(np.max)
    kernels = ["max_raw"]
    dtypes = [..., "bool"]


class TestMinRaw(RawReduction, Extreme):
    api = legacy_reduction("reduce_min", reduce_all=True)
    function = staticmethod(np.min)
    kernels = ["min_raw"]


class SharedExtreme(Extreme):
    def reference_grad(self, upstream, x, axis=None, keepdim=False):
        """Equal extremes share the gradient evenly."""
        winners = x == spread(self.reference(x, axis), x, axis)
        return spread(upstream, x, axis) * winners / spread(winners.sum(axes(x, axis)), x, axis)


class TestAmax(SharedExtreme):
    api = paddle.amax
    function = staticmethod(np.max)
    kernels = ["amax", "amax_grad"]


class TestAmin(SharedExtreme):
    api = paddle.amin
    function = staticmethod(np.min)
    kernels = ["amin", "amin_grad"]


class RawSharedExtreme(RawReduction, Extreme):
    def api(self, x, axis=None, keepdim=False):
        """Paddle infers the shape of these from the axes alone, so none is named."""
        return legacy_reduction(self.op_type, reduce_all=True)(x, [], keepdim)


class TestAmaxRaw(RawSharedExtreme):
    op_type, function, kernels = "reduce_amax", staticmethod(np.max), ["amax_raw"]


class TestAminRaw(RawSharedExtreme):
    op_type, function, kernels = "reduce_amin", staticmethod(np.min), ["amin_raw"]


class TestLogsumexp(Reduction):
    api = paddle.logsumexp
    kernels = ["logsumexp", "logsumexp_grad"]
    tolerance = Tolerance(
        reason="the gradient is exp(x - y), which turns the rounding of a result y near 9 into 8 eps",
        units=16,
        dtypes=HALVES,
        gradient=True,
    )
    has_identity = False
    kinds = ("tiny", "negative", "ties", "nan")

    def function(self, x, axis, keepdims):
        return (
            scipy.special.logsumexp(x, axis, keepdims=keepdims)
            if x.size and x.ndim
            else x.sum(axis, keepdims=keepdims)
        )

    def reference_grad(self, upstream, x, axis=None, keepdim=False):
        return spread(upstream, x, axis) * np.exp(x - spread(self.reference(x, axis), x, axis))

    def sample(self, make, *shape, **attributes):
        sample = super().sample(make, *shape, **attributes).named("high rank" if len(shape) > 4 else "")
        if all(shape) or not attributes.get("keepdim"):
            return sample
        return sample.tagged("empty, with keepdim").wrt()

    def special_samples(self, make):
        yield Sample(make(4099, low=-0.25, high=0)).named("long")
        far = make.array(make(3, 17, dtype="float64") + [[100], [-120], [0]])
        yield Sample(far, axis=1).named("far from 0").wrt()
        yield Sample(make.array([[0.5, -np.inf], [2, 1]]), axis=1).named("masked").on_kink()
        for sample in hard_rows(make):
            sample.kwargs["axis"] = -1
            yield sample
        yield Sample(make.array([[-np.inf, -np.inf], [np.inf, 1]]), axis=1).named("infinite")
        yield Sample(with_nan(make(3, 5)), axis=1).named("nan").on_kink()
        yield self.sample(make, 0, 3, axis=1, keepdim=True)


class Spread(Reduction):
    """The squared deviations are divided by their number less `correction`."""

    has_identity = False
    correction = 1

    def reference(self, x, axis=None, keepdim=False, correction=None):
        lost = self.correction if correction is None else correction
        return np.asarray(type(self).function(x, axes(x, axis), ddof=lost, keepdims=keepdim))

    def sample(self, make, *shape, **attributes):
        count = np.prod([shape[one] for one in axes(np.empty(shape), attributes.get("axis"))])
        if self.correction and count < 2:
            return self.sample(make, 2)
        x = make.distinct(*shape)
        if count == 2:
            # The gradient of two values does not move with them, so no tolerance is derived for the rounding
            # of their mean. With opposite signs nothing cancels.
            x = make.array(np.abs(x) * (-1) ** np.indices(shape).sum(0))
        return Sample(x, **attributes)

    def special_samples(self, make):
        yield Sample(make(4099, low=0, high=2)).named("long")
        yield Sample(make(2, 33, low=98, high=102), axis=1).named("off centre")
        if make.is_float and not make.gradient:
            centre = 2 ** (
                make.limits.nmant // 2 + 1
            )  # the mean of the squares keeps no digit for the variance
            yield Sample(make(2, 33, low=centre - 1, high=centre + 1), axis=1).named("far off centre").once()
        yield Sample(make(2, 17, low=-300, high=300), axis=1).named("squares overflow float16")
        yield Sample(with_nan(make(3, 5)), axis=1).named("nan")
        for correction in (0, 2) if self.correction else ():
            yield Sample(make(3, 17), axis=1, correction=correction)


class Corrected(Spread):
    def api(self, x, axis=(), keepdim=False, correction=1):
        """`paddle.var` and `paddle.std` compose these of other kernels."""
        operator = getattr(_C_ops, self.kernels[0])
        return operator(x, as_list(axis), keepdim, correction != 0, float(correction))


class TestVar(Corrected):
    function, kernels = np.var, ["var", "var_grad"]


class TestStd(Corrected):
    function, kernels = np.std, ["std", "std_grad"]


class TestVariance(Spread):
    kernels = ["variance"]
    function, correction = np.var, 0

    def api(self, x, axis=(), keepdim=False):
        return _C_ops.variance(x, as_list(axis), keepdim)


class TestMaxAbs(OpTest):
    """The scale of a quantized tensor, whole or by channel."""

    kernels = ["abs", "max"]
    dtypes = ["float16", "float32"]
    exact = True

    def api(self, x, axis=None):
        return paddle.max(paddle.abs(x), axis)

    def reference(self, x, axis=None):
        return np.abs(x).max(axis)

    def samples(self, make):
        yield Sample(make(5, 33, low=-3, high=1))
        yield Sample(make(4, 3, 3, 3), axis=(1, 2, 3))


class Logical(Reduction):
    neutral = None  # the value that decides nothing

    def reference(self, x, axis=None, keepdim=False):
        return super().reference(x != 0, axis, keepdim)

    def sample(self, make, *shape, **attributes):
        """About half of the results are True, however many elements each covers."""
        x = np.empty(shape)
        covered = max(1, np.prod([shape[one] for one in axes(x, attributes.get("axis"))]))
        decides = make.rng.random(shape) > 0.5 ** (1 / covered)
        truths = make.array(decides != self.neutral)
        return Sample(
            np.asarray(truths * make(*shape, avoid=[0])) if make.dtype != "bool" else truths, **attributes
        )

    def special_samples(self, make):
        for shape in [(1031,), (256,)]:
            yield Sample(np.full(shape, self.neutral, make.dtype))
            for position in (0, -1):
                x = np.full(shape, self.neutral, make.dtype)
                x.flat[position] = not self.neutral
                yield Sample(x)
        yield Sample(make.extremes()[:, None], axis=1).named("extremes")


class TestAll(Logical):
    api = paddle.all
    function, neutral = staticmethod(np.all), True
    kernels = ["all"]


class TestAllRaw(RawReduction, Logical):
    api = legacy_reduction("reduce_all", reduce_all=True)
    function, neutral = staticmethod(np.all), True
    kernels = ["all_raw"]


class TestAny(Logical):
    api = paddle.any
    function, neutral = staticmethod(np.any), False
    kernels = ["any"]


class TestAnyRaw(RawReduction, Logical):
    api = legacy_reduction("reduce_any", reduce_all=True)
    function, neutral = staticmethod(np.any), False
    kernels = ["any_raw"]


class TestConstraintCheck(OpTest):
    """Whether every element meets a condition."""

    kernels = ["all"]
    dtypes = ["bool"]

    def api(self, x, bound):
        return paddle.all(x > bound)

    def reference(self, x, bound):
        return np.all(x > bound)

    def samples(self, make):
        x = make(5, 33, low=1, dtype="float32")
        yield Sample(x, np.zeros_like(x))
        yield Sample(x, np.where(x == x[-1, -1], x, 0))
