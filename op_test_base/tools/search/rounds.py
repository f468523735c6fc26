"""Search one test's space for some seconds, in rounds, and keep one problem for each distinct fault."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from op_test_base.core.draw import Draw, Drawing
from op_test_base.core.outcome import nearest_to_its_limit
from op_test_base.core.problem import Problem, call_hash
from op_test_base.core.result import Omission, Result
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.explain.example import Example, symptom
from op_test_base.runner.explaining import Explanations
from op_test_base.runner.recovery import Recovery
from op_test_base.sampling.make import fixed_seed

_FIRST_COUNT, _MOST_COUNT = 16, 256
_FIRST_ELEMENTS = 1 << 14
_MOST_ROUND_SECONDS = 20.0
_LARGEST_CALL_SHARE = 0.15  # of a test's time
_MOST_FAULTS = 8
_MOST_CALLS_LISTED = 20


class Rounds:
    """`recover` gives a fresh Recovery of the test, which makes the calls of a Drawing."""

    def __init__(
        self, recover: Callable[[Drawing], Recovery], explanations: Explanations, base: Drawing, total: Result
    ) -> None:
        self._recover, self._explanations, self._base, self._total = recover, explanations, base, total
        self._faults: dict[object, Problem] = {}
        self._has_passed = False

    def result(self, seconds: float, earlier: Sequence[Draw] = ()) -> Result:
        """`earlier` are the draws that failed in the run before."""
        end, count, elements = time.monotonic() + seconds, _FIRST_COUNT, _FIRST_ELEMENTS
        if earlier:
            self._play(replace(self._base, draws=list(earlier)))
        for number in range(1 << 30):
            started, left = time.monotonic(), end - time.monotonic()
            if number and (left <= 0 or self._is_exhausted):
                break
            drawing = replace(
                self._base,
                count=count,
                seed=fixed_seed(str(self._base.seed), self._total.id, str(number)),
                elements=min(elements, self._base.elements),
                seconds=min(max(left, 0.0), _MOST_ROUND_SECONDS),
                explained=[each.when for each in self._faults.values() if each.when],
            )
            if not self._play(drawing):
                break
            # A round has one call of the largest size, so its time bounds what a larger one would take.
            taken, left = time.monotonic() - started, end - time.monotonic()
            if 4 * taken < min(left, 4 * _LARGEST_CALL_SHARE * seconds + 1):
                count, elements = min(2 * count, _MOST_COUNT), min(4 * elements, self._base.elements)
            elif taken > left / 2:
                elements = max(_FIRST_ELEMENTS, elements // 16)
        return self._finished()

    @property
    def _is_exhausted(self) -> bool:
        """Nothing more is to be learnt from a kernel that is always wrong, or that hangs."""
        faults = self._faults.values()
        return len(faults) >= _MOST_FAULTS or any(
            each.when == [] or each.kind is Kind.TIMEOUT for each in faults
        )

    def _play(self, drawing: Drawing) -> bool:
        """Whether the test can go on."""
        recovery = self._recover(drawing)
        result, total = recovery.result(), self._total
        refused = [each for each in result.problems if recovery.is_not_the_devices(each)]
        for problem in refused:
            result.problems.remove(problem)
            result.calls = dict(
                Counter(result.calls) - Counter([problem.status.value]) + Counter([Status.REFUSED.value])
            )
            result.omitted.append(
                Omission(Status.REFUSED, "Paddle's CPU cannot make the call either", calls=[problem.sample])
            )
        smallest = self._explanations.add_to(result, recovery)
        for at, problem in sorted(enumerate(result.problems), key=lambda pair: pair[1].size):
            key = *problem.named, symptom(problem), None if problem.when is None else tuple(problem.when)
            if key not in self._faults:
                self._faults[key] = self._shrunk(problem, smallest.get(at))
        self._has_passed |= result.status is Status.PASS
        _add(total, result)
        if result.status in (Status.UNSUPPORTED, Status.SKIPPED) or (result.is_wrong and not result.calls):
            total.status, total.message, total.missing = result.status, result.message, result.missing
        return bool(result.calls) or self._has_passed

    def _shrunk(self, problem: Problem, example: Example | None) -> Problem:
        """Its fingerprint follows from its condition, so that the same fault has it on another night too."""
        alike = [each for each in example.problems if symptom(each) == symptom(problem)] if example else []
        if alike and example:
            kept = {name: getattr(problem, name) for name in ("blamed", "suspects", "when", "smallest")}
            problem = replace(alike[0], draw=example.draw, **kept)
        if not problem.draw:
            return problem
        kernel, _, *rest = problem.fingerprint.split("-")
        name = call_hash(self._total.id, str(problem.draw if problem.when is None else problem.when))
        return replace(problem, fingerprint="-".join([kernel, name, *rest]))

    def _finished(self) -> Result:
        total = self._total
        total.problems = list(self._faults.values())
        if self._has_passed and not total.is_wrong:
            total.status, total.message = Status.PASS, ""
        return total


def _add(total: Result, result: Result) -> None:
    total.calls = dict(Counter(total.calls) + Counter(result.calls))
    for name in ("seconds", "compared", "samples"):
        setattr(total, name, getattr(total, name) + getattr(result, name))
    for name in ("lost", "modes", "fallbacks", "relaxed"):
        setattr(total, name, list(dict.fromkeys([*getattr(total, name), *getattr(result, name)])))
    for name in ("card", "machine", "reference", "signal", "output"):
        setattr(total, name, getattr(total, name) or getattr(result, name))
    for omission in result.omitted:
        same = next(
            (
                each
                for each in total.omitted
                if (each.status, each.reason) == (omission.status, omission.reason)
            ),
            None,
        )
        if same:
            same.calls = [*same.calls, *omission.calls][:_MOST_CALLS_LISTED]
        else:
            total.omitted.append(omission)
    errors = [
        (each.units, each.allowed_units or 0) for each in (total, result) if each.units and not each.problems
    ]
    total.units, total.allowed_units = nearest_to_its_limit(errors) or (None, None)
