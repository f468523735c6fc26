"""After a test has failed: give each of its problems the tested condition under which it happens."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from op_test_base.core.draw import Draw
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Kind
from op_test_base.explain.example import Example, Symptom, symptom
from op_test_base.runner.recovery import Recovery

if TYPE_CHECKING:
    from op_test_base.explain.clauses import Rule

_UNEXPLAINED = (Kind.TIMEOUT, Kind.ERROR, Kind.MISSING, Kind.ACCEPTED)  # a hang costs seconds for each call
_LEAST_SECONDS = 3.0  # for each test, to confirm what is known of its kernel


@dataclass
class _Kernel:
    """What a run has found out about one kernel."""

    seconds: float  # that are left
    rules: dict[Symptom, dict[Rule, Draw]] = field(
        default_factory=lambda: defaultdict(dict)
    )  # each with its smallest
    lock: threading.Lock = field(default_factory=threading.Lock)


class Explanations:
    """Of one run. Each kernel has so many seconds, which only its failures use."""

    def __init__(self, seconds: float, deadline: float = float("inf")) -> None:
        self._seconds, self._deadline = seconds, deadline
        self._kernels: dict[str, _Kernel] = {}

    def add_to(self, result: Result, recovery: Recovery) -> dict[int, Example]:
        """Gives the smallest call that was found for each problem, by the problem's place."""
        groups: dict[tuple[str, Symptom], list[int]] = defaultdict(list)
        for at, problem in enumerate(result.problems if self._seconds and recovery.has_space else ()):
            if (
                len(problem.blamed) == 1
                and problem.run
                and problem.call is not None
                and problem.kind not in _UNEXPLAINED
            ):
                groups[problem.blamed[0], symptom(problem)].append(at)
        smallest: dict[int, Example] = {}
        for (name, wanted), places in groups.items():
            from op_test_base.runner.problem_group import ProblemGroup  # only a failure costs NumPy's import

            kernel = self._kernels.setdefault(name, _Kernel(self._seconds))
            with kernel.lock:
                started = time.monotonic()
                seconds = max(kernel.seconds / (1 + (len(groups) > 1)), _LEAST_SECONDS)
                group = ProblemGroup(recovery, name, [result.problems[at] for at in places])
                group.explain(
                    kernel.rules[wanted], min(self._deadline, started + seconds), kernel.seconds > 0
                )
                kernel.seconds -= time.monotonic() - started
            for at, problem, example in zip(places, group.problems, group.smallest):
                result.problems[at] = problem
                smallest |= {at: example} if example else {}
        if any(kind is not Kind.VALUES for _, (kind, _) in groups):
            recovery.replace_worker()
        return smallest
