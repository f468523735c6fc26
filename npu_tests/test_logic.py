"""Comparisons, logical and bitwise operators, and selection by a condition."""

import operator

import numpy as np

from npu_tests.families.elementwise import (
    ALIGNED,
    FLOATS,
    INTEGERS,
    LARGE,
    NARROW,
    USUAL,
    Binary,
    sum_to,
)
from op_test_base import OpTest, Sample

import paddle

TRUTHS = ["bool", "float32", "float16", "float64", *INTEGERS]
BITS = ["int32", "bool", "uint8", "int8", "int16", "int64"]


class Comparison(Binary):
    dtypes = [*NARROW, "int64"]

    def operands(self, make, x_shape, y_shape):
        """Few values, so that many pairs are equal."""
        return [make.array(make(*shape, low=-2, high=2, dtype="int32")) for shape in (x_shape, y_shape)]

    def edge_samples(self, make):
        values = make.extremes()
        if make.is_float:
            values = values[values != make.limits.smallest_subnormal]  # "tiny" has it
            close = make.array([1, 1 + float(make.limits.eps), 1 - float(make.limits.eps)])
            tiny = make.array([0, float(make.limits.smallest_subnormal), 1e-9, -1e-9])
            yield Sample(tiny[:, None], tiny).named("tiny")
        else:
            close = make.array([make.limits.max, make.limits.max - 1, 2**24, 2**24 + 1])
        yield Sample(values[:, None], values).named("extremes")
        yield Sample(close[:, None], close).named("neighbours")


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
    if make.is_float:
        return make.array([np.nan, -np.inf, -0.0, float(make.limits.tiny)])
    return make.array([make.limits.min, 256]) if make.is_integer else make.array([True])


def bits(make, *shape):
    return make(*shape, low=make.limits.min, high=make.limits.max) if make.is_integer else make(*shape)


class Logical(Binary):
    dtypes = TRUTHS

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
    dtypes = ["bool", "float32"]


class Bitwise(Binary):
    dtypes = BITS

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


class Negation(OpTest):
    def samples(self, make):
        for shape in (USUAL, LARGE, ALIGNED, (), (2, 0, 3)):
            yield Sample(self.values(make, *shape))
        yield Sample(make.extremes()).named("extremes")

    def random_sample(self, make):
        return Sample(self.values(make, *make.shape(0, 6)))


class TestLogicalNot(Negation):
    api, reference = paddle.logical_not, np.logical_not
    kernels = ["logical_not"]
    dtypes = TRUTHS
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
    dtypes = BITS
    values = staticmethod(bits)


class TestWhere(OpTest):
    api, reference = paddle.where, np.where
    kernels = ["where", "where_grad"]
    dtypes = grad_dtypes = [*FLOATS, *INTEGERS]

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
