"""Whether a run that went wrong shows a defect of Paddle's or of the sample, and nothing else."""

from __future__ import annotations

from op_test_base.backend import cpu
from op_test_base.core.call import Call, Observation
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind
from op_test_base.engine import same_as_cpu
from op_test_base.engine.context import Context, ExpectedFailure, Unlucky
from op_test_base.engine.on_cpu import passes_on_cpu
from op_test_base.oracle.judge import Failure, is_right, judge
from op_test_base.sampling.choosers import Replay
from op_test_base.sampling.rescaling import is_rescaled
from op_test_base.sources.declared.defects import Defect
from op_test_base.sources.declared.plan import Plan

import paddle

_SPARE_HOLES = 8
_OTHER_ELEMENTS = 1 << 32  # added to a seed
_AS_ON_THE_CPU = "Paddle's CPU differs from the reference in the same way, so one of those two is wrong"
_OUTSIDE_THE_DOMAIN = "Paddle's CPU too differs from the reference, so the values may not suit the operator"


def listed_defects(plan: Plan) -> ExpectedFailure:
    def reason(context: Context, call: Call, variant: Variant, ending: Exception | Observation) -> str | None:
        for defect in plan.defects_of(call, variant):
            if context.device.is_cpu or _shows(defect, context, call, variant, ending):
                return defect.explanation
        return None

    return reason


def of_unchecked_calls(plan: Plan) -> ExpectedFailure:
    """For calls that are drawn afresh. Nobody has made sure that their reference holds."""
    listed = listed_defects(plan)

    def reason(context: Context, call: Call, variant: Variant, ending: Exception | Observation) -> str | None:
        if defect := listed(context, call, variant, ending):
            return defect
        kernels, seen = context.subject.all_kernels, ending if isinstance(ending, Observation) else None
        if is_rescaled(call.draw) and context.runs_on_cpu and all(map(cpu().has, kernels)):
            return None if passes_on_cpu(call, variant, kernels, seen) else _OUTSIDE_THE_DOMAIN
        return _AS_ON_THE_CPU if _is_as_on_the_cpu(context, call, variant, ending) else None

    return reason


def _is_as_on_the_cpu(
    context: Context, call: Call, variant: Variant, ending: Exception | Observation
) -> bool:
    """The CPU does the same, or its rounding too is past the tolerance, perhaps in other elements."""
    kernels = context.subject.all_kernels
    if not context.runs_on_cpu:
        return False
    if same_as_cpu.is_same_as_cpu(call, variant, ending, kernels, True):
        return True
    runs = same_as_cpu.runs_on_cpu(call, variant, kernels, True) if _is_inexact(call, ending) else ()
    return any(run.seen and _is_inexact(call, run.seen[0]) for run, types in runs if not types)


def _is_inexact(call: Call, ending: Exception | Observation) -> bool:
    try:
        if isinstance(ending, Observation):
            judge(call, ending)
    except Failure as failure:
        return failure.kind is Kind.INEXACT
    return False


def unlucky_elements(plan: Plan) -> Unlucky:
    """Among so many drawn calls, a few get elements that cancel. With others, the device must be right."""

    def is_unlucky(context: Context, call: Call, variant: Variant, seen: Observation) -> bool:
        if not (call.draw and plan.drawn.space and _is_as_on_the_cpu(context, call, variant, seen)):
            return False
        sample = plan.drawn.space.sample(Replay(call.draw.choices), call.draw.seed + _OTHER_ELEMENTS)
        if not (again := plan.drawn_call(sample)):
            return False
        run = context.executor.run([(again.case, Variant(variant.mode))])
        return not run.error and is_right(again, run.seen[0])

    return is_unlucky


def _shows(
    defect: Defect, context: Context, call: Call, variant: Variant, ending: Exception | Observation
) -> bool:
    if defect.unwritten and paddle.__version__ in defect.paddle and isinstance(ending, Observation):
        # Again, with guard bands enough for the results whatever else takes memory of their size.
        for seen in context.executor.run([(call.case, variant)], call.result_sizes() * _SPARE_HOLES).seen:
            ending = same_as_cpu.with_unwritten_filled(call, seen)
            if not is_right(call, seen) and is_right(call, ending):
                return True
    is_of_halves = bool(defect.dtypes) and "float32" not in defect.dtypes
    return same_as_cpu.is_same_as_cpu(call, variant, ending, context.subject.all_kernels, is_of_halves)
