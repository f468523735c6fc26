"""Follow a running model call by call. The recorder and the live check build on it."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from op_test_base.backend import Device, cpu, internals, signatures
from op_test_base.backend.modes.dygraph import inside_grad
from op_test_base.backend.trace import Trace
from op_test_base.capture import compositions, precision
from op_test_base.capture.invocation import Encoder, Invocation, Unwritable, dtype_name, outputs_of
from op_test_base.capture.outline import Outliner
from op_test_base.capture.position import Position
from op_test_base.capture.saved import Model
from op_test_base.capture.stopping import Stopper, in_main_thread
from op_test_base.core import settings
from op_test_base.core.call import flatten
from op_test_base.core.launches import Launch
from op_test_base.core.problem import Origin
from op_test_base.core.vocabulary import Mode

import paddle

Function = Callable[..., Any]


@dataclass
class ModelCall:
    """A call that the model is making."""

    invocation: Invocation
    function: Function
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Any]
    attributes: set[int]  # the tensors that stand for a shape or an attribute
    origin: Origin
    # The backward node of each input whose gradient is computed, from before the call could replace it.
    sources: dict[int, int] = field(default_factory=dict)
    half: str | None = None  # the dtype that the CPU imitates
    composition: Function | None = None  # stands in for a kernel that the CPU lacks
    result: Any = None
    outputs: list[Any] = field(default_factory=list)  # None where the result is no tensor with elements
    launches: list[Launch] = field(default_factory=list)

    def updated(self) -> frozenset[int]:
        """The inputs that the call has overwritten: it gives them back, and not as a view."""
        is_in_place = signatures.is_in_place(self.invocation.op)
        if not is_in_place and (not self.launches or any(launch.view for launch in self.launches)):
            return frozenset()
        addresses = {output.data_ptr() for output in self.outputs if output is not None} - {0}
        return frozenset(
            at
            for at, tensor in enumerate(self.tensors)
            if tensor.data_ptr() in addresses or tensor is self.result
        )

    def differentiable_outputs(self, passed_on: Container[int]) -> dict[int, Any]:
        """By position. An output with a node at one of those addresses is an input, given back."""
        return {
            at: output
            for at, output in enumerate(self.outputs)
            if output is not None
            and not output.stop_gradient
            and (node := internals.autograd.node_address(output))
            and node not in passed_on
        }


@dataclass
class BackwardRequest:
    """What `Tensor.backward` or `paddle.grad` was asked for."""

    roots: list[Any]
    upstream: list[Any]  # None where it is ones
    targets: list[Any] | None  # of `paddle.grad`; without them, the gradients are added to the leaves
    keeps_graph: bool
    is_differentiable: bool
    run: Callable[[list[Any]], Any]  # takes the upstream gradients

    @classmethod
    def of(cls, is_whole: bool, function: Function, args: Sequence[Any], kwargs: Any) -> BackwardRequest:
        at = 1 if is_whole else 2

        def run(upstream: list[Any]) -> Any:
            with (
                internals.autograd.taps_kept(args[0]),
                contextlib.nullcontext() if is_whole else inside_grad(),
            ):
                return function(*args[:at], upstream if args[at] else args[at], *args[at + 1 :], **kwargs)

        upstream, targets = list(args[at] or [None] * len(args[0])), None if is_whole else list(args[1])
        return cls(list(args[0]), upstream, targets, args[at + 1], not is_whole and args[4], run)


class _InThread(threading.local):
    is_busy = False  # the calls that are made now are not the model's
    draws: Any = None  # the state of its own generator


class Watcher:
    """`lock` lets one thread at a time make a call. Only an outlined run can be held against another."""

    def __init__(self, device: Device, most_steps: int | None = None, is_outlined: bool = False) -> None:
        self.device, self.position, self.stopper = device, Position(self._end_step), Stopper()
        self.outliner = Outliner(self.position) if is_outlined else None
        self.lock, self._here, self._most_steps = threading.RLock(), _InThread(), most_steps
        self._seeds = itertools.count(settings.seed() + 1)
        self.final_hooks: list[Callable[[], None]] = []  # Paddle would run them after a reference's pass
        self._depth = 0
        self._unscaled: tuple[int, Any] = 0, None

    def forward(self, made: ModelCall) -> None:
        """Must `run` the call."""
        raise NotImplementedError

    def opaque(self, name: str, reason: str, function: Function, args: Any, kwargs: Any) -> Any:
        """Make a call that cannot be described."""
        with self.busy():
            return function(*args, **kwargs)

    def differentiate(self, request: BackwardRequest) -> Any:
        return request.run(request.upstream)

    def predict(self, model: Model, act: Callable[[], list[Any]], launches: list[Launch]) -> None:
        """`act` runs the model whole, as Paddle would, and gives its outputs. `launches` came before."""
        act()

    def python_layer(self, function: Function, args: Any, kwargs: Any) -> Any:
        """`PyLayer.apply`, with the class first."""
        return function(*args, **kwargs)

    def python_backward(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Its backward pass, with the context first."""
        return function(*args, **kwargs)

    def register_hook(self, function: Function, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def clear_gradient(self, function: Function, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def backward_began(self, roots: Sequence[Any], loss: float | None) -> None: ...

    def backward_ended(self) -> None: ...

    def step_ended(self) -> None: ...

    def close(self) -> None:
        """The model has ended."""

    @property
    def is_busy(self) -> bool:
        return self._here.is_busy

    @contextlib.contextmanager
    def busy(self, is_busy: bool = True) -> Iterator[None]:
        was, self._here.is_busy = self._here.is_busy, is_busy
        try:
            yield
        finally:
            self._here.is_busy = was

    def produced(self, what: str, result: Any) -> None:
        if self.outliner:
            with self.busy():
                self.outliner.produced(what, result)

    def call(self, op: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op == "full_" and not internals.tensors.has_memory(
            args[0]
        ):  # how Paddle sets a new parameter to a constant
            function, op, args = partial(function, args[0]), "full", args[1:]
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
        origin = self.position.origin(tensors)
        made = ModelCall(parts.invocation, function, args, kwargs, tensors, parts.attributes, origin)
        self.position.call(op, tensors)
        if paddle.is_grad_enabled():
            made.sources = {
                at: internals.autograd.node_address(each)
                for at, each in enumerate(tensors)
                if not each.stop_gradient
            }
        if self.device.is_cpu:
            made.composition = compositions.of(op)
            made.half = None if made.composition else precision.imitated_half(made.invocation, tensors)
        with self.busy(), contextlib.ExitStack() as stack:
            if internals.amp.amp_state():
                stack.enter_context(internals.amp.without_amp())
            if not in_main_thread() and made.invocation.is_random:
                stack.enter_context(self._own_generator())
            self.forward(made)
            if self.outliner:
                self.outliner.called(op, origin, made.outputs)
        return made.result

    def run(self, made: ModelCall, is_traced: bool) -> None:
        act = partial(made.composition or made.function, *made.args, **made.kwargs)
        if made.half:
            act = partial(precision.in_single, made.invocation, made.function, made.tensors, made.half)
        made.result = self.traced(act, made.launches) if is_traced else act()
        if made.composition:  # a device would launch the one kernel
            made.launches[:] = [Launch(made.invocation.op, dtype_name(made.tensors[0].dtype), "CPU")]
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

    def unseen_launch(self, name: str, args: Any) -> list[Launch]:
        """The trace does not show the kernel of a legacy operator."""
        first = next((each for each in flatten(list(args)) if isinstance(each, paddle.Tensor)), None)
        if first is None or not cpu().has(kernel := internals.registry.kernel_name(name)):
            return []
        dtype = str(first.dtype).removeprefix("paddle.")
        return [Launch(kernel, dtype, self.device.backend if self.device.has(kernel, dtype) else "CPU")]

    def backward(self, is_whole: bool, function: Function, args: Any, kwargs: Any) -> Any:
        """`is_whole` is off for `paddle.grad`, whose roots are no loss."""
        request, is_outermost = BackwardRequest.of(is_whole, function, args, kwargs), not self._depth
        if is_outermost:
            with self.busy():
                loss = self._loss(request.roots) if is_whole else None
                self.produced("the loss", loss)
                self.backward_began(request.roots, None if loss is None else float(loss.item()))
        self._depth += 1
        try:
            result = self.differentiate(request)
        finally:
            self._depth -= 1
            if is_outermost:
                self.backward_ended()
        while self.final_hooks:
            self.final_hooks.pop(0)()
        if is_outermost and is_whole:
            self.position.after_backward()
        return result

    def scaled(self, loss: Any, result: Any) -> None:
        self._unscaled = id(result), loss.detach() if isinstance(loss, paddle.Tensor) else None

    def _loss(self, roots: Sequence[Any]) -> Any:
        root = self._unscaled[1] if roots and self._unscaled[0] == id(roots[0]) else next(iter(roots), None)
        self._unscaled = 0, None
        is_scalar = root is not None and root.is_dense() and set(root.shape) <= {1} and not root.is_complex()
        return root if is_scalar else None

    def _end_step(self) -> None:
        self.step_ended()
        if self._most_steps is not None and self.position.step > self._most_steps:
            self.stopper.stop()

    @contextlib.contextmanager
    def _own_generator(self) -> Iterator[None]:
        """On a shared one, the order of two threads' draws would differ from run to run."""
        shared = paddle.get_rng_state("cpu")
        if self._here.draws:
            paddle.set_rng_state(self._here.draws, "cpu")
        else:
            internals.state.seed_the_cpu(next(self._seeds))
        try:
            yield
        finally:
            self._here.draws = paddle.get_rng_state("cpu")
            paddle.set_rng_state(shared, "cpu")
