"""Few sketches in which every pair of classes occurs, found greedily.

Libraries for covering arrays want all parameters beforehand. Here a choice exists only once a space has
asked for it, and earlier answers decide what it asks.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from random import Random

from op_test_base.core.draw import Choice, ChoiceKind
from op_test_base.sampling import classes
from op_test_base.sampling.choosers import Chooser, Row, Sketch

# Bounds on the product of a call's lengths: as a rule, and where a pair needs it.
USUAL_COST, MOST_COST = 1 << 13, 1 << 17
_TRIES = 3
_BESIDE_EMPTY = (classes.EMPTY, classes.ONE, classes.SMALL)

Item = tuple[str, str]  # a choice and one of its classes
Pair = tuple[Item, Item]  # in the order in which they are asked; an item with itself stands for it alone


class Cover:
    """`walk` runs the space with a chooser, and tells whether its sample is one that counts."""

    def __init__(self, walk: Callable[[Chooser], bool], seed: int, most_rows: int) -> None:
        self.rows: list[Sketch] = []
        self.aside: list[Sketch] = []  # those that did not count
        self.unreached: list[Pair] = []
        self._walk, self._rng = walk, Random(seed)
        self._choices: dict[str, Choice] = {}
        self._before: dict[Item, set[Item]] = defaultdict(set)  # the covered pairs, by their later item
        self._pending: dict[Pair, Row] = {}  # each with a row that leads to both of its choices
        self._waiting: Counter[Item] = Counter()
        self._opened: set[object] = set()
        self._refusals: Counter[Item] = Counter()
        self._try({}, {})
        while self._pending and len(self.rows) < most_rows:
            self._reach(self._rng.choice(list(self._pending)))
        self.unreached += self._pending

    def _reach(self, pair: Pair) -> None:
        way = self._pending[pair]
        for number in range(_TRIES):
            self._try(dict(pair), way if number else {}, pair)
            if pair not in self._pending:
                return
        self._settle(pair)
        self.unreached.append(pair)

    def _try(self, wanted: Row, way: Row, pair: Pair | None = None) -> None:
        sketch = Sketch(partial(self._pick, wanted, way))
        counts, items = self._walk(sketch), list(sketch.row.items())
        self._open(sketch)
        if not counts:
            self.aside.append(sketch)
            self._refusals.update(items)
            return
        # A call without elements shows nothing of the pairs that do not include its emptiness.
        empty = {item for item in items if self._is_empty(item)}
        major = [item for item in items if not self._choices[item[0]].is_minor]
        pairs = [(item, item) for item in items]
        pairs += [(first, second) for at, second in enumerate(major) for first in major[:at]]
        new = [each for each in pairs if each in self._pending and (not empty or empty.intersection(each))]
        if pair is None or pair in new or len(new) > len(major):
            self.rows.append(sketch)
            for first, second in new:
                self._before[second].add(first)
                self._settle((first, second))

    def _open(self, sketch: Sketch) -> None:
        """Note the pairs that this sketch shows to exist."""
        self._choices.update(sketch.asked)
        earlier: list[Item] = []
        for name, choice in sketch.asked.items():
            for first in (None, *(() if choice.is_minor else earlier)):
                if (key := (first, name, choice.classes)) not in self._opened:
                    self._opened.add(key)
                    for second in ((name, each) for each in choice.classes):
                        self._add((first or second, second), sketch.row)
            earlier += [] if choice.is_minor else [(name, sketch.row[name])]

    def _add(self, pair: Pair, way: Row) -> None:
        if pair in self._pending or pair[0] in self._before[pair[1]]:
            return
        if any(map(self._is_empty, pair)) and not all(map(self._matters_when_empty, pair)):
            return
        self._pending[pair] = way
        self._waiting[pair[0]] += 1

    def _settle(self, pair: Pair) -> None:
        del self._pending[pair]
        self._waiting[pair[0]] -= 1

    def _is_empty(self, item: Item) -> bool:
        return item[1] == classes.EMPTY and self._choices[item[0]].kind is ChoiceKind.LENGTH

    def _matters_when_empty(self, item: Item) -> bool:
        kind = self._choices[item[0]].kind
        return item[1] in _BESIDE_EMPTY if kind is ChoiceKind.LENGTH else kind is ChoiceKind.OPTION

    def _pick(self, wanted: Row, way: Row, sketch: Sketch, choice: Choice) -> str:
        name, is_length = choice.name, choice.kind is ChoiceKind.LENGTH
        if wanted.get(name) in choice.classes and not (
            is_length and sketch.cost_with(choice, wanted[name]) > MOST_COST
        ):
            return wanted[name]
        if way.get(name) in choice.classes and not is_length and wanted.keys() - sketch.row.keys():
            return way[name]
        options = self._affordable(wanted, sketch, choice) if is_length else list(choice.classes)
        chosen = {item for item in sketch.row.items() if not sketch.asked[item[0]].is_minor}
        later = [item for item in wanted.items() if item[0] not in sketch.row]

        def gain(option: str) -> float:
            item = name, option
            if self._refusals[item] > 1 and not self._before[item]:
                return -1.0
            if choice.is_minor:
                return ((item, item) in self._pending) + self._rng.random()
            known = len(chosen - self._before[item]) + sum((item, each) in self._pending for each in later)
            return known + self._waiting[item] / 8 + self._rng.random() * (0.5 + 2 * bool(way))

        return max(options, key=gain)

    def _affordable(self, wanted: Row, sketch: Sketch, choice: Choice) -> list[str]:
        """With room left for the wanted lengths that are still to be asked for."""
        coming = [
            classes.least_length(self._choices[name], option)
            for name, option in wanted.items()
            if name not in sketch.asked and self._choices[name].kind is ChoiceKind.LENGTH
        ]
        room = USUAL_COST / math.prod(max(1, length) for length in coming)
        is_empty = 0 in coming or 0 in sketch.least.values()
        options = [each for each in choice.classes if each != classes.EMPTY] or list(choice.classes)
        fitting = [
            each
            for each in options
            if (each in _BESIDE_EMPTY if is_empty else sketch.cost_with(choice, each) <= room)
        ]
        return fitting or [min(options, key=partial(sketch.least_of, choice))]
