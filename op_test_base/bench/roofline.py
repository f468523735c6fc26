"""How near each call comes to the device's best rates, and which kernels to tune first."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from op_test_base.records.timings import BYTES, Bench, Timing
from op_test_base.records.vocabulary import Layout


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
                best[each.dtype] = max(
                    best[each.dtype], each.operations / (each.seconds + each.launch_seconds)
                )
        self.peaks = best | bench.header.stated

    def least_seconds(self, timing: Timing) -> float | None:
        work = {BYTES: timing.bytes, timing.dtype: timing.operations}
        bounds = [amount / self.peaks[kind] for kind, amount in work.items() if amount and kind in self.peaks]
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
