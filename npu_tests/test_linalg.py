"""Products of matrices and vectors, and the inverse."""

import numpy as np

from npu_tests.families.adjust import all_gradients_together
from npu_tests.families.elementwise import sum_to
from npu_tests.families.kinds import WHOLE
from npu_tests.families.matrices import Square, invertible
from npu_tests.families.reduction import swamped, with_nan
from op_test_base import OpTest, Sample, legacy_op
from op_test_base.dtypes import COMPLEX

import paddle
import paddle.nn.functional as F
from paddle import _C_ops


def transposed(matrix, flag=True):
    return matrix.swapaxes(-1, -2) if flag and matrix.ndim > 1 else matrix


def product_samples(make, *batch):
    """Pairs of matrices that try a product's arithmetic."""
    yield Sample(swamped(make, *batch, 1, 4099), make.array(np.ones((*batch, 4099, 1)))).named("long")
    if make.dtype == "float16" and not make.gradient:
        x = make.array(np.repeat([200, -199], 160)).reshape(*batch, 1, -1)
        yield Sample(x, make.array(np.full((*batch, 320, 1), 100))).named("overflow on the way").once()
    if make.is_float:
        x = with_nan(make(3, 5)).reshape(*batch, 3, 5)
        yield Sample(x, make(*batch, 5, 2)).named("nan").on_kink()
        x, y = make.array([[np.inf, 1], [2, 3]]), make.array([[1, 0, -1], [1, 1, 1]])
        yield Sample(x.reshape(*batch, 2, 2), y.reshape(*batch, 2, 3)).named("infinite").on_kink()


class Product(OpTest):
    shares_operands = True

    def reference(self, x, y, transpose_x=False, transpose_y=False):
        return transposed(x, transpose_x) @ transposed(y, transpose_y)

    def reference_grad(self, upstream, x, y, transpose_x=False, transpose_y=False):
        left = x[None] if x.ndim == 1 else transposed(x, transpose_x)
        right = y[:, None] if y.ndim == 1 else transposed(y, transpose_y)
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        upstream = upstream.reshape(*batch, left.shape[-2], right.shape[-1])
        of_left = sum_to(upstream @ transposed(right).conj(), left.shape)
        of_right = sum_to(transposed(left).conj() @ upstream, right.shape)
        return (
            transposed(of_left, transpose_x).reshape(x.shape),
            transposed(of_right, transpose_y).reshape(y.shape),
        )


class TestMatmul(Product):
    api = paddle.matmul
    kernels = ["matmul", "matmul_grad"]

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

    def real_size_samples(self, make):
        yield from self.stretched(make, Sample(make(5, 17), make(17, 9)), "mk kn m=2 k=3 n=2")
        yield from self.stretched(
            make, Sample(make(2, 3, 4, 5), make(2, 3, 2, 5), False, True), "; abmk abnk"
        )
        yield from self.stretched(make, Sample(make(2, 3, 2), make(2, 3, 2), True), "; bkm bkn")
        yield Sample(make(129, 768), make(768, 257)).named("several tiles each way")
        if make.dtype == "float32" or not make.gradient:  # whole tiles, and a sum that is split among cores
            yield Sample(make(17, 16_384), make(16, 16_384), transpose_y=True)
            yield Sample(make(16_384, 16), make(16_384, 17), transpose_x=True)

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


class TestLegacyMatmul(TestMatmul):
    kernels = ["legacy_matmul", "legacy_matmul_grad"]
    modes = ["legacy"]
    random_sample = invalid_samples = None

    def api(self, x, y, transpose_x=False, transpose_y=False, alpha=1.0):
        operator = legacy_op("matmul", ["X", "Y"], ["Out"])
        return operator(x, y, transpose_X=transpose_x, transpose_Y=transpose_y, alpha=alpha)

    def reference(self, *args, alpha=1.0, **flags):
        return alpha * super().reference(*args, **flags)

    def reference_grad(self, upstream, *args, alpha=1.0, **flags):
        return super().reference_grad(alpha * upstream, *args, **flags)

    def samples(self, make):
        for sample in super().samples(make):
            x, y = sample.args[:2]
            # It takes neither vectors nor batches that broadcast against each other.
            if min(x.ndim, y.ndim) > 1 and (x.shape[:-2] == y.shape[:-2] or 2 in (x.ndim, y.ndim)) and x.size:
                yield sample
        yield Sample(make(5, 17), make(17, 9), alpha=-0.375)


