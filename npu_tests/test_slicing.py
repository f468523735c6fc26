"""The slicing operators, called by name. test_subscripts.py reaches them through square brackets."""

import numpy as np

from npu_tests.families.movement import Movement, verbatim
from op_test_base import Sample, legacy_op

import paddle

SLICED = "a b=2 c; a b=2 c d e f"  # the axes at real sizes


def window(rank, axes, starts, ends, strides=None):
    index = [slice(None)] * rank
    for axis, *bounds in zip(axes, starts, ends, strides or [1] * len(axes)):
        index[axis] = slice(*map(int, bounds))
    return tuple(index)


def sliced(x, axes, starts, ends, strides=None):
    return x[window(x.ndim, axes, starts, ends, strides)]


class TestSlice(Movement):
    api = paddle.slice
    kernels = ["slice", "slice_grad"]
    second_order = True

    def samples(self, make):
        yield Sample(make(4, 5, 17), [0, 2], [1, 3], [3, 14])
        yield Sample(make(4, 5, 17), [-1, 1], [-9, -100], [-1, 2])
        yield Sample(make(4, 5, 17), [1], [2], [2**31 - 1])
        yield Sample(make(7, 257), [0, 1], [1, 1], [6, 256])
        yield Sample(make(4, 128), [0], [2], [4])
        yield Sample(make(2, 3, 1, 4, 2, 3), [1, 3, 5], [1, 0, 1], [3, 3, 2])
        yield Sample(make(4, 5), [1], [3], [3]).named("an empty result")
        yield Sample(make(0, 5), [1], [1], [3]).named("empty")
        yield Sample(make(4, 5), [1], [np.array([1])], [np.array([4])]).only_in("dygraph").wrt(0)
        yield verbatim(make.extremes(2, 11), [0], [1], [2])

    def real_size_samples(self, make):
        for shape in make.lengths(SLICED):
            yield Sample(make(*shape), [0, 1], [0, 1], list(shape[:2]))

    def reference(self, x, axes, starts, ends):
        return sliced(x, axes, np.ravel(starts), np.ravel(ends))

    def random_sample(self, make):
        shape = make.shape()
        starts = [int(make.rng.integers(size)) for size in shape]
        ends = [int(make.rng.integers(start, size + 2)) + 1 for start, size in zip(starts, shape)]
        return Sample(make(*shape), list(range(len(shape))), starts, ends)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [0, 1], [0], [1])


class StridedSlicing(Movement):
    reference = sliced

    def samples(self, make):
        yield Sample(make(4, 5, 17), [0, 2], [1, 3], [4, 14], [2, 3])
        yield Sample(make(4, 5, 17), [2, 1], [-2, 4], [2, 0], [-4, -1])
        yield Sample(make(4, 5, 17), [2], [100], [-100], [-1])
        yield Sample(make(5, 515), [1], [1], [1000], [2])
        yield Sample(make(4, 128), [1], [0], [128], [2])
        yield Sample(make(2, 3, 1, 4, 2, 3), [1, 3, 5], [0, 3, 1], [3, 0, 2], [2, -2, 1])
        yield Sample(make(4, 5), [1], [3], [3], [2]).named("an empty result")
        yield Sample(make(0, 5), [1], [0], [5], [2]).named("empty")
        yield verbatim(make.extremes(3, 11), [0], [0], [3], [2])

    def real_size_samples(self, make):
        for shape in make.lengths(SLICED):
            yield Sample(make(*shape), [0, 1], [0, 1], list(shape[:2]), [1, 2])

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [1], [0], [3], [0])


class TestStridedSlice(StridedSlicing):
    api = paddle.strided_slice
    kernels = ["strided_slice", "strided_slice_grad"]

    def random_sample(self, make):
        shape = make.shape()
        starts = [int(make.rng.integers(size)) for size in shape]
        strides = [make.choice([-3, -1, 1, 2, 5]) for _ in shape]
        return Sample(
            make(*shape), list(range(len(shape))), starts, [1000 * step for step in strides], strides
        )


