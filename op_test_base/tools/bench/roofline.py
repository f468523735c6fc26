"""How near each call comes to the device's best rates, and which kernels to tune first."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from dataclasses import dataclass

from op_test_base.core.vocabulary import Layout
from op_test_base.formats.timings import BYTES, Bench, Timing

_SPREAD = 4  # between the rates of kernels that only read, and of those that also write


@dataclass(frozen=True)
class KernelTime:
    """Of all its calls, each as often as the model made it."""

    kernel: str
    timings: list[Timing]
    seconds: float
    saving: float | None  # if every call reached the roofline

    @property
    def launches(self) -> int:
        return sum(timing.count for timing in self.timings)


class Roofline:
    def __init__(self, bench: Bench) -> None:
        self.timings = [each for each in bench.timings if each.is_timed and each.layout is Layout.DENSE]
        best = dict(bench.header.measured)
        for each in self.timings:  # a convolution may be faster than the device's matmul
            if each.operations and each.dtype in best and not each.on_cpu:
                best[each.dtype] = max(best[each.dtype], each.operations / each.seconds)
        self.peaks = best | bench.header.stated
        self._sizes: list[int] = []
        self._rates: list[float] = []
        if BYTES in best and BYTES not in bench.header.stated:
            self._sizes, self._rates = _best_by_size(self.timings, best[BYTES])
            self.peaks[BYTES] = max(self._rates, default=best[BYTES])
        self._copying = (bench.header.measured | bench.header.stated).get(BYTES)

    def byte_rate(self, size: float) -> float | None:
        """The best that a call of this size can reach. A small one may stay in a cache."""
        at = bisect.bisect_left(self._sizes, size)
        return self._rates[at] if at < len(self._rates) else self._copying

    def moves_its_bytes(self, timing: Timing) -> bool:
        """A view or a shape does not, and so seems far faster than any memory."""
        roof = self.byte_rate(timing.bytes)
        return not roof or timing.bytes / timing.seconds <= roof * (_SPREAD if not self._rates else 1 + 1e-9)

    def least_seconds(self, timing: Timing) -> float | None:
        work = (timing.bytes, self.byte_rate(timing.bytes)), (timing.operations, self.peaks.get(timing.dtype))
        bounds = [amount / rate for amount, rate in work if amount and rate]
        return min(timing.seconds, max(bounds)) if bounds else None

    def share(self, timing: Timing) -> float | None:
        least = self.least_seconds(timing)
        return least and least / timing.seconds

    def tuning_list(self) -> list[KernelTime]:
        """The kernel that takes the most time comes first."""
        grouped = defaultdict(list)
        for timing in self.timings:
            grouped[timing.kernel].append(timing)
        return sorted((self._total(*each) for each in grouped.items()), key=lambda each: -each.seconds)

    def _total(self, kernel: str, timings: list[Timing]) -> KernelTime:
        bounded = [(each, least) for each in timings if (least := self.least_seconds(each))]
        saving = sum(each.count * (each.seconds - least) for each, least in bounded) if bounded else None
        return KernelTime(kernel, timings, sum(each.count * each.seconds for each in timings), saving)


def _best_by_size(timings: list[Timing], copying: float) -> tuple[list[int], list[float]]:
    """For each size, the best rate of a copy or of a call at least as large: a kernel may beat the copy."""
    rates = sorted(
        (each.bytes, each.bytes / each.seconds, (each.peak_memory or 0) * _SPREAD >= each.bytes)
        for each in timings
        if each.bytes
    )
    surest = max([copying, *(rate for _, rate, has_written in rates if has_written)])
    rates = [each for each in rates if each[1] <= _SPREAD * surest]
    best = itertools.accumulate((rate for _, rate, _ in reversed(rates)), max, initial=copying)
    return [size for size, _, _ in rates], list(best)[:0:-1]
