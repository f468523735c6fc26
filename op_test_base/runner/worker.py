"""A worker: it opens the device, and then does what the controller orders, one thing at a time."""

from __future__ import annotations

import os
import platform
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pkgutil import resolve_name

from op_test_base import backend, compat
from op_test_base.backend import card, identity, internals
from op_test_base.backend.errors import Caught, is_native
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.core import settings
from op_test_base.core.attempt import Access, Attempt, Note
from op_test_base.core.errors import SetupError, did_you_mean, explain
from op_test_base.core.findings import Probe
from op_test_base.core.outcome import Ending
from op_test_base.core.result import Result
from op_test_base.core.tally import Tally
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.engine import endings
from op_test_base.engine.context import Context
from op_test_base.engine.limits import check_conditions
from op_test_base.formats import schema
from op_test_base.probes import basics as probes
from op_test_base.probes.health import health_of
from op_test_base.ranks import collectives
from op_test_base.runner import digests, keyword
from op_test_base.runner.collector import Collector, Task, Test
from op_test_base.runner.footprint import Footprint
from op_test_base.runner.orders import Listed, Order, Reply, Selection
from op_test_base.runner.targets import Target
from op_test_base.sources.device_test_case import DeviceTestCase
from op_test_base.sources.unittest_result import UnittestResult
from op_test_base.supervisor import child
from op_test_base.supervisor.watchdog import Watchdog

import paddle

_NOT_FOUND = "another worker did not find this test; a file must give the same tests each time it is imported"


def serve(channel: Connection) -> None:
    worker = None
    try:
        while True:
            order = schema.loads(Order, channel.recv())
            child.note(Note())
            child.allow(None)
            try:
                worker = worker or Worker(order.slot or 0)
                refusal = card.take() if order.slot is not None and order.takes_card else None
                reply = Reply(no_card=refusal) if refusal else worker.obey(order)

            except SetupError as error:
                reply = Reply(broken=str(error))
            except Exception as error:
                reply = Reply(broken=f"a worker failed: {explain(error)}")
            channel.send(schema.dumps(reply))
    except EOFError:
        internals.runtime.release_devices()


