"""The places in a backward graph at which gradients are seen."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from op_test_base.backend import internals
from op_test_base.core.call import flatten
from op_test_base.core.launches import Launch
from op_test_base.core.problem import Origin
from op_test_base.model.subgraph import Subgraph

import paddle


@dataclass(eq=False)
class Tap:
    junction: Junction  # of the tensor that it is on
    subgraph: Subgraph | None = None  # of which that is an input
    position: int = 0


@dataclass(eq=False)
class Junction:
    origin: Origin
    head: tuple[Subgraph, int] | None = None  # whose result the tensor is
    layer: tuple[PythonLayer, int] | None = None  # or the `PyLayer` whose output it is
    leaf: weakref.ref[Any] | None = None
    is_partial: bool = False  # a call that cannot be watched uses the tensor too
    is_hooked: bool = False
    is_cleared: bool = False
    # Of the pass that is under way: each gradient sent here, with a tap on it if it is differentiable.
    terms: list[tuple[np.ndarray, Tap | None]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)


@dataclass(eq=False)
class PythonLayer:
    inputs: list[Junction | None]
    received: set[int] = field(default_factory=set)


class Junctions:
    """`hook` is called with a junction and the total that has arrived there."""

    def __init__(self, hook: Callable[[Junction, Any], None]) -> None:
        # A junction lives as long as its node, so an address that is used again finds nothing.
        self._hook, self._known = hook, weakref.WeakValueDictionary[Any, Junction]()

    def known(self, tensor: Any) -> Junction | None:
        return self._known.get(_key(tensor))

    def of(self, tensor: Any, origin: Origin) -> Junction:
        if not (junction := self.known(tensor)):
            junction = Junction(origin, leaf=weakref.ref(tensor) if tensor.is_leaf else None)
            self._known[_key(tensor)] = junction
            internals.autograd.before_gradient(tensor, partial(self._hook, junction))
        return junction

    def among(self, values: Any, origin: Origin) -> list[Junction | None]:
        """For each tensor among them; None if it has no gradient."""
        tensors = (each for each in flatten(values) if isinstance(each, paddle.Tensor))
        return [
            None if each.stop_gradient or not each.is_dense() else self.of(each, origin) for each in tensors
        ]


def _key(tensor: Any) -> Any:
    """Two Python objects may be one tensor of the graph, and one node may have made several."""
    node = internals.autograd.node_address(tensor)
    return node if tensor.is_leaf else (node, tensor.data_ptr(), *tensor.shape)
