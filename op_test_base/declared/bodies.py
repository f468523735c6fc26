"""The bodies of the test methods that a declared class is given."""

from __future__ import annotations

import os
import subprocess
import sys
import unittest
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from op_test_base.checks.gradient import NoGradient
from op_test_base.declared import defects
from op_test_base.declared.calls import declared_function
from op_test_base.declared.make import Make
from op_test_base.declared.plan import class_seed, kernels_of, plan
from op_test_base.device import Device, cpu, current
from op_test_base.engine.examine import Examiner
from op_test_base.engine.ledger import Ledger
from op_test_base.modes import dygraph, static
from op_test_base.modes.guards import dygraph_on
from op_test_base.records import settings
from op_test_base.records.case import Case, flatten
from op_test_base.records.errors import Unsupported
from op_test_base.records.evidence import Evidence, Subject

import paddle

if TYPE_CHECKING:
    from op_test_base.op_test import OpTest

__unittest = __tracebackhide__ = True


def run_check(test: OpTest, check: str, dtype: str) -> None:
    ledger = test._open_ledger(kernels_of(type(test), check), dtype)
    if not _examine(type(test), ledger, check, dtype):
        if listed := [entry for entry in defects.of_class(type(test)) if entry.concerns(check, dtype)]:
            test.skipTest(f"Paddle itself is wrong on every sample: {listed[0].reason}")
        test.fail(f"This test proves nothing: no sample of {type(test).__name__} suits the {check} check.")
    ledger.conclude()


def _examine(
    test_class: type[OpTest], ledger: Ledger, check: str, dtype: str, defect: str | None = None
) -> bool:
    try:
        chosen = plan(test_class, check, dtype, defect)
    except NoGradient as error:
        raise AssertionError(f"This test proves nothing: {error}.") from None
    ledger.note_relaxed(chosen.relaxed)
    with dygraph_on(ledger.device):
        paddle.seed(class_seed(test_class, check, dtype) % 2**31)
    forward = kernels_of(test_class, "output") if check.endswith("grad") else ()
    Examiner(ledger, forward, thorough=settings.level() != "quick").examine(chosen.trials)
    return bool(chosen.trials)


def run_hand_written(test: OpTest, body: Callable[..., None], subject: Subject) -> None:
    assert subject.dtype
    if subject.large and settings.level() != "large":
        test.skipTest("runs only at the level large")
    ledger = test._open_ledger(subject.kernels, subject.dtype)
    seed = class_seed(type(test), test._testMethodName)
    with dygraph_on(ledger.device):  # paddle.seed reaches only the current device
        paddle.seed(seed % 2**31)
        body(test, Make(subject.dtype, seed))
    ledger.conclude()


def run_invalid(test: OpTest, dtype: str) -> None:
    """Each invalid call must raise, and the kernel must still work afterwards."""
    assert test.invalid_samples
    ledger = test._open_ledger(kernels_of(type(test), "output"), dtype)
    api = declared_function(test, "api")
    for sample in test.invalid_samples(Make(dtype, class_seed(type(test), "invalid"))):
        arrays = sample.arrays()
        case = Case(
            lambda values, sample=sample: flatten(sample.call(api, values)),  # type: ignore[misc]
            [array for _, _, array in arrays],
            [name for _, name, _ in arrays],
        )
        call = f"{type(test).__name__}.api{sample!r}"
        for mode in sample.modes or [mode for mode in test.modes if mode != "dynamic"]:
            try:
                if mode == "dygraph":
                    with dygraph_on(ledger.device):
                        dygraph.evaluate(case, ledger.device)
                else:
                    static.run([case], ledger.device, launches=[], legacy=mode == "legacy")
            except Exception as error:
                if sample.errors and not isinstance(error, sample.errors):
                    wanted = " or ".join(kind.__name__ for kind in sample.errors)
                    ledger.fail(f"raised {type(error).__name__} instead of {wanted}: {error}", mode, call)
            else:
                ledger.fail("accepted invalid arguments", mode, call)
    valid = plan(type(test), "output", dtype).trials[: len(ledger.kernels)]
    Examiner(ledger, thorough=False).examine(valid)
    ledger.conclude()


