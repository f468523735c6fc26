"""Cutting images and signals into overlapping pieces, and adding such pieces up again."""

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.movement import Movement, verbatim
from npu_tests.families.windows import per_axis, windows
from op_test_base import OpTest, Sample
from op_test_base.dtypes import HALVES

import paddle
import paddle.nn.functional as F

GEOMETRIES = ({"paddings": [1, 2], "strides": [2, 1]}, {}, {"dilations": [2, 1]}, {"paddings": [0, 2, 1, 0]})


def patches(x, kernel_sizes, strides=1, paddings=0, dilations=1):
    """[N, C, *positions, *window]. Four paddings are top, left, bottom and right."""
    top, left, bottom, right = np.resize(paddings, 4)
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    return windows(padded, *(per_axis(value, 2) for value in (kernel_sizes, strides, dilations)))


def unfolded(x, *geometry, **attributes):
    found = patches(x, *geometry, **attributes).transpose(0, 1, 4, 5, 2, 3)
    return found.reshape(len(x), np.prod(found.shape[1:4]), np.prod(found.shape[4:]))


def added_up(pieces, shape, cut):
    """Each piece's elements are added where `cut` would take them from. Its padding is zeros."""
    places = cut(np.arange(1, np.prod(shape) + 1).reshape(shape))
    total = np.zeros(np.prod(shape) + 1, pieces.dtype)
    np.add.at(total, places, pieces)
    return total[1:].reshape(shape)


class TestUnfold(Movement):
    api, reference = F.unfold, unfolded
    kernels = ["unfold", "unfold_grad"]

    def samples(self, make):
        for attributes in GEOMETRIES:
            yield Sample(make(2, 3, 7, 5), [3, 2], **attributes)
        yield Sample(make(1, 17, 9, 7), [2, 2])
        yield Sample(make(1, 16, 4, 4), [2, 2], strides=2)
        yield verbatim(make.extremes(1, 1, 3, 4), [2, 2])

    def real_size_samples(self, make):
        for shape in make.lengths("n c h=2 w"):
            yield Sample(make(*shape), [2, 1])
        yield Sample(make(1, 3, 33, 32), [16, 16], strides=16)


class TestIm2Sequence(Movement):
    """A row for each position."""

    kernels = ["im2sequence", "im2sequence_grad"]
    modes = ["dygraph"]  # a program cannot hand over a result that has sequence lengths

    def api(self, x, window, strides=(1, 1), paddings=(0, 0, 0, 0)):
        return paddle._C_ops.im2sequence(x, None, window, list(strides), list(paddings), [1, 1])

    def reference(self, x, window, **attributes):
        return np.concatenate(unfolded(x, window, **attributes).swapaxes(1, 2))

    def reference_grad(self, upstream, x, window, **attributes):
        return added_up(upstream, x.shape, lambda places: self.reference(places, window, **attributes))

    def samples(self, make):
        for attributes in ({}, {"strides": [2, 1]}, {"paddings": [0, 2, 1, 0]}):
            yield Sample(make(2, 3, 7, 5), [3, 2], **attributes)
        yield Sample(make(1, 17, 9, 7), [2, 2])
        yield Sample(make(1, 16, 4, 4), [2, 2], strides=[2, 2])
        yield verbatim(make.extremes(1, 1, 3, 4), [2, 2])

    def real_size_samples(self, make):
        return (Sample(make(*shape), [2, 1]) for shape in make.lengths("n c h=2 w"))


@eager_only(*HALVES)
class TestFold(OpTest):
    api = F.fold
    kernels = ["fold", "fold_grad"]
    modes = ["dygraph", "static"]  # it counts the elements in Python

    def reference(self, columns, sizes, window, **attributes):
        shape = (len(columns), columns.shape[1] // np.prod(window), *sizes)
        return added_up(columns, shape, lambda places: unfolded(places, window, **attributes))

    def reference_grad(self, upstream, columns, sizes, window, **attributes):
        return unfolded(upstream, window, **attributes)

    def sample(self, make, shape, window, **attributes):
        columns = make(*unfolded(np.empty(shape), window, **attributes).shape)
        return Sample(columns, list(shape[2:]), window, **attributes)

    def samples(self, make):
        for attributes in GEOMETRIES:
            yield self.sample(make, (2, 3, 7, 5), [3, 2], **attributes).named(
                "uneven" * (attributes is GEOMETRIES[-1])
            )
        yield self.sample(make, (1, 17, 9, 7), [2, 2])
        yield self.sample(make, (1, 16, 4, 4), [2, 2], strides=2)
        if make.is_float:
            yield Sample(make.extremes(1, 4, 4), [4, 4], [2, 2], strides=2).named("extremes").exactly()

    def real_size_samples(self, make):
        return (self.sample(make, shape, [2, 1]) for shape in make.lengths("n c h=2 w"))


def frames(x, length, hop, axis=-1):
    """Along the last axis [..., length, count]; along the first [count, length, ...]."""
    places = np.arange(length)[:, None] + np.arange(0, x.shape[axis] - length + 1, hop)
    return x[..., places] if axis == -1 else x[places.T]


SIGNALS = (
    ((3, 17), 5, 2, -1),
    ((3, 17), 5, 3, -1),
    ((17, 3), 4, 4, 0),
    ((1031,), 9, 7, -1),
    ((2, 2, 2, 32), 8, 8, -1),
)


class TestFrame(Movement):
    api, reference = paddle.signal.frame, frames
    kernels = ["frame", "frame_grad"]
    axes = "bt t=5"

    def samples(self, make):
        for shape, *framing in SIGNALS:
            yield Sample(make(*shape), *framing)
        yield verbatim(make.extremes(11), 3, 2)


class TestOverlapAdd(OpTest):
    api = paddle.signal.overlap_add
    kernels = ["overlap_add", "overlap_add_grad"]
    axes = "bft f=3"

    def reference(self, x, hop, axis=-1):
        length, count = x.shape[-2:] if axis == -1 else x.shape[1::-1]
        size = (count - 1) * hop + length
        shape = (*x.shape[:-2], size) if axis == -1 else (size, *x.shape[2:])
        return added_up(x, shape, lambda places: frames(places, length, hop, axis))

    def samples(self, make):
        for shape, length, hop, axis in SIGNALS:
            yield Sample(make(*frames(np.empty(shape), length, hop, axis).shape), hop, axis)
        yield Sample(make.extremes(3, 4), 3).named("extremes")
