"""For tests of a runtime, and of tensors too large for the host: memory moved with no kernel in between."""

from __future__ import annotations

from typing import Any

import numpy as np

from op_test_base.backend import internals
from op_test_base.backend.places import CPUPlace, NPUPlace
from op_test_base.backend.tensors import to_device, to_host, to_paddle

__all__ = ["allocated_bytes", "copy_to", "host_tensor", "memory_of_card", "read", "set_bytes", "write"]

allocated_bytes = internals.runtime.allocated_bytes
copy_to = internals.tensors.copy_to


def host_tensor(array: np.ndarray) -> Any:
    return to_device(array, CPUPlace())


def memory_of_card() -> tuple[int, int]:
    return internals.native.memory_of_card(NPUPlace())


def set_bytes(tensor: Any, start: int, stop: int, value: int) -> None:
    """Give these bytes of a contiguous tensor one value, with the runtime's own call."""
    internals.native.set_memory(NPUPlace(), tensor.data_ptr() + start, value, stop - start)


def read(tensor: Any, start: int, stop: int) -> np.ndarray:
    """These elements of a contiguous tensor, counted as if it were flat."""
    return to_host(copy_to(internals.tensors.elements(tensor, start, stop), CPUPlace()))


def write(tensor: Any, start: int, values: np.ndarray) -> None:
    """Put the values into the memory that a contiguous tensor has, from this element on."""
    window = internals.tensors.elements(tensor, start, start + values.size)
    place = CPUPlace() if tensor.place.is_cpu_place() else NPUPlace()
    internals.tensors.overwrite(window, to_paddle(values).ravel(), place)
