"""Share the time of a search among the tests, on all cards."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

from op_test_base.core.draw import Draw, Drawing
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Status
from op_test_base.operators import facts
from op_test_base.runner.explaining import Explanations
from op_test_base.runner.orders import Listed
from op_test_base.runner.pool import Pool
from op_test_base.runner.slot import Slot
from op_test_base.tools.search.rounds import Rounds

_WEIGHTS = {"float32": 8.0, "float16": 2.0, "bfloat16": 2.0}  # any other dtype has 1
_LEAST_SECONDS = 0.4  # for a weight of 1: in less, a test would hardly get past its start


def weight(test: Listed) -> float:
    is_further = test.id.rpartition("::")[2].startswith(("test_inplace", "test_second_grad"))
    return _WEIGHTS.get(test.subject.dtype or "", 1.0) / (4 if is_further else 1)


def affordable(tests: Sequence[Listed], seconds: float, seed: int) -> list[Listed]:
    """As many as get a useful share of the seconds. The weightier go first; the seed picks among equals."""
    order = sorted(Random(seed).sample(list(tests), len(tests)), key=lambda test: -weight(test))
    chosen = {test.id for test in order[: max(1, int(seconds / (2 * _LEAST_SECONDS)))]}
    return [test for test in tests if test.id in chosen]


class Schedule:
    """`shapes` has those of a model by operator, and `earlier` the draws to try first by test."""

    def __init__(
        self,
        workers: Pool,
        base: Drawing,
        deadline: float,
        explanations: Explanations,
        shapes: Mapping[str, list[list[int]]],
        earlier: Mapping[str, list[Draw]],
    ) -> None:
        self._workers, self._base, self._deadline, self._explanations = workers, base, deadline, explanations
        self._shapes, self._earlier = shapes, earlier

    def results(self, tests: Sequence[Listed]) -> Iterator[Result]:
        """A test that the time does not reach has none."""
        waiting = {test.id: weight(test) for test in tests}

        def work(slot: Slot, test: Listed) -> Iterator[Result]:
            left, total = self._deadline - time.monotonic(), sum(list(waiting.values()))
            is_first = len(waiting) == len(tests)  # it gets a round, however long the start has taken
            share = waiting.pop(test.id) / total * self._workers.size
            if left > 0 or is_first:
                yield self._search(slot, test, left * min(1.0, share))

        # The weightiest first, in each file: the last to start are the ones that may be cut short.
        files = list(dict.fromkeys(test.id.partition("::")[0] for test in tests))
        order = sorted(tests, key=lambda test: (files.index(test.id.partition("::")[0]), -weight(test)))
        return self._workers.share(order, work)

    def _search(self, slot: Slot, test: Listed, seconds: float) -> Result:
        shapes = [
            shape
            for kernel in test.subject.kernels
            for shape in self._shapes.get(facts.operator_of(kernel), ())
        ]
        rounds = Rounds(
            lambda drawing: self._workers.recovery(slot, test, drawing=drawing),
            self._explanations,
            replace(self._base, shapes=shapes),
            test.result(Status.SKIPPED),
        )
        return rounds.result(seconds, self._earlier.get(test.id, ())).finish(
            self._workers.history.environment.device
        )
