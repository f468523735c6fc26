"""Joining tensors and taking them apart: concat, stack, meshgrid, split, unstack and unbind."""

from itertools import product

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.movement import (
    Movement,
    any_axis,
    resized,
    verbatim,
)
from op_test_base import OpTest, Sample, device_test, dtypes

import paddle


def many(make):
    """More tensors than a device takes in one launch. A gradient is verified for each, which takes long."""
    return 65 if make.gradient else 1025


@eager_only("uint8")
class TestConcat(Movement):
    api = paddle.concat
    kernels = ["concat", "concat_grad"]
    second_order = True

    def reference(self, tensors, axis=0):
        return np.concatenate(tensors, int(axis))

    def samples(self, make):
        yield Sample([make(3, 17), make(3, 1), make(3, 15)], axis=1)
        for axis in (0, -2):
            yield Sample([make(2, 3, 5), make(2, 3, 5)], axis=axis)
        yield Sample([make(5, 257), make(5, 33)], axis=-1)
        yield Sample((make(4, 64), make(4, 64)))
        yield Sample([make(2, 1, 3, 2, 1, 2), make(2, 1, 3, 1, 1, 2)], axis=3)
        yield Sample([make(7)]).named("a list of one")
        yield Sample([make(2, 3), make(2, 0), make(2, 2)], axis=1).named("one empty input")
        yield Sample([make(0, 3), make(0, 2)], axis=1).named("empty")
        # Devices join a limited number of tensors in one launch.
        yield Sample([make(2, 1 + count % 2) for count in range(35)], axis=1).only_in("dygraph").wrt()
        yield Sample([make(2, 3), make(2, 2)], axis=np.array(1)).only_in("dygraph").wrt(0)
        yield verbatim([make.extremes(2, 9), make.extremes(1, 9)])

    def real_size_samples(self, make):
        yield from self.stretched(make, Sample([make(3, 17), make(3, 1), make(3, 15)], axis=1), "ra r. rb")
        yield from self.stretched(make, Sample([make(2, 3, 5, 2), make(2, 3, 5, 2)]), "; abcd abcd")
        yield Sample([make(2, 4, 256, 64), make(2, 4, 1, 64)], axis=2).named("a step of a key cache")
        yield Sample([make(2, 1 + count % 2) for count in range(many(make))], axis=1).only_in("dygraph")

    def random_sample(self, make):
        shape = make.shape(elements=200)
        axis = any_axis(make, len(shape))
        return Sample([make(*resized(shape, axis, size)) for size in make.rng.integers(1, 6, 2)], axis=axis)

    def invalid_samples(self, make):
        yield Sample([make(2, 3), make(3, 2)], axis=0)
        yield Sample([make(2, 3), make(2, 3)], axis=2)
        yield Sample([make(), make()])


class TestStack(Movement):
    api = paddle.stack
    kernels = ["stack", "stack_grad"]
    second_order = True
    reference = np.stack

    def samples(self, make):
        for axis in (1, 0, -1):
            yield Sample([make(3, 17), make(3, 17)], axis=axis)
        yield Sample([make(5, 257), make(5, 257)], axis=-2)
        yield Sample((make(256), make(256)))
        yield Sample([make(2, 1, 3, 2, 2), make(2, 1, 3, 2, 2)], axis=3)
        yield Sample([make(), make(), make()])
        yield Sample([make(7)], axis=1).named("a list of one")
        yield Sample([make(0, 3), make(0, 3)], axis=1).named("empty")
        yield Sample([make(3) for _ in range(35)], axis=1).only_in("dygraph").wrt()
        yield verbatim([make.extremes(11), make.extremes(11)[::-1]], axis=1)

    def real_size_samples(self, make):
        yield from self.stretched(make, Sample([make(3, 17), make(3, 17)], axis=1), "*")
        yield from self.stretched(make, Sample([make(2, 2, 2, 2), make(2, 2, 2, 2)]), "; abcd abcd")
        yield Sample([make(3) for _ in range(many(make))], axis=1).only_in("dygraph")

    def random_sample(self, make):
        shape = make.shape(elements=200)
        return Sample([make(*shape), make(*shape)], axis=any_axis(make, len(shape) + 1))

    def invalid_samples(self, make):
        yield Sample([make(2, 3), make(3, 2)])
        yield Sample([make(2, 3), make(2, 3)], axis=3)


