"""Whether a run that went wrong shows a listed defect of Paddle's, and nothing else."""

from __future__ import annotations

from op_test_base.core.call import Call, Observation
from op_test_base.core.variant import Variant
from op_test_base.engine import same_as_cpu
from op_test_base.engine.examiner import Excuse
from op_test_base.engine.session import Session
from op_test_base.sources.declared.defects import Defect
from op_test_base.sources.declared.fatal_samples import FatalSamples
from op_test_base.sources.declared.plan import Plan

import paddle

_SPARE_HOLES = 8


def excuse(plan: Plan, session: Session, fatal: FatalSamples | None = None) -> Excuse:
    def reason(call: Call, variant: Variant, ending: Exception | Observation) -> str | None:
        for defect in plan.defects_of(call, variant):
            if (
                defect.crashes
                and not session.device.is_cpu
                and (not fatal or fatal.kills_the_cpu(call, variant))
            ):
                return None
            if session.device.is_cpu or _shows(defect, session, call, variant, ending):
                return defect.excuse
        return None

    return reason


def _shows(
    defect: Defect, session: Session, call: Call, variant: Variant, ending: Exception | Observation
) -> bool:
    if defect.unwritten and paddle.__version__ in defect.paddle and isinstance(ending, Observation):
        # Again, with guard bands enough for the results whatever else takes memory of their size.
        for seen in session.executor.run([(call.case, variant)], call.result_sizes() * _SPARE_HOLES).seen:
            ending = same_as_cpu.with_unwritten_filled(call, seen)
            if not same_as_cpu.is_right(call, seen) and same_as_cpu.is_right(call, ending):
                return True
    is_of_halves = bool(defect.dtypes) and "float32" not in defect.dtypes
    return same_as_cpu.is_same_as_cpu(call, variant, ending, session.kernels, is_of_halves)
