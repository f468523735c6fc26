"""The kernels that a device lacks, in the order that gets the shipped workloads to run soonest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from op_test_base.formats import workloads


@dataclass(frozen=True)
class Step:
    """With these kernels, and those of the steps before, the workloads lack none that the run tests."""

    workloads: tuple[str, ...]
    kernels: tuple[str, ...]

    def __str__(self) -> str:
        return f"For {', '.join(self.workloads)}: {', '.join(self.kernels)}"


def steps(missing: Iterable[str]) -> Iterator[Step]:
    """Each takes the workload that lacks the fewest. The last has the kernels that none launches."""
    left = set(missing)
    lacking = {name: left.intersection(counts) for name, counts in workloads.launches().items()}
    while lacking := {name: kernels & left for name, kernels in lacking.items() if kernels & left}:
        fewest = min(lacking.values(), key=len)
        unlocked = tuple(name for name, kernels in lacking.items() if kernels <= fewest)
        yield Step(unlocked, tuple(sorted(fewest, key=lambda name: (-workloads.launches_of(name), name))))
        left -= fewest
    if left:
        yield Step((), tuple(sorted(left)))
