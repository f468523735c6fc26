"""Follow a running model call by call, forward and backward. The recorder and the live check build on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from op_test_base.backend import Device, internals, signatures
from op_test_base.backend.modes.dygraph import inside_grad
from op_test_base.backend.trace import Trace
from op_test_base.capture import precision
from op_test_base.capture.invocation import Encoder, Invocation, Unwritable, outputs_of
from op_test_base.capture.position import Position
from op_test_base.core.launches import Launch
from op_test_base.core.vocabulary import Mode
from op_test_base.operators import facts

import paddle

Function = Callable[..., Any]
_MOST_NODES = 64  # that one call adds to the backward graph


@dataclass
class ModelCall:
    """A call that the model is making."""

    invocation: Invocation
    function: Function
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Any]
    attributes: set[int]  # the tensors that stand for a shape or an attribute
    # The backward node of each input whose gradient is computed, from before the call could replace it.
    sources: dict[int, int] = field(default_factory=dict)
    half: str | None = None  # the dtype that the CPU imitates
    result: Any = None
    outputs: list[Any] = field(default_factory=list)  # None where the result is no tensor with elements
    launches: list[Launch] = field(default_factory=list)

    def updated(self) -> frozenset[int]:
        """The inputs that the call has overwritten: it gives them back, and not as a view."""
        op = self.invocation.op
        is_in_place = op == signatures.SETITEM or (op.endswith("_") and op not in signatures.METHODS)
        if not is_in_place and (not self.launches or any(launch.view for launch in self.launches)):
            return frozenset()
        addresses = {output.data_ptr() for output in self.outputs if output is not None} - {0}
        return frozenset(
            at
            for at, tensor in enumerate(self.tensors)
            if tensor.data_ptr() in addresses or tensor is self.result
        )


class BackwardObserver:
    """Is told of one call's part in each backward pass. It must hold no tensor: the graph holds it."""

    def receive(self, output: int, upstream: Any) -> None:
        """Before the call's gradient kernels run."""

    def launched(self, launches: list[Launch]) -> None:
        """After some of them have run."""

    def returned(self, gradients: dict[int, Any]) -> None:
        """By input, where Paddle lets them be told apart from those of other calls."""


