"""A plugin that shares no code with the simulator, and has the habits of real cards all at once."""

import re
import subprocess
from pathlib import Path

import pytest
from runner_support import qualify, records

from op_test_base.sim import build

import paddle

SOURCES = Path(__file__).parent / "tiled_plugin"
WAITS = ["synchronize_stream", "synchronize_device", "query_stream", "record_event", "synchronize_event"]
WAITS += ["query_event", "stream_wait_event", *(f"async_memory_copy_{way}" for way in ("h2d", "d2h", "d2d"))]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("tiled"), Path(paddle.__file__).parent
    options = [*build.FLAGS, "-shared", f"-I{root}/include", f"-I{root}/include/third_party"]
    libraries = [*root.glob("libs/libphi*.so"), root / "libs/libcommon.so", f"-Wl,-rpath,{root}/libs"]
    command = [*build.compiler(), *options, *SOURCES.glob("*.cc"), *libraries, "-o", "libtiled.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder


@pytest.fixture
def on_tiled(library, tmp_path):
    def command(*arguments, **variables):
        variables |= {"CUSTOM_DEVICE_ROOT": str(library), "TILED_DRIVER": str(tmp_path / ".scratch")}
        return qualify(tmp_path, *arguments, **variables)

    return command


def blamed(folder):
    return {name for each in records(folder / "npu-results").values() for name in each.get("blamed", ())}


def test_a_run_passes_with_no_flag_and_no_device_file(on_tiled):
    tests = ["npu_tests/test_cast.py::TestCast", "npu_tests/test_activation.py::TestGlu"]
    tests += ["npu_tests/test_runtime.py", "npu_tests/test_linalg.py::TestLinearSecondOrder"]
    tests += [f"npu_tests/test_unary.py::Test{name}" for name in ("Abs", "Tanh")]
    done = on_tiled("run", *tests, "-n", "3", TILED_COMPILE_SECONDS="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "A card takes one process at a time, so 2 of the 3 workers ran." in done.stdout
    assert "the device has no kernel at all for bfloat16 [cast]" in done.stdout
    assert "the device has no add_n, and Paddle's fallback does not wait" in done.stdout
    assert "tanh_grad" not in re.search(r"Lost checks:.*?\n\n", done.stdout, re.S)[0].partition("]\n")[2]


def test_every_kernel_passes_its_first_calls(on_tiled):
    assert "Kernels: 25 pass, 0 pass with limits, 0 fail" in on_tiled("run", "--level=quick").stdout


def test_model_and_bench_pass(on_tiled):
    for arguments in (["model", SOURCES / "train.py"], ["bench", "--kernel=tanh", "-k=float32"]):
        done = on_tiled(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("wait", ["synchronize_stream", "query_event"])
def test_three_spoilt_kernels_and_a_spoilt_wait_are_named_and_nothing_else(on_tiled, tmp_path, wait):
    tests = [f"npu_tests/test_unary.py::Test{name}" for name in ("Sin", "Exp", "Tanh")]
    tests += ["npu_tests/test_softmax.py::TestSoftmax", "-k", "output_float32 or test_grad_float32"]
    done = on_tiled(
        "run", *tests, "--max-shapes=4", "--explain=0", TILED_SPOILT=f"sin,softmax,tanh_grad,{wait}"
    )
    assert (done.returncode, blamed(tmp_path)) == (1, {"sin", "softmax", "tanh_grad", wait}), done.stdout


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_that_misses_only_kernels_is_named_alone(on_tiled, wait):
    done = on_tiled("doctor", "--device=tiled:0", TILED_SPOILT=wait)
    assert (done.returncode, re.findall(r"(\w+) is wrong", done.stdout)) == (1, [wait])


def test_the_doctor_lists_the_helpers_to_write(on_tiled):
    listed = on_tiled("doctor", "--device=tiled:0").stdout.partition("Helper kernels to write")[2]
    names = re.findall(r"^    (\w+) +[A-Z]", listed, re.MULTILINE)
    assert names[:3] == ["contiguous", "strided_copy", "assign"] and not {"add", "cast"} & set(names)


def test_a_reproducer_waits_for_the_card(on_tiled):
    test = "npu_tests/test_unary.py::TestSin::test_output_float32"
    done = on_tiled("repro", test, "--level=quick", "--device=tiled:0", TILED_SPOILT="sin")
    assert done.returncode == 0 and "and saw it fail" in done.stdout, done.stdout + done.stderr
