"""Tensors made from numbers and sizes, and the encodings of an index."""

import math

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.kinds import INDEX_TYPES, is_signed
from npu_tests.families.movement import Movement, verbatim
from op_test_base import OpTest, Sample, device_test
from op_test_base.dtypes import BFLOAT16, FLOATS, HALVES, narrow

import paddle
import paddle.nn.functional as F

SHAPES = ([3, 17], [5, 257], [16, 16], [2, 1, 3, 2, 1, 2], [], [0, 3])


def constants(make):
    """The first is ordinary; the others are lost by a kernel that passes them through a narrower type."""
    if make.dtype == "bool":
        return [True, False]
    if make.is_integer:
        top = int(make.limits.max)
        return [
            -7 if is_signed(make) else 7,
            0,
            min(2**24 + 1, top),
            min(2**53 - 1, top),
        ]  # passed as a float64
    return [-1.375, 0.0, 0.1, np.inf, np.nan, float(make.limits.min)]


def filled(shape, value, dtype):
    return np.full(shape, value, "float64" if dtype in FLOATS else dtype)


def shapes_and_constants(make):
    return [(SHAPES[0], value) for value in constants(make)[1:]]


def shape_and_constant(make):
    """One that float32 holds, since a program hands it to some kernels in that."""
    number = make.real if make.is_float else make.integer
    value = make.flag("value", True) if make.dtype == "bool" else number("value", 2, -3 * is_signed(make), 3)
    return list(make.dims()), value


def where_it_arrives(sample, value):
    """A program hands the value of full_like and fill to the kernel in a float32 tensor."""
    return (
        sample if np.isnan(value) or float(narrow(value, "float32")) == value else sample.only_in("dygraph")
    )


class TestFull(Movement):
    api = paddle.full
    kernels = ["full"]
    reference = filled

    def random_sample(self, make):
        return Sample(*shape_and_constant(make), make.dtype)

    def samples(self, make):
        for shape, value in shapes_and_constants(make):
            yield Sample(shape, value, make.dtype)
        if make.dtype == "int64":
            yield Sample([3], 2**53 + 1, make.dtype).only_in("dygraph")

    def invalid_samples(self, make):
        yield Sample([2, -3], 1.0, make.dtype).only_in("dygraph")


class TestZerosAndOnes(Movement):
    kernels = ["full"]
    dtypes = ["float32", "int64"]

    def api(self, shape, dtype):
        return paddle.zeros(shape, dtype), paddle.ones(shape, dtype)

    def reference(self, shape, dtype):
        return filled(shape, 0, dtype), filled(shape, 1, dtype)

    def random_sample(self, make):
        return Sample(list(make.dims()), make.dtype)


class TestFullWithTensor(Movement):
    kernels = ["full_with_tensor"]

    def api(self, shape, value):
        return paddle._C_ops.full_with_tensor(value, shape, value.dtype)

    def reference(self, shape, value):
        return np.full(shape, value.item(), value.dtype)

    def random_sample(self, make):
        shape, value = shape_and_constant(make)
        return Sample(shape, make.array([value]))

    def samples(self, make):
        for shape, value in shapes_and_constants(make):
            yield Sample(shape, make.array([value]))


class TestEmpty(OpTest):
    """Paddle allocates by itself; the plugin's part is to fill what it was given."""

    @device_test(["fill"], dtypes=["float16", "float32", "int64"])
    def test_has_the_shape_and_dtype_and_can_be_filled(self, make):
        for shape in SHAPES:
            with self.on_device():
                made = [paddle.empty(shape, make.dtype), paddle.empty_like(self.tensor(make(*shape)))]
                for tensor in made:
                    self.assertEqual((tensor.shape, tensor.dtype), (shape, getattr(paddle, make.dtype)))
                    self.assert_close(tensor.fill_(3), filled(shape, 3, make.dtype), exact=True)


class TestFullLike(Movement):
    api = paddle.full_like
    kernels = ["full_like"]

    def reference(self, x, value, dtype):
        return filled(x.shape, value, dtype)

    def random_sample(self, make):
        shape, value = shape_and_constant(make)
        return Sample(make(*shape), value, make.dtype)

    def samples(self, make):
        for shape, value in shapes_and_constants(make):
            yield where_it_arrives(Sample(make(*shape), value, make.dtype), value)
        yield Sample(make(3, 17, dtype="int8"), 1, make.dtype).named("from another dtype")
        yield verbatim(make.extremes(), 0, make.dtype)


