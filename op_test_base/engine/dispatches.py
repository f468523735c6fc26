"""Read from the dispatch trace where a run's kernels went. One under test may never run on the CPU."""

from __future__ import annotations

from dataclasses import replace

from op_test_base.core.launches import ATTRIBUTE, CUSTOM
from op_test_base.core.outcome import Dispatch, Outcome
from op_test_base.core.vocabulary import Mode
from op_test_base.engine import endings
from op_test_base.engine.context import Context
from op_test_base.engine.executor import Execution


def dispatched(context: Context, mode: Mode, run: Execution, compares: bool = True) -> Outcome:
    if context.attempt.isolating:  # some kernels are on the CPU on purpose
        return Outcome()
    operators, subject = run.trace.operators, context.subject
    if own := [launch for launch in run.launches if launch.op in operators]:
        kernels = tuple(dict.fromkeys(launch.kernel for launch in own))
        context = context.about(replace(subject, kernels=kernels, dtype=own[-1].dtype, is_guess=False))
        return replace(
            endings.unavailable(context) or _places(context, mode, run, compares), subject=context.subject
        )
    if operators and not run.error:
        reason = f"Paddle runs {', '.join(sorted(operators))} without a kernel of the device"
        return endings.unsupported(context, subject.kernels, reason)
    return _places(context, mode, run, compares)


def _places(context: Context, mode: Mode, run: Execution, compares: bool) -> Outcome:
    device, subject, kernels = context.device, context.subject, context.subject.kernels_to_see
    launches, confirmed, fallbacks, outcome = list(dict.fromkeys(run.launches)), set(), [], Outcome()
    for launch in launches:
        on_device = launch.is_on(device.backend) or device.is_cpu
        if launch.op == ATTRIBUTE and not device.is_cpu:
            continue
        if launch.kernel in kernels and (subject.dtype in (None, launch.dtype) or launch.op == CUSTOM):
            if not on_device:
                reason = f"Paddle ran {launch.kernel} for {launch.dtype} on the CPU in {mode} mode"
                outcome = endings.unsupported(context, subject.kernels, reason)
                break
            if not (launch.view and device.is_hidden_by_view(launch.kernel)):
                confirmed.add(launch.kernel)
        elif not (on_device or launch.view or launch.is_plumbing or device.has(launch.kernel, launch.dtype)):
            fallbacks.append(launch.kernel)
    launched = tuple(device.own_kernels(launches, kernels))
    dispatch = Dispatch(mode, launched, frozenset(confirmed) if compares else None, tuple(fallbacks))
    return replace(outcome, dispatches=(dispatch,))
