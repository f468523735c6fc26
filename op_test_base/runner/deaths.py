"""From the death of a worker to a Problem."""

from __future__ import annotations

from op_test_base.core.attempt import Step
from op_test_base.core.launches import launches_in, own_kernels
from op_test_base.core.problem import Problem
from op_test_base.core.vocabulary import Mode
from op_test_base.operators import facts
from op_test_base.runner.history import DeviceHistory
from op_test_base.supervisor.process import Death


def problem_of(step: Step, death: Death, history: DeviceHistory) -> Problem:
    where = " while Paddle's CPU computed the reference" if step.sample else " in this test"
    text = f"the process {death.how}{'' if step.variant else where}"
    return step.problem(death.kind, text, candidates(step, death, history), death.output)


def candidates(step: Step, death: Death, history: DeviceHistory) -> list[str]:
    """The kernels that a dead process had launched in its last step, the last one first."""
    if step.variant is None:
        return []
    if step.callbacks:
        return step.callbacks
    offered, launches = history.environment.kernels, launches_in(death.trace, Mode)
    if not launches:  # the run was not traced, or died before its first kernel
        return [name for name in step.kernels if name in offered]
    # A legacy executor does not say when it fetches an operand for a kernel that falls back to the CPU.
    has_transfer = step.variant.mode is Mode.LEGACY and any(each.backend == "CPU" for each in launches)
    transfers = [facts.TO_HOST] * (has_transfer and history.backend != "CPU" and facts.TO_HOST in offered)
    return list(
        dict.fromkeys(own_kernels(launches, history.backend, offered, step.kernels)[::-1] + transfers)
    )