class Watcher:
    def __init__(self, device: Device, most_steps: int | None = None) -> None:
        self.device, self.position = device, Position(most_steps, self.step_ended)
        self.is_busy = False  # the calls that are made now are not the model's
        self.traces_backward = True
        self._tracing: contextlib.ExitStack | None = None
        self._trace = Trace(is_on=False)
        self._depth = 0
        self._observer: BackwardObserver | None = None
        self._hooked: set[int] = set()
        self._unscaled: tuple[int, Any] = 0, None

    def forward(self, made: ModelCall) -> None:
        """Must `run` the call."""
        raise NotImplementedError

    def opaque(self, name: str, reason: str, function: Function, args: Any, kwargs: Any) -> Any:
        """Make a call that cannot be described."""
        raise NotImplementedError

    def backward_began(self, roots: Sequence[Any], loss: float | None) -> None: ...

    def backward_ended(self, error: BaseException | None) -> None: ...

    def step_ended(self) -> None: ...

    def cleared(self, parameter: Any) -> None: ...

    @contextlib.contextmanager
    def busy(self, is_busy: bool = True) -> Iterator[None]:
        was, self.is_busy = self.is_busy, is_busy
        try:
            yield
        finally:
            self.is_busy = was

    def call(self, op: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op == "full_" and not internals.tensors.has_memory(
            args[0]
        ):  # how Paddle sets a new parameter to a constant
            function, op, args = partial(function, args[0]), "full", args[1:]
        if self._observer:  # the model's own code runs inside the backward pass, as under `recompute`
            self._cut(is_open=True)
            self._observer = None
        if op == "linear" and len(args) == 3:  # Paddle makes two calls of it, each under its own rule of AMP
            product = paddle.matmul(args[0], args[1])
            return product if args[2] is None else internals.registry.operator_table().add(product, args[2])
        try:
            parts = Encoder(op, args, kwargs)
        except (Unwritable, TypeError) as error:
            return self.opaque(op, str(error), function, args, kwargs)
        tensors, casts = parts.tensors, precision.amp_casts(op, parts.tensors, self.device)
        if casts:
            tensors = [
                paddle.cast(each, casts[at]) if at in casts else each for at, each in enumerate(tensors)
            ]
            args, kwargs = parts.invocation.arguments(tensors)
        made = ModelCall(parts.invocation, function, args, kwargs, tensors, parts.attributes)
        if paddle.is_grad_enabled():
            made.sources = {
                at: _address(internals.autograd.backward_node(each))
                for at, each in enumerate(tensors)
                if not each.stop_gradient
            }
        made.half = precision.imitated_half(made.invocation, tensors) if self.device.is_cpu else None
        self.is_busy = True
        try:
            if internals.amp.amp_state():
                with internals.amp.without_amp():
                    self.forward(made)
            else:
                self.forward(made)
        finally:
            self.is_busy = False
        return made.result

    def run(self, made: ModelCall, is_traced: bool, instead: Callable[[], Any] | None = None) -> None:
        if instead is None and made.half:
            instead = partial(precision.in_single, made.invocation, made.function, made.tensors, made.half)
        act = instead or partial(made.function, *made.args, **made.kwargs)
        made.result = self.traced(act, made.launches) if is_traced else act()
        made.outputs = [
            each
            if each is not None
            and each.is_dense()
            and (internals.tensors.has_memory(each) or 0 in each.shape)
            else None
            for each in outputs_of(made.invocation.op, made.args, made.result)
        ]

    def traced(
        self, act: Callable[[], Any], launches: list[Launch], modes: Sequence[Mode] = (Mode.DYGRAPH,)
    ) -> Any:
        """`launches` is filled in even if the action raises."""
        trace = Trace()
        try:
            with trace, trace.dispatches(*modes):
                return act()
        finally:
            launches += trace.launches()

    def follow(self, made: ModelCall, observer: BackwardObserver, in_full: bool = True) -> bool:
        """Whether the call has a part in the backward graph. Without `in_full`, only `receive` is called."""
        heads = [
            (at, output, node)
            for at, output in enumerate(made.outputs)
            if output is not None
            and not output.stop_gradient
            and (node := internals.autograd.backward_node(output))
            if _address(node) not in made.sources.values()
        ]
        for at, output, _ in heads:
            internals.autograd.before_gradient(
                output, partial(self._before, observer if in_full else None, observer, at)
            )
        if heads and in_full:
            nodes = _nodes([node for _, _, node in heads], set(made.sources.values()))
            edges = [_address(each) for each in nodes[0].next_functions if each]
            is_plain = (
                len(nodes) == 1
                and edges == list(made.sources.values())
                and "tensor" not in str(made.invocation.kwargs)
            )
            # Paddle's hook after a node cannot hand back a list of gradients.
            for node in filter(lambda each: signatures.takes_no_list(each.name()), nodes):
                inputs = tuple(made.sources) if is_plain else None
                internals.autograd.after_gradient(
                    node, partial(self._after, observer, _address(node), inputs)
                )
        return bool(heads)

    def backward(self, is_whole: bool, function: Function, args: Any, kwargs: Any) -> Any:
        """`is_whole` is off for `paddle.grad`, whose roots are no loss."""
        is_outermost = not self._depth
        if is_outermost:
            with self.busy():
                self.backward_began(args[0], self._loss(args[0]) if is_whole else None)
        self._depth += 1
        failure = None
        try:
            self._cut()
            with contextlib.nullcontext() if is_whole else inside_grad():
                result = function(*args, **kwargs)
        except BaseException as error:
            failure = error
            raise
        finally:
            self._depth -= 1
            self._cut(is_open=failure is None)
            self._observer = None
            if is_outermost:
                self._hooked.clear()
                with self.busy():
                    self.backward_ended(failure)
        if is_outermost and is_whole:
            self.position.after_backward()
        return result

    def scaled(self, loss: Any, result: Any) -> None:
        self._unscaled = id(result), loss.detach() if isinstance(loss, paddle.Tensor) else None

    def hooked(self, tensor: Any) -> None:
        """The model's own hook runs after ours, and may change the upstream gradient that we saw."""
        self._hooked.add(_address(internals.autograd.backward_node(tensor)))

    def _loss(self, roots: Sequence[Any]) -> float | None:
        root = self._unscaled[1] if roots and self._unscaled[0] == id(roots[0]) else next(iter(roots), None)
        self._unscaled = 0, None
        is_scalar = root is not None and root.is_dense() and set(root.shape) <= {1} and not root.is_complex()
        return float(root.item()) if is_scalar else None  # type: ignore[union-attr]

    def _before(
        self, owner: BackwardObserver | None, observer: BackwardObserver, output: int, upstream: Any
    ) -> None:
        if self._depth and not self.is_busy:
            self._cut(is_open=self._observer is not owner)
            self._observer = owner
            with self.busy():
                observer.receive(output, upstream)

    def _after(
        self, observer: BackwardObserver, node: int, inputs: tuple[int, ...] | None, gradients: Any
    ) -> None:
        if not self._depth or self.is_busy:
            return
        is_inner, self._observer = self._observer is not observer, observer
        self._cut(is_inner)
        self._observer = None
        found = [each for each in gradients if each is not None and internals.tensors.has_memory(each)]
        if (
            inputs
            and len(found) == len(inputs)
            and node not in self._hooked
            and all(each.is_dense() for each in found)
        ):
            with self.busy():
                observer.returned(dict(zip(inputs, found)))

    def _cut(self, has_sums: bool = False, is_open: bool = False) -> None:
        """End a stretch of the backward pass's trace, and begin the next.

        With `has_sums` it began as another call's node ended, so Paddle has added up gradients in it.
        With `is_open` no hook has marked the end of the node, so such sums are at its end.
        """
        if self._tracing:
            self._tracing.close()
            self._tracing = None
            if self._observer:
                launches = self._trace.launches()
                while has_sums and launches and launches[0].kernel in facts.SUMS_GRADIENTS:
                    del launches[0]
                while is_open and launches and launches[-1].kernel in facts.SUMS_GRADIENTS:
                    del launches[-1]
                self._observer.launched(launches)
        if self._depth and self.traces_backward:
            self._tracing, self._trace = contextlib.ExitStack(), Trace()
            self._tracing.enter_context(self._trace)
            self._tracing.enter_context(self._trace.dispatches(Mode.DYGRAPH))


def _address(node: Any) -> int:
    return node.node_ptr() if node else 0


def _nodes(heads: list[Any], sources: set[int]) -> list[Any]:
    """The nodes between a call's outputs and its inputs."""
    found: dict[int, Any] = {}
    waiting = list(heads)
    while waiting and len(found) < _MOST_NODES:
        node = waiting.pop()
        is_new = node and (address := _address(node)) not in sources and address not in found
        if is_new and "Accumulation" not in node.name():
            found[address] = node
            waiting += node.next_functions
    return list(found.values()) or heads
