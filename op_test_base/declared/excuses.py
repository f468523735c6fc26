"""Run the samples that Paddle itself gets wrong. They excuse a device only if the CPU is wrong now."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from op_test_base.declared import defects
from op_test_base.declared.bodies import examine, open_session
from op_test_base.declared.description import Check, Declared, forward_kernels, kernels_of
from op_test_base.device import Device, cpu, current
from op_test_base.engine import progress
from op_test_base.engine.session import Session, Stop
from op_test_base.records import settings
from op_test_base.records.attempt import Attempt
from op_test_base.records.errors import Reported
from op_test_base.records.evidence import Evidence, Subject
from op_test_base.records.problem import Problem, call_hash, fingerprint, with_output
from op_test_base.records.vocabulary import Kind, Status
from op_test_base.supervisor import server
from op_test_base.supervisor.address import ClassAddress
from op_test_base.supervisor.process import Death, Died

import paddle

__unittest = __tracebackhide__ = True

Pairs = Sequence[tuple[Check, str]]
_asked_aside: list[bool] = []  # this process only finds out whether a test goes wrong


def run_defect(test: Declared, defect: defects.Defect, pairs: Pairs) -> None:
    device, test_class = current(), type(test)
    offered = [pair for pair in pairs if _offers(device, test_class, *pair)]
    with test._reporting():
        if not offered:
            whole = test._open(
                Subject(tuple(dict.fromkeys(k for check, _ in pairs for k in kernels_of(test_class, check))))
            )
            whole.lack(
                [k for k in whole.tested if not device.has(k)],
                f"{device.name} has no kernel {', '.join(whole.tested)} in these dtypes",
            )
        if defect.crashes and (death := _aside("samples", test_class, defect, offered, False)):
            if device.is_cpu or _aside("samples", test_class, defect, offered, True):
                test.skipTest(_excuse(defect))
            return _add_crash(test, defect, offered, death)
        is_excused, has_refused, sessions = False, False, []
        for check, dtype in offered:
            sessions.append(open_session(test, Subject(kernels_of(test_class, check), dtype), check))
            before = len(test.evidence.problems)
            has_refused |= examine(test_class, sessions[-1], check, dtype, defect).has_refused
            if len(test.evidence.problems) > before and (
                device.is_cpu or defect.is_certain or _is_wrong_on_cpu(test_class, check, dtype, defect)
            ):
                is_excused = True
                del test.evidence.problems[before:]
        test.evidence.dtype = None
        if is_excused and not test.evidence.problems:
            test.evidence = Evidence(test.evidence.kernels)
            test.skipTest(_excuse(defect))
        if not test.evidence.samples and has_refused:
            test.skipTest(f"Paddle {paddle.__version__} refuses tensors without elements, on any device")
        if not test.evidence.samples:
            sessions[0].refuse(f"no sample has a label among {list(defect.samples)}.")
        # Many of these samples have no elements, and the class's other tests compare enough.
        sessions[-1].conclude_check()


def skip_if_paddle_is_wrong(test: Declared, check: str) -> None:
    listed = [entry for entry in defects.of_class(type(test)) if check in entry.checks]
    if listed and not _asked_aside:
        method = test._testMethodName.rpartition("_")[0]
        if all(_aside("test", type(test), method, on_cpu=on_cpu) for on_cpu in {current().is_cpu, True}):
            test.skipTest(_excuse(listed[0]))


def _excuse(defect: defects.Defect) -> str:
    return f"Paddle {paddle.__version__} itself is wrong here: {defect.reason}"


def _offers(device: Device, test_class: type[Declared], check: Check, dtype: str) -> bool:
    return all(device.has(kernel, dtype) for kernel in kernels_of(test_class, check))


def _add_crash(test: Declared, defect: defects.Defect, pairs: Pairs, death: Death) -> None:
    kernels = list(dict.fromkeys(kernel for check, _ in pairs for kernel in kernels_of(type(test), check)))
    step = (death.note or {}).get("step", {})
    text = f"the samples of the defect {defect.name} kill the process, but not on the CPU: it {death.how}"
    problem = Problem(
        Status.CRASH,
        step.get("sample", defect.name),
        step.get("traits", []),
        message=with_output(text, death.output),
    )
    problem.fingerprint = fingerprint(kernels, call_hash(test._testMethodName, ""), Kind.CRASH)
    problem.accuse(step.get("kernels", kernels))
    test.evidence.kernels = kernels
    test.evidence.add(problem)


def _fails(
    device: Device, test_class: type[Declared], check: Check, dtype: str, defect: defects.Defect
) -> bool:
    session = Session(
        device,
        Subject(kernels_of(test_class, check), dtype),
        Evidence(),
        "",
        forward_kernels(test_class, check),
    )
    with contextlib.suppress(unittest.SkipTest, Stop):
        examine(test_class, session, check, dtype, defect)
    return bool(session.evidence.problems)


def _is_wrong_on_cpu(test_class: type[Declared], check: Check, dtype: str, defect: defects.Defect) -> bool:
    """In this dtype or, since a device may compute it in a wider one, in that."""
    wider = ("float32",) if "float" in dtype else ("int32", "int64", "float64")
    with progress.unsupervised():
        return any(
            _offers(cpu(), test_class, check, each) and _fails(cpu(), test_class, check, each, defect)
            for each in dict.fromkeys((dtype, *wider))
        )


def _aside(task: str, test_class: type, *arguments: Any, on_cpu: bool = False) -> Death | None:
    """Try something in a process of its own. Returns how that ended, if it went wrong."""
    process = server.shared().launch(f"{__name__}:_serve", {settings.DEVICE: "cpu"} if on_cpu else {})
    try:
        process.send((task, ClassAddress.of(test_class), progress.attempt(), *arguments))
        return Death() if process.receive() else None
    except Died as died:
        # Not SIGKILL: that is the operating system short of memory.
        return None if died.death.signal == "SIGKILL" else died.death
    finally:
        process.close()


def _serve(channel: Connection) -> None:
    task, address, attempt, *arguments = channel.recv()
    _asked_aside.append(True)
    with progress.attempting(Attempt(attempt.findings, cut_offs=attempt.cut_offs, singly=True)):
        channel.send((_try_samples if task == "samples" else _try_test)(address.load(), *arguments))


def _try_samples(test_class: type[Declared], defect: defects.Defect, pairs: Pairs, on_cpu: bool) -> bool:
    """All that counts is whether the process survives."""
    for check, dtype in pairs:
        if on_cpu:
            _is_wrong_on_cpu(test_class, check, dtype, defect)
        else:
            _fails(current(), test_class, check, dtype, defect)
    return False


def _try_test(test_class: type[Declared], method: str) -> bool:
    """The dtype in its name may differ from device to device."""
    test = test_class(
        next(name for name in dir(test_class) if name.startswith(f"{method}_") and getattr(test_class, name))
    )
    with contextlib.suppress(unittest.SkipTest, Reported):
        test.debug()
    return bool(test.evidence.problems)
