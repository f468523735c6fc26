"""Class decorators that change how all the samples of a test are judged, inherited and random ones too."""

from dataclasses import replace

from op_test_base import OpTest, Tolerance
from op_test_base.dtypes import HALVES

FROM_ROUNDED_RESULT = Tolerance(
    reason="the gradient is computed from the forward result, and so holds that result's rounding too",
    units=8,
    dtypes=HALVES,
    gradient=True,
)
FROM_ROUNDED_GATES = Tolerance(
    reason="the slopes 1 - y and 1 - y^2 cancel, and the gates y were kept in half precision",
    units=8,
    floor=1,
    dtypes=HALVES,
    gradient=True,
)
# Gradients that fade over the steps may be as small as 0.01, and a floor of 1 would let zeros pass.
FROM_ROUNDED_GATES_FADING = replace(FROM_ROUNDED_GATES, floor=0.1)


def each_sample(adjust):
    """Pass every sample through `adjust(sample, make)`."""

    def decorate(test_class):
        samples, random_sample = test_class.samples, test_class.random_sample
        test_class.samples = lambda self, make: (adjust(sample, make) for sample in samples(self, make))
        real_sizes = test_class.real_size_samples
        if real_sizes is not OpTest.real_size_samples:  # which stretches samples that are adjusted already
            test_class.real_size_samples = lambda self, make: (
                adjust(sample, make) for sample in real_sizes(self, make)
            )
        if random_sample:
            test_class.random_sample = lambda self, make: adjust(random_sample(self, make), make)
        return test_class

    return decorate


def eager_only(*dtypes, gradients=()):
    """For dtypes that Paddle refuses as it builds a program, or its backward pass, though the kernel
    takes them.
    """

    def adjust(sample, make):
        is_refused = make.dtype in dtypes or (make.gradient and make.dtype in gradients)
        return sample.only_in("dygraph") if is_refused else sample

    return each_sample(adjust)


# For gradient kernels that crash or raise if one of their results is not wanted.
all_gradients_together = each_sample(lambda sample, make: sample.together())
# For operators whose samples lie on jumps, where only `reference_grad` can state the gradient.
stated_gradient = each_sample(lambda sample, make: sample.on_kink())
