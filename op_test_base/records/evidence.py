"""What a test tells the runner beyond pass or fail. Plain data: nothing here needs Paddle or NumPy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Subject:
    """What a test method judges, known before it runs. Found as `method.subject`."""

    kernels: tuple[str, ...] = ()
    dtype: str | None = None
    large: bool = False  # runs only at level `large`: one at a time, each in a fresh process
    seconds: float | None = None  # the least timeout that the test needs


@dataclass
class Mismatch:
    """Where a check failed, for the report."""

    sample: str  # the call, with shapes and attributes
    mode: str
    tensor: str  # "output 0", "gradient of x"
    shape: list[int] = field(default_factory=list)
    wrong: int = 0  # elements outside the tolerance
    worst: list[dict[str, Any]] = field(default_factory=list)  # index, and got, expected, allowed as text
    # Share of wrong elements in each cell of a grid of at most 32 x 64: leading axes down, last across.
    error_map: list[list[float]] = field(default_factory=list)


@dataclass
class Evidence:
    """Filled in while a test runs. Found as `test_case.evidence`; a plain TestCase has none."""

    kernels: list[str] = field(default_factory=list)
    dtype: str | None = None
    blamed: list[str] = field(default_factory=list)  # on failure: the kernels at fault
    units: float | None = None  # the largest error seen, in tolerance units
    allowed_units: float | None = None
    samples: int = 0
    modes: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)  # helper kernels that ran on the CPU
    relaxed: list[str] = field(default_factory=list)  # every loosened tolerance, with its reason
    mismatch: Mismatch | None = None
