"""`model`, as a user calls it: on the simulated NPU, with faults planted."""

import json
import re
from types import SimpleNamespace

import pytest
from runner_support import COMPILING, qualify, records, write

NET = """
import paddle
from paddle import nn

class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2D(3, 4, 3), nn.Conv2D(4, 8, 1)
        self.dropout, self.norm, self.head = nn.Dropout(0.2), nn.LayerNorm(8), nn.Linear(16, 5)

    def forward(self, x):
        x = self.second(paddle.tanh(self.first(x))).flatten(2).transpose([0, 2, 1])
        x = self.norm(self.dropout(x) + x)
        return self.head(paddle.concat([x[:, 1:].mean(1), x[:, 0]], axis=1))

model = Net()
optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
for _ in range(50):
    loss = nn.functional.cross_entropy(model(paddle.randn([4, 3, 8, 8])), paddle.randint(0, 5, [4]))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
"""
IN_HALF_PRECISION = """
import paddle

layer = paddle.nn.Linear(5, 7)
optimizer, scaler = paddle.optimizer.AdamW(parameters=layer.parameters()), paddle.amp.GradScaler(True, 8.0)
layer, optimizer = paddle.amp.decorate(layer, optimizer, level="O2")
for _ in range(2):
    with paddle.amp.auto_cast(level="O2"):
        loss = layer(paddle.randn([3, 5])).astype("float32").square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
"""
SAVE = """
import sys
import paddle
from paddle import nn

class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.words = nn.Conv2D(3, 4, 3), nn.Embedding(9, 4)

    def forward(self, image, ids):
        x = nn.functional.elu(self.conv(image)).mean([2, 3]) + self.words(ids)
        x = x * 2 if x.abs().sum() > 0 else x - 1
        return x, x.argmax(1)

net = Net()
net.eval()
Spec = paddle.static.InputSpec
shapes = [Spec([None, 3, None, 8], name="image"), Spec([None], "int64", "ids")]
paddle.jit.save(paddle.jit.to_static(net, shapes, full_graph=True), "pir/net")

paddle.enable_static()
static = paddle.static
with paddle.pir_utils.OldIrGuard(), static.program_guard(static.Program(), static.Program()):
    x = paddle.static.data("x", [-1, 6])
    y = nn.functional.elu(paddle.static.nn.fc(x, 5))
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model("old/net", [x], [y], executor)
"""


def model(folder, *arguments, **variables):
    done = qualify(folder, "model", "--device=sim", *arguments, **variables)
    assert done.returncode in (0, 1) and not done.stderr.replace(COMPILING, ""), done.stderr
    out = folder / "npu-results"
    return SimpleNamespace(
        status=done.returncode,
        stdout=done.stdout,
        results=records(out),
        page=(out / "report.html").read_text("utf-8"),
        **json.loads((out / "model.json").read_text()),
    )


def net(folder, *arguments, **variables):
    write(folder / "net.py", NET, "")
    return model(folder, "net.py", "--steps=2", *arguments, **variables)


def line_of(text):
    return f"net.py:{NET[: NET.index(text)].count(chr(10)) + 1}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    done = qualify(folder, "capture", write(folder / "save.py", SAVE, ""))
    assert done.returncode == 0, done.stderr
    return folder


def test_an_honest_device_passes_and_follows_the_cpu_through_every_random_draw(tmp_path):
    run = net(tmp_path, NPU_SIM_NOISE="1")
    assert (run.status, run.format, run.missing, run.first_divergence, run.steps) == (0, 1, [], None, 2)
    assert {result["status"] for result in run.results.values()} == {"pass"}
    assert [loss["step"] for loss in run.losses] == [1, 2]
    assert [loss["device"] for loss in run.losses] == pytest.approx(
        [loss["cpu"] for loss in run.losses], 1e-5
    )
    assert 0 < max(point.get("drift", 0) for point in run.depth) < 1e-4
    assert run.page.count("<svg") == 2 and "rounding piled up" in run.stdout
    (tmp_path / "npu-results/report.html").unlink()
    assert qualify(tmp_path, "report", "npu-results").returncode == 0
    assert (tmp_path / "npu-results/report.html").read_text("utf-8").count("<svg") == 2


