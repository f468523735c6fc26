"""The test that runs a saved model as it is deployed: whole, rewritten by passes, in `paddle.inference`."""

from __future__ import annotations

import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import Device, cpu
from op_test_base.backend.modes import inference
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.tensors import to_host, to_paddle
from op_test_base.backend.trace import Trace
from op_test_base.capture import catalogue, hooks, saved
from op_test_base.capture.recorder import Recorder
from op_test_base.core.attempt import Step
from op_test_base.core.call import Observation, flatten
from op_test_base.core.launches import Launch
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import Origin, call_hash
from op_test_base.core.spelling import shown, signature
from op_test_base.core.subject import Subject
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode, ReferenceKind
from op_test_base.engine import outcomes
from op_test_base.engine.conclusion import Unproven
from op_test_base.formats.model import Job
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.judge import Failure, compare
from op_test_base.oracle.rounding import Rounding
from op_test_base.oracle.tolerance import UNITS
from op_test_base.sources.captured import calls
from op_test_base.sources.device_test_case import DeviceTestCase

__unittest = __tracebackhide__ = True


def run(test: DeviceTestCase, job: Job) -> None:
    with test._reporting():
        checker, result = test._checker(Subject()), test._tally.result
        checker.require_kernels()
        context = checker.context
        if context.attempt.fatal:
            return checker.add(Outcome.of_problem(context.attempt.fatal[0]))
        model = saved.load(catalogue.source(job.source, job.working_folder), job.shapes)
        mode = Mode.LEGACY if model.is_legacy else Mode.STATIC
        result.reference, result.modes = ReferenceKind.PADDLE_CPU, [mode.value]
        sample = f"paddle.inference({signature(**{name: shown(each) for name, each in model.feed.items()})})"
        origin = Origin(line=f"{model.source.path.name}, in paddle.inference")
        step = Step([], None, sample, call_hash(context.name, ""), [], Variant(mode), 0, origin=origin)
        with context.watchdog.taking(step, None), Trace() as trace:
            seen = _predicted(model, context.device, trace, mode)
        kernels = context.device.own_kernels(trace.launches())
        try:
            if isinstance(seen, Exception):
                raise Failure.raised(seen)
            outcome = judged(model, seen, trace.launches())
        except Failure as failure:
            outcome = context.failed(step, failure, [], trace.output() if failure.kind is Kind.RAISED else "")
            outcome = replace(
                outcome, problems=(outcome.problems[0].suspecting(kernels),)
            )  # or a pass is wrong
        checker.add(outcome)
        doubt = None if kernels else "paddle.inference launched no kernel of the device"
        checker.conclude(Unproven.IS_SKIPPED, doubt, doubt or "its results have no elements")


def _predicted(model: saved.Model, device: Device, trace: Trace, mode: Mode) -> Observation | Exception:
    with tempfile.NamedTemporaryFile() as no_weights:
        weights = model.source.weights if model.source.weights.exists() else Path(no_weights.name)
        try:
            config = inference.configured(model.source.path, weights, device)
            return inference.predict(
                config, {name: to_paddle(each) for name, each in model.feed.items()}, trace, mode
            )
        except Exception as error:  # the plugin's
            return error


def raised(error: Exception) -> NoReturn:
    raise Failure.raised(error)


def judged(model: saved.Model, seen: Observation, launches: list[Launch]) -> Outcome:
    """Roundings add up like a random walk: N calls are allowed the root of N times the error of one."""
    inputs = list(map(dtypes.widen, model.feed.values()))
    right = _on_cpu(model, inputs)
    if len(seen.outputs) != len(right):
        raise Failure(Kind.MISSING, f"returned {len(seen.outputs)} tensors, expected {len(right)}")
    coarsest = calls.coarsest([*model.feed.values(), *model.weights.values(), *right])
    accuracy = Accuracy([each.kernel for each in launches], coarsest)
    rule = accuracy.rule(np.dtype(coarsest))
    growth = math.sqrt(sum(not each.is_plumbing for each in launches) or 1)
    wide = list(map(dtypes.widen, right))

    def compute(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return list(map(dtypes.widen, _on_cpu(model, arrays)))

    def undecided(at: int) -> np.ndarray:
        """The choices, such as the best class, that go another way when the inputs move by the tolerance."""
        rng, reach = np.random.default_rng(0), UNITS * growth * rule.eps
        found = np.zeros(wide[at].shape, bool)
        for _ in range(4):
            moved = [
                each * rng.uniform(1 - reach, 1 + reach, each.shape) if each.dtype.kind == "f" else each
                for each in inputs
            ]
            other = compute(moved)[at]
            found |= other != wide[at] if other.shape == found.shape else False
        return found

    rounding = Rounding(compute, inputs, wide)
    errors, count = [], 0
    for at, (got, array) in enumerate(zip(seen.outputs, right)):
        expected = Expected(array.shape, array.dtype, wide[at], find_kinks=partial(undecided, at))
        if dtypes.is_inexact(array.dtype):
            expected = Expected(
                array.shape,
                array.dtype,
                wide[at],
                rule.loosened(rule.allowed * growth),
                partial(rounding.spread, at, rule.eps),
            )
        errors.append(compare(expected, got, f"output {at}", is_forward=True))
        count += expected.compared
    return replace(outcomes.passed(count, errors), relaxed=tuple(accuracy.reasons))


def _on_cpu(model: saved.Model, arrays: list[np.ndarray]) -> list[np.ndarray]:
    feed = {name: dtypes.narrow(array, like.dtype) for (name, like), array in zip(model.feed.items(), arrays)}
    # Under a watcher, the CPU imitates the kernels in half precision that it lacks.
    with dygraph_on(cpu()), hooks.installed(Recorder(cpu())):
        return list(map(to_host, flatten(saved.evaluate(model, feed))))
