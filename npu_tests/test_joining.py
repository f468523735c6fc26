"""Joining tensors and taking them apart: concat, stack, meshgrid, split, unstack and unbind."""

from itertools import product

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.movement import (
    Movement,
    resized,
    verbatim,
)
from op_test_base import OpTest, Sample, device_test, dtypes

import paddle


def many(make):
    """More tensors than a device takes in one launch. A gradient is verified for each, which takes long."""
    return 65 if make.gradient else 1025


def chosen_count(make, options=(3, 2, 1, 5, 9, 17)):
    count = make.choice(options, "count")
    make.allow(1 / count)
    return count


def part_lengths(make, count, first):
    """Of the tensors of a list along their axis: the same, or all different."""
    others = make.choice(
        {"other lengths": [1, 15, 2], "the same length": [first], "one empty": [0, 2, 3]}, "the others"
    )
    return [first, *np.resize(others, count - 1).tolist()][
        :: make.choice({"first": 1, "last": -1}, "its place")
    ]


@eager_only("uint8")
class TestConcat(Movement):
    api = paddle.concat
    kernels = ["concat", "concat_grad"]
    second_order = True

    def reference(self, tensors, axis=0):
        return np.concatenate(tensors, int(axis))

    def random_sample(self, make):
        count, (shape, axis) = chosen_count(make), make.dims_and_axis()
        first, *others = (
            make(*resized(shape, axis, size)) for size in part_lengths(make, count, shape[axis])
        )
        return Sample([make.varied("first", first), *others], axis=axis)

    def real_size_samples(self, make):
        yield Sample([make(2, 4, 256, 64), make(2, 4, 1, 64)], axis=2).named("a step of a key cache")
        yield Sample([make(2, 1 + count % 2) for count in range(many(make))], axis=1).only_in("dygraph")

    def samples(self, make):
        # Devices join a limited number of tensors in one launch.
        yield Sample([make(2, 1 + count % 2) for count in range(35)], axis=1).only_in("dygraph").wrt()
        yield Sample([make(2, 3), make(2, 2)], axis=np.array(1)).only_in("dygraph").wrt(0)
        yield verbatim([make.extremes(2, 9), make.extremes(1, 9)])

    def invalid_samples(self, make):
        yield Sample([make(2, 3), make(3, 2)], axis=0)
        yield Sample([make(2, 3), make(2, 3)], axis=2)
        yield Sample([make(), make()])


class TestStack(Movement):
    api = paddle.stack
    kernels = ["stack", "stack_grad"]
    second_order = True
    reference = np.stack

    def random_sample(self, make):
        count, shape = chosen_count(make, (2, 1, 3, 8, 17)), make.dims(ranks=(2, 1, 3, 4, 5, 0))
        tensors = [make.values("first", shape), *(make(*shape) for _ in range(count - 1))]
        return Sample(tensors, axis=make.axis(len(shape) + 1))

    def real_size_samples(self, make):
        yield Sample([make(3) for _ in range(many(make))], axis=1).only_in("dygraph")

    def samples(self, make):
        yield Sample([make(0, 3), make(0, 3)], axis=1).named("empty")
        yield Sample([make(3) for _ in range(35)], axis=1).only_in("dygraph").wrt()
        yield verbatim([make.extremes(11), make.extremes(11)[::-1]], axis=1)

    def invalid_samples(self, make):
        yield Sample([make(2, 3), make(3, 2)])
        yield Sample([make(2, 3), make(2, 3)], axis=3)


class TestMeshgrid(Movement):
    kernels = ["meshgrid"]

    def api(self, *vectors):
        return paddle.meshgrid(*vectors)

    def reference(self, *vectors):
        return list(
            np.meshgrid(*(vectors[0] if isinstance(vectors[0], list | tuple) else vectors), indexing="ij")
        )

    def random_sample(self, make):
        return Sample(*(make.values("x", [size]) for size in make.dims(ranks=(2, 1, 3, 4, 5))))

    def samples(self, make):
        yield Sample([make(33), make(35)]).named("a list")
        yield Sample((make(16), make(16))).named("a tuple")
        yield Sample(make(), make(3)).named("0-D")
        yield verbatim(make.extremes(), make.extremes(3))

    @device_test(["meshgrid_grad"], [...])
    def test_all_gradients_at_once(self, make):
        """Paddle's own kernel crashes if it is asked for one gradient alone."""
        for shape, mode in product([(3, 17), *make.lengths("; a b")], ("dygraph", "static")):
            upstream = [make.array(make(*shape, dtype="int8")) for _ in shape]  # sums are exact
            seen = self.observe(self.api, Sample(*map(make, shape)).wrt(0, 1), mode, upstream)
            for axis, array in enumerate(upstream):
                self.assert_close(seen.gradients[axis], dtypes.widen(array).sum(1 - axis), dtype=make.dtype)


