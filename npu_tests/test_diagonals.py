"""Triangles and diagonals: reading them, and filling them."""

import numpy as np

from npu_tests.families.movement import Movement, verbatim
from op_test_base import Sample, legacy_op

import paddle


class Triangle(Movement):
    axes = "rc; brc; abcdef"

    def samples(self, make):
        for diagonal in (0, 2, -1, 20, -20):
            yield Sample(make(5, 17), diagonal=diagonal)
        yield Sample(make(2, 33, 19), diagonal=-3)
        yield Sample(make(16, 16))
        yield Sample(make(2, 1, 2, 2, 4, 3), diagonal=1)
        yield Sample(make(0, 3, 3)).named("empty")
        yield verbatim(make.extremes(10, 10))

    def random_sample(self, make):
        return Sample(make(*make.shape(min_rank=2)), diagonal=int(make.rng.integers(-4, 5)))

    def invalid_samples(self, make):
        yield Sample(make(3))


class TestTril(Triangle):
    api = paddle.tril
    inplace_api = paddle.tril_
    kernels = ["tril", "tril_grad"]

    def reference(self, x, diagonal=0):
        return np.tril(x, diagonal)


class TestTriu(Triangle):
    api = paddle.triu
    inplace_api = paddle.triu_
    kernels = ["triu", "triu_grad"]

    def reference(self, x, diagonal=0):
        return np.triu(x, diagonal)


class TestTrilTriu(Triangle):
    api = legacy_op("tril_triu", ["X"], ["Out"])
    kernels = ["tril_triu", "tril_triu_grad"]
    modes = ["legacy"]
    random_sample = invalid_samples = None

    def reference(self, x, lower, diagonal=0):
        return (np.tril if lower else np.triu)(x, diagonal)

    def reference_grad(self, upstream, x, lower, diagonal=0):
        return self.reference(upstream, lower, diagonal)

    def samples(self, make):
        yield Sample(make(5, 17), lower=False, diagonal=0)
        for count, sample in enumerate(super().samples(make)):
            sample.kwargs["lower"] = count % 2 == 0
            yield sample


class TestDiag(Movement):
    api = paddle.diag
    kernels = ["diag", "diag_grad"]
    axes = "rc; n n=..513"

    def reference(self, x, offset=0, padding_value=0):
        if x.ndim == 2:
            return np.diag(x, offset)
        return np.where(
            np.diag(np.ones(x.size, bool), offset), np.diag(x, offset), x.dtype.type(padding_value)
        )

    def samples(self, make):
        yield Sample(make(17))
        yield Sample(make(17), offset=2, padding_value=3)
        yield Sample(make(33), offset=-3, padding_value=-1)
        for offset in (0, 14, -2):
            yield Sample(make(5, 17), offset=offset)
        yield Sample(make(35, 33), offset=1)
        yield Sample(make(16, 16))
        yield Sample(make(1))
        yield Sample(make(0)).named("empty")
        yield verbatim(make.extremes(), offset=1)

    def invalid_samples(self, make):
        yield Sample(make(2, 2, 2))


class TestDiagonal(Movement):
    api = paddle.diagonal
    kernels = ["diagonal", "diagonal_grad"]
    reference = np.diagonal
    axes = "rc r=3 c=3; abc"

    def samples(self, make):
        yield Sample(make(5, 17), offset=2)
        yield from (Sample(make(5, 5), offset=offset) for offset in (1, -1))  # results of one shape
        for offset, axis1, axis2 in ((0, 0, 1), (-1, 0, 2), (1, -1, -2)):
            yield Sample(make(4, 3, 5), offset=offset, axis1=axis1, axis2=axis2)
        yield Sample(make(2, 521, 3), axis2=2)
        yield Sample(make(16, 16))
        yield Sample(make(2, 3, 1, 2, 4, 2), offset=1, axis1=1, axis2=4)
        yield Sample(make(3, 4), offset=5).named("beyond the matrix")
        yield Sample(make(3, 3, 0)).named("empty")
        yield verbatim(make.extremes(2, 2, 11))

    def random_sample(self, make):
        shape = make.shape(min_rank=2)
        axis1, axis2 = make.rng.permutation(len(shape))[:2].tolist()
        offset = int(make.rng.integers(1 - shape[axis1], shape[axis2]))
        return Sample(make(*shape), offset=offset, axis1=axis1, axis2=axis2)

    def invalid_samples(self, make):
        yield Sample(make(3))
        yield Sample(make(3, 3), axis1=1, axis2=1)


