"""How far a run on a device has moved from the same run on the CPU, by a sample of every result."""

from __future__ import annotations

import base64
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import internals, signatures
from op_test_base.backend.tensors import to_host
from op_test_base.capture.distance import distance
from op_test_base.capture.invocation import Unwritable, dtype_name
from op_test_base.core.problem import Origin
from op_test_base.formats import files

import paddle

_SAMPLED = 61
_LOSS = "loss"


class Names:
    """Names for the calls of a step that hold in another run, even where that takes a detour."""

    def __init__(self) -> None:
        self._step, self._counts = 0, Counter[str]()

    def next(self, origin: Origin, op: str) -> str:
        if origin.step != self._step:
            self._step, self._counts = origin.step, Counter()
        self._counts[name := f"{op} {origin.where}"] += 1
        return f"{name} {self._counts[name]}"

    def of_backward(self, name: str) -> str:
        """A step may make several backward passes through one call."""
        self._counts[name := f"{name} backward"] += 1
        return f"{name} {self._counts[name]}"


class SampleWriter:
    """Writes the samples of the run on the CPU."""

    def __init__(self, path: Path) -> None:
        self._file, self._names = path.open("w", encoding="utf-8"), Names()

    def close(self) -> None:
        self._file.close()

    def note(self, origin: Origin, op: str, outputs: Sequence[Any]) -> str:
        name = self._names.next(origin, op)
        if not signatures.refusal(op):  # the results of `empty`, say, are never alike
            self._write(origin.step, name, next(iter(outputs), None))
        return name

    def note_upstream(self, step: int, name: str, upstream: Any) -> None:
        self._write(step, self._names.of_backward(name), upstream)

    def note_loss(self, step: int, loss: float) -> None:
        print(json.dumps([step, _LOSS, str(loss)]), file=self._file)

    def _write(self, step: int, name: str, tensor: Any) -> None:
        if (array := on_host(tensor)) is not None and array.dtype.name in dtypes.FLOATS:
            packed = base64.b64encode(sample(array).tobytes()).decode()
            print(json.dumps([step, name, packed]), file=self._file)


class SampleReader:
    """Reads them back a step at a time, as the run on the device reaches it."""

    def __init__(self, path: Path) -> None:
        self.names = Names()
        self._losses: list[str] = []
        self._lines: Iterator[Any] = iter(())
        if path.exists():
            self._lines = (line for _, line in files.json_lines(path, may_be_cut=True))
        self._ahead = next(self._lines, None)
        self._step, self._samples = 0, dict[str, str]()

    def drift(self, step: int, name: str, array: np.ndarray | None) -> float | None:
        """The distance from the CPU's result, relative to its size."""
        self._reach(step)
        if array is None or name not in self._samples or array.dtype.name not in dtypes.FLOATS:
            return None
        theirs, ours = np.frombuffer(base64.b64decode(self._samples[name])), sample(array)
        return distance(ours, theirs) if ours.shape == theirs.shape else None

    def loss(self, step: int) -> str:
        """The next one of this step."""
        self._reach(step)
        return self._losses.pop(0) if self._losses else ""

    def _reach(self, step: int) -> None:
        if step != self._step:
            self._step, self._samples, self._losses = step, {}, []
        while self._ahead and self._ahead[0] <= step:
            taken, name, held = self._ahead
            if taken == step and name == _LOSS:
                self._losses.append(held)
            elif taken == step:
                self._samples[name] = held
            self._ahead = next(self._lines, None)


def on_host(tensor: Any, with_values: bool = True) -> np.ndarray | None:
    """None for all but a tensor with memory, in a dtype that NumPy can hold. Without values, it is zeros."""
    if not isinstance(tensor, paddle.Tensor) or not (tensor.is_dense() or tensor.is_selected_rows()):
        return None
    try:
        dtype = dtype_name(tensor.dtype)
    except Unwritable:
        return None
    if not (internals.tensors.has_memory(tensor) or 0 in tensor.shape):
        return None
    return to_host(tensor) if with_values else np.broadcast_to(np.zeros((), dtype), tensor.shape)


def sample(array: np.ndarray, size: int = _SAMPLED) -> np.ndarray:
    picked = np.arange(size) * 2654435761 % array.size if array.size > size else slice(None)
    return array.flat[picked].astype(np.float64)
