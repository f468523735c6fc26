"""The large-tensor tests catch a wrapped index, and say why when they cannot run."""

import importlib
import inspect
from types import SimpleNamespace

import pytest

from npu_tests.families import large
from op_test_base.core import settings

FAMILIES = ("reductions", "indexing", "elementwise", "layers")


@pytest.fixture
def cases(verdict):
    """The classes choose their dtypes as they are made, so the device has to be named by then."""
    modules = [importlib.import_module(f"npu_tests.test_large_{family}") for family in FAMILIES]
    return {
        name: value
        for module in modules
        for name, value in inspect.getmembers(module, inspect.isclass)
        if name.startswith("TestLarge")
    }


def method(test_class, check, size):
    return f"test_{check}_{size}_{test_class.dtype_of(check)}"


def test_every_case_catches_an_index_that_wraps_at_its_edge(verdict, cases):
    """`index16` does at 2^15, the edge of the small size, what `index32` does at 2^31."""
    outcomes = {}
    for name, test_class in cases.items():
        for check in ("output", "grad"):
            for kernel in test_class.kernels_of(check):
                test = verdict(test_class, method(test_class, check, "small"), f"{kernel}:index16")
                outcomes[name, kernel] = test.status == "fail" and kernel in test.named
    assert len(outcomes) > 60
    assert [case for case, caught in outcomes.items() if not caught] == []


def test_too_little_memory_is_a_skip_with_the_figure(verdict, cases, monkeypatch):
    monkeypatch.setenv(settings.LEVEL, "large")
    erf = cases["TestLargeErf"]
    monkeypatch.setattr(large, "_can_allocate", lambda device, size: False)
    test = verdict(erf, method(erf, "grad", "large"))
    assert (test.status, test.message) == ("skipped", "needs 12.0 GiB on sim, which has less free")
    monkeypatch.setattr(large.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    saving = cases["TestLargeSaveLoad"]
    test = verdict(saving, method(saving, "output", "large"))
    assert test.status == "skipped"
    assert test.message.endswith("GiB of host memory, and 1.0 GiB are available")


LISTED = """
import numpy as np
from npu_tests.families.large import LargeTest
from npu_tests.families.tall import Tall
import paddle

class Right(LargeTest):
    kernels, call = ["abs"], staticmethod(paddle.abs)
    def prepare(self, make, size): return super().prepare(make, "small")
    def inputs(self, make): return [Tall(make(4, 9))]
    def expect(self, x): return Tall(np.abs(x))

class WrongEverywhere(Right):
    def expect(self, x): return Tall(x)
"""


def test_a_size_that_the_gpu_refuses_may_be_refused_but_not_computed_wrongly(verdict, cases, monkeypatch):
    monkeypatch.setenv(settings.LEVEL, "large")
    monkeypatch.setitem(large.EDGES, "large", large.EDGES["small"])
    ctc = cases["TestLargeCtcLoss"]
    assert verdict(ctc, method(ctc, "output", "large"), "warpctc:index16").status == "fail"

    def refuse(*_):
        raise ValueError("(InvalidArgument) too many logits")

    monkeypatch.setattr(ctc, "call", refuse)
    refused = verdict(ctc, method(ctc, "output", "large"))
    assert refused.status == "skipped" and "refuses 2^31 logits" in refused.message
    assert verdict(ctc, method(ctc, "output", "small")).status == "fail"


def test_listed_defect_is_excused_only_where_the_cpu_is_wrong_too(verdict, monkeypatch, tmp_path):
    (tmp_path / "listed_large.py").write_text(LISTED)
    (tmp_path / "paddle_defects").mkdir()
    (tmp_path / "paddle_defects/listed_large.toml").write_text(
        '[wraps]\nreason = "it wraps"\npaddle = []\ntests = ["*"]\nsamples = ["large"]\n'
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(settings.LEVEL, "large")
    listed = importlib.import_module("listed_large")
    name = method(listed.Right, "output", "large")
    excused = verdict(listed.WrongEverywhere, name)
    assert excused.status == "skipped"
    assert excused.message.endswith("itself is wrong here: it wraps")
    monkeypatch.setenv("NPU_SIM_FAULT", "abs:index16")
    assert verdict(listed.Right, name, "abs:index16").status == "fail"
