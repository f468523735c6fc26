"""A capture as a file of tests: a class for each kernel, with a method for each pass and dtype."""

from __future__ import annotations

import re
import unittest
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.capture import catalogue
from op_test_base.core import settings
from op_test_base.core.attempt import Step
from op_test_base.core.call import Call
from op_test_base.core.problem import call_hash
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import ReferenceKind
from op_test_base.engine.examiner import Examiner
from op_test_base.formats.captures import Recorded
from op_test_base.formats.model import CLASS_NAME, Job
from op_test_base.model import call_by_call, deployed
from op_test_base.operators import facts
from op_test_base.sources.captured import calls
from op_test_base.sources.captured.calls import NotReplayable, Replay
from op_test_base.sources.device_test_case import DeviceTestCase
from op_test_base.supervisor import progress

import paddle

__unittest = __tracebackhide__ = True

_SECONDS = 300.0
_WHOLE_MODEL_SECONDS = 7 * 86400.0  # each call has a watchdog of its own
_ELEMENTS_PER_SECOND = 1e5  # of a failing call, whose reference is computed twenty times over


class Captured(DeviceTestCase):
    """A test of a capture. Besides running it, `bench` takes its calls from `counted_calls`."""

    def counted_calls(self) -> Iterator[tuple[Call, int]]:
        """Its Calls, each with how often the model made it. Those of `test_grad_*` have `case.wrt`."""
        return ((call, replay.count) for replay, call in built(self.replays, self.evidence.lose))

    @property
    def forward_kernels(self) -> list[str]:
        """Those that run before the gradient kernels under test."""
        return list(dict.fromkeys(kernel for replay in self.replays for kernel in replay.forward_kernels))

    @property
    def replays(self) -> Sequence[Replay]:
        method = getattr(type(self), self._testMethodName)
        return method.arguments[0] if method.body is replay_all else ()

    @classmethod
    def probe_kernels(cls, method_name: str) -> tuple[str, ...]:
        return getattr(cls, method_name).subject.kernels


def module_of(path: Path) -> ModuleType:
    capture = calls.load(path, settings.replay_dtype())
    grouped: dict[tuple[Subject, bool], list[Replay]] = defaultdict(list)
    for replay in calls.replays(capture):
        grouped[replay.subject, replay.is_backward].append(replay)
    classes: dict[str, dict[str, Any]] = defaultdict(dict)
    if (job := Job.current()) and path.resolve() == job.calls.resolve():
        classes[CLASS_NAME] = _whole_model(job)
    for (subject, is_backward), replays in grouped.items():
        elements = sum(each.size for replay in replays for each in replay.call.tensors)
        seconds = elements / _ELEMENTS_PER_SECOND
        subject = Subject(subject.kernels, subject.dtype, seconds=seconds if seconds > _SECONDS else None)
        name = f"test_{'grad' if is_backward else 'output'}_{subject.dtype}"
        classes["_".join(subject.kernels)][name] = method(subject, replay_all, replays)
    left_out: dict[str, list[Recorded]] = defaultdict(list)
    for call in capture.calls:
        if call.left_out:
            left_out[re.sub(r"\W", "_", call.op.partition("(")[0][:80])].append(call)
    for name, refused in left_out.items():
        classes["left_out"][f"test_{name}"] = method(Subject(), _skip, refused)
    module = ModuleType(path.stem)
    for name, methods in classes.items():
        vars(module)[name] = type(name, (Captured,), {"__module__": module.__name__, **methods})
    return module


def _whole_model(job: Job) -> dict[str, Any]:
    """These come first, so that the model meets a fresh process."""
    form, subject = (
        catalogue.source(job.source, job.working_folder).form,
        Subject(seconds=_WHOLE_MODEL_SECONDS),
    )
    tests = {"test_call_by_call": method(subject, call_by_call.run_call_by_call, job)} if form.can_run else {}
    if form is catalogue.Form.SAVED:
        tests["test_inference"] = method(Subject(), deployed.run, job)
    return tests


def method(subject: Subject, body: Callable[..., None], *arguments: Any) -> Callable[[Captured], None]:
    def test(self: Captured) -> None:
        body(self, subject, *arguments)

    vars(test).update(subject=subject, body=body, arguments=arguments)
    return test


def built(replays: Sequence[Replay], unfit: Callable[[str], None]) -> Iterator[tuple[Replay, Call]]:
    for number, replay in enumerate(replays):
        # The engine counts its calls from 0 upwards, and a reference comes before its call has a number.
        step = Step([], None, replay.call.op, call_hash(replay.call.identity, ""), call=-1 - number)
        try:
            if any(problem.call == step.call for problem in progress.attempt().fatal):
                raise NotReplayable("the inputs that were drawn for it kill Paddle's CPU")
            with progress.taking(step):
                call = replay.build()
            yield replay, call
        except NotReplayable as reason:
            unfit(f"a call of {replay.call.op} was not replayed, since {reason}")


def replay_all(test: Captured, subject: Subject, replays: Sequence[Replay]) -> None:
    with test._reporting():
        session, evidence = test._open(subject, test.forward_kernels), test.evidence
        session.require_kernels(checks_names=False)
        evidence.reference = ReferenceKind.PADDLE_CPU
        evidence.note_relaxed([reason for replay in replays for reason in replay.accuracy().reasons])
        with dygraph_on(session.device):
            paddle.seed(settings.seed())
            Examiner(session).examine(call for _, call in built(replays, evidence.lose))
        # Paddle does not log a gathering that is asked for. It raises rather than fall back.
        is_gathering = subject.kernels == (facts.GATHERS_VIEWS,)
        doubt = None if is_gathering else session.dispatches.doubt(subject.kernels, subject.dtype)
        if is_gathering and not session.executor.makes_views([subject.dtype or ""]):
            doubt = "Paddle makes no views with gaps on this device"
        # Unlike a declared test, a capture is not at fault if the device takes another way.
        if not session.conclude_check(bool(doubt)) and (doubt or not evidence.compared):
            unjudged = evidence.lost[0] if evidence.lost else "its results have no elements"
            raise unittest.SkipTest(doubt if doubt and evidence.compared else unjudged)


def _skip(test: Captured, _: Subject, refused: Sequence[Recorded]) -> None:
    count, reasons = sum(call.count for call in refused), dict.fromkeys(call.left_out for call in refused)
    test.skipTest(
        f"{count} {'call' if count == 1 else 'calls'} cannot be replayed: {'; '.join(list(reasons)[:3])}"
    )
