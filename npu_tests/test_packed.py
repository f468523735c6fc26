"""Operators on packed sequences, as the models of Paddle 1 and 2 have them, fused ones included."""

import numpy as np
from scipy.special import expit, softmax

from npu_tests.families.adjust import FROM_ROUNDED_GATES, FROM_ROUNDED_GATES_FADING, FROM_ROUNDED_RESULT
from npu_tests.families.gradient import WithRealUpstream
from npu_tests.families.sequences import Packed, as_rows, as_sequences, each, recur
from op_test_base import OpTest, Sample, legacy_op

import paddle
from paddle import _C_ops

POOLS = {
    "SUM": lambda rows: rows.sum(0),
    "AVERAGE": lambda rows: rows.mean(0),
    "SQRT": lambda rows: rows.sum(0) / np.sqrt(len(rows)),
    "MAX": lambda rows: rows.max(0),
    "FIRST": lambda rows: rows[0],
    "LAST": lambda rows: rows[-1],
}


def pooled(x, lengths, pooltype):
    return np.array([POOLS[pooltype](rows) for rows in each(x, lengths)])


def context(x, lengths, start, count):
    """[rows, count, width]: each row's neighbours within its sequence, and zeros beyond."""
    reach = abs(start) + count
    padded = [np.pad(rows, [(reach, reach), (0, 0)]) for rows in each(x, lengths)]
    return np.concatenate(
        [
            rows[np.arange(size)[:, None] + np.arange(count) + start + reach]
            for rows, size in zip(padded, lengths)
        ]
    )


def small(make, *shape):
    """Weights that keep a gate off its flat ends."""
    return make(*shape, low=-(shape[0] ** -0.5), high=shape[0] ** -0.5)


class TestLodReset(Packed):
    kernels, exact = ["lod_reset", "lod_reset_grad"], True

    def api(self, x, lengths):
        return as_rows(as_sequences(x, lengths), x.dtype)

    def reference(self, x, lengths):
        return x


class TestSequencePool(Packed):
    kernels, op_type, outputs = ["sequence_pool", "sequence_pool_grad"], "sequence_pool", ["Out", "MaxIndex"]
    variants = [{"pooltype": name} for name in POOLS]
    reference = pooled

    def sample(self, make, lengths, width, **attributes):
        return Sample(make.distinct(sum(lengths), width), lengths, **attributes)


class TestSequenceSoftmax(Packed):
    kernels, op_type = ["sequence_softmax", "sequence_softmax_grad"], "sequence_softmax"
    tolerance = FROM_ROUNDED_RESULT

    def reference(self, x, lengths):
        return np.concatenate([softmax(rows) for rows in each(x, lengths)])

    def sample(self, make, lengths, width):
        return Sample(make(sum(lengths) * width, 1), [length * width for length in lengths])


class TestSequenceExpand(Packed):
    """Row i is repeated as often as sequence i of a second tensor is long."""

    kernels, exact = ["sequence_expand", "sequence_expand_grad"], True

    def api(self, x, lengths):
        model = as_sequences(paddle.zeros([sum(lengths), 1], x.dtype), lengths)
        return as_rows(*legacy_op("sequence_expand", ["X", "Y"], ["Out"])(x, model, ref_level=0), x.dtype)

    def reference(self, x, lengths):
        return np.repeat(x, lengths, 0)

    def sample(self, make, lengths, width):
        return Sample(make(len(lengths), width), lengths)


