"""Every check of the engine, shown to clear the sound simulated NPU and to catch a wrong kernel."""

import gc
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

from op_test_base import OpTest, Sample, Tolerance, Unspecified, device_test, dtypes, legacy_op
from op_test_base.backend import internals
from op_test_base.backend.modes.dygraph import handles_empty_tensors
from op_test_base.core import settings
from op_test_base.sim import control

import paddle


class Multiply(OpTest):
    __test__ = False
    api = paddle.multiply
    inplace_api = paddle.multiply_
    kernels = ["multiply", "multiply_grad"]
    dtypes = ["float16", "bfloat16", "float32", "float64", "complex64", "int64", "bool"]
    grad_dtypes = ["float16", "bfloat16", "float32", "float64", "complex64", "int64"]
    reference = np.multiply

    def samples(self, make):
        yield Sample(make(3, 17), make(3, 17))
        yield Sample(make(4, 1), make(2, 1, 64))
        yield Sample(make(0, 3), make(3))


class Tanh(OpTest):
    __test__ = False
    api = paddle.tanh
    kernels = ["tanh", "tanh_grad", "tanh_double_grad"]
    dtypes = dtypes.FLOATS
    reference = np.tanh

    def samples(self, make):
        yield Sample(make(3, 17))
        yield Sample(make(256))


class TanhOfOneSample(Tanh):
    __test__ = False

    def samples(self, make):
        yield Sample(make(3, 19))


class Clip(OpTest):
    __test__ = False
    api = paddle.clip
    kernels = ["clip"]
    dtypes = ["float16", "float32"]
    reference = np.clip
    exact = True

    def samples(self, make):
        yield Sample(make(9), -5.0, 5.0)
        yield Sample(make(9), -0.5, 0.5)


class Transpose(OpTest):
    __test__ = False
    api = paddle.transpose
    kernels = ["transpose", "transpose_grad"]
    reference = np.transpose
    exact = True

    def samples(self, make):
        yield Sample(make(3, 5), [1, 0])


class LegacyAdd(OpTest):
    __test__ = False
    api = legacy_op("elementwise_add", ["X", "Y"], ["Out"])
    kernels = ["add_raw", "add_grad"]
    modes = ["legacy"]

    def reference(self, x, y, axis):
        return x + y[:, None]

    def samples(self, make):
        yield Sample(make(3, 4), make(3), axis=0)


def variant(base, **attributes):
    return type(base.__name__, (base,), {"__module__": __name__, **attributes})


@pytest.mark.parametrize("test_class", [Multiply, Tanh, Clip, Transpose])
def test_a_sound_device_passes_every_generated_test(verdict, test_class):
    names = [name for name in dir(test_class) if name.startswith("test_") and getattr(test_class, name)]
    assert names
    for name in names:
        test = verdict(test_class, name)
        assert test.status == "pass", test.message
        assert test.result.samples and "dygraph" in test.result.modes


