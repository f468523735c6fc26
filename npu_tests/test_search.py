"""Kernels that find, order or count elements."""

import numpy as np

from npu_tests.families.kinds import INDEX_TYPES, state_dtype, whole
from npu_tests.families.reduction import with_nan
from op_test_base import OpTest, Sample, Unspecified, legacy_op, value_classes

import paddle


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
    return whole(make, *shape, low=-2, high=2)


def has_ties(x, axis):
    rows = np.moveaxis(np.sort(x, axis), axis, 0) if x.ndim else x[None]
    return bool((rows[1:] == rows[:-1]).any())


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


def to_order(make, shape):
    """Without ties, as far as the dtype has values, unless the class of values brings them."""
    kinds = value_classes.SMOOTH if make.gradient else (*value_classes.FINITE, "infinite")
    return make.varied("x", make.distinct(*shape), kinds)


class ArgExtreme(OpTest):
    function = None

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

    def random_sample(self, make):
        shape, axis = make.dims_and_axis((3, 1, 2, 4, 5, 6, 0), least_along=1)
        if all(shape) and make.flag("flatten"):
            axis = None
        keepdim, dtype = bool(shape) and make.flag("keepdim"), make.choice(["int64", "int32"], "index dtype")
        return Sample(to_order(make, shape), axis, keepdim, dtype)

    def samples(self, make):
        # An index past 2,048 does not survive float16.
        yield Sample(
            make.array(
                np.append(make(2050), make.array([10, -10, 0]))[[*range(2049), 2052, 2049, 2051, 2050]]
            )
        )
        yield Sample(one_signed(make), axis=1)
        for x in hard_to_order(make):
            yield Sample(x, axis=1)
        if make.is_float:
            yield Sample(make.array([[-np.inf] * 3, [np.inf] * 3]), axis=1).named("ties")
            yield Sample(with_nan(make.distinct(3, 5)), axis=1).named("nan")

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

    def random_sample(self, make):
        shape, axis = make.dims_and_axis((3, 1, 2, 4, 5, 6, 0))
        x, descending, stable = to_order(make, shape), make.flag("descending"), make.flag("stable")
        return Sample(x, axis, descending, stable or (make.gradient and has_ties(x, axis))).on_kink()

    def samples(self, make):
        for descending in (False, True):
            yield Sample(tied(make, 3, 33), -1, descending, stable=True).named("stable").on_kink()
        for x in hard_to_order(make):
            yield Sample(x).wrt()
        if make.is_float:
            yield Sample(with_nan(make.distinct(3, 5))).named("nan").on_kink()

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=2).raises(ValueError)


class TestTopk(OpTest):
    api = paddle.topk
    kernels = ["topk", "topk_grad"]
    differentiable = differentiable_outputs = [0]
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

    def reference_grad(self, upstream, x, k, axis=-1, largest=True, sorted=True):
        gradient = scattered(upstream[0], x, x.ndim and self.best(x, k, axis, largest), axis)
        return (gradient, None) if isinstance(k, np.ndarray) else gradient

    def random_sample(self, make):
        shape, axis = make.dims_and_axis((3, 1, 2, 4, 5, 6), least=1)
        x, k, largest = (
            to_order(make, shape),
            make.integer("k", 3, 1, shape[axis]),
            make.flag("largest", True),
        )
        is_sorted = make.gradient or make.flag("sorted", True)
        return self.judged(Sample(x, k, axis, largest, is_sorted), axis)

    def judged(self, sample, axis):
        """Which of equal values gets the gradient is open."""
        return sample.wrt() if has_ties(sample.args[0], axis) else sample.on_kink()

    def samples(self, make):
        yield Sample(make.distinct(3, 17), np.array([4], "int32")).named("k as a tensor").only_in("dygraph")
        yield Sample(one_signed(make), 3)
        yield Sample(one_signed(make), 3, largest=False)
        yield Sample(make(), 1)
        yield Sample(make(0, 3), 2).named("empty")
        for x in hard_to_order(make):
            yield Sample(x, 3).wrt()
        if make.is_float:
            yield Sample(with_nan(make.distinct(3, 5)), 2).named("nan")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), 4).raises(ValueError)
        yield Sample(make(2, 3), 1, axis=2).raises(ValueError)


class TestTopkV1(TestTopk):
    """The older operator: the largest along the last axis."""

    api = legacy_op("top_k", ["X"], ["Out", "Indices"])
    kernels = ["topk_v1", "topk_v1_grad"]
    modes = ["legacy"]
    invalid_samples = None

    def random_sample(self, make):
        shape = make.dims(ranks=(2, 1, 3, 4, 5), least=1)
        return self.judged(Sample(to_order(make, shape), k=make.integer("k", 3, 1, shape[-1])), -1)

    def samples(self, make):
        yield Sample(one_signed(make), k=3)
        for x in hard_to_order(make):
            yield Sample(x, k=3).wrt()


