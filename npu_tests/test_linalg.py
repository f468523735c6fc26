"""Products of matrices and vectors, and the inverse."""

import numpy as np

from npu_tests.families.adjust import all_gradients_together
from npu_tests.families.elementwise import sum_to
from npu_tests.families.kinds import WHOLE
from npu_tests.families.matrices import Square, invertible
from npu_tests.families.reduction import swamped, with_nan
from op_test_base import OpTest, Sample, legacy_op, value_classes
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


def product_lengths(make, least=0):
    make.allow(16)  # the arithmetic is cheap beside the operands
    return [make.length(name, typical, least=least) for name, typical in (("m", 5), ("k", 17), ("n", 9))]


def factors(make, x_shape, y_shape):
    return make.values("x", x_shape, value_classes.FINITE), make.values("y", y_shape, ["sparse"])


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
    forms = (
        "matrices",
        "batches",
        "a batch of x",
        "a batch of y",
        "x is expanded",
        "y is expanded",
        "both are expanded",
    )
    forms += ("x is a vector", "y is a vector", "vectors")
    least = 0

    def random_sample(self, make):
        (m, k, n), form = product_lengths(make, self.least), make.choice(self.forms, "operands")
        batch = ()
        if form not in ("matrices", "vectors"):
            ranks = (1, 2, 3, 0) if "vector" in form else (1, 2, 3)
            batch = make.dims("batch", ranks, typical=(3, 2), least=self.least)
        ones = (1,) * len(batch)
        alternating = [[size if at % 2 == side else 1 for at, size in enumerate(batch)] for side in (0, 1)]
        x_batch, y_batch = {
            "a batch of x": (batch, ()),
            "a batch of y": ((), batch),
            "x is expanded": (ones, batch),
            "y is expanded": (batch, ones),
            "both are expanded": alternating,
        }.get(form, (batch, batch))
        transpose_x = form not in ("x is a vector", "vectors") and make.flag("transpose_x")
        transpose_y = form not in ("y is a vector", "vectors") and make.flag("transpose_y")
        x_shape = (
            [k] if form in ("x is a vector", "vectors") else [*x_batch, *((k, m) if transpose_x else (m, k))]
        )
        y_shape = (
            [k] if form in ("y is a vector", "vectors") else [*y_batch, *((n, k) if transpose_y else (k, n))]
        )
        sample = Sample(*factors(make, x_shape, y_shape), transpose_x, transpose_y)
        # With an empty operand, Paddle's matmul_grad raises unless both gradients are asked for.
        return sample.together() if 0 in (*x_shape, *y_shape) else sample

    def real_size_samples(self, make):
        if make.dtype == "float32" or not make.gradient:  # whole tiles, and a sum that is split among cores
            yield Sample(make(129, 768), make(768, 257)).named("several tiles each way")
            yield Sample(make(17, 16_384), make(16, 16_384), transpose_y=True)
            yield Sample(make(16_384, 16), make(16_384, 17), transpose_x=True)

    def samples(self, make):
        yield Sample(make(2, 3, 4, 5), make(3, 5, 2)).named("batches of two ranks")
        yield from product_samples(make)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make(4, 2)).raises(ValueError)
        yield Sample(make(2, 2, 3), make(3, 3, 2)).raises(ValueError)


class TestLegacyMatmul(TestMatmul):
    kernels = ["legacy_matmul", "legacy_matmul_grad"]
    modes = ["legacy"]
    invalid_samples = None
    forms, least = TestMatmul.forms[:4], 1  # it takes neither vectors nor batches that are expanded

    def api(self, x, y, transpose_x=False, transpose_y=False, alpha=1.0):
        operator = legacy_op("matmul", ["X", "Y"], ["Out"])
        return operator(x, y, transpose_X=transpose_x, transpose_Y=transpose_y, alpha=alpha)

    def reference(self, *args, alpha=1.0, **flags):
        return alpha * super().reference(*args, **flags)

    def reference_grad(self, upstream, *args, alpha=1.0, **flags):
        return super().reference_grad(alpha * upstream, *args, **flags)

    def samples(self, make):
        return product_samples(make)

    def random_sample(self, make):
        sample = super().random_sample(make)
        sample.kwargs["alpha"] = make.real("alpha", 1, -2, 2) or 1.0
        return sample


