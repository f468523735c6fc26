"""What got slower or faster between two runs of `bench`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

from op_test_base.core.vocabulary import Word
from op_test_base.formats.timings import Bench, Timing
from op_test_base.tools.bench import figures
from op_test_base.tools.bench.statistics import Ratio, ratios

DEFAULT_SIZE = 0.1


class Trend(Word):
    SLOWER = "Slower"
    FASTER = "Faster"
    UNCLEAR = "Too noisy to tell"
    SAME = "No change"


@dataclass(frozen=True)
class Change:
    old: Timing
    new: Timing
    ratio: Ratio

    def trend(self, size: float) -> Trend:
        """A change must be both large and certain. So must its absence, at twice the size."""
        ratio, least = self.ratio, 1 + size
        if ratio.estimate >= least and ratio.is_significant:
            return Trend.SLOWER
        if ratio.estimate <= 1 / least and ratio.is_significant:
            return Trend.FASTER
        return Trend.UNCLEAR if ratio.estimate >= least or ratio.high >= least**2 else Trend.SAME

    def __str__(self) -> str:
        times = " to ".join(figures.duration(each.seconds) for each in (self.old, self.new))
        return f"{self.ratio.estimate:.2f} times as long, {times}, in {self.new.description}"


class Changes:
    """It reads as `report.diff.Diff` does. `size` is the least slowing that counts, as a fraction."""

    def __init__(self, old: Bench, new: Bench, size: float = DEFAULT_SIZE) -> None:
        self.old, self._size = old, size
        self._devices = old.header.run.device_name, new.header.run.device_name
        before, after = ({each.key: each for each in bench.timings if each.is_timed} for bench in (old, new))
        pairs = [(each, after[key]) for key, each in before.items() if key in after]
        found = ratios(pairs)
        self.changes = [Change(*pair, ratio) for pair, ratio in zip(pairs, found)]
        self._by_trend: dict[Trend, list[Change]] = {trend: [] for trend in Trend}
        for change in self.changes:
            self._by_trend[change.trend(size)].append(change)
        slower = self._by_trend[Trend.SLOWER]
        alone = {each.new.kernel for each in slower if each.new.launched == [each.new.kernel]}
        # A call that only launches such a kernel on its way says nothing of its own.
        slower[:] = [
            c for c in slower if c.new.kernel in alone or c.new.backward or not alone & set(c.new.launched)
        ]
        untimed = [each for each in new.timings if not each.is_timed]
        # A test that got to none of its calls has one line, with no shapes.
        lost = {each.key: each for each in untimed} | {
            key: whole for whole in untimed if not whole.bytes for key in before if key[0] == whole.test
        }
        self._lost = [(each, lost[key]) for key, each in before.items() if key in lost]
        self._unmatched = len(before) - len(pairs) - len(self._lost), len(after) - len(pairs)

    @property
    def is_of_one_device(self) -> bool:
        return len(set(self._devices)) == 1

    @property
    def slower_kernels(self) -> list[str]:
        return sorted({change.new.kernel for change in self._by_trend[Trend.SLOWER]})

    @property
    def regressed(self) -> bool:
        return self.is_of_one_device and bool(self.slower_kernels or self._lost)

    @property
    def conclusion(self) -> str:
        total, unclear, size = (
            len(self.changes),
            len(self._by_trend[Trend.UNCLEAR]),
            f"{self._size * 100:g} %",
        )
        if not self.is_of_one_device:
            return f"No verdict: {' and '.join(self._devices)} are different devices."
        if self.regressed:
            parts = [f"{', '.join(self.slower_kernels)} got slower by {size} or more"] * bool(
                self.slower_kernels
            )
            parts += [f"{len(self._lost)} calls that had a time have none now"] * bool(self._lost)
            return f"Regression: {'; '.join(parts)}."
        if not total:
            return "No verdict: the two runs have no timed call in common."
        if 2 * unclear > total:
            return (
                f"The runs are too noisy to tell: {unclear} of {total} calls may or may not be {size} slower."
            )
        rest = f"; the other {unclear} are too noisy to tell" * bool(unclear)
        return f"No regression of {size} in {total - unclear} calls{rest}."

    def sections(self) -> dict[str, list[str]]:
        """The lines under each title, one for a kernel."""
        if not self.is_of_one_device:
            return {f"Time on {self._devices[1]} against {self._devices[0]}": _by_kernel(self.changes)}
        gone, added = self._unmatched
        found = {
            Trend.SLOWER.value: _by_kernel(self._by_trend[Trend.SLOWER]),
            "No longer timed": [
                f"{old.kernel}: {figures.why_untimed(new)}, in {old.description}" for old, new in self._lost
            ],
            Trend.FASTER.value: _by_kernel(self._by_trend[Trend.FASTER], is_faster=True),
            "Not compared": [f"{gone} calls of the old run, and {added} of the new"] * bool(gone or added),
        }
        return {title: lines for title, lines in found.items() if lines}

    def doubts(self) -> list[str]:
        return _by_kernel(self._by_trend[Trend.UNCLEAR]) if self.is_of_one_device else []

    def render(self) -> str:
        blocks = (
            [f"{title}:", *(f"    {line}" for line in lines), ""] for title, lines in self.sections().items()
        )
        return "\n".join([*itertools.chain.from_iterable(blocks), self.conclusion])


def _by_kernel(changes: list[Change], is_faster: bool = False) -> list[str]:
    """The largest change of each, and the largest first."""
    grouped = defaultdict(list)
    for change in sorted(changes, key=lambda each: each.ratio.estimate, reverse=not is_faster):
        grouped[change.new.kernel].append(change)
    return [
        f"{kernel}: {found[0]}" + f" (and {len(found) - 1} more calls)" * (len(found) > 1)
        for kernel, found in grouped.items()
    ]
