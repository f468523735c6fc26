"""Follow the gradients of a model through Paddle's backward graph, and judge every launch on their way.

Each call is given its inputs through *taps*, nodes that launch nothing and show what passes. A hook on each
tensor, its *junction*, shows what Paddle has made of the gradients that were sent there. So all that lies
between a call's junctions and its taps is that call's work, and all between a tap and a junction is a sum.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import internals, signatures
from op_test_base.capture import drift
from op_test_base.capture.drift import on_host
from op_test_base.capture.watcher import BackwardRequest, ModelCall, Watcher
from op_test_base.core.call import flatten
from op_test_base.model import gradient_sums
from op_test_base.model.judge import Pass
from op_test_base.model.junctions import Junction, Junctions, PythonLayer, Tap
from op_test_base.model.subgraph import Subgraph, Visit
from op_test_base.model.walks import Walks
from op_test_base.operators import facts

_HOOKED = "a hook of the model's changes a gradient that is differentiated again"
_PARTIAL = "a gradient reaches it from a call that cannot be watched"


class GradientFlow:
    def __init__(self, watcher: Watcher, under_way: Walks, cpu_run: drift.SampleReader) -> None:
        self._watcher, self._under_way, self._cpu_run = watcher, under_way, cpu_run
        self._junctions = Junctions(self._on_junction)
        self._python_layer: PythonLayer | None = None

    def tap_inputs(self, made: ModelCall, this: Pass) -> tuple[Subgraph, dict[int, Any]]:
        """Before the call. Also gives the tapped tensors, by the `id` of the originals."""
        op, subgraph, tapped = made.invocation.op, Subgraph(this), {}
        overwritten = facts.OVERWRITTEN.get(signatures.stem(op), 0) if signatures.is_in_place(op) else None
        for at in () if signatures.is_update(op) else made.sources:
            tensor = made.tensors[at]
            if dtypes.is_inexact(this.arrays[at].dtype) and not (at == overwritten and tensor.is_leaf):
                tap = Tap(self._junctions.of(tensor, this.origin), subgraph, at)
                tapped[id(tensor)] = internals.autograd.tapped(
                    tensor, partial(self._on_tap, tap), at == overwritten
                )
                subgraph.taps.add(at)
        return subgraph, tapped

    def follow(self, subgraph: Subgraph, results: dict[int, Any]) -> None:
        """These tensors, by their number, are results of the subgraph."""
        for at, tensor in results.items():
            junction = self._junctions.of(tensor, subgraph.forward.origin)
            junction.head = junction.head or (subgraph, at)
        nodes = internals.autograd.nodes_behind(results.values(), internals.autograd.hooked_nodes)
        for node in nodes:
            hook = partial(self._on_node, weakref.ref(subgraph))
            if not (signatures.takes_no_list(node.name()) and internals.autograd.after_gradient(node, hook)):
                subgraph.has_silent_nodes = True

    def note_unwatched_use(self, values: Any) -> None:
        for junction in filter(None, self._junctions_of(values)):
            junction.is_partial = True

    def differentiate(self, request: BackwardRequest) -> Any:
        with self._watcher.busy():
            walk = self._under_way.begin(request)
            upstream = list(map(self._send_to_root, request.roots, request.upstream))
        try:
            result = request.run(upstream)
        except BaseException as error:
            with self._watcher.busy():
                self._under_way.abandon(walk, error)
            raise
        with self._watcher.busy():
            self._under_way.cut()
            for target, total in zip(request.targets or (), result or ()):
                self._on_target(target, total)
            self._under_way.end(walk)
        return result

    def python_layer(self, apply: Callable[[], Any], arguments: Any) -> Any:
        with self._watcher.busy():
            layer = PythonLayer(self._junctions_of(arguments))
        result = apply()
        with self._watcher.busy():
            for at, junction in enumerate(self._junctions_of(result)):
                if junction and not junction.head:
                    junction.layer = layer, at
        return result

    def python_backward(self, backward: Callable[[], Any], upstream: Any) -> Any:
        """Its calls are judged like any others. What it returns is sent on."""
        layer, self._python_layer = self._python_layer, None
        if not (layer and self._under_way.walks):
            return backward()
        with self._watcher.busy():
            fills = self._under_way.cut(takes=facts.FILLS_GRADIENTS)
            unused = [on_host(each) for at, each in enumerate(flatten(upstream)) if at not in layer.received]
            if fills and (filled := [each.ravel() for each in unused if each is not None]):
                self._under_way.check_sum(self._watcher.position.origin(), [], np.concatenate(filled), fills)
            layer.received.clear()
        self._under_way.leave()
        try:
            result = backward()
        except BaseException:
            self._under_way.leave()
            raise
        with self._watcher.busy():
            self._under_way.interrupt()
            if len(gradients := flatten(result)) != len(layer.inputs):
                for junction in filter(None, layer.inputs):
                    junction.is_partial = True
                return result
            sent = (self._send(to, each) if to else each for to, each in zip(layer.inputs, gradients))
            return _refilled(result, sent)

    def register_hook(self, tensor: Any, register: Callable[[], Any]) -> Any:
        """Ours come before and after the model's own, which may change the gradient."""
        with self._watcher.busy():
            (junction,) = self._junctions_of(tensor)
        handle = register()
        if junction:
            junction.is_hooked = True
            internals.autograd.before_gradient(tensor, partial(self._after_hook, junction))
        return handle

    def cleared(self, tensor: Any) -> None:
        if junction := self._junctions.known(tensor):
            junction.is_cleared = True

    def _junctions_of(self, values: Any) -> list[Junction | None]:
        return self._junctions.among(values, self._watcher.position.origin())

    def _send_to_root(self, root: Any, upstream: Any) -> Any:
        (junction,) = self._junctions_of(root)
        if junction and upstream is not None:
            upstream = self._send(junction, upstream)
        elif junction and (like := on_host(root)) is not None:
            self._add_term(junction, np.ones_like(like), None)
            self._under_way.watch(gradient_sums.pass_of([junction.terms[-1][0]], junction.origin, "root"))
        if junction:
            self._under_way.launches.expect_fill(junction.launches, is_copy=upstream is not None)
        return upstream

    def _send(self, junction: Junction, gradient: Any, array: np.ndarray | None = None) -> Any:
        """Returns what Paddle is to go on with."""
        if (array := on_host(gradient) if array is None else array) is None:
            return gradient
        tap = None
        if self._is_differentiable(gradient):
            tap = Tap(self._junctions.of(gradient, junction.origin))
            gradient = internals.autograd.tapped(gradient, partial(self._on_tap, tap))
        self._add_term(junction, array, tap)
        # The gradient of a gradient also reaches a result from inside its own subgraph.
        if len(junction.terms) > 1 or (junction.head and junction.head[0].derivations):
            self._under_way.launches.expect_sum(junction.launches)
            self._under_way.watch_sum(array, junction.origin, gradient)
        return gradient

    def _add_term(self, junction: Junction, array: np.ndarray, tap: Tap | None) -> None:
        junction.terms.append((array, tap))
        self._under_way.walks[-1].junctions.add(junction)

    def _is_differentiable(self, gradient: Any) -> bool:
        return (
            self._under_way.walks[-1].request.is_differentiable
            and gradient.is_dense()
            and not gradient.stop_gradient
        )

    @property
    def _is_listening(self) -> bool:
        return bool(self._under_way.walks) and not (
            self._watcher.is_busy or self._watcher.stopper.has_stopped
        )

    def _on_tap(self, tap: Tap, gradient: Any) -> Any:
        if not self._is_listening:
            return gradient
        with self._watcher.busy():
            visit, array = tap.subgraph and tap.subgraph.visit, on_host(gradient)
            self._under_way.cut(before=visit)
            if visit:
                visit.gradients[tap.position] = array
                if visit.derivation and array is not None and self._is_differentiable(gradient):
                    visit.derivation.of_inputs[at := visit.subgraph.add_result()] = tap.position
                    self.follow(visit.subgraph, {at: gradient})
                if visit.is_complete:
                    draw, upstream = visit.backward.draw, visit.upstream.get(0)
                    self._under_way.finish(visit)
                    if draw and upstream is not None and array is not None:
                        draw.after_backward(upstream, gradient)
                        array = None
            return self._send(tap.junction, gradient, array)

    def _on_node(self, held: weakref.ref[Subgraph]) -> None:
        if self._is_listening and (subgraph := held()):
            with self._watcher.busy():
                self._under_way.cut(after=subgraph.visit)

    def _on_junction(self, junction: Junction, total: Any) -> None:
        if self._is_listening:
            with self._watcher.busy():
                self._arrive(junction, total)
                if junction.leaf and not junction.is_hooked:
                    self._under_way.expect_accumulation(junction, total)

    def _after_hook(self, junction: Junction, changed: Any) -> None:
        if not self._is_listening:
            return
        with self._watcher.busy():
            self._under_way.interrupt()
            if junction.leaf:
                self._under_way.expect_accumulation(junction, changed)
            elif (
                junction.head
                and (visit := junction.head[0].visit)
                and (array := on_host(changed)) is not None
            ):
                if visit.derivation or not visit.is_of_first_order:
                    visit.subgraph.doubt = _HOOKED
                visit.upstream[junction.head[1]] = array
                self._under_way.launches.open(visit)
                self._under_way.watch(visit.backward, is_new=False)

    def _on_target(self, target: Any, total: Any) -> None:
        """What `paddle.grad` returns. It runs no hook of a tensor at which the pass ends."""
        if total is None or not (junction := self._junctions.known(target)):
            return
        if junction.terms:
            self._arrive(junction, total)
        if not (junction.head and self._is_differentiable(total)):
            return
        subgraph, at = junction.head
        if (visit := subgraph.visit or self._under_way.visited(subgraph)) and visit.derivation:
            visit.derivation.of_results[number := subgraph.add_result()] = at
            self.follow(subgraph, {number: total})

    def _arrive(self, junction: Junction, total: Any) -> None:
        """Paddle has added up what was sent to a tensor, and turns to the node that made it."""
        subgraph, at = junction.head or (None, 0)
        is_derived = bool(subgraph and subgraph.derivations)
        if junction.layer:
            loose = self._under_way.cut(leaves=facts.FILLS_GRADIENTS)
        else:
            takes = facts.PRECEDES_A_GRADIENT if is_derived else facts.FILLS_GRADIENTS
            loose = self._under_way.cut(takes=takes if subgraph else None)
        (terms, launches), junction.terms, junction.launches = (junction.terms, junction.launches), [], []
        arrays = [array for array, _ in terms]
        got = on_host(total) if subgraph or launches or len(terms) > 1 else None
        if got is not None and not is_derived and (launches or len(terms) > 1 or junction.is_partial):
            self._under_way.check_sum(junction.origin, arrays, got, launches, junction.is_partial)
        if junction.layer:
            self._python_layer = junction.layer[0]
            self._python_layer.received.add(junction.layer[1])
        if not subgraph:
            self._follow_sum(junction, terms, total)
            return
        visit = subgraph.visit or self._under_way.open(subgraph)
        visit.backward.launches += loose + launches * is_derived
        if is_derived and got is not None and arrays and not gradient_sums.is_sum(arrays, got):
            # The rest has come from the subgraph's own nodes.
            visit.upstream[at] = dtypes.narrow(gradient_sums.total_of(arrays), got.dtype)
        elif got is not None and (arrays or (not is_derived and not _is_filled_in(visit, junction))):
            visit.upstream[at] = got
        if junction.is_partial and (is_derived or visit.derivation):
            subgraph.doubt = _PARTIAL
        if visit.derivation:
            visit.derivation.upstream += [(at, self._as_input(subgraph, *term)) for term in terms]
        name, step = (
            self._cpu_run.names.of_backward(f"{subgraph.forward.name} {at}"),
            visit.backward.origin.step,
        )
        if visit.backward.drift is None:
            visit.backward.drift = self._cpu_run.drift(step, name, got)
        self._under_way.launches.open(visit)
        self._under_way.watch(visit.backward, is_new=False)

    def _as_input(self, subgraph: Subgraph, array: np.ndarray, tap: Tap | None) -> int:
        position = subgraph.add_input(array)
        if tap:
            tap.subgraph, tap.position = subgraph, position
            subgraph.taps.add(position)
        return position

    def _follow_sum(self, junction: Junction, terms: list[tuple[np.ndarray, Tap | None]], total: Any) -> None:
        """A differentiable sum that belongs to no call is a call of its own."""
        if len(terms) > 1 and self._is_differentiable(total):
            forward = gradient_sums.pass_of([array for array, _ in terms], junction.origin, "sum")
            subgraph = Subgraph(replace(forward, arrays=[], likely_kernels=None))
            for term in terms:
                self._as_input(subgraph, *term)
            subgraph.inputs = len(terms)
            self.follow(subgraph, {0: total})


def _is_filled_in(visit: Visit, junction: Junction) -> bool:
    """Whether Paddle has made zeros for an output that nothing used. They are then the call's own work."""
    return not junction.is_partial and any(
        each.kernel in facts.FILLS_GRADIENTS for each in visit.backward.launches
    )


def _refilled(like: Any, values: Any) -> Any:
    return (
        type(like)(_refilled(each, values) for each in like)
        if isinstance(like, (list, tuple))
        else next(values)
    )
