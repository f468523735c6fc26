"""Kernels of vendors' cards for which Paddle's CPU is no second opinion, and those on sparse tensors.

References must equal the same computation in plain Paddle operators, and tests must fail on a wrong kernel.
"""

import itertools
import unittest

import numpy as np
import pytest

from npu_tests import (
    test_conv_forms,
    test_correlation,
    test_creation,
    test_cudnn_lstm,
    test_detection,
    test_program_helpers,
    test_recommenders,
    test_sparse,
    test_tensor_parallel,
)
from npu_tests.families import sharding, sparse
from op_test_base import sparse_op
from op_test_base.backend import cpu
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.trace import Trace
from op_test_base.core import settings
from op_test_base.core.call import flatten
from op_test_base.core.vocabulary import Mode
from op_test_base.dtypes import widen
from op_test_base.sim import control
from op_test_base.sources.declared.description import Check, function_of
from op_test_base.sources.declared.drawn import DrawnSamples

import paddle
import paddle.nn.functional as F


def trained(*tensors):
    for tensor in tensors:
        tensor.stop_gradient = False
    return list(tensors)


def c_embedding(weight, ids, start, vocabulary):
    return F.embedding(ids, F.pad(weight, [start, int(ids.max()) + 1, 0, 0]))


def c_split(x, rank, ranks):
    return x.chunk(ranks, -1)[rank]


def cross_entropy(logits, label, ignored):
    return paddle._C_ops.cross_entropy_with_softmax(logits, label, False, True, True, ignored, -1)


def c_softmax_grad(shares, label, upstream, ignored, rank, ranks):
    """The other ranks have the rest of the probability."""
    rest = (1 - shares.sum(-1, keepdim=True)).clip(1e-300) / (shares.shape[-1] * max(ranks - 1, 1))
    parts = trained(*((shares if each == rank else rest.expand_as(shares)).log() for each in range(ranks)))
    loss = cross_entropy(paddle.concat(parts, -1), label, ignored)[1]
    return paddle.grad(loss, parts[rank], upstream)


def margin_cross_entropy(cosines, label, margins, return_softmax):
    (factor, angle, offset, scale), label = margins, label.reshape([-1, 1]).astype("int64")
    target = paddle.cos(factor * cosines.take_along_axis(label, 1).acos() + angle) - offset
    is_target = F.one_hot(label.flatten(), cosines.shape[1]).astype("bool")
    logits = scale * paddle.where(is_target, target.expand_as(cosines), cosines)
    logs = logits - logits.logsumexp(1, keepdim=True)  # the CPU's own losses stop at 64
    return [-logs.take_along_axis(label, 1), logs.exp()][: 1 + return_softmax]


def second_gradients(function):
    """A convolution is linear in each operand, so first gradients give all terms."""

    def composed(x, weight, upstream, of_x, of_weight, **attributes):
        x, weight, upstream = trained(x, weight, upstream)
        change = function(of_x, weight, **attributes) + function(x, of_weight, **attributes)
        return paddle.grad((change * upstream).sum(), [x, weight, upstream])

    return composed


def batch_fc(x, weight, bias):
    return paddle.stack([F.linear(*slot) for slot in zip(x, weight, bias)])


def rank_attention(x, offsets, parameter, ranks, max_size):
    blocks, rows = parameter.reshape([ranks, ranks, x.shape[1], -1]), []
    for own, *peers in offsets.tolist():
        present = [(rank, row) for rank, row in zip(peers[::2], peers[1::2]) if min(own, rank) > 0]
        rows.append(sum((x[row] @ blocks[own - 1, rank - 1] for rank, row in present), 0 * blocks[0, 0, 0]))
    return paddle.stack(rows)


def pooled(slots, lengths, counts, use_cvm, cvm_offset, pad_value):
    """The two operators that it fuses. The padding is added to every sum, as in the GPU's kernel."""
    for rows, own in zip(slots, lengths):
        is_member = paddle.to_tensor(np.repeat(np.eye(len(own)), own, 1))
        yield paddle._C_ops.cvm(is_member @ rows + pad_value, counts, use_cvm)


def pooled_grad(slots, lengths, counts, upstream, **attributes):
    return paddle.grad(list(pooled(trained(*slots), lengths, counts, **attributes)), slots, upstream)


