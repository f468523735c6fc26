"""Forms of convolution for which Paddle's CPU has no kernel."""

import numpy as np

from npu_tests.families.gradient import gradients
from npu_tests.families.windows import channels_first, conv, conv_transpose, pad_pairs, windows
from npu_tests.test_conv import convolution, transposed_convolution
from op_test_base import OpTest, Sample
from op_test_base.dtypes import FLOATS

import paddle
import paddle.nn.functional as F


class Linked:
    """A convolution as a sum of products: of a pixel of the large image, a tap, and a pixel of the small one.

    The derivatives of that sum by its three factors are all that both kinds of convolution compute.
    """

    def __init__(self, x, weight, stride, padding, dilation, groups, data_format, **_):
        self.window, self.layout = weight.shape[2:], data_format
        self.geometry = {"stride": stride, "dilation": dilation, "groups": groups, "data_format": data_format}
        self.pads = pad_pairs(padding, channels_first(x, data_format).shape[2:], self.window, stride)
        self.padding = np.ravel(self.pads).tolist()

    def small(self, large, weight):
        return conv(large, weight, padding=self.padding, **self.geometry)

    def large(self, small, weight, like):
        sizes = channels_first(like, self.layout).shape[2:]
        return conv_transpose(small, weight, padding=self.padding, output_size=sizes, **self.geometry)

    def taps(self, large, small):
        large, small = channels_first(large, self.layout), channels_first(small, self.layout)
        padded, groups = np.pad(large, [(0, 0), (0, 0), *self.pads]), self.geometry["groups"]
        patches = windows(padded, self.window, self.geometry["stride"], self.geometry["dilation"])
        patches, small = (np.stack(np.split(each, groups, 1), 1) for each in (patches, small))
        sums = np.einsum("ngcyxij,ngkyx->gkcij", patches, small)
        return sums.reshape(-1, *sums.shape[2:])


class SecondGradient(OpTest):
    """`of_x` and `of_weight` are the upstream gradients of the first gradients."""

    dtypes, modes = FLOATS, ["dygraph", "static"]

    def api(self, x, weight, upstream, of_x, of_weight, **attributes):
        for tensor in (x, weight, upstream):
            tensor.stop_gradient = False
        first = gradients([type(self).function(x, weight, **attributes)], [x, weight], [upstream], True)
        return gradients(first, [x, weight, upstream], [of_x, of_weight])

    def random_sample(self, make):
        make.gradient = True
        make.allow(1 / 16)
        sample = self.forward_sample(make)
        x, weight = sample.args
        result = type(self).forward(x.astype("float64"), weight.astype("float64"), **sample.kwargs)
        return Sample(x, weight, *(make(*each.shape) for each in (result, x, weight)), **sample.kwargs)


class TestDepthwiseConv2dDoubleGrad(SecondGradient):
    kernels, function, forward = ["depthwise_conv2d_double_grad"], F.conv2d, conv

    def forward_sample(self, make):
        return convolution(make, 2, is_depthwise=True)

    def reference(self, x, weight, upstream, of_x, of_weight, **attributes):
        linked = Linked(x, weight, **attributes)
        of_upstream = linked.small(of_x, weight) + linked.small(x, of_weight)
        return linked.large(upstream, of_weight, x), linked.taps(of_x, upstream), of_upstream


class TestConv2dTransposeDoubleGrad(SecondGradient):
    kernels, function, forward = ["conv2d_transpose_double_grad"], F.conv2d_transpose, conv_transpose

    def forward_sample(self, make):
        return transposed_convolution(make, 2)

    def reference(self, x, weight, upstream, of_x, of_weight, **attributes):
        linked = Linked(x, weight, **attributes)
        of_upstream = linked.large(of_x, weight, upstream) + linked.large(x, of_weight, upstream)
        return linked.small(upstream, of_weight), linked.taps(upstream, of_x), of_upstream


class TestConv2dTransposeBias(OpTest):
    """What an inference pass makes of a transposed convolution and the addition after it."""

    kernels, reference = ["conv2d_transpose_bias"], conv_transpose
    modes = ["static", "dynamic"]  # the kernels take an optional bias, and crash on dygraph's plain one

    def api(self, x, weight, bias, stride, padding, dilation, groups, data_format, **further):
        algorithm = padding if isinstance(padding, str) else "EXPLICIT"
        padding = padding if isinstance(padding, list) else [0, 0]
        sizes = further.get("output_padding", []), further.get("output_size", [])
        return paddle._C_ops.conv2d_transpose_bias(
            x, weight, bias, stride, padding, *sizes, algorithm, groups, dilation, data_format
        )

    def random_sample(self, make):
        make.allow(1 / 8)
        sample = transposed_convolution(make, 2)
        x, weight = sample.args
        return Sample(x, weight, make(weight.shape[1] * sample.kwargs["groups"]), **sample.kwargs)
