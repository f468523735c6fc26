"""Share out the launches of a backward pass. Each hook cuts the trace, and tells who may own that stretch."""

from __future__ import annotations

from collections.abc import Container

from op_test_base.capture.recorder import scatters
from op_test_base.core.launches import Launch
from op_test_base.model.ledger import OF_NO_CALL, Ledger
from op_test_base.model.subgraph import Visit
from op_test_base.operators import facts


class BackwardLaunches:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._open: list[Visit] = []
        self._running: Visit | None = None  # its first node has begun
        self._ended: Visit | None = None  # one of its nodes has just ended
        self._expected: list[tuple[Container[str], list[Launch]]] = []  # of Paddle's own, in order
        self._left: list[Launch] = []  # for the next cut

    def expect_sum(self, owner: list[Launch]) -> None:
        self._expected.append(((facts.ADDS_GRADIENTS,), owner))

    def expect_fill(self, owner: list[Launch], is_copy: bool) -> None:
        self._expected.append((("assign",) if is_copy else facts.FILLS_GRADIENTS, owner))

    def open(self, visit: Visit) -> None:
        self._running = visit
        self._open += [visit] * (visit not in self._open)

    def close(self, visit: Visit) -> None:
        self._open = [each for each in self._open if each is not visit]
        self._running, self._ended = (
            None if each is visit else each for each in (self._running, self._ended)
        )

    def forget(self) -> None:
        self._open, self._expected, self._left, self._running, self._ended = [], [], [], None, None

    def cut(
        self,
        after: Visit | None = None,
        before: Visit | None = None,
        takes: Container[str] | None = None,
        leaves: Container[str] | None = None,
        goes_on: bool = False,
    ) -> list[Launch]:
        """`after` a node of one visit, or `before` a tap of one. With `goes_on`, a node may be unfinished.

        Of the launches at the end, it returns those among `takes`, and keeps those among `leaves`.
        """
        launches, self._left = self._left + self._ledger.take(), []
        while self._expected:
            kernels, owner = self._expected.pop(0)
            first = next((at for at, each in enumerate(launches) if each.kernel != facts.GATHERS_VIEWS), 0)
            if launches and launches[first].kernel in kernels:
                owner += launches[: first + 1]
                del launches[: first + 1]
        while self._ended and launches and launches[0].kernel in facts.SUMS_GRADIENTS:  # inside its subgraph
            self._ended.backward.launches.append(launches.pop(0))
        taken: list[Launch] = []
        while launches and launches[-1].kernel in (takes or leaves or ()) and not self._running:
            (taken if takes else self._left).insert(0, launches.pop())
        self._give(launches, after, before)
        self._running, self._ended = self._running if goes_on else None, after
        return taken

    def _give(self, launches: list[Launch], after: Visit | None, before: Visit | None) -> None:
        """A node whose end is not marked may have run in any stretch, so a launch may have two owners."""
        if not launches:
            return
        silent = [each for each in (*self._open, before) if each and each.subgraph.has_silent_nodes]
        owners = list(filter(None, dict.fromkeys([self._running, after]))) or silent[-1:]
        for visit in owners:
            visit.backward.launches += launches + _helpers(launches)
        if not owners:
            self._ledger.leave_unjudged(launches, OF_NO_CALL)


def _helpers(launches: list[Launch]) -> list[Launch]:
    """Those that Paddle does not log."""
    return [
        Launch(kernel, each.dtype, each.backend)
        for each in filter(scatters, launches)
        for kernel in (facts.FILLS_AROUND_VIEWS, facts.WRITES_INTO_VIEWS)
    ]
