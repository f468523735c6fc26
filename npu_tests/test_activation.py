"""Activation functions."""

import numpy as np
import scipy.special
from scipy.special import ndtr

from npu_tests.families.adjust import FROM_ROUNDED_RESULT, each_sample
from npu_tests.families.elementwise import (
    ALIGNED,
    FAR,
    LARGE,
    USUAL,
    Unary,
    sum_to,
)
from npu_tests.families.gradient import WithRealUpstream
from npu_tests.families.kinds import REAL
from npu_tests.families.legacy import append, gradient_op, new_tensor, translated
from op_test_base import OpTest, Sample, Tolerance, value_classes
from op_test_base.dtypes import COMPLEX, HALVES

import paddle
import paddle.nn.functional as F


def expit(x):
    return 1 / (1 + np.exp(-x)) if np.iscomplexobj(x) else scipy.special.expit(x)


def softplus(x):
    return np.log1p(np.exp(x)) if np.iscomplexobj(x) else np.logaddexp(0, x)


class Piecewise(Unary):
    kinks = (0,)
    nan_gradient = False


class TestRelu(Piecewise):
    api, inplace_api = F.relu, F.relu_
    kernels = ["relu", "relu_grad", "relu_double_grad"]
    exact = True
    stated_kinks = (0,)

    def reference(self, x):
        return np.maximum(x, 0)

    def derivative(self, x):
        return x > 0


class TestRelu6(Piecewise):
    api = F.relu6
    kernels = ["relu6", "relu6_grad"]
    exact = True
    domain = (-3, 9)
    kinks = stated_kinks = (0, 6)

    def reference(self, x):
        return np.clip(x, 0, 6)

    def derivative(self, x):
        return (x > 0) & (x < 6)

    def values(self, make, *shape, domain=None):
        # The gradient is read off the output, which must not be within rounding of 6.
        return make(*shape, low=-3, high=9, avoid=(0, 5.8, 6) if make.gradient else ())


class TestLeakyRelu(Piecewise):
    api, inplace_api = F.leaky_relu, F.leaky_relu_
    kernels = ["leaky_relu", "leaky_relu_grad", "leaky_relu_double_grad"]
    variants = [{"negative_slope": 0.375}, {"negative_slope": 1.5}, {"negative_slope": 2.0**-7}]

    def reference(self, x, negative_slope):
        return np.where(x > 0, x, negative_slope * x)

    def derivative(self, x, negative_slope):
        return np.where(x > 0, 1, negative_slope)

    def attributes(self, make):
        return {"negative_slope": make.real("slope", 0.375, 1 / 64, 3)}


class TestElu(Piecewise):
    api, inplace_api = F.elu, F.elu_
    kernels = ["elu", "elu_grad", "elu_double_grad"]
    variants = [{"alpha": 0.375}, {}, {"alpha": 2.5}]
    magnitudes = [(90, 200)]  # exp overflows in the branch that is not taken
    saturated = [(-100, -5)]

    def reference(self, x, alpha=1):
        return np.where(x > 0, x, alpha * np.expm1(x))

    def derivative(self, x, alpha=1):
        return np.where(x > 0, 1, alpha * np.exp(x))

    def attributes(self, make):
        return {"alpha": make.real("alpha", 0.375, 1 / 64, 4)}


class TestCelu(Piecewise):
    api = F.celu
    kernels = ["celu", "celu_grad", "celu_double_grad"]
    variants = [{"alpha": 1.5}, {}, {"alpha": 0.375}]
    magnitudes = [(140, 200)]
    saturated = [(-100, -5)]

    def reference(self, x, alpha=1):
        return np.where(x > 0, x, alpha * np.expm1(x / alpha))

    def derivative(self, x, alpha=1):
        return np.where(x > 0, 1, np.exp(x / alpha))

    def attributes(self, make):
        return {"alpha": make.real("alpha", 1.5, 0.25, 4)}

    def invalid_samples(self, make):
        yield Sample(make(3), alpha=0).raises(ZeroDivisionError)


