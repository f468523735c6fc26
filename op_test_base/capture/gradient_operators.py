"""Run a program's gradient operators as the backward passes of their forward operators.

What passes between the two, such as a mask or saved statistics, has the plugin's own format. So only the
pair can be held against the CPU, just as in dygraph.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from op_test_base.backend import internals
from op_test_base.core.call import flatten
from op_test_base.operators import facts

import paddle

_ENDING = "_grad"
_PREPARING = facts.Names(r"builtin\.combine pd_op\.(full|full_int_array|reshape|flatten)")


class GradientOperators:
    def __init__(self, ops: Sequence[Any]) -> None:
        self._forwards: dict[int, list[Any]] = {}  # of each gradient operator, those that it may belong to
        self._wanted: dict[int, set[int]] = defaultdict(set)  # of each of those, the operands with a gradient
        self._made: dict[int, tuple[list[Any], Sequence[Any]]] = {}
        earlier: dict[str, list[Any]] = defaultdict(list)
        for op in ops:
            name = op.name().rstrip("_")
            if forwards := [each for each in earlier[name.removesuffix(_ENDING)] if _belongs(op, each)]:
                self._forwards[op.id()] = forwards
                for each in forwards:
                    self._wanted[each.id()].update(_operands_of_results(op, each).values())
            if not name.endswith(_ENDING):
                earlier[name].append(op)

    def results(self, op: Any, given: list[Any], call: Callable[[list[Any]], Sequence[Any]]) -> Sequence[Any]:
        """`call` runs the operator itself."""
        if self._forwards and op.id() in self._forwards:
            return self._gradients(op, given)
        if not (self._wanted and op.id() in self._wanted):
            return call(given)
        leaves = [
            _each(_leaf, each) if at in self._wanted[op.id()] else each for at, each in enumerate(given)
        ]
        operands = [_each(_overwritable, leaves[0]), *leaves[1:]] if op.name().endswith("_") else leaves
        with paddle.set_grad_enabled(True):
            outputs = call(operands)
        self._made[op.id()] = leaves, outputs
        return [_each(paddle.Tensor.detach, each) for each in outputs]

    def _gradients(self, op: Any, given: list[Any]) -> list[Any]:
        """Any forward operator that agrees with all that the gradient's is given will do."""
        for forward in self._forwards[op.id()]:
            leaves, outputs = self._made[forward.id()]
            pairs = [
                (output, upstream)
                for operand, result in _results_of_operands(op, forward).items()
                if given[operand] is not None and result < len(outputs)
                for output, upstream in zip(flatten(outputs[result]), flatten(given[operand]))
                if not output.stop_gradient
            ]
            if all(output.shape == upstream.shape for output, upstream in pairs):
                break
        wanted = {result: leaves[operand] for result, operand in _operands_of_results(op, forward).items()}
        sources = [each for each in flatten(list(wanted.values())) if not each.stop_gradient]
        heads, upstream = map(list, zip(*pairs))
        found = dict(zip(map(id, sources), paddle.grad(heads, sources, upstream, True, allow_unused=True)))

        def gradient(leaf: Any) -> Any:
            return paddle.zeros_like(leaf) if (each := found.get(id(leaf))) is None else each.detach()

        return [_each(gradient, wanted.get(at)) for at in range(op.num_results())]


def _belongs(op: Any, forward: Any) -> bool:
    if not (op.name().rstrip("_").endswith(_ENDING) and _agree(op, forward)):
        return False
    named = dict(zip(forward.get_input_names(), forward.operands_source()))
    named |= dict(zip(forward.get_output_names(), forward.results()))
    return all(
        any(_is_same(value, other) for other in ([named[name]] if name in named else named.values()))
        for name, value in zip(op.get_input_names(), op.operands_source())
        if value.initialized() and not name.endswith(_ENDING)
    )


def _is_same(one: Any, other: Any) -> bool:
    """A program may prepare an operand a second time for the gradient."""
    if not other.initialized() or one.is_same(other):
        return other.initialized()
    first, second = one.get_defining_op(), other.get_defining_op()
    if not (first and second and first.name() == second.name() and first.name() in _PREPARING):
        return False
    if not _agree(first, second) or first.num_operands() != second.num_operands():
        return False
    return all(map(_is_same, first.operands_source(), second.operands_source()))


def _agree(one: Any, other: Any) -> bool:
    """In the attributes that both have."""
    ours, theirs = one.attrs(), other.attrs()
    names = () if one.name().startswith("builtin.") else one.get_attr_names()
    return all(str(ours[name]) == str(theirs[name]) for name in names if name in theirs)


def _operands_of_results(op: Any, forward: Any) -> dict[int, int]:
    """For each result of a gradient operator that is used, the forward operand that it is the gradient of."""
    found = _matched(op.get_output_names(), forward.get_input_names())
    return {at: operand for at, operand in found.items() if op.result(at).initialized()}


def _results_of_operands(op: Any, forward: Any) -> dict[int, int]:
    return _matched(op.get_input_names(), forward.get_output_names())


def _matched(gradients: list[str], names: list[str]) -> dict[int, int]:
    """By name, and else in order."""
    stems = {at: name.removesuffix(_ENDING) for at, name in enumerate(gradients) if name.endswith(_ENDING)}
    return {at: names.index(stem) if stem in names else turn for turn, (at, stem) in enumerate(stems.items())}


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_each(change, each) for each in value]
    return change(value) if isinstance(value, paddle.Tensor) else value


def _leaf(tensor: Any) -> Any:
    leaf = tensor.detach()
    leaf.stop_gradient = not (leaf.is_floating_point() or leaf.is_complex())
    return leaf


def _overwritable(tensor: Any) -> Any:
    """A leaf is not."""
    return tensor if tensor.stop_gradient else internals.autograd.tapped(tensor, lambda gradient: gradient)
