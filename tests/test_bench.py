"""The command `bench` on the simulated NPU. No assertion depends on the machine's load."""

import json

import pytest
from runner_support import qualify, write

KERNELS = """
import numpy as np
from op_test_base import OpTest, Sample
import paddle

def declare(name, function=None):
    class Test(OpTest):
        api, kernels, dtypes = function or getattr(paddle, name), [name, f"{name}_grad"], ["float32"]

        def samples(self, make):
            yield Sample(make(3, 5))

        def real_size_samples(self, make):
            yield from (Sample(make(2, length)) for length in (64, 65))

    return Test

TestTanh, TestSin, TestCos, TestExp, TestErf, TestAtan = map(declare, "tanh sin cos exp erf atan".split())

class TestMatmul(OpTest):
    api, kernels, dtypes = paddle.matmul, ["matmul"], ["float32"]

    def samples(self, make):
        yield Sample(make(2, 3), make(3, 2))
        yield Sample(make(5, 7, 3), make(7, 4), transpose_x=True)
"""
FAULTS = "tanh:zeros,sin_grad:crash,cos:needless_wait,exp:compile=0.2,atan:delay=20000"


def bench(folder, *arguments, **variables):
    write(folder / "t/test_k.py", KERNELS, preamble="")
    done = qualify(folder, "bench", "t", "--device=sim", *arguments, **variables)
    out = next(
        (word.removeprefix("--out=") for word in arguments if word.startswith("--out=")), "npu-results"
    )
    done.header, *done.lines = map(json.loads, (folder / out / "bench.jsonl").read_text().splitlines())
    done.of = lambda kernel: [t for t in done.lines if (t["kernel"], t["layout"]) == (kernel, "dense")]
    done.folder, done.page = folder, (folder / out / "report.html").read_text("utf-8")
    return done


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return bench(tmp_path_factory.mktemp("bench"), NPU_SIM_FAULT=FAULTS, NPU_SIM_WITHOUT="erf")


def test_a_right_call_has_its_figures_forward_and_backward(faulty):
    assert (faulty.header["format"], faulty.header["kind"]) == (1, "bench")
    assert faulty.header["measured"].keys() == {"bytes", "float32"}
    for kernel in ("exp", "exp_grad"):
        assert [each["shapes"] for each in faulty.of(kernel)] == [[[2, 64]], [[2, 65]]]
        first = faulty.of(kernel)[0]
        assert 0 < first["interval"][0] <= first["median_seconds"] <= first["interval"][1]
        assert first["backward"] == (kernel == "exp_grad") and first["launched"][-1] == kernel
        assert first["bytes"] == 2 * 2 * 64 * 4 and first["peak_memory"] >= 2 * 64 * 4


def test_without_real_sizes_the_largest_call_is_timed_with_its_operations(faulty):
    assert [each["operations"] for each in faulty.of("matmul")] == [2 * 5 * 3 * 7 * 4]
    assert {each["layout"] for each in faulty.lines if each["kernel"] == "matmul"} == {
        "dense",
        "offset",
        "strided",
    }


def test_only_a_call_that_is_right_on_the_device_has_a_time(faulty):
    endings = {"tanh": "fail", "sin_grad": "crash", "erf": "unsupported", "sin": "pass"}
    for kernel, status in endings.items():
        assert {(each["status"], "median_seconds" in each) for each in faulty.of(kernel)} == {
            (status, status == "pass")
        }
    assert faulty.returncode == 1 and "FAILED" in faulty.stdout and "wrong: sin_grad, tanh" in faulty.stdout
    assert "erf: falls back to the CPU" in faulty.stdout and "erf: falls back to the CPU" in faulty.page


def test_the_first_call_is_apart_and_the_clock_waits_for_the_device(faulty):
    assert all(each["first_seconds"] >= 0.2 for each in faulty.of("exp"))
    assert all(min(each["rounds"]) >= 0.019 for each in faulty.of("atan"))


