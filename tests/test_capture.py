"""Capturing a model, the `.calls` file, and the replay of its calls."""

import json
import runpy
import subprocess
import sys
import textwrap
from collections import Counter

import pytest
from runner_support import environment, problems, qualify, run_on_sim, write

from op_test_base.backend import cpu, current
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.capture import catalogue, running, tracer_lines
from op_test_base.capture.capturing import Request
from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.engine.context import Context
from op_test_base.formats import captures
from op_test_base.formats.model import Job
from op_test_base.model import suite, summary
from op_test_base.sim import control
from op_test_base.sources.captured import calls
from op_test_base.sources.source import source_of

TRAINING = """
import paddle
from paddle import nn

model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 8), nn.LayerNorm(8), nn.Dropout(0.3), nn.GELU())
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
for step in range(3):
    x = model(paddle.randint(0, 11, [4, 50]))
    y = x * 2 - x.transpose([0, 2, 1]).sum(1, keepdim=True).transpose([0, 2, 1]) / x[:, :1].exp()
    y[:, 0] = 0.5
    y.scale_(3.0)
    (y[y > 0].mean() + y[:, paddle.to_tensor([3, 49])].sum()).backward()
    optimizer.step()
    optimizer.clear_grad()
"""


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    monkeypatch.setenv(settings.DEVICE, "sim")


def captured(folder, script, steps=None, with_data=False):
    job = Job(str(write(folder / "script.py", script, "")), steps=steps)
    with dygraph_on(cpu()):
        capture = running.record(Request(job, with_data=with_data))
    assert not capture.error
    captures.write(capture, folder / "net.calls")
    return folder / "net.calls"


def of_lines(folder, text):
    parts, lines = [], list(enumerate(textwrap.dedent(text).strip().split("\n"), 1))
    with dygraph_on(cpu()):
        tracer_lines.record(Request(Job("lines.txt"), lines=lines), parts.append)
    captures.write(captures.merged(parts), folder / "lines.calls")
    return folder / "lines.calls"


def replayed(verdict, path, fault=""):
    classes = {name: each for name, each in vars(suite.module_of(path)).items() if isinstance(each, type)}
    return {
        f"{name}::{method}": verdict(each, method, fault)
        for name, each in classes.items()
        for method in vars(each)
        if method.startswith("test_") and (not fault or fault.partition(":")[0] in name)
    }


def statuses(tests):
    return {name: test.message for name, test in tests.items() if test.status != "pass"}


def test_the_replay_reaches_every_kernel_that_the_model_launches(tmp_path, verdict):
    path = captured(tmp_path, TRAINING)
    with dygraph_on(current()), control.trace() as plain:
        runpy.run_path(str(tmp_path / "script.py"))
    with control.trace() as replay:
        assert statuses(replayed(verdict, path)) == {}
    assert len(plain) > 20 and {(each.kernel, each.dtype) for each in plain} <= {
        (each.kernel, each.dtype) for each in replay
    }


def test_a_call_has_its_count_its_place_and_the_bounds_of_its_indices(tmp_path):
    capture = captures.read(captured(tmp_path, TRAINING, steps=2))
    (call,) = [call for call in capture.calls if call.op == "embedding"]
    assert (capture.heading.steps, call.count, call.backward_count) == (2, 2, 2)
    assert (call.origin.where, call.tensors[0].range[:2]) == ("Sequential.0 at script.py:8", [0, 10])
    test = suite.module_of(tmp_path / "net.calls").embedding_grad("test_grad_float32")
    source = source_of(test)
    assert [(call.case.wrt, call.count) for call in source.calls(Context(current(), source.subject))] == [
        ((1,), 2)
    ]


@pytest.mark.parametrize(
    "fault",
    [
        "layer_norm_grad:scaled",
        "adamw:last_element:output2",
        "embedding_grad:repeats_lost",
        "dropout:scaled",
        "strided_copy:last_element",
        "randint:biased",
        "uniform:zeros",
        "uniform:last_element",
    ],
)
def test_the_replay_catches_a_wrong_kernel(tmp_path, verdict, fault):
    path = captured(tmp_path, TRAINING)
    assert {name for test in replayed(verdict, path, fault).values() for name in test.named} == {
        fault.split(":")[0]
    }