@pytest.mark.parametrize(
    "test_class, method, fault, words",
    [
        (Multiply, "test_output_float32", "multiply:scaled:dygraph", "dygraph: output 0 is wrong"),
        (Multiply, "test_output_float32", "multiply:scaled:static", "static: output 0 is wrong"),
        (Multiply, "test_output_complex64", "multiply:last_element", "the worst is [2, 16]"),
        (Multiply, "test_output_int64", "multiply:last_element", "allowed ±0"),
        (Multiply, "test_output_bool", "multiply:last_element", "wrong in 1 of 51"),
        (Multiply, "test_output_bfloat16", "multiply:last_element", "wrong in 1 of 51"),
        (Multiply, "test_output_float64", "multiply:through_float32", "output 0 is wrong"),
        (Multiply, "test_output_float32", "multiply:wrong_shape", "has shape [1, 3, 17]"),
        (Multiply, "test_output_float32", "multiply:wrong_dtype", "has dtype"),
        (Multiply, "test_output_float32", "multiply:error", "raised"),
        pytest.param(
            Multiply,
            "test_output_float32",
            "multiply:zero_size:static",
            "(float32[0, 3], float32[3])",
            marks=pytest.mark.skipif(not handles_empty_tensors(), reason="this Paddle refuses empty tensors"),
        ),
        (Multiply, "test_output_float32", "multiply:input_overwritten:dygraph", "overwrote input"),
        (Multiply, "test_output_float32", "multiply:input_overwritten:static", "overwrote input"),
        (Multiply, "test_output_float32", "multiply:offset_ignored", "views at an offset"),
        (Multiply, "test_output_float32", "multiply:tail_unwritten", "got nan"),
        (Multiply, "test_output_float32", "multiply:stale_result:dygraph", "output 0 is wrong"),
        (TanhOfOneSample, "test_output_float32", "tanh:stale_result:dygraph", "output 0 is wrong"),
        (Multiply, "test_output_float32", "multiply:race:dygraph", "output 0 is wrong"),
        (Multiply, "test_inplace_float32", "multiply:in_place", "output 0 is wrong"),
        (Multiply, "test_grad_float32", "multiply_grad:upstream_averaged", "the gradient of input 0"),
        (Multiply, "test_grad_float16", "multiply_grad:upstream_permuted", "the gradient of input 0"),
        (Multiply, "test_grad_int64", "multiply_grad:last_element", "the gradient of input 0"),
        (Multiply, "test_grad_float32", "multiply_grad:lone_gradient:dygraph", "asked only for"),
        (Multiply, "test_grad_float32", "multiply_grad:lone_gradient:static", "asked only for"),
        (Tanh, "test_grad_float16", "tanh_grad:nan_lost", "with nan in the upstream gradient"),
        (Tanh, "test_grad_float32", "tanh_grad:infinity", "with inf in the upstream gradient"),
        (Tanh, "test_grad_float32", "tanh_grad:offset_ignored", "views at an offset"),
        (Tanh, "test_output_float32", "tanh:uncleared:dygraph", "got nan"),
        (Tanh, "test_output_float32", "tanh:uncleared:static", "got nan"),
        (Tanh, "test_output_float32", "tanh:overrun:dygraph", "overwrote a tensor next to"),
        (Tanh, "test_second_grad_float32", "tanh_double_grad:scaled", "the gradient of tanh"),
        (Clip, "test_output_float32", "clip:output_aliased", "shares memory with input 0"),
        (Clip, "test_output_float32", "clip:stale_attributes:dygraph", "output 0 is wrong"),
        (Transpose, "test_output_float32", "transpose:last_element:dygraph", "dygraph"),
        (LegacyAdd, "test_output_float16", "add_raw:last_element", "legacy"),
        (LegacyAdd, "test_output_float32", "add_raw:stale_result", "output 0 is wrong"),
        (Multiply, "test_grad_int64", "multiply_grad:through_int32", "past 2^32"),
        (
            Transpose,
            "test_grad_float32",
            "transpose_grad:input_overwritten:dygraph",
            "overwrote the upstream",
        ),
        (Transpose, "test_grad_float32", "transpose_grad:input_overwritten:static", "overwrote the upstream"),
        (LegacyAdd, "test_grad_float32", "add_grad:scaled", "legacy"),
    ],
)
def test_a_fault_is_caught_and_blamed_on_its_kernel(verdict, test_class, method, fault, words):
    test = verdict(test_class, method, fault)
    assert test.status == "fail", test.message
    assert words in test.message
    first = test.result.problems[0]
    assert (first.blamed or first.suspects)[0] == fault.partition(":")[0]
    assert first.blamed or "second" in method  # that pass runs the first-order kernel too


def test_a_failure_says_where_and_how_to_rerun(verdict):
    test = verdict(Tanh, "test_output_float16", "tanh:last_element")
    assert re.search(
        r"tanh on sim, float16, dygraph: output 0 is wrong in 1 of 51 elements; the worst is \[2, 16\]: "
        r"got \S+, expected \S+, allowed ±.*\n  call:  tanh\(float16\[3, 17\]\)\n"
        r"  rerun: npu-qualify run \S+test_engine.py::Tanh::test_output_float16 "
        r"--device sim --level full --seed 0",
        test.message,
    )
    assert np.argwhere(test.result.mismatch.error_map).tolist() == [[2, 16]]


def test_a_wrong_forward_kernel_is_not_blamed_on_the_gradient(verdict):
    assert verdict(Tanh, "test_grad_float32", "tanh:scaled").result.blamed == ["tanh"]


def test_a_wrong_contiguous_kernel_is_not_blamed_on_others(verdict):
    assert verdict(Tanh, "test_output_float32", "contiguous:garbage").result.blamed == ["contiguous"]
    assert verdict(Multiply, "test_inplace_float32", "strided_copy:garbage").result.blamed == ["strided_copy"]


