"""A test written by hand is one call to the engine, and its own code says what is right."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from op_test_base.backend.errors import (
    may_be_a_kernels,
    missing_callback,
)
from op_test_base.backend.modes.guards import dygraph_on, static_on, stride_kernels
from op_test_base.backend.trace import Trace
from op_test_base.core.attempt import Step
from op_test_base.core.call import Case, Expectation, Observation
from op_test_base.core.errors import Reported, StopTest, explain
from op_test_base.core.outcome import Outcome, nearest_to_its_limit
from op_test_base.core.problem import call_hash
from op_test_base.core.traits import traits_of
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode, Status, Trait
from op_test_base.engine import admission, endings, outcomes, triage
from op_test_base.engine.dispatches import dispatched
from op_test_base.engine.executor import Execution
from op_test_base.oracle.judge import Failure, compare
from op_test_base.sources.checker import Checker
from op_test_base.sources.hand_written.assertions import AssertionWatch
from op_test_base.sources.hand_written.rounding import Allowances

__unittest = __tracebackhide__ = True


class HandWritten:
    def __init__(self, checker: Checker) -> None:
        self.checker, self._context, self._subject = checker, checker.context, checker.context.subject
        self._sample, self._variant = self._context.name, Variant(Mode.DYGRAPH)
        self._traits: frozenset[Trait] = frozenset()
        self._traces: list[Trace] = []  # of the blocks that are open
        self._output = ""
        # The last error to leave a block, by its id, and who answers for it.
        self._escaped: tuple[int, Sequence[str]] = 0, ()
        self._passed, self._has_asserted = Outcome(Status.PASS), False
        self.allowances = Allowances(self._subject.kernels)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the test's body: whatever goes wrong in it becomes the test's problem."""
        self._watch = AssertionWatch(self._note_assertion)
        try:
            yield
        except (unittest.SkipTest, StopTest, Reported):
            raise
        except AssertionError as error:
            self._fail(Failure(Kind.INVALID, explain(error)))
        except Exception as error:
            identity, blamed = self._escaped
            self._fail_on(error, blamed, on_device=identity == id(error))
        finally:
            self._watch.stop()
        if not self.checker.tally.result.problems and (self._passed.compared or self._has_asserted):
            self.checker.add(replace(self._passed, compared=self._passed.compared or 1))

    def admit(self, arrays: Sequence[np.ndarray]) -> None:
        """These are about to be given to the device."""
        self._traits |= traits_of(arrays)
        self.allowances.note_inputs(arrays)
        if refused := admission.refusal(self._context, self._traits, self._step().hash):
            self._end(refused, "limited: " * (refused.status is Status.LIMITED) + refused.reason)

    @contextlib.contextmanager
    def on_device(self, mode: Mode, blamed: Sequence[str] = ()) -> Iterator[None]:
        context, self._variant = self._context, Variant(mode)
        self.admit([])
        guard = (dygraph_on if mode is Mode.DYGRAPH else static_on)(context.device)
        views, trace = stride_kernels(context.executor.makes_views([self._subject.dtype or ""])), Trace()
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
            self.checker.add(dispatched(context, mode, Execution(launches=trace.launches())))
        self.checker.tally.next_index()

    def observe(self, case: Case, mode: Mode, description: str) -> Observation:
        context, self._sample, self._variant = self._context, description, Variant(mode)
        self._traits = frozenset()
        self.admit(case.inputs)
        if obstacle := context.executor.obstacle(case, self._variant):
            raise unittest.SkipTest(obstacle.loss)
        with self._taking():
            run = context.executor.run([(case, self._variant)])
        self._output = run.trace.output()
        self.checker.add(dispatched(context, mode, run))
        if run.error:
            self._fail_on(run.error)
        if run.seen[0].damaged:
            self._fail(Failure(Kind.OVERWROTE, f"overwrote {run.seen[0].damaged[0]}"))
        self.checker.tally.next_index()
        self.allowances.note_call(case, mode, run.seen[0])
        return run.seen[0]

    def compare(
        self, expected: Expectation, got: np.ndarray | None, name: str, blamed: Sequence[str] = ()
    ) -> None:
        try:
            error = compare(expected, got, name)
        except Failure as failure:
            self._fail(failure, blamed)
        outcome, so_far = outcomes.passed(expected.compared, [error], [expected]), self._passed
        if outcome.status is not Status.PASS:
            return self.checker.add(outcome)
        self._passed = replace(
            outcome,
            compared=so_far.compared + outcome.compared,
            errors=(nearest_to_its_limit([*so_far.errors, error]) or error,),
            tells_gross_errors=so_far.tells_gross_errors or outcome.tells_gross_errors,
        )
        if self._passed.compared:
            self._watch.stop()

    def _taking(self, blamed: Sequence[str] = ()) -> contextlib.AbstractContextManager[None]:
        step = replace(self._step(), callbacks=list(blamed))
        return self._context.watchdog.taking(step, None if self._subject.seconds else 0.0)

    def _step(self) -> Step:
        subject, traits = self._subject, [trait.value for trait in Trait if trait in self._traits]
        kernels, name = [*subject.callbacks, *subject.all_kernels], call_hash(self._context.name, "")
        return Step(kernels, subject.dtype, self._sample, name, traits, self._variant)

    def _fail_on(self, error: Exception, blamed: Sequence[str] = (), on_device: bool = True) -> NoReturn:
        """The test has no other run to go on with, so what is absent ends it."""
        if absent := triage.absence(error, self._variant):
            if absent.missing_kernel:
                self.checker.add(endings.unsupported(self._context, [absent.missing_kernel], absent.reason))
            self._end(replace(absent, status=None), absent.reason)
        if callback := missing_callback(error):
            reason = f"the plugin's runtime has no {callback}"
            self.checker.add(endings.unsupported(self._context, blamed or [callback], reason))
        if on_device and may_be_a_kernels(error):
            self._fail(Failure.raised(error), blamed)
        self._fail(Failure(Kind.ERROR, explain(error)))

    def _fail(self, failure: Failure, blamed: Sequence[str] = ()) -> NoReturn:
        context, tally = self._context, self.checker.tally
        inside = [each for trace in self._traces for each in trace.launches()]
        launched = list(
            dict.fromkeys([*tally.launched, *context.device.own_kernels(inside, self._subject.kernels)])
        )
        output = "\n".join([*(trace.output() for trace in self._traces), self._output]).strip()
        outcome = triage.attribute(context, self._step(), failure, launched, output)
        if outcome.lost:
            self._end(replace(outcome, status=None), outcome.lost[0].reason)
        if not outcome.problems:
            self._end(outcome, outcome.reason)
        if blamed:
            outcome = context.failed(self._step(), failure, blamed, output)
        if not tally.result.problems:
            self.checker.add(outcome)
        raise Reported(outcome.problems[0].describe(context.device.name, self._subject.dtype)) from None

    def _end(self, outcome: Outcome, reason: str) -> NoReturn:
        self.checker.add(outcome)
        raise unittest.SkipTest(reason) from None

    def _note_assertion(self) -> None:
        self._has_asserted = True