def test_a_saturated_softmax_is_no_false_alarm_and_a_wrong_one_still_fails(tmp_path):
    script = """
    import paddle
    x = paddle.randn([1500, 128]) * 40
    x.stop_gradient = False
    paddle.nn.functional.softmax(x).backward()
    """
    path, test = captured(tmp_path, script), "net.calls::softmax_grad::test_grad_float32"
    assert run_on_sim(tmp_path, path, NPU_SIM_NOISE="1").results[test]["status"] == "pass"
    assert run_on_sim(tmp_path, path, NPU_SIM_FAULT="softmax_grad:scaled").blamed == {"softmax_grad"}


def test_watching_a_model_keeps_none_of_its_tensors(tmp_path):
    script = """
    import paddle, psutil
    x, sizes = paddle.ones([1000, 1000]), []
    x.stop_gradient = False
    for _ in range(40):
        x.exp().backward(), x.exp()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[10] < 10 * 4e6, "it grows by a tensor or more in three steps"
    """
    assert captures.read(captured(tmp_path, script)).heading.steps == 40


def test_no_value_of_the_customers_is_kept_unless_it_is_asked_for(tmp_path):
    script = "import paddle\npaddle.to_tensor([1.234567, 7.654321, 3.141592]).exp()"
    assert not any(digits in captured(tmp_path, script).read_text() for digits in ("1.234", "7.654", "3.141"))
    assert not (tmp_path / "net.calls.npz").exists()
    (replay,) = calls.replays(calls.load(captured(tmp_path, script, with_data=True)))
    assert replay.build().case.inputs[0].tolist() == pytest.approx([1.234567, 7.654321, 3.141592])


def test_mixed_precision_is_captured_on_the_cpu_as_a_device_would_run_it(tmp_path, verdict):
    script = """
    import paddle
    model, scaler = paddle.nn.Linear(8, 8), paddle.amp.GradScaler()
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    with paddle.amp.auto_cast():
        loss = paddle.nn.functional.softmax(model(paddle.rand([4, 8]))).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    """
    path = captured(tmp_path, script)
    launches = summary.launches(captures.read(path))
    assert {("matmul", "float16"), ("matmul_grad", "float16"), ("softmax", "float32")} <= set(launches)
    assert ("check_finite_and_unscale", "float32") in launches and statuses(replayed(verdict, path)) == {}


def test_a_function_under_to_static_is_replayed_in_a_program_too(tmp_path, verdict):
    function = "paddle.jit.to_static(lambda x: paddle.einsum('ij,kj->ik', x, x).sin())"
    path = captured(tmp_path, f"import paddle\n{function}(paddle.rand([5, 3]))")
    assert statuses(replayed(verdict, path)) == {}
    assert replayed(verdict, path, "sin:scaled:static")["sin::test_output_float32"].named == ["sin"]


def test_tracer_lines_are_replayed_or_listed_with_the_reason(tmp_path, verdict):
    path = of_lines(
        tmp_path,
        f"""
        paddle.Tensor.__getitem__(Tensor([4, 3],"float32"), tuple(slice(1,None,2),list[0,2,],), )
        paddle.nn.functional.embedding(Tensor([2, 9],"int64"), weight=Tensor([5, 3],"float16"), )
        paddle.log(Tensor(paddle.Size([7]),"float64"), )
        paddle.matmul(Tensor([2, 3],"float32"), Tensor([4, 5],"float32"), )
        paddle.save(Tensor([2],"float32"), "{tmp_path}/made", )
        paddle.abs(open("{tmp_path}/made", "w"), )
        paddle.abs(Tensor([99999, 99999],"float32"), )
        paddle.abs(Tensor([2
        """,
    )
    capture = captures.read(path)
    reasons = {call.origin.line[-1]: call.left_out for call in capture.calls if call.left_out}
    words = {"4": "CPU refuses", "5": "not one of", "6": "arguments", "7": "limit", "8": "not a call"}
    assert reasons.keys() == words.keys() and all(words[line] in reasons[line] for line in words)
    assert not (tmp_path / "made").exists()
    assert {("embedding_grad", "float16"), ("log", "float64")} <= set(summary.launches(capture))
    assert [each for each in statuses(replayed(verdict, path)).items() if "left_out" not in each[0]] == []


