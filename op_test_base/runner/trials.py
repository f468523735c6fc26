"""In a worker: describe and run the calls that an explanation asks for."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from op_test_base import dtypes
from op_test_base.backend import current
from op_test_base.backend.errors import Caught
from op_test_base.core.call import Call, Depth, Expectation
from op_test_base.core.draw import Choice, Draw
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Status
from op_test_base.engine.context import Context
from op_test_base.engine.judging import judge_call
from op_test_base.explain.example import Example, Trial
from op_test_base.explain.terms import terms_of
from op_test_base.formats import schema
from op_test_base.operators import facts
from op_test_base.oracle.judge import under_test
from op_test_base.runner.collector import Task
from op_test_base.sampling.choosers import Replay
from op_test_base.sources.declared.expected_failures import of_unchecked_calls
from op_test_base.sources.declared.source import DeclaredSource
from op_test_base.sources.source import source_of


def run(task: Task) -> str:
    """An example for each call, or None where the space or the reference has no such call."""
    assert task.test
    test_class: Any = task.test.test_class
    trial, source = schema.loads(Trial, task.argument), _source(test_class, task.test.method)
    expected_failure = of_unchecked_calls(source.plan)
    context = Context(current(), source.subject, "", task.watchdog, source.runs_on_cpu, expected_failure)
    with source.environment():
        calls = [*(_drawn(source, draw, trial) for draw in trial.draws), *_own(source, trial.places)]
        return schema.dumps_whole([_example(*each, trial, context) if each else None for each in calls])


@functools.lru_cache(maxsize=1)
def _source(test_class: Any, method: str) -> DeclaredSource:
    source = source_of(test_class(method))
    assert isinstance(source, DeclaredSource)
    return source


def _drawn(source: DeclaredSource, draw: Draw, trial: Trial) -> tuple[Call, list[Choice]] | None:
    plan, chooser, variant = source.plan, Replay(draw.choices, trial.budget or float("inf")), trial.variant
    is_plain = variant is None or replace(variant, given_forward=False) == Variant(variant.mode)
    with Caught():  # in the test's own code, or past the budget
        sample = plan.drawn.space.sample(chooser, draw.seed) if plan.drawn.space else None
        call = sample and plan.drawn_call(sample, None, Depth.IN_TURN if is_plain else Depth.EVERY_VARIANT)
        if call and (variant is None or variant.mode in call.modes):
            return replace(call, modes=(variant.mode,)) if variant else call, list(chooser.asked.values())
    return None


def _own(source: DeclaredSource, places: list[int]) -> Iterator[tuple[Call, list[Choice]] | None]:
    calls = itertools.islice(source.plan.calls(), max(places, default=-1) + 1)
    found = {place: call for place, call in enumerate(calls) if place in places}
    return ((found[place], []) if place in found else None for place in places)


def _tells_values(expected: Expectation) -> bool:
    """A real result that is all zeros, as a saturated gradient is, would hide most faults."""
    return not dtypes.is_inexact(expected.dtype) or expected.tells_gross_errors()


def _example(call: Call, choices: list[Choice], trial: Trial, context: Context) -> Example:
    operator = facts.operator_of(trial.kernel)
    arguments = next((each.arguments for each in call.find_operations() if each.name == operator), {})
    example = Example(call.draw, choices, terms_of(arguments, call.traits), call.description, call.elements)
    if trial.variant:
        outcome = judge_call(call, context)
        example.problems, example.has_passed = list(outcome.problems), outcome.status is Status.PASS
        if example.has_passed and outcome.compared:
            example.tells_values = bool(call.verify) or any(map(_tells_values, under_test(call)))
    return example
