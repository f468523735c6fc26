"""Judge the output of a random kernel. Each check raises AssertionError and says what is off.

A right generator fails a call of any check with a probability of at most FALSE_ALARM. That is a bound, not an
approximation for large samples: every statistic is a count, and the budget is shared among the counts.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

__all__ = [
    "FALSE_ALARM",
    "assert_distributed",
    "assert_frequencies",
    "assert_independent",
    "assert_unordered",
]

FALSE_ALARM = 1e-11

# Where the distribution function is tested: evenly in the middle, by ratio in the tails.
_TAIL = 10.0 ** -np.array([2, 2.5, 3, 3.5, 4, 5, 6])
_LEVELS = np.concatenate([_TAIL[::-1], np.linspace(0.025, 0.975, 39), 1 - _TAIL])

Function = Callable[[np.ndarray], np.ndarray]


def assert_distributed(values: ArrayLike, cdf: Function, quantile: Function, rounding: float = 0.0) -> None:
    """Independent draws from a continuous distribution, each then moved by at most `rounding`."""
    ordered = np.sort(np.asarray(values, np.float64), axis=None)
    if not np.isfinite(ordered).all():
        raise AssertionError(f"{np.sum(~np.isfinite(ordered))} of {ordered.size} values are not finite")
    if not ordered.size:
        return
    # A count says nothing of how far out a value lies, so the extremes are judged on their own.
    beyond = min(cdf(ordered[:1] + rounding)[0], 1 - cdf(ordered[-1:] - rounding)[0])
    if ordered.size * beyond < FALSE_ALARM / 4:
        raise AssertionError(f"the values span [{ordered[0]}, {ordered[-1]}], which is too far out")
    bounds = quantile(_LEVELS)
    _assert_binomial(
        np.searchsorted(ordered, bounds, side="right"),
        ordered.size,
        cdf(bounds - rounding),
        cdf(bounds + rounding),
        lambda index: f"are at most {bounds[index]:.6g}",
        FALSE_ALARM / 2,
    )


def assert_frequencies(
    counts: ArrayLike, draws: int, probabilities: ArrayLike, rounding: float = 0.0
) -> None:
    """Event i happened `counts[i]` times in so many independent draws. The events may depend on each other.

    `rounding` is how far the kernel's probabilities may be off, unless they are 0 or 1.
    """
    seen, chances = (np.ravel(array) for array in np.broadcast_arrays(counts, probabilities))
    slack = np.where((chances > 0) & (chances < 1), rounding, 0.0)
    _assert_binomial(
        seen, draws, chances - slack, chances + slack, lambda index: f"show outcome {index}", FALSE_ALARM
    )


def assert_independent(first: ArrayLike, second: ArrayLike) -> None:
    """Neither sequence tells anything of the other, at any offset: a stream that restarts or overlaps fails.

    `second` must be equally likely in every order, as independent draws and permutations are.
    """
    one, other = _upper_half(first), _upper_half(second)
    size = one.size
    if not size:
        return
    # For each cyclic offset, how often both are in their upper halves. That count is hypergeometric, and
    # Chernoff's bound for the binomial holds for it too (Hoeffding 1963, section 6).
    both = np.rint(np.fft.irfft(np.fft.rfft(one).conj() * np.fft.rfft(other), size))
    draws, share = max(one.sum(), 1), other.mean() if one.any() else 0.0
    for offset in (int(both.argmax()), int(both.argmin())):
        seen = abs(both[offset]) / draws
        surprise = draws * (scipy.special.rel_entr(seen, share) + scipy.special.rel_entr(1 - seen, 1 - share))
        if surprise > np.log(2 * size / FALSE_ALARM):
            raise AssertionError(
                f"the draws are not independent: at an offset of {offset}, {both[offset]:.0f} of {size} "
                f"pairs are both high, expected about {draws * share:.0f}"
            )


def assert_unordered(values: ArrayLike) -> None:
    """The order of one sequence is random: it does not drift, repeat itself or follow its neighbours.

    This is three comparisons.
    """
    flat = np.ravel(values)
    half = flat.size // 2
    assert_independent(np.arange(flat.size), flat)
    assert_independent(flat[:half], flat[half : 2 * half])
    assert_independent(flat[: 2 * half : 2], flat[1::2])


def _upper_half(values: ArrayLike) -> np.ndarray:
    """Split at the median, with its ties on the side that leaves the halves more even."""
    flat = np.asarray(values, np.float64).ravel()
    if not flat.size:
        return flat
    median = np.median(flat)
    return min(flat > median, flat >= median, key=lambda high: abs(high.mean() - 0.5)).astype(np.float64)


def _assert_binomial(
    counts: np.ndarray,
    draws: int,
    least: np.ndarray,
    most: np.ndarray,
    describe: Callable[[int], str],
    budget: float,
) -> None:
    """Each count is binomial, with a probability between `least` and `most`."""
    if not draws or not counts.size:
        return
    counts, least, most = counts.astype(np.int64), np.clip(least, 0, 1), np.clip(most, 0, 1)
    too_few = scipy.special.bdtr(counts, draws, least)
    too_many = scipy.special.bdtrc(counts - 1, draws, most)
    chances = np.nan_to_num(np.minimum(too_few, too_many))  # NaN: more events than draws
    worst = int(chances.argmin())
    if chances[worst] < budget / (2 * counts.size):
        raise AssertionError(
            f"{counts[worst]} of {draws} draws {describe(worst)}, expected about "
            f"{draws * (least[worst] + most[worst]) / 2:.6g}; the chance of that is {chances[worst]:.2g}"
        )
