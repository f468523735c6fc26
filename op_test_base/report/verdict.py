"""What a run amounts to. The terminal and every report say it in these same words."""

from __future__ import annotations

import re
import shlex
from collections import Counter

from op_test_base.records.results import WRONG, Header, Result, Run

TABLE_ORDER = ("pass", "fail", "crash", "timeout", "unsupported", "known", "skipped")


def device_warning(header: Header) -> str | None:
    if header.device_name == "sim":
        return "This is the simulated NPU, which computes on the CPU: it says nothing about real hardware."
    if header.device_name == "cpu":
        return (
            header.environment.get("notice")
            or "The device is the CPU: only Paddle's CPU kernels were tested."
        )
    return header.environment.get("notice")


def setting(header: Header) -> str:
    paddle = header.environment.get("paddle")
    return f"{header.device} with Paddle {paddle}, level {header.level}, seed {header.seed}"


def environment_rows(header: Header) -> list[tuple[str, str]]:
    found = header.environment
    pairs = sum(map(len, header.kernels.values()))
    rows = {
        "Device": header.device,
        "Cards": ", ".join(map(str, found.get("cards") or ())) or "none",
        "Kernels": f"{len(header.kernels)} ({pairs} kernel and dtype pairs)",
        "Plugins": ", ".join(map(str, found.get("plugins") or ())) or "none found",
        "Plugin folder": found.get("plugin_root"),
        "Paddle": found.get("paddle"),
        "Python": found.get("python"),
        "NumPy": found.get("numpy"),
        "Host": found.get("host"),
        "Platform": found.get("platform"),
    }
    return [(name, str(value)) for name, value in rows.items() if value]


class Verdict:
    def __init__(self, run: Run) -> None:
        self.run, self.header = run, run.header
        self.counts = Counter(result.status for result in run.results if not result.plain)
        self.plain_counts = Counter(result.status for result in run.results if result.plain)
        self.wrong = sorted((r for r in run.results if r.status in WRONG), key=lambda result: result.id)
        self.device_warning = device_warning(run.header)
        self.word, self.sentence = self._judge()
        self.exit_status = 0 if self.word == "PASSED" else 1

    def _judge(self) -> tuple[str, str]:
        total, gaps = len(self.run.results), []
        if self.run.unfinished:
            gaps.append(f"{self.run.unfinished} of {self.header.planned} tests have no result")
        if shards := self.header.missing_shards:
            gaps.append(f"shard {', '.join(map(str, shards))} of {self.header.shard_count} is missing")
        if self.wrong:
            kernels = sorted({kernel for result in self.wrong for kernel in result.judged})
            more = f" and {len(kernels) - 8} more" if len(kernels) > 8 else ""
            where = f", in {', '.join(kernels[:8])}{more}" if kernels else ""
            return "FAILED", "; ".join([f"{len(self.wrong)} of {total} tests went wrong{where}", *gaps]) + "."
        if gaps:
            return "INCOMPLETE", "; ".join(gaps) + "."
        if self.counts["pass"]:
            kernels = sorted({k for r in self.run.results if r.status == "pass" for k in r.judged})
            passed = f"{self.counts['pass']} of {self.counts.total()} kernel tests passed"
            return "PASSED", f"{passed} and none went wrong; kernels checked: {len(kernels)}."
        # Plain tests witness no kernel, so they cannot make up for kernel tests that did not pass.
        attempted = self.counts["unsupported"] or any(result.kernels for result in self.run.results)
        if self.plain_counts["pass"] and not attempted:
            return "PASSED", f"{self.plain_counts['pass']} plain tests passed; no kernel was witnessed."
        return "NOTHING PASSED", "no kernel test passed." if total else "no test was selected."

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
        header, options = self.header, self.header.options
        limits = [f"--kernel {kernel}" for kernel in options.get("kernels") or ()]
        limits += [f"-k {options['keyword']!r}"] if options.get("keyword") else []
        limits += ["--last-failed"] if options.get("only") is not None else []
        if len(header.shards) < header.shard_count:
            limits += [f"--shard {shard}/{header.shard_count}" for shard in header.shards]
        notices = [
            self.device_warning,
            limits and f"Only part of the tests was selected: {' '.join(limits)}",
            self.plain_counts
            and "Plain tests do not show which kernels ran, or where; they prove no kernel.",
            *header.notes,
        ]
        return [notice for notice in notices if isinstance(notice, str) and notice]

    def lists(self) -> list[tuple[str, list[str]]]:
        """Relaxations, and what is out of date in the known-failures file; each under its title."""
        used = Counter(text for result in self.run.results for text in set(result.relaxed))
        relaxed = [
            f"{text} [tests affected: {used[text]}]"
            for text in dict.fromkeys([*self.header.relaxations, *sorted(used)])
        ]
        fixed = [f"{r.id}  # {r.known}" for r in self.run.results if r.status == "pass" and r.known]
        lists = {
            "Relaxed tolerances": relaxed,
            "Listed as known failures, but passing now": sorted(fixed),
            "Known-failure lines that match no test of this run": self.header.unmatched_known,
        }
        return [(title, lines) for title, lines in lists.items() if lines]

    def facts(self) -> list[tuple[str, str]]:
        header = self.header
        paths, shipped = header.options.get("paths") or (), re.compile(r".*/(?=npu_tests\b)")
        rows = {
            "Level and seed": f"{header.level}, {header.seed}",
            "Tests": ", ".join(shipped.sub("", path) for path in paths) or "the shipped suite",
            "Known failures": header.options.get("known_failures"),
            "Device file": header.options.get("device_file"),
            "Started": header.started,
            "npu-qualify": header.version,
        }
        return environment_rows(header) + [(name, value) for name, value in rows.items() if value]

    def rerun(self, result: Result) -> str:
        header = self.header
        name, separator, test = result.id.partition("::")
        place = name if name.startswith("npu_tests/") else header.files.get(name, name)
        words = ["npu-qualify", "run", place + separator + test, "--device", header.device_name]
        words += ["--level", header.level, "--seed", str(header.seed)]
        words += ["--device-file", header.options["device_file"]] if header.options.get("device_file") else []
        return shlex.join(words + (["--fluid"] if header.options.get("fluid") else []))
