"""Samples that may kill the process are tried in another one first, on the device and on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from op_test_base.backend import card, current
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.core.attempt import Attempt, Step
from op_test_base.core.call import Call, Form
from op_test_base.core.launches import launches_in
from op_test_base.core.outcome import Outcome
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode, Status
from op_test_base.engine import same_as_cpu
from op_test_base.engine.context import Context
from op_test_base.engine.judging import judge_call
from op_test_base.probes.health import health_of
from op_test_base.sources.declared.description import Check, subject_of
from op_test_base.sources.declared.plan import Plan
from op_test_base.supervisor import server
from op_test_base.supervisor.address import ClassAddress
from op_test_base.supervisor.process import Death, Died, Process
from op_test_base.supervisor.watchdog import Watchdog


@dataclass(frozen=True)
class Samples:
    """Those of one defect, in one check and dtype."""

    address: ClassAddress
    test: str
    check: Check
    dtype: str
    defect: str


class FatalSamples:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._attempt = watchdog, watchdog.attempt
        self._process: Process | None = None
        self._is_on_cpu = False  # that process has not taken the card
        self._places: dict[tuple[int, Form], tuple[Samples, int, Call]] = {}

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = None

    def survivable(
        self, calls: Iterable[Call], samples: Samples, context: Context, reason: str
    ) -> Iterator[Call | Outcome]:
        """Each call in the modes that it survives, after the outcome of its other modes."""
        for position, call in enumerate(calls):
            self._places[id(call.sample), call.form] = samples, position, call
            deaths = {mode: self._death(call, Variant(mode), on_cpu=False) for mode in call.modes}
            if any(deaths.values()) and not self._attempt.isolating:
                unexpected = (self._unexpected(call, death, context) for death in deaths.values() if death)
                yield next(filter(None, unexpected), Outcome(Status.EXCUSED, reason, call=call.description))
            if modes := tuple(mode for mode, death in deaths.items() if not death):
                yield replace(call, modes=modes)

    def kills_the_cpu(self, call: Call, variant: Variant) -> bool:
        return self._death(call, variant, on_cpu=True) is not None

    def _unexpected(self, call: Call, death: Death, context: Context) -> Outcome | None:
        device, subject = context.device, context.subject
        step = death.note.step or Step(subject.all_kernels, subject.dtype, call.description, "0" * 8)
        kernels, text = [], f"the process {death.how} while Paddle's CPU computed the reference"
        if step.variant:
            theirs = death if device.is_cpu else self._death(call, step.variant, on_cpu=True)
            if theirs and _symptom(theirs) == _symptom(death):
                return None
            kernels = device.own_kernels(launches_in(death.trace, Mode), subject.kernels)[-1:] or [
                *subject.kernels
            ]
            text = f"the process {death.how}; on the CPU it {theirs.how if theirs else 'survives'}"
        return Outcome.of_problem(replace(step, call=None).problem(death.kind, text, kernels, death.output))

    def _death(self, call: Call, variant: Variant, on_cpu: bool) -> Death | None:
        samples, position, _ = self._places[id(call.sample), call.form]
        if self._is_on_cpu and not on_cpu:
            self.close()
        if not self._process:
            entry, self._is_on_cpu = f"{__name__}:_serve", on_cpu
            self._process = (
                server.shared().launch(entry) if on_cpu else card.launch(entry, {}, self._watchdog)
            )
        try:
            self._process.send((self._attempt, samples, position, variant, on_cpu))
            return self._process.receive()
        except Died as died:
            self._process = None
            return died.death


def _symptom(death: Death) -> tuple[object, ...]:
    """How it died, and in which kernel."""
    launches = [launch.kernel for launch in launches_in(death.trace, Mode) if not launch.is_plumbing]
    return death.signal, death.hung is None, launches[-1:]


def _serve(channel: Connection) -> None:
    plans: dict[tuple[Check, str], list[Call]] = {}
    with contextlib.suppress(EOFError):
        while True:
            attempt, samples, position, variant, on_cpu = channel.recv()
            test_class, check, dtype = samples.address.load(), samples.check, samples.dtype
            health_of(current()).adopt(attempt.findings)
            watchdog = Watchdog(Attempt(singly=True, timeout=attempt.timeout))
            context = Context(current(), subject_of(test_class, check, dtype), samples.test, watchdog, False)
            with dygraph_on(context.device):
                if (check, dtype) not in plans:
                    plans[check, dtype] = list(Plan(test_class, check, dtype, samples.defect).calls())
                call = replace(plans[check, dtype][position], modes=(variant.mode,))
                if on_cpu:
                    list(same_as_cpu.runs_on_cpu(call, variant, context.subject.all_kernels))
                else:
                    judge_call(call, context)
            channel.send(None)
