"""Mathematical functions of one tensor."""

import numpy as np
import scipy.special

from npu_tests.families.adjust import each_sample, stated_gradient
from npu_tests.families.elementwise import LARGE, USUAL, Unary
from npu_tests.families.kinds import INEXACT, WHOLE, is_complex, is_signed
from npu_tests.families.legacy import gradient_op
from op_test_base import OpTest, Sample, Tolerance, value_classes
from op_test_base.dtypes import COMPLEX

import paddle
from paddle import _C_ops

# These turn integers into float32, which neither fits in place nor has an integer gradient.
FLOATS_FROM_INTEGERS = dict.fromkeys(["inplace", "grad", "second_grad"], WHOLE)


exact_if_real = each_sample(
    lambda sample, make: sample if is_complex(make) else sample.exactly(sample.has_signed_zeros)
)


@exact_if_real
class TestAbs(Unary):
    api, inplace_api = paddle.abs, paddle.abs_
    kernels = ["abs", "abs_grad", "abs_double_grad"]
    except_dtypes = {"inplace": COMPLEX, "second_grad": COMPLEX}
    kinks = stated_kinks = (0,)
    nan_gradient = False
    reference = np.abs

    def derivative(self, x):
        return np.conj(direction(x))

    def samples(self, make):
        yield from super().samples(make)
        if make.is_integer:
            yield Sample(np.delete(make.extremes(), 1)).named("extremes")
        elif make.is_float:
            yield Sample(make.array([-0.0, 0.0])).exactly(signed_zeros=True).wrt()
        else:
            yield Sample(make.array([3 + 4j]) * make.limits.max**0.75).named("the square overflows").wrt()


def direction(x):
    return x / np.abs(x) if np.iscomplexobj(x) else np.sign(x)


@exact_if_real
class TestSign(Unary):
    api = paddle.sign
    kernels = ["sign"]
    undefined = ("nan",)
    reference = direction

    def samples(self, make):
        yield from super().samples(make)
        if make.is_integer:
            yield Sample(make.extremes()).named("extremes")


class TestSin(Unary):
    api, inplace_api = paddle.sin, paddle.sin_
    kernels = ["sin", "sin_grad", "sin_double_grad"]
    except_dtypes = {"second_grad": COMPLEX}  # test_higher_order.py has them
    is_periodic = True
    domain = (-4, 4)
    magnitudes = [(-1e-3, 1e-3), (50, 100)]
    reference = np.sin
    derivative = np.cos


class TestCos(Unary):
    api, inplace_api = paddle.cos, paddle.cos_
    kernels = ["cos", "cos_grad", "cos_double_grad"]
    except_dtypes = {"second_grad": COMPLEX}  # test_higher_order.py has them
    is_periodic = True
    domain = (-4, 4)
    magnitudes = [(-100, -50)]
    reference = np.cos

    def derivative(self, x):
        return -np.sin(x)


class TestTan(Unary):
    api, inplace_api, reference = paddle.tan, paddle.tan_, np.tan
    kernels = ["tan", "tan_grad"]
    is_periodic, has_far_gradient = True, False
    domain = (-1.25, 1.25)
    magnitudes = [(-1e-3, 1e-3), (49.5, 51), (1.4, 1.53), (1.61, 1.75)]

    def derivative(self, x):
        return np.cos(x) ** -2


class Arc(Unary):
    """Defined from -1 to 1."""

    domain = complex_domain = (-0.9, 0.9)
    far = ()
    magnitudes = [(-1e-3, 1e-3), (0.95, 0.99)]

    def float_samples(self, make):
        yield from super().float_samples(make)
        yield Sample(make.array([-1, 1, 0.5, -1.5, 2])).named("the ends and beyond").wrt()


class TestAsin(Arc):
    api, inplace_api, reference = paddle.asin, paddle.asin_, np.arcsin
    kernels = ["asin", "asin_grad"]

    def derivative(self, x):
        return (1 - x * x) ** -0.5


class TestAcos(Arc):
    api, inplace_api, reference = paddle.acos, paddle.acos_, np.arccos
    kernels = ["acos", "acos_grad"]

    def derivative(self, x):
        return -((1 - x * x) ** -0.5)


