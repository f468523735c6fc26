"""Pooling of images and volumes, and its inverse."""

import numpy as np

from npu_tests.families.movement import Movement
from npu_tests.families.windows import (
    adaptive_weights,
    channels_first,
    in_format,
    pad_pairs,
    per_axis,
    windows,
)
from op_test_base import OpTest, Sample, device_test

import paddle
import paddle.nn.functional as F

KERNELS = ["pool2d", "pool2d_grad"]


def pool_windows(x, fill, kernel_size, stride=None, padding=0, ceil_mode=False, beyond=None):
    """`fill` is the padding, and `beyond` what lies past it in the last window of `ceil_mode`."""
    rank = x.ndim - 2
    window, strides = per_axis(kernel_size, rank), per_axis(stride or kernel_size, rank)
    pairs = pad_pairs(padding, x.shape[2:], window, strides)
    x = np.pad(x, [(0, 0), (0, 0), *pairs], constant_values=fill)
    if ceil_mode:
        pairs = [(0, (extent - size) % step) for size, extent, step in zip(x.shape[2:], window, strides)]
        x = np.pad(x, [(0, 0), (0, 0), *pairs], constant_values=fill if beyond is None else beyond)
    return windows(x, window, strides, [1] * rank)


def pooled(reduce, x, fill, kernel_size, data_format="NCHW", **geometry):
    patches = pool_windows(channels_first(x, data_format), fill, kernel_size, **geometry)
    return in_format(reduce(patches, tuple(range(x.ndim, patches.ndim))), data_format)


def max_pool(x, kernel_size, **geometry):
    return pooled(np.max, x, -np.inf, kernel_size, **geometry)


def avg_pool(x, kernel_size, exclusive=True, **geometry):
    counts = pooled(np.sum, np.ones_like(x), 0 if exclusive else 1, kernel_size, beyond=0, **geometry)
    return pooled(np.sum, x, 0, kernel_size, **geometry) / counts


