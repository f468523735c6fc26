"""Kernels of second- and third-order gradients, reached by differentiating a gradient again.

The tests of an operator check its second order where dygraph runs such a kernel. These are the rest.
"""

import numpy as np

from npu_tests.families.elementwise import ALIGNED, LARGE, USUAL, sum_to
from npu_tests.families.gradient import gradients
from npu_tests.families.kinds import REAL, WHOLE, is_complex
from op_test_base import OpTest, Sample, Tolerance
from op_test_base.dtypes import HALVES

import paddle
import paddle.nn.functional as F

ONLY_COMPLEX = {"all": REAL}


class Nested(OpTest):
    """A sample has the operands, then a list of upstream gradients for each order.

    Each order differentiates the results of the last by the operands and by all upstream gradients so far.
    """

    modes = ["static"]  # dygraph composes most of these of other kernels
    shapes = ()  # of the operands and the result
    is_linear = False  # then a gradient depends on its upstream alone
    domain = (-1, 1)

    def api(self, operands, *levels):
        for tensor in (*operands, *(tensor for level in levels for tensor in level)):
            tensor.stop_gradient = False
        sources, results = operands, [type(self).function(*operands)]
        for upstreams in levels:
            results = gradients(results, sources, upstreams, create_graph=True)
            sources = upstreams if self.is_linear else sources + upstreams
        return results

    def reference(self, operands, *levels):
        rule = self.second if len(levels) == 2 else self.third
        return rule(*operands, *(array for level in levels for array in level))

    def sample(self, make, shapes, real=True):
        def draw(shape, low=None, high=None):
            values = make(*shape, low=low, high=high)
            return make.array(values.real) if real and is_complex(make) else values

        *operands, result = shapes
        levels = [[result], operands, [result] if self.is_linear else shapes]
        order = 3 if "triple" in self.kernels[0] else 2
        domain = self.domain if not make.is_integer else (-3, 3)
        upstreams = [[draw(shape) for shape in level] for level in levels[:order]]
        return Sample([draw(shape, *domain) for shape in operands], *upstreams)

    def samples(self, make):
        for shapes in self.shapes:
            yield self.sample(make, shapes).named("" if any(shapes) else "0-D")
        if is_complex(make):
            yield self.sample(make, self.shapes[0], real=False).named("off the real axis")
        if make.is_float:
            sample = self.sample(make, self.shapes[0])
            sample.args[-1][-1].flat[:2] = np.nan, np.inf
            yield sample.named("overflowed")


class OfOne(Nested):
    """A subclass gives `derivatives(x)`: the first, the second and, if needed, the third."""

    shapes = [(shape, shape) for shape in (USUAL, LARGE, ALIGNED, (), (2, 0))]
    axes = "*"

    def second(self, x, u, v):
        slope, bend, *_ = self.derivatives(x)
        return np.conj(bend * v) * u, slope * v

    def third(self, x, u, v, w_x, w_u):
        slope, bend, twist = self.derivatives(x)
        of_x = np.conj(w_x * twist * v) * u + w_u * np.conj(bend * v)
        return of_x, w_x * bend * v, np.conj(w_x * bend) * u + w_u * np.conj(slope)


class Sin(OfOne):
    function = paddle.sin
    except_dtypes = {"all": WHOLE}

    def derivatives(self, x):
        return np.cos(x), -np.sin(x), -np.cos(x)


class Cos(Sin):
    function = paddle.cos

    def derivatives(self, x):
        return -np.sin(x), -np.cos(x), np.sin(x)


class Tanh(OfOne):
    function = paddle.tanh

    def derivatives(self, x):
        y = np.tanh(x)
        return 1 - y * y, -2 * y * (1 - y * y), (6 * y * y - 2) * (1 - y * y)


class Sigmoid(OfOne):
    function = F.sigmoid
    domain = (-3, 1)

    def derivatives(self, x):
        y = 1 / (1 + np.exp(-x))
        return y * (1 - y), y * (1 - y) * (1 - 2 * y), y * (1 - y) * (1 - 6 * y * (1 - y))


class Pow(OfOne):
    def function(x):
        return paddle.pow(x, 4)

    def derivatives(self, x):
        return 4 * x**3, 12 * x**2, 24 * x


class TestSinDoubleGrad(Sin):
    kernels, except_dtypes = ["sin_double_grad"], ONLY_COMPLEX


class TestSinTripleGrad(Sin):
    kernels = ["sin_triple_grad"]


class TestCosDoubleGrad(Cos):
    kernels, except_dtypes = ["cos_double_grad"], ONLY_COMPLEX


class TestCosTripleGrad(Cos):
    kernels = ["cos_triple_grad"]


class TestTanhDoubleGrad(Tanh):
    kernels, except_dtypes = ["tanh_double_grad"], ONLY_COMPLEX


class TestTanhTripleGrad(Tanh):
    kernels = ["tanh_triple_grad"]


class TestSigmoidDoubleGrad(Sigmoid):
    kernels, except_dtypes = ["sigmoid_double_grad"], ONLY_COMPLEX


class TestSigmoidTripleGrad(Sigmoid):
    tolerance = Tolerance(
        reason="three backward passes each round their results, and 1 - 6 y (1 - y) cancels",
        units=16,
        floor=0.125,
        dtypes=HALVES,
    )
    kernels = ["sigmoid_triple_grad"]


