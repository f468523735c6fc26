"""A defect, a known failure, a limit or an allowance covers what it names, and nothing else."""

import csv
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runner_support import environment, problems, qualify, run_on_sim, write

from op_test_base import OpTest, Sample, device_test
from op_test_base.backend import cpu
from op_test_base.core.attempt import Step
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import TOO_LOOSE, Omission, Problem, call_hash
from op_test_base.core.result import Result
from op_test_base.core.subject import Subject
from op_test_base.core.tally import Tally
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.engine import admission
from op_test_base.engine.context import Context
from op_test_base.formats import known, results
from op_test_base.formats.header import Header
from op_test_base.formats.results import Run
from op_test_base.oracle.compare import Difference, Expected
from op_test_base.oracle.terms import TermCount
from op_test_base.oracle.tolerance import Rule
from op_test_base.report import html
from op_test_base.report.verdict import Verdict
from op_test_base.runner.history import DeviceHistory
from op_test_base.supervisor.watchdog import Watchdog

import paddle

RELU = ["--kernel", "relu", "-k", "paddle_defect or output_float32 or NamedOutputs"]
LONG = "length=60000/-1"  # few calls meet it, and each known crash costs a process
SOFTMAX = "npu_tests/test_softmax.py::TestSoftmax::test_grad_"


