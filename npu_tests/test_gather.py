"""Reading elements by index or mask. Indices repeat, so the gradients have to add up."""

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.movement import Movement, any_axis, resized, verbatim
from op_test_base import Sample, legacy_op
from op_test_base.dtypes import ALL, COMPLEX

import paddle
import paddle.nn.functional as F

# So many reads of one element that a half-precision sum of their gradients goes visibly wrong.
MANY = 2500


class Gathering(Movement):
    differentiable = [0]


class AlongOneAxis(Gathering):
    def reference(self, x, index, axis=0):
        return np.take(x, index, axis)

    def samples(self, make):
        yield Sample(make(5, 17), make.indices(5, 9))
        for axis in (0, 1, -1):
            yield Sample(make(4, 4, 4), make.indices(4, 7, dtype="int32"), axis=axis).named(
                "later axis" if axis else ""
            )
        yield Sample(make(2, 1031), make.indices(1031, 1029), axis=1).named("later axis")
        yield Sample(make(8, 32), make.indices(8, 8))
        yield Sample(make(2, 1, 3, 4, 2, 2), make.indices(4, 5), axis=-3).named("later axis")
        yield Sample(make(5, 3), make.indices(5, 0)).named("no indices")
        yield Sample(make(0, 3), make.indices(3, 2), axis=1).named("empty")
        yield verbatim(make.extremes(11), np.arange(11)[::-1])
        if make.gradient and make.is_float:
            yield Sample(make(2, 3), make.indices(1, MANY // 2)).named("a long sum")

    def real_size_samples(self, make):
        yield from self.stretched(make, Sample(make(5, 17), make.indices(5, 9)), "vw n<v")
        later = Sample(make(4, 4, 4), make.indices(4, 7), axis=1).named("later axis")
        yield from self.stretched(make, later, "; avb n<v")

    def random_sample(self, make):
        shape = make.shape(elements=200)
        axis = any_axis(make, len(shape))
        return Sample(make(*shape), make.indices(shape[axis], int(make.rng.integers(1, 9))), axis=axis)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make.indices(2, 2), axis=2)


class TestGather(AlongOneAxis):
    api = paddle.gather
    kernels = ["gather", "gather_grad"]
    second_order = True

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(5, 3), make.indices(5)).named("a 0-D index")


class TestIndexSelect(AlongOneAxis):
    api = paddle.index_select
    kernels = ["index_select", "index_select_grad"]


class TestGatherNd(Gathering):
    api = paddle.gather_nd
    kernels = ["gather_nd", "gather_nd_grad"]

    def reference(self, x, index):
        if index.shape[-1] == 0:
            return np.broadcast_to(x, index.shape[:-1] + x.shape)
        return x[tuple(np.moveaxis(index, -1, 0))]

    def samples(self, make):
        yield Sample(make(3, 4, 17), make.indices(3, 11, 2))
        yield Sample(make(3, 4, 17), make.indices(3, 2, 5, 3, dtype="int32"))
        yield Sample(make(5, 257), make.indices(5, 7, 1))
        yield Sample(make(16, 16), make.indices(16, 256, 2))
        yield Sample(make(2, 3, 2, 2, 1, 2), make.indices(2, 2, 1, 3, 4))
        yield Sample(make(3, 4), make.indices(3, 2)).named("a 0-D result")
        yield Sample(make(3, 4), make.indices(3, 5, 2) - 3).named("negative indices")
        yield Sample(make(3, 4), make.indices(3, 2, 0)).named("no coordinates")
        yield Sample(make(3, 4), make.indices(3, 0, 1)).named("no indices")
        yield Sample(make(3, 0), make.indices(3, 2, 1)).named("empty")
        yield verbatim(make.extremes(11), np.arange(11)[::-1, None])
        if make.gradient and make.is_float:
            yield Sample(make(2, 3), make.indices(1, MANY // 2, 1)).named("a long sum")

    def real_size_samples(self, make):
        for rows, columns, width, count in make.lengths("rows columns width count"):
            index = np.stack([make.indices(size, count) for size in (rows, columns)], -1)
            index[-1] = rows - 1, columns - 1
            yield Sample(make(rows, columns, width), index)

    def random_sample(self, make):
        shape = make.shape(elements=200)
        indexed = shape[: int(make.rng.integers(len(shape))) + 1]
        return Sample(make(*shape), np.stack([make.indices(size, 2, 3) for size in indexed], -1))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make.indices(2, 1, 3))


class TestIndexSample(Gathering):
    api = paddle.index_sample
    kernels = ["index_sample", "index_sample_grad"]
    axes = "rv rn<v"

    def reference(self, x, index):
        return np.take_along_axis(x, index, 1)

    def samples(self, make):
        yield Sample(make(3, 17), make.indices(17, 3, 21))
        yield Sample(make(3, 17), make.indices(17, 3, 1, dtype="int32"))
        yield Sample(make(5, 257), make.indices(257, 5, 259))
        yield Sample(make(16, 16), make.indices(16, 16, 16))
        yield Sample(make(0, 3), make.indices(3, 0, 2)).named("empty")
        yield verbatim(make.extremes(1, 11), np.arange(11)[None, ::-1])
        if make.gradient and make.is_float:
            yield Sample(make(2, 2), make.indices(1, 2, MANY)).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make.indices(3, 3, 2))


