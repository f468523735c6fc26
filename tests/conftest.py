"""This process has the simulated NPU loaded. Its environment does not show it, so children start clean."""

import copy
import os
import unittest
from unittest import mock

import pytest

from op_test_base import bootstrap
from op_test_base.core import settings
from op_test_base.sim import control

for name in [name for name in os.environ if name.startswith(("NPU_TEST_", "NPU_SIM_"))]:
    del os.environ[name]
os.environ.setdefault("OMP_NUM_THREADS", "1")

with mock.patch.dict(os.environ, {settings.DEVICE: "sim"}):
    bootstrap.load_paddle()
    from op_test_base.backend import current
    from op_test_base.probes.health import health_of

    import paddle

    with control.trace():  # finds the library while the environment still names it
        pass


@pytest.fixture
def on_the_npu():
    before = paddle.get_device()
    paddle.disable_static()
    paddle.set_device("npu:0")
    yield
    paddle.set_device(before)


@pytest.fixture
def verdict(monkeypatch):
    """Run one test method on the simulated NPU, with a fault planted: its status, message and result."""
    monkeypatch.setenv(settings.DEVICE, "sim")
    health_of(current()).findings()  # once, and with no fault planted

    def run(test_class, method, fault=""):
        test, result = test_class(method), unittest.TestResult()
        with control.planted(fault):
            test.run(result)
        test.status, test.message = "pass", ""
        for status, entries in (
            ("fail", result.failures),
            ("error", result.errors),
            ("skipped", result.skipped),
        ):
            if entries:
                test.message = "\n".join(text for _, text in entries)
                test.status = "unsupported" if test.message.startswith("unsupported") else status
        test.result = copy.copy(test._tally.result).finish("npu")
        test.named = [name for each in test.result.problems for name in each.named]
        return test

    return run