class TestSelu(Piecewise):
    api = F.selu
    kernels = ["selu", "selu_grad"]
    tolerance = FROM_ROUNDED_RESULT
    variants = [{"scale": 1.0625, "alpha": 1.625}, {"scale": 1.5, "alpha": 0.375}]
    magnitudes = [(90, 200)]
    saturated = [(-100, -5)]
    SCALE, ALPHA = map(float, np.float32([1.0507009873554805, 1.6732632423543772]))

    def reference(self, x, scale=SCALE, alpha=ALPHA):
        return scale * np.where(x > 0, x, alpha * np.expm1(x))

    def derivative(self, x, scale=SCALE, alpha=ALPHA):
        return scale * np.where(x > 0, 1, alpha * np.exp(x))

    def attributes(self, make):
        return {"scale": make.real("scale", 1.0625, 1.0625, 3), "alpha": make.real("alpha", 1.625, 0.25, 3)}

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(self.values(make, *USUAL)).named("default constants")

    def invalid_samples(self, make):
        yield Sample(make(3), scale=0.5).raises(ValueError)


class TestHardShrink(Piecewise):
    api = F.hardshrink
    kernels = ["hard_shrink", "hard_shrink_grad"]
    exact = True
    variants = [{}, {"threshold": 1.25}]
    kinks = (-1.25, -0.5, 0.5, 1.25)

    def reference(self, x, threshold=0.5):
        return np.where(np.abs(x) <= threshold, 0, x)

    def derivative(self, x, threshold=0.5):
        return np.abs(x) > threshold


class TestSoftShrink(Piecewise):
    api = F.softshrink
    kernels = ["softshrink", "softshrink_grad"]
    variants = [{}, {"threshold": 1.25}]
    kinks = (-1.25, -0.5, 0.5, 1.25)

    def reference(self, x, threshold=0.5):
        return x - np.clip(x, -threshold, threshold)

    def derivative(self, x, threshold=0.5):
        return np.abs(x) > threshold

    def invalid_samples(self, make):
        yield Sample(make(3), threshold=-1.0).raises(ValueError)


class TestThresholdedRelu(Piecewise):
    api, inplace_api = F.thresholded_relu, F.thresholded_relu_
    kernels = ["thresholded_relu", "thresholded_relu_grad"]
    exact = True
    variants = [{}, {"threshold": -0.375, "value": 2.5}]
    kinks = (-0.375, 1)
    undefined = ("nan",)  # the documentation gives it to neither branch

    def reference(self, x, threshold=1, value=0):
        return np.where(x > threshold, x, value)

    def derivative(self, x, threshold=1, value=0):
        return x > threshold


class TestHardTanh(Piecewise):
    api, inplace_api = F.hardtanh, F.hardtanh_
    kernels = ["hardtanh", "hardtanh_grad"]
    exact = True
    variants = [{}, {"min": -0.375, "max": 1.5}]
    kinks = (-1, -0.375, 1, 1.5)

    def reference(self, x, min=-1, max=1):
        return np.clip(x, min, max)

    def derivative(self, x, min=-1, max=1):
        return (x > min) & (x < max)


class TestHardSigmoid(Piecewise):
    api = F.hardsigmoid
    kernels = ["hardsigmoid", "hardsigmoid_grad"]
    domain = (-5, 5)
    variants = [{}, {"slope": 0.25, "offset": 0.375}]
    # The gradient is read off the output, which must not be within rounding of 1.
    kinks = (-3, -1.5, 2.35, 2.5, 2.85, 3)

    SLOPE = float(np.float32(0.1666667))

    def reference(self, x, slope=SLOPE, offset=0.5):
        return np.clip(slope * x + offset, 0, 1)

    def derivative(self, x, slope=SLOPE, offset=0.5):
        return slope * (np.abs(slope * x + offset - 0.5) < 0.5)


class TestHardSwish(Piecewise):
    api = F.hardswish
    kernels = ["hardswish", "hardswish_grad"]
    domain = (-5, 5)
    kinks = (-3, 3)
    magnitudes = [(2e4, 4e4)]  # 6 x overflows float16
    far = FAR[:-1]  # frameworks multiply by up to 6 before they divide by it
    undefined = ("infinite",)  # -inf times 0

    def reference(self, x):
        return x * np.clip(x / 6 + 0.5, 0, 1)

    def derivative(self, x):
        return np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0)


NEAR_ONE_HALF = Tolerance(
    reason="near 0 the second derivative's factor 1 - 2 y cancels, and y was rounded to half precision",
    floor=0.25,
    dtypes=HALVES,
    gradient=True,
)