def run_defect(test: OpTest, defect: defects.Defect, pairs: Sequence[tuple[str, str]]) -> None:
    device, test_class = current(), type(test)
    offered = [pair for pair in pairs if _offers(device, test_class, *pair)]
    if not offered:
        raise Unsupported(f"{device.name} has no kernel {', '.join(test_class.kernels)} in these dtypes")
    excuse = f"Paddle {paddle.__version__} itself is wrong here: {defect.reason}"
    if defect.crashes:
        places = ["device"] if device.is_cpu else ["device", "cpu"]
        with ThreadPoolExecutor() as pool:  # side by side, since each spends its time importing Paddle
            survived = list(pool.map(partial(_survives, test_class, defect.name, offered), places))
        if not any(survived):
            test.skipTest(excuse)
        if not survived[0]:
            test.fail(
                f"The samples of the defect {defect.name} kill the process on {device.name}, "
                "but not on the CPU."
            )
    is_excused = False
    for check, dtype in offered:
        ledger = test._open_ledger(kernels_of(test_class, check), dtype)
        try:
            _examine(test_class, ledger, check, dtype, defect.name)
        except AssertionError:
            if not (
                device.is_cpu or defect.crashes or _is_wrong_on_cpu(test_class, check, dtype, defect.name)
            ):
                raise
            is_excused = True
    if is_excused:
        test.evidence = replace(Evidence(), kernels=test.evidence.kernels)
        test.skipTest(excuse)
    test.evidence.dtype = None
    if not test.evidence.samples:
        if any(plan(test_class, *pair, defect.name).refused for pair in offered):
            test.skipTest(f"Paddle {paddle.__version__} refuses tensors without elements, on any device")
        test.fail(f"This test proves nothing: no sample has a label among {list(defect.samples)}.")


def _offers(device: Device, test_class: type[OpTest], check: str, dtype: str) -> bool:
    return all(device.has(kernel, dtype) for kernel in kernels_of(test_class, check))


def _is_wrong_on_cpu(test_class: type[OpTest], check: str, dtype: str, defect: str) -> bool:
    """In this dtype or, since a device may compute it in a wider one, in that."""
    wider = ("float32",) if "float" in dtype else ("int32", "int64", "float64")
    for candidate in dict.fromkeys((dtype, *wider)):
        if _offers(cpu(), test_class, check, candidate):
            ledger = Ledger(cpu(), kernels_of(test_class, check), candidate, Evidence(), "")
            try:
                _examine(test_class, ledger, check, candidate, defect)
            except AssertionError:
                return True
            except unittest.SkipTest:
                continue
    return False


def _survives(test_class: type[OpTest], defect: str, pairs: Sequence[tuple[str, str]], where: str) -> bool:
    target = f"{test_class.__module__}:{test_class.__qualname__}"
    # Collections take a quarter of Paddle's import, and this process is short-lived.
    code = (
        f"import gc; gc.disable(); from op_test_base import OpTest; import {__name__} as m; m._try_defect()"
    )
    command = [sys.executable, "-c", code, target, defect, where, *map(":".join, pairs)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True).returncode >= 0


def _try_defect() -> None:
    """The child process of `_survives`: all that counts is whether a signal ends it."""
    target, defect, where, *pairs = sys.argv[1:]
    paddle.disable_signal_handler()  # its backtrace takes seconds
    test_class = resolve_name(target)
    for check, dtype in (pair.split(":") for pair in pairs):
        if where == "cpu":
            _is_wrong_on_cpu(test_class, check, dtype, defect)
        else:
            ledger = Ledger(current(), kernels_of(test_class, check), dtype, Evidence(), "")
            try:
                _examine(test_class, ledger, check, dtype, defect)
            except (AssertionError, unittest.SkipTest):
                continue
