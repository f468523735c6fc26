"""Which variants each call of a test is run in."""

from __future__ import annotations

from collections.abc import Iterator

from op_test_base.core.call import Call, Depth, Form
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Layout, Mode

# A kernel sees the real sizes whatever the graph declared, so a few calls with -1 are enough.
_DYNAMIC_CALLS = 2
_REPEATED_CALLS = 2
_MOST_GRADIENTS_ALONE = 4


class Variants:
    """Dygraph is cheap, and gets the most. Of a test's calls, only the first few get more in a program."""

    def __init__(self) -> None:
        self._dynamic = self._repeated = self._alone = 0

    def of(self, call: Call) -> list[Variant]:
        modes = call.modes[:1] if call.depth is Depth.ONE_MODE else call.modes
        return [
            variant
            for mode in modes
            for variant in (_eager(call) if mode is Mode.DYGRAPH else self._in_program(call, mode))
        ]

    def _in_program(self, call: Call, mode: Mode) -> Iterator[Variant]:
        yield Variant(mode)
        first = call.case.inputs[:1]
        is_main = mode is (Mode.LEGACY if call.case.operator else Mode.STATIC)
        if call.dynamic and is_main and any(array.ndim and array.size for array in first):
            self._dynamic += not call.case.operator
            if self._dynamic <= _DYNAMIC_CALLS:
                yield Variant(mode, dynamic=True)
        if call.depth is not Depth.EVERY_VARIANT:
            return
        if call.warm_up and Mode.DYGRAPH not in call.modes and self._repeated < _REPEATED_CALLS:
            self._repeated += 1
            yield Variant(mode, repeated=True)
        if mode is Mode.STATIC and not self._alone:
            for name in _gradients_alone(call):
                self._alone += 1
                yield Variant(mode, alone=name)


def _eager(call: Call) -> Iterator[Variant]:
    yield Variant(Mode.DYGRAPH)
    if call.depth is not Depth.EVERY_VARIANT or call.form is Form.EXTREME_UPSTREAM:
        return
    yield Variant(Mode.DYGRAPH, repeated=True)
    yield from (Variant(Mode.DYGRAPH, alone=name) for name in _gradients_alone(call))
    if any(array.size and array.ndim for array in call.case.inputs) and not call.case.keeps_layout:
        yield Variant(Mode.DYGRAPH, Layout.OFFSET)
        yield Variant(Mode.DYGRAPH, Layout.STRIDED)


def _gradients_alone(call: Call) -> list[str]:
    """Of a long list of inputs, the ends are enough."""
    names = [call.case.names[position] for position in call.case.wrt]
    if len(names) < 2 or (call.sample and call.sample.is_together):
        return []
    return names if len(names) <= _MOST_GRADIENTS_ALONE else [names[0], names[-1]]
