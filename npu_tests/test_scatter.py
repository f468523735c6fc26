"""Writing elements by index or mask.

Indices repeat only where the writes add up: which of several plain writes lasts is left open.
"""

from functools import partial

import numpy as np

from npu_tests.families.elementwise import broadcast_shapes, sum_to
from npu_tests.families.kinds import whole
from npu_tests.families.movement import (
    ROWS,
    WIDTH,
    Movement,
    chosen_indices,
    coordinates,
    out_of_range,
    resized,
    unrepeated,
    verbatim,
)
from op_test_base import OpTest, Sample

import paddle

# So many additions to one element that a half-precision sum goes visibly wrong.
MANY = 2500


def added(x, index, updates):
    result = x.copy()
    np.add.at(result, index, updates)
    return result


def written(x, index, updates):
    result = x.copy()
    result[index] = updates
    return result


class TestScatter(OpTest):
    api = paddle.scatter
    inplace_api = paddle.scatter_
    kernels = ["scatter", "scatter_grad"]
    differentiable = [0, 2]

    def reference(self, x, index, updates, overwrite=True):
        """Without `overwrite` the updates add up, but still replace the old row."""
        return written(x, index, updates) if overwrite else added(written(x, index, 0), index, updates)

    def random_sample(self, make):
        shape = make.dims(ranks=(2, 1, 3, 4, 5), typical=(7, 17), least=1)
        if overwrite := make.flag("overwrite", True):
            dtype = make.choice(["int64", "int32"], "index dtype")
            index = unrepeated(make, shape[0], make.integer("rows written", 4, 0, shape[0]), dtype)
        else:
            index = chosen_indices(
                make, shape[0], make.length("count", 4, beside="x[0]" if shape[1:] else "x[-1]")
            )
        updates = make.values("updates", (len(index), *shape[1:]))
        sample = Sample(make(*shape), index, updates, overwrite=overwrite)
        return sample.exactly() if overwrite else sample

    def samples(self, make):
        yield Sample(make(5), make.indices(5), make()).exactly().named("a 0-D index")
        yield verbatim(make.extremes(2, 11), np.array([1]), make.extremes(1, 11)[:, ::-1])
        if make.is_float and not make.gradient:
            yield Sample(make(2), make.indices(1, MANY), make(MANY, low=0.5), overwrite=False).named(
                "a long sum"
            )

    def invalid_samples(self, make):
        yield Sample(make(4, 3), unrepeated(make, 4, 2), make(2, 3, 1))

    def bad_index_samples(self, make):
        for overwrite in (True, False):
            yield from out_of_range(
                partial(Sample, make(ROWS, WIDTH), updates=make(2, WIDTH), overwrite=overwrite)
            )


class TestScatterNdAdd(OpTest):
    api = paddle.scatter_nd_add
    kernels = ["scatter_nd_add", "scatter_nd_add_grad"]
    differentiable = [0, 2]

    def reference(self, x, index, updates):
        return added(x, tuple(np.moveaxis(index, -1, 0)), updates)

    def random_sample(self, make):
        make.allow(8)
        shape = make.dims(ranks=(3, 1, 2, 4, 5, 6), least=1)
        index = coordinates(make, shape)
        updates = make.values("updates", index.shape[:-1] + shape[index.shape[-1] :])
        return Sample(make(*shape), index, updates).tagged("no indices", not index.size)

    def samples(self, make):
        yield Sample(make(3, 4), make.indices(3, 0, 1), make(0, 4)).named("no indices")
        yield Sample(make(3, 0), make.indices(3, 2, 1), make(2, 0)).named("empty")
        x = np.concatenate([make.extremes(1, 11), make.array(np.zeros((1, 11)))])
        yield Sample(x, np.array([[1]]), make.extremes(1, 11)).named("extremes")
        if make.is_float and not make.gradient:
            yield Sample(make(2), make.indices(1, MANY, 1), make(MANY, low=0.5)).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make(3, 4), make.indices(3, 2, 1), make(2, 3))

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(make(ROWS, WIDTH), index[:, None], make(2, WIDTH)))


