"""Square brackets, which Paddle turns into one or several kernels, against NumPy's.

docs/paddle-defects.md lists the subscripts that Paddle gets wrong before any kernel runs.
"""

import numpy as np

from npu_tests.families.movement import ROWS, WIDTH, Movement, out_of_range
from op_test_base import Sample, device_test

import paddle

at = np.s_


def mask(make, *shape):
    """Half are set, so that another draw selects as many."""
    return (make.rng.permutation(int(np.prod(shape))) % 2 == 0).reshape(shape)


class Reading(Movement):
    dtypes = ["float16", "float32", "int64"]
    modes = ["dygraph", "static"]

    def api(self, x, index):
        return x[index]

    def reference(self, x, index):
        return x[index]

    def samples(self, make):
        for index in self.indices(make):
            yield Sample(make(4, 5, 17), index)


class TestReadByIntegersAndRanges(Reading):
    kernels = ["slice", "slice_grad"]

    def indices(self, make):
        return [at[1], at[-1, 2, -3], at[1:3, :, -9:], at[..., 2], at[None, 1, ..., None, 3:100], at[:, 3:3]]

    def invalid_samples(self, make):
        yield Sample(make(4, 5), at[4]).raises(IndexError)
        yield Sample(make(4, 5), at[1, 1, 1])

    @device_test(["slice"], dtypes=["float32", "int64"])
    def test_iteration(self, make):
        for x in (make(5, 17), make(3)):
            with self.on_device():
                rows = list(self.tensor(x))
            self.assertEqual(len(rows), len(x))
            for row, expected in zip(rows, x):
                self.assert_close(row, expected, exact=True)


class TestReadWithSteps(Reading):
    kernels = ["strided_slice", "strided_slice_grad"]

    def indices(self, make):
        return [at[::2, :, 1::3], at[::-1], at[..., 14:2:-5], at[2, ::-2], at[None, ::3, -1]]


class AdvancedReading(Reading):
    modes = ["dygraph"]
    differentiable = [0]

    def api(self, x, index):
        # Given a tensor with gaps, Paddle applies the indices to the wrong axes before any kernel runs.
        return x.clone()[index]


class TestReadByIndexArrays(AdvancedReading):
    kernels = ["index_elementwise_get", "index_elementwise_get_grad"]
    dtypes = ()
    # Many repeats only in float32: the CPU's half-precision kernels add them up in half precision.
    axes = "abc n<a n<b n=..5; abc n<a n<b a=2..2 b=2..2 c=1..1"

    def indices(self, make):
        yield at[make.indices(4, 6), make.indices(5, 6)]
        yield at[[0, 3, 3], :, [-1, 2, 2]]
        yield at[:, make.indices(5, 2, 1), make.indices(17, 3)]
        yield at[1:3, [[0, 1], [4, 0]], None]
        yield at[::2, ..., [16, 0, 16]]
        yield at[[2, 0, 2]]


class TestReadByMask(AdvancedReading):
    kernels = ["index_elementwise_get", "index_elementwise_get_grad"]
    axes = "abc ab"

    def indices(self, make):
        yield mask(make, 4, 5)
        yield mask(make, 4, 5, 17)
        yield at[:, mask(make, 5)]
        yield at[[True, False, False, True], 1:3]
        yield at[True]
        yield at[False]


class TestReadByIndexArraysInAGraph(TestReadByIndexArrays):
    kernels = ["gather_nd", "gather_nd_grad"]
    dtypes = Reading.dtypes
    modes = ["static"]


class TestReadByMaskInAGraph(TestReadByMask):
    kernels = ["gather_nd", "gather_nd_grad"]
    modes = ["static"]


class Writing(Movement):
    dtypes = ["float32", "int64"]
    modes = ["dygraph", "static"]

    def api(self, x, index, value):
        result = x.clone()
        if not paddle.in_dynamic_mode():
            return paddle.static.setitem(result, index, value)
        result[index] = value
        return result

    def reference(self, x, index, value):
        result = x.copy()
        result[index] = value
        return result


