"""Times Paddle's calls and the references in each worker of a real run.

Operators, graph building, executors, copies of inputs and results, references and hand-written tests count.
Guard bands, the trace, samples, comparisons, other processes, start-up and reports are the harness's.
So are the logs that Paddle writes for the trace inside its calls: `share_without_logs` takes them out.
"""

from __future__ import annotations

import functools
import os
import sys
import time
import unittest
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

FOLDER = "STOPWATCH_FOLDER"  # gets a file of seconds for each worker
# As sitecustomize.py, this reaches every worker: each is forked from a process that has imported Paddle.
SITE = "import os, stopwatch\nos.register_at_fork(after_in_child=stopwatch.enter_worker)\n"
_DECLARED = ("test_output_", "test_inplace_", "test_grad_", "test_second_grad_")


class Stopwatch:
    """Adds up the time spent in some functions, counting nested calls once."""

    def __init__(self) -> None:
        self.total, self._running = 0.0, False

    def watch(self, owner: Any, *names: str) -> None:
        for name in names:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._running:
                return function(*args, **kwargs)
            self._running, start = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.total += time.perf_counter() - start
                self._running = False

        return timed


_stopwatch = Stopwatch()


def enter_worker() -> None:
    if not (worker := sys.modules.get("op_test_base.runner.worker")):
        return
    obey = worker.Worker.obey

    def obey_and_note(*arguments: Any) -> Any:
        """After every order, since a worker that is replaced ends without notice."""
        _start()
        reply = obey(*arguments)
        Path(os.environ[FOLDER], f"{os.getpid()}.seconds").write_text(str(_stopwatch.total))
        return reply

    worker.Worker.obey = obey_and_note


@functools.cache
def _start() -> None:
    from op_test_base.backend import internals
    from op_test_base.backend.modes import dygraph, static
    from op_test_base.engine import on_cpu
    from op_test_base.sources.declared import calls, generate, gradients

    import paddle

    _stopwatch.watch(dygraph, "call", "_read")
    _stopwatch.watch(internals.tensors, "eager_tensor")
    _stopwatch.watch(internals.legacy, "execute")
    _stopwatch.watch(internals.programs, "fetch")
    _stopwatch.watch(static._Program, "add", "differentiate")
    _stopwatch.watch(paddle.static.Executor, "__init__", "run")
    _stopwatch.watch(paddle, "as_strided", "seed")
    _stopwatch.watch(calls.OutputCalls, "_reference")
    _stopwatch.watch(gradients.SampleCalls, "_stated_gradient")
    _stopwatch.watch(on_cpu.CpuFunction, "forward", "backward")
    _stopwatch.watch(generate, "_run_hand_written")


def share_without_logs(every: int = 40) -> float:
    """How much of the timed seconds is left without the trace. Tests take turns, so drift cancels."""
    from op_test_base import OpTest  # noqa: F401  (loads the simulator)  # isort: skip
    from op_test_base.backend.trace import Trace

    _start()
    files: Any = unittest.defaultTestLoader.discover("npu_tests")
    tests: list[Any] = [test for file in files for cls in file for test in cls]
    tests = [test for test in tests if test._testMethodName.startswith(_DECLARED)]

    def seconds_of(test: Any) -> float:
        before = _stopwatch.total
        type(test)(test._testMethodName).run(unittest.TestResult())
        return _stopwatch.total - before

    with_logs = without = 0.0
    for test in tests[::every]:
        first, again = seconds_of(test), seconds_of(test)
        with mock.patch.object(Trace, "dispatches", lambda *_: nullcontext()):
            bare = seconds_of(test)
        with_logs, without = with_logs + first, without + first - (again - bare)
    return without / with_logs
