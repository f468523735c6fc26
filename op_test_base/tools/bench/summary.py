"""What a run of `bench` amounts to. The terminal, the page and summary.md say it in these same words."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from op_test_base.formats.results import Run
from op_test_base.formats.timings import BYTES, Bench
from op_test_base.report.verdict import Verdict, some_of
from op_test_base.tools.bench import figures
from op_test_base.tools.bench.changes import Changes
from op_test_base.tools.bench.cliffs import cliffs
from op_test_base.tools.bench.roofline import KernelTime, Roofline

TUNING_HEADINGS = ("kernel", "launches", "time", "of all", "of roofline", "could save", "rank by saving")


@dataclass
class Summary:
    bench: Bench
    checks: Run
    changes: Changes | None = None

    def __post_init__(self) -> None:
        self.verdict, self.roofline = Verdict(self.checks), Roofline(self.bench)
        self.tuning_list = self.roofline.tuning_list()
        self.exit_status = int(bool(self.verdict.wrong or self.checks.unfinished or not self.tuning_list))

    @property
    def word(self) -> str:
        if self.verdict.wrong:
            return "FAILED"
        return "INCOMPLETE" if self.checks.unfinished else "TIMED" if self.tuning_list else "NOTHING TIMED"

    @property
    def sentence(self) -> str:
        timed = sum(each.is_timed for each in self.bench.timings)
        untimed = len(self.bench.timings) - timed
        parts = [f"kernels with a time: {len(self.tuning_list)}", f"calls that were right and timed: {timed}"]
        parts += [f"calls without a time: {untimed}"] * bool(untimed)
        parts += [f"wrong: {some_of(each.name for each in self.verdict.broken)}"] * bool(self.verdict.broken)
        parts += [f"{self.checks.unfinished} tests have no result"] * bool(self.checks.unfinished)
        return "; ".join(parts) + "."

    def notices(self) -> list[str]:
        if self.checks.header.device_name == "sim":
            return [
                "SIMULATED DEVICE. These are times of this host's CPU, and say nothing of any NPU's speed."
            ]
        return list(filter(None, [self.verdict.device_warning]))

    def peaks(self) -> list[tuple[str, str]]:
        return [
            (
                "Best rate of moving bytes" if kind == BYTES else f"Best rate in {kind}",
                figures.amount(rate, "B/s" if kind == BYTES else "op/s")
                + (", from the device file" if kind in self.bench.header.stated else ", measured"),
            )
            for kind, rate in self.roofline.peaks.items()
        ]

    def tuning_rows(self) -> list[tuple[str, ...]]:
        total = sum(each.seconds for each in self.tuning_list)
        by_saving = sorted(self.tuning_list, key=lambda each: -(each.saving or 0))
        ranks = {each.kernel: rank for rank, each in enumerate(by_saving, 1)}

        def row(each: KernelTime) -> tuple[str, ...]:
            reached = None if each.saving is None else 1 - each.saving / each.seconds
            times = figures.duration(each.seconds), *map(figures.percentage, (each.seconds / total, reached))
            rank = "" if each.saving is None else str(ranks[each.kernel])
            return each.kernel, f"{each.launches:,}", *times, figures.duration(each.saving), rank

        return list(map(row, self.tuning_list))

    def findings(self) -> dict[str, list[str]]:
        """The lines under each title, one for a kernel."""
        blocking, helpers, untimed = defaultdict(list), defaultdict(set), defaultdict(list)
        for each in self.bench.timings:
            if each.blocks_host:
                blocking[each.kernel].append(each)
            if each.is_timed:
                helpers[each.kernel].update(each.on_cpu)
            else:
                untimed[each.kernel, figures.why_untimed(each)].append(each)
        is_told = any(each.blocks_host is not None for each in self.bench.timings)
        found = {
            "Cliffs": [
                f"{cliff.kernel}, by {cliff.cause}: {cliff.slow.description} takes {cliff.factor:.1f} times "
                f"as long as {cliff.neighbour.description}" + f" ({count} slow calls)" * (count > 1)
                for cliff, count in cliffs(self.bench.timings)
            ],
            "Kernels that block the host until the device is idle": [
                f"{kernel}: {len(calls)} calls, such as {calls[0].description}"
                for kernel, calls in blocking.items()
            ],
            "Times that include work on the CPU": [
                f"{kernel}: {', '.join(sorted(names))} fell back"
                for kernel, names in helpers.items()
                if names
            ],
            "Calls without a time": [
                f"{kernel}: {why}, in {some_of(dict.fromkeys(each.dtype for each in calls))}"
                + f" ({calls[0].reason})" * bool(calls[0].reason)
                for (kernel, why), calls in untimed.items()
            ],
            "Lost checks": [
                "Whether a kernel blocks the host: no work could be seen to be queued on this device"
            ]
            * bool(self.tuning_list and not is_told),
        }
        return {title: lines for title, lines in found.items() if lines}