class TestMatmulWithFlatten(OpTest):
    """Each operand is first flattened to a matrix, whose rows take so many of its axes."""

    kernels = ["matmul_with_flatten", "matmul_with_flatten_grad"]
    modes = ["legacy"]

    def api(self, x, y, x_axes=1, y_axes=1):
        return legacy_op("mul", ["X", "Y"], ["Out"])(x, y, x_num_col_dims=x_axes, y_num_col_dims=y_axes)

    def reference(self, x, y, x_axes=1, y_axes=1):
        rows, columns = x.shape[:x_axes], y.shape[y_axes:]
        return (x.reshape(np.prod(rows), -1) @ y.reshape(-1, np.prod(columns))).reshape(*rows, *columns)

    def reference_grad(self, upstream, x, y, x_axes=1, y_axes=1):
        left, right = x.reshape(np.prod(x.shape[:x_axes]), -1), y.reshape(np.prod(y.shape[:y_axes]), -1)
        upstream = upstream.reshape(len(left), -1)
        return (upstream @ right.T).reshape(x.shape), (left.T @ upstream).reshape(y.shape)

    def random_sample(self, make):
        m, k, n = product_lengths(make, 1)
        rows, columns = ([2] * make.choice([0, 1, 2], name) for name in ("further rows", "further columns"))
        x_inner, y_inner = ([2, k][:: make.choice([1, -1], name)] for name in ("x's order", "y's order"))
        if not make.flag("two inner axes"):
            x_inner = y_inner = [k]
        x, y = factors(make, [*rows, m, *x_inner], [*y_inner, n, *columns])
        return Sample(x, y, len(rows) + 1, len(y_inner))

    def samples(self, make):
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
    def random_sample(self, make):
        m, k, n = product_lengths(make, 1)
        return Sample(*factors(make, [2] * make.choice([0, 1, 3], "batch axes") + [m, k], [k, n]), make(n))

    def samples(self, make):
        for sample in product_samples(make):
            yield Sample(*sample.args, make(sample.args[1].shape[1])).named(sample.label)


class TestLinearV2(Affine):
    kernels = ["linear_v2", "linear_v2_grad"]

    def api(self, x, weight, bias, transpose=False):
        return _C_ops.linear_v2(x, weight, bias, transpose)

    def reference(self, x, weight, bias, transpose=False):
        return x @ transposed(weight, transpose) + bias

    def random_sample(self, make):
        x, weight, bias = super().random_sample(make).args
        transpose = make.flag("transpose")
        return Sample(x, transposed(weight, transpose).copy(), bias, transpose=transpose)


class TestFc(Affine):
    kernels = ["fc"]
    modes = ["legacy"]

    def api(self, x, weight, bias, activation=""):
        operator = legacy_op("fc", ["Input", "W", "Bias"], ["Out"])
        return operator(x, weight, bias, in_num_col_dims=len(x.shape) - 1, activation_type=activation)

    def reference(self, x, weight, bias, activation=""):
        out = x @ weight + (0 if bias is None else bias)
        return np.maximum(out, 0) if activation else out

    def random_sample(self, make):
        x, weight, bias = super().random_sample(make).args
        activation = make.choice(["", "relu"], "activation")  # Paddle has none without a bias
        return Sample(x, weight, bias if activation else make.optional("bias", bias), activation)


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

    def random_sample(self, make):
        (m, k, n), batch = product_lengths(make, 1), make.length("batch", least=1)
        return Sample(*factors(make, (batch, m, k), (batch, k, n)))

    def samples(self, make):
        yield Sample(make(0, 2, 3), make(0, 3, 4)).named("empty result")
        yield from product_samples(make, 1)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make(3, 2)).raises(ValueError)
        yield Sample(make(2, 2, 3), make(2, 4, 2)).raises(ValueError)
        yield Sample(make(2, 2, 3), make(3, 3, 2)).raises(ValueError)


