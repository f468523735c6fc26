"""`model` on scripts as customers write them: its verdict on the whole run, and the files that it leaves."""

import signal
import subprocess

import pytest
from runner_support import COMMAND, environment, wait_until, write
from test_model import model

from op_test_base.backend import current
from op_test_base.capture import mirror
from op_test_base.core import settings
from op_test_base.formats.model import Outline, Sampled
from op_test_base.model import whole

START = """
import os, sys, traceback, numpy as np, paddle
from paddle import nn
import paddle.nn.functional as F
rng = np.random.default_rng(0)
def data(*shape, **more): return paddle.to_tensor(rng.normal(size=shape).astype("float32"), **more)
on_device = paddle.get_device() != "cpu"
"""
PHYSICS = """
net = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))
x = data(8, 1, stop_gradient=False)
(slope,) = paddle.grad(net(x), x, create_graph=True)
(curvature,) = paddle.grad(slope, x, create_graph=True)
((curvature + x.detach()) ** 2).mean().backward()
"""
RESUMING = """
net = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2))
optimizer, first = paddle.optimizer.SGD(0.1, parameters=net.parameters()), 0
if os.path.exists("last.pdparams"):
    state = paddle.load("last.pdparams")
    net.set_state_dict(state["net"])
    first = state["epoch"] + 1
for epoch in range(first, 3):
    net(data(5, 4)).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    paddle.save({"net": net.state_dict(), "epoch": epoch}, "last.pdparams")
    open("train.log", "a").write(f"{paddle.get_device()}\\n")
"""
WRITING = """
import pathlib, shutil, sqlite3, subprocess, tempfile
home, away = map(pathlib.Path, sys.argv[1:])
assert sorted(os.listdir(away)) == ["folder", "notes.txt"] and (home / "log.txt").read_text() == "old"
assert os.path.getsize("data/huge.bin") == 100 << 30 and not os.path.islink("data/huge.bin")
net = nn.Linear(2, 2)
net(data(3, 2))
for folder in (pathlib.Path(), away):
    paddle.jit.save(net, str(folder / "exported/net"), [paddle.static.InputSpec([None, 2])])
    paddle.jit.load(str(folder / "exported/net"))(data(3, 2))
    paddle.save(net.weight, str(folder / "weight.bin"), use_binary_format=True)
    np.save(folder / "array.npy", np.ones(2))
    sqlite3.connect(folder / "runs.db").execute("create table runs (loss)")
open(home / "log.txt", "a").write(", new")
os.system(f"echo by a shell >> log.txt; echo >> {home}/log.txt; rm doomed.txt")
open("link/notes.txt", "w").write("through a link")
assert (away / "notes.txt").read_text() == "through a link" and not os.path.exists("doomed.txt")
os.rename(away / "folder", away / "moved")
assert [name for _, _, names in os.walk(away / "moved") for name in names] == ["inner.txt"]
shutil.rmtree(away / "moved"), shutil.rmtree("data")
with tempfile.NamedTemporaryFile(dir=away) as file:
    assert not (away / "folder").exists() and os.path.exists(file.name)
print("written", flush=True)
if on_device and os.environ.get("WAITS"):
    __import__("time").sleep(600)
"""


def run(folder, source, *arguments, **variables):
    return model(folder, write(folder / "net.py", source, START).name, *arguments, **variables)


def test_the_gradient_of_a_gradient_is_named(tmp_path):
    found = run(tmp_path, PHYSICS, NPU_SIM_FAULT="tanh_double_grad:garbage")
    assert (found.status, found.wrong, found.first_divergence["replayed"]) == (1, ["tanh_double_grad"], False)
    assert "rounding piled up" not in found.stdout


def test_its_missing_kernel_is_listed_and_equal_runs_have_no_drift(tmp_path):
    found = run(tmp_path, PHYSICS, NPU_SIM_WITHOUT="tanh_double_grad")
    assert (found.status, [each["kernel"] for each in found.missing]) == (1, ["tanh_double_grad"])
    assert {point["drift"] for point in found.depth if "drift" in point} == {0} and found.unjudged == []


