"""In a worker: find a failing call, make it smaller while it fails in the same way, and write its script."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import math
import unittest
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from op_test_base.backend import Device, cpu, current
from op_test_base.core.call import Call, Form
from op_test_base.core.errors import SetupError
from op_test_base.core.evidence import Evidence
from op_test_base.core.problem import Problem
from op_test_base.core.sample import Sample
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Mode, Status
from op_test_base.engine.examiner import Examiner
from op_test_base.engine.session import Session, Stop
from op_test_base.formats import files, schema
from op_test_base.model import suite
from op_test_base.sources.declared import bodies
from op_test_base.sources.declared.description import Check, Declared, forward_kernels, kernels_of
from op_test_base.sources.declared.plan import Plan
from op_test_base.tools.repro.script import captured_body, declared_body, declared_verify, script
from op_test_base.tools.repro.source import Source

_MOST_ATTEMPTS = 300


def write(test: Any, request: str) -> str:
    """A smaller call may kill the process, so each script is put into the folder as it is found."""
    fields, folder = json.loads(request)
    problem, method = schema.load(Problem, fields), getattr(test, test._testMethodName)
    body = getattr(method, "body", None)
    if body not in (bodies.run_check, suite.replay_all) or problem.call is None or not problem.run:
        raise SetupError("only captured calls and a declared class's outputs and gradients have reproducers")
    if problem.run.given_forward:
        raise SetupError("this failure shows only on a right forward result; fix the forward kernel first")
    shrinker = _Captured(test) if body is suite.replay_all else _Declared(test, *method.arguments)
    call, shrinker.mode = shrinker.call(problem.call), problem.run.mode
    smaller = shrinker.smaller(call) if problem.status is Status.FAIL else ()
    for number, (each, found) in enumerate(itertools.chain([(call, problem)], smaller)):
        if each is not call and found.fingerprint.split("-")[2:] != problem.fingerprint.split("-")[2:]:
            break
        found.blamed, found.suspects = problem.blamed, problem.suspects
        message = found.describe(current().name, method.subject.dtype)
        with files.replacing(Path(folder, f"{number:04}.py")) as file:
            parts = partial(shrinker.body, each), partial(shrinker.verify, each)
            file.write(script(*parts, shrinker.kernels, each, message, problem.run, problem.kind))
    return ""


class Shrinker(ABC):
    def __init__(self, subject: Subject, forward: Sequence[str]) -> None:
        self._subject, self._forward = subject, forward
        self.kernels = forward or subject.kernels
        self.mode: Mode | None = None  # that of the failure which is sought

    @abstractmethod
    def call(self, number: int) -> Call:
        """By its place among the calls of the test."""

    @abstractmethod
    def body(self, call: Call, source: Source) -> str:
        """Of the script's function that makes the call."""

    def verify(self, call: Call, source: Source) -> str:
        """The body of the script's function that asserts what values cannot say."""
        return "pass"

    @abstractmethod
    def _like(self, model: Call, sample: Sample, warm_up: Sample | None) -> Call: ...

    def smaller(self, call: Call) -> Iterator[tuple[Call, Problem]]:
        """Ever smaller calls that fail as this one does."""
        original, attempts = self._problem(call, current()), iter(range(_MOST_ATTEMPTS))
        while original:
            tried = (self._fails_alike(*cut, call, original) for cut, _ in zip(_cuts(call), attempts))
            if not (found := next(filter(None, tried), None)):
                return
            call = found[0]
            yield found

    def _fails_alike(
        self, sample: Sample, warm_up: Sample | None, model: Call, original: Problem
    ) -> tuple[Call, Problem] | None:
        try:
            call = self._like(model, sample, warm_up)
            found = self._problem(call, current())
        except Exception:  # the cut arguments no longer fit together
            return None
        if (
            not found
            or _symptoms(found) != _symptoms(original)
            or not set(found.traits) <= set(original.traits)
        ):
            return None
        is_comparison = bool(found.mismatch and found.mismatch.wrong)
        with contextlib.suppress(unittest.SkipTest, Stop):  # the CPU lacks the dtype, and cannot tell
            if not current().is_cpu and cpu().has(self._subject.kernels[0], self._subject.dtype):
                return None if self._problem(call, cpu()) else (call, found)
        return (call, found) if is_comparison else None

    def _problem(self, call: Call, device: Device) -> Problem | None:
        session = Session(device, self._subject, Evidence(), "", self._forward)
        Examiner(session).examine([call])
        return next(
            (each for each in session.evidence.problems if self.mode in (None, each.run and each.run.mode)),
            None,
        )


class _Declared(Shrinker):
    def __init__(self, test: Declared, check: Check, dtype: str) -> None:
        super().__init__(Subject(kernels_of(type(test), check), dtype), forward_kernels(type(test), check))
        self._test, self._check, self._plan = test, check, Plan(type(test), check, dtype)
        self.kernels = test.kernels

    def call(self, number: int) -> Call:
        return next(itertools.islice(self._plan.calls(), number, None))

    def body(self, call: Call, source: Source) -> str:
        return declared_body(self._test, call, source)

    def verify(self, call: Call, source: Source) -> str:
        return declared_verify(self._test, call, source)

    def _like(self, model: Call, sample: Sample, warm_up: Sample | None) -> Call:
        builder = self._plan.builder(sample, "smaller", model.depth, warm_up)
        assert builder
        built = (
            builder.extreme_upstreams() if model.form is Form.EXTREME_UPSTREAM else builder.of(self._check)
        )
        return next(call for call in built if call.form is model.form)


class _Captured(Shrinker):
    def __init__(self, test: suite.Captured) -> None:
        super().__init__(test.replays[0].subject, test.forward_kernels)
        self._replays = test.replays

    def call(self, number: int) -> Call:
        self._replay, call = next(itertools.islice(suite.built(self._replays, lambda _: None), number, None))
        self._invocation = self._replay.draw()[0]
        return call

    def body(self, call: Call, source: Source) -> str:
        return captured_body(self._invocation, self._replay.updated, call, source)

    def _like(self, model: Call, sample: Sample, warm_up: Sample | None) -> Call:
        return self._replay.on(self._invocation, sample.args)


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
    smaller = copy.copy(sample)
    smaller.args, smaller.kwargs = sample.call(lambda *args, **kwargs: (args, kwargs), arrays)
    return smaller
