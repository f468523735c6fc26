"""The `.calls` file: a header, then a line for each distinct call. docs/models.md describes the fields."""

from __future__ import annotations

import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from op_test_base import dtypes
from op_test_base.core.errors import SetupError
from op_test_base.core.problem import Origin
from op_test_base.formats import files, schema
from op_test_base.formats.model import CALLS_SUFFIX as SUFFIX

FORMAT = 1
ANY_DTYPE = "any"  # of a custom operator
_MOST_AXES = 32
_MOST_ELEMENTS = 1 << 48


@dataclass
class Operand:
    """A tensor, with as much of its values as it takes to draw others like them."""

    REQUIRED: ClassVar[int] = 2

    dtype: str
    shape: list[int]
    strides: list[int] | None = None  # of a view with gaps, in elements
    offset: int = 0
    grad: bool = False  # its gradient is computed
    updated: bool = False  # the operator overwrites it
    range: list[int | float] | None = (
        None  # least, greatest, mean and deviation of the values not in `shares`
    )
    shares: dict[str, float] = field(default_factory=dict)  # of zeros, infinities and the values of a mask
    whole: bool = False
    distinct: bool = False
    sorted: bool = False
    values: list[int | float] | None = None  # of a tensor that stands for a shape or an attribute
    data: str = ""  # the name of its real values in the data file

    def __post_init__(self) -> None:
        if self.dtype not in dtypes.ALL:
            raise ValueError(f"{self.dtype[:40]!r} is not a dtype")
        if len(self.shape) > _MOST_AXES or min(self.shape, default=0) < 0 or self.size > _MOST_ELEMENTS:
            raise ValueError(f"{str(self.shape)[:80]} is not a shape")
        layout = [self.offset, *(self.strides or self.shape)]
        if len(layout) != len(self.shape) + 1 or not all(0 <= each <= _MOST_ELEMENTS for each in layout):
            raise ValueError("strides and offset must fit the shape, and not be negative")
        if self.range is not None and (len(self.range) != 4 or self.range[0] > self.range[1]):
            raise ValueError("range must hold the least value, the greatest, the mean and the deviation")
        if self.values is not None and len(self.values) != self.size:
            raise ValueError("values must hold one number for each element")
        for value, share in self.shares.items():
            float(value)
            if not 0 <= share <= 1:
                raise ValueError("a share must be from 0 to 1")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The elements of the buffer that it lies in."""
        if not (self.strides and self.size):
            return self.offset + self.size
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))


@dataclass
class Recorded:
    """One distinct call. In `args` and `kwargs`, `{"tensor": N}` stands for `tensors[N]`."""

    REQUIRED: ClassVar[int] = 2

    op: str
    count: int = 1
    backward_count: int = 0
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    tensors: list[Operand] = field(default_factory=list)
    constants: list[Operand] = field(default_factory=list)  # NumPy arrays, and lists of data
    outputs: list[Operand | None] = field(default_factory=list)  # `grad`: it had an upstream gradient
    kernels: list[str] = field(default_factory=list)  # each launch, as `kernel dtype`
    backward_kernels: list[str] = field(default_factory=list)
    static: bool = False  # it was made in a saved program, or under `to_static`
    origin: Origin = field(default_factory=Origin)
    left_out: str = ""  # why it cannot be replayed

    def __post_init__(self) -> None:
        if self.count < 0 or self.backward_count < 0:
            raise ValueError("a count cannot be negative")
        for key in self.kwargs:
            if not (key.isascii() and key.isidentifier()):
                raise ValueError(f"{key[:60]!r} is not the name of an argument")
        if not all(re.fullmatch(r"\w+ \w+", each) for each in (*self.kernels, *self.backward_kernels)):
            raise ValueError("a kernel is written as its name, a space and its dtype")

    @property
    def identity(self) -> str:
        """All that makes it a call of its own; its values and its place do not."""
        layouts = [(each.dtype, each.shape, each.strides, each.grad, each.values) for each in self.tensors]
        constants = [(each.dtype, each.shape) for each in self.constants]
        return json.dumps([self.op, self.args, self.kwargs, layouts, constants, self.left_out])

    def launches(self) -> Iterator[tuple[str, str, int]]:
        """Each kernel and dtype, with how often it was launched."""
        for kernels, count in ((self.kernels, self.count), (self.backward_kernels, self.backward_count)):
            for kernel, dtype in map(str.split, kernels):
                yield kernel, dtype, count


@dataclass
class Heading:
    format: int = FORMAT
    kind: str = "calls"
    source: str = ""
    paddle: str = ""
    device: str = "cpu"
    steps: int = 1


@dataclass
class Capture:
    heading: Heading
    calls: list[Recorded] = field(default_factory=list)
    data: dict[str, np.ndarray] = field(default_factory=dict)  # as bytes, since NumPy cannot name bfloat16
    error: str = ""  # what the model raised, if it did not end well; not kept in the file
    is_lost: bool = False  # the model ended its process


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.npz")


def write(capture: Capture, path: Path) -> None:
    if capture.data:
        with files.writing(data_file(path)):
            np.savez(data_file(path), **capture.data)  # type: ignore[arg-type]
    with files.replacing(path) as file:
        file.writelines(schema.dumps(record) + "\n" for record in (capture.heading, *capture.calls))


def read(path: Path) -> Capture:
    lines = files.json_lines(path)
    fields = next(lines, (1, None))[1]
    if not isinstance(fields, dict) or fields.get("kind") != Heading.kind:
        raise SetupError(f"{path}, line 1: not the header of a {SUFFIX} file")
    if fields.get("format") != FORMAT:
        stated = json.dumps(fields.get("format"))[:40]
        raise SetupError(f"{path} has format {stated}, and this version reads only format {FORMAT}")
    capture = Capture(_loaded(Heading, fields, path, 1))
    capture.calls = [_loaded(Recorded, fields, path, number) for number, fields in lines]
    wanted = {
        each.data: each for call in capture.calls for each in (*call.tensors, *call.constants) if each.data
    }
    capture.data = _data(data_file(path), wanted) if wanted else {}
    return capture


def _loaded(kind: Any, fields: Any, path: Path, number: int) -> Any:
    try:
        return schema.load(kind, fields)
    except ValueError as error:
        raise SetupError(f"{path}, line {number}: {error}") from None


def _data(path: Path, wanted: dict[str, Operand]) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            sizes = {entry.filename: entry.file_size for entry in archive.zip.infolist()}
            for name, operand in wanted.items():
                if (
                    not 0
                    <= sizes[f"{name}.npy"] - operand.size * np.dtype(operand.dtype).itemsize
                    < files.MIB
                ):
                    raise ValueError(f"{name} has the wrong size")
            return {name: archive[name] for name in wanted}
    except (OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise SetupError(f"cannot read the data of the capture from {path}: {error}") from None


def merged(captures: Sequence[Capture]) -> Capture:
    """Of several ranks, or several models: equal calls add their counts."""
    sources = ", ".join(dict.fromkeys(capture.heading.source for capture in captures))
    heading = replace(captures[0].heading, source=sources, steps=max(each.heading.steps for each in captures))
    data = {name: array for capture in captures for name, array in capture.data.items()}
    return Capture(heading, distinct(call for capture in captures for call in capture.calls), data)


def distinct(calls: Iterable[Recorded]) -> list[Recorded]:
    found: dict[str, Recorded] = {}
    for call in calls:
        if (earlier := found.setdefault(call.identity, call)) is not call:
            fuller = call if call.backward_count and not earlier.backward_count else earlier
            found[call.identity] = replace(
                fuller,
                count=earlier.count + call.count,
                backward_count=earlier.backward_count + call.backward_count,
            )
    return list(found.values())
