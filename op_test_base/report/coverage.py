"""Which of a device's kernels, dtypes and custom operators have a test, and why the others have none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from op_test_base.core.subject import Subject
from op_test_base.formats import files
from op_test_base.formats.header import Environment

REASONS = "untested.toml"


def lines(environment: Environment, subjects: Sequence[Subject], suite: Path) -> Iterator[str]:
    offered = environment.kernels
    tested = {(kernel, subject.dtype) for subject in subjects for kernel in subject.kernels}
    lacking = {
        kernel: [dtype for dtype in dtypes if (kernel, dtype) not in tested]
        for kernel, dtypes in sorted(offered.items())
    }
    width = max(map(len, offered), default=6) + 2
    yield f"{'kernel':{width}}dtypes with a test | without"
    for kernel, lack in lacking.items():
        have = " ".join(dtype for dtype in offered[kernel] if dtype not in lack)
        yield f"{kernel:{width}}{have or '-'}" + (f" | no test: {' '.join(lack)}" if lack else "")
    explained = _explained(lacking, untested(suite))
    if explained:
        yield "\nWhy the shipped suite has no test:"
    for (kernel, reason), dtypes in explained.items():
        yield f"{kernel:{width}}{' '.join(dtypes)}: {reason}"
    if custom := environment.custom_operators:
        idle = sorted(set(custom) - {kernel for kernel, _ in tested})
        yield f"\nOf {len(custom)} custom operators, {len(idle)} without a test: {', '.join(idle) or 'none'}."
    pairs, absent = (sum(map(len, table.values())) for table in (offered, lacking))
    yield f"\n{pairs - absent} of {pairs} (kernel, dtype) pairs on {environment.device} have a test."
    if absent:
        yield f"{sum(map(len, explained.values()))} of the other {absent} have a reason above."
    whole = sum(not lack for lack in lacking.values())
    none = sum(lack == offered[kernel] for kernel, lack in lacking.items())
    some = len(offered) - whole - none
    yield f"Of {len(offered)} kernels, {whole} in every dtype, {some} in some, {none} in none."


def untested(suite: Path) -> dict[str, str]:
    """Why the suite has no test, by `kernel` or by `kernel:dtype`."""
    reasons = files.parse_toml(files.read_text(suite / REASONS), suite / REASONS)
    by_dtype = reasons.pop("dtypes")
    return reasons | by_dtype


def _explained(lacking: dict[str, list[str]], reasons: dict[str, str]) -> dict[tuple[str, str], list[str]]:
    found: dict[tuple[str, str], list[str]] = {}
    for kernel, dtypes in lacking.items():
        for dtype in dtypes:
            if reason := reasons.get(kernel) or reasons.get(f"{kernel}:{dtype}"):
                found.setdefault((kernel, reason), []).append(dtype)
    return found
