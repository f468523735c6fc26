"""One of the ways in which a call is run."""

from __future__ import annotations

import re
from dataclasses import dataclass

from op_test_base.core.vocabulary import Layout, Mode


@dataclass(frozen=True)
class Variant:
    mode: Mode
    layout: Layout = Layout.DENSE
    dynamic: bool = False  # the program declares the first input's leading dimension as -1
    repeated: bool = False  # the same call has just been made
    alone: str | None = None  # the one input whose gradient is asked for
    given_forward: bool = False  # the backward pass reads a right forward result, and not the device's
    change: str = ""  # words for a change to the call itself, such as `on a side stream`

    @property
    def slug(self) -> str:
        """Its name in a fingerprint."""
        marks = {
            self.layout.value: self.layout is not Layout.DENSE,
            "dynamic": self.dynamic,
            "repeated": self.repeated,
            "alone": self.alone is not None,
            re.sub("[^a-z]+", "_", self.change.lower()): bool(self.change),
        }
        return "_".join([self.mode, *(mark for mark, holds in marks.items() if holds)])

    def __str__(self) -> str:
        details = {
            " with -1": self.dynamic,
            ", on the second call": self.repeated,
            ", inputs as views at an offset": self.layout is Layout.OFFSET,
            ", inputs as strided views": self.layout is Layout.STRIDED,
            f", asked only for the gradient of input {self.alone}": self.alone is not None,
            ", given a right forward result": self.given_forward,
            f", {self.change}": bool(self.change),
        }
        return self.mode + "".join(text for text, holds in details.items() if holds)
