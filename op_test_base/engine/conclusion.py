"""From the outcomes of a test to its verdict. A pass needs evidence; the lack of a complaint is none."""

from __future__ import annotations

from enum import Enum, auto

from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import TOO_LOOSE
from op_test_base.core.tally import Tally
from op_test_base.core.vocabulary import Status
from op_test_base.engine import endings
from op_test_base.engine.context import Context

NOTHING_COMPARED = (
    "nothing was compared on the device. A reference must return, a sample must have elements, and a test "
    "written by hand must assert"
)


class Unproven(Enum):
    """What becomes of a test in which nothing went wrong, and nothing shows its kernels to be right."""

    FAILS = auto()  # its author meant it to show that
    IS_SKIPPED = auto()  # a capture is not at fault if the device takes another way
    GOES_ON = auto()  # it may yet compare something; if it does not, it credits no kernel


def conclude(
    context: Context, tally: Tally, unproven: Unproven, doubt: str | None, nothing_compared: str
) -> Outcome:
    """Ends the test unless it has problems, or has earned a pass. `doubt` speaks against what it compared."""
    result = tally.result
    if result.problems or context.attempt.isolating:
        return Outcome()
    if tally.has_loose_call and not tally.has_telling_call:
        return endings.faulty_test(context, f"no call was judged, since {TOO_LOOSE}.")
    gap = doubt if result.compared else nothing_compared
    for omission in result.omitted:
        if gap and omission.status is Status.UNSUPPORTED:
            return endings.unsupported(context, context.subject.kernels, omission.reason)
        if gap or omission.status in (Status.SKIPPED, Status.EXCUSED):
            counts = f"{result.calls[omission.status]} of {sum(result.calls.values())}"
            return endings.skipped(f"{counts} calls were {omission.status}: {omission.reason}")
    if not gap or unproven is Unproven.GOES_ON:
        return Outcome()
    return endings.faulty_test(context, f"{gap}.") if unproven is Unproven.FAILS else endings.skipped(gap)


def unseen_kernels(tally: Tally) -> str | None:
    """Why the dispatch trace does not show that the kernels were tested, if it does not."""
    kernels, confirmed = tally.subject.kernels_to_see, tally.confirmed
    idle = [mode for mode, seen in confirmed.items() if not seen]
    unseen = [kernel for kernel in kernels if not any(kernel in seen for seen in confirmed.values())]
    if not kernels or not (idle or unseen):
        return None
    where = f" in {' and '.join(idle)} mode" if idle else ""
    others = ", ".join(sorted(set(tally.launched) - set(kernels))) or "none"
    return (
        f"it declares {', '.join(kernels if idle else unseen)} for {tally.subject.dtype or 'any dtype'}, "
        f"which did not run{where}. These ran instead: {others}"
    )
