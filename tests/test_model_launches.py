"""Every launch of a model is judged or listed. These run only its live check, in this process."""

import contextlib
import json
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from op_test_base.backend import internals
from op_test_base.capture import script
from op_test_base.core.subject import Subject
from op_test_base.formats.model import Job
from op_test_base.model import call_by_call, suite
from op_test_base.sources.source import generated_test

HABITS = Path(__file__).parents[1] / "scripts/habits"
START = """
import paddle, threading, numpy as np
from paddle import nn
import paddle.nn.functional as F
from op_test_base.sim import control

def leaf(*shape):
    return paddle.to_tensor(np.random.normal(size=shape).astype("float32"), stop_gradient=False)
"""
PHYSICS = """
net = nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
x = leaf(8, 1)
(slope,) = paddle.grad(net(x), x, create_graph=True)
(curvature,) = paddle.grad(slope, x, create_graph=True)
((curvature + slope + paddle.sin(x.detach())) ** 2).mean().backward()
"""
INNER_TARGET = """
x = leaf(4, 3)
hidden = paddle.sin(x * x)
outer, inner = paddle.grad((hidden.tanh() * hidden).sum(), [x, hidden], create_graph=True)
(outer * inner).sum().backward()
"""
IN_A_THREAD = """
net = nn.Sequential(nn.Linear(4, 4), nn.GELU())
for _ in range(3):
    threading.Thread(target=lambda: [net(paddle.ones([2, 4])) for _ in range(3)]).start()
"""
LEGACY = """
paddle.enable_static()
static = paddle.static
with paddle.pir_utils.OldIrGuard(), static.program_guard(static.Program(), static.Program()):
    x = paddle.static.data("x", [-1, 6])
    loss = F.elu(paddle.static.nn.fc(x, 5)).mean()
    paddle.optimizer.SGD(0.1).minimize(loss)
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    feed = {"x": np.ones((2, 6), "float32")}
    losses = [executor.run(feed=feed, fetch_list=[loss.name])[0] for _ in range(2)]
assert losses[1] < losses[0]
"""
MASTER_GRADIENTS = """
net = nn.Linear(4, 3)
optimizer = paddle.optimizer.AdamW(parameters=net.parameters())
net, optimizer = paddle.amp.decorate(net, optimizer, level="O2", master_grad=True)
with paddle.amp.auto_cast(level="O2"):
    loss = net(leaf(2, 4)).sum()
loss.backward()
assert net.weight.grad.dtype == paddle.float32
optimizer.step()
"""
DRAWS = """
x = leaf(6, 5)
(F.gumbel_softmax(x) * F.rrelu(x) + F.dropout(F.relu(x))).sum().backward()
paddle.randperm(9), paddle.bernoulli(paddle.eye(3)), paddle.poisson(x.abs())
paddle.multinomial(paddle.eye(4))
"""
TWO_PASSES = """
weight = leaf(3, 3)
doubled = weight * 2
y = F.relu_(doubled.exp() - 1)
y.sum().backward(retain_graph=True)
paddle.concat(paddle.split(y, 3)[1:]).mean().backward(retain_graph=True)
(doubled * doubled).sum().backward()
"""
SCRIPTS = {
    "two_passes": START + TWO_PASSES,
    **{path.stem: path.read_text() for path in HABITS.glob("*.py")},
    "physics": START + PHYSICS,
    "inner_target": START + INNER_TARGET,
    "threads": START + IN_A_THREAD,
    "legacy_program": START + LEGACY,
    "master_gradients": START + MASTER_GRADIENTS,
    "draws": START + DRAWS,
}


@pytest.fixture
def live(verdict, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "confined", lambda *_: contextlib.nullcontext())
    monkeypatch.chdir(tmp_path)
    before = internals.state.Globals()

    def run(source, fault="", steps=None):
        (tmp_path / "net.py").write_text(
            source if "import paddle" in source else START + textwrap.dedent(source)
        )
        job = Job("net.py", steps=steps, working_folder=str(tmp_path), out=str(tmp_path))
        before.emptied().restore()
        tests = type(
            "model", (suite.Captured,), {"test_it": generated_test(Subject(), call_by_call.run, job)}
        )
        test = verdict(tests, "test_it", fault)
        points = list(map(json.loads, job.points.read_text().splitlines()))
        unjudged = {each["kernel"]: each["reason"] for point in points for each in point.get("unjudged", ())}
        return SimpleNamespace(status=test.status, message=test.message, named=test.named, unjudged=unjudged)

    yield run
    before.restore()


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_nothing_of_a_sound_run_is_left_over(live, name):
    run = live(SCRIPTS[name])
    assert (run.status, run.unjudged) == ("pass", {}), run.message


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("physics", "tanh_double_grad:scaled:call=5"),
        ("inner_target", "sin_double_grad:last_element"),
        ("gradient_penalty", "conv2d_double_grad:last_element"),
        ("two_passes", "exp_grad:scaled:call=2"),
        ("threads", "gelu:garbage:call=7"),
        ("fit_with_checkpoints", "flip:last_element"),
        ("static_training", "relu:garbage"),
        ("static_training", "batch_norm_grad:scaled"),
        ("legacy_program", "elu_grad:scaled"),
        ("fine_tuning", "hardswish:garbage"),
        ("fine_tuning", "layer_norm_grad:scaled"),
        ("serving", "mish:scaled"),
        ("serving", "softmax:garbage:static"),
        ("sparse_embedding", "embedding_sparse_grad:last_element"),
        ("sparse_embedding", "adam_dense_param_sparse_grad:scaled"),
        ("lstm_with_dropout", "rnn:scaled"),
        ("lstm_with_dropout", "rnn_grad:last_element"),
        ("lstm_with_dropout", "qr:last_element"),
        ("lstm_with_dropout", "coalesce_tensor:garbage"),
        ("draws", "gumbel_softmax_grad:scaled"),
        ("draws", "rrelu_grad:last_element"),
        ("draws", "rrelu:last_element"),
        ("draws", "gumbel_softmax:last_element"),
        ("draws", "randperm:zeros"),
        ("draws", "bernoulli:zeros"),
        ("draws", "poisson:scaled"),
        ("draws", "multinomial:zeros"),
    ],
)
def test_a_wrong_kernel_is_caught_as_the_model_runs(live, name, fault):
    run = live(SCRIPTS[name], fault)
    assert run.status == "fail" and fault.partition(":")[0] in run.named, run.message


