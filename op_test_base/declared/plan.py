"""What one generated test will run: its samples, as Trials with their expected results."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from op_test_base.declared import defects
from op_test_base.declared.gradients import BUILDERS, DifferentiatedCall
from op_test_base.declared.make import Make, seed_of
from op_test_base.engine.accuracy import Accuracy
from op_test_base.engine.trial import Trial
from op_test_base.modes.dygraph import handles_empty_tensors
from op_test_base.records import settings
from op_test_base.records.sample import Sample

if TYPE_CHECKING:
    from op_test_base.op_test import OpTest

_RANDOM_SAMPLES = 3
_SECOND_ORDER = ("_double_grad", "_grad_grad")
_PLANS_KEPT = 48  # running a test again, as mutation testing does, then needs no new references


@dataclass(frozen=True)
class Plan:
    trials: list[Trial]
    relaxed: list[str]
    refused: list[str]  # labels of the samples that were left out since this Paddle takes no empty tensors


def kernels_of(test_class: type[OpTest], check: str) -> tuple[str, ...]:
    """The declared kernels that a kind of check puts under test."""
    declared = tuple(test_class.kernels)
    second = tuple(kernel for kernel in declared if kernel.endswith(_SECOND_ORDER))
    first = tuple(kernel for kernel in declared if kernel.endswith("_grad") and kernel not in second)
    forward = tuple(kernel for kernel in declared if kernel not in first + second)
    if not forward:  # a gradient kernel that `api` calls directly
        forward, first, second = declared, (), ()
    if test_class.second_order and not second:  # Paddle composes it of first-order kernels
        second = first
    return {"grad": first, "second_grad": second}.get(check, forward)


def class_seed(test_class: type, *names: str) -> int:
    # The module's own name differs between unittest discovery and pytest; its last part does not.
    module = PurePath(test_class.__module__.replace(".", "/")).name
    return seed_of(module, test_class.__qualname__, *names)


def samples_of(test: OpTest, check: str, dtype: str, stream: str = "") -> Iterator[Sample]:
    make = Make(dtype, class_seed(type(test), check, dtype, stream), gradient=check.endswith("grad"))
    yield from test.samples(make)
    if test.random_sample is not None and settings.level() != "quick":
        for _ in range(_RANDOM_SAMPLES):
            sample = test.random_sample(make)
            yield sample.named(sample.label or "random")


def plan(test_class: type[OpTest], check: str, dtype: str, defect: str | None = None) -> Plan:
    """With `defect`, only the samples that it covers; without, all but those of any defect."""
    circumstances = (settings.level(), settings.seed(), os.environ.get(settings.DEVICE_FILE))
    return _plan(test_class, check, dtype, defect, circumstances)  # type: ignore[arg-type]


@lru_cache(maxsize=_PLANS_KEPT)
def _plan(
    test_class: type[OpTest], check: str, dtype: str, defect: str | None, circumstances: object
) -> Plan:
    test = test_class()
    quick = settings.level() == "quick" and defect is None
    listed = [
        entry
        for entry in defects.of_class(test_class)
        if entry.concerns(check, dtype) or entry.name == defect
    ]
    accuracy = Accuracy(kernels_of(test_class, "output") + kernels_of(test_class, check), dtype)
    rng = np.random.default_rng(class_seed(test_class, check, dtype, "cotangents"))
    decoys = () if quick else samples_of(test, check, dtype, "decoys")

    refused: list[str] = []

    def is_wanted(label: str, mode: str) -> bool:
        covering = [entry.name for entry in listed if entry.covers(label, mode)]
        return defect in covering if defect else not covering

    def trials() -> Iterator[Trial]:
        needs_overflow = check == "grad" and not quick and defect is None
        for sample, decoy in zip(
            samples_of(test, check, dtype), itertools.chain(decoys, itertools.repeat(None))
        ):
            if not any(is_wanted(sample.label, mode) for mode in sample.modes or test.modes):
                continue
            call = DifferentiatedCall(test, sample, dtype, accuracy, rng, decoy)
            if not handles_empty_tensors() and call.has_empty_tensor():
                refused.append(sample.label)
                continue
            for trial in itertools.chain(
                BUILDERS[check](call), call.overflow_trials() if needs_overflow else ()
            ):
                needs_overflow &= trial.form != "overflow"
                if modes := tuple(mode for mode in trial.modes if is_wanted(sample.label, mode)):
                    yield replace(trial, modes=modes)

    chosen = list(itertools.islice(trials(), len(kernels_of(test_class, check)) if quick else None))
    return Plan(chosen, list(dict.fromkeys(accuracy.reasons)), refused)
