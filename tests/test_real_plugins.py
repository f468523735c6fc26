"""A plugin that lacks helpers, crashes, or runs under other flags still gets a verdict for every call."""

import re

import numpy as np
import pytest
from runner_support import problems, qualify, run_on_sim, write
from test_classic import classic, grad, output, softmax
from test_engine import Tanh, variant

from op_test_base import CPUPlace, NPUPlace
from op_test_base.compat.op_test import OpTest as PaddleOpTest
from op_test_base.core import settings

import paddle

ADD = ["npu_tests/test_binary.py::TestAdd", "-k", "test_output_float"]
SOFTMAX = ["npu_tests/test_softmax.py::TestSoftmax", "-k", "float32"]
SETTINGS = [
    {"FLAGS_use_stride_kernel": "0"},
    {"FLAGS_enable_pir_api": "0"},
    {"FLAGS_allocator_strategy": "naive_best_fit"},
    {"FLAGS_selected_npus": "1"},
    {"NPU_SIM_WITHOUT": "contiguous,xccl_*"},
    {"NPU_SIM_MIN_CHUNK": "256", "NPU_SIM_PADDING": "32"},
]


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: next(iter(setting)))
def test_no_verdict_depends_on_a_vendors_setting(tmp_path, setting):
    tests = [f"npu_tests/test_{name}" for name in ("softmax.py", "unary.py::TestAbs", "unary.py::TestExp")]
    tests += ["-k", "output_float32 or grad_float32 and not second"]
    sound = run_on_sim(tmp_path, *tests, **setting)
    assert sound.status == 0 and {each["status"] for each in sound.results.values()} == {"pass"}, sound.stdout
    faults = "softmax_grad:garbage:rank4,log_softmax:zeros:static,abs:overrun,exp:tail_unwritten"
    faulty = run_on_sim(tmp_path, *tests, "--max-shapes=12", NPU_SIM_FAULT=faults, **setting)
    assert (faulty.status, faulty.blamed) == (1, {"softmax_grad", "log_softmax", "abs", "exp"})


@pytest.mark.parametrize("setting", [SETTINGS[0], SETTINGS[4]], ids=lambda setting: next(iter(setting)))
def test_a_kernel_that_paddle_picks_only_with_views_is_skipped_without_them(tmp_path, setting):
    tests = ["npu_tests/test_subscripts.py", "-k", "TestReadByIndexArrays and output_float32"]
    run = run_on_sim(tmp_path, *tests, **setting)
    assert run.status == 0 and sorted(each["status"] for each in run.results.values()) == ["pass", "skipped"]


def test_a_kernel_that_is_wrong_only_on_its_first_launch_fails(tmp_path):
    run = run_on_sim(tmp_path, *ADD, NPU_SIM_FAULT="add:garbage:first")
    assert run.status == 1 and run.results[f"{ADD[0]}::test_output_float16"]["status"] == "fail"


def test_a_missing_helper_costs_only_the_variants_that_need_it(tmp_path):
    run = run_on_sim(tmp_path, *SOFTMAX, NPU_SIM_WITHOUT="contiguous")
    assert run.status == 0 and {each["status"] for each in run.results.values()} == {"pass"}
    for text in (
        run.stdout,
        run.summary,
        qualify(tmp_path, "doctor", "--device=sim", NPU_SIM_WITHOUT="contiguous").stdout,
    ):
        assert "the plugin has no contiguous, so no call runs on strided views" in text
    at_an_offset = run_on_sim(
        tmp_path, *SOFTMAX, NPU_SIM_WITHOUT="contiguous", NPU_SIM_FAULT="softmax:offset_ignored"
    )
    assert at_an_offset.blamed == {"softmax"}


@pytest.mark.parametrize(
    "fault",
    [
        "memory_copy_d2h:last_element",
        "memory_copy_h2d:last_element",
        "memory_copy_d2h:zeros",
        "memory_copy_h2d:crash",
        "memory_copy_d2d:zeros",
        "contiguous:garbage",
        "strided_copy:last_element",
        "memcpy_d2h:crash",
        "stream_wait_event:no_wait",
        "synchronize_stream:no_wait",
        "synchronize_event:no_wait",
        "synchronize_device:no_wait",
        "query_event:always_ready",
        "query_stream:always_ready",
        "record_event:no_record",
        "memory_copy_h2d:late_read",
        "async_memory_copy_h2d:late_read",
        "async_memory_copy_h2d:scratch_freed",
        "async_memory_copy_d2h:unordered",
        "async_memory_copy_d2d:unordered",
    ],
)
def test_a_wrong_helper_is_reported_once_and_nothing_that_uses_it_is_blamed(tmp_path, fault):
    tests = ["npu_tests/test_search.py::TestArgsort", "npu_tests/test_unary.py::TestAbs"]
    run = run_on_sim(tmp_path, *tests, "-k", "output_float32", NPU_SIM_FAULT=fault)
    assert (run.status, run.blamed) == (1, {fault.partition(":")[0]}), run.stdout
    assert len([each for each in run.results.values() if each.get("problems")]) == 1


