"""A call that was made to learn about a failure. It crosses between the worker and the controller."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from op_test_base.core.draw import Choice, Draw
from op_test_base.core.problem import Problem
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind
from op_test_base.explain.terms import Value

Symptom = tuple[Kind | None, str]


@dataclass(frozen=True)
class Trial:
    """Describe these draws, or the test's own calls in these places. With a variant, also run them."""

    kernel: str
    draws: list[Draw] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    variant: Variant | None = None
    budget: float = 0.0  # on the product of a draw's lengths; 0 is none


@dataclass
class Example:
    draw: Draw | None = None
    choices: list[Choice] = field(default_factory=list)
    terms: dict[str, Value] = field(default_factory=dict)
    description: str = ""
    elements: int = 0
    problems: list[Problem] = field(default_factory=list)
    has_passed: bool = False
    compared: int = 0
    is_all_zeros: bool = False  # its right result, within the tolerance


def symptom(problem: Problem) -> Symptom:
    """One fault gives errors of any size, but an error message that differs only in its numbers."""
    if problem.kind and (problem.kind.is_of_values or problem.kind is Kind.INVALID):
        return Kind.VALUES, ""
    text = problem.message.rpartition("Error Message Summary")[2].partition("the process wrote")[0]
    words = re.findall(r"[A-Za-z_]{3,}", text) if problem.kind is Kind.RAISED else []
    return problem.kind, " ".join(words[:8])
