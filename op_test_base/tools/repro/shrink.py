"""In a worker: find a failing call, make it smaller while it fails in the same way, and write its script."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from op_test_base.backend import cpu, current
from op_test_base.backend.errors import Caught
from op_test_base.core.call import Call
from op_test_base.core.errors import SetupError
from op_test_base.core.problem import Problem
from op_test_base.core.sample import Sample
from op_test_base.core.vocabulary import Mode, Status
from op_test_base.engine.context import Context
from op_test_base.engine.judging import judge_call
from op_test_base.formats import files, schema
from op_test_base.runner.collector import Task
from op_test_base.sources.source import Recipe, source_of
from op_test_base.tools.repro.script import script

_MOST_ATTEMPTS = 300


def write(task: Task) -> str:
    """A smaller call may kill the process, so each script is put into the folder as it is found."""
    fields, folder = json.loads(task.argument)
    problem, source = schema.load(Problem, fields), source_of(task.case())
    recipe = source.recipe(problem.call) if source and problem.call is not None else None
    if not (source and recipe and problem.run):
        raise SetupError("only captured calls and a declared class's outputs and gradients have reproducers")
    if problem.run.given_forward:
        raise SetupError("this failure shows only on a right forward result; fix the forward kernel first")
    shrinker = Shrinker(recipe, Context(current(), source.subject, watchdog=task.watchdog), problem.run.mode)
    smaller = shrinker.smaller(recipe.call) if problem.status is Status.FAIL else ()
    for number, (call, found) in enumerate(itertools.chain([(recipe.call, problem)], smaller)):
        if (found.kind, found.run and found.run.slug) != (problem.kind, problem.run.slug):
            break
        found = replace(found, blamed=problem.blamed, suspects=problem.suspects)
        message = found.describe(current().name, source.subject.dtype)
        with files.replacing(Path(folder, f"{number:04}.py")) as file:
            file.write(script(recipe, call, message, problem.run, problem.kind))
    return ""


class Shrinker:
    """`mode` is that of the failure which is sought."""

    def __init__(self, recipe: Recipe, context: Context, mode: Mode) -> None:
        self._recipe, self._context, self._mode = recipe, context, mode

    def smaller(self, call: Call) -> Iterator[tuple[Call, Problem]]:
        """Ever smaller calls that fail as this one does."""
        original, attempts = self._problem(call, self._context), iter(range(_MOST_ATTEMPTS))
        while original:
            tried = (self._fails_alike(*cut, call, original) for cut, _ in zip(_cuts(call), attempts))
            if not (found := next(filter(None, tried), None)):
                return
            call = found[0]
            yield found

    def _fails_alike(
        self, sample: Sample, warm_up: Sample | None, model: Call, original: Problem
    ) -> tuple[Call, Problem] | None:
        found, subject = None, self._context.subject
        with Caught():  # the cut arguments may no longer fit together
            call = self._recipe.like(model, sample, warm_up)
            found = self._problem(call, self._context)
        if (
            not found
            or _symptoms(found) != _symptoms(original)
            or not set(found.traits) <= set(original.traits)
        ):
            return None
        if self._context.asks_cpu and cpu().has(subject.kernels[0], subject.dtype):
            outcome = judge_call(call, replace(self._context, device=cpu()))
            if not outcome.ending:  # else the CPU lacks something, and cannot tell
                return None if any(map(self._is_in_mode, outcome.problems)) else (call, found)
        return (call, found) if found.mismatch and found.mismatch.wrong else None

    def _problem(self, call: Call, context: Context) -> Problem | None:
        return next(filter(self._is_in_mode, judge_call(call, context).problems), None)

    def _is_in_mode(self, problem: Problem) -> bool:
        return problem.run is not None and problem.run.mode is self._mode


def _symptoms(problem: Problem) -> tuple[object, ...]:
    """Two faults of one kernel rarely agree in all of these."""
    mismatch = problem.mismatch
    if not (mismatch and mismatch.worst):
        words = "".join(filter(str.isalpha, problem.message.partition("\n")[0]))
        return problem.kind, problem.run, problem.blamed, words
    got = [complex(each["got"].replace("True", "1").replace("False", "0")) for each in mismatch.worst]
    is_lost = not all(math.isfinite(abs(value)) for value in got)
    return problem.kind, problem.run, problem.blamed, mismatch.tensor, is_lost, not any(got)


def _cuts(call: Call) -> Iterator[tuple[Sample, Sample | None]]:
    """Shorten all axes of one length together, since they often have to agree; then each on its own.

    No cut takes more than half, so that it cannot leap from the sizes of one fault to those of another.
    """
    assert call.sample
    sample = call.sample
    arrays = [array for _, _, array in sample.arrays()]
    others = list(call.warm_up.inputs[: len(arrays)]) if call.warm_up else []
    axes = [(index, axis) for index, array in enumerate(arrays) for axis in range(array.ndim)]
    for length in sorted({size for array in arrays for size in array.shape if size > 1}, reverse=True):
        alike = [(index, axis) for index, axis in axes if arrays[index].shape[axis] == length]
        for group in [alike] + [[one] for one in alike] * (len(alike) > 1):
            for part in (slice(length // 2), slice(length // 2, None), slice(length - 1)):
                yield _cut(sample, arrays, group, part), _cut(sample, others, group, part) if others else None


def _cut(sample: Sample, arrays: list[np.ndarray], axes: list[tuple[int, int]], part: slice) -> Sample:
    arrays = list(arrays)
    for index, axis in axes:
        arrays[index] = arrays[index][(slice(None),) * axis + (part,)].copy()
    return sample.with_arrays(arrays)
