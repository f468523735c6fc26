"""Reading elements by index or mask. Indices repeat, so the gradients have to add up."""

import numpy as np

from npu_tests.families.adjust import each_sample, eager_only, stated_gradient
from npu_tests.families.elementwise import broadcast_shapes
from npu_tests.families.movement import (
    ROWS,
    WIDTH,
    Movement,
    chosen_indices,
    coordinates,
    out_of_range,
    resized,
    verbatim,
)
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

    def random_sample(self, make):
        shape, axis = make.dims_and_axis(least_along=1)
        index = chosen_indices(make, shape[axis], make.length("count", 9, beside="along"))
        return Sample(make.values("x", shape), index, axis=axis).tagged("later axis", axis % len(shape))

    def samples(self, make):
        yield Sample(make(0, 3), make.indices(3, 2), axis=1).named("empty")
        yield verbatim(make.extremes(11), np.arange(11)[::-1])
        if make.gradient and make.is_float:
            yield Sample(make(2, 3), make.indices(1, MANY // 2)).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make.indices(2, 2), axis=2)

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(make(ROWS, WIDTH), index, axis=0))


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

    def random_sample(self, make):
        make.allow(8)
        shape = make.dims(ranks=(3, 1, 2, 4, 5, 6), least=1)
        return Sample(make.values("x", shape), coordinates(make, shape, may_be_negative=True))

    def samples(self, make):
        yield Sample(make(3, 4), make.indices(3, 2, 0)).named("no coordinates")
        yield Sample(make(3, 0), make.indices(3, 2, 1)).named("empty")
        yield verbatim(make.extremes(11), np.arange(11)[::-1, None])
        if make.gradient and make.is_float:
            yield Sample(make(2, 3), make.indices(1, MANY // 2, 1)).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make.indices(2, 1, 3))

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(make(ROWS, WIDTH), index[:, None]))


class TestIndexSample(Gathering):
    api = paddle.index_sample
    kernels = ["index_sample", "index_sample_grad"]

    def reference(self, x, index):
        return np.take_along_axis(x, index, 1)

    def random_sample(self, make):
        rows, width = make.length("rows"), make.length("width", 17, least=1)
        index = chosen_indices(make, width, rows, make.length("count", 21, least=1, beside="width"))
        return Sample(make.values("x", (rows, width)), index)

    def samples(self, make):
        yield verbatim(make.extremes(1, 11), np.arange(11)[None, ::-1])
        if make.gradient and make.is_float:
            yield Sample(make(2, 2), make.indices(1, 2, MANY)).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make.indices(3, 3, 2))

    def bad_index_samples(self, make):
        """Only from the first and the last row does a near index lead outside."""
        return out_of_range(lambda index: Sample(make(WIDTH, ROWS), np.tile(index, (WIDTH, 1))))


class TestTakeAlongAxis(Gathering):
    api = paddle.take_along_axis
    kernels = ["take_along_axis", "take_along_axis_grad"]

    def reference(self, x, index, axis, broadcast=True):
        if not broadcast:
            x = x[tuple(map(slice, resized(index.shape, axis, x.shape[axis])))]
        return np.take_along_axis(x, index, axis)

    def random_sample(self, make):
        shape, axis = make.dims_and_axis(least=1)
        wanted = resized(shape, axis, make.length("count", 21, least=1, beside="along"))
        other = make.choice(["the same", "broadcast", "shorter"], "other axes of the index")
        if other != "the same":
            rest = [1 if other == "broadcast" else (size + 1) // 2 for size in shape]
            wanted = resized(rest, axis, wanted[axis])
        x, index = make.values("x", shape), chosen_indices(make, shape[axis], *wanted)
        return Sample(x, index, axis, broadcast=other == "broadcast").only_in("dygraph", "static")

    def samples(self, make):
        yield Sample(make(3, 4), make.indices(4, 3, 0), 1, broadcast=False).named("no indices")
        yield Sample(make(0, 4), make.indices(4, 0, 2), 1, broadcast=False).named("empty")
        yield verbatim(make.extremes(11), np.arange(11)[::-1], 0)
        if make.gradient and make.is_float:
            yield Sample(make(2, 2), make.indices(1, 2, MANY), 1).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make.indices(2, 2), 0)

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(make(ROWS, WIDTH), np.tile(index[:, None], WIDTH), 0))


