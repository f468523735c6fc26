"""The tests of samples that Paddle itself gets wrong. A device may fail them only just as the CPU does."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection

from op_test_base.backend import Device, card, current
from op_test_base.core import settings
from op_test_base.core.attempt import Attempt
from op_test_base.core.call import Call, Observation
from op_test_base.core.errors import Reported
from op_test_base.core.outcome import Ending, Outcome
from op_test_base.core.problem import Problem
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Status
from op_test_base.engine import endings
from op_test_base.engine.conclusion import Unproven
from op_test_base.engine.context import Context
from op_test_base.sources.checker import Checker
from op_test_base.sources.declared import defects
from op_test_base.sources.declared.defects import Defect
from op_test_base.sources.declared.description import Check, Declared, kernels_of
from op_test_base.sources.declared.expected_failures import listed_defects
from op_test_base.sources.declared.fatal_samples import FatalSamples, Samples
from op_test_base.sources.declared.source import DeclaredSource
from op_test_base.supervisor import server
from op_test_base.supervisor.address import ClassAddress
from op_test_base.supervisor.process import Died
from op_test_base.supervisor.watchdog import Watchdog

import paddle

__unittest = __tracebackhide__ = True


class DefectSource(DeclaredSource):
    def __init__(self, test: Declared, check: Check, dtype: str, defect: Defect, fatal: FatalSamples) -> None:
        super().__init__(test, check, dtype, defect.name)
        self._defect, self._fatal = defect, fatal
        self._survivable: list[Call | Outcome] = []
        self.runs_on_cpu &= not defect.crashes
        self._listed, self.expected_failure = listed_defects(self.plan), self._expected_failure

    def calls(self, context: Context) -> Iterable[Call | Outcome]:
        return self._survivable if self._defect.crashes else self.plan.calls()

    def try_aside(self, context: Context) -> None:
        samples = Samples(
            ClassAddress.of(self._class), context.name, self._check, self._dtype, self._defect.name
        )
        with self.environment():
            self._survivable = list(
                self._fatal.survivable(self.plan.calls(), samples, context, self._defect.explanation)
            )

    def _expected_failure(
        self, context: Context, call: Call, variant: Variant, ending: Exception | Observation
    ) -> str | None:
        """A device that has survived did not do what a CPU does which dies."""
        may_kill = self._defect.crashes and not context.device.is_cpu
        if may_kill and self._fatal.kills_the_cpu(call, variant):
            return None
        return self._listed(context, call, variant, ending)


def run_defect(test: Declared, defect: Defect, pairs: Sequence[tuple[Check, str]]) -> None:
    device, result = current(), test._tally.result
    offered = [pair for pair in pairs if _offers(device, type(test), *pair)]
    with test._reporting(), contextlib.closing(FatalSamples(test._watchdog)) as fatal:
        if not offered:
            checker = test._checker(getattr(test, test._testMethodName).subject)
            kernels = checker.context.subject.kernels
            reason = f"{device.name} has no kernel {', '.join(kernels)} in these dtypes"
            checker.add(
                endings.unsupported(checker.context, [k for k in kernels if not device.has(k)], reason)
            )
        sources = [DefectSource(test, check, dtype, defect, fatal) for check, dtype in offered]
        for source in sources if defect.crashes else ():  # all first, since the card may take one process
            source.try_aside(test._context(source.subject))
        fatal.close()
        card.take_back(test._watchdog)
        for source in sources:
            source.judge(checker := source.open(test))
        result.dtype = None
        if not result.calls and any(source.plan.has_refused for source in sources):
            test.skipTest(f"Paddle {paddle.__version__} refuses tensors without elements, on any device")
        if not (result.calls or result.samples):
            checker.add(
                endings.faulty_test(checker.context, f"no sample has a label among {defect.samples}.")
            )
        # Many of these samples have no elements, and the class's other tests compare enough.
        checker.conclude(Unproven.GOES_ON)


def _offers(device: Device, test_class: type[Declared], check: Check, dtype: str) -> bool:
    return all(device.has(kernel, dtype) for kernel in kernels_of(test_class, check))


def skip_if_paddle_is_wrong(test: Declared, check: str, checker: Checker) -> None:
    listed, context = (
        [entry for entry in defects.of_class(type(test)) if check in entry.checks],
        checker.context,
    )
    if listed and not context.attempt.ignores_defects:
        ours = _failure_aside(test, {})
        if ours and (context.device.is_cpu or ours == _failure_aside(test, {settings.DEVICE: "cpu"})):
            reason = listed[0].explanation
            checker.add(
                Outcome(Status.EXCUSED, reason, call=context.name, ending=Ending(Status.SKIPPED, reason))
            )
        card.take_back(test._watchdog)


def _failure_aside(test: Declared, variables: dict[str, str]) -> tuple[object, ...]:
    """How a test goes wrong in a process of its own; empty if it does not."""
    entry = f"{__name__}:_serve"
    process = (
        server.shared().launch(entry, variables) if variables else card.launch(entry, {}, test._watchdog)
    )
    try:
        method = test._testMethodName.rpartition("_")[0]
        process.send((ClassAddress.of(type(test)), method, test._watchdog.attempt.findings))
        return process.receive()
    except Died as died:
        # Not SIGKILL: that is the operating system short of memory.
        return () if died.death.signal == "SIGKILL" else (died.death.signal, died.death.kind)
    finally:
        process.close()


def _serve(channel: Connection) -> None:
    address, method, findings = channel.recv()
    test_class = address.load()
    # The dtype in its name may differ from device to device.
    test = test_class(
        next(name for name in dir(test_class) if name.startswith(f"{method}_") and getattr(test_class, name))
    )
    test._supervise(Watchdog(Attempt(findings, singly=True, ignores_defects=True)))
    with contextlib.suppress(unittest.SkipTest, Reported):
        test.debug()
    channel.send(next(map(_symptom, test._tally.result.problems), ()))


def _symptom(problem: Problem) -> tuple[object, ...]:
    """The values differ with the dtype, so they are compared as a ratio to the right ones."""
    if not (mismatch := problem.mismatch) or not mismatch.worst:
        return problem.kind, problem.message.partition("\n")[0]
    got, expected = (complex(mismatch.worst[0][key]).real for key in ("got", "expected"))
    return problem.kind, mismatch.tensor, f"{got / (expected or 1):.2g}"
