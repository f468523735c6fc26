"""Reductions over more than 2^31 elements. The element that decides the answer lies past that index."""

import numpy as np

from npu_tests.families.large import LargeTest
from npu_tests.families.tall import KINDS, Tall

import paddle

WIDTH = 67


def with_extremes(make):
    """The least element is in the first row past the edge, the greatest in the last row."""
    rows = make(KINDS, WIDTH, low=3, high=7)
    rows[2, 5], rows[3, -2] = 1, 9
    return rows


def marked_only(make):
    """Zero but for the marked rows, so that a sum is the same in any order and accumulator."""
    rows = make(KINDS, WIDTH, low=1, high=4)
    rows[0] = 0
    return rows


class TestLargeAll(LargeTest):
    kernels = ["all"]
    narrowest = ["bool"]

    def inputs(self, make):
        rows = np.ones((KINDS, WIDTH), bool)
        rows[3, -2] = False
        return [Tall(rows)]

    def call(self, x):
        return [paddle.all(x), paddle.all(x, axis=1)]

    def expect(self, x):
        return [x.all(), Tall(x.all(axis=1))]


class TestLargeAny(LargeTest):
    kernels = ["any"]
    narrowest = ["bool"]

    def inputs(self, make):
        rows = np.zeros((KINDS, WIDTH), bool)
        rows[2, 0] = True
        return [Tall(rows)]

    def call(self, x):
        return [paddle.any(x), paddle.any(x, axis=1)]

    def expect(self, x):
        return [x.any(), Tall(x.any(axis=1))]


class TestLargeConstraint(LargeTest):
    kernels = ["greater_than", "all"]
    narrowest = ["bool"]

    def inputs(self, make):
        rows = np.ones((KINDS, WIDTH), bool)
        rows[3, -2] = False
        return [Tall(rows), np.array(False)]

    def call(self, x, bound):
        holds = paddle.greater_than(x, bound)
        return [holds, paddle.all(holds)]

    def expect(self, x, bound):
        return [Tall(x > bound), (x > bound).all()]


class Extreme(LargeTest):
    exact = True

    def inputs(self, make):
        return [Tall(with_extremes(make))]


class TestLargeAmin(Extreme):
    kernels = ["amin"]
    call, expect = staticmethod(paddle.amin), staticmethod(np.min)


class TestLargeAmax(Extreme):
    kernels = ["amax"]
    call, expect = staticmethod(paddle.amax), staticmethod(np.max)


class ExtremeOfRows(LargeTest):
    """The rows are short: Paddle's CPU gradient takes the square of their length."""

    exact = True

    def inputs(self, make):
        return [Tall(make.distinct(KINDS, 5))]

    def call(self, x):
        return getattr(paddle, self.kernels[0])(x, axis=1, keepdim=True)

    def expect(self, x):
        return Tall(getattr(np, self.kernels[0])(x, axis=1, keepdims=True))


class TestLargeAminOfRows(ExtremeOfRows):
    kernels = ["amin", "amin_grad"]


class TestLargeAmaxOfRows(ExtremeOfRows):
    kernels = ["amax", "amax_grad"]


class ExtremeIndex(LargeTest):
    narrowest = ["uint8", "int8", "int16", "float16", "bfloat16", "int32", "float32"]

    def index(self, among_rows):
        kind, column = divmod(among_rows, WIDTH)
        return self.layout.marks[kind - 1] * WIDTH + column


class TestLargeArgmin(ExtremeIndex):
    kernels = ["argmin"]

    def inputs(self, make):
        return [Tall(with_extremes(make), flat=True)]

    def call(self, x):
        return paddle.argmin(x, axis=0)

    def expect(self, x):
        return self.index(x.argmin())


class TestLargeArgmax(ExtremeIndex):
    kernels = ["argmax"]

    def inputs(self, make):
        return [Tall(with_extremes(make))]

    def call(self, x):
        return paddle.argmax(x)

    def expect(self, x):
        return self.index(x.argmax())


class TestLargeMean(LargeTest):
    kernels = ["mean", "mean_grad"]
    narrowest = ["bfloat16", "float32"]  # 2^-31 is zero in float16
    call = staticmethod(paddle.mean)

    def inputs(self, make):
        return [Tall(marked_only(make))]

    def expect(self, x):
        return self.layout.counts @ x.mean(axis=1) / self.layout.height


class TestLargeWeightedAverage(LargeTest):
    """The average of each row under weights that add up to one."""

    kernels = ["multiply", "sum", "multiply_grad", "sum_grad"]
    workspace = {"output": 1, "grad": 1}

    def inputs(self, make):
        weights = make.rng.uniform(1, 2, WIDTH)
        return [
            Tall(make(KINDS, WIDTH, low=1, high=2) * make.array([[1], [2], [4], [8]])),
            make.array(weights / weights.sum()),
        ]

    def call(self, x, weights):
        return paddle.sum(x * weights, axis=1)

    def expect(self, x, weights):
        return Tall(x @ weights)
