"""Matrix products and the inverse."""

import numpy as np

from npu_tests.families.reduction import swamped, with_nan
from op_test_base import OpTest, Sample
from op_test_base.dtypes import FLOATS

import paddle
import paddle.nn.functional as F


def transposed(matrix, flag=True):
    return matrix.swapaxes(-1, -2) if flag and matrix.ndim > 1 else matrix


def summed_to(gradient, shape):
    """Undo broadcasting."""
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def product_samples(make, *batch):
    """Pairs of matrices that try a product's arithmetic."""
    yield Sample(swamped(make, *batch, 1, 4099), make.array(np.ones((*batch, 4099, 1)))).named("long")
    if make.is_float:
        x = with_nan(make(3, 5)).reshape(*batch, 3, 5)
        yield Sample(x, make(*batch, 5, 2)).named("nan").on_kink()
        x, y = make.array([[np.inf, 1], [2, 3]]), make.array([[1, 0, -1], [1, 1, 1]])
        yield Sample(x.reshape(*batch, 2, 2), y.reshape(*batch, 2, 3)).named("infinite").on_kink()


class Product(OpTest):
    def reference(self, x, y, transpose_x=False, transpose_y=False):
        return transposed(x, transpose_x) @ transposed(y, transpose_y)

    def reference_grad(self, upstream, x, y, transpose_x=False, transpose_y=False):
        left = x[None] if x.ndim == 1 else transposed(x, transpose_x)
        right = y[:, None] if y.ndim == 1 else transposed(y, transpose_y)
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        upstream = upstream.reshape(*batch, left.shape[-2], right.shape[-1])
        of_left = summed_to(upstream @ transposed(right).conj(), left.shape)
        of_right = summed_to(transposed(left).conj() @ upstream, right.shape)
        return (
            transposed(of_left, transpose_x).reshape(x.shape),
            transposed(of_right, transpose_y).reshape(y.shape),
        )


class TestMatmul(Product):
    api = paddle.matmul
    kernels = ["matmul", "matmul_grad"]
    dtypes = [*FLOATS, "complex64"]

    def samples(self, make):
        yield Sample(make(5, 17), make(17, 9))
        for transpose_x, transpose_y in [(True, False), (False, True), (True, True)]:
            yield Sample(make(2, 7, 7), make(2, 7, 7), transpose_x, transpose_y)
        yield Sample(make(16, 32), make(32, 16))
        yield Sample(make(33, 35), make(37, 35), transpose_y=True)
        yield Sample(make(2, 1, 3, 4, 5), make(1, 3, 1, 5, 2))
        yield Sample(make(2, 3, 4, 5), make(3, 5, 2)).named("batches of two ranks")
        yield Sample(make(3, 5, 4), make(5, 2), transpose_x=True)
        yield Sample(make(4, 5), make(2, 3, 5, 2))
        yield Sample(make(17), make(17))
        yield Sample(make(5), make(2, 3, 5), transpose_y=True)
        yield Sample(make(2, 3, 5), make(5))
        # With an empty operand, Paddle's matmul_grad raises unless both gradients are asked for.
        yield Sample(make(0, 3), make(3, 2)).named("empty result").together()
        yield Sample(make(2, 0), make(0, 3)).named("empty axis").together()
        yield from product_samples(make)

    def random_sample(self, make):
        rows, inner, columns = make.rng.integers(1, 20, 3)
        batch = make.shape(0, 2, elements=8)
        flags = [make.choice([False, True]) for _ in range(2)]
        x = make(*(make.choice([size, 1]) for size in batch), *(rows, inner)[:: -1 if flags[0] else 1])
        y = make(*make.choice([batch, ()]), *(inner, columns)[:: -1 if flags[1] else 1])
        return Sample(x, y, *flags)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make(4, 2)).raises(ValueError)
        yield Sample(make(2, 2, 3), make(3, 3, 2)).raises(ValueError)


class TestMatmulSecondOrder(Product):
    api = paddle.matmul
    kernels = ["matmul", "matmul_double_grad"]
    dtypes = ["float32"]
    modes = ["static"]  # dygraph composes it of other kernels, as in TestLinearSecondOrder

    def samples(self, make):
        yield Sample(make(5, 17), make(17, 9))
        yield Sample(make(2, 5, 3), make(2, 4, 5), True, True)
        yield Sample(make(2, 1, 4, 5), make(1, 3, 5, 2))


class TestMatmulWithItsTranspose(OpTest):
    """Both operands are one tensor, whose two gradients add up."""

    kernels = ["matmul", "matmul_grad"]
    dtypes = ["float16", "float32"]

    def api(self, x, inner):
        return paddle.matmul(x, x, transpose_x=inner, transpose_y=not inner)

    def reference(self, x, inner):
        return transposed(x, inner) @ transposed(x, not inner)

    def samples(self, make):
        yield Sample(make(2, 5, 17), inner=False)
        yield Sample(make(2, 5, 17), inner=True)
        one_changed = np.ones((2, 3, 33))
        one_changed[-1, -1, -1] = 3
        yield Sample(make.array(one_changed), inner=False)


class TestLinear(OpTest):
    api = F.linear
    kernels = ["matmul", "matmul_grad"]
    dtypes = ["float32"]

    def reference(self, x, weight, bias=0):
        return x @ weight + bias

    def samples(self, make):
        yield Sample(make(5, 17), make(17, 9), make(9))
        yield Sample(make(2, 3, 17), make(17, 9), make(9))
        yield Sample(make(5, 17), make(17, 9))


