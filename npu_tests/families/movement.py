"""What the operators that only move or select elements have in common."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from op_test_base import OpTest, Sample

_MOST_AXES = 9  # of any tensor in Paddle
# Of a table that is indexed out of range. A row is wider than the padding of a block of memory.
ROWS, WIDTH = 4, 256
_FAR = 2**30 + 2**21  # its offset is far even if that is cut to 32 bits


class Movement(OpTest):
    shares_operands = True
    exact = True


def verbatim(*args: Any, **kwargs: Any) -> Sample:
    """A sample of `make.extremes`, which a kernel that multiplies by a mask or casts on the way alters."""
    return Sample(*args, **kwargs).named("extremes").exactly(signed_zeros=True)


def chosen_indices(make: Any, size: int, *shape: int, may_be_negative: bool = False) -> np.ndarray:
    """Into an axis of this size. Kernels have short cuts for runs of equal or of neighbouring indices."""
    index = make.indices(size, *shape, dtype=make.choice(["int64", "int32"], "index dtype"))
    orders = ["random", "sorted", "all the same", *["negative"] * may_be_negative]
    order = make.choice(orders, "indices")
    if index.size:
        index.flat[-1] = size - 1
    if order == "sorted" and index.ndim:
        index = np.sort(index, -1)
    return np.asarray(
        {"all the same": index * 0 + size // 2, "negative": index - size}.get(order, index), index.dtype
    )


def out_of_range(sample_of: Callable[[np.ndarray], Sample]) -> Iterator[Sample]:
    """`sample_of` gets two indices into an axis of ROWS. The near ones come first, since they spoil least."""
    for label, index in {
        "just past the end": [1, ROWS],
        "just before the start": [-ROWS - 1, 1],
        "far past the end": [1, _FAR],
        "far before the start": [-_FAR, 1],
    }.items():
        yield sample_of(np.array(index)).named(label)


def unrepeated(make: Any, size: int, count: int, dtype: str = "int64") -> np.ndarray:
    return make.rng.permutation(size)[:count].astype(dtype)


def coordinates(make: Any, shape: tuple[int, ...], may_be_negative: bool = False) -> np.ndarray:
    """Of some leading axes of the shape, along the last axis of an index of any rank."""
    depth = make.integer("indexed axes", 2, 1, len(shape))
    count = make.dims("index", (1, 2, 0, 3, 4, 5), typical=(2, 11))
    count = count[max(0, len(count) + len(shape) - depth - _MOST_AXES) :]
    parts = [chosen_indices(make, size, *count, may_be_negative=may_be_negative) for size in shape[:depth]]
    return np.stack(parts, -1)


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return tuple(size if position == axis % len(shape) else old for position, old in enumerate(shape))
