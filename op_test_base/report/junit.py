"""junit.xml, in the dialect that Jenkins, GitLab and GitHub's actions read."""

from __future__ import annotations

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, tostring

from op_test_base.records.results import Result
from op_test_base.records.text import visible
from op_test_base.report.verdict import Verdict

_TAGS = {"fail": "failure", "crash": "error", "timeout": "error", "pass": None}


def render(verdict: Verdict) -> str:
    root = Element("testsuites", name="npu-qualify")
    results = verdict.run.results
    properties = [("verdict", f"{verdict.word}: {verdict.sentence}"), *verdict.facts()]
    properties += [("notice", notice) for notice in verdict.notices()]
    properties += [(title, str(caveat)) for title, caveats in verdict.caveats for caveat in caveats]
    device = "the simulated NPU" if verdict.header.device_name == "sim" else verdict.header.device
    _suite(
        root,
        f"kernel tests on {device}" + " (partial)" * bool(verdict.selection),
        [r for r in results if not r.plain],
        properties,
    )
    if plain := [result for result in results if result.plain]:
        _suite(root, "plain tests (no kernel judged)", plain, [])
    if verdict.exit_status and not verdict.wrong:
        # Otherwise a CI server would show an unfinished or empty run as green.
        _suite(root, "run", [Result("npu-qualify::verdict", "fail", message=verdict.sentence)], [])
    for name in ("tests", "failures", "errors"):
        root.set(name, str(sum(int(suite.attrib[name]) for suite in root)))
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"


def _suite(root: Element, name: str, results: list[Result], properties: list[tuple[str, str]]) -> None:
    tags = Counter(_TAGS.get(result.status, "skipped") for result in results)
    counts = {
        "tests": len(results),
        "failures": tags["failure"],
        "errors": tags["error"],
        "skipped": tags["skipped"],
    }
    suite = SubElement(
        root, "testsuite", {key: str(count) for key, count in counts.items()}, name=visible(name)
    )
    suite.set("time", f"{sum(result.seconds for result in results):.3f}")
    if properties:
        listing = SubElement(suite, "properties")
        for key, value in properties:
            SubElement(listing, "property", name=key, value=visible(value))
    for result in results:
        group, _, test = visible(result.id).rpartition("::")
        case = SubElement(suite, "testcase", classname=group or test, name=test, time=f"{result.seconds:.3f}")
        case.tail = "\n"
        if tag := _TAGS.get(result.status, "skipped"):
            child = SubElement(
                case, tag, message=visible(f"{result.status}: {result.known or result.headline}")
            )
            child.text = visible(result.message, lines=True)
            if tag != "skipped":
                child.set("type", result.status)
        if result.output:
            SubElement(case, "system-err").text = visible(result.output, lines=True)
