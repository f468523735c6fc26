"""Explanations: the condition of a failure, its smallest call, and the limits that follow."""

import time
from random import Random

import pytest
from runner_support import problems, run_on_sim

from op_test_base import Sample
from op_test_base.core.condition import Condition
from op_test_base.core.operation import TensorInfo
from op_test_base.core.problem import Problem
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.explain.clauses import holds, simplest
from op_test_base.explain.example import Example
from op_test_base.explain.explainer import Explainer
from op_test_base.explain.terms import terms_of
from op_test_base.sampling.choosers import Replay, TooCostly
from op_test_base.sampling.drivers import RandomSketches
from op_test_base.sampling.make import Make
from op_test_base.sampling.space import Space

MATMUL = "npu_tests/test_linalg.py::TestMatmul::test_output_float32"


def toy(make):
    shape, axis = make.dims_and_axis((2, 3), least=1)
    return Sample(shape, axis, make.choice(["a", "b", "c"], "mode"), make.flag("bias"))


SPACE = Space(toy, Make("float32", 0))


def arguments_of(sample):
    shape, axis, mode, has_bias = sample.args
    bias = TensorInfo("float32", shape[-1:]) if has_bias else None
    return {"x": TensorInfo("float32", shape), "bias": bias, "axis": axis, "mode": mode}


def random_samples(seed, count):
    sketches = RandomSketches(lambda chooser: bool(SPACE.sample(chooser)), Random(seed))
    return [SPACE.sample(sketches.chooser(1 << 14)) for _ in range(count)]


def explained(is_wrong):
    """The explainer, and its conditions, on a pretended device."""

    def run(draw, budget, is_run=True):
        chooser = Replay(draw.choices, budget or float("inf"))
        try:
            sample = SPACE.sample(chooser, draw.seed)
        except TooCostly:
            return None
        arguments, problem = arguments_of(sample), Problem(Status.FAIL, blamed=["toy"], kind=Kind.VALUES)
        found = [problem] if is_wrong(arguments) else []
        terms = terms_of(arguments, ())
        return Example(
            sample.draw, [*chooser.asked.values()], terms, "", terms["x.size"], found, not found, 1
        )

    explainer = Explainer(run, "toy", (Kind.VALUES, ""), time.monotonic() + 600)
    first = next(each for each in random_samples(0, 2000) if is_wrong(arguments_of(each)))
    return explainer, explainer.rules() if explainer.shrunk(first.draw) else []


@pytest.mark.parametrize(
    "when",
    [
        ("mode == 'b'", "x.shape[-1] > 100"),
        ("bias != none", "x.shape[axis] % 16 != 0"),
        ("x.ndim == 3", "x.shape[0] == x.shape[-1]"),
        ("x.shape[0] % 7 == 3", "mode != 'a'", "x.shape[-1] < 20"),
    ],
)
def test_a_planted_condition_is_found(when):
    planted = Condition(when)
    _, (rule,) = explained(planted.fits_arguments)
    said = Condition(tuple(map(str, rule)))
    fresh = list(map(arguments_of, random_samples(1, 600)))
    assert sum(map(planted.fits_arguments, fresh)) > 3
    assert all(said.fits_arguments(each) == planted.fits_arguments(each) for each in fresh), said


def test_the_smallest_call_lies_on_the_threshold():
    explainer, (rule,) = explained(Condition(("x.shape[-1] > 100",)).fits_arguments)
    assert explainer.smallest(rule).elements == 101


def test_two_faults_get_two_conditions():
    faults = Condition(("mode == 'b'", "bias != none")), Condition(("x.shape[-1] > 40", "x.ndim == 3"))

    def is_wrong(arguments):
        return any(each.fits_arguments(arguments) for each in faults)

    _, rules = explained(is_wrong)
    fresh = list(map(arguments_of, random_samples(1, 400)))
    assert len(rules) == 2
    assert all(any(holds(rule, terms_of(each, ())) for rule in rules) == is_wrong(each) for each in fresh)