class TestTakeAlongAxis(Gathering):
    api = paddle.take_along_axis
    kernels = ["take_along_axis", "take_along_axis_grad"]
    axes = "rv rn<v"

    def reference(self, x, index, axis, broadcast=True):
        if not broadcast:
            x = x[tuple(map(slice, resized(index.shape, axis, x.shape[axis])))]
        return np.take_along_axis(x, index, axis)

    def samples(self, make):
        yield Sample(make(3, 17), make.indices(17, 3, 21), 1)
        for axis in (0, -1):
            yield Sample(make(4, 4, 4), make.indices(4, 4, 4, 4, dtype="int32"), axis)
        yield Sample(make(4, 5), make.indices(4, 3, 1), 0).only_in("dygraph", "static")
        yield Sample(make(4, 5), make.indices(5, 2, 3), 1, broadcast=False)
        yield Sample(make(5, 257), make.indices(257, 5, 259), 1, broadcast=False)
        yield Sample(make(2, 4, 1, 4, 4, 2), make.indices(4, 2, 4, 1, 4, 4, 2), -3, broadcast=False)
        yield Sample(make(3, 4), make.indices(4, 3, 0), 1, broadcast=False).named("no indices")
        yield Sample(make(0, 4), make.indices(4, 0, 2), 1, broadcast=False).named("empty")
        yield verbatim(make.extremes(11), np.arange(11)[::-1], 0)
        if make.gradient and make.is_float:
            yield Sample(make(2, 2), make.indices(1, 2, MANY), 1).named("a long sum")

    def random_sample(self, make):
        shape = make.shape(elements=200)
        axis = any_axis(make, len(shape))
        return Sample(
            make(*shape), make.indices(shape[axis], *resized(shape, axis, 3)), axis, broadcast=False
        )

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make.indices(2, 2), 0)


@eager_only("bool", "int16", "int8", "uint8", *COMPLEX)
class TestMaskedSelect(Gathering):
    api = paddle.masked_select
    kernels = ["masked_select", "masked_select_grad"]
    axes = "*"

    def reference(self, x, mask):
        x, mask = np.broadcast_arrays(x, mask)
        return x[mask]

    def samples(self, make):
        def mask(*shape):
            """Half are set, so that another draw has a result of the same size."""
            return (make.rng.permutation(int(np.prod(shape))) % 2 == 0).reshape(shape)

        yield Sample(make(3, 17), mask(3, 17))
        yield Sample(make(3, 17), mask(17))
        yield Sample(make(3, 1), mask(2, 3, 5))
        yield Sample(make(9, 257), mask(9, 257))
        yield Sample(make(2, 4, 1, 4, 4, 2), np.ones((2, 4, 1, 4, 4, 2), bool))
        yield Sample(make(), mask())
        yield Sample(make(2, 3), np.zeros((2, 3), bool)).named("an empty result")
        yield Sample(make(0, 3), mask(0, 3)).named("empty")
        yield verbatim(make.extremes(2, 11), np.arange(22).reshape(2, 11) % 2 == 0)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make(2, 2, dtype="bool"))


