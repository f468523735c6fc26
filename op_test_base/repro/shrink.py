"""Find the failing sample of a declared test, and make it smaller while it fails in the same way."""

from __future__ import annotations

import copy
import unittest
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from op_test_base.declared.gradients import BUILDERS, DifferentiatedCall
from op_test_base.declared.plan import kernels_of, plan
from op_test_base.device import Device, cpu, current
from op_test_base.engine.accuracy import Accuracy
from op_test_base.engine.examine import Examiner
from op_test_base.engine.ledger import KernelFailure, Ledger
from op_test_base.engine.trial import Trial
from op_test_base.op_test import OpTest
from op_test_base.records.evidence import Evidence
from op_test_base.records.sample import Sample

_MOST_ATTEMPTS = 300


@dataclass
class Finding:
    trial: Trial
    message: str
    mode: str
    has_wrong_values: bool


class Shrinker:
    def __init__(self, test_class: type[OpTest], check: str, dtype: str) -> None:
        self._class, self._check, self._dtype = test_class, check, dtype
        self._kernels = kernels_of(test_class, check)

    def first_failure(self, before_each: Callable[[Trial], None]) -> Finding | None:
        """`before_each` can save a sample that is about to kill the process."""
        Ledger(current(), self._kernels, self._dtype, Evidence(), "").require_kernels()
        for trial in plan(self._class, self._check, self._dtype).trials:
            before_each(trial)
            if finding := self._failure(trial, current()):
                return finding
        return None

    def smaller(self, finding: Finding) -> Iterator[Finding]:
        """Ever smaller failing samples."""
        attempts = 0
        while attempts < _MOST_ATTEMPTS:
            for sample, decoy in _cuts(finding.trial):
                attempts += 1
                if found := self._fails_alike(sample, decoy, finding):
                    yield (finding := found)
                    break
            else:
                return

    def _fails_alike(self, sample: Sample, decoy: Sample | None, original: Finding) -> Finding | None:
        accuracy = Accuracy(kernels_of(self._class, "output") + self._kernels, self._dtype)
        call = DifferentiatedCall(
            self._class(), sample, self._dtype, accuracy, np.random.default_rng(0), decoy
        )
        try:
            built = (
                call.overflow_trials() if original.trial.form == "overflow" else BUILDERS[self._check](call)
            )
            trial = next(trial for trial in built if trial.form == original.trial.form)
            trial.modes = original.trial.modes
            found = self._failure(trial, current())
        except Exception:  # the cut arguments no longer fit together
            return None
        if not found or (found.mode, found.has_wrong_values) != (original.mode, original.has_wrong_values):
            return None
        if current().is_cpu:
            return found if found.has_wrong_values else None
        try:
            return None if self._failure(trial, cpu()) else found
        except unittest.SkipTest:  # the CPU lacks the dtype, and cannot tell whether the call is valid
            return found if found.has_wrong_values else None

    def _failure(self, trial: Trial, device: Device) -> Finding | None:
        ledger = Ledger(device, self._kernels, self._dtype, Evidence(), "")
        forward = kernels_of(self._class, "output") if self._check.endswith("grad") else ()
        try:
            Examiner(ledger, forward).examine([trial])
        except KernelFailure as failure:
            mismatch = ledger.evidence.mismatch
            message = str(failure).partition("\n  rerun")[0]
            return Finding(trial, message, failure.mode, bool(mismatch and mismatch.wrong))
        return None


def _cuts(trial: Trial) -> Iterator[tuple[Sample, Sample | None]]:
    """Shorten all axes of one length together, since they often have to agree; then each on its own."""
    assert trial.sample
    sample = trial.sample
    arrays = [array for _, _, array in sample.arrays()]
    others = list(trial.decoy.inputs[: len(arrays)]) if trial.decoy else []
    axes = [(index, axis) for index, array in enumerate(arrays) for axis in range(array.ndim)]
    for length in sorted({size for array in arrays for size in array.shape if size > 1}, reverse=True):
        alike = [(index, axis) for index, axis in axes if arrays[index].shape[axis] == length]
        for group in [alike] + [[one] for one in alike] * (len(alike) > 1):
            for part in (slice(1), slice(length // 2), slice(length // 2, None), slice(length - 1)):
                yield _cut(sample, arrays, group, part), _cut(sample, others, group, part) if others else None


def _cut(sample: Sample, arrays: list[np.ndarray], axes: list[tuple[int, int]], part: slice) -> Sample:
    arrays = list(arrays)
    for index, axis in axes:
        arrays[index] = arrays[index][(slice(None),) * axis + (part,)].copy()
    smaller = copy.copy(sample)
    smaller.args, smaller.kwargs = sample.call(lambda *args, **kwargs: (args, kwargs), arrays)
    return smaller
