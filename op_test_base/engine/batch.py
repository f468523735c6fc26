"""Run the variants of a few calls. Starting an executor costs more than most kernels, so calls share one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from op_test_base.core.call import Form, NumberedCall, Observation
from op_test_base.core.outcome import Outcome
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode, Status
from op_test_base.engine import given_forward, outcomes, triage
from op_test_base.engine.context import Context
from op_test_base.engine.dispatches import dispatched
from op_test_base.engine.executor import Execution
from op_test_base.engine.variants import PlannedRun
from op_test_base.oracle.judge import Failure, under_test

_BYTES_PER_PROGRAM = 1 << 22
_FINAL = (Kind.ERROR, Kind.MISSING, Kind.ACCEPTED)  # no other variant would show more


class Job(NamedTuple):
    numbered: NumberedCall
    planned: PlannedRun


class Batch:
    """It decides only what is run, and when. What a run amounts to, `outcomes` and `triage` say."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.has_problem = self.is_device_broken = self.has_ended = False
        self._runs: dict[NumberedCall, list[Outcome]] = {}
        self._shared: list[Job] = []
        self._shared_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._shared_bytes > _BYTES_PER_PROGRAM

    def note(self, numbered: NumberedCall, outcome: Outcome) -> None:
        self._runs.setdefault(numbered, []).append(outcome)
        self.context = self.context.about(outcome.subject)
        self.has_problem |= bool(outcome.problems)
        self.is_device_broken |= outcome.breaks_device
        self.has_ended |= outcome.ending is not None

    def add(self, numbered: NumberedCall, runs: Sequence[PlannedRun], at_once: bool = False) -> None:
        """Eager runs are made now. Those in a program wait for other calls', where they can."""
        self._runs.setdefault(numbered, [])
        call, singly = numbered.call, self.context.attempt.singly
        is_apart = call.case.operator or call.case.passes or call.form is Form.INVALID
        for mode, group in itertools.groupby(runs, lambda run: run.variant.mode):
            jobs = [Job(numbered, run) for run in group if self._admits(numbered, run)]
            has_warm_up = any(job.planned.is_warm_up for job in jobs)
            if mode is Mode.DYGRAPH or at_once or (singly and not has_warm_up):
                for job in jobs:
                    self._run([job])
            elif is_apart or singly:
                self._run(jobs)
            else:
                self._shared += jobs
                self._shared_bytes += sum(
                    array.nbytes for job in jobs for array in job.planned.call.case.inputs
                )

    def add_gradient_alone(self, numbered: NumberedCall, mode: Mode | None) -> None:
        """After the forward kernel has gone wrong, which would hide whatever the gradient kernel does."""
        context, tested = self.context, set(self.context.subject.kernels)
        fatal = [problem for problem in context.attempt.fatal if problem.call == numbered.index]
        found = [problem for run in self._runs.get(numbered, ()) for problem in run.problems]
        has_failed_alone = any(each.run and each.run.given_forward for each in (*fatal, *found))
        if not mode or has_failed_alone or any(tested.intersection(each.blamed) for each in found):
            return
        with context.on_cpu(numbered):
            call = given_forward.with_right_forward(numbered.call, mode, context.subject.forward)
        alone = replace(numbered, call=call)
        self.add(alone, [PlannedRun(Variant(mode, given_forward=True), call)], at_once=True)
        runs = self._runs.pop(alone)
        counts = context.attempt.isolating or any(tested & set(p.named) for run in runs for p in run.problems)
        self._runs.setdefault(numbered, []).extend(runs if counts else [outcomes.without_verdict(runs)])

    def take(self, numbered: NumberedCall) -> Outcome:
        """The outcome of a call that has no run waiting."""
        return outcomes.of_call(numbered.call, self._runs.pop(numbered, []))

    def finish(self) -> Iterator[Outcome]:
        """If the test has ended, a call that has shown nothing wrong lacks some runs, and does not count."""
        shared, self._shared, self._shared_bytes = self._shared, [], 0
        for mode in Mode:
            self._run([job for job in shared if job.planned.variant.mode is mode])
        found = list(map(self.take, list(self._runs)))
        if self.has_ended:
            found = [each for each in found if each.problems or each.ending]
        return iter(sorted(found, key=lambda outcome: outcome.ending is not None))

    def _admits(self, numbered: NumberedCall, planned: PlannedRun) -> bool:
        executor, variant = self.context.executor, planned.variant
        if obstacle := executor.obstacle(planned.call.case, variant):
            self.note(numbered, triage.left_out(obstacle, variant))
            return False
        return executor.takes(variant.layout, self.context.subject.dtype)

    def _is_due(self, job: Job) -> bool:
        """A call that is wrong in one mode goes on in the others, where another kernel may be wrong."""
        runs, mode = self._runs[job.numbered], job.planned.variant.mode
        if self.has_ended or (self.has_problem and self.context.attempt.stops_early):
            return False
        lost = (check.variant for run in runs for check in run.lost)
        if mode in job.numbered.call.unconfirmed and Variant(mode) in lost:
            return False
        if not (problems := [problem for run in runs for problem in run.problems]):
            return not any(run.status is Status.SKIPPED for run in runs)
        wrong_in = {each.run.mode for each in problems if each.run and not each.run.given_forward}
        return not (problems[0].kind in _FINAL or self.is_device_broken or mode in wrong_in)

    def _run(self, jobs: list[Job]) -> None:
        if not (jobs := list(filter(self._is_due, jobs))):
            return
        context, (numbered, first) = self.context, jobs[0]
        call, mode = numbered.call, first.variant.mode
        sizes = [
            size for job in jobs if job.planned.has_guard_bands for size in job.numbered.call.result_sizes()
        ]
        is_traced = context.attempt.singly or first.is_traced
        step = context.step(numbered, first.variant, shared=len(jobs) > 1)
        with context.watchdog.taking(step, sum(job.numbered.effort for job in jobs)):
            run = context.executor.run([(each.call.case, each.variant) for _, each in jobs], sizes, is_traced)
        if call.form is Form.INVALID:
            return self.note(numbered, outcomes.of_invalid_call(context, numbered, first.variant, run))
        if run.error and len(jobs) > 1 and self._is_explained_singly(jobs):
            return
        if (
            call.case.passes
            and not run.error
            and (missed := outcomes.of_rewrite(context, numbered, first.variant, run))
        ):
            return self.note(numbered, missed)
        if is_traced and mode not in call.unconfirmed:
            self.note(numbered, dispatched(context, mode, run, not run.error and _compares(jobs)))
        if run.error and not self.has_ended:
            return self._fail(jobs[0], run, Failure.raised(run.error))
        for job, seen in zip(jobs, run.seen):
            if not job.planned.is_warm_up and self._is_due(job):
                self._judge(job, run, seen)

    def _is_explained_singly(self, jobs: list[Job]) -> bool:
        """After an error in a shared program. If not, the calls fail only together."""
        for job in jobs:
            self._run([job])
        if any(run.status not in (None, Status.PASS) for job in jobs for run in self._runs[job.numbered]):
            return True
        is_lost = {
            (job.numbered, check.variant)
            for job in jobs
            for run in self._runs[job.numbered]
            for check in run.lost
        }
        rest = [
            job
            for job in jobs
            if not (job.planned.variant.dynamic or (job.numbered, job.planned.variant) in is_lost)
        ]
        if len(rest) < len(jobs):  # Paddle may have refused a -1
            self._run(rest)
        return len(rest) < len(jobs)

    def _judge(self, job: Job, run: Execution, seen: Observation) -> None:
        numbered, mode = job.numbered, job.planned.variant.mode
        try:
            self.note(numbered, outcomes.of_observation(self.context, *job, seen))
        except Failure as failure:
            return self._fail(job, run, failure, seen)
        tested = self.context.subject.kernels
        if mode in numbered.call.unconfirmed and any(each.kernel in tested for each in run.launches):
            self.note(numbered, dispatched(self.context, mode, run))

    def _fail(self, job: Job, run: Execution, failure: Failure, seen: Observation | None = None) -> None:
        context, numbered = self.context, job.numbered
        earlier = next((each.observation for each in self._runs[numbered] if each.observation), None)
        self.note(numbered, outcome := triage.triage(context, *job, run, failure, seen, earlier))
        is_last = context.attempt.isolating or context.attempt.stops_early or outcome.breaks_device
        if outcome.problems and not (is_last or numbered.call.case.forward):
            mode = given_forward.mode_after(
                outcome.problems[0], failure, seen, numbered.call, context.subject
            )
            self.add_gradient_alone(numbered, mode)


def _compares(jobs: Sequence[Job]) -> bool:
    calls = (job.numbered.call for job in jobs)
    return any(call.verify or any(each.compared for each in under_test(call)) for call in calls)
