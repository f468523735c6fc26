"""A model with fused operators that Paddle's CPU lacks is judged against their compositions."""

import json

import numpy as np
import pytest
from runner_support import qualify

from op_test_base.backend import cpu
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.capture import compositions

import paddle

pytestmark = pytest.mark.skipif(not hasattr(paddle._C_ops, "batched_gemm"), reason="it needs Paddle 3.3")


def test_every_call_up_to_a_wrong_fused_gradient_is_judged_and_it_is_named(tmp_path):
    """The first norm's gradient comes last, so the other fused kernels are all judged before it."""
    fault = "fused_rms_norm_ext_grad:scaled:call=3"
    done = qualify(tmp_path, "model", "moe_decoder", "--device=sim", "--out=out", NPU_SIM_FAULT=fault)
    found = json.loads((tmp_path / "out/model.json").read_text())
    assert done.returncode == 1 and found["wrong"] == ["fused_rms_norm_ext_grad"] and not found["missing"]
    assert found["first_divergence"]["kernel"] == "fused_rms_norm_ext_grad"
    assert {each["reason"] for each in found["unjudged"]} == {"it came after the first wrong call"}
    assert not [each for each in found["unjudged"] if each["kernel"].startswith(("moe", "flash", "cal_"))]


@pytest.mark.parametrize("lowest", [-3.0, -100.0, -np.inf])
def test_the_reference_of_a_long_log_softmax_is_the_cpus_without_its_slow_kernel(lowest):
    values, calls = np.random.default_rng(0).normal(size=(2, 2100)), []
    values[0, 0] = lowest

    def native(*arguments):
        calls.append(arguments)
        return paddle._C_ops.log_softmax(*arguments)

    def results(function):
        x = paddle.to_tensor(values, stop_gradient=False)
        out = function(x, -1)
        return out.numpy(), paddle.grad(out, x, paddle.to_tensor(np.cos(np.arange(4200.0)).reshape(2, -1)))[
            0
        ].numpy()

    with dygraph_on(cpu()):
        got, expected = (
            results(compositions.as_reference("log_softmax", native)),
            results(paddle._C_ops.log_softmax),
        )
    np.testing.assert_allclose(got, expected, atol=1e-12)
    assert bool(calls) == (lowest < -64)
