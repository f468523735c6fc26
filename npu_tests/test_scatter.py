"""Writing elements by index or mask.

Indices repeat only where the writes add up: which of several plain writes lasts is left open.
"""

import numpy as np

from npu_tests.families.elementwise import sum_to
from npu_tests.families.movement import Movement, any_axis, resized, verbatim
from op_test_base import OpTest, Sample

import paddle

# So many additions to one element that a half-precision sum goes visibly wrong.
MANY = 2500


def unrepeated(make, size, count, dtype="int64"):
    return make.rng.permutation(size)[:count].astype(dtype)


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

    def samples(self, make):
        yield Sample(make(7, 17), unrepeated(make, 7, 4), make(4, 17)).exactly()
        yield Sample(make(7, 17), make.indices(3, 4), make(4, 17), overwrite=False)
        yield Sample(make(7, 257), unrepeated(make, 7, 5, "int32"), make(5, 257)).exactly()
        yield Sample(make(8, 32), make.indices(5, 8, dtype="int32"), make(8, 32), overwrite=False)
        yield Sample(make(4, 2, 1, 3, 2), unrepeated(make, 4, 2), make(2, 2, 1, 3, 2)).exactly()
        yield Sample(make(5), make.indices(5), make()).exactly().named("a 0-D index")
        yield Sample(make(5, 3), make.indices(5, 0), make(0, 3)).named("no indices")
        yield Sample(make(5, 0), unrepeated(make, 5, 2), make(2, 0)).named("empty")
        yield verbatim(make.extremes(2, 11), np.array([1]), make.extremes(1, 11)[:, ::-1])
        if make.is_float and not make.gradient:
            yield Sample(make(2), make.indices(1, MANY), make(MANY, low=0.5), overwrite=False).named(
                "a long sum"
            )

    def real_size_samples(self, make):
        for rows, width in make.lengths("rows=3 width"):
            yield Sample(make(rows, width), unrepeated(make, rows, rows - 1), make(rows - 1, width)).exactly()
        for rows, count in make.lengths("rows=3 count"):
            yield Sample(make(rows, 2), make.indices(rows, count), make(count, 2), overwrite=False)

    def invalid_samples(self, make):
        yield Sample(make(4, 3), unrepeated(make, 4, 2), make(2, 3, 1))


class TestScatterNdAdd(OpTest):
    api = paddle.scatter_nd_add
    kernels = ["scatter_nd_add", "scatter_nd_add_grad"]
    differentiable = [0, 2]

    def reference(self, x, index, updates):
        return added(x, tuple(np.moveaxis(index, -1, 0)), updates)

    def samples(self, make):
        yield Sample(make(3, 4, 17), make.indices(3, 11, 2), make(11, 17))
        yield Sample(make(3, 4, 17), make.indices(3, 4, 8, 3, dtype="int32"), make(4, 8))
        yield Sample(make(5, 257), make.indices(5, 7, 1), make(7, 257))
        yield Sample(make(16, 16), make.indices(16, 256, 2), make(256))
        yield Sample(make(2, 3, 2, 2, 1, 2), make.indices(2, 2, 3, 3), make(2, 3, 2, 1, 2))
        yield Sample(make(3, 4), make.indices(3, 2), make()).named("a 0-D update")
        yield Sample(make(3, 4), make.indices(3, 0, 1), make(0, 4)).named("no indices")
        yield Sample(make(3, 0), make.indices(3, 2, 1), make(2, 0)).named("empty")
        x = np.concatenate([make.extremes(1, 11), make.array(np.zeros((1, 11)))])
        yield Sample(x, np.array([[1]]), make.extremes(1, 11)).named("extremes")
        if make.is_float and not make.gradient:
            yield Sample(make(2), make.indices(1, MANY, 1), make(MANY, low=0.5)).named("a long sum")

    def real_size_samples(self, make):
        sample = Sample(make(5, 3, 2), make.indices(5, 7, 1), make(7, 3, 2))
        return self.stretched(make, sample, "vab n.<v nab")

    def random_sample(self, make):
        shape = make.shape(elements=200)
        depth = int(make.rng.integers(len(shape))) + 1
        index = np.stack([make.indices(size, 2, 3) for size in shape[:depth]], -1)
        return Sample(make(*shape), index, make(2, 3, *shape[depth:]))

    def invalid_samples(self, make):
        yield Sample(make(3, 4), make.indices(3, 2, 1), make(2, 3))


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

    def samples(self, make):
        for accumulate in (False, True):
            yield Sample(make(5, 17), (make.indices(5, 9), unrepeated(make, 17, 9)), make(9), accumulate)
        yield Sample(make(5, 17), (make.indices(2, 9), make.indices(2, 9)), make(9), True).named("repeated")
        yield Sample(make(7, 257), (unrepeated(make, 7, 5, "int32"),), make(5, 257)).exactly()
        yield Sample(make(16, 16), (unrepeated(make, 16, 4)[:, None], unrepeated(make, 16, 3) - 16), make(3))
        yield Sample(make(3, 2, 2, 1, 2), (unrepeated(make, 3, 2), make.indices(2, 2)), make(2, 2, 1, 2))
        yield Sample(make(4, 3), (unrepeated(make, 4, 2),), make()).named("a 0-D value")
        mask = make.rng.permutation(12).reshape(4, 3) < 5
        yield Sample(make(4, 3), (mask,), make(5)).named("a mask")
        yield Sample(make(4, 3), (np.zeros(4, bool),), make(1)).named("nothing masked")
        yield Sample(make(0, 3), (make.indices(1, 0),), make(0, 3)).named("empty")
        yield verbatim(make.extremes(2, 11), (np.array([1]),), make.extremes(11)[::-1])
        if make.is_float and not make.gradient:
            yield Sample(make(2), (make.indices(1, MANY),), make(MANY, low=0.5), True).named("a long sum")

    def real_size_samples(self, make):
        for rows, columns, count in make.lengths("rows columns count=3"):
            index = make.indices(rows, count), make.indices(columns, count)
            yield Sample(make(rows, columns), index, make(count), True)

    def invalid_samples(self, make):
        yield Sample(make(4, 3), (unrepeated(make, 4, 2), unrepeated(make, 3, 3)), make(2))