class TestScatterNd(OpTest):
    api = paddle.scatter_nd
    kernels = ["scatter_nd_add", "scatter_nd_add_grad"]
    dtypes = ["float32"]

    def reference(self, index, updates, shape):
        return added(np.zeros(shape), tuple(np.moveaxis(index, -1, 0)), updates)

    def samples(self, make):
        yield Sample(make.indices(3, 11, 2), make(11, 17), [3, 4, 17]).only_in("dygraph", "static")
        yield Sample(make.indices(8, 12, 1), make(12), [8]).only_in("dygraph", "static")


class TestIndexPut(OpTest):
    api = paddle.index_put
    inplace_api = paddle.index_put_
    kernels = ["index_put", "index_put_grad"]
    differentiable = [0, 2]

    def reference(self, x, indices, value, accumulate=False):
        return (added if accumulate else written)(x, indices, value)

    def random_sample(self, make):
        shape, accumulate = (
            make.dims(ranks=(2, 1, 3, 4, 5), typical=(5, 17), least=1),
            make.flag("accumulate"),
        )
        indexed = shape[: make.integer("indexed axes", 2, 1, len(shape))]
        count = make.length("count", 9, least=1, beside="x[0]" if shape[1:] else "x[-1]")
        if make.flag("a mask"):
            indices = (np.asarray(make.rng.permutation(np.prod(indexed)).reshape(indexed) < count),)
        elif accumulate:
            indices = tuple(chosen_indices(make, size, count, may_be_negative=True) for size in indexed)
        else:
            indices = np.unravel_index(unrepeated(make, np.prod(indexed), count), indexed)
            indices = tuple(np.ascontiguousarray(each) for each in indices)
        fitting = np.broadcast_to(0, shape)[indices].shape
        value = make.choice({"whole": fitting, "one row": fitting[1:] or (1,), "one element": (1,)}, "value")
        # A long sum of one number rounds the same way at every step, unless that number is whole.
        values = make.values("value", value) if value == fitting else whole(make, *value)
        return Sample(make(*shape), indices, values, accumulate)

    def samples(self, make):
        yield Sample(make(5, 17), (make.indices(2, 9), make.indices(2, 9)), make(9), True).named("repeated")
        yield Sample(make(16, 16), (unrepeated(make, 16, 4)[:, None], unrepeated(make, 16, 3) - 16), make(3))
        yield Sample(make(4, 3), (unrepeated(make, 4, 2),), make()).named("a 0-D value")
        mask = make.rng.permutation(12).reshape(4, 3) < 5
        yield Sample(make(4, 3), (mask,), make(5)).named("a mask")
        yield Sample(make(4, 3), (np.zeros(4, bool),), make(1)).named("nothing masked")
        yield Sample(make(0, 3), (make.indices(1, 0),), make(0, 3)).named("empty")
        yield verbatim(make.extremes(2, 11), (np.array([1]),), make.extremes(11)[::-1])
        if make.is_float and not make.gradient:
            yield Sample(make(2), (make.indices(1, MANY),), make(MANY, low=0.5), True).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make(4, 3), (unrepeated(make, 4, 2), unrepeated(make, 3, 3)), make(2))

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(make(ROWS, WIDTH), (index,), make(2, WIDTH)))


class TestIndexAdd(OpTest):
    api = paddle.index_add
    inplace_api = paddle.index_add_
    kernels = ["index_add", "index_add_grad"]
    differentiable = [0, 3]
    modes = ["dygraph", "static"]  # it compares the sizes as the graph is built

    def reference(self, x, index, axis, value):
        return added(x, (slice(None),) * (axis % x.ndim) + (index,), value)

    def random_sample(self, make):
        shape, axis = make.dims_and_axis(least=1)
        index = chosen_indices(make, shape[axis], make.length("count", 9, least=1, beside="along"))
        return Sample(make(*shape), index, axis, make.values("value", resized(shape, axis, len(index))))

    def samples(self, make):
        yield Sample(make(5, 3), make.indices(5, 0), 0, make(0, 3)).named("no indices")

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(make(ROWS, WIDTH), index, 0, make(2, WIDTH)))


