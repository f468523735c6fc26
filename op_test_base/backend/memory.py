"""Lay out device memory so that a kernel's stray reads and writes show. Needs no help from the plugin."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from op_test_base.backend import internals
from op_test_base.backend.tensors import to_device, to_host
from op_test_base.core.traits import is_view

import paddle

# NaN in every float type when a word is filled with it, and an unlikely integer.
_POISON = 0xFFF5
LARGEST_GUARDED = 1 << 20
_SPARE_HOLES = 1  # for a temporary of the same size as a result
_MOST_GAPS = 6
_ARENA = 1 << 23
_PATIENCE = 50  # defragmentations in vain, after which the allocator must be of another kind
_MARGIN = 16  # elements before and after a view


def _fresh_poison(size: int) -> np.ndarray:
    return np.full(size // 2 + 1, _POISON, np.uint16).view(np.uint8)[:size]


_poison = lru_cache(maxsize=64)(_fresh_poison)


class GuardBands:
    """Poisoned holes between guard tensors, in the sizes of the results to come.

    Paddle's best-fit allocator puts a result into a hole of its size. An element that the kernel does not
    write is then NaN, and a write past the allocation lands in a guard. Guards are live tensors, so
    a changed one is never a false alarm; under another allocator they only catch less.
    """

    _patience = _PATIENCE

    def __init__(self, sizes: Iterable[int], place: Any) -> None:
        self._guards: list[Any] = []
        self._holes: list[Any] = []
        self.are_whole = True  # every hole has a guard on each side
        for size, count in Counter(size for size in sizes if size).items():
            if size > LARGEST_GUARDED:
                self._holes.append(internals.tensors.dense_tensor(_fresh_poison(size), place))
            elif not self._lay_row(size, count + _SPARE_HOLES, place) and GuardBands._patience:
                _defragment(place)
                helped = self._lay_row(size, count + _SPARE_HOLES, place)
                GuardBands._patience = _PATIENCE if helped else GuardBands._patience - 1
                self.are_whole &= helped
        self._holes.clear()

    def _lay_row(self, size: int, holes: int, place: Any) -> bool:
        row: list[Any] = []
        address, reach = 0, size + 2 * granularity(place)
        # The first blocks may fill old gaps here and there; go on until enough stand side by side.
        for _ in range(2 * holes + _MOST_GAPS):
            block = internals.tensors.dense_tensor(_poison(size), place)
            previous, address = address, internals.tensors.address(block)
            if not 0 < abs(address - previous) < reach:
                self._guards += row
                row = []
            row.append(block)
            if len(row) > 2 * holes:
                break
        self._guards += row[::2]
        self._holes += row[1::2]
        return len(row) > 2 * holes

    def is_intact(self) -> bool:
        return all(map(is_poisoned, self._guards))


def granularity(place: Any) -> int:
    """The room that one byte takes: the plugin's smallest chunk, with its padding."""
    return _granularity(place.get_device_type(), place.get_device_id())


@cache
def _granularity(device_type: str, card: int) -> int:
    _defragment(place := paddle.CustomPlace(device_type, card))
    blocks = [internals.tensors.allocate(1, place) for _ in range(4 * _MOST_GAPS)]
    return int(np.diff(sorted(map(internals.tensors.address, blocks))).min())


def is_poisoned(block: Any) -> bool:
    held = internals.tensors.dense_bytes(block)
    return held == _poison(len(held)).tobytes()


def unwritten_elements(result: np.ndarray) -> np.ndarray:
    """Those that still hold the bytes of a poisoned hole."""
    same = np.frombuffer(result.tobytes(), np.uint8) == _poison(result.nbytes)
    same = same.reshape(*result.shape, result.itemsize)
    if result.dtype == np.float64:  # half of it may be written, and a copy may set the NaN's quiet bit
        return np.isnan(result) & same[..., 4:6].all(-1)
    return same.all(-1)


def poison_free_memory(place: Any) -> None:
    """For results whose size cannot be foreseen. Else what earlier tests left would decide their verdict."""
    internals.runtime.release_free_memory()
    internals.tensors.dense_tensor(_poison(LARGEST_GUARDED), place)


def _defragment(place: Any) -> None:
    """Leave the allocator one large free chunk to cut from: separate chunks are never neighbours."""
    internals.runtime.release_free_memory()
    internals.tensors.allocate(_ARENA, place)


class Embedded:
    """An array on the device as a view into a larger, poisoned buffer: at an offset, or also with gaps."""

    def __init__(self, array: np.ndarray, place: Any, step: int) -> None:
        self._own = slice(_MARGIN, _MARGIN + array.size * step, step)
        size = (array.size * step + 2 * _MARGIN) * array.itemsize
        filler = np.ones(size, np.uint8) if array.dtype == bool else _fresh_poison(size)
        self._before = filler.view(array.dtype)
        self._before[self._own] = array.reshape(-1)
        self._buffer = to_device(self._before, place)
        strides = [step * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        self.tensor = paddle.as_strided(self._buffer, array.shape, strides, _MARGIN * array.itemsize).detach()

    def surroundings_are_intact(self) -> bool:
        after = to_host(self._buffer).copy()
        after[self._own] = self._before[self._own]
        return after.tobytes() == self._before.tobytes()

    def values(self) -> np.ndarray:
        return to_host(self._buffer)[self._own]


def as_laid_out(arrays: Sequence[np.ndarray], place: Any) -> list[Any]:
    """Tensors that lie in the device's memory as the arrays do in the host's, sharing what they share."""
    buffers: dict[int, Any] = {}

    def view(array: np.ndarray, base: Any) -> Any:
        if id(base) not in buffers:
            buffers[id(base)] = to_device(base.ravel("K"), place)
        strides = [stride // array.itemsize for stride in array.strides]
        offset = array.ctypes.data - base.ctypes.data
        return paddle.as_strided(buffers[id(base)], array.shape, strides, offset).detach()

    shared = {id(array.base) for array in arrays if is_view(array) and min(array.strides) >= 0}
    bases = [array if array.base is None else array.base for array in arrays]
    return [
        view(array, base) if id(base) in shared and array.size and array.ndim else to_device(array, place)
        for array, base in zip(arrays, bases)
    ]
