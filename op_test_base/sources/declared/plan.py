"""What one generated test will run: its samples, as Calls."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.modes.dygraph import handles_empty_tensors
from op_test_base.core import settings
from op_test_base.core.call import Call, Depth, Form
from op_test_base.core.sample import Sample
from op_test_base.core.variant import Variant
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.sampling import sharing
from op_test_base.sampling.make import Make, seed_of
from op_test_base.sources.declared import defects
from op_test_base.sources.declared.description import (
    Check,
    Declared,
    forward_kernels,
    kernels_of,
)
from op_test_base.sources.declared.drawn import DrawnSamples, class_name
from op_test_base.sources.declared.gradients import SampleCalls

_RANDOM_SAMPLES = 3  # of a `random_sample` that names no choice
_TURNS = 8  # other dtypes than the main one and the halves get their real sizes in one class in so many
_WITH_EVERY_VARIANT = 2  # samples, in those dtypes and in the halves
_SECOND_VARIANT_EVERY = 5  # of drawn calls
_NAMED_SECOND_VARIANT_EVERY = 3
_WARM_UP_STREAM, _SWAPPED_STREAM = "decoys", "decoy"  # they seed values, and so may not change


def class_seed(test_class: type, *names: str) -> int:
    return seed_of(*class_name(test_class), *names)


def turn_of(number: int, every: int) -> int | None:
    """One call in `every` gets a second variant, and the variants take turns."""
    return None if number % every else number // every


class Plan:
    """With `defect`, only the samples that it covers; without, all but those of any defect."""

    def __init__(
        self, test_class: type[Declared], check: Check, dtype: str, defect: str | None = None
    ) -> None:
        self._class, self.check, self._dtype, self._defect = test_class, check, dtype, defect
        self.test = test_class()
        self._is_quick = settings.level() == "quick" and defect is None
        self._listed = [
            each
            for each in defects.of_class(test_class)
            if each.concerns(check, dtype) or each.name == defect
        ]
        self.drawn = DrawnSamples(self.test, check, dtype)
        self.accuracy = Accuracy(forward_kernels(test_class, check) + kernels_of(test_class, check), dtype)
        self.seed = class_seed(test_class, check, dtype) % 2**31
        self.has_refused = False  # whether samples were left out, since this Paddle takes no empty tensors

    def real_size_calls(self, make: Make | None = None) -> Iterator[Call]:
        """With `make`, at the lengths that it gives. Without, only the main dtype gets them all."""
        is_whole = make or self._dtype == self.drawn.main_dtype
        drawn = () if not self.drawn.declared else self.drawn.timed(make) if make else self.drawn.longest()
        make = make or self._make("real sizes")
        make.is_left_out = lambda label: not any(self._is_wanted([label], mode) for mode in self.test.modes)
        samples: Iterable[Sample] = itertools.chain(drawn, self.test.real_size_samples(make))
        if not is_whole:  # the first lengths are those that kernels sum along
            turn = dtypes.ALL.index(self._dtype) % 2
            samples = itertools.islice(samples, turn, None, 4)
        for number, sample in enumerate(samples):
            sample.is_real_size = True
            is_twice = self._dtype == "float32" and not number
            if builder := self.builder(
                sample, f"real {number}", Depth.EACH_MODE if is_twice else Depth.ONE_MODE
            ):
                yield from itertools.islice(builder.of(self.check), 1)

    def drawn_call(
        self, sample: Sample, turn: int | None = None, depth: Depth = Depth.IN_TURN
    ) -> Call | None:
        """It depends on nothing but the sample's draw, so that it can be made again alone."""
        assert sample.draw
        sample.is_real_size = True
        builder = self.builder(sample, f"drawn {sample.draw.seed}", depth, turn=turn)
        return next(builder.of(self.check), None) if builder else None

    def invalid_calls(self) -> Iterator[Call]:
        for sample in self.test.invalid_samples(Make(self._dtype, class_seed(self._class, "invalid"))):
            modes = sample.modes or self.test.modes
            yield from SampleCalls(self.test, sample, self._dtype, self.accuracy, lambda: 0, modes).invalid()

    def builder(
        self,
        sample: Sample,
        stream: str,
        depth: Depth,
        warm_up: Sample | None = None,
        turn: int | None = None,
    ) -> SampleCalls | None:
        """Each sample draws from a stream of its own, so that leaving one out changes no other."""
        modes = [mode for mode in sample.modes or self.test.modes if self._is_wanted(sample.labels, mode)]
        seed = partial(class_seed, self._class, self.check, self._dtype, "cotangents", stream)
        builder = SampleCalls(
            self.test, sample, self._dtype, self.accuracy, seed, modes, depth, warm_up, turn
        )
        builder.may_crash_cpu = any(each.crashes and each.name == self._defect for each in self._listed)
        if modes and not handles_empty_tensors() and builder.has_empty_tensor():
            self.has_refused = True
            return None
        return builder if modes else None

    def calls(self) -> Iterator[Call]:
        if self._is_quick:
            telling = (call for call in self.usual_calls() if call.elements)
            return itertools.islice(telling, len(kernels_of(self._class, self.check)))
        return itertools.chain(self.usual_calls(), self._drawn_calls(), self._longest_calls())

    def _drawn_calls(self) -> Iterator[Call]:
        samples: Iterable[Sample] = ()
        if not self._defect:
            variations = self.drawn.variations() if self.drawn.declared else ()
            samples = itertools.chain(variations, self.drawn.covering() if self.takes_long_axes else ())
        elif self.drawn.declared and not any(
            each.crashes for each in self._listed if each.name == self._defect
        ):
            samples = self.drawn.aside(self.takes)  # a crash costs a process, and a named sample shows it
        for number, sample in enumerate(samples):
            # Without elements, programs and eager calls take other ways around the kernel.
            turn = turn_of(number, _SECOND_VARIANT_EVERY)
            is_edge = "empty" in sample.tags and self._dtype == self.drawn.main_dtype and turn is not None
            yield from filter(
                None, [self.drawn_call(sample, turn, Depth.GUARDED if is_edge else Depth.IN_TURN)]
            )

    def samples(self) -> Iterator[Sample]:
        """Nearly those of `calls`, without the cost of their references."""
        yield from self.test.samples(self._make(""))
        if self.drawn.declared:
            yield from (self.drawn.typical(), *self.drawn.variations())
        yield from self.drawn.covering() if self.takes_long_axes else ()
        yield from (
            self.drawn.longest() if self.drawn.declared and self._dtype == self.drawn.main_dtype else ()
        )

    def takes(self, sample: Sample) -> bool:
        return any(self._is_wanted(sample.labels, mode) for mode in sample.modes or self.test.modes)

    @property
    def takes_long_axes(self) -> bool:
        """A narrow integer does not hold the sums of a long gradient."""
        return not self.check.is_gradient or dtypes.is_inexact(np.dtype(self._dtype))

    def _longest_calls(self) -> Iterator[Call]:
        turn = zlib.crc32(f"{self._class.__name__} {self._dtype}".encode())
        is_due = self._dtype in (self.drawn.main_dtype, *dtypes.HALVES) or turn % _TURNS == 0
        if self.check is Check.SECOND_GRAD:  # its reference costs several times that of a first order
            is_due = self._dtype == "float32"
        if is_due and self.takes_long_axes and not (self.check is Check.IN_PLACE or self._defect):
            yield from self.real_size_calls()

    def usual_calls(self) -> Iterator[Call]:
        needs_extremes = self.check is Check.GRAD and not self._is_quick and self._defect is None
        for builder in self._usual_builders():
            extremes = builder.extreme_upstreams() if needs_extremes else ()
            for call in itertools.chain(builder.of(self.check), extremes):
                needs_extremes &= call.form is not Form.EXTREME_UPSTREAM
                yield call

    def _usual_builders(self) -> Iterator[SampleCalls]:
        return self._typical_and_named() if self.drawn.declared else self._named()

    def _typical_and_named(self) -> Iterator[SampleCalls]:
        """The typical sample comes twice, with other elements: a stale cache then shows."""
        typical, is_main = self.drawn.typical(), self._dtype == self.drawn.main_dtype
        assert self.drawn.declared
        shared = sharing.of_sample(self.drawn.declared.make, typical) if self.test.shares_operands else []
        first = [(typical, Depth.EACH_MODE if self._is_quick else Depth.EVERY_VARIANT)]
        first += (
            []
            if self._is_quick
            else [(self.drawn.typical("again"), Depth.EACH_MODE if is_main else Depth.ONE_MODE)]
        )
        depth = Depth.GUARDED if is_main or self._defect else Depth.IN_TURN
        named = zip(itertools.chain(self.test.samples(self._make("")), shared), itertools.repeat(depth))
        for number, (sample, depth) in enumerate(itertools.chain(first, named)):
            turn = None if sample.is_once else turn_of(number, _NAMED_SECOND_VARIANT_EVERY)
            yield from filter(None, [self.builder(sample, str(number), depth, turn=turn)])

    def _named(self) -> Iterator[SampleCalls]:
        """A warm-up call is not judged, so the first sample has none: a kernel's first launch must count."""
        warm_ups = iter(() if self._is_quick else self._samples(_WARM_UP_STREAM))
        is_thorough = self._dtype == self.drawn.main_dtype or self._defect
        pairs: list[tuple[Sample, Sample]] = []
        for number, sample in enumerate(self._samples()):
            depth = Depth.EVERY_VARIANT if is_thorough or len(pairs) < _WITH_EVERY_VARIANT else Depth.IN_TURN
            warm_up = next(warm_ups, None) if depth is Depth.EVERY_VARIANT else None
            if self._is_quick or sample.is_once:
                depth, warm_up = Depth.EACH_MODE, None
            turn = turn_of(number, _NAMED_SECOND_VARIANT_EVERY)
            if builder := self.builder(sample, str(number), depth, warm_up if pairs else None, turn):
                pairs += [(sample, warm_up)] if warm_up and len(pairs) < _WITH_EVERY_VARIANT else []
                yield builder
        if len(pairs) == 1:  # no other sample would show a stale cache
            sample, warm_up = pairs[0]
            yield from filter(None, [self.builder(warm_up, _SWAPPED_STREAM, Depth.EVERY_VARIANT, sample)])

    def _make(self, stream: str) -> Make:
        seed = class_seed(self._class, self.check, self._dtype, stream)
        return Make(self._dtype, seed, gradient=self.check.is_gradient)

    def _samples(self, stream: str = "") -> Iterator[Sample]:
        make = self._make(stream)
        shared: list[Sample] = []
        for sample in self.test.samples(make):
            if self.test.shares_operands and not shared:
                shared = sharing.of_sample(make, sample)
            yield sample
        yield from shared
        if self.test.random_sample is not None and settings.level() != "quick":
            for _ in range(_RANDOM_SAMPLES):
                sample = self.test.random_sample(make)
                sample.is_random = True
                yield sample.named(sample.label or "random")

    def defects_of(self, call: Call, variant: Variant) -> list[defects.Defect]:
        labels, mode = (
            call.sample.labels if call.sample else [""],
            "dynamic" if variant.dynamic else variant.mode,
        )
        return [entry for entry in self._listed if entry.covers(labels, mode)]

    def _is_wanted(self, labels: Sequence[str], mode: str) -> bool:
        covering = [entry.name for entry in self._listed if not entry.stays and entry.covers(labels, mode)]
        return self._defect in covering if self._defect else not covering