class Splitting(Movement):
    api = paddle.split

    def reference(self, x, parts, axis=0):
        if not isinstance(parts, int):
            rest = x.shape[int(axis)] - sum(size for size in parts if size != -1)
            parts = np.cumsum([rest if size == -1 else size for size in parts])[:-1]
        return np.split(x, parts, int(axis))


class TestSplit(Splitting):
    kernels = ["split"]

    def random_sample(self, make):
        count, (shape, axis) = chosen_count(make), make.dims_and_axis()
        sizes = part_lengths(make, count, shape[axis])
        x = make.values("x", resized(shape, axis, sum(sizes)))
        sample = Sample(x, [-1, *sizes[1:]] if make.flag("one is -1") and sizes[0] else sizes, axis=axis)
        return sample.only_in("dygraph") if count > sum(sizes) else sample  # which a program refuses

    def real_size_samples(self, make):
        yield Sample(make(2, 3 * many(make)), [1, 2] * many(make), axis=1).only_in("dygraph")

    def samples(self, make):
        yield Sample(make(2, 5), [2, 3], axis=np.array(1)).only_in("dygraph")
        yield verbatim(make.extremes(3, 11), [1, 2])

    def invalid_samples(self, make):
        yield Sample(make(2, 5), [2, 2], axis=1)
        yield Sample(make(2, 5), [-1, -1], axis=1)


class TestSplitEvenly(Splitting):
    kernels = ["split_with_num"]

    def random_sample(self, make):
        count, (shape, axis) = chosen_count(make, (3, 2, 1, 8, 35)), make.dims_and_axis(least_along=1)
        return Sample(make.values("x", resized(shape, axis, shape[axis] * count)), count, axis=axis)

    def real_size_samples(self, make):
        yield Sample(make(2, many(make)), many(make), axis=1).only_in("dygraph")

    def samples(self, make):
        yield verbatim(make.extremes(2, 11), 2)

    def invalid_samples(self, make):
        yield Sample(make(2, 5), 2, axis=1)
        yield Sample(make(2, 4), 2, axis=2)


class Unstacking(Movement):
    def reference(self, x, axis=0):
        return list(np.moveaxis(x, axis, 0))

    def random_sample(self, make):
        shape, axis = make.dims_and_axis(least_along=1, most_along=33, typical_along=3)
        return Sample(make.values("x", shape), axis=axis).only_in("dygraph", "static")

    def real_size_samples(self, make):
        yield Sample(make(2, many(make)), axis=1).only_in("dygraph")

    def samples(self, make):
        yield Sample(make(5, 1), axis=1).named("a list of one")
        yield verbatim(make.extremes(11, 2), axis=1)

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=2)


class TestUnstack(Unstacking):
    api = paddle.unstack
    kernels = ["unstack", "unstack_grad"]


class TestUnbind(Unstacking):
    api = paddle.unbind
    kernels = ["unbind"]


class TestMultiplex(Movement):
    """Row i comes from the tensor that index i names."""

    api = paddle.multiplex
    shares_operands = False  # in a program, Paddle takes the sum of the two gradients for float32
    kernels = ["multiplex", "multiplex_grad"]
    differentiable = [0]
    modes = ["dygraph", "static"]  # it compares the shapes as the graph is built
    axes = "rw rw rw r."

    def reference(self, tensors, index):
        return np.stack(tensors)[index[:, 0], np.arange(len(index))]

    def samples(self, make):
        for count, shape in ((3, (5, 17)), (2, (5, 257)), (2, (4, 2, 2, 4, 4))):
            yield Sample(
                [make(*shape) for _ in range(count)], make.indices(count, shape[0], 1, dtype="int32")
            )
        yield verbatim([make.extremes(2, 11), make(2, 11)], np.array([[0], [1]], "int32"))


class Partial(OpTest):
    """Of each matrix, `length` columns from `start` on; -1 takes the rest."""

    modes = ["dygraph"]
    axes = "rw rw rw w=7"

    def api(self, tensors, start, length):
        return getattr(paddle._C_ops, self.kernels[0])(tensors, start, length)

    def reference(self, tensors, start, length):
        return self.join([x[:, start:][:, : None if length < 0 else length] for x in tensors])

    def samples(self, make):
        for count, shape, start, length in (
            (3, (3, 17), 2, 5),
            (3, (3, 17), 4, -1),
            (2, (9, 257), 1, 255),
            (1, (16, 16), 0, 16),
        ):
            yield Sample([make(*shape) for _ in range(count)], start, length).together()
        yield Sample([make.extremes(2, 11)], 0, -1).named("extremes")


class TestPartialConcat(Partial):
    kernels, exact, join = ["partial_concat", "partial_concat_grad"], True, staticmethod(np.hstack)


class TestPartialSum(Partial):
    kernels, join = ["partial_sum", "partial_sum_grad"], sum
