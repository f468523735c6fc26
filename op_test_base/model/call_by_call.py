"""The test that runs the model itself on the device, call by call."""

from __future__ import annotations

import contextlib
import unittest

from op_test_base.backend.modes.guards import STRIDE_KERNELS, dygraph_on, flags
from op_test_base.capture import running
from op_test_base.core.errors import explain
from op_test_base.core.findings import Probe
from op_test_base.core.problem import Problem, call_hash, fingerprint
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Kind, Mode, ReferenceKind, Status
from op_test_base.engine.session import Session
from op_test_base.formats.model import Job
from op_test_base.model.live import LiveCheck
from op_test_base.sources.device_test_case import DeviceTestCase
from op_test_base.supervisor import progress

__unittest = __tracebackhide__ = True


def run_call_by_call(test: DeviceTestCase, subject: Subject, job: Job) -> None:
    attempt, evidence = progress.attempt(), test.evidence
    attempt.is_tainted = True  # a script leaves the process in any state
    with test._reporting():
        session = test._open(subject)
        session.require_kernels()
        evidence.reference, evidence.modes = ReferenceKind.PADDLE_CPU, [Mode.DYGRAPH.value]
        if attempt.fatal:
            evidence.add(attempt.fatal[0])
        elif (error := _run(session, job)) and not evidence.problems:
            name = fingerprint([], call_hash(session.name, type(error).__name__), Kind.ERROR)
            evidence.add(Problem(Status.FAIL, fingerprint=name, message=f"the model raised {explain(error)}"))
        if evidence.omitted and not evidence.problems:
            raise unittest.SkipTest(evidence.omitted[0].reason)
        if not (evidence.problems or evidence.compared):
            raise unittest.SkipTest("none of its calls launched a kernel of the device")


def _run(session: Session, job: Job) -> BaseException | None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(dygraph_on(session.device))
        # Paddle has no fallback for the kernel that gathers a view. Without it, a plugin runs with views off.
        if session.executor.spoiled(Probe.VIEWS, Probe.CONTIGUOUS, dtypes=["float32"]):
            stack.enter_context(flags(**{STRIDE_KERNELS: False}))
        points = None if progress.attempt().isolating else stack.enter_context(job.points.open("w"))
        live = stack.enter_context(contextlib.closing(LiveCheck(session, job, points)))
        error = running.run(job, live)
        return None if live.was_stopped else error
