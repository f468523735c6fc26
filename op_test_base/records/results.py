"""results.jsonl: a header line, then a line per test. Every report is made from this alone."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from op_test_base.records.errors import SetupError

FORMAT = 1
FILE_NAME = "results.jsonl"
# Worst first: where several results share a place in a report, the earliest of these shows.
STATUSES = ("crash", "timeout", "fail", "known", "unsupported", "pass", "skipped")
WRONG = ("crash", "timeout", "fail")


@dataclass
class Result:
    """One test's verdict. docs/results.md describes each field."""

    id: str
    status: str
    dtype: str | None = None
    kernels: list[str] = field(default_factory=list)
    message: str = ""
    # The rest are left out of the file while they hold their default.
    plain: bool = False
    seconds: float = 0.0
    card: int | None = None
    machine: str | None = None
    blamed: list[str] = field(default_factory=list)
    units: float | None = None
    allowed_units: float | None = None
    samples: int = 0
    modes: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    relaxed: list[str] = field(default_factory=list)
    mismatch: dict[str, Any] | None = None
    signal: str | None = None
    output: str = ""
    known: str | None = None
    was: str | None = None

    @property
    def judged(self) -> list[str]:
        """The kernels that this status is about: a failure is not held against the innocent ones."""
        return [] if self.plain else self.blamed or self.kernels

    @property
    def headline(self) -> str:
        return self.message.strip().partition("\n")[0]

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != _DEFAULTS.get(name, ...)}


_OPTIONAL: dict[str, type] = {
    **dict.fromkeys(["dtype", "machine", "signal", "known", "was"], str),
    **{"card": int, "units": float, "allowed_units": float, "mismatch": dict},
}
_DEFAULTS = dict(list(vars(Result("", "")).items())[5:])


@dataclass
class Header:
    """The first line: what was run, and on what."""

    format: int = FORMAT
    version: str = ""
    started: str = ""
    device: str = ""
    level: str = "full"
    seed: int = 0
    environment: dict[str, Any] = field(default_factory=dict)
    planned: int = 0  # a file with fewer results than this is of a run that did not finish
    options: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # the file part of an id: where that file was
    relaxations: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unmatched_known: list[str] = field(default_factory=list)
    shards: list[int] = field(default_factory=list)
    shard_count: int = 0
    missing_shards: list[int] = field(default_factory=list)

    @property
    def device_name(self) -> str:
        """The device without its cards."""
        return self.device.partition(":")[0]

    @property
    def kernels(self) -> dict[str, list[str]]:
        return self.environment.get("kernels") or {}

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def difference(self, other: Header) -> str | None:
        """Why results under the two headers may not be joined into one run, if they may not."""
        for what, ours, theirs in (
            ("device", self.device_name, other.device_name),
            ("level", self.level, other.level),
            ("seed", self.seed, other.seed),
            ("Paddle version", self.environment.get("paddle"), other.environment.get("paddle")),
        ):
            if ours != theirs:
                return f"the {what} differs ({ours} and {theirs})"
        return "the plugin's kernels differ" if self.kernels != other.kernels else None


@dataclass
class Run:
    header: Header
    results: list[Result] = field(default_factory=list)

    @property
    def unfinished(self) -> int:
        return max(0, self.header.planned - len(self.results))


def line(record: Header | Result) -> str:
    # ASCII only, so that no reader can split a line or a character in a place we did not.
    return json.dumps(record.to_dict()) + "\n"


def read(place: str | Path) -> Run:
    """Read a results folder or file. A last line that was cut off is dropped."""
    path = Path(place, FILE_NAME) if Path(place).is_dir() else Path(place)
    try:
        lines = path.read_bytes().rstrip().split(b"\n")
    except OSError as error:
        raise SetupError(f"cannot read results from {path}: {error.strerror}") from None
    run = Run(_header(path, lines[0]))
    for number, text in enumerate(lines[1:], 2):
        try:
            if text.strip():
                run.results.append(_result(json.loads(text)))
        except (json.JSONDecodeError, UnicodeDecodeError):
            if number < len(lines):
                raise SetupError(f"{path}, line {number}: not valid JSON") from None
        except (TypeError, ValueError) as error:
            raise SetupError(f"{path}, line {number}: not a test result: {error}") from None
    return run


def _header(path: Path, text: bytes) -> Header:
    try:
        fields = json.loads(text)
        if fields["format"] != FORMAT:
            raise SetupError(
                f"{path} has format {fields['format']!r}, and this version reads only format {FORMAT}; "
                "upgrade npu-qualify to read a newer one"
            )
        return Header(**_known_fields(Header(), fields))
    except (ValueError, TypeError, KeyError):
        raise SetupError(f"{path}, line 1: not the header of a results file") from None


def _result(fields: Any, blank: Result = Result("", "")) -> Result:  # noqa: B008
    if not isinstance(fields, dict) or "id" not in fields or fields.get("status") not in STATUSES:
        raise ValueError(f"it needs an id, and a status out of {', '.join(STATUSES)}")
    return Result(**_known_fields(blank, fields))


def _known_fields(blank: Header | Result, fields: dict[str, Any]) -> dict[str, Any]:
    """Later versions may add fields without a new format; those are passed over."""
    defaults = vars(blank)
    known = {name: value for name, value in fields.items() if name in defaults and value is not None}
    for name, value in known.items():
        kind = _OPTIONAL.get(name) or type(defaults[name])
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise TypeError(f"{name} must be a {kind.__name__}")
    return known


def merge(runs: Sequence[Run]) -> Run:
    """Join shards or partial runs. A test that several of them hold keeps its worst result."""
    first, headers = runs[0].header, [run.header for run in runs]
    for header in headers[1:]:
        if difference := first.difference(header):
            raise SetupError(f"these results cannot be merged: {difference}")
    counts = {header.shard_count for header in headers}
    if len(counts - {0}) > 1:
        raise SetupError("these results cannot be merged: they were split into different numbers of shards")
    worst_last = sorted((r for run in runs for r in run.results), key=lambda r: -STATUSES.index(r.status))
    results = sorted({result.id: result for result in worst_last}.values(), key=lambda r: r.id)
    shards = sorted({shard for header in headers for shard in header.shards})

    def union(name: str) -> list[str]:
        return list(dict.fromkeys(text for header in headers for text in getattr(header, name)))

    merged = dataclasses.replace(
        first,
        planned=len(results) + sum(run.unfinished for run in runs),
        options={**first.options, "shard": None},
        files={name: path for header in headers for name, path in header.files.items()},
        relaxations=union("relaxations"),
        notes=union("notes"),
        unmatched_known=[t for t in first.unmatched_known if all(t in h.unmatched_known for h in headers)],
        shards=shards,
        shard_count=max(counts),
        missing_shards=[shard for shard in range(1, max(counts) + 1) if shard not in shards],
    )
    return Run(merged, results)