@eager_only("bool", "int16", "int8", "uint8", *COMPLEX)
class TestMaskedSelect(Gathering):
    api = paddle.masked_select
    kernels = ["masked_select", "masked_select_grad"]

    def reference(self, x, mask):
        x, mask = np.broadcast_arrays(x, mask)
        return x[mask]

    def random_sample(self, make):
        x_shape, shape = broadcast_shapes(make, make.dims())
        share, size = make.choice([0.5, 1, 0, 0.03], "share that is set"), int(np.prod(shape))
        mask = (make.rng.permutation(size) < share * size).reshape(shape)
        return Sample(make.values("x", x_shape), np.asarray(mask))

    def samples(self, make):

        yield verbatim(make.extremes(2, 11), np.arange(22).reshape(2, 11) % 2 == 0)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), make(2, 2, dtype="bool"))


class TestEmbedding(Movement):
    api = F.embedding
    kernels = ["embedding", "embedding_grad"]
    dtypes = [..., "int32"]
    differentiable = [1]

    def reference(self, ids, table, padding_idx=None):
        if padding_idx is None:
            return table[ids]
        return np.where((ids == padding_idx % len(table))[..., None], table.dtype.type(0), table[ids])

    def random_sample(self, make):
        make.allow(4)
        rows, width = make.length("rows", 5, least=1, beside="ids[-1]"), make.length("width", 17, least=1)
        ids = chosen_indices(make, rows, *make.dims("ids", (2, 1, 0, 3, 4), typical=(3, 7)))
        padding = make.integer("padding_idx", 0, -rows, rows - 1) if make.flag("has padding_idx") else None
        if padding is not None and ids.size > 1:
            ids.flat[make.rng.integers(ids.size, size=1 + ids.size // 8)] = padding % rows
        return Sample(ids, make.values("table", (rows, width)), padding_idx=padding)

    def samples(self, make):
        yield verbatim(np.array([1, 0, 1]), make.extremes(2, 11), padding_idx=0)
        if make.gradient and make.is_float:
            yield Sample(make.indices(1, MANY // 2), make(2, 3)).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make.indices(4, 2), make(4, 3), padding_idx=4).raises(ValueError)
        yield Sample(make.indices(4, 2), make(4))

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(index, make(ROWS, WIDTH)))


@stated_gradient
class TestEmbeddingScaledByFrequency(TestEmbedding):
    """Each row's gradient is divided by how often it was read."""

    kernels = ["embedding", "embedding_with_scaled_gradient_grad"]
    dtypes, except_dtypes = (), {"output": ALL}
    invalid_samples = bad_index_samples = None

    def api(self, ids, table, padding_idx=None):
        return F.embedding(ids, table, padding_idx, scale_grad_by_freq=True)

    def reference_grad(self, upstream, ids, table, padding_idx=None):
        total = np.zeros_like(table)
        np.add.at(total, ids.ravel(), upstream.reshape(-1, table.shape[1]))
        if padding_idx is not None:
            total[padding_idx] = 0
        return None, total / np.maximum(np.bincount(ids.ravel(), minlength=len(table)), 1)[:, None]

    def samples(self, make):
        return (sample for sample in super().samples(make) if sample.label != "extremes")


def with_a_last_axis(sample, make):
    sample.args = (sample.args[0].astype("int64")[..., None], sample.args[1])
    return sample


@each_sample(with_a_last_axis)
class TestLookupTable(TestEmbedding):
    """The older operator, whose ids end in an axis of length 1."""

    kernels = ["lookup_table", "lookup_table_grad"]
    dtypes, modes = (), ["legacy"]
    invalid_samples = bad_index_samples = None

    def api(self, ids, table, padding_idx=None):
        padding = -1 if padding_idx is None else padding_idx % table.shape[0]
        return legacy_op("lookup_table", ["Ids", "W"], ["Out"])(ids, table, padding_idx=padding)

    def reference(self, ids, table, padding_idx=None):
        return super().reference(ids[..., 0], table, padding_idx)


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
