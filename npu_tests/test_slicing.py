"""The slicing operators, called by name. test_subscripts.py reaches them through square brackets."""

import numpy as np

from npu_tests.families.elementwise import expanded_from
from npu_tests.families.movement import Movement, verbatim
from op_test_base import Sample, legacy_op

import paddle


def window(rank, axes, starts, ends, strides=None):
    index = [slice(None)] * rank
    for axis, *bounds in zip(axes, starts, ends, strides or [1] * len(axes)):
        index[axis] = slice(*map(int, bounds))
    return tuple(index)


def sliced(x, axes, starts, ends, strides=None):
    return x[window(x.ndim, axes, starts, ends, strides)]


def shape_and_bounds(make, has_steps):
    """The axes, starts, ends and steps of a window with elements, each bound in one of its spellings."""
    shape, axis = make.dims_and_axis((3, 1, 2, 4, 5, 6), least=1, signed=False)
    others = [each for each in range(len(shape)) if each != axis]
    axes = [axis, *make.choice({"none": [], "one": others[-1:], "all": others}, "further axes")]
    spelling = make.choice(["inside", "from the end", "past the end"], "bounds")
    found = []
    for at, size in enumerate(shape[each] for each in axes):
        name = "further " * bool(at)
        first = make.integer(f"{name}start", 1, 0, size - 1, minor=bool(at))
        last = size - 1 - make.integer(f"{name}rest", 1, 0, size - 1 - first, minor=bool(at))
        step = make.choice([2, 1, -1, 3, -2, 7, 32], f"{name}step", minor=bool(at)) if has_steps else 1
        start, end = (first, last + 1) if step > 0 else (last, first - 1 if first else -size - 1)
        if spelling == "from the end":
            start, end = start - size, end - size if 0 <= end < size else end
        elif spelling == "past the end":
            end = 2**31 - 1 if step > 0 else -size - 100
        found.append((start, end, step))
    return shape, [axes, *map(list, zip(*found))]


class TestSlice(Movement):
    api = paddle.slice
    kernels = ["slice", "slice_grad"]
    second_order = True

    def random_sample(self, make):
        shape, bounds = shape_and_bounds(make, has_steps=False)
        return Sample(make.values("x", shape), *bounds[:3])

    def samples(self, make):
        yield Sample(make(4, 5, 17), [-1, 1], [-9, -100], [-1, 2])
        yield Sample(make(4, 5), [1], [3], [3]).named("an empty result")
        yield Sample(make(0, 5), [1], [1], [3]).named("empty")
        yield Sample(make(4, 5), [1], [np.array([1])], [np.array([4])]).only_in("dygraph").wrt(0)
        yield verbatim(make.extremes(2, 11), [0], [1], [2])

    def reference(self, x, axes, starts, ends):
        return sliced(x, axes, np.ravel(starts), np.ravel(ends))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [0, 1], [0], [1])


class StridedSlicing(Movement):
    reference = sliced

    def random_sample(self, make):
        shape, bounds = shape_and_bounds(make, has_steps=True)
        return Sample(make.values("x", shape), *bounds)

    def samples(self, make):
        yield Sample(make(4, 5, 17), [2], [100], [-100], [-1])
        yield Sample(make(4, 5), [1], [3], [3], [2]).named("an empty result")
        yield Sample(make(0, 5), [1], [0], [5], [2]).named("empty")
        yield verbatim(make.extremes(3, 11), [0], [0], [3], [2])

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [1], [0], [3], [0])


class TestStridedSlice(StridedSlicing):
    api = paddle.strided_slice
    kernels = ["strided_slice", "strided_slice_grad"]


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

    def random_sample(self, make):
        shape, bounds = shape_and_bounds(make, has_steps=True)
        whole = sliced(np.broadcast_to(0, shape), *bounds).shape
        fitting = expanded_from(make, whole) if make.flag("the value is expanded") else whole
        return Sample(make.values("x", shape), self.value(make, *fitting), *bounds)

    def samples(self, make):
        yield Sample(make(4, 5, 3), self.value(make, 4, 3), [1], [2], [3], [1], decrease_axes=(1,))
        yield Sample(make(4, 5), self.value(make, 1), [1], [3], [3], [1]).named("an empty window")
        # Paddle leaves the value's gradient unwritten here, so that it is right or wrong by chance.
        yield Sample(make(0, 5), self.value(make, 1), [1], [1], [3], [1]).named("empty").wrt(0)
        yield verbatim(make.extremes(2, 11), self.value(make, 11), [0], [0], [1], [1])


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
