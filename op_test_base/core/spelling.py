"""Spell out a call, for a message or for a script."""

from __future__ import annotations

from functools import cache
from typing import Any

dtype_name = cache(str)  # NumPy works it out anew each time


class Code(str):
    """Text that stands among the arguments as it is."""

    __repr__ = str.__str__

    def tolist(self) -> Code:
        """It may stand for an array."""
        return self


def shown(array: Any) -> Code:
    return Code(f"{dtype_name(array.dtype)}{list(array.shape)}")


def signature(*args: Any, **kwargs: Any) -> str:
    return ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
