"""What a run amounts to. The terminal and every report say it in these same words."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from op_test_base.core.problem import Problem
from op_test_base.core.result import WRONG, Result
from op_test_base.core.vocabulary import Status, Word
from op_test_base.formats import schema
from op_test_base.formats.header import SUITE
from op_test_base.formats.model import CLASS_NAME
from op_test_base.formats.results import Run
from op_test_base.report import faults, missing
from op_test_base.report.diff import Diff
from op_test_base.report.environment import device_warning, environment_rows
from op_test_base.report.faults import Fault
from op_test_base.report.kernels import Kernel, Standing, standings
from op_test_base.report.missing import Step

TABLE_ORDER = (
    Status.PASS,
    Status.FAIL,
    Status.CRASH,
    Status.TIMEOUT,
    Status.UNSUPPORTED,
    Status.KNOWN,
    Status.SKIPPED,
)
SKIPPED, UNTESTED = "Tests that were skipped", "Registered kernels that were not tested"
# The vendor's own statements, and the checks that the device cost itself: a certificate has each in full.
BINDING = LIMITS, RELAXED, KNOWN, LOST = "Limits", "Relaxed tolerances", "Known failures", "Lost checks"
_NAMED = 8
# A results file may be anyone's, so a variable that could load or run code stays out of a command.
_FLAG = re.compile(
    r"(FLAGS|NPU|CUSTOM_DEVICE)_(?!selected_)\w+|(?!LD_|PYTHON|BASH|GCONV|.*(PATH|PRELOAD))[A-Z][A-Z0-9]*_[A-Z0-9_]+"
)


class Conclusion(Word):
    PASSED = "PASSED"
    FAILED = "FAILED"
    INCOMPLETE = "INCOMPLETE"
    NOTHING_PASSED = "NOTHING PASSED"


@dataclass(frozen=True)
class Caveat:
    """Something that a pass does not cover, with the kernels that it concerns."""

    text: str
    kernels: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.text} [{some_of(self.kernels)}]" if self.kernels else self.text


def some_of(names: Iterable[str], most: int = _NAMED) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class Verdict:
    def __init__(self, run: Run, changes: Diff | None = None) -> None:
        self.run, self.header, self.changes = run, run.header, changes
        self.counts = Counter(result.status for result in run.results if not result.plain)
        self.plain_counts = Counter(result.status for result in run.results if result.plain)
        self.wrong = sorted((r for r in run.results if r.status in WRONG), key=lambda result: result.id)
        self.kernels = standings(run)
        self.device_warning = device_warning(run.header)
        self.outcome, self.sentence = self._judge()
        self.exit_status = 0 if self.outcome is Conclusion.PASSED else 1

    @property
    def word(self) -> str:
        """The outcome, with all that keeps a pass from being a whole one."""
        header, is_pass = self.header, self.outcome is Conclusion.PASSED
        qualifiers = {
            "partial": self.selection,
            "level quick": is_pass and header.level == "quick",
            "with known failures": is_pass and self.counts[Status.KNOWN] + self.plain_counts[Status.KNOWN],
            "with limits": is_pass and any(kernel.limits for kernel in self.kernels.values()),
            "with lost checks": is_pass and not all(finding.is_sound for finding in header.findings),
        }
        held = [name for name, holds in qualifiers.items() if holds]
        return f"{self.outcome} ({', '.join(held)})" if held else self.outcome.value

    @property
    def selection(self) -> list[str]:
        """What left some of the tests out."""
        header = self.header
        shards = [f"--shard {shard}/{header.shard_count}" for shard in header.shards if header.absent_shards]
        return header.partial + shards

    @cached_property
    def broken(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels.values() if kernel.standing is Standing.FAIL]

    @cached_property
    def faults(self) -> list[Fault]:
        return faults.in_order(self.broken, self.header)

    @cached_property
    def first_faults(self) -> dict[str, Fault]:
        """Of each broken kernel, in the order of work."""
        found: dict[str, Fault] = {}
        for fault in self.faults:
            found.update({name: fault for name in fault.names if name not in found})
        return found

    @cached_property
    def missing(self) -> list[Step]:
        return list(missing.steps(self.standing_as(Standing.MISSING)))

    def standing_as(self, standing: Standing) -> list[str]:
        return [
            name for name, each in self.kernels.items() if each.standing is standing and not each.is_callback
        ]

    @cached_property
    def unattributed(self) -> list[Result]:
        """The tests with a failure that no single kernel was shown to cause, and no broken one may have."""
        broken = {kernel.name for kernel in self.broken}

        def is_explained(result: Result) -> bool:
            named = [broken.intersection([*each.blamed, *each.suspects]) for each in result.problems]
            return not result.plain and (all(named) if named else bool(result.at_fault))

        return [result for result in self.wrong if not is_explained(result)]

    @cached_property
    def standing_counts(self) -> dict[Standing, int]:
        counts = Counter(kernel.standing for kernel in self.kernels.values() if not kernel.is_callback)
        return {each: counts[each] for each in _STANDINGS if counts[each] or each not in _RARE}

    def _judge(self) -> tuple[Conclusion, str]:
        total, gaps = len(self.run.results), self._gaps()
        if self.wrong:
            where = f", in {some_of(self.first_faults)}" if self.faults else ""
            return Conclusion.FAILED, "; ".join(
                [f"{len(self.wrong)} of {total} tests went wrong{where}", *gaps]
            ) + "."
        if gaps:
            return Conclusion.INCOMPLETE, "; ".join(gaps) + "."
        if self.counts[Status.PASS]:
            passed = f"{self.counts[Status.PASS]} of {self.counts.total()} kernel tests passed"
            return Conclusion.PASSED, f"{passed} and none went wrong."
        # Plain tests prove no kernel, so they cannot make up for kernel tests that did not pass.
        attempted = self.counts[Status.UNSUPPORTED] or any(result.kernels for result in self.run.results)
        if self.plain_counts[Status.PASS] and not attempted:
            return (
                Conclusion.PASSED,
                f"{self.plain_counts[Status.PASS]} plain tests passed; no kernel was judged.",
            )
        return Conclusion.NOTHING_PASSED, "no kernel test passed." if total else "no test was selected."

    def _gaps(self) -> list[str]:
        header, gaps = self.header, list(self.header.gaps)
        if self.run.unfinished:
            gaps.append(f"{self.run.unfinished} of {header.planned} tests have no result")
        if shards := header.missing_shards:
            gaps.append(f"shard {some_of(map(str, shards))} of {header.shard_count} is missing")
        if unproven := self.run.unproven() if not self.run.unfinished else []:
            gaps.append(f"{len(unproven)} tests that failed before were not judged this time")
        if skipped := [result for result in self.run.results if result.has_skipped_calls]:
            gaps.append(f"{len(skipped)} tests have calls that were not judged")
        return gaps

    @property
    def kernel_sentence(self) -> str:
        return (
            "Kernels: "
            + ", ".join(f"{count} {standing}" for standing, count in self.standing_counts.items())
            + "."
        )

    def table(self) -> list[list[str]]:
        """Counts by status under a row of headings, with plain tests in a column of their own."""
        columns = {
            "kernel tests": self.counts,
            **({"plain tests": self.plain_counts} if self.plain_counts else {}),
        }
        rows = [[status, *(str(counts[status]) for counts in columns.values())] for status in TABLE_ORDER]
        return [["status", *columns], *rows]

    def notices(self) -> list[str]:
        """What a reader must know before trusting the verdict."""
        notices = [
            self.device_warning,
            self.selection
            and f"This run is partial. Only part of the tests was selected: {some_of(self.selection, 4)}",
            self.plain_counts
            and "Plain tests do not show which kernels ran, or where; they prove no kernel.",
            *self.header.notes,
        ]
        return [notice for notice in notices if isinstance(notice, str) and notice]

    @cached_property
    def caveats(self) -> list[tuple[str, list[Caveat]]]:
        """Under their titles: all that the verdict does not cover, and what is stale in the user's files."""
        header = self.header
        stated = {
            LIMITS: header.limits,
            "Calls that were not judged": [],
            "Calls that are wrong just as on Paddle's CPU": [],
            RELAXED: header.relaxations,
            "Where Paddle's CPU and GPU differ, the device": [],
            KNOWN: [],
            LOST: [finding.loss for finding in header.findings if not finding.is_sound],
        }
        found: dict[str, dict[str, set[str]]] = {
            title: defaultdict(set, {text: set() for text in texts}) for title, texts in stated.items()
        }
        limited, unjudged, expected, relaxed, readings, known, lost = found.values()
        for result in self.run.results:
            notes = [(relaxed, text) for text in result.relaxed] + [(lost, text) for text in result.lost]
            notes += [(readings, text) for text in result.readings]
            for each in result.omitted:
                if each.status == Status.EXCUSED:
                    expected[each.reason].update(each.kernels)
                else:
                    notes.append((limited if each.status == Status.LIMITED else unjudged, each.reason))
            for table, text in notes:
                table[text].update(result.kernels or result.callbacks)
            if result.status == Status.KNOWN:
                known[f"{result.id}: {result.known}"].update(result.at_fault or result.kernels)
        lists = {
            title: [Caveat(text, tuple(sorted(names))) for text, names in table.items()]
            for title, table in found.items()
        }
        lists[SKIPPED] = [
            Caveat(f"{each.id}: {each.headline}")
            for each in self.run.results
            if each.status == Status.SKIPPED
        ]
        lists[UNTESTED] = list(map(Caveat, self.standing_as(Standing.UNTESTED)))
        fixed = sorted(
            f"{r.id}  # {r.known}" for r in self.run.results if r.status == Status.PASS and r.known
        )
        lists["Listed as known failures, but passing now"] = list(map(Caveat, fixed))
        lists["Known-failure lines that match no test of this run"] = list(
            map(Caveat, header.unmatched_known)
        )
        return [(title, entries) for title, entries in lists.items() if entries]

    def facts(self) -> list[tuple[str, str]]:
        header, options = self.header, self.header.options

        def stamped(path: str, digest: str) -> str:
            return os.path.basename(path) + (f" (SHA-256 {digest[:12]})" if digest else "")

        rows = {
            "Level and seed": f"{header.level}, {header.seed}",
            "Tests": some_of(map(_short, options.short_paths)) or "the shipped suite",
            "Selection": " ".join(self.selection) or "all of them",
            "Known failures": stamped(options.known_failures, header.known_failures_sha256),
            "Device file": stamped(options.device_file, header.device_file_sha256),
            "Started": header.started,
            "npu-qualify": header.version,
        }
        return environment_rows(header) + [(name, value) for name, value in rows.items() if value]

    def command(self, result: Result, problem: Problem | None = None) -> str:
        """One that shows the failure on another machine: a reproducer if there is one, else the test."""
        header, options = self.header, self.header.options
        if not result.id.partition("::")[0].endswith((".py", ".calls")):  # a probe, or a promise
            return shlex.join(["npu-qualify", "doctor", "--device", header.device_name])
        is_call = (
            problem
            and problem.call is not None
            and not (problem.run and problem.run.given_forward)
            and result.reference not in (None, "stated")
            and result.id.rpartition("::")[2].startswith(_REPRODUCIBLE)
        )
        words = (
            ["npu-qualify", "repro", result.id, problem.fingerprint]
            if problem and is_call
            else ["npu-qualify", "run", result.id]
        )
        if options.search and problem and problem.draw:
            words = ["npu-qualify", "repro", result.id, "--draw", schema.dumps(problem.draw)]
        words = ["npu-qualify", "bench", result.id] if options.timed else words
        level = [] if options.timed else ["--level", header.level]
        words += ["--device", header.device_name, *level, "--seed", str(header.seed)]
        words += ["--device-file", os.path.basename(options.device_file)] if options.device_file else []
        words += (
            ["--max-shapes", str(options.most_shapes)] if options.most_shapes and words[1] == "run" else []
        )
        words += ["--dtype", options.dtype] if options.dtype else []
        if options.model and f"::{CLASS_NAME}::" in result.id:
            words[1:3] = ["model", options.model.name]
            del words[5:7]  # it has no levels
            words += options.model.options()
        flags = {name: value for name, value in header.environment.flags.items() if _FLAG.fullmatch(name)}
        return shlex.join(
            [
                *["env"] * bool(flags),
                *(f"{name}={value}" for name, value in flags.items()),
                *words,
                *["--fluid"] * options.fluid,
            ]
        )


_STANDINGS = (
    Standing.PASS,
    Standing.LIMITED,
    Standing.FAIL,
    Standing.KNOWN,
    Standing.INCOMPLETE,
    Standing.MISSING,
    Standing.UNTESTED,
)
_RARE = (Standing.KNOWN, Standing.INCOMPLETE)
_REPRODUCIBLE = ("test_output_", "test_inplace_", "test_grad_", "test_second_grad_")


def _short(path: str) -> str:
    return path if path.startswith(SUITE) else os.path.basename(path.rstrip("/"))
