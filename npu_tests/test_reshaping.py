"""Operators that give the same elements another shape or order, or repeat them."""

import numpy as np

from npu_tests.families.movement import BYTES, NUMBERS, NUMBERS_AND_BOOL, Movement, any_axis, verbatim
from op_test_base import Sample, legacy_op
from op_test_base.dtypes import ALL, FLOATS

import paddle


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
    dtypes = grad_dtypes = (*NUMBERS_AND_BOOL, *BYTES)
    second_order = True
    reference = squeezed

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
    dtypes = grad_dtypes = ALL
    second_order = True
    reference = unsqueezed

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
    dtypes = (*NUMBERS_AND_BOOL, *BYTES)
    reference = squeezed

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(3, 1, 17, 1), [])


class TestUnsqueezeWithXShape(WithXShape):
    op_type = "unsqueeze2"
    kernels = ["unsqueeze_with_xshape"]
    dtypes = ALL
    reference = unsqueezed


class TestReshape(Movement):
    api = paddle.reshape
    kernels = ["reshape", "reshape_grad"]
    second_order = True
    dtypes = ["float16", "bfloat16", "float32", "int64"]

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


class TestFlatten(Movement):
    api = paddle.flatten
    kernels = ["flatten", "flatten_grad"]
    dtypes = ["float16", "float32", "int8", "int64"]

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


class TestTranspose(Movement):
    api = paddle.transpose
    kernels = ["transpose", "transpose_grad"]
    dtypes = grad_dtypes = (*NUMBERS, *BYTES)
    second_order = True
    reference = np.transpose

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

    def random_sample(self, make):
        shape = make.shape()
        return self.to(make(*(make.choice([1, size]) for size in shape)), list(shape), make)

    def invalid_samples(self, make):
        yield self.to(make(2, 3), [4, 3], make)
        yield self.to(make(2, 3), [3], make)


class TestExpand(Expansion):
    api = paddle.expand
    kernels = ["expand", "expand_grad"]
    dtypes = NUMBERS_AND_BOOL
    grad_dtypes = (*FLOATS, "int32")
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
    dtypes = (*NUMBERS, *BYTES)
    grad_dtypes = ["float16", "float32"]
    differentiable = [0]

    def reference(self, x, y):
        return np.broadcast_to(x, y.shape)

    def to(self, x, shape, make):
        return Sample(x, make(*shape))


class TestTile(Movement):
    kernels = ["tile", "tile_grad"]
    dtypes = grad_dtypes = NUMBERS_AND_BOOL
    second_order = True
    reference = np.tile

    def api(self, x, repeats):
        # In a program, paddle.tile refuses the gradient of a bool tensor, which plugins have a kernel for.
        return (paddle._C_ops.tile if x.dtype == paddle.bool else paddle.tile)(x, repeats)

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

    def random_sample(self, make):
        return Sample(
            make(*make.shape(elements=60)), make.rng.integers(1, 4, make.choice([1, 2, 3])).tolist()
        )

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [2, -2])


class TestFlip(Movement):
    api = paddle.flip
    kernels = ["flip"]
    dtypes = NUMBERS_AND_BOOL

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


class TestRoll(Movement):
    api = paddle.roll
    kernels = ["roll", "roll_grad"]
    grad_dtypes = NUMBERS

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