class TestFullBatchSizeLike(Movement):
    kernels = ["full_batch_size_like"]

    def api(self, x, shape, value, source=0, target=0):
        place = paddle.framework._current_expected_place()
        return paddle._C_ops.full_batch_size_like(x, shape, x.dtype, value, source, target, place)

    def reference(self, x, shape, value, source=0, target=0):
        return np.full([*shape[:target], x.shape[source], *shape[target + 1 :]], value, x.dtype)

    def random_sample(self, make):
        others = [make.choice([3, 1, 16, 33], "other lengths")] * make.choice([2, 1, 3], "rank of the result")
        make.allow(1 / max(1, math.prod(others[1:]) / 32))  # the result is that much larger than the input
        shape, source = make.dims_and_axis(least=1, signed=False)
        target = make.axis(len(others), "target", signed=False)
        value = make.choice([1, 0, 3][: 2 if make.dtype == "bool" else 3], "value")
        return Sample(make(*shape), others, value, source=source, target=target)

    def samples(self, make):
        for value in constants(make):
            yield Sample(make(3, 5), [-1, 17], value)
        yield Sample(make(0, 5), [-1, 3], 1).named("empty")
        yield verbatim(make.extremes(), [-1, 3], 0)


class TestFill(Movement):
    api = paddle._C_ops.fill
    inplace_api = paddle.Tensor.fill_
    kernels = ["fill", "fill_grad"]

    def reference(self, x, value):
        return np.full_like(x, value)

    def reference_grad(self, upstream, x, value):
        return np.zeros_like(x)

    def random_sample(self, make):
        shape, value = shape_and_constant(make)
        return Sample(make(*shape), value)

    def samples(self, make):
        for shape, value in shapes_and_constants(make):
            if not np.isnan(value):  # which Paddle refuses
                sample = where_it_arrives(Sample(make(*shape), value), value)
                yield sample if abs(value) < 10 else sample.wrt()  # differences would drown in it
        yield verbatim(make.extremes(), 0)


class TestEye(Movement):
    api = paddle.eye
    kernels = ["eye"]

    def reference(self, rows, columns=None, dtype=None):
        return np.eye(rows, columns, dtype="float64" if dtype in FLOATS else dtype)

    def random_sample(self, make):
        rows = make.length("rows")
        if make.flag("square"):
            return Sample(min(rows, 300), dtype=make.dtype)
        return Sample(rows, make.length("columns", 17), dtype=make.dtype)

    def invalid_samples(self, make):
        yield Sample(-1, dtype=make.dtype)


class Progression(Movement):
    """Every step is exact in binary, so neither the elements nor their count depend on rounding."""

    api = paddle.arange

    def reference(self, start, end, step, dtype):
        bounds = [np.asarray(bound).item() for bound in (start, end, step)]
        return np.arange(*bounds, "float64" if dtype in FLOATS else dtype)

    def random_sample(self, make):
        count = make.length(
            "count", 17, most=60 if make.dtype in HALVES else None
        )  # which lack more whole numbers
        start, step = make.integer("start", -5, -64, 64), make.choice([3, 1, -2, -1], "step")
        end = (
            start
            + count * step
            - int(np.sign(step)) * make.flag("ends between steps") * (count > 0 and abs(step) > 1)
        )
        return Sample(*(make.array([bound]) for bound in (start, end, step)), make.dtype)

    def samples(self, make):
        ranges = [(-5, 46, 3), (9, -8, -2), (0, 1031, 1), (0, 256, 1), (4, 5, 7), (3, 3, 1)]
        if make.is_float:
            ranges += [(-1.25, 3, 0.375)]
        if make.dtype in ("float64", "int32", "int64"):
            ranges += [(2**24 + 1, 2**24 + 9, 3)]
        if make.dtype == "int64":
            ranges += [(2**53 + 1, 2**53 + 9, 3)]
        for bounds in ranges:
            yield Sample(*(make.array([bound]) for bound in bounds), make.dtype).named(f"{bounds}")
        yield Sample(make.array(2), make.array(9), make.array(2), make.dtype)
        for bounds in ((-3, 14, 2), (0, 1032, 1), (3, 3, 1)):
            yield Sample(*bounds, make.dtype)

    def invalid_samples(self, make):
        yield Sample(make.array([0]), make.array([5]), make.array([0]), make.dtype)


class TestArange(Progression):
    kernels = ["arange"]
    modes = ["static"]


class TestArangeTensor(Progression):
    kernels = ["arange_tensor"]
    modes = ["dygraph"]


