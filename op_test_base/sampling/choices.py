"""The named choices of which an argument space is written. docs/writing-tests.md describes each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from op_test_base.core.draw import UNBOUNDED, Choice, ChoiceKind
from op_test_base.sampling import classes
from op_test_base.sampling.choosers import Chooser

_STEPS = 64  # of a real number in 1, so that every float dtype holds it exactly
_choice = lru_cache(maxsize=1024)(Choice)  # every sample of a space asks for the same ones
ANY_RANK = (2, 1, 3, 4, 5, 6, 0)


class Choices:
    rng: np.random.Generator
    chooser: Chooser

    def choice(self, options: Sequence[Any] | Mapping[str, Any], name: str = "", minor: bool = False) -> Any:
        """The first option is the typical one. Without a name it is no part of a space, and is random."""
        items = list(options.values() if isinstance(options, Mapping) else options)
        if not name:
            return items[int(self.rng.integers(len(items)))]
        return items[self._option(name, tuple(map(str, options)), ChoiceKind.OPTION, minor)]

    def _option(self, name: str, labels: tuple[str, ...], kind: ChoiceKind, minor: bool = False) -> int:
        if len(labels) == 1:
            return 0
        return self.chooser.ask(_choice(name, kind, 0, len(labels) - 1, 0, labels, minor))

    def flag(self, name: str, typical: bool = False) -> bool:
        return self.choice([typical, not typical], name)

    def length(
        self,
        name: str,
        typical: int = 3,
        *,
        least: int = 0,
        most: int | None = None,
        beside: str = "",
        minor: bool = False,
    ) -> int:
        """The cost of a call is the product of its lengths, except that one `beside` another replaces it."""
        high = UNBOUNDED if most is None else most
        if least >= high:
            return least
        found = classes.of_lengths(least, high, bool(self.chooser.lengths))
        typical = max(least, min(high, typical))
        return self.chooser.ask(
            _choice(name, ChoiceKind.LENGTH, least, high, typical, found, minor, beside or name)
        )

    def allow(self, factor: float) -> None:
        """Before the first length: the call is this much cheaper than the product of its lengths says."""
        self.chooser.allowance *= factor

    def integer(self, name: str, typical: int, low: int, high: int, minor: bool = False) -> int:
        """The bounds may follow from lengths."""
        return self._number(name, typical, low, high, classes.of_numbers(low < 0, True), minor)

    def real(self, name: str, typical: float, low: float, high: float, minor: bool = False) -> float:
        steps = round(typical * _STEPS), math.ceil(low * _STEPS), math.floor(high * _STEPS)
        return self._number(name, *steps, classes.of_numbers(low < 0, False), minor) / _STEPS

    def _number(
        self, name: str, typical: int, low: int, high: int, found: tuple[str, ...], minor: bool
    ) -> int:
        high = max(low, high)
        return self.chooser.ask(
            _choice(name, ChoiceKind.NUMBER, low, high, max(low, min(high, typical)), found, minor)
        )

    def order(self, name: str, count: int) -> list[int]:
        """A permutation: none at all, the reverse, or any."""
        left, last = list(range(count)), math.factorial(count) - 1
        number = self._number(name, last // 2 + 1, 0, last, classes.of_numbers(False, False), False)
        found = []
        for size in range(count, 0, -1):
            position, number = divmod(number, math.factorial(size - 1))
            found.append(left.pop(position))
        return found

    def dims(
        self,
        name: str = "x",
        ranks: Sequence[int] = ANY_RANK,
        *,
        least: int = 0,
        most: int | None = None,
        typical: tuple[int, int] = (3, 17),
        minor: bool = False,
    ) -> tuple[int, ...]:
        """A shape. The lengths at its ends meet every other choice in a cover; those between are minor."""
        rank = self.choice(ranks, f"{name} rank")
        bounds: dict[str, Any] = {"least": least, "most": most}
        last = [self.length(f"{name}[-1]", typical[1], minor=minor, **bounds)] if rank else []
        first = [self.length(f"{name}[0]", typical[0], minor=minor, **bounds)] if rank > 1 else []
        inner = [self.length(f"{name}[-{back}]", 2, minor=True, **bounds) for back in range(2, rank)]
        return *first, *inner[::-1], *last

    def axis(self, rank: int, name: str = "axis", signed: bool = True) -> int:
        """The last, the first or an inner one, counted from either end. A 0-D tensor has 0 and -1."""
        places = {"last": max(rank - 1, 0), "first": 0, "second": 1, "last but one": rank - 2, "third": 2}
        axis = self.choice(dict(list(places.items())[: max(rank, 1)]), name)
        return axis - max(rank, 1) if signed and self.flag(f"{name} from the end", True) else axis

    def dims_and_axis(
        self,
        ranks: Sequence[int] = ANY_RANK[:-1],
        *,
        least: int = 0,
        least_along: int | None = None,
        most_along: int | None = None,
        typical_along: int = 17,
        signed: bool = True,
    ) -> tuple[tuple[int, ...], int]:
        """A shape and one of its axes, whose length is a choice of its own wherever it lies."""
        rank = self.choice(ranks, "x rank")
        axis = self.axis(rank, signed=signed)
        if not rank:
            return (), axis
        along = self.length(
            "along", typical_along, least=least if least_along is None else least_along, most=most_along
        )
        across = [self.length("across", least=least)] if rank > 1 else []
        others = [self.length(f"across {at}", 2, least=least, minor=True) for at in range(2, rank)] + across
        others.insert(axis % rank, along)
        return tuple(others), axis
