"""Whether a call is run at all: the device file may limit it, and its like may have crashed too often."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import Problem
from op_test_base.core.vocabulary import Status
from op_test_base.engine.context import Context
from op_test_base.formats import device_file
from op_test_base.formats.device_file import Limit


def refusal(
    context: Context, traits: Collection[str], call: str, helpers: Callable[[], Sequence[str]] = tuple
) -> Outcome | None:
    """The outcome of a call with these traits and this hash, if it is not to be run."""
    kernels, dtype = context.subject.all_kernels, context.subject.dtype
    if limit := limit_on(traits, kernels, dtype, helpers):
        return Outcome(Status.LIMITED, str(limit))
    for cut in context.attempt.cut_offs:
        if cut.kernel in kernels and (cut.trait in traits if cut.trait else cut.dtype == dtype):
            feared = Problem.of_test(cut.kind, kernels, call, "").accusing([cut.kernel])
            return Outcome(Status.SKIPPED, str(cut), feared=feared)
    return None


def limit_on(
    traits: Collection[str],
    kernels: Sequence[str],
    dtype: str | None,
    helpers: Callable[[], Sequence[str]] = tuple,
) -> Limit | None:
    """`helpers` finds the other kernels that the call would launch, which costs a run on the CPU."""
    limits = [limit for limit in device_file.current().limits if set(limit.traits) & set(traits)]
    if direct := next((limit for limit in limits if limit.covers(kernels, dtype)), None):
        return direct
    launched = helpers() if limits else ()
    return next((limit for limit in limits if limit.covers(launched, dtype)), None)
