"""Calls that are several times slower than a neighbour which does nearly the same work."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median

from op_test_base.core.vocabulary import Layout, Word
from op_test_base.formats.timings import Timing

SEVERAL_TIMES = 2.5
_NEAR = 1 / 32  # of a length; an axis that is a multiple of another is off by more than one


class Cause(Word):
    SHAPE = "shape"
    DTYPE = "dtype"
    VIEW = "view"


@dataclass(frozen=True)
class Cliff:
    cause: Cause
    slow: Timing
    neighbour: Timing

    @property
    def factor(self) -> float:
        return median(self.slow.rounds) / median(self.neighbour.rounds)

    @property
    def kernel(self) -> str:
        """Paddle gathers a strided view before it hands it to a kernel."""
        return "contiguous" if self.slow.layout is Layout.STRIDED else self.slow.kernel


def cliffs(timings: Iterable[Timing]) -> list[tuple[Cliff, int]]:
    """For each kernel and cause, the steepest cliff and the number of slow calls."""
    alike, found = defaultdict(list), defaultdict(list)
    for each in timings:
        if each.is_timed:
            alike[each.test.rpartition("::")[0], each.kernel, each.backward, each.attributes].append(each)
    for cliff in itertools.chain.from_iterable(map(_among, alike.values())):
        found[cliff.kernel, cliff.cause].append(cliff)
    steepest = [
        (max(group, key=lambda cliff: cliff.factor), len({cliff.slow.key for cliff in group}))
        for group in found.values()
    ]
    return sorted(steepest, key=lambda pair: -pair[0].factor)


def _among(timings: list[Timing]) -> Iterator[Cliff]:
    for slow, neighbour in itertools.permutations(timings, 2):
        more_work = max(
            1, slow.bytes / (neighbour.bytes or 1), (slow.operations or 0) / (neighbour.operations or 1)
        )
        # Noise only adds time, so it cannot have made the fastest round slow by chance.
        is_steep = min(slow.rounds) >= SEVERAL_TIMES * more_work * median(neighbour.rounds)
        if is_steep and (cause := _difference(slow, neighbour)):
            yield Cliff(cause, slow, neighbour)


def _difference(slow: Timing, neighbour: Timing) -> Cause | None:
    """The one way in which they differ, if there is only one."""
    if neighbour.layout is not Layout.DENSE:
        return None
    if slow.layout is not Layout.DENSE:
        return Cause.VIEW if slow.key[:2] == neighbour.key[:2] else None
    if slow.dtype != neighbour.dtype:
        # Matrix units are many times faster in a narrow dtype by design.
        is_by_design = slow.operations and slow.bytes > neighbour.bytes
        return Cause.DTYPE if slow.shapes == neighbour.shapes and not is_by_design else None
    if slow.shapes == neighbour.shapes or list(map(len, slow.shapes)) != list(map(len, neighbour.shapes)):
        return None
    lengths = zip(itertools.chain(*slow.shapes), itertools.chain(*neighbour.shapes))
    return Cause.SHAPE if all(abs(a - b) <= max(1, _NEAR * b) for a, b in lengths) else None
