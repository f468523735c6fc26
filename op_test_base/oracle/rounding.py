"""The rounding that a result may carry, measured on its reference in one way for every source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from op_test_base.oracle.compare import Expected
from op_test_base.oracle.terms import Function, TermCount, changes
from op_test_base.oracle.tolerance import finite_size


@dataclass(frozen=True)
class Rounding:
    """`function` gives `results` for `inputs`. It is run again only when a comparison needs that."""

    function: Function
    inputs: Sequence[np.ndarray]
    results: Sequence[np.ndarray | None]
    is_coarse: bool = False  # the function computes in float32
    exact_inputs: frozenset[int] = frozenset()
    # For an eps, the function with the values that it keeps between its passes rounded too.
    rounded_function: Callable[[float], Function] | None = None
    _largest: dict[float, dict[int, list[np.ndarray]]] = field(default_factory=dict, init=False)

    def allowed_in(self, expected: Expected, result: int, has_exact_inputs: bool = False) -> Expected:
        spread = None if has_exact_inputs else partial(self.spread, result, expected.rule.eps)
        return replace(expected, spread=spread, terms=partial(self.terms, result))

    def terms(self, result: int, is_rough: bool = False) -> np.ndarray:
        """How many terms each element sums."""
        return self._term_count.of(result, is_rough)

    def spread(self, result: int, eps: float, draws: int) -> np.ndarray:
        """The farthest that each element moves in so many draws, when the inputs move by eps."""
        by_draws = self._largest.setdefault(eps, {0: [np.zeros(()) for _ in self.results]})
        if draws not in by_draws:
            done = max(count for count in by_draws if count < draws)
            largest = list(by_draws[done])
            for draw in range(done, draws):
                for index, change in self._changes(eps, np.random.default_rng(draw)).items():
                    largest[index] = np.maximum(largest[index], finite_size(change))
            by_draws[draws] = largest
        return by_draws[draws][result]

    @cached_property
    def _term_count(self) -> TermCount:
        return TermCount(self.function, self.inputs, self.results, self.is_coarse)

    def _changes(self, eps: float, rng: np.random.Generator) -> dict[int, np.ndarray]:
        factors = np.array([1 - eps, 1 + eps])
        with np.errstate(all="ignore"):
            moved = [
                np.asarray(array * factors[rng.integers(0, 2, array.shape)])
                if array.dtype.kind in "fc" and position not in self.exact_inputs
                else array
                for position, array in enumerate(self.inputs)
            ]
        function = self.rounded_function(eps) if self.rounded_function else self.function
        return changes(function, moved, self.results)