class TestAtanh(Arc):
    api, inplace_api, reference = paddle.atanh, paddle.atanh_, np.arctanh
    kernels = ["atanh", "atanh_grad"]

    def derivative(self, x):
        return 1 / (1 - x * x)


class TestSinh(Unary):
    api, inplace_api, reference, derivative = paddle.sinh, paddle.sinh_, np.sinh, np.cosh
    kernels = ["sinh", "sinh_grad"]
    has_far_gradient = False
    magnitudes = [(-1e-3, 1e-3), (-10, -8)]


class TestCosh(Unary):
    api, inplace_api, reference, derivative = paddle.cosh, paddle.cosh_, np.cosh, np.sinh
    kernels = ["cosh", "cosh_grad"]
    has_far_gradient = False
    magnitudes = [(-10, -8)]


class TestAsinh(Unary):
    api, inplace_api, reference = paddle.asinh, paddle.asinh_, np.arcsinh
    kernels = ["asinh", "asinh_grad"]
    complex_domain = (-0.9, 0.9)
    magnitudes = [(-1e-3, 1e-3), (-200, -100)]

    def derivative(self, x):
        return (1 + x * x) ** -0.5


class TestAcosh(Unary):
    api, inplace_api, reference = paddle.acosh, paddle.acosh_, np.arccosh
    kernels = ["acosh", "acosh_grad"]
    domain, complex_domain = (1.125, 5), (0.25, 2)
    has_far_gradient = False
    magnitudes = [(100, 200)]

    def derivative(self, x):
        return (x - 1) ** -0.5 * (x + 1) ** -0.5


class TestAtan(Unary):
    api, inplace_api = paddle.atan, paddle.atan_
    kernels = ["atan", "atan_grad"]
    complex_domain = (-0.9, 0.9)
    magnitudes = [(-1e-3, 1e-3), (-100, -10)]
    reference = np.arctan

    def derivative(self, x):
        return 1 / (1 + x * x)


class Exponential(Unary):
    except_dtypes = FLOATS_FROM_INTEGERS
    integer_domain = (-3, 3)
    has_far_gradient = False
    undefined = ("largest",)
    derivative = np.exp

    def float_samples(self, make):
        yield from super().float_samples(make)
        # Beside the 1, a result that underflows may be zero or any denormal.
        yield Sample(np.resize(make.array([make.limits.max, make.limits.min, 0]), 19)).wrt()


class TestExp(Exponential):
    api, inplace_api, reference = paddle.exp, paddle.Tensor.exp_, np.exp
    kernels = ["exp", "exp_grad"]
    magnitudes = [(-9, -7), (8, 10)]


class TestExpm1(Exponential):
    api, inplace_api, reference = paddle.expm1, paddle.expm1_, np.expm1
    kernels = ["expm1", "expm1_grad"]
    domain = (-1, 2)  # below, the gradient's result + 1 cancels
    magnitudes = [(-1e-3, 1e-3), (8, 10)]


class TestExpGradOfIntegers(OpTest):
    """No backward pass gets here, since the result of exp is never an integer."""

    api, reference = gradient_op("exp", "Out"), np.multiply
    kernels = ["exp_grad"]
    except_dtypes = {"all": INEXACT}
    modes = ["legacy"]

    def random_sample(self, make):
        shape = make.dims()
        return Sample(make(*shape), make(*shape))


