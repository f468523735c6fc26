"""`search`, as a user calls it."""

import json
import subprocess

import pytest
from runner_support import COMMAND, environment, problems, qualify, records, wait_until, write

ABS = "npu_tests/test_unary.py::TestAbs::test_output_float32"
SPACE = """
import numpy as np
from op_test_base import OpTest, Sample
import paddle

class TestAbs(OpTest):
    api, kernels, dtypes = paddle.abs, ["abs"], ["float32"]

    def reference(self, x):
        if x.ndim == 3:
            raise ValueError("a bug in the reference")
        return np.abs(x) + (x.ndim == 4)

    def random_sample(self, make):
        return Sample(make(*make.dims(ranks=(2, 3, 4), least=1)))
"""


def search(folder, *arguments, **variables):
    done = qualify(folder, "search", "--device=sim", *arguments, **variables)
    assert done.returncode in (0, 1), done.stderr
    return done, records(folder / "npu-results")


def test_a_fault_that_full_misses_is_found_once_shrunk_and_replayed(tmp_path):
    fault = {"NPU_SIM_FAULT": "abs:garbage:where=i0.ndim/eq/3:where=i0.shape1/gt/20:where=i0.shape0/gt/9"}
    done, found = search(tmp_path, ABS, "--seconds=16", **fault)
    (problem,) = problems(found)
    assert done.returncode == 1 and problem["blamed"] == ["abs"] and "[10, 21, 1]" in problem["sample"]
    assert qualify(tmp_path, "repro", problem["fingerprint"], **fault).returncode == 0
    assert (
        "saw it fail"
        in qualify(
            tmp_path,
            "repro",
            ABS,
            "--device=sim",
            "--out=b.py",
            "--draw",
            json.dumps(problem["draw"]),
            **fault,
        ).stdout
    )
    again, _ = search(tmp_path, "--last-failed", "--seconds=5", "--explain=0", **fault)
    assert again.returncode == 1


def test_a_crash_costs_one_call_and_is_reported_once(tmp_path):
    _, found = search(tmp_path, ABS, "--seconds=14", NPU_SIM_FAULT="abs:crash:where=i0.ndim/eq/5")
    assert found[ABS]["status"] == "crash" and found[ABS]["calls"]["pass"] > 0
    assert len(problems(found)) <= 2 and {name for each in problems(found) for name in each["blamed"]} == {
        "abs"
    }


def test_what_the_reference_gets_wrong_is_counted_and_not_held_against_the_device(tmp_path):
    write(tmp_path / "test_own.py", SPACE, "")
    done, found = search(tmp_path, "test_own.py", "--seconds=8")
    (result,) = found.values()
    assert done.returncode == 0 and min(result["calls"][name] for name in ("pass", "refused", "excused")) > 0
    assert f"could not judge {result['calls']['refused'] + result['calls']['excused']:,}." in done.stdout
    assert (
        search(tmp_path, "test_own.py", "--seconds=8", NPU_SIM_FAULT="abs:garbage:rank4")[0].returncode == 1
    )


def test_the_bound_on_elements_holds(tmp_path):
    fault = {"NPU_SIM_FAULT": "abs:garbage:elements=20000"}
    assert search(tmp_path, ABS, "--seconds=5", "--max-elements=4096", **fault)[0].returncode == 0
    assert search(tmp_path, ABS, "--seconds=12", "--explain=0", **fault)[0].returncode == 1


def test_a_capture_brings_its_kernels_and_its_lengths(tmp_path):
    call = {"op": "abs", "args": [{"tensor": 0}], "tensors": [{"dtype": "float32", "shape": [37, 91]}]}
    (tmp_path / "own.calls").write_text(f'{{"format": 1, "kind": "calls"}}\n{json.dumps(call)}\n')
    _, found = search(
        tmp_path,
        "own.calls",
        "-k",
        "output_float32",
        "--seconds=16",
        "--explain=0",
        NPU_SIM_FAULT="abs:garbage:shape=37x91",
    )
    assert found[ABS]["status"] == "fail" and all("abs" in each["kernels"] for each in found.values())


def test_an_interrupted_search_is_finished_by_resume(tmp_path):
    command = [
        *COMMAND,
        "search",
        "--device=sim",
        "npu_tests/test_unary.py::TestAbs",
        "-k",
        "output_float64 or output_int32 or output_int64",
        "--seconds=24",
    ]
    file = tmp_path / "npu-results/results.jsonl"
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(tmp_path), stdout=subprocess.DEVNULL
    ) as process:
        wait_until(lambda: file.exists() and file.read_text().count("\n") > 1)
        process.terminate()
    before = records(file.parent)
    assert "of `search`" in qualify(tmp_path, "run", "--resume").stderr
    done, after = search(tmp_path, "--resume", "--seconds=22")
    assert (
        done.returncode == 0
        and len(before) < len(after) == 3
        and all(after[name] == before[name] for name in before)
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([ABS], "--seconds N"),
        ([ABS, "--seconds=0"], "above 0"),
        (["npu_tests/test_runtime.py", "--seconds=5"], "argument space"),
    ],
)
def test_a_wrong_call_is_refused(tmp_path, arguments, words):
    done = qualify(tmp_path, "search", "--device=sim", *arguments)
    assert done.returncode == 2 and words in done.stderr
