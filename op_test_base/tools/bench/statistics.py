"""Medians of noisy times, and whether two sets of them differ."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from op_test_base.formats.timings import Timing

CONFIDENCE = 0.95
# The chances that noise alone makes any one call, or any test as a whole, look slower.
_FALSE_CALLS, _FALSE_TESTS = 0.01, 0.04
# All below is in natural logarithms of times, so 0.01 is about 1 %.
_LEAST_SCALE = 0.008  # two processes differ so much even where each is steady
_HOST_SWING = 0.2  # a change in the host's speed from which its effect on a call can be learnt
_HOST_DOUBT = 0.25  # of a change in the host's speed, since calls differ in its effect
_FEWEST_SWINGS, _FEWEST_CALLS, _FEWEST_TESTS = 20, 3, 16


def median_interval(times: Sequence[float]) -> tuple[float, float]:
    """The narrowest pair of order statistics that holds the true median, whatever the distribution."""
    ordered, count = sorted(times), len(times)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    inner = max(0, sum(2 * tail <= 1 - CONFIDENCE for tail in tails) - 1)
    return ordered[inner], ordered[-1 - inner]


@dataclass(frozen=True)
class Ratio:
    """Of a call's new time to its old one."""

    estimate: float
    is_significant: bool  # with all the calls compared taken into account
    high: float  # a bound at 95 %, for this call alone


def ratios(pairs: Sequence[tuple[Timing, Timing]]) -> list[Ratio]:
    """A call differs if it does so by far, or if the calls of its test do so together."""
    effect = _host_effect([each for pair in pairs for each in pair])
    adjusted = [[_adjusted(each, effect) for each in pair] for pair in pairs]
    shifts = [_best_level(new, effect) - _best_level(old, effect) for old, new in pairs]
    leasts = [_least_shift(*(pair if shift > 0 else pair[::-1])) for pair, shift in zip(pairs, shifts)]
    by_test, certain = defaultdict(list), defaultdict(list)
    for (timing, _), shift, least in zip(pairs, shifts, leasts):
        by_test[timing.test].append(shift)
        certain[timing.test].append(math.copysign(max(least, 0.0), shift))
    shared = {test: abs(statistics.median(each)) for test, each in certain.items()}
    together = {test: statistics.median(each) for test, each in by_test.items() if len(each) >= _FEWEST_CALLS}

    # Neither of these grows when a kernel really has changed.
    halves = [(_level(each[::2]) - _level(each[1::2])) / math.sqrt(2) for pair in adjusted for each in pair]
    scatter = [shift - centre for test, centre in together.items() for shift in by_test[test]]
    of_calls = max(_scale(halves), _scale(scatter))
    of_tests = _reach(of_calls, _FALSE_TESTS / (len(by_test) or 1))
    if len(together) >= _FEWEST_TESTS:  # most have not changed, so their spread is chance
        drift = statistics.median(together.values())
        spread = _scale([each - drift for each in together.values()])
        of_tests = min(of_tests, abs(drift) + _reach(spread, _FALSE_TESTS / len(by_test)))

    def ratio(old: Timing, new: Timing, shift: float, least: float, rounds: list[list[float]]) -> Ratio:
        faster = rounds[0 if shift > 0 else 1]
        unsteadiness = statistics.median(faster) - _level(faster)
        is_alone = least > unsteadiness + _reach(of_calls, _FALSE_CALLS / len(pairs))
        is_together = shift * together.get(old.test, 0.0) > 0 and shared[old.test] > of_tests
        doubt = _HOST_DOUBT * abs(_host_level(new) - _host_level(old)) - math.log1p(-old.stalled)
        high = shift + doubt + _reach(of_calls, 1 - CONFIDENCE)
        return Ratio(math.exp(shift), is_alone or (is_together and least > 0), math.exp(high))

    return [
        ratio(*pair, shift, least, rounds)
        for pair, shift, least, rounds in zip(pairs, shifts, leasts, adjusted)
    ]


def _least_shift(faster: Timing, slower: Timing) -> float:
    """What is left if the host made all that it can have made. A slower kernel has no fast round."""
    quiet, hosts = _host_level(faster), _logarithms(slower.host_seconds)
    has_been_quiet = min(hosts) - quiet < _HOST_SWING
    swing = (min(hosts) if has_been_quiet else statistics.median(hosts)) - quiet
    fastest = math.log(min(slower.rounds) * (1 - slower.stalled))
    return fastest - _level(_logarithms(faster.rounds)) - max(0.0, swing)


def _host_effect(timings: Sequence[Timing]) -> float:
    """The power of the host's time with which the usual call's time goes."""
    slopes = [
        (time - time_centre) / (host - host_centre)
        for timing in timings
        for times, hosts in [(_logarithms(timing.rounds), _logarithms(timing.host_seconds))]
        for time_centre, host_centre in [map(statistics.median, (times, hosts))]
        for time, host in zip(times, hosts)
        if abs(host - host_centre) > _HOST_SWING
    ]
    return min(max(statistics.median(slopes), 0.0), 1.0) if len(slopes) >= _FEWEST_SWINGS else 0.0


def _adjusted(timing: Timing, effect: float) -> list[float]:
    return [math.log(time / host**effect) for time, host in zip(timing.rounds, timing.host_seconds)]


def _best_level(timing: Timing, effect: float) -> float:
    """No round counts as faster than the fastest, or a hiccup of the host alone would pass for speed."""
    least = math.log(min(timing.rounds) / min(timing.host_seconds) ** effect)
    return _level([max(least, each) for each in _adjusted(timing, effect)])


def _level(logarithms: Sequence[float]) -> float:
    """Noise only adds time, so the fastest third of the rounds says most."""
    return statistics.fmean(sorted(logarithms)[: math.ceil(len(logarithms) / 3)])


def _host_level(timing: Timing) -> float:
    return _level(_logarithms(timing.host_seconds))


def _logarithms(times: Sequence[float]) -> list[float]:
    return list(map(math.log, times))


def _scale(errors: Sequence[float]) -> float:
    """That of a Laplace distribution with the same 80th percentile. Times have longer tails than a normal."""
    sizes = sorted(map(abs, errors)) or [0.0]
    return max(_LEAST_SCALE, sizes[int(0.8 * len(sizes))] / math.log(5))


def _reach(scale: float, chance: float) -> float:
    """The error that is exceeded, in one direction, with this chance."""
    return -scale * math.log(2 * chance)
