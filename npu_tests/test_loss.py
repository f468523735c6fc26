"""Losses that compare two tensors element by element, and label smoothing."""

import numpy as np
import scipy.special

from npu_tests.families.reduction import with_nan
from op_test_base import OpTest, Sample, value_classes

import paddle
import paddle.nn.functional as F

REDUCTIONS = {"none": np.asarray, "mean": np.mean, "sum": np.sum}


def probabilities(make, *shape):
    return make(*shape, low=0.05, high=0.95)


class PairLoss(OpTest):
    """A subclass gives `pair`: a prediction and its target."""

    shares_operands = True
    differentiable = [0]

    def pair(self, make, *shape):
        return probabilities(make, *shape), make(*shape, low=0, high=1)

    def shape(self, make):
        return make.dims()

    def attributes(self, make):
        return {}

    def random_sample(self, make):
        return Sample(*self.pair(make, *self.shape(make)), **self.attributes(make))

    def nan_sample(self, make, *shape):
        prediction, target = self.pair(make, *shape)
        return Sample(with_nan(prediction), target).named("nan").on_kink()

    def invalid_samples(self, make):
        yield Sample(self.pair(make, 3, 1)[0], self.pair(make, 4, 1)[1]).raises(ValueError)


def binary_cross_entropy(x, label):
    """Each logarithm stops at -100."""
    return -label * np.maximum(np.log(x), -100) - (1 - label) * np.maximum(np.log1p(-x), -100)


class TestBceLoss(PairLoss):
    kernels = ["bce_loss", "bce_loss_grad"]
    reference = binary_cross_entropy

    def api(self, x, label):
        return F.binary_cross_entropy(x, label, reduction="none")

    def inplace_api(self, x, label):
        return paddle._C_ops.bce_loss_(x, label)

    def reference_grad(self, upstream, x, label):
        return upstream * (x - label) / (x * (1 - x)), None

    def samples(self, make):
        yield Sample(make.array([0, 0, 1, 1]), make.array([0, 1, 0, 1])).named("certain").wrt()
        tiny = 1e-3 if make.dtype == "float16" else 1e-8
        yield Sample(make(17, low=tiny / 10, high=tiny), make(17, low=0.5, high=1)).named("near 0")
        x, label = self.pair(make, 3, 5)
        yield Sample(x, with_nan(label)).named("nan").on_kink()


class TestBceLossReductions(OpTest):
    kernels = ["bce_loss", "bce_loss_grad"]
    dtypes = ["float32"]
    differentiable = [0]

    def api(self, x, label, weight, reduction, as_layer):
        if as_layer:
            return paddle.nn.BCELoss(weight, reduction)(x, label)
        return F.binary_cross_entropy(x, label, weight, reduction)

    def reference(self, x, label, weight, reduction, as_layer):
        return REDUCTIONS[reduction](binary_cross_entropy(x, label) * (1 if weight is None else weight))

    def samples(self, make):
        for reduction in REDUCTIONS:
            for as_layer in (False, True):
                for weight in (None, make(3, 17, low=0.25)):
                    label = make.array(make(3, 17, dtype="bool"))
                    yield Sample(probabilities(make, 3, 17), label, weight, reduction, as_layer)


class TestLogLoss(PairLoss):
    api = F.log_loss
    kernels = ["log_loss", "log_loss_grad"]

    def reference(self, x, label, epsilon=1e-4):
        return -label * np.log(x + epsilon) - (1 - label) * np.log(1 - x + epsilon)

    def reference_grad(self, upstream, x, label, epsilon=1e-4):
        return upstream * ((1 - label) / (1 - x + epsilon) - label / (x + epsilon)), None

    def shape(self, make):
        return make.length("rows", 17), 1

    def attributes(self, make):
        return {"epsilon": make.choice([2.0**-10, 0.0, 0.125, 2.0**-6, 2.0**-20], "epsilon")}

    def samples(self, make):
        yield Sample(make.array([[0], [0], [1], [1]]), make.array([[0], [1], [0], [1]]), epsilon=2.0**-6)
        yield Sample(make.array([[-0.125], [1.125]]), make.array([[1], [0.5]]), epsilon=0.25)
        yield Sample(make.array([[0.5], [np.nan]]), make.array([[1], [0]])).named("nan").on_kink()
        yield Sample(make.array([[0.5], [np.inf]]), make.array([[1], [0]])).named("infinite")


