"""Reports, all made from a results folder alone."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from op_test_base.formats import model as model_file
from op_test_base.formats.folder import SUGGESTED, write_reports
from op_test_base.formats.results import Run
from op_test_base.report import html, junit, markdown, model, suggested, support
from op_test_base.report.diff import Diff
from op_test_base.report.verdict import Verdict


def write(run: Run, folder: Path, sections: Sequence[str] = (), changes: Diff | None = None) -> None:
    """`sections` are HTML for the page, to follow its first screen."""
    verdict = Verdict(run, changes)
    if summary := run.header.options.model and model_file.read(folder):
        sections = [model.page(summary), *sections]
    reports = {
        "report.html": html.render(verdict, sections),
        "junit.xml": junit.render(verdict),
        "summary.md": markdown.render(verdict),
        "support.md": support.as_markdown(verdict),
        "support.csv": support.as_csv(verdict),
    }
    if limits := suggested.render(verdict):
        reports[SUGGESTED] = iter(limits)
    write_reports(folder, reports)
