"""What the probes found out about the parts of a plugin that every test rests on."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from op_test_base.core.problem import Problem
from op_test_base.core.vocabulary import Word


class Probe(Word):
    """In the order in which they run: each may rest on those before it."""

    COPIES = "copies"
    DEVICE_COPIES = "device_copies"
    STREAMS = "streams"
    KERNEL_WAITS = "kernel_waits"
    PROGRAMS = "programs"
    TRANSFERS = "transfers"
    VIEWS = "views"
    CONTIGUOUS = "contiguous"
    STRIDED_COPY = "strided_copy"
    GUARD_BANDS = "guard_bands"
    COLLECTIVES = "collectives"

    @property
    def title(self) -> str:  # type: ignore[override]
        return _WORDS[self][0]

    def can_run_after(self, findings: Sequence[Finding]) -> bool:
        unsound = {finding.probe for finding in findings if not (finding.is_sound or finding.dtypes)}
        needs = {
            Probe.TRANSFERS: [Probe.PROGRAMS],
            Probe.CONTIGUOUS: [Probe.VIEWS],
            Probe.STRIDED_COPY: [Probe.VIEWS, Probe.CONTIGUOUS],
        }
        wrong = {finding.probe for finding in findings if finding.problem}
        is_blind = Probe.COPIES in unsound or wrong & {Probe.DEVICE_COPIES, *WAITS}
        return not (is_blind or unsound.intersection(needs.get(self, [])))

    @property
    def cost(self) -> str:
        """What cannot be checked without it."""
        return _WORDS[self][1]


WAITS = (Probe.STREAMS, Probe.KERNEL_WAITS)
_WORDS = {
    Probe.COPIES: ("Copies to and from the host", "no kernel can be judged"),
    Probe.DEVICE_COPIES: ("Copies within a card", "a call that fails is not held against its kernel"),
    Probe.STREAMS: ("Streams and events", "only a plain eager call is held against its kernel"),
    Probe.KERNEL_WAITS: ("Waiting for a kernel", "only a plain eager call is held against its kernel"),
    Probe.PROGRAMS: ("Static programs", "no call runs in a static program"),
    Probe.TRANSFERS: ("Fetching from a program", "a run that needs it is not held against its kernel"),
    Probe.VIEWS: ("Views", "no call runs on views"),
    Probe.CONTIGUOUS: ("contiguous", "no call runs on strided views"),
    Probe.STRIDED_COPY: ("strided_copy", "no call updates a strided view"),
    Probe.GUARD_BANDS: ("Guard bands", "unwritten elements and writes past a result may go unseen"),
    Probe.COLLECTIVES: ("Collectives", "tests that only use them are not run"),
}


@dataclass
class Finding:
    probe: Probe
    absent: str = ""  # why it is not there, or not in full
    problem: Problem | None = None  # it is there, and wrong
    dtypes: list[str] = field(default_factory=list)  # those that it concerns; none means all
    kernel: str = ""  # the one that it had to launch

    @property
    def is_sound(self) -> bool:
        return not (self.absent or self.problem)

    def spoils(self, probe: Probe, dtypes: Collection[str] = ()) -> bool:
        is_concerned = not self.dtypes or any(dtype in self.dtypes for dtype in dtypes)
        return self.probe is probe and not self.is_sound and is_concerned

    @property
    def spares_plain_calls(self) -> bool:
        """Further waits make up for a wrong one. Nothing does for a wrong copy of a call's inputs."""
        named = self.problem.named if self.problem else []
        return self.probe in WAITS and not any(name.endswith("h2d") for name in named)

    @property
    def cause(self) -> str:
        if not self.problem:
            return self.absent
        return f"{' or '.join(self.problem.blamed or self.problem.suspects)} is wrong"

    @property
    def loss(self) -> str:
        if self.probe is Probe.KERNEL_WAITS and not self.problem:
            return f"{self.cause}, so a wait that misses a kernel may get that kernel blamed"
        dtypes = f" in {', '.join(self.dtypes)}" if self.dtypes else ""
        return f"{self.cause}{dtypes}, so {self.probe.cost}"


def wrong_helpers(findings: Iterable[Finding]) -> dict[str, Finding]:
    """The kernels and callbacks that a probe has shown to be wrong."""
    return {name: each for each in findings if each.problem for name in each.problem.blamed}
