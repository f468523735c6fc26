"""The page, summary.md and the terminal's last words for a run of `bench`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path

from op_test_base.formats.folder import write_reports
from op_test_base.formats.timings import Timing
from op_test_base.report import entries, markdown, markup, terminal
from op_test_base.report.environment import setting
from op_test_base.report.markup import Markup, anchor, section, tag
from op_test_base.tools.bench import figures
from op_test_base.tools.bench.changes import Changes, Trend
from op_test_base.tools.bench.plot import plots
from op_test_base.tools.bench.summary import TUNING_HEADINGS, Summary

_CALL_HEADINGS = (
    *("call", "count", "median", "95 % interval", "first call"),
    *("peak memory", "bytes/s", "operations/s", "of roofline"),
)
_TUNING = (
    "Time is each call's median times its count. The roofline is the least time that the device's best rates "
    "allow for a call's bytes and operations, and reaching it is what could be saved."
)
_MEASURED = (
    "A measured rate is the best that this plugin reached, so a slow matmul is its own roofline. "
    "State the card's true peaks in the device file to see how far it is from them."
)


def write(summary: Summary, folder: Path) -> None:
    title = f"{summary.word} on {summary.checks.header.device}"
    write_reports(
        folder, {"report.html": markup.document(title, _page(summary)), "summary.md": _text(summary)}
    )


def closing(summary: Summary, out: Path) -> int:
    terminal.failures(summary.verdict)
    for title, lines in summary.findings().items():
        terminal.listing(title, lines)
    if rows := [TUNING_HEADINGS, *summary.tuning_rows()[: terminal.SHOWN]] * bool(summary.tuning_list):
        first, *widths = (max(map(len, column)) for column in zip(*rows))
        terminal.say("\nTuning list:")
        for name, *cells in rows:
            terminal.say("  ".join([f"    {name:{first}}", *map(str.rjust, cells, widths)]))
    terminal.say()
    for line in (*summary.notices(), f"{summary.word}: {summary.sentence}"):
        terminal.say(line)
    if summary.checks.unfinished:
        terminal.say(f"To finish it: npu-qualify bench --resume --out {shlex.quote(str(out))}")
    terminal.say(f"Report: {out / 'report.html'}")
    return summary.exit_status


def _page(summary: Summary) -> Iterator[str]:
    device, is_good = summary.checks.header.device, not summary.exit_status
    yield markup.banner(summary.word, device, summary.sentence, is_good, summary.notices())
    if summary.changes:
        yield _changes(summary.changes)
    rows = (
        (tag("a", name, href=f"#{anchor('calls', name)}"), *rest) for name, *rest in summary.tuning_rows()
    )
    measured = tag("p", _MEASURED) if set(summary.roofline.peaks) - set(summary.bench.header.stated) else None
    yield section("roofline", "Roofline", plots(summary.roofline), markup.facts(summary.peaks()), measured)
    yield section("tuning", "Tuning list", tag("p", _TUNING), markup.table(TUNING_HEADINGS, rows, "numbers"))
    if findings := summary.findings():
        yield section("findings", "Findings", markup.lists(findings))
    yield from entries.failures(summary.verdict)
    yield section("calls", "All calls", _calls(summary))
    yield section("tested", "What was timed", markup.facts(summary.verdict.facts()))


def _changes(changes: Changes) -> Markup:
    old, doubts = changes.old.header.run, changes.doubts()
    earlier = f"Compared with the run of {old.started} on {setting(old)}. "
    unclear = tag(
        "details", tag("summary", Trend.UNCLEAR.value), tag("ul", (tag("li", each) for each in doubts))
    )
    return section(
        "changes",
        "What changed",
        tag("p", earlier, tag("b", changes.conclusion)),
        markup.lists(changes.sections()),
        unclear if doubts else None,
    )


def _calls(summary: Summary) -> Iterator[Markup]:
    by_kernel: dict[str, list[Timing]] = {each.kernel: [] for each in summary.tuning_list}
    for timing in summary.bench.timings:
        by_kernel.setdefault(timing.kernel, []).append(timing)

    def row(timing: Timing) -> tuple[str, ...]:
        if not timing.is_timed:
            return timing.description, str(timing.count), figures.why_untimed(timing), *[""] * 6
        return (
            timing.description,
            str(timing.count),
            figures.duration(timing.seconds),
            " to ".join(map(figures.duration, timing.interval)),
            figures.duration(timing.first_seconds),
            figures.amount(timing.peak_memory, "B"),
            figures.amount(timing.bytes / timing.seconds, "B/s"),
            figures.amount(timing.operations and timing.operations / timing.seconds, "op/s"),
            figures.percentage(summary.roofline.share(timing)),
        )

    for kernel, found in by_kernel.items():
        yield tag("h3", kernel, id=anchor("calls", kernel))
        yield markup.table(_CALL_HEADINGS, map(row, found), "numbers times")


def _text(summary: Summary) -> Iterator[str]:
    header, escaped = summary.checks.header, markdown.escaped
    lines = [
        f"## npu-qualify bench on {escaped(header.device)}: {summary.word}",
        "",
        escaped(summary.sentence),
    ]
    for notice in summary.notices():
        lines += ["", f"> **{escaped(notice)}**"]
    lines += ["", *markdown.table(TUNING_HEADINGS, summary.tuning_rows()[: markdown.SHOWN])]
    for title, found in summary.findings().items():
        lines += markdown.section(title, list(map(markdown.code, found)))
    lines += (
        markdown.changes(summary.changes.conclusion, summary.changes.sections()) if summary.changes else []
    )
    return (f"{line}\n" for line in lines)
