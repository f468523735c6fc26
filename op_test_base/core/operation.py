"""One use of an operator, with its arguments under the operator's own names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

RESULT, UPSTREAM = "out", "out_grad"  # the names of an operator's first result, and of its gradient


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...] | None  # None where it depends on values
    min: float | None = None  # of its finite values, if the call gives or returns it and it has any
    max: float | None = None

    @property
    def absmax(self) -> float | None:
        return None if self.min is None or self.max is None else max(abs(self.min), abs(self.max))


@dataclass(frozen=True)
class Operation:
    """An argument is a number, a string, a TensorInfo, a list of those, or None if it is not given."""

    name: str
    arguments: Mapping[str, Any]
