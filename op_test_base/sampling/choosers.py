"""Who answers a space's choices. A sample is first sketched by classes, and then given numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from random import Random

from op_test_base.core.draw import Choice, ChoiceKind
from op_test_base.sampling import classes

Row = Mapping[str, str]  # the class of each choice


class TooCostly(Exception):
    """The lengths of a sample pass the budget."""


class Chooser:
    """It gives the typical answer, and keeps what was asked. A name that is asked again gets its answer."""

    def __init__(self) -> None:
        self.asked: dict[str, Choice] = {}
        self.values: dict[str, int] = {}
        self.lengths: list[Choice] = []  # among those asked
        self.allowance = 1.0  # a factor on the budget, which the space may set

    def ask(self, choice: Choice) -> int:
        if choice.name not in self.asked:
            self.asked[choice.name] = choice
            self.lengths += [choice] * (choice.kind is ChoiceKind.LENGTH)
            self.values[choice.name] = self._answer(choice)
        return choice.clamped(self.values[choice.name])

    def _answer(self, choice: Choice) -> int:
        return choice.typical


class Replay(Chooser):
    def __init__(self, values: Mapping[str, int], budget: float = float("inf")) -> None:
        super().__init__()
        self.given, self._budget = values, budget

    def _answer(self, choice: Choice) -> int:
        value = choice.clamped(self.given.get(choice.name, choice.typical))
        cost = classes.cost({**self.values, choice.name: value}, self.lengths)
        if cost > self._budget * self.allowance:
            raise TooCostly
        return value


class Sketch(Chooser):
    """`pick` chooses each class. Lengths stay tiny, since only the structure of the sample is wanted."""

    def __init__(self, pick: Callable[[Sketch, Choice], str]) -> None:
        super().__init__()
        self.row: dict[str, str] = {}
        self.least: dict[str, int] = {}  # the shortest that each length can be in its class
        self._pick = pick

    def least_of(self, choice: Choice, name: str) -> int:
        if name == classes.EQUAL:
            return choice.clamped(next(reversed(self.least.values())))
        return classes.least_length(choice, name)

    def cost_with(self, choice: Choice, name: str) -> float:
        lengths = {**self.least, choice.name: self.least_of(choice, name)}
        return classes.cost(lengths, self.lengths) / self.allowance

    def _answer(self, choice: Choice) -> int:
        name = self.row[choice.name] = self._pick(self, choice)
        if choice.kind is ChoiceKind.LENGTH:
            self.least[choice.name] = self.least_of(choice, name)
            return choice.clamped(min(2, self.least[choice.name]))
        return choice.classes.index(name) if choice.is_option else choice.typical


class Numbers(Chooser):
    """The lengths as given, and for other choices a member of the row's class. The rest is typical."""

    def __init__(self, row: Row, lengths: Mapping[str, int], rng: Random) -> None:
        super().__init__()
        self._row, self._lengths, self._rng = row, lengths, rng

    def _answer(self, choice: Choice) -> int:
        if choice.kind is ChoiceKind.LENGTH:
            return choice.clamped(self._lengths.get(choice.name, choice.typical))
        if (name := self._row.get(choice.name)) is None:
            return choice.typical
        if not choice.is_option:
            return classes.number(choice, name, self._rng)
        # The row may have been sketched in a dtype that has other options.
        return choice.classes.index(name if name in choice.classes else self._rng.choice(choice.classes))


def lengths_of(sketch: Sketch, budget: float, rng: Random, is_wide: bool = False) -> dict[str, int]:
    """A length from each class of the sketch, within the budget as far as those classes allow."""
    choices, lengths = sketch.lengths, dict(sketch.least)
    tied: dict[str, list[Choice]] = {}  # each free length, with those that equal it
    for choice in choices:
        if sketch.row[choice.name] != classes.EQUAL:
            tied[choice.name] = [choice]
            continue
        fitting = [each for each in tied.values() if 1 < lengths[each[0].name] <= 4 * lengths[choice.name]]
        group = rng.choice(fitting) if fitting and rng.random() < 0.4 else [*tied.values()][-1]
        group.append(choice)
        lengths[choice.name] = choice.clamped(lengths[group[0].name])
    # The long ones first: they would else be left with no room above their least.
    order = sorted(
        tied.values(), key=lambda each: rng.random() - 0.5 * (sketch.row[each[0].name] == classes.LONG)
    )
    for members in order:
        groups = {choice.group for choice in members}
        rest = classes.cost(lengths, (choice for choice in choices if choice.group not in groups))
        ceiling = (budget * sketch.allowance / rest) ** (1 / len(groups))
        value = classes.length(members[0], sketch.row[members[0].name], ceiling, rng, is_wide)
        lengths.update({choice.name: choice.clamped(value) for choice in members})
    return lengths
