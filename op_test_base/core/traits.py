"""A call's traits, computed from its arguments and its expected results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from op_test_base.core.vocabulary import Trait

HIGH_RANK = 5
LARGE = 1 << 16

Shape = tuple[int, ...]


def traits_of(
    inputs: Sequence[np.ndarray],
    results: Sequence[tuple[Shape, np.ndarray | None]] = (),
    is_update: bool = False,
) -> frozenset[Trait]:
    """All but `view`, which mostly comes with a variant. An optimizer's update broadcasts no operand."""
    shapes = [array.shape for array in inputs] + [shape for shape, _ in results]
    arrays = [*inputs, *(values for _, values in results if values is not None)]
    operands = [array.shape for array in inputs] if len(inputs) <= 3 and results and not is_update else []
    found = {
        Trait.EMPTY: any(0 in shape for shape in shapes),
        Trait.ZERO_RANK: () in shapes,
        Trait.HIGH_RANK: any(len(shape) >= HIGH_RANK for shape in shapes),
        Trait.LARGE: any(math.prod(shape) > LARGE for shape in shapes),
        Trait.NONFINITE: any(array.dtype.kind in "fcV" and not np.isfinite(array).all() for array in arrays),
        Trait.BROADCAST: any(_expands(*pair, results[0][0]) for pair in itertools.combinations(operands, 2)),
    }
    return frozenset(trait for trait, holds in found.items() if holds)


def is_view(array: np.ndarray) -> bool:
    """Whether it lies at an offset, or with gaps, in the memory of another array."""
    base = array.base
    if not isinstance(base, np.ndarray) or base.dtype != array.dtype or not (array.size and array.ndim):
        return False
    return not array.flags.c_contiguous or array.ctypes.data != base.ctypes.data


def _expands(one: Shape, other: Shape, result: Shape) -> bool:
    """Element by element, or in the batch axes of a matrix product."""
    is_product = min(len(one), len(other)) >= 2 and result[-2:] == (one[-2], other[-1])
    return _broadcast_to(one, other, result) or (
        is_product and _broadcast_to(one[:-2], other[:-2], result[:-2])
    )


def _broadcast_to(one: Shape, other: Shape, result: Shape) -> bool:
    try:
        return one != other and np.broadcast_shapes(one, other) == result
    except ValueError:
        return False
