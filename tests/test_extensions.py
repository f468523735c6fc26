"""The manual's custom operator and fusion pass, built against the simulated NPU: sound, and spoilt."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from runner_support import problems, qualify, run_on_sim

from op_test_base.sim import build

import paddle

HERE = Path(__file__).parent
OPERATOR, PASS = re.findall(
    r"```python\n(.*?)```", (HERE.parent / "docs/extensions.md").read_text("utf-8"), re.S
)
LEGACY_PASS = """
from paddle.incubate.passes.ir import PassDesc, RegisterPass

with paddle.pir_utils.OldIrGuard():
    @RegisterPass
    def fuse_add_relu():
        def pattern(x, y):
            return PassDesc.OP.relu(X=PassDesc.OP.elementwise_add(X=x, Y=y))
        return pattern, lambda x, y: PassDesc.OP.add_relu(X=x, Y=y)

class TestLegacyPass(TestAddReluPass):
    passes, modes, weights = ["fuse_add_relu"], ["legacy"], []
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("extension"), Path(paddle.__file__).parent
    options = [*build.FLAGS, "-O0", "-shared", "-DPADDLE_NO_PYTHON", f"-I{root}/include"]
    options += [f"-I{root}/include/third_party", f"-Wl,-rpath,{root}/base:{root}/libs"]
    libraries = [root / "base/libpaddle.so", *root.glob("libs/libphi*.so"), root / "libs/libcommon.so"]
    command = [*build.compiler(), *options, HERE / "add_relu.cc", *libraries, "-o", "libadd_relu.so"]
    subprocess.run(command, cwd=folder, check=True)
    (folder / "test_operator.py").write_text(OPERATOR)
    (folder / "test_pass.py").write_text(PASS + LEGACY_PASS)
    return folder


def test_sound_ones_pass(folder):
    assert max(len(code.splitlines()) for code in (OPERATOR, PASS)) < 20
    run = run_on_sim(folder, ".")
    assert run.status == 0 and "2 pass," in run.stdout, run.stdout
    modes = {test.split("::", 1)[1]: result["modes"] for test, result in run.results.items()}
    assert modes == {
        "TestAddRelu::test_output_float32": ["dygraph", "static"],
        "TestAddRelu::test_grad_float32": ["dygraph", "static"],
        "TestAddReluPass::test_output_float32": ["static"],
        "TestLegacyPass::test_output_float32": ["legacy"],
    }


@pytest.mark.parametrize(
    ("part", "kernel"), [("forward", "add_relu"), ("backward", "add_relu_grad"), ("crash", "add_relu")]
)
def test_a_spoilt_operator_is_blamed(folder, part, kernel):
    run = run_on_sim(folder, "test_operator.py", SPOIL=part)
    assert run.status == 1 and run.blamed == {kernel}, run.stdout


@pytest.mark.parametrize(
    ("part", "words"), [("pattern", "did not bring in add_relu"), ("rewrite", "is wrong")]
)
def test_a_spoilt_pass_fails_and_its_sound_operator_is_not_blamed(folder, part, words):
    run = run_on_sim(folder, ".", SPOIL=part)
    messages = [problem["message"] for problem in problems(run.results)]
    assert run.status == 1 and "1 of 4 tests went wrong" in run.stdout and not run.blamed, run.stdout
    assert messages and all(words in message and "\x1b" not in message for message in messages)


def test_those_of_the_plugin_are_listed_and_get_a_starting_file(folder, tmp_path):
    plugin = tmp_path / "plugin"
    plugin.mkdir()
    shutil.copy(build.library(), plugin)
    shutil.copy(folder / "libadd_relu.so", plugin)
    root = {"CUSTOM_DEVICE_ROOT": str(plugin)}
    assert (
        "without a test: add_relu, add_relu_grad"
        in qualify(tmp_path, "coverage", "--device=npu", **root).stdout
    )
    assert qualify(tmp_path, "new", "add_relu", "--device=npu", **root).returncode == 0
    starting = (tmp_path / "test_add_relu.py").read_text()
    assert qualify(tmp_path, "run", "test_add_relu.py", "--device=npu", **root).returncode == 1
    finished = re.sub(r"raise NotImplementedError.*", "return np.maximum(x + y, 0)", starting)
    (tmp_path / "test_add_relu.py").write_text(finished)
    done = qualify(tmp_path, "run", "test_add_relu.py", "--device=npu", **root)
    assert done.returncode == 0 and "Kernels: 2 pass" in done.stdout, done.stdout


def test_the_starting_file_of_a_kernel_judges_it_as_it_stands(tmp_path):
    assert qualify(tmp_path, "new", "atan2_grad", "--device=sim").returncode == 0
    run = run_on_sim(tmp_path, "test_atan2.py", NPU_SIM_FAULT="atan2_grad:zeros:float16")
    assert run.blamed == {"atan2_grad"} and len(run.results) > 6
    assert all("float16" in problem["sample"] for problem in problems(run.results))
    again, misspelt = (qualify(tmp_path, "new", name, "--device=sim") for name in ("atan2", "softmx"))
    assert again.returncode == misspelt.returncode == 2 and "did you mean `softmax`" in misspelt.stderr
