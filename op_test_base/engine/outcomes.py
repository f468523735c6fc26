"""The outcome of one run of a call, and that of the call from those of all its runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from op_test_base.core.call import Call, Expectation, NumberedCall, Observation
from op_test_base.core.outcome import Error, Outcome
from op_test_base.core.problem import TOO_LOOSE, Problem
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.engine import like_gpu
from op_test_base.engine.context import Context
from op_test_base.engine.executor import Execution
from op_test_base.engine.on_cpu import aliases_on_cpu
from op_test_base.engine.variants import PlannedRun
from op_test_base.oracle.judge import Failure, compared, judge, under_test

# If no run went wrong, the first of these that a run has is the call's.
_PRECEDENCE = (
    Status.LIMITED,
    Status.SKIPPED,
    Status.EXCUSED,
    Status.REFUSED,
    Status.TOO_LOOSE,
    Status.PASS,
    Status.UNSUPPORTED,
)
_NO_VARIANT = Outcome(Status.UNSUPPORTED, "no variant of the call could be run")


def of_observation(
    context: Context, numbered: NumberedCall, planned: PlannedRun, seen: Observation
) -> Outcome:
    """Raises Failure."""
    call, variant = planned.call, planned.variant
    errors = judge(call, seen, variant.mode in call.unconfirmed)
    if seen.aliases and context.asks_cpu:
        with context.on_cpu(numbered):
            if not aliases_on_cpu(call, variant, context.subject.all_kernels):
                raise Failure(Kind.ALIASED, seen.aliases[0])
    kept = seen if call.case.operator else None
    outcome = Outcome(Status.PASS, compared=compared(call, seen), errors=tuple(errors), observation=kept)
    return replace(outcome, readings=like_gpu.departures(call, seen)) if call.on_gpu else outcome


def of_invalid_call(context: Context, numbered: NumberedCall, variant: Variant, run: Execution) -> Outcome:
    sample = numbered.call.sample
    if run.error is None:
        text = "accepted invalid arguments"
    elif sample and sample.errors and not isinstance(run.error, sample.errors):
        wanted = " or ".join(kind.__name__ for kind in sample.errors)
        text = f"raised {type(run.error).__name__} instead of {wanted}: {run.error}"
    else:
        return Outcome(Status.PASS)
    kernels = context.device.own_kernels(run.launches, context.subject.kernels)
    return context.failed(context.step(numbered, variant), Failure(Kind.ACCEPTED, text), kernels)


def of_rewrite(context: Context, numbered: NumberedCall, variant: Variant, run: Execution) -> Outcome | None:
    """A failure, if the call's passes did not bring in the kernels under test."""
    ran = dict.fromkeys(launch.kernel for launch in run.launches if not launch.is_plumbing)
    if not (absent := [kernel for kernel in context.subject.kernels if kernel not in ran]):
        return None
    passes = ", ".join(numbered.call.case.passes)
    text = f"{passes} did not bring in {', '.join(absent)}. These ran: {', '.join(ran) or 'none'}"
    return context.failed(context.step(numbered, variant), Failure(Kind.MISSING, text), [])


def passed(count: int, errors: Iterable[Error], results: Sequence[Expectation] = ()) -> Outcome:
    """Of a call that was right in so many elements. That proves nothing if zeros would have been too."""
    if any(result.is_too_loose() for result in results):
        return Outcome(Status.TOO_LOOSE, TOO_LOOSE)
    is_telling = any(result.tells_gross_errors() for result in results)
    return Outcome(Status.PASS, compared=count, errors=tuple(errors), tells_gross_errors=is_telling)


def of_call(call: Call, runs: Sequence[Outcome]) -> Outcome:
    return replace(_decisive(call, runs), call=call.description, **_facts_of(runs))


def without_verdict(runs: Sequence[Outcome]) -> Outcome:
    """What the runs showed on the way, with nothing said of their call."""
    return Outcome(**_facts_of(runs))


def _decisive(call: Call, runs: Sequence[Outcome]) -> Outcome:
    if wrong := [run for run in runs if run.problems]:
        errors = tuple(error for run in wrong for error in run.errors)
        return Outcome(wrong[0].status, problems=_distinct(wrong), errors=errors)
    if any(run.ending for run in runs):
        return Outcome()
    alike = next(
        filter(None, ([run for run in runs if run.status is each] for each in _PRECEDENCE)), [_NO_VARIANT]
    )
    if alike[0].status is not Status.PASS:
        return alike[-1]
    outcome = passed(alike[0].compared, (error for run in alike for error in run.errors), under_test(call))
    return replace(outcome, observation=alike[0].observation) if alike[0].observation else outcome


def _facts_of(runs: Sequence[Outcome]) -> dict:
    return {
        "subject": next((run.subject for run in reversed(runs) if run.subject), None),
        "dispatches": tuple(each for run in runs for each in run.dispatches),
        "lost": tuple(each for run in runs for each in run.lost),
        "readings": tuple(each for run in runs for each in run.readings),
        "ending": next((run.ending for run in runs if run.ending), None),
    }


def _distinct(runs: Sequence[Outcome]) -> tuple[Problem, ...]:
    """One fault shows in every mode, and is reported once."""
    found: list[Problem] = []
    for problem in (problem for run in runs for problem in run.problems):
        is_apart = not problem.run or problem.run.given_forward
        if is_apart or not any(_is_alike(problem, earlier) for earlier in found):
            found.append(problem)
    return tuple(found)


def _is_alike(problem: Problem, earlier: Problem) -> bool:
    """Whether the same fault may account for both."""
    telling = {Kind.RAISED, Kind.OVERWROTE, Kind.SHAPE, Kind.DTYPE}
    return {problem.kind} & telling == {earlier.kind} & telling and set(problem.named) <= set(earlier.named)