class TestIndexAdd(OpTest):
    api = paddle.index_add
    inplace_api = paddle.index_add_
    kernels = ["index_add", "index_add_grad"]
    differentiable = [0, 3]
    modes = ["dygraph", "static"]  # it compares the sizes as the graph is built
    axes = "vw n<v nw"

    def reference(self, x, index, axis, value):
        return added(x, (slice(None),) * (axis % x.ndim) + (index,), value)

    def samples(self, make):
        yield Sample(make(5, 17), make.indices(5, 9), 0, make(9, 17))
        for axis in (1, -1):
            yield Sample(make(4, 4, 4), make.indices(3, 4, dtype="int32"), axis, make(4, 4, 4))
        yield Sample(make(5, 257), make.indices(257, 259), 1, make(5, 259))
        yield Sample(make(2, 4, 4, 4, 2), make.indices(4, 5), -3, make(2, 4, 5, 4, 2))
        yield Sample(make(5, 3), make.indices(5, 0), 0, make(0, 3)).named("no indices")

    def random_sample(self, make):
        shape = make.shape(elements=200)
        axis = any_axis(make, len(shape))
        return Sample(make(*shape), make.indices(shape[axis], 4), axis, make(*resized(shape, axis, 4)))


class TestPutAlongAxis(OpTest):
    api = paddle.put_along_axis
    inplace_api = paddle.Tensor.put_along_axis_
    kernels = ["put_along_axis", "put_along_axis_grad"]
    differentiable = [0, 2]
    modes = ["dygraph", "static"]  # it broadcasts the indices in Python, which needs the sizes
    axes = "rc rc<c rc"

    def reference(self, x, index, values, axis, reduce="assign", include_self=True):
        where = list(np.indices(x.shape, sparse=True))
        where[axis] = index
        if reduce == "assign":
            return written(x, tuple(where), values)
        operation = {"add": np.add, "mul": np.multiply}[reduce]
        result = x.copy() if include_self else written(x, tuple(where), operation.identity)
        operation.at(result, tuple(where), values)
        return result

    def samples(self, make):
        def shuffled(axis, count, *shape):
            return np.argsort(make.rng.random(shape), axis).take(range(count), axis)

        yield Sample(make(3, 17), shuffled(1, 5, 3, 17), make(3, 5), 1).exactly()
        yield Sample(make(3, 17), make.indices(4, 3, 5), make(3, 5), 1, reduce="add")
        yield Sample(make(3, 17), make.indices(4, 3, 5), make(3, 5), 1, reduce="add", include_self=False)
        # The gradient divides the product by each factor, so a narrow integer must hold it.
        x, factors = (make(3, size, low=-2, high=2, avoid=[0]) for size in (17, 5))
        yield Sample(x, make.indices(4, 3, 5), factors, -1, reduce="mul")
        yield Sample(make(7, 257), shuffled(0, 5, 7, 257).astype("int32"), make(5, 257), 0).exactly()
        yield Sample(make(2, 4, 4, 4, 2), shuffled(2, 2, 2, 4, 4, 4, 2), make(2, 4, 2, 4, 2), -3).exactly()
        if make.dtype in ("float32", "int64"):  # Paddle turns a number into a tensor of one of these
            yield (
                Sample(make(4, 3), shuffled(0, 2, 4, 1), make.array(11).item(), 0)
                .exactly()
                .named("a number")
                .wrt()
            )
        yield verbatim(make.extremes(2, 11), np.ones((1, 11), "int64"), make.extremes(1, 11)[:, ::-1], 0)


class TestMaskedFill(Movement):
    api, inplace_api = paddle.masked_fill, paddle.masked_fill_
    kernels = ["masked_fill", "masked_fill_grad"]
    differentiable = [0]
    axes = "*"

    def reference(self, x, mask, value):
        return np.where(mask, value, x)

    def reference_grad(self, upstream, x, mask, value):
        return sum_to(upstream * ~mask, x.shape), None, np.sum(upstream * mask)

    def samples(self, make):
        for shape, mask in (
            ((3, 17), (3, 17)),
            ((3, 17), (17,)),
            ((5, 257), (5, 1)),
            ((2, 4, 1, 4, 8), (4, 1, 1, 8)),
            ((), ()),
        ):
            yield Sample(make(*shape), make(*mask, dtype="bool"), make())
        yield Sample(make(3, 1), make(2, 3, 5, dtype="bool"), make()).named("a larger mask")
        yield Sample(make(3, 5), np.tri(3, 5, dtype=bool), make()).wrt(0, 2).named("gradient of the value")
        yield Sample(make(0, 3), make(3, dtype="bool"), make()).named("empty")
        yield verbatim(make.extremes(2, 11), np.array([[True], [False]]), make.extremes(3)[2, ...])