class Range(Progression):
    """Like arange, but the end is included."""

    invalid_samples = None

    def api(self, start, end, step, dtype):
        place = paddle.framework._current_expected_place()
        return paddle._C_ops.range_v2(start, end, step, getattr(paddle, dtype), place)

    def reference(self, start, end, step, dtype):
        start, end, step = (bound.item() for bound in (start, end, step))
        return (start + step * np.arange((end - start) // step + 1)).astype(
            "float64" if dtype in FLOATS else dtype
        )

    def samples(self, make):
        return (sample for sample in super().samples(make) if isinstance(sample.args[0], np.ndarray))


class TestRange(Range):
    kernels = ["range"]
    modes = ["static"]


class TestRangeTensor(Range):
    kernels = ["range_tensor"]
    modes = ["dygraph"]


class TestLinspace(OpTest):
    api = paddle.linspace
    kernels = ["linspace"]
    modes = ["dygraph", "static"]

    def reference(self, start, stop, count, dtype):
        return np.linspace(start.item(), stop.item(), count).astype(start.dtype)

    def random_sample(self, make):
        count = make.length("count", 17, least=1, most=None if make.is_float else 4096)
        start, step = make.integer("start", -7, -64, 64), make.choice([3, 1, -2, 0], "step")
        stop = start + step * (min(count, 33) if make.is_float else count - 1)
        return Sample(make.array([start]), make.array([stop]), count, make.dtype)

    def samples(self, make):
        # The steps are whole numbers: how an integer result is rounded is left open.
        ranges = [
            (-7, 41, 17),
            (9, -23, 17),
            (-515, 1545, 1031),
            (0, 255, 256),
            (3, 9, 1),
            (4, 4, 3),
            (1, 8, 2),
        ]
        if make.is_float:
            ranges += [(-1.3, 2.1, 33), (1000, 1000.5, 7)]
        if make.dtype in ("float64", *INDEX_TYPES):
            ranges += [(2**24 + 1, 2**24 + 9, 5)]
        if make.dtype == "int64":
            ranges += [(2**40, 2**40 + 8, 5)]
        yield Sample(make.array(-7), make.array(41), 17, make.dtype)
        yield Sample(make.array([1]), make.array([5]), 0, make.dtype).named("empty")
        for start, stop, count in ranges:
            yield Sample(make.array([start]), make.array([stop]), count, make.dtype).named(
                f"{start} to {stop}"
            )


class TestLogspace(OpTest):
    api = paddle.logspace
    kernels = ["logspace"]
    modes = ["dygraph", "static"]

    def reference(self, start, stop, count, base, dtype):
        return (base.item() ** np.linspace(start.item(), stop.item(), count)).astype(start.dtype)

    def samples(self, make):
        # Powers of 2 are exact: how an integer result is rounded is left open.
        ranges = [(0, 8, 9, 2), (6, 0, 4, 2), (0, 2, 3, 4), (3, 5, 1, 2), (2, 2, 1031, 2)]
        for start, stop, count, base in ranges + make.is_float * [(-1.25, 2, 33, 3), (1, -1, 256, 0.5)]:
            yield Sample(make.array([start]), make.array([stop]), count, make.array([base]), make.dtype)

    def real_size_samples(self, make):
        for (count,) in make.lengths("count") if make.is_float else ():
            yield Sample(make.array([-1]), make.array([2]), count, make.array([3]), make.dtype)


class TriangleIndices(Movement):
    axes = "0:r 1:c"

    def reference(self, rows, columns, offset, dtype):
        return np.array(type(self).function(rows, offset, columns), dtype)

    def samples(self, make):
        for sizes in ((5, 17, 0), (5, 17, 2), (17, 5, -3), (47, 47, 0), (16, 16, 20), (3, 3, -20), (0, 3, 0)):
            yield Sample(*sizes, make.dtype)


class TestTrilIndices(TriangleIndices):
    api, function, kernels = paddle.tril_indices, np.tril_indices, ["tril_indices"]


class TestTriuIndices(TriangleIndices):
    api, function, kernels = paddle.triu_indices, np.triu_indices, ["triu_indices"]


class Literal:
    """An array that stays on the host, as an attribute of the operator."""

    def __init__(self, array):
        self.array = array

    def __repr__(self):
        return f"numpy {self.array.dtype}{list(self.array.shape)}"


@eager_only(*HALVES, "int8")
class TestAssignValue(Movement):
    kernels = ["assign_value"]

    def api(self, values):
        if values.array.dtype != BFLOAT16:
            return paddle.assign(values.array)
        shape, numbers = list(values.array.shape), values.array.astype(float).ravel().tolist()
        out = paddle.empty(shape, "bfloat16")
        return paddle._C_ops.assign_value_(out, shape, out.dtype, numbers, out.place)

    def reference(self, values):
        return values.array

    def random_sample(self, make):
        return Sample(Literal(make(*make.dims(most=4096))))

    def samples(self, make):
        if make.dtype == "int64":
            yield Sample(Literal(make.array([2**24 + 1, -(2**40) - 1])))  # Paddle passes them as float64
        else:
            yield verbatim(Literal(make.extremes())).only_in("dygraph")
            # A program stores equal attributes once, and so has only one zero.
            yield Sample(Literal(make.extremes())).only_in("static")


class OneHot(Movement):
    api = F.one_hot

    def reference(self, x, depth):
        return (x[..., None] == np.arange(depth)).astype("float32")

    def random_sample(self, make):
        shape, depth = make.dims(ranks=(2, 1, 3, 4, 5, 0), typical=(3, 7)), make.length("depth", 17, least=1)
        return Sample(make(*shape, low=0, high=depth - 1), depth)

    def samples(self, make):
        yield Sample(make(2, low=2049, high=2052), 2053)


class TestOneHot(OneHot):
    kernels = ["one_hot"]


class TestOneHotRaw(OneHot):
    kernels = ["one_hot_raw"]
    modes = ["legacy"]


class SequenceMask(Movement):
    api = F.sequence_mask

    def reference(self, lengths, maxlen=None, dtype="int64"):
        return (np.arange(maxlen or lengths.max()) < lengths[..., None]).astype(dtype)

    def random_sample(self, make):
        shape, longest = (
            make.dims(ranks=(2, 1, 3, 4), typical=(3, 7), least=1),
            make.length("maxlen", 17, least=1),
        )
        lengths = make.array(
            make.indices(min(longest + 3, 256 if make.dtype in HALVES else 2**24), *shape) + 1
        )
        dtype = make.choice(["int64", "float32", "bool", "int32"], "dtype")
        return Sample(lengths, maxlen=longest if make.flag("has maxlen", True) else None, dtype=dtype)

    def samples(self, make):
        def lengths(*shape):
            return make.array(make.indices(20, *shape))

        yield Sample(lengths(), maxlen=21).named("0-D")
        yield Sample(lengths(0), maxlen=3).named("empty")
        yield Sample(make.array([0, -1, min(2**32, int(make.limits.max))]), maxlen=3).named("out of range")


class TestSequenceMask(SequenceMask):
    kernels = ["sequence_mask"]
    modes = ["legacy"]


class TestSequenceMaskScalar(SequenceMask):
    kernels = ["sequence_mask_scalar"]


class TestShardIndex(Movement):
    api = paddle.shard_index
    kernels = ["shard_index"]

    def reference(self, x, index_num, nshards, shard_id, ignore_value=-1):
        shard, within = np.divmod(x, -(-index_num // nshards))
        return np.where(shard == shard_id, within, ignore_value).astype(x.dtype)

    def random_sample(self, make):
        shape, count = make.dims(ranks=(1, 2, 3)), make.integer("index_num", 20, 1, 70_000)
        shards = make.integer("nshards", 3, 1, 9)
        shard, ignored = (
            make.integer("shard_id", 1, 0, shards - 1),
            make.choice([-1, -7, 0, 255], "ignore_value"),
        )
        return Sample(make(*shape, 1, low=0, high=count - 1), count, shards, shard, ignore_value=ignored)

    def samples(self, make):
        def ids(*shape):
            return make(*shape, 1, low=0, high=19)

        yield Sample(2**30 + 2**24 + ids(17), 2**31 - 4, 2, 1).named("past 2^24")

    def invalid_samples(self, make):
        yield Sample(make(3, 1, low=0), 20, 2, 2).raises(ValueError)
        yield Sample(make(3, 2, low=0), 20, 2, 0)


class TestIsEmpty(Movement):
    api = paddle._C_ops.is_empty  # paddle.is_empty refuses float16 in a program
    kernels = ["is_empty"]

    def reference(self, x):
        return np.array(x.size == 0)

    def random_sample(self, make):
        return Sample(make(*make.dims()))

    def samples(self, make):
        yield Sample(make.extremes())


class TestNumel(TestIsEmpty):
    api = paddle.numel
    kernels = ["numel"]

    def reference(self, x):
        return np.array(x.size)
