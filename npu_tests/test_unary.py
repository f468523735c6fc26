"""Mathematical functions of one tensor."""

import numpy as np
import scipy.special

from npu_tests.families.elementwise import FLOATS, INTEGERS, LARGE, USUAL, Unary
from op_test_base import OpTest, Sample

import paddle


class TestAbs(Unary):
    api, inplace_api = paddle.abs, paddle.abs_
    kernels = ["abs", "abs_grad", "abs_double_grad"]
    dtypes = grad_dtypes = [*FLOATS, "int64"]
    exact = True
    kinks = stated_kinks = (0,)
    nan_gradient = False
    reference = np.abs
    derivative = np.sign

    def samples(self, make):
        yield from super().samples(make)
        if make.is_integer:
            yield Sample(make.array([-(2**53) - 1, 2**24 + 1, -make.limits.max]))
        else:
            yield Sample(make.array([-0.0, 0.0])).exactly(signed_zeros=True).wrt()


class TestSign(Unary):
    api = paddle.sign
    kernels = ["sign"]
    exact = True
    undefined = ("nan",)
    reference = np.sign


class TestSin(Unary):
    api, inplace_api = paddle.sin, paddle.sin_
    kernels = ["sin", "sin_grad", "sin_double_grad"]
    domain = (-4, 4)
    magnitudes = [(-1e-3, 1e-3), (50, 100)]
    reference = np.sin
    derivative = np.cos


class TestCos(Unary):
    api, inplace_api = paddle.cos, paddle.cos_
    kernels = ["cos", "cos_grad", "cos_double_grad"]
    domain = (-4, 4)
    magnitudes = [(-100, -50)]
    reference = np.cos

    def derivative(self, x):
        return -np.sin(x)


class TestAtan(Unary):
    api, inplace_api = paddle.atan, paddle.atan_
    kernels = ["atan", "atan_grad"]
    magnitudes = [(-1e-3, 1e-3), (-100, -10)]
    reference = np.arctan

    def derivative(self, x):
        return 1 / (1 + x * x)


class TestExp(Unary):
    api, inplace_api = paddle.exp, paddle.Tensor.exp_
    kernels = ["exp", "exp_grad"]
    magnitudes = [(-9, -7), (8, 10)]
    undefined = ("largest",)
    reference = derivative = np.exp

    def samples(self, make):
        yield from super().samples(make)
        # Beside the 1, a result that underflows may be zero or any denormal.
        yield Sample(np.resize(make.array([make.limits.max, make.limits.min, 0]), 19)).wrt()


class Positive(Unary):
    """Defined above zero. Below it the result is NaN."""

    domain = (0.125, 4)
    magnitudes = [(2e-3, 1e-2), (1e3, 1e4)]

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make.array([-1, 2, -0.5])).named("negative").wrt()


class TestLog(Positive):
    api, inplace_api = paddle.log, paddle.log_
    kernels = ["log", "log_grad"]
    second_order = True
    reference = np.log
    derivative = np.reciprocal


class TestLog2(Positive):
    api, inplace_api = paddle.log2, paddle.log2_
    kernels = ["log2", "log2_grad"]
    reference = np.log2

    def derivative(self, x):
        return 1 / (x * np.log(2))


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


class Staircase(Unary):
    domain = (-4, 4)
    nan_gradient = False

    def derivative(self, x, **attributes):
        return np.zeros_like(x)

    def samples(self, make):
        yield from super().samples(make)
        # The last numbers that have a fraction, and the one that rounds up when 0.5 is added to it.
        last = 1 / float(make.limits.eps) - 0.5
        below_half = 0.5 - float(make.limits.eps) / 4
        yield Sample(make.array([last, -last, 2 * last + 2, below_half, -below_half])).exactly().wrt()


class TestFloor(Staircase):
    api, inplace_api = paddle.floor, paddle.Tensor.floor_
    kernels = ["floor", "floor_grad"]
    exact = True
    kinks = tuple(range(-4, 5))
    reference = np.floor


