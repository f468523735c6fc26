"""The habits of real cards, one at a time: dtypes, exclusive cards, compilers, streams and variables."""

import os
import re
import subprocess
import sys
import time

import pytest
from runner_support import qualify, run_on_sim, write

from op_test_base.backend import variables
from op_test_base.core.attempt import Attempt, Step
from op_test_base.core.errors import SetupError
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode
from op_test_base.engine import triage
from op_test_base.formats import device_file
from op_test_base.supervisor import child, process, watchdog
from op_test_base.supervisor.process import Died, Process

import paddle

ABS = "npu_tests/test_unary.py::TestAbs::test_output_float32"
STEP = Step(["abs"], "float32", "abs(x)", "0" * 8, variant=Variant(Mode.DYGRAPH), call=0)


def test_a_dtype_that_the_card_lacks_is_asked_of_no_call_and_hides_no_fault(tmp_path):
    (tmp_path / "kernels.tsv").write_text("cast float16 float32 int32\ncontiguous float16 float32\n")
    test = "npu_tests/test_cast.py::TestCast::test_output_float32"
    sound = run_on_sim(tmp_path, test, NPU_SIM_KERNELS="kernels.tsv")
    assert sound.status == 0 and set(sound.results[test]["calls"]) == {"pass", "unsupported"}
    lacking = re.findall(r"no kernel at all for (\w+)", sound.summary)
    assert "bfloat16" in lacking and not {"float16", "int32"} & set(lacking)
    assert "the plugin has no contiguous in int32, so" in sound.stdout
    assert run_on_sim(tmp_path, test, NPU_SIM_KERNELS="kernels.tsv", NPU_SIM_FAULT="cast:zeros").blamed == {
        "cast"
    }


def test_a_missing_kernel_is_named_with_its_dtype():
    with pytest.raises(RuntimeError) as raised:
        paddle.sqrt(paddle.to_tensor([True]))
    assert "needs a kernel sqrt for bool" in triage.absence(raised.value, Variant(Mode.DYGRAPH)).reason


def test_a_gradient_kernel_is_judged_without_assign_and_fill(tmp_path):
    tests = ["--kernel=tanh_grad", "-k", "test_grad_float32", "--max-shapes=3"]
    assert run_on_sim(tmp_path, *tests, NPU_SIM_WITHOUT="assign,fill").status == 0
    faulty = run_on_sim(tmp_path, *tests, NPU_SIM_WITHOUT="assign,fill", NPU_SIM_FAULT="tanh_grad:scaled")
    assert faulty.blamed == {"tanh_grad"}


def test_exclusive_cards_give_the_verdicts_of_shared_ones(tmp_path):
    tests = [
        "npu_tests/test_activation.py::TestGlu::test_output_float32",  # blame needs other processes
        "npu_tests/test_unary.py::TestExp::test_output_float32",  # and a crash, a new worker
        "npu_tests/test_joining.py::TestStack::test_paddle_defect_stack_grad_crashes_when_empty",
        "npu_tests/test_collectives.py::TestCollectives::test_all_reduce_float32",
        "npu_tests/test_collectives.py::TestCollectives::test_reduce_float32",
    ]
    faults = {"NPU_SIM_FAULT": "sigmoid:scaled,exp:crash,xccl_reduce:zeros"}
    (locks := tmp_path / "locks").mkdir()
    runs = [
        run_on_sim(tmp_path, *tests, "-n", "2", "--max-shapes=3", **faults, **habit)
        for habit in ({}, {"NPU_SIM_LOCKS": str(locks), "NPU_SIM_RELEASE_MS": "200"})
    ]
    shared, exclusive = (
        {name: (each["status"], each.get("blamed"), each["calls"]) for name, each in run.results.items()}
        for run in runs
    )
    assert shared == exclusive and runs[1].blamed == {"sigmoid", "exp", "xccl_reduce"}
    assert len(list(locks.iterdir())) == 2


def test_compiling_does_not_count_towards_the_time_of_a_test(tmp_path):
    run = run_on_sim(tmp_path, ABS, "--timeout=3", "--max-shapes=6", NPU_SIM_FAULT="abs:compile=0.7")
    assert run.status == 0 and run.results[ABS]["seconds"] > 3


def sleeps():
    time.sleep(3)


def compiles_in_a_process_of_its_own():
    subprocess.run(
        [sys.executable, "-c", "import time\nend = time.time() + 3\nwhile time.time() < end: pass"]
    )


def spins_for_ever():
    while True:
        pass


@pytest.mark.parametrize(
    ("call", "attempt", "ends"),
    [
        (compiles_in_a_process_of_its_own, Attempt(), True),
        (sleeps, Attempt(), False),
        (sleeps, Attempt(timeout=30_000), True),
        (spins_for_ever, Attempt(timeout=2), False),
        (spins_for_ever, Attempt(hung=["abs"]), False),
    ],
)
def test_a_hang_is_told_from_a_compilation(monkeypatch, call, attempt, ends):
    monkeypatch.setattr(watchdog, "_IDLE_SECONDS", 0.5)
    monkeypatch.setattr(watchdog, "_AFTER_A_HANG_SECONDS", 0.2)
    monkeypatch.setattr(process, "_WATCH_SECONDS", 0.7)

    def main(channel):
        with watchdog.Watchdog(attempt).taking(STEP):
            call()
        child.allow(None)
        channel.send("done")

    worker = Process.fork(main)
    try:
        assert worker.receive(60, may_compile=True) == "done" and ends
    except Died as died:
        assert died.death.hung is not None and died.death.hung < 30 and not ends
    finally:
        worker.close()


