"""The test that runs the model itself on the device, call by call."""

from __future__ import annotations

import contextlib

from op_test_base.backend import internals
from op_test_base.backend.modes.guards import STRIDE_KERNELS, dygraph_on, flags
from op_test_base.backend.trace import RunningTrace
from op_test_base.capture import running
from op_test_base.core.errors import explain
from op_test_base.core.findings import Probe
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import Problem, call_hash
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Kind, Mode, ReferenceKind
from op_test_base.engine.conclusion import Unproven
from op_test_base.formats import schema
from op_test_base.formats.model import Job
from op_test_base.model.live import LiveCheck
from op_test_base.sources.checker import Checker
from op_test_base.sources.device_test_case import DeviceTestCase

__unittest = __tracebackhide__ = True


def run(test: DeviceTestCase, job: Job) -> None:
    with test._reporting():
        checker, result = test._checker(Subject()), test._tally.result
        checker.require_kernels()
        result.reference, result.modes = ReferenceKind.PADDLE_CPU, [Mode.DYGRAPH.value]
        mirror = str(job.kept(on_cpu=False).mirror.resolve())
        if fatal := checker.context.attempt.fatal:
            checker.add(Outcome.of_problem(fatal[0]))
        elif (error := _run(checker, job)) and not result.problems:
            name, text = (
                call_hash(checker.context.name, type(error).__name__),
                f"the model raised {explain(error)}".replace(mirror, ""),
            )
            checker.add(Outcome.of_problem(Problem.of_test(Kind.ERROR, [], name, text)))
        limit = result.omitted[0].reason if result.omitted else None
        checker.conclude(Unproven.IS_SKIPPED, limit, "none of its calls launched a kernel of the device")


def _run(checker: Checker, job: Job) -> BaseException | None:
    context = checker.context
    with contextlib.ExitStack() as stack:
        uses_pir = internals.state.uses_pir()
        stack.enter_context(dygraph_on(context.device))
        internals.state.use_pir(uses_pir)  # the script's programs are of the kind that they were on the CPU
        # Paddle has no fallback for the kernel that gathers a view. Without it, a plugin runs with views off.
        if context.executor.spoiled(Probe.VIEWS, Probe.CONTIGUOUS, dtypes=["float32"]):
            stack.enter_context(flags(**{STRIDE_KERNELS: False}))
        points = None if context.attempt.isolating else stack.enter_context(job.points.open("w"))
        outline = points and stack.enter_context(job.outline(on_cpu=False).open("w"))
        live = LiveCheck(checker, job, stack.enter_context(RunningTrace()), points)
        error = running.run(job, live, job.kept(on_cpu=False) if points else None)
        if outline and live.outliner:
            outline.write(schema.dumps(live.outliner.finished(bool(error), live.has_own_draws)))
        return error