class TestStridedSliceRaw(StridedSlicing):
    kernels = ["strided_slice_raw", "strided_slice_raw_grad"]
    modes = ["legacy"]

    def api(self, x, axes, starts, ends, strides, decrease_axis=()):
        bounds = {"axes": axes, "starts": starts, "ends": ends, "strides": strides}
        return legacy_op("strided_slice", ["Input"], ["Out"])(
            x, **bounds, infer_flags=[1] * len(axes), decrease_axis=list(decrease_axis)
        )

    def reference(self, x, *bounds, decrease_axis=()):
        return sliced(x, *bounds).squeeze(decrease_axis)

    def reference_grad(self, upstream, x, *bounds):
        gradient = np.zeros_like(x)
        gradient[window(x.ndim, *bounds)] = upstream
        return gradient

    def samples(self, make):
        yield from super().samples(make)
        # The gradient kernel refuses an upstream gradient that has lost an axis.
        yield Sample(make(4, 5, 17), [0, 2], [1, 3], [2, 14], [1, 3], decrease_axis=(0,)).wrt()


class Assignment(Movement):
    """`paddle.static.setitem` and `x[...] = ...` end in these, but choose among several kernels."""

    def reference(self, x, value, axes, starts, ends, steps, decrease_axes=()):
        result = x.copy()
        result[window(x.ndim, axes, starts, ends, steps)].squeeze(decrease_axes)[...] = value
        return result

    def samples(self, make):
        for x, fitting, *bounds in (
            (make(4, 5, 17), (2, 5, 4), [0, 2], [1, 3], [4, 14], [2, 3]),
            (make(4, 5, 17), (4, 1, 4), [2, 1], [-2, 1], [2, 3], [-4, 1]),
            (make(4, 5, 17), (17,), [1], [-2], [100], [1]),
            (make(5, 515), (5, 257), [1], [1], [515], [2]),
            (make(4, 128), (2, 128), [0], [1], [3], [1]),
            (make(2, 3, 1, 4, 2, 3), (2, 2, 1), [1, 3, 5], [0, 3, 1], [3, 0, 2], [2, -2, 1]),
            (make(7), (), [0], [2], [3], [1]),
        ):
            yield Sample(x, self.value(make, *fitting), *bounds)
        yield Sample(make(4, 5, 3), self.value(make, 4, 3), [1], [2], [3], [1], decrease_axes=(1,))
        yield Sample(make(4, 5), self.value(make, 1), [1], [3], [3], [1]).named("an empty window")
        # Paddle leaves the value's gradient unwritten here, so that it is right or wrong by chance.
        yield Sample(make(0, 5), self.value(make, 1), [1], [1], [3], [1]).named("empty").wrt(0)
        yield verbatim(make.extremes(2, 11), self.value(make, 11), [0], [0], [1], [1])

    def real_size_samples(self, make):
        for shape in make.lengths(SLICED):
            value = self.value(make, shape[0], shape[1] // 2, *shape[2:])
            yield Sample(make(*shape), value, [1], [1], [shape[1]], [2])


class TestSetValue(Assignment):
    kernels = ["set_value"]

    def api(self, x, value, axes, starts, ends, steps, decrease_axes=()):
        return paddle._C_ops.set_value(x, starts, ends, steps, axes, list(decrease_axes), [], [1], [value])

    def inplace_api(self, x, value, axes, starts, ends, steps, decrease_axes=()):
        return paddle._C_ops.set_value_(x, starts, ends, steps, axes, list(decrease_axes), [], [1], [value])

    def value(self, make, *shape):
        # Paddle passes a number as a float64.
        if make.is_integer:
            return min(2**53 - 1, int(make.limits.max))
        return True if make.dtype == "bool" else len(shape) - 11.375


class TestSetValueWithTensor(Assignment):
    kernels = ["set_value_with_tensor", "set_value_grad"]

    def api(self, x, value, axes, starts, ends, steps, decrease_axes=()):
        return paddle._C_ops.set_value_with_tensor(
            x, value, starts, ends, steps, axes, list(decrease_axes), []
        )

    def inplace_api(self, x, value, axes, starts, ends, steps, decrease_axes=()):
        return paddle._C_ops.set_value_with_tensor_(
            x, value, starts, ends, steps, axes, list(decrease_axes), []
        )

    def value(self, make, *shape):
        return make(*shape)

    def invalid_samples(self, make):
        yield Sample(make(4, 5), make(3), [1], [0], [2], [1])
