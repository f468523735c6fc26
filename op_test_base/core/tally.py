"""The sum of a test's outcomes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from op_test_base.core.outcome import Dispatch, Error, Outcome, nearest_to_its_limit
from op_test_base.core.problem import Omission
from op_test_base.core.result import Result
from op_test_base.core.subject import Subject
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode, Status


class Tally:
    """A model makes millions of calls, so the outcomes themselves are not kept."""

    def __init__(self) -> None:
        self.result = Result("", Status.PASS)
        self.launched: list[str] = []  # every kernel of the plugin's that has run, in order
        self.lost_variants: list[Variant] = []
        self.has_broken_device = False
        self.begin(Subject())

    def begin(self, subject: Subject) -> None:
        """A test may make several checks. What follows is of the latest."""
        self.confirmed: dict[Mode, set[str]] = {}
        self.has_loose_call = self.has_telling_call = False
        self.result.callbacks = list(subject.callbacks)
        self._note_subject(subject)

    def next_index(self) -> int:
        self.result.samples += 1
        return self.result.samples - 1

    def add(self, outcome: Outcome) -> None:
        result = self.result
        if outcome.subject:
            self._note_subject(outcome.subject)
        if outcome.status:
            self._count(outcome.status, outcome)
        if outcome.problems:
            result.problems = sorted([*result.problems, *outcome.problems], key=lambda each: each.call or 0)
        for dispatch in outcome.dispatches:
            self._note_dispatch(dispatch)
        self._note_errors(outcome.errors)
        _extend(result.relaxed, outcome.relaxed)
        _extend(result.readings, outcome.readings)
        self.has_broken_device |= outcome.breaks_device
        _extend(result.lost, (check.reason for check in outcome.lost))
        _extend(self.lost_variants, (check.variant for check in outcome.lost if check.variant))
        if ending := outcome.ending:
            result.missing = list(ending.missing) or result.missing
            if ending.status is Status.UNSUPPORTED and result.status is not Status.UNSUPPORTED:
                result.status, result.message = ending.status, ending.reason

    def _count(self, status: Status, outcome: Outcome) -> None:
        result = self.result
        result.calls[status.value] = result.calls.get(status.value, 0) + 1
        if status is Status.PASS:
            result.compared += outcome.compared
            self.has_telling_call |= outcome.tells_gross_errors
        elif status is Status.EXCUSED:
            entry = Omission(status, outcome.reason, [], list(self.subject.kernels), self.subject.dtype)
            if not result.omitted or replace(result.omitted[-1], calls=[]) != entry:
                result.omitted.append(entry)
            result.omitted[-1].calls.append(outcome.call)
        elif not outcome.problems:
            self.has_loose_call |= status is Status.TOO_LOOSE
            self._omit(status, outcome)

    def _omit(self, status: Status, outcome: Outcome) -> None:
        omitted, feared = self.result.omitted, outcome.feared
        key = status, outcome.reason, self.subject.dtype
        entry = next((each for each in omitted if (each.status, each.reason, each.dtype) == key), None)
        if entry is None:
            omitted.append(entry := Omission(status, outcome.reason, dtype=self.subject.dtype))
        if status is Status.REFUSED and outcome.call not in entry.calls:
            entry.calls.append(outcome.call)
        if feared:
            entry.fingerprints.append(feared.fingerprint)
            entry.fatal_kernel = feared.blamed[0]

    def _note_subject(self, subject: Subject) -> None:
        self.subject = subject
        if not subject.is_guess:
            _extend(self.result.kernels, subject.kernels)
            self.result.dtype = self.result.dtype or subject.dtype

    def _note_dispatch(self, dispatch: Dispatch) -> None:
        _extend(self.result.modes, [dispatch.mode.value])
        _extend(self.result.fallbacks, dispatch.fallbacks)
        _extend(self.launched, dispatch.launched)
        if dispatch.confirmed is not None:
            self.confirmed.setdefault(dispatch.mode, set()).update(dispatch.confirmed)

    def _note_errors(self, errors: Iterable[Error]) -> None:
        result = self.result
        so_far = [] if result.units is None else [(result.units, result.allowed_units or 0.0)]
        if nearest := nearest_to_its_limit([*so_far, *errors]):
            result.units, result.allowed_units = nearest


def _extend(items: list, more: Iterable[object]) -> None:
    for item in more:
        if item not in items:
            items.append(item)