class Positive(Unary):
    """Defined above zero. Below it the result is NaN."""

    domain, integer_domain = (0.125, 4), (1, 99)
    has_far_gradient = False
    magnitudes = [(2e-3, 1e-2), (1e3, 1e4)]

    def samples(self, make):
        yield from super().samples(make)
        if make.is_integer:
            highest = make.limits.max // 2
            yield Sample(make(19, low=highest // 256, high=highest)).named("large integers")

    def float_samples(self, make):
        yield from super().float_samples(make)
        yield Sample(make.array([-1, 2, -0.5, -3])).named("negative").wrt()
        if make.dtype != "float16":
            yield Sample(make.array(2 ** make.rng.uniform(-60, -58, 19))).named("near 0").wrt().once()


class Logarithm(Positive):
    except_dtypes = FLOATS_FROM_INTEGERS
    base = np.e

    def derivative(self, x):
        return 1 / (x * np.log(self.base))


class TestLog(Logarithm):
    api, inplace_api, reference = paddle.log, paddle.log_, np.log
    kernels = ["log", "log_grad"]
    second_order = True


class TestLog2(Logarithm):
    api, inplace_api, reference, base = paddle.log2, paddle.log2_, np.log2, 2
    kernels = ["log2", "log2_grad"]


class TestLog10(Logarithm):
    api, inplace_api, reference, base = paddle.log10, paddle.log10_, np.log10, 10
    kernels = ["log10", "log10_grad"]


class TestLog1p(Logarithm):
    api, inplace_api, reference = paddle.log1p, paddle.log1p_, np.log1p
    kernels = ["log1p", "log1p_grad"]
    domain = complex_domain = (-0.75, 4)
    magnitudes = [(-1e-4, 1e-4), (1e3, 1e4)]

    def derivative(self, x):
        return 1 / (1 + x)


class TestLogit(Unary):
    """With `eps`, the input is first clipped to [eps, 1 - eps]."""

    api, inplace_api = paddle.logit, paddle.logit_
    kernels = ["logit", "logit_grad"]
    domain = (0.02, 0.98)
    variants = [{"eps": 0.125}, {}]
    far = ()
    kinks = (0.125, 0.875)
    nan_gradient = False

    def reference(self, x, eps=0):
        return scipy.special.logit(np.clip(x, eps, 1 - eps))

    def derivative(self, x, eps=0):
        return (np.abs(x - 0.5) < 0.5 - eps) / (x * (1 - x))

    def takes_special_values(self, **attributes):
        """Without an epsilon they lie outside its domain."""
        return attributes == self.variants[0]


class TestSqrt(Positive):
    api, inplace_api = paddle.sqrt, paddle.Tensor.sqrt_
    kernels = ["sqrt", "sqrt_grad", "sqrt_double_grad"]
    reference = np.sqrt

    def derivative(self, x):
        return 0.5 / np.sqrt(x)


class TestRsqrt(Positive):
    api, inplace_api = paddle.rsqrt, paddle.Tensor.rsqrt_
    kernels = ["rsqrt", "rsqrt_grad", "rsqrt_double_grad"]

    def reference(self, x):
        return 1 / np.sqrt(x)

    def derivative(self, x):
        return -0.5 * x**-1.5


class TestSquare(Unary):
    api, inplace_api = paddle.square, paddle.square_
    kernels = ["square", "square_grad", "square_double_grad"]
    except_dtypes = {"second_grad": COMPLEX}  # test_higher_order.py has them
    has_far_gradient = False
    magnitudes = [(-250, -100)]
    reference = np.square

    def derivative(self, x):
        return 2 * x


class TestReciprocal(Unary):
    api, inplace_api = paddle.reciprocal, paddle.Tensor.reciprocal_
    kernels = ["reciprocal", "reciprocal_grad"]
    domain = (0.25, 4)
    magnitudes = [(-4, -0.25), (0.01, 0.05), (-100, -50)]
    reference = np.reciprocal

    def derivative(self, x):
        return -1 / (x * x)

    def float_samples(self, make):
        yield from super().float_samples(make)
        # The results are the smallest normal numbers, so a step that refines them underflows.
        top = 2.0 ** (make.limits.maxexp - 2)
        yield Sample(make(33, low=top / 64, high=top)).named("near the limit").wrt().once()


@stated_gradient
@each_sample(lambda sample, make: sample.exactly())
class Staircase(Unary):
    domain = (-4, 4)
    kinks = tuple(range(-4, 5))
    nan_gradient = False

    def derivative(self, x, **attributes):
        return np.zeros_like(x)

    def values(self, make, *shape, domain=None):
        return make(*shape) if make.is_integer else super().values(make, *shape, domain=domain)

    def samples(self, make):
        yield from super().samples(make)
        if make.is_integer:
            yield Sample(make.extremes()).named("extremes")

    def float_samples(self, make):
        yield from super().float_samples(make)
        # The last numbers that have a fraction, and the one that rounds up when 0.5 is added to it.
        last = 1 / float(make.limits.eps) - 0.5
        below_half = 0.5 - float(make.limits.eps) / 4
        yield Sample(make.array([last, -last, 2 * last + 2, below_half, -below_half])).wrt()

    def reference(self, x):
        return x if x.dtype.kind in "iu" else self.function(x)


class TestFloor(Staircase):
    api, inplace_api, function = paddle.floor, paddle.Tensor.floor_, np.floor
    kernels = ["floor", "floor_grad"]


class TestCeil(Staircase):
    api, inplace_api, function = paddle.ceil, paddle.Tensor.ceil_, np.ceil
    kernels = ["ceil", "ceil_grad"]


class TestTrunc(Staircase):
    api, inplace_api, function = paddle.trunc, paddle.trunc_, np.trunc
    kernels = ["trunc", "trunc_grad"]


class Nearest(Staircase):
    """Halves go to the even neighbour."""

    kinks = tuple(np.arange(-3.5, 4))
    complex_domain = (-4, 4)
    function = np.rint


class TestRint(Nearest):
    kernels = ["rint", "rint_grad"]

    def api(self, x):
        return _C_ops.rint(x)


class TestRound(Nearest):
    api, inplace_api, reference = paddle.round, paddle.Tensor.round_, np.round
    kernels = ["round", "round_grad"]
    has_far_gradient = False

    def random_sample(self, make):
        decimals = make.choice([0, 1, 2, -1, 3] if make.is_float else [0, -1], "decimals")
        if not decimals:
            return super().random_sample(make)
        # Well away from halves, which no binary number hits at these places.
        shape = make.dims()
        digits = make(*shape, dtype="int32") + make(*shape, low=-0.3, high=0.3, dtype="float64")
        return Sample(make.array(digits / 10.0**decimals), decimals=decimals).named("decimals").on_kink()


class TestPow(Unary):
    """With a number as the exponent."""

    api, inplace_api = paddle.pow, paddle.pow_
    kernels = ["pow", "pow_grad"]
    variants = [{"y": 3}, {"y": 2}, {"y": 1}, {"y": 0}]
    has_far_gradient = False
    kinks = (0,)

    def reference(self, x, y):
        return x**y

    def derivative(self, x, y):
        return y * x ** (y - 1.0)

    def random_sample(self, make):
        if make.is_integer or not make.flag("any exponent"):
            return super().random_sample(make)
        y = make.choice([0.5, -0.5, -1, -2, 4, None], "exponent") or make.real("y", 1.375, -3, 5)
        return Sample(make(*make.dims(), low=0.25, high=3), y=y)

    def samples(self, make):
        yield from super().samples(make)
        if make.is_integer:
            yield Sample(make.array([-1289, 1289]), y=3).named("past 2^24").wrt()
            return
        if make.is_float:
            yield Sample(make.array([-2, 0, 3]), y=0.5).named("negative base").wrt()


class TestScale(Unary):
    api, inplace_api = paddle.scale, paddle.Tensor.scale_
    kernels = ["scale"]
    variants = [
        {"scale": 3.0, "bias": 2.0},
        {"scale": 3.0, "bias": 2.0, "bias_after_scale": False},
        {"scale": 2.0},
        {"bias": 1.0},
        {"scale": 0.0},
    ]

    def reference(self, x, scale=1, bias=0, bias_after_scale=True):
        scale, bias = np.asarray(scale, x.dtype).reshape(()), np.asarray(bias, x.dtype)
        return scale * x + bias if bias_after_scale else scale * (x + bias)

    def attributes(self, make):
        lowest = -4 * is_signed(make)
        number = make.real if make.dtype in INEXACT else make.integer
        scale = number("scale", 3, lowest, 4)
        special = make.choice({"none": {}, "scale 1": {"scale": 1.0}, "bias 0": {"bias": 0.0}}, "neutral")
        usual = {"scale": float(scale), "bias": float(number("bias", 2, lowest, 4))}
        return usual | special | {"bias_after_scale": make.flag("bias after scale", True)}

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(*USUAL), scale=make.array([5], "float32"), bias=1.0).named("tensor scale")
        if make.is_integer:
            yield Sample(make.extremes() // 4, scale=3.0, bias=2.0).named("large")


class TestDivScale(Unary):
    """Division by a number."""

    kernels = ["div_scale"]
    modes = ["dygraph"]
    variants = [{"scale": 3.0}, {"scale": 7.0}]

    def api(self, x, scale):
        return _C_ops.div_scale(x, scale)

    def reference(self, x, scale):
        return (x / scale).astype(x.dtype)


class TestIncrement(OpTest):
    api = _C_ops.increment_  # paddle.increment refuses float16 in a program
    kernels = ["increment"]
    modes = ["dygraph", "static"]
    updates = [0]

    def reference(self, x, value):
        return x + np.asarray(value, x.dtype)

    def random_sample(self, make):
        step = make.real("value", 1, -300, 300) if make.is_float else make.integer("value", 1, -300, 300)
        return Sample(
            make.values("x", [1] * make.choice([1, 0, 2, 5], "rank"), value_classes.FINITE), float(step)
        )

    def samples(self, make):
        if make.is_float:
            yield Sample(make(1), 0.375)
            for special in (np.nan, -np.inf):
                yield Sample(make.array([special]), 1.0)
        else:
            yield Sample(make.array([make.limits.max - 3]), 2.0).named("large")

    def invalid_samples(self, make):
        yield Sample(make(2), 1.0).raises(ValueError)


class TestClip(Unary):
    api = paddle.clip
    kernels = ["clip", "clip_grad"]
    exact = True
    domain = (-4, 4)
    kinks = (-1, 2)
    variants = [{"min": -1, "max": 2}, {"min": -1}, {"max": 2}]
    nan_gradient = False

    def inplace_api(self, x, **bounds):
        # For an absent bound clip_ takes the limit of float32, which no integer type holds.
        reach = {paddle.int32: 2**30, paddle.int64: 2**62}.get(x.dtype)
        return x.clip_(**({"min": -reach, "max": reach} if reach else {}) | bounds)

    def reference(self, x, min=None, max=None):
        return np.clip(x, min, max).astype(x.dtype)

    def reference_grad(self, upstream, x, min=-np.inf, max=np.inf):
        bounds = [None for bound in (min, max) if isinstance(bound, np.ndarray)]
        return [upstream * ((x > min) & (x < max)), *bounds]

    def random_sample(self, make):
        if not make.is_float or not make.flag("any bounds"):
            return super().random_sample(make)
        low = make.real("min", -0.375, -3, 3)
        high = low + make.real("width", 1, 0.25, 4)
        return Sample(make(*make.dims(), low=-4, high=4, avoid=(low, high)), min=low, max=high)

    def takes_special_values(self, **bounds):
        """For an absent bound Paddle passes the limit of float32, to which an infinity is then clipped."""
        return len(bounds) == 2

    def samples(self, make):
        yield from super().samples(make)
        low, high = make.array([-1]), make.array([2])
        for bounds in ({"min": low, "max": high}, {"min": low}, {"max": high}, {"min": -1, "max": high}):
            yield Sample(self.values(make, *USUAL), **bounds).wrt(0).named("tensor bounds")
        if make.is_float:
            yield Sample(make(*USUAL, avoid=(-0.375, 0.625)), min=-0.375, max=0.625)
        else:
            large = make.limits.max // 4
            yield Sample(make.array([large, -large, 2**24 + 1]), min=-1).named("large")

    def invalid_samples(self, make):
        yield Sample(make(3), min=2, max=1).raises(ValueError)


class Classification(Unary):
    def values(self, make, *shape, domain=None):
        values = make.rng.choice(make.extremes(), shape) if shape else make.extremes(2)[1, ...]
        if is_complex(make):
            values.imag = make.rng.choice(make.extremes().real, shape)
        return values

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(*LARGE)).named("all finite")


class TestIsFinite(Classification):
    api = paddle.isfinite
    kernels = ["isfinite"]
    reference = np.isfinite


class TestIsInf(Classification):
    api = paddle.isinf
    kernels = ["isinf"]
    reference = np.isinf


class TestIsNan(Classification):
    api = paddle.isnan
    kernels = ["isnan"]
    reference = np.isnan


class TestErf(Unary):
    api, inplace_api = paddle.erf, paddle.erf_
    kernels = ["erf", "erf_grad"]
    magnitudes = [(-1e-3, 1e-3)]
    saturated = [(2, 6)]
    reference = scipy.special.erf

    def derivative(self, x):
        return 2 / np.sqrt(np.pi) * np.exp(-x * x)


class TestErfinv(Unary):
    api, inplace_api = paddle.erfinv, paddle.Tensor.erfinv_
    kernels = ["erfinv", "erfinv_grad"]
    domain = (-0.9, 0.9)
    far = ()
    magnitudes = [(-1e-3, 1e-3), (0.99, 0.999)]
    kinks = (-1, 1)
    undefined = ("overflowed", "infinite", "largest")  # outside its domain
    reference = scipy.special.erfinv

    def derivative(self, x):
        return np.sqrt(np.pi) / 2 * np.exp(scipy.special.erfinv(x) ** 2)


class Gamma(Unary):
    domain = (0.25, 5)
    far = ()  # large negative numbers are whole, and so are poles
    magnitudes = [(-2.9, -2.1), (1e-3, 1e-2), (20, 30)]


class TestLgamma(Gamma):
    api, inplace_api = paddle.lgamma, paddle.lgamma_
    kernels = ["lgamma", "lgamma_grad"]
    derivative = scipy.special.digamma

    def reference(self, x):
        # SciPy overflows on denormals, and gives -inf its sign.
        logarithm = np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), scipy.special.gammaln(x))
        return np.where(np.isinf(x), np.inf, logarithm)


