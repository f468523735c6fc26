"""The classic form: each check passes a right kernel and catches a wrong one."""

import numpy as np
import pytest

from op_test_base import CPUPlace, NPUPlace, OpTest
from op_test_base.backend import internals
from op_test_base.compat.op_test import convert_float_to_uint16
from op_test_base.sources.classic import expected
from op_test_base.sources.classic.description import dtype_code

import paddle


def classic(op_type, make, check, **members):
    """A test class; `make` returns its inputs, attrs and outputs."""

    def setUp(self):
        self.op_type = op_type
        self.inputs, self.attrs, self.outputs = make()

    return type("Classic", (OpTest,), {"setUp": setUp, "test_it": check, **members})


def output(**keywords):
    return lambda self: self.check_output_with_place(NPUPlace(0), **keywords)


def grad(*inputs, **keywords):
    return lambda self: self.check_grad_with_place(NPUPlace(0), list(inputs or "X"), "Out", **keywords)


def softmax(dtype="float32"):
    x = np.random.rand(4, 7).astype(dtype)
    return {"X": x}, {}, {"Out": np.exp(x) / np.exp(x).sum(-1, keepdims=True)}


def matmul():
    x, y = np.random.rand(5, 6).astype("float32"), np.random.rand(6, 3).astype("float32")
    return {"X": x, "Y": y}, {}, {"Out": x @ y}


def square():
    x = np.arange(1, 7, dtype="float32").reshape(2, 3)
    return {"X": x}, {}, {"Out": x * x}


def test_a_pass_names_the_kernel_that_the_operator_chose(verdict):
    test = verdict(classic("matmul_v2", matmul, output()), "test_it")
    assert (test.status, test.result.kernels, test.result.dtype) == ("pass", ["matmul"], "float32")
    test = verdict(classic("matmul_v2", matmul, grad("X", "Y")), "test_it")
    assert (test.status, test.result.kernels) == ("pass", ["matmul_grad"])


def test_a_wrong_element_is_located(verdict):
    test = verdict(classic("matmul_v2", matmul, output()), "test_it", "matmul:last_element")
    assert test.status == "fail" and test.result.blamed == ["matmul"]
    assert "output Out is wrong in 1 of 15 elements; the worst is [4, 2]" in test.message


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_softmax_gradient_of_zeros_is_caught(verdict, dtype):
    test_class = classic("softmax", lambda: softmax(dtype), grad())
    assert verdict(test_class, "test_it").status == "pass"
    test = verdict(test_class, "test_it", "softmax_grad:zeros")
    assert test.status == "fail" and test.result.blamed == ["softmax_grad"]


def test_a_wrong_forward_kernel_is_not_blamed_on_the_backward_one(verdict):
    test = verdict(classic("softmax", softmax, grad()), "test_it", "softmax:zeros")
    assert test.status == "fail" and test.result.blamed == ["softmax"]


def test_the_command_to_rerun_a_file_of_the_fluid_era_asks_for_that_layer(verdict, monkeypatch):
    monkeypatch.setenv("NPU_TEST_FLUID", "1")
    test = verdict(classic("softmax", softmax, output()), "test_it", "softmax:zeros")
    assert test.message.rstrip().endswith("--seed 0 --fluid")


def test_the_files_tolerances_hold(verdict):
    def status(check, fault):
        return verdict(classic("matmul_v2", matmul, check), "test_it", fault).status

    assert status(output(), "matmul:scaled") == "fail"
    assert status(output(atol=0.05), "matmul:scaled") == "pass"
    assert status(output(rtol=0.01), "matmul:scaled") == "pass"
    assert status(grad(max_relative_error=0.001), "matmul_grad:scaled") == "fail"
    assert status(grad(max_relative_error=0.01), "matmul_grad:scaled") == "pass"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda out: out + 0.001, "is wrong in"),
        (lambda out: out.reshape(-1), "has shape [2, 3], expected [6]"),
    ],
)
def test_wrong_stated_outputs_fail_though_the_cpu_agrees_with_the_device(verdict, spoil, words):
    def make():
        inputs, attrs, outputs = square()
        return inputs, attrs, {"Out": spoil(outputs["Out"])}

    test = verdict(classic("square", make, output()), "test_it")
    assert test.status == "fail" and words in test.message


def test_a_lax_dtype_in_the_file_passes_and_a_wrong_one_from_the_kernel_fails(verdict):
    def make():
        inputs, attrs, outputs = square()
        return inputs, attrs, {"Out": outputs["Out"].astype("float64")}

    assert verdict(classic("square", make, output()), "test_it").status == "pass"
    test = verdict(classic("square", make, output()), "test_it", "square:wrong_dtype")
    assert test.status == "fail" and "has dtype" in test.message


