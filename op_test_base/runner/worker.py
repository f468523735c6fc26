"""The pytest plugin inside a worker: opens the device, collects, runs, and tells the controller each step.

A step is announced before it is taken, so the controller knows what to blame if the process dies.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import json
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import pytest

from op_test_base import compat
from op_test_base.records import settings
from op_test_base.records.errors import SetupError
from op_test_base.records.evidence import Subject
from op_test_base.records.results import Result
from op_test_base.runner import keeper, kernel_index
from op_test_base.runner.footprint import Footprint
from op_test_base.runner.job import IMPORT_SECONDS, NOT_FOUND, START_SECONDS, Job
from op_test_base.runner.nodes import AwaitedNode, FileNode, TestNode
from op_test_base.runner.outcome import Outcome, explain
from op_test_base.runner.targets import Target, file_of

# xdist gives a worker the controller's sys.path, which is wrong on another machine.
_OWN_PATH = list(sys.path)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if orders := getattr(config, "workerinput", None):
        sys.path[:] = _OWN_PATH
        config.pluginmanager.register(Worker(orders))


class Worker:
    def __init__(self, orders: dict[str, Any]) -> None:
        fields = json.loads(orders["job"])
        self.job = Job(**{**fields, "targets": [Target(**target) for target in fields["targets"]]})
        self.files: dict[str, dict[str, TestNode]] = {}
        self.footprint = Footprint()
        self.slot: int = orders["slot"]
        self.channel = orders["events"]
        folder, self.clock = os.environ.pop(keeper.FOLDER), int(os.environ.pop(keeper.CLOCK))
        self.log = os.path.join(folder, keeper.LOG)
        os.set_inheritable(self.clock, False)
        os.environ.update({**self.job.variables, settings.WITNESS_FOLDER: folder})
        # Native code writes to the descriptors, and what it wrote must outlive the process.
        descriptor = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        sys.stdout = sys.stderr = open(descriptor, "w", 1, "utf-8", "backslashreplace")  # noqa: SIM115
        self.libc = ctypes.CDLL(None)
        self.send("hello", folder=folder)

    def send(self, event: str, **fields: Any) -> None:
        self.channel.send(json.dumps([event, fields], default=_plain))

    def allow(self, seconds: float) -> None:
        os.write(self.clock, b"%f\n" % seconds)

    def begin(self, test_id: str, seconds: float) -> None:
        os.truncate(self.log, 0)
        self.allow(seconds)
        self.send("begin", id=test_id, seconds=seconds)

    def give_up(self, message: str) -> NoReturn:
        self.send("broken", message=message)
        os._exit(2)

    def open_device(self) -> dict[str, Any]:
        compat.install()
        import numpy

        from op_test_base import device

        import paddle

        if self.slot:  # tests use the first card of the list
            named = settings.device() or settings.DeviceSpec(device.current().device_type)
            cards = named.cards or tuple(device.current().cards)
            if turn := self.slot % max(1, len(cards)):
                os.environ[settings.DEVICE] = str(
                    settings.DeviceSpec(named.name, cards[turn:] + cards[:turn])
                )
        self.device = device.current()
        paddle.set_device(self.device.paddle_name)  # for plain tests, which name no place
        self.card = None if self.device.is_cpu else self.device.cards[0]
        # After Paddle's own handlers, so that a crash shows the Python stack and then the native one.
        faulthandler.enable(2, all_threads=False)
        faulthandler.register(keeper.DUMP_STACK, 2, all_threads=False)
        return {
            **self.device.describe(),
            "host": platform.node(),
            "platform": platform.platform(),
            "python": platform.python_version(),
            "numpy": numpy.__version__,
        }

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        self.session = session
        self.allow(START_SECONDS)
        gc.disable()  # Paddle's import makes a great many objects, all of which stay
        try:
            environment = self.open_device()
            session.config.pluginmanager.import_plugin("op_test_base.compat.plugin")
            gc.freeze()
            gc.enable()
            self.send("ready", environment=environment, card=self.card)
            if self.job.tests is None:
                items: list[Any] = self.collect_all()
            else:
                items = [
                    AwaitedNode.from_parent(session, name=test_id, nodeid=test_id)
                    for test_id in self.job.tests
                ]
                self.send(
                    "collected",
                    tests={test_id: {} for test_id in self.job.tests},
                    file_kernels={},
                    sources=[],
                )
        except (SetupError, pytest.UsageError) as error:
            self.give_up(str(error))
        except Exception as error:
            self.give_up(f"the worker could not start: {explain(error)}")
        self.allow(float("inf"))
        session.items = items
        session.config.hook.pytest_collection_finish(session=session)
        return True

    def collect_all(self) -> list[TestNode]:
        file_kernels: dict[str, list[str]] = {}
        items = [test for target in self.job.targets for test in self.select(target, file_kernels)]
        config = self.session.config
        config.option.keyword = self.job.keyword
        config.hook.pytest_collection_modifyitems(session=self.session, config=config, items=items)
        tests = {
            test.nodeid: {
                "kernels": test.subject.kernels,
                "dtype": test.subject.dtype,
                "plain": test.plain,
                "large": test.subject.large,
            }
            for test in items
        }
        sources = kernel_index.loaded_sources() if self.job.kernels else []
        self.send("collected", tests=tests, file_kernels=file_kernels, sources=sources)
        return items

    def load(self, target: Target, step: str) -> dict[str, TestNode] | None:
        """A file's tests by id. If the import fails, that is the result of `step`."""
        self.begin(step, max(self.job.timeout, IMPORT_SECONDS))
        if not os.path.exists(target.path):
            self.give_up(f"{target.path} is not on {platform.node()}")
        try:
            tests = FileNode.from_parent(self.session, path=Path(target.path), nodeid=target.name).tests()
        except BaseException as error:  # sys.exit() too
            outcome = Outcome()
            outcome.add(error, "the file could not be imported: ")
            self.finish(outcome, outcome.result(step, Subject(), plain=False))
            return None
        self.files[target.name] = {test.nodeid: test for test in tests}
        return self.files[target.name]

    def select(self, target: Target, file_kernels: dict[str, list[str]]) -> list[TestNode]:
        loaded = self.load(target, target.name)
        if loaded is None:
            return []
        tests = list(loaded.values())
        for name in target.only:
            if not any(test.is_named(name) for test in tests):
                raise SetupError(f"{target.name} has no test {name}")
        if self.job.kernels:
            kernels = {test: test.kernels() for test in tests}
            if None not in kernels.values():
                file_kernels[target.name] = sorted({k for found in kernels.values() for k in found or ()})
            tests = [test for test in tests if set(kernels[test] or ()) & set(self.job.kernels)]
        large = settings.level() == "large"
        return [
            test
            for test in tests
            if (large or not test.subject.large) and (not target.only or any(map(test.is_named, target.only)))
        ]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        name = file_of(item.nodeid)
        target = next(target for target in self.job.targets if target.name == name)
        tests = self.files[name] if name in self.files else self.load(target, item.nodeid)
        if tests is not None and item.nodeid in tests:
            test, following = tests[item.nodeid], tests.get(nextitem.nodeid) if nextitem else None
            is_due = self.footprint.count_test()
            # Only a declared test is sure to need nothing that the one before it has left.
            if is_due and following and following.subject.kernels and following.cls is not test.cls:
                following = None
            self.run(test, following)  # with none following, pytest tears all of the file down
            if nextitem and not following and not self.footprint.settle():
                os._exit(0)  # the controller starts a fresh worker
        elif tests is not None:
            self.send("result", id=item.nodeid, status="fail", message=NOT_FOUND)
        self.allow(float("inf") if nextitem else IMPORT_SECONDS)
        return True

    def run(self, item: TestNode, nextitem: TestNode | None) -> None:
        self.begin(item.nodeid, max(self.job.timeout, item.subject.seconds or 0))
        outcome = item.outcome = Outcome(lambda **subject: self.send("subject", **subject))
        started = time.perf_counter()
        try:
            item.ihook.pytest_runtest_setup(item=item)
            item.ihook.pytest_runtest_call(item=item)
        except BaseException as error:
            outcome.add(error)
        try:
            item.ihook.pytest_runtest_teardown(item=item, nextitem=nextitem)
        except BaseException as error:
            outcome.add(error, "in teardown: ")
        del item.outcome
        result = outcome.result(item.nodeid, item.subject, item.plain)
        result.seconds = round(time.perf_counter() - started, 4)
        self.finish(outcome, result)
        if item.subject.large or result.status == "fail" and not self.healthy():
            os._exit(0)  # the controller starts a fresh worker

    def finish(self, outcome: Outcome, result: Result) -> None:
        if outcome.broken:
            self.give_up(outcome.broken)
        if result.status == "fail":
            self.libc.fflush(None)
            result.output = keeper.tail(self.log, 4000).strip()
        self.send("result", **result.to_dict())

    def pytest_unconfigure(self) -> None:
        os.unlink(self.log)  # after an orderly end nobody will ask for it

    def healthy(self) -> bool:
        from op_test_base.modes.dygraph import is_healthy  # needs Paddle, which starts after this module

        self.allow(min(self.job.timeout, IMPORT_SECONDS))
        return is_healthy(self.device)


def _plain(value: Any) -> Any:
    """NumPy's scalars and arrays, as JSON."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
