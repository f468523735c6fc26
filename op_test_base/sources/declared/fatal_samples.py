"""Samples that may kill the process are tried in another one first, on the device and on the CPU."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from op_test_base.backend import current
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.core.attempt import Attempt, Step
from op_test_base.core.call import Call, Form
from op_test_base.core.evidence import Evidence
from op_test_base.core.launches import launches_in
from op_test_base.core.subject import Subject
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode
from op_test_base.engine import same_as_cpu
from op_test_base.engine.examiner import Examiner
from op_test_base.engine.session import Session, Stop
from op_test_base.formats import schema
from op_test_base.oracle.judge import Failure
from op_test_base.sources.declared.description import Check, forward_kernels, kernels_of
from op_test_base.sources.declared.plan import Plan
from op_test_base.supervisor import progress, server
from op_test_base.supervisor.address import ClassAddress
from op_test_base.supervisor.process import Death, Died, Process


@dataclass(frozen=True)
class Samples:
    """Those of one defect, in one check and dtype."""

    address: ClassAddress
    test: str
    check: Check
    dtype: str
    defect: str


class FatalSamples:
    def __init__(self) -> None:
        self._process: Process | None = None
        self._places: dict[tuple[int, Form], tuple[Samples, int, Call]] = {}

    def close(self) -> None:
        if self._process:
            self._process.close()

    def survivable(
        self, calls: Iterable[Call], samples: Samples, session: Session, reason: str
    ) -> Iterator[Call]:
        """Each call in the modes that it survives. Its other modes are settled here."""
        for position, call in enumerate(calls):
            self._places[id(call.sample), call.form] = samples, position, call
            deaths = {mode: self._death(call, Variant(mode), on_cpu=False) for mode in call.modes}
            if any(deaths.values()) and not progress.attempt().isolating:
                self._settle(call, filter(None, deaths.values()), session, reason)
            if modes := tuple(mode for mode, death in deaths.items() if not death):
                yield replace(call, modes=modes)

    def kills_the_cpu(self, call: Call, variant: Variant) -> bool:
        return self._death(call, variant, on_cpu=True) is not None

    def _settle(self, call: Call, deaths: Iterable[Death], session: Session, reason: str) -> None:
        for death in deaths:
            step = _step_of(death) or Step(session.kernels, session.dtype, call.description, "0" * 8)
            kernels, text = [], f"the process {death.how} while Paddle's CPU computed the reference"
            if step.variant:
                theirs = death if session.device.is_cpu else self._death(call, step.variant, on_cpu=True)
                if theirs and _symptom(theirs) == _symptom(death):
                    continue
                launched = session.device.own_kernels(launches_in(death.trace, Mode), session.tested)
                kernels = launched[-1:] or session.tested
                text = f"the process {death.how}; on the CPU it {theirs.how if theirs else 'survives'}"
            wrong = Failure(Kind.CRASH if death.hung is None else Kind.TIMEOUT, text)
            return session.evidence.add(
                session.problem(replace(step, call=None), wrong, kernels, death.output)
            )
        session.excuse(reason, call.description)

    def _death(self, call: Call, variant: Variant, on_cpu: bool) -> Death | None:
        samples, position, _ = self._places[id(call.sample), call.form]
        self._process = self._process or server.shared().launch(f"{__name__}:_serve", {})
        try:
            self._process.send((progress.attempt().findings, samples, position, variant, on_cpu))
            return self._process.receive()
        except Died as died:
            self._process = None
            return died.death


def _step_of(death: Death) -> Step | None:
    return schema.load(Step, death.note["step"]) if death.note and "step" in death.note else None


def _symptom(death: Death) -> tuple[object, ...]:
    """How it died, and in which kernel."""
    launches = [launch.kernel for launch in launches_in(death.trace, Mode) if not launch.is_plumbing]
    return death.signal, death.hung is None, launches[-1:]


def _serve(channel: Connection) -> None:
    plans: dict[tuple[Check, str], list[Call]] = {}
    with contextlib.suppress(EOFError):
        while True:
            findings, samples, position, variant, on_cpu = channel.recv()
            test_class, check, dtype = samples.address.load(), samples.check, samples.dtype
            subject, forward = (
                Subject(kernels_of(test_class, check), dtype),
                forward_kernels(test_class, check),
            )
            session = Session(current(), subject, Evidence(), samples.test, forward)
            with progress.attempting(Attempt(findings, singly=True)), dygraph_on(session.device):
                if (check, dtype) not in plans:
                    plans[check, dtype] = list(Plan(test_class, check, dtype, samples.defect).calls())
                call = replace(plans[check, dtype][position], modes=(variant.mode,))
                if on_cpu:
                    list(same_as_cpu.runs_on_cpu(call, variant, session.kernels))
                else:
                    with contextlib.suppress(unittest.SkipTest, Stop):
                        Examiner(session, asks_cpu=False).examine([call])
            channel.send(None)
