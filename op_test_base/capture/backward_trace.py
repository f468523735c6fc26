"""Tell which call each launch of a backward pass belongs to, with no change to the backward graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

from op_test_base.backend import internals, signatures
from op_test_base.backend.trace import Trace
from op_test_base.capture.watcher import ModelCall, Watcher
from op_test_base.core.launches import Launch
from op_test_base.core.vocabulary import Mode
from op_test_base.operators import facts


class BackwardObserver(Protocol):
    """Is told of one call's part in each backward pass. It must hold no tensor: the graph holds it."""

    def receive(self, output: int, upstream: Any) -> None:
        """Before the call's gradient kernels run."""

    def launched(self, launches: list[Launch]) -> None:
        """After some of them have run."""


class BackwardTrace:
    """`of_no_call` gets the launches between the nodes that are followed."""

    def __init__(self, watcher: Watcher, of_no_call: Callable[[list[Launch]], None]) -> None:
        self.is_on = False
        self._watcher, self._of_no_call = watcher, of_no_call
        self._tracing: contextlib.ExitStack | None = None
        self._trace = Trace(is_on=False)
        self._depth = 0
        self._observer: BackwardObserver | None = None

    def follow(self, made: ModelCall, observer: BackwardObserver, in_full: bool) -> None:
        """Without `in_full`, only `receive` is called."""
        heads = made.differentiable_outputs(set(made.sources.values()))
        for at, output in heads.items():
            internals.autograd.before_gradient(
                output, partial(self._before, observer if in_full else None, observer, at)
            )
        if heads and in_full:
            self.is_on = True
            for node in internals.autograd.nodes_behind(heads.values(), set(made.sources.values())):
                if signatures.takes_no_list(node.name()):
                    internals.autograd.after_gradient(node, partial(self._after, observer))

    @contextlib.contextmanager
    def during(self) -> Iterator[None]:
        """Around a backward pass."""
        self._depth += 1
        try:
            self._cut()
            yield
        finally:
            self._depth -= 1
            self._cut(is_open=True)
            self._observer = None

    def interrupt(self) -> None:
        """The model's own code runs inside the backward pass, as under `recompute`."""
        if self._observer:
            self._cut(is_open=True)
            self._observer = None

    def _before(
        self, owner: BackwardObserver | None, observer: BackwardObserver, output: int, upstream: Any
    ) -> None:
        if self._depth and not self._watcher.is_busy:
            self._cut(is_open=self._observer is not owner)
            self._observer = owner
            with self._watcher.busy():
                observer.receive(output, upstream)

    def _after(self, observer: BackwardObserver) -> None:
        if self._depth and not self._watcher.is_busy:
            is_inner, self._observer = self._observer is not observer, observer
            self._cut(is_inner)
            self._observer = None

    def _cut(self, has_sums: bool = False, is_open: bool = False) -> None:
        """End a stretch of the backward pass's trace, and begin the next.

        With `has_sums` it began as another call's node ended, so Paddle has added up gradients in it.
        With `is_open` no hook has marked the end of the node, so such sums are at its end.
        """
        if self._tracing:
            self._tracing.close()
            self._tracing, launches = None, self._trace.launches()
            while has_sums and launches and launches[0].kernel in facts.SUMS_GRADIENTS:
                del launches[0]
            while is_open and launches and launches[-1].kernel in facts.SUMS_GRADIENTS:
                del launches[-1]
            (self._observer.launched if self._observer else self._of_no_call)(launches)
        if self._depth and self.is_on:
            self._tracing, self._trace = contextlib.ExitStack(), Trace()
            self._tracing.enter_context(self._trace)
            self._tracing.enter_context(self._trace.dispatches(Mode.DYGRAPH))
