"""Tensors and their memory, with no kernel in between."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import paddle
from paddle.base import core


def eager_tensor(array: np.ndarray, place: Any) -> Any:
    """A plain copy to the place: `paddle.to_tensor` runs a cast kernel for some dtypes."""
    # Not persistable, copied, unnamed, without a gradient. Given by keyword, these leak.
    return core.eager.Tensor(array, place, False, False, None, True)


def dense_tensor(array: np.ndarray, place: Any) -> Any:
    """What an executor can be fed without a further copy."""
    tensor = core.DenseTensor()
    tensor.set(array, place)
    return tensor


def dense_array(tensor: Any) -> np.ndarray:
    """Through an eager tensor, since `np.array` adds some 60 µs to each copy from a device."""
    if not tensor._is_initialized() or 0 in tensor.shape():
        return np.array(tensor)
    window, dense = _window()
    dense._share_data_with(tensor)
    try:
        return window.numpy()
    finally:
        dense._clear()


def dense_bytes(tensor: Any) -> bytes:
    return dense_array(tensor).tobytes()


@functools.cache
def _window() -> tuple[Any, Any]:
    with paddle.base.dygraph.guard(paddle.CPUPlace()):  # making one in static mode crashes
        window = eager_tensor(np.empty(1), paddle.CPUPlace())
    return window, window.get_tensor()


def share(dense: Any, tensor: Any) -> None:
    """Make a variable of a scope the same view of the same memory as an eager tensor."""
    dense._share_data_with(tensor.get_tensor())


def twin(dense: Any) -> Any:
    """A new eager tensor on the memory of a DenseTensor. `paddle.Tensor()` would launch a kernel."""
    tensor = eager_tensor(np.empty(0, np.float32), paddle.CPUPlace())
    tensor.get_tensor()._share_data_with(dense)
    return tensor


def rows_of(tensor: Any) -> tuple[Any, list[int], int]:
    """Of a sparse gradient: its values, their rows, and the rows of the whole."""
    selected = tensor.get_selected_rows()
    return twin(selected.get_tensor()), selected.rows(), selected.height()


def selected_rows(values: Any, rows: list[int], height: int) -> Any:
    kinds = core.VarDesc.VarType
    tensor = core.eager.Tensor(kinds.FP32, [], "rows", kinds.SELECTED_ROWS, False)
    selected = tensor.get_selected_rows()
    selected.set_rows(rows)
    selected.set_height(height)
    selected.get_tensor()._share_data_with(values.get_tensor())
    return tensor


def allocate(size: int, place: Any) -> Any:
    """So many bytes, left as they are."""
    tensor = core.DenseTensor()
    tensor._set_dims([size])
    tensor._mutable_data(place, core.VarDesc.VarType.UINT8)
    return tensor


def has_memory(tensor: Any) -> bool:
    return tensor._is_initialized()


def is_filled(tensor: Any) -> bool:
    """Whether a kernel gave this DenseTensor memory, or a shape that needs none."""
    return tensor._is_initialized() or 0 in tensor.shape()


def address(dense: Any) -> int:
    return dense._ptr()


def offset(tensor: Any) -> int:
    """Of a view in its buffer, in bytes."""
    return tensor._offset()


def elements(tensor: Any, start: int, stop: int) -> Any:
    """A flat window on a contiguous tensor's memory. No kernel runs, so none can get the offset wrong."""
    flat = tensor._slice(0, tensor.shape[0])
    flat.get_tensor()._set_dims([math.prod(tensor.shape)])
    return flat._slice(start, stop)


def overwrite(tensor: Any, array: np.ndarray, place: Any) -> None:
    """Copy from the host into the memory that the tensor already has."""
    tensor.get_tensor().set(array, place)


def copy_to(tensor: Any, place: Any, blocking: bool = True) -> Any:
    """Always a new tensor of just these elements. `.numpy()` copies the whole buffer behind a view."""
    return tensor._copy_to(place, blocking)


def fetched_by_kernel(tensor: Any) -> Any:
    """A copy on the host, made as a program makes it."""
    return paddle._C_ops.memcpy_d2h(tensor, 0)


def dtype_name(dtype: Any) -> str:
    return paddle.base.data_feeder.convert_dtype(dtype)


def undefined_dtype() -> Any:
    return core.DataType.UNDEFINED


def is_dtype(value: Any) -> bool:
    return isinstance(value, (core.DataType, core.VarDesc.VarType))
