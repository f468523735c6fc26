"""Operators that give the same elements another shape or order, or repeat them."""

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.elementwise import expanded_from
from npu_tests.families.movement import Movement, verbatim
from npu_tests.families.reduction import shape_and_axes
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


def with_axes_of_one(make):
    """A shape, and the axes of length 1 that were put into it."""
    shape, axes = list(make.dims(ranks=(2, 1, 3, 4, 0))), []
    for name in ("axis", "further axis")[: make.choice([1, 2], "axes of one")]:
        position = make.axis(len(shape) + 1, name, signed=False)
        axes = [each + (each >= position) for each in axes] + [position]
        shape.insert(position, 1)
    return shape, [each - len(shape) for each in axes] if make.flag("from the end") else axes


def to_squeeze(make):
    shape, axes = with_axes_of_one(make)
    named = make.choice({"those": axes, "none": [], "every axis": list(range(len(shape)))}, "named")
    return make.values("x", shape), named


def to_unsqueeze(make):
    shape = make.dims(ranks=(2, 1, 3, 4, 0))
    axes = [make.axis(len(shape) + 1)] + (
        [make.axis(len(shape) + 2, "further axis")] if make.flag("two axes") else []
    )
    return make.values("x", shape), axes


class TestSqueeze(Movement):
    api = paddle.squeeze
    kernels = ["squeeze", "squeeze_grad"]
    second_order = True
    reference = squeezed

    def random_sample(self, make):
        x, axes = to_squeeze(make)
        return Sample(x, axis=axes or None)

    def samples(self, make):
        yield Sample(make(), axis=0)
        yield verbatim(make.extremes(1, 11), axis=0)

    def invalid_samples(self, make):
        yield Sample(make(2, 1), axis=2)


class TestUnsqueeze(Movement):
    api = paddle.unsqueeze
    kernels = ["unsqueeze", "unsqueeze_grad"]
    second_order = True
    reference = unsqueezed

    def random_sample(self, make):
        x, axes = to_unsqueeze(make)
        return Sample(x, axis=axes)

    def samples(self, make):
        yield verbatim(make.extremes(), axis=0)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=3)


class WithXShape(Movement):
    """The second output only carries the input's shape to the gradient, and has no values."""

    modes = ["legacy"]

    def api(self, x, axes):
        return legacy_op(self.op_type, ["X"], ["Out", "XShape"])(x, axes=axes)[0]

    def samples(self, make):
        yield Sample(make(), [0])
        yield verbatim(make.extremes(1, 11), [0])


class TestSqueezeWithXShape(WithXShape):
    op_type = "squeeze2"
    kernels = ["squeeze_with_xshape"]
    reference = squeezed

    def random_sample(self, make):
        return Sample(*to_squeeze(make))


class TestUnsqueezeWithXShape(WithXShape):
    op_type = "unsqueeze2"
    kernels = ["unsqueeze_with_xshape"]
    reference = unsqueezed

    def random_sample(self, make):
        return Sample(*to_unsqueeze(make))


