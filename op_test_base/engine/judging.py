"""The way into the engine: Calls go in, and an Outcome comes out for each."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from op_test_base.core.call import Call, NumberedCall
from op_test_base.core.operation import Operation
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import Problem, call_hash
from op_test_base.core.spelling import dtype_name
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Layout, Status, Trait
from op_test_base.engine import admission, given_forward, triage
from op_test_base.engine.batch import Batch
from op_test_base.engine.context import Context
from op_test_base.engine.needs import Needs
from op_test_base.engine.on_cpu import run_on_cpu
from op_test_base.engine.variants import PlannedRun, Planner
from op_test_base.oracle.gradient import NoGradient
from op_test_base.oracle.judge import Failure, under_test


class Numbering:
    """Names a call by what no seed changes: its label, its inputs' shapes and its place among its like."""

    def __init__(self, test: str) -> None:
        self._test, self._counts = test, Counter[str]()

    def numbered(self, call: Call, index: int) -> NumberedCall:
        is_random = bool(call.sample and call.sample.is_random)
        shapes = "" if is_random else [(dtype_name(array.dtype), array.shape) for array in call.case.inputs]
        key = f"{call.form.name} {call.sample.label if call.sample and not is_random else None} {shapes}"
        self._counts[key] += 1
        return NumberedCall(call, index, call_hash(self._test, f"{key} {self._counts[key]}", is_random))


def judge_call(call: Call, context: Context, index: int = 0) -> Outcome:
    *_, outcome = Outcome(), *judge_calls([Numbering(context.name).numbered(call, index)], context)
    return outcome


def judge_calls(calls: Iterable[NumberedCall], context: Context) -> Iterator[Outcome]:
    """A call whose views are limited or cut off has a further outcome, for those."""
    batch, planner, attempt, supply = Batch(context), Planner(), context.attempt, iter(calls)
    needs = Needs(context)
    while not (batch.has_ended or (batch.has_problem and attempt.stops_early)):
        started = time.perf_counter()
        context.watchdog.leave_step()
        if (numbered := next(supply, None)) is None:
            break
        runs, lacking = planner.runs_of(numbered.call), needs.lacking_dtypes(numbered.call)
        is_due = bool(lacking or needs.takes_shapes(numbered.call)) and attempt.only in (None, numbered.index)
        if is_due and lacking:
            yield Outcome(Status.UNSUPPORTED, f"the device has no kernel at all for {' or '.join(lacking)}")
        elif is_due:
            yield from _begin(batch, numbered, runs, started)
        if batch.is_full:
            yield from batch.finish()
    yield from batch.finish()


def _begin(batch: Batch, numbered: NumberedCall, runs: list[PlannedRun], started: float) -> Iterator[Outcome]:
    """Gives the outcomes that need not wait for a shared program."""
    context, attempt, deaths = batch.context, batch.context.attempt, []
    lost: list[Outcome] = []
    for problem in (problem for problem in attempt.fatal if problem.call == numbered.index):
        if helper := context.executor.wrong_helper(problem.blamed):
            runs = [run for run in runs if problem.run and run.variant.mode is not problem.run.mode]
            lost.append(triage.left_out(helper, problem.run))
        else:
            deaths.append(problem)
    if not deaths and (refused := _refusal(batch, numbered, numbered.call.traits)):
        yield refused
        return
    is_runnable = all(problem.run for problem in deaths)
    doubt = None
    if is_runnable and numbered.call.case.wrt:
        with context.on_cpu(numbered):
            doubt = _without_gradient(context, numbered)
    numbered = replace(numbered, effort=time.perf_counter() - started)
    for outcome in filter(None, [*lost, doubt]):
        batch.note(numbered, outcome)
    if deaths:
        runs = _before(deaths, runs) if is_runnable else []
    elif failed := attempt.variant:
        runs = [run for run in runs if run.variant.mode is failed.mode and not failed.given_forward]
    has_views = any(run.variant.layout is not Layout.DENSE for run in runs)
    if has_views and (refused := _refusal(batch, numbered, {*numbered.call.traits, Trait.VIEW})):
        yield refused
        runs = [run for run in runs if run.variant.layout is Layout.DENSE]
    batch.add(numbered, runs, at_once=bool(deaths))
    if deaths:
        yield _after_deaths(batch, numbered, deaths, is_runnable)
    elif attempt.variant and attempt.variant.given_forward:
        batch.add_gradient_alone(numbered, attempt.variant.mode)


def _refusal(batch: Batch, numbered: NumberedCall, traits: Collection[Trait]) -> Outcome | None:
    context, call = batch.context, numbered.call
    if batch.is_device_broken:
        return Outcome(Status.SKIPPED, "the device is unusable after an earlier error")

    def helpers() -> list[str]:
        with context.on_cpu(numbered):
            run = run_on_cpu(call.case, Variant(call.modes[0]), context.subject.all_kernels)
        return [launch.kernel for launch in run.launches if context.device.has(launch.kernel)]

    def operations() -> list[Operation]:
        with context.on_cpu(numbered):
            return call.find_operations()

    return admission.refusal(
        context,
        traits,
        numbered.hash,
        helpers if context.asks_cpu else tuple,
        operations,
        call.draw is not None,
    )


def _without_gradient(context: Context, numbered: NumberedCall) -> Outcome | None:
    """Finds the true gradients. If there are none, the test is at fault."""
    try:
        under_test(numbered.call)
    except NoGradient as doubt:
        failure = Failure(Kind.ERROR, f"this call proves nothing: {doubt}")
        return context.failed(context.step(numbered, None), failure, [])
    return None


def _before(deaths: Sequence[Problem], runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """A death does not hide what the modes before it showed."""
    fatal = {each.run.mode for each in deaths if each.run and not each.run.given_forward}
    return list(itertools.takewhile(lambda run: run.variant.mode not in fatal, runs))


def _after_deaths(batch: Batch, numbered: NumberedCall, deaths: list[Problem], is_runnable: bool) -> Outcome:
    """Nor does that of a forward kernel hide the gradient kernel."""
    if is_runnable and any(set(each.blamed) & set(batch.context.subject.forward) for each in deaths):
        batch.add_gradient_alone(numbered, given_forward.mode_for(numbered.call, None))
    rest = batch.take(numbered)
    errors = rest.errors if rest.problems else ()
    return replace(rest, status=deaths[0].status, problems=(*deaths, *rest.problems), errors=errors)
