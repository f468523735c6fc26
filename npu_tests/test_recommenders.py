"""The layers of click-through models, which Paddle has only for cards."""

import numpy as np

from npu_tests.families.adjust import all_gradients_together
from npu_tests.families.legacy import append, new_tensor
from npu_tests.families.sequences import as_rows, as_sequences, each
from op_test_base import OpTest, Sample, value_classes
from op_test_base.dtypes import FLOATS

from paddle import _C_ops


@all_gradients_together
class TestBatchFc(OpTest):
    """A linear layer of its own for each slot."""

    kernels, modes = ["batch_fc", "batch_fc_grad"], ["dygraph"]

    def api(self, x, weight, bias):
        return _C_ops.batch_fc(x, weight, bias)

    def reference(self, x, weight, bias):
        return x @ weight + bias[:, None]

    def reference_grad(self, upstream, x, weight, bias):
        return upstream @ weight.swapaxes(1, 2), x.swapaxes(1, 2) @ upstream, upstream.sum(1)

    def random_sample(self, make):
        typical = {"slots": 3, "rows": 5, "inner": 7, "columns": 9}
        slots, rows, inner, columns = (make.length(name, size, least=1) for name, size in typical.items())
        x = make.values("x", (slots, rows, inner), value_classes.ANY)
        return Sample(x, make(slots, inner, columns), make(slots, columns))


class TestRankAttention(OpTest):
    """An item adds up its peers' features, each times the block of parameters for their two ranks.

    A row of `offsets` has the item's rank, then a rank and a row for each peer. Ranks below 1 are absent.
    """

    kernels, differentiable = ["rank_attention", "rank_attention_grad"], [2]

    def api(self, x, offsets, parameter, ranks, max_size):
        return _C_ops.rank_attention(x, offsets, parameter, ranks, max_size)[1]

    def features(self, x, offsets, ranks):
        """[items, own rank, peer's rank, width], flattened after the items."""
        own, theirs = (
            part[..., None] == np.arange(1, ranks + 1) for part in (offsets[:, 0], offsets[:, 1::2])
        )
        return np.einsum("ia,isb,isw->iabw", own, theirs, x[offsets[:, 2::2]]).reshape(len(x), -1)

    def reference(self, x, offsets, parameter, ranks, max_size):
        return self.features(x, offsets, ranks) @ parameter

    def reference_grad(self, upstream, x, offsets, parameter, ranks, max_size):
        return None, None, self.features(x, offsets, ranks).T @ upstream

    def random_sample(self, make):
        ranks = make.choice([3, 1, 5], "max_rank")
        make.allow(1 / ranks**2)
        typical = {"items": 11, "width": 7, "columns": 5}
        items, width, columns = (make.length(name, size, least=1) for name, size in typical.items())
        offsets = make.indices(items, items, 2 * ranks + 1, dtype="int32")
        offsets[:, 0], offsets[:, 1::2] = 1 + make.indices(ranks, items), np.arange(1, ranks + 1)
        # Paddle's gradient kernel takes the peers to come in the order of their ranks.
        if not make.gradient and make.flag("peers out of order"):
            offsets[:, 1::2] = make.rng.permuted(offsets[:, 1::2], axis=1)
        if make.flag("some are absent", True):
            offsets[1::4, 0] = -1
            offsets[1:, 1::2][make(items - 1, ranks, dtype="bool")] = -1
        x, parameter = make.values("x", (items, width), value_classes.FINITE), make(ranks**2 * width, columns)
        return Sample(x, offsets, parameter, ranks, (items + 3) * make.flag("room to spare"))


class PooledSlots(OpTest):
    """Each slot has a sequence of rows for each item. A row's first columns count shows and clicks."""

    modes, dtypes = ["legacy"], [name for name in FLOATS if name != "float64"]

    def slots(self, make):
        count = make.choice([2, 1, 5], "slots")
        make.allow(1 / (4 * count))
        items, width = make.length("items", 5, least=1), 4 + make.length("width", 7)
        longest = make.choice([4, 1, 19], "longest")
        lengths = make.rng.integers(1, longest + 1, (count, items))
        lengths[:, 1::3] *= not make.flag("empty sequences", True)
        slots = [make(int(own.sum()), width) for own in lengths]
        for rows in slots:
            rows[:, :2] = np.abs(rows[:, :2])
        use_cvm = make.flag("use_cvm", True)
        attributes = {
            "use_cvm": use_cvm,
            "cvm_offset": 2,
            "pad_value": make.choice([0.0, 0.375], "pad_value"),
        }
        return slots, lengths.tolist(), make(items, 2, low=0), attributes


class TestFusedSeqpoolCvm(PooledSlots):
    kernels = ["fused_seqpool_cvm"]

    def api(self, slots, lengths, counts, **attributes):
        inputs = {"X": list(map(as_sequences, slots, lengths)), "CVM": counts}
        outputs = {"Out": [new_tensor(counts.dtype) for _ in slots]}
        return append("fused_seqpool_cvm", inputs, outputs, pooltype="SUM", **attributes)

    def reference(self, slots, lengths, counts, use_cvm, cvm_offset, pad_value):
        results = []
        for rows, own in zip(slots, lengths):
            sums = np.array([sequence.sum(0) + pad_value for sequence in each(rows, own)])
            shows, clicks = np.log1p(sums[:, :2]).T
            results.append(
                np.column_stack([shows, clicks - shows, sums[:, 2:]]) if use_cvm else sums[:, cvm_offset:]
            )
        return results

    def random_sample(self, make):
        *args, attributes = self.slots(make)
        return Sample(*args, **attributes)


class TestFusedSeqpoolCvmGrad(PooledSlots):
    """In place of a gradient, the first columns get the item's counts."""

    kernels, exact = ["fused_seqpool_cvm_grad"], True

    def api(self, slots, lengths, counts, upstream, **attributes):
        inputs = {"X": list(map(as_sequences, slots, lengths)), "CVM": counts, "Out@GRAD": upstream}
        found = [new_tensor(counts.dtype) for _ in slots]
        append("fused_seqpool_cvm_grad", inputs, {"X@GRAD": found}, pooltype="SUM", **attributes)
        for gradient, rows in zip(found, slots):
            gradient.desc.set_shape(rows.shape)
        return [as_rows(gradient, counts.dtype) for gradient in found]

    def reference(self, slots, lengths, counts, upstream, use_cvm, cvm_offset, pad_value):
        rows = (np.hstack([counts, slopes[:, cvm_offset * use_cvm :]]) for slopes in upstream)
        return [np.repeat(by_item, own, 0) for by_item, own in zip(rows, lengths)]

    def random_sample(self, make):
        slots, lengths, counts, attributes = self.slots(make)
        width = slots[0].shape[1] - counts.shape[1] * (not attributes["use_cvm"])
        return Sample(slots, lengths, counts, [make(len(counts), width) for _ in slots], **attributes)
