"""The page's entry for each fault: what its author needs to find the fault."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from op_test_base.core.problem import Mismatch, Problem
from op_test_base.core.result import Result
from op_test_base.report import markup
from op_test_base.report.faults import Fault, Harm, Symptom
from op_test_base.report.kernels import BadCall, as_problem
from op_test_base.report.markup import Markup, anchor, joined, tag
from op_test_base.report.verdict import Verdict, some_of

_SHADES = 4


def failures(verdict: Verdict) -> Iterator[str]:
    if verdict.faults:
        found = (_fault(verdict, fault, number) for number, fault in enumerate(verdict.faults, 1))
        yield markup.section("failures", "The faults", found)
    if verdict.unattributed:
        note = "No single kernel was shown to be at fault in these tests. The test itself may be."
        found = (_test(verdict, result) for result in verdict.unattributed)
        yield markup.section("other-failures", "Other failures", tag("p", note), found)


def _entry(name: str, title: str, *children: object) -> Markup:
    return tag("article", tag("h3", tag("a", title, href=f"#{name}")), *children, id=name, class_="entry")


def order_of_work(verdict: Verdict) -> Markup:
    items = (
        tag(
            "li",
            tag("a", some_of(fault.names), href=f"#fault-{number}"),
            " ",
            markup.with_code(fault.sentence),
            " ",
            tag("small", fault.harm, class_=fault.harm.name.lower()),
        )
        for number, fault in enumerate(verdict.faults, 1)
    )
    others = tag("a", f"Other failures ({len(verdict.unattributed)})", href="#other-failures")
    return markup.section(
        "order",
        f"Order of work ({len(verdict.faults)})",
        tag("ol", items),
        tag("p", others) if verdict.unattributed else None,
    )


def _fault(verdict: Verdict, fault: Fault, number: int) -> Markup:
    by_test: dict[str, list[BadCall]] = defaultdict(list)
    for bad in fault.calls:
        by_test[bad.result.id].append(bad)
    rows = (
        (test, len(calls), _brief(min((bad.problem for bad in calls), key=lambda each: each.size)))
        for test, calls in sorted(by_test.items())
    )
    every = markup.table(["test", "bad calls", "the smallest"], rows, "calls")
    firsts = [name for name in fault.names if verdict.first_faults[name] is fault]
    kernels, example = fault.kernels.values(), fault.example
    is_fatal = fault.harm is Harm.CRASH or fault.symptom is Symptom.CRASH
    notes = {
        "Of these, not held against the condition": fault.untested,
        "Calls that were not run, for fear of another crash": is_fatal * sum(each.spared for each in kernels),
        "A suspect in": some_of(dict.fromkeys(test for each in kernels for test in each.suspected)),
    }
    return _entry(
        f"fault-{number}",
        f"{number}. {', '.join(fault.names)}"
        + " (a callback of the runtime)" * all(each.is_callback for each in kernels),
        (tag("span", id=anchor("kernel", name)) for name in firsts),
        tag("p", markup.with_code(fault.sentence), f": {fault.extent}.", class_="lead"),
        (tag("p", tag("small", f"{name}: {value}.")) for name, value in notes.items() if value),
        tag("p", "Smallest call: ", tag("code", fault.smallest)) if fault.smallest else None,
        _call(
            verdict,
            example.result,
            example.problem,
            "" if fault.smallest == example.problem.sample else "In the run",
        ),
        tag("details", tag("summary", f"The tests with bad calls ({len(by_test)})"), every),
    )


def _test(verdict: Verdict, result: Result) -> Markup:
    problem = next((each for each in result.problems if not each.blamed), None) or as_problem(result)
    return _entry(anchor("test", result.id), result.id, _call(verdict, result, problem, "Call"))


def _brief(problem: Problem) -> Markup:
    return joined(tag("code", problem.sample), tag("small", f"{problem.variant} {problem.headline}"))


def _call(verdict: Verdict, result: Result, problem: Problem, title: str) -> Markup:
    facts = {
        "Status": problem.status,
        "Dtype": problem.dtype or result.dtype,
        "Run as": problem.variant,
        "When": " and ".join(problem.when or ()),
        "Traits": ", ".join(problem.traits),
        "Suspects": ", ".join(problem.suspects),
        "Fingerprint": problem.fingerprint,
    }
    # A call's own output is in its message. The test's may be of another call's crash.
    is_unsaid = (
        not problem.sample and result.output.strip().rpartition("\n")[2].strip() not in problem.message
    )
    return joined(
        title and problem.sample and tag("p", f"{title}: ", tag("code", problem.sample)),
        markup.facts((name, value) for name, value in facts.items() if value),
        tag("pre", problem.message, f"\n{result.output}" if is_unsaid else None),
        problem.mismatch and _mismatch(problem.mismatch),
        markup.copyable(verdict.command(result, problem)),
    )


def _mismatch(mismatch: Mismatch) -> Markup:
    columns = ("index", "got", "expected", "allowed")
    rows = [[str(element.get(name, "")) for name in columns] for element in mismatch.worst]
    worst = markup.table(["worst elements", "got", "expected", "error allowed"], rows) if rows else None
    return tag("div", _picture(mismatch) if any(mismatch.error_map) else None, worst, class_="mismatch")


def _picture(mismatch: Mismatch) -> Markup:
    """Even one wrong element in a large cell gets the first shade, so that it is seen."""
    paths: dict[int, str] = defaultdict(str)
    for y, shares in enumerate(mismatch.error_map):
        x = 0
        for shade, cells in itertools.groupby(math.ceil(min(share, 1) * _SHADES) for share in shares):
            width = len(list(cells))
            paths[shade] += f"M{x} {y}h{width}v1h-{width}z"
            x += width
    height, width = len(mismatch.error_map), max(map(len, mismatch.error_map))
    scale = min(24, 320 / width, 128 / height)
    caption = (
        f"{mismatch.wrong:,} of {math.prod(mismatch.shape):,} elements of {mismatch.tensor} "
        f"{mismatch.shape} are wrong. The last axis runs across; a stronger red is more wrong elements."
    )
    picture = tag(
        "svg",
        (tag("path", d=path, opacity=0.4 + 0.6 * shade / _SHADES) for shade, path in paths.items() if shade),
        viewBox=f"0 0 {width} {height}",
        width=max(24, round(width * scale)),
        height=max(16, round(height * scale)),
        preserveAspectRatio="none",
        role="img",
        aria_label="Where the wrong elements lie",
        class_="errors",
    )
    return tag("figure", picture, tag("figcaption", caption))
