"""The fused kernels have no CPU version, so their tests and the simulator's kernels check each other.

Every test must pass on the sound simulator and fail on a wrong kernel. As a third opinion, references must
equal the same computation in plain Paddle operators.
"""

import unittest

import numpy as np
import pytest

from npu_tests import test_attention, test_fused, test_llm_attention, test_llm_layers
from op_test_base import OpTest, Sample
from op_test_base.backend import cpu, internals
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.core.call import flatten
from op_test_base.dtypes import widen
from op_test_base.sampling.make import Make
from op_test_base.sim import control
from op_test_base.sources.declared.description import function_of
from op_test_base.sources.declared.plan import Plan

import paddle
import paddle.nn.functional as F

HEADS, HEAD_SIZE = test_attention.HEADS, test_attention.HEAD_SIZE


def rms_norm(x, weight, epsilon):
    return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def projected(x, bias, scales):
    x = x.astype("float64") if scales is None else x.astype("float64") * scales.flatten()
    return x if bias is None else x + bias.flatten()


def bias_act(x, bias, scales=None, act_method="gelu", compute_dtype=None):
    x = projected(x, bias, scales)
    gate, value = x.chunk(2, -1)
    return {"gelu": F.gelu(x), "geglu": F.gelu(gate) * value, "swiglu": F.silu(gate) * value}[act_method]


def gemm_epilogue(x, y, bias, trans_x=False, trans_y=False, activation="none"):
    out = paddle.matmul(x, y, trans_x, trans_y) + bias
    return out if activation == "none" else getattr(F, activation)(out)


def param_grad_add(x, upstream, of_weight=None, of_bias=None, multi_precision=False, has_bias=True):
    parameters = [
        paddle.zeros(shape, "float64") for shape in ([x.shape[-1], upstream.shape[-1]], upstream.shape[-1:])
    ]
    for parameter in parameters:
        parameter.stop_gradient = False
    gradients = paddle.grad(x @ parameters[0] + parameters[1], parameters, upstream)
    return [new if old is None else new + old for new, old in zip(gradients, (of_weight, of_bias))][
        : 1 + has_bias
    ]


def get_max_len(encoder, decoder, batch):
    return encoder.max(0), decoder.max(0)


def variable_length_attention(
    query, key, value, lengths, key_lengths, kept, mask=None, scale=None, causal=False
):
    """Masks the padding, where the reference cuts it off."""
    shared = paddle.arange(query.shape[1]) * HEADS // query.shape[1]
    key, value = key.index_select(shared, 1), value.index_select(shared, 1)
    scores = paddle.matmul(query, key, transpose_y=True) * (scale or HEAD_SIZE**-0.5)
    visible = paddle.arange(key.shape[2], dtype="int32") < key_lengths.reshape([-1, 1, 1, 1])
    visible = visible.astype("float64").expand(scores.shape)
    scores = scores + (visible.tril() if causal else visible).log()
    out = F.softmax(scores if mask is None else scores + mask) @ value
    return [out[index, :, :length] for index, length in enumerate(kept)]


def decode_token(qkv, past, mask=0.0):
    """Keeps a cache, where the references attend to the whole sequence at once."""
    heads = qkv.reshape([-1, HEAD_SIZE])
    past.append(heads[-2 * HEADS :].reshape([2, HEADS, HEAD_SIZE]))
    keys, values = paddle.stack(past, 2)
    scores = (
        paddle.matmul(heads[: -2 * HEADS].reshape([HEADS, -1, HEAD_SIZE]), keys, transpose_y=True)
        * HEAD_SIZE**-0.5
    )
    return (F.softmax(scores + mask) @ values).flatten()


def masked_attention(steps, cache, masks, positions, bias, qkv_out_scale=None, compute_dtype=None):
    pasts = [[] for _ in range(cache.shape[1])]
    for qkv, mask, position in zip(steps, masks, positions):
        assert position.flatten().tolist() == [len(past) for past in pasts]
        yield paddle.stack(list(map(decode_token, projected(qkv, bias, qkv_out_scale), pasts, mask)))


def block_attention(steps, caches, schedules, block_tables, bias, qkv_out_scale=None, compute_dtype=None):
    """Finds each token's sequence and place from the offsets, as a kernel does."""
    pasts, longest = [[] for _ in block_tables], block_tables.shape[1] * caches[0].shape[2]
    for qkv, (_, cached, _, padding_offsets, *_) in zip(steps, schedules):
        rows = []
        for token, row in enumerate(projected(qkv, bias, qkv_out_scale)):
            sequence, place = divmod(token + int(padding_offsets[token]), longest)
            assert int(cached[sequence, 0]) + place == len(pasts[sequence])
            rows.append(decode_token(row, pasts[sequence]))
        yield paddle.stack(rows)


COMPOSED = {
    test_fused.TestRmsNorm: rms_norm,
    test_fused.TestFusedBiasAct: bias_act,
    test_fused.TestFusedGemmEpilogue: gemm_epilogue,
    test_fused.TestFusedLinearParamGradAdd: param_grad_add,
    test_attention.TestBlhaGetMaxLen: get_max_len,
    test_attention.TestVariableLengthAttention: variable_length_attention,
    test_attention.TestMaskedMultiheadAttention: lambda *args, **kwargs: list(
        masked_attention(*args, **kwargs)
    ),
    test_attention.TestBlockMultiheadAttention: lambda *args, **kwargs: list(
        block_attention(*args, **kwargs)
    ),
}


