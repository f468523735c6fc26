"""Layers and matrix products whose input has more than 2^31 elements."""

import numpy as np
from scipy.special import expit, softmax

from npu_tests.families.large import LargeTest
from npu_tests.families.tall import KINDS, Tall

import paddle
import paddle.nn.functional as F

WIDTH = 67


class TestLargeLayerNorm(LargeTest):
    kernels = ["layer_norm", "layer_norm_grad"]
    differentiable, sums_rows = (0, 1, 2), True

    def inputs(self, make):
        return [Tall(make(KINDS, WIDTH)), make(WIDTH, low=0.5), make(WIDTH)]

    def call(self, x, weight, bias):
        return F.layer_norm(x, WIDTH, weight, bias)

    def expect(self, x, weight, bias):
        centred = x - x.mean(1, keepdims=True)
        return Tall(centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * weight + bias)


class Pooling(LargeTest):
    def images(self, make):
        return Tall(make.distinct(KINDS, 2, 6, 6))

    def windows(self, x):
        return x.reshape(-1, 2, 2, 3, 2, 3)


class TestLargeMaxPool(Pooling):
    kernels = ["pool2d", "pool2d_grad"]
    exact = True
    workspace = {"output": 0, "grad": 1 / 9}

    def inputs(self, make):
        return [self.images(make)]

    def call(self, x):
        return F.max_pool2d(x, 3)

    def expect(self, x):
        return Tall(self.windows(x).max((3, 5)))


class TestLargeAveragePool(Pooling):
    kernels = ["pool2d", "pool2d_grad"]
    workspace = {"output": 0, "grad": 1 / 9}

    def inputs(self, make):
        return [Tall(make(KINDS, 2, 6, 6, low=1, high=2) * make.array([1, 2, 4, 8]).reshape(-1, 1, 1, 1))]

    def call(self, x):
        return F.avg_pool2d(x, 3)

    def expect(self, x):
        return Tall(self.windows(x).mean((3, 5)))


class TestLargeRoiPool(Pooling):
    """Each marked image has one box, which covers it."""

    kernels = ["roi_pool", "roi_pool_grad"]
    exact = True

    def inputs(self, make):
        return [self.images(make), make.array([[0, 0, 5, 5]] * 3), Tall(np.array([0, 1, 1, 1], np.int32))]

    def call(self, x, boxes, boxes_per_image):
        return paddle.vision.ops.roi_pool(x, boxes, boxes_per_image, 2)

    def expect(self, x, boxes, boxes_per_image):
        return self.windows(x[1:]).max((3, 5))


class TestLargeCtcLoss(LargeTest):
    """Two steps and one label: the alignments are label-blank, blank-label and label-label."""

    kernels = ["warpctc", "warpctc_grad"]
    workspace = {"output": 2, "grad": 1}  # the probabilities, and the gradient that the forward pass keeps
    refused_by_gpu = "2^31 logits or more"  # phi/kernels/impl/warpctc_kernel_impl.h, which the CPU shares

    def inputs(self, make):
        labels = make(KINDS, 1, low=1, high=32, dtype="int32")
        return [
            Tall(make(2, KINDS, 33), axis=1),
            Tall(labels),
            Tall(np.full(KINDS, 2)),
            Tall(np.full(KINDS, 1)),
        ]

    def call(self, logits, labels, steps, lengths):
        return F.ctc_loss(logits, labels, steps, lengths, reduction="none")

    def expect(self, logits, labels, steps, lengths):
        chances = softmax(logits, -1)
        blank, label = chances[..., 0], chances[:, np.arange(KINDS), labels[:, 0]]
        return Tall(-np.log(label[0] * blank[1] + blank[0] * label[1] + label[0] * label[1]))