def correlation(first, second, pad, window, reach, stride, step):
    first, second = (F.pad(image, [pad] * 4) for image in (first, second))
    start, shifts = reach - window // 2, [step * each for each in range(-(reach // step), reach // step + 1)]
    height, width = (size - 2 * reach for size in first.shape[2:])
    products = [
        (first * second.roll([-down, -right], [2, 3])).mean(1)[
            :, start : start + height, start : start + width
        ]
        for down, right in itertools.product(shifts, shifts)
    ]
    return F.avg_pool2d(paddle.stack(products, 1), window, stride)


def yolo_box_head(x, anchors, classes):
    centre, size, scores = x.reshape([len(x), -1, 5 + classes, *x.shape[2:]]).split([2, 2, -1], 2)
    return paddle.concat([F.sigmoid(centre), size.exp(), F.sigmoid(scores)], 2).reshape(x.shape)


def lstm(x, states, weights, lengths, directions, is_test):
    """Paddle's cell, a step and a sequence at a time."""
    count, last = len(weights) // 4, []
    lengths = [len(x)] * x.shape[1] if lengths is None else lengths.tolist()
    for cells in np.arange(count).reshape(-1, directions).tolist():
        outputs = []
        for number in cells:
            cell = paddle.nn.LSTMCell(1, 1)
            own = weights[2 * number : 2 * number + 2] + weights[2 * (count + number) :][:2]
            vars(cell).update(zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"], own))
            rows, ends = [], []
            for item, length in enumerate(lengths):
                state = [each[number, item : item + 1] for each in states]
                steps = [0 * state[0]] * len(x)
                for time in range(length)[:: -1 if number % directions else 1]:
                    steps[time], state = cell(x[time, item : item + 1], state)
                rows.append(paddle.stack(steps))
                ends.append(paddle.stack(list(state)))
            outputs.append(paddle.concat(rows, 1))
            last.append(paddle.concat(ends, 1))
        x = paddle.concat(outputs, -1)
    return x, *paddle.stack(last, 1)


COMPOSED = {
    test_tensor_parallel.TestCEmbedding: c_embedding,
    test_tensor_parallel.TestCSplit: c_split,
    test_tensor_parallel.TestCSoftmaxWithCrossEntropyGrad: c_softmax_grad,
    test_tensor_parallel.TestMarginCrossEntropy: margin_cross_entropy,
    test_conv_forms.TestDepthwiseConv2dDoubleGrad: second_gradients(F.conv2d),
    test_conv_forms.TestConv2dTransposeDoubleGrad: second_gradients(F.conv2d_transpose),
    test_conv_forms.TestConv2dTransposeBias: lambda *args, **kwargs: F.conv2d_transpose(*args, **kwargs),
    test_recommenders.TestBatchFc: batch_fc,
    test_recommenders.TestRankAttention: rank_attention,
    test_recommenders.TestFusedSeqpoolCvm: lambda *args, **kwargs: list(pooled(*args, **kwargs)),
    test_recommenders.TestFusedSeqpoolCvmGrad: pooled_grad,
    test_correlation.TestCorrelation: correlation,
    test_detection.TestYoloBoxHead: yolo_box_head,
    test_cudnn_lstm.TestCudnnLstm: lstm,
}


def assert_equal(tensors, arrays, sample):
    for tensor, array in zip(tensors, arrays, strict=True):
        assert tuple(tensor.shape) == array.shape, repr(sample)
        np.testing.assert_allclose(tensor.numpy(), array, rtol=1e-6, atol=1e-6, err_msg=repr(sample))


@pytest.mark.parametrize("owner", COMPOSED, ids=lambda owner: owner.__name__)
def test_reference_equals_plain_operators(owner):
    test, rng, compared = owner(), np.random.default_rng(0), 0
    for sample in DrawnSamples(test, Check.OUTPUT, "float32").variations():
        arrays = [widen(array) for _, _, array in sample.arrays()]
        if not all(array.size and np.abs(array).max() < 1e3 for array in arrays):
            continue
        expected = flatten(sample.call(function_of(test, "reference"), arrays))
        with dygraph_on(cpu()):
            tensors = [paddle.to_tensor(array) for array in arrays]
            trained(*(tensor for tensor in tensors if test.reference_grad and tensor.is_floating_point()))
            got = flatten(sample.call(COMPOSED[owner], tensors))
            assert_equal(got, expected, sample)
            compared += 1
            if test.reference_grad:
                heads = [got[at] for at in test.differentiable_outputs or range(len(got))]
                upstream = [rng.normal(size=each.shape) for each in got]
                given = upstream if len(got) > 1 else upstream[0]
                stated = sample.call(lambda *args, given=given: test.reference_grad(given, *args), arrays)
                sources, slopes = zip(*(pair for pair in zip(tensors, stated) if pair[1] is not None))
                found = paddle.grad(heads, list(sources), list(map(paddle.to_tensor, upstream[: len(heads)])))
                assert_equal(found, slopes, sample)
    assert compared > 4


def test_sharded_cross_entropy_equals_the_plain_one():
    logits, label = np.random.default_rng(0).normal(size=(5, 7)), np.array([[0], [6], [2], [3], [2]])
    with dygraph_on(cpu()):
        got = cross_entropy(paddle.to_tensor(logits), paddle.to_tensor(label), 2)
        assert_equal(got, sharding.cross_entropy(logits, label, 2), "")


def test_tokens_reach_their_experts_as_in_the_documentation_of_global_scatter():
    tokens, counts = np.arange(1, 11).reshape(5, 2), np.array([[2, 1, 1, 1], [1, 1, 2, 1]]).reshape(2, 2, 2)
    first, second = sharding.at_experts([tokens, tokens], counts)
    assert (first[:, 0].tolist(), second[:, 0].tolist()) == ([1, 3, 1, 5, 3], [7, 5, 7, 9, 9])


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_sparse_parts_mean_what_they_do_to_paddle(form):
    whole = np.random.default_rng(0).integers(0, 3, (3, 4, 5)).astype("float32")
    with dygraph_on(cpu()):
        tensor = paddle.to_tensor(whole)
        values, positions, shape = sparse.parts(
            tensor.to_sparse_coo(3) if form == "coo" else tensor.to_sparse_csr()
        )
    np.testing.assert_equal(positions, sparse.positions_of(whole != 0, form))
    np.testing.assert_equal(sparse.dense(values, positions, shape), whole)


def test_the_trace_names_a_sparse_kernel_only_if_paddle_chose_one():
    with dygraph_on(cpu()), Trace() as trace, trace.dispatches(Mode.DYGRAPH):
        x = paddle.to_tensor([[1.0, 0.0]])
        for operand in (x.to_sparse_csr(), x.to_sparse_coo(2)):
            sparse_op("isnan")(operand)
        with pytest.raises(NotImplementedError):
            sparse_op("isnan")(x)
    assert [(each.kernel, each.backend) for each in trace.launches()] == [
        ("isnan_csr", "CPU"),
        ("isnan_coo", "CPU"),
    ]
    assert "Sparse format" not in trace.output()


MODULES = (
    test_conv_forms,
    test_correlation,
    test_cudnn_lstm,
    test_program_helpers,
    test_recommenders,
    test_sparse,
    test_tensor_parallel,
)
LOADER = unittest.defaultTestLoader
SHIPPED = [
    test
    for suite in (
        *(suite for module in MODULES for suite in LOADER.loadTestsFromModule(module)),
        *map(LOADER.loadTestsFromTestCase, (test_detection.TestYoloBoxHead, test_creation.TestNumel)),
    )
    for test in suite
    if test._testMethodName.endswith(("_float32", "seed_int32"))
]
# Their values are free.
FAULTS = {"empty": "wrong_shape", "empty_like": "wrong_shape"}


@pytest.mark.parametrize("test", SHIPPED, ids=lambda test: test.id().partition(".")[2])
def test_it_passes_on_the_sound_kernel_and_fails_on_a_wrong_one(verdict, test, monkeypatch):
    monkeypatch.setenv(settings.LEVEL, "quick")
    owner, method = type(test), test._testMethodName
    (kernel,) = owner.probe_kernels(method)
    with control.noise(1):
        sound = verdict(owner, method)
    if sound.status == "unsupported" and paddle.__version__ != "3.3.1":
        pytest.skip(sound.message)
    assert sound.status == "pass", sound.message
    wrong = verdict(owner, method, f"{kernel}:{FAULTS.get(kernel, 'last_element')}")
    assert wrong.status == "fail" and kernel in wrong.named, wrong.message
