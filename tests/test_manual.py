"""The manual's examples run, and its links and lists are true."""

import importlib
import re
import sys
import types
import unittest
from pathlib import Path

import pytest
import tomli

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
    # tests/test_extensions.py runs those that need a library.
    if re.search(r"^class .*\(OpTest\)", code, re.M) and page.name != "extensions.md"
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_passes_on_the_simulated_npu(code, verdict, monkeypatch):
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    exec(code, vars(module))
    tests = [test for suite in unittest.defaultTestLoader.loadTestsFromModule(module) for test in suite]
    assert tests
    for test in tests:
        outcome = verdict(type(test), test._testMethodName)
        assert outcome.status == "pass" and outcome.result.samples, outcome.message


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_links_lead_to_headings_that_exist():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text("utf-8"))
    ]
    assert [
        (page.name, name)
        for page, file, name in links
        if name not in anchors(page.parent / (file or page.name))
    ] == []


def test_every_required_behaviour_is_mapped_to_tests_that_exist():
    rows = dict(
        re.findall(r"^\| ([A-D]\d+) \|.*\|(.*)\|$", (ROOT / "tests/behaviours.md").read_text("utf-8"), re.M)
    )
    sizes = {"A": 14, "B": 10, "C": 6, "D": 9}
    assert set(rows) == {f"{letter}{number + 1}" for letter, size in sizes.items() for number in range(size)}
    for row, cell in rows.items():
        module = None
        names = re.findall(r"\b(test_\w+)\.py|\b(Test\w+)", cell)
        assert names, row
        for file, test_class in names:
            module = importlib.import_module(f"npu_tests.{file}") if file else module
            assert file or hasattr(module, test_class), (row, test_class)


def test_every_defect_of_paddle_is_listed():
    entries = {
        name
        for path in ROOT.glob("npu_tests/paddle_defects/*.toml")
        for name in tomli.loads(path.read_text("utf-8"))
    }
    listed = re.findall(r"^\| \w+ \| `(\w+)` \|", (ROOT / "docs/paddle-defects.md").read_text("utf-8"), re.M)
    assert set(listed) == entries
