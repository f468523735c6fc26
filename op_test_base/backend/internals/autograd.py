"""Hooks into the eager backward graph."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from op_test_base.backend.internals.tensors import eager_tensor

import paddle
from paddle.base import core

_shown_gradients: list[Any] = []


def backward_entries() -> list[tuple[Any, str]]:
    """Those behind `Tensor.backward` and `paddle.grad`. Each takes first what is differentiated."""
    return [(core.eager, "run_backward"), (core.eager, "run_partial_grad")]


def before_gradient(tensor: Any, hook: Callable[[Any], None]) -> None:
    tensor._register_grad_hook(hook)


def backward_node(tensor: Any) -> Any:
    """`tensor.grad_fn`, which in some releases keeps the node, and all that it has saved, for ever."""
    if (node := tensor.grad_fn) is not None and _leaks_nodes():
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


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


def after_gradient(node: Any, hook: Callable[[Any], None]) -> bool:
    """Show the hook what a node of the backward graph returns. False if this Paddle cannot."""

    def shown(gradients: Any, upstream: Any) -> Any:
        # Paddle never frees these arguments. They are handles of their own, and it has done with the last.
        while _shown_gradients:
            _shown_gradients.pop()._clear()
        hook(gradients)
        _shown_gradients.extend(each for each in (*gradients, *upstream) if isinstance(each, paddle.Tensor))
        return gradients

    if can := hasattr(node, "_register_post_hook"):
        node._register_post_hook(shown)
    return can
