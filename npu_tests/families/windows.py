"""NumPy references for operators that slide a window over an image or read it between its pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def per_axis(value: int | Sequence[int], rank: int) -> list[int]:
    return [value] * rank if isinstance(value, int) else list(value)


def channels_first(x: np.ndarray, data_format: str) -> np.ndarray:
    return x if data_format[1] == "C" else np.moveaxis(x, -1, 1)


def in_format(x: np.ndarray, data_format: str) -> np.ndarray:
    return x if data_format[1] == "C" else np.moveaxis(x, 1, -1)


def pad_pairs(
    padding: Any, sizes: Sequence[int], window: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    """Each of Paddle's ways to write a padding, as (before, after) for each spatial axis."""
    if padding == "SAME":
        totals = [
            max((-(-size // stride) - 1) * stride + extent - size, 0)
            for size, extent, stride in zip(sizes, window, strides)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    amounts = per_axis(0 if padding == "VALID" else padding, len(sizes))
    return list(zip(amounts, amounts) if len(amounts) == len(sizes) else zip(amounts[::2], amounts[1::2]))


def windows(
    x: np.ndarray, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> np.ndarray:
    """[N, C, *positions, *window] of an image that is already padded."""
    spans = [(extent - 1) * dilation + 1 for extent, dilation in zip(window, dilations)]
    view = sliding_window_view(x, spans, axis=tuple(range(2, x.ndim)))  # type: ignore[call-overload]
    return view[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


def apply_filters(patches: np.ndarray, weight: np.ndarray, groups: int) -> np.ndarray:
    """[N, C, *positions, *window] and [filters, C / groups, *window] give [N, filters, *positions]."""
    batch, positions, taps = len(patches), patches.shape[2 : weight.ndim], math.prod(weight.shape[1:])
    columns = np.moveaxis(patches, range(2, weight.ndim), range(2 - weight.ndim, 0))
    out = weight.reshape(groups, -1, taps) @ columns.reshape(batch, groups, taps, math.prod(positions))
    return out.reshape(batch, len(weight), *positions)


def conv(
    x: np.ndarray,
    weight: np.ndarray,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
) -> np.ndarray:
    x, window = channels_first(x, data_format), weight.shape[2:]
    strides, dilations = per_axis(stride, len(window)), per_axis(dilation, len(window))
    padded = np.pad(x, [(0, 0), (0, 0), *pad_pairs(padding, x.shape[2:], window, strides)])
    return in_format(apply_filters(windows(padded, window, strides, dilations), weight, groups), data_format)


def conv_transpose(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_size: Any = None,
    data_format: str = "NCHW",
) -> np.ndarray:
    """Each pixel stamps its filters onto a canvas, from which the padding is then cut."""
    x, window = channels_first(x, data_format), weight.shape[2:]
    sizes, rank = np.array(x.shape[2:]), len(window)
    strides, dilations = np.array(per_axis(stride, rank)), np.array(per_axis(dilation, rank))
    before, after = np.transpose(pad_pairs(padding, x.shape[2:], window, strides.tolist()))
    reach = (sizes - 1) * strides + 1
    full = reach + (np.array(window) - 1) * dilations
    kept = per_axis(output_size, rank) if output_size else full - before - after + output_padding
    width = len(weight) // groups
    filters = weight.reshape(groups, width, -1).swapaxes(1, 2)
    stamps = filters @ x.reshape(len(x), groups, width, sizes.prod())
    stamps = stamps.reshape(len(x), groups * weight.shape[1], *window, *sizes)
    canvas = np.zeros((*stamps.shape[:2], *(full + strides)))
    for tap in np.ndindex(window):
        start = tap * dilations
        canvas[(..., *map(slice, start, start + reach, strides))] += stamps[(slice(None), slice(None), *tap)]
    out = canvas[(..., *map(slice, before, before + kept))]
    return in_format(out if bias is None else out + bias.reshape(-1, *[1] * rank), data_format)


def pixel_weights(positions: np.ndarray, size: int) -> np.ndarray:
    """[*positions, size]: each pixel's share in a linear interpolation. Beyond the image lie zeros."""
    return np.maximum(1 - np.abs(positions[..., None] - np.arange(size)), 0)


def adaptive_weights(size: int, count: int) -> np.ndarray:
    """[count, size]: bin i is the mean from floor(i * size / count) up to ceil((i + 1) * size / count)."""
    bins, pixels = np.arange(count)[:, None], np.arange(size)
    inside = (pixels >= bins * size // count) & (pixels < -(-(bins + 1) * size // count))
    return inside / inside.sum(1, keepdims=True)
