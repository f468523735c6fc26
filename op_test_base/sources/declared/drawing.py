"""A test's calls under `search`: drawn at random from its space, or given by their draws."""

from __future__ import annotations

import time
from collections.abc import Iterator
from random import Random

from op_test_base.backend import current
from op_test_base.backend.errors import Caught
from op_test_base.core.call import Call, Depth
from op_test_base.core.condition import Condition
from op_test_base.core.draw import Drawing
from op_test_base.core.errors import first_line
from op_test_base.core.outcome import Outcome
from op_test_base.core.sample import Sample
from op_test_base.core.vocabulary import Status
from op_test_base.engine import endings
from op_test_base.engine.context import Context
from op_test_base.oracle.judge import under_test
from op_test_base.sampling.choosers import Chooser, Replay
from op_test_base.sampling.drivers import RandomSketches
from op_test_base.sources.checker import Checker
from op_test_base.sources.declared.description import Check, Declared
from op_test_base.sources.declared.expected_failures import of_unchecked_calls
from op_test_base.sources.declared.plan import turn_of
from op_test_base.sources.declared.recipe import DeclaredRecipe
from op_test_base.sources.declared.source import DeclaredSource

_LEAST_ELEMENTS = 1 << 9
_SECOND_VARIANT_EVERY = 3


def declared_source(test: Declared, check: Check, dtype: str) -> DeclaredSource:
    drawing = test._watchdog.attempt.drawing
    return DrawingSource(test, check, dtype, drawing) if drawing else DeclaredSource(test, check, dtype)


class DrawingSource(DeclaredSource):
    """Nobody has looked at these calls before. One that the reference cannot judge is counted as refused."""

    def __init__(self, test: Declared, check: Check, dtype: str, drawing: Drawing) -> None:
        super().__init__(test, check, dtype)
        self._drawing, self.expected_failure = drawing, of_unchecked_calls(self.plan)
        self._explained = [Condition(tuple(when)) for when in drawing.explained]

    def calls(self, context: Context) -> Iterator[Call | Outcome]:
        if not (space := self.plan.drawn.space):
            return
        # A round ends with its first crash, so that the fault is explained before more calls meet it.
        last = [each.call for each in context.attempt.fatal] or [context.attempt.only]
        end, made, rng = time.monotonic() + self._drawing.seconds, 0, Random(self._drawing.seed)
        sketches = RandomSketches(lambda chooser: self.plan.takes(space.sample(chooser)), rng)
        for number, draw in enumerate(self._drawing.draws or [None] * self._drawing.count):
            if made and not draw and (time.monotonic() > end if last[0] is None else made > last[0]):
                break
            call = None
            with Caught() as caught:  # in the space or the reference
                chooser = Replay(draw.choices) if draw else self._chooser(sketches, rng)
                if chooser:
                    call = self._call(
                        space.sample(chooser, draw.seed if draw else rng.getrandbits(31)), number
                    )
            if caught.error:
                yield Outcome(
                    Status.REFUSED,
                    f"the reference refused a sample: {type(caught.error).__name__}",
                    call=first_line(caught.error),
                )
            elif call:
                made += 1
                yield call

    def _chooser(self, sketches: RandomSketches, rng: Random) -> Chooser | None:
        most = self._drawing.elements if self.plan.takes_long_axes else _LEAST_ELEMENTS
        shape = rng.choice(self._drawing.shapes) if self._drawing.shapes and rng.random() < 0.7 else None
        # Each size gets about the same share of the time.
        budget = (
            most if shape or rng.random() < 1 / self._drawing.count else 8 * _LEAST_ELEMENTS / rng.random()
        )
        return sketches.chooser(min(most, budget), shape)

    def _call(self, sample: Sample, number: int) -> Call | None:
        turn = turn_of(number, _SECOND_VARIANT_EVERY)
        call = self.plan.drawn_call(
            sample, turn, Depth.EVERY_VARIANT if self._drawing.draws else Depth.IN_TURN
        )
        if call is None or any(each.fits(call.traits, call.find_operations) for each in self._explained):
            return None
        under_test(call)  # a gradient that cannot be found raises here
        return call

    def conclude(self, checker: Checker) -> None:
        """One round need not reach every kernel of the test, and then credits none."""
        result, tally = checker.tally.result, checker.tally
        seen = set().union(*tally.confirmed.values())
        is_shown = result.compared and tally.has_telling_call and seen.issuperset(tally.subject.kernels)
        if not (is_shown or result.problems or checker.context.attempt.isolating):
            checker.add(endings.skipped("no call that was drawn showed the kernels to be right"))

    def recipe(self, index: int) -> DeclaredRecipe | None:
        calls = [each for each in self.calls(Context(current(), self.subject)) if isinstance(each, Call)]
        return DeclaredRecipe(self._test, self._check, self.plan, calls[index])
