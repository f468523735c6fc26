"""The lengths of an operator's axes at real sizes: each axis in turn is long, and the others are short."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# Past what a 16-bit counter holds: by one element, and by a whole block.
LONGEST = (2**16 + 1, 2**16 + 256)

_AXIS = re.compile(r"(?P<name>[a-zA-Z]+)(=(?P<short>\d+)?(\.\.(?P<longest>\d+))?)?")


@dataclass(frozen=True)
class Axis:
    """Written `name`, `name=SHORT`, `name=SHORT..LONGEST` or `name=..LONGEST`."""

    name: str
    short: int | None = None
    longest: int | None = None

    @classmethod
    def parse(cls, text: str) -> Axis:
        if not (match := _AXIS.fullmatch(text)):
            raise ValueError(f"{text!r} describes no axis: write n, n=3 or n=3..1025")
        return cls(match["name"], *(int(match[key]) if match[key] else None for key in ("short", "longest")))


def long_in_turn(axes: Sequence[Axis], longest: int) -> Iterator[dict[str, int]]:
    for position, axis in enumerate(axes):
        if axis.longest is None or axis.longest != axis.short:
            short = _short([*axes[position + 1 :], *axes[:position]])
            yield _in_order(axes, short | {axis.name: axis.longest or longest})


def _short(axes: Sequence[Axis]) -> dict[str, int]:
    """Lengths multiply, so of the axes that state none only the first has two elements."""
    free = [axis.name for axis in axes if axis.short is None]
    return {axis.name: axis.short or 1 + (axis.name in free[:1]) for axis in axes}


def _in_order(axes: Sequence[Axis], lengths: dict[str, int]) -> dict[str, int]:
    return {axis.name: lengths[axis.name] for axis in axes}
