"""Run a Case eagerly. The caller holds `dygraph_on(device)`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import Device, cpu, internals
from op_test_base.backend.memory import Embedded, GuardBands, as_laid_out
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.backend.tensors import overwrite, to_device, to_host
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Case, Observation
from op_test_base.core.vocabulary import Layout, Mode

import paddle

_open_grads: list[bool] = []

_STEPS = {Layout.DENSE: 0, Layout.OFFSET: 1, Layout.STRIDED: 2}


def evaluate(case: Case, device: Device) -> Observation:
    """Results alone, with nothing watched."""
    inputs = [to_device(array, device.place) for array in case.inputs]
    return _read(*call(case, inputs, cotangents_of(case, device)))


def hidden_results(case: Case, device: Device) -> list[np.ndarray | None]:
    """What the forward pass keeps for the backward one, other than its inputs and its outputs."""
    inputs = [to_device(array, device.place) for array in case.inputs]
    with _saving() as saved:
        outputs, _ = call(replace(case, cotangents=()), inputs, [])
        shown = {tensor.data_ptr() for tensor in (*inputs, *outputs) if isinstance(tensor, paddle.Tensor)}
        return [_array(tensor) for tensor in saved if tensor.data_ptr() not in shown]


def saved_for_backward(case: Case, device: Device) -> list[np.ndarray | None]:
    inputs = [to_device(array, device.place) for array in case.inputs]
    with _saving() as saved:
        call(replace(case, cotangents=()), inputs, [])
        return list(map(_array, saved))


@contextlib.contextmanager
def _saving() -> Iterator[list[Any]]:
    """The tensors that the block keeps for a backward pass, which must also run in it."""
    saved: list[Any] = []

    def pack(tensor: Any) -> int:
        saved.append(tensor)
        return len(saved) - 1

    try:
        with paddle.autograd.saved_tensors_hooks(pack, saved.__getitem__):
            yield saved
    finally:
        saved.clear()  # Paddle never lets go of a hook


def _with_given_forward(
    case: Case, inputs: list[Any], cotangents: list[Any]
) -> tuple[list[Any], dict[int, Any], bool]:
    """Also tells whether the right values fitted all that the forward pass saved."""
    right = None

    def function(tensors: Sequence[Any]) -> list[Any]:
        nonlocal right
        assert case.forward
        outputs, kept = case.function(tensors), {tensor.data_ptr() for tensor in tensors}
        right = case.forward.fitting([tensor.shape for tensor in saved])
        for tensor, array in (*zip(saved, right or ()), *zip(outputs, case.forward.outputs)):
            if array is not None and tensor is not None and tensor.data_ptr() not in kept:
                held = _array(tensor)
                if held is not None and held.shape == array.shape:
                    overwrite(tensor, dtypes.narrow(array, held.dtype))
        return outputs

    with _saving() as saved:
        return *call(replace(case, function=function), inputs, cotangents), right is not None


def run(
    case: Case,
    device: Device,
    trace: Trace,
    layout: Layout = Layout.DENSE,
    *,
    result_sizes: Sequence[int] = (),
    views: bool = True,
    watch_memory: bool = True,
) -> Observation:
    """Results, and what the call did to the memory around them. `views` lets Paddle answer with a view."""
    inputs, embedded = placed(case, device, layout)
    # Upstream gradients arrive at an offset whenever they are a slice of a larger gradient.
    cotangents = cotangents_of(case, device, at_offset=layout is Layout.OFFSET)
    guards = GuardBands(() if device.is_cpu else result_sizes, device.place)
    with stride_kernels(views), trace.dispatches(Mode.DYGRAPH):
        if case.forward:
            outputs, gradients, is_replaced = _with_given_forward(case, inputs, cotangents)
        else:
            outputs, gradients, is_replaced = *call(case, inputs, cotangents, layout is Layout.OFFSET), False
    seen = _read(outputs, gradients)
    seen.is_forward_replaced = is_replaced
    if not watch_memory:
        return seen

    read_only = {
        f"input {case.names[position]}": (inputs[position], array)
        for position, array in enumerate(case.inputs)
        if position not in case.updated
    }
    for position, upstream in enumerate(case.cotangents):
        if upstream is not None:
            read_only[f"the upstream gradient of output {position}"] = (cotangents[position], upstream)
    seen.damaged = [name for name, (tensor, array) in read_only.items() if not _holds(tensor, array)]
    seen.damaged += [
        f"the memory around input {case.names[position]}"
        for position, view in embedded.items()
        if not view.surroundings_are_intact()
    ]
    if not guards.is_intact():
        seen.damaged.append("a tensor next to its result in memory")
    owners = {tensor.data_ptr(): name for name, (tensor, array) in read_only.items() if array.size}
    results = [(f"output {position}", tensor) for position, tensor in enumerate(outputs)]
    results += [(f"the gradient of {case.names[position]}", tensor) for position, tensor in gradients.items()]
    seen.aliases = [
        f"{name} shares memory with {owners[tensor.data_ptr()]}"
        for name, tensor in results
        if isinstance(tensor, paddle.Tensor) and tensor.data_ptr() in owners
    ]
    return seen


def placed(case: Case, device: Device, layout: Layout) -> tuple[list[Any], dict[int, Embedded]]:
    """The inputs on the device, and by position those that are views into a larger buffer."""
    embedded = {
        position: Embedded(array, device.place, _STEPS[layout])
        for position, array in enumerate(case.inputs)
        if layout is not Layout.DENSE and array.size and array.ndim
    }
    if case.keeps_layout and not embedded:
        return as_laid_out(case.inputs, device.place), embedded
    inputs = [
        embedded[position].tensor if position in embedded else to_device(array, device.place)
        for position, array in enumerate(case.inputs)
    ]
    return inputs, embedded


@cache
def handles_empty_tensors() -> bool:
    """Paddle 3.0 refuses tensors without elements in most operators, or crashes, whatever the device."""
    try:
        with dygraph_on(cpu()):
            paddle.maximum(paddle.zeros([0, 1]), paddle.zeros([2]))
    except ValueError:
        return False
    return True


def _holds(tensor: Any, array: np.ndarray) -> bool:
    return to_host(tensor).tobytes() == array.tobytes()


def cotangents_of(case: Case, device: Device, at_offset: bool = False) -> list[Any]:
    def place(array: np.ndarray) -> Any:
        if at_offset and array.size and array.ndim:
            return Embedded(array, device.place, 1).tensor
        return to_device(array, device.place)

    return [None if array is None else place(array) for array in case.cotangents]


def call(
    case: Case, inputs: list[Any], cotangents: list[Any], hand_over: bool = False
) -> tuple[list[Any], dict[int, Any]]:
    """`paddle.grad` copies the cotangents; with `hand_over` a hook gives the kernel the originals."""
    for position in case.wrt:
        inputs[position].stop_gradient = False
    outputs = case.function(inputs)
    pairs = [(out, up) for out, up in zip(outputs, cotangents) if up is not None and not out.stop_gradient]
    if not pairs:
        return outputs, dict.fromkeys(case.wrt)
    for output, upstream in pairs:
        if output.shape != upstream.shape or output.dtype != upstream.dtype:
            # A backward kernel would read out of bounds; the check of the outputs says what is wrong.
            return outputs, dict.fromkeys(case.wrt)
        if hand_over:
            output.register_hook(lambda _, upstream=upstream: upstream)
    heads, upstreams = map(list, zip(*pairs))
    sources = [inputs[position] for position in case.wrt]
    if not _open_grads:
        return outputs, dict(zip(case.wrt, paddle.grad(heads, sources, upstreams, allow_unused=True)))
    paddle.autograd.backward(heads, upstreams)
    return outputs, {position: source.grad for position, source in zip(case.wrt, sources)}


@contextlib.contextmanager
def inside_grad() -> Iterator[None]:
    """Around a model's own `paddle.grad`. That keeps its state in one place, so a second one would crash."""
    _open_grads.append(True)
    try:
        yield
    finally:
        _open_grads.pop()


def _read(outputs: list[Any], gradients: dict[int, Any]) -> Observation:
    return Observation(list(map(_array, outputs)), {key: _array(value) for key, value in gradients.items()})


def _array(value: Any) -> np.ndarray | None:
    if isinstance(value, paddle.Tensor) and not internals.tensors.has_memory(value):
        dtype = str(value.dtype).removeprefix("paddle.")
        return np.empty(value.shape, dtype) if 0 in value.shape and dtype in dtypes.ALL else None
    return None if value is None else to_host(value)