class TestSequenceConv(Packed):
    kernels, op_type, inputs = ["sequence_conv", "sequence_conv_grad"], "sequence_conv", ["X", "Filter"]
    variants = [
        {"contextStart": -1, "contextLength": 3},
        {"contextStart": 0, "contextLength": 3},
        {"contextStart": -1, "contextLength": 2},
    ]
    lengths = "sequences=..1025 length width=3..257"

    def reference(self, x, lengths, weight, contextStart, contextLength):
        return context(x, lengths, contextStart, contextLength).reshape(len(x), -1) @ weight

    def reference_grad(self, upstream, x, lengths, weight, contextStart, contextLength):
        taps = weight.reshape(contextLength, x.shape[1], -1)[::-1]
        of_x = np.einsum(
            "nto,tio->ni", context(upstream, lengths, 1 - contextLength - contextStart, contextLength), taps
        )
        return of_x, context(x, lengths, contextStart, contextLength).reshape(len(x), -1).T @ upstream

    def sample(self, make, lengths, width, **attributes):
        return Sample(
            make(sum(lengths), width), lengths, make(attributes["contextLength"] * width, width), **attributes
        )


class TestFusedSequenceConv(TestSequenceConv):
    kernels, op_type = ["fusion_seqconv_eltadd_relu"], "fusion_seqconv_eltadd_relu"
    inputs, outputs = ["X", "Filter", "Bias"], ["Out", "ColMat"]

    def reference(self, x, lengths, weight, bias, **attributes):
        return np.maximum(super().reference(x, lengths, weight, **attributes) + bias, 0)

    def sample(self, make, lengths, width, **attributes):
        return Sample(*super().sample(make, lengths, width, **attributes).args, make(1, width), **attributes)


class TestRowConv(Packed):
    """Each column looks ahead through a filter of its own."""

    kernels, op_type, inputs = ["row_conv", "row_conv_grad"], "row_conv", ["X", "Filter"]

    def reference(self, x, lengths, weight):
        return (context(x, lengths, 0, len(weight)) * weight).sum(1)

    def reference_grad(self, upstream, x, lengths, weight):
        of_x = (context(upstream, lengths, 1 - len(weight), len(weight)) * weight[::-1]).sum(1)
        return of_x, (context(x, lengths, 0, len(weight)) * upstream[:, None]).sum(0)

    def sample(self, make, lengths, width):
        return Sample(make(sum(lengths), width), lengths, make(3, width))


class TestMatchMatrixTensor(Packed):
    """x W y for each matrix of the weight, and each pair of rows of two sequences that belong together."""

    kernels = ["match_matrix_tensor", "match_matrix_tensor_grad"]
    lengths = "sequences=..1025 length width=3..129"

    def api(self, x, lengths, y, weight):
        operator = legacy_op("match_matrix_tensor", ["X", "Y", "W"], ["Out", "Tmp"])
        out = operator(
            as_sequences(x, lengths), as_sequences(y, [2] * len(lengths)), weight, dim_t=weight.shape[1]
        )[0]
        return as_rows(out, x.dtype)

    def reference(self, x, lengths, y, weight):
        pairs = zip(each(x, lengths), each(y, [2] * len(lengths)))
        return np.concatenate(
            [np.einsum("ia,atb,jb->tij", left, weight, right).reshape(-1, 1) for left, right in pairs]
        )

    def reference_grad(self, upstream, x, lengths, y, weight):
        parts = each(upstream, [2 * weight.shape[1] * length for length in lengths])
        upstream = np.concatenate([part.reshape(weight.shape[1], -1, 2) for part in parts], 1)
        rights = np.repeat(y.reshape(len(lengths), 2, -1), lengths, 0)
        of_y = np.add.reduceat(
            np.einsum("tij,ia,atb->ijb", upstream, x, weight), np.cumsum([0, *lengths[:-1]])
        )
        return (
            np.einsum("tij,atb,ijb->ia", upstream, weight, rights),
            of_y.reshape(y.shape),
            np.einsum("tij,ia,ijb->atb", upstream, x, rights),
        )

    def sample(self, make, lengths, width):
        return Sample(
            make(sum(lengths), width), lengths, make(2 * len(lengths), width), make(width, 4, width)
        ).together()


