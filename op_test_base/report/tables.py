"""The page's two long tables: every kernel with its dtypes, and every test with its status."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from op_test_base.core.result import STATUSES, Result
from op_test_base.core.vocabulary import Status
from op_test_base.report import markup
from op_test_base.report.kernels import Kernel, Standing
from op_test_base.report.markup import Markup, anchor, joined, opening, tag
from op_test_base.report.support import ANY, dtypes_of, references_of
from op_test_base.report.verdict import Verdict

_SIGNS = {
    Standing.PASS: ("\u2713", "dispatched to the plugin, and right in every call"),
    Standing.LIMITED: ("L", "right in the calls that were judged; see its limits"),
    Standing.FAIL: ("\u2717", "wrong, or crashed or hung"),
    Standing.KNOWN: ("K", "fails as the known-failures file says"),
    Standing.INCOMPLETE: ("!", "some calls were skipped, or failed with no kernel to blame"),
    Standing.MISSING: ("\u2013", "has a test, and the plugin does not register it"),
    Standing.UNTESTED: ("?", "registered, and no call was judged"),
}
_UNITS = (
    "The nearest miss is the largest error of a passing call, and the error allowed, in units. One unit is "
    "about one rounding error of the dtype, scaled by the result's size and its sensitivity to the inputs."
)


def support(verdict: Verdict) -> Iterator[str]:
    dtypes, kernels = dtypes_of(verdict), [each for each in verdict.kernels.values() if not each.is_callback]
    callbacks = [
        (_name(each), tag("span", each.standing, class_=each.standing.name.lower()))
        for each in verdict.kernels.values()
        if each.is_callback
    ]
    limits = dict.fromkeys(text for kernel in kernels for text in (*kernel.limits, *kernel.unjudged))
    numbers = {text: number for number, text in enumerate(limits, 1)}
    legend = (
        tag("li", tag("span", sign, class_=standing.name.lower()), f" {standing}: {meaning}")
        for standing, (sign, meaning) in _SIGNS.items()
    )
    headings = joined(
        (tag("th", name, scope="col") for name in ("kernel", "nearest miss")),
        (tag("th", tag("span", dtype or ANY), scope="col", data_dtype=dtype or ANY) for dtype in dtypes),
        (tag("th", name, scope="col") for name in ("notes", "reference")),
    )
    rows = tag("tbody", (_row(kernel, dtypes, numbers) for kernel in kernels))
    matrix = tag("table", tag("thead", tag("tr", headings)), rows, id="matrix")
    yield markup.section(
        "support",
        "Support table",
        tag("ul", legend, class_="legend"),
        tag("p", _UNITS, " The reference is where the expected results came from."),
        _filters(dtypes),
        tag("div", matrix, class_="wide", tabindex=0, role="region", aria_label="Support table"),
        numbers
        and (
            tag("h3", "Notes on limits, and on calls that were not judged"),
            tag("ol", (tag("li", markup.with_code(text), id=f"note-{at}") for text, at in numbers.items())),
        ),
        callbacks
        and (
            tag("h3", f"Callbacks of the runtime ({len(callbacks)})"),
            markup.table(("callback", "standing"), callbacks, "callbacks"),
        ),
    )


def _filters(dtypes: list[str]) -> Markup:
    def choice(name: str, first: str, others: Iterable[str]) -> Markup:
        options = tag("option", first, value=""), (tag("option", each) for each in others)
        return tag("select", options, name=name, aria_label=name)

    return tag(
        "form",
        opening("input", name="q", type="search", placeholder="Kernel or test", aria_label="Search"),
        choice("standing", "every standing", _SIGNS),
        choice("dtype", "every dtype", (dtype or ANY for dtype in dtypes)),
        choice("order", "by name", ["nearest miss first"]),
        tag("output"),
        id="filters",
        hidden="",
    )


def _near(pairs: Iterable[tuple[float, float]]) -> str | None:
    pair = max(pairs, key=lambda each: each[0] / each[1], default=None)
    return " of ".join(f"{float(f'{units:.2g}'):g}" for units in pair) if pair else None


def _name(kernel: Kernel) -> str:
    is_broken = kernel.standing is Standing.FAIL
    return tag("a", kernel.name, href=f"#{anchor('kernel', kernel.name)}") if is_broken else kernel.name


def _row(kernel: Kernel, dtypes: list[str], numbers: dict[str, int]) -> Markup:
    def cell(dtype: str) -> Markup:
        if not (standing := kernel.dtypes.get(dtype)):
            return Markup("<td></td>")
        near = _near([kernel.nearest[dtype]] if dtype in kernel.nearest else [])
        return tag("td", _SIGNS[standing][0], class_=standing.name.lower(), title=standing, data_near=near)

    near, notes = (
        _near(kernel.nearest.values()),
        [numbers[text] for text in (*kernel.limits, *kernel.unjudged)],
    )
    return tag(
        "tr",
        tag("th", _name(kernel), scope="row", class_=kernel.standing.name.lower(), title=kernel.standing),
        tag("td", near, data_near=near),
        map(cell, dtypes),
        tag("td", ((tag("a", f"note\xa0{at}", href=f"#note-{at}", tabindex=-1), " ") for at in notes)),
        tag("td", references_of(kernel)),
    )


def tests(verdict: Verdict) -> Iterator[str]:
    """A row for each class, and in pieces, so that a very large run stays small in memory and on paper."""
    headings, *rows = verdict.table()
    yield opening("section", id="tests")
    yield tag("h2", tag("a", "All tests", href="#tests")) + markup.table(headings, rows, "tally")
    classes: dict[str, list[Result]] = defaultdict(list)
    for result in sorted(verdict.run.results, key=lambda result: result.id):
        classes[result.id.rpartition("::")[0] or result.id].append(result)
    yield opening("details") + tag("summary", f"The classes, with each of their tests ({len(classes):,})")
    yield opening("table", id="classes")
    for name, group in classes.items():
        kernels = " ".join(dict.fromkeys(kernel for result in group for kernel in result.kernels))
        yield tag("tr", tag("th", name, scope="row"), tag("td", _by_status(group)), data_kernels=kernels)
    yield "</table></details></section>"


def _by_status(results: Iterable[Result]) -> Iterator[Markup]:
    groups: dict[tuple[str, bool, str], list[str]] = defaultdict(list)
    for result in results:
        has_reason = result.status == Status.SKIPPED or (
            result.status == Status.UNSUPPORTED and not result.missing
        )
        key = result.status, result.plain, result.headline if has_reason else ""
        groups[key].append(result.id.rpartition("::")[2])
    for (status, plain, reason), names in sorted(groups.items(), key=lambda pair: STATUSES.index(pair[0][0])):
        label = tag("b", "plain " * plain + status, class_=status)
        yield tag(
            "p", label, " ", ", ".join(names), tag("small", markup.with_code(reason)) if reason else None
        )
