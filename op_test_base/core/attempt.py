"""What the runner and a running test tell each other, so that a crash or a hang costs one call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from op_test_base.core.draw import Draw, Drawing
from op_test_base.core.findings import Finding
from op_test_base.core.problem import Origin, Problem, fingerprint, with_output
from op_test_base.core.settings import DEFAULT_TIMEOUT
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Trait, Word


class Access(Word):
    """How a test's process stands to the card."""

    SHARED = "shared"  # it has the card, and other processes may too, as far as is known
    EXCLUSIVE = "exclusive"  # it has the card, and no other process can
    LENT = "lent"  # it has not opened the card, so that a process which it starts can


@dataclass(frozen=True)
class CutOff:
    """Calls that are no longer run, since too many like them have ended the process."""

    kernel: str
    kind: Kind  # crash or timeout
    trait: Trait | None = None  # None: every call in the dtype
    dtype: str | None = None
    only_drawn: bool = False  # of the calls in the dtype, only those from a space

    def __str__(self) -> str:
        ending = "crashed" if self.kind is Kind.CRASH else "hung"
        cause = f"three times on `{self.trait}`" if self.trait else f"on every call so far in {self.dtype}"
        cause = f"again and again on drawn calls in {self.dtype}" if self.only_drawn else cause
        return f"{self.kernel} has {ending} {cause}"


@dataclass(frozen=True)
class Attempt:
    """How to run a test, after what the runner has seen of it and of the device."""

    findings: list[Finding] | None = None  # None: nobody has probed the device yet
    fatal: list[Problem] = field(default_factory=list)  # calls that have ended an earlier attempt
    cut_offs: list[CutOff] = field(default_factory=list)
    singly: bool = False  # a program for each call, and every run traced
    only: int | None = None  # the one call to run
    variant: Variant | None = None  # the one in which that call went wrong
    stops_early: bool = False  # at the first problem
    isolating: bool = False  # some kernels were sent to the CPU on purpose
    slowest: float = 0.0  # seconds that a run on this device has needed
    hung: list[str] = field(default_factory=list)  # kernels
    harmful: list[str] = field(default_factory=list)  # kernels that were seen to spoil memory
    ignores_defects: bool = False  # it is run to learn how it goes wrong
    drawing: Drawing | None = None
    access: Access = Access.SHARED
    timeout: float = DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Step:
    """What a test is about to do. If the process dies, the last one says in what."""

    kernels: list[str]  # those under test first
    dtype: str | None
    sample: str
    hash: str  # the call's, as in its fingerprint
    traits: list[str] = field(default_factory=list)
    variant: Variant | None = None  # None: the reference, on the CPU
    call: int | None = None  # None: the test cannot go on without this step
    callbacks: list[str] = field(default_factory=list)  # those that answer for all that happens in it
    shared: bool = False  # a program of several calls
    elements: int = 0
    seconds: float | None = None  # its deadline; None leaves the test's own
    origin: Origin | None = None
    draw: Draw | None = None

    def problem(self, kind: Kind, text: str, candidates: Sequence[str], output: str = "") -> Problem:
        """`output` is what the process wrote meanwhile."""
        return Problem(
            kind.status,
            self.sample,
            self.traits,
            str(self.variant or ""),
            fingerprint=fingerprint(self.kernels, self.hash, kind, self.variant),
            message=with_output(text, output),
            call=self.call,
            run=self.variant,
            elements=self.elements,
            origin=self.origin,
            dtype=self.dtype,
            kind=kind,
            draw=self.draw,
        ).accusing(candidates)


@dataclass(frozen=True)
class Note:
    """What a process leaves for the case that it dies."""

    step: Step | None = None
    problem: Problem | None = None  # one that it has found, and after which it may not live
