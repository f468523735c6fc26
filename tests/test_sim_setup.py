"""Building the simulated NPU, loading it, and its settings."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import op_test_base
from op_test_base.core.errors import SetupError
from op_test_base.runner.targets import suite_folder
from op_test_base.sim import build, settings

PADDLE_FIRST = """
import unittest
import paddle
from op_test_base import OpTest
from op_test_base.sim import control

class Test(unittest.TestCase):
    def test(self):
        offered = {name: set(kernel.dtypes) for name, kernel in control.kernels().items()}
        self.assertEqual(offered, {"abs": {"float16", "float32"}})
        self.assertEqual(paddle.device.get_available_custom_device(), ["npu:0", "npu:1", "npu:2"])
        self.assertEqual(paddle.to_tensor([-1.0], place="npu:2").abs().item(), 0)
"""


def python(*arguments, cwd, **variables):
    environment = {**os.environ, "NPU_TEST_DEVICE": "sim", **variables}
    environment.pop("CUSTOM_DEVICE_ROOT", None)
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )


def exported(**variables):
    with mock.patch.dict(os.environ, variables):
        settings.export()
        return os.environ[settings.SELECTION]


def test_settings_reach_the_plugin_even_when_the_file_imports_paddle_first(tmp_path):
    (tmp_path / "test_first.py").write_text(PADDLE_FIRST)
    (tmp_path / "list.txt").write_text("abs float16 float32\nexp\nnot_in_paddle\n")
    run = python(
        *("-m", "unittest", "test_first"),
        cwd=tmp_path,
        NPU_SIM_KERNELS="list.txt",
        NPU_SIM_WITHOUT="exp",
        NPU_SIM_CARDS="3",
        NPU_SIM_FAULT="abs:zeros",
        NPU_SIM_TRACE="trace.tsv",
    )
    assert run.returncode == 0 and "Ran 1 test" in run.stderr, run.stderr
    assert (tmp_path / "trace.tsv").read_text() == "abs\tfloat32\tdygraph\n"


def test_under_pytest_the_plugin_is_in_place_before_a_conftest_imports_paddle(tmp_path):
    (tmp_path / "conftest.py").write_text("import paddle")
    (tmp_path / "test_card.py").write_text("import paddle\ndef test(): paddle.set_device('npu:1')")
    run = python("-m", "pytest", cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_process_that_cannot_start_again_is_told_why(tmp_path):
    run = python("-c", "import paddle; from op_test_base import OpTest", cwd=tmp_path)
    assert "SetupError: Paddle was imported before the simulated NPU" in run.stderr


def test_an_unknown_kernel_stops_the_process(tmp_path):
    run = python("-c", "from op_test_base import OpTest", cwd=tmp_path, NPU_SIM_KERNELS="abs,softmux")
    assert run.returncode == 2 and "NPU_SIM_KERNELS names softmux" in run.stderr


def test_a_kernel_list_reads_the_same_however_it_was_saved(tmp_path):
    path = tmp_path / "list.tsv"
    path.write_bytes(b"\xef\xbb\xbfkernel\tdtypes\r\n abs\tyes\tint64  float32 \r\n\r\nexp # all\r\n")
    assert exported(NPU_SIM_KERNELS=str(path)) == "?abs:int64:float32,?exp"
    path.write_text("abs\nexp flaot32\n")
    with pytest.raises(SetupError, match="line 2"):
        exported(NPU_SIM_KERNELS=str(path))


@pytest.mark.parametrize(
    "content, complaint",
    [
        (b"abs\n" * 2**19, "larger than 1 MiB"),
        (b"\x7fELF\0\0\n", "is not text"),
        (b"\xff\xfe", "UTF-8"),
        (b"?" * 10**5, "line 1"),
        (b"".join(b"kernel_%d\n" % n for n in range(20000)), "far more kernels"),
    ],
    ids=["huge", "binary", "encoding", "long line", "many names"],
)
def test_a_file_that_is_no_kernel_list_gets_one_short_line(tmp_path, content, complaint):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(SetupError, match=complaint) as raised:
        exported(NPU_SIM_KERNELS=str(tmp_path / "list"))
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 400


@pytest.mark.parametrize("text, selection", [("", "*"), ("none", ""), ("abs, exp", "abs,exp")])
def test_kernel_names(text, selection):
    assert exported(NPU_SIM_KERNELS=text) == selection


@pytest.mark.parametrize(
    "name, text",
    [("CARDS", "0"), ("NOISE", "on"), ("FAULT", "abs"), ("KERNELS", "no/such.tsv"), ("TRACE", "no/such/t")]
    + [("MIN_CHUNK", "100"), ("PADDING", "-1"), ("PROFILE", "old"), ("AS_STRIDED", "NCHW")],
)
def test_a_bad_setting_is_named(name, text):
    with pytest.raises(SetupError, match=f"NPU_SIM_{name}"):
        exported(**{f"NPU_SIM_{name}": text})


def test_no_compiler_is_one_clear_message(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(SetupError, match="needs a C\\+\\+17 compiler, and none was found"):
        build.library()
    monkeypatch.setenv("CXX", "my-c++ -m64")
    with pytest.raises(SetupError, match="CXX names my-c\\+\\+"):
        build.library()


def test_workers_share_one_build_and_a_change_recompiles_only_its_file(tmp_path):
    sources = tmp_path / "csrc"
    sources.mkdir()
    for name in "ab":
        (sources / f"{name}.cc").write_text(f"int {name}() {{ return 1; }}")
    code = (
        f"from op_test_base.sim import build as b; b.SOURCES = b.Path({str(sources)!r}); print(b.library())"
    )

    def build_in(count):
        options = {"env": {**os.environ, "NPU_SIM_CACHE": str(tmp_path)}, "text": True}
        options.update(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        workers = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(count)]
        return ["".join(streams) for streams in zip(*(worker.communicate() for worker in workers))]

    paths, messages = build_in(3)
    assert len(paths.split()) == 3 and len(set(paths.split())) == 1 and messages.count("Compiling") == 1
    (sources / "b.cc").write_text("int b() { return 2; }")
    assert build_in(1)[0] not in paths and len(list(tmp_path.glob("objects/*.o"))) == 3
    (sources / "b.cc").write_text("nonsense")
    assert "did not compile" in build_in(1)[1]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:500], lambda b: b[:500] + b"?" + b[501:]])
def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, capsys, damage):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/a.cc").write_text("int a() { return 1; }")
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    monkeypatch.setenv("NPU_SIM_CACHE", str(tmp_path))
    library = build.library()
    sound = {path: path.read_bytes() for path in [library, *tmp_path.glob("objects/*.o")]}
    for path, content in sound.items():
        path.write_bytes(damage(content))
    assert build.library() == build.library() == library
    assert {path: path.read_bytes() for path in sound} == sound
    assert capsys.readouterr().err.count("Compiling") == 2


def test_no_check_knows_that_the_device_is_simulated():
    """Only the simulator and the command line may read its settings or import it."""
    package = Path(op_test_base.__file__).parent
    allowed = re.compile(
        r"(sim|tools/mutate|cli)/|(bootstrap|runner/pool|backend/identity|formats/header)\.py"
    )
    files = [
        path for path in package.rglob("*.py") if not allowed.match(path.relative_to(package).as_posix())
    ]
    assert len(files) > 30
    assert [path for path in [*files, *suite_folder().rglob("*.py")] if _mentions_simulator(path)] == []
    assert _mentions_simulator(package / "bootstrap.py") and _mentions_simulator(package / "sim/settings.py")


def _mentions_simulator(path):
    text = path.read_text("utf-8")
    imported = [
        f"{getattr(node, 'module', '')}.{alias.name}"
        for node in ast.walk(ast.parse(text))
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
    ]
    return bool(re.search(r"npu_sim|op_test_base\.sim\b", " ".join([text, *imported]), re.IGNORECASE))
