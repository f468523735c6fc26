"""The result of one test."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar

from op_test_base.core.problem import Mismatch, Omission, Problem, summary
from op_test_base.core.vocabulary import Status

# Worst first: where several results share a place in a report, the earliest of these shows.
STATUSES = (
    Status.CRASH,
    Status.TIMEOUT,
    Status.FAIL,
    Status.KNOWN,
    Status.UNSUPPORTED,
    Status.PASS,
    Status.SKIPPED,
)
WRONG = (Status.CRASH, Status.TIMEOUT, Status.FAIL)


@dataclass(slots=True)
class Result:
    """One test's verdict. docs/results.md describes each field."""

    REQUIRED: ClassVar[int] = 5

    id: str
    status: Status
    dtype: str | None = None
    kernels: list[str] = field(default_factory=list)
    message: str = ""
    plain: bool = False
    seconds: float = 0.0
    card: int | None = None
    machine: str | None = None
    callbacks: list[str] = field(default_factory=list)
    calls: dict[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    omitted: list[Omission] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    blamed: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    compared: int = 0
    reference: str | None = None
    units: float | None = None
    allowed_units: float | None = None
    samples: int = 0
    modes: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    relaxed: list[str] = field(default_factory=list)
    readings: list[str] = field(default_factory=list)
    mismatch: Mismatch | None = None
    signal: str | None = None
    output: str = ""
    known: str | None = None
    was: Status | None = None

    @property
    def is_wrong(self) -> bool:
        """Whether it went wrong, listed as known or not."""
        return (self.was or self.status) in WRONG

    @property
    def at_fault(self) -> list[str]:
        """Results without `problems` are from before blame was certain: they accuse all their kernels."""
        if not self.is_wrong or self.plain:
            return []
        return self.blamed if self.problems else self.blamed or self.kernels

    @property
    def fingerprints(self) -> list[str]:
        """Of its failures, and of the crashes that it was spared."""
        spared = [each for omission in self.omitted for each in omission.fingerprints]
        return list(dict.fromkeys([*(problem.fingerprint for problem in self.problems), *spared]))

    @property
    def has_skipped_calls(self) -> bool:
        """Whether some were meant to be judged and were not, for no reason that the vendor stated."""
        return any(omission.status == Status.SKIPPED for omission in self.omitted)

    @property
    def headline(self) -> str:
        return self.message.strip().partition("\n")[0]

    def finish(self, device: str) -> Result:
        """Derive from its problems its status, message and blame. Only the smallest keeps its map."""
        if not (problems := self.problems):
            return self
        self.status = min((problem.status for problem in problems), key=STATUSES.index)
        self.message = summary(problems, device, self.dtype)
        self.blamed = list(dict.fromkeys(name for problem in problems for name in problem.blamed))
        suspects = dict.fromkeys(name for problem in problems for name in problem.suspects)
        self.suspects = [name for name in suspects if name not in self.blamed]
        mapped = [(each, each.mismatch) for each in problems if each.mismatch]
        self.mismatch = mapped[0][1] if mapped else None
        kept, _ = min(mapped, key=lambda pair: (not pair[1].wrong, pair[0].size), default=(None, None))
        self.problems = [each if each is kept else replace(each, mismatch=None) for each in problems]
        if self.units is not None and self.units <= (self.allowed_units or 0):
            self.units = self.allowed_units = None  # they are of the calls that passed
        return self
