"""Operators that give the same elements another shape or order, or repeat them."""

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.movement import Movement, any_axis, verbatim
from npu_tests.families.windows import channels_first, in_format
from op_test_base import Sample, legacy_op

import paddle
import paddle.nn.functional as F
from paddle import _C_ops


def squeezed(x, axis=None):
    """Unlike NumPy, Paddle leaves a named axis alone if its size is not 1."""
    axes = range(x.ndim) if axis in (None, []) else np.atleast_1d(axis)
    return x.squeeze(tuple(axis for axis in axes if x.ndim and x.shape[axis] == 1))


def unsqueezed(x, axis):
    """Each axis counts in the shape that those before it have made."""
    for position in np.atleast_1d(axis):
        x = np.expand_dims(x, position)
    return x


class TestSqueeze(Movement):
    api = paddle.squeeze
    kernels = ["squeeze", "squeeze_grad"]
    second_order = True
    reference = squeezed
    axes = "a.b.; ..b"

    def samples(self, make):
        yield Sample(make(3, 1, 17, 1), axis=1)
        yield Sample(make(5, 1, 257), axis=-2)
        for axis in (None, [-1, 1], [0, 3]):
            yield Sample(make(3, 1, 17, 1), axis=axis)
        yield Sample(make(2, 1, 8, 1, 4, 4), axis=[3])
        yield Sample(make(1, 1))
        yield Sample(make(), axis=0)
        yield Sample(make(0, 1, 3), axis=1).named("empty")
        yield verbatim(make.extremes(1, 11), axis=0)

    def invalid_samples(self, make):
        yield Sample(make(2, 1), axis=2)


class TestUnsqueeze(Movement):
    api = paddle.unsqueeze
    kernels = ["unsqueeze", "unsqueeze_grad"]
    second_order = True
    reference = unsqueezed
    axes = "*"

    def samples(self, make):
        for axis in (1, -1, [2, 0]):
            yield Sample(make(3, 17), axis=axis)
        yield Sample(make(5, 257), axis=0)
        yield Sample(make(2, 8, 1, 4, 4), axis=-3)
        yield Sample(make(), axis=0)
        yield Sample(make(0, 3), axis=1).named("empty")
        yield verbatim(make.extremes(), axis=0)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=3)


class WithXShape(Movement):
    """The second output only carries the input's shape to the gradient, and has no values."""

    modes = ["legacy"]
    axes = "a.b.; ..b; .b..."

    def api(self, x, axes):
        return legacy_op(self.op_type, ["X"], ["Out", "XShape"])(x, axes=axes)[0]

    def samples(self, make):
        for axes in ([1], [-1], [1, 3]):
            yield Sample(make(3, 1, 17, 1), axes)
        yield Sample(make(5, 1, 257), [1])
        yield Sample(make(1, 8, 2, 4, 4), [0])
        yield Sample(make(), [0])
        yield Sample(make(0, 1, 3), [1]).named("empty")
        yield verbatim(make.extremes(1, 11), [0])


class TestSqueezeWithXShape(WithXShape):
    op_type = "squeeze2"
    kernels = ["squeeze_with_xshape"]
    reference = squeezed

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(3, 1, 17, 1), [])


class TestUnsqueezeWithXShape(WithXShape):
    op_type = "unsqueeze2"
    kernels = ["unsqueeze_with_xshape"]
    reference = unsqueezed


class Reshaping(Movement):
    axes = "abc"

    def reference(self, x, shape):
        """A 0 keeps the size that the input has there."""
        return x.reshape([x.shape[axis] if size == 0 and x.size else size for axis, size in enumerate(shape)])

    def samples(self, make):
        for shape in ([0, -1], [17, 6], [-1, 0, 17, 1], [-1]):
            yield Sample(make(2, 3, 17), shape)
        yield Sample(make(5, 257), [257, 5])
        yield Sample(make(2, 2, 4, 2, 4, 2), [16, 16])
        yield Sample(make(1, 1), [])
        yield Sample(make(), [1, -1])
        yield Sample(make(0, 6), [0, 2, 3]).named("empty")
        yield verbatim(make.extremes(2, 6), [3, 4])

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [4, 2])
        yield Sample(make(2, 3), [-1, -1])


