"""What a run of a model amounts to as a whole, for another run to be held against."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import signatures
from op_test_base.capture import drift
from op_test_base.capture.position import Position
from op_test_base.capture.stopping import in_main_thread
from op_test_base.core.call import flatten
from op_test_base.core.problem import Origin
from op_test_base.formats.model import Outline, Sampled
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy

_SAMPLED = 1021
_MOST_RESULTS = 256


class Outliner:
    """It follows the main thread alone: what the others have done by any moment is a matter of chance."""

    def __init__(self, position: Position) -> None:
        self._position, self._outline, self._names = position, Outline(), drift.Names()
        self._last_sample: dict[str, Sampled] = {}

    def called(self, op: str, origin: Origin, outputs: Sequence[Any]) -> None:
        if not in_main_thread():
            return
        if (stem := signatures.stem(op)) not in facts.CHOSEN_BY_DEVICE:
            counts = self._outline.calls.setdefault(origin.where, {})
            counts[op] = counts.get(op, 0) + 1
        is_computed = not (signatures.refusal(op) or stem in facts.NO_ARITHMETIC)
        is_wanted = origin.step == 1 and not (self._outline.results or self._position.here.layers)
        if is_computed and is_wanted and (sample := _sampled(next(iter(outputs), None))):
            self._last_sample = {f"the result of {self._names.next(origin, op)}": sample}

    def produced(self, what: str, result: Any) -> None:
        """A loss, or what the outermost layer or a program returns."""
        if in_main_thread() and self._position.step == 1:
            results = self._outline.results
            for each in flatten(
                [list(part.values()) if isinstance(part, dict) else part for part in flatten(result)]
            ):
                if len(results) < _MOST_RESULTS and (sample := _sampled(each)):
                    number = sum(name.startswith(what) for name in results)
                    results[f"{what} ({number + 1})" if number else what] = sample

    def finished(self, has_failed: bool, has_own_draws: bool = False) -> Outline:
        """A script with no model in it is known by its last result."""
        outline, position = self._outline, self._position
        outline.steps = position.steps if position.has_stepped else 0
        outline.results = {} if has_own_draws else outline.results or self._last_sample
        outline.has_failed = has_failed
        return outline


def _sampled(tensor: Any) -> Sampled | None:
    array = tensor if isinstance(tensor, np.ndarray) else drift.on_host(tensor)
    if array is None or array.dtype.name not in dtypes.FLOATS or not array.size:
        return None
    rule = Accuracy([], array.dtype.name).rule(array.dtype)
    return Sampled(drift.sample(array, _SAMPLED).tolist(), rule.allowed * rule.eps)
