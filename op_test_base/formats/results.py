"""results.jsonl: a header line, then a line per test. Every report is made from this alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from op_test_base.core.errors import SetupError
from op_test_base.core.problem import FINGERPRINT, TOO_LOOSE, Problem
from op_test_base.core.result import STATUSES, WRONG, Result
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.formats import files, schema
from op_test_base.formats.header import FORMAT, Header

FILE_NAME = "results.jsonl"
PROBES = "probes"  # the file part of the id under which a wrong probe is reported
_REPEATING = (
    *("dtype", "reference", "kernels", "callbacks", "calls", "omitted", "lost", "blamed"),
    *("suspects", "missing", "modes", "fallbacks", "relaxed"),
)
_KINDS = {kind.value: kind for kind in Kind}
_REPEATING_IN_PROBLEMS = ("traits", "variant", "blamed", "suspects", "run")


@dataclass
class Run:
    header: Header
    results: list[Result] = field(default_factory=list)

    @property
    def unfinished(self) -> int:
        return max(0, self.header.planned - len(self.results))

    def unproven(self) -> list[str]:
        """The tests that --last-failed was to run again, and that this time were skipped, or are gone."""
        judged = {
            result.id
            for result in self.results
            if result.status in (Status.PASS, Status.KNOWN, *WRONG) or Status.EXCUSED in result.calls
        }
        return [
            test for test in self.header.options.only or () if test not in judged and test.count("::") == 2
        ]


def line(record: Header | Result) -> str:
    return schema.dumps(record) + "\n"


def read(place: str | Path) -> Run:
    """Read a results folder or file. A last line that was cut off is dropped."""
    path = Path(place, FILE_NAME) if Path(place).is_dir() else Path(place)
    lines = files.json_lines(path, may_be_cut=True)
    header = _header(path, next(lines, (1, None))[1])
    found = (_result(f"{path}, line {number}", fields) for number, fields in lines)
    return Run(header, _distinct(_sharing(found)))


def _sharing(results: Iterable[Result]) -> Iterator[Result]:
    """Equal values, most of a large run's memory, are kept once. Nothing changes a finished result."""
    kept: dict[str, Any] = {}

    def shared(record: Result | Problem, names: Sequence[str]) -> dict[str, Any]:
        values = ((name, getattr(record, name)) for name in names)
        return {name: kept.setdefault(repr(value), value) for name, value in values}

    for result in results:
        problems = [replace(each, **shared(each, _REPEATING_IN_PROBLEMS)) for each in result.problems]
        yield replace(result, problems=problems or kept.setdefault("[]", []), **shared(result, _REPEATING))


def _header(path: Path, fields: Any) -> Header:
    if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
        raise SetupError(
            f"{path} has format {str(fields['format'])[:40]}, and this version reads only format {FORMAT}; "
            "upgrade npu-qualify to read a newer one"
        )
    try:
        if not isinstance(fields, dict) or "format" not in fields or "kind" in fields:
            raise ValueError("it is of another kind of file")
        return schema.load(Header, fields)
    except ValueError as error:
        raise SetupError(f"{path}, line 1: not the header of a results file: {error}") from None


def _result(where: str, fields: Any) -> Result:
    try:
        result = schema.load(Result, fields)
        if result.status not in STATUSES or result.was not in (None, *STATUSES):
            raise ValueError(f"its status must be one of {', '.join(STATUSES)}")
    except ValueError as error:
        raise SetupError(f"{where}: not a test result: {error}") from None
    _migrate(result)
    return result


def _migrate(result: Result) -> None:
    """Fill in the fields that earlier versions had only inside a text."""
    for omission in result.omitted:
        omission.status = Status.TOO_LOOSE if omission.reason == TOO_LOOSE else omission.status
        if omission.fingerprints and not omission.fatal_kernel:
            omission.fatal_kernel = omission.reason.partition(" ")[0]
    for at, problem in enumerate(result.problems):
        if not problem.kind and (match := FINGERPRINT.fullmatch(problem.fingerprint)):
            result.problems[at] = replace(problem, kind=_KINDS.get(match["kind"]))


def _distinct(results: Iterable[Result]) -> list[Result]:
    """A test that is there twice counts once, with its worst result."""
    found: dict[str, Result] = {}
    for result in results:
        if STATUSES.index(result.status) <= STATUSES.index(found.get(result.id, result).status):
            found[result.id] = result
    return list(found.values())


def merge(runs: Sequence[Run]) -> Run:
    """Join shards, or several selections from the same tests."""
    first, headers = runs[0].header, [run.header for run in runs]
    for header in headers[1:]:
        if difference := first.difference(header):
            raise SetupError(f"these results cannot be merged: {difference}")
    counts = {header.shard_count for header in headers}
    if len(counts - {0}) > 1:
        raise SetupError("these results cannot be merged: they were split into different numbers of shards")
    if max(counts) and any(header.selection != first.selection for header in headers):
        raise SetupError("these results cannot be merged: they are shards of different selections of tests")
    results = sorted(_distinct(result for run in runs for result in run.results), key=lambda r: r.id)

    def union(name: str) -> list[Any]:
        return list(dict.fromkeys(item for header in headers for item in getattr(header, name)))

    findings = {finding.loss: finding for header in headers for finding in header.findings}
    shards = sorted(union("shards"))
    merged = replace(
        first,
        planned=len(results) + sum(run.unfinished for run in runs),
        options=replace(first.options, shard=None),
        files={name: path for header in headers for name, path in header.files.items()},
        findings=list(findings.values()),
        partial=union("partial"),
        relaxations=union("relaxations"),
        limits=union("limits"),
        notes=union("notes"),
        gaps=union("gaps"),
        unmatched_known=[t for t in first.unmatched_known if all(t in h.unmatched_known for h in headers)],
        shards=shards,
        shard_count=max(counts),
        missing_shards=[shard for shard in range(1, max(counts) + 1) if shard not in shards],
    )
    return Run(merged, results)
