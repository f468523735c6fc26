"""Convolutions: plain, depthwise, transposed and deformable.

A bias is added by the kernel `add`, so only the test of conv1d_transpose has one.
"""

import numpy as np

from npu_tests.families.windows import apply_filters, conv, conv_transpose, per_axis, pixel_weights
from op_test_base import OpTest, Sample

import paddle
import paddle.nn.functional as F

# Windows and strides of stems, patch embeddings and upsampling layers.
WIDE_WINDOWS = ((4, 2), (5, 1), (7, 2), (8, 4), (11, 4), (14, 14), (16, 16), (32, 32))


def model_layers(make):
    """Libraries choose an algorithm by the filter, the stride, the dilation, the channels and the groups."""
    for window, stride in WIDE_WINDOWS:
        x = make(2, 3, 2 * window + 3, 2 * window)
        yield Sample(x, make(4, 3, window, window), stride=stride, padding=window // 2 * (stride < window))
    for window in ((1, 7), (7, 1), (1, 65)):
        yield Sample(make(1, 4, 9, 67), make(3, 4, *window))
    yield Sample(make(2, 2, 300, 3), make(2, 2, 257, 1))
    yield Sample(make(2, 2, 3, 300), make(2, 2, 1, 257))
    yield Sample(make(2, 33, 1, 1), make(17, 33, 3, 2), stride=[2, 1], padding=[2, 1])
    yield Sample(make(1, 64, 8, 8), make(17, 64, 3, 3), stride=2, padding=1)
    yield Sample(make(1, 3, 27, 26), make(2, 3, 3, 3), dilation=12, padding=12)
    yield Sample(make(1, 3, 224, 224), make(2, 3, 3, 3), stride=2, padding=1)
    yield Sample(make(2, 64, 14, 14), make(64, 64, 3, 3), padding=1)
    yield Sample(make(2, 7, 7, 256), make(128, 256, 1, 1), stride=2, data_format="NHWC")
    yield Sample(make(1, 128, 7, 7), make(128, 4, 3, 3), groups=32, padding=1)


def with_nan_and_infinities(x):
    """Meant for filters of one tap: a tiled algorithm may honestly spread NaN over its tile."""
    x[0, 0].flat[:3] = np.nan, np.inf, -np.inf
    x[-1, -1].flat[-1] = np.nan
    return x


def positive(make, *shape):
    """Terms of one sign: their sum outgrows a half-precision accumulator."""
    return make(*shape, low=0.5, high=1.5)


def random_geometry(make, rank=2):
    def draw(low, high, count=rank):
        return make.rng.integers(low, high, count, endpoint=True).tolist()

    attributes = {"stride": draw(1, 3), "padding": draw(0, 2, 2 * rank), "dilation": draw(1, 2)}
    return draw(6, 9), draw(1, 3), attributes


def random_image(make, channels, sizes, formats=("NCHW", "NHWC")):
    data_format, batch = make.choice(formats), make.choice([1, 2, 3])
    shape = (channels, *sizes) if data_format == formats[0] else (*sizes, channels)
    return make(batch, *shape), data_format


class TestConv2d(OpTest):
    api = F.conv2d
    kernels = ["conv2d", "conv2d_grad", "conv2d_double_grad"]
    reference = conv

    def samples(self, make):
        yield Sample(make(2, 3, 9, 7), make(5, 3, 3, 2), stride=[2, 1], padding=[1, 2])
        for attributes in (
            {},
            {"stride": [1, 3]},
            {"dilation": [2, 1]},
            {"padding": [0, 2, 1, 3]},
            {"padding": [2, 0, 3, 1]},  # every shape as before, for a cache that is keyed on shapes alone
            {"padding": "SAME", "stride": 2},
            {"padding": "SAME"},
            {"padding": "VALID", "stride": 2},
            {"data_format": "NHWC", "padding": 1},
        ):
            yield Sample(make(2, 4, 8, 4), make(3, 4, 3, 2), **attributes)
        yield Sample(make(2, 6, 5, 7), make(4, 3, 2, 3), groups=2)
        yield Sample(make(1, 5, 7, 6), make(9, 2, 3, 3), groups=3, dilation=[1, 2], data_format="NHWC")
        yield Sample(make(1, 17, 9, 11), make(19, 17, 3, 3), padding=1)
        yield Sample(make(2, 16, 4, 8), make(16, 16, 1, 1))
        yield Sample(positive(make, 1, 457, 3, 3), positive(make, 1, 457, 3, 3)).named("long sum")
        yield Sample(positive(make, 3, 1, 37, 37), positive(make, 1, 1, 1, 2)).named("many positions")
        yield Sample(with_nan_and_infinities(make(2, 3, 4, 5)), make(2, 3, 1, 1, avoid=[0])).named("nan")
        yield Sample(make(0, 3, 5, 5), make(2, 3, 3, 3)).named("empty batch")

    def real_size_samples(self, make):
        for n, c, filters, h, w in make.lengths("n c filters h=3 w=2"):
            yield Sample(make(n, c, h, w), make(filters, c, 3, 2), padding=[1, 0])
        yield from model_layers(make)

    def random_sample(self, make):
        sizes, window, attributes = random_geometry(make)
        groups, width = make.choice([1, 2]), make.choice([2, 3])
        x, data_format = random_image(make, groups * width, sizes)
        return Sample(
            x, make(groups * 3, width, *window), groups=groups, data_format=data_format, **attributes
        )

    def invalid_samples(self, make):
        yield Sample(make(1, 3, 5, 5), make(2, 4, 3, 3)).raises(ValueError)
        yield Sample(make(1, 3, 5, 5), make(2, 3, 3, 3), stride=0).raises(ValueError)


class TestConv3d(OpTest):
    api = F.conv3d
    kernels = ["conv3d", "conv3d_grad", "conv3d_double_grad"]
    reference = conv

    def samples(self, make):
        yield Sample(make(2, 3, 5, 4, 7), make(2, 3, 2, 3, 2), stride=[2, 1, 3], padding=[1, 0, 2])
        for attributes in (
            {},
            {"dilation": [2, 1, 3]},
            {"padding": [0, 1, 2, 0, 1, 2]},
            {"padding": [1, 0, 0, 2, 2, 1]},
            {"padding": "SAME", "stride": 2},
            {"data_format": "NDHWC"},
        ):
            yield Sample(make(1, 4, 5, 3, 4), make(3, 4, 2, 3, 2), **attributes)
        yield Sample(make(2, 4, 3, 4, 5), make(6, 2, 2, 1, 3), groups=2)
        yield Sample(make(1, 9, 5, 5, 5), make(11, 9, 3, 3, 3), padding=1)
        yield Sample(make(1, 16, 2, 4, 4), make(16, 16, 1, 1, 1))
        yield Sample(positive(make, 1, 153, 3, 3, 3), positive(make, 1, 153, 3, 3, 3)).named("long sum")
        x = with_nan_and_infinities(make(2, 3, 2, 3, 2))
        yield Sample(x, make(2, 3, 1, 1, 1, avoid=[0])).named("nan")
        yield Sample(make(0, 2, 3, 3, 3), make(3, 2, 2, 2, 2)).named("empty batch")

    def real_size_samples(self, make):
        for n, c, filters, *sizes in make.lengths("n c filters d=2 h w"):
            yield Sample(make(n, c, *sizes), make(filters, c, 2, 1, 1))
        for window, stride in (([3, 7, 7], [1, 2, 2]), ([2, 14, 14], [2, 14, 14]), ([5, 5, 5], 1)):
            yield Sample(make(1, 3, 6, 28, 15), make(4, 3, *window), stride=stride, padding=1)
        yield Sample(make(3, 33, 1, 18, 18), make(31, 33, 1, 1, 1))

    def random_sample(self, make):
        sizes, window, attributes = random_geometry(make, 3)
        x, data_format = random_image(make, 2, [size - 1 for size in sizes], ("NCDHW", "NDHWC"))
        return Sample(x, make(2, 2, *window), data_format=data_format, **attributes)

    def invalid_samples(self, make):
        yield Sample(make(1, 3, 4, 4, 4), make(2, 2, 3, 3, 3)).raises(ValueError)


class TestDepthwiseConv2d(OpTest):
    api = F.conv2d
    kernels = ["depthwise_conv2d", "depthwise_conv2d_grad"]
    reference = conv

    def samples(self, make):
        yield Sample(make(2, 3, 9, 7), make(6, 1, 3, 2), groups=3, stride=[2, 1], padding=[1, 2])
        for attributes in (
            {},
            {"stride": [1, 3]},
            {"dilation": [2, 1]},
            {"padding": [0, 2, 1, 3]},
            {"padding": [2, 0, 3, 1]},
            {"padding": "SAME", "stride": 2},
            {"padding": "SAME"},
            {"data_format": "NHWC"},
        ):
            yield Sample(make(2, 4, 8, 4), make(4, 1, 3, 2), groups=4, **attributes)
        yield Sample(make(1, 43, 5, 7), make(43, 1, 5, 5), groups=43, padding=2)
        yield Sample(make(1, 16, 8, 8), make(16, 1, 3, 3), groups=16, padding=1)
        yield Sample(positive(make, 1, 2, 47, 47), positive(make, 2, 1, 47, 47), groups=2).named("long sum")
        x = with_nan_and_infinities(make(2, 3, 4, 5))
        yield Sample(x, make(3, 1, 1, 1, avoid=[0]), groups=3).named("nan")
        yield Sample(make(0, 3, 5, 5), make(3, 1, 3, 3), groups=3).named("empty batch")

    def real_size_samples(self, make):
        for n, c, h, w in make.lengths("n c=2 h=2 w"):
            yield Sample(make(n, c, h, w), make(c, 1, 2, 1), groups=c)
        for window, stride, dilation in ((7, 1, 1), (5, 2, 1), (9, 1, 2), (13, 4, 1), (31, 1, 1)):
            geometry = {"stride": stride, "dilation": dilation, "padding": window // 2}
            yield Sample(make(2, 3, 19, 18), make(3, 1, window, window), groups=3, **geometry)
        yield Sample(make(2, 2, 257, 5), make(4, 1, 257, 1), groups=2)

    def random_sample(self, make):
        sizes, window, attributes = random_geometry(make)
        groups = make.choice([2, 3, 5])
        x, data_format = random_image(make, groups, sizes)
        weight = make(groups * make.choice([1, 2]), 1, *window)
        return Sample(x, weight, groups=groups, data_format=data_format, **attributes)


class Transposed(OpTest):
    reference = conv_transpose
    attributes = (
        {},
        {"stride": [2, 3]},
        {"stride": [2, 3], "output_padding": [1, 2]},
        {"stride": [2, 3], "output_size": [12, 12]},
        {"dilation": [2, 3]},
        {"padding": [0, 2, 1, 0]},
        {"padding": "SAME"},
        {"data_format": "NHWC", "stride": [1, 2]},
    )


class TestConv2dTranspose(Transposed):
    api = F.conv2d_transpose
    kernels = ["conv2d_transpose", "conv2d_transpose_grad"]

    def samples(self, make):
        yield Sample(make(2, 3, 5, 7), make(3, 5, 3, 2), stride=[2, 1], padding=[1, 2])
        for attributes in self.attributes:
            yield Sample(make(2, 4, 5, 4), make(4, 3, 3, 2), **attributes)
        yield Sample(make(2, 6, 3, 5), make(6, 2, 2, 3), groups=2)
        yield Sample(make(1, 3, 5, 6), make(6, 2, 2, 3), groups=3, data_format="NHWC")
        yield Sample(make(1, 17, 9, 7), make(17, 19, 3, 3), padding=1)
        yield Sample(make(1, 16, 4, 4), make(16, 4, 2, 2), stride=2)
        yield Sample(positive(make, 1, 4099, 1, 1), positive(make, 4099, 1, 1, 1)).named("long sum")
        yield Sample(with_nan_and_infinities(make(2, 3, 4, 5)), make(3, 2, 1, 1, avoid=[0])).named("nan")
        yield Sample(make(0, 3, 5, 5), make(3, 2, 3, 3)).named("empty batch")

    def real_size_samples(self, make):
        for n, c, filters, h, w in make.lengths("n c filters h w"):
            yield Sample(make(n, c, h, w), make(c, filters, 2, 1), stride=[2, 1])
        for window, stride in WIDE_WINDOWS:
            yield Sample(make(2, 3, 4, 5), make(3, 2, window, window), stride=stride, padding=1)

    def random_sample(self, make):
        sizes, window, attributes = random_geometry(make)
        x, data_format = random_image(make, 3, sizes)
        return Sample(x, make(3, 2, *window), data_format=data_format, **attributes)

    def invalid_samples(self, make):
        yield Sample(make(1, 3, 5, 5), make(4, 2, 3, 3)).raises(ValueError)


class TestDepthwiseConv2dTranspose(Transposed):
    api = F.conv2d_transpose
    kernels = ["depthwise_conv2d_transpose", "depthwise_conv2d_transpose_grad"]

    def samples(self, make):
        yield Sample(make(2, 3, 5, 7), make(3, 1, 3, 2), groups=3, stride=[2, 1], padding=[1, 2])
        for attributes in self.attributes:
            yield Sample(make(2, 4, 5, 4), make(4, 1, 3, 2), groups=4, **attributes)
        yield Sample(make(1, 43, 5, 7), make(43, 1, 5, 5), groups=43, padding=2)
        yield Sample(make(1, 16, 4, 4), make(16, 1, 2, 2), groups=16, stride=2)
        x, weight = positive(make, 1, 2, 23, 23), positive(make, 2, 1, 23, 23)
        yield Sample(x, weight, groups=2, padding=21).wrt().named("long sum")
        x = with_nan_and_infinities(make(2, 3, 4, 5))
        yield Sample(x, make(3, 1, 1, 1, avoid=[0]), groups=3).named("nan")
        yield Sample(make(0, 3, 5, 5), make(3, 1, 3, 3), groups=3).named("empty batch")

    def real_size_samples(self, make):
        for n, c, h, w in make.lengths("n c=2 h w"):
            yield Sample(make(n, c, h, w), make(c, 1, 2, 1), groups=c)
        for window, stride in WIDE_WINDOWS:
            yield Sample(make(2, 3, 4, 5), make(3, 1, window, window), groups=3, stride=stride, padding=1)

    def random_sample(self, make):
        sizes, window, attributes = random_geometry(make)
        return Sample(make(1, 3, *sizes), make(3, 1, *window), groups=3, **attributes)


class TestConv3dTranspose(Transposed):
    api = F.conv3d_transpose
    kernels = ["conv3d_transpose", "conv3d_transpose_grad"]

    def samples(self, make):
        yield Sample(make(2, 3, 3, 4, 5), make(3, 2, 2, 3, 2), stride=[2, 1, 3], padding=[1, 0, 2])
        for attributes in (
            {},
            {"stride": [2, 3, 2], "output_padding": [1, 2, 0]},
            {"stride": 2, "output_size": [7, 6, 9]},
            {"dilation": [2, 1, 3]},
            {"padding": [0, 1, 1, 0, 1, 2]},
            {"padding": "SAME"},
            {"groups": 2},
            {"data_format": "NDHWC"},
        ):
            yield Sample(make(1, 4, 3, 2, 4), make(4, 3, 2, 3, 2), **attributes)
        yield Sample(make(1, 9, 5, 5, 5), make(9, 11, 1, 3, 1))
        yield Sample(make(1, 16, 2, 4, 4), make(16, 16, 1, 1, 1))
        yield Sample(positive(make, 1, 4099, 1, 1, 1), positive(make, 4099, 1, 1, 1, 1)).named("long sum")
        x = with_nan_and_infinities(make(2, 3, 2, 3, 2))
        yield Sample(x, make(3, 2, 1, 1, 1, avoid=[0])).named("nan")
        yield Sample(make(0, 2, 3, 3, 3), make(2, 3, 2, 2, 2)).named("empty batch")

    def real_size_samples(self, make):
        for n, c, filters, *sizes in make.lengths("n c filters d h w"):
            yield Sample(make(n, c, *sizes), make(c, filters, 2, 1, 1))
        yield Sample(make(1, 3, 2, 3, 4), make(3, 2, 4, 7, 8), stride=[2, 3, 4])


class TestConv1dTranspose(Transposed):
    api = F.conv1d_transpose
    kernels = ["conv2d_transpose", "conv2d_transpose_grad"]
    dtypes = ["float32"]

    def samples(self, make):
        yield Sample(make(2, 4, 9), make(4, 3, 3), make(6), groups=2, stride=2, padding=1)
        yield Sample(make(2, 4, 9), make(4, 3, 3), make(12), groups=4, dilation=2)
        yield Sample(make(2, 4, 9), make(4, 3, 3), stride=3, output_padding=2, padding=[0, 2])
        yield Sample(make(2, 9, 4), make(4, 3, 3), make(3), stride=2, output_size=20, data_format="NLC")


class TestDeformableConv(OpTest):
    api = paddle.vision.ops.deform_conv2d
    kernels = ["deformable_conv", "deformable_conv_grad"]

    def reference(self, x, offset, weight, mask=None, deformable_groups=1, groups=1, **geometry):
        stride, padding, dilation = self.per_axis(**geometry)
        (batch, channels, *sizes), window, positions = x.shape, weight.shape[2:], offset.shape[2:]
        shifts = offset.reshape(batch, deformable_groups, *window, 2, *positions)
        grid = np.indices((*window, *positions))
        rows, columns = (
            pixel_weights(
                grid[axis] * dilation[axis]
                + grid[axis + 2] * stride[axis]
                - padding[axis]
                + shifts[..., axis, :, :],
                sizes[axis],
            )
            for axis in (0, 1)
        )
        if mask is not None:
            rows = rows * mask.reshape(*rows.shape[:-1], 1)
        images = x.reshape(batch, deformable_groups, channels // deformable_groups, *sizes)
        patches = np.einsum("ngchw,ngijyxh,ngijyxw->ngcyxij", images, rows, columns, optimize=True)
        return apply_filters(patches.reshape(batch, channels, *positions, *window), weight, groups)

    @staticmethod
    def per_axis(stride=1, padding=0, dilation=1):
        return [np.array(per_axis(value, 2)) for value in (stride, padding, dilation)]

    def sample(self, make, shape, filters, window, masked=True, deformable_groups=1, groups=1, **geometry):
        stride, padding, dilation = self.per_axis(**geometry)
        positions = (shape[2:] + 2 * padding - dilation * (np.array(window) - 1) - 1) // stride + 1
        taps = deformable_groups * window[0] * window[1]
        return Sample(
            make(*shape),
            make(shape[0], 2 * taps, *positions, avoid=range(-2, 3)),  # a whole offset is a kink
            make(filters, shape[1] // groups, *window),
            mask=make(shape[0], taps, *positions) if masked else None,
            deformable_groups=deformable_groups,
            groups=groups,
            **geometry,
        ).together()

    def samples(self, make):
        yield self.sample(make, (2, 3, 7, 5), 5, (3, 2), padding=[1, 2])
        for attributes in (
            {"masked": False},
            {"stride": [2, 1]},
            {"dilation": [1, 2]},
            {"dilation": [3, 2], "padding": 1},
            {"groups": 2},
            {"deformable_groups": 2},
        ):
            yield self.sample(make, (2, 4, 5, 6), 6, (2, 3), **attributes)
        # Paddle cannot leave out just any gradient, so the subsets are spelled out.
        for wanted in ((0, 1, "mask"), (1, 2, "mask")):
            yield self.sample(make, (2, 4, 5, 6), 6, (2, 3)).wrt(*wanted)
        yield self.sample(make, (2, 4, 5, 6), 6, (2, 3)).wrt(0).named("gradient of the image alone")
        yield self.sample(make, (1, 17, 7, 9), 19, (3, 3), padding=1)
        yield self.sample(make, (1, 16, 4, 4), 16, (1, 1))
        sample = self.sample(make, (1, 2, 4, 5), 3, (2, 2))
        sample.args[2][1, 0, 0] = np.nan, np.inf
        yield sample.named("nan")
        yield self.sample(make, (0, 2, 4, 5), 3, (2, 2)).named("empty batch")

    def real_size_samples(self, make):
        for n, c, filters, h, w in make.lengths("n c filters h=2..1025 w=2..1025"):
            sample = self.sample(make, (n, c, h, w), filters, (1, 1))
            # A kernel adds an offset to its position, and would round away the last digits of any other.
            sample.args[1][...] = (np.floor(sample.args[1] * 8) + 0.5) / 8
            yield sample