class TestMatmulWithFlatten(OpTest):
    """Each operand is first flattened to a matrix, whose rows take so many of its axes."""

    kernels = ["matmul_with_flatten", "matmul_with_flatten_grad"]
    modes = ["legacy"]
    axes = "mk kn"

    def api(self, x, y, x_axes=1, y_axes=1):
        return legacy_op("mul", ["X", "Y"], ["Out"])(x, y, x_num_col_dims=x_axes, y_num_col_dims=y_axes)

    def reference(self, x, y, x_axes=1, y_axes=1):
        rows, columns = x.shape[:x_axes], y.shape[y_axes:]
        return (x.reshape(np.prod(rows), -1) @ y.reshape(-1, np.prod(columns))).reshape(*rows, *columns)

    def reference_grad(self, upstream, x, y, x_axes=1, y_axes=1):
        left, right = x.reshape(np.prod(x.shape[:x_axes]), -1), y.reshape(np.prod(y.shape[:y_axes]), -1)
        upstream = upstream.reshape(len(left), -1)
        return (upstream @ right.T).reshape(x.shape), (left.T @ upstream).reshape(y.shape)

    def samples(self, make):
        yield Sample(make(5, 17), make(17, 9))
        yield Sample(make(2, 3, 5), make(5, 3, 3), 2, 1)
        yield Sample(make(2, 3, 5), make(5, 3, 3), 1, 2)
        yield Sample(make(33, 35), make(35, 37))
        yield Sample(make(2, 2, 4, 4, 4), make(16, 16), 3)
        yield from product_samples(make)


class TestMatmulSecondOrder(Product):
    api = paddle.matmul
    kernels = ["matmul", "matmul_double_grad"]
    except_dtypes = {"all": (*COMPLEX, *WHOLE)}  # test_higher_order.py has the complex ones
    modes = ["static"]  # dygraph composes it of other kernels, as in TestLinearSecondOrder
    axes = "mk kn"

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


class Affine(OpTest):
    axes = "mk kn n m=2 k=3 n=2"

    def samples(self, make):
        for shape, width in (((5, 17), 9), ((2, 3, 17), 9), ((33, 35), 37), ((2, 2, 2, 2, 16), 16)):
            yield Sample(make(*shape), make(shape[-1], width), make(width))
        for sample in product_samples(make):
            yield Sample(*sample.args, make(sample.args[1].shape[1])).named(sample.label)


class TestLinearV2(Affine):
    kernels = ["linear_v2", "linear_v2_grad"]

    def api(self, x, weight, bias, transpose=False):
        return _C_ops.linear_v2(x, weight, bias, transpose)

    def reference(self, x, weight, bias, transpose=False):
        return x @ transposed(weight, transpose) + bias

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(5, 17), make(9, 17), make(9), transpose=True)


class TestFc(Affine):
    kernels = ["fc"]
    modes = ["legacy"]

    def api(self, x, weight, bias, activation=""):
        operator = legacy_op("fc", ["Input", "W", "Bias"], ["Out"])
        return operator(x, weight, bias, in_num_col_dims=len(x.shape) - 1, activation_type=activation)

    def reference(self, x, weight, bias, activation=""):
        out = x @ weight + (0 if bias is None else bias)
        return np.maximum(out, 0) if activation else out

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(5, 17), make(17, 9), make(9), "relu")
        yield Sample(make(5, 17), make(17, 9), None)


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
    axes = "bmk bkn k=2"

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
    axes = "mn mk kn"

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


