"""One call of an operator, and what was seen when it ran."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Case:
    """`function` takes a tensor for each input and returns a flat list of tensors (or None)."""

    function: Callable[[Sequence[Any]], list[Any]]
    inputs: Sequence[np.ndarray]
    names: Sequence[str]
    wrt: tuple[int, ...] = ()  # the inputs whose gradient is asked for
    cotangents: Sequence[np.ndarray | None] = ()  # the upstream gradient of each output that has one
    updated: frozenset[int] = frozenset()  # the inputs that the operator is meant to overwrite


@dataclass
class Observation:
    outputs: list[np.ndarray | None]
    gradients: dict[int, np.ndarray | None] = field(default_factory=dict)  # by position of the input
    damaged: list[str] = field(default_factory=list)  # memory that the call changed and does not own
    aliases: list[str] = field(default_factory=list)  # results that live in an input's memory


def flatten(result: Any) -> list[Any]:
    """The results of a call as a flat list."""
    if isinstance(result, (list, tuple)):
        return [leaf for item in result for leaf in flatten(item)]
    return [result]