class Selecting(OpTest):
    """One element of each row, and its index. A subclass gives `select(sorted rows, ...)`."""

    exact = True
    differentiable_outputs = [0]
    variants = ({},)

    def reference(self, x, axis=-1, keepdim=False, **attributes):
        rows = np.moveaxis(np.atleast_1d(x), axis, -1)
        values = self.select(np.sort(rows), **attributes)
        values = np.expand_dims(values, axis) if keepdim and x.ndim else values
        return values, Unspecified(values.shape, "int64")

    def verify(self, outputs, x, axis=-1, keepdim=False, **attributes):
        if x.ndim:
            values, indices = (each if keepdim else np.expand_dims(each, axis) for each in outputs)
            np.testing.assert_array_equal(taken(x, indices, axis), values, "indices and values differ")

    def values(self, make, *shape, axis=-1):
        return make.distinct(*shape)

    def samples(self, make):
        usual = self.variants[0]
        for attributes in self.variants:
            yield Sample(self.values(make, 3, 6, 17), axis=-1, **attributes)
        for shape, axis in (((3, 6, 17), 1), ((4, 256), 0), ((2, 1031), 1), ((2, 5, 1, 2, 3), -4)):
            yield Sample(self.values(make, *shape, axis=axis), axis=axis, keepdim=axis < 1, **usual)
        yield Sample(make(0, 4), axis=1, **usual).named("empty")
        for x in hard_to_order(make):
            yield Sample(x[:, [0, 1, 2, 3, 3]], axis=1, **usual).named("hard to order").wrt()

    def real_size_samples(self, make):
        for shape in make.lengths("rows columns=5; a b c=3"):
            x = self.values(make, *shape)
            sample = Sample(x, axis=-1, **self.variants[0])
            yield sample.wrt() if has_ties(x, -1) else sample

    def invalid_samples(self, make):
        yield Sample(make(4, 4), axis=2, **self.variants[0])


class TestKthvalue(Selecting):
    api = paddle.kthvalue
    kernels = ["kthvalue", "kthvalue_grad"]
    variants = [{"k": 3}, {"k": 1}, {"k": 17}]

    def select(self, rows, k):
        return rows[..., k - 1]


class TestMode(Selecting):
    api = paddle.mode
    kernels = ["mode", "mode_grad"]

    def select(self, rows):
        places = np.arange(rows.shape[-1])
        starts = np.maximum.accumulate(places * (rows != np.roll(rows, 1, -1)), -1)
        return np.take_along_axis(rows, (places - starts).argmax(-1)[..., None], -1)[..., 0]

    def values(self, make, *shape, axis=-1):
        """Each row has one value twice.

        Which copy gets the gradient is open, so there the least of all wins.
        """
        if make.gradient:
            return make.distinct(*shape)
        x = np.moveaxis(make.distinct(*shape), axis, -1)
        x[..., 1] = x[..., -2] if x.shape[-1] > 3 else x[..., 0]
        return np.moveaxis(x, -1, axis).copy()