@all_gradients_together
class TestBaddbmm(OpTest):
    kernels = ["baddbmm", "baddbmm_grad"]
    shares_operands = True
    modes = ["dygraph", "static"]
    reference = TestAddmm.reference
    axes = "bmn bmk bkn"

    def api(self, *args, **kwargs):
        return paddle.baddbmm(*args, **kwargs)

    def samples(self, make):
        yield Sample(make(2, 5, 9), make(2, 5, 17), make(2, 17, 9), beta=0.375, alpha=-1.5)
        for shape in [(2, 5, 9), (1, 1, 9), (2, 5, 1)]:
            yield Sample(make(*shape), make(2, 5, 17), make(2, 17, 9))
        yield Sample(make(1, 33, 37), make(1, 33, 32), make(1, 32, 37), alpha=0.25)
        yield Sample(make(1, 16, 16), make(1, 16, 16), make(1, 16, 16))
        for sample in product_samples(make, 1):
            x, y = sample.args
            yield Sample(make(1, x.shape[1], y.shape[2]), x, y).named(sample.label)


class TestMv(Product):
    api = paddle.mv
    kernels = ["mv", "mv_grad"]
    axes = "mk k"

    def samples(self, make):
        for rows, columns in ((5, 17), (1031, 3), (256, 16), (1, 1)):
            yield Sample(make(rows, columns), make(columns))
        for sample in product_samples(make):
            yield Sample(sample.args[0], sample.args[1][:, 0].copy()).named(sample.label)
        yield Sample(make(0, 3), make(3)).named("empty")


