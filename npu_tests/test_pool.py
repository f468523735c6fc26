"""pool2d: maximum, average, adaptive and global."""

import numpy as np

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

DTYPES = ["float16", "float32", "float64"]
KERNELS = ["pool2d", "pool2d_grad"]


def pool_windows(x, fill, kernel_size, stride=None, padding=0, ceil_mode=False):
    window, strides = per_axis(kernel_size, 2), per_axis(stride or kernel_size, 2)
    pairs = pad_pairs(padding, x.shape[2:], window, strides)
    if ceil_mode:
        pairs = [
            (before, after + (extent - size - before - after) % step)
            for (before, after), size, extent, step in zip(pairs, x.shape[2:], window, strides)
        ]
    return windows(np.pad(x, [(0, 0), (0, 0), *pairs], constant_values=fill), window, strides, [1, 1])


class Pool(OpTest):
    dtypes = DTYPES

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

    def reference(self, x, kernel_size, data_format="NCHW", **geometry):
        patches = pool_windows(channels_first(x, data_format), -np.inf, kernel_size, **geometry)
        return in_format(patches.max((-2, -1)), data_format)

    def samples(self, make):
        yield from self.windowed_samples(make.distinct)
        yield Sample(-np.abs(make.distinct(1, 2, 5, 5)), 3, padding=1).named("padding must not win")
        yield Sample(make.array(1 + make.indices(4, 1, 2, 6, 6) * float(make.limits.eps)), 2).wrt()
        limits = [[np.inf, 1, max(float(make.limits.min), -1e38), -np.inf, make.limits.smallest_subnormal, 0]]
        yield Sample(make.array([[limits]]), [1, 2]).named("limits")
        yield Sample(make.array([[[[-np.inf, -np.inf, 1, 2]]]]), [1, 2]).named("only -inf")

    @device_test(["pool2d_grad"], dtypes=DTYPES)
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

    def reference(self, x, kernel_size, exclusive=True, data_format="NCHW", **geometry):
        x = channels_first(x, data_format)
        totals = pool_windows(x, 0, kernel_size, **geometry).sum((-2, -1))
        counts = pool_windows(np.ones_like(x), 0 if exclusive else 1, kernel_size, **geometry).sum((-2, -1))
        return in_format(totals / counts, data_format)

    def samples(self, make):
        yield from self.windowed_samples(make)
        yield Sample(make(2, 3, 9, 7), [3, 2], stride=[2, 1], padding=1, exclusive=False)
        yield Sample(make(1, 1, 65, 65, low=0.5, high=1.5), 65).named("long sum")
        yield Sample(make.array([[[[np.nan, 1, np.inf, 1, -np.inf, 1, 2, 3]]]]), [1, 2]).named("nan")


class TestAdaptiveAvgPool2d(OpTest):
    api = F.adaptive_avg_pool2d
    kernels = KERNELS
    dtypes = DTYPES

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

    def random_sample(self, make):
        return Sample(make(*make.shape(4, 4)), make.rng.integers(1, 6, 2).tolist())


class TestGlobalPool2d(OpTest):
    """`global_pooling` overrides window and padding. Only exported models set it."""

    kernels = KERNELS
    dtypes = DTYPES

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
