"""The terms that a condition may name in one call, each with its value there."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from op_test_base.core.operation import TensorInfo
from op_test_base.core.vocabulary import Trait

Value = bool | int | float | str
GIVEN = " is given"  # the end of the term of an optional input
FILLED = " has elements"  # and of one that stands in for a size
TRAITS = (Trait.EMPTY, Trait.NONFINITE, Trait.ZERO_RANK, Trait.BROADCAST)  # no one comparison says these
_AXIS = re.compile(r"(\w+_)?(axis|axes|dim|dims)\d?")
_OF_ELEMENTS = re.compile(r"\.(shape\[.*|size|min|max|absmax)$")
_MOST_ITEMS = 6  # of a list


def terms_of(arguments: Mapping[str, Any], traits: Collection[str]) -> dict[str, Value]:
    axes = {
        name + index: axis
        for name, value in arguments.items()
        if _AXIS.fullmatch(name)
        for index, axis in (zip(["[0]"], value) if isinstance(value, list) else [("", value)])
        if type(axis) is int
    }
    found: dict[str, Value] = {trait.value: trait in traits for trait in TRAITS}
    for name, value in arguments.items():
        if value is None or isinstance(value, TensorInfo):
            found[name + GIVEN] = value is not None
        found.update(_terms(name, value, axes))
    return found


def without_lengths(terms: Mapping[str, Value]) -> dict[str, Value]:
    """Of a size there remains only whether it is 0."""
    sizes = {name + FILLED: bool(value) for name, value in terms.items() if name.endswith(".size")}
    return {name: value for name, value in terms.items() if not _OF_ELEMENTS.search(name)} | sizes


def _terms(name: str, value: Any, axes: Mapping[str, int]) -> Iterator[tuple[str, Value]]:
    if isinstance(value, list):
        yield f"len({name})", len(value)
        most = 2 if any(isinstance(item, TensorInfo) for item in value) else _MOST_ITEMS
        for at in (*range(min(len(value), most)), *[-1] * bool(value)):
            yield from () if isinstance(value[at], list) else _terms(f"{name}[{at}]", value[at], axes)
    elif isinstance(value, TensorInfo):
        yield from ((f"{name}.{key}", each) for key, each in _of_tensor(value, axes) if each is not None)
    elif isinstance(value, (bool, int, str)) or (isinstance(value, float) and math.isfinite(value)):
        yield name, value


def _of_tensor(tensor: TensorInfo, axes: Mapping[str, int]) -> Iterator[tuple[str, Value | None]]:
    yield from {"dtype": tensor.dtype, "min": tensor.min, "max": tensor.max, "absmax": tensor.absmax}.items()
    if (shape := tensor.shape) is not None:
        yield from {"ndim": len(shape), "size": math.prod(shape)}.items()
        places = {**{str(at): at for at in range(-len(shape), len(shape))}, **axes}
        yield from (
            (f"shape[{key}]", shape[at]) for key, at in places.items() if -len(shape) <= at < len(shape)
        )
