"""Run the samples that Paddle itself gets wrong. They excuse a device only if it does what the CPU does."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Sequence
from multiprocessing.connection import Connection

from op_test_base.backend import Device, current
from op_test_base.core import settings
from op_test_base.core.attempt import Attempt
from op_test_base.core.errors import Reported
from op_test_base.core.problem import Problem
from op_test_base.core.subject import Subject
from op_test_base.engine.examiner import Examiner
from op_test_base.engine.session import Session
from op_test_base.sources.declared import defects, same_defect
from op_test_base.sources.declared.bodies import examine, open_session, runs_on_cpu
from op_test_base.sources.declared.description import Check, Declared, kernels_of
from op_test_base.sources.declared.fatal_samples import FatalSamples, Samples
from op_test_base.sources.declared.plan import Plan
from op_test_base.supervisor import progress, server
from op_test_base.supervisor.address import ClassAddress
from op_test_base.supervisor.process import Died

import paddle

__unittest = __tracebackhide__ = True

_asked_aside: list[bool] = []  # this process only finds out how a test goes wrong


def run_defect(test: Declared, defect: defects.Defect, pairs: Sequence[tuple[Check, str]]) -> None:
    device, test_class = current(), type(test)
    offered = [pair for pair in pairs if _offers(device, test_class, *pair)]
    with test._reporting(), contextlib.closing(FatalSamples()) as fatal:
        if not offered:
            whole = test._open(
                Subject(tuple(dict.fromkeys(k for check, _ in pairs for k in kernels_of(test_class, check))))
            )
            whole.lack(
                [k for k in whole.tested if not device.has(k)],
                f"{device.name} has no kernel {', '.join(whole.tested)} in these dtypes",
            )
        has_refused = False
        for check, dtype in offered:
            session = open_session(test, Subject(kernels_of(test_class, check), dtype), check)
            plan = Plan(test_class, check, dtype, defect.name)
            calls = plan.calls()
            if defect.crashes:
                samples = Samples(ClassAddress.of(test_class), session.name, check, dtype, defect.name)
                calls = fatal.survivable(calls, samples, session, defect.excuse)
            excuse = same_defect.excuse(plan, session, fatal)
            examine(
                session,
                plan,
                Examiner(session, runs_on_cpu(test_class) and not defect.crashes, excuse),
                calls,
            )
            has_refused |= plan.has_refused
        test.evidence.dtype = None
        if not test.evidence.calls and has_refused:
            test.skipTest(f"Paddle {paddle.__version__} refuses tensors without elements, on any device")
        if not (test.evidence.calls or test.evidence.samples):
            session.refuse(f"no sample has a label among {list(defect.samples)}.")
        # Many of these samples have no elements, and the class's other tests compare enough.
        session.conclude_check()


def _offers(device: Device, test_class: type[Declared], check: Check, dtype: str) -> bool:
    return all(device.has(kernel, dtype) for kernel in kernels_of(test_class, check))


def skip_if_paddle_is_wrong(test: Declared, check: str, session: Session) -> None:
    listed = [entry for entry in defects.of_class(type(test)) if check in entry.checks]
    if listed and not _asked_aside:
        method = test._testMethodName.rpartition("_")[0]
        ours = _failure_aside(type(test), method, {})
        if ours and (
            session.device.is_cpu or ours == _failure_aside(type(test), method, {settings.DEVICE: "cpu"})
        ):
            session.excuse(listed[0].excuse, session.name)
            test.skipTest(listed[0].excuse)


def _failure_aside(test_class: type, method: str, variables: dict[str, str]) -> tuple[object, ...]:
    """How a test goes wrong in a process of its own; empty if it does not."""
    process = server.shared().launch(f"{__name__}:_serve", variables)
    try:
        process.send((ClassAddress.of(test_class), method, progress.attempt().findings))
        return process.receive()
    except Died as died:
        # Not SIGKILL: that is the operating system short of memory.
        return () if died.death.signal == "SIGKILL" else (died.death.signal, died.death.hung is None)
    finally:
        process.close()


def _serve(channel: Connection) -> None:
    address, method, findings = channel.recv()
    _asked_aside.append(True)
    test_class = address.load()
    # The dtype in its name may differ from device to device.
    test = test_class(
        next(name for name in dir(test_class) if name.startswith(f"{method}_") and getattr(test_class, name))
    )
    with (
        progress.attempting(Attempt(findings, singly=True)),
        contextlib.suppress(unittest.SkipTest, Reported),
    ):
        test.debug()
    channel.send(_symptom(test.evidence.problems[0]) if test.evidence.problems else ())


def _symptom(problem: Problem) -> tuple[object, ...]:
    """The values differ with the dtype, so they are compared as a ratio to the right ones."""
    if not (mismatch := problem.mismatch) or not mismatch.worst:
        return problem.kind, problem.message.partition("\n")[0]
    got, expected = (complex(mismatch.worst[0][key]).real for key in ("got", "expected"))
    return problem.kind, mismatch.tensor, f"{got / (expected or 1):.2g}"