@pytest.mark.parametrize("fault", ["conv2d:error", "silu:scaled", "batch_norm_grad:zeros", "momentum:crash"])
def test_of_a_models_kernels_only_the_one_that_is_wrong_alone_is_blamed(tmp_path, fault):
    run = run_on_sim(
        tmp_path,
        "npu_tests/test_models.py::TestConvolutionalNet",
        "-k",
        "dygraph or to_static",
        NPU_SIM_FAULT=fault,
    )
    assert [each.get("blamed") for each in run.results.values()] == [[fault.partition(":")[0]]] * 2


def test_two_kernels_of_one_call_each_answer_for_their_own_fault(tmp_path):
    both = "lambda x: paddle.exp(paddle.tanh(x))"
    source = f"""
        class Test(OpTest):
            api, kernels, dtypes = staticmethod({both}), ["tanh", "exp"], ["float32"]

            def samples(self, make):
                yield from (Sample(make(2, 2, 2, 2, 2)), Sample(make(5)))
    """
    write(tmp_path / "test_two.py", source, "from op_test_base import OpTest, Sample\nimport paddle\n")
    run = run_on_sim(tmp_path, "test_two.py", NPU_SIM_FAULT="tanh:error:high_rank,exp:error:static")
    assert [each["blamed"] for each in problems(run.results)] == [["tanh"], ["exp"]]


@pytest.mark.parametrize("fault", ["layer_norm:garbage:output1", "layer_norm_grad:zeros:float16"])
def test_a_gradient_kernel_is_not_blamed_for_what_the_forward_kernel_saved(tmp_path, fault):
    run = run_on_sim(
        tmp_path, "--kernel", "layer_norm_grad", "--level=quick", "-k", "test_grad_float", NPU_SIM_FAULT=fault
    )
    assert run.blamed == {fault.partition(":")[0]}


@pytest.fixture(scope="module")
def young(tmp_path_factory):
    home = tmp_path_factory.mktemp("young")
    run = run_on_sim(
        home, "--kernel", "add", "--kernel", "transpose", "--kernel", "argsort", NPU_SIM_PROFILE="young"
    )
    run.home = home
    return run


def test_a_crash_costs_its_call_and_the_summary_says_what_the_crashes_share(young):
    assert (young.status, young.blamed) == (1, {"add", "transpose", "argsort"})
    assert re.search(r"add: crashes in calls that are `empty`.* \(3 of \d+ calls", young.stdout)
    crashed = next(each for each in young.results.values() if each.get("blamed") == ["add"])
    problem = crashed["problems"][0]
    assert crashed["calls"]["pass"] > 5 and crashed["status"] == problem["status"] == "crash"
    assert re.search(r"[\[ ]0[,\]]", problem["sample"])
    assert (problem["variant"], problem["traits"][0]) == ("dygraph", "empty")
    assert "timeout" not in {each["status"] for each in young.results.values()}


def test_after_three_crashes_on_a_trait_its_calls_are_skipped_and_no_pass(young):
    spared = [each for each in young.results.values() if "three times on `empty`" in each["message"]]
    assert spared and all(each["status"] == "skipped" and each["calls"]["pass"] for each in spared)


def test_what_the_driver_wrote_is_kept_with_the_call(young):
    explained = [problem for problem in problems(young.results) if problem["blamed"] == ["transpose"]]
    assert explained and all("the process wrote" in problem["message"] for problem in explained)


def test_a_kernel_is_selected_by_the_tests_that_judge_it(young):
    assert not [
        test for test in young.results if re.search("collectives|test_runtime.py::Test(Copies|Streams)", test)
    ]


def test_with_the_vendors_limits_the_kernels_pass_and_are_shown_as_limited(young):
    limits = {"add": "empty", "transpose": "high_rank", "argsort": "zero_rank"}
    entries = [
        f'[[limit]]\nkernels = ["{k}"]\ntraits = ["{trait}"]\nreason = "r"' for k, trait in limits.items()
    ]
    write(young.home / "device.toml", "\n".join(entries), "")
    run = run_on_sim(
        young.home,
        "--kernel",
        "add",
        "--kernel",
        "transpose",
        "--kernel",
        "argsort",
        "--device-file",
        "device.toml",
        NPU_SIM_PROFILE="young",
    )
    assert run.status == 0 and "with limits" in run.verdict and "3 pass with limits" in run.stdout, run.stdout
    assert sum(each.get("calls", {}).get("limited", 0) for each in run.results.values()) > 10
    assert "not on empty" in run.summary and "not on empty" in (run.out / "junit.xml").read_text()


