"""The engine's loop: put each call of a test through its variants, and give it an outcome."""

from __future__ import annotations

import contextlib
import itertools
import time
import unittest
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from op_test_base.backend.errors import (
    NO_VIEW_WITH_GAPS,
    is_unimplemented,
    misregistered,
    missing_kernel,
    needs_stride_kernels,
    undifferentiable,
)
from op_test_base.core.attempt import Step
from op_test_base.core.call import Call, Depth, Form, Observation
from op_test_base.core.findings import Finding, Probe
from op_test_base.core.problem import Problem, call_hash, fingerprint
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Layout, Mode, Status, Trait
from op_test_base.engine import admission, diagnosis, given_forward
from op_test_base.engine.executor import Execution, still_works
from op_test_base.engine.session import Session
from op_test_base.engine.variants import Variants
from op_test_base.oracle.gradient import NoGradient
from op_test_base.oracle.judge import Failure, compared, judge, under_test
from op_test_base.supervisor import progress

__unittest = __tracebackhide__ = True

_BYTES_PER_PROGRAM = 1 << 22


@dataclass(eq=False)
class Pending:
    """A call that has no outcome yet."""

    call: Call
    index: int
    hash: str
    effort: float = 0.0  # seconds spent on its reference
    compared: int | None = None  # None until a variant has passed
    seen: Observation | None = None  # of that variant
    ending: Problem | tuple[Status, str] | None = None
    further: list[Problem] = field(default_factory=list)  # of other kernels, or of other kinds
    closed: set[Mode] = field(default_factory=set)  # the modes in which it has gone wrong
    excuse: str = ""
    has_ended_alone: bool = False  # its gradient kernel went wrong on a right forward result
    lacks: str = ""  # the kernel for want of which a variant was left out
    errors: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    pending: Pending
    variant: Variant
    is_warm_up: bool = False


# The defect of Paddle's that accounts for the way in which a run has ended, if one does.
Excuse = Callable[[Call, Variant, Exception | Observation], str | None]