def test_a_declared_kernel_that_does_not_run_cannot_pass(verdict):
    test = verdict(variant(Tanh, kernels=["tanh", "sin"]), "test_output_float32")
    assert test.status == "fail" and "declares sin" in test.message


def test_a_test_without_samples_cannot_pass(verdict):
    test = verdict(variant(Tanh, samples=lambda self, make: ()), "test_output_float32")
    assert test.status == "fail" and "proves nothing" in test.message


def test_a_call_that_moves_to_the_cpu_is_unsupported(verdict):
    test = verdict(
        variant(Tanh, api=lambda x: paddle.tanh(x.cpu()), modes=["dygraph"]), "test_output_float32"
    )
    assert test.status == "unsupported" and "on the CPU" in test.message


def test_a_silent_fallback_is_witnessed_in_every_mode_even_if_the_kernel_list_is_wrong():
    program = """
import unittest, test_engine as t
from op_test_base.backend import Device
Device.has = lambda *arguments: True
result = unittest.TestResult()
for base, mode in [(t.Tanh, "dygraph"), (t.Tanh, "static"), (t.LegacyAdd, "legacy")]:
    t.variant(base, modes=[mode])("test_output_float32").run(result)
print([reason for _, reason in result.skipped])
"""
    environment = os.environ | {settings.DEVICE: "sim", "NPU_SIM_WITHOUT": "tanh,add_raw"}
    child = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert re.findall(r"ran (\w+) for float32 on the CPU in (\w+) mode", child.stdout) == [
        ("tanh", "dygraph"),
        ("tanh", "static"),
        ("add_raw", "legacy"),
    ], child.stderr


def test_native_output_is_written_by_the_line_even_in_an_unbuffered_python():
    code = """
import ctypes, os
from op_test_base import OpTest
ctypes.CDLL(None).printf(b"a whole line\\nhalf a")
os._exit(0)
"""
    child = subprocess.run([sys.executable, "-u", "-c", code], capture_output=True, text=True)
    assert child.stdout.endswith("a whole line\n"), child.stderr


def test_a_dtype_that_the_device_lacks_is_unsupported(verdict):
    assert verdict(variant(Clip, dtypes=["complex64"]), "test_output_complex64").status == "unsupported"


def test_a_subclass_keeps_none_of_its_parents_dtypes():
    narrowed = variant(Tanh, dtypes=["float16"])
    assert narrowed.test_output_float16.subject.kernels == ("tanh",)
    assert narrowed.test_output_float32 is None


def test_samples_depend_on_the_seed_and_the_name_alone(verdict, monkeypatch):
    def worst(test_class):
        return verdict(test_class, "test_output_float32", "tanh:zeros").result.mismatch.worst

    first = worst(Tanh)
    np.random.seed(5)
    assert worst(variant(Tanh)) == first
    monkeypatch.setenv(settings.SEED, "1")
    assert worst(Tanh) != first


def test_invalid_arguments_must_raise_the_stated_error(verdict):
    def with_invalid(perm, error):
        samples = lambda self, make: [Sample(make(3, 5), perm).raises(error)]  # noqa: E731
        return verdict(variant(Transpose, invalid_samples=samples), "test_invalid")

    assert with_invalid([0, 1, 2], ValueError).status == "pass"
    assert "instead of KeyError" in with_invalid([0, 1, 2], KeyError).message
    assert "accepted invalid arguments" in with_invalid([0, 1], ValueError).message


def test_verify_judges_outputs_without_a_single_right_value(verdict):
    def verify(self, outputs, x):
        assert (np.sign(outputs[0]) == np.sign(x)).all(), "a sign changed"

    loose = variant(Tanh, reference=lambda x: Unspecified(x.shape), verify=verify)
    assert verdict(loose, "test_output_float32", "tanh:scaled").status == "pass"
    assert "a sign changed" in verdict(loose, "test_output_float32", "tanh:zeros").message


def test_a_wrong_reference_grad_is_not_believed(verdict):
    wrong = variant(Tanh, reference_grad=lambda upstream, x: upstream * 0)
    with pytest.warns(UserWarning, match="disagrees with central differences"):
        assert verdict(wrong, "test_grad_float32", "tanh_grad:zeros").status == "fail"
    assert verdict(wrong, "test_grad_float32").status == "pass"