@pytest.mark.parametrize(
    ("before", "wrong", "kernel"),
    [
        ("y = (x.exp() * x.sin()).sum()", "y.backward()", "add"),
        ("x.sum().backward(); y = x.exp().sum()", "y.backward()", "add"),
        ("y = x.exp().sum()", "y.backward()", "full"),
        ("x.sum().backward()", "x.clear_gradient()", "full"),
        ("y = x[1:, 1].sum()", "y.backward()", "fill"),
        ("y = x[1:, 1].sum()", "y.backward()", "strided_copy"),
        ("y = paddle.concat([x, leaf(2, 3)]).sum()", "y.backward()", "concat_grad"),
    ],
)
def test_what_paddle_launches_by_itself_is_judged_by_what_it_gave(live, before, wrong, kernel):
    run = live(f"x = leaf(4, 3)\n{before}\nwith control.planted('{kernel}:last_element'): {wrong}")
    assert (run.status, run.named) == ("fail", [kernel]), run.message


@pytest.mark.parametrize("kernel", ["rnn", "rnn_grad"])
def test_a_fault_that_needs_the_dropout_of_an_lstm_is_caught(live, kernel):
    """The kernel takes another rate than it is given, so the same call without dropout shows nothing."""
    source = f"""
    lstm = nn.LSTM(6, 8, num_layers=2, dropout=0.3)
    with control.planted("{kernel}:attribute=0/inverted"):
        lstm(leaf(8, 9, 6))[0].sum().backward()
    """
    run = live(source)
    assert run.status == "fail" and kernel in run.named, run.message


@pytest.mark.parametrize(
    ("source", "kernel", "words"),
    [
        ("paddle.base.core.eager.ops.exp(leaf(3))", "exp", "outside any call"),
        (
            "t = threading.Thread(target=paddle.base.core.eager.ops.exp, args=[leaf(3)])\n"
            "t.start(); t.join()",
            "exp",
            "another",
        ),
        ("paddle._legacy_C_ops.exp(leaf(3))", "exp", "legacy operator"),
        ("paddle.linalg.eigvals(leaf(3, 3).detach())", "eigvals", "no single right result"),
    ],
)
def test_what_cannot_be_judged_is_listed(live, source, kernel, words):
    run = live(f"leaf(3).sin()\n{source}")
    assert list(run.unjudged) == [kernel] and words in run.unjudged[kernel]


def test_a_gradient_from_an_unwatched_call_is_not_held_against_the_sum(live):
    run = live("x = leaf(3)\n(paddle.base.core.eager.ops.exp(x) + x.sin() + x.cos()).sum().backward()")
    assert run.status == "pass" and {"exp", "exp_grad", "add"} <= set(run.unjudged), run.message


@pytest.mark.parametrize(
    "loop",
    [
        "for _ in range(9):\n    try: step()\n    except: pass",
        "while True:\n    try:\n        while True:\n"
        "            try: step()\n            except: pass\n    except: pass",
        "t = threading.Thread(target=lambda: [step() for _ in range(9)])\n"
        "t.start(); threading.Event().wait(60)",
    ],
    ids=["bare except", "two of them", "in a thread"],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_script_is_stopped_after_its_steps_whatever_it_catches(live, tmp_path, loop):
    source = """
    net = nn.Linear(2, 2)
    optimizer = paddle.optimizer.SGD(parameters=net.parameters())
    def step():
        print(end=".", file=open("begun", "a"))
        net(leaf(2, 2)).sum().backward()
        optimizer.step()
    """
    run = live(f"{textwrap.dedent(source)}\n{loop}\nopen('begun', 'a').write('the end')", steps=2)
    assert (run.status, (tmp_path / "begun").read_text()) == ("pass", "..")


def test_the_copies_of_a_step_go_with_it(live):
    source = """
    import gc
    from op_test_base.model.subgraph import Subgraph
    net, losses, counts = nn.Linear(3, 3), [], []
    for _ in range(6):
        x = leaf(2, 3)
        (slope,) = paddle.grad(net(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
        gc.collect()
        counts.append(sum(type(each) is Subgraph for each in gc.get_objects()))
    assert counts[-1] == counts[1] > 0, counts
    """
    run = live(source)
    assert run.status == "pass", run.message
