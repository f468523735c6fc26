"""Dataclasses to JSON and back. Reading checks every field against its annotation."""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Any, TypeVar

import msgspec

Record = TypeVar("Record")


def dumps(value: Any) -> str:
    """ASCII only, so that no reader can split a line or a character in a place we did not."""
    return json.dumps(value, default=plain)


def dumps_whole(value: Any) -> str:
    """With the fields that are at their default too, which is several times quicker."""
    return json.dumps(msgspec.to_builtins(value, enc_hook=plain))


def plain(value: Any) -> Any:
    """A record's fields. Those after its first `REQUIRED`, if it says, are left out at their default."""
    if not dataclasses.is_dataclass(value):
        return value.tolist() if hasattr(value, "tolist") else str(value)
    defaults = _optional_defaults(type(value))  # type: ignore[arg-type]
    fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {name: item for name, item in fields if name not in defaults or item != defaults[name]}


def load(kind: type[Record], data: Any) -> Record:
    """Raises ValueError. Unknown fields are passed over: later versions may add some to a format."""
    return msgspec.convert(data, kind)


def loads(kind: type[Record], text: str) -> Record:
    return load(kind, json.loads(text))


@functools.cache
def _optional_defaults(kind: type) -> dict[str, Any]:
    fields = dataclasses.fields(kind)
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in fields[getattr(kind, "REQUIRED", len(fields)) :]
    }
