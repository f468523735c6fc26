"""Losses over classes: cross entropy with softmax, and negative log likelihood."""

import numpy as np
import scipy.special

from npu_tests.families.reduction import random_axis, with_nan
from op_test_base import OpTest, Sample
from op_test_base.dtypes import FLOATS

import paddle
import paddle.nn.functional as F


def one_hot(label, shape, axis, ignore_index):
    """`label` has length 1 on the axis."""
    classes = np.indices(shape, sparse=True)[axis]
    return (label == classes) & (label != ignore_index)


def with_ignored(label, ignore_index):
    label.flat[1::3] = ignore_index
    return label


class TestCrossEntropyWithSoftmax(OpTest):
    kernels = ["cross_entropy_with_softmax", "cross_entropy_with_softmax_grad"]
    dtypes = FLOATS
    differentiable = [0]
    differentiable_outputs = [0]

    def api(self, x, label, axis=-1, soft=False, use_softmax=True, ignore_index=-100):
        softmax, loss = paddle._C_ops.cross_entropy_with_softmax(
            x, label, soft, use_softmax, True, ignore_index, axis
        )
        return loss, softmax

    def reference(self, x, label, axis=-1, soft=False, use_softmax=True, ignore_index=-100):
        logs = scipy.special.log_softmax(x, axis) if use_softmax else np.log(x)
        target = label if soft else one_hot(label, x.shape, axis, ignore_index)
        return -np.sum(np.where(target, target * logs, 0), axis, keepdims=True), np.exp(logs)

    def reference_grad(self, upstream, x, label, axis=-1, soft=False, use_softmax=True, ignore_index=-100):
        target = label if soft else one_hot(label, x.shape, axis, ignore_index)
        if not use_softmax:
            return -upstream[0] * target / x, None
        return upstream[0] * (scipy.special.softmax(x, axis) * target.sum(axis, keepdims=True) - target), None

    def labels(self, make, shape, axis=-1, dtype="int64"):
        kept = list(shape)
        kept[axis] = 1
        return make.indices(shape[axis], *kept, dtype=dtype)

    def soft_labels(self, make, shape, axis):
        """In 64ths, so that they add up to 1 in every dtype."""
        counts = make.rng.multinomial(64, np.full(shape[axis], 1 / shape[axis]), np.delete(shape, axis))
        return make.array(np.moveaxis(counts, -1, axis) / 64).copy()

    def samples(self, make):
        shape = (3, 17, 5)
        yield Sample(make(5, 17), self.labels(make, (5, 17)))
        yield Sample(make(*shape), self.labels(make, shape, 1, "int32"), 1)
        yield Sample(make(*shape), with_ignored(self.labels(make, shape), 2), ignore_index=2)
        yield Sample(make(*shape), with_ignored(self.labels(make, shape, 1), -100), -2)
        for axis in (-1, 1):
            yield Sample(make(*shape), self.soft_labels(make, shape, axis), axis, soft=True)
        chances = make(*shape, low=0.05, high=0.35)
        yield Sample(chances, self.labels(make, shape), use_softmax=False).named("probabilities")
        yield Sample(chances, self.soft_labels(make, shape, -1), soft=True, use_softmax=False)
        for other in [(256, 4), (1031, 3), (2, 3, 1, 2, 5)]:
            yield Sample(make(*other), self.labels(make, other))
        yield Sample(make(1, 4099, low=-0.25, high=0), np.array([[4098]])).named("long")
        far_from_zero = make.array(make(3, 17, dtype="float64") + [[100], [-120], [0]])
        yield Sample(far_from_zero, self.labels(make, (3, 17))).named("far from 0").wrt()
        yield Sample(make.array([[200, 0], [0, 1]]), np.array([[1], [0]])).named("far apart")
        yield Sample(make.array([[0.5, -np.inf, 1]]), np.array([[0]])).named("masked").on_kink()
        yield Sample(make(0, 3), make.indices(3, 0, 1)).named("empty")
        yield Sample(with_nan(make(3, 5)), self.labels(make, (3, 5))).named("nan").on_kink()

    def random_sample(self, make):
        shape = [size + 2 for size in make.shape(2, 4, elements=60)]
        axis = random_axis(make, shape)
        return Sample(make(*shape), self.labels(make, shape, axis), axis)

    def invalid_samples(self, make):
        yield Sample(make(3, 5), make.indices(5, 4, 1)).raises(ValueError)
        yield Sample(make(3, 5), make.indices(5, 3, 1), axis=2).raises(ValueError)


