"""The outcomes that end a test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from op_test_base.backend import internals
from op_test_base.core.errors import did_you_mean
from op_test_base.core.findings import Probe
from op_test_base.core.outcome import Ending, Outcome
from op_test_base.core.problem import Problem, call_hash
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.engine.context import Context
from op_test_base.formats import device_file
from op_test_base.operators import facts


def skipped(reason: str) -> Outcome:
    return Outcome(ending=Ending(Status.SKIPPED, reason))


def faulty_test(context: Context, reason: str) -> Outcome:
    text = f"This test proves nothing: {reason}"
    problem = Problem.of_test(Kind.ERROR, context.subject.kernels, call_hash(context.name, ""), text)
    return Outcome(problems=(problem,), ending=Ending(Status.FAIL))


def unsupported(context: Context, names: Sequence[str], reason: str) -> Outcome:
    """The device lacks these kernels or callbacks. That is a failure where its file promises them."""
    subject, given = context.subject, context.device.kernels_from_paddle
    missing = tuple(name for name in names if subject.dtype not in given.get(name, ()))
    promised = [
        name
        for name in names
        if name in subject.kernels and device_file.current().promises(name, subject.dtype)
    ]
    if not promised:
        return Outcome(ending=Ending(Status.UNSUPPORTED, reason, missing))
    text = f"the device file promises {', '.join(promised)}, but {reason}"
    problem = Problem.of_test(Kind.MISSING, promised, call_hash(context.name, ""), text)
    return replace(
        Outcome.of_problem(replace(problem, blamed=promised)), ending=Ending(Status.FAIL, "", missing)
    )


def unavailable(context: Context, checks_names: bool = False) -> Outcome | None:
    """Why the kernels cannot be tested on this device, if they cannot."""
    device, subject = context.device, context.subject
    absent = [kernel for kernel in subject.kernels_to_see if not device.has(kernel, subject.dtype)]
    for kernel in absent if checks_names else ():
        if kernel not in (known := internals.registry.kernel_names()) and not device.has(kernel):
            hint = did_you_mean(kernel, {*known, *device.custom_operators()})
            return faulty_test(context, f"`{kernel}` is no kernel of Paddle's, and no custom operator{hint}")
    if absent:
        dtype = f" for {subject.dtype}" if subject.dtype else ""
        return unsupported(context, absent, f"{device.name} has no kernel {', '.join(absent)}{dtype}")
    if spoiled := context.executor.spoiled(Probe.COPIES):
        return skipped(spoiled.loss)
    if any(kernel in facts.CHOSEN_ONLY_WITH_VIEWS for kernel in subject.kernels) and (
        spoiled := context.executor.spoiled(Probe.VIEWS, Probe.CONTIGUOUS, dtypes=[subject.dtype or ""])
    ):
        return skipped(f"Paddle picks this kernel only while it makes views: {spoiled.cause}")
    return None