def click_features(x, use_cvm=True):
    """The first two columns count shows and clicks. They become logarithms, or are dropped."""
    shows, clicks = np.log1p(x[:, :2]).T
    return np.column_stack([shows, clicks - shows, x[:, 2:]])[:, 0 if use_cvm else 2 :]


class TestCvm(OpTest):
    api, kernels = _C_ops.cvm, ["cvm"]
    axes = "rw r. w=3"

    def reference(self, x, counts, use_cvm):
        return click_features(x, use_cvm)

    def samples(self, make):
        for shape, use_cvm in (((3, 17), True), ((3, 17), False), ((5, 257), True), ((16, 16), True)):
            yield Sample(make(*shape, low=0.5, high=4), make(shape[0], 2), use_cvm)


class TestCvmGrad(WithRealUpstream, TestCvm):
    """In place of the counts' gradient it passes the second tensor back, so it is no derivative."""

    forward, kernels = _C_ops.cvm, ["cvm_grad"]
    axes, random_sample = "rw rw r. w=3", None

    def reference_grad(self, upstream, x, counts, use_cvm):
        return np.hstack([counts, upstream[:, 2 * use_cvm :]])


class TestFusedPoolAndConcat(Packed):
    kernels = ["fusion_seqpool_concat"]
    variants = [{"pooltype": name} for name in ("SUM", "AVERAGE", "SQRT")]

    def api(self, tensors, lengths, *rest, **attributes):
        operator = legacy_op(self.kernels[0], ["X", "CVM"], ["Out"])
        return as_rows(
            *operator([as_sequences(x, lengths) for x in tensors], *rest, axis=1, **attributes),
            tensors[0].dtype,
        )

    def reference(self, tensors, lengths, pooltype):
        return np.hstack([pooled(x, lengths, pooltype) for x in tensors])

    def sample(self, make, lengths, width, **attributes):
        return Sample([make(sum(lengths), width, low=0) for _ in range(3)], lengths, **attributes)


class TestFusedPoolCvmAndConcat(TestFusedPoolAndConcat):
    kernels = ["fusion_seqpool_cvm_concat"]

    def reference(self, tensors, lengths, counts, pooltype):
        return np.hstack([click_features(pooled(x, lengths, pooltype)) for x in tensors])

    def sample(self, make, lengths, width, **attributes):
        return Sample(*super().sample(make, lengths, width).args, make(len(lengths), 2), **attributes)


def gru_step(gates, hidden, weight, origin_mode=False):
    """The weight's memory holds a matrix for the update and reset gates, and then one for the candidate."""
    width = len(weight)
    of_gates, of_candidate = np.split(weight.ravel(), [2 * width**2])
    update, reset = np.split(expit(gates[..., : 2 * width] + hidden @ of_gates.reshape(width, -1)), 2, -1)
    candidate = np.tanh(gates[..., 2 * width :] + (reset * hidden) @ of_candidate.reshape(width, width))
    kept = update if origin_mode else 1 - update
    return kept * hidden + (1 - kept) * candidate


class TestGruUnit(OpTest):
    kernels = ["gru_unit", "gru_unit_grad"]
    modes = ["dygraph", "static"]
    axes = "r. r. - - r=..16385"
    tolerance = FROM_ROUNDED_GATES

    def api(self, x, hidden, weight, bias, origin_mode):
        result = _C_ops.gru_unit(x, hidden, weight, bias, 2, 1, origin_mode)  # tanh and sigmoid
        return result[-1] if isinstance(result, list | tuple) else result

    def reference(self, x, hidden, weight, bias, origin_mode):
        return gru_step(x + bias, hidden, weight, origin_mode)

    def samples(self, make):
        for rows, width, origin_mode in ((3, 7, False), (3, 7, True), (131, 9, False), (16, 16, False)):
            arrays = (
                make(rows, 3 * width),
                make(rows, width),
                small(make, width, 3 * width),
                make(1, 3 * width),
            )
            yield Sample(*arrays, origin_mode).together()