def test_a_kernel_whose_calls_are_all_limited_has_not_passed(tmp_path):
    write(tmp_path / "device.toml", '[[limit]]\nkernels = ["*"]\ntraits = ["zero_rank"]\nreason = "r"', "")
    run = run_on_sim(tmp_path, "--kernel", "mean_all", "-k", "output_float32", "--device-file", "device.toml")
    assert run.status == 1 and run.verdict.startswith("NOTHING PASSED")


def test_a_limit_on_views_leaves_out_only_those_variants(tmp_path):
    write(tmp_path / "device.toml", '[[limit]]\nkernels = ["softmax*"]\ntraits = ["view"]\nreason = "r"', "")
    run = run_on_sim(
        tmp_path, *SOFTMAX, "--device-file", "device.toml", NPU_SIM_FAULT="softmax:offset_ignored"
    )
    assert run.status == 0 and "with limits" in run.verdict


@pytest.mark.parametrize(
    ("fault", "status", "mode"),
    [
        ("add:thread_crash:empty:static", "crash", "static"),
        ("add:hang:empty", "timeout", "dygraph"),
        ("add:sticky_error:empty", "fail", "dygraph"),
    ],
)
def test_the_rest_of_a_test_runs_whatever_one_call_does(tmp_path, fault, status, mode):
    run = run_on_sim(tmp_path, ADD[0] + "::test_output_float32", NPU_SIM_FAULT=fault)
    (result,) = run.results.values()
    assert result["calls"]["pass"] > 100 and run.blamed == {"add"}
    assert set(result["calls"]) - {"skipped"} == {
        "pass",
        status,
    }  # after three deaths, empty calls are left out
    assert all("empty" in each["traits"] and each["variant"] == mode for each in result["problems"])


@pytest.mark.parametrize("launch", [2, 3])
def test_an_assign_that_goes_wrong_during_a_probe_gets_no_strided_copy_blamed(tmp_path, launch):
    done = qualify(tmp_path, "doctor", "--device=sim:0", NPU_SIM_FAULT=f"assign:garbage:call={launch}")
    assert done.returncode == 0 and "is wrong" not in done.stdout


def test_a_kernel_that_compiles_is_no_hang(tmp_path):
    test = "npu_tests/test_unary.py::TestAbs::test_output_float32"
    assert run_on_sim(tmp_path, test, "--level=quick", NPU_SIM_FAULT="abs:compile=11").status == 0


def test_a_kernel_that_only_throws_unimplemented_is_said_to(verdict):
    assert "only throws Unimplemented" in verdict(Tanh, "test_output_float32", "tanh:unimplemented").message


def test_each_bad_call_is_a_subtest(verdict):
    assert len(re.findall(r"call:  tanh", verdict(Tanh, "test_output_float32", "tanh:zeros").message)) == 2


def test_without_collectives_their_tests_are_unsupported(tmp_path):
    run = run_on_sim(
        tmp_path, "npu_tests/test_collectives.py", "npu_tests/test_data_parallel.py", NPU_SIM_WITHOUT="xccl_*"
    )
    assert {each["status"] for each in run.results.values()} == {"unsupported"}


def test_a_collective_that_paddle_cannot_make_up_for_is_unsupported_and_not_blamed(tmp_path):
    test = "npu_tests/test_collectives.py::TestCollectives::test_all_to_all_float32"
    run = run_on_sim(tmp_path, test, NPU_SIM_WITHOUT="xccl_all_to_all,xccl_send,xccl_recv")
    assert run.results[test]["status"] == "unsupported" and not run.blamed


@pytest.mark.parametrize(
    "callback", ["xccl_all_reduce:zeros", "xccl_all_reduce:unordered", "xccl_all_gather:unordered"]
)
def test_a_wrong_collective_is_not_blamed_on_a_kernel(tmp_path, callback):
    tests = [
        "npu_tests/test_collectives.py",
        "npu_tests/test_data_parallel.py",
        "-k",
        "float32 and (all_ or training)",
    ]
    assert run_on_sim(tmp_path, *tests, NPU_SIM_FAULT=callback).blamed == {callback.partition(":")[0]}