def test_a_random_kernel_gets_the_tests_of_the_suite(tmp_path):
    """Each single draw is one that could be."""
    found = run(tmp_path, "paddle.multinomial(paddle.ones([1, 9]), 1)", NPU_SIM_FAULT="multinomial:zeros")
    assert (found.status, found.wrong, found.first_divergence["kernel"]) == (
        1,
        ["multinomial"],
        "multinomial",
    )
    assert found.results["npu_tests/test_random.py::TestMultinomial::test_output_float32"]["status"] == "fail"


def test_an_eager_model_does_not_answer_for_draws_in_programs(tmp_path):
    assert run(tmp_path, "paddle.rand([3]).exp()", NPU_SIM_FAULT="uniform:zeros:static").status == 0


def test_both_runs_start_from_the_same_files_and_change_none(tmp_path):
    (tmp_path / "train.log").write_text("mine\n")
    found = run(tmp_path, RESUMING, NPU_SIM_FAULT="gelu_grad:garbage:call=2")
    assert (found.wrong, found.first_divergence["step"]) == (["gelu_grad"], 2)
    assert (tmp_path / "train.log").read_text() == "mine\n" and not (tmp_path / "last.pdparams").exists()
    kept = tmp_path / "npu-results/model-script"
    assert (kept / "device/files/train.log").read_text() == "mine\n" + "npu:0\n" * 3
    assert sorted(path.name for path in (kept / "cpu/files").iterdir()) == ["last.pdparams", "train.log"]


def test_a_script_that_made_no_step_does_not_pass_and_its_output_is_shown(tmp_path):
    source = """
    data(3).exp()
    try:
        net = nn.Linear(2, 2)
        net(paddle.to_tensor(np.load("train.npy")))
    except Exception:
        traceback.print_exc()
    """
    found = run(tmp_path, source)
    assert found.status == 1 and "INCOMPLETE: the script made no step" in found.stdout
    output = (tmp_path / "npu-results/model-script/device/output.txt").read_text()
    assert "No such file or directory: 'train.npy'" in output and output.splitlines()[-1] in found.stdout


def test_each_doubt_about_a_run_of_right_calls_is_said(tmp_path):
    source = """
    net = nn.Linear(4, 4)
    net(paddle.to_tensor(np.full((3, 4), 1 + on_device / 1000, "float32")))
    for _ in range(1 + on_device):
        data(3).sin()
    paddle._legacy_C_ops.exp(data(3))
    """
    found = run(tmp_path, source)
    assert (found.status, found.wrong) == (1, []) and "INCOMPLETE: 1 of its launches" in found.stdout
    assert found.unjudged == [
        {"kernel": "exp", "dtype": "float32", "launches": 1, "reason": "it is a legacy operator"}
    ]
    assert "called sin 2 times on the device and 1 on the CPU" in found.stdout
    assert found.first_step["allowed"] < 1e-4 < found.first_step["distance"] and "no rounding" in found.stdout


def test_a_kernel_on_paddles_black_list_is_not_judged(tmp_path):
    found = run(tmp_path, "data(3).sin().exp()", **{settings.BLACK_LIST: "exp"})
    assert found.status == 1 and [each["kernel"] for each in found.unjudged] == ["exp"]


def test_an_ill_conditioned_model_is_allowed_the_rounding_that_is_measured_for_it(tmp_path):
    source = """
    net = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1D(512), nn.Linear(512, 512), nn.BatchNorm1D(512))
    (net(data(1, 8) + data(2, 8) / 50) * data(2, 512)).sum().backward()
    """
    found = run(tmp_path, source, NPU_SIM_NOISE="1")
    assert found.status == 0 and 1e-5 < found.first_step["distance"] < found.first_step["allowed"]


