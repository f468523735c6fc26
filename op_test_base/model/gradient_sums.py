"""Paddle's own arithmetic in a backward pass: it adds up the gradients that are sent to one tensor."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.capture.invocation import Invocation
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import Origin
from op_test_base.engine import outcomes
from op_test_base.model.judge import Judge, Pass
from op_test_base.model.random_draws import Unjudgeable
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.judge import Failure, compare


@dataclass
class Addition(Invocation):
    """Of all its tensors, one after the other."""

    def apply(self, tensors: Sequence[Any], retype: Mapping[str, str] | None = None) -> list[Any]:
        return [functools.reduce(lambda total, term: total + term, tensors)]


def pass_of(terms: Sequence[np.ndarray], origin: Origin, name: str) -> Pass:
    """With fewer than two terms, nothing is added: the gradient is filled in."""
    op = facts.ADDS_GRADIENTS if len(terms) > 1 else facts.FILLS_A_GRADIENT
    invocation = Addition(op, [{"tensor": at} for at in range(len(terms))], {})
    stated: list[str | None] = [each.dtype.name for each in terms[:1]]
    return Pass(
        invocation, replace(origin, is_backward=True), name, list(terms), stated=stated, likely_kernels=[op]
    )


def total_of(terms: Sequence[np.ndarray]) -> np.ndarray:
    return sum(map(dtypes.widen, terms[1:]), dtypes.widen(terms[0]))


def held_to(terms: Sequence[np.ndarray], got: np.ndarray) -> Outcome:
    """Raises Failure."""
    dtype = max((each.dtype for each in terms), key=lambda each: float(dtypes.finfo(each).eps))
    rule = Accuracy([facts.ADDS_GRADIENTS], dtype.name).rule(got.dtype)
    if len(terms) == 1 and np.array_equal(terms[0], got):
        return outcomes.passed(got.size, [(0.0, rule.allowed)])

    def spread(_: int) -> np.ndarray:
        """Terms that cancel leave their own rounding."""
        return rule.eps * total_of([np.abs(dtypes.widen(each)) for each in terms]) * np.sqrt(len(terms))

    with np.errstate(all="ignore"):
        expected = Expected(terms[0].shape, got.dtype, total_of(terms), rule, spread)
        return outcomes.passed(
            got.size, [compare(expected, got, "the sum of gradients" if terms[1:] else "the gradient")]
        )


def is_sum(terms: Sequence[np.ndarray], got: np.ndarray) -> bool:
    try:
        return bool(terms and held_to(terms, got))
    except Failure:
        return False


def checked(judge: Judge, this: Pass, got: np.ndarray, is_partial: bool) -> Outcome:
    """With `is_partial`, an unwatched call may have sent a term too. Raises Failure and Unjudgeable."""
    if not is_partial or is_sum(this.arrays, got):
        return held_to(this.arrays, got)
    if len(this.arrays) > 1 and (again := judge.made_again(this)).problems:
        return again
    raise Unjudgeable("it adds a gradient that comes from a call which cannot be watched")