class TestLinearSecondOrder(OpTest):
    """Squared, so that the second derivative depends on the bias too."""

    kernels = ["matmul", "matmul_grad"]
    dtypes = ["float32"]
    second_order = True

    def api(self, x, weight, bias):
        out = F.linear(x, weight, bias)
        return out * out

    def reference(self, x, weight, bias):
        return (x @ weight + bias) ** 2

    def samples(self, make):
        yield Sample(make(5, 17), make(17, 9), make(9))
        yield Sample(make(2, 3, 7), make(7, 4), make(4)).named("batch")


class TestBmm(Product):
    api = paddle.bmm
    kernels = ["bmm", "bmm_grad"]
    dtypes = ["float16", "float32", "float64"]

    def samples(self, make):
        yield Sample(make(3, 5, 17), make(3, 17, 9))
        yield Sample(make(2, 7, 7), make(2, 7, 7))
        yield Sample(make(2, 16, 32), make(2, 32, 16))
        yield Sample(make(1, 33, 35), make(1, 35, 37))
        yield Sample(make(17, 1, 1), make(17, 1, 3))
        yield Sample(make(0, 2, 3), make(0, 3, 4)).named("empty result")
        yield from product_samples(make, 1)

    def random_sample(self, make):
        batch, rows, inner, columns = make.rng.integers(1, 12, 4)
        return Sample(make(batch, rows, inner), make(batch, inner, columns))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make(3, 2)).raises(ValueError)
        yield Sample(make(2, 2, 3), make(2, 4, 2)).raises(ValueError)
        yield Sample(make(2, 2, 3), make(3, 3, 2)).raises(ValueError)


class TestAddmm(OpTest):
    api = paddle.addmm
    kernels = ["addmm", "addmm_grad"]
    modes = ["dygraph", "static"]  # paddle.addmm refuses a size of -1
    dtypes = ["float16", "float32"]

    def reference(self, start, x, y, beta=1.0, alpha=1.0):
        return beta * start + alpha * (x @ y)

    def samples(self, make):
        # Paddle's addmm_grad crashes unless it is asked for the gradient of the first operand too.
        return (sample.together() for sample in self.products(make))

    def products(self, make):
        yield Sample(make(5, 9), make(5, 17), make(17, 9), beta=0.375, alpha=-1.5)
        for shape in [(5, 9), (1, 9), (5, 1), (9,)]:
            yield Sample(make(*shape), make(5, 17), make(17, 9))
        yield Sample(make(33, 37), make(33, 32), make(32, 37), alpha=0.25)
        yield Sample(make(3, 2), with_nan(make(3, 5)), make(5, 2)).named("nan")

    def invalid_samples(self, make):
        yield Sample(make(2, 2), make(2, 3), make(4, 2)).raises(ValueError)


class TestEinsum(OpTest):
    api = paddle.einsum
    kernels = ["einsum", "einsum_grad"]
    dtypes = ["float16", "float32", "float64"]

    def reference(self, equation, *operands):
        return np.einsum(equation, *operands)

    def samples(self, make):
        yield Sample("bij,bjk->bik", make(3, 5, 17), make(3, 17, 9))
        for equation in ("ij,jk->ki", "ij,ij->i"):
            yield Sample(equation, make(7, 7), make(7, 7))
        yield Sample("ij,kj", make(33, 32), make(37, 32))
        yield Sample("i,j->ij", make(16), make(32))
        yield Sample("bhqd,bhkd->bhqk", make(2, 3, 4, 5), make(2, 3, 2, 5))
        yield Sample("...ij,...jk->...ik", make(2, 1, 3, 4, 5), make(3, 1, 5, 2)).named("broadcast")
        yield Sample("ijk->kj", make(3, 5, 17))
        yield Sample("ii->i", make(5, 5))
        yield Sample("iij->ji", make(5, 5, 3)).named("diagonal of a batch")
        yield Sample("ij,jk,kl->il", make(3, 5), make(5, 4), make(4, 2))
        yield Sample("i,i->", swamped(make, 4099), make.array(np.ones(4099))).named("long")
        yield Sample("i,j->ij", make.array([np.inf, 2]), make.array([-1, 0, 3])).named("infinite")
        yield Sample(",i->i", make(), make(5)).named("0-D")
        yield Sample("ij,jk->ik", make(0, 3), make(3, 2)).named("empty result")
        yield Sample("ij,jk->ik", with_nan(make(3, 5)), make(5, 2)).named("nan")

    def invalid_samples(self, make):
        yield Sample("ij,jk->ik", make(2, 3), make(4, 2))
        yield Sample("ij->k", make(2, 3))


def invertible(make, *shape):
    """Well conditioned, with the large elements off the diagonal: elimination must pivot."""
    size = shape[-1]
    matrix = make(*shape, size, dtype="float64") / (2 * size) + 2 * np.eye(size)
    return make.array(np.roll(matrix, 1, axis=-2))


class TestInverse(OpTest):
    api = paddle.inverse
    reference = np.linalg.inv
    kernels = ["inverse", "inverse_grad"]
    dtypes = ["float32", "float64"]

    def samples(self, make):
        for shape in [(3, 5), (17,), (16,), (33,), (2, 1, 3, 2), (1,)]:
            yield Sample(invertible(make, *shape))
        yield Sample(make.array([[0, 2], [-4, 0]]))
        yield Sample(make.array(invertible(make, 5) * 2.0**-40)).named("determinant underflows").wrt()
        yield Sample(make(0, 3, 3)).named("empty")
        yield Sample(make.array([np.inf, 2]).reshape(2, 1, 1)).named("infinite")

    def random_sample(self, make):
        return Sample(invertible(make, *make.shape(0, 2, elements=6), int(make.rng.integers(1, 12))))

    def invalid_samples(self, make):
        yield Sample(make(2, 3)).raises(ValueError)
        yield Sample(make(3)).raises(ValueError)
