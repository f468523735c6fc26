"""An operator of the `op_type` era, as a classic test describes it."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from op_test_base.core.spelling import shown


@dataclass(frozen=True)
class Named:
    """A tensor in a slot. Where a slot holds one tensor, both have the same name."""

    slot: str
    name: str
    array: np.ndarray
    lod: Sequence[Sequence[int]] = ()

    def __str__(self) -> str:
        lod = f" with LoD {self.lod}" if self.lod else ""
        return f"{self.name}: {shown(self.array)}{lod}"


@dataclass(frozen=True)
class LegacyOperator:
    op_type: str
    inputs: Sequence[Named]
    attributes: dict[str, Any]
    outputs: Sequence[Named]
    wanted: Collection[int] = ()  # the outputs to read back
    without: Collection[str] = ()  # names of inputs whose gradient the kernel must not be asked for

    @property
    def arrays(self) -> list[np.ndarray]:
        return [tensor.array for tensor in self.inputs]

    def with_arrays(self, arrays: Iterable[np.ndarray]) -> LegacyOperator:
        return replace(self, inputs=[replace(tensor, array=a) for tensor, a in zip(self.inputs, arrays)])

    def __str__(self) -> str:
        attributes = [f"{key}={reprlib.repr(value)}" for key, value in self.attributes.items()]
        return f"{self.op_type}({', '.join([*map(str, self.inputs), *attributes])})"