def each_dtype(classes, but=()):
    pairs = [(owner, dtype) for owner in classes for dtype in owner.dtypes if dtype not in but]
    return pytest.mark.parametrize("owner, dtype", pairs)


@each_dtype(COMPOSED, but=["bfloat16", "float32", "float64"])
def test_reference_equals_plain_operators(owner, dtype):
    test = owner()
    for sample in test.samples(Make(dtype, seed=0)):
        arrays = [widen(array) for _, _, array in sample.arrays()]
        expected = flatten(sample.call(function_of(test, "reference"), arrays))
        with dygraph_on(cpu()):
            got = flatten(sample.call(COMPOSED[owner], [paddle.to_tensor(array) for array in arrays]))
        for tensor, array in zip(got, expected, strict=True):
            assert tuple(tensor.shape) == array.shape
            np.testing.assert_allclose(tensor.numpy(), array, rtol=1e-6, atol=1e-7, err_msg=repr(sample))


SHIPPED = [
    test
    for module in (test_attention, test_fused, test_llm_attention, test_llm_layers)
    for suite in unittest.defaultTestLoader.loadTestsFromModule(module)
    for test in suite
]


@pytest.mark.parametrize("test", SHIPPED, ids=lambda test: test.id().partition(".")[2])
def test_it_passes_on_the_sound_kernel_and_fails_on_a_wrong_one(verdict, test, monkeypatch):
    monkeypatch.setattr(Plan, "real_size_calls", lambda _: ())  # they take ten times as long as the rest
    owner, method = type(test), test._testMethodName
    kernel = owner.kernels[method.startswith("test_grad")]
    with control.noise(1):
        sound = verdict(owner, method)
    if sound.status == "unsupported" and paddle.__version__ != "3.3.1":
        pytest.skip(sound.message)
    assert sound.status == "pass", sound.message
    assert verdict(owner, method, f"{kernel}:garbage").status == "fail"


def test_top_p_sampling_follows_its_seeds(on_the_npu):
    probabilities, top_p = paddle.full([32, 64], 1 / 64), paddle.ones([32])

    def draw(**seeds):
        return paddle.tensor.top_p_sampling(probabilities, top_p, **seeds)[1].flatten().tolist()

    assert draw() != draw() and draw(seed=1) == draw(seed=1) != draw(seed=2)
    by_row = draw(topp_seed=paddle.arange(32) % 16)
    assert by_row[:16] == by_row[16:] and len(set(by_row)) > 1


def test_an_argument_that_is_not_simulated_is_refused(on_the_npu):
    x = paddle.ones([1, 2, 1, 8])
    with pytest.raises(NotImplementedError, match="lacks dropout"):
        paddle._C_ops.flash_attn(x, x, x, None, None, 0.5, False, False, False, "")


def test_nucleus_equals_sorting_and_summing():
    for sample in test_fused.TestTopPSampling().samples(Make("float64", seed=0)):
        with dygraph_on(cpu()):
            probabilities, top_p = map(paddle.to_tensor, sample.args)
            ranked, order = probabilities.topk(probabilities.shape[1])
            wanted = (ranked.cumsum(1) - ranked < top_p.unsqueeze(1)).numpy()
        assert (np.take_along_axis(test_fused.nucleus(*sample.args), order.numpy(), 1) == wanted).all()


@pytest.mark.parametrize(
    "score, token, complaint",
    [(0.5, 3, "out of range"), (0.125, 0, "beyond top_p"), (0.5, 2, "not its token's")],
)
def test_top_p_sampling_rejects_a_wrong_draw(score, token, complaint):
    arguments = np.array([[0.125, 0.5, 0.375]]), np.array([0.75])
    verify = test_fused.TestTopPSampling().verify
    verify([np.array([[0.375]]), np.array([[2]])], *arguments)
    with pytest.raises(AssertionError, match=complaint):
        verify([np.array([[score]]), np.array([[token]])], *arguments)


@pytest.mark.parametrize("is_fatal", [False, True])
def test_a_failure_is_not_put_to_a_cpu_kernel_that_the_processor_cannot_run(verdict, monkeypatch, is_fatal):
    monkeypatch.setattr(internals.registry, "fatal_cpu_kernels", lambda: frozenset(["layer_norm"] * is_fatal))
    places = set()

    class LayerNorm(OpTest):
        kernels, dtypes, modes = ["layer_norm", "layer_norm_grad"], ["float32"], ["dygraph"]

        def api(self, x):
            places.add("cpu" if x.place.is_cpu_place() else "npu")
            return paddle.nn.functional.layer_norm(x, x.shape[1:])

        def reference(self, x):
            return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

        def samples(self, make):
            yield Sample(make(3, 5))

    assert verdict(LayerNorm, "test_grad_float32").status == "pass"
    wrong = verdict(LayerNorm, "test_grad_float32", "layer_norm_grad:garbage")
    assert wrong.status == "fail" and "layer_norm_grad" in wrong.named
    assert places == ({"npu"} if is_fatal else {"npu", "cpu"})
