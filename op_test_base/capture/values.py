"""Sum up a tensor's values without keeping them, and draw other values that fit the summary."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, ROUND_HALF_EVEN, Context

import numpy as np

from op_test_base import dtypes
from op_test_base.formats.captures import Operand

_SAMPLED = 16381  # elements looked at; a prime, as is the next, so that neither keeps step with an axis
_PERIOD = 1048573  # after which a drawn tensor repeats itself
_MASKING = 1e4  # a value of this size that recurs is one that hides a logit
_DIGITS = 3


def summarise(operand: Operand, array: np.ndarray) -> None:
    """Bounds are rounded towards the inside of their range: no value is kept, and no bound is crossed."""
    flat = array.reshape(-1)
    operand.range, operand.shares = None, {}
    if not flat.size:
        return
    if flat.dtype == bool:
        operand.shares = {"1": int(flat.sum()) / flat.size}
    elif not dtypes.is_inexact(flat.dtype):
        operand.range = [int(flat.min()), int(flat.max()), 0, 0]
        may_be_distinct = 1 < flat.size <= operand.range[1] - operand.range[0] + 1
        operand.distinct = may_be_distinct and np.unique(flat).size == flat.size
        low, high = map(int, _inner_bounds(*operand.range[:2]))
        if not operand.distinct or flat.size <= high - low + 1:  # else the bounds follow from the size
            operand.range[:2] = low, high
    else:
        picked = flat if flat.size <= _SAMPLED else flat[np.arange(_SAMPLED) * 2654435761 % flat.size]
        _summarise_floats(operand, dtypes.widen(picked).real)
    if array.ndim and array.shape[-1] > 3 and flat.dtype.kind in "if" and flat[0] < flat[array.shape[-1] - 1]:
        operand.sorted = bool((array[..., 1:] >= array[..., :-1]).all())


def _summarise_floats(operand: Operand, values: np.ndarray) -> None:
    count, finite = values.size, values[np.isfinite(values)]
    least = finite.min(initial=0.0)
    is_masked = least <= -_MASKING and (finite == least).sum() > 1
    for special in (0.0, math.inf, -math.inf, math.nan, *[least] * bool(is_masked)):
        found = np.isnan(values) if math.isnan(special) else values == special
        if found.any():
            operand.shares[f"{_rounded(special, ROUND_DOWN):g}"] = _rounded(found.sum() / count, ROUND_DOWN)
            values = values[~found]
    if values.size:
        low, high = _inner_bounds(values.min(), values.max())
        scale = np.abs(values).max()  # squares of large values would overflow
        moments = [_rounded(scale * moment(values / scale), ROUND_DOWN) for moment in (np.mean, np.std)]
        operand.range = [low, high, *moments]
        operand.whole = bool((values == np.round(values)).all() and scale < 2**24)


def _inner_bounds(least: float, greatest: float) -> tuple[float, float]:
    low, high = _rounded(least, ROUND_CEILING), _rounded(greatest, ROUND_FLOOR)
    return (low, high) if low <= high else (_rounded(least, ROUND_DOWN),) * 2


def _rounded(value: float, way: str = ROUND_HALF_EVEN) -> float:
    # Seven digits first, or float32's 0.9 would become 0.899.
    return float(Context(_DIGITS, way).create_decimal(f"{value:.7g}"))


def draw(operand: Operand, rng: np.random.Generator, data: Mapping[str, np.ndarray]) -> np.ndarray:
    """An array that is laid out as the operand was."""
    dtype = np.dtype(operand.dtype)
    if operand.data:
        flat = np.frombuffer(data[operand.data].tobytes(), dtype, operand.size).copy()
    elif operand.values is not None:
        flat = dtypes.narrow(operand.values, dtype)
    elif dtype.kind == "b":
        flat = np.zeros(operand.size, bool)
        flat[: round(operand.shares.get("1", 0) * operand.size)] = True
        rng.shuffle(flat)
    elif dtypes.is_inexact(dtype):
        flat = repeated(lambda size: _floats(operand, size, rng), operand.size)
    else:
        flat = _integers(operand, rng).astype(dtype)
    array = flat.reshape(operand.shape)
    return laid_out(np.sort(array) if operand.sorted and array.ndim and not operand.data else array, operand)


def as_boxes(array: np.ndarray) -> np.ndarray:
    """Rows of x1, y1, x2, y2 with their corners in order."""
    return np.sort(array.reshape(-1, 2, 2), 1).reshape(array.shape) if array.shape[-1:] == (4,) else array


def repeated(draw_flat: Callable[[int], np.ndarray], size: int) -> np.ndarray:
    """Drawing a large tensor would take longer than its kernel does."""
    return draw_flat(size) if size <= _PERIOD else np.resize(draw_flat(_PERIOD), size)


def laid_out(array: np.ndarray, operand: Operand) -> np.ndarray:
    if not (array.size and array.ndim and (operand.strides or operand.offset)):
        return array
    strides = operand.strides and [stride * array.itemsize for stride in operand.strides]
    buffer = np.zeros(operand.extent, array.dtype)
    view = np.ndarray(array.shape, array.dtype, buffer, operand.offset * array.itemsize, strides)
    view[...] = array
    return view


def _integers(operand: Operand, rng: np.random.Generator) -> np.ndarray:
    low, high = map(int, (operand.range or (0, 0))[:2])
    if operand.distinct and operand.size <= high - low + 1 < 2**62:
        return low + rng.choice(high - low + 1, operand.size, replace=False)
    values = rng.integers(low, high, operand.size, endpoint=True)
    if values.size:  # a length that reaches its limit, and the last row of a table
        values[rng.integers(values.size)] = high
    return values


def _floats(operand: Operand, size: int, rng: np.random.Generator) -> np.ndarray:
    dtype, (low, high, mean, deviation) = np.dtype(operand.dtype), operand.range or (0, 0, 0, 0)
    largest = min(float(dtypes.finfo(dtype).max), 1e300)
    low, high = np.clip([low, high], -largest, largest)

    def part() -> np.ndarray:
        values = rng.standard_normal(size, np.float64 if dtype.itemsize > 4 else np.float32)  # type: ignore[call-overload]
        values = values * deviation + mean
        outside = np.flatnonzero((values < low) | (values > high))
        values[outside] = rng.uniform(low, high, outside.size)
        return np.round(values) if operand.whole else values

    values = part() + 1j * part() if dtype.kind == "c" else part()
    lots, taken = rng.random(size if operand.shares else 0, np.float32), 0.0
    for number, (text, share) in enumerate(operand.shares.items(), 1):
        is_rest = operand.range is None and number == len(operand.shares)
        special = float(text) if math.isinf(float(text)) else np.clip(float(text), -largest, largest)
        values[(lots >= taken) & ((lots < taken + share) | is_rest)] = special
        taken += share
    return dtypes.narrow(values, dtype)