class TestDot(OpTest):
    """Of two vectors, or of the rows of two matrices. Nothing is conjugated."""

    api = paddle.dot
    kernels = ["dot", "dot_grad"]
    shares_operands = True
    modes = ["dygraph", "static"]  # it compares the shapes as the graph is built
    axes = "bk bk"

    def reference(self, x, y):
        return np.sum(x * y, -1, x.dtype)

    def samples(self, make):
        for shape in ((3, 17), (17,), (1031, 2), (256, 4), (0, 3)):
            yield Sample(make(*shape), make(*shape))
        yield Sample(swamped(make, 4099), make.array(np.ones(4099))).named("long")
        if make.is_float:
            yield Sample(make.array([[np.nan, 1], [np.inf, 1], [2, 3]]), make(3, 2, avoid=[0])).named("nan")
        elif make.is_integer:
            yield Sample(make.array([make.limits.max // 8, 1]), make.array([7, -3])).named("large")

    def invalid_samples(self, make):
        yield Sample(make(3), make(4))


class TestMultiDot(OpTest):
    api, reference = paddle.linalg.multi_dot, np.linalg.multi_dot
    kernels = ["multi_dot", "multi_dot_grad"]
    axes = "mk kh hn"

    def samples(self, make):
        # With three operands, the sizes decide which product comes first.
        for sizes in ((5, 17, 3, 9), (9, 3, 17, 5), (33, 35, 37), (16, 2, 3, 4, 16)):
            yield Sample([make(*shape) for shape in zip(sizes, sizes[1:])]).together()
        yield Sample([make(5), make(5, 3), make(3)]).together()
        for sample in product_samples(make):
            yield Sample(list(sample.args)).named(sample.label).together()


class TestKron(OpTest):
    api, reference = paddle.kron, np.kron
    kernels = ["kron", "kron_grad"]
    axes = "ab cd"

    def samples(self, make):
        for shapes in (
            ((3, 5), (2, 7)),
            ((3,), (2, 2, 5)),
            ((33,), (35,)),
            ((2, 1, 2, 2, 2), (4, 4)),
            ((), (3,)),
            ((0, 2), (2, 2)),
        ):
            yield Sample(*(make(*shape) for shape in shapes))
        if make.dtype not in COMPLEX:
            yield Sample(make.extremes(), make.array([1])).named("extremes")


class TestCross(OpTest):
    api = paddle.cross
    kernels = ["cross", "cross_grad"]
    modes = ["dygraph", "static"]  # it compares the shapes as the graph is built
    axes = "n. n."

    def real_size_samples(self, make):
        yield from super().real_size_samples(make)
        for (length,) in make.lengths("; length"):
            yield Sample(make(3, length), make(3, length), 0)

    def reference(self, x, y, axis=9):
        """An axis of 9 stands for the first of length 3."""
        return np.cross(x, y, axis=x.shape.index(3) if axis == 9 else axis)

    def samples(self, make):
        for shape, axis in (
            ((17, 3), 1),
            ((3, 3, 3), 9),
            ((3, 3, 3), -1),
            ((349, 3), 9),
            ((4, 3, 4, 4, 4), -4),
            ((0, 3), 1),
        ):
            yield Sample(make(*shape), make(*shape), axis).together()
        if make.is_float:
            yield Sample(make.array([[np.nan, 1, 2], [1, np.inf, 2]]), make(2, 3, avoid=[0])).named("nan")


class TestBilinear(OpTest):
    api = F.bilinear
    kernels = ["bilinear", "bilinear_grad"]
    shares_operands = True
    modes = ["dygraph", "static"]
    axes = "bi bj oij .o b=1 o=1..4097"

    def reference(self, x, y, weight, bias=0):
        return np.einsum("ni,kij,nj->nk", x, weight, y) + bias

    def samples(self, make):
        for batch, left, right, width in ((5, 7, 3, 9), (33, 3, 5, 35), (16, 4, 4, 16)):
            yield Sample(make(batch, left), make(batch, right), make(width, left, right), make(1, width))
        yield Sample(make(5, 7), make(5, 3), make(9, 7, 3))
        yield Sample(with_nan(make(3, 5)), make(3, 2), make(2, 5, 2)).named("nan")


class TestEinsum(OpTest):
    api = paddle.einsum
    kernels = ["einsum", "einsum_grad"]
    shares_operands = True
    axes = "bij bjk j=2"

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
        yield Sample("ijk->kj", make(3, 5, 17)).named("one operand")
        yield Sample("ii->i", make(5, 5)).named("one operand")
        yield Sample("iij->ji", make(5, 5, 3)).named("diagonal of a batch")
        yield Sample("ij,jk,kl->il", make(3, 5), make(5, 4), make(4, 2))
        yield Sample("i,i->", swamped(make, 4099), make.array(np.ones(4099))).named("long")
        if make.is_float:
            yield Sample("i,j->ij", make.array([np.inf, 2]), make.array([-1, 0, 3])).named("infinite")
        yield Sample(",i->i", make(), make(5)).named("0-D")
        yield Sample("ij,jk->ik", make(0, 3), make(3, 2)).named("empty result")
        yield Sample("ij,jk->ik", with_nan(make(3, 5)), make(5, 2)).named("nan")

    def invalid_samples(self, make):
        yield Sample("ij,jk->ik", make(2, 3), make(4, 2))
        yield Sample("ij->k", make(2, 3))


class TestInverse(Square):
    api = paddle.inverse
    reference = np.linalg.inv
    kernels = ["inverse", "inverse_grad"]
    modes = OpTest.modes

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make.array([[0, 2], [-4, 0]]))
        yield (
            Sample(make.array(invertible(make, 5) * 2.0 ** (-8 if make.dtype == "float16" else -40)))
            .named("determinant underflows")
            .wrt()
        )
        if make.is_float:
            yield Sample(make.array([np.inf, 2]).reshape(2, 1, 1)).named("infinite")

    def invalid_samples(self, make):
        yield Sample(make(2, 3)).raises(ValueError)
        yield Sample(make(3)).raises(ValueError)