# Paddle's addmm_grad crashes unless it is asked for the gradient of the first operand too.
@all_gradients_together
class TestAddmm(OpTest):
    api = paddle.addmm
    kernels = ["addmm", "addmm_grad"]
    modes = ["dygraph", "static"]  # paddle.addmm refuses a size of -1

    def reference(self, start, x, y, beta=1.0, alpha=1.0):
        return beta * start + alpha * (x @ y)

    def samples(self, make):
        yield Sample(make(3, 2), with_nan(make(3, 5)), make(5, 2)).named("nan")

    def random_sample(self, make):
        m, k, n = product_lengths(make, 1)
        start = make(
            *make.choice({"whole": (m, n), "a row": (1, n), "a column": (m, 1), "a vector": (n,)}, "input")
        )
        beta, alpha = make.real("beta", 0.375, -2, 2), make.real("alpha", -1.5, -2, 2)
        return Sample(start, *factors(make, (m, k), (k, n)), beta=beta, alpha=alpha)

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

    def random_sample(self, make):
        rows, columns = make.length("rows", 5, least=1), make.length("columns", 17, least=1)
        return Sample(*factors(make, (rows, columns), [columns]))

    def samples(self, make):
        for sample in product_samples(make):
            yield Sample(sample.args[0], sample.args[1][:, 0].copy()).named(sample.label)
        yield Sample(make(0, 3), make(3)).named("empty")


class TestDot(OpTest):
    """Of two vectors, or of the rows of two matrices. Nothing is conjugated."""

    api = paddle.dot
    kernels = ["dot", "dot_grad"]
    shares_operands = True
    modes = ["dygraph", "static"]  # it compares the shapes as the graph is built

    def reference(self, x, y):
        return np.sum(x * y, -1, x.dtype)

    def random_sample(self, make):
        shape = make.dims(ranks=(2, 1))
        return Sample(*factors(make, shape, shape))

    def samples(self, make):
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

    def reference(self, x, y, axis=9):
        """An axis of 9 stands for the first of length 3."""
        return np.cross(x, y, axis=x.shape.index(3) if axis == 9 else axis)

    def random_sample(self, make):
        shape = list(make.dims(ranks=(1, 0, 2, 3, 4)))
        axis = make.axis(len(shape) + 1)
        shape.insert(axis % (len(shape) + 1), 3)
        return Sample(*factors(make, shape, shape), 9 if make.flag("by default") else axis).together()

    def samples(self, make):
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
    equations = (
        "bij,bjk->bik",
        "ij,jk->ki",
        "ij,ij->i",
        "ij,kj",
        "i,j->ij",
        "bij,bkj->bik",
        "bij,jk->bik",
        "bij,bij->",
        "ij,jk,kb->ib",
    )

    def reference(self, equation, *operands):
        return np.einsum(equation, *operands, optimize=len(operands) > 1 and operands[0].size > 256)

    def random_sample(self, make):
        equation = make.choice(self.equations, "equation")
        words = equation.partition("->")[0].split(",")
        lengths = {
            letter: make.length(letter, 3 + 2 * "bikj".index(letter), least=1) for letter in "".join(words)
        }
        first, *others = (make(*map(lengths.get, word)) for word in words)
        return Sample(equation, make.varied("first", first, value_classes.FINITE), *others)

    def samples(self, make):
        yield Sample("...ij,...jk->...ik", make(2, 1, 3, 4, 5), make(3, 1, 5, 2)).named("broadcast")
        yield Sample("ijk->kj", make(3, 5, 17)).named("one operand")
        yield Sample("ii->i", make(5, 5)).named("one operand")
        yield Sample("iij->ji", make(5, 5, 3)).named("diagonal of a batch")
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

    def random_sample(self, make):
        make.allow(1 / 32)  # the work grows with the cube of the size
        size = make.length("size", 5, least=1, most=129)
        return self.sample(make, *make.dims("batch", (1, 0, 2, 3), typical=(2, 3), least=1, most=1025), size)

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
