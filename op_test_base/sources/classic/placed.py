"""A test that names the places of its checks, as the files written for Paddle's op_test.py do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from op_test_base.backend import CPUPlace, cpu, current
from op_test_base.core.errors import StopTest, Unsupported
from op_test_base.core.outcome import Ending, Outcome
from op_test_base.core.subject import Subject
from op_test_base.core.tally import Tally
from op_test_base.core.vocabulary import Status
from op_test_base.engine.context import Context
from op_test_base.sources.checker import Checker
from op_test_base.sources.device_test_case import DeviceTestCase

__unittest = __tracebackhide__ = True


class PlacedTest(DeviceTestCase):
    _running: ClassVar[list[PlacedTest]] = []

    @classmethod
    def _in_hand(cls) -> PlacedTest:
        """For a check that is a function. Under another runner, a plain test has no tally of its own."""
        return cls._running[-1] if cls._running else PlacedTest()

    def run(self, result: Any = None) -> Any:
        self._running.append(self)
        try:
            return super().run(result)
        finally:
            self._running.pop()

    @contextlib.contextmanager
    def _checker_on(self, place: Any) -> Iterator[Checker]:
        """Any place but the CPU's means the chosen device, on the card that this process was given."""
        context, tally = self._context(Subject()), self._tally
        context = replace(context, name=f"{context.name} {tally.result.samples or ''}")
        if is_aside := isinstance(place, CPUPlace) and not current().is_cpu:
            self.addCleanup(self._require_device_check)
            context.watchdog.leave_step()
            context, tally = Context(cpu(), Subject(), context.name), Tally()
        try:
            (checker := Checker(context, tally)).require_kernels()
            yield checker
        except StopTest:
            failure = self._failure(tally.result.problems[-1])
            raise (AssertionError(f"On CPUPlace: {failure}") if is_aside else failure) from None
        except Unsupported as error:
            self._tally.add(Outcome(ending=Ending(Status.UNSUPPORTED, error.reason)))
            raise
        finally:
            self._report_probes()

    def _require_device_check(self) -> None:
        if not self._tally.result.samples:
            self.skipTest(f"it checks only CPUPlace, which says nothing about {current().name}")
