"""The base class of tests that need several cards."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import unittest
from collections.abc import Sequence
from typing import Any, ClassVar

from op_test_base.device import current
from op_test_base.engine.ledger import KernelFailure
from op_test_base.op_test import OpTest
from op_test_base.ranks import member
from op_test_base.ranks.member import Reply, Request
from op_test_base.ranks.team import Team
from op_test_base.records.evidence import Evidence, Subject

__unittest = __tracebackhide__ = True

_START_SECONDS = 300.0


class RankTest(OpTest):
    """Each test runs once on every rank, after `init_parallel_env`, and passes if it passes on all of them.

    The tests of a class share their processes. docs/system-tests.md has an example.
    """

    ranks: ClassVar[int] = 2
    timeout: ClassVar[float] = 60.0  # seconds for a test, once the ranks are up

    first_mismatch: tuple[str, Evidence] | None = None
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
        try:
            super().assert_close(*args, **kwargs)
        except KernelFailure as failure:
            self.first_mismatch = self.first_mismatch or (str(failure), copy.deepcopy(self.evidence))

    def _run_on_ranks(self, body: Any) -> None:
        device, subject = current(), getattr(body, "subject", Subject())
        if device.is_cpu or len(device.cards) < self.ranks:
            has = "is not a plugin's device" if device.is_cpu else f"has {len(device.cards)} in use"
            self.skipTest(f"needs {self.ranks} cards, and {device.name} {has}")
        self._open_ledger(subject.kernels, subject.dtype)
        test_class = type(self)
        request = Request(
            test_class.__module__,
            inspect.getfile(test_class),
            test_class.__qualname__,
            self._testMethodName,
            sys.path,
        )
        try:
            self._conclude(self._started_team().ask(request, self.timeout))
        finally:
            if test_class._team and not test_class._team.is_usable:
                test_class._dismiss()

    def _started_team(self) -> Team:
        test_class = type(self)
        if not vars(test_class).get("_team"):
            test_class._team = Team(current(), self.ranks)
            test_class.addClassCleanup(test_class._dismiss)
            if problems := _problems(test_class._team.ask(None, _START_SECONDS)):
                raise KernelFailure(f"The ranks did not start.\n{problems}")
        assert test_class._team
        return test_class._team

    @classmethod
    def _dismiss(cls) -> None:
        if team := vars(cls).get("_team"):
            cls._team = None
            team.close()

    def _conclude(self, replies: Sequence[Reply]) -> None:
        failed = [reply.evidence for reply in replies if reply.problem]
        seen = [reply.evidence for reply in replies]
        # The account of the rank that says most: one that names a culprit, else the one nearest to its limit.
        telling = max(failed or seen, key=lambda e: (bool(e.blamed), (e.units or 0) / (e.allowed_units or 1)))
        if telling.kernels:
            self.evidence = telling
        self.evidence.samples = min(evidence.samples for evidence in seen)
        self.evidence.fallbacks = sorted({kernel for evidence in seen for kernel in evidence.fallbacks})
        if failed:
            raise KernelFailure(_problems(replies))
        for reply in replies:
            if reply.skip is not None:
                raise unittest.SkipTest(reply.skip)


def _nothing() -> None:
    pass


def _problems(replies: Sequence[Reply]) -> str:
    ranks_by_text: dict[str, list[str]] = {}
    for rank, reply in enumerate(replies):
        if reply.problem:
            ranks_by_text.setdefault(reply.problem, []).append(str(rank))
    return "\n".join(
        f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {text}" for text, ranks in ranks_by_text.items()
    )