def test_a_helper_that_is_missing_is_not_called_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv(settings.DEVICE, "sim")
    offered = [f"{name} float32" if name == "contiguous" else name for name in current().kernels]
    kernels = write(tmp_path / "kernels.txt", "\n".join(offered), "")
    source = "F.gelu(F.embedding(paddle.to_tensor([[0, 1, 2], [2, 1, 0]])[:, 1:], data(3, 4)))"
    found = run(tmp_path, source, NPU_SIM_KERNELS=str(kernels), NPU_SIM_FAULT="gelu:garbage")
    assert [(each["kernel"], each["dtype"]) for each in found.missing] == [("contiguous", "int64")]
    assert (found.wrong, found.first_divergence["kernel"]) == (["gelu"], "gelu")


def test_a_call_inside_a_limit_is_one_that_the_device_does_not_offer(tmp_path):
    limit = '[[limit]]\nkernels = ["matmul"]\nwhen = ["x.shape[-1] > 4"]\nreason = "short rows only"\n'
    stated = write(tmp_path / "device.toml", limit, "")
    found = run(tmp_path, "data(2, 4) @ data(4, 5) @ data(5, 2)", f"--device-file={stated}")
    assert found.status == 1 and "INCOMPLETE" in found.stdout
    assert [(each["kernel"], "short rows only" in each["reason"]) for each in found.unjudged] == [
        ("matmul", True)
    ]


def test_the_users_files_are_as_they_were_even_after_a_kill(tmp_path):
    home, away, out = (tmp_path / name for name in ("home", "away", "out"))
    for name in (
        "home/log.txt",
        "home/doomed.txt",
        "home/data/huge.bin",
        "away/notes.txt",
        "away/folder/inner.txt",
    ):
        write(tmp_path / name, "old", "")
    with (home / "data/huge.bin").open("r+b") as sparse:
        sparse.truncate(100 << 30)
    (home / "link").symlink_to(away)
    write(home / "net.py", WRITING, START)

    def files():
        paths = (path for folder in (home, away) for path in folder.rglob("*") if not path.is_dir())
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}

    before, kept = files(), out / "model-script"
    command = [*COMMAND, "model", "net.py", "--device=sim", f"--out={out}", "--", home, away]
    with subprocess.Popen(command, cwd=home, env=environment(tmp_path, WAITS="1")) as process:
        output = kept / "device/output.txt"
        wait_until(
            lambda: process.poll() is not None or (output.exists() and "written" in output.read_text())
        )
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL and "written" in (kept / "cpu/output.txt").read_text()
    assert files() == before
    mirror.keep_what_was_written(
        kept / "device/.mirror", str(home), tmp_path / "inside", tmp_path / "outside"
    )
    assert (tmp_path / "inside/log.txt").read_text() == "old, newby a shell\n\n"
    assert {"notes.txt", "net.pdiparams", "runs.db"} <= {
        path.name for path in (tmp_path / "outside").rglob("*")
    }


def outline(value=1.0, steps=1, **calls):
    return Outline(steps, False, {"net.py:3": calls or {"exp": 1}}, {"the loss": Sampled([value], 1e-6)})


@pytest.mark.parametrize(
    ("device", "cpu", "moved", "words"),
    [
        (outline(1.001), outline(), [1.00001, 1.001], None),
        (outline(1.001), outline(), [1.00001, float("nan")], "rounding explains 4.0e-05"),
        (outline(float("nan")), outline(), [1.001], "is 1.0e+00 off"),
        (outline(steps=2), outline(), [], "2 steps on the device and 1 on the CPU"),
        (outline(fused=1), outline(exp=1, add=1), [], None),
        (outline(), None, [], "nothing to be held against"),
    ],
)
def test_a_difference_is_rounding_only_if_a_perturbed_run_shows_as_much(device, cpu, moved, words):
    gaps = whole.compared(device, cpu, (outline(each) for each in moved)).gaps
    assert [words in gap for gap in gaps] == [True] * bool(words)