def test_coarse_chunks_are_said_to_turn_the_guards_off(tmp_path):
    run = run_on_sim(tmp_path, *SOFTMAX, NPU_SIM_MIN_CHUNK="8192", NPU_SIM_FAULT="softmax:tail_unwritten")
    assert (
        run.blamed == {"softmax"} and "guard bands are off within the plugin's chunks of 8,192" in run.summary
    )


def test_as_strided_may_be_registered_for_all_layouts(tmp_path):
    run = run_on_sim(tmp_path, "--kernel", "as_strided", "-k", "float32", NPU_SIM_AS_STRIDED="ALL_LAYOUT")
    assert run.status == 0, run.stdout
    wrong = run_on_sim(
        tmp_path,
        "--kernel",
        "as_strided",
        "-k",
        "float32",
        NPU_SIM_AS_STRIDED="ALL_LAYOUT",
        NPU_SIM_FAULT="as_strided:error",
    )
    assert wrong.blamed == {"as_strided"}


def test_a_variant_that_paddle_cannot_build_is_left_out_with_the_reason(verdict):
    def api(x):
        assert x.shape[0] > 0
        return paddle.tanh(x)

    test = verdict(variant(Tanh, api=api), "test_output_float32")
    assert test.status == "pass" and "cannot build the operator with a -1" in test.result.lost[0]


def test_a_classic_test_does_not_forgive_half_precision_in_dygraph(verdict):
    api = staticmethod(paddle.nn.functional.softmax)
    test_class = classic("softmax", lambda: softmax("float16"), output(), python_api=api)
    assert verdict(test_class, "test_it").result.modes == ["legacy", "dygraph", "static"]
    assert verdict(test_class, "test_it", "softmax:zeros:dygraph").result.blamed == ["softmax"]


def test_a_python_api_that_promotes_its_operands_is_not_held_against_a_kernel(verdict):
    x = np.linspace(1, 2, 6, dtype="float16")
    described = {"X": x, "FactorTensor": np.array([3], "float32")}, {}, {"Out": x**3}
    test = verdict(classic("pow", lambda: described, grad(), python_api=staticmethod(paddle.pow)), "test_it")
    assert test.status == "pass" and "python_api was left out" in test.result.lost[0], test.message


@pytest.mark.parametrize("check", [output(), grad(max_relative_error=1e-6)])
def test_a_classic_test_obeys_the_device_file(verdict, tmp_path, monkeypatch, check):
    test_class = classic("softmax", softmax, check)
    assert verdict(test_class, "test_it", "softmax:tf32").status == "fail"
    write(
        tmp_path / "device.toml", '[[relax]]\nkernels = ["softmax"]\nmantissa_bits = 10\nreason = "TF32"', ""
    )
    monkeypatch.setenv(settings.DEVICE_FILE, str(tmp_path / "device.toml"))
    test = verdict(test_class, "test_it", "softmax:tf32")
    assert test.status == "pass" and "TF32" in test.result.relaxed[0]
    assert verdict(test_class, "test_it", "softmax:zeros").status == "fail"


@pytest.mark.parametrize(
    "check",
    [
        lambda self: self.check_grad_with_place(
            NPUPlace(), ["X"], "Out", None, 0.005, False, 0.005, None, None, True, CPUPlace()
        ),
        lambda self: self.check_grad_with_place(
            NPUPlace(),
            ["X"],
            "Out",
            None,
            0.005,
            False,
            0.005,
            None,
            None,
            True,
            False,
            False,
            False,
            CPUPlace(),
            1e-5,
        ),
        lambda self: self.check_grad(
            ["X"], "Out", None, 0.005, False, 0.005, None, None, True, False, False, False, 1e-5, False, True
        ),
        lambda self: self.check_output_with_place(NPUPlace(), 1e-5, None, False, True, None, False),
        lambda self: self.check_output(1e-5, ["XShape"], check_prim=self.check_prim, check_eager=True),
        lambda self: self.check_inplace_output_with_place(NPUPlace(), None, inplace_atol=1e-5),
        lambda self: np.testing.assert_allclose(
            self._calc_dygraph_output(NPUPlace())["Out"][0].numpy(), self.outputs["Out"], 1e-5
        ),
    ],
)
def test_the_signatures_of_paddle_2_and_3_are_taken(verdict, check):
    test_class = type("Classic", (PaddleOpTest,), dict(vars(classic("softmax", softmax, check))))
    sound = verdict(test_class, "test_it")
    assert sound.status == "pass" and sound.result.compared, sound.message
    assert verdict(test_class, "test_it", "softmax:zeros").status == "fail"
