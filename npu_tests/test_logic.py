"""Comparisons, logical and bitwise operators, and selection by a condition."""

import operator

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.elementwise import USUAL, AtAxis, Binary, expanded_from, sum_to
from npu_tests.families.kinds import is_complex, whole
from op_test_base import OpTest, Sample, legacy_op, value_classes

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
    def api(self, x, y, axis):
        return legacy_op(self.kernels[0].removesuffix("_raw"), ["X", "Y"], ["Out"])(x, y, axis=axis)

    def placement(self, make):
        """Paddle infers the result's shape without the axis, so the operands also match at their ends."""
        shape, part, axis = super().placement(make)
        if part == shape[len(shape) - len(part) :]:
            return shape, part, axis
        part = tuple(min(size, 33) for size in shape[-1:]) * len(part)
        shape = [*shape[:axis], *part, *shape[axis + len(part) :]]
        return (*shape[: -len(part)], *part), part, axis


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

    def random_sample(self, make):
        x = make.values("x", make.dims(), value_classes.FINITE)
        y, position = (
            x.copy(),
            make.choice({"none": None, "first": 0, "last": -1, "inner": x.size // 2}, "differs"),
        )
        if position is not None and x.size:
            y.flat[position] = y.flat[position] == 0
        return Sample(x, y)

    def samples(self, make):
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

    def random_sample(self, make):
        """No difference is within rounding of its bound."""
        shape = make.dims()
        rtol, atol = make.choice([0.0, 0.25, 2.0], "rtol"), make.choice([0.125, 0.0, 4.125], "atol")
        y = make.array(whole(make, *shape, low=-4, high=4) * 4)
        gaps = make(*shape, low=0, high=3, dtype="int32") * (
            make.rng.random(shape) < 2 / max(2, y.size) ** 0.5
        )
        x = make.array(y + gaps * (1.3125 if make.is_float else 0 if rtol and not atol else 5))
        if make.is_float and x.size and make.kind("x", ["ordinary", "nan"]) == "nan":
            x.flat[-1] = y.flat[-1] = np.nan
        return Sample(x, make.array(y), rtol=rtol, atol=atol, equal_nan=make.flag("equal_nan"))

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
        yield Sample(make.extremes()[:, None], make.array([0, 1, make.limits.bits - 1])).named("extremes")

    def random_sample(self, make):
        sample = super().random_sample(make)
        sample.kwargs["is_arithmetic"] = make.flag("arithmetic", True)
        # Paddle shifts every bit out, where hardware tends to wrap the count.
        if make.flag("counts out of range"):
            counts, width = sample.args[1], make.limits.bits
            counts[...] = make(*counts.shape, low=max(-width, make.limits.min), high=3 * width)
        return sample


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
    def random_sample(self, make):
        return Sample(self.values(make, *make.dims()))

    def samples(self, make):
        yield Sample(make.extremes()).named("extremes")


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

    def reference_grad(self, upstream, condition, x, y):
        return [None, sum_to(upstream * condition, x.shape), sum_to(upstream * ~condition, y.shape)]

    def random_sample(self, make):
        shape = make.dims()
        if which := make.choice(["", "condition", "x", "y"], "expanded"):
            shapes = [
                expanded_from(make, shape) if name == which else shape for name in ("condition", "x", "y")
            ]
        else:
            shapes = [shape] * 3
        share = make.choice([0.5, 0, 1, 0.02], "share of x")
        # A program broadcasts by adding zeros, so such samples also pass through arithmetic.
        x, y = (
            make.values(*each, value_classes.FINITE if which else value_classes.ANY)
            for each in zip("xy", shapes[1:])
        )
        sample = Sample(np.asarray(make.rng.random(shapes[0]) < share), x, y)
        return sample if which else sample.exactly()

    def samples(self, make):
        # Selecting by multiplication would let the other side's NaN through.
        hard = np.repeat(make.extremes(), 2)
        sample = Sample(np.arange(hard.size) % 2 == 0, hard, hard[::-1].copy())
        yield sample.exactly(signed_zeros=True).on_kink().named("extremes")

    def invalid_samples(self, make):
        yield Sample(make(2, 3, dtype="bool"), make(2, 3), make(2, 4))
