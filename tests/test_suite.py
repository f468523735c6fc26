"""The shipped suite: it runs what it declares, covers the kernel list, and its references are honest."""

import importlib
import pkgutil
import re
import subprocess
import sys
import unittest
from pathlib import Path

import numpy as np
import pytest

import npu_tests
from op_test_base import OpTest
from op_test_base.backend import cpu
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.core import settings
from op_test_base.core.call import flatten
from op_test_base.oracle.compare import Difference
from op_test_base.report.coverage import untested
from op_test_base.sim import control
from op_test_base.sim.settings import read_kernel_list
from op_test_base.sources.declared.description import Check, function_of
from op_test_base.sources.declared.plan import Plan

ROOT = Path(__file__).parents[1]
MODULES = [
    importlib.import_module(module.name) for module in pkgutil.iter_modules(npu_tests.__path__, "npu_tests.")
]
CLASSES = {
    value.__name__: value
    for module in MODULES
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, OpTest) and value.__module__ == module.__name__
}
METHODS = [
    (test_class, name, subject)
    for test_class in CLASSES.values()
    for name in unittest.defaultTestLoader.getTestCaseNames(test_class)
    if (subject := getattr(getattr(test_class, name), "subject", None))
    and subject.dtype
    and not subject.large
]
LISTED = read_kernel_list(ROOT / "npu_tests/ascend_kernels.tsv")


def unreachable():
    return LISTED.keys() & untested(ROOT / "npu_tests").keys()


def test_each_test_runs_the_kernels_it_declares_and_together_they_cover_the_list(verdict, monkeypatch):
    monkeypatch.setenv(settings.LEVEL, "quick")
    covered, problems = set(), []
    for test_class, name, subject in METHODS:
        if hasattr(test_class, "ranks"):  # its kernels run in other processes, out of this trace's sight
            continue
        with control.trace() as calls:
            test = verdict(test_class, name)
        declared = {(kernel, subject.dtype) for kernel in subject.kernels}
        if test.status == "pass":
            covered |= declared
            if idle := declared - {(call.kernel, call.dtype) for call in calls}:
                problems.append(f"{test.id()} never ran {idle}")
        elif test.status in ("fail", "error"):
            problems.append(f"{test.id()}: {test.message.rpartition('Error: ')[2]}")
    assert not problems, "\n".join(problems)
    required = {(kernel, dtype) for kernel, dtypes in LISTED.items() if cpu().has(kernel) for dtype in dtypes}
    missing = {kernel for kernel, _ in required - covered}
    assert missing == set(unreachable()) and len(missing) <= 10


def test_each_kernel_that_vendors_register_has_a_test_or_a_reason():
    registered = read_kernel_list(ROOT / "npu_tests/vendor_kernels.tsv").keys()
    reasons = {name for name in untested(ROOT / "npu_tests") if ":" not in name}
    tested = {kernel for _, _, subject in METHODS for kernel in subject.kernels}
    assert registered - tested - reasons == set()
    assert len(registered & reasons) <= 50
    # A kernel that has both is one whose test cannot pass where Paddle's own kernel does the work.
    assert tested & reasons <= {"isfinite_sr", "spectral_norm_grad"}


def test_seeds_reach_the_device_whichever_is_current(verdict):
    with dygraph_on(cpu()):
        assert verdict(CLASSES["TestUniform"], "test_seeds_float32").status == "pass"


def test_kernels_without_a_cpu_version_have_tests_waiting():
    declared = {(kernel, subject.dtype) for _, _, subject in METHODS for kernel in subject.kernels}
    waiting = {kernel for kernel in LISTED if not cpu().has(kernel)}
    assert waiting and waiting <= {kernel for kernel, _ in declared}


def test_each_listed_gradient_kernel_has_a_float32_gradient_test():
    tested = {kernel for _, _, subject in METHODS if subject.dtype == "float32" for kernel in subject.kernels}
    assert {kernel for kernel in LISTED if kernel.endswith("_grad")} - tested <= set(unreachable())


def test_the_references_run_in_float32_stay_within_the_tolerance():
    """A second honest implementation: NumPy and SciPy, rounding at every step as a kernel does."""
    judged, problems = 0, []
    for test_class, name, _ in METHODS:
        if name != "test_output_float32" or not (test_class.api and test_class.reference):
            continue
        reference = function_of(test_class(), "reference")
        for call in Plan(test_class, Check.OUTPUT, "float32").usual_calls():
            sizes = [np.abs(array[array != 0]) for array in call.case.inputs if array.dtype.kind == "f"]
            if not all(((size > 1e-6) & (size < 30)).all() for size in sizes):
                continue  # a formula may overflow or cancel here, where a kernel must not
            with np.errstate(all="ignore"):
                results = flatten(call.sample.call(reference, call.case.inputs))
            for expected, result in zip(call.outputs, results):
                if expected and expected.rule.allowed and getattr(result, "dtype", None) == "float32":
                    judged += 1
                    try:
                        expected.judge(np.asarray(result).astype(expected.dtype))
                    except Difference as difference:
                        problems.append(f"{call.description} {difference}")
    assert problems == [] and judged > 500


@pytest.mark.parametrize("mode", ["dygraph", "static"])
@pytest.mark.parametrize(
    "class_name, check, fault",
    [
        ("TestSoftmax", "grad", "softmax_grad:zeros"),
        ("TestConv2d", "grad", "conv2d_grad:scaled"),
        ("TestMatmul", "output", "matmul:last_element"),
    ],
)
def test_a_planted_fault_fails_and_is_named(verdict, class_name, check, fault, mode):
    test = verdict(CLASSES[class_name], f"test_{check}_float32", f"{fault}:{mode}")
    assert test.status == "fail"
    assert f"{fault.partition(':')[0]} on sim, float32, {mode}" in test.message


@pytest.mark.parametrize("device", ["sim", ""])
def test_unittest_and_pytest_give_the_same_verdicts(monkeypatch, device):
    monkeypatch.setenv(settings.DEVICE, device)
    monkeypatch.setenv(settings.LEVEL, "quick")

    def output_of(*arguments):
        done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    by_unittest = output_of("unittest", "discover", "npu_tests", "-v", "-p", "test_softmax.py")
    by_pytest = output_of("pytest", "npu_tests/test_softmax.py", "-v", "-p", "no:cacheprovider")
    first = {
        (a, b): c == "ok"
        for a, b, c in re.findall(r"\.(Test\w+)\.(\w+)\) \.\.\. .*?(ok|skipped)\b", by_unittest, re.S)
    }
    second = {
        (a, b): c == "PASSED" for a, b, c in re.findall(r"::(Test\w+)::(\w+) (PASSED|SKIPPED)", by_pytest)
    }
    assert first == second and any(first.values())
    for output in (by_unittest, by_pytest):
        assert ("only Paddle's CPU kernels were tested" in output) == (not device)