class Median(Selecting):
    """Of an even number, `min` takes the lower of the middle two and `avg` their mean."""

    exact = False
    variants = [{"mode": "min"}]

    def reference(self, x, axis=-1, keepdim=False, mode="avg"):
        values, indices = super().reference(x, axis, keepdim, mode=mode)
        return (values, indices) if mode == "min" else values

    def verify(self, outputs, x, mode="avg", **attributes):
        if mode == "min":
            super().verify(outputs, x, **attributes)

    def select(self, rows, mode):
        count = self.count(rows)
        low, high = (
            np.take_along_axis(rows, middle, -1)[..., 0] for middle in ((count - 1) // 2, count // 2)
        )
        return low if mode == "min" else (low + high) / 2

    def samples(self, make):
        yield from super().samples(make)
        if make.is_float:
            for axis in (1, -1):
                # Two apart, so that no mean is rounded to one of its terms.
                x = make.array(2 * make.rng.permutation(84).reshape(2, 6, 7) - 83)
                yield Sample(x, axis=axis).returns(self.mean_dtype(make))
            yield Sample(with_nan(make.distinct(3, 5)), axis=1).named("nan").returns(self.mean_dtype(make))


class TestMedian(Median):
    api = paddle.median
    kernels = ["median", "median_grad"]
    mean_dtype = staticmethod(state_dtype)

    def count(self, rows):
        return np.full((*rows.shape[:-1], 1), rows.shape[-1])

    def select(self, rows, mode):
        return np.where(np.isnan(rows[..., -1]), rows[..., -1], super().select(rows, mode))


class TestNanmedian(Median):
    api = paddle.nanmedian
    kernels = ["nanmedian", "nanmedian_grad"]

    def mean_dtype(self, make):
        return make.dtype

    def count(self, rows):
        return (rows == rows).sum(-1, keepdims=True)


class TestSearchsorted(OpTest):
    api = paddle.searchsorted
    kernels = ["searchsorted"]
    modes = ["dygraph", "static"]  # it compares the leading sizes as the graph is built

    def reference(self, bounds, values, out_int32=False, right=False):
        bounds, values = bounds[..., None, :], values[..., None]
        passed = ~(bounds > values) if right else ~(bounds >= values)
        return passed.sum(-1, "int32" if out_int32 else "int64")

    def samples(self, make):
        def sample(bounds, values, **attributes):
            """Few values, so that many are equal to a bound."""
            return Sample(np.sort(whole(make, *bounds)), whole(make, *values, low=-11, high=11), **attributes)

        for attributes in ({}, {"right": True}, {"out_int32": True}):
            yield sample((3, 17), (3, 11), **attributes)
        yield sample((2053,), (5, 257))
        yield sample((2, 1, 2, 4, 16), (2, 1, 2, 4, 16))
        yield sample((5,), (0,)).named("empty")
        for x in hard_to_order(make):
            yield Sample(np.sort(x), x).named("infinite" if np.isinf(x).any() else "")

    def real_size_samples(self, make):
        for rows, bounds, values in make.lengths("rows bounds values"):
            yield Sample(np.sort(make(rows, bounds)), make(rows, values))


class Unique(OpTest):
    """The values, then as asked the index of each one's first copy, each element's value, and the counts."""

    exact = True

    def samples(self, make):
        everything = dict.fromkeys(self.extras, True)
        for shape in ((3, 17), (2053,), (256,), (2, 3, 1, 2, 5)):
            yield Sample(tied(make, *shape), **everything)
        yield Sample(make.distinct(1031), **everything)
        yield Sample(tied(make, 33))
        yield Sample(tied(make, 33), return_counts=True, dtype="int32")
        for axis in (0, -1):
            yield Sample(whole(make, 9, 2, low=0, high=1).swapaxes(0, axis).copy(), axis=axis, **everything)
        for x in hard_to_order(make):
            yield Sample(x, **everything)
        yield Sample(make(0)).named("empty")

    def real_size_samples(self, make):
        for (size,) in make.lengths("size"):
            # Paddle's time grows with the size times the number of distinct values.
            for x in (tied(make, size), np.resize(make(1031), size)):
                yield Sample(x, **dict.fromkeys(self.extras, True))
        for shape in make.lengths("; rows columns"):
            # Of many equal rows, Paddle's own index names any, and not the first.
            yield Sample(whole(make, *shape, low=0, high=1), axis=0, return_inverse=True, return_counts=True)


class TestUnique(Unique):
    api = paddle.unique
    kernels = ["unique"]
    extras = ("return_index", "return_inverse", "return_counts")

    def reference(self, x, dtype="int64", axis=None, **wanted):
        values, *extras = np.unique(x, True, True, True, axis)
        return values, [
            each.ravel().astype(dtype) for name, each in zip(self.extras, extras) if name in wanted
        ]


class TestUniqueConsecutive(Unique):
    api = paddle.unique_consecutive
    kernels = ["unique_consecutive"]
    extras = ("return_inverse", "return_counts")

    def reference(self, x, dtype="int64", axis=None, **wanted):
        rows = x.ravel() if axis is None else np.moveaxis(x, axis, 0)
        is_new = (rows != np.roll(rows, 1, 0)).any(tuple(range(1, rows.ndim)))
        is_new[:1] = True
        inverse = np.cumsum(is_new) - 1
        extras = zip(self.extras, (inverse, np.bincount(inverse)))
        return np.moveaxis(rows[is_new], 0, axis or 0), [
            each.astype(dtype) for name, each in extras if name in wanted
        ]


class TestNonzero(OpTest):
    api = paddle.nonzero
    kernels = ["nonzero"]

    def reference(self, x):
        return np.argwhere(x)

    def random_sample(self, make):
        x, share = make(*make.dims(ranks=(2, 1, 3, 4, 5, 6))), make.choice([0.5, 1, 0, 0.03], "share of hits")
        hits = make.rng.permutation(x.size).reshape(x.shape) < share * x.size
        return Sample(make.array(np.where(hits, make(*x.shape, avoid=[0]), 0)))

    def samples(self, make):
        # As many hits in other places: the result's shape says nothing about its values.
        yield from (Sample(make.array(np.roll(np.eye(3, 17), shift))) for shift in (0, 5))
        yield Sample(make.extremes()).named("extremes")
        if make.dtype == "int64":
            yield Sample(make.array([0, 2**32, -(2**40), 0]))


class TestHistogram(OpTest):
    api = paddle.histogram
    kernels = ["histogram"]

    def reference(self, x, bins, min=0, max=0, weight=None, density=False):
        limits = None if min == max == 0 else (min, max)
        return np.histogram(x, bins, limits, density, weight)[0]

    def values(self, make, *shape):
        """Multiples of 1/4 in bins whose width is a power of 2: no rounding decides a bin."""
        return make.array(make(*shape, low=-40, high=40, dtype="int32") / (4 if make.is_float else 1))

    def random_sample(self, make):
        x, bins = (
            self.values(make, *make.dims(least=1)),
            make.length("bins", 7, least=1, most=4096, beside="x[-1]"),
        )
        low, width = make.integer("min", -6, -70, 70), make.choice([2, 1, 8], "width of a bin")
        return Sample(x, bins, low, low + bins * width)

    def samples(self, make):
        yield Sample(make.array([3] * 2051 + [-8, 8]), 4).named("range of the data")
        yield Sample(make.array([-5, 9]), 4, -4, 4).named("all outside")
        yield Sample(make.array(3), 4, 0, 4).named("0-D")
        yield Sample(make(0, 3), 4, -4, 4).named("empty")
        if make.is_float:
            yield (
                Sample(self.values(make, 33), 4, -8, 8, weight=make(33))
                .named("weighted")
                .returns("float32" if make.dtype == "float64" else None)
                .only_in("dygraph", "static")
            )
            yield (
                Sample(self.values(make, 33), 4, -8, 8, density=True)
                .named("density")
                .returns("float32" if make.dtype == "float64" else None)
            )
            yield Sample(make.array([np.nan, 1, np.inf, -np.inf, 3]), 4, 0, 4).named("nan")
        if make.dtype == "int64":
            yield Sample(make.array([2**32 + 1, 1, 3]), 4, 0, 4)

    def invalid_samples(self, make):
        yield Sample(make(5), 4, 3, 1).raises(ValueError)
        yield Sample(make(5), 0, 1, 3).raises(ValueError)


class TestBincount(OpTest):
    """The counted values are always integers. With weights, the weights' dtype selects the kernel."""

    api = paddle.bincount
    kernels = ["bincount"]
    modes = ["dygraph", "static"]  # it compares the sizes as the graph is built

    def reference(self, x, weights=None, minlength=0):
        return np.bincount(x, weights, minlength)

    def samples(self, make):
        for count, bins, minlength in (
            (33, 7, 0),
            (33, 7, 11),
            (4099, 2, 0),
            (256, 256, 256),
            (33, 1031, 1031),
        ):
            x = make.indices(bins, count, dtype=make.dtype if make.is_integer else "int64")
            yield Sample(x, None if make.is_integer else make(count, low=0.5), minlength)

    def real_size_samples(self, make):
        for count, bins in make.lengths("count bins"):
            x = make.indices(bins, count, dtype=make.dtype if make.is_integer else "int64")
            yield Sample(x, None if make.is_integer else make(count), bins)


class TestAccuracy(OpTest):
    """The share of rows whose label is among the top k indices. The scores only select the kernel."""

    kernels = ["accuracy"]
    dtypes = [..., *INDEX_TYPES]

    def api(self, scores, indices, labels):
        return paddle._C_ops.accuracy(scores, indices, labels)

    def reference(self, scores, indices, labels):
        correct = (indices == labels).any(axis=1).sum()
        return np.float32(correct / max(len(labels), 1)), np.int32(correct), np.int32(len(labels))

    def random_sample(self, make):
        rows, k = make.length("rows", 17, least=1), make.length("k", least=1)
        indices = np.argsort(make.rng.random((rows, 2 * k)))[:, :k].copy()
        return Sample(make(rows, k), indices, make.indices(2 * k, rows, 1))

    def samples(self, make):
        yield Sample(make(0, 2), make.indices(6, 0, 2), make.indices(6, 0, 1)).named("empty")
        # Classes that float32 cannot tell apart; the last index of the last row is a hit.
        indices = 2**24 + np.arange(6).reshape(3, 2) * 4
        yield Sample(make.extremes(3, 2), indices, indices[:, 1:] + [[1], [1], [0]])