class TestReshape(Reshaping):
    api = paddle.reshape
    kernels = ["reshape", "reshape_grad"]
    second_order = True


class TestReshapeWithXShape(Reshaping):
    kernels = ["reshape_with_xshape"]
    modes = ["legacy"]

    def api(self, x, shape):
        return legacy_op("reshape2", ["X"], ["Out", "XShape"])(x, shape=shape)[0]


class TestFlatten(Movement):
    api = paddle.flatten
    kernels = ["flatten", "flatten_grad"]
    axes = "*"

    def reference(self, x, start_axis=0, stop_axis=-1):
        start, stop = start_axis % (x.ndim or 1), stop_axis % (x.ndim or 1) + 1
        return x.reshape(*x.shape[:start], np.prod(x.shape[start:stop], dtype=int), *x.shape[stop:])

    def samples(self, make):
        for start, stop in ((1, -1), (0, 1), (-3, 2)):
            yield Sample(make(2, 3, 5, 7), start_axis=start, stop_axis=stop)
        yield Sample(make(5, 257))
        yield Sample(make(2, 2, 4, 2, 4, 2), start_axis=2, stop_axis=4)
        yield Sample(make())
        yield Sample(make(2, 0, 3), start_axis=1).named("empty")
        yield verbatim(make.extremes(2, 6))


class TestFlattenWithXShape(TestFlatten):
    kernels = ["flatten_with_xshape"]
    modes = ["legacy"]

    def api(self, x, start_axis=0, stop_axis=-1):
        operator = legacy_op("flatten_contiguous_range", ["X"], ["Out", "XShape"])
        return operator(x, start_axis=start_axis, stop_axis=stop_axis)[0]


class TestTranspose(Movement):
    api = paddle.transpose
    kernels = ["transpose", "transpose_grad"]
    second_order = True
    reference = np.transpose
    axes = "*"

    def samples(self, make):
        # A rotation is not its own inverse, so the gradient has to invert it.
        yield Sample(make(3, 5, 17), [1, 2, 0])
        for perm in ([2, 0, 1], [0, -1, 1], [0, 1, 2]):
            yield Sample(make(3, 3, 3), perm)
        yield Sample(make(33, 65), [1, 0])
        yield Sample(make(2, 16, 4, 4), [0, 2, 3, 1])
        yield Sample(make(2, 3, 1, 2, 5, 2), [4, 0, 5, 2, 1, 3])
        yield Sample(make(), [])
        yield Sample(make(2, 0, 3), [2, 0, 1]).named("empty")
        yield verbatim(make.extremes(3, 4), [1, 0])

    def random_sample(self, make):
        shape = make.shape(max_rank=6)
        return Sample(make(*shape), make.rng.permutation(len(shape)).tolist())

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [0, 2])


class TestTransLayoutGrad(TestTranspose):
    """The gradient of the transposes that Paddle inserts when it tunes the layout."""

    kernels = ["trans_layout_grad"]
    modes = ["dygraph", "static"]
    second_order, random_sample, invalid_samples = False, None, None

    def api(self, upstream, perm):
        x = paddle.empty([upstream.shape[axis] for axis in self.inverse(perm)], upstream.dtype)
        return _C_ops.trans_layout_grad(x, upstream, perm)

    def inverse(self, perm):
        return np.argsort(np.mod(perm, len(perm) or 1))

    def reference(self, upstream, perm):
        return upstream.transpose(self.inverse(perm))


class TestTransferLayout(Movement):
    kernels = ["transfer_layout"]
    modes = ["legacy"]
    NHWC, NCHW = 1, 2
    axes = "*"

    def api(self, x, source, target):
        return legacy_op("transfer_layout", ["X"], ["Out"])(x, src_layout=source, dst_layout=target)

    def reference(self, x, source, target):
        return x.transpose(0, 2, 3, 1) if target == self.NHWC else x.transpose(0, 3, 1, 2)

    def samples(self, make):
        for shape in ((2, 3, 5, 7), (1, 17, 9, 11), (1, 16, 4, 4)):
            yield Sample(make(*shape), self.NCHW, self.NHWC)
        yield verbatim(make.extremes(1, 2, 3, 2), self.NCHW, self.NHWC)