def test_a_kernel_that_is_always_wrong_has_the_empty_condition():
    assert explained(lambda arguments: True)[1] == [()]


def test_a_failure_without_a_cause_in_the_arguments_gets_no_condition():
    assert explained(lambda arguments: Random(repr(arguments)).random() < 0.4)[1] == []


@pytest.mark.parametrize("seed", range(8))
def test_a_rule_and_its_text_say_the_same(seed):
    calls = list(map(arguments_of, random_samples(seed, 60)))
    terms = [terms_of(each, ()) for each in calls]
    rule = simplest(terms[:2], terms[2:], 4)
    for arguments, each in zip(calls, terms) if rule else ():
        assert Condition(tuple(map(str, rule))).fits_arguments(arguments) == holds(rule, each)
    assert rule is None or [holds(rule, each) for each in terms] == [True] * 2 + [False] * 58


def test_a_run_says_when_and_its_suggested_limit_leaves_no_wrong_call(tmp_path):
    fault = {"NPU_SIM_FAULT": "matmul:garbage:where=a1/eq/1:where=i0.shape-1/gt/256"}
    run = run_on_sim(tmp_path, MATMUL, "--explain=300", **fault)
    assert {tuple(each["when"]) for each in problems(run.results)} == {
        ("transpose_y == true", "x.shape[-1] > 256")
    }
    assert "wrong when `transpose_y == true` and `x.shape[-1] > 256`" in run.stdout
    assert (
        "257" in problems(run.results)[0]["smallest"]
        and "x.shape[-1] &gt; 256" in (run.out / "report.html").read_text()
    )
    limits = (run.out / "suggested-limits.toml").rename(tmp_path / "device.toml")
    again = run_on_sim(tmp_path, MATMUL, "--device-file", limits, "--seed=1", **fault)
    assert again.verdict.startswith("PASSED (partial, with limits)")
    assert not (again.out / "suggested-limits.toml").exists()


def test_a_range_of_values_is_a_condition_too(tmp_path):
    test = "npu_tests/test_unary.py::TestAbs::test_output_float32"
    run = run_on_sim(tmp_path, test, "--explain=300", NPU_SIM_FAULT="abs:garbage:where=i0.absmax/gt/1000")
    ((clause,),) = {tuple(each["when"]) for each in problems(run.results)}
    assert clause.startswith("x.absmax > ") and 500 < float(clause.split()[-1]) <= 1010


def test_a_crash_is_explained_across_fresh_workers(tmp_path):
    test = "npu_tests/test_reduction.py::TestSum::test_output_int64"
    run = run_on_sim(tmp_path, test, "--explain=300", NPU_SIM_FAULT="sum:crash:where=a2/eq/1")
    assert ["keepdim == true"] in [each.get("when") for each in problems(run.results)]


def test_crashes_of_empty_calls_are_not_put_down_to_their_other_lengths(tmp_path):
    test = "npu_tests/test_binary.py::TestMultiply::test_output_float32"
    fault = "multiply:crash:where=i1.size/eq/0:where=i0.size/gt/0"
    found = problems(run_on_sim(tmp_path, test, "--explain=10", NPU_SIM_FAULT=fault).results)
    assert found and all(set(each.get("when", ())) <= {"empty", "broadcast"} for each in found)


def test_an_always_wrong_kernel_is_said_to_be_so_and_gets_no_limit(tmp_path):
    test = "npu_tests/test_unary.py::TestAbs::test_output_float32"
    run = run_on_sim(tmp_path, test, explains=True, NPU_SIM_FAULT="abs:garbage")
    assert "wrong in every call" in run.stdout and not (run.out / "suggested-limits.toml").exists()


def test_explaining_can_be_turned_off(tmp_path):
    run = run_on_sim(tmp_path, MATMUL, "--explain=0", "--level=quick", NPU_SIM_FAULT="matmul:garbage")
    assert run.status == 1 and not any("when" in each for each in problems(run.results))