class TestGammaln(TestLgamma):
    api, inplace_api = paddle.gammaln, paddle.gammaln_
    kernels = ["gammaln", "gammaln_grad"]


class TestGammaAsExpOfLgamma(Gamma):
    kernels = ["lgamma", "exp", "lgamma_grad", "exp_grad"]
    dtypes = ["float32"]
    undefined = ("infinite", "zeros", "largest")  # poles, at which gamma has a sign and lgamma has none

    def api(self, x):
        return paddle.exp(paddle.lgamma(x))

    def reference(self, x):
        return np.abs(scipy.special.gamma(x))

    def derivative(self, x):
        return self.reference(x) * scipy.special.digamma(x)


class TestDigamma(Gamma):
    api, inplace_api = paddle.digamma, paddle.digamma_
    kernels = ["digamma", "digamma_grad"]
    undefined = ("zeros",)  # a pole: libraries answer with NaN or with either infinity
    reference = scipy.special.digamma

    def derivative(self, x):
        return scipy.special.polygamma(1, x)


class TestPolygamma(Gamma):
    api, inplace_api = paddle.polygamma, paddle.polygamma_
    kernels = ["polygamma", "polygamma_grad"]
    domain = (0.75, 3)
    magnitudes = [(0.125, 0.25), (20, 30)]
    variants = [{"n": 1}, {"n": 2}, {"n": 3}]
    undefined = ("overflowed", "infinite", "zeros", "largest")  # poles; at +inf libraries give 0 or NaN

    def reference(self, x, n):
        return scipy.special.polygamma(n, x)

    def derivative(self, x, n):
        return scipy.special.polygamma(n + 1, x)