def real_sizes(make, values, rank):
    for shape in make.lengths("n c h=2 w" if rank == 2 else "n c d=2 h w"):
        yield Sample(values(*shape), [2, 1, 1][:rank], stride=1)
    for window, stride in ((3, 2), (5, 1), (7, 7), (13, 1), (16, 16))[: 5 if rank == 2 else 3]:
        yield Sample(values(1, 2, *[2 * window + 1] * rank), window, stride=stride, padding=window // 2)


class Pool(OpTest):
    def windowed_samples(self, values):
        yield Sample(values(2, 3, 9, 7), [3, 2], stride=[2, 1], padding=1)
        for attributes in (
            {},
            {"ceil_mode": True},
            {"stride": [1, 4]},
            {"padding": [2, 0, 0, 1]},
            {"padding": "SAME"},
            {"padding": "VALID", "stride": 1},
            {"data_format": "NHWC", "padding": [1, 0]},
        ):
            yield Sample(values(2, 5, 8, 7), [3, 2], **attributes)
        yield Sample(values(1, 17, 9, 11), 2, stride=1)
        yield Sample(values(1, 16, 8, 8), 2)
        yield Sample(values(1, 1, 1, 1), 1)
        yield Sample(values(0, 3, 4, 4), 2).named("empty batch")

    def random_sample(self, make):
        window, stride = make.rng.integers(2, 5, (2, 2)).tolist()
        x = make.distinct(make.choice([1, 2]), *make.rng.integers(4, 9, 3).tolist())
        padding = make.rng.integers(0, 2, 2).tolist()
        return Sample(x, window, stride=stride, padding=padding, data_format=make.choice(["NCHW", "NHWC"]))

    def invalid_samples(self, make):
        yield Sample(make(1, 2, 4, 4), 2, stride=0).raises(ValueError)
        yield Sample(make(4, 4), 2)


class TestMaxPool2d(Pool):
    api = F.max_pool2d
    kernels = KERNELS
    exact = True
    reference = max_pool

    def samples(self, make):
        yield from self.windowed_samples(make.distinct)
        yield Sample(-np.abs(make.distinct(1, 2, 5, 5)), 3, padding=1).named("padding must not win")
        yield Sample(make.array(1 + make.indices(4, 1, 2, 6, 6) * float(make.limits.eps)), 2).wrt()
        limits = [[np.inf, 1, max(float(make.limits.min), -1e38), -np.inf, make.limits.smallest_subnormal, 0]]
        yield Sample(make.array([[limits]]), [1, 2]).named("limits")
        yield Sample(make.array([[[[-np.inf, -np.inf, 1, 2]]]]), [1, 2]).named("only -inf")

    def real_size_samples(self, make):
        return real_sizes(make, make.distinct, 2)

    @device_test(["pool2d_grad"], [...])
    def test_tie_shares_out_the_gradient(self, make):
        """Which of equal maxima gets the gradient is open, but each window hands it out just once."""
        x, upstream = make.array(make.indices(2, 2, 3, 6, 8)), make(2, 3, 3, 4, avoid=[0])
        for mode in ("dygraph", "static"):
            gradient = self.observe(F.max_pool2d, Sample(x, 2), mode, [upstream]).gradients[0]
            values, shares = pool_windows(x, 0, 2), pool_windows(gradient.astype("float64"), 0, 2)
            self.assert_close(make.array(shares.sum((-2, -1))), upstream, "the gradient of each window")
            stray = shares[values < values.max((-2, -1), keepdims=True)]
            self.assert_close(
                make.array(stray), np.zeros_like(stray), "the gradient off the maxima", exact=True
            )


class TestAvgPool2d(Pool):
    api = F.avg_pool2d
    kernels = [*KERNELS, "pool2d_double_grad"]
    reference = avg_pool

    def samples(self, make):
        yield from self.windowed_samples(make)
        yield Sample(make(2, 3, 9, 7), [3, 2], stride=[2, 1], padding=1, exclusive=False)
        for padding in (0, 1):
            yield Sample(make(2, 3, 8, 6), 3, stride=2, padding=padding, exclusive=False, ceil_mode=True)
        yield Sample(make(1, 1, 65, 65, low=0.5, high=1.5), 65).named("long sum")
        yield Sample(make(1, 2, 6, 6, low=3e4, high=6e4), 3).named("the sum overflows float16").once()
        yield Sample(make.array([[[[np.nan, 1, np.inf, 1, -np.inf, 1, 2, 3]]]]), [1, 2]).named("nan")

    def real_size_samples(self, make):
        return real_sizes(make, make, 2)


class TestAdaptiveAvgPool2d(OpTest):
    api = F.adaptive_avg_pool2d
    kernels = KERNELS

    def reference(self, x, output_size, data_format="NCHW"):
        x = channels_first(x, data_format)
        rows, columns = map(adaptive_weights, x.shape[2:], per_axis(output_size, 2))
        return in_format(rows @ x @ columns.T, data_format)

    def samples(self, make):
        for output_size in ([3, 4], 1, [7, 3], [9, 11]):
            yield Sample(make(2, 3, 7, 9), output_size)
        yield Sample(make(2, 7, 9, 3), [3, 4], data_format="NHWC")
        yield Sample(make(2, 7, 9, 3), 1, data_format="NHWC")
        yield Sample(make(1, 16, 8, 8), 4)
        yield Sample(make(1, 1, 65, 65, low=0.5, high=1.5), 1).named("long sum")
        yield Sample(make(1, 2, 6, 6, low=3e4, high=6e4), 1).named("the sum overflows float16").once()

    def real_size_samples(self, make):
        for shape in make.lengths("n c h=2 w"):
            yield Sample(make(*shape), [2, 1])
        for size, output_size in ((56, 7), (65, 6), (7, 56)):
            yield Sample(make(1, 3, size, size), output_size)

    def random_sample(self, make):
        return Sample(make(*make.shape(4, 4)), make.rng.integers(1, 6, 2).tolist())


class TestGlobalPool2d(OpTest):
    """`global_pooling` overrides window and padding. Only exported models set it."""

    kernels = KERNELS
    axes = "nchw"

    def api(self, x, kind, data_format):
        return paddle._C_ops.pool2d(
            x, [2, 3], [1, 1], [1, 1], False, True, data_format, kind, True, False, "EXPLICIT"
        )

    def reference(self, x, kind, data_format):
        reduce = np.max if kind == "max" else np.mean
        return in_format(reduce(channels_first(x, data_format), (2, 3), keepdims=True), data_format)

    def samples(self, make):
        for data_format in ("NCHW", "NHWC"):
            yield Sample(make(2, 5, 7, 5), "avg", data_format)
            yield Sample(make.distinct(2, 5, 7, 5), "max", data_format).exactly()


class TestLpPool2d(Pool):
    api = F.lp_pool2d
    kernels = ["lp_pool2d", "lp_pool2d_grad"]
    random_sample = invalid_samples = None

    def reference(self, x, p, kernel_size, **geometry):
        return pooled(np.sum, x**p, 0, kernel_size, **geometry) ** (1 / p)

    def samples(self, make):
        for sample in self.windowed_samples(lambda *shape: make(*shape, low=0.25)):
            yield Sample(sample.args[0], 2.0, sample.args[1], **sample.kwargs).named(sample.label)
        for p in (1.0, 4.0):
            yield Sample(make(2, 3, 9, 7, low=0.25), p, [3, 2])
        yield Sample(make.array([[[[np.nan, 1, np.inf, 1, -2, 3]]]]), 2.0, [1, 2]).named("nan")

    def real_size_samples(self, make):
        for sample in real_sizes(make, lambda *shape: make(*shape, low=0.25), 2):
            yield Sample(sample.args[0], 2.0, sample.args[1], **sample.kwargs)


def volume_samples(values):
    yield Sample(values(2, 3, 5, 7, 4), [2, 3, 2], stride=[2, 1, 3], padding=[1, 1, 0])
    for attributes in ({}, {"ceil_mode": True}, {"stride": 1}, {"padding": "SAME"}, {"data_format": "NDHWC"}):
        yield Sample(values(1, 5, 5, 4, 3), [2, 3, 2], **attributes)
    yield Sample(values(1, 17, 5, 5, 5), 2, stride=1)
    yield Sample(values(1, 32, 4, 4, 4), 2)
    yield Sample(values(0, 3, 4, 4, 4), 2).named("empty batch")


class TestMaxPool3d(OpTest):
    api, reference, exact = F.max_pool3d, max_pool, True
    kernels = ["pool3d", "pool3d_grad"]

    def samples(self, make):
        yield from volume_samples(make.distinct)
        yield Sample(-np.abs(make.distinct(1, 1, 3, 3, 3)), 3, padding=1).wrt().named("padding must not win")

    def real_size_samples(self, make):
        return real_sizes(make, make.distinct, 3)


class TestAvgPool3d(OpTest):
    api, reference = F.avg_pool3d, avg_pool
    kernels = ["pool3d", "pool3d_grad"]

    def samples(self, make):
        yield from volume_samples(make)
        yield Sample(make(1, 2, 5, 4, 3), [2, 3, 2], padding=1, exclusive=False)
        yield Sample(make(1, 1, 17, 17, 17, low=0.5, high=1.5), 17).named("long sum")
        yield Sample(make.array([[[[[np.nan, 1, np.inf, 1, -np.inf, 1, 2, 3]]]]]), [1, 1, 2]).named("nan")

    def real_size_samples(self, make):
        return real_sizes(make, make, 3)


def with_places(x, pool):
    """The maxima that `pool` finds, and where each lies in its flattened channel: the first, of a tie."""
    places = np.arange(np.prod(x.shape[2:])).reshape(x.shape[2:])
    found = pool(x - 1j * places)  # complex numbers compare by their real part first
    return found.real, (-found.imag).astype("int32")


class WithIndex(OpTest):
    exact = True
    differentiable_outputs = [0]

    def api(self, x, *args, **attributes):
        return type(self).function(x, *args, return_mask=True, **attributes)

    def reference(self, x, kernel_size, **geometry):
        return with_places(x, lambda marked: max_pool(marked, kernel_size, **geometry))

    def samples(self, make):
        for sample in self.windowed_samples(make.distinct):
            # Paddle returns indices only for channels first, and a padding that is the same on both sides.
            if "data_format" not in sample.kwargs and sample.kwargs.get("padding") not in (
                "SAME",
                "VALID",
                [2, 0, 0, 1],
            ):
                yield sample

    def real_size_samples(self, make):
        return real_sizes(make, make.distinct, self.rank)


class TestMaxPool2dWithIndex(WithIndex):
    rank, function, windowed_samples = 2, F.max_pool2d, Pool.windowed_samples
    kernels = ["max_pool2d_with_index", "max_pool2d_with_index_grad"]


class TestMaxPool3dWithIndex(WithIndex):
    rank, function, windowed_samples = 3, F.max_pool3d, staticmethod(volume_samples)
    kernels = ["max_pool3d_with_index", "max_pool3d_with_index_grad"]


class Fractional(WithIndex):
    """Windows of two sizes tile the input, in an order that `random_u` decides."""

    def reference(self, x, output_size, random_u):
        return with_places(x, lambda marked: self.pool(marked, output_size, random_u))

    def pool(self, x, output_size, random_u):
        maxima = x
        for axis, count in enumerate(output_size, 2):
            step = x.shape[axis] / count
            base = x.shape[axis] // count
            shift = random_u * min((base + 2) / step - 1, (x.shape[axis] + 1 - base) / step - (count - 1))
            starts = np.floor((np.arange(count) + shift) * step) - np.floor(shift * step)
            maxima = np.maximum.reduceat(maxima, starts.astype(int), axis)
        return maxima

    def samples(self, make):
        for shape, output_size in self.sizes:
            for random_u in (0.3125, 0.8125):
                yield Sample(make.distinct(*shape), output_size, random_u=random_u)

    def real_size_samples(self, make):
        for n, c, *sizes in make.lengths(
            " ".join(["n", "c", *(f"{axis}=2" for axis in "dhw"[-self.rank :])])
        ):
            x = make(n * c, np.prod(sizes))  # a half type has too few values for all to be distinct
            x[np.arange(n * c), make.indices(x.shape[1], n * c)] = make(n * c, low=3, high=4)
            yield Sample(x.reshape(n, c, *sizes), [1] * self.rank, random_u=0.3125)


class TestFractionalMaxPool2d(Fractional):
    rank, function = 2, F.fractional_max_pool2d
    kernels = ["fractional_max_pool2d", "fractional_max_pool2d_grad"]
    sizes = [((2, 3, 11, 7), [4, 5]), ((1, 17, 11, 13), [8, 8]), ((1, 16, 8, 8), [4, 4])]


class TestFractionalMaxPool3d(Fractional):
    rank, function = 3, F.fractional_max_pool3d
    kernels = ["fractional_max_pool3d", "fractional_max_pool3d_grad"]
    sizes = [((2, 3, 5, 11, 7), [2, 4, 5]), ((1, 17, 5, 7, 5), [4, 4, 4]), ((1, 16, 4, 4, 4), [2, 2, 2])]


class Unpool(Movement):
    """Each value goes to the place in its flattened channel that its index names; the rest is zero."""

    differentiable = [0]
    modes = ["dygraph", "static"]  # it compares the shapes in Python

    def reference(self, x, indices, window):
        shape = (*x.shape[:2], *np.multiply(x.shape[2:], window))
        out = np.zeros((*x.shape[:2], np.prod(shape[2:])), x.dtype)
        np.put_along_axis(out, indices.reshape(*x.shape[:2], -1), x.reshape(*x.shape[:2], -1), -1)
        return out.reshape(shape)

    def samples(self, make):
        for draw, shape, window in (
            (make, (2, 3, 3, 5, 2), [2, 3, 1]),
            (make, (1, 17, 9, 7, 1), [2, 2, 2]),
            (make, (1, 16, 4, 4, 1), [2, 2, 2]),
            (make.extremes, (1, 1, 3, 4, 1), [2, 2, 2]),
        ):
            yield self.sample(make, draw, shape, window)

    def sample(self, make, draw, shape, window):
        shape, window = shape[: 2 + self.rank], window[: self.rank]
        image = make.rng.random((*shape[:2], *np.multiply(shape[2:], window)))
        return Sample(draw(*shape), with_places(image, lambda marked: max_pool(marked, window))[1], window)

    def real_size_samples(self, make):
        for shape in make.lengths(" ".join("ncdhw"[: 2 + self.rank])):
            yield self.sample(make, make, shape, [2, 1, 1])


class TestMaxUnpool2d(Unpool):
    api, rank, kernels = F.max_unpool2d, 2, ["unpool", "unpool_grad"]


class TestMaxUnpool3d(Unpool):
    api, rank, kernels = F.max_unpool3d, 3, ["unpool3d", "unpool3d_grad"]
