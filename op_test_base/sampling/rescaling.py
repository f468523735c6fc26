"""Further choices that any sample has: the size and the centre of its real numbers.

A space offers only classes of values. An explanation needs all that lie between them, to find a threshold.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.core.draw import Choice, ChoiceKind, Draw
from op_test_base.core.sample import Sample
from op_test_base.sampling import classes
from op_test_base.sampling.choosers import Chooser

SWITCH = "rescaled"  # among the choices of a draw that has them, and the start of their names
_STEPS = 32  # in an octave, and in a shift by the largest element
_OCTAVES, _OCTAVES_OF_ATTRIBUTES, _MOST_SHIFT = 8, 2, 2
_MOST_ARRAYS = 5


def opened(draw: Draw) -> Draw:
    """The same sample, with these choices too."""
    return Draw({**draw.choices, SWITCH: 0}, draw.seed)


def is_rescaled(draw: Draw | None) -> bool:
    """Its values may then lie outside the operator's domain."""
    return draw is not None and any(value for name, value in draw.choices.items() if name.startswith(SWITCH))


def rescaled(sample: Sample, chooser: Chooser, is_gradient: bool) -> Sample:
    chooser.values[SWITCH] = 0

    def amount(name: str, reach: int) -> float:
        bounds = -reach * _STEPS, reach * _STEPS
        choice = Choice(f"{SWITCH} {name}", ChoiceKind.NUMBER, *bounds, 0, (classes.ANY,), True)
        return chooser.ask(choice) / _STEPS

    def change(name: str) -> tuple[float, float]:
        return 2 ** amount(f"{name} size", _OCTAVES), amount(f"{name} centre", _MOST_SHIFT)

    def attribute(name: object, value: Any) -> Any:
        if type(value) is not float or not value:
            return value
        octaves = amount(str(name), _OCTAVES_OF_ATTRIBUTES)
        return float(f"{value * 2**octaves:.4g}") if octaves else value

    if not sample.keeps_layout:
        counted = itertools.count()
        sample = sample.with_arrays(
            [
                moved(array, *change(name))
                if array.dtype.name in dtypes.FLOATS and next(counted) < _MOST_ARRAYS
                else array
                for _, name, array in sample.arrays()
            ]
        )
    sample.args = tuple(itertools.starmap(attribute, enumerate(sample.args)))
    sample.kwargs = {name: attribute(name, value) for name, value in sample.kwargs.items()}
    if is_gradient:
        sample.upstream_change = change("upstream")
    return sample


def moved(array: np.ndarray, factor: float, shift: float) -> np.ndarray:
    """The shift is in units of the largest element."""
    if (factor, shift) == (1, 0) or array.dtype.name not in dtypes.FLOATS:
        return array
    wide = dtypes.widen(array)
    largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    with np.errstate(all="ignore"):
        return dtypes.narrow(np.asarray((wide + shift * largest) * factor), array.dtype)
