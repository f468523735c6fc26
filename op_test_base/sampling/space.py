"""An argument space: a function of named choices, which gives a sample for any chooser."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from op_test_base.core.draw import Draw
from op_test_base.core.sample import Sample
from op_test_base.sampling import classes, rescaling
from op_test_base.sampling.choosers import Chooser, Replay, Sketch
from op_test_base.sampling.lengths import Axis
from op_test_base.sampling.make import Make


class Space:
    def __init__(self, function: Callable[[Make], Sample], make: Make) -> None:
        self._function, self.make = function, make

    def sample(self, chooser: Chooser, seed: int = 0) -> Sample:
        make = self.make
        make.begin(chooser, seed)
        sample = self._function(make)
        arrays = sample.arrays()
        if isinstance(chooser, Sketch):  # options such as a number of groups multiply the elements too
            largest = max((array.size for _, _, array in arrays), default=0)
            chooser.allowance /= max(1, largest / (2 * classes.cost(chooser.values, chooser.lengths)))
        if isinstance(chooser, Replay) and rescaling.SWITCH in chooser.given:
            sample = rescaling.rescaled(sample, chooser, make.gradient)
        sample.draw = Draw(dict(chooser.values), seed)
        sample.frozen = tuple(name for _, name, array in arrays if id(array) in make.frozen)
        is_empty = any(not array.size for _, _, array in arrays) or not all(
            chooser.values[choice.name] for choice in chooser.lengths
        )
        has_no_axes = bool(arrays) and not arrays[0][2].ndim
        sample.tags += (*make.kinds.values(), *["empty"] * is_empty, *["0-D"] * has_no_axes)
        sample.remark = ", ".join(f"{name}: {kind}" for name, kind in make.kinds.items())
        return sample


class _ChosenLengths(Make):
    """`lengths` gives each set of axes once: the wanted set as choices, and the others short."""

    wanted = -1
    count = 0  # of the sets that were asked for
    current: int | None = None

    def in_turn(self, axes: Sequence[Axis], is_further: bool = False) -> Iterator[dict[str, int]]:
        number, self.count = self.count, self.count + 1
        if not axes or (is_further and self.dtype != "float32"):
            return
        lengths = {axis.name: axis.short or 1 for axis in axes}
        if number == self.wanted:  # a stated limit says that the work grows faster than the length
            self.allow(1 / 128 if any(axis.longest for axis in axes) else 1 / 16)
        for at, axis in enumerate(axes if number == self.wanted else ()):
            # Pairs among many axes would take hundreds of calls, so those between the ends are minor.
            is_minor = is_further or 0 < at < len(axes) - 2
            name, least = f"{axis.name} {number}", lengths[axis.name]
            lengths[axis.name] = self.length(name, 3, least=least, most=axis.longest, minor=is_minor)
        self.current = number
        yield lengths
        self.current = None


def of_real_sizes(
    samples: Callable[[Make], Iterable[Sample]],
    dtype: str,
    seed: int,
    is_gradient: bool,
    is_left_out: Callable[[str], bool],
) -> Space | None:
    """The space that `axes` or `real_size_samples` describes: any of their samples, at any lengths."""
    make = _ChosenLengths(dtype, seed, is_gradient)
    make.is_left_out, make.stretches_all = is_left_out, True
    sets = {position: make.current for position, _ in enumerate(samples(make)) if make.current is not None}
    make.keep_origins()

    def function(_: Make) -> Sample:
        position = make.choice(list(sets), "form")
        for make.wanted in (sets[position], -1):  # at some lengths, a test may give fewer samples
            make.count = 0
            for sample in itertools.islice(samples(make), position, None):
                return sample
        raise ValueError("real_size_samples must give as many samples each time")

    return Space(function, make) if sets else None