class TestEmbedding(Movement):
    api = F.embedding
    kernels = ["embedding", "embedding_grad"]
    dtypes = [..., "int32"]
    differentiable = [1]
    axes = "bt<v vw"

    def reference(self, ids, table, padding_idx=None):
        if padding_idx is None:
            return table[ids]
        return np.where((ids == padding_idx % len(table))[..., None], table.dtype.type(0), table[ids])

    def samples(self, make):
        for padding_idx in (None, 0, 3, -1):
            ids = make.rng.permutation(21).reshape(3, 7) % 5
            yield Sample(ids, make(5, 17), padding_idx=padding_idx)
        yield Sample(make.indices(33, 35, dtype="int32"), make(33, 33))
        yield Sample(make.indices(8, 2, 1, 2, 2), make(8, 32))
        yield Sample(make.indices(4), make(4, 3)).named("a 0-D id")
        yield Sample(make.indices(4, 0, 2), make(4, 3)).named("no ids")
        yield verbatim(np.array([1, 0, 1]), make.extremes(2, 11), padding_idx=0)
        if make.gradient and make.is_float:
            yield Sample(make.indices(1, MANY // 2), make(2, 3)).named("a long sum")

    def random_sample(self, make):
        rows, width = make.rng.integers(2, 20, 2).tolist()
        ids = make.indices(rows, *make.shape(max_rank=3, elements=40))
        return Sample(ids, make(rows, width), padding_idx=make.choice([None, 1, -2]))

    def invalid_samples(self, make):
        yield Sample(make.indices(4, 2), make(4, 3), padding_idx=4).raises(ValueError)
        yield Sample(make.indices(4, 2), make(4))


class TestEmbeddingScaledByFrequency(TestEmbedding):
    """Each row's gradient is divided by how often it was read."""

    kernels = ["embedding", "embedding_with_scaled_gradient_grad"]
    dtypes, except_dtypes = (), {"output": ALL}
    random_sample = invalid_samples = None

    def api(self, ids, table, padding_idx=None):
        return F.embedding(ids, table, padding_idx, scale_grad_by_freq=True)

    def reference_grad(self, upstream, ids, table, padding_idx=None):
        reads = ids.reshape(-1, 1) == np.arange(len(table))
        if padding_idx is not None:
            reads[:, padding_idx] = False
        return None, (reads / np.maximum(reads.sum(0), 1)).T @ upstream.reshape(-1, table.shape[1])

    def samples(self, make):
        return (sample.on_kink() for sample in super().samples(make) if sample.label != "extremes")


class TestLookupTable(TestEmbedding):
    """The older operator, whose ids end in an axis of length 1."""

    kernels = ["lookup_table", "lookup_table_grad"]
    dtypes, modes = (), ["legacy"]
    random_sample = invalid_samples = None
    axes = "bt.<v vw"

    def api(self, ids, table, padding_idx=None):
        padding = -1 if padding_idx is None else padding_idx % table.shape[0]
        return legacy_op("lookup_table", ["Ids", "W"], ["Out"])(ids, table, padding_idx=padding)

    def reference(self, ids, table, padding_idx=None):
        return super().reference(ids[..., 0], table, padding_idx)

    def samples(self, make):
        for sample in super().samples(make):
            sample.args = (sample.args[0].astype("int64")[..., None], sample.args[1])
            yield sample


class TestGatherTree(Movement):
    """Follows each beam back from the last step to the first, through its parents."""

    api = F.gather_tree
    kernels = ["gather_tree"]
    modes = ["dygraph", "static"]  # it compares the shapes as the graph is built
    axes = "tbw tbw<w t=..16385"

    def reference(self, ids, parents):
        paths, beams = ids.copy(), np.indices(ids.shape[1:])[1]
        for step in reversed(range(len(ids))):
            paths[step], beams = (np.take_along_axis(each[step], beams, 1) for each in (ids, parents))
        return paths

    def samples(self, make):
        for shape in ((5, 3, 7), (33, 5, 7), (4, 8, 8), (1, 1, 1)):
            yield Sample(make(*shape), make.indices(shape[2], *shape, dtype=make.dtype))
        yield verbatim(make.extremes(3, 2, 2), make.indices(2, 3, 2, 2, dtype=make.dtype))
