"""The drivers of a space, other than its cover. Each gives choosers, and the caller makes their samples."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random

from op_test_base.core.draw import Choice, ChoiceKind
from op_test_base.sampling import classes
from op_test_base.sampling.choosers import Chooser, Numbers, Row, Sketch, lengths_of
from op_test_base.sampling.lengths import LONGEST

_MOST_VARIATIONS = 120
_LONGEST_OF_DEAR_CALLS = 2**13 + 1
_SHORT_LENGTH, _MOST_ELEMENTS = 64, 1 << 21
_SAME_LENGTH = 4
_TRIPLES_WEIGHED = 6


def variations(rng: Random, with_equal_lengths: bool) -> Iterator[Chooser]:
    """The typical sample with one choice changed at a time, at the same lengths, and with each length 0.

    Each chooser must have been used before the next is asked for: it shows what else there is to vary.
    """
    queue: list[tuple[Row, set[object]]] = [({}, set())]
    lengths: dict[str, Choice] = {}
    kinds: dict[str, ChoiceKind] = {}
    for row, varied in itertools.islice(queue, _MOST_VARIATIONS):
        yield (chooser := Numbers(row, {}, rng))
        asked = [choice for choice in chooser.asked.values() if not choice.is_minor]
        keys = varied | {(choice.name, choice.classes) for choice in asked}
        for choice in asked:
            if choice.kind is ChoiceKind.LENGTH:
                if (
                    (choice.name, choice.classes) not in varied
                    and choice.low == 0
                    and (len(row) < 2 or choice.name not in lengths)
                ):
                    yield Numbers(row, {choice.name: 0}, rng)
            elif (choice.name, choice.classes) not in varied and choice.name not in row:
                others = choice.classes[1:] if choice.is_option else (classes.ANY,)
                queue += [({**row, choice.name: each}, keys) for each in others]
        kinds.update({choice.name: choice.kind for choice in asked})
        lengths.update({choice.name: choice for choice in chooser.lengths})
    # Where all lengths are equal, no shape shows that one axis was taken for another.
    for row, _ in queue[:_MOST_VARIATIONS] if with_equal_lengths and len(lengths) > 1 else ():
        if all(kinds[name] is ChoiceKind.OPTION for name in row):
            yield Numbers(row, dict.fromkeys(lengths, _SAME_LENGTH), rng)


def at_longest(
    rows: Sequence[Sketch], major: int, minor: int, elements: Callable[[Chooser], int], rng: Random
) -> Iterator[Chooser]:
    """Each length in turn is long, and one of the minor ones. The options are those of some row.

    `elements` counts those of a chooser's sample.
    """
    rows = [row for row in rows if 0 not in row.least.values()]
    choices = {each.name: each for row in rows for each in row.lengths}
    lucky = rng.choice([name for name, each in choices.items() if each.is_minor] or [""])
    met = {(each.name, each.classes[0]) for row in rows for each in row.asked.values()}  # the rarer go first
    for name, choice in choices.items():
        if longest := minor * (name == lucky) if choice.is_minor else major:
            having = [row for row in rows if name in row.asked]
            cheapest = min(1, max(row.allowance for row in having))
            having = [row for row in having if 3 * row.allowance >= cheapest]
            row = max(having, key=lambda row: len(_options(row) - met) + rng.random())
            met |= _options(row)
            if row.allowance < 1 / 2:
                longest = min(longest, LONGEST[0] if row.allowance > 1 / 16 else _LONGEST_OF_DEAR_CALLS)
            lengths = {each.name: max(1, each.low) for each in row.lengths}
            others = [each for each in lengths if each != name]
            if others and longest < 1 << 17 and row.allowance >= 1 / 2:
                lengths[rng.choice(others)] += 1
            ordinary = {
                key: each for key, each in row.row.items() if row.asked[key].kind is not ChoiceKind.VALUES
            }
            if longest > LONGEST[1]:  # where the other axes make the call large, this one need not
                short = elements(Numbers(ordinary, {**lengths, name: _SHORT_LENGTH}, Random(0)))
                longest = longest if short * longest < _MOST_ELEMENTS * _SHORT_LENGTH else LONGEST[0]
            yield Numbers(ordinary, {**lengths, name: longest}, rng)


def _options(row: Sketch) -> set[tuple[str, str]]:
    return {item for item in row.row.items() if row.asked[item[0]].kind is ChoiceKind.OPTION}


class RandomSketches:
    """Classes are drawn at random, the likelier the rarer they have been beside two of the others."""

    def __init__(self, walk: Callable[[Chooser], bool], rng: Random) -> None:
        self._walk, self._rng = walk, rng
        self._seen: Counter[object] = Counter()

    def chooser(self, budget: float, shape: Sequence[int] | None = None) -> Chooser | None:
        """None if the sample that was drawn does not count. With `shape`, the lengths stay near it."""
        rank = str(len(shape)) if shape is not None else None

        def pick(sketch: Sketch, choice: Choice) -> str:
            if rank in choice.classes and choice.name.endswith("rank"):
                return str(rank)
            return self._pick(sketch, choice, budget)

        if not self._walk(sketch := Sketch(pick)):
            return None
        lengths = lengths_of(sketch, budget, self._rng, is_wide=True)
        return Numbers(
            sketch.row, self._near(shape, sketch, lengths, budget) if shape else lengths, self._rng
        )

    def _pick(self, sketch: Sketch, choice: Choice, budget: float) -> str:
        options, items = list(choice.classes), list(sketch.row.items())
        if choice.kind is ChoiceKind.LENGTH:
            fitting = [each for each in options if sketch.cost_with(choice, each) <= budget]
            options = fitting or [min(options, key=lambda each: sketch.least_of(choice, each) or 1)]
        pairs = [frozenset(self._rng.sample(items, min(2, len(items)))) for _ in range(_TRIPLES_WEIGHED)]
        weights = [
            sum(1 / (1 + self._seen[pair, choice.name, each]) for pair in pairs)
            * (0.1 if choice.kind is ChoiceKind.LENGTH and each == classes.EMPTY else 1)
            for each in options
        ]
        (picked,) = self._rng.choices(options, weights)
        self._seen.update((pair, choice.name, picked) for pair in pairs)
        return picked

    def _near(
        self, shape: Sequence[int], sketch: Sketch, drawn: Mapping[str, int], budget: float
    ) -> dict[str, int]:
        """The shape's lengths go to the space's in a random order, some of them a little changed."""
        names, given = self._rng.sample(list(drawn), len(drawn)), self._rng.sample(list(shape), len(shape))
        lengths = {name: max(1, min(length, 4)) for name, length in drawn.items()}
        for name, length in zip(names, given):
            changed = max(1, length + self._rng.choice([0, 0, 0, 0, -1, 1]))
            if classes.cost({**lengths, name: changed}, sketch.lengths) <= budget * sketch.allowance:
                lengths[name] = changed
        return lengths