def support(run):
    with open(run.out / "support.csv", encoding="utf-8-sig") as file:
        return {row["kernel"]: row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def relu(tmp_path_factory):
    return run_on_sim(tmp_path_factory.mktemp("relu"), *RELU)


def test_the_reports_list_an_excused_call_with_its_kernel(relu):
    assert relu.verdict.startswith("PASSED (partial):")
    assert "relu turns NaN into 0" in support(relu)["relu"]["not judged"]
    assert "wrong just as on Paddle's CPU" in relu.summary


def test_a_kernel_does_not_pass_on_an_incidental_call(relu):
    standings = {name: support(relu)[name]["standing"] for name in ("relu", "hardtanh", "leaky_relu")}
    assert standings == {"relu": "pass", "hardtanh": "untested", "leaky_relu": "untested"}


@pytest.mark.parametrize("fault", ["crash:float32", "overrun", "garbage", "hang:float32"])
def test_a_fault_on_a_defects_samples_fails_in_the_dtype_of_its_calls(tmp_path, relu, fault):
    run = run_on_sim(tmp_path, *RELU, "--timeout=20", NPU_SIM_FAULT=f"relu:{fault}:nan")
    assert (run.status, run.blamed, support(run)["relu"]["float32"]) == (1, {"relu"}, "fail")
    assert qualify(tmp_path, "diff", relu.out, run.out).returncode == 1


def test_a_kernel_does_not_pass_in_a_dtype_whose_calls_were_skipped(tmp_path):
    row = support(run_on_sim(tmp_path, *RELU, NPU_SIM_FAULT="relu:crash:nan"))["relu"]
    assert (row["float16"], row["float32"], row["limits"]) == ("fail", "incomplete", "")


def test_crashes_on_a_defects_samples_switch_off_no_test_in_silence(tmp_path):
    run = run_on_sim(
        tmp_path, "--kernel", "log_softmax", "-k", "defect", NPU_SIM_FAULT="log_softmax:crash:masked=1"
    )
    assert run.verdict.startswith("FAILED") and run.blamed == {"log_softmax"}


@pytest.mark.parametrize(
    ("dtype", "forward"),
    [("float32", "scaled"), ("bfloat16", "garbage"), ("float16", "error"), ("float32", f"crash:{LONG}")],
)
def test_a_known_forward_kernel_does_not_hide_its_gradient_kernel(tmp_path, dtype, forward):
    test, fault = SOFTMAX + dtype, f"softmax:{forward}"
    few = ["--max-shapes=8"] * (not forward.endswith(LONG))
    first = run_on_sim(tmp_path, test, *few, NPU_SIM_FAULT=fault)
    assert first.blamed == {"softmax"}
    qualify(tmp_path, "known-failures", first.out, "known.txt")
    listed = [test, *few, "--known-failures=known.txt"]
    assert run_on_sim(tmp_path, *listed, NPU_SIM_FAULT=fault).results[test]["status"] == "known"
    trigger = f":{LONG}" * forward.endswith(LONG)
    both = run_on_sim(tmp_path, *listed, NPU_SIM_FAULT=f"{fault},softmax_grad:zeros{trigger}")
    assert both.verdict.startswith("FAILED") and support(both)["softmax_grad"][dtype] == "fail"


def test_two_wrong_helpers_of_one_call_are_both_named(tmp_path):
    test = "npu_tests/test_decomposition.py::TestCholesky::test_grad_float32"
    assert run_on_sim(tmp_path, test, NPU_SIM_FAULT="transpose:scaled,scale:scaled").blamed == {
        "transpose",
        "scale",
    }


def test_no_untested_limit_is_suggested(tmp_path):
    run = run_on_sim(
        tmp_path,
        "--kernel=layer_norm_grad",
        "-k",
        "TestLayerNorm and float32",
        explains=True,
        NPU_SIM_FAULT="layer_norm_grad:scaled",
    )
    assert problems(run.results) and "[[limit]]" not in run.stdout + (run.out / "report.html").read_text()


def test_the_recurrent_gradients_are_judged_in_half_precision(tmp_path):
    run = run_on_sim(tmp_path, "--kernel=rnn_grad", "--kernel=lstm_grad", "-k", "test_grad_bfloat16")
    assert run.verdict.startswith("PASSED (partial):")
    assert not [test for test, each in run.results.items() if "too_loose" in each["calls"]]


def test_the_cpu_passes_where_paddle_cannot_build_a_call_or_has_a_defect(tmp_path):
    files = [f"npu_tests/test_{name}.py" for name in ("optimizer_kernels", "activation", "loss")]
    done = qualify(tmp_path, "run", "--level=quick", "-k", "float16", *files)
    assert done.returncode == 0 and "only Paddle's CPU kernels" in done.stdout, done.stdout


class Scaled(OpTest):
    """The operator's result is 8e-5 off."""

    kernels, dtypes, modes = ["scale"], ["float32"], ["dygraph"]

    def api(self, x):
        return paddle.scale(x, 1.00008)

    def reference(self, x):
        return x

    def samples(self, make):
        yield Sample(make(65_537))

    @device_test(["scale"])
    def test_observed(self, make):
        x = make(65_537)
        self.assert_close(self.observe(self.api, Sample(x)).outputs[0], x)

    @device_test(["scale"])
    def test_on_device(self, make):
        x = make(65_537)
        with self.on_device():
            self.assert_close(self.api(self.tensor(x)), x)


class Summed(Scaled):
    kernels = ["sum"]
    test_observed = test_on_device = None

    def api(self, x):
        return paddle.sum(x)

    def reference(self, x):
        return x.sum() * 1.00008

    def samples(self, make):
        yield Sample(make(65_537, low=1, high=2))

    @device_test(["sum"])
    def test_by_hand(self, make):
        x = make(65_537, low=1, high=2)
        wanted = self.reference(x.astype(np.float64))
        self.assert_close(self.observe(self.api, Sample(x)).outputs[0], wanted)
        with self.on_device():
            self.assert_close(self.api(self.tensor(x)), wanted)


Scaled.__test__ = Summed.__test__ = False


@pytest.mark.parametrize("method", ["test_output", "test_observed", "test_on_device"])
def test_a_long_axis_that_is_not_summed_allows_no_more_error(verdict, method):
    assert verdict(Scaled, f"{method}_float32").result.blamed == ["scale"]


@pytest.mark.parametrize("method", ["test_output", "test_by_hand"])
def test_a_long_sum_is_allowed_the_error_of_a_running_one(verdict, method):
    assert verdict(Summed, f"{method}_float32").status == "pass"


def test_the_allowance_of_a_running_sum_grows_along_it():
    x = np.random.default_rng(0).uniform(1, 2, 65_537)
    terms = TermCount(lambda arrays: [arrays[0].cumsum()], [x], [x.cumsum()])
    expected = Expected(
        x.shape,
        np.dtype("float32"),
        x.cumsum(),
        Rule.of(np.dtype("float32")),
        terms=lambda rough: terms.of(0, rough),
    )
    late, early = (np.where(np.arange(x.size) == at, 5.0, 0.0) for at in (65_000, 100))
    assert expected.judge((x.cumsum() + late).astype("float32")) <= expected.allowed
    with pytest.raises(Difference):
        expected.judge((x.cumsum() + early).astype("float32"))


def test_a_capture_and_its_reproducer_allow_no_more_for_a_long_axis(tmp_path):
    write(tmp_path / "net.py", "import paddle\npaddle.linspace(1, 2, 262144).exp()", "")
    qualify(tmp_path, "capture", "net.py")
    fault, test = {"NPU_SIM_FAULT": "exp:tf32"}, "net.calls::exp::test_output_float32"
    assert run_on_sim(tmp_path, test, **fault).blamed == {"exp"}
    assert qualify(tmp_path, "repro", test, "--device=sim", **fault).returncode == 0


@pytest.mark.parametrize("fault", ["zero_unsigned", "overrun", "output_aliased"])
def test_a_reproducer_has_the_verdict_of_the_run(tmp_path, fault):
    source = """
        class Test(OpTest):
            api, kernels, dtypes, reference = paddle.ceil, ["ceil"], ["float32"], np.ceil

            def samples(self, make):
                yield Sample(make.array([-0.0, 1.0] * 32)).exactly(signed_zeros=True)
    """
    write(tmp_path / "test_it.py", source, "import numpy as np\nfrom op_test_base import *\nimport paddle\n")
    arguments = "repro", "test_it.py::Test::test_output_float32", "--device=sim", "--out=it.py"
    done = qualify(tmp_path, *arguments, NPU_SIM_FAULT=f"ceil:{fault}")
    assert done.returncode == 0, done
    load = "from op_test_base import OpTest; import runpy; runpy.run_path('it.py')"
    sound = subprocess.run(
        [sys.executable, "-c", load], cwd=tmp_path, env=environment(tmp_path, NPU_TEST_DEVICE="sim")
    )
    assert sound.returncode == 0


def test_the_example_of_a_kernel_shows_no_other_calls_crash_log():
    wrong = Problem(Status.FAIL, "equal(a)", blamed=["equal"], message="is wrong", call=0)
    crashed = Problem(Status.CRASH, "equal(b)", ["empty"], blamed=["equal"], message="killed", call=1)
    result = Result("a.py::T::t", "crash", kernels=["equal"], problems=[wrong, crashed], output="Fatal log")
    page = "".join(html.render(Verdict(Run(Header(), [result.finish("npu")]))))
    assert "is wrong" in page and "Fatal log" not in page


def test_skipped_calls_are_no_limit_and_no_pass_though_loose_ones_of_an_earlier_release_are(tmp_path):
    def verdict(reason):
        omitted = [Omission(Status.SKIPPED, reason)]
        result = Result("a.py::T::t", "pass", "float32", ["abs"], compared=1, omitted=omitted)
        (tmp_path / "results.jsonl").write_text(results.line(Header()) + results.line(result))
        found = Verdict(results.read(tmp_path))
        return found.word, found.kernels["abs"].standing

    assert verdict("abs has crashed three times on `empty`") == ("INCOMPLETE", "incomplete")
    assert verdict(TOO_LOOSE) == ("PASSED", "pass")


CALLS = st.tuples(
    st.sampled_from([None, Kind.CRASH, Kind.CRASH, Kind.VALUES]), st.sampled_from(["empty", None])
)
TESTS = st.tuples(st.sampled_from(["abs", "exp"]), st.lists(CALLS, min_size=1, max_size=5), st.booleans())


def verdict_on(tests):
    """Each test has a kernel, calls that end in a stated way, and perhaps a line among the known failures."""
    lines = [known.Entry(f"a.py::T::t{at}", "r", True, at) for at, (_, _, is_known) in tests if is_known]
    history, found = DeviceHistory(known=known.KnownFailures(lines)), []
    for number, (kernel, calls, _) in tests:
        name, subject, tally = f"a.py::T::t{number}", Subject((kernel,), "float32"), Tally()
        tally.begin(subject)
        for at, (kind, trait) in enumerate(calls):
            step = Step([kernel], "float32", "call", call_hash(name, str(at)), [trait] * bool(trait), call=at)
            context = Context(cpu(), subject, name, Watchdog(history.attempt()))
            if refused := admission.refusal(context, step.traits, step.hash):
                tally.add(refused)
            elif kind:
                problem = step.problem(kind, "", [kernel])
                history.count_death(name, step, problem, tally.result.problems)
                tally.add(Outcome.of_problem(problem))
        result = tally.result
        result.id, result.status = name, Status.SKIPPED if result.omitted else Status.PASS
        history.known.apply(result.finish("npu"))
        found.append(result)
    return Verdict(Run(Header(planned=len(found)), found))


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.lists(st.tuples(TESTS, st.booleans()), min_size=1, max_size=8))
def test_adding_tests_to_a_run_never_turns_a_failure_into_a_pass(tests):
    every = [(number, test) for number, (test, _) in enumerate(tests)]
    some = [each for each, (_, is_chosen) in zip(every, tests) if is_chosen]
    if verdict_on(some).wrong:
        assert verdict_on(every).outcome == "FAILED"
