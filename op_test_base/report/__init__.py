"""Reports, all made from a results file alone."""

from __future__ import annotations

from pathlib import Path

from op_test_base.records import files
from op_test_base.records.results import Run
from op_test_base.report import html, junit, markdown
from op_test_base.report.verdict import Verdict

_RENDERERS = {"report.html": html.render, "junit.xml": junit.render, "summary.md": markdown.render}


def write(run: Run, folder: Path) -> None:
    verdict = Verdict(run)
    for name, render in _RENDERERS.items():
        with files.replacing(folder / name) as file:
            file.write(render(verdict))
