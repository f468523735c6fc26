"""The base class of tests that need several cards."""

from __future__ import annotations

import contextlib
import functools
import unittest
from collections.abc import Sequence
from typing import Any, ClassVar

from op_test_base.backend import current
from op_test_base.core.errors import Reported
from op_test_base.core.findings import Probe
from op_test_base.core.problem import call_hash, fingerprint
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Kind
from op_test_base.engine.session import Session
from op_test_base.op_test import OpTest
from op_test_base.ranks import member
from op_test_base.ranks.member import Reply
from op_test_base.ranks.team import Team
from op_test_base.sources.declared.bodies import open_session
from op_test_base.supervisor import progress
from op_test_base.supervisor.address import ClassAddress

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
        if member.rank is None and (body := getattr(self, methodName, None)):
            # Only the ranks set up, run and tear down.
            vars(self).update(setUp=_nothing, tearDown=_nothing)
            vars(self)[methodName] = functools.wraps(body)(lambda: self._run_on_ranks(body))

    @property
    def rank(self) -> int:
        assert member.rank is not None, "only a test's body runs on a rank"
        return member.rank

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
            session, test_class = open_session(self, subject), type(self)
            _require_collectives(session)
            progress.leave_step()
            team = vars(test_class).get("_team") or self._start_team()
            try:
                request = member.run_test, ClassAddress.of(test_class), self._testMethodName
                self._conclude(
                    team.ask(self.timeout, *request) if team.is_usable else team.greetings, session
                )
            finally:
                if not team.is_usable:
                    test_class._dismiss()

    @classmethod
    def _start_team(cls) -> Team:
        cls._team = Team(current(), cls.ranks)
        cls.addClassCleanup(cls._dismiss)
        return cls._team

    @classmethod
    def _dismiss(cls) -> None:
        if team := vars(cls).get("_team"):
            cls._team = None
            team.close()

    def _conclude(self, replies: Sequence[Reply], session: Session) -> None:
        seen = [reply.evidence for reply in replies]
        failed = {rank: evidence for rank, evidence in enumerate(seen) if evidence.problems}
        # The account of the rank that says most: one that names a culprit, else the one nearest to its limit.
        telling = max(
            failed.values() or seen, key=lambda e: (bool(e.blamed), (e.units or 0) / (e.allowed_units or 1))
        )
        vars(self.evidence).update({name: value for name, value in vars(telling).items() if value})
        self.evidence.compared = min(evidence.compared for evidence in seen)
        self.evidence.fallbacks = sorted({kernel for evidence in seen for kernel in evidence.fallbacks})
        for problem in telling.problems:
            ranks = [str(rank) for rank, each in failed.items() if each.problems[0].kind == problem.kind]
            problem.message = f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {problem.message}"
            if not problem.sample and problem.kind != Kind.ERROR:  # the rank could not say who was at fault
                names = list(session.subject.callbacks or session.tested)
                problem.sample, problem.fingerprint = (
                    session.name,
                    fingerprint(names, call_hash(session.name, ""), Kind(problem.kind)),
                )
                problem.blamed, problem.suspects = (
                    (names, []) if len(session.subject.callbacks) == 1 else ([], names)
                )
        for reply in () if failed else replies:
            if reply.skip is not None:
                raise unittest.SkipTest(reply.skip)


def _require_collectives(session: Session) -> None:
    """A test of another callback can still be judged when one of the probe's is wrong."""
    finding = session.executor.spoiled(Probe.COLLECTIVES)
    if finding and finding.problem:
        callbacks = session.subject.callbacks
        if not callbacks or not finding.problem.blamed or set(callbacks) & set(finding.problem.blamed):
            raise unittest.SkipTest(finding.loss)
    elif finding:
        session.lack(session.subject.callbacks, finding.absent)


def _nothing() -> None:
    pass
