"""Everything that depends on Paddle's private names. `missing()` tells which of them a build lacks."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np

import paddle
from paddle.base import core, libpaddle

_NAMES = (
    "base.core._get_registered_phi_kernels",
    "base.core.DenseTensor._ptr",
    "base.core._Scope._remove_from_pool",
    "base.core.StandaloneExecutor",
    "base.core.clear_executor_cache",
    "base.core.eager.Tensor",
    "base.core.get_custom_device_count",
    "_pir_ops.data",
    "Tensor._is_initialized",
    "autograd.ir_backward.grad",
    "pir_utils.OldIrGuard",
)
# Paddle 3.0 has no Python call for these, but every build exports glog's own.
_SET_LOG_LEVEL = "_ZN6google12SetVLOGLevelEPKci"
_LEAST_SEVERITY = "_ZN3fLI17FLAGS_minloglevelE"
_DEFAULT_LOG_LEVEL = "_ZN3fLI7FLAGS_vE"
_NO_STACK = traceback.StackSummary()
_library = ctypes.CDLL(libpaddle.__file__)


def missing() -> list[str]:
    absent = [f"glog's {name}" for name in (_SET_LOG_LEVEL, _LEAST_SEVERITY) if not hasattr(_library, name)]
    for name in _NAMES:
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), paddle) is None:
            absent.append(f"paddle.{name}")
    return absent


@functools.cache
def registered_kernels() -> dict[str, list[tuple[str, str, str]]]:
    """Every kernel's (backend, layout, dtype) registrations."""
    key = re.compile(r"\((.+?), (.+), (\w+)\)")
    return {
        name: key.findall("\n".join(keys)) for name, keys in core._get_registered_phi_kernels("all").items()
    }


def card_count(device_type: str) -> int:
    return core.get_custom_device_count(device_type)


def set_log_level(source_files: str, level: int) -> None:
    """Set glog's verbosity for the C++ files that match a glob."""
    getattr(_library, _SET_LOG_LEVEL)(source_files.encode(), level)


def least_log_severity() -> ctypes.c_int:
    """glog's threshold: 0 shows information, 1 warnings, 2 errors."""
    return ctypes.c_int.in_dll(_library, _LEAST_SEVERITY)


def default_log_level() -> ctypes.c_int:
    """glog's verbosity for log lines that first ran before their file had a level of its own."""
    return ctypes.c_int.in_dll(_library, _DEFAULT_LOG_LEVEL)


def eager_tensor(array: np.ndarray, place: Any) -> Any:
    """A plain copy to the place: `paddle.to_tensor` runs a cast kernel for some dtypes."""
    # Not persistable, copied, unnamed, without a gradient. Given by keyword, these leak.
    return core.eager.Tensor(array, place, False, False, None, True)


def dense_tensor(array: np.ndarray, place: Any) -> Any:
    """What an executor can be fed without a further copy."""
    tensor = core.DenseTensor()
    tensor.set(array, place)
    return tensor


def allocate(size: int, place: Any) -> Any:
    """So many bytes, left as they are."""
    tensor = core.DenseTensor()
    tensor._set_dims([size])
    tensor._mutable_data(place, core.VarDesc.VarType.UINT8)
    return tensor


def pir_gradients(outputs: list[Any], inputs: list[Any], cotangents: list[Any]) -> list[Any]:
    return paddle.autograd.ir_backward.grad(outputs, inputs, cotangents, allow_unused=True)


@contextlib.contextmanager
def legacy_programs() -> Iterator[None]:
    with paddle.pir_utils.OldIrGuard():
        yield


@contextlib.contextmanager
def without_stacks() -> Iterator[None]:
    """Paddle records the Python stack with every operator, which is slow, and never frees the record."""
    original, traceback.extract_stack = traceback.extract_stack, lambda *_, **__: _NO_STACK
    try:
        yield
    finally:
        traceback.extract_stack = original


@contextlib.contextmanager
def scope() -> Iterator[Any]:
    """Paddle keeps every scope, with its tensors, until told otherwise. No executor may outlive it."""
    variables = core.Scope()
    try:
        yield variables
    finally:
        variables._remove_from_pool()


def fetch(program: Any, place: Any, feed: dict[str, Any], wanted: list[Any]) -> list[Any]:
    """Run a program once, and keep nothing. Paddle's own executor would stay, threads and all, in a cycle."""
    with scope() as variables:
        executor = paddle.static.Executor(place)
        try:
            return executor.run(program, dict(feed), wanted, scope=variables)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold it too
            raise
        finally:
            executor._executor_cache._get_cached_program_and_executor_pir_mode.cache_clear()
            executor._executor_cache.clear()


