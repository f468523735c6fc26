"""Hold a model's run on the device against its run on the CPU, as a whole."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from op_test_base.capture.distance import distance
from op_test_base.formats.model import Comparison, FirstStep, Outline, Sampled

PERTURBED_RUNS = 3
_MARGIN = 4  # times the farthest that a perturbed run has moved


def compared(device: Outline, cpu: Outline | None, perturbed: Generator[Outline, None, None]) -> Comparison:
    """Of a run in which every judged call was right. `perturbed` is run only as far as it is needed."""
    if not device.steps:
        return Comparison(gaps=["the script made no step"])
    if cpu is None or cpu.has_failed:
        return Comparison(gaps=["the script fails on the CPU, so the run has nothing to be held against"])
    with contextlib.closing(perturbed):
        first = _first_step(device, cpu, perturbed)
    gaps = list(_other_course(device, cpu))[:1]
    if first and first.distance > first.allowed:
        gaps.append(
            f"in the first step, {first.result} is {first.distance:.1e} off the CPU's, "
            f"and rounding explains {first.allowed:.1e}"
        )
    return Comparison(first, gaps)


def _other_course(device: Outline, cpu: Outline) -> Iterator[str]:
    if device.steps != cpu.steps:
        yield f"the script made {device.steps} steps on the device and {cpu.steps} on the CPU"
    for where in {**cpu.calls, **device.calls}:
        ours, theirs = device.calls.get(where, {}), cpu.calls.get(where, {})
        # For one and the same line, Paddle may choose other operators on a device.
        if ours != theirs and (ours.keys() == theirs.keys() or not (ours and theirs)):
            op = next(op for op in {**ours, **theirs} if ours.get(op) != theirs.get(op))
            yield (
                f"{where or 'the script'} called {op} {ours.get(op, 0):,} times on the device "
                f"and {theirs.get(op, 0):,} on the CPU"
            )


def _first_step(device: Outline, cpu: Outline, perturbed: Iterator[Outline]) -> FirstStep | None:
    found = [
        FirstStep(name, _distance(result, cpu.results[name]), result.tolerance)
        for name, result in device.results.items()
        if name in cpu.results
    ]
    while any(each.distance > each.allowed for each in found) and (other := next(perturbed, None)):
        for at, each in enumerate(found):
            if (moved := other.results.get(each.result)) and _is_alike(moved, cpu.results[each.result]):
                spread = _MARGIN * _distance(moved, cpu.results[each.result])
                found[at] = replace(each, allowed=max(each.allowed, spread))
    return max(found, key=lambda each: each.distance / each.allowed, default=None)


def _distance(got: Sampled, wanted: Sampled) -> float:
    is_comparable = len(got.values) == len(wanted.values)
    return distance(np.array(got.values), np.array(wanted.values)) if is_comparable else 1.0


def _is_alike(one: Sampled, other: Sampled) -> bool:
    """A perturbation that leaves an operator's domain shows nothing of rounding."""
    return bool(np.isfinite(one.values).all()) or not np.isfinite(other.values).all()
