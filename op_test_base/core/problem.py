"""A call that went wrong, and the fingerprint by which the same failure is known again."""

from __future__ import annotations

import hashlib
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from op_test_base.core.draw import Draw
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Status

FINGERPRINT = re.compile(r"(?P<kernel>\w+)-(?P<call>[0-9a-fr][0-9a-f]{7})-(?P<kind>[a-z_]+)(-[a-z_]+)?")
_SHOWN = 5
TOO_LOOSE = "the tolerance is so loose that zeros, or twice the values, would pass"


@dataclass
class Mismatch:
    """Where a comparison failed, for the report."""

    sample: str = ""
    mode: str = ""
    tensor: str = ""  # "output 0", "the gradient of input x"
    shape: list[int] = field(default_factory=list)
    wrong: int = 0  # elements outside the tolerance
    worst: list[dict[str, Any]] = field(default_factory=list)  # index, and got, expected, allowed as text
    # Share of wrong elements in each cell of a grid of at most 32 x 64: leading axes down, last across.
    error_map: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class Origin:
    """Where in a model a call was made."""

    REQUIRED: ClassVar[int] = 1

    step: int = 1
    layer: str = ""
    line: str = ""  # file:number
    is_backward: bool = False

    @property
    def where(self) -> str:
        return " at ".join(filter(None, [self.layer, self.line]))

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"step {self.step}", "backward" * self.is_backward, self.where]))


@dataclass(frozen=True, slots=True)
class Problem:
    """docs/results.md describes the fields."""

    REQUIRED: ClassVar[int] = 8

    status: Status
    sample: str = ""
    traits: list[str] = field(default_factory=list)
    variant: str = ""
    blamed: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)  # the likeliest first
    fingerprint: str = ""
    message: str = ""
    call: int | None = None  # its place among the calls of its test
    run: Variant | None = None  # `variant`, for programs
    elements: int = 0
    mismatch: Mismatch | None = None
    origin: Origin | None = None
    dtype: str | None = None
    kind: Kind | None = None
    when: list[str] | None = None  # its tested condition; without clauses, every call fails
    smallest: str = ""  # the smallest call that was found to fail in this way
    draw: Draw | None = None  # of a call from a space

    @classmethod
    def of_test(cls, kind: Kind, kernels: Sequence[str], call: str, message: str) -> Problem:
        """One that is in no single call. `kernels` and the hash `call` only make its fingerprint."""
        return cls(kind.status, fingerprint=fingerprint(kernels, call, kind), message=message, kind=kind)

    @property
    def size(self) -> tuple[int, int]:
        """Traits come first: an empty call that fails like all the others would mislead as an example."""
        return len(self.traits), self.elements

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def named(self) -> list[str]:
        return [*self.blamed, *self.suspects]

    def accusing(self, candidates: Sequence[str]) -> Problem:
        """One kernel that ran alone is at fault. Of several, none is known to be."""
        names = list(dict.fromkeys(candidates))
        return replace(self, blamed=names, suspects=[]) if len(names) == 1 else self.suspecting(names)

    def suspecting(self, candidates: Sequence[str]) -> Problem:
        return replace(self, blamed=[], suspects=list(dict.fromkeys(candidates)))

    def describe(self, device: str, dtype: str | None) -> str:
        if not self.sample:
            return self.message
        who = ", ".join(self.blamed) or ("One of several kernels" if self.suspects else "The test")
        where = ", ".join(filter(None, [device, self.dtype or dtype or "any dtype", self.variant]))
        headline, _, rest = self.message.partition("\n")
        traits = f"  ({', '.join(self.traits)})" if self.traits else ""
        lines = [f"{who} on {where}: {headline}", *filter(None, [rest]), f"  call:  {self.sample}{traits}"]
        lines += [f"  where: {self.origin}"] * bool(self.origin)
        lines += [f"  when:  {' and '.join(self.when) or 'always'}"] if self.when is not None else []
        return "\n".join(lines + [f"  suspects: {', '.join(self.suspects)}"] * bool(self.suspects))


@dataclass
class Omission:
    """Calls that were not judged, or a variant that was left out of them."""

    REQUIRED: ClassVar[int] = 2

    status: Status
    reason: str
    fingerprints: list[str] = field(default_factory=list)  # of the crashes that were expected of the calls
    kernels: list[str] = field(default_factory=list)  # where they are not all of the test's
    dtype: str | None = None
    calls: list[str] = field(default_factory=list)  # those that failed as expected
    fatal_kernel: str = ""  # the one whose crashes kept the calls from being run


def call_hash(test: str, call: str, is_random: bool = False) -> str:
    """A call's name in a fingerprint. One whose arguments change with the seed begins with `r`."""
    digest = hashlib.sha256(f"{test} {call}".encode(errors="replace")).hexdigest()[:8]
    return f"r{digest[1:]}" if is_random else digest


def fingerprint(kernels: Sequence[str], call: str, kind: Kind, variant: Variant | None = None) -> str:
    """A crash has no variant in it, so that a call which is not run for fear of one can be given the same."""
    kernel = re.sub(r"\W", "_", kernels[0], flags=re.ASCII) if kernels else "test"
    way = [variant.slug] if variant and kind.status is Status.FAIL else []
    return "-".join([kernel, call, kind, *way])


def with_output(message: str, output: str) -> str:
    output = re.sub(r"\x1b\[[0-9;]*m", "", output)  # Paddle's passes colour their logs even in a file
    return f"{message}\n  the process wrote:\n{textwrap.indent(output, '    ')}" if output else message


def summary(problems: Sequence[Problem], device: str, dtype: str | None) -> str:
    """The message of a test that has these problems."""
    more = [f"... and {len(problems) - _SHOWN} more calls"] if len(problems) > _SHOWN else []
    return "\n\n".join([problem.describe(device, dtype) for problem in problems[:_SHOWN]] + more)
