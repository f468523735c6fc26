"""How many distinct shapes a run will have. A card that compiles its operators does so for each."""

from __future__ import annotations

import time
from collections.abc import Sequence
from random import Random
from typing import TYPE_CHECKING

from op_test_base.formats.header import Options
from op_test_base.runner.orders import Listed
from op_test_base.runner.pool import Pool
from op_test_base.runner.slot import Slot

if TYPE_CHECKING:
    from op_test_base.runner.collector import Task

_SECONDS_FOR_A_TEST = 0.001  # counting them all would take a fifth of the run


def estimate(workers: Pool, tests: Sequence[Listed], options: Options) -> int:
    """From the tests that a short time allows. Those without a space count as one shape."""
    offered = workers.history.environment.kernels
    due = [
        test
        for test in tests
        if test.subject.kernels
        and all(test.subject.dtype in offered.get(name, ()) for name in test.subject.kernels)
    ]
    spaces = [test for test in due if test.subject.has_space and options.level != "quick"]

    def counted(slot: Slot, _: None) -> list[int]:
        end, counts = time.monotonic() + _SECONDS_FOR_A_TEST * len(spaces), list[int]()
        for test in Random(0).sample(spaces, len(spaces)):
            if counts and time.monotonic() > end:
                break
            count = int(workers.recovery(slot, test).perform(f"{__name__}:count", "").answer or 1)
            counts.append(min(count, options.most_shapes or count))
        return counts

    counts = list(workers.share([None], counted, alone=True))
    return len(due) - len(spaces) + sum(counts) * len(spaces) // max(1, len(counts))


def count(task: Task) -> str:
    """In a worker. Nothing is run, and no reference is computed."""
    from op_test_base.backend.errors import Caught
    from op_test_base.sources.declared.source import DeclaredSource
    from op_test_base.sources.source import source_of

    shapes = set()
    with Caught():  # the test itself will say what is wrong with its samples
        source = source_of(task.case())
        for sample in source.plan.samples() if isinstance(source, DeclaredSource) else ():
            shapes.add(tuple(array.shape for _, _, array in sample.arrays()))
    return str(max(1, len(shapes)))
