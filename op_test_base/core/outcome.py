"""What judging gives back. Every exception to a plain pass or failure is a value here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from op_test_base.core.problem import Problem
from op_test_base.core.subject import Subject
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode, Status

if TYPE_CHECKING:
    from op_test_base.core.call import Observation

Error = tuple[float, float]  # of a tensor, and what it is allowed, in tolerance units


@dataclass(frozen=True)
class Dispatch:
    """Where the kernels of one run went."""

    mode: Mode
    launched: tuple[str, ...]  # the plugin's
    confirmed: frozenset[str] | None  # those under test that ran on the device; None if nothing was compared
    fallbacks: tuple[str, ...] = ()  # helpers that ran on the CPU


@dataclass(frozen=True)
class LostCheck:
    """A check that this device or Paddle does not allow."""

    reason: str
    variant: Variant | None = None


@dataclass(frozen=True)
class Ending:
    """The test ends here: as unsupported, as skipped, or failed by its problems."""

    status: Status
    reason: str = ""
    missing: tuple[str, ...] = ()  # kernels or callbacks that the plugin would have to bring


@dataclass(frozen=True)
class Outcome:
    """Of one call, or of one of its runs. One without a status counts no call, and only adds its facts."""

    status: Status | None = None
    reason: str = ""  # for a status other than a pass or a failure
    problems: tuple[Problem, ...] = ()
    call: str = ""  # its description
    compared: int = 0  # elements
    errors: tuple[Error, ...] = ()
    tells_gross_errors: bool = False
    observation: Observation | None = None  # of a legacy operator, whose test may want the arrays
    subject: Subject | None = None  # as the dispatch trace has shown it
    dispatches: tuple[Dispatch, ...] = ()
    lost: tuple[LostCheck, ...] = ()
    relaxed: tuple[str, ...] = ()  # every loosened tolerance, with its reason
    readings: tuple[str, ...] = ()  # what the device does where Paddle's CPU and GPU differ
    missing_kernel: str = ""  # for want of which the run was left out
    feared: Problem | None = None  # the crash for fear of which the call was not run
    breaks_device: bool = False
    ending: Ending | None = None

    @classmethod
    def of_problem(cls, problem: Problem, error: Error | None = None) -> Outcome:
        return cls(problem.status, problems=(problem,), errors=(error,) if error else ())

    @classmethod
    def of_loss(cls, reason: str, variant: Variant | None = None) -> Outcome:
        return cls(lost=(LostCheck(reason, variant),))


def nearest_to_its_limit(errors: Iterable[Error]) -> Error | None:
    return max(errors, key=lambda error: error[0] / (error[1] or 1), default=None)
