"""Follow the gradients of a model through Paddle's backward graph, and judge every launch on their way.

Each call is given its inputs through *taps*, nodes that launch nothing and show what passes. A hook on each
tensor, its *junction*, shows what Paddle has made of the gradients that were sent there. So all that lies
between a call's junctions and its taps is that call's work, and all between a tap and a junction is a sum.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import internals, signatures
from op_test_base.capture import drift
from op_test_base.capture.drift import on_host
from op_test_base.capture.watcher import BackwardRequest, ModelCall, Watcher
from op_test_base.core.call import flatten
from op_test_base.core.launches import Launch
from op_test_base.core.problem import Origin
from op_test_base.model import gradient_sums
from op_test_base.model.backward_launches import BackwardLaunches
from op_test_base.model.judge import Judge, Pass
from op_test_base.model.ledger import Ledger
from op_test_base.model.random_draws import HIDDEN
from op_test_base.model.subgraph import Subgraph, Visit
from op_test_base.operators import facts

import paddle

_HOOKED = "a hook of the model's changes a gradient that is differentiated again"
_PARTIAL = "a gradient reaches it from a call that cannot be watched"


@dataclass(eq=False)
class _Tap:
    junction: _Junction  # of the tensor that it is on
    subgraph: Subgraph | None = None  # of which that is an input
    position: int = 0


@dataclass(eq=False)
class _Junction:
    origin: Origin
    head: tuple[Subgraph, int] | None = None  # whose result the tensor is
    layer: tuple[_PythonLayer, int] | None = None  # or the `PyLayer` whose output it is
    leaf: weakref.ref[Any] | None = None
    is_partial: bool = False  # a call that cannot be watched uses the tensor too
    is_hooked: bool = False
    is_cleared: bool = False
    # Of the pass that is under way: each gradient sent here, with a tap on it if it is differentiable.
    terms: list[tuple[np.ndarray, _Tap | None]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)


@dataclass(eq=False)
class _PythonLayer:
    inputs: list[_Junction | None]
    received: set[int] = field(default_factory=set)


@dataclass(eq=False)
class _Walk:
    """One backward pass. Under `recompute`, one runs inside another."""

    request: BackwardRequest
    visits: list[Visit] = field(default_factory=list)
    junctions: set[_Junction] = field(default_factory=set)


class GradientFlow:
    def __init__(self, watcher: Watcher, judge: Judge, ledger: Ledger, cpu_run: drift.SampleReader) -> None:
        self._watcher, self._judge, self._ledger, self._cpu_run = watcher, judge, ledger, cpu_run
        self._launches = BackwardLaunches(ledger)
        # A junction lives as long as its node, so an address that is used again finds nothing.
        self._junctions = weakref.WeakValueDictionary[Any, _Junction]()
        self._walks: list[_Walk] = []
        self._deferred: list[Visit] = []  # their references need a `paddle.grad`, of which only one can run
        self._latest: Pass | None = None
        self._python_layer: _PythonLayer | None = None
        self._accumulating: Callable[[], None] | None = None

    @property
    def is_in_a_pass(self) -> bool:
        return bool(self._walks)

    def tap_inputs(self, made: ModelCall, this: Pass) -> tuple[Subgraph, dict[int, Any]]:
        """Before the call. Also gives the tapped tensors, by the `id` of the originals."""
        op, subgraph, tapped = made.invocation.op, Subgraph(this), {}
        overwritten = facts.OVERWRITTEN.get(signatures.stem(op), 0) if signatures.is_in_place(op) else None
        for at in () if signatures.is_update(op) else made.sources:
            tensor = made.tensors[at]
            if dtypes.is_inexact(this.arrays[at].dtype) and not (at == overwritten and tensor.is_leaf):
                tap = _Tap(self._junction(tensor, this.origin), subgraph, at)
                tapped[id(tensor)] = internals.autograd.tapped(
                    tensor, partial(self._on_tap, tap), at == overwritten
                )
                subgraph.taps.add(at)
        return subgraph, tapped

    def follow(self, subgraph: Subgraph, results: dict[int, Any]) -> None:
        """These tensors, by their number, are results of the subgraph."""
        for at, tensor in results.items():
            junction = self._junction(tensor, subgraph.forward.origin)
            junction.head = junction.head or (subgraph, at)
        nodes = internals.autograd.nodes_behind(results.values(), internals.autograd.hooked_nodes)
        subgraph.has_inner_sums |= len(nodes) > 1 or bool(subgraph.visit)
        for node in nodes:
            hook = partial(self._on_node, weakref.ref(subgraph))
            if not (signatures.takes_no_list(node.name()) and internals.autograd.after_gradient(node, hook)):
                subgraph.has_silent_nodes = True

    def note_unwatched_use(self, values: Any) -> None:
        for junction in filter(None, self._junctions_of(values)):
            junction.is_partial = True

    def differentiate(self, request: BackwardRequest) -> Any:
        with self._watcher.busy():
            self.interrupt()
            self._walks.append(walk := _Walk(request))
            upstream = list(map(self._send_to_root, request.roots, request.upstream))
        try:
            result = request.run(upstream)
        except BaseException as error:
            with self._watcher.busy():
                self._abandon(walk, error)
            raise
        with self._watcher.busy():
            self._cut()
            for target, total in zip(request.targets or (), result or ()):
                self._on_target(target, total)
            for visit in walk.visits:
                self._finish(visit)
            self._close(walk)
        return result

    def interrupt(self) -> None:
        """The model's own code runs now, perhaps inside a backward pass."""
        if self._walks:
            self._cut(goes_on=True)
        else:
            self._ledger.sweep()

    def resume(self) -> None:
        if self._walks and self._latest:
            self._judge.watch(self._latest)

    def python_layer(self, apply: Callable[[], Any], arguments: Any) -> Any:
        with self._watcher.busy():
            layer = _PythonLayer(self._junctions_of(arguments))
        result = apply()
        with self._watcher.busy():
            for at, junction in enumerate(self._junctions_of(result)):
                if junction and not junction.head:
                    junction.layer = layer, at
        return result

    def python_backward(self, backward: Callable[[], Any], upstream: Any) -> Any:
        """Its calls are judged like any others. What it returns is sent on."""
        layer, self._python_layer = self._python_layer, None
        if not (layer and self._walks):
            return backward()
        with self._watcher.busy():
            fills = self._cut(takes=facts.FILLS_GRADIENTS)
            unused = [on_host(each) for at, each in enumerate(flatten(upstream)) if at not in layer.received]
            if fills and (filled := [each.ravel() for each in unused if each is not None]):
                self._check_sum(self._watcher.position.origin(), [], np.concatenate(filled), fills)
            layer.received.clear()
        self._latest = None  # an error from here on is in the model's own code, or in a call that reports it
        self._judge.leave()
        try:
            result = backward()
        except BaseException:
            self._latest = None
            raise
        with self._watcher.busy():
            self.interrupt()
            if len(gradients := flatten(result)) != len(layer.inputs):
                for junction in filter(None, layer.inputs):
                    junction.is_partial = True
                return result
            sent = (self._send(*pair) if pair[0] else pair[1] for pair in zip(layer.inputs, gradients))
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
        if junction := self._junctions.get(_key(tensor)):
            junction.is_cleared = True

    def _junction(self, tensor: Any, origin: Origin) -> _Junction:
        if not (junction := self._junctions.get(key := _key(tensor))):
            junction = self._junctions[key] = _Junction(
                origin, leaf=weakref.ref(tensor) if tensor.is_leaf else None
            )
            internals.autograd.before_gradient(tensor, partial(self._on_junction, junction))
        return junction

    def _junctions_of(self, values: Any) -> list[_Junction | None]:
        """For each tensor among them."""
        origin, tensors = self._watcher.position.origin(), flatten(values)
        return [
            None if each.stop_gradient or not each.is_dense() else self._junction(each, origin)
            for each in tensors
            if isinstance(each, paddle.Tensor)
        ]

    def _send_to_root(self, root: Any, upstream: Any) -> Any:
        (junction,) = self._junctions_of(root)
        if junction and upstream is not None:
            upstream = self._send(junction, upstream)
        elif junction and (like := on_host(root)) is not None:
            self._add_term(junction, np.ones_like(like), None)
            self._watch(gradient_sums.pass_of([junction.terms[-1][0]], junction.origin, "root"))
        if junction:
            self._launches.expect_fill(junction.launches, is_copy=upstream is not None)
        return upstream

    def _send(self, junction: _Junction, gradient: Any, array: np.ndarray | None = None) -> Any:
        """Returns what Paddle is to go on with."""
        if (array := on_host(gradient) if array is None else array) is None:
            return gradient
        tap = None
        if self._is_differentiable(gradient):
            tap = _Tap(self._junction(gradient, junction.origin))
            gradient = internals.autograd.tapped(gradient, partial(self._on_tap, tap))
        self._add_term(junction, array, tap)
        # The gradient of a gradient also reaches a result from inside its own subgraph.
        if len(junction.terms) > 1 or (junction.head and junction.head[0].derivations):
            self._launches.expect_sum(junction.launches)
            this = gradient_sums.pass_of([array, array], junction.origin, "sum")
            # Paddle adds sparse gradients with code of its own, which crashes on a plugin's device.
            self._watch(this if gradient.is_dense() else replace(this, likely_kernels=[]))
        return gradient

    def _add_term(self, junction: _Junction, array: np.ndarray, tap: _Tap | None) -> None:
        junction.terms.append((array, tap))
        self._walks[-1].junctions.add(junction)

    def _is_differentiable(self, gradient: Any) -> bool:
        return (
            self._walks[-1].request.is_differentiable and gradient.is_dense() and not gradient.stop_gradient
        )

    @property
    def _is_listening(self) -> bool:
        return bool(self._walks) and not (self._watcher.is_busy or self._watcher.stopper.has_stopped)

    def _on_tap(self, tap: _Tap, gradient: Any) -> Any:
        if not self._is_listening:
            return gradient
        with self._watcher.busy():
            visit, array = tap.subgraph and tap.subgraph.visit, on_host(gradient)
            self._cut(before=visit)
            if visit:
                visit.gradients[tap.position] = array
                if visit.derivation and array is not None and self._is_differentiable(gradient):
                    visit.derivation.of_inputs[at := visit.subgraph.add_result()] = tap.position
                    self.follow(visit.subgraph, {at: gradient})
                if visit.is_complete:
                    draw, upstream = visit.backward.draw, visit.upstream.get(0)
                    self._finish(visit)
                    if draw and upstream is not None and array is not None:
                        draw.after_backward(upstream, gradient)
                        array = None
            return self._send(tap.junction, gradient, array)

    def _on_node(self, held: weakref.ref[Subgraph]) -> None:
        if self._is_listening and (subgraph := held()):
            with self._watcher.busy():
                self._cut(after=subgraph.visit)

    def _on_junction(self, junction: _Junction, total: Any) -> None:
        if self._is_listening:
            with self._watcher.busy():
                self._arrive(junction, total)
                if junction.leaf and not junction.is_hooked:
                    self._expect_accumulation(junction, total)

    def _after_hook(self, junction: _Junction, changed: Any) -> None:
        if not self._is_listening:
            return
        with self._watcher.busy():
            self.interrupt()
            if junction.leaf:
                self._expect_accumulation(junction, changed)
            elif (
                junction.head
                and (visit := junction.head[0].visit)
                and (array := on_host(changed)) is not None
            ):
                if visit.derivation or not visit.is_of_first_order:
                    visit.subgraph.doubt = _HOOKED
                visit.upstream[junction.head[1]] = array
                self._launches.open(visit)
                self._watch(visit.backward, is_new=False)

    def _on_target(self, target: Any, total: Any) -> None:
        """What `paddle.grad` returns. It runs no hook of a tensor at which the pass ends."""
        if total is None or not (junction := self._junctions.get(_key(target))):
            return
        if junction.terms:
            self._arrive(junction, total)
        if junction.head and (visit := junction.head[0].visit or self._visited(junction.head[0])):
            if visit.derivation and self._is_differentiable(total):
                visit.derivation.of_results[at := visit.subgraph.add_result()] = junction.head[1]
                self.follow(visit.subgraph, {at: total})

    def _visited(self, subgraph: Subgraph) -> Visit | None:
        return next((each for each in reversed(self._walks[-1].visits) if each.subgraph is subgraph), None)

    def _arrive(self, junction: _Junction, total: Any) -> None:
        """Paddle has added up what was sent to a tensor, and turns to the node that made it."""
        subgraph, at = junction.head or (None, 0)
        is_derived = bool(subgraph and subgraph.derivations)
        takes = (
            facts.SUMS_GRADIENTS
            if is_derived
            else facts.FILLS_GRADIENTS
            if subgraph or junction.layer
            else None
        )
        loose = self._cut(takes=takes) if not junction.layer else self._cut(leaves=takes)
        (terms, launches), junction.terms, junction.launches = (junction.terms, junction.launches), [], []
        arrays = [array for array, _ in terms]
        got = on_host(total) if subgraph or launches or len(terms) > 1 else None
        if got is not None and not is_derived and (launches or len(terms) > 1 or junction.is_partial):
            self._check_sum(junction.origin, arrays, got, launches, junction.is_partial)
        if junction.layer:
            self._python_layer = junction.layer[0]
            self._python_layer.received.add(junction.layer[1])
        if not subgraph:
            self._follow_sum(junction, terms, total)
            return
        visit = subgraph.visit or self._open(subgraph)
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
        self._launches.open(visit)
        self._watch(visit.backward, is_new=False)

    def _open(self, subgraph: Subgraph) -> Visit:
        walk = self._walks[-1]
        visit = subgraph.visit = Visit.of(
            subgraph, self._watcher.position.step, walk.request.is_differentiable
        )
        walk.visits.append(visit)
        self._watch(visit.backward)
        return visit

    def _as_input(self, subgraph: Subgraph, array: np.ndarray, tap: _Tap | None) -> int:
        position = subgraph.add_input(array)
        if tap:
            tap.subgraph, tap.position = subgraph, position
            subgraph.taps.add(position)
        return position

    def _follow_sum(
        self, junction: _Junction, terms: list[tuple[np.ndarray, _Tap | None]], total: Any
    ) -> None:
        """A differentiable sum that belongs to no call is a call of its own."""
        if len(terms) > 1 and self._is_differentiable(total):
            forward = gradient_sums.pass_of([array for array, _ in terms], junction.origin, "sum")
            subgraph = Subgraph(replace(forward, arrays=[], likely_kernels=None))
            for term in terms:
                self._as_input(subgraph, *term)
            subgraph.inputs = len(terms)
            self.follow(subgraph, {0: total})

    def _expect_accumulation(self, junction: _Junction, total: Any) -> None:
        """Paddle is about to add the total to the gradient that a leaf already has."""
        leaf = junction.leaf and junction.leaf()
        was_cleared, junction.is_cleared = junction.is_cleared, False
        if leaf is None or self._walks[-1].request.targets is not None:
            return
        if was_cleared or (before := on_host(internals.autograd.stored_gradient(leaf))) is None:
            return
        terms, launches = [before, *filter(lambda each: each is not None, [on_host(total)])], list[Launch]()

        def check() -> None:
            if launches and (got := on_host(internals.autograd.stored_gradient(leaf))) is not None:
                self._check_sum(junction.origin, terms, got, launches)  # type: ignore[arg-type]

        self._accumulating = check
        self._launches.expect_sum(launches)
        this = gradient_sums.pass_of([before, before], junction.origin, "sum")
        self._watch(this if total.is_dense() else replace(this, likely_kernels=[]))

    def _check_sum(
        self,
        origin: Origin,
        terms: list[np.ndarray],
        got: np.ndarray,
        launches: list[Launch],
        is_partial: bool = False,
    ) -> None:
        origin = replace(origin, step=self._watcher.position.step)
        this = gradient_sums.pass_of(terms or [np.zeros_like(got)], origin, f"sum {origin.where}")
        this.launches = launches
        self._judge.begin(this)
        point = self._judge.settle_by(this, lambda: gradient_sums.checked(self._judge, this, got, is_partial))
        self._ledger.write(point)

    def _finish(self, visit: Visit) -> None:
        subgraph = visit.subgraph
        if subgraph.visit is not visit:
            return
        subgraph.visit = None
        self._launches.close(visit)
        if visit.derivation:
            subgraph.derivations.append(visit.derivation)
        if visit.is_of_first_order:
            self._settle(visit)
        else:
            self._deferred.append(visit)
        if not self._walks[-1].request.keeps_graph:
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

    def _abandon(self, walk: _Walk, error: BaseException) -> None:
        launches = self._ledger.take()
        is_the_models = not isinstance(error, Exception) or "\nAt:\n" in str(
            error
        )  # as pybind11 passes it on
        visit = next((each for each in reversed(walk.visits) if each.subgraph.visit), None)
        try:
            if self._latest and not (is_the_models or self._watcher.stopper.has_stopped):
                this = visit.observed()[0] if visit and visit.backward is self._latest else self._latest
                self._judge.raised(replace(this, launches=this.launches + launches), error)  # type: ignore[arg-type]
            for each in filter(lambda each: each.subgraph.visit is each, walk.visits):
                self._ledger.leave_unjudged(each.backward.launches, "its backward pass ended in an error")
        finally:
            for each in walk.visits:
                each.subgraph.visit = None
            self._launches.forget()
            self._accumulating = None
            self._deferred.clear()
            self._close(walk)

    def _close(self, walk: _Walk) -> None:
        self._walks.remove(walk)
        for junction in walk.junctions:
            self._ledger.leave_unjudged(
                junction.launches, "Paddle did not show the sum of gradients that it made"
            )
            junction.terms, junction.launches = [], []
        if not self._walks:
            deferred, self._deferred, self._latest = self._deferred, [], None
            for visit in deferred:
                self._settle(visit)
            self._judge.leave()

    def _cut(self, **how: Any) -> list[Launch]:
        taken = self._launches.cut(**how)
        check, self._accumulating = self._accumulating, None
        if check:
            check()
        return taken

    def _watch(self, this: Pass, is_new: bool = True) -> None:
        self._latest = this
        (self._judge.begin if is_new else self._judge.watch)(this)


def _key(tensor: Any) -> Any:
    """Two Python objects may be one tensor of the graph, and one node may have made several."""
    node = internals.autograd.node_address(tensor)
    return node if tensor.is_leaf else (node, tensor.data_ptr(), *tensor.shape)


def _is_filled_in(visit: Visit, junction: _Junction) -> bool:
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
