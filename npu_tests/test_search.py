"""Kernels that find or count elements: argmax, argmin, argsort, topk, nonzero, histogram and accuracy."""

import numpy as np

from npu_tests.families.reduction import random_axis, with_nan
from op_test_base import OpTest, Sample, Unspecified
from op_test_base.dtypes import FLOATS

import paddle

INDEX_TYPES = ("int32", "int64")


def hard_to_order(make):
    """Rows that a narrower type, a hidden epsilon or a comparison of raw bits would put out of order."""
    steps = np.array([[1, 3, 0, 2], [2, 0, 3, 1]])
    if make.is_integer:
        yield make.array(make.limits.max - steps)
        yield make.array(steps * (make.limits.max // 4 + 1) - steps)
        yield make.array(make.limits.min + steps)
    else:
        yield make.array((1 + float(make.limits.eps) * steps) * [[1], [-1]])
        tiny = float(make.limits.smallest_subnormal)
        yield make.array([[1, np.inf, -np.inf, make.limits.max], [tiny, 0, 2 * tiny, -tiny]])


def one_signed(make):
    """A running extreme that starts at 0, or padding with zeros, wins one of these rows."""
    return make.array(make.rng.permutation(np.arange(1, 35)).reshape(2, 17) * [[1], [-1]])


def tied(make, *shape):
    return make.array(make(*shape, low=-2, high=2, dtype="int32"))


def has_ties(x, axis):
    return x.ndim > 0 and bool((np.diff(np.sort(x, axis), axis=axis) == 0).any())


def taken(x, indices, axis):
    size = x.shape[axis]
    assert ((indices >= 0) & (indices < size)).all(), f"not every index lies in [0, {size})"
    return np.take_along_axis(x, indices, axis)


def assert_distinct(indices, axis):
    assert not has_ties(indices, axis), "an index is repeated"


def ordering(x, axis, descending):
    """Stable in both directions. NaN is the largest value."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def scattered(upstream, x, indices, axis):
    if not x.ndim:
        return upstream
    gradient = np.zeros(x.shape)
    np.put_along_axis(gradient, indices, upstream, axis)
    return gradient


class ArgExtreme(OpTest):
    function = None
    dtypes = [*FLOATS, *INDEX_TYPES]

    def reference(self, x, axis=None, keepdim=False, dtype="int64"):
        indices = np.asarray(self.function(x, axis if x.ndim else None, keepdims=keepdim)).astype(dtype)
        return Unspecified(indices.shape, dtype) if has_ties(x.ravel(), 0) or np.isnan(x).any() else indices

    def verify(self, outputs, x, axis=None, keepdim=False, dtype="int64"):
        if axis is None or not x.ndim:
            x, axis = x.ravel(), 0
        best = self.function(x, axis, keepdims=True)
        found = taken(x, outputs[0].reshape(best.shape), axis)
        # Paddle leaves open what a row with a NaN gives.
        extreme = taken(x, best, axis)
        is_right = (found == extreme) | np.isnan(extreme)
        assert is_right.all(), f"result {is_right.argmin()} is not the index of an extreme"

    def samples(self, make):
        yield Sample(make.distinct(3, 17, 5), axis=-1)
        yield Sample(make.distinct(3, 17, 5), axis=1, keepdim=True)
        yield Sample(make.distinct(3, 17, 5), axis=0, dtype="int32")
        yield Sample(make.distinct(3, 17, 5))
        yield Sample(make.distinct(2, 256), axis=0)
        yield Sample(make.distinct(1031, 2), axis=1)
        yield Sample(make.distinct(2, 3, 1, 2, 5, 3), axis=-5)
        # An index past 2,048 does not survive float16.
        yield Sample(
            make.array(
                np.append(make(2050), make.array([10, -10, 0]))[[*range(2049), 2052, 2049, 2051, 2050]]
            )
        )
        yield Sample(one_signed(make), axis=1)
        yield Sample(make(), axis=0)
        yield Sample(make(0, 3), axis=1).named("empty")
        yield Sample(tied(make, 5, 33), axis=1).named("ties")
        for x in hard_to_order(make):
            yield Sample(x, axis=1)
        if make.is_float:
            yield Sample(make.array([[-np.inf] * 3, [np.inf] * 3]), axis=1).named("ties")
            yield Sample(with_nan(make.distinct(3, 5)), axis=1).named("nan")

    def random_sample(self, make):
        shape = make.shape()
        return Sample(make.distinct(*shape), random_axis(make, shape), make.choice([False, True]))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=2).raises(ValueError)
        yield Sample(make(2, 3), dtype="float32")


class TestArgmax(ArgExtreme):
    api = paddle.argmax
    function = staticmethod(np.argmax)
    kernels = ["argmax"]


class TestArgmin(ArgExtreme):
    api = paddle.argmin
    function = staticmethod(np.argmin)
    kernels = ["argmin"]


class TestArgsort(OpTest):
    """One kernel serves `paddle.sort` and `paddle.argsort`."""

    kernels = ["argsort", "argsort_grad"]
    dtypes = grad_dtypes = ["float16", "float32", *INDEX_TYPES]
    differentiable_outputs = [0]
    exact = True

    def api(self, x, axis=-1, descending=False, stable=False):
        return paddle._C_ops.argsort(x, axis, descending, stable)

    def reference(self, x, axis=-1, descending=False, stable=False):
        if not x.ndim:
            return x, np.int64(0)
        indices = ordering(x, axis, descending)
        is_open = has_ties(x, axis) and not stable
        return taken(x, indices, axis), Unspecified(x.shape, "int64") if is_open else indices

    def reference_grad(self, upstream, x, axis=-1, descending=False, stable=False):
        return scattered(upstream[0], x, x.ndim and ordering(x, axis, descending), axis)

    def verify(self, outputs, x, axis=-1, descending=False, stable=False):
        if x.ndim:
            assert_distinct(outputs[1], axis)
            np.testing.assert_array_equal(taken(x, outputs[1], axis), outputs[0], "indices and values differ")

    def samples(self, make):
        for axis, descending in [(-1, False), (-1, True), (1, False), (0, True)]:
            yield Sample(make.distinct(3, 17, 5), axis, descending)
        yield Sample(make.distinct(2, 256))
        yield Sample(make.distinct(2053))
        yield Sample(make.distinct(2, 3, 1, 2, 5), -4)
        yield Sample(make())
        yield Sample(make(0, 3)).named("empty")
        yield Sample(tied(make, 3, 33)).named("ties").wrt()
        for descending in (False, True):
            yield Sample(tied(make, 3, 33), -1, descending, stable=True).named("stable").on_kink()
        for x in hard_to_order(make):
            yield Sample(x).wrt()
        if make.is_float:
            yield Sample(with_nan(make.distinct(3, 5))).named("nan").on_kink()

    def random_sample(self, make):
        shape = make.shape()
        return Sample(make.distinct(*shape), random_axis(make, shape), make.choice([False, True]))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=2).raises(ValueError)


class TestTopk(OpTest):
    api = paddle.topk
    kernels = ["topk", "topk_grad"]
    dtypes = ["float16", "float32", "float64", *INDEX_TYPES]
    grad_dtypes = ["float32"]
    exact = True

    def best(self, x, k, axis, largest):
        return np.take(ordering(x, axis, largest), range(int(np.ravel(k)[0])), axis)

    def reference(self, x, k, axis=-1, largest=True, sorted=True):
        if not x.ndim:
            return x, np.int64(0)
        indices = self.best(x, k, axis, largest)
        any_indices = Unspecified(indices.shape, "int64")
        if not sorted:
            return Unspecified(indices.shape), any_indices
        return taken(x, indices, axis), any_indices if has_ties(x, axis) else indices

    def verify(self, outputs, x, k, axis=-1, largest=True, sorted=True):
        if x.ndim:
            values, indices = outputs
            assert_distinct(indices, axis)
            np.testing.assert_array_equal(taken(x, indices, axis), values, "indices and values differ")
            best = taken(x, self.best(x, k, axis, largest), axis)
            np.testing.assert_array_equal(np.sort(values, axis), np.sort(best, axis), "not the top k")

    def samples(self, make):
        for k, axis, largest in [(3, -1, True), (3, -1, False), (17, 1, True), (1, 0, False)]:
            yield Sample(make.distinct(3, 17, 5), k, axis, largest)
        yield Sample(make.distinct(2, 256), 128)
        yield Sample(make.distinct(2053), 1031)
        yield Sample(make.distinct(2, 1031), 3)  # kernels select a small k in another way
        yield Sample(make.distinct(2, 3, 1, 2, 5), 2, -4)
        yield Sample(make.distinct(3, 17), 5, sorted=False).wrt()
        yield Sample(make.distinct(3, 17), np.array([4], "int32")).named("k as a tensor").only_in("dygraph")
        yield Sample(one_signed(make), 3)
        yield Sample(one_signed(make), 3, largest=False)
        yield Sample(make(), 1)
        yield Sample(make(0, 3), 2).named("empty")
        yield Sample(tied(make, 3, 33), 9).named("ties").wrt()
        for x in hard_to_order(make):
            yield Sample(x, 3).wrt()
        if make.is_float:
            yield Sample(with_nan(make.distinct(3, 5)), 2).named("nan")

    def random_sample(self, make):
        shape = make.shape()
        axis = random_axis(make, shape)
        k = int(make.rng.integers(shape[axis])) + 1
        return Sample(make.distinct(*shape), k, axis, make.choice([False, True]))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), 4).raises(ValueError)
        yield Sample(make(2, 3), 1, axis=2).raises(ValueError)


class TestNonzero(OpTest):
    api = paddle.nonzero
    kernels = ["nonzero"]
    dtypes = ["float32", "float64", *INDEX_TYPES, "bool"]

    def reference(self, x):
        return np.argwhere(x)

    def sparse(self, make, *shape):
        return make.array(make(*shape) * make(*shape, dtype="bool"))

    def samples(self, make):
        for shape in [(3, 17), (16, 32), (2053,), (2, 3, 1, 2, 5, 3)]:
            yield Sample(self.sparse(make, *shape))
        yield Sample(make.array(np.ones((8, 16))))
        # As many hits in other places: the result's shape says nothing about its values.
        yield from (Sample(make.array(np.roll(np.eye(3, 17), shift))) for shift in (0, 5))
        yield Sample(make.array(np.zeros((3, 17)))).named("empty result")
        yield Sample(make(0, 3)).named("empty")
        yield Sample(make.extremes()).named("extremes")
        if make.dtype == "int64":
            yield Sample(make.array([0, 2**32, -(2**40), 0]))

    def random_sample(self, make):
        return Sample(self.sparse(make, *make.shape()))


class TestHistogram(OpTest):
    api = paddle.histogram
    kernels = ["histogram"]
    dtypes = ["float32", *INDEX_TYPES]

    def reference(self, x, bins, min=0, max=0, weight=None, density=False):
        limits = None if min == max == 0 else (min, max)
        return np.histogram(x, bins, limits, density, weight)[0]

    def values(self, make, *shape):
        """Multiples of 1/4 in bins whose width is a power of 2: no rounding decides a bin."""
        return make.array(make(*shape, low=-40, high=40, dtype="int32") / (4 if make.is_float else 1))

    def samples(self, make):
        yield Sample(self.values(make, 3, 17), 7, -6, 8)
        yield Sample(self.values(make, 3, 17), 4, 1, 17)
        yield Sample(self.values(make, 16, 32), 256, -64, 64)
        yield Sample(self.values(make, 2, 3, 1, 2, 5), 1, -4, 4)
        yield Sample(self.values(make, 4099), 1031, -7, 1024)
        yield Sample(make.array([3] * 2051 + [-8, 8]), 4).named("range of the data")
        yield Sample(make.array([-5, 9]), 4, -4, 4).named("all outside")
        yield Sample(make.array(3), 4, 0, 4).named("0-D")
        yield Sample(make(0, 3), 4, -4, 4).named("empty")
        if make.is_float:
            yield Sample(self.values(make, 33), 4, -8, 8, weight=make(33)).named("weighted")
            yield Sample(self.values(make, 33), 4, -8, 8, density=True).named("density")
            yield Sample(make.array([np.nan, 1, np.inf, -np.inf, 3]), 4, 0, 4).named("nan")
        if make.dtype == "int64":
            yield Sample(make.array([2**32 + 1, 1, 3]), 4, 0, 4)

    def invalid_samples(self, make):
        yield Sample(make(5), 4, 3, 1).raises(ValueError)
        yield Sample(make(5), 0, 1, 3).raises(ValueError)


class TestAccuracy(OpTest):
    """The share of rows whose label is among the top k indices. The scores only select the kernel."""

    kernels = ["accuracy"]
    dtypes = ["float16", "float32", *INDEX_TYPES]

    def api(self, scores, indices, labels):
        return paddle._C_ops.accuracy(scores, indices, labels)

    def reference(self, scores, indices, labels):
        correct = (indices == labels).any(axis=1).sum()
        return np.float32(correct / max(len(labels), 1)), np.int32(correct), np.int32(len(labels))

    def samples(self, make):
        for rows, k in [(17, 3), (33, 1), (256, 2), (2053, 5), (1, 4)]:
            indices = np.argsort(make.rng.random((rows, 6)))[:, :k].copy()
            yield Sample(make(rows, k), indices, make.indices(6, rows, 1))
        yield Sample(make(0, 2), make.indices(6, 0, 2), make.indices(6, 0, 1)).named("empty")
        # Classes that float32 cannot tell apart; the last index of the last row is a hit.
        indices = 2**24 + np.arange(6).reshape(3, 2) * 4
        yield Sample(make.extremes(3, 2), indices, indices[:, 1:] + [[1], [1], [0]])