class TestMoveaxis(Movement):
    api = paddle.moveaxis
    kernels = ["transpose", "transpose_grad"]
    dtypes = ["float32"]
    reference = np.moveaxis

    def samples(self, make):
        for source, destination in ((0, -1), (-1, 1), ([0, 1], [-1, 0]), ([3, 0, 1], [1, 2, 0])):
            yield Sample(make(2, 3, 4, 5), source, destination)


class Expansion(Movement):
    def samples(self, make):
        for x, shape in (
            (make(3, 1), [3, 17]),
            (make(3, 1), [2, 3, 5]),
            (make(1, 1031), [3, 1031]),
            (make(16), [16, 16]),
            (make(2, 1, 3, 1, 1), [2, 2, 2, 3, 1, 3]),
            (make(2, 3), [2, 3]),
            (make(), [2, 3]),
            (make(), []),
        ):
            yield self.to(x, shape, make)
        yield self.to(make(1, 3), [0, 3], make).named("empty")
        yield self.to(make.extremes(11, 1), [11, 2], make).named("extremes").exactly(signed_zeros=True)
        if make.gradient and make.is_float:
            yield self.to(make(1, 2), [2500, 2], make).named("a long sum")

    def real_size_samples(self, make):
        for rows, columns in make.lengths("rows columns"):
            yield self.to(make(rows, 1), [rows, columns], make)
            yield self.to(make(1, columns), [rows, columns], make)

    def random_sample(self, make):
        shape = make.shape()
        return self.to(make(*(make.choice([1, size]) for size in shape)), list(shape), make)

    def invalid_samples(self, make):
        yield self.to(make(2, 3), [4, 3], make)
        yield self.to(make(2, 3), [3], make)


@eager_only(gradients=["bool"])
class TestExpand(Expansion):
    api = paddle.expand
    kernels = ["expand", "expand_grad"]
    second_order = True

    def reference(self, x, shape):
        """A -1 keeps the size that the input has there."""
        kept = (1,) * (len(shape) - x.ndim) + x.shape
        return np.broadcast_to(x, [old if size == -1 else size for old, size in zip(kept, shape)])

    def to(self, x, shape, make):
        return Sample(x, shape)

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(3, 1), [2, -1, 4])


class TestExpandAs(Expansion):
    api = paddle.expand_as
    kernels = ["expand_as", "expand_as_grad"]
    dtypes = [..., "int8", "uint8"]
    differentiable = [0]

    def reference(self, x, y):
        return np.broadcast_to(x, y.shape)

    def to(self, x, shape, make):
        return Sample(x, make(*shape))


class TestTile(Movement):
    kernels = ["tile", "tile_grad"]
    second_order = True
    reference = np.tile

    def api(self, x, repeats):
        # In a program, paddle.tile refuses the gradient of a bool tensor, and the narrow integers.
        is_refused = x.dtype in (paddle.bool, paddle.int16, paddle.int8, paddle.uint8)
        return (_C_ops.tile if is_refused else paddle.tile)(x, repeats)

    def samples(self, make):
        for repeats in ([2, 3], [3], [2, 1, 2], [1, 1]):
            yield Sample(make(3, 17), repeats)
        yield Sample(make(1031), [2])
        yield Sample(make(16, 16), [2, 1])
        yield Sample(make(2, 1, 3, 1, 2, 2), [1, 2, 1, 3, 2, 1])
        yield Sample(make(), [3])
        yield Sample(make(), [])
        yield Sample(make(0, 3), [2, 2]).named("empty")
        yield verbatim(make.extremes(), [2, 1])
        if make.gradient and make.is_float:
            yield Sample(make(2), [2500]).named("a long sum")

    def real_size_samples(self, make):
        for rows, columns, repeats in make.lengths("rows columns repeats"):
            yield Sample(make(rows, columns), [repeats, 2])

    def random_sample(self, make):
        return Sample(
            make(*make.shape(elements=60)), make.rng.integers(1, 4, make.choice([1, 2, 3])).tolist()
        )

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [2, -2])


