"""What changed between two runs, call by call."""

from __future__ import annotations

from op_test_base.core.result import WRONG, Result
from op_test_base.core.vocabulary import Status
from op_test_base.formats.known import Entry
from op_test_base.formats.results import Run
from op_test_base.formats.text import visible
from op_test_base.report.environment import device_warning, setting

FAILING = (*WRONG, Status.KNOWN)
NEWLY_FAILING, NEWLY_UNSUPPORTED, LESS_ACCURATE = (
    "Newly failing",
    "Newly unsupported",
    "Less accurate, still passing",
)
FAILING_OTHERWISE, PARTLY_FIXED = "Failing in another call, or in another way", "Partly fixed"
NEWLY_AS_ON_CPU = "Newly wrong, just as on Paddle's CPU"
FIXED, NEWLY_PASSING, UNCHECKED = "Fixed", "Newly passing", "No longer checked"


def _change(old: Result | None, new: Result | None) -> str | None:
    before, after = old.status if old else None, new.status if new else None
    if after in FAILING:
        if not (old and new and before in FAILING):
            return NEWLY_FAILING
        return (
            FAILING_OTHERWISE
            if _other_failures(old, new)
            else PARTLY_FIXED
            if _other_failures(new, old)
            else None
        )
    if old and new and old.status == Status.PASS and new.calls.get(Status.EXCUSED):
        return NEWLY_AS_ON_CPU
    if after == Status.UNSUPPORTED and before in (Status.PASS, *FAILING):
        return NEWLY_UNSUPPORTED
    if after != Status.PASS:
        return UNCHECKED if before in (Status.PASS, *FAILING) else None
    if before != Status.PASS:
        return FIXED if before in FAILING else NEWLY_PASSING
    assert old and new
    if (new.plain and not old.plain) or (
        old.calls and new.calls.get("limited", 0) > old.calls.get("limited", 0)
    ):
        return UNCHECKED
    # The added unit keeps a change in the last bit, such as 0.1 to 0.6, from counting.
    worse = old.units is not None and new.units is not None and new.units > 2 * old.units + 1
    return LESS_ACCURATE if worse else None


def _other_failures(old: Result, new: Result) -> list[str]:
    """Results of the first release have no fingerprints, and only their statuses can be compared."""
    if not (old.problems and new.problems):
        is_worse = (new.was or new.status) in (Status.CRASH, Status.TIMEOUT) and (
            old.was or old.status
        ) == Status.FAIL
        return [new.headline] * is_worse
    listed = Entry("", "", True, 0, frozenset(old.fingerprints))
    return [
        f"{problem.fingerprint} {problem.sample}: {problem.message.partition(chr(10))[0][:200]}"
        for problem in new.problems
        if not listed.covers(problem.fingerprint)
    ]


def _describe(old: Result | None, new: Result | None, change: str) -> str:
    if old and new and change == LESS_ACCURATE:
        return f"{old.units:.3g} -> {new.units:.3g} tolerance units"
    if old and new and change in (FAILING_OTHERWISE, PARTLY_FIXED):
        first, *others = (
            _other_failures(old, new) if change == FAILING_OTHERWISE else _other_failures(new, old)
        )
        return first + (f" (and {len(others)} more calls)" if others else "")
    if old and new and old.status == new.status and old.plain == new.plain:
        return f"{new.calls.get('limited', 0)} calls are limited"
    states = [("plain " * result.plain + result.status) if result else "absent" for result in (old, new)]
    return " -> ".join(states) + (f": {new.headline[:200]}" if new and new.headline else "")


class Diff:
    def __init__(self, old: Run, new: Run) -> None:
        self.old, self.new = old, new
        kinds = (
            NEWLY_FAILING,
            FAILING_OTHERWISE,
            NEWLY_AS_ON_CPU,
            NEWLY_UNSUPPORTED,
            LESS_ACCURATE,
            UNCHECKED,
            FIXED,
            PARTLY_FIXED,
            NEWLY_PASSING,
        )
        self.changes: dict[str, list[str]] = {kind: [] for kind in kinds}
        before, after = ({result.id: result for result in run.results} for run in (old, new))
        for test_id in sorted(before.keys() | after.keys()):
            pair = before.get(test_id), after.get(test_id)
            if change := _change(*pair):
                self.changes[change].append(f"{test_id}  {_describe(*pair, change)}")
        passed = {result.id for result in old.results if result.status == Status.PASS}
        self.same_inputs = (old.header.seed, old.header.level) == (new.header.seed, new.header.level)
        self.incomplete = bool(
            new.unfinished
            or new.header.missing_shards
            or not new.results
            or any(result.has_skipped_calls and result.id in passed for result in new.results)
        )
        self.regressed = bool(
            self.changes[NEWLY_FAILING]
            or self.changes[FAILING_OTHERWISE]
            or self.changes[NEWLY_AS_ON_CPU]
            or self.changes[NEWLY_UNSUPPORTED]
            or (self.changes[LESS_ACCURATE] and self.same_inputs)
            or self.incomplete
        )

    def sections(self) -> dict[str, list[str]]:
        """Under their titles, the changes that there are."""
        before, after = (
            {*run.header.relaxations, *(text for result in run.results for text in result.relaxed)}
            for run in (self.old, self.new)
        )
        sections = {**self.changes, "Newly relaxed": sorted(after - before)}
        return {title: entries for title, entries in sections.items() if entries}

    @property
    def conclusion(self) -> str:
        lines = []
        if self.changes[LESS_ACCURATE] and not self.same_inputs:
            lines.append("The runs drew different inputs, so lower accuracy does not count as a regression.")
        if self.incomplete:
            lines.append("The new run is incomplete, which counts as a regression.")
        return "\n".join([*lines, "Regression." if self.regressed else "No regression."])

    def render(self) -> str:
        lines = []
        for name, run in (("old", self.old), ("new", self.new)):
            header = run.header
            lines.append(
                f"{name}: {len(run.results)} results on {setting(header)}"
                + " (partial)" * bool(header.partial or header.absent_shards)
            )
            lines += [f"     {warning}" for warning in [device_warning(header)] if warning]
        for title, entries in self.sections().items():
            lines += ["", f"{title} ({len(entries)}):", *(f"    {entry}" for entry in entries)]
        return "\n".join([*map(visible, lines), "", self.conclusion])
