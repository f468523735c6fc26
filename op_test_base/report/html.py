"""report.html, for three readers in turn: the release manager, the kernel's author and the customer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from op_test_base.report import entries, markup, tables
from op_test_base.report.diff import Diff
from op_test_base.report.environment import setting
from op_test_base.report.markup import Markup, anchor, joined, section, tag
from op_test_base.report.verdict import Caveat, Verdict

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
    yield _shortcuts(verdict)
    yield section(
        "tested", "What was tested", markup.facts(row for row in facts if row[0] not in _BACKGROUND)
    )
    yield _contents(verdict)
    yield from sections
    if verdict.changes:
        yield _changes(verdict.changes)
    yield _caveats(verdict)
    yield from entries.failures(verdict)
    yield from tables.support(verdict)
    yield from tables.tests(verdict)
    yield section("machine", "The machine", markup.facts(row for row in facts if row[0] in _BACKGROUND))
    yield tag("p", (tag("span", each) for each in ("Name", "Date", "Signature")), class_="signature")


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


def _shortcuts(verdict: Verdict) -> Markup:
    links = [tag("a", each.name, href=f"#{anchor('kernel', each.name)}") for each in verdict.broken]
    if verdict.unattributed:
        links.append(tag("a", f"other failures: {len(verdict.unattributed)}", href="#other-failures"))
    return joined(links and tag("nav", tag("span", "Broken"), links, class_="broken", aria_label="Broken"))


def _contents(verdict: Verdict) -> Markup:
    parts = {
        "changes": verdict.changes and "What changed",
        "caveats": "What the verdict does not cover",
        "failures": verdict.broken and "Broken kernels",
        "support": "Support table",
        "tests": "All tests",
    }
    links = (tag("a", title, href=f"#{name}") for name, title in parts.items() if title)
    return tag("nav", links, class_="contents", aria_label="Contents")


def _caveats(verdict: Verdict) -> Markup:
    def item(caveat: Caveat) -> Markup:
        return tag("li", caveat.text, tag("small", ", ".join(caveat.kernels)))

    lists = [
        (tag("h3", f"{title} ({len(caveats)})"), tag("ul", map(item, caveats)))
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
