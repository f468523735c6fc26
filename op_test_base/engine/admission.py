"""Whether a call is run at all: the device file may limit it, and its like may have crashed too often."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from op_test_base.core.operation import Operation
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import Problem
from op_test_base.core.vocabulary import Status
from op_test_base.engine.context import Context
from op_test_base.engine.limits import limit_on


def refusal(
    context: Context,
    traits: Collection[str],
    call: str,
    helpers: Callable[[], Sequence[str]] = tuple,
    operations: Callable[[], Sequence[Operation]] = tuple,
    is_drawn: bool = False,
) -> Outcome | None:
    """The outcome of a call with these traits and this hash, if it is not to be run."""
    kernels, dtype = context.subject.all_kernels, context.subject.dtype
    if limit := limit_on(traits, kernels, dtype, helpers, operations):
        return Outcome(Status.LIMITED, str(limit))
    for cut in context.attempt.cut_offs:
        is_alike = cut.trait in traits if cut.trait else cut.dtype == dtype and is_drawn >= cut.only_drawn
        if cut.kernel in kernels and is_alike:
            feared = Problem.of_test(cut.kind, kernels, call, "").accusing([cut.kernel])
            return Outcome(Status.SKIPPED, str(cut), feared=feared)
    return None
