"""Whether a call is run at all: the device file may limit it, and its like may have crashed too often."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from op_test_base.core.attempt import CutOff
from op_test_base.formats import device_file
from op_test_base.formats.device_file import Limit
from op_test_base.supervisor import progress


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


def cut_off(traits: Collection[str], kernels: Sequence[str], dtype: str | None) -> CutOff | None:
    for entry in progress.attempt().cut_offs:
        if entry.kernel in kernels and (entry.trait in traits if entry.trait else entry.dtype == dtype):
            return entry
    return None