class TestMeshgrid(Movement):
    kernels = ["meshgrid"]
    axes = "a b"

    def api(self, *vectors):
        return paddle.meshgrid(*vectors)

    def reference(self, *vectors):
        return list(
            np.meshgrid(*(vectors[0] if isinstance(vectors[0], list | tuple) else vectors), indexing="ij")
        )

    def samples(self, make):
        yield Sample(make(3), make(17))
        yield Sample([make(33), make(35)]).named("a list")
        yield Sample((make(16), make(16))).named("a tuple")
        yield Sample(make(1031), make(2))
        yield Sample(make(2), make(3), make(1), make(2), make(3))
        yield Sample(make(), make(3)).named("0-D")
        yield Sample(make(7)).named("a list of one")
        yield Sample(make(0), make(3)).named("empty")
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

    def samples(self, make):
        yield Sample(make(3, 33), [1, 17, 15], axis=1)
        for axis in (0, -1, 1):
            yield Sample(make(5, 5, 5), [2, -1, 1], axis=axis)
        yield Sample(make(9, 257), [130, 127], axis=-1)
        yield Sample(make(8, 64), (4, 4))
        yield Sample(make(2, 1, 3, 5, 2, 2), [3, 2], axis=-3)
        yield Sample(make(7), [7]).named("a list of one")
        yield Sample(make(2, 5), [2, 0, 3], axis=1).named("one empty part")
        yield Sample(make(0, 5), [2, 3], axis=1).named("empty")
        yield Sample(make(2, 5), [2, 3], axis=np.array(1)).only_in("dygraph")
        yield verbatim(make.extremes(3, 11), [1, 2])

    def real_size_samples(self, make):
        for shape in make.lengths("rows columns=2; a b=2 c d"):
            yield Sample(make(*shape), [shape[1] // 2, -1], axis=1)
        yield Sample(make(2, 3 * many(make)), [1, 2] * many(make), axis=1).only_in("dygraph")

    def random_sample(self, make):
        shape = make.shape(elements=200)
        axis, sizes = any_axis(make, len(shape)), make.rng.integers(1, 5, 3).tolist()
        return Sample(make(*resized(shape, axis, sum(sizes))), sizes, axis=axis)

    def invalid_samples(self, make):
        yield Sample(make(2, 5), [2, 2], axis=1)
        yield Sample(make(2, 5), [-1, -1], axis=1)


class TestSplitEvenly(Splitting):
    kernels = ["split_with_num"]

    def samples(self, make):
        yield Sample(make(3, 51), 3, axis=1)
        for count, axis in ((2, 0), (2, -1), (3, -1)):
            yield Sample(make(4, 5, 6), count, axis=axis)
        yield Sample(make(9, 258), 2, axis=1)
        yield Sample(make(8, 64), 2)
        yield Sample(make(2, 1, 3, 4, 2, 2), 2, axis=-3)
        yield Sample(make(7), 1).named("a list of one")
        yield Sample(make(0, 4), 2, axis=1).named("empty")
        yield Sample(make(2, 35), 35, axis=1).only_in("dygraph")
        yield verbatim(make.extremes(2, 11), 2)

    def real_size_samples(self, make):
        for rows, columns, *rest in make.lengths("rows columns; a b c d"):
            yield Sample(make(rows, 2 * columns, *rest), 2, axis=1)
        yield Sample(make(2, many(make)), many(make), axis=1).only_in("dygraph")

    def invalid_samples(self, make):
        yield Sample(make(2, 5), 2, axis=1)
        yield Sample(make(2, 4), 2, axis=2)


class Unstacking(Movement):
    def reference(self, x, axis=0):
        return list(np.moveaxis(x, axis, 0))

    def samples(self, make):
        yield Sample(make(17, 3), axis=1)
        yield Sample(make(9, 2, 129), axis=-2)
        for axis in (0, 1, -1):
            yield Sample(make(2, 2, 2), axis=axis).only_in("dygraph", "static")
        for x, axis in ((make(2, 256), 0), (make(2, 1, 3, 2, 1, 2), -3), (make(3), 0)):
            yield Sample(x, axis=axis).only_in("dygraph", "static")
        yield Sample(make(5, 1), axis=1).named("a list of one")
        yield Sample(make(0, 2), axis=1).named("empty")
        yield verbatim(make.extremes(11, 2), axis=1)

    def real_size_samples(self, make):
        for rows, columns in make.lengths("rows columns"):
            for axis in (0, 1) if make.dtype == "float32" else (0,):
                yield Sample(make(*np.insert([rows, columns], axis, 2)), axis=axis)
        yield Sample(make(2, many(make)), axis=1).only_in("dygraph")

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
