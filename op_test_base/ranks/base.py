"""The base class of tests that need several cards."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar

from op_test_base.backend import current
from op_test_base.core.errors import Reported
from op_test_base.core.findings import Probe
from op_test_base.core.outcome import Ending, Outcome
from op_test_base.core.problem import Problem, call_hash, fingerprint
from op_test_base.core.result import Result
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Kind
from op_test_base.engine import endings
from op_test_base.engine.context import Context
from op_test_base.op_test import OpTest
from op_test_base.ranks import member
from op_test_base.ranks.member import Reply
from op_test_base.ranks.team import Team
from op_test_base.sources.checker import Checker
from op_test_base.sources.declared import defects
from op_test_base.supervisor.address import ClassAddress
from op_test_base.supervisor.watchdog import Watchdog

__unittest = __tracebackhide__ = True


class RankTest(OpTest):
    """Each test runs once on every rank, after `init_parallel_env`, and passes if it passes on all of them.

    The tests of a class share their processes. docs/system-tests.md has an example.
    """

    ranks: ClassVar[int] = 2
    timeout: ClassVar[float] = 60.0  # seconds for a test, once the ranks are up

    _team: ClassVar[Team | None] = None

    def __init__(self, methodName: str = "runTest") -> None:
        super().__init__(methodName)
        self._run_on_a_rank: Callable[..., Reply] = member.run_test
        self._replies: Sequence[Reply] = ()
        if member.rank is None and (body := getattr(self, methodName, None)):
            # Only the ranks set up, run and tear down.
            vars(self).update(setUp=_nothing, tearDown=_nothing)
            vars(self)[methodName] = functools.wraps(body)(lambda: self._run_on_ranks(body))

    @property
    def rank(self) -> int:
        assert member.rank is not None, "only a test's body runs on a rank"
        return member.rank

    @property
    def ring_id(self) -> int:
        """Of all ranks, for the collective operators of a program. Each rank must ask for it."""
        return member.ring_of_all()

    def assert_close(self, *args: Any, **kwargs: Any) -> None:
        """A mismatch fails the test at its end: a rank that left early would keep the others waiting."""
        with contextlib.suppress(Reported):
            super().assert_close(*args, **kwargs)

    def _run_on_ranks(self, body: Any) -> None:
        device, subject = current(), getattr(body, "subject", Subject())
        if device.is_cpu or len(device.cards) < self.ranks:
            has = "is not a plugin's device" if device.is_cpu else f"has {len(device.cards)} in use"
            self.skipTest(f"needs {self.ranks} cards, and {device.name} {has}")
        with self._reporting():
            checker, test_class = self._checker(subject), type(self)
            checker.require_kernels(checks_names=not defects.is_shipped(test_class))
            checker.add(_without_collectives(checker.context))
            self._watchdog.leave_step()
            team = vars(test_class).get("_team") or self._start_team(self._watchdog)
            try:
                request = self.timeout, self._run_on_a_rank, ClassAddress.of(test_class), self._testMethodName
                replies = team.ask(self._watchdog.attempt, *request) if team.is_usable else team.greetings
                self._replies = replies
                self._adopt(replies, checker)
            finally:
                if not team.is_usable:
                    test_class._dismiss()

    @classmethod
    def _start_team(cls, watchdog: Watchdog) -> Team:
        cls._team = Team(current(), cls.ranks, watchdog)
        cls.addClassCleanup(cls._dismiss)
        return cls._team

    @classmethod
    def _dismiss(cls) -> None:
        if team := vars(cls).get("_team"):
            cls._team = None
            team.close()

    def _adopt(self, replies: Sequence[Reply], checker: Checker) -> None:
        """The result of the rank that says most: one that names a culprit, else the nearest to its limit."""
        results, own = [reply.result for reply in replies], self._tally.result
        failed = {rank: result.problems[0].kind for rank, result in enumerate(results) if result.problems}

        def weight(result: Result) -> tuple[bool, bool, float]:
            is_blamed = any(problem.blamed for problem in result.problems)
            return bool(result.problems), is_blamed, (result.units or 0) / (result.allowed_units or 1)

        telling = max(results, key=weight)
        for name in (field.name for field in fields(Result) if field.name not in ("status", "message")):
            setattr(own, name, getattr(telling, name) or getattr(own, name))
        own.compared = min(result.compared for result in results)
        own.fallbacks = sorted({kernel for result in results for kernel in result.fallbacks})
        own.problems = [_of_ranks(problem, failed, checker.context) for problem in telling.problems]
        for reply in () if failed else replies:
            if reply.skip is not None:
                checker.add(Outcome(ending=Ending(reply.result.status, reply.skip)))


def _of_ranks(problem: Problem, failed: dict[int, Kind | None], context: Context) -> Problem:
    ranks, subject = [str(rank) for rank, kind in failed.items() if kind is problem.kind], context.subject
    problem = replace(problem, message=f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {problem.message}")
    if problem.sample or problem.kind is None or problem.kind is Kind.ERROR:
        return problem
    names = subject.callbacks or subject.kernels  # the rank could not say who was at fault
    name = fingerprint(names, call_hash(context.name, ""), problem.kind)
    problem = replace(problem, sample=context.name, fingerprint=name)
    return problem.accusing(names) if subject.callbacks else problem.suspecting(names)


def _without_collectives(context: Context) -> Outcome | None:
    """A test of another callback can still be judged when one of the probe's is wrong."""
    finding, callbacks = context.executor.spoiled(Probe.COLLECTIVES), context.subject.callbacks
    if not finding:
        return None
    if not finding.problem:
        return endings.unsupported(context, callbacks, finding.absent)
    is_another = callbacks and finding.problem.blamed and not set(callbacks) & set(finding.problem.blamed)
    return None if is_another else endings.skipped(finding.loss)


def _nothing() -> None:
    pass
