"""Compare one result with what it should be, and say where it differs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.core.vocabulary import Kind
from op_test_base.oracle.errors import after_overflow, element_errors
from op_test_base.oracle.tolerance import Rule, finite_size

_DRAWS = 4
# Four draws can all be small by chance, so look harder before blaming a kernel.
DRAWS_BEFORE_BLAME = 16
_WORST_SHOWN = 5
_MAP_SHAPE = (32, 64)
_NEAR = 0.05  # of the largest expected value: a smaller error is a loss of accuracy, not a wrong formula
_BEYOND_ANY_SUM = 2**17  # units: the allowance of ten million terms


class _Count(Enum):
    ROUGH = auto()
    FINE = auto()


class Difference(Exception):
    """A result is not what it should be."""

    def __init__(self, kind: Kind, message: str, units: float | None = None, **details: Any) -> None:
        super().__init__(message)
        self.kind, self.units, self.details = kind, units, details  # details: fields of a Mismatch


@dataclass
class Expected:
    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray | None = None  # in float64; None if only shape and dtype are fixed
    rule: Rule = Rule()
    spread: Callable[[int], np.ndarray] | None = None  # the sensitivity term, from so many draws
    undecided: np.ndarray | None = None  # elements on a kink, which have no single right value
    bound: np.ndarray | float = (
        0.0  # an error that the test itself allows, where that is more than the rule's
    )
    find_kinks: Callable[[], np.ndarray] | None = None  # more undecided elements, sought after a difference
    # How many each element sums, roughly or not. They are counted only after a difference.
    terms: Callable[[bool], np.ndarray | float] = float
    _accepted: tuple[bytes, float] | None = field(default=None, repr=False)

    @property
    def allowed(self) -> float:
        return self.rule.allowed

    @property
    def compared(self) -> int:
        """How many elements a result is held to."""
        undecided = 0 if self.undecided is None else int(np.broadcast_to(self.undecided, self.shape).sum())
        return 0 if self.values is None else math.prod(self.shape) - undecided

    def is_too_loose(self) -> bool:
        """Whether a relaxation lets a gross error pass that the derived tolerance would catch."""
        if not self._is_relaxed() or self.tells_gross_errors():
            return False
        return replace(self, rule=self.rule.strict or self.rule, bound=0.0).tells_gross_errors()

    def tells_gross_errors(self) -> bool:
        """Whether zeros would fail, and so twice the values too: both are off by the values themselves."""
        if self.values is None or not self.compared:
            return False
        size = finite_size(self.values.astype(np.result_type(self.values, np.float64), copy=False))
        if self.undecided is not None:
            size = np.where(self.undecided, 0.0, size)
        rule = self.rule
        # The largest element's unit is at most twice its own rounding, with the floors.
        largest, floors = float(size.max()), rule.eps * rule.floor + rule.smallest
        if (
            not np.any(self.bound)
            and self.undecided is None
            and largest > rule.allowed * (2 * rule.eps * largest + floors)
        ):
            return True
        with np.errstate(all="ignore"):
            return bool((size > (self.rule.allowed and self.rule.allowed * self.unit(self.values, 0))).any())

    def _is_relaxed(self) -> bool:
        return self.rule.strict is not None or bool(np.any(self.bound))

    def judge(self, got: np.ndarray | None) -> float:
        """The largest error in units. Raises Difference if it is more than the rule allows."""
        if got is None:
            raise Difference(Kind.MISSING, f"is missing; expected {self.dtype}{list(self.shape)}")
        if got.shape != self.shape:
            raise Difference(Kind.SHAPE, f"has shape {list(got.shape)}, expected {list(self.shape)}")
        if got.dtype != self.dtype:
            raise Difference(Kind.DTYPE, f"has dtype {got.dtype}, expected {self.dtype}")
        if self.values is None or not got.size:
            return 0.0
        # Most runs of a sample return the same bits.
        bits = got.tobytes()
        if self._accepted is None or self._accepted[0] != bits:
            with np.errstate(all="ignore"):
                try:
                    rounded = self.values.astype(self.dtype)
                    is_same = bits == rounded.tobytes()
                    self._accepted = (bits, 0.0 if is_same else self._measure(got, self.values, rounded))
                except Difference:
                    if self.find_kinks is None:
                        raise
                    kinks, self.find_kinks = self.find_kinks(), None
                    self.undecided = kinks if self.undecided is None else kinks | self.undecided
                    return self.judge(got)
        return self._accepted[1]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The right values, and how far from them each element may lie."""
        assert self.values is not None
        allowed = np.zeros(self.shape)
        if self.rule.allowed:
            allowed = self.rule.allowed * self.unit(self.values, DRAWS_BEFORE_BLAME, _Count.FINE)
        return self.values, np.where(False if self.undecided is None else self.undecided, np.inf, allowed)

    def comparison(self, values: np.ndarray, rounded: np.ndarray | None = None) -> dict[str, Any]:
        """The arguments of `element_errors` after the result."""
        largest = float(dtypes.finfo(self.dtype).max) if dtypes.is_inexact(self.dtype) else np.inf
        return {
            "values": values,
            "rounded": dtypes.widen(dtypes.narrow(values, self.dtype) if rounded is None else rounded),
            "largest": largest if self.rule.allowed else 0.0,
            "signed_zeros": self.rule.signed_zeros,
        }

    def unit(self, values: np.ndarray, draws: int, count: _Count | None = None) -> np.ndarray:
        growth = self.rule.growth(partial(self.terms, count is _Count.ROUGH)) if count else 1.0
        unit = self.rule.unit(values) * growth
        if isinstance(self.bound, np.ndarray) or self.bound:
            unit = np.maximum(unit, self.bound / self.rule.allowed)
        return unit + self.spread(draws) * growth if draws and self.spread else unit

    def _measure(self, got: np.ndarray, values: np.ndarray, rounded: np.ndarray) -> float:
        if got.dtype == bool:
            got = got.view(np.uint8)  # an unwritten byte is neither True nor False
        wide, comparison = dtypes.widen(got), self.comparison(values, rounded)
        error = element_errors(wide, **comparison)
        if self.undecided is not None:
            error = np.where(self.undecided, 0.0, error)
        settled = error == 0
        if settled.all():
            return 0.0
        if self.rule.signed_zeros and (flipped := ~settled & (wide == values)).any():
            raise _difference(wide, values, np.where(flipped, np.inf, 0.0), np.zeros(()), 0.0)
        if not self.rule.allowed:
            raise _difference(wide, comparison["rounded"], error, np.zeros(()), 0.0)
        worst = 0.0
        for draws, count, enough in (
            (0, None, self.rule.allowed / 2),  # no draws are made just to report a smaller error
            (_DRAWS, None, self.rule.allowed),
            (_DRAWS, _Count.ROUGH, self.rule.allowed),
            (DRAWS_BEFORE_BLAME, _Count.FINE, self.rule.allowed),
        ):
            unit = self.unit(values, draws, count if worst < _BEYOND_ANY_SUM else None)
            units = np.where(settled, 0.0, error / unit)
            worst = float(units.max())
            if worst <= min(enough, self.rule.allowed):
                return worst
            if worst == np.inf and np.isinf(error).any():
                break
        raise _difference(wide, values, units, unit, self.rule.allowed)


