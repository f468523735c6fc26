"""One use of an operator, with its arguments under the operator's own names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...] | None  # None where it depends on values


@dataclass(frozen=True)
class Operation:
    """An argument is a number, a string, a TensorInfo, a list of those, or None if it is not given."""

    name: str
    arguments: Mapping[str, Any]
