"""Convolutions: plain, depthwise, transposed and deformable.

A bias is added by the kernel `add`, so only the test of conv1d_transpose has one.
"""

import numpy as np

from npu_tests.families.images import laid_out, paddings, per_spatial_axis, spatial_lengths
from npu_tests.families.windows import apply_filters, conv, conv_transpose, per_axis, pixel_weights
from op_test_base import OpTest, Sample, value_classes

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


def geometry(make, rank):
    """The window, and the attributes that move it."""
    window = per_spatial_axis(make, "window", [2, 1, 3, 5, 7][: 5 if rank == 2 else 3], rank)
    stride = per_spatial_axis(make, "stride", [1, 2, 3], rank)
    padding, added = paddings(make, [3] * rank, ["even", "none", "uneven", "SAME", "VALID"])
    # Paddle ignores a dilation under "SAME".
    dilation = [1] * rank if padding == "SAME" else per_spatial_axis(make, "dilation", [1, 2, 3], rank)
    spans = [(taps - 1) * step + 1 for taps, step in zip(window, dilation)]
    make.allow(min(1, 2 / np.prod(window)) * min(1, 8 / np.prod(spans)) ** 0.5)
    return window, np.subtract(spans, added), {"stride": stride, "padding": padding, "dilation": dilation}


def channels_and_groups(make, is_depthwise):
    """Of one group, the channels that it reads and that it writes; and the number of groups."""
    if is_depthwise:
        return 1, make.choice([1, 2, 3], "multiplier"), make.length("channels", least=2)
    groups = make.choice([1, 2, 3], "groups")
    # With one channel in each of several groups, Paddle takes the depthwise kernel.
    channels = make.length("channels", least=1)
    return max(channels, min(groups, 2)), make.length("filters", 5, least=1), groups


def chosen_batch(make):
    """Paddle's CPU takes a third of a millisecond for the gradient of each image."""
    return make.length("batch", 2, most=2049 if make.gradient else 2**16 + 1)


def convolution(make, rank, is_depthwise=False):
    window, reach, attributes = geometry(make, rank)
    batch = chosen_batch(make)
    channels, filters, groups = channels_and_groups(make, is_depthwise)
    sizes = np.maximum(spatial_lengths(make, rank), reach).tolist()
    shape, data_format = laid_out(make, batch, channels * groups, sizes)
    x, weight = make.values("x", shape, value_classes.FINITE), make(filters * groups, channels, *window)
    return Sample(x, weight, groups=groups, data_format=data_format, **attributes)


