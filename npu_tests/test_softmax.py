"""softmax and log_softmax."""

import numpy as np
import scipy.special

from op_test_base import OpTest, Sample

import paddle.nn.functional as F


class TestSoftmax(OpTest):
    api = F.softmax
    inplace_api = F.softmax_
    kernels = ["softmax", "softmax_grad"]

    def reference(self, x, axis=-1):
        return scipy.special.softmax(x, axis) if x.size else x

    def samples(self, make):
        yield Sample(make(3, 17), axis=-1)
        for axis in (0, 1, -2):
            yield Sample(make(2, 33, 5), axis=axis)
        yield Sample(make(4, 256))
        yield Sample(make(2, 1031))
        yield Sample(make(2, 3, 1, 2, 5), axis=-4)
        yield Sample(make())
        yield Sample(make(0, 3))
        yield Sample(make.array([[np.nan, 1], [2, 3]])).named("nan")

    def random_sample(self, make):
        shape = make.shape()
        return Sample(make(*shape), axis=int(make.rng.integers(-len(shape), len(shape))))

    def invalid_samples(self, make):
        yield Sample(make(2, 3), axis=2).raises(ValueError)