def test_a_hand_set_tolerance_applies_where_it_says_and_is_reported(verdict):
    loose = variant(Tanh, tolerance=Tolerance(units=1e5, reason="a table look-up", gradient=False))
    test = verdict(loose, "test_output_float32", "tanh:scaled")
    assert test.status == "pass" and test.result.relaxed == ["set by the test: a table look-up"]
    assert verdict(loose, "test_grad_float32", "tanh_grad:scaled").status == "fail"


class Matmul(OpTest):
    __test__ = False
    api = paddle.matmul
    kernels = ["matmul"]
    reference = np.matmul

    def samples(self, make):
        yield Sample(make.array([[2048] + [1 / 20] * 4095]), make.array(np.ones((4096, 1))))
        yield Sample(make(5, 7), make(7, 3))
        yield Sample(make.array([[make.limits.smallest_subnormal * 200]]), make.array([[1]]))


@pytest.mark.parametrize(
    "dtype, hardware, entry",
    [
        ("float32", "tf32", "mantissa_bits = 10"),
        ("float32", "flush_denormals", "flush_denormals = true"),
        ("float16", "half_accumulator", "units = 200"),
    ],
)
def test_inexact_hardware_passes_only_as_its_device_file_declares(
    verdict, tmp_path, monkeypatch, dtype, hardware, entry
):
    assert verdict(Matmul, f"test_output_{dtype}", f"matmul:{hardware}").status == "fail"
    (tmp_path / "device.toml").write_text(f'[[relax]]\nkernels = ["matmul"]\nreason = "by design"\n{entry}\n')
    monkeypatch.setenv(settings.DEVICE_FILE, str(tmp_path / "device.toml"))
    test = verdict(Matmul, f"test_output_{dtype}", f"matmul:{hardware}")
    assert test.status == "pass", test.message
    assert "by design" in test.result.relaxed[0]
    assert verdict(Matmul, f"test_output_{dtype}", "matmul:zeros").status == "fail"
    assert not verdict(Tanh, f"test_output_{dtype}").result.relaxed


def test_honest_rounding_noise_is_cleared(verdict):
    with control.noise(3):
        test = verdict(Tanh, "test_grad_float32")
    assert test.status == "pass" and 0 < test.result.units < test.result.allowed_units


class ByHand(OpTest):
    __test__ = False

    @device_test(["exp"], ["float16"])
    def test_block(self, make):
        x = make(5)
        with self.on_device():
            self.assert_close(self.tensor(x).exp(), np.exp(x.astype(float)))

    @device_test(["exp_grad"])
    def test_observed(self, make):
        x, upstream = make(5), make(5)
        seen = self.observe(paddle.exp, Sample(x), "static", [upstream])
        self.assert_close(seen.gradients[0], upstream * np.exp(x.astype(float)))

    @device_test(["exp"])
    def test_idle(self, make):
        self.assert_close(make.array([1]), [1.0])


def test_hand_written_tests_are_witnessed_and_judged(verdict):
    for method, fault in (("test_block_float16", "exp:zeros"), ("test_observed_float32", "exp_grad:scaled")):
        assert verdict(ByHand, method).status == "pass"
        assert verdict(ByHand, method, fault).status == "fail"
    assert "proves nothing" in verdict(ByHand, "test_idle_float32").message


def test_paddle_is_left_in_the_mode_and_on_the_device_it_had(verdict):
    before = paddle.get_device()
    paddle.enable_static()
    paddle.set_device("cpu")
    try:
        assert verdict(Tanh, "test_grad_float32").status == "pass"
        assert not paddle.in_dynamic_mode() and paddle.get_device() == "cpu"
    finally:
        paddle.disable_static()
        paddle.set_device(before)


@pytest.mark.parametrize(("fault", "status"), [("", "pass"), ("tanh_grad:error:static", "fail")])
def test_a_program_leaves_nothing_behind(verdict, fault, status):
    def held_after_a_test():
        assert verdict(Tanh, "test_grad_float32", fault).status == status
        gc.collect()
        stacks = sum(type(thing) is traceback.StackSummary for thing in gc.get_objects())
        return internals.runtime.allocated_bytes(0), stacks

    assert held_after_a_test() == held_after_a_test()
