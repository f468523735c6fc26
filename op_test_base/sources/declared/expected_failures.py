"""Whether a run that went wrong shows a listed defect of Paddle's, and nothing else."""

from __future__ import annotations

from op_test_base.core.call import Call, Observation
from op_test_base.core.variant import Variant
from op_test_base.engine import same_as_cpu
from op_test_base.engine.context import Context, ExpectedFailure
from op_test_base.oracle.judge import is_right
from op_test_base.sources.declared.defects import Defect
from op_test_base.sources.declared.plan import Plan

import paddle

_SPARE_HOLES = 8


def listed_defects(plan: Plan) -> ExpectedFailure:
    def reason(context: Context, call: Call, variant: Variant, ending: Exception | Observation) -> str | None:
        for defect in plan.defects_of(call, variant):
            if context.device.is_cpu or _shows(defect, context, call, variant, ending):
                return defect.explanation
        return None

    return reason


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
