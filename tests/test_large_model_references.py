"""The references of attention, experts, low precision and fused norms, whose kernels the CPU lacks.

Each must equal the same computation in plain operators, in its gradient too, and each test must pass on the
sound simulator and fail on a wrong kernel.
"""

import unittest

import numpy as np
import plain_operators as plain
import pytest

from npu_tests import test_attention_forms as forms
from npu_tests import test_float8 as float8
from npu_tests import test_int8_linear as int8
from npu_tests import test_llm_attention as flash
from npu_tests import test_moe_dispatch as dispatch
from npu_tests import test_moe_routing as routing
from npu_tests import test_moe_training as training
from npu_tests import test_residual_norms as norms
from op_test_base import Unspecified
from op_test_base.backend import cpu
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.capture import compositions
from op_test_base.core import settings
from op_test_base.core.call import flatten
from op_test_base.dtypes import widen
from op_test_base.sampling.make import Make
from op_test_base.sim import control
from op_test_base.sources.declared import description
from op_test_base.sources.declared.description import Check, function_of
from op_test_base.sources.declared.drawn import DrawnSamples

import paddle

pytestmark = pytest.mark.skipif(
    not hasattr(paddle._C_ops, "batched_gemm"), reason="this Paddle lacks most of the operators"
)

COMPOSED = {
    flash.TestFlashAttn: plain.attention,
    flash.TestFlashAttnUnpadded: plain.varlen,
    forms.TestFlashmaskAttention: plain.flashmask,
    forms.TestFlashmaskAttentionV2: plain.flashmask,
    forms.TestFlashAttnQkvpacked: plain.qkvpacked,
    forms.TestFlashAttnVarlenQkvpacked: plain.varlen_qkvpacked,
    forms.TestFlashAttnV3: plain.attention,
    forms.TestFlashAttnV3Varlen: plain.varlen,
    forms.TestCalcReducedAttnScores: plain.reduced_scores,
    forms.TestFusedDotProductAttention: plain.attention,
    forms.TestQkvUnpackMha: plain.attention,
    forms.TestMultiheadMatmul: plain.multihead_matmul,
    forms.TestFusedSoftmaxMaskUpperTriangle: plain.triangular_softmax,
    forms.TestFusedTokenPrune: plain.token_prune,
    dispatch.TestMoeGateDispatch: compositions.moe_gate_dispatch,
    dispatch.TestMoeGateDispatchPermute: compositions.moe_gate_dispatch_permute,
    dispatch.TestMoeGateDispatchPartial: plain.partial_dispatch,
    dispatch.TestMoeCombine: compositions.moe_combine,
    dispatch.TestMoeCombineNoWeight: plain.combine_no_weight,
    dispatch.TestMoePermute: plain.permute,
    dispatch.TestMoeUnpermute: plain.unpermute,
    routing.TestCalAuxLoss: compositions.cal_aux_loss,
    routing.TestBuildSrcRankAndLocalExpertId: plain.ranks_and_local_experts,
    routing.TestExpandModalityExpertId: plain.expand_modality,
    routing.TestIntBincount: plain.int_bincount,
    routing.TestNumberCount: lambda ids, experts: plain.int_bincount(ids, 0, experts, "int64"),
    routing.TestRandomRouting: plain.random_routing,
    routing.TestRestrictNonzero: lambda condition, count: condition.nonzero(),
    training.TestBatchedGemm: plain.batched_gemm,
    training.TestEmbeddingGradAddTo: plain.embedding_grad_add_to,
    training.TestFusedSwigluWeightedBwd: plain.swiglu_weighted_bwd,
    training.TestCrossEntropyBwdWithDowncast: plain.cross_entropy_bwd,
    float8.TestFp8QuantBlockwise: plain.quant_blockwise,
    float8.TestFusedStackTransposeQuant: plain.stack_transpose_quant,
    float8.TestFusedTransposeSplitQuant: plain.split_quant,
    float8.TestFusedTransposeWlchSplitQuant: plain.wlch_split_quant,
    int8.TestLlmInt8Linear: plain.llm_int8_linear,
    int8.TestQuantLinear: plain.quant_linear,
    int8.TestApplyPerChannelScale: paddle.multiply,
    norms.TestFusedRmsNormExt: compositions.fused_rms_norm_ext,
    norms.TestFusedBiasDropoutResidualLayerNorm: plain.dropout_layer_norm,
    norms.TestAddGroupNormSilu: plain.add_group_norm_silu,
    norms.TestSkipLayernorm: plain.skip_layernorm,
    norms.TestFusedEmbeddingEltwiseLayernorm: plain.embeddings_layernorm,
}
MOST_ROWS = 12  # the smallest of a cover: some compositions take a token at a time


def main_dtype(owner, check):
    names = description.tested_dtypes(owner, check)
    return DrawnSamples(owner(), check, names[0]).main_dtype


def samples_of(owner, check):
    """The typical sample, with each choice changed in turn, and some rows of the cover for the minor ones."""
    dtype = main_dtype(owner, check)
    drawn = DrawnSamples(owner(), check, dtype)
    samples = list(owner().samples(Make(dtype, 0, check.is_gradient)))
    if drawn.declared:
        rows = sorted(drawn.covering(), key=lambda sample: sum(array.size for *_, array in sample.arrays()))
        samples += [drawn.typical(), *drawn.variations(), *rows[:MOST_ROWS]]
    return [each for each in samples if all(np.isfinite(widen(array)).all() for *_, array in each.arrays())]


