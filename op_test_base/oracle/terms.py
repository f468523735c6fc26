"""How many terms each element of a result sums. They are counted on the reference, whatever the operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from op_test_base.oracle.tolerance import LONG_SUM

# The share of an input's elements that each draw moves: from 1 in 600 down to 1 in 1,000,000.
_SHARES = np.concatenate([np.full(4, 1 / 600), 2.0 ** -np.arange(10, 20.1, 0.25)])
_ROUGH_SHARES, _MOST_ROUGH = 2.0 ** -np.arange(10, 18), 2**17
_SCREENING = 4  # a long sum changes in nearly all of these first draws
_NOISE = 2.0**-44  # relative; a float64 reference may differ so much from run to run
_COUNTS = 2.0 ** np.arange(8, 32, 0.125)

Function = Callable[[list[np.ndarray]], Sequence["np.ndarray | None"]]


def changes(
    function: Function, moved: list[np.ndarray], results: Sequence[np.ndarray | None]
) -> dict[int, np.ndarray]:
    """By how much each floating result changes for these inputs."""
    with np.errstate(all="ignore"):
        try:
            others = function(moved)
        except (ValueError, ArithmeticError):  # moved out of the operator's domain
            others = results
        return {
            index: after - before
            for index, (before, after) in enumerate(zip(results, others))
            if before is not None
            and after is not None
            and before.dtype.kind in "fc"
            and after.shape == before.shape
        }


def _whole_axes(estimate: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Most sums run over whole axes of an input, so an estimate just short of such a count is that count."""
    counts = {1}
    for length in shape:
        counts |= {count * length for count in counts}
    exact = np.array(sorted(counts))
    above = exact[np.searchsorted(exact, np.minimum(estimate, exact[-1]))]
    return np.where(above <= 2 * estimate, above, estimate)


class TermCount:
    """The more terms an element sums, the fewer inputs have to be moved at random before it changes.

    The estimate is within a factor of about two, and never above the size of the input. A reference
    that is `coarse`, since it computes in float32, would lose a small move in its own rounding.
    """

    def __init__(
        self,
        function: Function,
        inputs: Sequence[np.ndarray],
        results: Sequence[np.ndarray | None],
        is_coarse: bool = False,
    ) -> None:
        self._function, self._inputs, self._results = function, inputs, results
        self._counts: dict[bool, dict[int, np.ndarray]] = {}
        self._factor = 0.75 if is_coarse else 1 - 2.0**-10

    def of(self, result: int, is_rough: bool = False) -> np.ndarray:
        """A rough count takes a fifth of the draws, and errs on the low side."""
        if is_rough not in self._counts:
            counts = self._counts[is_rough] = {}
            for position, array in enumerate(self._inputs):
                if array.dtype.kind in "fc" and array.size >= LONG_SUM:
                    for index, count in self._terms_from(position, counts, is_rough).items():
                        counts[index] = np.maximum(counts.get(index, 0.0), count)
        return self._counts[is_rough].get(result, np.zeros(()))

    def _terms_from(
        self, position: int, known: dict[int, np.ndarray], is_rough: bool
    ) -> dict[int, np.ndarray]:
        shape, rng = self._inputs[position].shape, np.random.default_rng(0)
        shares, screening = (_ROUGH_SHARES, 1) if is_rough else (_SHARES, _SCREENING)
        shares = shares[shares * math.prod(shape) > 0.25]
        hits: dict[int, np.ndarray] = {}
        for draw, share in enumerate(shares, 1):
            changed = self._changed(position, rng.random(shape) < share)
            hits = {index: hits.get(index, 0) + each.astype(int) for index, each in changed.items()}
            # The operands of one long sum give the same count, and each draw costs a reference.
            if draw == screening and all(
                ((each < max(1, screening - 1)) | (known.get(index, 0) >= LONG_SUM / 2)).all()
                for index, each in hits.items()
            ):
                return {}
        usual = (-np.expm1(-np.outer(_COUNTS, shares))).sum(1)  # how often a sum of so many terms changes
        estimates = {index: np.interp(each, usual, _COUNTS) for index, each in hits.items()}
        if is_rough:
            return {
                index: np.minimum(each, min(_MOST_ROUGH, math.prod(shape))) / 2
                for index, each in estimates.items()
            }
        return {index: _whole_axes(each, shape) for index, each in estimates.items()}

    def _changed(self, position: int, moved: np.ndarray) -> dict[int, np.ndarray]:
        inputs = list(self._inputs)
        inputs[position] = np.where(moved, inputs[position] * self._factor, inputs[position])
        found = changes(self._function, inputs, self._results)
        with np.errstate(all="ignore"):
            return {
                index: np.asarray(np.abs(change) > _NOISE * np.abs(self._results[index]))  # type: ignore[arg-type]
                for index, change in found.items()
            }
