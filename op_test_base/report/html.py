"""report.html, for three readers in turn: the release manager, the kernel's author and the customer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from op_test_base.report import certificate, entries, markup, tables
from op_test_base.report.diff import Diff
from op_test_base.report.environment import setting
from op_test_base.report.markup import Markup, section, tag
from op_test_base.report.verdict import BINDING, UNTESTED, Caveat, Verdict

_MOST_OPEN = 10  # entries of a list that is open at first
# What the first screen has no room for.
_BACKGROUND = ("Cards", "Kernels", "Plugins", "Python", "NumPy", "Host", "Platform")


def render(verdict: Verdict, sections: Sequence[str] = ()) -> Iterator[str]:
    """`sections` are HTML that follows the first screen."""
    return markup.document(f"{verdict.word} on {verdict.header.device}", _body(verdict, sections))


def _body(verdict: Verdict, sections: Sequence[str]) -> Iterator[str]:
    header, facts = verdict.header, verdict.facts()
    yield markup.banner(
        verdict.word, header.device, verdict.sentence, not verdict.exit_status, verdict.notices()
    )
    yield _counts(verdict)
    if verdict.wrong:
        yield entries.order_of_work(verdict)
    yield section(
        "tested", "What was tested", markup.facts(row for row in facts if row[0] not in _BACKGROUND)
    )
    yield _contents(verdict)
    yield from sections
    if verdict.changes:
        yield _changes(verdict.changes)
    yield from entries.failures(verdict)
    yield certificate.kernels(verdict)
    yield _caveats(verdict)
    if verdict.missing:
        yield _missing(verdict)
    yield from tables.support(verdict)
    yield from tables.tests(verdict)
    yield section("machine", "The machine", markup.facts(row for row in facts if row[0] in _BACKGROUND))
    yield certificate.signature()


def _counts(verdict: Verdict) -> Markup:
    tiles = (
        tag(
            "a",
            tag("b", f"{count:,}"),
            f" {standing}",
            href=f"#{urlencode({'standing': standing})}",
            class_=standing.name.lower() if count else "none",
        )
        for standing, count in verdict.standing_counts.items()
    )
    return tag("nav", tag("span", "Kernels"), tiles, class_="counts", aria_label="Kernels by standing")


def _missing(verdict: Verdict) -> Markup:
    parts = (
        _list(
            f"For {', '.join(step.workloads)}" if step.workloads else "That no shipped workload launches",
            [tag("li", name) for name in step.kernels],
            is_open=bool(step.workloads),
            class_="names",
        )
        for step in verdict.missing
    )
    order = "A workload needs the kernels under its name, and some above. The most launched come first."
    return section("missing", "Missing kernels", tag("p", order), parts)


def _list(title: str, items: Sequence[Markup], is_open: bool, class_: str | None = None) -> Markup:
    summary = tag("summary", f"{title} ({len(items):,})")
    return tag("details", summary, tag("ul", items), open="" if is_open else None, class_=class_)


def _contents(verdict: Verdict) -> Markup:
    parts = {
        "changes": verdict.changes and "What changed",
        "failures": verdict.faults and "The faults",
        "caveats": "What the verdict does not cover",
        "missing": verdict.missing and "Missing kernels",
        "support": "Support table",
        "tests": "All tests",
    }
    links = (tag("a", title, href=f"#{name}") for name, title in parts.items() if title)
    return tag("nav", links, class_="contents", aria_label="Contents")


def _caveats(verdict: Verdict) -> Markup:
    def item(caveat: Caveat) -> Markup:
        return tag("li", markup.with_code(caveat.text), tag("small", ", ".join(caveat.kernels)))

    lists = [
        _list(
            title,
            list(map(item, caveats)),
            title in BINDING or len(caveats) <= _MOST_OPEN,
            "binding" if title in BINDING else "names" if title == UNTESTED else None,
        )
        for title, caveats in verdict.caveats
    ]
    nothing = tag("p", "There are no limits, relaxed tolerances, known failures or lost checks.")
    meaning = (
        "A pass means that Paddle dispatched the call to the plugin's kernel, and that the result was right. "
        "It does not show on which processor the plugin computed it."
    )
    return section("caveats", "What the verdict does not cover", tag("p", meaning), lists or nothing)


def _changes(diff: Diff) -> Markup:
    earlier = f"Compared with the run of {diff.old.header.started} on {setting(diff.old.header)}."
    lists = markup.lists(diff.sections())
    return section("changes", "What changed", tag("p", earlier, " ", tag("b", diff.conclusion)), lists)
