"""Fused attention kernels of language models. Paddle has none of them for the CPU.

A kernel may lay out its key and value caches as it likes. So the tests start from empty caches, decode a few
steps, and judge the caches by the results of the later steps.
"""

import numpy as np
from scipy.special import softmax

from op_test_base import OpTest, Sample
from op_test_base.dtypes import HALVES

import paddle.incubate.nn.functional as fused

HEADS, HEAD_SIZE = 2, 64
QKV_WIDTH = 3 * HEADS * HEAD_SIZE


def attend(query, key, value, mask=0, scale=None, causal=False):
    """Of [heads, tokens, head size]. Neighbouring heads may share their keys and values."""
    key, value = (np.repeat(array, len(query) // len(array), 0) for array in (key, value))
    scores = query @ key.swapaxes(-1, -2) * (scale or query.shape[-1] ** -0.5) + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return softmax(scores, -1) @ value


def attend_to_the_past(qkv, mask=0, size=HEAD_SIZE):
    """Of one sequence. Each token's row holds its query heads, then HEADS of keys and of values."""
    heads = np.split(qkv.reshape(len(qkv), -1, size).swapaxes(0, 1), [-2 * HEADS, -HEADS])
    return attend(*heads, mask, causal=True).swapaxes(0, 1).reshape(len(qkv), -1)


def int32_column(values):
    return np.array(values, "int32").reshape(-1, 1)


class TestBlhaGetMaxLen(OpTest):
    api = fused.blha_get_max_len
    kernels = ["blha_get_max_len"]
    dtypes = ["int32", "int64"]
    axes = "b. b. b"

    def reference(self, encoder_lengths, decoder_lengths, batch):
        return [np.array([lengths.max()], "int32") for lengths in (encoder_lengths, decoder_lengths)]

    def samples(self, make):
        for batch in (5, 1, 256, 1031):
            yield Sample(*make(2, batch, 1, low=0, high=100_000), np.ones(batch, "int32"))
        yield Sample(make.array([[0], [0]]), make.array([[3], [2**24 + 1]]), np.ones(2, "int32"))


class TestVariableLengthAttention(OpTest):
    kernels = ["variable_length_memory_efficient_attention"]
    shares_operands = True
    dtypes = [*HALVES, "float32"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in the query's shape alone

    def api(self, *arrays, kept, **attributes):
        out = fused.variable_length_memory_efficient_attention(*arrays, **attributes)
        return [out[index, :, :length] for index, length in enumerate(kept)]  # the padding may hold anything

    def reference(self, query, key, value, lengths, key_lengths, kept, mask=None, **attributes):
        return [
            attend(
                query[index, :, :rows],
                key[index, :, :columns],
                value[index, :, :columns],
                0 if mask is None else mask[index, :, :rows, :columns],
                **attributes,
            )
            for index, (rows, columns) in enumerate(zip(lengths.flat, key_lengths.flat))
        ]

    def sample(self, make, lengths, key_lengths, masked=False, heads=HEADS, **attributes):
        batch, rows, columns = len(lengths), max(lengths), max(key_lengths)
        return Sample(
            make(batch, heads, rows, HEAD_SIZE),
            *make(2, batch, HEADS, columns, HEAD_SIZE),
            int32_column(lengths),
            int32_column(key_lengths),
            kept=lengths,
            mask=make(batch, 1, rows, columns) if masked else None,
            **attributes,
        )

    def samples(self, make):
        for attributes in ({}, {"scale": 0.0625}, {"causal": True}, {"masked": True}):
            yield self.sample(make, [16, 5], [16, 5], **attributes)
        yield self.sample(make, [3, 1, 7], [17, 9, 2])
        yield self.sample(make, [33], [33], causal=True)
        yield self.sample(make, [3, 2], [5, 9], heads=3 * HEADS).named("grouped heads")

    def real_size_samples(self, make):
        for batch, heads, rows, columns in make.lengths("batch=..257 heads=2..2 rows=..4097 columns=3..8193"):
            yield self.sample(make, [rows] * batch, [columns] * batch, heads=heads)


class Decoding(OpTest):
    """int32 is the result of a quantised projection, which the kernel scales back to float16."""

    dtypes = [*HALVES, "float32", "int32"]

    def result_dtype(self, make):
        return "float16" if make.is_integer else make.dtype

    def projections(self, make, tokens, width=QKV_WIDTH):
        return make(tokens, width, low=-70_000, high=70_000) if make.is_integer else make(tokens, width)

    def dequantisation(self, make, *shape):
        if make.is_float:
            return {}
        return {"qkv_out_scale": make(*shape, low=1e-5, high=3e-5, dtype="float32"), "compute_dtype": "fp16"}

    def dequantised(self, qkv, bias, qkv_out_scale=1, compute_dtype="default"):
        return qkv * np.ravel(qkv_out_scale) + (0 if bias is None else bias.ravel())


class TestMaskedMultiheadAttention(Decoding):
    kernels = ["masked_multihead_attention"]
    updates = [0, 1]

    def api(self, steps, cache, masks, positions, bias, **attributes):
        outputs = []
        for qkv, mask, position in zip(steps, masks, positions):
            out, cache, *_ = fused.masked_multihead_attention(
                qkv, cache, bias, mask, sequence_lengths=position, **attributes
            )
            outputs.append(out)
        return outputs

    def reference(self, steps, cache, masks, positions, bias, **attributes):
        qkv = self.dequantised(np.stack(steps, 1), bias, **attributes)
        rows = [np.pad(mask[:, 0, 0], [(0, 0), (0, len(steps) - mask.shape[-1])]) for mask in masks]
        return list(np.stack(list(map(attend_to_the_past, qkv, np.stack(rows, 1))), 1))

    def samples(self, make):
        dtype, shape = self.result_dtype(make), (3, HEADS, HEAD_SIZE)
        for batch, steps, biased in ((2, 3, False), (2, 3, True), (9, 2, True), (1, 17, False)):
            yield Sample(
                [self.projections(make, batch) for _ in range(steps)],
                np.zeros((2, batch, HEADS, 32, HEAD_SIZE), dtype),
                [make(batch, 1, 1, step + 1, dtype=dtype) for step in range(steps)],
                [int32_column([step] * batch) for step in range(steps)],
                make(*shape, dtype=dtype) if biased else None,
                **self.dequantisation(make, *shape),
            ).returns(*[dtype] * steps)


class TestBlockMultiheadAttention(Decoding):
    """The first step holds all prompts, end to end; each later one holds a token of each sequence."""

    kernels = ["block_multihead_attention"]
    updates = [0, 1]
    block_size, blocks_per_sequence = 64, 2

    def api(self, steps, caches, schedules, block_tables, bias, **attributes):
        outputs = []
        for qkv, schedule in zip(steps, schedules):
            out, _, *caches = fused.block_multihead_attention(
                qkv,
                *caches,
                *schedule,
                block_tables,
                qkv_bias=bias,
                max_seq_len=self.block_size * self.blocks_per_sequence,
                block_size=self.block_size,
                **attributes,
            )
            outputs.append(out)
        return outputs

    def reference(self, steps, caches, schedules, block_tables, bias, **attributes):
        counts = [schedule[2].ravel() for schedule in schedules]
        owners = np.concatenate([np.repeat(np.arange(len(count)), count) for count in counts])
        qkv = self.dequantised(np.concatenate(steps), bias, **attributes)
        size = caches[0].shape[-1]
        out = np.zeros((len(qkv), qkv.shape[1] - 2 * HEADS * size))
        for sequence in range(len(block_tables)):
            out[owners == sequence] = attend_to_the_past(qkv[owners == sequence], size=size)
        return np.split(out, np.cumsum([len(step) for step in steps[:-1]]))

    def schedule(self, prompts, step):
        """The operator's seven arguments from seq_lens_encoder to cu_seqlens_k."""
        none = np.zeros_like(prompts)
        encoded, cached, counts = (none, prompts + step - 1, none + 1) if step else (prompts, none, prompts)
        starts = np.cumsum([0, *counts])
        padding = np.arange(len(prompts)) * self.block_size * self.blocks_per_sequence - starts[:-1]
        offsets = np.repeat(padding, counts).astype("int32"), padding.astype("int32")
        return [*map(int32_column, (encoded, cached, counts)), *offsets, *map(int32_column, (starts, starts))]

    def sample(self, make, prompts, biased=False, group=1, size=HEAD_SIZE):
        dtype, width = self.result_dtype(make), (group + 2) * HEADS * size
        schedules = [self.schedule(np.array(prompts), step) for step in range(3)]
        blocks = len(prompts) * self.blocks_per_sequence
        return Sample(
            [self.projections(make, int(schedule[2].sum()), width) for schedule in schedules],
            [np.zeros((blocks, HEADS, self.block_size, size), dtype) for _ in range(2)],
            schedules,
            make.rng.permutation(blocks).astype("int32").reshape(len(prompts), -1),
            make(width, dtype=dtype) if biased else None,
            **self.dequantisation(make, width),
        ).returns(*[dtype] * len(schedules))

    def samples(self, make):
        yield self.sample(make, [5, 3])
        yield self.sample(make, [5, 3], biased=True)
        yield self.sample(make, [63, 1, 16])  # the first prompt grows into a second block
        yield self.sample(make, [2, 4], group=2)

    def real_size_samples(self, make):
        for size in (128, 256):
            yield self.sample(make, [5, 3], group=8, size=size)
        yield self.sample(make, [9] * 33)
