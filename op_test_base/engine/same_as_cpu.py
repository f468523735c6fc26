"""Whether a run that went wrong did just what Paddle's CPU does. Only then is it an expected failure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.memory import unwritten_elements
from op_test_base.core.call import Call, Expectation, Observation
from op_test_base.core.variant import Variant
from op_test_base.engine.executor import Execution
from op_test_base.engine.on_cpu import SINGLE_FOR_HALVES, run_on_cpu
from op_test_base.oracle.compare import Difference, Expected
from op_test_base.oracle.errors import element_errors
from op_test_base.oracle.judge import is_right
from op_test_base.oracle.tolerance import Rule

# A device may compute in a wider dtype, and the CPU has no kernel for many narrow ones.
_WIDER = (
    SINGLE_FOR_HALVES,
    dict.fromkeys(("uint8", "int8", "int16"), "int32"),
    dict.fromkeys(("uint8", "int8", "int16", "int32"), "int64"),
)
_BACKGROUND = re.compile(r"\(at \S+:\d+\)|\b(b?float|u?int|complex)\d*\b|\d+")


def is_same_as_cpu(
    call: Call, variant: Variant, ending: Exception | Observation, kernels: Sequence[str], in_halves: bool
) -> bool:
    for run, types in runs_on_cpu(call, variant, kernels, in_halves or isinstance(ending, Exception)):
        if isinstance(ending, Exception):
            if run.error and _gist(ending) == _gist(run.error):
                return True
        elif not run.error and _agrees(call, ending, _narrowed(run.seen[0], ending, types)):
            return True
    return False


def with_unwritten_filled(call: Call, seen: Observation) -> Observation:
    """With the right value in each element that still holds what the guard bands put into its memory."""

    def filled(expected: Expectation | None, got: np.ndarray | None) -> np.ndarray | None:
        if not expected or expected.values is None or got is None or got.shape != expected.shape:
            return got
        return np.where(unwritten_elements(got), dtypes.narrow(expected.values, got.dtype), got)

    outputs = [*map(filled, call.outputs, seen.outputs), *seen.outputs[len(call.outputs) :]]
    gradients = {at: filled(call.gradients.get(at), got) for at, got in seen.gradients.items()}
    return replace(seen, outputs=outputs, gradients=gradients)


def runs_on_cpu(
    call: Call, variant: Variant, kernels: Sequence[str], in_halves: bool = False
) -> Iterator[tuple[Execution, dict[str, str]]]:
    """In the call's own dtypes and in wider ones. The CPU's few half kernels have defects of their own."""
    given = {array.dtype.name for array in call.case.inputs}
    as_given: list[dict[str, str]] = [{}] if in_halves or given.isdisjoint(dtypes.HALVES) else []
    for types in (*(each for each in _WIDER if given & each.keys()), *as_given):
        yield run_on_cpu(call.case, variant, kernels, types), types


def _gist(error: Exception) -> tuple[type, list[str]]:
    text = str(error).rpartition("Error Message Summary")[2]
    return type(error), _BACKGROUND.sub("", text).split()


def _narrowed(theirs: Observation, ours: Observation, types: dict[str, str]) -> Observation:
    def narrow(array: np.ndarray | None, like: np.ndarray | None) -> np.ndarray | None:
        is_wider = array is not None and like is not None and types.get(like.dtype.name) == array.dtype.name
        return dtypes.narrow(array, like.dtype) if is_wider else array  # type: ignore[arg-type, union-attr]

    outputs = [*map(narrow, theirs.outputs, ours.outputs), *theirs.outputs[len(ours.outputs) :]]
    gradients = {at: narrow(array, ours.gradients.get(at)) for at, array in theirs.gradients.items()}
    return replace(theirs, outputs=outputs, gradients=gradients)


def _agrees(call: Call, ours: Observation, theirs: Observation) -> bool:
    """The CPU is wrong, and each element of the device's is either right or the CPU's."""
    if len(ours.outputs) != len(theirs.outputs) or not set(ours.damaged) <= set(theirs.damaged):
        return False
    outputs = zip(call.outputs, ours.outputs, theirs.outputs)
    gradients = ((call.gradients.get(at), got, theirs.gradients[at]) for at, got in ours.gradients.items())
    return (
        not is_right(call, theirs)
        and all(_is_right_or_alike(*each) for each in (*outputs, *gradients))
        and (_is_valid(call, ours) or all(map(_is_alike, ours.outputs, theirs.outputs)))
    )


def _is_valid(call: Call, seen: Observation) -> bool:
    try:
        if call.verify:
            call.verify(seen)
    except AssertionError:
        return False
    return True


def _is_right_or_alike(
    expected: Expectation | None, got: np.ndarray | None, theirs: np.ndarray | None
) -> bool:
    if expected is None or _accepts(expected, got):
        return True
    if got is None or theirs is None or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return _is_alike(got, theirs)
    assert isinstance(expected, Expected)
    values, allowed = expected.bounds()
    is_near = element_errors(dtypes.widen(got), **expected.comparison(values)) <= allowed
    # Each of the two has its own rounding, also where the right result would have none.
    rule = expected.rule if expected.allowed else Rule.of(expected.dtype)
    like = replace(expected, values=dtypes.widen(theirs), undecided=is_near, find_kinks=None, _accepted=None)
    like.rule = replace(rule, allowed=2 * rule.allowed)
    return (theirs.shape, theirs.dtype) == (got.shape, got.dtype) and _accepts(like, got)


def _is_alike(got: np.ndarray | None, theirs: np.ndarray | None) -> bool:
    if got is None or theirs is None:
        return got is theirs
    return _accepts(Expected(theirs.shape, theirs.dtype, dtypes.widen(theirs), Rule.of(theirs.dtype)), got)


def _accepts(expected: Expectation, got: np.ndarray | None) -> bool:
    try:
        expected.judge(got)
    except Difference:
        return False
    return True
