"""Hooks into the eager backward graph."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np

from op_test_base.backend.internals.tensors import eager_tensor, twin

import paddle
from paddle.base import core

_MOST_NODES = 256  # that one call adds to the backward graph
_LARGEST_NODE = 1 << 16  # bytes
_context_offset: list[int] = []
_spent_taps: list[list[Any]] = []  # the contexts of those that have run, for each pass under way
_shown_gradients: list[Any] = []


def backward_entries() -> list[tuple[Any, str]]:
    """Those behind `Tensor.backward` and `paddle.grad`. Each takes first what is differentiated."""
    return [(core.eager, "run_backward"), (core.eager, "run_partial_grad")]


def final_hook_entry() -> tuple[Any, str]:
    """The owner and name of what registers a function for the end of the next backward pass."""
    return core.eager, "_add_backward_final_hook"


def before_gradient(tensor: Any, hook: Callable[[Any], None]) -> None:
    tensor._register_grad_hook(hook)


def backward_node(tensor: Any) -> Any:
    """`tensor.grad_fn`, which in some releases keeps the node, and all that it has saved, for ever."""
    if (node := tensor.grad_fn) is not None and _leaks_nodes():
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def node_address(tensor: Any) -> int:
    """0 if it has none."""
    return node.node_ptr() if (node := backward_node(tensor)) else 0


def nodes_behind(tensors: Iterable[Any], ends: Container[int]) -> list[Any]:
    """The nodes from these tensors back to a leaf, a tap, or a node with one of those addresses."""
    found: dict[int, Any] = {}
    waiting = list(map(backward_node, tensors))
    while waiting and len(found) < _MOST_NODES:
        node = waiting.pop()
        is_new = node and (address := node.node_ptr()) not in ends and address not in found
        if is_new and "Accumulation" not in node.name() and GradientTap.__name__ not in node.name():
            found[address] = node
            waiting += node.next_functions
    return list(found.values())


@functools.cache
def _leaks_nodes() -> bool:
    leaf = eager_tensor(np.ones(1, np.float32), paddle.CPUPlace())
    leaf.stop_gradient = False
    with paddle.set_grad_enabled(True):
        result = _PassOn.apply(leaf)
    node, ordinary = result.grad_fn, object()
    return node is not None and sys.getrefcount(node) == sys.getrefcount(ordinary) + 1


class _PassOn(paddle.autograd.PyLayer):
    """Makes a node of the backward graph without a kernel."""

    @staticmethod
    def forward(_: Any, tensor: Any) -> Any:
        return eager_tensor(np.ones(1, np.float32), paddle.CPUPlace())

    @staticmethod
    def backward(_: Any, gradient: Any) -> Any:
        return gradient


def tapped(tensor: Any, hook: Callable[[Any], Any], in_place: bool = False) -> Any:
    """The same values, with a node that launches nothing. The gradient through it is `hook(gradient)`."""
    contexts: list[Any] = []
    with paddle.set_grad_enabled(True):
        result = GradientTap.apply(tensor, hook, in_place, contexts.append)
    contexts[0].node = node_address(result)
    if not _context_offset:
        _context_offset.append(_offset_of(contexts[0]))
    return result


class GradientTap(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, tensor: Any, hook: Callable[[Any], Any], in_place: bool, tell: Any) -> Any:
        tell(context)
        context.hook = hook
        context.set_materialize_grads(False)
        return tensor if in_place else twin(tensor.get_tensor())

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        if _spent_taps:
            _spent_taps[-1].append(context)
        return context.hook(gradient)


@contextlib.contextmanager
def taps_kept(roots: Iterable[Any]) -> Iterator[None]:
    """Around a backward pass. The node of a Python layer drops its context as it runs, and would crash in
    a second pass. A tap must not change what a model may do, so each is given its context back.
    """
    graph = list(map(backward_node, roots))  # it keeps the nodes alive
    _spent_taps.append([])
    try:
        yield
    finally:
        for context in _spent_taps.pop():
            field = ctypes.c_void_p.from_address(context.node + _context_offset[0])
            if _context_offset[0] and not field.value:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
                field.value = id(context)
        del graph


def _offset_of(context: Any) -> int:
    """Where its node holds the context; 0 if that is not found."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        held = os.pread(memory.fileno(), _LARGEST_NODE, context.node)
    return max(0, held.find(struct.pack("P", id(context))))


def python_layers() -> tuple[type, type]:
    """The base of the user's own nodes, and that of their contexts, whose `backward` Paddle calls."""
    return paddle.autograd.PyLayer, paddle.autograd.py_layer.PyLayerBackward


def is_tap(layer: Any) -> bool:
    """Of a class of Python layer, or a context of one."""
    return getattr(layer, "_forward_cls", layer) is GradientTap


def stored_gradient(tensor: Any) -> Any:
    """`tensor.grad` without its warnings."""
    return tensor._grad_ivar()


def after_gradient(node: Any, hook: Callable[[], None]) -> bool:
    """Call the hook when a node has run. False if this Paddle cannot. No node may return a list."""

    def shown(gradients: Any, upstream: Any) -> Any:
        # Paddle never frees these arguments. They are handles of their own, and it has done with the last.
        while _shown_gradients:
            _shown_gradients.pop()._clear()
        hook()
        _shown_gradients.extend(each for each in (*gradients, *upstream) if isinstance(each, paddle.Tensor))
        return gradients

    if can := hasattr(node, "_register_post_hook"):
        node._register_post_hook(shown)
        hooked_nodes.add(node.node_ptr(), shown)
    return can


class _HookedNodes:
    """Paddle may drop a node's hook without the GIL, so its reference must never be the last."""

    def __init__(self) -> None:
        self.hooks: dict[int, Any] = {}  # by the address of the node
        self.most = _MOST_NODES

    def __contains__(self, address: Any) -> bool:
        # The table and the argument are two references; a node that lives has a third.
        return address in self.hooks and sys.getrefcount(self.hooks[address]) > 2

    def add(self, address: int, hook: Any) -> None:
        self.hooks[address] = hook
        if len(self.hooks) > self.most:
            self.hooks = {each: self.hooks[each] for each in self.hooks if each in self}
            self.most = max(_MOST_NODES, 2 * len(self.hooks))


hooked_nodes = _HookedNodes()
