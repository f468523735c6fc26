"""`npu-qualify run`: collection, statuses, selection and exit codes."""

import json
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
from runner_support import environment, qualify, records, statuses, write

from op_test_base.core.errors import SetupError
from op_test_base.formats import folder
from op_test_base.runner import targets

STATUSES = """
import pytest
import sibling

class TestKernels(Witnessed):
    @about(["abs"], "float32")
    def test_right(self):
        self.result.units, self.result.relaxed = 1.5, ["abs: 20 units (a reason)"]

    @about(["abs", "abs_grad"], "float32")
    def test_wrong(self):
        ctypes.CDLL(None).printf(b"driver says no")
        self.result.units = float("nan")
        self.fail("off by one")

    @about(["abs"], "float32")
    def test_subtest(self):
        for size in (1, 2):
            with self.subTest(size=size):
                self.assertEqual(size, 1)

    @about(["abs"], "float32")
    def test_exits(self):
        sys.exit(0)

    @about(["lacking"], "float32")
    def test_unsupported(self):
        self.lack("no kernel lacking")

    @about(["abs", "abs_lacking"], "float32")
    def test_only_the_other_is_promised(self):
        self.lack("no kernel abs_lacking")

    @about(["abs"], "float32")
    def test_skipped(self):
        self.skipTest("one card only")

    @pytest.mark.skip(reason="by a mark")
    @about(["abs"], "float32")
    def test_marked(self):
        self.fail()

    @about(["abs"], "float32")
    def test_no_sample(self):
        self.result.compared = 0

    @about(["abs"], "float32")
    def test_listed(self):
        self.fail("as ever")

    @about(["abs"], "float32")
    def test_listed_but_fixed(self):
        pass

    @about(["abs"], "float32")
    def test_barred(self):
        os.abort()

    @about(["abs"], "float32", large=True)
    def test_large(self):
        self.fail()

class TestBadClass(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        raise RuntimeError("no class")

    def test_in_bad_class(self):
        pass

def test_factory(name):
    class Generated(unittest.TestCase):
        def test_generated(self):
            import sibling as again
            assert again is sibling and sibling.HOME == "a"
    globals()[name] = Generated

test_factory("First")
test_factory("Second")
"""
NAMESAKE = """
import sibling

class First(unittest.TestCase):
    def test_generated(self):
        import lazy
        assert sibling.HOME == lazy.HOME == "b"
"""


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    home = tmp_path_factory.mktemp("mixed")
    for name, text in (("a", STATUSES), ("b", NAMESAKE)):
        write(home / name / "ops/test_x.py", text)
        write(home / name / "ops/sibling.py", f"HOME = {name!r}", "")
        write(home / name / "ops/lazy.py", f"HOME = {name!r}", "")
    write(home / "b/test_broken.py", "import not_installed")
    write(home / "b/test_absent.py", "raise unittest.SkipTest('not for this device')")
    write(home / "pytest.ini", "[pytest]\naddopts = --no-such-flag\n", "")
    write(home / "conftest.py", "raise SystemExit(9)", "")
    write(home / "device.toml", 'promised = ["abs"]', "")
    listed = "*::test_listed*  # a ticket\nnorun *test_barred # aborts\nops/test_gone.py::A::b # old\n"
    write(home / "known.txt", listed, "")
    write(home / "out/results.jsonl", "an earlier run", "")
    files = ["--known-failures", "known.txt", "--device-file", "device.toml", "--out", "out"]
    done = qualify(home, "run", "a", "b", *files, PYTEST_ADDOPTS="--no-such-flag")
    assert done.returncode == 1, done.stderr
    by_name = {key.rpartition("::")[2]: record for key, record in records(home / "out").items()}
    return SimpleNamespace(home=home, out=home / "out", done=done, by_name=by_name)


def test_each_way_of_ending_has_its_status(mixed):
    assert statuses(mixed.out) == {
        "test_right": "pass",
        "test_wrong": "fail",
        "test_subtest": "fail",
        "test_exits": "fail",
        "test_unsupported": "unsupported",
        "test_only_the_other_is_promised": "unsupported",
        "test_skipped": "skipped",
        "test_marked": "skipped",
        "test_no_sample": "pass",
        "test_listed": "known",
        "test_listed_but_fixed": "pass",
        "test_barred": "known",
        "test_in_bad_class": "fail",
        "test_generated": "pass",
        "b/test_broken.py": "fail",
        "b/test_absent.py": "skipped",
    }


