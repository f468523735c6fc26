"""What a run shows on the terminal."""

from __future__ import annotations

import shlex
import sys
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from op_test_base.records.results import WRONG, Result, Run
from op_test_base.records.text import visible
from op_test_base.report.verdict import Verdict, setting

SHOWN = 10  # failures in full, and lines of any list; the report has them all


def say(text: str = "") -> None:
    print(visible(text, lines=True), flush=True)


class Progress:
    """A bar on a terminal; in a CI log, a line for each tenth. Either way, failures as they happen."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.total = self.done = 0
        self.counts: Counter[str] = Counter()

    def start(self, total: int, done: int) -> None:
        self.total, self.done = total, done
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

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def opening(verdict: Verdict) -> None:
    header = verdict.header
    say(f"{header.planned} {'test' if header.planned == 1 else 'tests'} on {setting(header)}")
    if verdict.device_warning:
        say(verdict.device_warning)


def closing(run: Run, out: Path) -> int:
    """Failures, the table by status, and the verdict. Returns the exit status."""
    verdict = Verdict(run)
    for result in verdict.wrong[:SHOWN]:
        say(f"\n{result.status.upper()} {visible(result.id)}")
        say(textwrap.indent(result.message, "    "))
        if result.status != "fail":
            say(textwrap.indent("\n".join(result.output.split("\n")[-25:]), "    | "))
            say(f"    rerun: {verdict.rerun(result)}")
    if len(verdict.wrong) > SHOWN:
        say(f"\n... and {len(verdict.wrong) - SHOWN} more in the report")
    for title, lines in verdict.lists():
        say(f"\n{title}:")
        for line in lines[:SHOWN]:
            say(f"    {visible(line)}")
        if len(lines) > SHOWN:
            say(f"    ... and {len(lines) - SHOWN} more in the report")
    say()
    for status, *counts in verdict.table():
        say(f"{status:14}" + "".join(f"{count:>14}" for count in counts))
    say()
    for notice in verdict.notices():
        say(notice)
    say(f"{verdict.word}: {verdict.sentence}")
    if run.unfinished:
        say(f"To finish it: npu-qualify run --resume --out {shlex.quote(str(out))}")
    say(f"Report: {out / 'report.html'}")
    return verdict.exit_status
