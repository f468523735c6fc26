"""Fused operators that Paddle's passes put into programs for the CPU.

test_fused.py has those of language models.
"""

import numpy as np
from scipy.special import expit

from npu_tests.families.elementwise import ALIGNED, LARGE, USUAL, Binary, truncated
from npu_tests.families.kinds import signs, whole
from op_test_base import OpTest, Sample, legacy_op

from paddle import _C_ops


class FusedArithmetic(Binary):
    """With no activation and no scales, which only the kernels for oneDNN apply."""

    modes = ["dygraph"]

    def api(self, x, y):
        return getattr(_C_ops, self.kernels[0])(x, y, -1, "", 0.0, 0.0, 1.0, [], 1.0, 1.0, 1.0)

    def edge_samples(self, make):
        if make.is_float:
            yield Sample(make.array([np.nan, np.inf, 1]), make.array([1, -2, np.nan])).named("nan")
        elif make.is_integer:
            yield Sample(make.array([make.limits.max // 8]), make.array([7])).named("large")


class TestFusedAdd(FusedArithmetic):
    kernels, reference = ["fused_elementwise_add"], np.add


class TestFusedSubtract(FusedArithmetic):
    kernels, reference = ["fused_elementwise_sub"], np.subtract


class TestFusedMultiply(FusedArithmetic):
    kernels, reference = ["fused_elementwise_mul"], np.multiply


class TestFusedDivide(FusedArithmetic):
    kernels = ["fused_elementwise_div"]

    def reference(self, x, y):
        return x / y if x.dtype.kind in "fc" else truncated(x, y)

    def operands(self, make, x_shape, y_shape):
        return make(*x_shape), whole(make, *y_shape, low=-4, high=4, avoid=[0])


FUNCTORS = {
    "elementwise_add": np.add,
    "elementwise_mul": np.multiply,
    "relu": lambda x: np.maximum(x, 0),
    "scale": lambda x: 0.375 * x,
    "tanh": np.tanh,
    "sigmoid": expit,
}


class TestFusedActivation(OpTest):
    """outer(x, inner(y)) or outer(inner(x, y)), as the order of the two names says."""

    kernels = ["fused_elemwise_activation", "fused_elemwise_activation_grad"]
    modes = ["legacy"]
    pairs = [
        ["elementwise_add", "scale"],
        ["scale", "elementwise_add"],
        ["elementwise_add", "relu"],
        ["relu", "elementwise_add"],
        ["elementwise_mul", "scale"],
        ["elementwise_mul", "tanh"],
        ["elementwise_mul", "sigmoid"],
    ]
    axes = "*"

    def api(self, x, y, pair):
        operator = legacy_op(self.kernels[0], ["X", "Y"], ["Out", "IntermediateOut"])
        return operator(x, y, functor_list=pair, scale=0.375, save_intermediate_out=True)[0]

    def reference(self, x, y, pair):
        outer, inner = (FUNCTORS[name] for name in pair)
        return outer(x, inner(y)) if pair[0].startswith("elementwise") else outer(inner(x, y))

    def sample(self, make, x_shape, y_shape, pair):
        """Neither y nor x + y is near zero, where relu bends."""
        x, y = make(*x_shape, low=-0.25, high=0.25), signs(make, *y_shape) * make(*y_shape, low=0.5, high=1)
        return Sample(x, make.array(y), pair).together()

    def samples(self, make):
        for pair in self.pairs:
            yield self.sample(make, USUAL, USUAL, pair)
        for shapes in ((USUAL, (17,)), (LARGE, LARGE), (ALIGNED, ALIGNED)):
            yield self.sample(make, *shapes, self.pairs[0])


class TestFusedAddActivation(TestFusedActivation):
    kernels = ["fused_elemwise_add_activation", "fused_elemwise_add_activation_grad"]
    pairs = TestFusedActivation.pairs[3::-1]


class TestRepeatedFcRelu(OpTest):
    kernels = ["fusion_repeated_fc_relu"]
    modes = ["static"]
    axes = "mk kh hn .h .n"

    def api(self, x, weights, biases):
        return _C_ops.fusion_repeated_fc_relu(x, weights, biases)

    def reference(self, x, weights, biases):
        for weight, bias in zip(weights, biases):
            x = np.maximum(x @ weight + bias, 0)
        return x

    def samples(self, make):
        for rows, *widths in ((5, 17, 9, 7), (5, 3, 4, 5, 6), (33, 7, 3, 35), (16, 16, 16, 16)):
            weights = [make(*shape, low=-0.5, high=1) for shape in zip(widths, widths[1:])]
            yield Sample(make(rows, widths[0]), weights, [make(1, width) for width in widths[1:]])


class TestSquaredMatSub(OpTest):
    """scalar ((x y)^2 - x^2 y^2), the pairwise term of a factorisation machine."""

    kernels = ["fusion_squared_mat_sub"]
    modes = ["static"]
    axes = "mk kn k=8"  # of a single product, nothing is left

    def api(self, x, y, scalar):
        return _C_ops.fusion_squared_mat_sub(x, y, scalar)

    def reference(self, x, y, scalar):
        return scalar * ((x @ y) ** 2 - x**2 @ y**2)

    def samples(self, make):
        for rows, inner, columns, scalar in (
            (5, 17, 9, 0.5),
            (5, 17, 9, -1.5),
            (33, 7, 35, 0.5),
            (16, 16, 16, 1.0),
        ):
            yield Sample(make(rows, inner), make(inner, columns), scalar)
