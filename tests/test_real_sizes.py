"""Real sizes, hard values and shared operands: how samples are made, and that they catch what needs them."""

import numpy as np
import pytest

from npu_tests import test_binary, test_conv, test_linalg, test_normalisation, test_softmax, test_unary
from op_test_base import Sample
from op_test_base.sampling import sharing, stretch
from op_test_base.sampling.make import Make

SEVEN_BY_SEVEN = "length=7/-1/1:shorter=8/-1/1:length=7/-2/1:shorter=8/-2/1"


@pytest.mark.parametrize(
    ("test_class", "check", "fault"),
    [
        (test_softmax.TestSoftmax, "output", "softmax:last_element:length=32000/-1"),
        (test_conv.TestConv2d, "grad", f"conv2d_grad:last_element:{SEVEN_BY_SEVEN}"),
        (test_linalg.TestMatmul, "output", "matmul:last_element:length=32769/0"),
        (test_normalisation.TestLayerNorm, "output", "layer_norm:one_pass_variance"),
        (test_binary.TestMultiply, "grad", "multiply_grad:last_element:same_input"),
        (test_binary.TestMultiply, "grad", "multiply_grad:last_element:same_input:static"),
        (test_binary.TestDivide, "grad", "divide_grad:last_element:same_input:output0"),
        (test_unary.TestSin, "output", "sin:coarse_angle=100000"),
    ],
)
def test_the_fault_is_caught_and_blamed_on_its_kernel_alone(verdict, test_class, check, fault):
    test = verdict(test_class, f"test_{check}_float32", fault)
    assert (test.status, test.result.blamed) == ("fail", [fault.partition(":")[0]]), test.message


def test_a_wrong_sum_of_two_gradients_is_not_blamed_on_the_gradient_kernel(verdict):
    assert verdict(test_binary.TestMultiply, "test_grad_float32", "add:garbage").result.blamed == ["add"]


def test_each_axis_is_long_in_turn_and_indices_stay_within_theirs():
    make = Make("float32", 0)
    sample = Sample(make(5, 17, low=3, high=4), make.indices(17, 5))
    stretched = [each.args for each in stretch.of_samples(make, [sample], "nc n<c c=3..300")]
    assert {(65537, 3), (2, 300)} <= {x.shape for x, _ in stretched}
    for x, index in stretched:
        assert x.min() >= 3 and len(index) == len(x) and index.max() == x.shape[1] - 1


def test_a_sample_that_paddle_gets_wrong_is_not_the_one_that_is_stretched():
    make = Make("float32", 0)
    make.is_left_out = "first".__eq__
    samples = [Sample(make(3)).named(label) for label in ("first", "second")]
    assert {each.label for each in stretch.of_samples(make, samples, "*")} == {"second"}


def test_axes_that_fit_no_sample_are_an_error():
    make = Make("float32", 0)
    with pytest.raises(ValueError, match="fit no sample"):
        list(stretch.of_samples(make, [Sample(make(5, 17))], "abc"))


def test_only_operands_that_are_drawn_alike_share_memory():
    make = Make("float32", 0)
    assert not sharing.of_sample(make, Sample(make(9), make(9, low=1)))
    same, overlapping = sharing.of_sample(make, Sample(make(9, low=1), make(9), make(9)))
    assert same.sources() == [0, 1, 1] and "one tensor as two operands" in repr(same)
    assert overlapping.sources() == [0, 1, 2] and np.shares_memory(*overlapping.args[1:])
