"""What one generated test will run: its samples, as Calls."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from pathlib import PurePath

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
from op_test_base.sources.declared.description import Check, Declared, forward_kernels, kernels_of
from op_test_base.sources.declared.gradients import SampleCalls

_RANDOM_SAMPLES = 3
_ALWAYS_AT_REAL_SIZE = ("float32", *dtypes.HALVES)
_TURNS = 6  # any other dtype gets its real sizes under one seed in so many
_WARM_UP_STREAM, _SWAPPED_STREAM = "decoys", "decoy"  # they seed values, and so may not change


def class_seed(test_class: type, *names: str) -> int:
    # The module's own name differs between unittest discovery and pytest; its last part does not.
    module = PurePath(test_class.__module__.replace(".", "/")).name
    return seed_of(module, test_class.__qualname__, *names)


class Plan:
    """With `defect`, only the samples that it covers; without, all but those of any defect."""

    def __init__(
        self, test_class: type[Declared], check: Check, dtype: str, defect: str | None = None
    ) -> None:
        self._class, self._check, self._dtype, self._defect = test_class, check, dtype, defect
        self._test = test_class()
        self._is_quick = settings.level() == "quick" and defect is None
        self._listed = [
            each
            for each in defects.of_class(test_class)
            if each.concerns(check, dtype) or each.name == defect
        ]
        self.accuracy = Accuracy(forward_kernels(test_class, check) + kernels_of(test_class, check), dtype)
        self.seed = class_seed(test_class, check, dtype) % 2**31
        self.has_refused = False  # whether samples were left out, since this Paddle takes no empty tensors

    def real_size_calls(self, make: Make | None = None) -> Iterator[Call]:
        depth = Depth.EACH_MODE if self._dtype == "float32" else Depth.ONE_MODE
        make = make or self._make("real sizes")
        make.is_left_out = lambda label: not any(self._is_wanted(label, mode) for mode in self._test.modes)
        for number, sample in enumerate(self._test.real_size_samples(make)):
            sample.is_real_size, sample.is_random = True, make.is_drawn
            if builder := self.builder(sample, f"real {number}", Depth.ONE_MODE if make.is_drawn else depth):
                yield from itertools.islice(builder.of(self._check), 1)

    def invalid_calls(self) -> Iterator[Call]:
        for sample in self._test.invalid_samples(Make(self._dtype, class_seed(self._class, "invalid"))):
            rng, modes = np.random.default_rng(0), sample.modes or self._test.modes
            yield from SampleCalls(self._test, sample, self._dtype, self.accuracy, rng, modes).invalid()

    def builder(
        self, sample: Sample, stream: str, depth: Depth, warm_up: Sample | None = None
    ) -> SampleCalls | None:
        """Each sample draws from a stream of its own, so that leaving one out changes no other."""
        modes = [mode for mode in sample.modes or self._test.modes if self._is_wanted(sample.label, mode)]
        rng = np.random.default_rng(class_seed(self._class, self._check, self._dtype, "cotangents", stream))
        builder = SampleCalls(self._test, sample, self._dtype, self.accuracy, rng, modes, depth, warm_up)
        builder.may_crash_cpu = any(each.crashes and each.name == self._defect for each in self._listed)
        if modes and not handles_empty_tensors() and builder.has_empty_tensor():
            self.has_refused = True
            return None
        return builder if modes else None

    def calls(self) -> Iterator[Call]:
        if self._is_quick:
            telling = (call for call in self._usual_calls() if call.elements)
            return itertools.islice(telling, len(kernels_of(self._class, self._check)))
        turn = zlib.crc32(f"{self._class.__name__} {self._dtype}".encode()) + settings.seed()
        is_due = self._dtype in (*_ALWAYS_AT_REAL_SIZE, self._main_dtype()) or turn % _TURNS == 0
        if self._check is Check.SECOND_GRAD:  # its reference costs several times that of a first order
            is_due = self._dtype == "float32"
        # A narrow integer does not hold the sums of a long gradient.
        is_whole_gradient = self._check.is_gradient and not dtypes.is_inexact(np.dtype(self._dtype))
        has_real_sizes = is_due and not (self._check is Check.IN_PLACE or is_whole_gradient or self._defect)
        return itertools.chain(self._usual_calls(), self.real_size_calls() if has_real_sizes else ())

    def _main_dtype(self) -> str | None:
        """An operator on integers or complex numbers alone has no float32 to get its real sizes in."""
        names = ("float32", "complex64", "int32", *dtypes.ALL)
        return next(
            (name for name in names if getattr(self._class, f"test_{self._check}_{name}", None)), None
        )

    def _usual_calls(self) -> Iterator[Call]:
        needs_extremes = self._check is Check.GRAD and not self._is_quick and self._defect is None
        for builder in self._usual_builders():
            extremes = builder.extreme_upstreams() if needs_extremes else ()
            for call in itertools.chain(builder.of(self._check), extremes):
                needs_extremes &= call.form is not Form.EXTREME_UPSTREAM
                yield call

    def _usual_builders(self) -> Iterator[SampleCalls]:
        """A warm-up call is not judged, so the first sample has none: a kernel's first launch must count."""
        warm_ups = itertools.chain(
            () if self._is_quick else self._samples(_WARM_UP_STREAM), itertools.repeat(None)
        )
        pairs: list[tuple[Sample, Sample]] = []
        for number, (sample, warm_up) in enumerate(zip(self._samples(), warm_ups)):
            depth = Depth.EACH_MODE if self._is_quick or sample.is_once else Depth.EVERY_VARIANT
            warm_up = None if sample.is_once else warm_up
            if builder := self.builder(sample, str(number), depth, warm_up if pairs else None):
                pairs += [(sample, warm_up)] if warm_up and len(pairs) < 2 else []
                yield builder
        if len(pairs) == 1:  # no other sample would show a stale cache
            sample, warm_up = pairs[0]
            yield from filter(None, [self.builder(warm_up, _SWAPPED_STREAM, Depth.EVERY_VARIANT, sample)])

    def _make(self, stream: str) -> Make:
        seed = class_seed(self._class, self._check, self._dtype, stream)
        return Make(self._dtype, seed, gradient=self._check.is_gradient)

    def _samples(self, stream: str = "") -> Iterator[Sample]:
        make = self._make(stream)
        shared: list[Sample] = []
        for sample in self._test.samples(make):
            if self._test.shares_operands and not shared:
                shared = sharing.of_sample(make, sample)
            yield sample
        yield from shared
        if self._test.random_sample is not None and settings.level() != "quick":
            for _ in range(_RANDOM_SAMPLES):
                sample = self._test.random_sample(make)
                sample.is_random = True
                yield sample.named(sample.label or "random")

    def defects_of(self, call: Call, variant: Variant) -> list[defects.Defect]:
        label, mode = call.sample.label if call.sample else "", "dynamic" if variant.dynamic else variant.mode
        return [entry for entry in self._listed if entry.covers(label, mode)]

    def _is_wanted(self, label: str, mode: str) -> bool:
        covering = [entry.name for entry in self._listed if not entry.stays and entry.covers(label, mode)]
        return self._defect in covering if self._defect else not covering
