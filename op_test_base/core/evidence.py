"""What a test tells the runner beyond pass or fail. Nothing here needs NumPy."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from op_test_base.core.problem import Mismatch, Omission, Problem
from op_test_base.core.vocabulary import Status


@dataclass
class Evidence:
    """Filled in while a test runs. Found as `test_case.evidence`; a plain TestCase has none."""

    kernels: list[str] = field(default_factory=list)
    dtype: str | None = None
    callbacks: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    calls: dict[str, int] = field(default_factory=dict)  # by Status
    problems: list[Problem] = field(default_factory=list)
    omitted: list[Omission] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # checks that this device or Paddle does not allow
    compared: int = 0  # elements, in calls that passed
    reference: str | None = None
    units: float | None = None  # the error nearest to its limit, in tolerance units
    allowed_units: float | None = None
    samples: int = 0
    modes: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)  # helper kernels that ran on the CPU
    relaxed: list[str] = field(default_factory=list)  # every loosened tolerance, with its reason

    @property
    def blamed(self) -> list[str]:
        return list(dict.fromkeys(name for problem in self.problems for name in problem.blamed))

    @property
    def mismatch(self) -> Mismatch | None:
        return next((problem.mismatch for problem in self.problems if problem.mismatch), None)

    def count(self, status: Status) -> None:
        self.calls[status.value] = self.calls.get(status.value, 0) + 1

    def add(self, problem: Problem) -> None:
        self.count(problem.status)
        self.problems.append(problem)

    def omit(self, status: Status, reason: str, fingerprint: str = "", dtype: str | None = None) -> None:
        self.count(status)
        key = status, reason, dtype
        entry = next((each for each in self.omitted if (each.status, each.reason, each.dtype) == key), None)
        if entry is None:
            self.omitted.append(entry := Omission(status, reason, dtype=dtype))
        entry.fingerprints += [fingerprint] * bool(fingerprint)

    def excuse(self, reason: str, kernels: list[str], dtype: str | None, call: str) -> None:
        self.count(Status.EXCUSED)
        entry = Omission(Status.EXCUSED, reason, kernels=kernels, dtype=dtype)
        if not self.omitted or replace(self.omitted[-1], calls=[]) != entry:
            self.omitted.append(entry)
        self.omitted[-1].calls.append(call)

    def lose(self, check: str) -> None:
        self.lost += [check] * (check not in self.lost)

    def note_units(self, units: float, allowed: float) -> None:
        if self.units is None or units / (allowed or 1) > self.units / (self.allowed_units or 1):
            self.units, self.allowed_units = units, allowed

    def note_relaxed(self, reasons: list[str]) -> None:
        self.relaxed = list(dict.fromkeys([*self.relaxed, *reasons]))
