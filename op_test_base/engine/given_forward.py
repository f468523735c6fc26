"""Give a gradient kernel a right forward result, where the device's forward kernel does not."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from op_test_base import dtypes
from op_test_base.backend import cpu
from op_test_base.backend.modes import dygraph, static
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.backend.trace import Trace
from op_test_base.core import problem
from op_test_base.core.call import Call, Depth, ForwardResults
from op_test_base.core.vocabulary import Mode
from op_test_base.engine.on_cpu import in_float32, require_runnable_on_cpu
from op_test_base.operators import facts


def modes_for(call: Call, wrong_in: Mode | None) -> list[Mode]:
    """`wrong_in` is None for a forward kernel that gives no results, which only a program can do without."""
    mode = wrong_in or Mode.STATIC
    is_possible = call.case.wrt and mode in call.modes and mode is not Mode.LEGACY
    return [mode] if is_possible and not (call.case.operator or call.case.passes) else []


def call_hash(usual: str) -> str:
    """Not the usual call's: a crash has no variant in its fingerprint, and the forward one may be known."""
    return problem.call_hash(usual, "given forward", usual.startswith("r"))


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
        with contextlib.suppress(Exception), Trace(is_on=False), stride_kernels(False):
            require_runnable_on_cpu(forward)
            if mode is Mode.STATIC:
                saved = static.saved_for_backward(in_float32(case), cpu())
            else:
                with dygraph_on(cpu()):
                    saved = dygraph.saved_for_backward(in_float32(case), cpu())
    return replace(
        call,
        case=replace(case, forward=ForwardResults(outputs, saved)),
        outputs=[None] * len(call.outputs),
        find_gradients=lambda: call.gradients,
        depth=Depth.GUARDED,
        warm_up=None,
        verify=None,
    )