class TestLegacyExpand(TestTile):
    """The older `expand` repeats each axis, as `tile` does."""

    kernels = ["legacy_expand", "legacy_expand_grad"]
    modes = ["legacy"]
    second_order, random_sample, invalid_samples = False, None, None

    def api(self, x, repeats):
        (out,) = legacy_op("expand", ["X"], ["Out"])(x, expand_times=repeats)
        out.desc.set_shape([size * times for size, times in zip(x.shape, repeats)])  # Paddle declares another
        return out

    def reference_grad(self, upstream, x, repeats):
        return upstream.reshape(np.ravel([repeats, x.shape], "F")).sum(tuple(range(0, 2 * x.ndim, 2)))

    def samples(self, make):
        return (each for each in super().samples(make) if 0 < each.args[0].ndim == len(each.args[1]))


class TestBroadcastTensors(Movement):
    api = paddle.broadcast_tensors
    kernels = ["broadcast_tensors", "broadcast_tensors_grad"]
    modes = ["dygraph", "static"]  # it compares the sizes in Python
    axes = "a. .b"

    def reference(self, tensors):
        return list(np.broadcast_arrays(*tensors))

    def samples(self, make):
        for shapes in (
            [(3, 1), (1, 17)],
            [(2, 1, 5), (3, 1), (5,)],
            [(1, 1031), (2, 1)],
            [(2, 1, 4, 1, 4), (4, 1, 2, 1)],
            [(), (3,)],
            [(0, 1), (1, 3)],
        ):
            yield Sample([make(*shape) for shape in shapes]).together()
        yield verbatim([make.extremes(11, 1), make(2)])


@eager_only("bfloat16")
class TestRepeatInterleave(Movement):
    api = paddle.repeat_interleave
    kernels = ["repeat_interleave", "repeat_interleave_grad"]
    differentiable = [0]
    reference = np.repeat

    def repeats(self, make, size):
        return 3

    def samples(self, make):
        for shape, axis in (((3, 17), 1), ((4, 4), 0), ((4, 4), -1), ((2, 521), 1), ((2, 4, 1, 4, 8), -4)):
            yield Sample(make(*shape), self.repeats(make, shape[axis]), axis)
        yield Sample(make(2, 3), self.repeats(make, 6), None)
        yield Sample(make(0, 3), self.repeats(make, 3), 1).named("empty")
        yield verbatim(make.extremes(11), self.repeats(make, 11), 0)

    def real_size_samples(self, make):
        for shape in make.lengths("rows columns=4"):
            yield Sample(make(*shape), self.repeats(make, shape[1]), 1)


class TestRepeatInterleaveByTensor(TestRepeatInterleave):
    kernels = ["repeat_interleave_with_tensor_index", "repeat_interleave_with_tensor_index_grad"]
    modes = ["dygraph"]  # in a program, the size of the result is unknown to its upstream gradient

    def repeats(self, make, size):
        return make.rng.permutation(size).astype("int32" if size == 4 else "int64") % 4


class TestFlip(Movement):
    api = paddle.flip
    kernels = ["flip"]
    axes = "*"

    def reference(self, x, axis):
        return np.flip(x, axis)

    def samples(self, make):
        for axis in (-1, 0, [1], [0, -1], []):
            yield Sample(make(3, 5, 17), axis)
        yield Sample(make(5, 257), [1, 0])
        yield Sample(make(2, 4, 1, 4, 2, 4), [1, -2, 5])
        yield Sample(make(), [])
        yield Sample(make(0, 3), 1).named("empty")
        yield verbatim(make.extremes(), 0)

    def random_sample(self, make):
        shape = make.shape()
        return Sample(make(*shape), any_axis(make, len(shape)))


class TestReverse(TestFlip):
    kernels = ["reverse"]

    def api(self, x, axis):
        return _C_ops.reverse(x, np.ravel(axis).tolist())

    def samples(self, make):
        return (sample for sample in super().samples(make) if sample.args[1] != [])


class TestRoll(Movement):
    api = paddle.roll
    kernels = ["roll", "roll_grad"]
    axes = "*"

    def reference(self, x, shifts, axis=None):
        return np.roll(x, shifts, axis)

    def samples(self, make):
        for shifts, axis in ((3, -1), (-2, 1), (4, None), ([1, -40], [0, 2]), (17, 2)):
            yield Sample(make(3, 5, 17), shifts, axis=axis)
        yield Sample(make(5, 257), 100, axis=1)
        yield Sample(make(2, 4, 1, 4, 2, 4), [1, 3], axis=[-3, 1])
        yield Sample(make(0, 3), 1, axis=1).named("empty")
        yield verbatim(make.extremes(), 2)

    def random_sample(self, make):
        shape = make.shape()
        return Sample(make(*shape), int(make.rng.integers(-50, 50)), axis=any_axis(make, len(shape)))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), 1, axis=2)