class TestSigmoidCrossEntropy(PairLoss):
    kernels = ["sigmoid_cross_entropy_with_logits", "sigmoid_cross_entropy_with_logits_grad"]

    def api(self, x, label, pos_weight=None, normalize=False, ignore_index=-100):
        return paddle._C_ops.sigmoid_cross_entropy_with_logits(x, label, pos_weight, normalize, ignore_index)

    def positive(self, label, pos_weight):
        """The kernel is given 1 + label * (weight - 1) for a user's weight of the positive labels."""
        return label if pos_weight is None else pos_weight - 1 + label

    def share(self, label, normalize, ignore_index):
        # Rounded, so that an ignored label stays ignored when the tolerance is derived by moving the inputs.
        counts = np.rint(label) != ignore_index
        return counts / (counts.sum() if normalize else 1)

    def reference(self, x, label, pos_weight=None, normalize=False, ignore_index=-100):
        loss = self.positive(label, pos_weight) * np.logaddexp(0, -x) + (1 - label) * np.logaddexp(0, x)
        return loss * self.share(label, normalize, ignore_index)

    def reference_grad(self, upstream, x, label, pos_weight=None, normalize=False, ignore_index=-100):
        positive = self.positive(label, pos_weight)
        slope = (1 - label) * scipy.special.expit(x) - positive * scipy.special.expit(-x)
        return upstream * slope * self.share(label, normalize, ignore_index), None

    def pair(self, make, *shape):
        return make(*shape, low=-4, high=4), make(*shape, low=0, high=1)

    def random_sample(self, make):
        x, label = self.pair(make, *(shape := make.dims()))
        attributes = {
            "normalize": make.flag("normalize"),
            "ignore_index": make.choice([-100, -1, 255], "ignore_index"),
        }
        if make.flag("some are ignored"):
            label = make.array(np.round(label.astype(float)))
            label.flat[1::3] = attributes["ignore_index"]
        weight = make(*shape, low=1, high=3) if make.flag("pos_weight") else None
        x = make.varied("x", make.array(np.where(x == 0, 1, x)), value_classes.SMOOTH)
        return Sample(x, label, weight, **attributes)

    def samples(self, make):
        yield Sample(make.array([-800, -100, 100, 800] * 2), make.array([0] * 4 + [1] * 4)).named("saturated")
        yield Sample(make.array([0, 0, 1]), make.array([0, 1, 1])).named("logit of 0")
        yield Sample(make.array([-np.inf, 1]), make.array([1, 1])).named("infinite").on_kink()
        yield self.nan_sample(make, 3, 5)


def huber(difference, delta):
    return scipy.special.huber(delta, difference)


class TestHuberLoss(PairLoss):
    kernels = ["huber_loss", "huber_loss_grad"]
    differentiable = None

    def api(self, x, label, delta=1.0):
        return F.smooth_l1_loss(x, label, "none", delta)

    def reference(self, x, label, delta=1.0):
        return huber(x - label, delta)

    def reference_grad(self, upstream, x, label, delta=1.0):
        slope = upstream * np.clip(x - label, -delta, delta)
        return slope, -slope

    def pair(self, make, *shape):
        return make(*shape), make(*shape)

    def attributes(self, make):
        return {"delta": make.real("delta", 1, 1 / 64, 4)}

    def samples(self, make):
        yield Sample(make.array([1, 2, -1, 3]), make.array([1, 1, 0, 0])).named("on the joints").on_kink()
        yield Sample(make.array([3e4, -300]), make.array([-3e4, 300])).named("square overflows")
        yield Sample(make.array([np.inf, 1, np.nan]), make.array([0, np.inf, 0])).named("nan")


class TestSmoothL1(OpTest):
    api = F.smooth_l1_loss
    kernels = ["huber_loss", "huber_loss_grad"]
    shares_operands = True
    dtypes = ["float32"]

    def reference(self, x, label, reduction, delta):
        return REDUCTIONS[reduction](huber(x - label, delta))

    def samples(self, make):
        for reduction in REDUCTIONS:
            yield Sample(make(5, 33), make(5, 33), reduction, 0.75)

    def invalid_samples(self, make):
        yield Sample(make(3), make(3), "median", 1.0).raises(ValueError)


