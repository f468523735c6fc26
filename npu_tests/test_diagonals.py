"""Triangles and diagonals: reading them, and filling them."""

import numpy as np

from npu_tests.families.adjust import each_sample
from npu_tests.families.movement import Movement, verbatim
from op_test_base import Sample, legacy_op

import paddle


class Triangle(Movement):
    def random_sample(self, make):
        columns, rows = make.length("columns", 17), make.length("rows", 5)
        shape = (*make.dims("batch", (0, 1, 2, 4), typical=(2, 2), minor=True), rows, columns)
        return Sample(make.values("x", shape), diagonal=make.integer("diagonal", 0, -rows - 2, columns + 2))

    def samples(self, make):
        yield verbatim(make.extremes(10, 10))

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


def on_either_side(sample, make):
    sample.kwargs["lower"] = make.flag("lower", True)
    return sample


@each_sample(on_either_side)
class TestTrilTriu(Triangle):
    api = legacy_op("tril_triu", ["X"], ["Out"])
    kernels = ["tril_triu", "tril_triu_grad"]
    modes = ["legacy"]
    invalid_samples = None

    def reference(self, x, lower, diagonal=0):
        return (np.tril if lower else np.triu)(x, diagonal)

    def reference_grad(self, upstream, x, lower, diagonal=0):
        return self.reference(upstream, lower, diagonal)


def with_a_diagonal(make):
    """A shape, two of its axes, and the offset of a diagonal that has elements."""
    rows, columns = make.length("rows", 5, least=1), make.length("columns", 17, least=1)
    batch = make.dims("batch", (0, 1, 2, 4), typical=(2, 2), least=1, minor=True)
    first = make.axis(len(batch) + 1, "first axis", signed=False)
    second = make.axis(len(batch) + 2, "second axis", signed=False)
    shape = [*batch[:first], rows, *batch[first:]]
    shape.insert(second, columns)
    back = len(shape) * make.flag("from the end")
    return (
        shape,
        first + (first >= second) - back,
        second - back,
        make.integer("offset", 2, 1 - rows, columns - 1),
    )


class TestDiag(Movement):
    api = paddle.diag
    kernels = ["diag", "diag_grad"]

    def reference(self, x, offset=0, padding_value=0):
        if x.ndim == 2:
            return np.diag(x, offset)
        return np.where(
            np.diag(np.ones(x.size, bool), offset), np.diag(x, offset), x.dtype.type(padding_value)
        )

    def random_sample(self, make):
        if make.flag("of a vector", True):
            x = make.values("x", [make.length("length", 17, least=1, most=300)])
            return Sample(
                x, offset=make.integer("offset", 2, -40, 40), padding_value=make.choice([3, 0, -1], "padding")
            )
        rows, columns = make.dims(ranks=[2], least=1)
        return Sample(
            make.values("x", (rows, columns)), offset=make.integer("offset", 2, 1 - rows, columns - 1)
        )

    def samples(self, make):
        yield Sample(make(0)).named("empty")
        yield verbatim(make.extremes(), offset=1)

    def invalid_samples(self, make):
        yield Sample(make(2, 2, 2))


class TestDiagonal(Movement):
    api = paddle.diagonal
    kernels = ["diagonal", "diagonal_grad"]
    reference = np.diagonal

    def random_sample(self, make):
        shape, axis1, axis2, offset = with_a_diagonal(make)
        sample = Sample(make.values("x", shape), offset=offset, axis1=axis1, axis2=axis2)
        return sample.tagged("axes reversed", axis1 > axis2)

    def samples(self, make):
        yield Sample(make(3, 4), offset=5).named("beyond the matrix")
        yield Sample(make(3, 3, 0)).named("empty")
        yield verbatim(make.extremes(2, 2, 11))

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
        yield from (sample for sample in super().samples(make) if sample.label != "extremes")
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

    def random_sample(self, make):
        value = make.choice([11.0, 0.0, -12.375 if make.is_float else -12.0], "value")
        if (rank := make.choice([2, 3, 4, 5], "rank")) > 2:
            return Sample(make(*[make.choice([4, 1, 2, 7], "side")] * rank), value)
        rows, columns = make.dims(ranks=[2], least=1, typical=(5, 17))
        # An offset that leaves its row writes nothing, and the reference has no wrapped diagonal for it.
        wrap = make.flag("wrap")
        offset = 0 if wrap else make.integer("offset", 0, 1 - min(rows, columns), columns - 1)
        return Sample(make.values("x", (rows, columns)), value, offset=offset, wrap=wrap)

    def samples(self, make):
        yield Sample(make(11, 3), 11.0).named("tall")
        yield Sample(make(4, 4, 4, 4), 11.0).named("rank 4")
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

    def random_sample(self, make):
        shape, dim1, dim2, offset = with_a_diagonal(make)
        x = make(*shape)
        y = make.values("y", np.diagonal(x, offset, dim1, dim2).shape)
        return Sample(x, y, offset=offset, dim1=dim1, dim2=dim2)

    def samples(self, make):
        yield Sample(make(2, 2, 0), make(0, 2)).named("empty")
        yield verbatim(make.extremes(11, 11), make.extremes(11)[::-1])

    def invalid_samples(self, make):
        yield Sample(make(3, 3), make(4))
