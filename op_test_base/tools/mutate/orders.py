"""What the controller of `mutate` and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field

TRY = "op_test_base.tools.mutate.trial:run"
SURVEY = "op_test_base.tools.mutate.witnesses:run"
Terms = dict[str, str]  # the arguments of one call of a kernel, as the simulator names them


@dataclass(frozen=True)
class Trial:
    """One run of one test."""

    seconds: float
    mutant: str = ""  # as NPU_SIM_FAULT takes it; none for the baseline
    is_fatal: bool = False


@dataclass(frozen=True)
class Survey:
    """Find so many calls of the kernel that Paddle accepts."""

    kernel: str
    count: int
    seed: int


@dataclass(frozen=True)
class TrialResult:
    passed: bool
    struck: bool = False
    seconds: float = 0.0
    kernels: list[str] = field(default_factory=list)  # those that the test judged
    triggers: dict[str, list[str]] = field(default_factory=dict)  # those that it met, by kernel