class TestKlDiv(PairLoss):
    kernels = ["kldiv_loss", "kldiv_loss_grad"]
    shares_operands = False  # the loss is 0, and its two terms are rounded apart

    def api(self, x, target, reduction="none", log_target=False):
        """`F.kl_div` leaves the reduction to other kernels."""
        return paddle._C_ops.kldiv_loss(x, target, reduction, log_target)

    def divisor(self, x, reduction):
        return {"mean": x.size, "batchmean": len(np.atleast_1d(x))}.get(reduction, 1)

    def reference(self, x, target, reduction="none", log_target=False):
        target = np.exp(target) if log_target else target
        loss = scipy.special.xlogy(target, target) - target * x
        return loss if reduction == "none" else loss.sum() / self.divisor(x, reduction)

    def reference_grad(self, upstream, x, target, reduction="none", log_target=False):
        return -upstream * (np.exp(target) if log_target else target) / self.divisor(x, reduction), None

    def pair(self, make, *shape):
        return make(*shape, low=-4, high=0), probabilities(make, *shape)

    def random_sample(self, make):
        reduction = make.choice(["none", "sum", "mean", "batchmean"], "reduction")
        x, target = self.pair(make, *make.dims(least=int(reduction != "none")))
        if log_target := make.flag("log_target"):
            target = make(*x.shape, high=0)
        return Sample(x, target, reduction, log_target).tagged(
            "no batch", reduction == "batchmean" and not x.ndim
        )

    def samples(self, make):
        yield Sample(make(4099, high=-1.5), make(4099, low=0.4, high=0.6), "sum").named("long")
        yield Sample(*self.pair(make), "batchmean").named("no batch")
        yield Sample(make(3), make.array([0, 1, 0.5])).named("target of 0")
        yield Sample(make.array([-np.inf, -1]), make.array([0.5, 0.5])).named("infinite").on_kink()
        yield self.nan_sample(make, 3, 5)


class TestHingeLoss(PairLoss):
    """The labels are 0 and 1."""

    kernels = ["hinge_loss", "hinge_loss_grad"]
    modes = ["dygraph", "static"]  # it compares the shapes as the graph is built

    def api(self, x, label):
        return paddle._C_ops.hinge_loss(x, label)

    def reference(self, x, label):
        return np.maximum(1 - x * (2 * label - 1), 0)

    def reference_grad(self, upstream, x, label):
        return upstream * (1 - 2 * label) * (self.reference(x, label) > 0), None

    def pair(self, make, *shape):
        return make(*shape, avoid=[-1, 1]), make.array(make(*shape, dtype="bool"))

    def shape(self, make):
        return make.length("rows", 17), 1


class TestIdentityLoss(PairLoss):
    kernels = ["identity_loss", "identity_loss_grad"]
    invalid_samples = None

    def api(self, x, reduction):
        return paddle._C_ops.identity_loss(x, ["sum", "mean", "none"].index(reduction))

    def reference(self, x, reduction):
        return REDUCTIONS[reduction](x)

    def random_sample(self, make):
        return Sample(make(*make.dims(least=1)), make.choice(list(REDUCTIONS), "reduction"))

    def samples(self, make):
        yield Sample(with_nan(make(3, 5)), "none").named("nan")


class TestLabelSmooth(OpTest):
    api = F.label_smooth
    kernels = ["label_smooth", "label_smooth_grad"]
    differentiable = [0]

    def reference(self, label, prior_dist=None, epsilon=0.125):
        prior = 1 / label.shape[-1] if prior_dist is None else prior_dist.ravel()
        return (1 - epsilon) * label + epsilon * prior

    def reference_grad(self, upstream, label, prior_dist=None, epsilon=0.125):
        return (1 - epsilon) * upstream, None

    def random_sample(self, make):
        shape, epsilon = make.dims(ranks=(2, 3, 4, 5), least=1), make.real("epsilon", 0.375, 0, 1)
        prior = probabilities(make, 1, shape[-1]) if make.flag("prior", True) else None
        return Sample(make(*shape), prior, epsilon=epsilon).tagged("no prior", prior is None)

    def samples(self, make):
        for epsilon in (0.375, 0.0, 1.0):
            yield Sample(make.array(np.eye(17)[make.indices(17, 3)]), epsilon=epsilon).named("no prior")
        yield Sample(with_nan(make(3, 4)), epsilon=0.25).named("nan")
        yield Sample(make.array([[np.inf, 1]]), epsilon=0.25).named("infinite")
        yield Sample(make(0, 3), epsilon=0.25).named("empty")

    def invalid_samples(self, make):
        yield Sample(make(2, 3), epsilon=1.5).raises(ValueError)