class Reshaping(Movement):
    def reference(self, x, shape):
        """A 0 keeps the size that the input has there."""
        return x.reshape([x.shape[axis] if size == 0 and x.size else size for axis, size in enumerate(shape)])

    def random_sample(self, make):
        x = make.values("x", make.dims(ranks=(3, 1, 2, 4, 5, 6, 0), least=1))
        shape = list(x.shape)
        targets = {
            "the first kept": [0, -1] if shape else [1, -1],
            "flat": [-1],
            "reversed": shape[::-1],
            "the last two joined": [*shape[:-2], int(np.prod(shape[-2:]))],
            "with axes of one": [1, *shape[-3:], -1],
        }
        return Sample(x, make.choice(targets, "shape"))

    def samples(self, make):
        yield Sample(make(1, 1), [])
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

    def reference(self, x, start_axis=0, stop_axis=-1):
        start, stop = start_axis % (x.ndim or 1), stop_axis % (x.ndim or 1) + 1
        return x.reshape(*x.shape[:start], np.prod(x.shape[start:stop], dtype=int), *x.shape[stop:])

    def random_sample(self, make):
        shape = make.dims(ranks=(4, 1, 2, 3, 5, 6))
        start = make.integer("start", 1, 0, len(shape) - 1)
        stop, back = make.integer("stop", 2, start, len(shape) - 1), len(shape) * make.flag("from the end")
        return Sample(make.values("x", shape), start_axis=start - back, stop_axis=stop - back)

    def samples(self, make):
        yield Sample(make())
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

    def random_sample(self, make):
        shape = make.dims(ranks=(3, 2, 4, 5, 6, 1, 0))
        axes = list(range(len(shape)))
        # A rotation is not its own inverse, so the gradient has to invert it.
        usual = {
            "first to last": axes[1:] + axes[:1],
            "channels last": axes[:1] + axes[2:] + axes[1:2],
            "the last two swapped": axes[:-2] + axes[:-3:-1],
            "any": None,
        }
        perm = make.choice(usual, "perm")
        perm = make.order("order", len(shape)) if perm is None else perm
        return Sample(
            make.values("x", shape), [each - len(shape) * make.flag("from the end") for each in perm]
        )

    def samples(self, make):
        yield verbatim(make.extremes(3, 4), [1, 0])

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [0, 2])


class TestTransLayoutGrad(TestTranspose):
    """The gradient of the transposes that Paddle inserts when it tunes the layout."""

    kernels = ["trans_layout_grad"]
    modes = ["dygraph", "static"]
    second_order, invalid_samples = False, None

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

    def api(self, x, source, target):
        return legacy_op("transfer_layout", ["X"], ["Out"])(x, src_layout=source, dst_layout=target)

    def reference(self, x, source, target):
        return x.transpose(0, 2, 3, 1) if target == self.NHWC else x.transpose(0, 3, 1, 2)

    def random_sample(self, make):
        """The kernel reads the source's layout off the tensor, and one that is fed is NCHW."""
        return Sample(make.values("x", make.dims(ranks=[4], least=1)), self.NCHW, self.NHWC)

    def samples(self, make):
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
    def random_sample(self, make):
        shape = make.dims()
        small = expanded_from(make, shape) if make.flag("expands", True) else shape
        return self.to(make.values("x", small), list(shape), make)

    def samples(self, make):
        yield self.to(make.extremes(11, 1), [11, 2], make).named("extremes").exactly(signed_zeros=True)
        if make.gradient and make.is_float:
            yield self.to(make(1, 2), [2500, 2], make).named("a long sum")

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
    tensor_ranks, further_repeats, least = (2, 1, 3, 4, 5, 6, 0), (0, -1, 1), 0

    def api(self, x, repeats):
        # In a program, paddle.tile refuses the gradient of a bool tensor, and the narrow integers.
        is_refused = x.dtype in (paddle.bool, paddle.int16, paddle.int8, paddle.uint8)
        return (_C_ops.tile if is_refused else paddle.tile)(x, repeats)

    def random_sample(self, make):
        shape = make.dims(ranks=self.tensor_ranks, least=self.least)
        count = len(shape) + make.choice(self.further_repeats, "further repeats")
        repeats = [1] * max(1, min(6, count))
        repeats[make.axis(len(repeats), "repeated axis", signed=False)] = make.length("repeats", least=1)
        repeats[-1] *= make.choice([2, 1, 3], "repeats of the last axis")
        return Sample(make.values("x", shape), repeats)

    def samples(self, make):
        yield Sample(make(), [])
        yield verbatim(make.extremes(), [2, 1])
        if make.gradient and make.is_float:
            yield Sample(make(2), [2500]).named("a long sum")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [2, -2])


