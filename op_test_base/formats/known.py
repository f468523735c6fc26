"""The known-failures file: `[norun] ID-OR-GLOB [FINGERPRINT...]  # reason`, one to a line."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from op_test_base.core.errors import SetupError
from op_test_base.core.problem import FINGERPRINT
from op_test_base.core.result import WRONG, Result
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.formats import files, globs
from op_test_base.formats.text import visible

NO_RUN = "norun"
FORMAT = 1
MOST_LINES = 200_000
MOST_PATTERN = 1000
PREAMBLE = f"""\
# npu-qualify known failures, format {FORMAT}
# A test id or glob (* and ?), the fingerprints of its failures, then # and the reason.
# A line without fingerprints covers any failure. `{NO_RUN}` in front keeps the test from running.
"""


@dataclass(frozen=True)
class Entry:
    pattern: str
    reason: str
    run: bool
    line: int
    fingerprints: frozenset[str] = frozenset()  # none: any failure

    def covers(self, fingerprint: str) -> bool:
        """A random call differs with the seed, so any listed failure of its kernel stands for it."""
        if not self.fingerprints or fingerprint in self.fingerprints:
            return True
        match = FINGERPRINT.fullmatch(fingerprint)
        is_random = match and match["call"].startswith("r")
        return bool(is_random) and _ending(fingerprint) in map(_ending, self.fingerprints)

    def __str__(self) -> str:
        return f"line {self.line}: {self.pattern}"


def _ending(fingerprint: str) -> tuple[str, str]:
    kernel, _, kind, *_ = fingerprint.split("-")
    return kernel, kind if kind in (Kind.CRASH, Kind.TIMEOUT, Kind.RAISED) else ""


class KnownFailures:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = list(entries)
        self._by_pattern: dict[str, list[Entry]] = {}
        for entry in self.entries:
            self._by_pattern.setdefault(entry.pattern, []).append(entry)
        self._globs = globs.GlobIndex(filter(globs.is_glob, self._by_pattern))

    def matches(self, test_id: str) -> list[Entry]:
        """Exact lines before globs; within each, the file's order."""
        found = [entry for glob in self._globs.matching(test_id) for entry in self._by_pattern[glob]]
        return self._by_pattern.get(test_id, []) + sorted(found, key=lambda entry: entry.line)

    def barring(self, test_id: str) -> Entry | None:
        return next((entry for entry in self.matches(test_id) if not entry.run), None)

    def unmatched(self, test_ids: Collection[str]) -> list[Entry]:
        used = {entry.line for test_id in test_ids for entry in self.matches(test_id)}
        return [entry for entry in self.entries if entry.line not in used]

    def unlisted(self, result: Result) -> list[str]:
        """The fingerprints of a test's failures that no line covers."""
        entries = self.matches(result.id)
        return [each for each in result.fingerprints if not any(entry.covers(each) for entry in entries)]

    def apply(self, result: Result) -> None:
        entries = self.matches(result.id)
        if not entries or result.status not in (*WRONG, Status.PASS):
            return
        failures = [problem.fingerprint for problem in result.problems] or [""]
        new = [each for each in failures if not any(entry.covers(each) for entry in entries)]
        if result.status == Status.PASS:
            result.known = entries[0].reason
        elif new:
            result.message += f"\n\nThe known-failures file lists this test, but not for {', '.join(new)}."
        else:
            result.known = next(entry.reason for entry in entries if entry.covers(failures[0]))
            result.status, result.was = Status.KNOWN, result.status


def load(path: str | Path) -> KnownFailures:
    lines = files.read_text(path).split("\n")
    if len(lines) > MOST_LINES:
        raise SetupError(f"{path} has more than the limit of {MOST_LINES:,} lines")
    found = (_entry(line, number, f"{path}, line {number}") for number, line in enumerate(lines, 1))
    return KnownFailures(filter(None, found))


def _entry(line: str, number: int, where: str) -> Entry | None:
    # A Chinese keyboard types the wide form of the hash sign.
    pattern, _, reason = (part.strip() for part in line.replace("\uff03", "#").partition("#"))
    if not pattern:
        stated = re.fullmatch(r"npu-qualify known failures, format (\d{1,9})", reason)
        if stated and int(stated[1]) != FORMAT:
            raise SetupError(f"{where}: format is {stated[1]}, and this version reads format {FORMAT}")
        return None
    words = re.split(r"(\s+)", pattern)
    fingerprints = set()
    while len(words) > 1 and FINGERPRINT.fullmatch(words[-1]):
        fingerprints.add(words[-1])
        del words[-2:]
    is_barred = len(words) > 1 and words[0].lower() == NO_RUN
    pattern = "".join(words[2 * is_barred :])
    if len(pattern) > MOST_PATTERN:
        raise SetupError(f"{where}: the test id is longer than the limit of {MOST_PATTERN} characters")
    if not reason:
        raise SetupError(f"{where}: {visible(pattern)} needs a reason after a #")
    if ".py" not in pattern and "*" not in pattern and "::" not in pattern:
        raise SetupError(f"{where}: {pattern!r} is not a test id (folder/file.py::Class::method) or glob")
    return Entry(pattern, reason, not is_barred, number, frozenset(fingerprints))


def lines_for(results: Iterable[Result], listed: KnownFailures, no_run: bool) -> list[str]:
    """A line for each test with failures that `listed` does not cover yet."""
    lines = []
    for result in sorted(results, key=lambda result: result.id):
        fingerprints = listed.unlisted(result)
        is_old = result.status in (*WRONG, Status.KNOWN) and not result.fingerprints
        if fingerprints or (is_old and not listed.matches(result.id)):
            status = result.was or result.status
            barred = status == Status.KNOWN or no_run and status in (Status.CRASH, Status.TIMEOUT)
            # What would not survive as text in a line stands as a wildcard for one character.
            pattern = "".join(c if c.isprintable() and c not in "#\uff03*" else "?" for c in result.id)
            pattern = re.sub(r"^\s|\s$", "?", pattern)
            words = [NO_RUN, pattern] if barred else [pattern, *fingerprints]
            reason = result.known or f"{status}: {result.headline[:160]}"
            lines.append(f"{' '.join(words)}  # {visible(reason)}\n")
    return lines


def extend(path: Path, results: Iterable[Result], no_run: bool) -> int:
    """Add a run's failures to the file, keeping every line that it has. Returns how many were added."""
    exists = path.exists()
    lines = lines_for(results, load(path) if exists else KnownFailures(), no_run)
    if lines or not exists:
        old = files.read_text(path).rstrip("\n") + "\n" if exists else PREAMBLE
        with files.replacing(path.resolve()) as file:
            file.write(old + "".join(lines))
    return len(lines)