class Bessel(Unary):
    """Libraries change to another series at 8."""

    domain = (-3, 3)
    far = ()
    magnitudes = [(-10, -7), (7, 10)]
    undefined = ("overflowed", "infinite", "largest")  # exp(x) / sqrt(x), where libraries give inf or NaN


class TestI0(Bessel):
    api, inplace_api, reference, derivative = paddle.i0, paddle.i0_, scipy.special.i0, scipy.special.i1
    kernels = ["i0", "i0_grad"]


class TestI1(Bessel):
    api, reference = paddle.i1, scipy.special.i1
    kernels = ["i1", "i1_grad"]
    kinks = (0,)  # the slope divides the result by x, and close to 0 that result is a denormal of float16

    def derivative(self, x):
        return scipy.special.i0(x) - scipy.special.i1(x) / x


class ScaledBessel(Bessel):
    undefined = ()
    tolerance = Tolerance(
        reason="near |x| = 10 the slope, 0.006, is the difference of two terms of 0.125",
        floor=0.125,
        gradient=True,
    )


class TestI0e(ScaledBessel):
    api, reference = paddle.i0e, scipy.special.i0e
    kernels = ["i0e", "i0e_grad"]
    kinks = (0,)

    def derivative(self, x):
        return scipy.special.i1e(x) - np.sign(x) * scipy.special.i0e(x)


class TestI1e(ScaledBessel):
    api, reference = paddle.i1e, scipy.special.i1e
    kernels = ["i1e", "i1e_grad"]
    kinks = TestI1.kinks

    def derivative(self, x):
        return scipy.special.i0e(x) - (np.sign(x) + 1 / x) * scipy.special.i1e(x)