def test_a_capture_can_name_no_code_but_paddles_operators(tmp_path, verdict):
    path = captured(tmp_path, "import paddle\npaddle.rand([3]).exp()")
    header, _, call = map(json.loads, path.read_text().splitlines())
    forged = [
        {**call, "op": op, "args": [str(tmp_path / "made")]}
        for op in ("os.mkdir", "read_file", "Tensor.numpy")
    ]
    path.write_text("\n".join(map(json.dumps, [header, *forged])))
    assert Counter(test.status for test in replayed(verdict, path).values()) == {"skipped": 3}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format": 1', '"format": 2', "reads only format 1"),
        ('"shape": [3]', '"shape": [-3]', "line 2: [-3] is not a shape"),
        ('{"tensor": 0}', '{"tensor": 5}', "line 3: {'tensor': 5} is not an argument"),
        ('"count": 1', '"count": ', "line 2: not valid JSON"),
    ],
)
def test_a_damaged_capture_is_refused_with_its_line(tmp_path, old, new, words):
    path = captured(tmp_path, "import paddle\npaddle.rand([3]).exp()")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SetupError) as refusal:
        calls.load(path)
    assert words in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_capture_that_windows_has_saved_reads_the_same(tmp_path, encoding):
    path = captured(tmp_path, "import paddle\npaddle.rand([3]).exp()")
    (tmp_path / "saved.calls").write_text(path.read_text(), encoding, newline="\r\n")
    assert captures.read(tmp_path / "saved.calls") == captures.read(path)


def test_ranks_write_their_own_files_which_merge_and_replay_in_half_precision(tmp_path):
    script = """
    import os, paddle
    paddle.rand([40, 3 + int(os.environ['PADDLE_TRAINER_ID'])]).tanh(), paddle.ones([2])
    """
    write(tmp_path / "job.py", script, "")
    for rank in "01":
        assert (
            qualify(tmp_path, "capture", "job.py", PADDLE_TRAINERS_NUM="2", PADDLE_TRAINER_ID=rank).returncode
            == 0
        )
    assert (
        qualify(tmp_path, "capture", "job.rank0.calls", "job.rank1.calls", "--out=all.calls").returncode == 0
    )
    counts = [(call.op, call.count) for call in captures.read(tmp_path / "all.calls").calls]
    assert counts.count(("tanh", 1)) == 2 and ("full", 2) in counts

    fault = {"NPU_SIM_FAULT": "tanh:last_element:float16"}
    run = run_on_sim(tmp_path, "all.calls", "--dtype=float16", **fault)
    assert run.results["all.calls::tanh::test_output_float16"]["calls"] == {"fail": 2}
    done = qualify(tmp_path, "repro", problems(run.results)[0]["fingerprint"], "--out=small.py", **fault)
    assert "saw it fail" in done.stdout and "tanh(float16[2, 1])" in done.stdout, done.stdout + done.stderr
    load = "from op_test_base import OpTest; import runpy; runpy.run_path('small.py')"
    honest = environment(tmp_path, NPU_TEST_DEVICE="sim")
    assert subprocess.run([sys.executable, "-c", load], cwd=tmp_path, env=honest).returncode == 0


def test_a_wrong_kernel_is_told_from_the_one_that_gathers_its_input(tmp_path, verdict):
    script = "import paddle\nx = paddle.nn.Linear(3, 4).weight\n(x * paddle.rand([3, 5])[:, 1:]).backward()"
    tests = replayed(verdict, captured(tmp_path, script), "multiply_grad:last_element")
    assert [test.named for test in tests.values()] == [["multiply_grad"]]


def test_a_kernel_that_paddle_has_renamed_is_told_from_its_helper(tmp_path):
    path = captured(tmp_path, "import paddle\npaddle.rand([3]) + paddle.rand([3], 'float64')")
    assert run_on_sim(tmp_path, path, NPU_SIM_FAULT="add:scaled").blamed == {"add"}


def test_a_workload_is_run_by_its_name(tmp_path):
    run = run_on_sim(
        tmp_path, "resnet50", "--kernel=pool2d", NPU_SIM_FAULT="pool2d:last_element:length=112/2"
    )
    assert [each["origin"]["layer"] for each in problems(run.results)] == ["ResNet.maxpool"]


@pytest.mark.parametrize("name", catalogue.workloads())
def test_a_shipped_capture_is_whole_and_of_its_script(name):
    capture = calls.load(catalogue.calls_of(name))
    lines = catalogue.source(name).path.read_text().split("\n")
    assert sum(summary.left_out(capture).values()) < summary.total(capture) / 100
    for call in capture.calls:
        file, _, number = call.origin.line.partition(":")
        assert file == f"{name}.py" and lines[int(number) - 1].strip()
    assert any("optimizer.step()" in lines[int(call.origin.line.split(":")[1]) - 1] for call in capture.calls)