class TestPackedGru(Packed):
    """The input is already multiplied by its weights."""

    kernels, op_type = ["gru", "gru_grad"], "gru"
    tolerance = FROM_ROUNDED_GATES
    inputs, outputs = (
        ["Input", "H0", "Weight", "Bias"],
        ["Hidden", "BatchGate", "BatchResetHiddenPrev", "BatchHidden"],
    )
    variants = [{}, {"is_reverse": True}, {"origin_mode": True}]
    lengths = "sequences=..257 length=..257 width=3..257"

    def reference(self, x, lengths, first, weight, bias, is_reverse=False, origin_mode=False):
        return recur(
            lambda row, hidden: [gru_step(row, hidden, weight, origin_mode)],
            x + bias,
            lengths,
            [first],
            is_reverse,
        )

    def sample(self, make, lengths, width, **attributes):
        parameters = make(len(lengths), width), small(make, width, 3 * width), make(1, 3 * width)
        return Sample(make(sum(lengths), 3 * width), lengths, *parameters, **attributes).together()


class WithInputWeight:
    """A fused layer multiplies the input by a last argument itself."""

    def reference(self, x, lengths, *parameters, **attributes):
        return super().reference(x @ parameters[-1], lengths, *parameters[:-1], **attributes)

    def sample(self, make, lengths, width, **attributes):
        x, *rest = super().sample(make, lengths, width, **attributes).args
        return Sample(make(len(x), 5), *rest, small(make, 5, x.shape[1]), **attributes).named(
            " ".join(attributes)
        )


class TestFusedGru(WithInputWeight, TestPackedGru):
    kernels, op_type = ["fusion_gru"], "fusion_gru"
    inputs = ["X", "H0", "WeightH", "Bias", "WeightX"]
    outputs = ["Hidden", "ReorderedH0", "XX", "BatchedInput", "BatchedOut"]


class TestPackedLstm(Packed):
    """The gates are the candidate, input, forget and output.

    With peepholes, their weights follow the bias.
    """

    kernels, op_type, results = ["lstm", "lstm_grad"], "lstm", 1
    tolerance = FROM_ROUNDED_GATES_FADING
    inputs, outputs = (
        ["Input", "H0", "C0", "Weight", "Bias"],
        ["Hidden", "Cell", "BatchGate", "BatchCellPreAct"],
    )
    variants = [
        {"use_peepholes": True},
        {"use_peepholes": False},
        {"use_peepholes": False, "is_reverse": True},
    ]
    lengths = "sequences=..257 length=..257 width=3..257"

    def reference(self, x, lengths, hidden, cell, weight, bias, use_peepholes, is_reverse=False):
        peepholes = np.split(bias[0, x.shape[1] :], 3) if use_peepholes else (0, 0, 0)

        def step(row, hidden, cell):
            candidate, admit, keep, emit = np.split(row + hidden @ weight + bias[0, : len(row)], 4)
            cell = expit(keep + peepholes[1] * cell) * cell + expit(admit + peepholes[0] * cell) * np.tanh(
                candidate
            )
            return expit(emit + peepholes[2] * cell) * np.tanh(cell), cell

        return recur(step, x, lengths, [hidden, cell], is_reverse)[: self.results]

    def sample(self, make, lengths, width, **attributes):
        states = make(2, len(lengths), width, low=-1, high=1)
        bias = make(1, (7 if attributes["use_peepholes"] else 4) * width, low=-0.5, high=0.5)
        return (
            Sample(
                make(sum(lengths), 4 * width),
                lengths,
                *states,
                small(make, width, 4 * width),
                bias,
                **attributes,
            )
            .together()
            .tagged("whole vectors", not width % 8)
        )


SCRATCH = ["XX", "BatchedInput", "BatchedHidden", "BatchedCell", "ReorderedH0", "ReorderedC0"]


