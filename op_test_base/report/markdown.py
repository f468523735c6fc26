"""summary.md: short enough for a pull request's comment."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from op_test_base.formats.text import published
from op_test_base.report.environment import setting
from op_test_base.report.verdict import Verdict, some_of

SHOWN = 25


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|~#$@]", lambda match: "\\" + match[0], published(text))


def code(text: str) -> str:
    """A code span, in which forges make no links or mentions."""
    text = published(text if len(text) <= 300 else text[:300] + "...")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"


def _with_code(text: str) -> str:
    """Our own sentences have their traits and conditions between backquotes."""
    parts = re.split(r"`([^`]+)`", text)
    return "".join(code(part) if number % 2 else escaped(part) for number, part in enumerate(parts))


def section(title: str, lines: list[str]) -> list[str]:
    more = [f"- and {len(lines) - SHOWN} more in report.html"] if len(lines) > SHOWN else []
    return ["", f"### {title}", "", *(f"- {line}" for line in lines[:SHOWN]), *more] if lines else []


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return [f"| {' | '.join(row)} |" for row in (headings, rule, *(map(escaped, row) for row in rows))]


def changes(conclusion: str, sections: dict[str, list[str]]) -> list[str]:
    lines = ["", "### What changed", "", escaped(conclusion)]
    for title, changed in sections.items():
        lines += section(f"{title} ({len(changed)})", list(map(code, changed)))
    return lines


def render(verdict: Verdict) -> Iterator[str]:
    header = verdict.header
    lines = [f"## npu-qualify on {escaped(header.device)}: {verdict.word}", "", escaped(verdict.sentence)]
    lines += [verdict.kernel_sentence, escaped(f"Run on {setting(header)}.")]
    for notice in verdict.notices():
        lines += ["", f"> {escaped(notice)}"]
    headings, *rows = verdict.table()
    lines += ["", *table(headings, rows)]
    faults = [
        f"**{escaped(some_of(each.names))}**: {_with_code(each.sentence)} ({each.extent}). "
        + code(each.smallest or each.example.result.id)
        for each in verdict.faults
    ]
    lines += section("Order of work", faults)
    for title, plain in (
        ("Failures that no single kernel explains", False),
        ("Plain tests that went wrong", True),
    ):
        wrong = [result for result in verdict.unattributed if result.plain == plain]
        lines += section(title, [f"**{r.status}** {code(r.id)}: {code(r.headline)}" for r in wrong])
    for title, caveats in verdict.caveats:
        lines += section(f"{title} ({len(caveats)})", [code(str(caveat)) for caveat in caveats])
    unlocking = [step for step in verdict.missing if step.workloads]
    lines += section("Missing kernels", [escaped(str(step)) for step in unlocking])
    if verdict.changes:
        lines += changes(verdict.changes.conclusion, verdict.changes.sections())
    return (f"{line}\n" for line in lines)
