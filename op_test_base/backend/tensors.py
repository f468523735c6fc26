"""Arrays to the device and back, with copies alone: a young plugin has no helper kernels to spare."""

from __future__ import annotations

from typing import Any

import numpy as np

from op_test_base.backend import internals, waits
from op_test_base.dtypes import BFLOAT16

import paddle


def to_paddle(array: np.ndarray) -> np.ndarray:
    """bfloat16 crosses into Paddle as uint16."""
    array = np.asarray(array, order="C")
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def to_device(array: np.ndarray, place: Any) -> Any:
    waits.before_copying()
    return internals.tensors.eager_tensor(to_paddle(array), place)


def to_host(value: Any) -> np.ndarray:
    """A tensor, or what an executor fetched, as an array of its true dtype."""
    if isinstance(value, paddle.Tensor) and value.is_selected_rows():
        values, rows, height = internals.tensors.rows_of(value)
        whole = np.zeros([height, *values.shape[1:]], (held := to_host(values)).dtype)
        np.add.at(whole, rows, held)
        return whole
    waits.before_copying()
    array = value.numpy() if hasattr(value, "numpy") else np.asarray(value)
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array


def overwrite(tensor: Any, array: np.ndarray) -> None:
    """Give a tensor other values, unseen by the backward graph. A view is left as it is."""
    if tensor.is_contiguous() and not internals.tensors.offset(tensor):
        at = tensor.place
        place = (
            paddle.CPUPlace()
            if at.is_cpu_place()
            else paddle.CustomPlace(at.custom_device_type(), at.custom_device_id())
        )
        tensor.get_tensor().set(to_paddle(array), place)
