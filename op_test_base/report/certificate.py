"""What the page says only on paper: the supported kernels in a few sheets, and the lines for a signature."""

from __future__ import annotations

from collections import defaultdict

from op_test_base.report.kernels import Standing
from op_test_base.report.markup import Markup, section, tag
from op_test_base.report.support import ANY, dtypes_of
from op_test_base.report.verdict import Verdict

_TITLES = {
    Standing.PASS: "Supported",
    Standing.LIMITED: "Supported within the limits below",
    Standing.FAIL: "Wrong",
    Standing.KNOWN: "Known to be wrong",
    Standing.INCOMPLETE: "Not judged in full",
}


def kernels(verdict: Verdict) -> Markup:
    """A kernel that is wrong in one dtype is listed as supported in none."""
    order, parts = dtypes_of(verdict), []
    for standing, title in _TITLES.items():
        by_dtypes: dict[str, list[str]] = defaultdict(list)
        shown = (Standing.PASS, Standing.LIMITED) if standing is Standing.LIMITED else (standing,)
        for kernel in verdict.kernels.values():
            if kernel.standing is standing and not kernel.is_callback:
                dtypes = [dtype or ANY for dtype in order if kernel.dtypes.get(dtype) in shown]
                by_dtypes[", ".join(dtypes)].append(kernel.name)
        groups = sorted(by_dtypes.items(), key=lambda group: -len(group[1]))
        if groups:
            parts.append(tag("h3", f"{title} ({sum(map(len, by_dtypes.values()))})"))
            parts += [tag("p", tag("b", f"In {dtypes}: "), ", ".join(names)) for dtypes, names in groups]
    if wrong := [each.name for each in verdict.broken if each.is_callback]:
        parts += [tag("h3", f"Wrong callbacks of the runtime ({len(wrong)})"), tag("p", ", ".join(wrong))]
    rest = "No other kernel or dtype is vouched for. support.csv has a row for each kernel."
    return section("certificate", "Kernels and dtypes", parts, tag("p", rest))


def signature() -> Markup:
    return tag("p", (tag("span", each) for each in ("Name", "Date", "Signature")), class_="signature")
