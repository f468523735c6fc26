"""`npu-qualify mutate`: what it counts, what it leaves out, and a seeded sample of the shipped suite."""

import json
import random
import shlex
import subprocess
import sys
from fnmatch import filter as matching

import numpy as np
import pytest
import tomli
from runner_support import qualify

from op_test_base.sim import build, control, faults
from op_test_base.tools.mutate import mutants
from op_test_base.tools.mutate.conjunctions import conjunction

import paddle

# A plain unittest file, as weak as they come: one positive vector, in dygraph.
WEAK = """
import os
import unittest
import numpy as np
import paddle

def x():
    return paddle.to_tensor(np.array([4.0, 9.0], "float32"), place="npu:0")

class Test(unittest.TestCase):
    def test_sqrt(self):
        np.testing.assert_allclose(x().sqrt().numpy(), [2, 3], rtol=0.01)

    def test_always_fails(self):
        self.assertEqual(x().sqrt().tolist(), [])

    def test_always_crashes(self):
        x().sqrt()
        os.abort()

    def test_dies_of_a_wrong_result(self):
        if x().exp().numpy()[0] == 0:
            os.abort()
"""


def mutate(*arguments, cwd):
    command = [sys.executable, "-m", "op_test_base", "mutate", *arguments, "--out", "out.json"]
    run = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert run.returncode in (0, 1) and (cwd / "out.json").exists(), run.stderr
    report = json.loads((cwd / "out.json").read_text())
    return run, report, {f"{entry['kernel']}:{entry['fault']}": entry for entry in report["mutants"]}