class Weighted(OpTest):
    differentiable = [0]

    def weights(self, x, label, weight, ignore_index, reduction):
        """The factor of each log-probability in the loss."""
        factors = one_hot(np.expand_dims(label, 1), x.shape, 1, ignore_index) * 1.0
        if weight is not None:
            factors = factors * weight.reshape(-1, *[1] * (x.ndim - 2))
        return factors / (factors.sum() if reduction == "mean" else 1)

    def reference(self, x, label, weight=None, ignore_index=-100, reduction="mean"):
        factors = self.weights(x, label, weight, ignore_index, reduction)
        return -np.sum(np.where(factors, factors * x, 0), 1 if reduction == "none" else None)

    def sample(self, make, *shape, weighted=False, ignore_index=None, reduction="mean"):
        label = make.indices(shape[1], shape[0], *shape[2:])
        if ignore_index is not None and reduction == "none":
            with_ignored(label, ignore_index)
        elif ignore_index is not None:
            # Only the first: for an ignored label i, Paddle's nll_loss clears element i of its one-element
            # result, which would corrupt this process.
            label[label == ignore_index] = 0
            label.flat[0] = ignore_index
        weight = make(shape[1], low=0.25) if weighted else None
        return Sample(make(*shape, low=-4, high=0), label, weight, ignore_index or -100, reduction)


class TestNllLoss(Weighted):
    api = F.nll_loss
    kernels = ["nll_loss", "nll_loss_grad"]
    dtypes = ["float32", "float64"]

    def reference_grad(self, upstream, x, label, weight=None, ignore_index=-100, reduction="mean"):
        upstream = np.expand_dims(upstream, 1) if reduction == "none" else upstream
        return -upstream * self.weights(x, label, weight, ignore_index, reduction), None, None

    def samples(self, make):
        # Rank 2 and rank 4 are separate paths of the kernel.
        for shape in [(17, 5), (2, 5, 3, 7)]:
            for reduction in ("none", "mean", "sum"):
                yield self.sample(make, *shape, weighted=True, ignore_index=2, reduction=reduction)
            yield self.sample(make, *shape, ignore_index=-100)
        yield self.sample(make, 256, 2, reduction="none")
        yield self.sample(make, 1031, 3, reduction="none")
        yield self.sample(make, 1031, 3)
        yield self.sample(make, 2, 3, 1, 2, 5, reduction="none")
        yield self.sample(make, 1, 1)
        yield self.sample(make, 0, 3, reduction="none").named("empty")
        x = make.array([[np.nan, -1], [-2, np.nan], [-np.inf, -3]])
        yield Sample(x, np.array([1, 1, 1]), reduction="none").named("nan").on_kink()

    def random_sample(self, make):
        shape = make.shape(2, 4)
        reduction = make.choice(["none", "mean", "sum"])
        return self.sample(make, *shape, weighted=make.choice([False, True]), reduction=reduction)

    def invalid_samples(self, make):
        yield Sample(make(3, 5), make.indices(5, 4)).raises(ValueError)
        yield Sample(make(3, 5), make.indices(5, 3), make(4)).raises(ValueError)


class TestNllLossTotalWeight(Weighted):
    """The kernel's second output, by which the gradient of a mean is divided."""

    kernels = ["nll_loss"]
    modes = ["dygraph", "static"]  # at rank 4, Paddle refuses -1 beside a label of known size
    dtypes = TestNllLoss.dtypes

    def api(self, *args):
        return paddle._C_ops.nll_loss(*args)

    def reference(self, *args):
        return super().reference(*args), self.weights(*args[:-1], "sum").sum()

    def samples(self, make):
        yield self.sample(make, 17, 5, weighted=True, ignore_index=2)
        yield self.sample(make, 2, 5, 3, 7, ignore_index=-100)


class TestCrossEntropy(Weighted):
    """The function that models call, with the weights and reductions that it adds around the kernel."""

    api = F.cross_entropy
    kernels = TestCrossEntropyWithSoftmax.kernels
    dtypes = ["float32"]

    def reference(self, x, *args):
        return super().reference(scipy.special.log_softmax(x, 1), *args)

    def samples(self, make):
        yield self.sample(make, 17, 5)
        for reduction in ("none", "mean", "sum"):
            yield self.sample(make, 17, 5, weighted=True, ignore_index=2, reduction=reduction)
