"""The [[limit]] entries that would explain a run's failures. They are only ever shown, never applied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from op_test_base.records.device_file import Limit
from op_test_base.records.problem import Problem
from op_test_base.records.results import WRONG
from op_test_base.records.vocabulary import Status, Trait
from op_test_base.report.kernels import Kernel, explaining_traits

_REASONS = {Status.CRASH: "crashes", Status.TIMEOUT: "hangs", Status.FAIL: "is wrong"}


def suggestions(kernels: Iterable[Kernel]) -> list[Limit]:
    """A trait explains a kernel's failures of one status in one dtype only if none of them is without."""
    by_cause: dict[tuple[str, Status], list[str]] = defaultdict(list)
    for kernel in kernels:
        groups: dict[tuple[Status, str | None], list[Problem]] = defaultdict(list)
        for bad in kernel.bad_calls:
            if bad.result.status in WRONG and not kernel.is_callback:
                groups[bad.problem.status, bad.result.dtype].append(bad.problem)
        chosen: dict[str, Status] = {}
        for status in _REASONS:
            explained = [
                each
                for key, group in groups.items()
                if key[0] is status and explaining_traits(group)
                for each in group
            ]
            left = [problem for problem in explained if not chosen.keys() & set(problem.traits)]
            chosen.update(dict.fromkeys(explaining_traits(left), status))
        for trait, status in chosen.items():
            by_cause[trait, status].append(kernel.name)
    return [
        Limit(tuple(by_cause[trait, status]), (), f"the kernel {verb} on such calls", (trait.value,))
        for trait in Trait
        for status, verb in _REASONS.items()
        if (trait, status) in by_cause
    ]