@pytest.fixture(scope="module")
def weak(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weak")
    (folder / "test weak.py").write_text(WEAK)
    (folder / "test_broken.py").write_text("import no_such_module")
    wanted = [
        "zeros",
        "scaled",
        "zeros:rank4",
        "crash",
        "hang",
        "sticky_error",
        "cpu_fallback",
        "upstream_ignored",
    ]
    return folder, *mutate("test weak.py", "test_broken.py", *(f"--fault={f}" for f in wanted), cwd=folder)


def test_wrong_values_crashes_and_hangs_are_caught(weak):
    _, _, _, found = weak
    for fault in ("zeros", "crash", "hang", "sticky_error"):
        assert found[f"sqrt:{fault}"]["test"].endswith("::Test::test_sqrt")
    assert found["exp:zeros"]["test"].endswith("test_dies_of_a_wrong_result")


def test_only_tests_that_pass_without_a_fault_can_catch_one(weak):
    _, run, _, found = weak
    assert found["sqrt:scaled"]["reason"] == "it struck, and every test passed"
    assert "Tests used: 2; 2 more do not pass" in run.stdout


def test_an_unreached_trigger_and_an_unnoticed_fallback_are_misses(weak):
    _, run, report, found = weak
    assert found["sqrt:zeros:rank4"]["reason"] == "no test reached it"
    assert found["sqrt:cpu_fallback"]["status"] == "missed"
    assert run.returncode == 1 and (report["caught"], report["missed"]) == (8, 6)
    assert "Caught 8 of 14 (57.1 %) faults planted in 2 kernels of the simulator." in run.stdout


def test_what_is_left_out_or_cannot_be_imported_is_shown(weak):
    _, run, _, _ = weak
    assert "2  the kernel computes no gradient" in run.stdout
    assert "Left out: 2 impossible, 0 not simulated." in run.stdout
    assert "test_broken.py: the file could not be imported: ModuleNotFoundError" in run.stdout


def test_the_rerun_command_runs_just_that_mutant(weak):
    folder, run, _, found = weak
    command = found["sqrt:zeros:rank4"]["rerun"]
    assert command in run.stdout
    assert list(mutate(*shlex.split(command)[2:], cwd=folder)[2]) == ["sqrt:zeros:rank4"]


def test_the_shipped_suite_catches_a_seeded_sample(tmp_path):
    files = "npu_tests/test_softmax.py::TestSoftmax", "npu_tests/test_activation.py::TestTanh"
    run, report, _ = mutate(*files, "--sample", "40", "--seed", "1", cwd=tmp_path)
    assert len(report["mutants"]) == 40 and not report["broken_files"]
    # The campaign's target is 99 %, so a sample may hold a miss, and hardly two.
    assert report["missed"] <= 1, run.stdout


def test_a_fault_that_changes_nothing_is_never_caught(tmp_path):
    """The control: no sample reaches 2^31 elements, and earlier mutants must leave no trace."""
    before = ["--fault=overrun", "--fault=sticky_error", "--fault=input_overwritten", "--fault=wrong_shape"]
    test = "npu_tests/test_softmax.py::TestSoftmax"
    _, report, found = mutate(test, "--kernel=softmax", *before, "--fault=index32", cwd=tmp_path)
    assert report["caught"] == 4 and found["softmax:index32"]["reason"] == "it struck, and every test passed"


def test_a_test_that_fails_in_any_fork_catches_nothing(tmp_path):
    source = WEAK.partition("class")[0] + (
        "HOME = os.getpid()\n"
        "class Test(unittest.TestCase):\n"
        "    def test_looks_at_no_result(self):\n"
        "        x().sqrt()\n"
        "        self.assertEqual(os.getpid(), HOME)\n"
    )
    (tmp_path / "test_threaded.py").write_text(source)
    _, _, found = mutate("test_threaded.py", "--kernel=sqrt", "--fault=wrong_shape", cwd=tmp_path)
    assert found["sqrt:wrong_shape"]["status"] == "missed"


def test_a_wrong_call_needs_no_paddle(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "op_test_base", "mutate", "--fault", "zero"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 2 and "'zero' is no fault" in run.stderr
    assert "| paddle" not in run.stderr


def test_every_row_and_trigger_has_mutants_and_all_can_be_planted():
    planned = [m for kernel in control.kernels().values() for m in mutants.of_kernel(kernel, 0)]
    applicable = [mutant for mutant in planned if not mutant.left_out]
    assert {mutant.row for mutant in applicable} == {f"E{number}" for number in range(16)}
    assert {mutant.trigger for mutant in applicable} >= {*mutants.TRIGGERS, "output1", "bfloat16"}
    assert all(map(faults.spell_out_fault, {mutant.fault for mutant in applicable}))


def test_thresholds_change_with_the_seed_and_gaps_are_told_from_what_is_impossible():
    kernels = control.kernels()
    drawn = [m.trigger for seed in range(20) for m in mutants.of_kernel(kernels["abs"], seed)]
    lengths = {int(each[7:].partition("/")[0]) for each in drawn if each.startswith("length=")}
    assert len(lengths) > 15 and 2**8 <= min(lengths) < 2**11 and 2**13 < max(lengths) <= 2**16
    assert mutants.rule_against(kernels["conv2d"], "half_accumulator").kind == "not_simulated"
    assert mutants.rule_against(kernels["transpose"], "half_accumulator").kind == "impossible"
    assert not mutants.rule_against(kernels["atan2"], "broadcast_x")
    assert not mutants.rule_against(kernels["erfinv"], "in_place")


def test_every_field_bug_can_be_planted_and_is_in_the_manual():
    manual = (build.SOURCES.parents[2] / "docs/field-bugs.md").read_text("utf-8")
    bugs = list(mutants.of_the_field())
    assert len(bugs) >= 40
    for bug in bugs:
        with control.planted(str(bug)):
            assert f"[{bug.source}]" in manual


@pytest.mark.skipif(paddle.__version__ != "3.3.1", reason="the tables name the kernels of Paddle 3.3.1")
def test_the_tables_name_only_what_exists():
    def read(name):
        return tomli.loads((build.SOURCES.parents[1] / "tools/mutate" / name).read_text())

    rules, kernels = sum(read("limits.toml").values(), []), list(control.kernels())
    subjects = [
        "length=1/0",
        "length=1/1",
        "length=1/-1",
        "length=1/-2",
        "elements=1",
        "ragged=4",
        *faults.FAULTS,
        *faults.TRIGGERS,
        *faults.DTYPES,
        *(f"output{index}" for index in range(10)),
    ]
    assert not [word for rule in rules for word in rule["faults"].split() if not matching(subjects, word)]
    lists = [rule.get("only") or rule["kernels"] for rule in rules]
    lists += [key for table in read("attributes.toml").values() for key in table]
    assert not [word for words in lists for word in words.split() if not matching(kernels, word)]


def test_faults_on_conditions_are_reachable_and_stable(tmp_path):
    arguments = (
        "mutate",
        "npu_tests/test_softmax.py",
        "--kernel=softmax",
        "--conditions=2",
        "--sample=4",
        "-n1",
    )
    files = [tmp_path / name for name in ("a.json", "b.json")]
    for file in files:
        assert qualify(tmp_path, *arguments, "--out", file).returncode in (0, 1)
    one, other = (json.loads(file.read_text())["mutants"] for file in files)
    assert [each["fault"] for each in one] == [each["fault"] for each in other]
    assert [each["fault"].count("where=") for each in one] == [2] * 4
    assert any(each["status"] == "caught" for each in one)


@pytest.mark.parametrize("seed", range(6))
def test_the_simulator_and_python_agree_on_a_condition(on_the_npu, seed):
    rng = random.Random(seed)
    calls = [
        (np.full((rng.randint(1, 40), rng.randint(1, 40)), rng.uniform(-9, 9), "float32"), rng.randint(-1, 1))
        for _ in range(30)
    ]
    with control.arguments("cumsum") as seen:
        right = [paddle.cumsum(paddle.to_tensor(x), axis).numpy() for x, axis in calls]
    found = conjunction(seen, 2, rng)
    with control.planted(":".join(["cumsum", "garbage", *map(str, found)])):
        is_struck = [
            (paddle.cumsum(paddle.to_tensor(x), axis).numpy() != each).any()
            for (x, axis), each in zip(calls, right)
        ]
    assert any(is_struck) and is_struck == [all(each.holds(terms) for each in found) for terms in seen]