class TestRound(Staircase):
    """Halves go to the even neighbour."""

    api, inplace_api = paddle.round, paddle.Tensor.round_
    kernels = ["round", "round_grad"]
    kinks = tuple(np.arange(-3.5, 4))
    reference = np.round

    def samples(self, make):
        for sample in super().samples(make):
            yield sample.exactly()
        for decimals in (1, 2, -1):
            # Well away from halves, which no binary number hits at these places.
            digits = make(*USUAL, dtype="int32") + make(*USUAL, low=-0.3, high=0.3, dtype="float64")
            yield Sample(make.array(digits / 10.0**decimals), decimals=decimals).named("decimals")


class TestPow(Unary):
    """With a number as the exponent."""

    api, inplace_api = paddle.pow, paddle.pow_
    kernels = ["pow", "pow_grad"]
    variants = [{"y": 3}, {"y": 2}, {"y": 1}, {"y": 0}]
    kinks = (0,)

    def reference(self, x, y):
        return x ** float(y)

    def derivative(self, x, y):
        return y * x ** (y - 1.0)

    def samples(self, make):
        yield from super().samples(make)
        for y in (0.5, -0.5, -1, 1.375):
            yield Sample(make(*USUAL, low=0.25, high=3), y=y)
        yield Sample(make.array([-2, 0, 3]), y=0.5).named("negative base").wrt()


class TestScale(Unary):
    api, inplace_api = paddle.scale, paddle.Tensor.scale_
    kernels = ["scale"]
    dtypes = [*FLOATS, *INTEGERS]
    variants = [
        {"scale": -3.0, "bias": 2.0},
        {"scale": -3.0, "bias": 2.0, "bias_after_scale": False},
        {"scale": 2.0},
        {"bias": -1.0},
    ]

    def reference(self, x, scale=1, bias=0, bias_after_scale=True):
        scale, bias = np.asarray(scale, x.dtype).reshape(()), np.asarray(bias, x.dtype)
        return scale * x + bias if bias_after_scale else scale * (x + bias)

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(*USUAL), scale=make.array([5], "float32"), bias=1.0).named("tensor scale")
        if make.is_float:
            yield Sample(make(*USUAL), scale=0.375, bias=-0.625)
        else:
            large = make.limits.max // 4
            yield Sample(make.array([large, -large, 2**24 + 1]), scale=3.0, bias=2.0).named("large")


class TestIncrement(OpTest):
    api = paddle._C_ops.increment_  # paddle.increment refuses float16 in a program
    kernels = ["increment"]
    dtypes = ["float32", "float16", "float64", *INTEGERS]
    modes = ["dygraph", "static"]
    updates = [0]

    def reference(self, x, value):
        return x + np.asarray(value, x.dtype)

    def samples(self, make):
        yield Sample(make(1, low=1, high=5), 1.0)
        yield Sample(make(1, low=-5, high=-1), -3.0)
        yield Sample(make(), 7.0)
        yield Sample(make(1, 1, 1, 1, 1), 7.0)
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
    dtypes = [*FLOATS, *INTEGERS]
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
        return make.rng.choice(make.extremes(), shape) if shape else make.array(np.inf)

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(*LARGE))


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
    dtypes = ["float32", "float64"]
    domain = (-0.9, 0.9)
    magnitudes = [(-1e-3, 1e-3), (0.99, 0.999)]
    kinks = (-1, 1)
    undefined = ("overflowed", "infinite", "largest")  # outside its domain
    reference = scipy.special.erfinv

    def derivative(self, x):
        return np.sqrt(np.pi) / 2 * np.exp(scipy.special.erfinv(x) ** 2)


class Gamma(Unary):
    dtypes = ["float32", "float64"]
    domain = (0.25, 5)
    magnitudes = [(-2.9, -2.1), (1e-3, 1e-2), (20, 30)]


class TestLgamma(Gamma):
    api, inplace_api = paddle.lgamma, paddle.lgamma_
    kernels = ["lgamma", "lgamma_grad"]
    derivative = scipy.special.digamma

    def reference(self, x):
        # SciPy overflows on denormals, and gives -inf its sign.
        logarithm = np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), scipy.special.gammaln(x))
        return np.where(np.isinf(x), np.inf, logarithm)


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