class TestWriteANumber(Writing):
    kernels = ["set_value", "set_value_with_scalar_grad"]
    dtypes = ()
    axes = "abc a=2"

    def samples(self, make):
        for index in (at[1], at[-1, 2, -3], at[1:3, :, -9::2], at[..., ::-3], at[None, 1, ..., 3:100]):
            yield Sample(make(4, 5, 17), index, 11)


class TestWriteATensor(Writing):
    kernels = ["set_value_with_tensor", "set_value_grad"]

    def samples(self, make):
        for index, shape in (
            (at[1:3, :, -9::2], (2, 5, 5)),
            (at[1], (17,)),
            (at[..., ::-3], (5, 1)),
            (at[-1, 2, -3], ()),
            (at[None, 1, ..., 3:100], (1, 5, 14)),
        ):
            yield Sample(make(4, 5, 17), index, make(*shape))

    def invalid_samples(self, make):
        yield Sample(make(4, 5), at[1:3], make(3, 5))


class AdvancedWriting(Writing):
    axes = "vbc v<v v<b vc"

    def samples(self, make):
        yield Sample(make(4, 5, 17), at[make.rng.permutation(4), make.indices(5, 4)], make(4, 17))
        yield Sample(make(4, 5, 17), at[[0, 3], :, [-1, 2]], make(5))
        yield Sample(make(4, 5, 17), at[1:3, [4, 0]], make(2, 2, 1))
        yield Sample(make(4, 5, 17), at[[2, 0]], 11)
        yield Sample(make(4, 5, 17), mask(make, 4, 5), make(10, 17))
        yield Sample(make(4, 5, 17), at[:, [True, False, False, True, True]], make(17))
        yield Sample(make(4, 5, 17), mask(make, 4, 5, 17), 11)
        yield Sample(make(4, 5), at[True], make(5)).named("a single bool")


class TestWriteByIndexArraysAndMasksInAGraph(AdvancedWriting):
    kernels = ["index_put", "index_put_grad"]
    modes = ["static"]
    differentiable = [0]


class TestWriteByIndexArraysAndMasks(AdvancedWriting):
    """Eagerly, Paddle has other kernels for this. Its own adds the value's gradient to uncleared memory."""

    kernels = ["index_elementwise_put_with_tensor", "index_elementwise_put_with_tensor_grad"]
    dtypes = ()
    modes = ["dygraph"]
    differentiable = [0]


class TestWriteANumberByIndexArrays(Writing):
    kernels = ["index_elementwise_put", "index_elementwise_put_grad"]
    dtypes, modes = (), ["dygraph"]
    differentiable = [0]
    axes = "vbc v<v v<b"

    def samples(self, make):
        for index in (
            at[make.rng.permutation(4), make.indices(5, 4)],
            at[[0, 3], :, [-1, 2]],
            at[1:3, [4, 0]],
        ):
            yield Sample(make(4, 5, 17), index, 11)
        yield Sample(make(5, 257), at[:, make.indices(257, 259)], 0)
        yield Sample(make(2, 4, 1, 4, 8), at[[1], ..., [7, 0]], 1)


class TestReadOutOfRange(Reading):
    """Without the copy that the other classes make, so that the kernel gets the tensor with its margins."""

    kernels = ["index_elementwise_get"]
    dtypes, modes = ["float32"], ["dygraph"]

    def indices(self, make):
        yield make.indices(4, 2)

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(make(ROWS, WIDTH), index))


class TestWriteOutOfRange(Writing):
    kernels = ["index_elementwise_put_with_tensor"]
    dtypes, modes = ["float32"], ["dygraph"]
    # The check in place uses a view with gaps, into which Paddle's CPU kernel writes at the wrong places.
    except_dtypes = {"inplace": ["float32"]}

    def inplace_api(self, x, index, value):
        x[index] = value
        return x

    def samples(self, make):
        yield Sample(make(4, 17), np.array([3, 1]), make(2, 17))

    def bad_index_samples(self, make):
        return out_of_range(lambda index: Sample(make(ROWS, WIDTH), index, make(2, WIDTH)))
