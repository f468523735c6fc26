"""The products of experts, and the gradient kernels that large models call by hand."""

import numpy as np
from scipy.special import expit, softmax

from op_test_base import OpTest, Sample, value_classes
from op_test_base.dtypes import HALVES

from paddle import _C_ops

IGNORED_LABEL = -100


class TestBatchedGemm(OpTest):
    """The rows of lhs come in runs, one for each expert. Transposed, a run meets the same rows of rhs."""

    kernels = ["batched_gemm"]
    dtypes = ["bfloat16", "float32"]

    def api(self, *arguments):
        return _C_ops.batched_gemm(*arguments)

    def reference(self, lhs, rhs, counts, trans_lhs, trans_rhs):
        ends = np.cumsum(counts)[:-1]
        if trans_lhs:
            return np.stack([left.T @ right for left, right in zip(np.split(lhs, ends), np.split(rhs, ends))])
        weights = rhs.swapaxes(1, 2) if trans_rhs else rhs
        return np.concatenate([run @ weight for run, weight in zip(np.split(lhs, ends), weights)])

    def random_sample(self, make):
        make.allow(1 / 4)
        rows, inputs, outputs = (
            make.length(name, typical, least=1)
            for name, typical in (("rows", 3), ("inputs", 5), ("outputs", 7))
        )
        loads = {
            "uneven": [rows, 1, 2],
            "idle experts": [0, 2, 0, rows, 0],
            "one expert": [rows],
            "no token": [0, 0],
        }
        counts, form = make.choice(loads, "load"), make.choice(["neither", "lhs", "rhs"], "transposed")
        shapes = {"neither": (len(counts), inputs, outputs), "rhs": (len(counts), outputs, inputs)}
        rhs = make(*shapes.get(form, (sum(counts), outputs)))
        return Sample(
            make.values("lhs", (sum(counts), inputs), ["nan", "infinite"]),
            rhs,
            counts,
            form == "lhs",
            form == "rhs",
        )


class TestEmbeddingGradAddTo(OpTest):
    """It adds gradients in bfloat16 to the rows of a total, where that is."""

    kernels = ["embedding_grad_add_to"]
    dtypes = [*HALVES, "float32"]
    updates = [1]

    def api(self, *arguments):
        return _C_ops.embedding_grad_add_to_(*arguments)

    def reference(self, ids, total, upstream):
        total = total.copy()
        np.add.at(total, ids, upstream)
        return total

    def random_sample(self, make):
        shape = make.dims("ids", (1, 2, 3, 4), typical=(2, 7))
        width = make.length("width", 5, least=1)
        # A total in half precision is rounded at each step, so a row gets few terms.
        words = make.length("words", 4, least=1, minor=True) + np.prod(shape) // 8
        ids = make.indices(words, *shape, dtype=make.choice(["int64", "int32"], "dtype of ids"))
        upstream = make.values("upstream", (*shape, width), ["nan", "infinite"], dtype="bfloat16")
        return Sample(ids, make(words, width), upstream)


class TestFusedSwigluWeightedBwd(OpTest):
    """The gradients of share * silu(gate) * value, and that product itself."""

    kernels = ["fused_swiglu_weighted_bwd"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    dtypes = ["bfloat16"]

    def api(self, *arguments):
        return _C_ops.fused_swiglu_weighted_bwd(*arguments)

    def reference(self, x, upstream, shares):
        gate, value = np.split(x, 2, -1)
        silu, slope = gate * expit(gate), expit(gate) * (1 + gate * expit(-gate))
        of_x = np.concatenate([upstream * shares * value * slope, upstream * shares * silu], -1)
        return of_x, (upstream * silu * value).sum(-1, keepdims=True), shares * silu * value

    def random_sample(self, make):
        *rows, width = make.dims(ranks=(2, 3, 4, 5), least=1)
        x = make.values("x", (*rows, 2 * width), ["tiny", "negative", "far from 0", "nan"])
        upstream = make.values("upstream", (*rows, width), ["infinite"])
        shares = make(*rows, 1, low=0, high=1, dtype="float32")
        return Sample(x, upstream, shares).returns(make.dtype, "float32")


class TestCrossEntropyBwdWithDowncast(OpTest):
    """The gradient of the logits, from their softmax, in bfloat16."""

    kernels = ["cross_entropy_with_softmax_bwd_w_downcast"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    dtypes = ["float32"]

    def api(self, *arguments):
        return _C_ops.cross_entropy_with_softmax_bwd_w_downcast(*arguments)

    def reference(self, labels, shares, upstream):
        is_label = labels == np.arange(shares.shape[-1])
        return np.where(labels == IGNORED_LABEL, 0, (shares - is_label) * upstream)

    def random_sample(self, make):
        *rows, classes = make.dims(ranks=(2, 3, 4, 5))
        classes = max(classes, 2)
        labels = make.indices(classes, *rows, 1, dtype=make.choice(["int64", "int32"], "dtype of labels"))
        if make.flag("ignored labels", True):
            labels.reshape(-1)[1::3] = IGNORED_LABEL
        shares = make.array(softmax(make(*rows, classes, dtype="float64"), -1))
        upstream = make.values("upstream", (*rows, 1), [*value_classes.SIZES, "nan", "infinite"])
        return Sample(labels, shares, upstream).returns("bfloat16")