class TestLegacyExpand(TestTile):
    """The older `expand` repeats each axis, as `tile` does."""

    kernels = ["legacy_expand", "legacy_expand_grad"]
    modes = ["legacy"]
    second_order, invalid_samples = False, None
    tensor_ranks, further_repeats = (2, 1, 3, 4, 5, 6), (0,)
    least = 1  # without elements, Paddle's gradient kernel divides by zero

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

    def random_sample(self, make):
        shape, axis = make.dims_and_axis(least=1)
        if make.flag("flattened"):
            return Sample(make.values("x", shape), self.repeats(make, int(np.prod(shape))), None)
        return Sample(make.values("x", shape), self.repeats(make, shape[axis]), axis)

    def repeats(self, make, size):
        return make.choice([3, 1, 2, 8], "repeats")

    def samples(self, make):
        yield Sample(make(0, 3), self.repeats(make, 3), 1).named("empty")
        yield verbatim(make.extremes(11), self.repeats(make, 11), 0)


class TestRepeatInterleaveByTensor(TestRepeatInterleave):
    kernels = ["repeat_interleave_with_tensor_index", "repeat_interleave_with_tensor_index_grad"]
    modes = ["dygraph"]  # in a program, the size of the result is unknown to its upstream gradient

    def repeats(self, make, size):
        return make.rng.permutation(size).astype("int32" if size == 4 else "int64") % 4


class TestFlip(Movement):
    api = paddle.flip
    kernels = ["flip"]

    def reference(self, x, axis):
        return np.flip(x, axis)

    def random_sample(self, make):
        shape, axis = shape_and_axes(make)
        if not shape or axis is None:
            axis = list(range(len(shape)))
        return Sample(make.values("x", shape), axis)

    def samples(self, make):
        yield verbatim(make.extremes(), 0)


class TestReverse(TestFlip):
    kernels = ["reverse"]

    def api(self, x, axis):
        return _C_ops.reverse(x, np.ravel(axis).tolist())

    def random_sample(self, make):
        shape, axis = make.dims_and_axis()
        return Sample(make.values("x", shape), axis)


class TestRoll(Movement):
    api = paddle.roll
    kernels = ["roll", "roll_grad"]

    def reference(self, x, shifts, axis=None):
        return np.roll(x, shifts, axis)

    def random_sample(self, make):
        shape, axis = make.dims_and_axis((3, 1, 2, 4, 5, 6))
        x, shift = (
            make.values("x", shape),
            make.integer("shift", 3, -2 * shape[axis] - 256, 2 * shape[axis] + 256),
        )
        which = make.choice(["one", "flattened", "two"], "axes")
        if which == "two":
            return Sample(x, [make.integer("further shift", 1, -40, 40, minor=True), shift], axis=[0, axis])
        return Sample(x, shift, axis=axis if which == "one" else None)

    def samples(self, make):
        yield verbatim(make.extremes(), 2)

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

    def api(self, x, frames, data_format="NCHW", ratio=0.25):
        return F.temporal_shift(x, frames, ratio, data_format=data_format)

    def reference(self, x, frames, data_format="NCHW", ratio=0.25):
        x = channels_first(x, data_format)
        clips = x.reshape(len(x) // frames, frames, *x.shape[1:])
        padded = np.pad(clips, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
        one, two = int(x.shape[1] * ratio), int(x.shape[1] * 2 * ratio)
        parts = padded[:, :-2, :one], padded[:, 2:, one:two], clips[:, :, two:]
        return in_format(np.concatenate(parts, 2).reshape(x.shape), data_format)

    def random_sample(self, make):
        frames, ratio = make.choice([3, 1, 2, 8], "frames"), make.choice([0.25, 0.125, 0.375], "ratio")
        clips, channels = make.length("clips", 2, least=1), make.length("channels", 9, least=1)
        sizes = make.length("height", least=1), make.length("width", 5, least=1)
        data_format = make.choice(self.formats, "layout")
        x = in_format(make(clips * frames, channels, *sizes), data_format).copy()
        return Sample(make.varied("x", x), frames, data_format, ratio)

    def samples(self, make):
        yield Sample(make(0, 4, 2, 2), 2).named("empty")
        yield verbatim(make.extremes(2, 4, 2, 2), 2)
