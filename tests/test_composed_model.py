"""A model with fused operators that Paddle's CPU lacks is judged against their compositions."""

import json

import pytest
from runner_support import qualify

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
