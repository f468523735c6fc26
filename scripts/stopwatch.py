"""A pytest plugin that times Paddle's calls and the references in each worker of a real run.

Operators, graph building, executors, copies of inputs and results, references and hand-written tests count.
Guard tensors, witnessing, samples, comparisons, other processes, start-up and reports are the harness's.
So are the logs that the witness has Paddle write inside its calls: `share_without_logs` takes them out.
"""

from __future__ import annotations

import functools
import os
import time
import unittest
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

FOLDER = "STOPWATCH_FOLDER"  # gets a file of seconds for each worker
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


def pytest_plugin_registered(plugin_name: str) -> None:
    if plugin_name == "op_test_base.compat.plugin":  # a worker loads it after Paddle, before any test file
        _start()


def _start() -> None:
    from op_test_base.declared import bodies as generated
    from op_test_base.declared import gradients as differentiated
    from op_test_base.device import internals
    from op_test_base.modes import dygraph, static

    import paddle

    _stopwatch.watch(dygraph, "_call", "_read")
    _stopwatch.watch(internals, "eager_tensor", "execute", "fetch")
    _stopwatch.watch(static._Program, "add", "differentiate")
    _stopwatch.watch(paddle.static.Executor, "__init__", "run")
    _stopwatch.watch(paddle, "as_strided", "seed")
    _stopwatch.watch(differentiated.DifferentiatedCall, "_reference", "_stated_gradient")
    _stopwatch.watch(generated, "run_hand_written")


def pytest_runtest_teardown() -> None:
    """After every test, since a worker that is replaced ends without notice."""
    with Path(os.environ[FOLDER], str(os.getpid())).open("a") as file:
        print(_stopwatch.total, file=file)


def share_without_logs(every: int = 10) -> float:
    """How much of the timed seconds is left without the witness. Tests take turns, so drift cancels."""
    from op_test_base import OpTest  # noqa: F401  (loads the simulator)  # isort: skip
    from op_test_base.device import trace as witness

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
        first = seconds_of(test)
        again = seconds_of(test)
        with mock.patch.object(witness, "watch", lambda *_: nullcontext()):
            bare = seconds_of(test)
        # Only the first run computes the references, which write no logs.
        with_logs, without = with_logs + first, without + first - (again - bare)
    return without / with_logs


if __name__ == "__main__":
    from op_test_base.cli import main as cli
    from op_test_base.runner import pool

    pool.PYTEST_VARIABLES["PYTEST_PLUGINS"] = "stopwatch"
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    raise SystemExit(cli.main())
