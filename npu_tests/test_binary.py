"""Arithmetic on two tensors, with broadcasting."""

import numpy as np
import scipy.special

from npu_tests.families.adjust import all_gradients_together, each_sample, stated_gradient
from npu_tests.families.elementwise import (
    ALIGNED,
    LARGE,
    USUAL,
    AtAxis,
    Binary,
    broadcast_shapes,
    sum_to,
    truncated,
)
from npu_tests.families.gradient import WithRealUpstream
from npu_tests.families.kinds import INDEX_TYPES, INEXACT, REAL, WHOLE, is_complex, signs, whole
from npu_tests.families.legacy import append, new_tensor
from op_test_base import OpTest, Sample, Tolerance, device_test, legacy_op, value_classes
from op_test_base.dtypes import COMPLEX

import paddle
from paddle import _C_ops


def twice(x):
    """For operators whose two operands are not drawn alike. All others get such a sample by themselves."""
    return Sample(x, x).as_laid_out().named("one tensor as both operands").once()


def at_both_ends(make, x, y):
    """For operators that one factor in both operands leaves as they are. Squares overflow or vanish."""
    top = make.limits.maxexp if make.is_float else 0
    for power in (top - 3, -top * 3 // 4) if top else ():
        sample = Sample(*(make.array(each.astype(float) * 2.0**power) for each in (x, y)))
        yield sample.named("scaled up" if power > 0 else "scaled down").on_kink().once()


class Arithmetic(Binary):
    def large_integers(self, make):
        """Too many digits for a float of the same width, yet no overflow."""
        large = make.limits.max // 8
        return make.array([large, -large, large - 2, 2**24 + 1]), make.array([3, 5, -7, 1])

    def edge_samples(self, make):
        if make.dtype in INDEX_TYPES:
            yield Sample(*self.large_integers(make)).named("large").wrt()
        if is_complex(make):
            x, y = self.operands(make, (19,), (19,))
            yield Sample(make.array(x.real), make.array(y.real)).named("real axis")
        if not make.is_float:
            return
        special = make.array([np.nan, np.inf, -np.inf, 0, -1.5, 2])
        yield Sample(np.repeat(special, 6), np.tile(special, 6)).named("special")
        tiny = make.array(np.arange(1, 20) * float(make.limits.smallest_subnormal))
        yield Sample(tiny, tiny[::-1].copy()).named("denormal").wrt()
        if make.gradient:
            yield Sample(make.array([np.nan, 1.5, 2]), make.array([2, np.nan, 3])).on_kink().named("nan")


class Add(Arithmetic):
    reference = np.add
    kinds = (value_classes.ANY, ("tiny", "huge", "sparse", "infinite"))

    def partials(self, x, y):
        return 1, 1


class Subtract(Arithmetic):
    reference = np.subtract
    kinds = (value_classes.ANY, ("tiny", "huge", "sparse", "infinite"))

    def partials(self, x, y):
        return 1, -1


class Multiply(Arithmetic):
    reference = np.multiply
    kinds = (value_classes.ANY, ("tiny", "huge", "sparse", "infinite"))

    def partials(self, x, y):
        return y, x


class Divide(Arithmetic):
    except_dtypes = {"all": WHOLE}  # IntegerDivide has them
    kinds = (value_classes.ANY, value_classes.SMOOTH)

    def reference(self, x, y):
        return x / y

    def partials(self, x, y):
        return 1 / y, -x / y / y

    def operands(self, make, x_shape, y_shape):
        return make(*x_shape), make.array(signs(make, *y_shape) * make(*y_shape, low=0.5, high=4))

    def edge_samples(self, make):
        yield from super().edge_samples(make)
        yield twice(self.operands(make, (), USUAL)[1])
        for sample in at_both_ends(make, *self.operands(make, USUAL, USUAL)):
            yield sample.wrt() if make.dtype == "float16" else sample  # whose gradients leave its range


class Power(Arithmetic):
    reference = np.power

    def partials(self, x, y):
        return y * x ** (y - 1), x**y * np.log(x)

    def operands(self, make, x_shape, y_shape):
        if not make.is_integer:
            return make(*x_shape, low=0.5, high=2), make(*y_shape)
        return make(*x_shape, low=1 if make.gradient else -5, high=5), make(*y_shape, low=0, high=4)

    def large_integers(self, make):
        odd = 19 if make.dtype == "int32" else 33  # past float32, and still exact in float64
        return make.array([3, -3, 2**24 + 1]), make.array([odd, odd, 1])

    def edge_samples(self, make):
        yield from super().edge_samples(make)
        if make.is_float:
            yield twice(self.operands(make, USUAL, ())[0])
        if make.dtype == "int64":
            yield Sample(make.array([3, -3]), make.array([39, 39])).named("past 2^53").wrt()
        if make.is_float:
            exponents = make.array(make(33, low=-2, high=3, dtype="int32"))
            yield Sample(make(33, low=-2, high=-0.5), exponents).named("negative base").wrt()


class Extremum(Arithmetic):
    exact = True

    def partials(self, x, y):
        is_x = self.reference(x, y) == x
        return is_x, ~is_x

    def operands(self, make, x_shape, y_shape):
        """Even against odd multiples of a step, so that there is no tie."""
        step = 1 / 32 if make.is_float else 1
        x, y = (2 * make(*shape, low=-30, high=30, dtype="int32") for shape in (x_shape, y_shape))
        if make.dtype in ("float32", "float64"):
            x, y = x + make(*x_shape, low=0, high=0.5), y + make(*y_shape, low=0, high=0.5)
        return make.array(x * step), make.array((y + 1) * step)

    def edge_samples(self, make):
        yield twice(self.operands(make, USUAL, ())[0]).on_kink()
        if make.gradient:
            return
        yield from Binary.edge_samples(self, make)
        if make.is_float:
            close = make.array(1 + make(33, low=0, high=2, dtype="int32") * float(make.limits.eps))
            yield Sample(close, close[::-1].copy()).named("ties and neighbours")

    def check_tie(self, make):
        """Paddle's versions differ in how they share the gradient out, but none loses any or draws lots."""
        x, upstream = make(*USUAL), make(*USUAL)
        first, second = (
            self.observe(type(self).api, Sample(x, x).wrt(0, 1), upstream=[upstream]).gradients
            for _ in range(2)
        )
        self.assert_close(first[0] + first[1], upstream, "the sum of both gradients")
        self.assert_close(second[0], first[0], "the gradient of x on the second call", exact=True)

    def with_shapes(self, make, *shapes, **attributes):
        sample = super().with_shapes(make, *shapes, **attributes)
        if not make.gradient:  # which has no single value at a tie
            sample.args = tuple(make.varied(*each, value_classes.FINITE) for each in zip("xy", sample.args))
        return sample


class Maximum(Extremum):
    reference = np.maximum


class Minimum(Extremum):
    reference = np.minimum


class SkippingNan(Extremum):
    """fmax and fmin: a number wins against NaN."""

    def edge_samples(self, make):
        yield from super().edge_samples(make)
        if make.gradient and make.is_float:
            yield Sample(make.array([np.nan, 1.5, 2]), make.array([2, np.nan, 3])).on_kink().named("nan")


class Quotient(Arithmetic):
    """Division to a whole number. The remainder has the sign of the divisor."""

    exact = True
    most_octaves = None  # of a huge dividend; by default the dtype still holds the whole quotient

    def operands(self, make, x_shape, y_shape):
        """Multiples of 1/8, so that no quotient is within rounding of a whole number without being one."""
        step = 1 / 8 if make.is_float else 1
        x, y = whole(make, *x_shape, low=-60, high=60), whole(make, *y_shape, low=-9, avoid=[0])
        return make.array(x * step), make.array(y * step)

    def edge_samples(self, make):
        if make.dtype in INDEX_TYPES:
            yield Sample(*self.large_integers(make)).named("large")
        if not make.is_float:
            return
        yield Sample(make.array([np.nan, 1, 5, 0]), make.array([2, np.nan, -2, 3])).named("nan")
        yield Sample(make.array([1, -3, 5]), make.array([np.inf, -np.inf, 2])).named("infinite divisor")
        last = 1 / float(make.limits.eps) - 1
        yield Sample(make.array([last, -last, last]), make.array([2, 4, -4])).named("every digit").wrt()

    def with_shapes(self, make, *shapes, **attributes):
        """A power of two as a factor leaves the operands exact, and makes the quotient of any size."""
        sample = super().with_shapes(make, *shapes, **attributes)
        if make.is_float and not make.gradient and make.kind("x", ["ordinary", "huge", "tiny"]) != "ordinary":
            most = 6 if make.dtype == "float16" else self.most_octaves or make.limits.nmant - 8
            factor = 2.0 ** make.integer("x scale", most, 1, max(1, most), minor=True)
            x, y = (each.astype(float) for each in sample.args)
            x, y = (x * factor, y) if make.kinds["x"] == "huge" else (x / factor, y / factor)
            sample.args = make.array(x), make.array(y)
        return sample


class FloorDivide(Quotient):
    reference = np.floor_divide


class Remainder(Quotient):
    most_octaves = 60  # a remainder is exact, however large the quotient

    def reference(self, x, y):
        if not np.iscomplexobj(x):
            return np.remainder(x, y)
        return x - y * np.round(x / y)  # as among Gaussian integers

    def partials(self, x, y):
        return 1, -(x // y)

    def operands(self, make, x_shape, y_shape):
        if is_complex(make):
            # The divisor's squared length is odd, so no part of a quotient is a half.
            x = whole(make, *x_shape, low=-60, high=60) + 1j * whole(make, *x_shape, low=-60, high=60)
            y = 2 * whole(make, *y_shape, low=-4, high=4) + 1 + 2j * whole(make, *y_shape, low=-4, high=4)
            return make.array(x), make.array(y)
        if not make.gradient:
            return super().operands(make, x_shape, y_shape)
        # Odd by even: the result jumps where it is 0.
        x, y = 2 * whole(make, *x_shape) + 1, 2 * whole(make, *y_shape, low=-4, high=4, avoid=[0])
        return make.array(x), make.array(y)


class TestAdd(Add):
    api, inplace_api = paddle.add, paddle.Tensor.add_
    kernels = ["add", "add_grad", "add_double_grad"]


class TestSubtract(Subtract):
    api, inplace_api = paddle.subtract, paddle.Tensor.subtract_
    kernels = ["subtract", "subtract_grad"]
    second_order = True


class TestMultiply(Multiply):
    api, inplace_api = paddle.multiply, paddle.multiply_
    kernels = ["multiply", "multiply_grad"]
    second_order = True


class TestDivide(Divide):
    api, inplace_api = paddle.divide, paddle.divide_
    kernels = ["divide", "divide_grad", "divide_double_grad"]
    except_dtypes = {"all": WHOLE, "second_grad": COMPLEX}  # test_higher_order.py has those


class TestElementwisePow(Power):
    api = paddle.pow
    kernels = ["elementwise_pow", "elementwise_pow_grad"]
    except_dtypes = {"grad": WHOLE}


class TestComplexPowGradient(WithRealUpstream, Power):
    forward, kernels, except_dtypes = paddle.pow, ["elementwise_pow_grad"], {"all": REAL}


class TestIntegerPowGradient(Power):
    """Of the base alone: the exponent's holds a logarithm, and where a kernel truncates that is open."""

    api = paddle.pow
    kernels = ["elementwise_pow", "elementwise_pow_grad"]
    dtypes, grad_dtypes = ["int32"], INDEX_TYPES
    differentiable = [0]


class TestMaximum(Maximum):
    api = paddle.maximum
    kernels = ["maximum", "maximum_grad"]
    test_tie = device_test(["maximum_grad"])(Extremum.check_tie)


class TestMinimum(Minimum):
    api = paddle.minimum
    kernels = ["minimum", "minimum_grad"]
    test_tie = device_test(["minimum_grad"])(Extremum.check_tie)


class TestFmax(SkippingNan):
    api, reference = paddle.fmax, np.fmax
    kernels = ["fmax", "fmax_grad"]


class TestFmin(SkippingNan):
    api, reference = paddle.fmin, np.fmin
    kernels = ["fmin", "fmin_grad"]


class TestFloorDivide(FloorDivide):
    api, inplace_api = paddle.floor_divide, paddle.floor_divide_
    kernels = ["floor_divide"]


class TestTruncDivide(Quotient):
    kernels = ["trunc_divide"]
    reference = truncated

    def api(self, x, y):
        return _C_ops.trunc_divide(x, y)


class TestRemainder(Remainder):
    api, inplace_api = paddle.remainder, paddle.remainder_
    kernels = ["remainder", "remainder_grad"]


@each_sample(lambda sample, make: sample.returns("float64" if make.is_integer else None))
@all_gradients_together
class TestAtan2(Arithmetic):
    """The angle of integers is a float64."""

    api = paddle.atan2
    kernels = ["atan2", "atan2_grad"]
    modes = ["dygraph", "static"]  # it broadcasts in Python, which needs the sizes
    reference = np.arctan2
    kinds = (value_classes.SMOOTH, value_classes.SMOOTH)

    def partials(self, x, y):
        return y / (x * x + y * y), -x / (x * x + y * y)

    def operands(self, make, x_shape, y_shape):
        return [make.array(signs(make, *shape) * make(*shape, low=0.25)) for shape in (x_shape, y_shape)]

    def edge_samples(self, make):
        yield from super().edge_samples(make)
        for sample in at_both_ends(make, *(2 * each for each in self.operands(make, USUAL, USUAL))):
            yield sample.wrt()


@stated_gradient
class TestCopysign(Binary):
    api, inplace_api = paddle.copysign, paddle.copysign_
    kernels = ["copysign", "copysign_grad"]
    exact = True
    kinds = (value_classes.SMOOTH, value_classes.SMOOTH)

    def reference(self, x, y):
        if x.dtype.kind == "f":
            return np.copysign(x, y)
        return np.where(y < 0, -np.abs(x * 1), np.abs(x)).astype(x.dtype)

    def partials(self, x, y):
        return np.sign(x) * np.where(y < 0, -1, 1), 0

    def operands(self, make, x_shape, y_shape):
        return make(*x_shape, avoid=[0]), make(*y_shape, avoid=[0])

    def edge_samples(self, make):
        values = make.extremes()
        values = values[~np.isnan(values)] if make.is_float else np.delete(values, 1)
        yield Sample(values[:, None], values).named("extremes").exactly(signed_zeros=True).wrt()


@stated_gradient
class TestHeaviside(Binary):
    """0 below zero, 1 above, and y at zero."""

    api = paddle.heaviside
    kernels = ["heaviside", "heaviside_grad"]
    exact = True

    def reference(self, x, y):
        return np.where(x == 0, y, (x > 0).astype(y.dtype))

    def partials(self, x, y):
        return 0, x == 0

    def operands(self, make, x_shape, y_shape):
        return whole(make, *x_shape, low=-1, high=1), make(*y_shape)

    def edge_samples(self, make):
        values = make.extremes()
        yield Sample(values[values == values][:, None], values).named("extremes").wrt()


def with_dtype(sample, make):
    sample.args += (make.dtype,)
    return sample


@each_sample(with_dtype)
class TestNextafter(Binary):
    """The step is one of the dtype under test, so the reference computes in that."""

    kernels = ["nextafter"]
    exact = True

    def api(self, x, y, dtype):
        return paddle.nextafter(x, y)

    def reference(self, x, y, dtype):
        return np.nextafter(x.astype(dtype), y.astype(dtype))

    invalid_samples = None


class TestGammaincc(OpTest):
    api, reference = paddle.gammaincc, scipy.special.gammaincc
    kernels = ["gammaincc", "gammaincc_grad"]
    differentiable = [1]  # Paddle defines no gradient for the order
    tolerance = Tolerance(reason="below x = order it is computed as 1 minus the lower function", floor=1)

    def reference_grad(self, upstream, order, x):
        return None, -upstream * x ** (order - 1) * np.exp(-x) / scipy.special.gamma(order)

    def random_sample(self, make):
        shape = make.dims()
        return Sample(make(*shape, low=0.5, high=3), make(*shape, low=0.25, high=3))

    def samples(self, make):
        yield Sample(make.array([2, 2, 9]), make.array([0, 60, 8])).named("ends").wrt()
        yield Sample(make.array([2, 2]), make.array([1, np.inf])).named("infinite").wrt()


class TestLerp(OpTest):
    api, inplace_api = paddle.lerp, paddle.Tensor.lerp_
    kernels = ["lerp", "lerp_grad"]
    shares_operands = True
    differentiable = [0, 1]  # Paddle defines no gradient for the weight

    def reference(self, x, y, weight):
        return x + weight * (y - x)

    def reference_grad(self, upstream, x, y, weight):
        return sum_to(upstream * (1 - weight), x.shape), sum_to(upstream * weight, y.shape), None

    def random_sample(self, make):
        shape = make.dims()
        x, y = (make.values(*each, value_classes.FINITE) for each in zip("xy", broadcast_shapes(make, shape)))
        forms = {"whole": shape, "like y": y.shape, "last axis": shape[-1:], "0-D": (), "a number": None}
        weight = make.choice(forms, "weight")
        return Sample(x, y, 0.375 if weight is None and shape else make(*weight or (), low=-0.5, high=1.5))

    def samples(self, make):
        yield Sample(make(17), make(17), make(3, 1)).named("the weight is the largest")
        yield Sample(
            make.array([np.nan, 1, 1, 2]), make.array([1, np.nan, np.inf, 3]), make(low=0.1, high=0.4)
        ).named("nan")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make(2, 4), make(1)).raises(ValueError)


def elementwise_op(name):
    return legacy_op(f"elementwise_{name}", inputs=["X", "Y"], outputs=["Out"])


class TestAddRaw(AtAxis, Add):
    api = elementwise_op("add")
    kernels = ["add_raw", "add_grad"]
    grad_dtypes = ["float32"]


class TestSubtractRaw(AtAxis, Subtract):
    api = elementwise_op("sub")
    kernels = ["subtract_raw", "subtract_grad"]
    grad_dtypes = ["float32"]


class TestMultiplyRaw(AtAxis, Multiply):
    api = elementwise_op("mul")
    kernels = ["multiply_raw", "multiply_grad"]
    grad_dtypes = ["float32"]


class TestDivideRaw(AtAxis, Divide):
    api = elementwise_op("div")
    kernels = ["divide_raw", "divide_grad"]
    grad_dtypes = ["float32"]


class TestElementwisePowRaw(AtAxis, Power):
    api = elementwise_op("pow")
    kernels = ["elementwise_pow_raw"]


class TestMaximumRaw(AtAxis, Maximum):
    api = elementwise_op("max")
    kernels = ["maximum_raw"]


class TestMinimumRaw(AtAxis, Minimum):
    api = elementwise_op("min")
    kernels = ["minimum_raw"]


class TestRemainderRaw(AtAxis, Remainder):
    api = elementwise_op("mod")
    kernels = ["remainder_raw"]


class TestFloorDivideRaw(AtAxis, FloorDivide):
    api = elementwise_op("floordiv")
    kernels = ["floor_divide_raw"]


class TestGradAdd(Add):
    """The addition with which a legacy program accumulates gradients."""

    api = legacy_op("grad_add", inputs=["X", "Y"], outputs=["Out"])
    kernels = ["grad_add"]
    modes = ["legacy"]


class IntegerDivide(Quotient):
    """paddle.divide turns integers into floats first. The operator itself truncates, as C does."""

    except_dtypes = {"all": INEXACT}
    modes = ["legacy"]

    def reference(self, x, y):
        return truncated(x, y)


class TestIntegerDivide(IntegerDivide):
    api = elementwise_op("div")
    kernels = ["divide", "divide_grad"]

    def reference_grad(self, upstream, x, y):
        return [np.trunc(upstream / y), -upstream * x / (y * y)]

    def samples(self, make):
        return () if make.gradient else super().samples(make)

    def random_sample(self, make):
        if not make.gradient:
            return super().random_sample(make)
        # x / y / y is whole, so the order of the kernel's divisions does not matter.
        y = whole(make, *make.dims(), low=-3, high=3, avoid=[0])
        return Sample(np.asarray(whole(make, *y.shape, low=-2, high=2) * y * y), y).on_kink()


class TestIntegerDivideDoubleGrad(OpTest):
    """Called directly, for the upstream's gradient: (ddx - out * ddy) / y, which is whole here."""

    kernels, except_dtypes, modes = ["divide_double_grad"], {"all": INEXACT}, ["legacy"]
    axes = "*"

    def api(self, y, out, ddx, ddy):
        inputs = {"Y": y, "Out": out, "Out@GRAD": out, "DX": out, "DDX": ddx, "DDY": ddy}
        return append("elementwise_div_grad_grad", inputs, {"DDOut": new_tensor(y.dtype)}, axis=-1)

    def reference(self, y, out, ddx, ddy):
        return ((ddx * 1 - out * ddy) // y).astype(y.dtype)

    def samples(self, make):
        for shape in (USUAL, LARGE, ALIGNED, ()):
            y = whole(make, *shape, low=-3, high=3, avoid=[0])
            yield Sample(y, make(*shape), *(np.asarray(y * make(*shape)) for _ in range(2)))


class TestIntegerDivideRaw(AtAxis, IntegerDivide):
    api = elementwise_op("div")
    kernels = ["divide_raw"]


class TestAddN(OpTest):
    api = paddle.add_n
    kernels = ["add_n"]
    shares_operands = True

    def reference(self, inputs):
        return sum(inputs[1:], inputs[0])

    def random_sample(self, make):
        shape, count = make.dims(), make.length("count", least=1, most=300)
        return Sample([make.values("first", shape), *(make(*shape) for _ in range(count - 1))])

    def samples(self, make):
        yield Sample([make(5) for _ in range(67)]).named("more inputs than one launch takes")
        yield Sample([make.extremes(), np.zeros_like(make.extremes())]).exactly().named("extremes")

    def invalid_samples(self, make):
        yield Sample([make(2, 3), make(2, 4)]).raises(ValueError)
