"""The fused kernels have no CPU version to try their tests on, so the tests are checked in two other ways.

Each reference must equal the same computation in plain Paddle operators, and each call must build in a static
graph with the shapes and dtypes that the test expects.
"""

import ctypes
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from npu_tests import test_attention, test_fused
from op_test_base.declared.description import function_of
from op_test_base.declared.make import Make
from op_test_base.declared.plan import plan
from op_test_base.device import cpu
from op_test_base.dtypes import widen
from op_test_base.modes import static
from op_test_base.modes.guards import dygraph_on, static_on
from op_test_base.records.call import flatten

import paddle
import paddle.nn.functional as F

HEADS, HEAD_SIZE = test_attention.HEADS, test_attention.HEAD_SIZE
C_DTYPES = {
    "int32": 8,
    "int64": 9,
    "float16": 10,
    "float32": 11,
    "float64": 12,
    "bfloat16": 13,
}  # device_ext.h
DO_NOTHING = ctypes.CFUNCTYPE(None)(lambda: None)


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
    scores = paddle.matmul(query, key, transpose_y=True) * (scale or HEAD_SIZE**-0.5)
    visible = paddle.arange(key.shape[2], dtype="int32") < key_lengths.reshape([-1, 1, 1, 1])
    visible = visible.astype("float64").expand(scores.shape)
    scores = scores + (visible.tril() if causal else visible).log()
    out = F.softmax(scores if mask is None else scores + mask) @ value
    return [out[index, :, :length] for index, length in enumerate(kept)]


def decode_token(qkv, past, mask=0.0):
    """Keeps a cache, where the references attend to the whole sequence at once."""
    past.append(qkv.reshape([3, HEADS, HEAD_SIZE]))
    queries, keys, values = paddle.stack(past, 2)
    scores = paddle.matmul(queries[:, -1:], keys, transpose_y=True) * HEAD_SIZE**-0.5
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
DECLARED = [*COMPOSED, test_fused.TestTopPSampling]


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


def build(case):
    inputs = [
        paddle.static.data(f"input_{position}", array.shape, array.dtype.name)
        for position, array in enumerate(case.inputs)
    ]
    for position in case.wrt:
        inputs[position].stop_gradient = False
    outputs = case.function(inputs)
    if not case.wrt:
        return outputs
    upstream = paddle.static.data("upstream", outputs[0].shape, outputs[0].dtype)
    return outputs + static.gradients(outputs, [inputs[position] for position in case.wrt], [upstream])


def register_placeholders(owner):
    """Paddle builds an operator only in a dtype that has a kernel. These kernels are never run."""
    register = ctypes.CDLL(str(Path(paddle.__file__).parent / "libs" / "libphi_core.so")).PD_RegisterPhiKernel
    no_arguments = [ctypes.c_size_t(0), None] * 3
    for kernel, dtype in itertools.product(owner.kernels, owner.dtypes):
        register(kernel.encode(), b"CPU", C_DTYPES[dtype], 0, *no_arguments, DO_NOTHING, DO_NOTHING, None)


def shapes_and_dtypes(owner, dtype):
    """Of each call, as built and as expected."""
    # Planning a gradient test also confirms its reference_grad by central differences.
    checks = ["output", "grad"] if owner.reference_grad else ["output"]
    for trial in (trial for check in checks for trial in plan(owner, check, dtype).trials):
        with static_on(cpu()), paddle.static.program_guard(paddle.static.Program()):
            built = [f"{value.dtype}{list(value.shape)}" for value in build(trial.case)]
        expected = [*trial.outputs, *trial.gradients.values()]
        yield (
            trial.description,
            built,
            [f"{getattr(paddle, each.dtype.name)}{list(each.shape)}" for each in expected],
        )


@pytest.fixture(scope="module")
def builds():
    """In a process of its own, since a placeholder cannot be taken back."""
    child = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


@each_dtype(DECLARED)
def test_call_builds_with_the_expected_shapes_and_dtypes(builds, owner, dtype):
    calls = builds[owner.__name__][dtype]
    assert calls
    for description, built, expected in calls:
        assert built == expected, description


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


if __name__ == "__main__":
    for owner in DECLARED:
        register_placeholders(owner)
    found = {
        owner.__name__: {dtype: list(shapes_and_dtypes(owner, dtype)) for dtype in owner.dtypes}
        for owner in DECLARED
    }
    print(json.dumps(found))
