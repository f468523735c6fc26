"""conv2d and pool2d in the form of Paddle's op_test.py, in which vendors' own files are written."""

import numpy as np

from npu_tests.families.windows import adaptive_weights, conv, in_format
from op_test_base import CPUPlace, NPUPlace, OpTest


class TestClassicConv2d(OpTest):
    dtype, data_format = np.float32, "NCHW"

    def setUp(self):
        self.op_type, self.place = "conv2d", NPUPlace(0)
        x = in_format(np.random.uniform(-1, 1, (2, 6, 7, 5)), self.data_format).astype(self.dtype, order="C")
        weight = np.random.uniform(-1, 1, (4, 3, 3, 2)).astype(self.dtype)
        geometry = {"strides": [2, 1], "paddings": [1, 2], "dilations": [1, 2], "groups": 2}
        out = conv(x.astype("float64"), weight.astype("float64"), *geometry.values(), self.data_format)
        self.inputs = {"Input": x, "Filter": weight}
        self.attrs = {**geometry, "data_format": self.data_format}
        self.outputs = {"Output": out.astype(self.dtype)}

    def test_check_output(self):
        self.check_output_with_place(self.place)

    def test_check_grad(self):
        self.check_grad_with_place(self.place, ["Input", "Filter"], "Output", numeric_place=CPUPlace())

    def test_check_grad_no_filter(self):
        self.check_grad_with_place(
            self.place, ["Input"], "Output", no_grad_set={"Filter"}, numeric_place=CPUPlace()
        )

    def test_check_grad_no_input(self):
        self.check_grad_with_place(
            self.place, ["Filter"], "Output", no_grad_set={"Input"}, numeric_place=CPUPlace()
        )


class TestClassicConv2dHalfChannelsLast(TestClassicConv2d):
    dtype, data_format = np.float16, "NHWC"


class TestClassicAvgPool2d(OpTest):
    kind, data_format, adaptive = "avg", "NCHW", False

    def setUp(self):
        self.op_type, self.place = "pool2d", NPUPlace(0)
        # Windows of 2 by 3 tile the first image; the adaptive bins of the second overlap.
        shape = (2, 3, 7, 5) if self.adaptive else (2, 3, 6, 6)
        x = (np.random.permutation(np.prod(shape)).reshape(shape) / 64 - 1).astype("float32")
        rows, columns = map(adaptive_weights, shape[2:], (3, 2))
        shares = np.einsum("ih,jw->ijhw", rows, columns) * np.ones((*shape[:2], 1, 1, 1, 1))
        if self.kind == "max":
            inside = np.where(shares > 0, x[:, :, None, None], -np.inf)
            shares = inside == inside.max((4, 5), keepdims=True)
        out = (shares * x[:, :, None, None]).sum((4, 5))
        self.gradient_of_mean = self.as_given(shares.sum((2, 3)) / out.size)
        self.inputs, self.outputs = {"X": self.as_given(x)}, {"Out": self.as_given(out)}
        self.attrs = {
            "pooling_type": self.kind,
            "ksize": [3, 2] if self.adaptive else [2, 3],
            "strides": [2, 3],
            "adaptive": self.adaptive,
            "data_format": self.data_format,
        }

    def as_given(self, array):
        return in_format(array, self.data_format).astype("float32", order="C")

    def test_check_output(self):
        self.check_output_with_place(self.place)

    def test_check_grad(self):
        self.check_grad_with_place(self.place, ["X"], "Out", user_defined_grads=[self.gradient_of_mean])


class TestClassicAvgPool2dChannelsLast(TestClassicAvgPool2d):
    data_format = "NHWC"


class TestClassicAdaptivePool2d(TestClassicAvgPool2d):
    adaptive = True


class TestClassicAdaptivePool2dChannelsLast(TestClassicAvgPool2d):
    adaptive, data_format = True, "NHWC"


class TestClassicMaxPool2d(TestClassicAvgPool2d):
    kind = "max"


class TestClassicMaxPool2dChannelsLast(TestClassicAvgPool2d):
    kind, data_format = "max", "NHWC"
