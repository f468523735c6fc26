"""A check of a declared class, in one dtype, as a Source."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from op_test_base.core.call import Call, Depth
from op_test_base.core.outcome import Outcome
from op_test_base.core.vocabulary import ReferenceKind
from op_test_base.engine import endings
from op_test_base.engine.context import Context
from op_test_base.sampling.block_lengths import OnAndOffBlocks
from op_test_base.sources.checker import Checker
from op_test_base.sources.declared import defects
from op_test_base.sources.declared.description import (
    Check,
    Declared,
    has_custom_operator,
    misspelling,
    subject_of,
)
from op_test_base.sources.declared.expected_failures import listed_defects, unlucky_elements
from op_test_base.sources.declared.plan import Plan, class_seed
from op_test_base.sources.declared.recipe import DeclaredRecipe
from op_test_base.sources.source import Recipe, Source

__unittest = __tracebackhide__ = True


class DeclaredSource(Source):
    """With `defect`, of only the samples that it covers."""

    def __init__(self, test: Declared, check: Check, dtype: str, defect: str | None = None) -> None:
        self._test, self._class, self._check, self._dtype = test, type(test), check, dtype
        self.plan = Plan(self._class, check, dtype, defect)
        self.subject, self.seed = subject_of(self._class, check, dtype), self.plan.seed
        self.reference = ReferenceKind.PADDLE_CPU if test.reference is None else ReferenceKind.INDEPENDENT
        self.runs_on_cpu = not (test.passes or has_custom_operator(self._class))
        self.expected_failure = listed_defects(self.plan)
        self.is_unlucky = unlucky_elements(self.plan)
        # The shipped suite names kernels that only some versions of Paddle have.
        self.checks_names = not defects.is_shipped(self._class)

    def calls(self, context: Context) -> Iterable[Call | Outcome]:
        if self._test.reference is None and has_custom_operator(self._class):
            reason = "a custom operator needs a `reference`, since Paddle's CPU does not have it."
            return [endings.faulty_test(context, reason)]
        return self.plan.calls()

    def relaxed(self) -> Sequence[str]:
        return self.plan.accuracy.reasons

    def conclude(self, checker: Checker) -> None:
        if not checker.tally.result.samples:
            checker.add(self._without_samples(checker.context))
        super().conclude(checker)

    def timed_calls(self, context: Context) -> Iterable[Call] | None:
        return self._largest_calls()

    def _largest_calls(self) -> Iterator[Call]:
        """Those of real sizes, or else the largest that the test has."""
        seed, seen = class_seed(self._class, self._check, self._dtype, "bench"), set()
        for call in self.plan.real_size_calls(OnAndOffBlocks(self._dtype, seed, self._check.is_gradient)):
            if call.description not in seen:
                seen.add(call.description)
                yield call
        if not seen:
            fixed = [call for call in self.plan.calls() if not (call.sample and call.sample.is_random)]
            yield from sorted(fixed, key=lambda call: call.elements)[-1:]

    def recipe(self, index: int) -> Recipe | None:
        return DeclaredRecipe(
            self._test, self._check, self.plan, next(itertools.islice(self.plan.calls(), index, None))
        )

    def _without_samples(self, context: Context) -> Outcome:
        for defect in defects.of_class(self._class):
            if defect.concerns(self._check, self._dtype):
                return endings.skipped(f"Paddle itself is wrong on every sample: {defect.reason}")
        hint = misspelling(self._class, "samples") or "."
        return endings.faulty_test(
            context, f"no sample of {self._class.__name__} suits the {self._check} check{hint}"
        )


class InvalidSource(DeclaredSource):
    """Each invalid call must raise, and the kernel must still work afterwards."""

    def __init__(self, test: Declared, dtype: str) -> None:
        super().__init__(test, Check.OUTPUT, dtype)
        self.reference = self.expected_failure = None

    def calls(self, context: Context) -> Iterator[Call]:
        yield from self.plan.invalid_calls()
        for call in itertools.islice(self.plan.calls(), len(self.subject.kernels)):
            yield call.at_depth(Depth.EACH_MODE)

    def timed_calls(self, context: Context) -> None:
        return None

    def recipe(self, index: int) -> None:
        return None
