"""Comparisons, logical and bitwise operators, and selection by a condition."""

import operator

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.elementwise import ALIGNED, LARGE, USUAL, AtAxis, Binary, sum_to
from npu_tests.families.kinds import is_complex, whole
from op_test_base import OpTest, Sample, legacy_op

import paddle


class Comparison(Binary):
    """Complex numbers are ordered by their real parts, then by their imaginary ones."""

    def operands(self, make, x_shape, y_shape):
        """Few values, so that many pairs are equal."""
        if is_complex(make):
            return [make.array(np.round(make(*shape, low=-1, high=1))) for shape in (x_shape, y_shape)]
        return [whole(make, *shape, low=-2, high=2) for shape in (x_shape, y_shape)]

    def edge_samples(self, make):
        values = close = make.extremes()
        if make.is_integer:
            close = make.array([make.limits.max, make.limits.max - 1, 2**24, 2**24 + 1])
        elif make.dtype != "bool":
            values = values[values != make.limits.smallest_subnormal]  # "tiny" has it
            close = make.array([1, 1 + float(make.limits.eps), 1 - float(make.limits.eps)])
            tiny = make.array([0, float(make.limits.smallest_subnormal), 1e-9, -1e-9])
            yield Sample(*every_pair(tiny)).named("tiny")
        yield Sample(*every_pair(values)).named("extremes")
        yield Sample(*every_pair(close)).named("neighbours")


def every_pair(values):
    return values[:, None], values[None]


class TestEqual(Comparison):
    api, reference = paddle.equal, np.equal
    kernels = ["equal"]


class TestNotEqual(Comparison):
    api, reference = paddle.not_equal, np.not_equal
    kernels = ["not_equal"]


class TestLessThan(Comparison):
    api, reference = paddle.less_than, np.less
    kernels = ["less_than"]


class TestLessEqual(Comparison):
    api, reference = paddle.less_equal, np.less_equal
    kernels = ["less_equal"]


class TestGreaterThan(Comparison):
    api, reference = paddle.greater_than, np.greater
    kernels = ["greater_than"]


class TestGreaterEqual(Comparison):
    api, reference = paddle.greater_equal, np.greater_equal
    kernels = ["greater_equal"]


class RawComparison(AtAxis):
    # Paddle infers the result's shape without the axis, so the operands must also match at their ends.
    placements = (
        ((5, 5, 5), (5,), 1),
        ((5, 5, 5), (5,), 0),
        ((3,), (2, 3, 3), 1),
        ((33, 33), (33,), 0),
        ((4, 1, 4, 4, 4), (4, 4), 2),
        ((), (), 0),
        ((2, 0, 2), (2,), 0),
    )
    axes = "a.. .; .bb b b=2..257"

    def real_size_samples(self, make):
        yield from super().real_size_samples(make)
        for shape in make.lengths("; a=1..1 b c"):
            yield Sample(*self.operands(make, shape, (1,)), axis=0)

    def api(self, x, y, axis):
        return legacy_op(self.kernels[0].removesuffix("_raw"), ["X", "Y"], ["Out"])(x, y, axis=axis)


class TestEqualRaw(RawComparison, TestEqual):
    kernels = ["equal_raw"]


class TestNotEqualRaw(RawComparison, TestNotEqual):
    kernels = ["not_equal_raw"]


class TestLessThanRaw(RawComparison, TestLessThan):
    kernels = ["less_than_raw"]


class TestLessEqualRaw(RawComparison, TestLessEqual):
    kernels = ["less_equal_raw"]


class TestGreaterThanRaw(RawComparison, TestGreaterThan):
    kernels = ["greater_than_raw"]


class TestGreaterEqualRaw(RawComparison, TestGreaterEqual):
    kernels = ["greater_equal_raw"]


class Agreement(OpTest):
    """Two tensors of one shape that agree everywhere, or everywhere but in one element."""

    axes = "*"

    def samples(self, make):
        for shape in (USUAL, LARGE, ALIGNED, ()):
            x = make(*shape)
            yield Sample(x, x.copy())
            for position in (0, -1)[: 1 + x.ndim]:
                y = x.copy()
                y.flat[position] = y.flat[position] == 0
                yield Sample(x, y)
        yield Sample(make(2, 0), make(2, 0)).named("empty")
        yield Sample(make.extremes(), make.extremes()).named("extremes")


