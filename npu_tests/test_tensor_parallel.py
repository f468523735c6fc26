"""Kernels of tensor parallelism that one card can run. test_collective_kernels.py has those that talk."""

import numpy as np
from scipy.special import softmax

from npu_tests.families import sharding
from npu_tests.families.kinds import INDEX_TYPES
from npu_tests.families.movement import Movement, chosen_indices
from op_test_base import OpTest, Sample, legacy_op, value_classes
from op_test_base.dtypes import FLOATS

from paddle import _C_ops


class TestCEmbedding(Movement):
    """One rank's rows of the table. The ids of other ranks give zeros."""

    api, kernels = _C_ops.c_embedding, ["c_embedding", "c_embedding_grad"]

    def reference(self, weight, ids, start, vocabulary):
        is_own = (ids >= start) & (ids < start + len(weight))
        return np.where(is_own[..., None], weight[np.where(is_own, ids - start, 0)], 0)

    def reference_grad(self, upstream, weight, ids, start, vocabulary):
        is_own, total = (ids >= start) & (ids < start + len(weight)), np.zeros_like(weight)
        np.add.at(total, ids[is_own] - start, upstream[is_own])
        return total, None

    def random_sample(self, make):
        rows, width = make.length("rows", 5, least=1), make.length("width", 7, least=1)
        before, after = make.choice({"inner": (1, 1), "first": (0, 1), "last": (2, 0)}, "rank")
        vocabulary, start = rows * (before + 1 + after), rows * before
        shape = make.dims("ids", (2, 1, 0, 3, 4), least=1, typical=(2, 11))
        ids = chosen_indices(make, vocabulary, *shape)
        edges = np.clip([start, start + rows - 1, start - 1, start + rows], 0, vocabulary - 1)[: ids.size]
        ids.flat[: len(edges)] = edges
        weight = make.values("weight", (rows, width))
        return Sample(weight, ids, start, vocabulary if make.flag("vocabulary given", True) else -1)


class TestCSplit(Movement):
    kernels, modes = ["c_split"], ["legacy"]  # dygraph would wait for the other ranks

    def api(self, x, rank, ranks):
        return legacy_op("c_split", ["X"], ["Out"])(x, rank=rank, nranks=ranks)

    def reference(self, x, rank, ranks):
        return np.split(x, ranks, -1)[rank]

    def random_sample(self, make):
        ranks = make.choice([2, 3, 8], "ranks")
        make.allow(1 / ranks)
        *leading, width = make.dims(ranks=(2, 3, 4, 5), least=1)
        return Sample(
            make.values("x", (*leading, ranks * width)), make.integer("rank", 1, 0, ranks - 1), ranks
        )


class TestCSoftmaxWithCrossEntropyGrad(OpTest):
    """From one rank's share of the probabilities. A label may be another rank's class."""

    kernels, dtypes, modes = ["c_softmax_with_cross_entropy_grad"], FLOATS, ["static"]

    def api(self, shares, label, upstream, ignored, rank, ranks):
        return _C_ops.c_softmax_with_cross_entropy_grad(shares, label, upstream, ignored, 0, rank, ranks)

    def reference(self, shares, label, upstream, ignored, rank, ranks):
        targets = sharding.is_target(label, shares.shape[-1], rank * shares.shape[-1])
        return np.where(label == ignored, 0, (shares - targets) * upstream)

    def random_sample(self, make):
        ranks = make.choice([2, 1, 4], "ranks")
        rank = make.integer("rank", ranks - 1, 0, ranks - 1)
        *rows, width = make.dims(ranks=(2, 3, 4), least=1)
        label = make.indices(ranks * width, *rows, 1, dtype=make.choice(INDEX_TYPES[::-1], "label dtype"))
        ignored = make.choice([-100, rank * width], "ignore_index")
        label.flat[1::4] = ignored
        shares = make.array(softmax(make(*rows, width, dtype="float64"), -1) / ranks)
        return Sample(
            shares, label, make.values("upstream", (*rows, 1), value_classes.FINITE), ignored, rank, ranks
        )


class TestMarginCrossEntropy(OpTest):
    """On one rank. The target's cosine becomes cos(factor * its angle + angle) - offset."""

    kernels = ["margin_cross_entropy", "margin_cross_entropy_grad"]
    differentiable_outputs = [0]

    def api(self, cosines, label, margins, return_softmax):
        shares, loss = _C_ops.margin_cross_entropy(cosines, label, return_softmax, 0, 0, 1, *margins)
        return [loss, shares][: 1 + return_softmax]

    def reference(self, cosines, label, margins, return_softmax):
        label = label.reshape(-1, 1)
        shares, loss = sharding.cross_entropy(sharding.with_margins(cosines, label, *margins)[0], label)
        return [loss, shares][: 1 + return_softmax]

    def reference_grad(self, upstream, cosines, label, margins, return_softmax):
        upstream = upstream[0] if return_softmax else upstream
        return sharding.margin_gradient(upstream, cosines, label.reshape(-1, 1), *margins), None

    def random_sample(self, make):
        rows, classes = make.length("rows", 5, least=1), make.length("classes", 17, least=2)
        label = make.indices(classes, rows, dtype=make.choice(INDEX_TYPES[::-1], "label dtype"))
        label[-1] = classes - 1
        options = {
            "factor": [1.0, 1.25],
            "angle": [0.5, 0.0],
            "offset": [0.0, 0.375],
            "scale": [4.0, 1.0, 64.0],
        }
        return Sample(
            make(rows, classes, low=-0.9, high=0.9),
            label[:, None] if make.flag("labels in a column") else label,
            [make.choice(values, name) for name, values in options.items()],
            make.flag("return_softmax", True),
        )
