"""Give a gradient kernel a right forward result, where the device's forward kernel does not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from op_test_base import dtypes
from op_test_base.backend.modes import dygraph, static
from op_test_base.core.call import Call, Depth, ForwardResults, Observation
from op_test_base.core.problem import Problem
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Kind, Mode
from op_test_base.engine.on_cpu import saved_on_cpu
from op_test_base.operators import facts
from op_test_base.oracle.judge import Failure


def mode_for(call: Call, wrong_in: Mode | None) -> Mode | None:
    """`wrong_in` is None for a forward kernel that gives no results, which only a program can do without."""
    mode = wrong_in or Mode.STATIC
    is_possible = call.case.wrt and mode in call.modes and mode is not Mode.LEGACY
    return mode if is_possible and not (call.case.operator or call.case.passes) else None


def mode_after(
    problem: Problem, failure: Failure, seen: Observation | None, call: Call, subject: Subject
) -> Mode | None:
    """The one in which to judge the gradient kernel alone, if a wrong forward kernel may hide its faults."""
    if not (failure.is_forward or set(problem.named) & set(subject.forward) - set(subject.kernels)):
        return None
    is_harmless = seen and not (seen.damaged or seen.aliases)
    has_results = is_harmless and failure.kind not in (Kind.SHAPE, Kind.DTYPE, Kind.MISSING)
    return mode_for(call, problem.run.mode if has_results and problem.run else None)


def with_right_forward(call: Call, mode: Mode, forward: Sequence[str]) -> Call:
    """The outputs are the reference's. What else the backward pass reads is the CPU's, if it has the like."""
    case = replace(call.case, keeps_layout=False)
    outputs = [
        dtypes.narrow(each.values, each.dtype) if each and each.values is not None else None
        for each in call.outputs
    ]
    saved = None
    # Some of the CPU's kernels take minutes at real sizes, and the small calls show the same faults.
    if not (facts.FREE_OUTPUTS.keys() & forward or (call.sample and call.sample.is_real_size)):
        # The CPU may lack the kernel. The device's own results then stay, and its kernel stays a suspect.
        save = static.saved_for_backward if mode is Mode.STATIC else dygraph.saved_for_backward
        saved = saved_on_cpu(save, case, forward)
    return call.with_case(
        replace(case, forward=ForwardResults(outputs, saved)),
        outputs=[None] * len(call.outputs),
        depth=Depth.GUARDED,
        warm_up=None,
        verify=None,
    )