class TestFusedLstm(WithInputWeight, TestPackedLstm):
    kernels, op_type, results = ["fusion_lstm"], "fusion_lstm", 2
    inputs, outputs = (
        ["X", "H0", "C0", "WeightH", "Bias", "WeightX"],
        ["Hidden", "Cell", *SCRATCH, "CheckedCell"],
    )


class TestFusedEmbeddingLstm(TestPackedLstm):
    """Each row of the table is the gates' input for one id, with the bias already added."""

    kernels, results = ["fused_embedding_fc_lstm"], 2

    def api(self, ids, lengths, *parameters, **attributes):
        operator = legacy_op(
            self.kernels[0],
            ["Ids", "H0", "C0", "WeightH", "Bias", "Embeddings"],
            ["Hidden", "Cell", *SCRATCH],
        )
        return [
            as_rows(result, parameters[0].dtype)
            for result in operator(as_sequences(ids, lengths), *parameters, **attributes)[:2]
        ]

    def reference(self, ids, lengths, hidden, cell, weight, bias, table, **attributes):
        return super().reference(
            table[ids[:, 0]] - bias[:, : table.shape[1]], lengths, hidden, cell, weight, bias, **attributes
        )

    def sample(self, make, lengths, width, **attributes):
        _, *rest = super().sample(make, lengths, width, **attributes).args
        return Sample(make.indices(11, sum(lengths), 1), *rest, make(11, 4 * width), **attributes)


class TestAttentionLstm(Packed):
    """Each step attends to the whole sequence, by its rows and the last cell.

    The gates are forget, input, output, candidate.
    """

    kernels, op_type, results = ["attention_lstm"], "attention_lstm", 2
    inputs = ["X", "H0", "C0", "AttentionWeight", "LSTMWeight", "LSTMBias"]
    outputs = ["Hidden", "Cell", "AttentionedX", "AttentionFCOut", "LSTMX", "LSTMOUT"]
    lengths = "sequences=..257 length=..257 width=3..257"

    def reference(self, x, lengths, hidden, cell, attention, weight, bias):
        def step(sequence, hidden, cell):
            rows = each(x, lengths)[sequence]
            scores = np.maximum(rows @ attention[: x.shape[1], 0] + cell @ attention[x.shape[1] :, 0], 0)
            keep, admit, emit, candidate = np.split(
                np.append(hidden, softmax(scores) @ rows) @ weight + bias[0], 4
            )
            cell = expit(keep) * cell + expit(admit) * np.tanh(candidate)
            return expit(emit) * np.tanh(cell), cell

        return recur(step, np.repeat(np.arange(len(lengths)), lengths), lengths, [hidden, cell])

    def sample(self, make, lengths, width):
        states = make(2, len(lengths), width, low=-1, high=1)
        weights = (
            small(make, 5 + width, 1),
            small(make, 5 + width, 4 * width),
            make(1, 4 * width, low=-0.5, high=0.5),
        )
        return Sample(make(sum(lengths), 5), lengths, *states, *weights)


class TestAddPositionEncoding(OpTest):
    kernels = ["add_position_encoding", "add_position_encoding_grad"]
    axes = "btW W=4 t=..257"

    def api(self, x, alpha, beta):
        return _C_ops.add_position_encoding(x, alpha, beta)

    def reference(self, x, alpha, beta):
        angles = np.arange(x.shape[1])[:, None] / 10000 ** np.linspace(0, 1, x.shape[2] // 2)
        return alpha * x + beta * np.hstack([np.sin(angles), np.cos(angles)])

    def samples(self, make):
        for shape, alpha, beta in (
            ((3, 5, 6), 1.0, 1.0),
            ((3, 5, 6), 0.375, -1.5),
            ((2, 17, 34), 1.5, 0.5),
            ((1, 16, 16), 1.0, 1.0),
        ):
            yield Sample(make(*shape), alpha, beta)