class TestPowDoubleGrad(Pow):
    kernels = ["pow_double_grad"]


class TestPowTripleGrad(Pow):
    kernels = ["pow_triple_grad"]


class TestSoftplusDoubleGrad(Sigmoid):
    function, kernels, except_dtypes = F.softplus, ["softplus_double_grad"], ONLY_COMPLEX

    def derivatives(self, x):
        return 1 / (1 + np.exp(-x)), *super().derivatives(x)


class TestSquareDoubleGrad(OfOne):
    function, kernels, except_dtypes = paddle.square, ["square_double_grad"], ONLY_COMPLEX

    def derivatives(self, x):
        return 2 * x, 2


class TestLogDoubleGrad(OfOne):
    function, kernels = paddle.log, ["log_double_grad"]
    domain = (0.25, 4)

    def derivatives(self, x):
        return 1 / x, -1 / (x * x)


class TestReshapeDoubleGrad(Nested):
    kernels, is_linear = ["reshape_double_grad"], True
    shapes = [(shape, (int(np.prod(shape)),)) for shape in (USUAL, LARGE, ALIGNED, (), (2, 0))]
    axes = "A. A A. A=1"

    def function(x):
        return paddle.reshape(x, [int(np.prod(x.shape))])

    def second(self, x, u, v):
        return v.ravel()


class OfTwo(Nested):
    shapes = [
        (USUAL, USUAL, USUAL),
        (USUAL, (17,), USUAL),
        ((2, 3, 1, 1, 2), (3, 4, 5, 2), (2, 3, 4, 5, 2)),
        (LARGE, LARGE, LARGE),
        (ALIGNED, ALIGNED, ALIGNED),
        ((), (), ()),
        ((2, 0), (2, 0), (2, 0)),
    ]
    axes = "*"


class TestSubtractDoubleGrad(OfTwo):
    function, kernels, is_linear = paddle.subtract, ["subtract_double_grad"], True

    def second(self, x, y, u, v_x, v_y):
        return v_x - v_y


class TestAddTripleGrad(OfTwo):
    function, kernels, is_linear = paddle.add, ["add_triple_grad"], True

    def third(self, x, y, u, v_x, v_y, w):
        return sum_to(w, x.shape).astype(x.dtype), sum_to(w, y.shape).astype(y.dtype)


class TestDivideDoubleGrad(OfTwo):
    function, kernels, except_dtypes = paddle.divide, ["divide_double_grad"], ONLY_COMPLEX
    domain = (0.5, 2)

    def second(self, x, y, u, v_x, v_y):
        of_x, of_y = u * np.conj(-v_y / y**2), u * np.conj(2 * x * v_y / y**3 - v_x / y**2)
        return sum_to(of_x, x.shape), sum_to(of_y, y.shape), v_x / y - v_y * x / y**2


class Bilinear(OfTwo):
    """A subclass gives `product(x, y)` and its two gradients, `left(upstream, y)` and `right(x,
    upstream)`.
    """

    def second(self, x, y, u, v_x, v_y):
        of_u = self.product(v_x, y) + self.product(x, v_y)
        return self.fitted((x, y, u), (self.left(u, v_y), self.right(v_x, u), of_u))

    def third(self, x, y, u, v_x, v_y, w_x, w_y, w_u):
        of_u = self.product(w_x, v_y) + self.product(v_x, w_y)
        of_v = self.left(u, w_y) + self.left(w_u, y), self.right(w_x, u) + self.right(x, w_u)
        return self.fitted((x, y, u, x, y), (self.left(w_u, v_y), self.right(v_x, w_u), of_u, *of_v))

    def fitted(self, sources, results):
        return [sum_to(result, source.shape).astype(source.dtype) for source, result in zip(sources, results)]


class Multiply(Bilinear):
    function, product = paddle.multiply, np.multiply

    def left(self, upstream, y):
        return upstream * y.conj()

    def right(self, x, upstream):
        return x.conj() * upstream


class Matmul(Bilinear):
    function, product = paddle.matmul, np.matmul
    shapes = [
        ((5, 17), (17, 9), (5, 9)),
        ((33, 32), (32, 35), (33, 35)),
        ((16, 16), (16, 16), (16, 16)),
        ((2, 1, 2, 4, 5), (1, 3, 2, 5, 2), (2, 3, 2, 4, 2)),
    ]

    def left(self, upstream, y):
        return upstream @ y.conj().swapaxes(-1, -2)

    def right(self, x, upstream):
        return x.conj().swapaxes(-1, -2) @ upstream

    def real_size_samples(self, make):
        for rows, inner, columns in make.lengths("rows inner columns"):
            yield self.sample(make, ((rows, inner), (inner, columns), (rows, columns)))


class TestMultiplyDoubleGrad(Multiply):
    kernels = ["multiply_double_grad"]


class TestMultiplyTripleGrad(Multiply):
    kernels = ["multiply_triple_grad"]
    # With broadcasting, Paddle's own kernel writes past the end of its results.
    shapes = [shapes for shapes in OfTwo.shapes if shapes[0] == shapes[1]]


class TestMatmulDoubleGrad(Matmul):
    kernels, except_dtypes = ["matmul_double_grad"], ONLY_COMPLEX


class TestMatmulTripleGrad(Matmul):
    kernels = ["matmul_triple_grad"]
