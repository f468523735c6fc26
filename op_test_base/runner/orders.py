"""What the controller asks of a worker, and what it hears back. They cross as JSON, to other machines too."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from op_test_base.core.attempt import Attempt
from op_test_base.core.findings import Finding, Probe
from op_test_base.core.outcome import Ending
from op_test_base.core.result import Result
from op_test_base.core.subject import Subject
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Status
from op_test_base.formats.header import Environment
from op_test_base.runner.targets import Target
from op_test_base.supervisor.process import Death

IMPORT_SECONDS = 60.0  # a file's import may take longer than a short --timeout allows a test


@dataclass
class Selection:
    kernels: list[str] = field(default_factory=list)
    keyword: str = ""


@dataclass
class Order:
    """One of: open the device (`slot`), a probe, import a file (`target`) and list its tests, run a test."""

    slot: int | None = None
    probe: Probe | None = None
    target: Target | None = None
    selection: Selection | None = None
    test: str | None = None
    following: str | None = None  # the next test: what it shares with this one is not torn down
    attempt: Attempt | None = None
    # Both are `module:function`, and give the text of the answer.
    body: str | None = None  # runs as the test's method, and takes the test
    task: str | None = None  # runs instead of the test, and takes a Task
    argument: str = ""
    takes_card: bool = True  # as the device is opened


@dataclass
class Listed:
    """A test, as far as it is known before it runs."""

    id: str
    subject: Subject
    plain: bool = False
    declared: bool = False
    lacking: Ending | None = None  # the device does not register its kernels, so it need not be run

    def result(self, status: Status = Status.PASS, message: str = "") -> Result:
        subject = self.subject
        return Result(
            self.id,
            status,
            subject.dtype,
            list(subject.kernels),
            message,
            self.plain,
            callbacks=list(subject.callbacks),
        )

    def unsupported(self) -> Result | None:
        if not (ending := self.lacking):
            return None
        return replace(self.result(ending.status, ending.reason), missing=list(ending.missing))


@dataclass
class Reply:
    broken: str | None = None  # a SetupError: the run cannot go on
    no_card: str | None = None  # why the worker could not open it
    has_met_a_busy_card: bool = False  # a process that the test started could not
    death: Death | None = None
    environment: Environment | None = None
    cpu_kernels: dict[str, list[str]] = field(default_factory=dict)
    kernel_names: list[str] = field(default_factory=list)
    finding: Finding | None = None
    tests: list[Listed] = field(default_factory=list)
    judged: list[str] | None = None  # every kernel and callback that the file tests, where that is known
    sources: list[str] = field(default_factory=list)  # the files that were imported
    result: Result | None = None  # of a test, or of a file that cannot be imported
    answer: str = ""
    lost_variants: list[Variant] = field(default_factory=list)
    slowest: float = 0.0
    is_spent: bool = False  # the worker should be replaced
