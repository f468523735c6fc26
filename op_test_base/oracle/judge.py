"""Hold what one run of a call gave against what it should give."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from op_test_base.core.call import Call, Expectation, Observation
from op_test_base.core.outcome import Error
from op_test_base.core.vocabulary import Kind
from op_test_base.oracle.compare import Difference

_MOST_MESSAGE = 1500


@dataclass
class Failure(Exception):
    """What is wrong with a run, before anything is known of whose fault it is."""

    kind: Kind
    text: str
    is_forward: bool = False  # an output, as opposed to a gradient
    tensor: str = ""
    error: Error | None = None
    details: dict[str, Any] = field(default_factory=dict)  # fields of a Mismatch

    @classmethod
    def raised(cls, error: BaseException) -> Failure:
        text = str(error).strip().removeprefix("In user code:").strip()  # a program's stack, which is empty
        return cls(Kind.RAISED, f"raised {type(error).__name__}: {text[-_MOST_MESSAGE:]}")


def judge(call: Call, seen: Observation, may_omit: bool = False) -> list[Error]:
    """The error and the error allowed, in units, of each tensor under test. Raises Failure.

    With `may_omit`, absent outputs are not judged: a function may return fewer than its operator.
    """
    count, expected_count = len(seen.outputs), len(call.outputs)
    if count < expected_count or (count > expected_count and not call.verify):
        raise Failure(Kind.MISSING, f"returned {count} tensors, expected {expected_count}", True)
    names = call.output_names or range(expected_count)
    errors = [
        compare(expected, got, f"output {name}", is_forward=True)
        for name, expected, got in zip(names, call.outputs, seen.outputs)
        if expected and not (may_omit and got is None)
    ]
    if call.verify:
        try:
            call.verify(seen)
        except AssertionError as error:
            raise Failure(Kind.INVALID, f"is not a valid result: {str(error).strip()}", True) from None
    if call.case.wrt:
        errors = [
            compare(expected, got, f"the gradient of input {call.case.names[position]}")
            for position, got in seen.gradients.items()
            if (expected := call.gradients.get(position)) and not _is_left_out(expected, got)
        ]
    if seen.damaged:
        raise Failure(Kind.OVERWROTE, f"overwrote {seen.damaged[0]}")
    return errors


def is_right(call: Call, seen: Observation, may_omit: bool = False) -> bool:
    try:
        judge(call, seen, may_omit)
    except Failure:
        return False
    return True


def compare(expected: Expectation, got: np.ndarray | None, name: str, is_forward: bool = False) -> Error:
    try:
        return expected.judge(got), expected.allowed
    except Difference as difference:
        units = None if difference.units is None else (difference.units, expected.allowed)
        raise Failure(
            difference.kind, f"{name} {difference}", is_forward, name, units, difference.details
        ) from None


def under_test(call: Call) -> list[Expectation]:
    """In a check of gradients, the outputs only show whose fault a failure is."""
    return list(call.gradients.values()) if call.case.wrt else list(filter(None, call.outputs))


def compared(call: Call, seen: Observation) -> int:
    """How many elements of the device's results a run that passed was held to."""
    if call.case.wrt:
        return sum(
            call.gradients[at].compared
            for at, got in seen.gradients.items()
            if got is not None and at in call.gradients
        )
    verified = sum(got.size for got in seen.outputs if got is not None) if call.verify else 0
    return max(verified, sum(expected.compared for expected in under_test(call)))


def _is_left_out(expected: Expectation, got: np.ndarray | None) -> bool:
    """Paddle leaves out a gradient that is zero by construction."""
    return got is None and expected.values is not None and not expected.values.any()
