"""The samples that a test draws from its class's argument space."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import PurePath
from random import Random
from typing import Any

from op_test_base import dtypes
from op_test_base.core.sample import Sample
from op_test_base.sampling import block_lengths, classes, drivers
from op_test_base.sampling.choosers import Chooser, Numbers, Sketch, lengths_of
from op_test_base.sampling.cover import USUAL_COST, Cover
from op_test_base.sampling.lengths import LONGEST, Axis
from op_test_base.sampling.make import Make, fixed_seed, seed_of
from op_test_base.sampling.space import Space, of_real_sizes
from op_test_base.sources.declared import defects
from op_test_base.sources.declared.description import Check, Declared, has_real_size_samples, tested_dtypes

_PARTS = 10  # a dtype other than the main one and the halves gets one of so many parts of the cover
_MOST_ROWS, _MOST_STRETCHED_ROWS = 400, 20  # `axes` says nothing of what a call costs
_LARGER_EVERY, _LARGER_COST = 8, 1 << 16  # in the main dtype, some rows get more room
_LONGEST_OUTPUT = 2**18 + 3  # past a grid of 256 blocks of 1,024 threads
_LONGEST_SECOND_ORDER = 2**12 + 1
_MOST_ASIDE, _ASIDE_COST = 3, 1 << 7  # where the CPU is wrong, a gradient costs runs for every element


def class_name(test_class: type) -> tuple[str, str]:
    # The module's own name differs between unittest discovery and pytest; its last part does not.
    return PurePath(test_class.__module__.replace(".", "/")).name, test_class.__qualname__


class DrawnSamples:
    """Their choices are the same in every run. Only the elements of their tensors follow the run's seed."""

    def __init__(self, test: Declared, check: Check, dtype: str) -> None:
        self._test, self._class, self._check, self._dtype = test, type(test), check, dtype
        self._name = (*class_name(self._class), check.value, dtype)
        names = tested_dtypes(self._class, check) or [dtype]
        self.main_dtype = next(name for name in ("float32", "complex64", "int32", *names) if name in names)
        self._others = [name for name in names if name != self.main_dtype] + [dtype]

    @cached_property
    def declared(self) -> Space | None:
        """Of a `random_sample` that names its choices."""
        if self._test.random_sample is None:
            return None
        space = Space(self._test.random_sample, Make(self._dtype, 0, self._check.is_gradient))
        space.sample(chooser := Chooser())
        return space if chooser.asked else None

    @cached_property
    def space(self) -> Space | None:
        if self.declared or not has_real_size_samples(self._class):
            return self.declared
        seed, is_gradient = seed_of(*self._name, "stretched"), self._check.is_gradient
        return of_real_sizes(self._test.real_size_samples, self._dtype, seed, is_gradient, self._is_listed)

    def typical(self, stream: str = "") -> Sample:
        assert self.declared
        return self.declared.sample(Chooser(), seed_of(*self._name, "typical", stream))

    def variations(self) -> Iterator[Sample]:
        """Other dtypes than the main one share them out, but each has one without elements or axes."""
        is_whole = self._dtype == self.main_dtype and self._check in (Check.OUTPUT, Check.GRAD)
        part, edges = dtypes.ALL.index(self._dtype) % _PARTS, {"empty", "0-D"}
        for number, sample in enumerate(self._varied(is_whole)):
            if is_whole or number % _PARTS == part or edges.intersection(sample.tags):
                edges.difference_update(sample.tags)
                yield sample

    def _varied(self, with_equal_lengths: bool) -> Iterator[Sample]:
        found = self._samples("variations", lambda rng: drivers.variations(rng, with_equal_lengths))
        return itertools.islice(found, 1, None)  # the first is the typical one

    def covering(self) -> Iterator[Sample]:
        is_main = self._dtype == self.main_dtype

        def choosers(rng: Random) -> Iterator[Chooser]:
            for number, row in enumerate(self._share(self.cover.rows)):
                if not is_main and classes.cost(row.least, row.lengths) > 2 * USUAL_COST * row.allowance:
                    continue  # two long axes, which only the main dtype gets
                is_larger = self.declared and not number % _LARGER_EVERY
                budget = (_LARGER_COST if is_larger else USUAL_COST) if is_main else USUAL_COST // 4
                yield Numbers(row.row, lengths_of(row, budget, rng), rng)

        return self._samples("cover", choosers)

    def aside(self, is_wanted: Callable[[Sample], bool]) -> Iterator[Sample]:
        """Some of those that the cover left out, since Paddle is wrong on them."""

        def choosers(rng: Random) -> Iterator[Chooser]:
            rows = self.cover.aside if self._dtype == self.main_dtype else []
            rows = [row for row in rows if classes.cost(row.least, row.lengths) < _ASIDE_COST]
            for row in rng.sample(rows, min(len(rows), 4 * _MOST_ASIDE)):
                yield Numbers(row.row, lengths_of(row, _ASIDE_COST, rng), rng)

        for samples in (self._varied(False), self._samples("aside", choosers)):
            yield from itertools.islice(filter(is_wanted, samples), _MOST_ASIDE)

    def longest(self) -> Iterator[Sample]:
        is_output = self._dtype == self.main_dtype and self._check is Check.OUTPUT

        def elements(chooser: Chooser) -> int:
            assert self.space
            return sum(array.size for _, _, array in self.space.sample(chooser).arrays())

        def choosers(rng: Random) -> Iterator[Chooser]:
            longest = LONGEST[self._dtype == "float16"]
            longest = _LONGEST_SECOND_ORDER if self._check is Check.SECOND_GRAD else longest
            return drivers.at_longest(
                self.cover.rows, _LONGEST_OUTPUT if is_output else longest, longest * is_output, elements, rng
            )

        return self._samples("longest", choosers)

    def timed(self, make: Make) -> Iterator[Sample]:
        """The typical sample, at the lengths that `make` gives in turn, and then as large as is timed."""
        assert self.declared
        self.declared.sample(typical := Chooser())
        axes = [
            Axis(each.name, each.low if each.low > 1 else None, each.high if each.high < LONGEST[0] else None)
            for each in typical.lengths
            if not each.is_minor
        ]
        # A space that asks for a smaller budget has a reference that is dear.
        lengths = [*make.in_turn(axes), *(block_lengths.largest(axes) if typical.allowance >= 1 else ())]
        return self._samples("timed", lambda rng: (Numbers({}, each, rng) for each in lengths))

    @property
    def cover(self) -> Cover:
        check = Check.GRAD if self._check.is_gradient else Check.OUTPUT
        test_class: Any = self._class
        return _cover(
            test_class, check if tested_dtypes(self._class, check) else self._check, self.main_dtype
        )

    def find_cover(self) -> Cover:
        def walk(chooser: Chooser) -> bool:
            assert self.space
            return not any(map(self._is_listed, self.space.sample(chooser).labels))

        return Cover(walk, fixed_seed(*self._name), _MOST_ROWS if self.declared else _MOST_STRETCHED_ROWS)

    def _is_listed(self, label: str) -> bool:
        """A defect of all samples leaves the cover as it is, for the dtypes that it does not concern."""
        return any(
            each.covers([label], self._test.modes[0]) for each in self._defects if "*" not in each.samples
        )

    @cached_property
    def _defects(self) -> list[defects.Defect]:
        listed = defects.of_class(self._class)
        return [each for each in listed if each.concerns(self._check, self._dtype) and not each.stays]

    def _share(self, rows: Sequence[Sketch]) -> Sequence[Sketch]:
        if self._check in (Check.IN_PLACE, Check.SECOND_GRAD):
            return rows[::_PARTS] if self._dtype == self.main_dtype else ()
        if self._dtype == self.main_dtype:
            return rows
        if self._dtype in dtypes.HALVES and self.declared:  # one kernel serves both, as a rule
            return rows[dtypes.HALVES.index(self._dtype) :: 2]
        parts = _PARTS if self.declared else 2 * _PARTS
        return rows[self._others.index(self._dtype) % parts :: parts]

    def _samples(self, stream: str, choosers: Callable[[Random], Iterator[Chooser]]) -> Iterator[Sample]:
        if self.space:
            seed = seed_of(*self._name, stream) % 2**31
            for number, chooser in enumerate(choosers(Random(fixed_seed(*self._name, stream)))):
                yield self.space.sample(chooser, seed + number)


@functools.lru_cache(maxsize=4)  # the tests of a class run one after another
def _cover(test_class: type[Declared], check: Check, dtype: str) -> Cover:
    return DrawnSamples(test_class(), check, dtype).find_cover()
