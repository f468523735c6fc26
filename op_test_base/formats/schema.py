"""Dataclasses to JSON and back. Reading checks every field against its annotation."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import sys
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

Record = TypeVar("Record")
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_SHARED_LENGTH = 200  # shorter texts repeat from line to line, and are kept once


def dumps(value: Any) -> str:
    """ASCII only, so that no reader can split a line or a character in a place we did not."""
    return json.dumps(value, default=plain)


def plain(value: Any) -> Any:
    """A record's fields. Those after its first `REQUIRED`, if it says, are left out at their default."""
    if not dataclasses.is_dataclass(value):
        return value.tolist() if hasattr(value, "tolist") else str(value)
    defaults = _optional_defaults(type(value))  # type: ignore[arg-type]
    fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {name: item for name, item in fields if name not in defaults or item != defaults[name]}


def load(kind: type[Record], data: Any) -> Record:
    """Raises ValueError. Unknown fields are passed over: later versions may add some to a format."""
    return _reader(kind)(data, "the line")  # type: ignore[arg-type]


@functools.cache
def _optional_defaults(kind: type) -> dict[str, Any]:
    fields = dataclasses.fields(kind)
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in fields[getattr(kind, "REQUIRED", len(fields)) :]
    }


@functools.cache
def _reader(kind: Any) -> Callable[[Any, str], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value, name: value
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        inner = _reader(arguments[0])
        return lambda value, name: None if value is None else inner(value, name)
    if origin in (list, tuple):
        item = _reader(arguments[0])
        return lambda value, name: origin(item(each, name) for each in _checked(value, list, name))
    if origin is dict:
        key, item = map(_reader, arguments)
        return lambda value, name: {
            key(first, name): item(second, name) for first, second in _checked(value, dict, name).items()
        }
    if dataclasses.is_dataclass(kind):
        return functools.partial(_record, kind)
    if issubclass(kind, Enum):
        return lambda value, name: kind(_checked(value, str, name))
    return functools.partial(_scalar, kind)


@functools.cache
def _field_readers(kind: type) -> dict[str, Callable[[Any, str], Any]]:
    hints = typing.get_type_hints(kind)
    return {field.name: _reader(hints[field.name]) for field in dataclasses.fields(kind)}


@functools.cache
def _nullable(kind: type) -> list[str]:
    """The fields that may be null, and have no default to fall back on."""
    hints, unset = typing.get_type_hints(kind), dataclasses.MISSING
    bare = [
        field.name for field in dataclasses.fields(kind) if field.default is field.default_factory is unset
    ]
    return [name for name in bare if type(None) in typing.get_args(hints[name])]


def _record(kind: Any, value: Any, name: str) -> Any:
    readers, given = _field_readers(kind), _checked(value, dict, name).items()
    fields = {key: readers[key](item, key) for key, item in given if key in readers and item is not None}
    try:
        return kind(**{**dict.fromkeys(_nullable(kind)), **fields})
    except TypeError:
        absent = next(key for key in readers if key not in fields and key not in _nullable(kind))
        raise ValueError(f"{name} lacks {absent}") from None


def _scalar(kind: type, value: Any, name: str) -> Any:
    if kind is float and type(value) is int and abs(value) < sys.float_info.max:
        return value
    _checked(value, kind, name)
    if kind is float and not math.isfinite(value):
        raise ValueError(f"{name} must be finite")
    return sys.intern(value) if kind is str and len(value) < _SHARED_LENGTH else value


def _checked(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        wanted = _NAMES.get(kind) or ("a list" if kind is list else "an object")
        raise ValueError(f"{name} has {json.dumps(value)[:40]} where it needs {wanted}")
    return value
