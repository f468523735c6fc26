"""One test's dealings with the device: what it judges, what it has shown, and how it ends."""

from __future__ import annotations

import unittest
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NoReturn

from op_test_base.backend import Device, internals
from op_test_base.core.attempt import Step
from op_test_base.core.call import Expectation
from op_test_base.core.errors import Unsupported, did_you_mean
from op_test_base.core.evidence import Evidence
from op_test_base.core.findings import Finding, Probe, wrong_helpers
from op_test_base.core.problem import TOO_LOOSE, Mismatch, Problem, call_hash, fingerprint, with_output
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Kind, Mode, Status
from op_test_base.engine.dispatches import Dispatches
from op_test_base.engine.executor import Execution, Executor
from op_test_base.formats import device_file
from op_test_base.oracle.judge import Failure
from op_test_base.probes import basics as probes
from op_test_base.supervisor import progress

__unittest = __tracebackhide__ = True

_ONLY_WITH_VIEWS = "index_elementwise_"  # otherwise square brackets become gather_nd and index_put


class Stop(Exception):
    """The test cannot go on. Its evidence says why."""


class Session:
    """`name` is the test's class and method. `forward` are the kernels that a gradient test runs first."""

    def __init__(
        self, device: Device, subject: Subject, evidence: Evidence, name: str, forward: Sequence[str] = ()
    ) -> None:
        self.device, self.evidence, self.name, self.subject = device, evidence, name, subject
        self.tested, self.dtype, self.forward = list(subject.kernels), subject.dtype, list(forward)
        self.dispatches = Dispatches(device, evidence)
        self._has_loose_call = self._has_telling_call = False
        evidence.kernels = list(dict.fromkeys([*evidence.kernels, *subject.kernels]))
        evidence.callbacks = list(subject.callbacks)
        evidence.dtype = evidence.dtype or subject.dtype

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys([*self.tested, *self.forward, *self.subject.needs]))

    @cached_property
    def executor(self) -> Executor:
        return Executor(self.device, self.tested)

    def expect(self, kernels: Sequence[str], dtype: str | None, forward: Sequence[str] = ()) -> None:
        """The kernels that are likely to be tested, where only the trace can tell."""
        self.tested, self.dtype, self.forward = list(kernels), dtype, list(forward)

    def next_index(self) -> int:
        self.evidence.samples += 1
        return self.evidence.samples - 1

    def require_kernels(self, checks_names: bool = True) -> None:
        """Raises Unsupported if the device lacks one, or Stop if that is wrong."""
        absent = [
            kernel
            for kernel in (*self.tested, *self.subject.needs)
            if not self.device.has(kernel, self.dtype)
        ]
        for kernel in absent if checks_names else ():
            if kernel not in internals.registry.kernel_names() and not self.device.has(kernel):
                hint = did_you_mean(
                    kernel, {*internals.registry.kernel_names(), *self.device.custom_operators()}
                )
                self.refuse(f"`{kernel}` is no kernel of Paddle's, and no custom operator{hint}")
        if absent:
            dtype = f" for {self.dtype}" if self.dtype else ""
            self.lack(absent, f"{self.device.name} has no kernel {', '.join(absent)}{dtype}")
        if spoiled := self.executor.spoiled(Probe.COPIES):
            raise unittest.SkipTest(spoiled.loss)
        if any(kernel.startswith(_ONLY_WITH_VIEWS) for kernel in self.tested) and (
            spoiled := self.executor.spoiled(Probe.VIEWS, Probe.CONTIGUOUS, dtypes=[self.dtype or ""])
        ):
            raise unittest.SkipTest(f"Paddle picks this kernel only while it makes views: {spoiled.cause}")

    def wrong_helper(self, kernels: Iterable[str]) -> Finding | None:
        """A kernel among these that a probe has reported already, unless it is the one under test."""
        wrong = wrong_helpers(probes.findings(self.device))
        return next((wrong[name] for name in kernels if name in wrong and name not in self.tested), None)

    def lack(self, names: Sequence[str], reason: str) -> NoReturn:
        given = self.device.kernels_from_paddle
        self.evidence.missing = [name for name in names if self.dtype not in given.get(name, ())]
        promised = [
            name for name in names if name in self.tested and device_file.current().promises(name, self.dtype)
        ]
        if not promised:
            raise Unsupported(reason)
        message = f"the device file promises {', '.join(promised)}, but {reason}"
        name = fingerprint(promised, call_hash(self.name, ""), Kind.MISSING)
        self.evidence.add(Problem(Status.FAIL, blamed=promised, fingerprint=name, message=message))
        raise Stop

    def refuse(self, reason: str) -> NoReturn:
        """The test is at fault."""
        name = fingerprint(self.tested, call_hash(self.name, ""), Kind.ERROR)
        self.evidence.problems.append(
            Problem(Status.FAIL, fingerprint=name, message=f"This test proves nothing: {reason}")
        )
        raise Stop

    def record(self, mode: Mode, run: Execution, counts: bool = True) -> None:
        """Note where the run's kernels ran. Only the trace can say which ones a legacy operator chose."""
        attempt = progress.attempt()
        attempt.is_tainted |= bool(
            attempt.harmful and set(attempt.harmful) & set(self.device.own_kernels(run.launches))
        )
        if attempt.isolating:
            return
        own = [launch for launch in run.launches if launch.op in run.trace.operators]
        if own:
            self.tested, self.dtype = list(dict.fromkeys(launch.kernel for launch in own)), own[-1].dtype
            self.evidence.kernels = list(dict.fromkeys([*self.evidence.kernels, *self.tested]))
            self.evidence.dtype = self.evidence.dtype or self.dtype
            self.require_kernels(checks_names=False)
        elif run.trace.operators and not run.error:
            self.lack(
                self.tested,
                f"Paddle runs {', '.join(sorted(run.trace.operators))} without a kernel of the device",
            )
        try:
            self.dispatches.record(mode, run.launches, self.kernels_to_see, self.dtype, counts)
        except Unsupported as error:
            self.lack(self.tested, str(error).removeprefix(Unsupported.PREFIX))

    @property
    def kernels_to_see(self) -> list[str]:
        return [*self.tested, *self.subject.needs]

    def credit(
        self, compared: int, errors: Iterable[tuple[float, float]], results: Sequence[Expectation] = ()
    ) -> None:
        """A call has passed."""
        self.evidence.count(Status.PASS)
        self.evidence.compared += compared
        for units, allowed in errors:
            self.evidence.note_units(units, allowed)
        self._has_telling_call = self._has_telling_call or any(each.tells_gross_errors() for each in results)

    def discount(self) -> None:
        """A call has passed, and so would a grossly wrong result."""
        self._has_loose_call = True
        self.evidence.omit(Status.TOO_LOOSE, TOO_LOOSE)

    def excuse(self, reason: str, call: str) -> None:
        """A call has gone wrong just as it does on Paddle's CPU."""
        self.evidence.excuse(reason, self.tested, self.dtype, call)

    def problem(self, step: Step, wrong: Failure, kernels: Sequence[str], output: str = "") -> Problem:
        own = self.forward if wrong.is_forward and self.forward else step.kernels
        problem = Problem(
            wrong.kind.status,
            step.sample,
            step.traits,
            str(step.variant or ""),
            fingerprint=fingerprint(own, step.hash, wrong.kind, step.variant),
            message=with_output(wrong.text, output),
            call=step.call,
            run=step.variant,
            elements=step.elements,
            origin=step.origin,
            dtype=step.dtype,
        )
        problem.accuse([] if wrong.kind is Kind.ERROR else kernels)
        if wrong.tensor:
            problem.mismatch = Mismatch(step.sample, problem.variant, wrong.tensor, **wrong.details)
        if wrong.units:
            self.evidence.note_units(*wrong.units)
        return problem

    def conclude(self) -> None:
        """Return only if the test has problems, or has earned a pass."""
        doubt = self.dispatches.doubt(self.kernels_to_see, self.dtype)
        if self.conclude_check(bool(doubt)):
            return
        if not self.evidence.compared:
            self.refuse(
                "nothing was compared on the device. A reference must return, a sample must have "
                "elements, and a test written by hand must assert."
            )
        if doubt:
            self.refuse(f"{doubt}.")

    def conclude_check(self, has_gaps: bool = False) -> bool:
        """Raise if calls were left unjudged that a pass would need. Returns whether all is said."""
        evidence = self.evidence
        if evidence.problems or progress.attempt().isolating:
            return True
        if self._has_loose_call and not self._has_telling_call:
            self.refuse(f"no call was judged, since {TOO_LOOSE}.")
        is_decisive = has_gaps or not evidence.compared
        for omission in evidence.omitted:
            if omission.status is Status.UNSUPPORTED and is_decisive:
                self.lack(self.tested, omission.reason)
            if is_decisive or omission.status in (Status.SKIPPED, Status.EXCUSED):
                counts = f"{evidence.calls[omission.status]} of {sum(evidence.calls.values())}"
                raise unittest.SkipTest(f"{counts} calls were {omission.status}: {omission.reason}")
        return False