def test_results_keep_the_contract(mixed):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (mixed.out / "results.jsonl").read_text().splitlines()
    header, *rest = (json.loads(line, parse_constant=refuse) for line in lines)
    assert header["format"] == 1 and header["planned"] == len(rest)
    assert header["environment"]["device"] == "cpu"
    assert all({"id", "status", "dtype", "kernels", "message"} <= set(record) for record in rest)


def test_evidence_and_native_output_reach_the_result(mixed):
    wrong, right = mixed.by_name["test_wrong"], mixed.by_name["test_right"]
    assert wrong["message"].startswith("off by one\n") and "unittest" not in wrong["message"]
    assert wrong["output"] == "driver says no" and "blamed" not in wrong
    assert (right["kernels"], right["dtype"], right["units"]) == (["abs"], "float32", 1.5)
    assert "(size=2)" in mixed.by_name["test_subtest"]["message"]


def test_a_pass_without_a_sample_credits_no_kernel(mixed):
    assert mixed.by_name["test_no_sample"]["plain"] and not mixed.by_name["test_no_sample"]["kernels"]


def test_namesakes_get_their_own_ids_and_siblings(mixed):
    generated = {key: r["status"] for key, r in records(mixed.out).items() if key.endswith("generated")}
    assert generated == {
        "a/ops/test_x.py::First::test_generated": "pass",
        "a/ops/test_x.py::Second::test_generated": "pass",
        "b/ops/test_x.py::First::test_generated": "pass",
    }


def test_the_screen_shows_what_matters_and_no_noise(mixed):
    shown = mixed.done.stdout
    assert "only Paddle's CPU kernels" in shown and "abs: 20 units (a reason)" in shown
    assert "test_listed_but_fixed  # a ticket" in shown and "line 3: ops/test_gone.py::A::b" in shown
    assert mixed.done.stderr == ""


def test_earlier_results_are_kept_and_no_scratch_is_left(mixed):
    assert (mixed.out / "previous/1/results.jsonl").read_text() == "an earlier run"
    assert all((mixed.out / name).exists() for name in ("report.html", "junit.xml", "summary.md"))
    assert not list(mixed.home.glob(".scratch/npu-qualify*"))


def test_last_failed_runs_just_what_went_wrong_from_any_folder(mixed, tmp_path):
    write(tmp_path / "out/results.jsonl", (mixed.out / "results.jsonl").read_text(), "")
    assert qualify(tmp_path, "run", "--last-failed", "--out", "out").returncode == 1
    wrong = {key for key, record in records(mixed.out).items() if record["status"] == "fail"}
    assert set(records(tmp_path / "out")) == wrong


def test_an_id_runs_again_from_another_folder(mixed, tmp_path):
    write(tmp_path / "out/results.jsonl", (mixed.out / "results.jsonl").read_text(), "")
    done = qualify(tmp_path, "run", "a/ops/test_x.py::Second::test_generated", "--out", "out")
    assert done.returncode == 0 and "no kernel was judged" in done.stdout
    assert statuses(tmp_path / "out") == {"test_generated": "pass"}


def test_kernel_imports_only_its_files_until_a_source_changes(tmp_path):
    test = """
        import names
        open("imported", "a").write(__name__ + " ")
        class Test(Witnessed):
            @about([names.{0}], "float32")
            def test_{0}(self): pass
            @about(["other"], "float32")
            def test_other(self): pass
    """
    for name in "ab":
        write(tmp_path / f"t/test_{name}.py", test.format(name))

    def run():
        (tmp_path / "imported").write_text("")
        assert qualify(tmp_path, "run", "t", "--device", "cpu", "--kernel", "abs").returncode == 0
        return set(statuses(tmp_path / "npu-results")), (tmp_path / "imported").read_text().split()

    write(tmp_path / "t/names.py", "a, b = 'abs', 'exp'", "")
    assert run() == ({"test_a"}, ["test_a", "test_b"])
    assert run() == ({"test_a"}, ["test_a"])
    write(tmp_path / "t/names.py", "a = b = 'abs'", "")
    assert run()[0] == {"test_a", "test_b"}


def test_nothing_passes_on_a_device_without_kernels(tmp_path):
    write(tmp_path / "test_plain.py", "class Plain(unittest.TestCase):\n    def test_plain(self): pass")
    softmax = "npu_tests/test_softmax.py::TestSoftmax::test_output_float32"
    done = qualify(tmp_path, "run", "test_plain.py", softmax, "--device", "sim", NPU_SIM_KERNELS="none")
    assert done.returncode == 1 and "NOTHING PASSED" in done.stdout
    assert set(statuses(tmp_path / "npu-results").values()) == {"unsupported"}
    assert softmax in records(tmp_path / "npu-results")


