"""The known-failures file: `[norun] ID-OR-GLOB  # reason`, one to a line."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from op_test_base.records.device_file import read_text
from op_test_base.records.errors import SetupError
from op_test_base.records.results import WRONG, Result
from op_test_base.records.text import visible

NO_RUN = "norun"
FORMAT = 1
PREAMBLE = f"""\
# npu-qualify known failures, format {FORMAT}
# A test id or glob (* and ?), then # and the reason. `{NO_RUN}` in front keeps the test from running.
"""


@dataclass(frozen=True)
class Entry:
    pattern: str
    reason: str
    run: bool
    line: int

    @property
    def is_glob(self) -> bool:
        return "*" in self.pattern or "?" in self.pattern

    def __str__(self) -> str:
        return f"line {self.line}: {self.pattern}"


class KnownFailures:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = list(entries)
        # A written file has thousands of exact ids, so those are looked up, not matched.
        self._exact: dict[str, list[Entry]] = {}
        self._globs: list[tuple[re.Pattern[str], Entry]] = []
        for entry in self.entries:
            if entry.is_glob:
                # Not fnmatch: the brackets in an id are just brackets.
                pattern = re.escape(entry.pattern).replace(r"\*", ".*").replace(r"\?", ".")
                self._globs.append((re.compile(pattern, re.DOTALL), entry))
            else:
                self._exact.setdefault(entry.pattern, []).append(entry)

    def matches(self, test_id: str) -> list[Entry]:
        """Exact lines before globs; within each, the file's order."""
        globs = [entry for pattern, entry in self._globs if pattern.fullmatch(test_id)]
        return self._exact.get(test_id, []) + globs

    def barring(self, test_id: str) -> Entry | None:
        return next((entry for entry in self.matches(test_id) if not entry.run), None)

    def unmatched(self, test_ids: Collection[str]) -> list[Entry]:
        used = {entry for test_id in test_ids for entry in self.matches(test_id)}
        return [entry for entry in self.entries if entry not in used]

    def apply(self, result: Result) -> None:
        if result.status in (*WRONG, "pass") and (entries := self.matches(result.id)):
            result.known = entries[0].reason
            if result.status != "pass":
                result.status, result.was = "known", result.status


def load(path: str | Path) -> KnownFailures:
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        # A Chinese keyboard types the wide form of the hash sign.
        pattern, _, reason = (part.strip() for part in line.replace("\uff03", "#").partition("#"))
        where = f"{path}, line {number}"
        if not pattern:
            stated = re.fullmatch(r"npu-qualify known failures, format (\d+)", reason)
            if stated and int(stated[1]) != FORMAT:
                raise SetupError(f"{where}: format is {stated[1]}, and this version reads format {FORMAT}")
            continue
        if not reason:
            raise SetupError(f"{where}: {visible(pattern)} needs a reason after a #")
        barred = re.fullmatch(rf"{NO_RUN}\s+(.+)", pattern, re.IGNORECASE)
        pattern = barred[1] if barred else pattern
        if ".py" not in pattern and "*" not in pattern:
            raise SetupError(f"{where}: {pattern!r} is not a test id (folder/file.py::Class::method) or glob")
        entries.append(Entry(pattern, reason, not barred, number))
    return KnownFailures(entries)


def lines_for(results: Iterable[Result], listed: KnownFailures, no_run: bool) -> list[str]:
    """A line for each failure that `listed` does not cover yet."""
    lines = []
    for result in sorted(results, key=lambda result: result.id):
        if result.status in (*WRONG, "known") and not listed.matches(result.id):
            status = result.was or result.status
            barred = status == "known" or no_run and status != "fail"
            # What would not survive as text in a line stands as a wildcard for one character.
            pattern = "".join(c if c.isprintable() and c not in "#\uff03*" else "?" for c in result.id)
            pattern = re.sub(r"^\s|\s$", "?", pattern)
            reason = result.known or f"{status}: {result.headline[:160]}"
            lines.append(f"{NO_RUN + ' ' if barred else ''}{pattern}  # {visible(reason)}\n")
    return lines


def extend(path: Path, results: Iterable[Result], no_run: bool) -> int:
    """Add a run's failures to the file, keeping every line that it has. Returns how many were added."""
    exists = path.exists()
    lines = lines_for(results, load(path) if exists else KnownFailures(), no_run)
    if lines or not exists:
        old = read_text(path).rstrip("\n") + "\n" if exists else PREAMBLE
        draft = path.with_name(path.name + ".new")
        draft.write_text(old + "".join(lines), encoding="utf-8")
        draft.replace(path)
    return len(lines)
