"""The packed, sparse and newer forms of flash attention, and the attention kernels of other libraries."""

import numpy as np
from scipy.special import softmax

from npu_tests.families.adjust import FROM_ROUNDED_RESULT
from npu_tests.families.attention import (
    attention,
    attention_grad,
    by_sequence,
    draw_queries,
    draw_sizes,
    starts_of,
    uneven_lengths,
    weights_and_slopes,
)
from op_test_base import OpTest, Sample, value_classes
from op_test_base.dtypes import HALVES

import paddle
import paddle.incubate.nn.functional as fused
from paddle import _C_ops

UP_TO_FLOAT32 = [*HALVES, "float32"]


def operands(make, batch, queries, keys, heads, key_heads, size):
    return draw_queries(make, batch, queries, heads, size), *make(2, batch, keys, key_heads, size)


def draw_cached(make):
    """How many more keys there are than queries."""
    return make.choice([0, 3, 130], "cached keys")


def flashmask(bounds, heads, causal):
    """As terms for the scores. Each key hides from the queries between its bounds, or beyond a single one."""
    rows = np.arange(bounds.shape[2])[:, None]
    past = [rows >= bound[:, :, None] for bound in np.moveaxis(bounds, -1, 0)]
    hidden = past[0] | ~past[1] if len(past) == 2 and not causal else np.logical_xor.reduce(past)
    return np.repeat(np.where(hidden, -np.inf, 0), heads // bounds.shape[1], 1)


class TestFlashmaskAttention(OpTest):
    kernels = ["flashmask_attention", "flashmask_attention_grad"]
    dtypes = UP_TO_FLOAT32

    def api(self, query, key, value, bounds, causal):
        return _C_ops.flashmask_attention(query, key, value, bounds, None, 0.0, causal, False, False, "")[0]

    def reference(self, query, key, value, bounds, causal, **scale):
        mask = flashmask(bounds, query.shape[2], causal)
        return attention(query, key, value, mask=mask, causal=causal, **scale)

    def reference_grad(self, upstream, query, key, value, bounds, causal, **scale):
        mask = flashmask(bounds, query.shape[2], causal)
        return [*attention_grad(upstream, query, key, value, mask=mask, causal=causal, **scale), None]

    def random_sample(self, make):
        batch, tokens, heads, key_heads, size = draw_sizes(make)
        causal, has_ends = make.flag("causal", True), make.flag("ranges have ends")
        shape, keys = (
            (2, batch, key_heads if make.flag("a mask for each head") else 1, tokens),
            np.arange(tokens),
        )
        # Every token sees itself: one range lies below the diagonal, and one above it.
        below = np.sort(make.rng.integers(keys + 1, tokens + 1, shape), 0)
        above = np.sort(make.rng.integers(0, keys + 1, shape), 0)
        bounds = [*below, *above] if has_ends else [below[1], above[0]]
        bounds = np.stack(bounds[: len(bounds) // 2] if causal else bounds, -1).astype("int32")
        return Sample(*operands(make, batch, tokens, tokens, heads, key_heads, size), bounds, causal)


class TestFlashmaskAttentionV2(TestFlashmaskAttention):
    kernels = ["flashmask_attention_v2", "flashmask_attention_v2_grad"]
    dtypes = HALVES

    def api(self, query, key, value, bounds, causal, scale):
        return _C_ops.flashmask_attention_v2(query, key, value, bounds, None, scale, causal)[0]

    def random_sample(self, make):
        return Sample(*super().random_sample(make).args, scale=make.choice([0.125, 0.375], "scale"))


def unpacked(qkv):
    """Of [..., group + 2, key heads, size]. The heads of queries count through both axes."""
    queries = qkv[..., :-2, :, :].reshape(*qkv.shape[:-3], -1, qkv.shape[-1])
    return queries, qkv[..., -2, :, :], qkv[..., -1, :, :]


def packed(query, key, value):
    slots = query.reshape(*key.shape[:-2], -1, *key.shape[-2:])
    return np.concatenate([slots, np.stack([key, value], -3)], -3)


class TestFlashAttnQkvpacked(OpTest):
    kernels = ["flash_attn_qkvpacked", "flash_attn_qkvpacked_grad"]
    dtypes = UP_TO_FLOAT32
    differentiable = [0]

    def api(self, qkv, mask, causal):
        return _C_ops.flash_attn_qkvpacked(qkv, None, mask, 0.0, causal, False, False, "")[0]

    def reference(self, qkv, mask, causal):
        return attention(*unpacked(qkv), mask=mask, causal=causal)

    def reference_grad(self, upstream, qkv, mask, causal):
        return [packed(*attention_grad(upstream, *unpacked(qkv), mask=mask, causal=causal)), None]

    def random_sample(self, make):
        batch, tokens, heads, key_heads, size = draw_sizes(make)
        form = make.choice(["causal", "whole", "masked"], "mask")
        mask = make(batch, 1, tokens, tokens) if form == "masked" else None
        qkv = packed(*operands(make, batch, tokens, tokens, heads, key_heads, size))
        return Sample(qkv, mask, form == "causal")


class TestFlashAttnVarlenQkvpacked(OpTest):
    """With padding, each sequence takes the room of the longest, and the rest of its result is free."""

    kernels = ["flash_attn_varlen_qkvpacked", "flash_attn_varlen_qkvpacked_grad"]
    dtypes = UP_TO_FLOAT32

    def api(self, qkv, starts, rows, longest, is_padded, scale, causal):
        out = _C_ops.flash_attn_varlen_qkvpacked(
            qkv, starts, starts, None, None, longest, longest, scale, 0.0, causal, False, False, "", is_padded
        )[0]
        return paddle.gather(out, rows) if is_padded else out

    def reference(self, qkv, starts, rows, longest, is_padded, **attributes):
        parts = np.split(qkv[rows], starts[1:-1])
        return np.concatenate([attention(*unpacked(part), **attributes) for part in parts])

    def reference_grad(self, upstream, qkv, starts, rows, longest, is_padded, **attributes):
        gradient = np.zeros_like(qkv)
        for own, part in by_sequence([rows], [upstream], starts, starts):
            gradient[own] = packed(*attention_grad(part, *unpacked(qkv[own]), **attributes))
        return [gradient, None, None]

    def random_sample(self, make):
        batch, longest, heads, key_heads, size = draw_sizes(make, most=515)
        lengths, is_padded = uneven_lengths(batch + 1, longest), make.flag("padded")
        rows = (
            np.flatnonzero(np.arange(longest) < lengths[:, None]) if is_padded else np.arange(lengths.sum())
        )
        total = len(lengths) * longest if is_padded else len(rows)
        qkv = packed(*operands(make, 1, total, total, heads, key_heads, size))[0]
        scale, causal = make.choice([0.125, 0.375], "scale"), make.flag("causal", True)
        return Sample(qkv, starts_of(lengths), rows, longest, is_padded, scale=scale, causal=causal)


def draw_v3_attributes(make):
    forms = {
        "causal": (True, -1, -1),
        "whole": (False, -1, -1),
        "sliding": (True, 2, 0),
        "band": (False, 1, 2),
    }
    return {
        **dict(zip(("causal", "left", "right"), make.choice(forms, "window"))),
        "scale": make.choice([0.125, 0.375], "scale"),
        "softcap": make.choice([0.0, 1.5], "softcap"),
    }


class TestFlashAttnV3(OpTest):
    kernels = ["flash_attn_v3", "flash_attn_v3_grad"]
    dtypes = HALVES
    reference, reference_grad = staticmethod(attention), staticmethod(attention_grad)

    def api(self, *arrays, scale, causal, left, right, softcap):
        return _C_ops.flash_attn_v3(
            *arrays, *[None] * 4, scale, causal, left, right, softcap, 1, False, False, 0
        )[0]

    def random_sample(self, make):
        batch, tokens, *heads = draw_sizes(make)
        keys = tokens + (draw_cached(make) if batch + heads[0] < 12 else 1)
        return Sample(*operands(make, batch, tokens, keys, *heads), **draw_v3_attributes(make))


class TestFlashAttnV3Varlen(OpTest):
    kernels = ["flash_attn_v3_varlen", "flash_attn_v3_varlen_grad"]
    dtypes = HALVES

    def api(self, *arrays, longest, scale, causal, left, right, softcap):
        return _C_ops.flash_attn_v3_varlen(
            *arrays, *[None] * 6, *longest, scale, causal, left, right, softcap, 1, False, False, 0
        )[0]

    def reference(self, query, key, value, *starts, longest, **attributes):
        parts = by_sequence([query], [key, value], *starts)
        return np.concatenate([attention(*part, **attributes) for part in parts])

    def reference_grad(self, upstream, query, key, value, *starts, longest, **attributes):
        parts = by_sequence([upstream, query], [key, value], *starts)
        return [
            *map(np.concatenate, zip(*(attention_grad(*part, **attributes) for part in parts))),
            None,
            None,
        ]

    def random_sample(self, make):
        batch, longest, heads, key_heads, size = draw_sizes(make, most=515)
        queries = uneven_lengths(batch + 1, longest)
        keys = queries + np.eye(len(queries), dtype=int)[1] * draw_cached(make)
        return Sample(
            draw_queries(make, queries.sum(), heads, size),
            *make(2, keys.sum(), key_heads, size),
            starts_of(queries),
            starts_of(keys),
            longest=(longest, int(keys.max())),
            **draw_v3_attributes(make),
        )


class TestCalcReducedAttnScores(OpTest):
    """A device lays out the logarithms of the denominators as it likes, so they come from its flash_attn."""

    kernels = ["calc_reduced_attn_scores"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    dtypes = HALVES

    def api(self, query, key):
        logarithms = _C_ops.flash_attn(query, key, key, None, None, 0.0, False, False, False, "")[2]
        return _C_ops.calc_reduced_attn_scores(query, key, logarithms)

    def reference(self, query, key):
        return weights_and_slopes(query, key)[0].sum(-2, keepdims=True)

    def random_sample(self, make):
        batch, tokens, *heads = draw_sizes(make)
        keys = tokens + (draw_cached(make) if batch + heads[0] < 12 else 1)
        return Sample(*operands(make, batch, tokens, keys, *heads)[:2]).returns("float32")


class TestFusedDotProductAttention(OpTest):
    kernels = ["fused_dot_product_attention", "fused_dot_product_attention_grad"]
    dtypes = UP_TO_FLOAT32
    modes = ["dygraph"]  # Paddle has no function that puts it into a program
    differentiable = [0, 1, 2]
    reference = staticmethod(attention)

    def api(self, query, key, value, mask, causal, scale):
        return fused.fused_dot_product_attention(query, key, value, mask, 0.0, causal, scale)

    def reference_grad(self, upstream, *arrays, **attributes):
        return [*attention_grad(upstream, *arrays, **attributes), None]

    def random_sample(self, make):
        batch, tokens, heads, key_heads, size = draw_sizes(make)
        form = make.choice(["causal", "whole", "one mask", "a mask for each head"], "mask")
        keys = tokens + 3 * (
            form != "causal"
        )  # cuDNN and flash attention align other causal masks differently
        masks = {"one mask": (1, 1), "a mask for each head": (batch, heads)}
        return Sample(
            *operands(make, batch, tokens, keys, heads, key_heads, size),
            mask=make(*masks[form], tokens, keys) if form in masks else None,
            causal=form == "causal",
            scale=make.choice([0.125, 0.375], "scale"),
        ).together()  # for one gradient alone, Paddle crashes before it comes to the kernel


class TestQkvUnpackMha(OpTest):
    """One step of decoding. Paddle's kernel gives every head keys of its own, and never reads its mask."""

    kernels = ["qkv_unpack_mha"]
    dtypes = UP_TO_FLOAT32
    modes = ["static"]
    reference = staticmethod(attention)

    def api(self, query, key, value):
        return _C_ops.qkv_unpack_mha(query, key, value, None)

    def random_sample(self, make):
        make.allow(1 / 32)
        batch, heads = (make.length(name, 2, least=1, minor=True) for name in ("batch", "heads"))
        keys = make.length("keys", 5, least=1)
        size = make.choice([16, 32, 64, 80, 96, 128, 192], "head size", minor=True)
        return Sample(*operands(make, batch, 1, keys, heads, heads, size))


class TestMultiheadMatmul(OpTest):
    kernels = ["multihead_matmul"]
    dtypes = UP_TO_FLOAT32
    modes = ["static"]

    def api(self, x, weight, bias, mask, scale, heads):
        return _C_ops.multihead_matmul(x, weight, bias, mask, False, True, False, scale, heads)

    def reference(self, x, weight, bias, mask, scale, heads):
        qkv = (np.tensordot(x, weight, 1) + bias).reshape(*x.shape[:2], 3, heads, -1)
        return attention(*np.moveaxis(qkv, 2, 0), mask=mask, scale=scale).reshape(x.shape)

    def random_sample(self, make):
        batch, tokens, heads, _, size = draw_sizes(make, (2, 6, 17, 64), most=67)
        masks = {"whole": (batch, heads, tokens), "of padding": (batch, 1, 1), "shared": (1, 1, tokens)}
        shape, width = make.choice({**masks, "none": None}, "mask"), heads * size
        reach = 2 / width**0.5
        return Sample(
            draw_queries(make, batch, tokens, width),
            make(width, 3, width, low=-reach, high=reach),
            make(3, width),
            shape and make(*shape, tokens),
            make.choice([0.125, 0.375], "scale"),
            heads,
        )


class TestFusedSoftmaxMaskUpperTriangle(OpTest):
    """Paddle's kernel takes squares of whole warps."""

    api = paddle.incubate.softmax_mask_fuse_upper_triangle
    kernels = ["fused_softmax_mask_upper_triangle", "fused_softmax_mask_upper_triangle_grad"]
    tolerance = FROM_ROUNDED_RESULT
    dtypes = UP_TO_FLOAT32

    def reference(self, x):
        is_seen = np.tri(x.shape[-1])
        return np.where(is_seen, softmax(np.where(is_seen, x, -np.inf), -1), 0)

    def reference_grad(self, upstream, x):
        shares = self.reference(x)
        return shares * (upstream - (shares * upstream).sum(-1, keepdims=True))

    def random_sample(self, make):
        shapes = [(2, 1, 32), (1, 3, 64), (1, 1, 96), (1, 1, 288), (17, 2, 32)]
        *leading, tokens = make.choice(shapes, "batch, heads and tokens", minor=True)
        kinds = [] if make.gradient else ["negative", "far from 0", "nan", *value_classes.SIZES]
        return Sample(make.values("x", (*leading, tokens, tokens), kinds))


class TestFusedTokenPrune(OpTest):
    """It keeps the tokens that get the most attention, as many as the new mask has rows."""

    kernels = ["fused_token_prune"]
    dtypes = ["float32", "float64"]
    modes = ["dygraph"]  # Paddle has no function that puts it into a program
    exact = True

    def api(self, *arguments):
        return _C_ops.fused_token_prune(*arguments)

    def reference(self, shares, x, mask, new_mask, keep_first, keep_order):
        totals = np.where(mask >= 0, shares, 0).sum((1, 2))
        if keep_first:
            totals[:, 0] = np.inf
        kept = np.argsort(-totals)[:, : new_mask.shape[2]]
        kept = np.sort(kept) if keep_order else kept
        return np.take_along_axis(x, kept[..., None], 1), kept

    def random_sample(self, make):
        make.allow(1 / 16)
        tokens = make.length("tokens", 7, least=1, most=259, minor=True)
        batch, heads = make.length("batch", 2, least=1, most=259, minor=True), make.choice([2, 1], "heads")
        kept, shape = make.integer("kept", 4, 1, tokens, minor=True), (batch, heads, tokens, tokens)
        # Whole numbers and one fraction for each token: no totals are equal, and none is rounded.
        shares, mask = np.round(make(*shape, low=0, high=4)), np.round(make(*shape))
        shares[:, 0, 0] += make.rng.permutation(tokens) / 512
        mask[:, 0, 0] = 0
        x = make.values("x", (batch, tokens, make.length("width", least=1, minor=True)), ["nan", "infinite"])
        flags = make.flag("keeps the first", True), make.flag("keeps the order")
        return Sample(shares, x, mask, make(batch, heads, kept, kept), *flags)