def assert_equal(tensor, array, sample):
    assert tuple(tensor.shape) == np.shape(array), sample
    margin = 1e-6 * (np.abs(array).max(initial=0) + 1e-6)
    np.testing.assert_allclose(tensor.numpy(), array, rtol=1e-6, atol=margin, err_msg=repr(sample))


@pytest.mark.parametrize("owner", COMPOSED)
def test_reference_equals_plain_operators(owner):
    test = owner()
    for sample in samples_of(owner, Check.OUTPUT):
        arrays = [widen(array) for *_, array in sample.arrays()]
        expected = flatten(sample.call(function_of(test, "reference"), arrays))
        with dygraph_on(cpu()):
            got = flatten(sample.call(COMPOSED[owner], list(map(paddle.to_tensor, arrays))))
            for tensor, array in zip(got, expected, strict=True):
                if not isinstance(array, Unspecified):
                    assert_equal(tensor, array, sample)
            if test.verify:
                test.verify([tensor.numpy() for tensor in got], *sample.call(lambda *given: given, arrays))


@pytest.mark.parametrize("owner", [owner for owner in COMPOSED if owner.reference_grad])
def test_reference_gradient_equals_that_of_plain_operators(owner):
    test, rng = owner(), np.random.default_rng(0)
    for sample in samples_of(owner, Check.GRAD):
        chosen = test.differentiable if sample.differentiable is None else sample.differentiable
        arrays = [widen(array) for *_, array in sample.arrays()]
        wrt = [
            at
            for at, (argument, _, _) in enumerate(sample.arrays())
            if arrays[at].dtype.kind == "f" and (chosen is None or argument in chosen)
        ]
        with dygraph_on(cpu()):
            tensors = [
                paddle.to_tensor(array, stop_gradient=at not in wrt) for at, array in enumerate(arrays)
            ]
            outputs = flatten(sample.call(COMPOSED[owner], tensors))
            upstream = [rng.normal(size=each.shape) for each in outputs]
            heads = [
                (out, paddle.to_tensor(up)) for out, up in zip(outputs, upstream) if not out.stop_gradient
            ]
            if heads:
                paddle.autograd.backward(*map(list, zip(*heads)))
            given, stated = (
                upstream if len(upstream) > 1 else upstream[0],
                function_of(test, "reference_grad"),
            )
            expected = flatten(sample.call(lambda *args, **kwargs: stated(given, *args, **kwargs), arrays))  # noqa: B023
            for at in wrt:
                found = tensors[at].grad
                assert_equal(paddle.zeros_like(tensors[at]) if found is None else found, expected[at], sample)


def one_dtype_of_each_test():
    chosen = {}
    for module in (forms, dispatch, routing, training, float8, int8, norms):
        for test in flatten([list(each) for each in unittest.defaultTestLoader.loadTestsFromModule(module)]):
            subject = getattr(test, test._testMethodName).subject
            chosen[type(test), test._testMethodName.removesuffix(subject.dtype)] = test, subject
    return [pytest.param(*each, id=each[0].id().partition(".")[2]) for each in chosen.values()]


@pytest.mark.parametrize("test, subject", one_dtype_of_each_test())
def test_it_passes_on_the_sound_kernel_and_fails_on_a_wrong_one(verdict, monkeypatch, test, subject):
    monkeypatch.setenv(settings.LEVEL, "quick")
    owner, method = type(test), test._testMethodName
    with control.noise(1):
        sound = verdict(owner, method)
    assert sound.status == "pass", sound.message
    for kernel in subject.kernels:
        assert verdict(owner, method, f"{kernel}:zeros").status == "fail"


@pytest.mark.parametrize("owner", [routing.TestNumberCount, routing.TestAssignPos])
def test_reference_agrees_with_the_kernel_that_paddle_has_for_every_plugin(verdict, owner):
    """Those of prune_gate_by_capacity and random_routing leave elements of their results unwritten."""
    with control.trace() as calls:
        test = verdict(owner, "test_output_int64", f"{owner.kernels[0]}:cpu_fallback")
    assert test.status == "pass", test.message
    assert owner.kernels[0] not in {call.kernel for call in calls}


@pytest.mark.parametrize(
    "owner, arguments, right, wrong",
    [
        (routing.TestAssignPos, ([1, 0, -1, 1], [1, 3], [3]), [[1, 0, 3], [1, 3, 0]], [[0, 1, 3], [1, 3, 3]]),
        (
            routing.TestPruneGateByCapacity,
            ([1, 0, 1], [2, 1], 2, 1),
            [[1, 0, -1], [-1, 0, 1]],
            [[1, 0, 1], [0, 1, -1], [-1, 0, -1]],
        ),
    ],
)
def test_any_order_within_an_expert_is_right_and_nothing_else(owner, arguments, right, wrong):
    arguments = list(map(np.array, arguments))
    for result in right:
        owner().verify([np.array(result)], *arguments)
    for result in wrong:
        with pytest.raises(AssertionError):
            owner().verify([np.array(result)], *arguments)