class Examiner:
    """`asks_cpu` is off for samples that are known to crash Paddle's CPU, and for the vendor's own code."""

    def __init__(self, session: Session, asks_cpu: bool = True, excuse: Excuse | None = None) -> None:
        self._excuse = excuse
        self._session, self._evidence = session, session.evidence
        self._asks_cpu = asks_cpu and not session.device.is_cpu
        self._variants = Variants()
        self._names: Counter[str] = Counter()
        self._is_broken = False

    def examine(self, calls: Iterable[Call]) -> list[Pending]:
        """Starting an executor costs more than most kernels, so the calls share their programs."""
        waiting: list[Pending] = []
        queue: list[Job] = []
        for pending, variants in self._admitted(calls):
            if progress.attempt().stops_early and any(isinstance(each.ending, Problem) for each in waiting):
                queue.clear()
                break
            waiting.append(pending)
            case = pending.call.case
            is_apart = case.operator or case.passes or pending.call.form is Form.INVALID
            for mode, group in itertools.groupby(self._jobs(pending, variants), lambda job: job.variant.mode):
                jobs = list(group)
                if mode is Mode.DYGRAPH or (progress.attempt().singly and not jobs[0].is_warm_up):
                    for job in jobs:
                        self._run([job])
                elif is_apart or progress.attempt().singly:
                    self._run(jobs)
                else:
                    queue += jobs
            if (
                sum(array.nbytes for job in queue for array in job.pending.call.case.inputs)
                > _BYTES_PER_PROGRAM
            ):
                self._finish(queue, waiting)
        return self._finish(queue, waiting)

    def may_try(self, call: Call) -> bool:
        """Whether a call may be run outside `examine`, to learn the shapes of its results."""
        session = self._session
        is_fatal = any(problem.call == self._evidence.samples for problem in progress.attempt().fatal)
        facts = call.traits, session.kernels, session.dtype
        return not (is_fatal or admission.limit_on(*facts) or admission.cut_off(*facts))

    def trying(self, call: Call) -> contextlib.AbstractContextManager[None]:
        """A crash in the block is charged to the next call that is examined."""
        pending = Pending(call, self._evidence.samples, call_hash(self._session.name, "forward"))
        return progress.taking(self._step(pending, Variant(call.modes[0])))

    def _finish(self, queue: list[Job], waiting: list[Pending]) -> list[Pending]:
        for mode in Mode:
            self._run([job for job in queue if job.variant.mode is mode])
        finished = list(waiting)
        queue.clear()
        waiting.clear()
        for pending in finished:
            self._settle(pending)
        self._evidence.problems.sort(key=lambda problem: problem.call or 0)
        return finished

    def _admitted(self, calls: Iterable[Call]) -> Iterator[tuple[Pending, list[Variant]]]:
        attempt, supply = progress.attempt(), iter(calls)
        while True:
            started = time.perf_counter()
            progress.leave_step()
            if (call := next(supply, None)) is None:
                return
            pending, variants = self._name(call), self._variants.of(call)
            if attempt.only not in (None, pending.index):
                continue
            fatal = [problem for problem in attempt.fatal if problem.call == pending.index]
            pending.has_ended_alone = any(problem.run and problem.run.given_forward for problem in fatal)
            for problem in fatal:
                if helper := self._session.wrong_helper(problem.blamed):
                    variants = [
                        each for each in variants if problem.run and each.mode is not problem.run.mode
                    ]
                    self._lose(pending, helper)
            if own := [problem for problem in fatal if not self._session.wrong_helper(problem.blamed)]:
                self._after_deaths(pending, variants, own)
            elif self._is_broken:
                self._evidence.omit(Status.SKIPPED, "the device is unusable after an earlier error")
            elif not self._is_barred(pending, call.traits):
                with progress.taking(self._step(pending, None)):
                    self._find_gradients(pending)
                pending.effort = time.perf_counter() - started
                if (failed := attempt.variant) and failed.given_forward:
                    self._judge_gradient_alone(pending, [failed.mode])
                    self._settle(pending)
                else:
                    yield pending, [each for each in variants if not failed or each.mode is failed.mode]

    def _after_deaths(self, pending: Pending, variants: list[Variant], deaths: list[Problem]) -> None:
        """A death hides neither what the modes before it showed, nor the gradient kernel after it."""
        runs = [problem.run for problem in deaths]
        if all(runs):
            modes = {run.mode for run in runs if run and not run.given_forward}
            self._find_gradients(pending)
            for job in self._jobs(
                pending, list(itertools.takewhile(lambda v: v.mode not in modes, variants))
            ):
                self._run([job])
            if any(set(problem.blamed) & set(self._session.forward) for problem in deaths):
                self._judge_gradient_alone(pending, given_forward.modes_for(pending.call, None))
        earlier = [pending.ending, *pending.further] if isinstance(pending.ending, Problem) else []
        pending.ending, *pending.further = *deaths, *earlier
        self._settle(pending)

    def _judge_gradient_alone(self, pending: Pending, modes: Sequence[Mode]) -> None:
        """After the forward kernel has gone wrong, which would hide whatever the gradient kernel does."""
        found = [pending.ending, *pending.further] if isinstance(pending.ending, Problem) else []
        is_named = any(set(problem.blamed) & set(self._session.tested) for problem in found)
        for mode in () if pending.has_ended_alone or is_named else modes:
            with progress.taking(self._step(pending, None)):
                call = given_forward.with_right_forward(pending.call, mode, self._session.forward)
            alone = Pending(call, pending.index, pending.hash, pending.effort)
            for job in self._jobs(alone, [Variant(mode, given_forward=True)]):
                self._run([job])
            if progress.attempt().isolating:
                pending.compared, pending.ending = alone.compared, alone.ending
            elif isinstance(alone.ending, Problem) and set(self._session.tested) & _named(alone.ending):
                pending.has_ended_alone = True
                return self._end(pending, alone.ending)

    def _name(self, call: Call) -> Pending:
        """By what no seed changes: its label and its inputs' shapes, and its place among calls like it."""
        is_random = bool(call.sample and call.sample.is_random)
        shapes = "" if is_random else [(array.dtype.name, array.shape) for array in call.case.inputs]
        key = f"{call.form.name} {call.sample.label if call.sample and not is_random else None} {shapes}"
        self._names[key] += 1
        return Pending(
            call,
            self._session.next_index(),
            call_hash(self._session.name, f"{key} {self._names[key]}", is_random),
        )

    def _is_barred(self, pending: Pending, traits: frozenset[Trait]) -> bool:
        session, call = self._session, pending.call

        def helpers() -> list[str]:
            with progress.taking(self._step(pending, None)):
                run = diagnosis.on_cpu(call.case, Variant(call.modes[0]), session.kernels)
            return [launch.kernel for launch in run.launches if session.device.has(launch.kernel)]

        if limit := admission.limit_on(
            traits, session.kernels, session.dtype, helpers if self._asks_cpu else tuple
        ):
            self._evidence.omit(Status.LIMITED, str(limit), dtype=session.dtype)
        elif cut := admission.cut_off(traits, session.kernels, session.dtype):
            self._evidence.omit(
                Status.SKIPPED,
                str(cut),
                fingerprint(session.kernels, pending.hash, Kind(cut.kind)),
                session.dtype,
            )
        else:
            return False
        return True

    def _find_gradients(self, pending: Pending) -> None:
        try:
            under_test(pending.call)
        except NoGradient as doubt:
            pending.ending = self._problem(
                pending, None, Failure(Kind.ERROR, f"this call proves nothing: {doubt}"), []
            )

    def _jobs(self, pending: Pending, variants: list[Variant]) -> Iterator[Job]:
        call, executor = pending.call, self._session.executor
        if any(variant.layout is not Layout.DENSE for variant in variants) and self._is_barred(
            pending, frozenset({Trait.VIEW})
        ):
            variants = [variant for variant in variants if variant.layout is Layout.DENSE]
        repeated = {variant.mode for variant in variants if variant.repeated}
        for variant in variants:
            if obstacle := executor.obstacle(call.case, variant):
                self._lose(pending, obstacle)
            elif executor.takes(variant.layout, self._session.dtype):
                if call.warm_up and variant == Variant(variant.mode) and variant.mode in repeated:
                    yield Job(pending, variant, is_warm_up=True)
                yield Job(pending, variant)

    def _lose(self, pending: Pending, finding: Finding) -> None:
        self._evidence.lose(finding.loss)
        pending.lacks = finding.cause

    def _is_due(self, job: Job) -> bool:
        """A call that is wrong in one mode goes on in the others, where another kernel may be wrong."""
        ending = job.pending.ending
        if not isinstance(ending, Problem):
            return ending is None
        is_final = ending.kind in (Kind.ERROR, Kind.MISSING, Kind.ACCEPTED) or progress.attempt().stops_early
        return not (is_final or self._is_broken or job.variant.mode in job.pending.closed)

    def _end(self, pending: Pending, problem: Problem) -> None:
        if not isinstance(pending.ending, Problem):
            pending.ending = problem
        elif (problem.run and problem.run.given_forward) or not any(
            _is_alike(problem, earlier) for earlier in (pending.ending, *pending.further)
        ):
            pending.further.append(problem)

    def _run(self, jobs: list[Job]) -> None:
        if not (jobs := [job for job in jobs if self._is_due(job)]):
            return
        session, (first, *others) = self._session, jobs
        calls = [job.pending.call for job in jobs]
        cases = [
            (call.warm_up if job.is_warm_up and call.warm_up else call.case, job.variant)
            for job, call in zip(jobs, calls)
        ]
        is_first = first.variant == Variant(Mode.DYGRAPH) and not first.is_warm_up
        is_guarded = is_first or first.variant.mode is not Mode.DYGRAPH
        watched = [call for call in calls if call.depth in (Depth.GUARDED, Depth.EVERY_VARIANT)]
        sizes = [size for call in watched for size in call.result_sizes()]
        # The same kernels run again; a failure is traced then.
        is_traced = progress.attempt().singly or not (
            first.variant.layout is Layout.OFFSET
            or (not is_guarded and (first.is_warm_up or first.variant.repeated))
        )
        step = replace(self._step(first.pending, first.variant), shared=bool(others))
        with progress.taking(step, sum(job.pending.effort for job in jobs)):
            run = session.executor.run(cases, sizes if is_guarded else (), is_traced)
        if calls[0].form is Form.INVALID:
            return self._expect_error(first, run)
        if run.error and others:
            for job in jobs:
                self._run([job])
            if any(job.pending.ending or job.pending.lacks or job.pending.excuse for job in jobs):
                return
            if fixed := [job for job in jobs if not job.variant.dynamic]:
                if len(fixed) < len(jobs):  # Paddle may have refused a -1, or the calls fail only together
                    return self._run(fixed)
            else:
                return
        if calls[0].case.passes and not run.error and not self._is_rewritten(first, run):
            return
        if is_traced and first.variant.mode not in calls[0].unconfirmed:
            is_telling = any(call.verify or any(each.compared for each in under_test(call)) for call in calls)
            session.record(first.variant.mode, run, counts=is_telling and not run.error)
        if run.error:
            return self._fail(first, run, Failure.raised(run.error))
        for job, seen in zip(jobs, run.seen):
            if not job.is_warm_up and self._is_due(job):
                self._judge(job, run, seen)

    def _is_rewritten(self, job: Job, run: Execution) -> bool:
        ran = dict.fromkeys(launch.kernel for launch in run.launches if not launch.is_plumbing)
        if absent := [kernel for kernel in self._session.tested if kernel not in ran]:
            passes = ", ".join(job.pending.call.case.passes)
            text = f"{passes} did not bring in {', '.join(absent)}. These ran: {', '.join(ran) or 'none'}"
            self._end(job.pending, self._problem(job.pending, job.variant, Failure(Kind.MISSING, text), []))
        return not absent

    def _judge(self, job: Job, run: Execution, seen: Observation) -> None:
        pending, call, session = job.pending, job.pending.call, self._session
        try:
            pending.errors += judge(call, seen, job.variant.mode in call.unconfirmed)
            if seen.aliases and self._asks_cpu:
                with progress.taking(self._step(pending, None)):
                    if not diagnosis.aliases_by_design(call, job.variant, session.kernels):
                        raise Failure(Kind.ALIASED, seen.aliases[0])
        except Failure as wrong:
            return self._fail(job, run, wrong, seen)
        if pending.compared is None:
            pending.compared, pending.seen = compared(call, seen), seen if call.case.operator else None
        if job.variant.mode in call.unconfirmed and any(
            each.kernel in session.tested for each in run.launches
        ):
            session.record(job.variant.mode, run)

    def _expect_error(self, job: Job, run: Execution) -> None:
        pending, sample = job.pending, job.pending.call.sample
        if run.error is None:
            text = "accepted invalid arguments"
        elif sample and sample.errors and not isinstance(run.error, sample.errors):
            wanted = " or ".join(kind.__name__ for kind in sample.errors)
            text = f"raised {type(run.error).__name__} instead of {wanted}: {run.error}"
        else:
            pending.compared = 0
            return
        kernels = self._session.device.own_kernels(run.launches, self._session.tested)
        pending.ending = self._problem(pending, job.variant, Failure(Kind.ACCEPTED, text), kernels)

    def _fail(self, job: Job, run: Execution, wrong: Failure, seen: Observation | None = None) -> None:
        pending, variant, call, session = job.pending, job.variant, job.pending.call, self._session
        if job.is_warm_up:
            assert call.warm_up
            call = replace(call, case=call.warm_up, outputs=[None] * len(call.outputs), verify=None)
            if not self._asks_cpu or diagnosis.on_cpu(call.case, variant, session.kernels).error:
                return  # the other values may not suit the call
        if run.error and (last := undifferentiable(run.error)):
            raise unittest.SkipTest(f"this Paddle cannot differentiate {last}, on any device")
        if run.error and needs_stride_kernels(run.error):
            pending.lacks = NO_VIEW_WITH_GAPS
            return self._evidence.lose(pending.lacks)
        if run.error and (absent := missing_kernel(run.error)):
            pending.lacks = f"the call needs a kernel {absent} that neither the device nor the CPU has"
            return self._evidence.lose(f"{variant} was left out: {pending.lacks}")
        if self._excuse and (ending := run.error or seen):
            with progress.taking(self._step(pending, None)):
                if excuse := self._excuse(call, variant, ending):
                    pending.excuse = excuse
                    return
        if run.error and is_unimplemented(run.error):
            wrong.text = f"is registered, but only throws Unimplemented for this call: {wrong.text}"
        output, launched = run.trace.output(), session.device.own_kernels(run.launches, session.tested)
        with progress.taking(self._step(pending, variant), pending.effort):
            if run.error and still_works(session.device) is False:
                problem = self._problem(pending, variant, wrong, launched[::-1] or session.kernels, output)
                self._end(pending, problem)
                self._is_broken = True
                return progress.abandon(problem)
        with progress.taking(self._step(pending, None)):
            if reason := self._fault_of_the_variant(job, run, wrong):
                return self._evidence.lose(reason)
            if run.error and self._asks_cpu and diagnosis.raises_on_cpu(call, variant, session.kernels):
                wrong.kind, wrong.text = Kind.ERROR, f"on Paddle's CPU too, the call {wrong.text}"
        if helper := session.wrong_helper(launched):
            return self._lose(pending, helper)
        if (runtime := session.executor.spoiled(Probe.DEVICE_COPIES, Probe.STREAMS)) and runtime.problem:
            pending.ending = pending.ending or (Status.SKIPPED, runtime.loss)
            return
        with progress.taking(self._step(pending, variant), pending.effort):
            is_copy = {"contiguous", "strided_copy", "as_strided", "memcpy_d2h"}.intersection(session.kernels)
            if is_copy or not (kernels := diagnosis.wrong_carriers(call, variant, session.executor)):
                traced = run if run.launches else session.executor.run([(call.case, variant)])
                kernels = diagnosis.candidates(call, variant, traced, wrong, session.executor, session.tested)
        if run.error and not kernels:
            kernels = [name for name in misregistered(run.error) if session.device.has(name)]
        ordered = kernels[::-1] if run.error else sorted(kernels, key=lambda name: name not in session.tested)
        given, is_harmless = call.case.forward, bool(seen and not (seen.damaged or seen.aliases))
        # In dygraph the forward kernel has still run, but all that it computed was replaced.
        is_replaced = given and given.saved is not None and is_harmless and variant.mode is Mode.DYGRAPH
        if is_replaced and set(ordered) & set(session.tested):
            ordered = [name for name in ordered if name not in session.forward or name in session.tested]
        problem = self._problem(pending, variant, wrong, ordered, output)
        if call.case.passes:  # the rewrite may be what is wrong
            problem.blamed, problem.suspects = [], list(ordered)
        self._end(pending, problem)
        pending.closed.add(variant.mode)
        attempt = progress.attempt()
        is_forward = wrong.is_forward or set(ordered) & set(session.forward) - set(session.tested)
        if call.case.wrt and is_forward and not (given or attempt.isolating or attempt.stops_early):
            has_results = is_harmless and wrong.kind not in (Kind.SHAPE, Kind.DTYPE, Kind.MISSING)
            self._judge_gradient_alone(
                pending, given_forward.modes_for(call, variant.mode if has_results else None)
            )

    def _fault_of_the_variant(self, job: Job, run: Execution, wrong: Failure) -> str | None:
        """Why a failure says nothing of the device, where the call is described anew for its variant."""
        call, variant, kernels = job.pending.call, job.variant, self._session.kernels
        may_run = self._asks_cpu and run.launches
        if variant.dynamic and run.error and (not may_run or diagnosis.raises_on_cpu(call, variant, kernels)):
            return f"{variant} was left out: Paddle cannot build the operator with a -1 in its shape"
        is_unconfirmed = variant.mode in call.unconfirmed
        # The CPU runs half precision in float32, so it would not show that Paddle promoted the operands.
        is_promoted = wrong.kind is Kind.DTYPE and any(each.kernel == "cast" for each in run.launches)
        may_pass = is_unconfirmed and self._asks_cpu and not is_promoted
        if is_unconfirmed and not (
            may_pass and diagnosis.passes_on_cpu(call, variant, kernels, job.pending.seen)
        ):
            return f"python_api was left out in {variant.mode}: on the CPU too it differs from op_type"
        return None

    def _settle(self, pending: Pending) -> None:
        evidence, ending = self._evidence, pending.ending
        if isinstance(ending, Problem):
            evidence.add(ending)
            evidence.problems += pending.further
        elif ending:
            evidence.omit(*ending, dtype=self._session.dtype)
        elif pending.excuse:
            self._session.excuse(pending.excuse, pending.call.description)
        elif pending.compared is None:
            evidence.omit(Status.UNSUPPORTED, pending.lacks or "no variant of the call could be run")
        elif any(result.is_too_loose() for result in under_test(pending.call)):
            self._session.discount()
        else:
            self._session.credit(pending.compared, pending.errors, under_test(pending.call))

    def _step(self, pending: Pending, variant: Variant | None) -> Step:
        call, session = pending.call, self._session
        is_view = variant is not None and variant.layout is not Layout.DENSE
        traits = [trait.value for trait in Trait if trait in call.traits or (is_view and trait is Trait.VIEW)]
        return Step(
            session.kernels,
            session.dtype,
            call.description,
            given_forward.call_hash(pending.hash) if variant and variant.given_forward else pending.hash,
            traits,
            variant,
            pending.index,
            elements=call.elements,
            origin=call.origin,
        )

    def _problem(
        self,
        pending: Pending,
        variant: Variant | None,
        wrong: Failure,
        kernels: Sequence[str],
        output: str = "",
    ) -> Problem:
        return self._session.problem(self._step(pending, variant), wrong, kernels, output)


def _named(problem: Problem) -> set[str]:
    return {*problem.blamed, *problem.suspects}


def _is_alike(problem: Problem, earlier: Problem) -> bool:
    """Whether the same fault may account for both."""
    kinds = (
        {each.kind} & {Kind.RAISED, Kind.OVERWROTE, Kind.SHAPE, Kind.DTYPE} for each in (problem, earlier)
    )
    return next(kinds) == next(kinds) and _named(problem) <= _named(earlier)