def release_executors() -> None:
    """Those behind `to_static`, which Paddle keeps until the process ends."""
    core.clear_executor_cache()


def has_memory(tensor: Any) -> bool:
    return tensor._is_initialized()


def program_input(name: str, shape: list[int], dtype: np.dtype) -> Any:
    """`paddle.static.data` without its search for the top of the program, which grows with each input."""
    if not paddle.framework.in_pir_mode():
        return paddle.static.data(name, shape, dtype)
    return paddle._pir_ops.data(name, shape, paddle.pir.core.convert_np_dtype_to_dtype_(dtype), core.Place())


def address(dense: Any) -> int:
    return dense._ptr()


def release_free_memory() -> None:
    if hasattr(core, "device_empty_cache"):  # not in Paddle 3.0
        core.device_empty_cache()


def elements(tensor: Any, start: int, stop: int) -> Any:
    """A flat window on a contiguous tensor's memory. No kernel runs, so none can get the offset wrong."""
    flat = tensor._slice(0, tensor.shape[0])
    flat.get_tensor()._set_dims([int(np.prod(tensor.shape, dtype=np.int64))])
    return flat._slice(start, stop)


def overwrite(tensor: Any, array: np.ndarray, place: Any) -> None:
    """Copy from the host into the memory that the tensor already has."""
    tensor.get_tensor().set(array, place)


def operator_proto(op_type: str) -> Any:
    """The slots and attributes of a legacy operator; None if this Paddle has no such operator."""
    return paddle.base.framework.OpProtoHolder.instance().op_proto_map.get(op_type)


def kernel_name(op_type: str) -> str:
    return core._get_phi_kernel_name(op_type)


def gradient_operators(operator: Any, without: set[str]) -> list[Any]:
    """The descriptions of a legacy operator's backward operators, less the gradients of these variables."""
    return core.get_grad_op_desc(operator.desc, {name + "@GRAD" for name in without}, [])[0]


def append_description(block: Any, description: Any) -> None:
    copy = block.desc.append_op()
    copy.copy_from(description)
    block._sync_with_cpp()


def execute(program: Any, place: Any, variables: Any) -> None:
    """Run a legacy program once. `Executor.run` would first hash it and copy it twice, for a cache."""
    description = paddle.base.framework.process_type_promotion(program).desc
    where = core.Place()
    where.set_place(place)
    plan = core.Plan([core.Job("default")], {"default": description})
    core.StandaloneExecutor(where, plan, variables).run([], False)


def runnable(description: Any) -> Any:
    """An operator with `run(scope, place)`, which needs no executor."""
    return core.Operator.create(description.serialize_to_string())


def kernel_signature(op_type: str, inputs: Any, outputs: Any, attributes: Any) -> list[list[str]]:
    """The slots and attributes in the order of the kernel's arguments: inputs, attributes, outputs."""
    framework = paddle.base.framework
    attributes = framework.canonicalize_attrs(attributes, operator_proto(op_type))
    return framework._dygraph_tracer()._get_kernel_signature(op_type, inputs, outputs, attributes)


def legacy_attribute(value: Any) -> Any:
    """`paddle.float32` and its like as a legacy program spells them."""
    return paddle.pir.core.datatype_to_vartype[value] if isinstance(value, core.DataType) else value


def is_filled(tensor: Any) -> bool:
    """Whether a kernel gave this DenseTensor memory, or a shape that needs none."""
    return tensor._is_initialized() or 0 in tensor.shape()


def connect_to_store() -> None:
    """Join the store at PADDLE_MASTER. Rank 0 would open one itself, so it poses as another meanwhile."""
    rank = os.environ["PADDLE_TRAINER_ID"]
    os.environ["PADDLE_TRAINER_ID"] = "1"
    try:
        core.create_or_get_global_tcp_store()
    finally:
        os.environ["PADDLE_TRAINER_ID"] = rank


def allocated_bytes(card: int) -> int:
    """What live tensors hold on a card. `paddle.device.memory_allocated` came after Paddle 3.0."""
    return core.device_memory_stat_current_value("Allocated", card)


def copy_to(tensor: Any, place: Any, blocking: bool = True) -> Any:
    """Always a new tensor of just these elements. `.numpy()` copies the whole buffer behind a view."""
    return tensor._copy_to(place, blocking)
