"""Shrink a failing draw, guess the condition of its failure, and test the guess on fresh calls.

Hypothesis shrinks choices too, but it runs the test itself, and here a call may end its process.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from op_test_base.core.draw import Choice, ChoiceKind, Draw
from op_test_base.core.vocabulary import Kind, Trait
from op_test_base.explain import neighbours
from op_test_base.explain.clauses import Clause, Rule, Terms, holds, simplest
from op_test_base.explain.example import Example, Symptom, symptom
from op_test_base.explain.terms import without_lengths
from op_test_base.sampling import classes, rescaling

_LEAST_BUDGET, _ROOM = 1 << 15, 10  # a fresh call may be this many times as large as the smallest that fails
_MOST_RULES, _MOST_CLAUSES = 3, 4
_STRAY_PASSES = 0.04  # a wrong formula may give the right value by chance


@dataclass(frozen=True)
class Standard:
    """The fresh calls that a condition must survive."""

    inside: int  # that fail
    beside: int  # for each clause, that miss only this one and pass
    calls: int  # in a row, that it foretells
    guesses: int = 1  # after which the search is given up


class Runner(Protocol):
    def __call__(self, draw: Draw, budget: float, /, is_run: bool = True) -> Example | None:
        """Describes the call, and runs it if asked. None if the draw has no call within the budget."""


# A call that ends the process costs fifty others, so few are made inside the condition of a crash.
USUAL, FATAL = Standard(40, 4, 200, 40), Standard(8, 4, 100, 8)
AGAIN, FATAL_AGAIN = Standard(6, 0, 12), Standard(1, 0, 6)  # for one that has been tested in another test


@dataclass
class _Evidence:
    inside: int = 0
    beside: Counter[Clause] = field(default_factory=Counter)


class Explainer:
    def __init__(self, run: Runner, kernel: str, wanted: Symptom, deadline: float) -> None:
        self._run, self._kernel, self._wanted, self._deadline = run, kernel, wanted, deadline
        self.is_fatal = wanted[0] is Kind.CRASH
        self.failing: list[Example] = []
        self._passing: list[Example] = []
        self._rng, self._budget = Random(0), 0.0
        self._evidence: dict[Rule, _Evidence] = defaultdict(_Evidence)
        self._turns: Counter[str] = Counter()
        self._sharpened: set[Clause] = set()
        self._lengths: dict[str, None] = {}  # the names of all that any call has had
        self._single_changes: list[Draw] = []

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def tried(self, draw: Draw) -> tuple[Example | None, bool | None]:
        """The call, and whether it fails in the way that is to be explained. None: it tells nothing."""
        if not (example := self._run(draw, self._budget)):
            return None, None
        self._lengths |= {each.name: None for each in example.choices if each.kind is ChoiceKind.LENGTH}
        if any(self._kernel in each.named and symptom(each) == self._wanted for each in example.problems):
            self.failing.append(example)
            return example, True
        # Where there are no values, none can be wrong.
        if not example.has_passed or (self._wanted[0] is Kind.VALUES and not example.tells_values):
            return example, None
        self._passing.append(example)
        return example, False

    def shrunk(self, draw: Draw) -> Example | None:
        """None if the failure does not come again, as that of a race need not."""
        self._budget = 0.0
        example, fails = self.tried(draw if self.is_fatal else rescaling.opened(draw))
        if not (example and fails) or not (self.is_fatal or all(self.tried(draw)[1] for _ in range(2))):
            return None
        end = time.monotonic() + (self._deadline - time.monotonic()) / 3
        for _ in range(1 if self.is_fatal else 2):
            assert example.draw
            values = example.draw.choices
            for name in sorted(values, key=values.__getitem__, reverse=True):
                choice = next((each for each in example.choices if each.name == name), None)
                if choice and time.monotonic() < end:
                    example = self._simpler(example, choice)
        self._budget = max(_LEAST_BUDGET, _ROOM * _cost(example))
        assert example.draw
        self._single_changes = neighbours.one_at_a_time(example.draw, example.choices, self._rng)
        return example

    def _simpler(self, example: Example, choice: Choice) -> Example:
        simplest_value = choice.clamped(1 if choice.kind is ChoiceKind.LENGTH else 0)
        value = _value(example, choice)
        if value == simplest_value or (choice.kind is ChoiceKind.LENGTH and not value):
            return example
        values = [simplest_value, *([] if choice.is_option else [choice.clamped(2)] * (abs(value) > 2))]
        if choice.name.endswith("rank"):  # its options are no numbers, and the fewest axes are the simplest
            ranks = sorted(range(len(choice.classes)), key=choice.classes.__getitem__)
            values = ranks[: ranks.index(value)]
        for each in values:
            if (found := self._with(example, choice, each))[1] and found[0]:
                return found[0]
        return example if choice.is_option else self._bisected(example, choice, simplest_value)

    def _with(self, example: Example, choice: Choice, value: int) -> tuple[Example | None, bool | None]:
        assert example.draw
        return self.tried(Draw({**example.draw.choices, choice.name: value}, example.draw.seed))

    def _bisected(self, example: Example, choice: Choice, towards: int, term: str = "") -> Example:
        """The failing call nearest to that value of the choice, if the choice moves the term at all."""
        while abs((value := _value(example, choice)) - towards) > 1 and self.has_time:
            middle = (value + towards) // 2
            found, fails = self._with(example, choice, middle)
            if found and term and found.terms.get(term) == example.terms.get(term):
                break
            if found and fails and _value(found, choice) == middle:
                example = found
            else:
                towards = middle
        return example

    def rules(self) -> list[Rule]:
        """The conditions that have survived. One without clauses says that every call fails."""
        standard, guesses = FATAL if self.is_fatal else USUAL, list[Rule]()
        for _ in range(standard.guesses):
            for _ in range(0 if guesses else standard.inside):
                if self.has_time:
                    self.tried(self._fresh(()))
            guesses = self._guesses()
            while self._sharpen(guesses):  # the calls that it makes may move another threshold
                guesses = self._guesses()
            if (guesses and self._foretell(guesses, standard)) or not self.has_time:
                break
            if not guesses and not any("." in name for name in self.failing[0].terms):
                break  # nothing is known of the operator's arguments, so more calls would not help
        return [rule for rule in guesses if self._has_survived(rule, guesses, standard)]

    def confirms(self, rule: Rule, draws: Sequence[Draw], others: Sequence[Rule]) -> bool:
        """Whether a condition that was found in another test holds in this one too."""
        tried = (example for example, fails in map(self.tried, draws) if example and fails)
        if not (example := next((each for each in tried if holds(rule, each.terms)), None)):
            return False
        self._budget = max(_LEAST_BUDGET, 2 * _cost(example))
        standard = FATAL_AGAIN if self.is_fatal else AGAIN
        self._foretell([rule, *others], standard, only_first=True)
        return self._has_survived(rule, [rule, *others], standard)

    def smallest(self, rule: Rule) -> Example:
        inside = (each for each in self.failing if holds(rule, each.terms))
        return min(
            inside,
            key=lambda each: (rescaling.is_rescaled(each.draw), each.terms[Trait.EMPTY], each.elements),
        )

    def _fresh(self, rule: Rule) -> Draw:
        """A failing call with a few choices changed. Every choice has its turn, and at times all do."""
        if self._single_changes and self._rng.random() < 0.5:
            return self._single_changes.pop()
        inside = [each for each in self.failing if holds(rule, each.terms)]
        base = self._rng.choice(inside[-12:] if self._rng.random() < 0.5 else inside)
        # From one that just passes too: two terms that have gone together so far may part there.
        if rule and self._rng.random() < 0.25:
            missed = self._rng.choice(rule)  # each clause has its share, however seldom it is missed alone
            beside = [
                each
                for each in self._passing
                if all(clause.holds(each.terms) != (clause is missed) for clause in rule)
            ]
            base = self._rng.choice(beside[-60:] or [base])
        assert base.draw
        choices = sorted(base.choices, key=lambda each: self._turns[each.name] + 2 * self._rng.random())
        count = self._rng.choice([1, 1, 1, 2, 2, 3, len(choices) // 2, len(choices)])
        self._turns.update(each.name for each in choices[:count])
        unasked = [name for name in self._lengths if name not in base.draw.choices]
        return neighbours.changed(base.draw, base.choices, choices[:count], unasked, self._rng)

    def _guesses(self) -> list[Rule]:
        """One condition if that fits, and else one for each cluster of failing calls."""
        # A length of 0 fits almost any comparison of lengths, which would then be claimed of all calls.
        is_empty = all(each.terms[Trait.EMPTY] for each in self.failing)

        def terms(example: Example) -> Terms:
            return without_lengths(example.terms) if is_empty else example.terms

        left, passing, found = list(self.failing), list(map(terms, self._passing)), list[Rule]()
        while left and len(found) < _MOST_RULES:
            near = [terms(each) for each in sorted(left, key=lambda each: _distance(each, left[0]))]
            spare = int(_STRAY_PASSES * len(near))
            tries = [(near, 3, 0), *[(near, 3, spare)] * bool(spare), (near, _MOST_CLAUSES, 0)]
            tries += [
                (near[: len(near) >> halvings], 3, 0) for halvings in range(1, len(near).bit_length() - 1)
            ]
            fitting = (simplest(some, passing, most, strays) for some, most, strays in tries)
            if (rule := next((each for each in fitting if each is not None), None)) is None:
                break
            found.append(rule)
            left = [each for each in left if not holds(rule, each.terms)]
        return found

    def _sharpen(self, rules: Sequence[Rule]) -> bool:
        """Close in on each threshold from the failing call that is nearest to it."""
        count = len(self.failing) + len(self._passing)
        for rule in rules:
            for clause in (each for each in rule if each.is_threshold and each not in self._sharpened):
                self._sharpened.add(clause)
                inside = [each for each in self.failing if holds(rule, each.terms)]
                gaps = [abs(float(each.terms[clause.term]) - float(clause.value)) for each in inside]
                example = inside[gaps.index(min(gaps))]
                if min(gaps) <= (1 if isinstance(clause.value, int) else 0.1 * abs(float(clause.value))):
                    continue
                for choice in (each for each in example.choices if not each.is_option):
                    value = _value(example, choice)
                    ends = choice.clamped(min(1, value) - abs(value)), choice.clamped(2 * abs(value) + 8)
                    is_length = choice.kind is ChoiceKind.LENGTH
                    for end in [max(1, ends[">" not in clause.relation])] if is_length else ends:
                        self._bisected(example, choice, end, clause.term)
        return len(self.failing) + len(self._passing) > count

    def _foretell(self, rules: Sequence[Rule], standard: Standard, only_first: bool = False) -> bool:
        """Whether fresh calls end as the rules say, until there are enough of them."""
        tested, told = rules[:1] if only_first else rules, 0
        needed = (
            standard.calls if any(tested) else standard.calls // 3
        )  # without clauses, there is no outside
        for rule in itertools.islice(itertools.cycle(tested), 4 * standard.calls):
            if not self.has_time:
                break
            draw = self._fresh(rule)
            if self.is_fatal and self._is_known_to_fail(draw, rules, standard):
                continue
            example, fails = self.tried(draw)
            if example is None or fails is None:
                continue
            if fails != any(holds(each, example.terms) for each in rules):
                return False
            for each in rules:
                missed = [clause.form for clause in each if not clause.holds(example.terms)]
                self._evidence[_form(each)].inside += not missed
                self._evidence[_form(each)].beside.update(missed if len(missed) == 1 and not fails else ())
            told += 1
            if told >= needed and all(self._is_tested(each, standard) for each in tested):
                break
        return True

    def _is_known_to_fail(self, draw: Draw, rules: Sequence[Rule], standard: Standard) -> bool:
        """Whether it lies inside a rule that has had its share of such calls."""
        settled = [each for each in rules if self._evidence[_form(each)].inside >= standard.inside]
        example = self._run(draw, self._budget, is_run=False) if settled else None
        return example is not None and any(holds(each, example.terms) for each in settled)

    def _is_tested(self, rule: Rule, standard: Standard) -> bool:
        evidence = self._evidence[_form(rule)]
        is_bounded = all(evidence.beside[clause.form] >= standard.beside for clause in rule)
        return is_bounded and evidence.inside >= standard.inside

    def _has_survived(self, rule: Rule, rules: Sequence[Rule], standard: Standard) -> bool:
        """No call just outside it has failed, unless another rule says why."""
        unexplained = [each for each in self.failing if not any(holds(other, each.terms) for other in rules)]
        is_near = any(sum(not clause.holds(each.terms) for clause in rule) == 1 for each in unexplained)
        strays = sum(holds(rule, each.terms) for each in self._passing)
        inside = sum(holds(rule, each.terms) for each in self.failing)
        return self._is_tested(rule, standard) and not is_near and strays <= _STRAY_PASSES * inside


def _form(rule: Rule) -> Rule:
    return tuple(clause.form for clause in rule)


def _value(example: Example, choice: Choice) -> int:
    assert example.draw
    return example.draw.choices.get(choice.name, choice.typical)


def _cost(example: Example) -> int:
    assert example.draw
    return classes.cost(example.draw.choices, example.choices)


def _distance(one: Example, other: Example) -> int:
    """A call without elements, or with values that are not finite, is far from one that is not so."""
    assert one.draw and other.draw
    differing = sum(other.draw.choices.get(name) != value for name, value in one.draw.choices.items())
    return differing + 100 * sum(
        one.terms[trait] != other.terms[trait] for trait in (Trait.EMPTY, Trait.NONFINITE)
    )
