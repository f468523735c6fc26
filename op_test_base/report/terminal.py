"""What a run shows on the terminal."""

from __future__ import annotations

import shlex
import sys
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from op_test_base.core.result import WRONG, Result
from op_test_base.formats.results import Run
from op_test_base.formats.text import visible
from op_test_base.report.environment import device_warning, setting
from op_test_base.report.verdict import Verdict

SHOWN = 10  # kernels in full, and lines of any list; the report has them all
_MOST_CONDITIONS = 3  # of one kernel
_MOST_LINES = 14  # of one message


def say(text: str = "") -> None:
    print(visible(text, lines=True), flush=True)


class Progress:
    """A bar on a terminal; in a CI log, a line for each tenth. Either way, failures as they happen."""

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
        total, done = self.total, self.done = header.planned, len(run.results)
        say(f"{total} {'test' if total == 1 else 'tests'} on {setting(header)}")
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
        if result.status in WRONG:
            (say if self.bar is None else self.bar.write)(f"{result.status.upper():8}{visible(result.id)}")
        if self.bar is not None:
            self.bar.set_postfix_str(tally, refresh=False)
            self.bar.update()
        elif self.total >= 100 and self.done * 10 // self.total > (self.done - 1) * 10 // self.total:
            say(f"[{self.done}/{self.total}] {tally}")


def closing(run: Run, out: Path, resume: str = "run") -> int:
    """The broken kernels, all that the verdict does not cover, and the verdict. Returns the exit status."""
    verdict = Verdict(run)
    failures(verdict)
    for title, caveats in verdict.caveats:
        listing(title, list(map(str, caveats)))
    say()
    for status, *counts in verdict.table():
        say(f"{status:14}" + "".join(f"{count:>14}" for count in counts))
    say()
    for notice in (*verdict.notices(), verdict.kernel_sentence):
        say(notice)
    say(f"{verdict.word}: {verdict.sentence}")
    if run.unfinished:
        say(f"To finish it: npu-qualify {resume} --resume --out {shlex.quote(str(out))}")
    say(f"Report: {out / 'report.html'}")
    return verdict.exit_status


def failures(verdict: Verdict) -> None:
    device = verdict.header.device_name
    for number, kernel in enumerate(verdict.broken):
        say(f"{chr(10) * (number <= SHOWN)}{visible(kernel.name)}: {kernel.sentence}")
        for condition in kernel.conditions[: _MOST_CONDITIONS if number < SHOWN else 1]:
            say(f"    {visible(condition)}")
        if number < SHOWN:
            bad = kernel.smallest
            _message(bad.problem.describe(device, bad.result.dtype), verdict.command(bad.result, bad.problem))
    for result in verdict.unattributed[:SHOWN]:
        say(f"\n{result.status.upper()} {visible(result.id)}")
        problem = next((problem for problem in result.problems if not problem.blamed), None)
        text = problem.describe(device, result.dtype) if problem else f"{result.message}\n{result.output}"
        _message(text, verdict.command(result))
    if len(verdict.unattributed) > SHOWN:
        say(f"\n... and {len(verdict.unattributed) - SHOWN} more such tests in the report")


def listing(title: str, lines: list[str]) -> None:
    say(f"\n{title}:")
    for line in lines[:SHOWN]:
        say(f"    {visible(line)}")
    if len(lines) > SHOWN:
        say(f"    ... and {len(lines) - SHOWN} more in the report")


def _message(text: str, command: str) -> None:
    lines = text.strip().split("\n")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["  [...]"]
    say(textwrap.indent("\n".join([*lines, f"  again: {command}"]), "    "))
