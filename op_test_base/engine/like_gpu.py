"""Hold a run against Paddle's GPU kernels, which are a second reading of its specification."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from op_test_base.core.call import Call, Observation
from op_test_base.core.condition import Condition
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import TOO_LOOSE
from op_test_base.core.vocabulary import Status
from op_test_base.operators import facts, gpu_kernels
from op_test_base.oracle.judge import Failure, compared, is_right, under_test


def follows_gpu(call: Call, seen: Observation, failure: Failure) -> Outcome | None:
    """The outcome of a run that differs from the reference, if all of it is what the GPU gives."""
    other = call.on_gpu.find_call() if call.on_gpu and failure.kind.is_of_values else None
    if not (call.on_gpu and other and is_right(other, seen)):
        return None
    readings = (call.on_gpu.reading.sentence(follows_gpu=True),) if call.on_gpu.reading else ()
    if any(result.is_too_loose() for result in under_test(other)):
        return Outcome(Status.TOO_LOOSE, TOO_LOOSE, readings=readings)
    return Outcome(Status.PASS, compared=compared(other, seen), readings=readings)


def departures(call: Call, seen: Observation) -> tuple[str, ...]:
    """What a right run shows, if the GPU gives something else. Only named samples pay for finding out."""
    if (
        not (call.on_gpu and call.on_gpu.reading and call.sample)
        or call.sample.draw
        or call.sample.is_real_size
    ):
        return ()
    other = call.on_gpu.find_call()
    if other is None or is_right(other, seen):
        return ()
    return (call.on_gpu.reading.sentence(follows_gpu=False),)


def refusal(call: Call, kernels: Sequence[str]) -> Outcome | None:
    """The outcome of a call that has raised, if the GPU cannot make it either."""
    if known := _fitting(gpu_kernels.REFUSALS, call, kernels):
        reason = f"the device refuses {known.what}, which Paddle's GPU kernel cannot take either"
        return Outcome(Status.UNSUPPORTED, reason)
    return None


def with_known_defect(failure: Failure, call: Call, kernels: Sequence[str]) -> Failure:
    if failure.kind.is_of_values and (known := _fitting(gpu_kernels.DEFECTS, call, kernels)):
        hint = f"  Paddle's GPU kernel has a defect in such calls: {known.what} ({known.source})"
        return replace(failure, text=f"{failure.text}\n{hint}")
    return failure


def _fitting(
    table: Iterable[gpu_kernels.Calls], call: Call, kernels: Sequence[str]
) -> gpu_kernels.Calls | None:
    table = [each for each in table if any(facts.operator_of(name) in each.operators for name in kernels)]
    for operation in call.find_operations() if table else ():
        for known in table:
            if facts.operator_of(operation.name) in known.operators and any(
                each.fits_traits(call.traits) and each.fits_arguments(operation.arguments)
                for each in map(Condition, known.when)
            ):
                return known
    return None
