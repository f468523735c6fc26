"""A call together with the gradients that were taken of it, as one function that can be differentiated."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from op_test_base.capture.invocation import Invocation
from op_test_base.core.operation import Operation

import paddle


@dataclass
class Derivation:
    """One backward pass with `create_graph`. Its upstream gradients are inputs, and its gradients results."""

    upstream: list[tuple[int, int]] = field(default_factory=list)  # a result, and an input that is sent to it
    of_inputs: dict[int, int] = field(default_factory=dict)  # by the result that the gradient becomes
    of_results: dict[int, int] = field(default_factory=dict)

    @property
    def results(self) -> set[int]:
        return {*self.of_inputs, *self.of_results}


@dataclass
class Differentiated(Invocation):
    """Of its results, only those are computed that the `heads` need; the others are None."""

    original: Any = None
    inputs: int = 0  # of the original
    results: int = 0  # in all
    differentiable: frozenset[int] = frozenset()
    derivations: Sequence[Derivation] = ()
    heads: frozenset[int] = frozenset()

    def apply(self, tensors: Sequence[Any], retype: Mapping[str, str] | None = None) -> list[Any]:
        tensors = [
            _differentiable(each) if at in self.differentiable else each for at, each in enumerate(tensors)
        ]
        results = self.original.apply(tensors[: self.inputs], retype)
        results += [None] * (self.results - len(results))
        for derivation in self._needed():
            wanted = {at: tensors[each] for at, each in derivation.of_inputs.items()}
            wanted |= {at: results[each] for at, each in derivation.of_results.items()}
            products = ((results[head] * tensors[sent]).sum() for head, sent in derivation.upstream)
            total = functools.reduce(operator.add, products)
            distinct = {id(each): each for each in wanted.values()}
            found = paddle.grad(total, list(distinct.values()), create_graph=True, allow_unused=True)
            for at, each in wanted.items():
                gradient = dict(zip(distinct, found))[id(each)]
                results[at] = each * 0 if gradient is None else gradient
        return results

    def describe(self, operands: Sequence[Any]) -> str:
        return f"the gradient of {self.original.describe(operands[: self.inputs])}"

    def operation(self, arrays: Sequence[np.ndarray]) -> Operation:
        return self.original.operation(arrays[: self.inputs])

    @property
    def is_random(self) -> bool:
        return False

    def _needed(self) -> list[Derivation]:
        needed, found = set(self.heads), list[Derivation]()
        for derivation in reversed(self.derivations):
            if needed & derivation.results:
                needed |= {head for head, _ in derivation.upstream} | set(derivation.of_results.values())
                found.insert(0, derivation)
        return found


def _differentiable(tensor: Any) -> Any:
    """A copy, since the operator may not overwrite a leaf."""
    if tensor.stop_gradient:
        tensor.stop_gradient = False
        return tensor.clone()
    return tensor