class Shuffle(Movement):
    """Rearranges the pixels and channels of images. A subclass gives `shuffled(x, factor)` for NCHW."""

    formats = ("NCHW", "NHWC")

    def reference(self, x, factor, data_format="NCHW"):
        return in_format(self.shuffled(channels_first(x, data_format), factor), data_format)

    def samples(self, make):
        for data_format in self.formats:
            for factor in (2, 3):
                yield Sample(in_format(make(2, 36, 6, 6), data_format).copy(), factor, data_format).named(
                    "36 channels"
                )
        yield Sample(make(1, 16, 4, 4), 4)
        yield Sample(make(3, 9, 3, 15), 3)
        yield Sample(make(0, 4, 2, 2), 2).named("empty")
        yield verbatim(make.extremes(1, 4, 2, 2), 2)


class TestPixelShuffle(Shuffle):
    api = F.pixel_shuffle
    kernels = ["pixel_shuffle", "pixel_shuffle_grad"]
    axes = "nChw C=4"

    def shuffled(self, x, factor):
        batch, channels, height, width = x.shape
        blocks = x.reshape(batch, channels // factor**2, factor, factor, height, width)
        return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(*blocks.shape[:2], height * factor, width * factor)


class TestPixelUnshuffle(Shuffle):
    api = F.pixel_unshuffle
    kernels = ["pixel_unshuffle", "pixel_unshuffle_grad"]
    axes = "ncHW H=2 W=2"

    def shuffled(self, x, factor):
        batch, channels, height, width = x.shape[0], x.shape[1], x.shape[2] // factor, x.shape[3] // factor
        blocks = x.reshape(batch, channels, height, factor, width, factor)
        return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(batch, channels * factor**2, height, width)


class TestChannelShuffle(Shuffle):
    api = F.channel_shuffle
    kernels = ["channel_shuffle", "channel_shuffle_grad"]
    axes = "nChw C=4"

    def shuffled(self, x, groups):
        return x[:, np.arange(x.shape[1]).reshape(groups, -1).T.ravel()]


class TestShuffleChannel(TestChannelShuffle):
    kernels = ["shuffle_channel", "shuffle_channel_grad"]
    formats = ["NCHW"]

    def real_size_samples(self, make):
        """Paddle's gradient is right only for as many groups as there are channels in each."""
        yield from self.stretched(make, Sample(make(2, 4, 3, 3), 2), "n.hw")
        yield Sample(make(1, 257**2, 1, 2), 257)

    def api(self, x, groups, data_format="NCHW"):
        return _C_ops.shuffle_channel(x, groups)

    def reference_grad(self, upstream, x, groups, data_format="NCHW"):
        return self.shuffled(upstream, x.shape[1] // groups)


class TestTemporalShift(Shuffle):
    """In each clip of so many frames, a quarter of the channels come from the last frame and one from
    the next.
    """

    kernels = ["temporal_shift", "temporal_shift_grad"]
    axes = "NChw N=3 C=4 h=1 w=1"

    def api(self, x, frames, data_format="NCHW", ratio=0.25):
        return F.temporal_shift(x, frames, ratio, data_format=data_format)

    def reference(self, x, frames, data_format="NCHW", ratio=0.25):
        x = channels_first(x, data_format)
        clips = x.reshape(len(x) // frames, frames, *x.shape[1:])
        padded = np.pad(clips, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
        one, two = int(x.shape[1] * ratio), int(x.shape[1] * 2 * ratio)
        parts = padded[:, :-2, :one], padded[:, 2:, one:two], clips[:, :, two:]
        return in_format(np.concatenate(parts, 2).reshape(x.shape), data_format)

    def samples(self, make):
        for frames, data_format, ratio in ((3, "NCHW", 0.25), (2, "NCHW", 0.375), (3, "NHWC", 0.25)):
            yield Sample(make(6, 9, 3, 9), frames, data_format, ratio)
        yield Sample(make(4, 16, 2, 2), 4)
        yield Sample(make(0, 4, 2, 2), 2).named("empty")
        yield verbatim(make.extremes(2, 4, 2, 2), 2)
