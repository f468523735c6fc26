"""Medians of noisy times, and whether two sets of them differ."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95
_FALSE_ALARMS = 0.01  # the chance that any of all the calls compared is called changed when none is
_MAD_TO_DEVIATION = 1.4826
_LEAST_DRIFT = 0.03  # of a logarithm: two processes differ so much even where each is steady
_ENOUGH_CALLS = 8  # to tell from their spread how much two runs differ by chance


def median_interval(times: Sequence[float]) -> tuple[float, float]:
    """The narrowest pair of order statistics that holds the true median, whatever the distribution."""
    ordered, count = sorted(times), len(times)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    inner = max(0, sum(2 * tail <= 1 - CONFIDENCE for tail in tails) - 1)
    return ordered[inner], ordered[-1 - inner]


@dataclass(frozen=True)
class Ratio:
    """Of a new time to an old one, with bounds that hold for all the calls compared at once."""

    estimate: float
    low: float
    high: float
    likely_high: float  # at 95 %, for this call alone


def ratios(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> list[Ratio]:
    """For the rounds of each call in two runs."""
    levels = [(_level(old), _level(new)) for old, new in pairs]
    shifts = [new - old for (old, _), (new, _) in levels]
    drift = max(_LEAST_DRIFT, _deviation(shifts) if len(shifts) >= _ENOUGH_CALLS else 0.0)
    reach = statistics.NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(1, len(pairs)))
    sides = (0, -reach, reach, statistics.NormalDist().inv_cdf(CONFIDENCE))
    errors = [math.hypot(old, new, drift) for (_, old), (_, new) in levels]
    return [
        Ratio(*(math.exp(shift + side * error) for side in sides)) for shift, error in zip(shifts, errors)
    ]


def _level(rounds: Sequence[float]) -> tuple[float, float]:
    """Noise only adds time, so the faster half of the rounds gives the level and its error, as logarithms."""
    quiet = sorted(map(math.log, rounds))[: max(2, (len(rounds) + 1) // 2)]
    return statistics.fmean(quiet), statistics.stdev(quiet) / math.sqrt(2)


def _deviation(values: Sequence[float]) -> float:
    centre = statistics.median(values)
    return _MAD_TO_DEVIATION * statistics.median(abs(value - centre) for value in values)