@each_sample(lambda sample, make: sample.within(NEAR_ONE_HALF) if (abs(sample.args[0]) < 1).any() else sample)
class TestSigmoid(Unary):
    api, inplace_api = F.sigmoid, paddle.Tensor.sigmoid_
    kernels = ["sigmoid", "sigmoid_grad", "sigmoid_double_grad"]
    except_dtypes = {"second_grad": COMPLEX}  # test_higher_order.py has them
    domain = (-3, 1)
    kinks = (0,)  # there the second derivative, a multiple of 1 - 2 y, cancels
    magnitudes = [(-9, -6)]
    saturated = [(1, 8), (-200, 200)]
    reference = expit

    def derivative(self, x):
        return expit(x) * expit(-x)


class TestTanh(Unary):
    api, inplace_api = F.tanh, F.tanh_
    kernels = ["tanh", "tanh_grad", "tanh_double_grad"]
    except_dtypes = {"second_grad": COMPLEX}  # test_higher_order.py has them
    domain = (-1, 1)
    magnitudes = [(-1e-3, 1e-3)]
    saturated = [(-5, 5), (-200, 200)]
    reference = np.tanh

    def derivative(self, x):
        return np.cosh(x) ** -2


class TestStanh(Unary):
    api = paddle.stanh
    kernels = ["stanh", "stanh_grad"]
    domain = (-1, 1)
    variants = [{"scale_a": 0.625, "scale_b": 1.75}, {"scale_a": -1.25, "scale_b": 0.375}]
    saturated = [(-200, 200)]

    def reference(self, x, scale_a, scale_b):
        return scale_b * np.tanh(scale_a * x)

    def derivative(self, x, scale_a, scale_b):
        return scale_a * scale_b * np.cosh(scale_a * x) ** -2


class TestTanhShrink(Unary):
    api = F.tanhshrink
    kernels = ["tanh_shrink", "tanh_shrink_grad"]
    domain = (-4, 4)
    magnitudes = [(-200, 200)]

    def values(self, make, *shape, domain=None):
        # The difference cancels near zero, so a sample must have larger results to set its scale.
        return super().values(make, *shape, domain=(1, 4) if np.prod(shape) < 16 else domain)

    def reference(self, x):
        return x - np.tanh(x)

    def derivative(self, x):
        return np.tanh(x) ** 2


class TestSoftsign(Unary):
    api = F.softsign
    kernels = ["softsign", "softsign_grad"]
    magnitudes = [(-1e-3, 1e-3), (-100, -50)]
    undefined = ("overflowed", "infinite")  # inf / inf

    def reference(self, x):
        return x / (1 + np.abs(x))

    def reference_grad(self, upstream, x):
        along = np.real(np.conj(upstream) * x) / np.where(x, np.abs(x), 1)
        return [upstream / (1 + np.abs(x)) - along * x / (1 + np.abs(x)) ** 2]


class TestSoftsignGradOfComplex(WithRealUpstream, TestSoftsign):
    forward, kernels, except_dtypes = F.softsign, ["softsign_grad"], {"all": REAL}


class Gate(Unary):
    """x times a function that rises from 0 to 1."""

    domain = (-4, 4)
    magnitudes = [(-1e-2, 1e-2), (-200, 200)]
    undefined = ("infinite",)  # -inf times 0

    def values(self, make, *shape, domain=None):
        # The gate cancels in the negative tail, so a sample must have larger results to set its scale.
        return super().values(make, *shape, domain=(-0.5, 2) if np.prod(shape) < 16 else domain)


class Silu(Gate):
    def reference(self, x):
        return x * expit(x)

    def derivative(self, x):
        return expit(x) * (1 + x * expit(-x))


class TestSilu(Silu):
    api = F.silu
    kernels = ["silu", "silu_grad"]


class TestSwish(Silu):
    api = F.swish
    kernels = ["swish", "swish_grad"]


class TestGelu(Gate):
    api = F.gelu
    kernels = ["gelu", "gelu_grad"]
    variants = [{}, {"approximate": True}]
    tolerance = Tolerance(
        reason="near |x| = 5 the approximation's 1 - tanh^2 cancels, and is then multiplied by about 8",
        floor=4,
        dtypes=["float32", "float64"],
        gradient=True,
    )

    def reference(self, x, approximate=False):
        return x * (expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)) if approximate else ndtr(x))

    def derivative(self, x, approximate=False):
        if not approximate:
            return ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
        inner = np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)
        return expit(inner) * (1 + x * expit(-inner) * np.sqrt(8 / np.pi) * (1 + 3 * 0.044715 * x * x))

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(*LARGE, low=-60, high=60), approximate=True).named("the cube overflows float16")