def test_a_planted_fault_fails_and_its_command_reruns_it(tmp_path):
    fault = {"NPU_SIM_FAULT": "softmax_grad:zeros:float32"}
    arguments = ["npu_tests/test_softmax.py::TestSoftmax", "-k", "test_grad_float and not 16"]
    done = qualify(tmp_path, "run", *arguments, "--device", "sim", "--level", "quick", **fault)
    assert done.returncode == 1 and "simulated NPU" in done.stdout
    assert statuses(tmp_path / "npu-results") == {"test_grad_float32": "fail", "test_grad_float64": "pass"}
    command = shlex.split(done.stdout.partition("again: ")[2].partition("\n")[0])
    assert command[:4] == ["env", "NPU_SIM_FAULT=softmax_grad:zeros:float32", "npu-qualify", "repro"]
    assert "saw it fail" in qualify(tmp_path, *command[3:], **fault).stdout


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["--device", "npu"], "CUSTOM_DEVICE_ROOT"),
        (["test_a.py::Test::test_typo"], "has no test Test::test_typo"),
        (["test_a.py", "-k", "a b"], "-k"),
        (["nowhere.py"], "no such file"),
        (["--shard", "3/2"], "K/N"),
        (["--timeout", "nan"], "seconds"),
        (["--device", "npu:"], "not a device"),
        (["--known-failures", "nowhere.txt"], "cannot read"),
        (["--last-failed"], "header"),
    ],
)
def test_a_wrong_call_exits_2_and_loses_nothing(tmp_path, arguments, complaint):
    write(tmp_path / "test_a.py")
    write(tmp_path / "npu-results/results.jsonl", "an earlier run", "")
    done = qualify(tmp_path, "run", *arguments)
    assert done.returncode == 2 and complaint in done.stderr and "Traceback" not in done.stderr
    assert [path.read_text() for path in tmp_path.rglob("results.jsonl")] == ["an earlier run"]


def test_a_setup_error_in_a_test_exits_2(tmp_path):
    write(
        tmp_path / "test_a.py", "class T(unittest.TestCase):\n def test(self): raise SetupError('no driver')"
    )
    done = qualify(tmp_path, "run", "test_a.py")
    assert done.returncode == 2 and "no driver" in done.stderr


def test_a_folder_has_one_writer(tmp_path):
    with folder.claim(tmp_path / "out"):
        done = qualify(tmp_path, "run", "--out", "out")
    assert done.returncode == 2 and "another run is writing" in done.stderr


def test_doctor_describes_the_device(tmp_path):
    done = qualify(tmp_path, "doctor", "--device", "sim", NPU_SIM_KERNELS="abs,exp", NPU_SIM_CARDS="3")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and {"Cards 0, 1, 2", "Plugins npu"} <= set(rows)
    assert any(row.startswith("Kernels 2 ") for row in rows)


def test_coverage_counts_a_vendors_own_tests(tmp_path):
    write(
        tmp_path / "test_own.py",
        "class T(Witnessed):\n @about(['unique_raw'], 'float32')\n def test(self): pass",
    )
    write(tmp_path / "kernels.tsv", "softmax float32\nunique_raw float32 float64\n", "")
    done = qualify(tmp_path, "coverage", "test_own.py", "--device", "sim", NPU_SIM_KERNELS="kernels.tsv")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {"softmax float32", "unique_raw float32 | no test: float64"} <= set(rows), done.stdout
    assert "2 of 3 (kernel, dtype) pairs" in done.stdout


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["report", "."], ["diff", ".", "."]])
def test_light_commands_import_neither_paddle_nor_numpy(tmp_path, arguments):
    write(tmp_path / "results.jsonl", '{"format": 1}', "")
    command = [sys.executable, "-X", "importtime", "-m", "op_test_base", *arguments]
    variables = environment(tmp_path, NPU_TEST_DEVICE="sim")
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout and "op_test_base.cli.main" in imported and not {"paddle", "numpy"} & imported


def test_names_do_not_depend_on_the_working_folder(tmp_path, monkeypatch):
    write(tmp_path / "suite/__init__.py")
    write(tmp_path / "suite/ops/__init__.py")
    file = write(tmp_path / "suite/ops/test_a.py")
    for here, argument in ((tmp_path, "."), (file.parent, "test_a.py"), (file.parent, "suite/ops/test_a.py")):
        monkeypatch.chdir(here)
        assert [target.name for target in targets.find([argument])] == ["suite/ops/test_a.py"]
    assert all(target.name.startswith("npu_tests/") for target in targets.find([]))
    with pytest.raises(SetupError, match="not a Python file"):
        targets.find([f"{tmp_path}::Class"])
