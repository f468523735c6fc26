"""Between a test and the engine: number the calls, add up their outcomes, and end the test on an Ending."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Iterable, Iterator

from op_test_base.core.call import Call, NumberedCall
from op_test_base.core.errors import StopTest, Unsupported
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import call_hash
from op_test_base.core.tally import Tally
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Status
from op_test_base.engine import admission, conclusion, endings
from op_test_base.engine.conclusion import NOTHING_COMPARED, Unproven
from op_test_base.engine.context import Context
from op_test_base.engine.judging import Numbering, judge_calls

__unittest = __tracebackhide__ = True


class Checker:
    """Of one subject. A test that checks several has a checker for each, and one tally."""

    def __init__(self, context: Context, tally: Tally) -> None:
        self.context, self.tally = context, tally
        self._numbering = Numbering(context.name)
        tally.begin(context.subject)

    def add(self, outcome: Outcome | None) -> None:
        """Raises, if the outcome ends the test."""
        if outcome is None:
            return
        self.tally.add(outcome)
        self.context = self.context.about(outcome.subject)
        if ending := outcome.ending:
            errors = {Status.UNSUPPORTED: Unsupported, Status.SKIPPED: unittest.SkipTest}
            raise errors.get(ending.status, StopTest)(ending.reason) from None

    def require_kernels(self, checks_names: bool = False) -> None:
        self.add(endings.unavailable(self.context, checks_names))

    def judge(self, calls: Iterable[Call | Outcome]) -> list[Outcome]:
        """An Outcome among the calls stands for one that could not be made."""
        found = []
        for outcome in judge_calls(self._numbered(calls), self.context):
            self.add(outcome)
            found.append(outcome)
        return found

    def conclude(
        self, unproven: Unproven, doubt: str | None = None, nothing_compared: str = NOTHING_COMPARED
    ) -> None:
        self.add(conclusion.conclude(self.context, self.tally, unproven, doubt, nothing_compared))

    def may_try(self, call: Call) -> bool:
        """Whether the next call may be run outside the engine, say to learn the shapes of its results."""
        is_fatal = any(problem.call == self.tally.result.samples for problem in self.context.attempt.fatal)
        return not (
            is_fatal or admission.refusal(self.context, call.traits, "", operations=call.find_operations)
        )

    def trying(self, call: Call) -> contextlib.AbstractContextManager[None]:
        """A crash in the block is charged to the next call that is judged."""
        numbered = NumberedCall(call, self.tally.result.samples, call_hash(self.context.name, "forward"))
        return self.context.on_device(numbered, Variant(call.modes[0]))

    def _numbered(self, calls: Iterable[Call | Outcome]) -> Iterator[NumberedCall]:
        for each in calls:
            if isinstance(each, Outcome):
                self.add(each)
            else:
                yield self._numbering.numbered(each, self.tally.next_index())
