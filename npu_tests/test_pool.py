"""Pooling of images and volumes, and its inverse."""

import numpy as np

from npu_tests.families.images import FORMATS, image, laid_out, paddings, per_spatial_axis, spatial_lengths
from npu_tests.families.movement import Movement
from npu_tests.families.windows import (
    adaptive_weights,
    channels_first,
    in_format,
    pad_pairs,
    per_axis,
    windows,
)
from op_test_base import OpTest, Sample, device_test, value_classes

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


def wide_windows(draw, rank):
    for window, stride in ((5, 1), (7, 7), (13, 1), (16, 16))[: 4 if rank == 2 else 2]:
        yield Sample(draw(1, 2, *[2 * window + 1] * rank), window, stride=stride, padding=window // 2)


def pooling(make, rank, draw, is_plain=False):
    """`is_plain` leaves channels first, and a padding that is the same on both sides."""
    window = per_spatial_axis(make, "window", [2, 3, 1, 4, 7][: 5 if rank == 2 else 3], rank)
    stride = per_spatial_axis(make, "stride", [2, 1, 3], rank)
    forms = ["even", "none", "uneven", "SAME", "VALID"][: 2 if is_plain else None]
    padding, added = paddings(make, [each // 2 for each in window], forms)
    make.allow(min(1, 2 / np.prod(window)))
    batch, channels = make.length("batch", 2), make.length("channels", least=1)
    sizes = np.maximum(spatial_lengths(make, rank), window)
    ceil_mode = not isinstance(padding, str) and make.flag("ceil_mode")
    # Libraries differ on a last window that would begin past the image, so there is none.
    before = 0 if not isinstance(padding, list) else np.array(padding[:: len(padding) // rank])
    ceil_mode &= bool((-((np.subtract(window, added) - sizes) // stride) * stride < sizes + before).all())
    shape, data_format = laid_out(
        make, batch, channels, sizes.tolist(), FORMATS[rank][: 1 if is_plain else 2]
    )
    attributes = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode, "data_format": data_format}
    return Sample(draw(*shape), window, **attributes)


def without_ties(make):
    """For a maximum. Only a gradient, or an index, has no single right value at a tie."""
    return lambda *shape: make.varied(
        "x", make.distinct(*shape), value_classes.SMOOTH if make.gradient else value_classes.FINITE
    )


def averaging(make, rank):
    sample = pooling(make, rank, lambda *shape: make.values("x", shape, value_classes.FINITE))
    padding = sample.kwargs["padding"]
    is_uneven = padding == "SAME" or np.size(padding) == 2 * rank
    # There Paddle's gradient is wrong as its result is, and would have to be found element by element.
    sample.kwargs["exclusive"] = (is_uneven and make.gradient) or make.flag("exclusive", True)
    return sample.tagged("uneven padding that counts", is_uneven and not sample.kwargs["exclusive"])


class Pool(OpTest):
    def invalid_samples(self, make):
        yield Sample(make(1, 2, 4, 4), 2, stride=0).raises(ValueError)
        yield Sample(make(4, 4), 2)


class TestMaxPool2d(Pool):
    api = F.max_pool2d
    kernels = KERNELS
    exact = True
    reference = max_pool

    def random_sample(self, make):
        return pooling(make, 2, without_ties(make))

    def real_size_samples(self, make):
        return wide_windows(make.distinct, 2)

    def samples(self, make):
        yield Sample(-np.abs(make.distinct(1, 2, 5, 5)), 3, padding=1).named("padding must not win")
        yield Sample(make.array(1 + make.indices(4, 1, 2, 6, 6) * float(make.limits.eps)), 2).wrt()
        limits = [[np.inf, 1, max(float(make.limits.min), -1e38), -np.inf, make.limits.smallest_subnormal, 0]]
        yield Sample(make.array([[limits]]), [1, 2]).named("limits")
        yield Sample(make.array([[[[-np.inf, -np.inf, 1, 2]]]]), [1, 2]).named("only -inf")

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

    def random_sample(self, make):
        return averaging(make, 2)

    def real_size_samples(self, make):
        return wide_windows(make, 2)

    def samples(self, make):
        yield Sample(make(1, 1, 65, 65, low=0.5, high=1.5), 65).named("long sum")
        yield Sample(make(1, 2, 6, 6, low=3e4, high=6e4), 3).named("the sum overflows float16").once()
        yield Sample(make.array([[[[np.nan, 1, np.inf, 1, -np.inf, 1, 2, 3]]]]), [1, 2]).named("nan")


class TestAdaptiveAvgPool2d(OpTest):
    api = F.adaptive_avg_pool2d
    kernels = KERNELS

    def reference(self, x, output_size, data_format="NCHW"):
        x = channels_first(x, data_format)
        rows, columns = map(adaptive_weights, x.shape[2:], per_axis(output_size, 2))
        return in_format(rows @ x @ columns.T, data_format)

    def random_sample(self, make):
        sizes = [make.choice([3, 1, 2, 7, 16], f"output {name}") for name in ("height", "width")]
        make.allow(min(1, 4 / np.prod(sizes)))
        shape, data_format = image(make, 2, least_batch=1)
        return Sample(make.values("x", shape, value_classes.FINITE), sizes, data_format=data_format)

    def samples(self, make):
        yield Sample(make(1, 1, 65, 65, low=0.5, high=1.5), 1).named("long sum")
        yield Sample(make(1, 2, 6, 6, low=3e4, high=6e4), 1).named("the sum overflows float16").once()


class TestGlobalPool2d(OpTest):
    """`global_pooling` overrides window and padding. Only exported models set it."""

    kernels = KERNELS

    def api(self, x, kind, data_format):
        return paddle._C_ops.pool2d(
            x, [2, 3], [1, 1], [1, 1], False, True, data_format, kind, True, False, "EXPLICIT"
        )

    def reference(self, x, kind, data_format):
        reduce = np.max if kind == "max" else np.mean
        return in_format(reduce(channels_first(x, data_format), (2, 3), keepdims=True), data_format)

    def random_sample(self, make):
        shape, data_format = image(make, 2, least_batch=1)
        if make.choice(["avg", "max"], "kind") == "avg":
            return Sample(make.values("x", shape, value_classes.FINITE), "avg", data_format)
        return Sample(without_ties(make)(*shape), "max", data_format).exactly()


class TestLpPool2d(Pool):
    api = F.lp_pool2d
    kernels = ["lp_pool2d", "lp_pool2d_grad"]
    invalid_samples = None

    def reference(self, x, p, kernel_size, **geometry):
        return pooled(np.sum, x**p, 0, kernel_size, **geometry) ** (1 / p)

    def random_sample(self, make):
        sample = pooling(make, 2, lambda *shape: make(*shape, low=0.25))
        return Sample(sample.args[0], make.choice([2.0, 1.0, 4.0], "p"), sample.args[1], **sample.kwargs)

    def samples(self, make):
        yield Sample(make.array([[[[np.nan, 1, np.inf, 1, -2, 3]]]]), 2.0, [1, 2]).named("nan")


class TestMaxPool3d(OpTest):
    api, reference, exact = F.max_pool3d, max_pool, True
    kernels = ["pool3d", "pool3d_grad"]

    def random_sample(self, make):
        return pooling(make, 3, without_ties(make))

    def real_size_samples(self, make):
        return wide_windows(make.distinct, 3)

    def samples(self, make):
        yield Sample(-np.abs(make.distinct(1, 1, 3, 3, 3)), 3, padding=1).wrt().named("padding must not win")


class TestAvgPool3d(OpTest):
    api, reference = F.avg_pool3d, avg_pool
    kernels = ["pool3d", "pool3d_grad"]

    def random_sample(self, make):
        return averaging(make, 3)

    def real_size_samples(self, make):
        return wide_windows(make, 3)

    def samples(self, make):
        yield Sample(make(1, 1, 17, 17, 17, low=0.5, high=1.5), 17).named("long sum")
        yield Sample(make.array([[[[[np.nan, 1, np.inf, 1, -np.inf, 1, 2, 3]]]]]), [1, 1, 2]).named("nan")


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

    def random_sample(self, make):
        return pooling(make, self.rank, make.distinct, is_plain=True)

    def real_size_samples(self, make):
        return wide_windows(make.distinct, self.rank)


class TestMaxPool2dWithIndex(WithIndex):
    rank, function = 2, F.max_pool2d
    kernels = ["max_pool2d_with_index", "max_pool2d_with_index_grad"]


class TestMaxPool3dWithIndex(WithIndex):
    rank, function = 3, F.max_pool3d
    kernels = ["max_pool3d_with_index", "max_pool3d_with_index_grad"]


class Fractional(WithIndex):
    """Windows of two sizes tile the input, in an order that `random_u` decides."""

    random_sample = None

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
