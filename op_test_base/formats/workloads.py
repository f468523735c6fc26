"""The kernels that the shipped workloads launch, read from their captures without NumPy."""

from __future__ import annotations

from collections import Counter
from functools import cache
from pathlib import Path

from op_test_base.formats import files
from op_test_base.formats.model import CALLS_SUFFIX

FOLDER = (
    Path(__file__).parents[1] / "capture" / "workloads"
)  # each is a script and its capture, under one name


@cache
def launches() -> dict[str, Counter[str]]:
    """By the workload and the kernel."""
    found: dict[str, Counter[str]] = {}
    for path in sorted(FOLDER.glob(f"*{CALLS_SUFFIX}")):
        counts = found[path.stem] = Counter()
        for _, call in files.json_lines(path):
            for kernels, count in (("kernels", "count"), ("backward_kernels", "backward_count")):
                for launch in call.get(kernels, ()):
                    counts[launch.partition(" ")[0]] += call.get(count, 1)
    return found


def launches_of(kernel: str) -> int:
    return sum(counts[kernel] for counts in launches().values())