class Worker:
    def __init__(self, slot: int) -> None:
        if not os.environ.get(settings.KEEP_BASE_CLASS):
            compat.install()
        if moved := os.environ.get(settings.ON_CPU):
            names = [
                os.environ.get(settings.BLACK_LIST),
                *internals.registry.with_legacy_names(moved.split(",")),
            ]
            os.environ[settings.BLACK_LIST] = ",".join(filter(None, names))
        cards = backend.current().cards
        if turn := slot % max(1, len(cards)):  # tests use the first card of the list
            os.environ[settings.DEVICE] = str(
                settings.DeviceSpec(backend.current().name, cards[turn:] + cards[:turn])
            )
        self._device = backend.current()
        paddle.set_device(self._device.paddle_name)  # for plain tests, which name no place
        child.die_at_once()  # the driver may have taken the signals as it opened the card
        self._device.custom_operators()  # every worker loads them, whatever it goes on to run
        self._collector, self._footprint = Collector(), Footprint()

    def obey(self, order: Order) -> Reply:
        watchdog = Watchdog(order.attempt or Attempt())
        health_of(self._device).adopt(watchdog.attempt.findings)
        if order.probe:
            child.take_output()
            if order.probe is Probe.COLLECTIVES:
                finding = collectives.probe(self._device, watchdog)
            else:
                finding = probes.probe(order.probe, self._device, watchdog)
            # A kernel's first launch must be one that is judged.
            is_spent = bool(finding.kernel)
            return Reply(finding=finding, has_met_a_busy_card=watchdog.has_met_a_busy_card, is_spent=is_spent)
        if order.task and order.target is None:
            return Reply(answer=resolve_name(order.task)(Task(order.argument, watchdog, self._collector)))
        if order.target is None:
            return self._describe() if order.selection else Reply()
        if not os.path.exists(order.target.path):
            raise SetupError(f"{order.target.path} is not on {platform.node()}")
        outcome = UnittestResult()
        try:
            tests = self._collector.tests(order.target)
        except BaseException as error:  # sys.exit() too
            outcome.add(error, "the file could not be imported: ")
            return Reply(result=self._finished(outcome.result(Result(order.target.name, Status.PASS))))
        if order.test is None:
            return (
                self._list(order.target, list(tests.values()), order.selection)
                if order.selection
                else Reply()
            )
        if order.test not in tests:
            return Reply(result=Result(order.test, Status.FAIL, message=_NOT_FOUND))
        if order.task:
            task = Task(order.argument, watchdog, self._collector, tests[order.test])
            return Reply(answer=resolve_name(order.task)(task))
        return self._run(tests[order.test], tests.get(order.following or ""), order.body, watchdog)

    def _describe(self) -> Reply:
        check_conditions()
        return Reply(
            environment=identity.describe(self._device),
            cpu_kernels={name: sorted(dtypes) for name, dtypes in backend.cpu().kernels.items()},
            kernel_names=sorted({*internals.registry.kernel_names(), *self._device.custom_operators()}),
        )

    def _list(self, target: Target, tests: list[Test], selection: Selection) -> Reply:
        reply, is_wanted = Reply(sources=digests.loaded()), keyword.matcher(selection.keyword)
        for name in target.only:
            if not any(test.is_named(name) for test in tests):
                hint = did_you_mean(name, {f"{test.class_name}::{test.method}" for test in tests}, 0.8)
                raise SetupError(f"{target.name} has no test {name}{hint}")
        if selection.kernels:
            judged = {test.id: test.judged() for test in tests}
            if None not in judged.values():
                reply.judged = sorted({name for names in judged.values() for name in names or ()})
            tests = [test for test in tests if set(judged[test.id] or ()) & set(selection.kernels)]
        reply.tests = [
            replace(_listed(test), lacking=self._lacking(test))
            for test in tests
            if (settings.level() == "large" or not test.subject.large)
            and (not target.only or any(map(test.is_named, target.only)))
            and is_wanted(
                [
                    os.path.basename(target.name),
                    test.class_name,
                    test.method,
                    *(mark.name for mark in test.marks()),
                ]
            )
        ]
        return reply

    def _lacking(self, test: Test) -> Ending | None:
        """A name that Paddle does not know, or a promise that is broken, is for the test to report."""
        subject, known = test.subject, internals.registry.kernel_names()
        absent = [name for name in subject.kernels_to_see if not self._device.has(name, subject.dtype)]
        if not (
            absent and issubclass(test.test_class, DeviceTestCase) and all(name in known for name in absent)
        ):
            return None
        ending = (outcome := endings.unavailable(Context(self._device, subject))) and outcome.ending
        return ending if ending and ending.status is Status.UNSUPPORTED else None

    def _run(self, test: Test, following: Test | None, body: str | None, watchdog: Watchdog) -> Reply:
        case, answers = None, [""]
        # Only a declared test is sure to need nothing that the one before it has left.
        if (
            self._footprint.count_test()
            and following
            and following.is_declared
            and following.test_class is not test.test_class
        ):
            following = None
        outcome, started = UnittestResult(), time.perf_counter()
        child.take_output()
        try:
            self._collector.enter(test)
            case = test.case(watchdog)
            if body:
                setattr(case, test.method, lambda: answers.append(resolve_name(body)(case)))
            outcome.run(case)
        except BaseException as error:  # in the user's set-up
            outcome.add(error)
        watchdog.leave_step()
        try:
            self._collector.leave(following)
        except BaseException as error:
            outcome.add(error, "in teardown: ")
        result = self._finished(outcome.result(_listed(test).result()))
        result.seconds = round(time.perf_counter() - started, 4)
        tally = case._tally if isinstance(case, DeviceTestCase) else Tally()
        is_spent = (
            test.subject.large
            or test.subject.ends_worker
            or test.subject.cards != 1
            or (watchdog.attempt.access is Access.LENT and not test.subject.ranks)  # it may have the card now
            or not set(watchdog.attempt.harmful).isdisjoint(tally.launched)
            or tally.has_broken_device
            or self._may_be_harmed(result)
            or (not following and not self._footprint.settle())
        )
        reply = Reply(result=result, answer=answers[-1], lost_variants=tally.lost_variants)
        return replace(
            reply,
            slowest=watchdog.slowest,
            is_spent=is_spent,
            has_met_a_busy_card=watchdog.has_met_a_busy_card,
        )

    def _finished(self, result: Result) -> Result:
        result.card = None if self._device.is_cpu else self._device.cards[0]
        output = child.take_output()
        result.output = output if result.is_wrong else ""
        return result

    def _may_be_harmed(self, result: Result) -> bool:
        """A kernel that writes where it should not may have spoiled the process; an error, the card."""
        kinds = {problem.kind for problem in result.problems}
        if Kind.OVERWROTE in kinds:
            return True
        if not kinds & {Kind.RAISED, Kind.ERROR}:
            return False
        if (works := health_of(self._device).still_works()) is not None:
            return not works
        # With nothing to try the card on, an error from Paddle's own code is reason enough.
        has_native_error = any(is_native(problem.message) for problem in result.problems)
        return has_native_error and not (result.plain and _adds(self._device))


def _adds(device: backend.Device) -> bool:
    """A plain test may count on what the tests before it left, so its worker is not replaced lightly."""
    with Caught(), dygraph_on(device):
        return (paddle.to_tensor([1.0]) + paddle.to_tensor([2.0])).item() == 3
    return False


def _listed(test: Test) -> Listed:
    return Listed(test.id, test.subject, test.is_plain, test.is_declared)
