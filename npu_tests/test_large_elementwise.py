"""Special functions, a loss and a random draw on more than 2^31 elements."""

import numpy as np
import scipy.special

from npu_tests.families.large import LargeTest
from npu_tests.families.tall import KINDS, Tall

import paddle

WIDTH = 67


class Unary(LargeTest):
    def inputs(self, make):
        return [Tall(make(KINDS, WIDTH, low=self.domain[0], high=self.domain[1]), flat=True)]

    def expect(self, x):
        return Tall(self.function(x), flat=True)


class TestLargeErf(Unary):
    kernels = ["erf", "erf_grad"]
    call, function, domain = staticmethod(paddle.erf), scipy.special.erf, (-1, 1)


class TestLargeErfinv(Unary):
    kernels = ["erfinv", "erfinv_grad"]
    call, function, domain = staticmethod(paddle.erfinv), scipy.special.erfinv, (-0.7, 0.7)
    workspace = {"output": 0, "grad": 1}


class TestLargeLgamma(Unary):
    kernels = ["lgamma", "lgamma_grad"]
    call, function, domain = staticmethod(paddle.lgamma), scipy.special.gammaln, (3, 6)


class TestLargeGamma(Unary):
    kernels = ["lgamma", "exp", "lgamma_grad", "exp_grad"]
    function, domain = scipy.special.gamma, (2, 3)
    workspace = {"output": 1, "grad": 1}

    def call(self, x):
        return paddle.exp(paddle.lgamma(x))


class TestLargeDigamma(Unary):
    kernels = ["digamma", "digamma_grad"]
    call, function, domain = staticmethod(paddle.digamma), scipy.special.digamma, (2, 6)


class TestLargeSmoothL1(LargeTest):
    kernels = ["huber_loss", "huber_loss_grad"]
    workspace = {"output": 1, "grad": 1}  # the residual

    def inputs(self, make):
        return [Tall(make(KINDS, WIDTH, low=-3, high=3)), Tall(make(KINDS, WIDTH, low=-1, high=1))]

    def call(self, x, label):
        return paddle.nn.functional.smooth_l1_loss(x, label, reduction="none")

    def expect(self, x, label):
        return Tall(scipy.special.huber(1.0, x - label))


class TestLargeBernoulli(LargeTest):
    """Probabilities of 0 and 1 leave nothing to chance, however many draws are made."""

    kernels = ["bernoulli"]
    exact = True
    call = staticmethod(paddle.bernoulli)

    def inputs(self, make):
        return [Tall(make.array(make.rng.integers(0, 2, (KINDS, WIDTH))))]

    def expect(self, probabilities):
        return Tall(np.array(probabilities))