class Recurrent(LargeTest):
    """Two steps over a long batch. A state of two elements keeps everything but the input small."""

    differentiable, sums_rows = range(6), True
    workspace = {"output": 0.5, "grad": 1}
    features, hidden, gates, states = 64, 2, 1, 1

    def inputs(self, make):
        """No gate saturates, and the weights of a feature share a sign, so that no gradient cancels."""
        size, signs = self.gates * self.hidden, make.array(np.resize([1, -1], self.features))
        return [
            Tall(make(2, KINDS, self.features, low=0, high=1), axis=1),
            make(size, self.features, low=0.02, high=0.06) * signs,
            make(size, self.hidden, low=0.1, high=0.25),
            make(size, low=0.1, high=0.2),
            make(size, low=0.1, high=0.2),
            Tall(make(1, KINDS, self.hidden, low=0.1, high=1), axis=1),
        ]

    def call(self, x, *arguments):
        *weights, state = arguments
        dropout_state = paddle.empty([0], "uint8")
        shape = (self.features, self.hidden, 1, self.mode)
        return paddle._C_ops.rnn(
            x, [state] * self.states, weights, None, dropout_state, 0.0, False, *shape, 0, x.stop_gradient
        )[0]

    def expect(self, x, input_weight, state_weight, input_bias, state_bias, state):
        hidden = cell = state[0]
        outputs = []
        for from_input in x @ input_weight.T + input_bias:
            hidden, cell = self.step(from_input, hidden @ state_weight.T + state_bias, hidden, cell)
            outputs.append(hidden)
        return Tall(np.array(outputs), axis=1)


class TestLargeRnnRelu(Recurrent):
    kernels, mode = ["rnn", "rnn_grad"], "RNN_RELU"

    def inputs(self, make):
        """One unit is always on and the other always off, far from the kink."""
        inputs = super().inputs(make)
        inputs[3] = make.array([2, -6])
        return inputs

    def step(self, from_input, from_state, hidden, cell):
        return np.maximum(from_input + from_state, 0), cell


class TestLargeRnnTanh(Recurrent):
    kernels, mode = ["rnn", "rnn_grad"], "RNN_TANH"

    def step(self, from_input, from_state, hidden, cell):
        return np.tanh(from_input + from_state), cell


class TestLargeGru(Recurrent):
    kernels, mode, gates = ["rnn", "rnn_grad"], "GRU", 3

    def step(self, from_input, from_state, hidden, cell):
        gates = expit(from_input + from_state)
        reset, keep = gates[:, :2], gates[:, 2:4]
        return keep * hidden + (1 - keep) * np.tanh(from_input[:, 4:] + reset * from_state[:, 4:]), cell


class TestLargeLstm(Recurrent):
    kernels, mode, gates, states = ["rnn", "rnn_grad"], "LSTM", 4, 2

    def step(self, from_input, from_state, hidden, cell):
        admit, keep, candidate, emit = (from_input + from_state).reshape(KINDS, 4, -1).swapaxes(0, 1)
        cell = expit(keep) * cell + expit(admit) * np.tanh(candidate)
        return expit(emit) * np.tanh(cell), cell


class Product(LargeTest):
    sums_rows = True

    def ones_but_one(self, make, *shape):
        """In each marked row a single element is changed."""
        rows = np.ones((KINDS, np.prod(shape)))
        rows[[1, 2, 3], [7, 0, -1]] = 32, 64, 96
        return Tall(make.array(rows).reshape(KINDS, *shape))


class TestLargeGemm(Product):
    kernels = ["addmm", "addmm_grad"]
    differentiable = (1, 2)

    def inputs(self, make):
        return [Tall(make(KINDS, 2, low=1)), self.ones_but_one(make, WIDTH), make(WIDTH, 2, low=0.5)]

    def call(self, addend, x, y):
        return paddle.addmm(addend, x, y, beta=2.0, alpha=0.5)

    def expect(self, addend, x, y):
        return Tall(2 * addend + 0.5 * x @ y)


class TestLargeMatmul(Product):
    kernels = ["matmul", "matmul_grad"]
    differentiable = (0, 1)
    call = staticmethod(paddle.matmul)

    def inputs(self, make):
        return [self.ones_but_one(make, WIDTH), make(WIDTH, 2, low=0.5)]

    def expect(self, x, y):
        return Tall(x @ y)


class TestLargeBatchedSyrk(Product):
    kernels = ["matmul", "matmul_grad"]
    sums_rows = False
    workspace = {"output": 0, "grad": 1}  # a gradient for each side of the product

    def inputs(self, make):
        return [self.ones_but_one(make, 2, WIDTH)]

    def call(self, x):
        return paddle.matmul(x, x, transpose_y=True)

    def expect(self, x):
        return Tall(x @ x.swapaxes(1, 2))
