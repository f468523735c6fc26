"""After a run has gone wrong: whether that is a kernel's fault at all, and whose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from op_test_base.backend import Device, errors
from op_test_base.backend.modes.guards import waiting_after_each_kernel
from op_test_base.core.attempt import Step
from op_test_base.core.call import Call, NumberedCall, Observation
from op_test_base.core.findings import Finding
from op_test_base.core.launches import ATTRIBUTE
from op_test_base.core.outcome import LostCheck, Outcome
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Layout, Mode, Status
from op_test_base.engine import endings, like_gpu, on_cpu, suspects
from op_test_base.engine.context import Context
from op_test_base.engine.executor import Execution
from op_test_base.engine.variants import PlannedRun
from op_test_base.operators import facts
from op_test_base.oracle.judge import Failure, is_right
from op_test_base.probes.carriers import wrong_carriers

_UNLUCKY = "Paddle's CPU is wrong too on the elements that were drawn; with other elements the call is right"


def left_out(finding: Finding, variant: Variant | None) -> Outcome:
    """Of a run that needs a helper which is missing or wrong."""
    return Outcome(Status.UNSUPPORTED, finding.cause, lost=(LostCheck(finding.loss, variant),))


def absence(error: Exception, variant: Variant) -> Outcome | None:
    """The outcome, if the error only says that Paddle or the device lacks something."""
    if last := errors.undifferentiable(error):
        return endings.skipped(f"this Paddle cannot differentiate {last}, on any device")
    if errors.needs_stride_kernels(error):
        reason = errors.NO_VIEW_WITH_GAPS
        return Outcome(Status.UNSUPPORTED, reason, lost=(LostCheck(reason, variant),))
    if kernel := errors.missing_kernel(error):
        dtype = f" for {named}" if (named := errors.missing_dtype(error)) else " for its dtypes"
        reason = f"the call needs a kernel {kernel}{dtype} that neither the device nor the CPU has"
        lost = LostCheck(f"{variant} was left out: {reason}", variant)
        return Outcome(Status.UNSUPPORTED, reason, lost=(lost,), missing_kernel=kernel)
    return None


def attribute(
    context: Context,
    step: Step,
    failure: Failure,
    launched: Sequence[str],
    output: str,
    narrow: Callable[[], Sequence[str]] | None = None,
    is_plain: bool = False,
) -> Outcome:
    """Hold a failure against the launched kernels, unless a probe has reported what may have caused it.

    A run that `is_plain` is eager, launches only the test's kernels, and is read after every kind of wait.
    """
    if helper := context.executor.wrong_helper(launched):
        return left_out(helper, step.variant)
    if (runtime := context.executor.wrong_runtime()) and not (is_plain and runtime.spares_plain_calls):
        return Outcome(Status.SKIPPED, runtime.loss)
    kernels, tested = narrow() if narrow else launched, context.subject.kernels
    is_raised = failure.kind is Kind.RAISED
    likeliest_first = kernels[::-1] if is_raised else sorted(kernels, key=lambda name: name not in tested)
    return context.failed(step, failure, likeliest_first, output)


def triage(
    context: Context,
    numbered: NumberedCall,
    planned: PlannedRun,
    run: Execution,
    failure: Failure,
    seen: Observation | None,
    earlier: Observation | None,
) -> Outcome:
    """Of a Call, which can be made again. `earlier` is what a run of it gave that passed."""
    call, variant, subject, error = planned.call, planned.variant, context.subject, run.error
    if planned.is_warm_up and (
        not context.asks_cpu or on_cpu.run_on_cpu(call.case, variant, subject.all_kernels).error
    ):
        return Outcome()  # the other values may not suit the call
    if error and (outcome := absence(error, variant)):
        return outcome
    if seen and call.on_gpu and not context.device.is_cpu:
        with context.on_cpu(numbered):
            if outcome := like_gpu.follows_gpu(call, seen, failure):
                return outcome
    if context.expected_failure and (result := error or seen):
        with context.on_cpu(numbered):
            if reason := context.expected_failure(context, call, variant, result):
                return Outcome(Status.EXCUSED, reason)
    if context.is_unlucky and seen and failure.kind.is_of_values and not context.attempt.isolating:
        with context.on_device(numbered, variant):
            if context.is_unlucky(context, call, variant, seen):
                return Outcome(Status.REFUSED, _UNLUCKY)
    if error and errors.is_unimplemented(error):
        text = f"is registered, but only throws Unimplemented for this call: {failure.text}"
        failure = replace(failure, text=text)
    step, output = context.step(numbered, variant), run.trace.output()
    launched = context.device.own_kernels(run.launches, subject.kernels)
    with context.on_device(numbered, variant):
        if error and context.executor.health.still_works() is False:
            outcome = context.failed(step, failure, launched[::-1] or subject.all_kernels, output)
            context.watchdog.abandon(outcome.problems[0])
            return replace(outcome, breaks_device=True)
        if seen and (reason := _race_with_a_fallback(context, planned, run)):
            return Outcome.of_loss(reason, variant)
    with context.on_cpu(numbered):
        if error and (outcome := like_gpu.refusal(call, launched or subject.all_kernels)):
            return outcome
        failure = like_gpu.with_known_defect(failure, call, launched)
        if reason := _fault_of_the_variant(context, numbered.call, variant, run, failure, earlier):
            return Outcome.of_loss(reason, variant)
        if error and context.asks_cpu and on_cpu.raises_on_cpu(call, variant, subject.all_kernels):
            failure = replace(failure, kind=Kind.ERROR, text=f"on Paddle's CPU too, the call {failure.text}")

    def narrow() -> list[str]:
        with context.on_device(numbered, variant):
            return _without_replaced(context, planned, seen, _suspects(context, planned, run, failure))

    is_plain = variant == Variant(Mode.DYGRAPH) and all(
        each.kernel in subject.all_kernels for each in run.launches
    )
    outcome = attribute(context, step, failure, launched, output, narrow, is_plain)
    if call.case.passes:  # the rewrite may be what is wrong
        return replace(outcome, problems=tuple(each.suspecting(each.named) for each in outcome.problems))
    return outcome


def _fallbacks(device: Device, run: Execution) -> list[str]:
    """The helpers that Paddle ran on the CPU, since the device lacks them."""
    on_cpu = (each for each in run.launches if not (each.is_on(device.backend) or each.op == ATTRIBUTE))
    lacking = (each for each in on_cpu if not (each.is_plumbing or device.has(each.kernel, each.dtype)))
    return sorted({each.kernel for each in lacking})


def _race_with_a_fallback(context: Context, planned: PlannedRun, run: Execution) -> str | None:
    """Around a kernel that falls back to the CPU, a program copies on other streams, and frees too early."""
    call, variant = planned.call, planned.variant
    if variant.mode is Mode.DYGRAPH or not (names := _fallbacks(context.device, run)):
        return None
    with waiting_after_each_kernel():
        again = context.executor.run([(call.case, variant)], call.result_sizes())
    if again.error or not is_right(call, again.seen[0], variant.mode in call.unconfirmed):
        return None
    return (
        f"{variant} was left out: the device has no {', '.join(names)}, and Paddle's fallback does not wait"
    )


def _fault_of_the_variant(
    context: Context, call: Call, variant: Variant, run: Execution, failure: Failure, like: Observation | None
) -> str | None:
    """Why a failure says nothing of the device, where the test's author did not ask for the variant."""
    kernels = context.subject.all_kernels

    def passes_on_cpu(how: Variant) -> bool:
        return context.asks_cpu and on_cpu.passes_on_cpu(call, how, kernels, like)

    may_run = context.asks_cpu and run.launches
    if variant.dynamic and run.error and (not may_run or on_cpu.raises_on_cpu(call, variant, kernels)):
        return f"{variant} was left out: Paddle cannot build the operator with a -1 in its shape"
    if variant.mode in call.unconfirmed:
        # The CPU runs half precision in float32, so it would not show that Paddle promoted the operands.
        is_promoted = failure.kind is Kind.DTYPE and any(
            each.kernel == facts.PROMOTES for each in run.launches
        )
        if is_promoted or not passes_on_cpu(variant):
            return f"python_api was left out in {variant}: on the CPU too it differs from op_type"
    elif (
        call.case.operator
        and (variant.repeated or variant.layout is not Layout.DENSE)
        and (context.device.is_cpu or (passes_on_cpu(Variant(variant.mode)) and not passes_on_cpu(variant)))
    ):
        return f"{variant} was left out: on the CPU too it differs from the plain run"
    return None


def _suspects(context: Context, planned: PlannedRun, run: Execution, failure: Failure) -> list[str]:
    call, variant, subject, device = planned.call, planned.variant, context.subject, context.device
    tests_a_carrier = any(kernel in facts.CARRIERS for kernel in subject.all_kernels)
    if tests_a_carrier or not (kernels := wrong_carriers(call, variant, device)):
        traced = run if run.launches else context.executor.run([(call.case, variant)])
        kernels = suspects.candidates(call, variant, traced, failure, context.executor, subject.kernels)
    return kernels or list(filter(device.has, errors.misregistered(run.error) if run.error else ()))


def _without_replaced(
    context: Context, planned: PlannedRun, seen: Observation | None, kernels: list[str]
) -> list[str]:
    """In dygraph the forward kernel still runs when its results are given, but nothing reads its own."""
    subject = context.subject
    is_harmless = seen and seen.is_forward_replaced and not (seen.damaged or seen.aliases)
    if is_harmless and planned.variant.mode is Mode.DYGRAPH and set(kernels) & set(subject.kernels):
        return [name for name in kernels if name not in subject.forward or name in subject.kernels]
    return kernels