def test_each_test_is_timed_on_its_own_calls_though_the_classes_share_a_name(tmp_path):
    bench(tmp_path, "-k", "(Sin or Cos) and output", NPU_SIM_TRACE=str(tmp_path / "trace"))
    launches = [line.split()[0] for line in (tmp_path / "trace").read_text().splitlines()]
    assert min(launches.count("sin"), launches.count("cos")) > 4 * 9 * 2  # calls, rounds and batches


def test_a_kernel_that_blocks_the_host_is_flagged_and_no_other(faulty):
    assert {each["kernel"] for each in faulty.lines if each.get("blocks_host")} == {"cos"}
    assert {each["blocks_host"] for each in faulty.of("atan")} == {False}


def test_the_reports_say_that_the_device_was_simulated(faulty):
    summary = (faulty.folder / "npu-results/summary.md").read_text("utf-8")
    assert all("SIMULATED DEVICE" in text for text in (faulty.stdout, faulty.page, summary))
    assert faulty.page.count("<svg") >= 2 and "Tuning list" in faulty.page


def test_its_checks_never_pass_for_a_run_of_the_suite(faulty):
    for again in ("--resume", "--last-failed"):
        done = qualify(faulty.folder, "run", again)
        assert done.returncode == 2 and "are of `bench`" in done.stderr
    done = qualify(faulty.folder, "report", "npu-results")
    assert done.returncode == 1 and "Tuning list" in done.stdout and "PASSED" not in done.stdout


def test_a_capture_is_timed_with_its_counts_on_a_plugin_without_views(tmp_path):
    script = "import paddle\nx = paddle.ones([8, 6]).T\nfor _ in range(7):\n    paddle.tanh(x)\n"
    (tmp_path / "m.py").write_text(script)
    assert qualify(tmp_path, "capture", "m.py", "--out=m.calls").returncode == 0
    done = qualify(
        tmp_path, "bench", "m.calls", "--device=sim", "--kernel=tanh", NPU_SIM_WITHOUT="contiguous"
    )
    (line,) = (tmp_path / "npu-results/bench.jsonl").read_text().splitlines()[1:]
    assert done.returncode == 0 and json.loads(line)["count"] == 7 and "median_seconds" in line


def test_a_run_that_was_cut_off_is_resumed_and_compares_with_another(tmp_path):
    (tmp_path / "device.toml").write_text("[peak]\nbytes = 1.5e12\n")
    chosen = ("-k", "(Tanh or Sin) and output", "--device-file=device.toml")
    whole = bench(tmp_path, *chosen, "--out=old", NPU_SIM_ASYNC="0")
    assert whole.returncode == 0 and "1.5 TB/s, from the device file" in whole.page
    assert "Lost checks" in whole.stdout and not any("blocks_host" in each for each in whole.lines)
    results = tmp_path / "old/results.jsonl"
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:-1]))
    assert "INCOMPLETE" in qualify(tmp_path, "report", "old").stdout
    resumed = bench(tmp_path, "--resume", "--out=old", NPU_SIM_ASYNC="0")
    assert (
        resumed.returncode == 0
        and resumed.of("tanh") == whole.of("tanh")
        and resumed.of("sin") != whole.of("sin")
    )
    assert len(resumed.lines) == len(whole.lines)

    bench(tmp_path, *chosen, "--out=new", NPU_SIM_FAULT="tanh:zeros")
    done = qualify(tmp_path, "diff", "old", "new", "--slower=100000%")
    assert done.returncode == 1 and "tanh: wrong" in done.stdout
    qualify(tmp_path, "report", "new", "--against=old")
    assert "No longer timed" in (tmp_path / "new/report.html").read_text("utf-8")


def test_kernels_that_need_a_short_axis_or_no_views_are_timed_under_true_labels(tmp_path):
    kernels = [f"--kernel={name}" for name in ("cumsum", "transpose", "add")]
    chosen = "output_float32 and (TestCumsum or TestTranspose or TestAdd)"
    done = qualify(tmp_path, "bench", "--device=sim", *kernels, "-k", chosen, NPU_SIM_WITHOUT="as_strided")
    assert done.returncode == 0 and "kernels with a time: 3" in done.stdout, done.stdout
    assert "(3, 17)" not in (tmp_path / "npu-results/bench.jsonl").read_text()