class TestTrace(TestDiagonal):
    api = paddle.trace
    kernels = ["trace", "trace_grad"]
    exact = False

    def reference(self, x, **diagonal):
        return np.trace(x, **diagonal, dtype=x.dtype)

    def samples(self, make):
        for sample in super().samples(make):
            if sample.label != "extremes":
                is_reversed = sample.kwargs.get("axis1", 0) > sample.kwargs.get("axis2", 1)
                yield sample.named("axes reversed") if is_reversed else sample
        yield Sample(make.extremes(1, 1, 11)).named("extremes")


class TestDiagEmbed(Movement):
    api = paddle.diag_embed
    kernels = ["diag_embed"]
    axes = "bn n=..513"

    def reference(self, x, offset=0, dim1=-2, dim2=-1):
        size, steps = x.shape[-1] + abs(offset), np.arange(x.shape[-1])
        result = np.zeros((*x.shape[:-1], size, size), x.dtype)
        result[..., steps + max(-offset, 0), steps + max(offset, 0)] = x
        return np.moveaxis(result, (-2, -1), (dim1, dim2))

    def samples(self, make):
        for attributes in (
            {},
            {"offset": 2},
            {"offset": -2},
            {"dim1": 0, "dim2": 2},
            {"offset": 1, "dim1": -1, "dim2": 1},
        ):
            yield Sample(make(3, 5), **attributes)
        for shape in ((33,), (521, 2), (2, 2, 2, 2, 4)):
            yield Sample(make(*shape))
        yield Sample(make(0, 3)).named("empty")
        yield verbatim(make.extremes())


class TestFillDiagonal(Movement):
    kernels = ["fill_diagonal", "fill_diagonal_grad"]
    inplace_api = paddle.Tensor.fill_diagonal_
    axes = "rc"

    def api(self, x, value, offset=0, wrap=False):
        return paddle._C_ops.fill_diagonal(x, value, offset, wrap or x.ndim > 2)

    def reference(self, x, value, offset=0, wrap=False):
        if x.ndim > 2:
            result = x.copy()
            np.fill_diagonal(result, value)
            return result
        rows, columns = np.indices(x.shape)
        width = x.shape[1]
        # A wrapped diagonal starts again after one row without it.
        rows = rows % (width + 1) if wrap else rows
        return np.where((rows < width) & (columns == rows + offset), x.dtype.type(value), x)

    def samples(self, make):
        yield Sample(make(5, 17), 11.0)
        yield Sample(make(5, 17), -12.375 if make.is_float else -12.0, offset=2)
        yield Sample(make(5, 17), 11.0, offset=-1)
        yield Sample(make(11, 3), 11.0, wrap=True)
        yield Sample(make(11, 3), 11.0).named("tall")
        yield Sample(make(33, 33), 11.0, offset=1)
        yield Sample(make(4, 4, 4, 4), 11.0).named("rank 4")
        yield Sample(make(2, 2, 2, 2, 2), 11.0)
        yield Sample(make(0, 3), 11.0).named("empty")
        yield verbatim(make.extremes(4, 7), 11.0)


class TestFillDiagonalTensor(Movement):
    api = paddle.Tensor.fill_diagonal_tensor
    inplace_api = paddle.Tensor.fill_diagonal_tensor_
    kernels = ["fill_diagonal_tensor", "fill_diagonal_tensor_grad"]
    modes = ["dygraph", "static"]  # it compares the sizes in Python
    differentiable = [0]  # Paddle defines no gradient for the diagonal's values

    def reference(self, x, y, offset=0, dim1=0, dim2=1):
        result = x.copy()
        steps = np.arange(y.shape[-1])
        np.moveaxis(result, (dim1, dim2), (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)] = y
        return result

    def reference_grad(self, upstream, x, y, **diagonal):
        return self.reference(upstream, np.zeros(y.shape), **diagonal), None

    def samples(self, make):
        yield Sample(make(5, 17), make(5), offset=2)
        yield Sample(make(5, 17), make(5), offset=7)
        yield Sample(make(5, 17), make(3), offset=-2)
        yield Sample(make(4, 3, 5), make(3, 4), dim1=0, dim2=2)
        yield Sample(make(4, 3, 5), make(4, 2), offset=1, dim1=-1, dim2=1)
        yield Sample(make(2, 2, 521), make(521, 2))
        yield Sample(make(16, 16), make(16))
        yield Sample(make(2, 3, 2, 1, 4), make(2, 2, 1, 3), dim1=1, dim2=4)
        yield Sample(make(2, 2, 0), make(0, 2)).named("empty")
        yield verbatim(make.extremes(11, 11), make.extremes(11)[::-1])

    def real_size_samples(self, make):
        for batch, rows, columns in make.lengths("batch rows columns"):
            yield Sample(make(rows, columns, batch), make(batch, min(rows, columns)))

    def invalid_samples(self, make):
        yield Sample(make(3, 3), make(4))
