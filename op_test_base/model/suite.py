"""A capture as a file of tests: a class for each kernel, with a method for each pass and dtype."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from op_test_base.capture import catalogue
from op_test_base.core import settings
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Mode
from op_test_base.formats import captures
from op_test_base.formats.captures import Recorded
from op_test_base.formats.model import CLASS_NAME, LIVE_TEST, Job
from op_test_base.model import call_by_call, deployed
from op_test_base.op_test import OpTest
from op_test_base.sources.captured import calls
from op_test_base.sources.captured.calls import Replay
from op_test_base.sources.captured.source import CapturedSource
from op_test_base.sources.device_test_case import DeviceTestCase
from op_test_base.sources.source import generated_test, source_test

__unittest = __tracebackhide__ = True

_SECONDS = 300.0
_WHOLE_MODEL_SECONDS = 7 * 86400.0  # each call has a watchdog of its own
_ELEMENTS_PER_SECOND = 1e5  # of a failing call, whose reference is computed twenty times over


class Captured(DeviceTestCase):
    """A test of a capture."""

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
        classes["_".join(subject.kernels)][name] = source_test(subject, CapturedSource, replays)
    left_out: dict[str, list[Recorded]] = defaultdict(list)
    for call in capture.calls:
        if call.left_out:
            left_out[re.sub(r"\W", "_", call.op.partition("(")[0][:80])].append(call)
    for name, refused in left_out.items():
        classes["left_out"][f"test_{name}"] = generated_test(Subject(), _skip, refused)
    module = ModuleType(path.stem)
    for name, methods in classes.items():
        vars(module)[name] = type(name, (Captured,), {"__module__": module.__name__, **methods})
    return module


def fit_to_the_model(test: DeviceTestCase) -> None:
    """Under `model`, a test of the shipped suite runs in a program only if the model draws in one."""
    if isinstance(test, OpTest) and (job := Job.current()):
        in_programs = _kernels_in_programs(job.calls).intersection(test.kernels)
        wanted = [Mode.DYGRAPH, *[Mode.STATIC] * bool(in_programs)]
        type(test).modes = [mode for mode in test.modes if mode in wanted] or test.modes


@cache
def _kernels_in_programs(path: Path) -> set[str]:
    return {kernel for call in captures.read(path).calls if call.static for kernel, _, _ in call.launches()}


def _whole_model(job: Job) -> dict[str, Any]:
    """These come first, so that the model meets a fresh process."""
    form, tests = catalogue.source(job.source, job.working_folder).form, {}
    if form.can_run:
        subject = Subject(seconds=_WHOLE_MODEL_SECONDS, ends_worker=True)
        tests[LIVE_TEST] = generated_test(subject, call_by_call.run, job)
    if form is catalogue.Form.SAVED:
        tests["test_inference"] = generated_test(Subject(), deployed.run, job)
    return tests


def _skip(test: Captured, refused: Sequence[Recorded]) -> None:
    count, reasons = sum(call.count for call in refused), dict.fromkeys(call.left_out for call in refused)
    test.skipTest(
        f"{count} {'call' if count == 1 else 'calls'} cannot be replayed: {'; '.join(list(reasons)[:3])}"
    )
