"""The engine for a test written by hand: the whole test is one call, and its own code says what is right."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from op_test_base.backend.errors import (
    NO_VIEW_WITH_GAPS,
    may_be_a_kernels,
    missing_callback,
    missing_kernel,
    needs_stride_kernels,
    undifferentiable,
)
from op_test_base.backend.modes.guards import dygraph_on, static_on, stride_kernels
from op_test_base.backend.trace import Trace
from op_test_base.core.attempt import Step
from op_test_base.core.call import Case, Expectation, Observation
from op_test_base.core.errors import Reported, explain
from op_test_base.core.findings import Probe
from op_test_base.core.problem import call_hash, fingerprint
from op_test_base.core.traits import traits_of
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode, Status, Trait
from op_test_base.engine import admission
from op_test_base.engine.executor import Execution
from op_test_base.engine.session import Session, Stop
from op_test_base.oracle.judge import Failure, compare
from op_test_base.sources.hand_written.assertions import AssertionWatch
from op_test_base.sources.hand_written.rounding import Allowances
from op_test_base.supervisor import progress

__unittest = __tracebackhide__ = True


class HandWritten:
    def __init__(self, session: Session) -> None:
        self.session, self._evidence = session, session.evidence
        self._sample, self._variant = session.name, Variant(Mode.DYGRAPH)
        self._traits: frozenset[Trait] = frozenset()
        self._traces: list[Trace] = []  # of the blocks that are open
        self._output = ""
        self._escaped: tuple[int, Sequence[str]] = (
            0,
            (),
        )  # the last error to leave a block, and its culprits
        self._compared, self._has_asserted = 0, False
        self._errors: list[tuple[float, float]] = []
        self._results: list[Expectation] = []
        self.rounding = Allowances(session.tested)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the test's body: whatever goes wrong in it becomes the test's problem."""
        self._watch = AssertionWatch(self._note_assertion)
        try:
            yield
        except (unittest.SkipTest, Stop, Reported):
            raise
        except AssertionError as error:
            self._fail(Failure(Kind.INVALID, explain(error)))
        except Exception as error:
            identity, blamed = self._escaped
            self._fail_on(error, blamed, on_device=identity == id(error))
        finally:
            self._watch.stop()
        if not self._evidence.problems and (self._compared or self._has_asserted):
            self.session.credit(self._compared or 1, self._errors, self._results)

    def admit(self, arrays: Sequence[np.ndarray]) -> None:
        """These are about to be given to the device."""
        self._traits |= traits_of(arrays)
        self.rounding.note_inputs(arrays)
        session = self.session
        if limit := admission.limit_on(self._traits, session.kernels, session.dtype):
            self._evidence.omit(Status.LIMITED, str(limit))
            raise unittest.SkipTest(f"limited: {limit}")
        if cut := admission.cut_off(self._traits, session.kernels, session.dtype):
            self._evidence.omit(
                Status.SKIPPED, str(cut), fingerprint(session.kernels, self._step().hash, Kind(cut.kind))
            )
            raise unittest.SkipTest(str(cut))

    @contextlib.contextmanager
    def on_device(self, mode: Mode, blamed: Sequence[str] = ()) -> Iterator[None]:
        session, self._variant = self.session, Variant(mode)
        self.admit([])
        guard = (dygraph_on if mode is Mode.DYGRAPH else static_on)(session.device)
        views, trace = stride_kernels(session.executor.makes_views([session.dtype or ""])), Trace()
        self._traces.append(trace)
        try:
            with self._taking(blamed), guard, views, trace, trace.dispatches(*Mode):
                yield
        except Exception as error:
            self._escaped = id(error), blamed
            raise
        finally:
            self._traces.remove(trace)
            self._output = trace.output()
            session.record(mode, Execution(launches=trace.launches()))
        session.next_index()

    def observe(self, case: Case, mode: Mode, description: str) -> Observation:
        session, self._sample, self._variant = self.session, description, Variant(mode)
        self._traits = frozenset()
        self.admit(case.inputs)
        if obstacle := session.executor.obstacle(case, self._variant):
            raise unittest.SkipTest(obstacle.loss)
        with self._taking():
            run = session.executor.run([(case, self._variant)])
        self._output = run.trace.output()
        session.record(mode, run)
        if run.error:
            self._fail_on(run.error)
        if run.seen[0].damaged:
            self._fail(Failure(Kind.OVERWROTE, f"overwrote {run.seen[0].damaged[0]}"))
        session.next_index()
        self.rounding.note_call(case, mode, run.seen[0])
        return run.seen[0]

    def compare(
        self, expected: Expectation, got: np.ndarray | None, name: str, blamed: Sequence[str] = ()
    ) -> None:
        try:
            self._errors.append(compare(expected, got, name))
        except Failure as wrong:
            self._fail(wrong, blamed)
        if expected.is_too_loose():
            return self.session.discount()
        self._compared += expected.compared
        if self._compared:
            self._watch.stop()
        if not self._results and expected.tells_gross_errors():
            self._results.append(expected)

    def _taking(self, blamed: Sequence[str] = ()) -> contextlib.AbstractContextManager[None]:
        return progress.taking(
            replace(self._step(), callbacks=list(blamed)), None if self.session.subject.seconds else 0.0
        )

    def _step(self) -> Step:
        session, traits = self.session, [trait.value for trait in Trait if trait in self._traits]
        return Step(
            [*session.subject.callbacks, *session.kernels],
            session.dtype,
            self._sample,
            call_hash(session.name, ""),
            traits,
            self._variant,
        )

    def _fail_on(self, error: Exception, blamed: Sequence[str] = (), on_device: bool = True) -> NoReturn:
        session = self.session
        if last := undifferentiable(error):
            raise unittest.SkipTest(f"this Paddle cannot differentiate {last}, on any device") from None
        if needs_stride_kernels(error):
            raise unittest.SkipTest(NO_VIEW_WITH_GAPS) from None
        if kernel := missing_kernel(error):
            session.lack(
                [kernel], f"the call needs a kernel {kernel} that neither the device nor the CPU has"
            )
        if callback := missing_callback(error):
            session.lack(blamed or [callback], f"the plugin's runtime has no {callback}")
        if on_device and may_be_a_kernels(error):
            self._fail(Failure.raised(error), blamed)
        self._fail(Failure(Kind.ERROR, explain(error)))

    def _fail(self, wrong: Failure, blamed: Sequence[str] = ()) -> NoReturn:
        session = self.session
        inside = session.device.own_kernels(
            [each for trace in self._traces for each in trace.launches()], session.tested
        )
        launched = list(dict.fromkeys([*session.dispatches.launched, *inside]))
        launched = (
            launched[::-1]
            if wrong.kind is Kind.RAISED
            else sorted(launched, key=lambda name: name not in session.tested)
        )
        if helper := session.wrong_helper(launched):
            self._evidence.lose(helper.loss)
            raise unittest.SkipTest(helper.loss) from None
        if (runtime := session.executor.spoiled(Probe.DEVICE_COPIES, Probe.STREAMS)) and runtime.problem:
            self._evidence.omit(Status.SKIPPED, runtime.loss)
            raise unittest.SkipTest(runtime.loss) from None
        output = "\n".join([*(trace.output() for trace in self._traces), self._output]).strip()
        problem = session.problem(self._step(), wrong, blamed or launched, output)
        if not self._evidence.problems:
            self._evidence.add(problem)
        raise Reported(problem.describe(session.device.name, session.dtype)) from None

    def _note_assertion(self) -> None:
        self._has_asserted = True
