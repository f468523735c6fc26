"""Losses over classes."""

import numpy as np
import scipy.special

from npu_tests.families.adjust import FROM_ROUNDED_RESULT, eager_only
from npu_tests.families.legacy import translated
from npu_tests.families.logits import hard_rows
from npu_tests.families.movement import ROWS, out_of_range
from npu_tests.families.reduction import with_nan
from op_test_base import OpTest, Sample, legacy_op
from op_test_base.dtypes import HALVES

import paddle
import paddle.nn.functional as F


def one_hot(label, shape, axis, ignore_index):
    """`label` has length 1 on the axis."""
    classes = np.indices(shape, sparse=True)[axis]
    return (label == classes) & (label != ignore_index)


def with_ignored(label, ignore_index):
    label.flat[1::3] = ignore_index
    return label


def initialised(make, rows, width):
    """Weights that keep a score near 1 at any width. Paddle's kernels clip large scores, or overflow."""
    return make(rows, width, low=-(width**-0.5), high=width**-0.5)


class TestCrossEntropyWithSoftmax(OpTest):
    kernels = ["cross_entropy_with_softmax", "cross_entropy_with_softmax_grad"]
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
        counts = make.rng.multinomial(
            64, np.full(shape[axis], 1 / shape[axis]), tuple(np.delete(shape, axis))
        )
        return make.array(np.moveaxis(counts, -1, axis) / 64).copy()

    def random_sample(self, make):
        shape, axis = make.dims_and_axis((2, 1, 3, 4, 5), least=1)
        use_softmax, soft = make.flag("use_softmax", True), make.flag("soft")
        x = (
            make.values("x", shape, ["tiny", "negative", "ties"])
            if use_softmax
            else make(*shape, low=0.05, high=0.35)
        )
        if soft:
            return Sample(x, self.soft_labels(make, shape, axis), axis, True, use_softmax)
        label = self.labels(make, shape, axis, make.choice(["int64", "int32"], "label dtype"))
        ignored = make.choice(
            {"none": None, "-100": -100, "a class": shape[axis] // 2, "past the classes": shape[axis] + 250},
            "ignored",
        )
        label = label if ignored is None else with_ignored(label, ignored)
        return Sample(x, label, axis, False, use_softmax, -100 if ignored is None else ignored)

    def samples(self, make):
        yield Sample(make(1, 4099, low=-0.25, high=0), np.array([[4098]])).named("long")
        far_from_zero = make.array(make(3, 17, dtype="float64") + [[100], [-120], [0]])
        yield Sample(far_from_zero, self.labels(make, (3, 17))).named("far from 0").wrt()
        yield Sample(make.array([[200, 0], [0, 1]]), np.array([[1], [0]])).named("far apart")
        yield Sample(make.array([[0.5, -np.inf, 1]]), np.array([[0]])).named("masked").on_kink()
        for sample in hard_rows(make):
            sample.args += (np.argmax(sample.args[0], -1, keepdims=True),)
            yield sample
        yield Sample(make(0, 3), make.indices(3, 0, 1)).named("empty")
        yield Sample(with_nan(make(3, 5)), self.labels(make, (3, 5))).named("nan").on_kink()

    def invalid_samples(self, make):
        yield Sample(make(3, 5), make.indices(5, 4, 1)).raises(ValueError)
        yield Sample(make(3, 5), make.indices(5, 3, 1), axis=2).raises(ValueError)

    def bad_index_samples(self, make):
        return out_of_range(lambda label: Sample(make(2, ROWS), label[:, None]))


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
        # In eighths, or adding the same few weights again and again would round the same way each time.
        weight = make.array(make(shape[1], low=2, high=16, dtype="int32") / 8) if weighted else None
        return Sample(make(*shape, low=-4, high=0), label, weight, ignore_index or -100, reduction)


class TestNllLoss(Weighted):
    api = F.nll_loss
    kernels = ["nll_loss", "nll_loss_grad"]

    def reference_grad(self, upstream, x, label, weight=None, ignore_index=-100, reduction="mean"):
        upstream = np.expand_dims(upstream, 1) if reduction == "none" else upstream
        return -upstream * self.weights(x, label, weight, ignore_index, reduction), None, None

    def random_sample(self, make):
        """Rank 2 and rank 4 are separate paths of the kernel."""
        batch, classes = make.length("batch", 17, least=1), make.length("classes", 5, least=1)
        shape = batch, classes, *make.dims("positions", (0, 2, 1, 3), typical=(3, 7), least=1)
        reduction, weighted = make.choice(["mean", "none", "sum"], "reduction"), make.flag("weighted", True)
        ignored = make.choice({"none": None, "-100": -100, "a class": classes - 1 or None}, "ignored")
        if reduction == "mean" and make.dtype == "float16" and np.prod(shape) > 2**15 * classes:
            reduction = "none"  # the total weight is a float16 too, and would overflow
        if reduction == "mean" and np.prod(shape) == classes:
            ignored = None  # the mean of nothing has no value
        return self.sample(make, *shape, weighted=weighted, ignore_index=ignored, reduction=reduction)

    def samples(self, make):
        yield self.sample(make, 0, 3, reduction="none").named("empty")
        x = make.array([[np.nan, -1], [-2, np.nan], [-np.inf, -3]])
        yield Sample(x, np.array([1, 1, 1]), reduction="none").named("nan").on_kink()

    def invalid_samples(self, make):
        yield Sample(make(3, 5), make.indices(5, 4)).raises(ValueError)
        yield Sample(make(3, 5), make.indices(5, 3), make(4)).raises(ValueError)

    def bad_index_samples(self, make):
        return out_of_range(lambda label: Sample(make(2, ROWS), label, reduction="none"))


class TestNllLossTotalWeight(Weighted):
    """The kernel's second output, by which the gradient of a mean is divided."""

    kernels = ["nll_loss"]
    modes = ["dygraph", "static"]  # at rank 4, Paddle refuses -1 beside a label of known size

    def api(self, *args):
        return paddle._C_ops.nll_loss(*args)

    def reference(self, *args):
        return super().reference(*args), self.weights(*args[:-1], "sum").sum()

    def samples(self, make):
        yield self.sample(make, 17, 5, weighted=True, ignore_index=2)
        yield self.sample(make, 2, 5, 3, 7, ignore_index=-100)

    def real_size_samples(self, make):
        for shape in make.lengths("rows classes=3"):
            yield self.sample(make, *shape, weighted=True)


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


class TestLegacyCrossEntropy(OpTest):
    """Of probabilities along the last axis."""

    api = legacy_op("cross_entropy", ["X", "Label"], ["Y"])
    kernels = ["cross_entropy", "cross_entropy_grad"]
    modes = ["legacy"]
    differentiable = [0]
    axes = "nc n.<c"

    def reference(self, x, label, soft_label=False, ignore_index=-100):
        target = label if soft_label else one_hot(label, x.shape, -1, ignore_index)
        return -np.sum(target * np.log(x), -1, keepdims=True)

    def samples(self, make):
        for shape in ((5, 17), (1031, 3), (256, 4), (2, 3, 1, 2, 5)):
            yield Sample(make(*shape, low=0.05, high=0.5), make.indices(shape[-1], *shape[:-1], 1))
        yield Sample(make(5, 17, low=0.05, high=0.5), with_ignored(make.indices(17, 5, 1), 2), ignore_index=2)
        if self.kernels[0] == "cross_entropy":
            yield Sample(make(5, 17, low=0.05, high=0.5), make(5, 17, low=0, high=0.125), soft_label=True)


class TestLegacyCrossEntropy2(TestLegacyCrossEntropy):
    """For hard labels. It also keeps each label's probability, for the gradient."""

    kernels = ["cross_entropy2"]

    def api(self, x, label, **attributes):
        return legacy_op("cross_entropy2", ["X", "Label"], ["Y", "XShape", "MatchX"])(x, label, **attributes)[
            0
        ]


class TestLegacyCrossEntropyGrad2(TestLegacyCrossEntropy2):
    kernels = ["cross_entropy_grad2"]
    axes = "n. nc n.<c"

    def api(self, upstream, x, label, **attributes):
        x.stop_gradient = False
        return paddle.static.gradients([super().api(x, label, **attributes)], [x], [upstream])

    def reference(self, upstream, x, label, ignore_index=-100):
        return -upstream * one_hot(label, x.shape, -1, ignore_index) / x

    def samples(self, make):
        for sample in super().samples(make):
            yield Sample(make(*sample.args[1].shape), *sample.args, **sample.kwargs)


@eager_only(*HALVES)
class TestHsigmoidLoss(OpTest):
    """Each class is a leaf of a binary tree, and each node on the way to it a logistic regression."""

    kernels = ["hsigmoid_loss", "hsigmoid_loss_grad"]
    modes = ["dygraph", "static"]

    def api(self, x, label, weight, bias):
        return F.hsigmoid_loss(x, label, weight.shape[0] + 1, weight, bias)

    def reference(self, x, label, weight, bias):
        """For a tree whose leaves are all equally deep."""
        codes = label + len(weight) + 1
        levels = np.arange(len(weight).bit_length())
        scores = np.take_along_axis(x @ weight.T + bias.T, (codes >> levels + 1) - 1, 1)
        return np.sum(np.logaddexp(0, scores) - (codes >> levels & 1) * scores, 1, keepdims=True)

    def samples(self, make):
        for rows, width, classes in ((5, 7, 8), (1031, 3, 4), (16, 16, 32), (1, 1, 2)):
            weight = make(classes - 1, width, low=-0.5, high=0.5)
            yield Sample(
                make(rows, width), make.indices(classes, rows, 1), weight, make(classes - 1, 1)
            ).together()

    def real_size_samples(self, make):
        for rows, width in make.lengths("rows width"):
            x, weight, bias = make(rows, width), initialised(make, 7, width), make(7, 1)
            yield Sample(x, make.indices(8, rows, 1), weight, bias).together()


class TestNce(OpTest):
    """Noise-contrastive estimation against given classes, each taken as drawn with equal chances."""

    kernels = ["nce", "nce_grad"]
    tolerance = FROM_ROUNDED_RESULT
    modes = ["static"]  # a legacy program runs it on the CPU
    differentiable = [0]

    @translated
    def api(self, x, label, weight, bias, noise):
        operator = legacy_op(
            "nce", ["Input", "Label", "Weight", "Bias"], ["Cost", "SampleLogits", "SampleLabels"]
        )
        sizes = {"num_total_classes": weight.shape[0], "num_neg_samples": len(noise)}
        return operator(x, label, weight, bias, custom_neg_classes=noise, **sizes)[0]

    def reference(self, x, label, weight, bias, noise):
        chances, prior = scipy.special.expit(x @ weight.T + bias.T), len(noise) / len(weight)
        hits = np.log1p(prior / np.take_along_axis(chances, label, 1))
        return hits + np.log1p(chances[:, noise] / prior).sum(1, keepdims=True)

    def reference_grad(self, upstream, x, label, weight, bias, noise):
        chances, prior = scipy.special.expit(x @ weight.T + bias.T), len(noise) / len(weight)
        hits, misses = label == np.arange(len(weight)), np.bincount(noise, minlength=len(weight))
        slopes = upstream * (misses * chances - hits * prior) * (1 - chances) / (chances + prior)
        return slopes @ weight, None, slopes.T @ x, slopes.sum(0)[:, None]

    def samples(self, make):
        for rows, width, classes, noise in ((5, 7, 8, [1, 4, 6]), (259, 4, 4, [0]), (16, 16, 16, [3, 3])):
            weight = make(classes, width, low=-0.5, high=0.5)
            yield Sample(make(rows, width), make.indices(classes, rows, 1), weight, make(classes, 1), noise)
        yield (
            Sample(make(5, 3), make.indices(4, 5, 1), make(4, 3), make(4, 1), [2])
            .wrt(0, 2, 3)
            .named("gradients of the parameters")
        )

    def real_size_samples(self, make):
        for rows, width, classes in make.lengths("rows width classes=4"):
            classes = 2 ** classes.bit_length() // 2  # Paddle holds the chance of a class in a float32
            weight = initialised(make, classes, width)
            yield Sample(make(rows, width), make.indices(classes, rows, 1), weight, make(classes, 1), [1, 3])
