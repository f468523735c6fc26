"""The arguments of one call. Arrays become tensors, in lists and tuples too; all else is passed as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from op_test_base.core.draw import Draw
from op_test_base.core.spelling import shown, signature

Argument = int | str  # a position or a keyword


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """A hand-set exception to the derived tolerance, with its reason in numerical terms."""

    reason: str
    units: float | None = None  # allow this many units
    floor: float = 0.0  # the size of intermediate values that cancel: adds eps * floor to the unit
    dtypes: Sequence[str] = ()  # only for these
    gradient: bool | None = None  # only for gradients, or only for outputs

    def applies(self, dtype: str, gradient: bool) -> bool:
        return (not self.dtypes or dtype in self.dtypes) and self.gradient in (None, gradient)


@dataclass(frozen=True)
class Unspecified:
    """Stands in a reference for an output with no single right value. Shape and dtype are still checked."""

    shape: Sequence[int]
    dtype: str | None = None  # default: the dtype under test


class Sample:
    """`Sample(x, axis=1)`. The methods say how to judge it, and return the sample."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.label = ""
        self.modes: tuple[str, ...] = ()
        self.differentiable: tuple[Argument, ...] | None = None
        self.output_dtypes: tuple[str | None, ...] = ()
        self.tolerance: Tolerance | None = None
        self.errors: tuple[type[BaseException], ...] = ()
        self.is_exact = self.is_together = self.is_on_kink = self.has_signed_zeros = self.keeps_layout = False
        self.is_random = False  # its arguments change with the seed
        self.has_exact_inputs = self.is_once = False
        self.remark = ""  # for messages: how it differs from the sample that it was made of
        self.is_real_size = False  # its lengths were chosen for it, and may be long
        self.draw: Draw | None = None  # its choices, if it comes from a space
        self.tags: tuple[str, ...] = ()  # further labels, which are not shown
        self.frozen: tuple[str, ...] = ()  # the names of the arrays that get no gradient
        self.upstream_change = 1.0, 0.0  # a factor and a shift, for the elements of its upstream gradient
        self.is_stretched = False  # its label is that of a sample of other shapes, and so is not shown

    def named(self, label: str) -> Sample:
        """A label for failure messages and for the list of Paddle's defects."""
        self.label = label
        return self

    def tagged(self, tag: str, holds: object = True) -> Sample:
        """A further label for the list of Paddle's defects, which a space gives to some of its samples."""
        self.tags += (tag,) * bool(holds)
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        return self.label, *self.tags

    def only_in(self, *modes: str) -> Sample:
        self.modes = modes
        return self

    def wrt(self, *arguments: Argument) -> Sample:
        """Check the gradients of these arguments only; with none, leave the sample out of gradient checks."""
        self.differentiable = arguments
        return self

    def together(self) -> Sample:
        """Ask for the gradients all at once only; other samples then ask for each alone, with `wrt`."""
        self.is_together = True
        return self

    def on_kink(self) -> Sample:
        """The gradient here is a convention, which `reference_grad` states; differences cannot confirm it."""
        self.is_on_kink = True
        return self

    def returns(self, *dtypes: str | None) -> Sample:
        """The dtype of each output, where it is not the usual one (None)."""
        self.output_dtypes = dtypes
        return self

    def exactly(self, signed_zeros: bool = False) -> Sample:
        """Outputs must equal the rounded reference, if asked down to the sign of a zero."""
        self.is_exact, self.has_signed_zeros = True, signed_zeros
        return self

    def at_face_value(self) -> Sample:
        """The tolerance does not grow with how far the result would move if the inputs were rounded."""
        self.has_exact_inputs = True
        return self

    def once(self) -> Sample:
        """Only its values are new, so one run in each mode is enough."""
        self.is_once = True
        return self

    def within(self, tolerance: Tolerance) -> Sample:
        self.tolerance = tolerance
        return self

    def as_laid_out(self) -> Sample:
        """An array that is given twice becomes one tensor; NumPy views of an array, views of one tensor."""
        self.keeps_layout = True
        return self

    def raises(self, *errors: type[BaseException]) -> Sample:
        """For `invalid_samples`: the types of error that are right."""
        self.errors = errors
        return self

    def occurrences(self) -> list[tuple[Argument, str, np.ndarray]]:
        """Each array wherever it stands, with the argument that holds it and a name for messages."""
        arguments: list[tuple[Argument, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return [
            (argument, f"{argument}{path}", array)
            for argument, value in arguments
            if isinstance(value, (np.ndarray, list, tuple))
            for path, array in _arrays(value)
        ]

    def sources(self) -> list[int]:
        """For each occurrence, the position of its tensor among the call's inputs."""
        keys = [id(array) if self.keeps_layout else at for at, (_, _, array) in enumerate(self.occurrences())]
        positions = {key: position for position, key in enumerate(dict.fromkeys(keys))}
        return [positions[key] for key in keys]

    def arrays(self) -> list[tuple[Argument, str, np.ndarray]]:
        """The call's inputs: the occurrences that become tensors of their own."""
        found = self.occurrences()
        if not self.keeps_layout:
            return found
        sources = self.sources()
        return [found[sources.index(position)] for position in dict.fromkeys(sources)]

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call the function with these values in the places of the arrays."""
        supply = iter([values[source] for source in self.sources()] if self.keeps_layout else values)
        args = [_replace(value, supply) for value in self.args]
        return function(*args, **{key: _replace(value, supply) for key, value in self.kwargs.items()})

    def with_arrays(self, arrays: Sequence[np.ndarray]) -> Sample:
        """A copy that is judged in the same way."""
        other = copy.copy(self)
        other.args, other.kwargs = self.call(lambda *args, **kwargs: (args, kwargs), arrays)
        return other

    def __repr__(self) -> str:
        arguments = self.call(signature, [shown(array) for _, _, array in self.arrays()])
        notes = "; ".join(filter(None, ("" if self.is_stretched else self.label, self.remark)))
        return f"({arguments})" + (f" [{notes}]" if notes else "")


def _arrays(value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, np.ndarray):
        yield "", value
    elif type(value) in (list, tuple):
        for position, item in enumerate(value):
            for path, array in _arrays(item):
                yield f"[{position}]{path}", array


def _replace(value: Any, supply: Iterator[Any]) -> Any:
    if isinstance(value, np.ndarray):
        return next(supply)
    if type(value) in (list, tuple):
        return type(value)(_replace(item, supply) for item in value)
    return value