class TestEqualAll(Agreement):
    api = paddle.equal_all
    kernels = ["equal_all"]

    def reference(self, x, y):
        return np.array(np.array_equal(x, y))

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make.array(np.ones((2, 3))), make.array(np.ones((3, 2)))).named("two shapes")
        if make.is_integer:
            yield Sample(make.array([make.limits.max]), make.array([make.limits.max - 1]))


class Closeness(Agreement):
    """|x - y| <= atol + rtol |y|"""

    def samples(self, make):
        yield from super().samples(make)
        x, y = make.array([4, 8, 1]), make.array([8, 8, 0])
        for pair in ((x, y), (y, x)):
            for rtol, atol in ((0.625, 0.0), (0.0, 4.5), (0.375, 1.5)):
                yield Sample(*pair, rtol=rtol, atol=atol)
        for equal_nan in (False, True):
            yield Sample(make.extremes(1), make.extremes(1), equal_nan=equal_nan).named("extremes")
        if make.is_float:
            yield Sample(make.array([np.inf, 1]), make.array([-np.inf, np.inf])).named("infinite")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make(2, 4))


@eager_only("bfloat16")
class TestIsClose(Closeness):
    api, reference = paddle.isclose, np.isclose
    kernels = ["isclose"]


@eager_only("bfloat16")
class TestAllClose(Closeness):
    api, reference = paddle.allclose, np.allclose
    kernels = ["allclose"]


class TestComparisonWithNumbers(OpTest):
    kernels = ["equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"]
    dtypes = ["float32", "int64"]

    def api(self, x, number):
        return [getattr(operator, name)(x, number) for name in ("eq", "ne", "lt", "le", "gt", "ge")]

    reference = api  # Python's operators, on NumPy arrays

    def samples(self, make):
        for number in (1, -2, 1.0, 0.5):
            steps = make(*USUAL, low=-4, high=4, dtype="int32")
            yield Sample(make.array(steps / 2 if make.is_float else steps), number)


def truths(make, *shape):
    """Half of them zero; of the others, some would become zero in a narrower type."""
    values = np.where(make(*shape, dtype="bool"), make(*shape), make.rng.choice(hard_truths(make), shape))
    return make.array(np.where(make(*shape, dtype="bool"), values, np.zeros((), make.dtype)))


