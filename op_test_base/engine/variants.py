"""The runs that a call gets. Each kind of variant is one function, with its line in the table at the end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from op_test_base.core.call import Call, Depth, Form
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Layout, Mode

_MOST_GRADIENTS_ALONE = 4


@dataclass(frozen=True)
class PlannedRun:
    variant: Variant
    call: Call  # as this run makes it
    is_warm_up: bool = False  # on other values, to fill a stale cache; only an error in it counts

    @property
    def has_guard_bands(self) -> bool:
        is_first = self.variant == Variant(Mode.DYGRAPH) and not self.is_warm_up
        is_due = self.call.depth in (Depth.IN_TURN, Depth.GUARDED, Depth.EVERY_VARIANT)
        return is_due and (is_first or self.variant.mode is not Mode.DYGRAPH)

    @property
    def is_traced(self) -> bool:
        """The others launch the same kernels as the plain run, and are traced only after a failure."""
        is_again = self.variant.mode is Mode.DYGRAPH and (self.is_warm_up or self.variant.repeated)
        return not (is_again or self.variant.layout is Layout.OFFSET)


class Planner:
    """For the calls of one test, in their order."""

    def __init__(self) -> None:
        self._given: Counter[Rule] = Counter()

    def runs_of(self, call: Call) -> list[PlannedRun]:
        if call.depth is Depth.IN_TURN:
            return _in_turn(call)
        planned: list[PlannedRun] = []
        for mode in call.modes[:1] if call.depth is Depth.ONE_MODE else call.modes:
            runs = [run for rule in _RULES for run in self._runs_by(rule, call, mode)]
            if call.warm_up and any(run.variant.repeated for run in runs):
                unjudged = call.with_case(call.warm_up, outputs=[None] * len(call.outputs), verify=None)
                planned.append(PlannedRun(Variant(mode), unjudged, is_warm_up=True))
            planned += runs
        return planned

    def _runs_by(self, rule: Rule, call: Call, mode: Mode) -> list[PlannedRun]:
        runs, most = list(rule(call, mode)), _RULES[rule]
        if mode is Mode.DYGRAPH or most is None or not runs:
            return runs
        self._given[rule] += 1
        return runs if self._given[rule] <= most else []


def _in_turn(call: Call) -> list[PlannedRun]:
    """A turn stands for the same variant whichever calls came before, so that a call can be made alone."""
    first = PlannedRun(Variant(call.modes[0]), call)
    if call.turn is None:
        return [first]
    others = [run for mode in call.modes for rule in _RULES for run in rule(call, mode)][1:]
    return [first, *others[call.turn % len(others) :][:1]] if others else [first]


def _plain(call: Call, mode: Mode) -> Iterator[PlannedRun]:
    yield PlannedRun(Variant(mode), call)


def _dynamic(call: Call, mode: Mode) -> Iterator[PlannedRun]:
    is_main = mode is (Mode.LEGACY if call.case.operator else Mode.STATIC)
    if call.dynamic and is_main and any(array.ndim and array.size for array in call.case.inputs[:1]):
        yield PlannedRun(Variant(mode, dynamic=True), call)


def _repeated(call: Call, mode: Mode) -> Iterator[PlannedRun]:
    is_only_way = call.warm_up and Mode.DYGRAPH not in call.modes
    if _gets_all(call, mode) and (mode is Mode.DYGRAPH or _is_operator(call, mode) or is_only_way):
        yield PlannedRun(Variant(mode, repeated=True), call)


def _one_gradient(call: Call, mode: Mode) -> Iterator[PlannedRun]:
    """Of a long list of inputs, the ends are enough. A classic file chooses for itself, by `no_grad_set`."""
    names = [call.case.names[position] for position in call.case.wrt]
    is_together = len(names) < 2 or call.case.operator or (call.sample and call.sample.is_together)
    if _gets_all(call, mode) and mode is not Mode.LEGACY and not is_together:
        for name in names if len(names) <= _MOST_GRADIENTS_ALONE else [names[0], names[-1]]:
            yield PlannedRun(Variant(mode, alone=name), call)


def _on_views(call: Call, mode: Mode) -> Iterator[PlannedRun]:
    """No executor gathers a view with gaps, so a program gets only the offset."""
    has_axes = any(array.size and array.ndim for array in call.case.inputs)
    if _gets_all(call, mode) and has_axes and not call.case.keeps_layout:
        if mode is Mode.DYGRAPH or _is_operator(call, mode):
            yield PlannedRun(Variant(mode, Layout.OFFSET), call)
        if mode is Mode.DYGRAPH:
            yield PlannedRun(Variant(mode, Layout.STRIDED), call)


def _gets_all(call: Call, mode: Mode) -> bool:
    is_eager_extreme = mode is Mode.DYGRAPH and call.form is Form.EXTREME_UPSTREAM
    return call.depth in (Depth.EVERY_VARIANT, Depth.IN_TURN) and not is_eager_extreme


def _is_operator(call: Call, mode: Mode) -> bool:
    return mode is Mode.LEGACY and call.case.operator is not None


Rule = Callable[[Call, Mode], Iterator[PlannedRun]]
# In the order in which they run, each with how many calls of a test get it in a program. Dygraph is cheap,
# so there all do.
_RULES: dict[Rule, int | None] = {
    _plain: None,
    _dynamic: 2,  # a kernel sees the real sizes whatever the graph declared
    _repeated: 2,
    _one_gradient: 1,
    _on_views: None,
}