def transposed_convolution(make, rank, is_depthwise=False):
    window, reach, attributes = geometry(make, rank)
    make.allow(1 / np.prod(attributes["stride"]))
    batch = chosen_batch(make)
    channels, filters, groups = channels_and_groups(make, is_depthwise)
    stride = np.array(attributes["stride"])
    sizes = np.maximum(spatial_lengths(make, rank), 1 - (reach - 1) // stride)  # the padding leaves a pixel
    further = make.choice(["none", "output_padding", "output_size"], "further pixels")
    if further != "none" and not isinstance(attributes["padding"], str):
        added = stride - 1 if further == "output_padding" else sizes * stride + reach - 1
        attributes[further] = added.tolist()
    shape, data_format = laid_out(make, batch, channels * groups, sizes.tolist())
    weight = make(channels * groups, 1 if is_depthwise else filters, *window)
    x = make.values("x", shape, value_classes.FINITE)
    return Sample(x, weight, groups=groups, data_format=data_format, **attributes)


class TestConv2d(OpTest):
    api = F.conv2d
    kernels = ["conv2d", "conv2d_grad", "conv2d_double_grad"]
    reference = conv

    def random_sample(self, make):
        return convolution(make, 2)

    def real_size_samples(self, make):
        return model_layers(make)

    def samples(self, make):
        yield Sample(positive(make, 1, 457, 3, 3), positive(make, 1, 457, 3, 3)).named("long sum")
        yield Sample(positive(make, 3, 1, 37, 37), positive(make, 1, 1, 1, 2)).named("many positions")
        yield Sample(with_nan_and_infinities(make(2, 3, 4, 5)), make(2, 3, 1, 1, avoid=[0])).named("nan")

    def invalid_samples(self, make):
        yield Sample(make(1, 3, 5, 5), make(2, 4, 3, 3)).raises(ValueError)
        yield Sample(make(1, 3, 5, 5), make(2, 3, 3, 3), stride=0).raises(ValueError)


class TestConv3d(OpTest):
    api = F.conv3d
    kernels = ["conv3d", "conv3d_grad", "conv3d_double_grad"]
    reference = conv

    def random_sample(self, make):
        return convolution(make, 3)

    def real_size_samples(self, make):
        for window, stride in (([3, 7, 7], [1, 2, 2]), ([2, 14, 14], [2, 14, 14]), ([5, 5, 5], 1)):
            yield Sample(make(1, 3, 6, 28, 15), make(4, 3, *window), stride=stride, padding=1)

    def samples(self, make):
        yield Sample(positive(make, 1, 153, 3, 3, 3), positive(make, 1, 153, 3, 3, 3)).named("long sum")
        x = with_nan_and_infinities(make(2, 3, 2, 3, 2))
        yield Sample(x, make(2, 3, 1, 1, 1, avoid=[0])).named("nan")

    def invalid_samples(self, make):
        yield Sample(make(1, 3, 4, 4, 4), make(2, 2, 3, 3, 3)).raises(ValueError)


class TestDepthwiseConv2d(OpTest):
    api = F.conv2d
    kernels = ["depthwise_conv2d", "depthwise_conv2d_grad"]
    reference = conv

    def random_sample(self, make):
        return convolution(make, 2, is_depthwise=True)

    def real_size_samples(self, make):
        for window, stride, dilation in ((9, 1, 2), (13, 4, 1), (31, 1, 1)):
            attributes = {"stride": stride, "dilation": dilation, "padding": window // 2}
            yield Sample(make(2, 3, 19, 18), make(3, 1, window, window), groups=3, **attributes)
        yield Sample(make(2, 2, 257, 5), make(4, 1, 257, 1), groups=2)

    def samples(self, make):
        yield Sample(positive(make, 1, 2, 47, 47), positive(make, 2, 1, 47, 47), groups=2).named("long sum")
        x = with_nan_and_infinities(make(2, 3, 4, 5))
        yield Sample(x, make(3, 1, 1, 1, avoid=[0]), groups=3).named("nan")


class Transposed(OpTest):
    reference = conv_transpose


class TestConv2dTranspose(Transposed):
    api = F.conv2d_transpose
    kernels = ["conv2d_transpose", "conv2d_transpose_grad"]

    def random_sample(self, make):
        return transposed_convolution(make, 2)

    def real_size_samples(self, make):
        for window, stride in WIDE_WINDOWS:
            yield Sample(make(2, 3, 4, 5), make(3, 2, window, window), stride=stride, padding=1)

    def samples(self, make):
        yield Sample(positive(make, 1, 4099, 1, 1), positive(make, 4099, 1, 1, 1)).named("long sum")
        yield Sample(with_nan_and_infinities(make(2, 3, 4, 5)), make(3, 2, 1, 1, avoid=[0])).named("nan")

    def invalid_samples(self, make):
        yield Sample(make(1, 3, 5, 5), make(4, 2, 3, 3)).raises(ValueError)


class TestDepthwiseConv2dTranspose(Transposed):
    api = F.conv2d_transpose
    kernels = ["depthwise_conv2d_transpose", "depthwise_conv2d_transpose_grad"]

    def random_sample(self, make):
        return transposed_convolution(make, 2, is_depthwise=True)

    def real_size_samples(self, make):
        for window, stride in WIDE_WINDOWS:
            yield Sample(make(2, 3, 4, 5), make(3, 1, window, window), groups=3, stride=stride, padding=1)

    def samples(self, make):
        x, weight = positive(make, 1, 2, 23, 23), positive(make, 2, 1, 23, 23)
        yield Sample(x, weight, groups=2, padding=21).wrt().named("long sum")
        x = with_nan_and_infinities(make(2, 3, 4, 5))
        yield Sample(x, make(3, 1, 1, 1, avoid=[0]), groups=3).named("nan")


class TestConv3dTranspose(Transposed):
    api = F.conv3d_transpose
    kernels = ["conv3d_transpose", "conv3d_transpose_grad"]

    def random_sample(self, make):
        return transposed_convolution(make, 3)

    def real_size_samples(self, make):
        yield Sample(make(1, 3, 2, 3, 4), make(3, 2, 4, 7, 8), stride=[2, 3, 4])

    def samples(self, make):
        yield Sample(positive(make, 1, 4099, 1, 1, 1), positive(make, 4099, 1, 1, 1, 1)).named("long sum")
        x = with_nan_and_infinities(make(2, 3, 2, 3, 2))
        yield Sample(x, make(3, 2, 1, 1, 1, avoid=[0])).named("nan")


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

    def random_sample(self, make):
        window, attributes = [make.choice([3, 1, 2], f"window {at}") for at in "hw"], {}
        for name, options in (("stride", [1, 2]), ("padding", [1, 0, 2]), ("dilation", [1, 2, 3])):
            attributes[name] = [make.choice(options, f"other {name}", minor=True), make.choice(options, name)]
        groups, deformable = (make.choice([1, 2], name) for name in ("groups", "deformable groups"))
        make.allow(1 / (4 * np.prod(window)))
        batch, channels = chosen_batch(make), make.length("channels", least=1) * max(groups, deformable)
        filters = make.length("filters", 5, least=1) * max(groups, deformable)
        reach = (
            np.multiply(attributes["dilation"], np.subtract(window, 1))
            + 1
            - 2 * np.array(attributes["padding"])
        )
        shape = batch, channels, *np.maximum(spatial_lengths(make, 2, most=257), reach).tolist()
        sample = self.sample(
            make, shape, filters, window, make.flag("masked", True), deformable, groups, **attributes
        )
        # A kernel adds an offset to its position, and would round away the last digits of any other.
        sample.args[1][...] = (np.floor(sample.args[1] * 8) + 0.5) / 8
        return sample

    def samples(self, make):
        # Paddle cannot leave out just any gradient, so the subsets are spelled out.
        for wanted in ((0, 1, "mask"), (1, 2, "mask")):
            yield self.sample(make, (2, 4, 5, 6), 6, (2, 3)).wrt(*wanted)
        yield self.sample(make, (2, 4, 5, 6), 6, (2, 3)).wrt(0).named("gradient of the image alone")
        sample = self.sample(make, (1, 2, 4, 5), 3, (2, 2))
        sample.args[2][1, 0, 0] = np.nan, np.inf
        yield sample.named("nan")
