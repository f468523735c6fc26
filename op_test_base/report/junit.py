"""junit.xml, in the dialect that Jenkins, GitLab and GitHub's actions read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, tostring
from xml.sax.saxutils import quoteattr

from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Status
from op_test_base.formats.text import published
from op_test_base.report.verdict import SKIPPED, UNTESTED, Verdict

_TAGS = {Status.FAIL: "failure", Status.CRASH: "error", Status.TIMEOUT: "error", Status.PASS: None}


def render(verdict: Verdict) -> Iterator[str]:
    """A test at a time, so that no tree of the whole run is held in memory."""
    results = verdict.run.results
    properties = [("verdict", f"{verdict.word}: {verdict.sentence}"), *verdict.facts()]
    properties += [("notice", notice) for notice in verdict.notices()]
    properties += [
        (title, str(caveat))
        for title, caveats in verdict.caveats
        if title not in (SKIPPED, UNTESTED)
        for caveat in caveats
    ]
    device = "the simulated NPU" if verdict.header.device_name == "sim" else verdict.header.device
    title = f"kernel tests on {device}" + " (partial)" * bool(verdict.selection)
    suites = {title: [result for result in results if not result.plain]}
    if plain := [result for result in results if result.plain]:
        suites["plain tests (no kernel judged)"] = plain
    if verdict.exit_status and not verdict.wrong:
        # Otherwise a CI server would show an unfinished or empty run as green.
        suites["run"] = [Result("npu-qualify::verdict", Status.FAIL, message=verdict.sentence)]
    yield '<?xml version="1.0" encoding="utf-8"?>\n'
    yield f'<testsuites name="npu-qualify" {_counts(each for suite in suites.values() for each in suite)}>'
    for name, members in suites.items():
        seconds = sum(result.seconds for result in members)
        yield f'<testsuite name={quoteattr(published(name))} {_counts(members)} time="{seconds:.3f}">'
        if name == title:
            listing = Element("properties")
            listing.extend([Element("property", name=key, value=published(text)) for key, text in properties])
            yield tostring(listing, encoding="unicode")
        yield from map(_case, members)
        yield "</testsuite>"
    yield "</testsuites>\n"


def _counts(results: Iterable[Result]) -> str:
    tags = Counter(_TAGS.get(result.status, "skipped") for result in results)
    counts = {"failures": tags["failure"], "errors": tags["error"], "skipped": tags["skipped"]}
    return " ".join(f'{name}="{count}"' for name, count in {"tests": tags.total(), **counts}.items())


def _case(result: Result) -> str:
    group, _, test = published(result.id).rpartition("::")
    case = Element("testcase", classname=group or test, name=test, time=f"{result.seconds:.3f}")
    if tag := _TAGS.get(result.status, "skipped"):
        child = SubElement(
            case, tag, message=published(f"{result.status}: {result.known or result.headline}")
        )
        child.text = published(result.message, lines=True)
        if tag != "skipped":
            child.set("type", result.status)
    if result.output:
        SubElement(case, "system-err").text = published(result.output, lines=True)
    return tostring(case, encoding="unicode") + "\n"