class TestMish(Gate):
    kernels = ["mish", "mish_grad"]
    tolerance = Tolerance(
        reason="far below 0, 1 + exp(x) rounds to 1, and what that loses is then multiplied by x",
        floor=1,
        dtypes=["float32", "float64"],
        gradient=True,
    )
    variants = [{}, {"threshold": 30.0}, {"threshold": 64.0}]

    def reference(self, x, threshold=None):
        return x * np.tanh(softplus(x))

    def derivative(self, x, threshold=None):
        gate = np.tanh(softplus(x))
        return gate + x * (1 - gate * gate) * expit(x)

    def api(self, x, threshold=None):
        """Past the threshold the kernel takes softplus(x) as x, which these are too high to show."""
        return F.mish(x) if threshold is None else paddle._C_ops.mish(x, threshold)


class TestLogSigmoid(Unary):
    api = F.log_sigmoid
    kernels = ["logsigmoid", "logsigmoid_grad"]
    domain = (-4, 4)
    magnitudes = [(-200, 200)]

    def reference(self, x):
        return -softplus(-x)

    def derivative(self, x):
        return expit(-x)


class TestSoftplus(Unary):
    api = F.softplus
    kernels = ["softplus", "softplus_grad", "softplus_double_grad"]
    except_dtypes = {"second_grad": COMPLEX}  # test_higher_order.py has them
    domain = (-4, 4)
    variants = [{}, {"beta": 0.375}, {"beta": 2, "threshold": 1.5}]
    kinks = (0.75,)
    magnitudes = [(-200, 200)]

    def reference(self, x, beta=1, threshold=20):
        return np.where(beta * x > threshold, x, softplus(beta * x) / beta)

    def derivative(self, x, beta=1, threshold=20):
        return np.where(beta * x > threshold, 1, expit(beta * x))

    def values(self, make, *shape, domain=None):
        # Far below 0, 1 + exp(x) loses the result's digits, so larger results must set a sample's scale.
        return super().values(
            make, *shape, domain=(-0.5, 2) if np.prod(shape) < 16 and make.is_float else domain
        )


class TestSoftRelu(Unary):
    """softplus of the input, clipped to the threshold. Only models that an older Paddle saved have it."""

    kernels = ["soft_relu"]
    modes = ["static"]
    variants = [{"threshold": 40.0}, {"threshold": 1.25}]
    kinks = (-1.25, 1.25)

    @translated
    def api(self, x, threshold):
        return append("soft_relu", {"X": x}, {"Out": new_tensor(x.dtype)}, threshold=threshold)[0]

    def reference(self, x, threshold):
        return softplus(np.clip(x, -threshold, threshold))


class TestSoftReluGrad(OpTest):
    """Called directly, since a backward pass through soft_relu crashes Paddle."""

    kernels = ["soft_relu_grad"]
    modes = ["static"]
    axes = "*"

    @translated
    def api(self, out, upstream, threshold):
        return gradient_op("soft_relu", "X", "Out")(out, out, upstream, threshold=threshold)[0]

    def reference(self, out, upstream, threshold):
        return -upstream * np.expm1(-out) * (out < threshold)

    def samples(self, make):
        for shape, threshold in ((USUAL, 40.0), (USUAL, 1.25), (LARGE, 40.0), (ALIGNED, 40.0), ((), 40.0)):
            yield Sample(make(*shape, low=0.5, avoid=[1.25]), make(*shape), threshold)


