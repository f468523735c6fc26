"""Flash attention and its gradient. Paddle has neither for the CPU."""

import numpy as np

from npu_tests.families.attention import attention, attention_grad, by_sequence
from op_test_base import OpTest, Sample, device_test
from op_test_base.dtypes import HALVES, widen

import paddle
from paddle.nn.functional.flash_attention import flash_attn_unpadded


class FlashAttention(OpTest):
    """Declared causal samples are square: versions of flash attention align other masks differently."""

    dtypes = [*HALVES, "float32"]
    shares_operands = True

    def check_either_alignment(self, make, sample):
        """The first query may stand at the first key, or the last at the last. The gradients must agree."""
        upstream = make(*sample.args[0].shape)
        seen = self.observe(self.api, sample.wrt(0, 1, 2), "dygraph", [upstream])
        arrays = list(map(widen, sample.args))
        readings = [{**sample.kwargs, "from_the_first": each} for each in (False, True)]
        reading = min(
            readings, key=lambda each: abs(self.reference(*arrays, **each) - widen(seen.outputs[0])).sum()
        )
        self.assert_close(seen.outputs[0], self.reference(*arrays, **reading), dtype=make.dtype)
        for at, gradient in enumerate(self.reference_grad(widen(upstream), *arrays, **reading)[:3]):
            self.assert_close(seen.gradients[at], gradient, f"the gradient of input {at}", dtype=make.dtype)


class TestFlashAttn(FlashAttention):
    kernels = ["flash_attn", "flash_attn_grad"]
    differentiable = [0, 1, 2]
    reference = staticmethod(attention)

    def api(self, query, key, value, mask=None, causal=False):
        # The functions of paddle.nn choose this kernel only on the devices that they know.
        return paddle._C_ops.flash_attn(query, key, value, None, mask, 0.0, causal, False, False, "")[0]

    def reference_grad(self, upstream, *arrays, **attributes):
        return attention_grad(upstream, *arrays, **attributes) + [None] * ("mask" in attributes)

    def sample(self, make, batch, queries, keys, heads=2, key_heads=2, size=32, **attributes):
        return Sample(make(batch, queries, heads, size), *make(2, batch, keys, key_heads, size), **attributes)

    def samples(self, make):
        yield self.sample(make, 2, 5, 5)
        yield self.sample(make, 2, 5, 5, causal=True)
        yield self.sample(make, 2, 3, 17, mask=make(2, 1, 3, 17))
        yield self.sample(make, 2, 3, 17, mask=make(2, 2, 3, 17)).named("a mask for each head")
        yield self.sample(make, 2, 4, 4, heads=6, causal=True).named("grouped heads")
        yield self.sample(make, 1, 131, 131, heads=1, key_heads=1, size=64, causal=True).named(
            "several tiles"
        )
        yield self.sample(make, 1, 1, 1031, key_heads=1, size=128).named("one query, many keys")
        query, key, value = make(3, 1, 5, 2, 32)
        yield Sample(query, key, value, mask=make(1, 1, 5, 5, low=96, high=100)).named("exp overflows")
        yield self.sample(make, 1, 3, 3, heads=1, key_heads=1, size=40)
        query = make(1, 5, 2, 32)
        query[0, 1, 0, 0] = np.nan
        yield Sample(query, key, value).named("nan")

    def real_size_samples(self, make):
        for batch, heads, queries, keys in make.lengths("batch=1 heads=1 queries=2 keys=2"):
            yield self.sample(make, batch, queries, keys, heads, heads, size=8)
        yield self.sample(make, 1, 513, 513, 1, 1, size=8, causal=True)
        for size in (64, 72, 80, 88, 96, 104, 112, 128, 160, 192, 256):  # a kernel is compiled for each
            yield self.sample(make, 1, 3, 5, size=size)

    @device_test(kernels, FlashAttention.dtypes, quick=False)
    def test_causal_with_more_keys(self, make):
        for queries, keys in ((1, 17), (3, 17), (5, 131)):
            self.check_either_alignment(make, self.sample(make, 2, queries, keys, heads=4, causal=True))


class TestFlashAttnUnpadded(FlashAttention):
    """The sequences of a batch lie end to end."""

    kernels = ["flash_attn_unpadded", "flash_attn_unpadded_grad"]

    def api(self, *arrays, longest, scale, causal):
        return flash_attn_unpadded(*arrays, *longest, scale, causal=causal)[0]

    def reference(self, query, key, value, *starts, longest, **attributes):
        return np.concatenate(
            [attention(*part, **attributes) for part in by_sequence([query], [key, value], *starts)]
        )

    def reference_grad(self, upstream, query, key, value, *starts, longest, **attributes):
        parts = by_sequence([upstream, query], [key, value], *starts)
        return [
            *map(np.concatenate, zip(*(attention_grad(*part, **attributes) for part in parts))),
            None,
            None,
        ]

    def sample(self, make, queries, keys, heads=2, key_heads=2, size=32, scale=0.125, causal=False):
        starts = [np.cumsum([0, *lengths], dtype="int32") for lengths in (queries, keys)]
        arrays = make(sum(queries), heads, size), *make(2, sum(keys), key_heads, size)
        return Sample(*arrays, *starts, longest=(max(queries), max(keys)), scale=scale, causal=causal)

    def samples(self, make):
        for attributes in ({}, {"causal": True}, {"scale": 0.25}, {"heads": 4}):
            yield self.sample(make, [5, 1, 3], [5, 1, 3], **attributes)
        yield self.sample(make, [3, 1, 7], [17, 9, 3], heads=1, key_heads=1, size=40)
        yield self.sample(make, [2, 131], [2, 131], causal=True).named("several tiles")

    def real_size_samples(self, make):
        for batch, heads, queries, keys in make.lengths("batch=1..1025 heads=1 queries=2 keys=2"):
            yield self.sample(make, [queries] * batch, [keys] * batch, heads, heads, size=8)
        for size in (64, 128, 256):
            yield self.sample(make, [3, 2], [5, 2], size=size)

    @device_test(kernels, FlashAttention.dtypes, quick=False)
    def test_causal_with_more_keys(self, make):
        self.check_either_alignment(make, self.sample(make, [3, 1, 7], [17, 9, 7], heads=4, causal=True))
