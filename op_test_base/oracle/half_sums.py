"""What a sum may come to if it is rounded to half precision after each term, as atomic additions are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.tolerance import finite_size

_ORDERS = 32
_DEVIATIONS = 8  # a result has up to a million elements, and each deviation is only an estimate


@dataclass(frozen=True)
class Sums:
    """Each term is added to the element of a flat result that its target names."""

    targets: np.ndarray
    terms: np.ndarray

    def in_any_order(self, exact: Expected, scale: np.ndarray | float = 1.0) -> Expected | None:
        """None if these sums are not the exact result.

        Orders are tried, since a bound that holds for all of them would let any value pass.
        """
        assert exact.values is not None
        wide = np.bincount(self.targets, self.terms, exact.values.size).reshape(exact.shape)
        largest = finite_size(self.terms).max(initial=0)
        if not (np.isclose(wide * scale, exact.values, 1e-5, 1e-5 * largest) | ~np.isfinite(wide)).all():
            return None
        rng, terms = np.random.default_rng(0), dtypes.narrow(self.terms, exact.dtype)
        total, squares = np.zeros(exact.shape), np.zeros(exact.shape)
        with np.errstate(all="ignore"):
            for _ in range(_ORDERS):
                order, sums = rng.permutation(terms.size), np.zeros(exact.values.size, exact.dtype)
                np.add.at(sums, self.targets[order], terms[order])
                error = dtypes.widen(sums).reshape(exact.shape) * scale - exact.values
                total, squares = total + error, squares + error**2
            drift = total / _ORDERS
            deviation = np.sqrt(np.maximum(squares / _ORDERS - drift**2, 0))
        is_finite = np.isfinite(drift)
        overflows = ~is_finite & np.isfinite(exact.values)  # in some orders
        return replace(
            exact,
            values=np.asarray(exact.values + np.where(is_finite, drift, 0)),
            bound=np.where(is_finite, _DEVIATIONS * deviation, 0),
            undecided=np.asarray(overflows | (False if exact.undecided is None else exact.undecided)),
            _accepted=None,
        )


class _Sum:
    """Stands for a number in a reference, and keeps what is added to it."""

    __slots__ = ("parts",)

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __add__(self, other: Any) -> _Sum:
        return _Sum(self, other)

    __radd__ = __add__


def of_scatter(
    reference: Callable[[list[np.ndarray]], Sequence[Any]], inputs: Sequence[np.ndarray]
) -> Sums | None:
    """The terms of the first result. None if the reference does more than move and add its floats."""
    traced = np.frompyfunc(_Sum, 1, 1)
    try:
        result = reference([np.asarray(traced(x)) if x.dtype.kind == "f" else x for x in inputs])[0]
    except (TypeError, ValueError, AttributeError):
        return None
    targets, terms, waiting = [], [], list(enumerate(np.ravel(result)))
    while waiting:
        target, item = waiting.pop()
        if isinstance(item, _Sum):
            waiting += [(target, part) for part in item.parts]
        else:
            targets.append(target)
            terms.append(item)
    return Sums(np.array(targets, int), np.array(terms, float))


def of_gather_gradient(
    gather: Callable[[np.ndarray], Any], shape: Sequence[int], upstream: np.ndarray
) -> Sums | None:
    """None unless `gather` selects elements of an array of this shape, with 0 where it selects none."""
    numbers = np.arange(1.0 + np.prod(shape))
    selected = np.ravel(gather(numbers[1:].reshape(shape)))
    if selected.size != upstream.size or not np.isin(selected, numbers).all():
        return None
    return Sums(selected[selected > 0].astype(int) - 1, upstream.ravel()[selected > 0])
