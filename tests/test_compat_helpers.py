"""Files that take their places, and their checks of higher gradients, from Paddle's helpers."""

import csv

import pytest
from runner_support import run_on_sim, write

API = """
import unittest
import numpy as np
import paddle
import gradient_checker
from decorator_helper import prog_scope
from op_test import OpTest, get_cuda_version, get_device, get_device_place, get_places, is_custom_device
from paddle.base import core

X = np.linspace(0.1, 1, 12, dtype="float32").reshape(3, 4)

def run(function):
    paddle.disable_static(get_places()[0])
    return function(paddle.to_tensor(X)).numpy()

class TestApi(unittest.TestCase):
    def tearDown(self):
        paddle.enable_static()

    def test_begins_as_its_script_would(self):
        self.assertFalse(paddle.in_dynamic_mode())

    def test_helpers(self):
        self.assertTrue(is_custom_device() and get_cuda_version() > 12000)
        self.assertTrue(core.is_bfloat16_supported(get_device_place()))
        for name in (get_device(), "another_vendors_gpu"):
            self.assertEqual(str(paddle.set_device(name)), "Place(npu:0)")

    def test_values(self):
        np.testing.assert_allclose(run(paddle.sinh), np.sinh(X), rtol=1e-5)

    def test_two_operators(self):
        self.assertTrue(np.allclose(run(lambda x: x.log().cos()), np.cos(np.log(X)), atol=1e-5))

    def test_shape(self):
        np.testing.assert_equal(list(run(paddle.erf).shape), [3, 4])

    def test_that_zeros_would_pass(self):
        np.testing.assert_allclose(run(paddle.atan), np.arctan(X), atol=10)

class TestGradients(unittest.TestCase):
    @prog_scope()
    def check(self, check, place):
        x = paddle.static.data("x", X.shape, "float32")
        check([x], paddle.tanh(x), x_init=X, place=place, eps=0.005)

    def test_second(self):
        self.check(gradient_checker.double_grad_check, get_device_place())

    def test_third(self):
        self.check(gradient_checker.triple_grad_check, get_device_place())

    def test_second_in_dygraph(self):
        def check(*args, eps, **keywords):
            gradient_checker.double_grad_check_for_dygraph(lambda x: paddle.tanh(x[0]), *args, **keywords)

        self.check(check, get_device_place())

    def test_on_the_cpu(self):
        self.check(gradient_checker.double_grad_check, paddle.CPUPlace())

class TestLoose(OpTest):
    def setUp(self):
        self.op_type, self.inputs, self.outputs = "exp", {"X": X}, {"Out": np.exp(X)}

    def test_output(self):
        self.check_output(atol=100, check_pir_onednn=self.check_pir_onednn)

    def test_grad(self):
        self.check_grad(["X"], "Out", max_relative_error=2.5)

    def test_stated_grad(self):
        self.check_grad(["X"], "Out", max_relative_error=2.5, user_defined_grads=[np.exp(X) / X.size])

if __name__ == "__main__":
    paddle.enable_static()
    unittest.main()
"""


@pytest.fixture
def run_file(tmp_path):
    write(tmp_path / "test_api.py", API, preamble="")
    write(tmp_path / "gradient_checker.py", "raise SystemExit('not this one')", preamble="")

    def run(*arguments, **variables):
        done = run_on_sim(tmp_path, "test_api.py", *arguments, **variables)
        done.tests = {name.partition("::Test")[2]: result for name, result in done.results.items()}
        return done

    return run


def test_a_sound_device_passes_and_gets_credit_only_where_values_were_compared(run_file):
    run = run_file()
    others = {name: each["status"] for name, each in run.tests.items() if each["status"] != "pass"}
    assert others == {"Gradients::test_on_the_cpu": "skipped"}, run.stdout
    kernels = {name: each["kernels"] for name, each in run.tests.items() if not each.get("plain")}
    assert kernels["Api::test_values"] == ["sinh"] and kernels["Api::test_two_operators"] == ["log", "cos"]
    assert "tanh_triple_grad" in kernels["Gradients::test_third"]
    with (run.out / "support.csv").open(encoding="utf-8-sig") as file:
        passing = {row["kernel"] for row in csv.DictReader(file) if row["standing"] == "pass"}
    assert {"sinh", "tanh_double_grad", "exp", "exp_grad"} <= passing
    assert not passing & {"erf", "atan", "log", "cos"}


def test_wrong_kernels_are_named(run_file):
    faults = "sinh:scaled,cos:garbage,tanh_double_grad:scaled,exp_grad:scaled"
    run = run_file(NPU_SIM_FAULT=faults)
    blamed = {name: each["blamed"] for name, each in run.tests.items() if each["status"] == "fail"}
    assert blamed == {
        "Api::test_values": ["sinh"],
        "Api::test_two_operators": ["cos"],
        **{
            f"Gradients::test_{name}": ["tanh_double_grad"]
            for name in ("second", "third", "second_in_dygraph")
        },
        **{f"Loose::test_{name}": ["exp_grad"] for name in ("grad", "stated_grad")},
    }


def test_a_loose_file_still_catches_a_wrong_output(run_file):
    assert run_file("-k", "TestLoose and output", NPU_SIM_FAULT="exp:scaled").blamed == {"exp"}


def test_a_kernel_that_ran_on_the_cpu_is_no_pass(run_file):
    run = run_file("-k", "values or second", NPU_SIM_WITHOUT="sinh,tanh_double_grad")
    assert {each["status"] for each in run.tests.values()} == {"unsupported"} and len(run.tests) == 3
