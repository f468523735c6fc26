"""Run Cases in the variants of one mode: eagerly one at a time, or together in one program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from op_test_base.backend import Device
from op_test_base.backend.modes import dygraph, inference, operator, static
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Case, Observation
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode


def run(
    jobs: Sequence[tuple[Case, Variant]],
    device: Device,
    trace: Trace,
    *,
    result_sizes: Sequence[int] = (),
    views: bool = False,
) -> list[Observation]:
    cases = [narrowed(case, variant) for case, variant in jobs]
    first, dynamic = jobs[0][1], [variant.dynamic for _, variant in jobs]
    if (
        first.mode is not Mode.LEGACY and cases[0].operator
    ):  # only the operator needs upstream gradients of zero
        cases = [replace(case, cotangents=[_unless_zero(up) for up in case.cotangents]) for case in cases]
    if cases[0].passes:
        return [inference.run(case, device, trace, first.mode) for case in cases]
    if first.mode is Mode.DYGRAPH:
        with dygraph_on(device):
            seen = dygraph.run(
                cases[0],
                device,
                trace,
                first.layout,
                result_sizes=result_sizes,
                views=views,
                watch_memory=not first.repeated,
            )
        return [seen]
    is_legacy = first.mode is Mode.LEGACY
    if is_legacy and cases[0].operator:
        return operator.run(cases[0], device, trace, [variant for _, variant in jobs])
    return static.run(cases, device, trace, dynamic=dynamic, legacy=is_legacy, result_sizes=result_sizes)


def narrowed(case: Case, variant: Variant) -> Case:
    """The case with only the gradient that the variant asks for."""
    return case if variant.alone is None else replace(case, wrt=(list(case.names).index(variant.alone),))


def _unless_zero(array: np.ndarray | None) -> np.ndarray | None:
    return array if array is not None and array.any() else None
