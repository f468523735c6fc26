"""The training tests catch a wrong kernel, and the model tests say in which layer it is."""

import json
import os
import subprocess
import sys

import pytest

from npu_tests import test_mixed_precision as mixed
from npu_tests import test_models as models
from npu_tests import test_optimizer_steps as steps


@pytest.mark.parametrize(
    ("test_class", "method", "fault", "words"),
    [
        (steps.TestSgdSteps, "test_dygraph_float32", "sgd:scaled", "after step 1"),
        (steps.TestMomentumSteps, "test_static_float32", "momentum:last_element:static", "after step 1"),
        # A wrong velocity shows only in the next step.
        (steps.TestMomentumSteps, "test_weight_decay_float32", "momentum:scaled:output1", "after step 2"),
        (steps.TestMomentumSteps, "test_parameter_groups_float32", "momentum:scaled:large", "parameter 1"),
        (steps.TestAdagradSteps, "test_clipping_float32", "squared_l2_norm:scaled", "clipped by"),
        (steps.TestAdamSteps, "test_dygraph_float32", "adam:scaled:output2", "after step 2"),
        (
            steps.TestAdamSteps,
            "test_sparse_gradients_float32",
            "adam_dense_param_sparse_grad:scaled",
            "after step 1",
        ),
        (steps.TestAdamwSteps, "test_master_weights_float16", "adamw:zeros:output1", "master weights"),
        (
            mixed.TestLossScalingThroughAnOverflow,
            "test_float32_weights_float16",
            "check_finite_and_unscale:zeros:output1",
            "the loss scale after step 3",
        ),
        (
            mixed.TestLossScalingThroughAnOverflow,
            "test_half_weights_with_masters_float16",
            "matmul_grad:upstream_permuted",
            "the weight after step 1",
        ),
    ],
)
def test_a_wrong_kernel_fails_the_steps(verdict, test_class, method, fault, words):
    assert verdict(test_class, method).status == "pass"
    test = verdict(test_class, method, fault)
    assert test.status == "fail"
    assert words in test.message


@pytest.mark.parametrize(
    ("test_class", "method", "fault", "place"),
    [
        (models.TestConvolutionalNet, "dygraph", "silu:scaled", "the output of layer 2 (Silu)"),
        (models.TestConvolutionalNet, "dygraph", "pool2d_grad:scaled", "the input of layer 3 (AvgPool2D)"),
        (models.TestConvolutionalNet, "dygraph", "batch_norm:scaled:output1", "running mean of layer 1"),
        (models.TestConvolutionalNet, "to_static", "conv2d_grad:scaled:static", "weight of layer 4 (Conv2D)"),
        (models.TestLstmNet, "save_and_load", "rnn:last_element", "the output of layer 1 (Lstm)"),
        (models.TestTransformerBlock, "dygraph", "softmax_grad:zeros", "the input of layer 3 (Attention)"),
        (models.TestTransformerBlock, "dygraph", "momentum:scaled", "the updated weight of layer 0"),
    ],
)
def test_the_first_layer_that_differs_is_named(verdict, test_class, method, fault, place):
    test = verdict(test_class, f"test_{method}_float32", fault)
    assert test.status == "fail"
    assert place in test.message
    assert fault.partition(":")[0] in test.named


def test_optimizer_state_lost_in_a_checkpoint_is_caught(verdict, monkeypatch):
    monkeypatch.setattr("paddle.optimizer.Momentum.set_state_dict", lambda self, state: None)
    test = verdict(models.TestConvolutionalNet, "test_save_and_load_float32")
    assert "at step 2, the updated weight of layer 0" in test.message


def test_kernels_that_fell_back_are_listed(tmp_path):
    command = [sys.executable, "-m", "op_test_base", "run", "--device", "sim", "--out", str(tmp_path)]
    command += ["-n", "1", f"{models.__file__}::TestConvolutionalNet::test_dygraph_float32"]
    environment = os.environ | {"NPU_SIM_WITHOUT": "silu,tanh_grad"}
    subprocess.run(command, env=environment, cwd=tmp_path, check=True, capture_output=True)
    result = json.loads((tmp_path / "results.jsonl").read_text().splitlines()[1])
    assert result["status"] == "pass"
    assert sorted(result["fallbacks"]) == ["silu", "tanh_grad"]
