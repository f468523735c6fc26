"""The backward passes that are under way: their visits to subgraphs and their sums, up to the verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from op_test_base.backend import internals
from op_test_base.capture.drift import on_host
from op_test_base.capture.watcher import BackwardRequest, Watcher
from op_test_base.core.launches import Launch
from op_test_base.core.problem import Origin
from op_test_base.model import gradient_sums
from op_test_base.model.backward_launches import BackwardLaunches
from op_test_base.model.judge import Judge, Pass
from op_test_base.model.junctions import Junction
from op_test_base.model.ledger import Ledger
from op_test_base.model.random_draws import HIDDEN
from op_test_base.model.subgraph import Subgraph, Visit
from op_test_base.operators import facts


@dataclass(eq=False)
class Walk:
    """One backward pass. Under `recompute`, one runs inside another."""

    request: BackwardRequest
    visits: list[Visit] = field(default_factory=list)
    junctions: set[Junction] = field(default_factory=set)


class Walks:
    def __init__(self, watcher: Watcher, judge: Judge, ledger: Ledger) -> None:
        self._position, self._stopper, self._judge, self._ledger = (
            watcher.position,
            watcher.stopper,
            judge,
            ledger,
        )
        self.walks: list[Walk] = []  # the innermost last
        self.launches = BackwardLaunches(ledger)
        self._deferred: list[Visit] = []  # their references need a `paddle.grad`, of which only one can run
        self._latest: Pass | None = None
        self._accumulating: Callable[[], None] | None = None

    def begin(self, request: BackwardRequest) -> Walk:
        self.interrupt()
        self.walks.append(walk := Walk(request))
        return walk

    def end(self, walk: Walk) -> None:
        for visit in walk.visits:
            self.finish(visit)
        self._close(walk)

    def leave(self) -> None:
        """A crash or an error from here on is in the model's own code, or in a call that reports it."""
        self._latest = None
        self._judge.leave()

    def open(self, subgraph: Subgraph) -> Visit:
        walk = self.walks[-1]
        visit = subgraph.visit = Visit.of(subgraph, self._position.step, walk.request.is_differentiable)
        walk.visits.append(visit)
        self.watch(visit.backward)
        return visit

    def visited(self, subgraph: Subgraph) -> Visit | None:
        return next((each for each in reversed(self.walks[-1].visits) if each.subgraph is subgraph), None)

    def expect_accumulation(self, junction: Junction, total: Any) -> None:
        """Paddle is about to add the total to the gradient that a leaf already has."""
        leaf = junction.leaf and junction.leaf()
        was_cleared, junction.is_cleared = junction.is_cleared, False
        if leaf is None or self.walks[-1].request.targets is not None:
            return
        if was_cleared or (before := on_host(internals.autograd.stored_gradient(leaf))) is None:
            return
        if (term := on_host(total)) is None:
            return
        # Paddle does not log its choice of this kernel.
        place = "" if total.is_dense() and total.place.is_custom_place() else "CPU"
        launches = [Launch(facts.ADDS_GRADIENTS, before.dtype.name, place)]

        def check() -> None:
            if (got := on_host(internals.autograd.stored_gradient(leaf))) is not None:
                self.check_sum(junction.origin, [before, term], got, launches)

        self._accumulating = check
        self.watch_sum(before, junction.origin, total)

    def watch_sum(self, like: np.ndarray, origin: Origin, term: Any) -> None:
        """Paddle adds sparse gradients with code of its own, which crashes on a plugin's device."""
        this = gradient_sums.pass_of([like, like], origin, "sum")
        self.watch(this if term.is_dense() else replace(this, likely_kernels=[]))

    def check_sum(
        self,
        origin: Origin,
        terms: list[np.ndarray],
        got: np.ndarray,
        launches: list[Launch],
        is_partial: bool = False,
    ) -> None:
        origin = replace(origin, step=self._position.step)
        this = gradient_sums.pass_of(terms or [np.zeros_like(got)], origin, f"sum {origin.where}")
        this.launches = launches
        is_partial |= self._ledger.has_unwatched_calls
        self._judge.begin(this)
        point = self._judge.settle_by(this, lambda: gradient_sums.checked(self._judge, this, got, is_partial))
        self._ledger.write(point)

    def finish(self, visit: Visit) -> None:
        subgraph = visit.subgraph
        if subgraph.visit is not visit:
            return
        subgraph.visit = None
        self.launches.close(visit)
        if visit.derivation:
            subgraph.derivations.append(visit.derivation)
        if visit.is_of_first_order:
            self._settle(visit)
        else:
            self._deferred.append(visit)
        if not self.walks[-1].request.keeps_graph:
            subgraph.release()

    def _settle(self, visit: Visit) -> None:
        is_random = visit.subgraph.forward.invocation.is_random
        draw, doubt = (
            visit.backward.draw,
            visit.subgraph.doubt if is_random or not visit.is_of_first_order else "",
        )
        this, seen = visit.observed()
        if draw and not visit.is_of_first_order and not draw.given():
            doubt = HIDDEN
        if doubt and not (draw and visit.is_of_first_order):
            self._ledger.leave_unjudged(this.launches, doubt)
        elif seen.gradients and visit.upstream:
            self._ledger.write(self._judge.settle(this, seen))
        elif seen.gradients:  # without any, Paddle has dropped all that the launches wrote
            self._ledger.leave_unjudged(this.launches, "Paddle showed no upstream gradient of its call")
        self._latest = None if self._latest is this else self._latest
        visit.upstream, visit.gradients, this.arrays, this.upstream, this.draw = {}, {}, [], [], None

    def abandon(self, walk: Walk, error: BaseException) -> None:
        launches = self._ledger.take()
        is_the_models = not isinstance(error, Exception) or "\nAt:\n" in str(
            error
        )  # as pybind11 passes it on
        visit = next((each for each in reversed(walk.visits) if each.subgraph.visit), None)
        try:
            if self._latest and not (is_the_models or self._stopper.has_stopped):
                this = visit.observed()[0] if visit and visit.backward is self._latest else self._latest
                self._judge.raised(replace(this, launches=this.launches + launches), error)  # type: ignore[arg-type]
            for each in filter(lambda each: each.subgraph.visit is each, walk.visits):
                self._ledger.leave_unjudged(each.backward.launches, "its backward pass ended in an error")
        finally:
            for each in walk.visits:
                each.subgraph.visit = None
            self.launches.forget()
            self._accumulating = None
            self._deferred.clear()
            self._close(walk)

    def _close(self, walk: Walk) -> None:
        self.walks.remove(walk)
        for junction in walk.junctions:
            self._ledger.leave_unjudged(
                junction.launches, "Paddle did not show the sum of gradients that it made"
            )
            junction.terms, junction.launches = [], []
        if not self.walks:
            deferred, self._deferred, self._latest = self._deferred, [], None
            for visit in deferred:
                self._settle(visit)
            self._judge.leave()

    def cut(self, **how: Any) -> list[Launch]:
        taken = self.launches.cut(**how)
        check, self._accumulating = self._accumulating, None
        if check:
            check()
        return taken

    def watch(self, this: Pass, is_new: bool = True) -> None:
        self._latest = this
        (self._judge.begin if is_new else self._judge.watch)(this)

    def interrupt(self) -> None:
        """The model's own code runs now, perhaps inside a backward pass."""
        if self.walks:
            self.cut(goes_on=True)
        else:
            self._ledger.sweep()

    def resume(self) -> None:
        if self.walks and self._latest:
            self._judge.watch(self._latest)