@pytest.mark.parametrize(
    ("fault", "step", "layer", "is_backward"),
    [
        ("conv2d:last_element:shape=4x4x6x6", 1, "Net.second", False),
        ("layer_norm:scaled:output2", 1, "Net.norm", True),  # a result that only its gradient kernel reads
        ("dropout_grad:upstream_ignored", 1, "Net.dropout", True),
        ("concat_grad:scaled", 1, "Net", True),
        ("tanh:scaled:call=2", 2, "Net", False),
        ("conv2d_grad:crash:shape=4x3x8x8", 1, "Net.first", True),
        ("layer_norm:error", 1, "Net.norm", False),
    ],
)
def test_the_first_wrong_call_is_named_and_no_later_one_is_blamed(tmp_path, fault, step, layer, is_backward):
    run, kernel = net(tmp_path, NPU_SIM_FAULT=fault, NPU_SIM_NOISE="1"), fault.partition(":")[0]
    first = run.first_divergence
    assert (run.status, run.wrong) == (1, [kernel])
    assert (first["kernel"], first["step"], first["backward"], first["replayed"]) == (
        kernel,
        step,
        is_backward,
        False,
    )
    assert re.fullmatch(rf"{layer} at net\.py:\d+", first["where"])
    assert f"First wrong call: {kernel}, in step {step}" in run.stdout


def test_missing_kernels_are_listed_by_launches_and_are_no_pass(tmp_path):
    run = net(tmp_path, NPU_SIM_WITHOUT="tanh,conv2d")
    assert [tuple(each.values()) for each in run.missing] == [
        ("conv2d", "float32", 4),
        ("tanh", "float32", 2),
    ]
    assert (run.status, run.wrong) == (1, []) and "INCOMPLETE: the device lacks 2" in run.stdout
    listed = qualify(tmp_path, "coverage", "npu-results/model.calls", "--device=sim", NPU_SIM_WITHOUT="tanh")
    assert re.search(r"first:\n +tanh +float32 +2\n", listed.stdout)


def test_a_kernel_that_paddle_runs_on_every_plugin_is_not_missing(tmp_path):
    script = "import paddle\nx = paddle.ones([2, 3])\nx.exp(), paddle.numel(x), paddle.empty_like(x)"
    run = model(tmp_path, write(tmp_path / "counts.py", script, ""))
    assert (run.status, run.missing) == (0, []) and " 0 missing" in run.stdout


@pytest.mark.parametrize("wrong", [[], ["tanh_grad"]])
def test_a_models_own_paddle_grad_is_judged_call_by_call(tmp_path, wrong):
    script = (
        "import paddle\nx = paddle.rand([4, 3])\nx.stop_gradient = False\n"
        "(slope,) = paddle.grad(x.tanh().sum(), x, create_graph=True)\nslope.square().mean().backward()"
    )
    fault = ",".join(f"{kernel}:last_element" for kernel in wrong)
    run = model(tmp_path, write(tmp_path / "penalty.py", script, ""), NPU_SIM_FAULT=fault)
    assert (run.status, run.wrong) == (len(wrong), wrong)
    assert not wrong or not run.first_divergence["replayed"]


@pytest.mark.parametrize("wrong", [[], ["adamw"]])
def test_master_weights_are_held_to_the_update_of_the_parameters(tmp_path, wrong):
    fault = ",".join(f"{kernel}:zeros:output6" for kernel in wrong)
    run = model(tmp_path, write(tmp_path / "halves.py", IN_HALF_PRECISION, ""), NPU_SIM_FAULT=fault)
    assert (run.status, run.wrong) == (len(wrong), wrong) and "fails on the CPU" not in run.stdout