def test_careless_bfloat16_outputs_give_way_to_a_wider_run(verdict):
    def make():
        x = convert_float_to_uint16(np.random.uniform(1, 2, (3, 5)))
        return {"X": x}, {}, {"Out": x}

    test = verdict(classic("square", make, output()), "test_it")
    assert (test.status, test.result.relaxed) == ("pass", [expected.HALF_REFERENCE])
    assert verdict(classic("square", make, output()), "test_it", "square:last_element").status == "fail"


@pytest.mark.parametrize(("check", "kernel"), [(output(), "softmax"), (grad(), "softmax_grad")])
def test_a_kernel_that_the_device_lacks_is_unsupported(verdict, monkeypatch, check, kernel):
    from op_test_base.backend import current

    monkeypatch.delitem(current().kernels, kernel)
    test = verdict(classic("softmax", softmax, check), "test_it")
    assert test.status == "unsupported" and kernel in test.message


def test_a_check_of_the_cpu_alone_is_no_pass(verdict):
    test = verdict(
        classic("softmax", softmax, lambda self: self.check_output_with_place(CPUPlace())), "test_it"
    )
    assert test.status == "skipped" and "only CPUPlace" in test.message and not test.result.kernels


def test_a_check_without_a_place_runs_on_the_device(verdict):
    test_class = classic("softmax", softmax, lambda self: self.check_output())
    assert verdict(test_class, "test_it", "softmax:zeros").status == "fail"


@pytest.mark.parametrize("check", [output(), grad()])
def test_python_api_adds_dygraph_and_pir(verdict, check):
    test_class = classic("softmax", softmax, check, python_api=staticmethod(paddle.nn.functional.softmax))
    test = verdict(test_class, "test_it")
    assert (test.status, test.result.modes) == ("pass", ["legacy", "dygraph", "static"])
    test = verdict(test_class, "test_it", f"{test.result.kernels[0]}:zeros:dygraph")
    assert test.status == "fail" and "dygraph:" in test.message


def test_a_python_api_that_is_another_function_is_not_the_kernels_fault(verdict):
    test = verdict(classic("softmax", softmax, output(), python_api=staticmethod(paddle.tan)), "test_it")
    assert (test.status, test.result.modes) == ("pass", ["legacy"])
    assert "python_api was left out" in test.result.lost[0]


def test_user_defined_grads_are_those_of_the_mean(verdict):
    x = square()[0]["X"]

    def status(fault="", **keywords):
        return verdict(classic("square", square, grad(**keywords)), "test_it", fault).status

    assert status(user_defined_grads=[2 * x / x.size]) == "pass"
    assert status(user_defined_grads=[2 * x]) == "fail"
    assert status(user_defined_grads=[2 * x * x], user_defined_grad_outputs=[x]) == "pass"


def test_user_defined_grads_do_not_replace_the_random_upstream_gradient(verdict):
    test_class = classic("softmax", softmax, grad(user_defined_grads=[np.zeros((4, 7), "float32")]))
    assert verdict(test_class, "test_it").status == "pass"
    assert verdict(test_class, "test_it", "softmax_grad:zeros").status == "fail"


@pytest.mark.parametrize("op_type", ["relu", "reduce_max"])
def test_kinks_and_ties_are_not_blamed_and_the_rest_is_still_checked(verdict, op_type):
    def make():
        x = np.array([[0, 0, -1], [2, 2, 0], [-3, 1, 4]], "float32")
        return {"X": x}, {"dim": [1]} if op_type == "reduce_max" else {}, {"Out": x}

    test = verdict(classic(op_type, make, grad()), "test_it")
    assert test.status == "pass"
    assert verdict(type(test), "test_it", f"{test.result.kernels[0]}:last_element").status == "fail"


def test_lists_of_named_tensors(verdict):
    def make():
        a, b = np.random.rand(2, 2, 3).astype("float32")
        return {"X": [("a", a), ("b", b)]}, {"axis": 1}, {"Out": np.hstack([a, b])}

    assert verdict(classic("concat", make, output()), "test_it").status == "pass"
    assert verdict(classic("concat", make, grad("b")), "test_it").status == "pass"
    assert "input b" in verdict(classic("concat", make, grad("b")), "test_it", "concat_grad:zeros").message


