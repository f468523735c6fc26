"""What one call has added to the backward graph, at every order, and the backward passes through it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from op_test_base.backend import signatures
from op_test_base.core.call import Observation
from op_test_base.model.derivatives import Derivation, Differentiated
from op_test_base.model.judge import Pass
from op_test_base.operators import facts


@dataclass(eq=False)
class Subgraph:
    """Gradients enter it at its results, and leave it through a tap on each input. It holds no tensor."""

    forward: Pass
    taps: set[int] = field(default_factory=set)  # by the position of the input
    derivations: list[Derivation] = field(default_factory=list)
    has_silent_nodes: bool = False  # whose end no hook can mark
    doubt: str = ""  # why the gradients of its gradients cannot be judged
    visit: Visit | None = None  # in the backward pass that is under way

    def __post_init__(self) -> None:
        self.inputs = len(self.forward.arrays)

    def add_input(self, array: np.ndarray) -> int:
        self.forward.arrays.append(array)
        return len(self.forward.arrays) - 1

    def add_result(self) -> int:
        """Its number is none that the operator itself gives a meaning to."""
        stated, free = (
            self.forward.stated,
            facts.FREE_OUTPUTS.get(signatures.stem(self.forward.invocation.op), ()),
        )
        stated += [None] * max(1, max(free, default=0) + 2 - len(stated))
        return len(stated) - 1

    def release(self) -> None:
        """The graph may outlive the step. Paddle allows another pass only if that reads no saved value."""
        arrays = self.forward.arrays
        arrays[:] = [np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in arrays]
        if self.forward.draw:
            self.forward.draw, self.doubt = None, "its random draw was released with its graph"


@dataclass(eq=False)
class Visit:
    """The part of one backward pass that lies in a subgraph."""

    subgraph: Subgraph
    backward: Pass
    derivation: Derivation | None  # with `create_graph`
    upstream: dict[int, np.ndarray] = field(default_factory=dict)
    gradients: dict[int, np.ndarray | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # This pass may add to all of these.
        subgraph = self.subgraph
        self._derivations, self._taps = tuple(subgraph.derivations), frozenset(subgraph.taps)
        self._results = len(subgraph.forward.stated)

    @classmethod
    def of(cls, subgraph: Subgraph, step: int, is_differentiable: bool) -> Visit:
        forward = subgraph.forward
        backward = replace(
            forward,
            origin=replace(forward.origin, step=step, is_backward=True),
            arrays=list(forward.arrays),
            stated=list(forward.stated),
            launches=[],
            forward_launches=forward.launches,
            drift=None,
        )
        return cls(subgraph, backward, Derivation() if is_differentiable else None)

    @property
    def is_of_first_order(self) -> bool:
        return not self._derivations

    @property
    def is_complete(self) -> bool:
        return self.is_of_first_order and self.gradients.keys() == self._taps

    def observed(self) -> tuple[Pass, Observation]:
        """The pass as it is to be judged, with what it gave."""
        this, draw = self.backward, self.backward.draw
        this.upstream = [self.upstream.get(at) for at in range(self._results)]
        this.wrt = tuple(sorted(self.gradients or self._taps))
        this.invocation = original = (draw and draw.given()) or this.invocation
        if self._derivations:
            this.draw, this.invocation = (
                None,
                Differentiated(
                    original.op,
                    original.args,
                    original.kwargs,
                    original.constants,
                    original,
                    self.subgraph.inputs,
                    self._results,
                    self._taps,
                    self._derivations,
                    frozenset(self.upstream),
                ),
            )
        return this, Observation([], dict(self.gradients))
