"""Run a Case eagerly. The caller holds `dygraph_on(device)`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.device import Device, cpu, internals
from op_test_base.device import trace as witness
from op_test_base.device.memory import Embedded, Fence
from op_test_base.device.tensors import to_device, to_host
from op_test_base.modes.guards import dygraph_on, flags
from op_test_base.records.case import Case, Observation

import paddle


def evaluate(case: Case, device: Device) -> Observation:
    """Results alone, with nothing watched."""
    inputs = [to_device(array, device.place) for array in case.inputs]
    outputs, gradients = _call(case, inputs, _cotangents(case, device))
    return _read(outputs, gradients)


def run(
    case: Case,
    device: Device,
    *,
    launches: list[witness.Launch] | None = None,
    result_sizes: Sequence[int] = (),
    view_step: int = 0,
    views: bool = True,
    watch_memory: bool = True,
) -> Observation:
    """Results, and what the call did to the memory around them.

    `view_step` 1 passes the inputs as views at an offset, 2 as views with gaps. Without `views`, Paddle
    runs the device's kernel for operators such as transpose, which it would otherwise answer with a view.
    """
    embedded = {
        position: Embedded(array, device.place, view_step)
        for position, array in enumerate(case.inputs)
        if view_step and array.size and array.ndim
    }
    inputs = [
        embedded[position].tensor if position in embedded else to_device(array, device.place)
        for position, array in enumerate(case.inputs)
    ]
    # Upstream gradients arrive at an offset whenever they are a slice of a larger gradient.
    cotangents = _cotangents(case, device, at_offset=view_step == 1)
    fence = Fence(() if device.is_cpu else result_sizes, device.place)
    with contextlib.ExitStack() as stack:
        if not views:
            stack.enter_context(flags(FLAGS_use_stride_kernel=False))
        if launches is not None:
            stack.enter_context(witness.watch(launches, "dygraph"))
        outputs, gradients = _call(case, inputs, cotangents, hand_over=view_step == 1)
    seen = _read(outputs, gradients)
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
    if not fence.is_intact():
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


def can_copy_views(array: np.ndarray, device: Device, write_back: bool) -> bool:
    """Paddle gathers a strided input with the device's `contiguous`, and updates it with `strided_copy`."""
    try:
        if not _holds(Embedded(array, device.place, 2).tensor.contiguous(), array):
            return False
        if not write_back:
            return True
        target = Embedded(np.zeros_like(array), device.place, 2)
        paddle.assign(to_device(array, device.place), target.tensor)
        return target.values().tobytes() == array.tobytes() and target.surroundings_are_intact()
    except Exception:
        return False


def is_healthy(device: Device) -> bool:
    """Whether the device still copies, and adds if it has a kernel for that."""
    values = np.arange(8, dtype=np.float32)
    try:
        with dygraph_on(device):
            tensor = to_device(values, device.place)
            return _holds(tensor + tensor, 2 * values)
    except Exception:
        return False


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


def _cotangents(case: Case, device: Device, at_offset: bool = False) -> list[Any]:
    def place(array: np.ndarray) -> Any:
        if at_offset and array.size and array.ndim:
            return Embedded(array, device.place, 1).tensor
        return to_device(array, device.place)

    return [None if array is None else place(array) for array in case.cotangents]


def _call(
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
    gradients = paddle.grad(heads, [inputs[position] for position in case.wrt], upstreams, allow_unused=True)
    return outputs, dict(zip(case.wrt, gradients))


def _read(outputs: list[Any], gradients: dict[int, Any]) -> Observation:
    return Observation(list(map(_array, outputs)), {key: _array(value) for key, value in gradients.items()})


def _array(value: Any) -> np.ndarray | None:
    if isinstance(value, paddle.Tensor) and not internals.has_memory(value):
        dtype = str(value.dtype).removeprefix("paddle.")
        return np.empty(value.shape, dtype) if 0 in value.shape and dtype in dtypes.ALL else None
    return None if value is None else to_host(value)