def test_drawn_boxes_are_valid_and_inputs_that_kill_the_cpu_cost_only_their_call(tmp_path):
    script = (
        "import paddle\nboxes = paddle.rand([20, 4]) * 4 + paddle.to_tensor([0.0, 0, 4, 4])\n"
        "paddle.vision.ops.roi_align(paddle.rand([1, 2, 9, 9]), boxes, paddle.to_tensor([20], 'int32'), 1)"
    )
    qualify(tmp_path, "capture", write(tmp_path / "boxes.py", script, ""), "--out=boxes.calls")
    heading, *calls = map(json.loads, (tmp_path / "boxes.calls").read_text().splitlines())
    (sound,) = (call for call in calls if call["op"] == "roi_align")
    fatal = sound | {"args": [*sound["args"][:6], 46341, *sound["args"][7:]]}  # its square overflows an int
    (tmp_path / "boxes.calls").write_text("\n".join(map(json.dumps, [heading, fatal, sound])) + "\n")
    done = qualify(tmp_path, "run", "boxes.calls", "--device=sim")
    (result,) = records(tmp_path / "npu-results").values()
    assert (done.returncode, result["calls"]) == (0, {"pass": 1}) and "kill Paddle's CPU" in done.stdout


def test_an_exception_is_a_failure_even_one_that_asks_to_skip(tmp_path):
    script = "import paddle, unittest\npaddle.ones([2]).exp()\nraise unittest.SkipTest('unsupported: <b>')"
    run = model(tmp_path, write(tmp_path / "bad.py", script, ""))
    result = run.results["model.calls::model::test_call_by_call"]
    assert (run.status, result["status"], run.first_divergence) == (1, "fail", None)
    assert "unsupported: &lt;b&gt;" in run.page and "unsupported: <b>" not in run.page


def test_a_crash_in_the_models_own_code_blames_no_kernel(tmp_path):
    script = "import os, paddle\nif paddle.ones([2]).exp().place.is_custom_place(): os.abort()"
    run = model(tmp_path, write(tmp_path / "bad.py", script, ""))
    assert (run.status, run.wrong, run.results["model.calls::model::test_call_by_call"]["status"]) == (
        1,
        [],
        "crash",
    )


def test_a_cut_run_is_resumed_without_the_model_being_named(tmp_path):
    whole = net(tmp_path, NPU_SIM_FAULT="tanh:zeros")
    path = tmp_path / "npu-results/results.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:5]))
    resumed = model(tmp_path, "--resume", NPU_SIM_FAULT="tanh:zeros")
    assert resumed.results.keys() == whole.results.keys() and resumed.depth == whole.depth
    assert resumed.first_divergence["where"] == f"Net at {line_of('paddle.tanh')}"
    assert [point["op"] for point in resumed.depth if point.get("wrong")] == ["tanh"]


@pytest.mark.parametrize("source", [("pir", "--shape=image=1,3,6,8"), ("old/net.pdmodel",)])
def test_a_saved_model_also_goes_through_paddle_inference(saved, source):
    honest = model(saved, *source, NPU_SIM_NOISE="1")
    assert honest.status == 0 and honest.results["model.calls::model::test_inference"]["compared"]
    faulty = model(saved, *source, NPU_SIM_FAULT="elu:scaled:static")
    assert faulty.results["model.calls::model::test_call_by_call"]["status"] == "pass"
    deployed = faulty.results["model.calls::model::test_inference"]
    assert "elu" in deployed.get("blamed", deployed.get("suspects")) and faulty.wrong == ["elu"]
    assert faulty.first_divergence["kernel"] == "elu"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["pir"], "give --shape image=N,3,N,8"),
        (["pir", "--shape=imag=1"], "did you mean `image`"),
        (["resnet5"], "did you mean `resnet50`"),
    ],
)
def test_a_wrong_call_gets_one_line(saved, arguments, words):
    done = qualify(saved, "model", "--device=cpu", *arguments)
    assert done.returncode == 2 and words in done.stderr and done.stderr.count("\n") == 1
