"""No green that was not earned: each way in which a broken device, or an idle run, once ended in status 0."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from runner_support import environment, problems, qualify, run_on_sim, write

from op_test_base.core.errors import SetupError
from op_test_base.formats import device_file, globs, known, results

HEAD = """
import numpy as np
from op_test_base import OpTest, Sample, Tolerance, Unspecified, device_test
import paddle

class TestTanh(OpTest):
    api = paddle.tanh
    kernels = ["tanh"]
    dtypes = ["float32"]
    reference = np.tanh

    def samples(self, make):
        yield Sample(make(3, 17))
        yield Sample(make(2, 2, 2, 5))
"""
EXPM1 = """
class TestExpm1(OpTest):
    api = paddle.expm1
    kernels = ["expm1"]
    dtypes = ["float32"]
    reference = np.expm1

    def samples(self, make):
        yield Sample(make(3, 17))
        yield Sample(make(1100))
"""
BY_HAND = """
class TestByHand(OpTest):
    @device_test(["expm1"])
    def test_it(self, make):
        x = make(5)
        with self.on_device():
            got = self.tensor(x).expm1().numpy()
"""
IDLE = {
    "no return": (
        EXPM1.replace("reference = np.expm1", "def reference(self, x): np.expm1(x)"),
        "nothing was compared",
    ),
    "only a shape": (EXPM1.replace("= np.expm1", "= lambda x: Unspecified(x.shape)"), "nothing was compared"),
    "no elements": (
        EXPM1.replace("make(3, 17)", "make(0, 17)").replace("make(1100)", "make(0)"),
        "nothing was compared",
    ),
    "no assertion": (BY_HAND, "nothing was compared"),
    "kernel": (EXPM1.replace("kernels =", "kernel ="), "did you mean `kernels`"),
    "apis": (EXPM1.replace("api =", "apis ="), "did you mean `api`"),
    "sample": (EXPM1.replace("def samples", "def sample"), "did you mean `samples`"),
    "name": (EXPM1.replace('["expm1"]', '["exmp1"]'), "did you mean `expm1`"),
    "tolerance": (
        EXPM1 + '    tolerance = Tolerance(units=1e30, reason="r")\n',
        "zeros, or twice the values",
    ),
}
RUNNERS = {
    "npu-qualify": ["op_test_base", "run", "test_it.py"],
    "unittest": ["unittest", "test_it"],
    "pytest": ["pytest", "test_it.py"],
}
FAULT = {"NPU_SIM_FAULT": "expm1:zeros"}


def run_with(runner, folder, **variables):
    variables = environment(folder, NPU_TEST_DEVICE="sim", **variables)
    done = subprocess.run(
        [sys.executable, "-m", *RUNNERS[runner]], cwd=folder, env=variables, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def home(tmp_path):
    write(tmp_path / "test_it.py", EXPM1, HEAD)
    return tmp_path


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_test_that_compares_nothing_is_an_error_under_every_runner(tmp_path, runner):
    classes = [
        text.replace("class Test", f"class Test{number}") for number, (text, _) in enumerate(IDLE.values())
    ]
    write(tmp_path / "test_it.py", "".join(classes), HEAD)
    status, shown = run_with(runner, tmp_path, **FAULT)
    assert status == 1 and all(words in shown for _, words in IDLE.values()), shown
    if runner == "npu-qualify":
        found = results.read(tmp_path / "npu-results").results
        assert [each.status for each in found] == ["pass"] + ["fail"] * len(IDLE)
        assert not any(each.blamed for each in found)


@pytest.mark.parametrize(
    "line",
    [
        "assert np.allclose(got, np.expm1(x))",
        "np.testing.assert_allclose(got, np.expm1(x), 1e-5)",
        "self.assertTrue(got.any())",
    ],
)
def test_a_tests_own_assertions_count(tmp_path, line):
    write(tmp_path / "test_it.py", f"{BY_HAND}        {line}\n", HEAD)
    assert run_on_sim(tmp_path, "test_it.py").status == 0
    assert run_on_sim(tmp_path, "test_it.py", **FAULT).blamed == {"expm1"}


@pytest.mark.parametrize("entry", ["units = 1e30", "mantissa_bits = 1"])
def test_a_relaxation_that_accepts_anything_judges_nothing(home, entry):
    write(home / "device.toml", f'[[relax]]\nkernels = ["expm1", "exp"]\nreason = "r"\n{entry}', "")
    for tests in ("test_it.py", "npu_tests/test_unary.py::TestExp"):
        run = run_on_sim(
            home, tests, "-k", "output_float32", "--device-file", "device.toml", NPU_SIM_FAULT="expm1:scaled"
        )
        assert run.status == 1 and "twice the values, would pass" in run.summary


@pytest.mark.parametrize(
    ("arguments", "entry"),
    [
        (["--kernel", "tanh", "--kernel", "expm"], ""),
        ([], 'promised = ["exmp1"]'),
        ([], '[[limit]]\nkernels = ["exmp1"]\ntraits = ["empty"]\nreason = "r"'),
    ],
)
def test_a_name_that_matches_no_kernel_is_refused(home, arguments, entry):
    write(home / "device.toml", entry, "")
    done = qualify(home, "run", "test_it.py", "--device=sim", "--device-file=device.toml", *arguments)
    assert done.returncode == 2 and "did you mean `expm1`" in done.stderr


@pytest.mark.parametrize("runner", RUNNERS)
def test_every_runner_holds_a_promise_and_wants_one_pass(home, runner):
    assert run_with(runner, home, NPU_SIM_WITHOUT="expm1")[0] == 0
    status, shown = run_with(runner, home, NPU_SIM_WITHOUT="expm1,tanh")
    assert status == 1 and "NOTHING PASSED" in shown
    promise = write(home / "device.toml", 'promised = ["expm1"]', "")
    status, shown = run_with(runner, home, NPU_SIM_WITHOUT="expm1", NPU_TEST_DEVICE_FILE=str(promise))
    assert status == 1 and "promises expm1" in shown


def test_a_promised_kernel_that_has_no_test_must_be_there_too(home):
    write(home / "device.toml", 'promised = ["sin"]', "")
    assert run_on_sim(home, "test_it.py", "--device-file=device.toml", NPU_SIM_WITHOUT="sin").blamed == {
        "sin"
    }


def test_a_known_failure_is_one_particular_failure(home):
    listed = {"NPU_SIM_FAULT": "expm1:last_element:large"}
    first = run_on_sim(home, "test_it.py", "--out=first", **listed)
    assert qualify(home, "known-failures", "first", "known.txt").returncode == 0
    again = run_on_sim(
        home, "test_it.py", "--known-failures=known.txt", "--seed=5", "--device=sim:1", **listed
    )
    assert again.status == 0 and again.verdict.startswith("PASSED (with known failures")
    assert [each["fingerprint"] for each in problems(first.results)] == [
        each["fingerprint"] for each in problems(again.results)
    ]
    assert "Known failures (1)" in again.summary and "TestExpm1::test_output_float32" in again.summary
    for other in (
        "expm1:crash:large",
        "expm1:garbage:large",
        "expm1:last_element",
        "expm1:last_element:large:static",
    ):
        assert run_on_sim(home, "test_it.py", "--known-failures=known.txt", NPU_SIM_FAULT=other).status == 1
        difference = qualify(home, "diff", "first", "npu-results")
        assert difference.returncode == 1 and "in another way" in difference.stdout
    write(home / "old.txt", "*::TestExpm1::*  # from before fingerprints", "")
    assert run_on_sim(home, "test_it.py", "--known-failures=old.txt", NPU_SIM_FAULT="expm1:crash").status == 0


def test_known_crashes_stay_known_whichever_calls_are_tried(tmp_path):
    tests = ["npu_tests/test_binary.py::TestAdd", "-k", "test_output"]
    run_on_sim(tmp_path, *tests, NPU_SIM_FAULT="add:crash:empty")
    qualify(tmp_path, "known-failures", "npu-results", "known.txt")
    later = run_on_sim(
        tmp_path,
        tests[0],
        "-k",
        "test_output_int or test_invalid",
        "--known-failures=known.txt",
        NPU_SIM_FAULT="add:crash:empty",
    )
    assert later.status == 0 and "known" in {each["status"] for each in later.results.values()}


def test_a_part_of_a_run_says_that_it_is_one(home):
    for out, arguments in {
        "1": ["--shard=1/2"],
        "2": ["--shard=2/2"],
        "tanh": ["--kernel=tanh"],
        "k": ["-k", "expm1"],
    }.items():
        run = run_on_sim(home, "test_it.py", "--out", out, *arguments)
        for text in (
            run.verdict,
            run.summary,
            *((run.out / name).read_text() for name in ("junit.xml", "report.html")),
        ):
            assert "(partial" in text
    assert "INCOMPLETE" in qualify(home, "report", "1").stdout
    assert "\nPASSED: " in qualify(home, "report", "1", "2", "--out=all").stdout
    assert "PASSED (partial)" in qualify(home, "report", "tanh", "k", "--out=mixed").stdout
    run_on_sim(home, "test_it.py", "--out=other", "--shard=2/2", "--kernel=tanh")
    assert "different selections" in qualify(home, "report", "1", "other").stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"NPU_SIM_DRIVER_VERSION": "7"}, "driver version"),
        ({"FLAGS_use_stride_kernel": "0"}, "flags"),
        ({"NPU_TEST_DEVICE_FILE": "device.toml"}, "device file"),
    ],
)
def test_results_of_different_things_are_not_mixed(home, change, words):
    write(home / "device.toml", 'promised = ["tanh"]', "")
    run_on_sim(home, "test_it.py", "--out=a")
    run_on_sim(home, "test_it.py", "--out=b", **change)
    assert words in qualify(home, "report", "a", "b").stderr


def test_another_build_of_the_plugin_is_not_resumed(home):
    built = Path(run_on_sim(home, "test_it.py").header["environment"]["plugin_root"], "libnpu_sim.so")
    (home / "lib").mkdir()
    library = Path(shutil.copy(built, home / "lib"))
    plugin = {"CUSTOM_DEVICE_ROOT": str(home / "lib"), "NPU_SIM_SELECTION": "*"}
    assert qualify(home, "run", "test_it.py", **plugin).returncode == 0
    library.write_bytes(library.read_bytes() + b"\0")
    refused = qualify(home, "run", "--resume", **plugin)
    assert refused.returncode == 2 and "SHA-256 differs" in refused.stderr
    assert not (home / "npu-results/report.html").exists()


@pytest.mark.parametrize("mistake", [["--device=npu"], ["--seed=x"], ["nowhere.py"]])
def test_a_run_that_cannot_start_leaves_no_green_report(home, mistake):
    assert run_on_sim(home, "test_it.py").status == 0
    assert qualify(home, "run", "test_it.py", *mistake).returncode == 2
    assert not [path for path in (home / "npu-results").glob("*.*") if "PASSED" in path.read_text()]
    if "--seed=x" not in mistake:
        assert run_on_sim(home, "test_it.py", "--resume", **FAULT).status == 1


def test_dropping_a_kernel_is_no_fix(home):
    run_on_sim(
        home,
        "test_it.py",
        NPU_SIM_FAULT="*:zeros:dygraph:ragged,contiguous:delay=1,strided_copy:delay=1,as_strided:delay=1,assign:delay=1",
    )
    for _ in range(2):
        again = run_on_sim(home, "--last-failed", NPU_SIM_WITHOUT="expm1")
        assert again.status == 1 and "PASSED (" not in again.verdict.removeprefix("NOTHING PASSED")


def test_a_line_twice_does_not_stand_for_one_that_is_absent(home):
    header, first, _ = (run_on_sim(home, "test_it.py").out / "results.jsonl").read_text().splitlines(True)
    (home / "npu-results/results.jsonl").write_text(header + first + first)
    assert "INCOMPLETE" in qualify(home, "report", "npu-results").stdout


def test_repro_shows_the_fault_that_was_reported(home):
    two = {"NPU_SIM_FAULT": "tanh:zeros:rank4:static,tanh_grad:garbage"}
    write(home / "test_it.py", "", HEAD.replace('["tanh"]', '["tanh", "tanh_grad"]'))
    found = problems(
        run_on_sim(
            home,
            "test_it.py::TestTanh::test_output_float32",
            "test_it.py::TestTanh::test_grad_float32",
            **two,
        ).results
    )
    for number, problem in enumerate({each["blamed"][0]: each for each in found}.values()):
        done = qualify(home, "repro", problem["fingerprint"], f"--out={number}.py", **two)
        assert done.returncode == 0 and done.stdout.startswith(
            f"{problem['blamed'][0]} on sim, float32, {problem['variant']}:"
        ), done


def test_shrinking_keeps_to_the_sizes_of_its_fault(home):
    done = qualify(
        home,
        "repro",
        "test_it.py::TestExpm1::test_output_float32",
        "--device=sim",
        NPU_SIM_FAULT="expm1:zeros:large",
    )
    assert "expm1(float32[1025])" in done.stdout


def test_the_first_releases_run_compares_with_a_new_one(tmp_path):
    old = Path(__file__).parent / "released/format1"
    tests = [each.id for each in results.read(old).results]
    run_on_sim(tmp_path, *tests, "--known-failures", old / "known.txt", "--device-file", old / "device.toml")
    done = qualify(tmp_path, "diff", old, "npu-results")
    assert done.returncode == 0 and "Fixed (" in done.stdout, done
    assert "Newly failing" in qualify(tmp_path, "diff", "npu-results", old).stdout


@pytest.mark.parametrize("seed", range(8))
def test_an_unqualified_pass_never_comes_from_a_fault_that_no_file_names(home, seed):
    """Each draw makes some runs, of which it may interrupt, resume and merge any."""
    rng = random.Random(seed)
    kernel = rng.choice(["expm1", "tanh"])
    trigger = rng.choice(["", ":static", ":view", ":large" if kernel == "expm1" else ":rank4"])
    kind = rng.choice(["zeros", "last_element", "scaled", "error", "crash"])
    fault = {"NPU_SIM_FAULT": f"{kernel}:{kind}{trigger}"}
    innocent = "tanh" if kernel == "expm1" else "expm1"
    entries = [
        "",
        f'promised = ["{innocent}"]',
        f'[[relax]]\nkernels = ["{innocent}"]\nunits = 1e5\nreason = "r"',
    ]
    entries += [
        f'[[limit]]\nkernels = ["{name}"]\ntraits = ["view"]\nreason = "r"' for name in (innocent, "*")
    ]
    entries += ['[[relax]]\nkernels = ["*"]\nunits = 1e30\nreason = "r"']
    lines = [
        "",
        f"*{innocent.title()}*  # r",
        f"norun *{kernel.title()}*  # r",
        f"*  {kernel}-00000000-values-dygraph # r",
    ]
    write(home / "device.toml", rng.choice(entries), "")
    write(home / "known.txt", rng.choice(lines), "")
    files = ["test_it.py", "--device-file=device.toml", "--known-failures=known.txt"]
    selections = [
        [],
        ["--shard=1/2"],
        ["--shard=2/2"],
        [f"--kernel={innocent}"],
        ["-k", innocent],
        ["--level=quick"],
    ]
    verdicts = []
    for out in "ab":
        flags = rng.choice([{}, {}, {"FLAGS_use_stride_kernel": "0"}])
        verdicts.append(
            run_on_sim(home, *files, "--out", out, *rng.choice(selections), **fault, **flags).verdict
        )
        kept = (home / out / "results.jsonl").read_text().splitlines(True)
        (home / out / "results.jsonl").write_text(
            kept[0] + "".join(rng.choices(kept[1:] or [""], k=rng.randrange(3)))
        )
        verdicts += qualify(home, "report", out).stdout.splitlines()
        verdicts += qualify(
            home, "run", rng.choice(["--resume", "--last-failed"]), "--out", out, **fault, **flags
        ).stdout.splitlines()
    verdicts += qualify(home, "report", "a", "b", "--out=merged").stdout.splitlines()
    assert verdicts[0] and not [line for line in verdicts if line.startswith("PASSED:")]


@pytest.mark.parametrize(
    ("load", "text", "words"),
    [
        (device_file.load, "x = " + "[" * 5000, "nested deeper"),
        (device_file.load, "a." * 200_000 + "a = 1", "nested deeper"),
        (device_file.load, "#" * 2**21, "larger than the limit"),
        (
            device_file.load,
            "[[limit]]\nkernels = ['a']\ntraits = ['emtpy']\nreason = 'r'",
            "line 3: .* did you mean `empty`",
        ),
        (
            results.read,
            '{"format": 1}\n{"id": "a", "status": "pass", "mismatch": ' + "[" * 100_000 + "\n{}",
            "line 2 is nested",
        ),
        (results.read, '{"format": 1, "environment": {"kernels": {"a": 1}}}', "line 1: .* Expected `array`"),
        (results.read, '{"format": 1}\n{"id": "a", "status": "fail", "problems": [{"status": 1}]}', "line 2"),
        (known.load, "a.py::" + "x" * 5000 + " # r", "line 1: .* limit"),
    ],
    ids=range(8),
)
def test_a_bad_file_gets_one_line(tmp_path, load, text, words):
    (tmp_path / "file").write_text(text)
    with pytest.raises(SetupError, match=f"^{tmp_path}/file.*{words}.*$"):
        load(tmp_path / "file")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "known.txt").open("wb") as file:
        file.truncate(2**30)
    for load in (known.load, device_file.load, results.read):
        with pytest.raises(SetupError, match="the limit"):
            load(tmp_path / "known.txt")


def test_globs_take_no_time_to_speak_of(monkeypatch):
    ids = [f"npu_tests/test_{n % 50}.py::Test{n}::test_output_float32" for n in range(2500)]
    assert globs.GlobIndex(["*" * 18 + "x", "*t" * 30 + "x"]).matching(ids[0] * 3) == []
    index, tried = globs.GlobIndex(f"*::Test{n}::*" for n in range(10_000)), []
    monkeypatch.setattr(globs, "matches", lambda *pair: tried.append(pair) or True)
    assert [len(index.matching(each)) for each in ids] == [1] * len(ids) == [1] * len(tried)


@pytest.mark.parametrize("content", ["[1]", "{", '{"sources": [], "digest": 1}'])
def test_a_corrupt_kernel_index_is_built_again(home, content):
    cache = {"XDG_CACHE_HOME": str(home / ".cache")}
    run_on_sim(home, "test_it.py", "--kernel=tanh", **cache)
    (index,) = home.glob(".cache/npu-qualify/index/*")
    index.write_text(content)
    assert run_on_sim(home, "test_it.py", "--kernel=tanh", **cache).status == 0
    assert json.loads(index.read_text())["file_kernels"]
