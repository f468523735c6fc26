"""The comparisons of which a condition is built, and the search for the simplest that fit some calls."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from op_test_base.explain.terms import FILLED, GIVEN, TRAITS, Value

Terms = Mapping[str, Value]
_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    ">=": operator.ge,
    "<=": operator.le,
}
_MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 3, 5, 6, 7, 9, 10, 11, 12, 13)
_OF_VALUES = (".min", ".max", ".absmax")
_USUAL_AXIS = re.compile(r"shape\[(-1|-2|0|1)\]")


@dataclass(frozen=True)
class Clause:
    """`term`, or its remainder, is compared with `value`, or with the term `other`."""

    term: str
    relation: str
    value: Value = 0
    modulus: int = 0
    other: str = ""

    def holds(self, terms: Terms) -> bool:
        if self.term.endswith(FILLED):
            size = terms.get(self.term.removesuffix(FILLED), terms.get(self.term))
            return size is not None and bool(size) == self.value
        left, right = terms.get(self.term), terms.get(self.other) if self.other else self.value
        if left is None or right is None or isinstance(left, str) != isinstance(right, str):
            return False
        return bool(_RELATIONS[self.relation](left % self.modulus if self.modulus else left, right))  # type: ignore[operator]

    @property
    def is_threshold(self) -> bool:
        return self.relation not in ("==", "!=") and not self.other

    @property
    def form(self) -> Clause:
        """It stays the same while a threshold is found more exactly."""
        return replace(self, value=0) if self.is_threshold else self

    def __str__(self) -> str:
        if self.term in TRAITS:
            return self.term
        if self.term.endswith(GIVEN):
            return f"{self.term.removesuffix(GIVEN)} {'!=' if self.value else '=='} none"
        if self.term.endswith(FILLED):
            return f"{self.term.removesuffix(FILLED)} {'>' if self.value else '=='} 0"
        value = str(self.value).lower() if isinstance(self.value, bool) else repr(self.value)
        return f"{self.term}{f' % {self.modulus}' * bool(self.modulus)} {self.relation} {self.other or value}"

    @property
    def complexity(self) -> float:
        """Of two conditions that fit the same calls, the one that a kernel is likelier to have wins."""
        if self.other:
            own = 1.6 if self.relation in ("==", "!=") else 1.8
        elif self.modulus:
            own = (
                1.5
                + 0.3 * bool(self.value)
                + 0.2 * bool(self.modulus & (self.modulus - 1))
                + 0.3 * (self.relation == "!=" and bool(self.value))
            )
        elif self.is_threshold:
            own = 1.3
        else:
            is_plain = (
                isinstance(self.value, (bool, str)) or self.value in (0, 1) or self.term.endswith("ndim")
            )
            own = (1.0 if is_plain else 1.4) + 0.35 * (self.relation == "!=")
        return own + _remoteness(self.term) + _remoteness(self.other)


def _remoteness(term: str) -> float:
    is_inner = "shape[" in term and not _USUAL_AXIS.search(term)
    return (
        0.3 * term.startswith("out")
        + 0.3 * term.endswith(_OF_VALUES)
        - 0.05 * term.endswith(".absmax")  # where one sign fits as well, the other may only be untried
        + 0.05 * (is_inner + term.endswith(".size"))
        + 0.0001 * len(term)
    )


Rule = tuple[Clause, ...]


def holds(rule: Rule, terms: Terms) -> bool:
    return all(clause.holds(terms) for clause in rule)


def simplest(failing: Sequence[Terms], passing: Sequence[Terms], most: int, spare: int = 0) -> Rule | None:
    """At most so many clauses that hold for all failing calls, and together for at most `spare` others."""
    by_mask: dict[int, tuple[float, Clause]] = {}
    everything = (1 << len(passing)) - 1
    for clause, holding in _candidates(failing, passing):
        mask = int.from_bytes(np.packbits(holding, bitorder="little").tobytes(), "little")
        if mask != everything and (mask not in by_mask or clause.complexity < by_mask[mask][0]):
            by_mask[mask] = clause.complexity, clause
    useful: list[tuple[float, int, Clause]] = []
    for mask, (cost, clause) in sorted(by_mask.items(), key=lambda item: (item[1][0], item[0].bit_count())):
        if all(other & ~mask for _, other, _ in useful):  # no simpler clause shuts out as much
            useful.append((cost, mask, clause))
    found = _cheapest(useful, everything, most, spare, math.inf)
    return None if found is None else _widened(found[1], passing)


def _cheapest(
    useful: Sequence[tuple[float, int, Clause]], left: int, most: int, spare: int, bound: float
) -> tuple[float, Rule] | None:
    if left.bit_count() <= spare:
        return 0.0, ()
    best, lowest = None, left & -left
    for cost, mask, clause in useful if most else ():
        if cost >= bound:
            break
        # Some clause must shut out the first call that is left, or else a fair share of them all.
        if (
            (left & mask).bit_count() - spare > (left.bit_count() - spare) * (1 - 1 / most)
            if spare
            else mask & lowest
        ):
            continue
        if rest := _cheapest(useful, left & mask, most - 1, spare, bound - cost):
            bound = cost + rest[0]
            best = bound, (clause, *rest[1])
    return best


def _candidates(failing: Sequence[Terms], passing: Sequence[Terms]) -> Iterator[tuple[Clause, np.ndarray]]:
    """Each clause that holds for all failing calls, and for which of the passing ones it does."""
    whole: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for term in [name for name in failing[0] if all(name in each for each in failing)]:
        ours, theirs = [each[term] for each in failing], [each.get(term) for each in passing]
        if any(isinstance(value, (bool, str)) for value in ours):
            yield from _of_words(term, ours, theirs)
            continue
        numbers = [np.nan if value is None or isinstance(value, str) else value for value in theirs]
        pair = np.array(ours, float), np.array(numbers, float)
        is_whole = all(isinstance(value, int) and abs(value) < 2**53 for value in ours)
        yield from _of_numbers(term, *pair, is_whole)
        if is_whole and not term.endswith(_OF_VALUES):
            whole[term] = pair
            yield from _of_remainders(term, *pair)
    for (term, left), (other, right) in itertools.combinations(whole.items(), 2):
        if term.endswith("ndim") == other.endswith("ndim"):
            for name, relation in _RELATIONS.items():
                if relation(left[0], right[0]).all():
                    is_known = ~np.isnan(left[1] + right[1])
                    yield Clause(term, name, other=other), relation(left[1], right[1]) & is_known


def _of_words(
    term: str, ours: list[Value], theirs: list[Value | None]
) -> Iterator[tuple[Clause, np.ndarray]]:
    if len(set(ours)) == 1 and (ours[0] or term not in TRAITS):
        yield Clause(term, "==", ours[0]), np.array([value == ours[0] for value in theirs], bool)
    for absent in sorted({value for value in theirs if isinstance(value, str)}.difference(ours)):
        yield Clause(term, "!=", absent), np.array([value not in (absent, None) for value in theirs], bool)


def _of_numbers(
    term: str, ours: np.ndarray, theirs: np.ndarray, is_whole: bool
) -> Iterator[tuple[Clause, np.ndarray]]:
    number: Callable[[Any], Value] = int if is_whole else float
    least, most = ours.min(), ours.max()
    yield Clause(term, ">=", number(least)), theirs >= least
    yield Clause(term, "<=", number(most)), theirs <= most
    if term.endswith(_OF_VALUES):
        return
    if least == most:
        yield Clause(term, "==", number(least)), theirs == least
    for absent in np.setdiff1d(np.intersect1d(theirs, [-1, 0, 1, 2, 3, 4]), ours):
        yield Clause(term, "!=", number(absent)), (theirs != absent) & ~np.isnan(theirs)


def _of_remainders(term: str, ours: np.ndarray, theirs: np.ndarray) -> Iterator[tuple[Clause, np.ndarray]]:
    for modulus in _MODULI if ours.min() < ours.max() and np.abs(ours).max() > 6 else ():
        rests = ours % modulus
        if rests.min() == rests.max():
            yield Clause(term, "==", int(rests[0]), modulus), theirs % modulus == rests[0]
        elif rests.min():
            yield Clause(term, "!=", 0, modulus), theirs % modulus > 0


def _widened(rule: Rule, passing: Sequence[Terms]) -> Rule:
    """Each threshold moves out to the nearest call that passed, so that no untried call falls outside."""
    found = list(rule)
    for at, clause in enumerate(rule):
        if clause.is_threshold:
            sign, others = 1 if clause.relation == ">=" else -1, (*found[:at], *found[at + 1 :])
            edge = sign * float(clause.value)
            values = (each[clause.term] for each in passing if clause.term in each and holds(others, each))
            outside = [value for value in values if not isinstance(value, str) and sign * value < edge]
            if outside:
                nearest = max(outside, key=lambda value: sign * value)
                found[at] = Clause(clause.term, clause.relation[0], _short(nearest, sign * edge))
    return tuple(sorted(found, key=lambda clause: (clause.complexity, clause.term)))


def _short(passing: float, failing: float) -> float:
    """A number with few digits, at the value that passed or just beyond it."""
    if isinstance(passing, int) or not passing:
        return passing
    for digits in range(3, 17):
        step = 10.0 ** (math.floor(math.log10(abs(passing))) + 1 - digits)
        rounded = (math.ceil if failing > passing else math.floor)(passing / step) * step
        if (
            min(passing, failing) <= (short := float(f"{rounded:.{digits}g}")) <= max(passing, failing)
            and short != failing
        ):
            return short
    return passing
