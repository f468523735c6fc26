"""What the normalisation operators share."""

from __future__ import annotations

import numpy as np


def standardise(x: np.ndarray, axes: tuple[int, ...], epsilon: float) -> np.ndarray:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def affine(
    x: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray:
    scaled = x if weight is None else x * weight.reshape(shape)
    return scaled if bias is None else scaled + bias.reshape(shape)


def standardise_grad(
    upstream: np.ndarray, x: np.ndarray, axes: tuple[int, ...], epsilon: float
) -> np.ndarray:
    y = standardise(x, axes, epsilon)
    centred = upstream - upstream.mean(axes, keepdims=True) - y * (upstream * y).mean(axes, keepdims=True)
    return centred / np.sqrt(x.var(axes, keepdims=True) + epsilon)
