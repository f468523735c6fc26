"""What a run shows on the terminal."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from op_test_base.core.result import WRONG, Result
from op_test_base.core.vocabulary import Status
from op_test_base.formats.results import Run
from op_test_base.formats.text import visible
from op_test_base.report.environment import device_warning, setting
from op_test_base.report.faults import Symptom
from op_test_base.report.verdict import SKIPPED, UNTESTED, Verdict, some_of

SHOWN = 10  # lines of any list; the report has them all
_SCREEN = 42  # lines of the summary
_MOST_FAULTS = 8
_MOST_IN_FULL = 2  # so few faults are shown with their messages
_MOST_LINES = 10  # of one message
_MOST_COLUMNS = 200  # of a line that is no command
_MOST_AS_THEY_HAPPEN = 4


def say(text: str = "") -> None:
    print(visible(text, lines=True), flush=True)


class Progress:
    """A bar on a terminal; in a CI log, a line for each tenth. It shows the first failures at once."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.total = self.done = 0
        self.counts: Counter[str] = Counter()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def start(self, run: Run) -> None:
        header = run.header
        lacking = sum(result.status == Status.UNSUPPORTED for result in run.results)
        total, done = self.total, self.done = header.planned - lacking, len(run.results) - lacking
        others = f"; the device lacks the kernels of {lacking:,} more" * bool(lacking)
        say(f"{total} {'test' if total == 1 else 'tests'} on {setting(header)}{others}")
        if header.shapes:
            say(f"About {header.shapes:,} distinct shapes. If the card compiles each, see --max-shapes.")
        if warning := device_warning(header):
            say(warning)
        if sys.stderr.isatty():
            from tqdm import tqdm

            self.bar = tqdm(total=total, initial=done, unit="test", leave=False, dynamic_ncols=True)

    def advance(self, result: Result) -> None:
        self.done += 1
        self.counts[result.status] += 1
        tally = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        if result.status in WRONG and sum(self.counts[each] for each in WRONG) <= _MOST_AS_THEY_HAPPEN:
            (say if self.bar is None else self.bar.write)(f"{result.status.upper():8}{visible(result.id)}")
        if self.bar is not None:
            self.bar.set_postfix_str(tally, refresh=False)
            self.bar.update()
        elif self.total >= 100 and self.done * 10 // self.total > (self.done - 1) * 10 // self.total:
            say(f"[{self.done}/{self.total}] {tally}")


def closing(run: Run, out: Path, resume: str = "run") -> int:
    """On one screen: the order of work, the caveats and the verdict. Returns the exit status."""
    verdict = Verdict(run)
    first = [*_order_of_work(verdict), *_missing(verdict)]
    rows = [row for row in verdict.table() if set(row[1:]) != {"0"}]
    last = [
        "",
        *(f"{status:14}" + "".join(f"{count:>14}" for count in counts) for status, *counts in rows),
        *verdict.notices(),
        verdict.kernel_sentence,
        f"{verdict.word}: {verdict.sentence}",
        *[f"To finish it: npu-qualify {resume} --resume --out {shlex.quote(str(out))}"]
        * bool(run.unfinished),
        f"Report: {out / 'report.html'}",
    ]
    say("\n".join([*first, *_caveats(verdict, _SCREEN - len(first) - len(last)), *last]))
    return verdict.exit_status


def failures(verdict: Verdict) -> None:
    for line in _order_of_work(verdict):
        say(line)


def _order_of_work(verdict: Verdict) -> Iterator[str]:
    device, faults, others = verdict.header.device_name, verdict.faults, verdict.unattributed
    is_in_full = len(faults) + len(others) <= _MOST_IN_FULL
    yield from ["", "Order of work:"] * bool(faults or others)
    for number, fault in enumerate(faults[:_MOST_FAULTS], 1):
        bad = fault.example
        yield _line(f"{number}. {some_of(fault.names)}: {fault.sentence} ({fault.extent}; {fault.harm})")
        if is_in_full:
            yield from [_line(f"   smallest call: {fault.smallest}")] * bool(bad.problem.smallest)
            yield from _message(bad.problem.describe(device, bad.result.dtype))
        else:
            error = [bad.problem.headline] * (fault.symptom is Symptom.RAISED or not fault.smallest)
            yield _line(f"   {' '.join([fault.smallest, *error]).strip()}")
        if is_in_full or number == 1:
            yield visible(f"   again: {verdict.command(bad.result, bad.problem)}")
    shown = others[: max(0, _MOST_FAULTS - len(faults))]
    for result in shown:
        yield _line(f"{result.status.upper()} {result.id}")
        problem = next((problem for problem in result.problems if not problem.blamed), None)
        text = problem.describe(device, result.dtype) if problem else f"{result.message}\n{result.output}"
        lines = [*_message(text), visible(f"   again: {verdict.command(result)}")]
        yield from lines if is_in_full else lines[:1]
    more = {
        "faults": len(faults[_MOST_FAULTS:]),
        "failures that no single kernel explains": len(others) - len(shown),
    }
    if any(more.values()):
        yield "Further, in the report: " + "; ".join(
            f"{what} ({count})" for what, count in more.items() if count
        )


def _missing(verdict: Verdict) -> list[str]:
    steps = [_line(f"    {step}") for step in verdict.missing if step.workloads][:2]
    return ["Missing kernels to write first:", *steps] if steps else []


def _caveats(verdict: Verdict, room: int) -> Iterator[str]:
    """Each list has a line, and its first entries as far as there is room."""
    lists = verdict.caveats
    entries = {
        title: [] if title in (SKIPPED, UNTESTED) else list(map(str, caveats)) for title, caveats in lists
    }
    room -= 1 + len(lists)
    most = max(
        n for n in range(SHOWN + 1) if not n or sum(len(each[:n]) for each in entries.values()) <= room
    )
    yield from [""] * bool(lists)
    for title, caveats in lists:
        shown = entries[title][:most]
        first = "" if shown else " " + some_of(map(str, caveats))
        yield _line(f"{title} ({len(caveats):,}):{first}")
        yield from (visible(f"    {text}") for text in shown)


def listing(title: str, lines: list[str]) -> None:
    say(f"\n{title}:")
    for line in lines[:SHOWN]:
        say(f"    {visible(line)}")
    if len(lines) > SHOWN:
        say(f"    ... and {len(lines) - SHOWN} more in the report")


def _line(text: str) -> str:
    return visible(text if len(text) <= _MOST_COLUMNS else f"{text[: _MOST_COLUMNS - 4]} ...")


def _message(text: str) -> list[str]:
    lines = text.strip().split("\n")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["  [...]"]
    return [f"   {line}" for line in lines]
