"""A Case together with what must come out of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from op_test_base.checks.compare import Expected
from op_test_base.records.case import Case
from op_test_base.records.sample import Sample


@dataclass
class Trial:
    case: Case
    description: str  # the call, with dtypes, shapes and attributes
    modes: tuple[str, ...]
    outputs: list[Expected | None]  # None: not checked
    gradients: dict[int, Expected] = field(default_factory=dict)  # by position of the input
    decoy: Case | None = None  # the same call with other values; run first, it fills a stale cache
    verify: Callable[[list[np.ndarray | None]], None] | None = None  # asserts what values cannot say
    output_names: list[str] = field(default_factory=list)
    # The declared sample, and how `case` calls the operator on it.
    sample: Sample | None = None
    form: Literal["plain", "in place", "on a copy", "gradient", "overflow"] = "plain"

    def result_sizes(self) -> list[int]:
        return [result.nbytes for result in (*self.outputs, *self.gradients.values()) if result]