def test_the_number_of_shapes_is_shown_and_can_be_bounded(tmp_path):
    def shapes(*flags):
        run = run_on_sim(tmp_path, ABS, *flags, NPU_SIM_FAULT="abs:zeros")
        failing = {re.search(r"\[.*?\]", each["sample"])[0] for each in run.results[ABS]["problems"]}
        return int(re.search(r"About (\d+) distinct shapes", run.stdout)[1]), len(failing), run

    shown, made, _ = shapes()
    assert made <= shown < 1.5 * made  # empty calls cannot fail
    shown, made, run = shapes("--max-shapes=5")
    assert shown == 5 >= made and "--max-shapes 5" in run.summary


@pytest.mark.parametrize("fault", ["query_event:always_ready", "async_memory_copy_d2d:unordered"])
def test_a_wait_is_probed_where_copies_drain_their_stream(tmp_path, fault):
    run = run_on_sim(tmp_path, ABS, "--max-shapes=2", NPU_SIM_COPIES="draining", NPU_SIM_FAULT=fault)
    assert run.blamed == {fault.partition(":")[0]} and "probes::kernel_waits" in run.results


def test_a_kernel_that_crashes_in_a_probe_gets_no_wait_blamed(tmp_path):
    run = run_on_sim(tmp_path, ABS, "--level=quick", NPU_SIM_COPIES="draining", NPU_SIM_FAULT="abs:crash")
    assert run.blamed == {"abs"} and "abs ended the process" in run.stdout


def test_a_drivers_variables_are_part_of_a_result_and_secrets_are_not(tmp_path):
    write(tmp_path / "device.toml", 'variables = ["ACME_*"]\n', "")
    secrets = {
        "ACME_API_TOKEN": "hunter2",
        "ACME_MIRROR": "https://me:hunter2@host",
        "FLAGS_my_password": "hunter2",
    }
    settings = {"ACME_FAST_GEMM": "1", "ACL_OP_DETERMINISTIC": "true", "ASCEND_RT_VISIBLE_DEVICES": "0"}
    arguments = [ABS, "--level=quick", "--device-file=device.toml"]
    run = run_on_sim(tmp_path, *arguments, **secrets, **settings)
    assert run.header["environment"]["flags"] == {"ACME_FAST_GEMM": "1", "ACL_OP_DETERMINISTIC": "true"}
    assert not any(b"hunter2" in path.read_bytes() for path in run.out.iterdir() if path.is_file())
    resumed = qualify(tmp_path, "run", "--resume", **settings | {"ACME_FAST_GEMM": "0"})
    assert resumed.returncode == 2 and "ACME_FAST_GEMM=0" in resumed.stderr


@pytest.mark.parametrize(
    ("device_type", "name", "value", "is_recorded"),
    [
        ("mlu", "PADDLE_MLU_ALLOW_TF32", "true", True),
        ("sdaa", "HIGH_PERFORMANCE_GEMM", "1", True),
        ("sdaa", "HIGH_PRECISION_OP_LIST", "softmax_with_cross_entropy,conv2d_transpose_grad", True),
        ("npu", "PADDLE_MLU_ALLOW_TF32", "true", False),
        ("npu", "ASCEND_HOME_PATH", "/opt/toolkit", False),
        ("npu", "ASCEND_ACCESS_KEY", "1", False),
        ("npu", "ASCEND_SESSION", "a3f9c2e71b8d4065a3f9c2e71b8d4065", False),
    ],
)
def test_known_vendors_have_their_variables(monkeypatch, device_type, name, value, is_recorded):
    monkeypatch.setenv(name, value)
    assert (name in variables.recorded(device_type, ())) == is_recorded


@pytest.mark.parametrize("text", ['variables = ["*"]', "variables = 3", 'variables = ["A B"]'])
def test_a_bad_list_of_variables_is_refused_with_its_line(tmp_path, text):
    with pytest.raises(SetupError, match="line 2"):
        device_file.load(write(tmp_path / "device.toml", f"format = 1\n{text}\n", ""))


MANY = """
class T(Witnessed):
    pass

for number in range(100):
    setattr(T, f"test_{number}", about(["abs"], "float32")(lambda self: note()))

def note():
    open(f"worker-{os.getpid()}", "w").close()
    time.sleep(0.02)
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the host has one core")
@pytest.mark.parametrize(
    ("variables", "is_shared"),
    [({}, True), ({"NPU_SIM_LOCKS": "."}, False), ({"FLAGS_allocator_strategy": "naive_best_fit"}, False)],
)
def test_a_long_run_puts_more_workers_on_its_card_where_it_takes_them(tmp_path, variables, is_shared):
    write(tmp_path / "test_many.py", MANY)
    run = run_on_sim(tmp_path, "test_many.py", "--level=quick", **variables)
    assert run.verdict.startswith("PASSED") and {each["card"] for each in run.results.values()} == {0}
    assert (len(list(tmp_path.glob("worker-*"))) > 1) == is_shared


def test_only_the_tests_of_kernels_that_the_device_has_are_planned(tmp_path):
    run = run_on_sim(tmp_path, "npu_tests/test_softmax.py", "--level=quick", NPU_SIM_KERNELS="softmax")
    lacking = [each for each in run.results.values() if each["status"] == "unsupported"]
    planned = f"{len(run.results) - len(lacking)} tests on sim"
    assert run.stdout.startswith(planned) and f"lacks the kernels of {len(lacking)} more" in run.stdout
    assert {"log_softmax", "softmax_grad"} <= {name for each in lacking for name in each["missing"]}
