"""Faults that strike only where two or three random conditions on a kernel's own arguments meet."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from op_test_base.tools.mutate.orders import Terms

_RELATIONS = {"eq": operator.eq, "ne": operator.ne, "gt": operator.gt, "lt": operator.lt}
_MODULI = (2, 3, 4, 5, 7, 8, 16, 32)
_LENGTH = re.compile(r"i\d+\.(shape(-1|-2|0|1)|size)")
_ATTRIBUTE = re.compile(r"a\d+(\.len|\.item(0|1|-1))?|i\d+\.(ndim|len|given)")
_RANGE = re.compile(r"i\d+\.(min|max|absmax)")
_WORD = re.compile(r"[\w.+-]+", re.ASCII)
_LEAST_OUTSIDE = 0.1  # of the accepted calls, for each condition
_ATTEMPTS = 300


@dataclass(frozen=True)
class Comparison:
    """In the simulator's terms: `i0.shape-1` is the first input's last length, `a2` the third attribute."""

    term: str
    relation: str
    other: Any  # a number, a word or a term
    modulus: int = 0

    def __str__(self) -> str:
        return f"where={self.term}{f'%{self.modulus}' * bool(self.modulus)}/{self.relation}/{self.other}"

    @classmethod
    def parse(cls, trigger: str) -> Comparison:
        left, relation, other = trigger.removeprefix("where=").split("/")
        term, _, modulus = left.partition("%")
        return cls(term, relation, _number(other), int(modulus or 0))

    def holds(self, terms: Terms) -> bool:
        is_term = isinstance(self.other, str) and re.match(r"[iao]\d", self.other)
        if self.term not in terms or (is_term and self.other not in terms):
            return False
        left, right = _number(terms[self.term]), _number(terms[self.other]) if is_term else self.other
        if isinstance(left, str) or isinstance(right, str):
            return self.relation == ("eq" if left == right else "ne")
        return _RELATIONS[self.relation](left % self.modulus if self.modulus else left, right)


def _number(text: str) -> Any:
    if not re.fullmatch(r"-?\d[\d.]*(e[-+]?\d+)?", text):
        return text
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def conjunction(calls: Sequence[Terms], count: int, rng: Random) -> list[Comparison] | None:
    """So many conditions that one of these accepted calls meets. None follows from the others."""
    for _ in range(_ATTEMPTS if calls else 0):
        witness, found = rng.choice(calls), list[Comparison]()
        for kind in rng.choices([_attribute, _attribute, _threshold, _remainder, _relation, _range], k=count):
            options = list(kind({term: _number(value) for term, value in witness.items()}, rng))
            telling = (each for each in rng.sample(options, len(options)) if _tells(each, calls))
            found += itertools.islice((each for each in telling if each.holds(witness)), 1)
        if len({each.term for each in found}) == count and all(_adds(each, found, calls) for each in found):
            return found
    return None


def _tells(comparison: Comparison, calls: Sequence[Terms]) -> bool:
    return sum(not comparison.holds(terms) for terms in calls) >= _LEAST_OUTSIDE * len(calls)


def _adds(comparison: Comparison, found: Sequence[Comparison], calls: Sequence[Terms]) -> bool:
    others = [each for each in found if each is not comparison]
    return any(all(each.holds(terms) for each in others) and not comparison.holds(terms) for terms in calls)


def _attribute(values: dict[str, Any], rng: Random) -> Iterator[Comparison]:
    for term, value in values.items():
        if _ATTRIBUTE.fullmatch(term) and _WORD.fullmatch(str(value)):
            is_ordered = isinstance(value, float) or (
                isinstance(value, int) and (abs(value) > 6 or rng.random() < 0.3)
            )
            yield _near(term, value, rng) if is_ordered else Comparison(term, "eq", value)


def _near(term: str, value: float, rng: Random) -> Comparison:
    """A threshold within a factor of two of the value, on the side towards zero as a rule."""
    gap = abs(value) * rng.uniform(0.02, 0.5) * (1 if value > 0 else -1) * (1 if rng.random() < 0.8 else -2)
    limit = (
        round(value - gap - (0.5 if gap > 0 else -0.5))
        if isinstance(value, int)
        else float(f"{value - gap:.3g}")
    )
    return Comparison(term, "gt" if gap > 0 else "lt", limit)


def _lengths(values: dict[str, Any]) -> dict[str, int]:
    return {term: value for term, value in values.items() if _LENGTH.fullmatch(term)}


def _threshold(values: dict[str, Any], rng: Random) -> Iterator[Comparison]:
    return (_near(term, value, rng) for term, value in _lengths(values).items() if value > 4)


def _remainder(values: dict[str, Any], rng: Random) -> Iterator[Comparison]:
    for term, value in _lengths(values).items():
        modulus = rng.choice(_MODULI)
        is_any = value % modulus and (modulus > 8 or rng.random() < 0.5)
        yield (
            Comparison(term, "ne", 0, modulus) if is_any else Comparison(term, "eq", value % modulus, modulus)
        )


def _relation(values: dict[str, Any], rng: Random) -> Iterator[Comparison]:
    lengths = {term: value for term, value in _lengths(values).items() if "shape" in term}
    for (term, one), (other, two) in itertools.combinations(lengths.items(), 2):
        yield Comparison(term, "eq" if one == two else "gt" if one > two else "lt", other)


def _range(values: dict[str, Any], rng: Random) -> Iterator[Comparison]:
    return (
        _near(term, float(value), rng) for term, value in values.items() if _RANGE.fullmatch(term) and value
    )
