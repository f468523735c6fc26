"""Arithmetic on two tensors, with broadcasting."""

import numpy as np

from npu_tests.families.elementwise import ALIGNED, FLOATS, INTEGERS, LARGE, USUAL, WIDE, Binary
from op_test_base import OpTest, Sample, device_test, legacy_op

import paddle

NUMBERS = [*FLOATS, *INTEGERS]


class Arithmetic(Binary):
    dtypes = grad_dtypes = NUMBERS

    def large_integers(self, make):
        """Too many digits for a float of the same width, yet no overflow."""
        large = make.limits.max // 8
        return make.array([large, -large, large - 2, 2**24 + 1]), make.array([3, 5, -7, 1])

    def edge_samples(self, make):
        if make.is_integer:
            if make.dtype in INTEGERS:
                yield Sample(*self.large_integers(make)).named("large").wrt()
            return
        special = make.array([np.nan, np.inf, -np.inf, 0, -1.5, 2])
        yield Sample(np.repeat(special, 6), np.tile(special, 6)).named("special")
        tiny = make.array(np.arange(1, 20) * float(make.limits.smallest_subnormal))
        yield Sample(tiny, tiny[::-1].copy()).named("denormal").wrt()
        if make.gradient:
            yield Sample(make.array([np.nan, 1.5, 2]), make.array([2, np.nan, 3])).on_kink().named("nan")


class Add(Arithmetic):
    reference = np.add

    def partials(self, x, y):
        return 1, 1


class Subtract(Arithmetic):
    reference = np.subtract

    def partials(self, x, y):
        return 1, -1


class Multiply(Arithmetic):
    dtypes = [*NUMBERS, "int8"]
    reference = np.multiply

    def partials(self, x, y):
        return y, x


class Divide(Arithmetic):
    def reference(self, x, y):
        return x / y

    def partials(self, x, y):
        return 1 / y, -x / (y * y)

    def operands(self, make, x_shape, y_shape):
        signs = np.where(make(*y_shape, dtype="bool"), 1, -1)
        return make(*x_shape), make.array(signs * make(*y_shape, low=0.5, high=4))


class Power(Arithmetic):
    reference = np.power

    def partials(self, x, y):
        return y * x ** (y - 1), x**y * np.log(x)

    def operands(self, make, x_shape, y_shape):
        if make.is_float:
            return make(*x_shape, low=0.5, high=2), make(*y_shape)
        return make(*x_shape, low=1 if make.gradient else -5, high=5), make(*y_shape, low=0, high=4)

    def large_integers(self, make):
        odd = 19 if make.dtype == "int32" else 33  # past float32, and still exact in float64
        return make.array([3, -3, 2**24 + 1]), make.array([odd, odd, 1])

    def edge_samples(self, make):
        yield from super().edge_samples(make)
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


class Maximum(Extremum):
    reference = np.maximum


class Minimum(Extremum):
    reference = np.minimum


class Quotient(Arithmetic):
    """Division that rounds towards minus infinity: the remainder has the sign of the divisor."""

    dtypes = [*WIDE, *INTEGERS]
    exact = True

    def operands(self, make, x_shape, y_shape):
        """Multiples of 1/8, so that no quotient is within rounding of a whole number without being one."""
        step = 1 / 8 if make.is_float else 1
        x = make(*x_shape, low=-60, high=60, dtype="int32")
        return make.array(x * step), make.array(make(*y_shape, avoid=[0], dtype="int32") * step)

    def edge_samples(self, make):
        if make.is_integer:
            yield Sample(*self.large_integers(make)).named("large")
            return
        yield Sample(make.array([np.nan, 1, 5, 0]), make.array([2, np.nan, -2, 3])).named("nan")
        yield Sample(make.array([1, -3, 5]), make.array([np.inf, -np.inf, 2])).named("infinite divisor")
        last = 1 / float(make.limits.eps) - 1
        yield Sample(make.array([last, -last, last]), make.array([2, 4, -4])).named("every digit")


class Remainder(Quotient):
    reference = np.remainder


class TestAdd(Add):
    api, inplace_api = paddle.add, paddle.Tensor.add_
    kernels = ["add", "add_grad", "add_double_grad"]


class TestSubtract(Subtract):
    api, inplace_api = paddle.subtract, paddle.Tensor.subtract_
    kernels = ["subtract", "subtract_grad"]
    second_order = True
    dtypes = grad_dtypes = [*WIDE, *INTEGERS]


class TestMultiply(Multiply):
    api, inplace_api = paddle.multiply, paddle.multiply_
    kernels = ["multiply", "multiply_grad"]
    second_order = True


class TestDivide(Divide):
    api, inplace_api = paddle.divide, paddle.divide_
    kernels = ["divide", "divide_grad", "divide_double_grad"]
    dtypes = grad_dtypes = FLOATS


class TestElementwisePow(Power):
    api = paddle.pow
    kernels = ["elementwise_pow", "elementwise_pow_grad"]
    grad_dtypes = FLOATS


class TestIntegerPowGradient(Power):
    """Of the base alone: the exponent's holds a logarithm, and where a kernel truncates that is open."""

    api = paddle.pow
    kernels = ["elementwise_pow", "elementwise_pow_grad"]
    dtypes, grad_dtypes = ["int32"], INTEGERS
    differentiable = [0]


class TestMaximum(Maximum):
    api = paddle.maximum
    kernels = ["maximum", "maximum_grad"]
    test_tie = device_test(["maximum_grad"])(Extremum.check_tie)