@dataclass
class Overflowed(Expected):
    """A gradient whose upstream holds one NaN or infinity.

    The elements that it `reaches` must not be finite. The others may be lost too, since 0 * NaN is NaN, but
    a finite one must be right.
    """

    reaches: np.ndarray | bool = False

    def judge(self, got: np.ndarray | None) -> float:
        if got is not None and (got.shape, got.dtype) == (self.shape, self.dtype):
            assert self.values is not None
            kept, rest = after_overflow(dtypes.widen(got), self.values, np.asarray(self.reaches))
            if kept.any():
                nan = np.full(self.shape, np.nan)
                raise _difference(dtypes.widen(got), nan, np.where(kept, np.inf, 0.0), np.zeros(()), 0.0)
            got = dtypes.narrow(rest, self.dtype)
        return super().judge(got)


def _difference(
    got: np.ndarray, values: np.ndarray, units: Any, unit: np.ndarray, allowed: float
) -> Difference:
    units = np.asarray(units)
    wrong = units > allowed
    count = int(wrong.sum())
    worst = []
    for flat in np.argsort(-units, axis=None, kind="stable")[: min(count, _WORST_SHOWN)]:
        index = np.unravel_index(flat, got.shape)
        worst.append(
            {
                "index": [int(position) for position in index],
                "got": _text(got[index]),
                "expected": _text(values[index]),
                "allowed": f"{allowed * np.broadcast_to(unit, got.shape)[index]:.3g}",
            }
        )
    first, largest = worst[0], float(units.max())
    message = (
        f"is wrong in {count} of {got.size} elements; the worst is {first['index']}: "
        f"got {first['got']}, expected {first['expected']}, allowed ±{first['allowed']}"
    )
    if np.isfinite(largest):
        message += f" (off by {largest:.3g} units; {allowed:g} allowed)"
    with np.errstate(all="ignore"):
        error = np.abs(np.asarray(got)[wrong].astype(complex) - np.asarray(values)[wrong].astype(complex))
        is_near = allowed > 0 and error.max() <= _NEAR * finite_size(values.astype(complex)).max()
    return Difference(
        Kind.INEXACT if is_near else Kind.ONE_ELEMENT if count == 1 < got.size else Kind.VALUES,
        message,
        largest if np.isfinite(largest) else None,
        shape=list(got.shape),
        wrong=count,
        worst=worst,
        error_map=_error_map(wrong),
    )


def _text(value: Any) -> str:
    return f"{value:.10g}" if np.asarray(value).dtype.kind == "c" else repr(value.item())


def _error_map(wrong: np.ndarray) -> list[list[float]]:
    grid = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1).astype(np.float32)
    for axis, cells in enumerate(_MAP_SHAPE):
        size = grid.shape[axis]
        edges = np.linspace(0, size, min(size, cells) + 1).astype(int)
        grid = np.add.reduceat(grid, edges[:-1], axis) / np.expand_dims(np.diff(edges), 1 - axis)
    return (np.ceil(grid * 1000) / 1000).tolist()  # up, so that one wrong element still shows