@pytest.mark.parametrize(("lod", "status"), [([[1, 1]], "pass"), ([[2, 0]], "fail")])
def test_lod_is_fed_and_compared(verdict, lod, status):
    def make():
        inputs, attrs, outputs = square()
        return {"X": (inputs["X"], [[1, 1]])}, attrs, {"Out": (outputs["Out"], lod)}

    assert verdict(classic("square", make, output()), "test_it").status == status


def test_no_check_set_leaves_an_output_out(verdict):
    def make():
        x = np.random.rand(2, 3).astype("float32")
        return {"X": x}, {"axis": [1, 0]}, {"Out": x.T, "XShape": x}

    assert verdict(classic("transpose2", make, output(no_check_set=["XShape"])), "test_it").status == "pass"
    assert verdict(classic("transpose2", make, output()), "test_it").status == "fail"


def test_a_customized_checker_judges_the_devices_outputs(verdict):
    def check(self):
        self.check_output_customized(lambda outputs: np.testing.assert_allclose(outputs[0].sum(1), 1, 1e-5))

    assert verdict(classic("softmax", softmax, check), "test_it").status == "pass"
    assert verdict(classic("softmax", softmax, check), "test_it", "softmax:zeros").result.blamed == [
        "softmax"
    ]


def test_data_depends_on_the_test_alone(verdict):
    test_class = classic("softmax", softmax, output())
    first, second = (verdict(test_class, "test_it").inputs["X"] for _ in range(2))
    assert np.array_equal(first, second)


def test_mistakes_in_the_file_are_named(verdict):
    assert "no operator softmox" in verdict(classic("softmox", softmax, output()), "test_it").message
    assert (
        "unknown keyword 'atoll'" in verdict(classic("softmax", softmax, output(atoll=1)), "test_it").message
    )
    assert (
        "'Y' is not among self.inputs" in verdict(classic("softmax", softmax, grad("Y")), "test_it").message
    )


def test_kernels_are_probed_without_running():
    test_class = classic("softmax", softmax, output(), test_check_grad=grad())
    assert test_class.probe_kernels("test_it") == ("softmax",)
    assert test_class.probe_kernels("test_check_grad") == ("softmax_grad",)


@pytest.mark.parametrize("copied", [True, False])
def test_memory_that_nothing_wrote_is_wrong_whatever_earlier_tests_left_in_it(verdict, copied):
    def make():
        zeros = [(name, np.zeros((3, 5), "float32")) for name in ("a", "b", "c")]
        attrs = {"copy_data": copied, "dtype": dtype_code("float32")}
        return {"Input": zeros}, attrs, {"Output": zeros, "FusedOutput": np.zeros(1, "float32")}

    internals.runtime.release_free_memory()
    internals.tensors.dense_tensor(np.zeros(1 << 20, np.uint8), paddle.CustomPlace("npu", 0))
    test = verdict(classic("coalesce_tensor", make, output(no_check_set=["FusedOutput"])), "test_it")
    assert test.status == ("pass" if copied else "fail"), test.message


@pytest.mark.parametrize("python_api", [None, staticmethod(paddle.matmul)])
@pytest.mark.parametrize(("check", "kernel"), [(output(), "matmul"), (grad("X", "Y"), "matmul_grad")])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("offset_ignored", "views at an offset"), ("race", "is wrong in 1 of"), ("overrun", "on sim")],
)
def test_views_repeats_and_guard_bands_reach_a_classic_test(verdict, python_api, check, kernel, fault, words):
    test_class = classic("matmul_v2", matmul, check, python_api=python_api)
    assert verdict(test_class, "test_it").status == "pass"
    wrong = verdict(test_class, "test_it", f"{kernel}:{fault}")
    assert (wrong.status, set(wrong.named)) == ("fail", {kernel}) and words in wrong.message


def test_a_write_past_the_result_of_an_operator_is_called_that(verdict):
    assert "overwrote" in verdict(classic("matmul_v2", matmul, output()), "test_it", "matmul:overrun").message


def test_python_api_gets_strided_views(verdict):
    test_class = classic("matmul_v2", matmul, output(), python_api=staticmethod(paddle.matmul))
    wrong = verdict(test_class, "test_it", "contiguous:strides_ignored")
    assert wrong.status == "fail" and "strided views" in wrong.message and "contiguous" in wrong.named


def test_a_call_too_large_for_a_minus_one_is_still_repeated(verdict):
    def large():
        x = np.random.rand(300, 300).astype("float32")
        return {"X": x}, {}, {"Out": x * x}

    assert verdict(classic("square", large, output()), "test_it", "square:race").named == ["square"]