class TestMinimum(Minimum):
    api = paddle.minimum
    kernels = ["minimum", "minimum_grad"]
    test_tie = device_test(["minimum_grad"])(Extremum.check_tie)
    dtypes = grad_dtypes = [*WIDE, *INTEGERS]


class TestFloorDivide(Quotient):
    api, inplace_api = paddle.floor_divide, paddle.floor_divide_
    kernels = ["floor_divide"]
    reference = np.floor_divide


class TestRemainder(Remainder):
    api, inplace_api = paddle.remainder, paddle.remainder_
    kernels = ["remainder"]


class AtAxis:
    """The `_raw` kernels: the operand of lower rank starts at `axis` of the other, not at its end."""

    modes = ["legacy"]
    grad_dtypes = ["float32"]
    random_sample = invalid_samples = None

    @staticmethod
    def aligned(x, y, axis):
        rank = max(x.ndim, y.ndim)
        return [a.reshape(a.shape + (1,) * (rank - a.ndim - axis)) for a in (x, y)]

    def reference(self, x, y, axis):
        function = super().reference
        return function(*self.aligned(x, y, axis))

    def reference_grad(self, upstream, x, y, axis):
        gradients = super().reference_grad(upstream, *self.aligned(x, y, axis))
        return [gradient.reshape(array.shape) for gradient, array in zip(gradients, (x, y))]

    def samples(self, make):
        for x_shape, y_shape, axis in [
            ((3, 3, 17), (3,), 1),
            ((3, 3, 17), (3,), 0),
            ((3,), (2, 3, 5), 1),
            (LARGE, (5,), 0),
            (ALIGNED, (2, 2), 2),
            ((), (), 0),
            ((2, 0, 3), (2,), 0),
        ]:
            yield Sample(*self.operands(make, x_shape, y_shape), axis=axis)
        for sample in self.edge_samples(make):
            sample.kwargs["axis"] = 0
            yield sample


def elementwise_op(name):
    return legacy_op(f"elementwise_{name}", inputs=["X", "Y"], outputs=["Out"])


class TestAddRaw(AtAxis, Add):
    api = elementwise_op("add")
    kernels = ["add_raw", "add_grad"]


class TestSubtractRaw(AtAxis, Subtract):
    api = elementwise_op("sub")
    kernels = ["subtract_raw", "subtract_grad"]
    dtypes = [*WIDE, *INTEGERS]


class TestMultiplyRaw(AtAxis, Multiply):
    api = elementwise_op("mul")
    kernels = ["multiply_raw", "multiply_grad"]


class TestDivideRaw(AtAxis, Divide):
    api = elementwise_op("div")
    kernels = ["divide_raw", "divide_grad"]
    dtypes = WIDE


class TestElementwisePowRaw(AtAxis, Power):
    api = elementwise_op("pow")
    kernels = ["elementwise_pow_raw"]
    dtypes = [*WIDE, *INTEGERS]


class TestMaximumRaw(AtAxis, Maximum):
    api = elementwise_op("max")
    kernels = ["maximum_raw"]


class TestMinimumRaw(AtAxis, Minimum):
    api = elementwise_op("min")
    kernels = ["minimum_raw"]
    dtypes = [*WIDE, *INTEGERS]


class TestRemainderRaw(AtAxis, Remainder):
    api = elementwise_op("mod")
    kernels = ["remainder_raw"]


class IntegerDivide(Quotient):
    """paddle.divide turns integers into floats first. The operator itself truncates, as C does."""

    dtypes = grad_dtypes = INTEGERS
    modes = ["legacy"]

    def reference(self, x, y):
        return (x - np.fmod(x, y)) // y


class TestIntegerDivide(IntegerDivide):
    api = elementwise_op("div")
    kernels = ["divide", "divide_grad"]
    random_sample = None

    def reference_grad(self, upstream, x, y):
        return [np.trunc(upstream / y), -upstream * x / (y * y)]

    def samples(self, make):
        if not make.gradient:
            yield from super().samples(make)
            return
        for shape in (USUAL, LARGE, ALIGNED, (), (2, 0)):
            # x / y / y is whole, so the order of the kernel's divisions does not matter.
            y = make(*shape, low=-3, high=3, avoid=[0])
            yield Sample(np.asarray(make(*shape) * y * y), y).on_kink()


class TestIntegerDivideRaw(AtAxis, IntegerDivide):
    api = elementwise_op("div")
    kernels = ["divide_raw"]


class TestAddN(OpTest):
    api = paddle.add_n
    kernels = ["add_n"]
    dtypes = [*FLOATS, "int64"]

    def reference(self, inputs):
        return sum(inputs[1:], inputs[0])

    def samples(self, make):
        for count, shape in zip((3, 2, 1, 3, 2, 2, 2), (USUAL, USUAL, USUAL, LARGE, ALIGNED, (), (0, 3))):
            yield Sample([make(*shape) for _ in range(count)])
        yield Sample([make(5) for _ in range(67)]).named("more inputs than one launch takes")
        yield Sample([make.extremes(), np.zeros_like(make.extremes())]).exactly().named("extremes")

    def random_sample(self, make):
        shape = make.shape()
        return Sample([make(*shape) for _ in range(make.rng.integers(1, 6))])

    def invalid_samples(self, make):
        yield Sample([make(2, 3), make(2, 4)]).raises(ValueError)