class TestPutAlongAxis(OpTest):
    api = paddle.put_along_axis
    inplace_api = paddle.Tensor.put_along_axis_
    kernels = ["put_along_axis", "put_along_axis_grad"]
    differentiable = [0, 2]
    modes = ["dygraph", "static"]  # it broadcasts the indices in Python, which needs the sizes

    def reference(self, x, index, values, axis, reduce="assign", include_self=True):
        where = list(np.indices(x.shape, sparse=True))
        where[axis] = index
        if reduce == "assign":
            return written(x, tuple(where), values)
        operation = {"add": np.add, "mul": np.multiply}[reduce]
        result = x.copy() if include_self else written(x, tuple(where), operation.identity)
        operation.at(result, tuple(where), values)
        return result

    def random_sample(self, make):
        shape, axis = make.dims_and_axis(least=1)
        x, reduce = make(*shape), make.choice(["assign", "add"], "reduce")
        if reduce == "assign":
            count = make.integer("written", 5, 1, shape[axis])
            index = np.argsort(make.rng.random(shape), axis).take(range(count), axis)
            return Sample(x, index, make.values("values", index.shape), axis).exactly()
        count = make.integer("written", 5, 1, shape[axis])
        index = chosen_indices(make, shape[axis], *resized(shape, axis, count))
        return Sample(
            x, index, make(*index.shape), axis, reduce=reduce, include_self=make.flag("include_self", True)
        )

    def samples(self, make):
        def shuffled(axis, count, *shape):
            return np.argsort(make.rng.random(shape), axis).take(range(count), axis)

        # The gradient divides the product by each factor, so a narrow integer must hold it.
        x, factors = (make(3, size, low=-2, high=2, avoid=[0]) for size in (17, 5))
        yield Sample(x, make.indices(4, 3, 5), factors, -1, reduce="mul")
        if make.dtype in ("float32", "int64"):  # Paddle turns a number into a tensor of one of these
            yield (
                Sample(make(4, 3), shuffled(0, 2, 4, 1), make.array(11).item(), 0)
                .exactly()
                .named("a number")
                .wrt()
            )
        yield verbatim(make.extremes(2, 11), np.ones((1, 11), "int64"), make.extremes(1, 11)[:, ::-1], 0)

    def bad_index_samples(self, make):
        return out_of_range(
            lambda index: Sample(make(ROWS, WIDTH), np.tile(index[:, None], WIDTH), make(2, WIDTH), 0)
        )


class TestMaskedFill(Movement):
    api, inplace_api = paddle.masked_fill, paddle.masked_fill_
    kernels = ["masked_fill", "masked_fill_grad"]
    differentiable = [0]

    def reference(self, x, mask, value):
        return np.where(mask, value, x)

    def reference_grad(self, upstream, x, mask, value):
        return sum_to(upstream * ~mask, x.shape), None, np.sum(upstream * mask)

    def random_sample(self, make):
        shape, mask = broadcast_shapes(make, make.dims(least=1))
        share = make.choice([0.5, 1, 0, 0.03], "share that is set")
        return Sample(
            make.values("x", shape), np.asarray(make.rng.random(mask) < share), make.values("value", ())
        )

    def samples(self, make):
        yield Sample(make(3, 1), make(2, 3, 5, dtype="bool"), make()).named("a larger mask")
        yield Sample(make(3, 5), np.tri(3, 5, dtype=bool), make()).wrt(0, 2).named("gradient of the value")
        yield Sample(make(0, 3), make(3, dtype="bool"), make()).named("empty")
        yield verbatim(make.extremes(2, 11), np.array([[True], [False]]), make.extremes(3)[2, ...])