class TestPrelu(OpTest):
    kernels = ["prelu", "prelu_grad"]

    def api(self, x, weight, data_format="NCHW", constant_x=False):
        if not (weight.stop_gradient or constant_x):
            # Keeps the gradient of x in use, since the CPU's kernel crashes without it.
            x = x + 0 * weight.sum()
        return F.prelu(x, weight, data_format)

    @staticmethod
    def along_channels(x, weight, data_format):
        if weight.size == 1:
            return weight.reshape(())
        return weight.reshape(-1, *[1] * (x.ndim - 2)) if data_format[1] == "C" else weight

    def reference(self, x, weight, data_format="NCHW", constant_x=False):
        return np.where(x > 0, x, x * self.along_channels(x, weight, data_format))

    def reference_grad(self, upstream, x, weight, data_format="NCHW", constant_x=False):
        slope = self.along_channels(x, weight, data_format)
        of_weight = sum_to(upstream * np.minimum(x, 0), slope.shape).reshape(weight.shape)
        return [upstream * np.where(x > 0, 1, slope), of_weight]

    def random_sample(self, make):
        shape = make.dims(ranks=(4, 2, 3, 5))
        is_last = make.flag("channels last")
        channels = shape[-1 if is_last else 1] if make.flag("by channel", True) else 1
        x = make.values("x", shape, value_classes.SMOOTH, avoid=[0])
        return Sample(x, make(channels or 1), data_format="NHWC" if is_last else "NCHW")

    def samples(self, make):
        yield Sample(make(avoid=[0]), make())
        yield Sample(make(*USUAL, avoid=[0]), make(17), constant_x=True).wrt(1).named("weight alone")
        yield Sample(make(0, 3, 2), make(3)).named("empty")
        yield Sample(make.array([np.nan, np.inf, -np.inf, 0, -1]), make.array([0.25])).named("nan")

    def invalid_samples(self, make):
        yield Sample(make(2, 3, 4), make(4))


class TestSwiglu(OpTest):
    kernels = ["swiglu", "swiglu_grad"]
    shares_operands = True
    modes = ["dygraph", "static"]  # it refuses -1 in x beside a number in y

    def api(self, x, y=None):
        return paddle._C_ops.swiglu(x, y)  # the public function has moved between versions

    def reference(self, x, y=None):
        if y is None:
            x, y = np.split(x, 2, -1)
        return x * expit(x) * y

    def random_sample(self, make):
        shape = make.dims(ranks=(2, 1, 3, 4, 5))
        kinds = ["tiny"] if make.gradient else value_classes.SIZES  # far out, the slope's 1 - sigmoid cancels
        if make.flag("halves of x"):
            return Sample(make.values("x", (*shape[:-1], 2 * shape[-1]), kinds))
        return Sample(make.values("x", shape, kinds), make.values("y", shape, value_classes.SMOOTH))

    def samples(self, make):
        yield Sample(make(33, low=-200, high=200), make(33))
        yield Sample(make.array([np.nan, 1, np.inf, 1]), make.array([1, np.nan, -2, 3])).named("nan")

    def invalid_samples(self, make):
        yield Sample(make(2, 5)).raises(ValueError)


class TestGlu(OpTest):
    api = F.glu
    kernels = ["sigmoid", "multiply", "sigmoid_grad", "multiply_grad"]
    dtypes = ["float32"]
    axes = "abC C=2"

    def reference(self, x, axis=-1):
        content, gate = np.split(x, 2, axis)
        return content * expit(gate)

    def samples(self, make):
        for axis in (-1, 1, -3):
            yield Sample(make(2, 6, 34), axis=axis)

    def invalid_samples(self, make):
        yield Sample(make()).raises(ValueError)
        yield Sample(make(2, 3))


class TestMaxout(OpTest):
    """The largest of each run of `groups` channels."""

    api = F.maxout
    kernels = ["maxout", "maxout_grad"]
    exact = True
    axes = "nChw C=2"

    def reference(self, x, groups, axis=1):
        x = np.moveaxis(x, axis, -1)
        return np.moveaxis(x.reshape(*x.shape[:-1], x.shape[-1] // groups, groups).max(-1), -1, axis)

    def samples(self, make):
        for groups, axis in ((2, 1), (3, 1), (2, -1), (3, 3)):
            yield Sample(make.distinct(2, 6, 5, 6), groups, axis)
        yield Sample(make.distinct(1, 34, 7, 9), 2)
        yield Sample(make.distinct(1, 32, 4, 4), 2)
        yield Sample(-np.abs(make.distinct(1, 4, 3, 3)), 4).wrt().named("negative")
        yield Sample(make.array([np.inf, 1, -np.inf, 2]).reshape(1, 4, 1, 1), 2).named("infinite")
        yield Sample(make(0, 4, 3, 3), 2).named("empty")

    def invalid_samples(self, make):
        yield Sample(make(1, 5, 2, 2), 2).raises(ValueError)