def hard_truths(make):
    if is_complex(make):
        return make.array([1j, 1j * float(make.limits.tiny), -0.0])
    if make.is_float:
        return make.array([np.nan, -np.inf, -0.0, float(make.limits.tiny)])
    return (
        make.array([make.limits.min, (make.limits.max + 1) // 2]) if make.is_integer else make.array([True])
    )


def bits(make, *shape):
    return make(*shape, low=make.limits.min, high=make.limits.max) if make.is_integer else make(*shape)


class Logical(Binary):
    def operands(self, make, x_shape, y_shape):
        return truths(make, *x_shape), truths(make, *y_shape)


class TestLogicalAnd(Logical):
    api, reference = paddle.logical_and, np.logical_and
    kernels = ["logical_and"]


class TestLogicalOr(Logical):
    api, reference = paddle.logical_or, np.logical_or
    kernels = ["logical_or"]


class TestLogicalXor(Logical):
    api, reference = paddle.logical_xor, np.logical_xor
    kernels = ["logical_xor"]


class Bitwise(Binary):
    def operands(self, make, x_shape, y_shape):
        return bits(make, *x_shape), bits(make, *y_shape)


class TestBitwiseAnd(Bitwise):
    api, inplace_api, reference = paddle.bitwise_and, paddle.bitwise_and_, np.bitwise_and
    kernels = ["bitwise_and"]


class TestBitwiseOr(Bitwise):
    api, inplace_api, reference = paddle.bitwise_or, paddle.bitwise_or_, np.bitwise_or
    kernels = ["bitwise_or"]


class TestBitwiseXor(Bitwise):
    api, inplace_api, reference = paddle.bitwise_xor, paddle.bitwise_xor_, np.bitwise_xor
    kernels = ["bitwise_xor"]


class Shift(Binary):
    """A logical shift to the right brings in zeros, whatever the sign."""

    def operands(self, make, x_shape, y_shape):
        return bits(make, *x_shape), make(*y_shape, low=0, high=make.limits.bits - 1)

    def edge_samples(self, make):
        yield Sample(*self.operands(make, USUAL, USUAL), is_arithmetic=False).named("logical")
        yield Sample(make.extremes()[:, None], make.array([0, 1, make.limits.bits - 1])).named("extremes")


class TestBitwiseLeftShift(Shift):
    api, inplace_api = paddle.bitwise_left_shift, paddle.bitwise_left_shift_
    kernels = ["bitwise_left_shift"]

    def reference(self, x, y, is_arithmetic=True):
        return x << y


class TestBitwiseRightShift(Shift):
    api, inplace_api = paddle.bitwise_right_shift, paddle.bitwise_right_shift_
    kernels = ["bitwise_right_shift"]

    def reference(self, x, y, is_arithmetic=True):
        unsigned = f"u{x.itemsize}"
        return x >> y if is_arithmetic else (x.astype(unsigned) >> y.astype(unsigned)).astype(x.dtype)


class Negation(OpTest):
    axes = "*"

    def samples(self, make):
        for shape in (USUAL, LARGE, ALIGNED, (), (2, 0, 3)):
            yield Sample(self.values(make, *shape))
        yield Sample(make.extremes()).named("extremes")

    def random_sample(self, make):
        return Sample(self.values(make, *make.shape(0, 6)))


class TestLogicalNot(Negation):
    api, reference = paddle.logical_not, np.logical_not
    kernels = ["logical_not"]
    values = staticmethod(truths)


class TestLogicalAndInPlace(TestLogicalAnd):
    inplace_api, dtypes = paddle.logical_and_, ["bool"]


class TestLogicalOrInPlace(TestLogicalOr):
    inplace_api, dtypes = paddle.logical_or_, ["bool"]


class TestLogicalXorInPlace(TestLogicalXor):
    inplace_api, dtypes = paddle.logical_xor_, ["bool"]


class TestLogicalNotInPlace(TestLogicalNot):
    inplace_api, dtypes = paddle.logical_not_, ["bool"]


class TestBitwiseNot(Negation):
    api, inplace_api, reference = paddle.bitwise_not, paddle.bitwise_not_, np.invert
    kernels = ["bitwise_not"]
    values = staticmethod(bits)


@eager_only(gradients=["bool"])
class TestWhere(OpTest):
    api, reference = paddle.where, np.where
    kernels = ["where", "where_grad"]
    shares_operands = True
    differentiable = [1, 2]
    axes = "*"

    def reference_grad(self, upstream, condition, x, y):
        return [None, sum_to(upstream * condition, x.shape), sum_to(upstream * ~condition, y.shape)]

    def samples(self, make):
        for shape in (USUAL, LARGE, ALIGNED, (), (2, 0, 3)):
            yield Sample(make(*shape, dtype="bool"), make(*shape), make(*shape)).exactly()
        # A program broadcasts by adding zeros, so these also pass through arithmetic.
        yield Sample(make(3, 1, dtype="bool"), make(*USUAL), make(17)).named("broadcast")
        yield Sample(make(2, 3, 5, dtype="bool"), make(3, 1), make(2, 1, 5)).named("broadcast")
        # Selecting by multiplication would let the other side's NaN through.
        values = np.repeat(make.extremes(), 2)
        sample = Sample(np.arange(values.size) % 2 == 0, values, values[::-1].copy())
        yield sample.exactly(signed_zeros=True).on_kink().named("extremes")

    def random_sample(self, make):
        shape = make.shape(0, 6)
        return Sample(make(*shape, dtype="bool"), make(*shape), make(*shape))

    def invalid_samples(self, make):
        yield Sample(make(2, 3, dtype="bool"), make(2, 3), make(2, 4))
