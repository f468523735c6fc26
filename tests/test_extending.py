"""The recipes of docs/architecture.md work, and a slip in our own code shows as ours."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from op_test_base import OpTest, Sample
from op_test_base.backend.errors import Caught
from op_test_base.capture import running, script
from op_test_base.capture.capturing import Request
from op_test_base.core import settings
from op_test_base.core.call import Call, Case, Depth
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Mode
from op_test_base.engine import variants
from op_test_base.formats import captures
from op_test_base.formats.model import Job
from op_test_base.model import suite
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.tolerance import Rule
from op_test_base.sources.captured import calls
from op_test_base.sources.device_test_case import DeviceTestCase
from op_test_base.sources.source import Source, source_test

import paddle

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
VARIANT, FACT, SOURCE = re.findall(r"```python\n(.*?)```", PAGE, re.S)


class Careless(OpTest):
    kernels, dtypes, reference = ["exp"], ["float32"], np.exp

    def api(self, x):
        return paddle.exp(x if paddle.is_grad_enabled() else -x)

    def samples(self, make):
        yield Sample(make(5))


def test_a_new_variant_finds_what_only_it_can(verdict, monkeypatch):
    assert verdict(Careless, "test_output_float32").status == "pass"
    names = {**vars(variants), "replace": replace, "paddle": paddle}
    exec(VARIANT, names)
    monkeypatch.setitem(variants._RULES, names["_without_autograd"], None)
    problem = verdict(Careless, "test_output_float32").result.problems[0]
    assert problem.variant == "dygraph, without autograd"
    assert problem.fingerprint.endswith("-values-dygraph_without_autograd")


@pytest.mark.parametrize("fault", ["", "exp:race", "exp:offset_ignored", "exp:overrun", "exp:zeros:static"])
def test_a_new_source_gets_every_variant(verdict, fault):
    given = (Call, Case, Depth, Subject, Mode, Expected, Rule, DeviceTestCase, Source, source_test)
    names = {each.__name__: each for each in given} | {"np": np, "paddle": paddle, "__name__": __name__}
    exec(SOURCE, names)
    test = verdict(names["TestPowersOfE"], "test_output", fault)
    assert (test.status, set(test.named)) == (("fail", {"exp"}) if fault else ("pass", set()))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Its script swallows every error."""
    source = "import paddle\ntry:\n    paddle.exp(paddle.rand([3]))\nexcept Exception:\n    pass\n"
    (tmp_path / "net.py").write_text(source)
    monkeypatch.setattr(script, "confined", lambda *_: contextlib.nullcontext())  # a mirror is never left
    monkeypatch.chdir(tmp_path)
    job = Job("net.py", working_folder=str(tmp_path), out=str(tmp_path))
    before = paddle.get_device()
    captures.write(running.record(Request(job)), job.calls)
    paddle.set_device(before)
    monkeypatch.setattr(Job, "current", lambda: job)
    monkeypatch.setenv(settings.DEVICE, "sim")
    return suite.module_of(job.calls)


def test_a_small_captured_call_is_repeated(verdict, model):
    assert verdict(model.exp, "test_output_float32").status == "pass"
    assert "on the second call" in verdict(model.exp, "test_output_float32", "exp:zeros:second").message


@pytest.mark.parametrize("slip", [TypeError, KeyError, ValueError])
def test_a_slip_of_ours_is_no_skipped_call_and_no_kernels_fault(verdict, model, monkeypatch, slip):
    assert verdict(model.model, "test_call_by_call").status == "pass"

    def slipping(*_):
        raise slip("a slip")

    monkeypatch.setattr(calls, "call_of", slipping)
    live, replayed = verdict(model.model, "test_call_by_call"), verdict(model.exp, "test_output_float32")
    assert (live.status, live.named) == ("fail", []) and "npu-qualify failed as it judged" in live.message
    assert (replayed.status, replayed.named) == ("error", []) and "a slip" in replayed.message


def test_only_errors_of_other_code_are_caught():
    with Caught() as caught:
        paddle.matmul(paddle.ones([2, 3]), paddle.ones([2, 3]))
    assert isinstance(caught.error, ValueError)
    with pytest.raises(AttributeError), Caught():
        calls.coarsest([None])
