"""Runs a Job on pytest-xdist, with every worker under a keeper, here or on other machines."""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any

import execnet
import pytest

from op_test_base import bootstrap as startup
from op_test_base.records import settings
from op_test_base.records.errors import SetupError
from op_test_base.records.results import Result
from op_test_base.runner import keeper
from op_test_base.runner.job import Collection, Job
from op_test_base.runner.scheduler import Finished, Node, Scheduler, WorkerState

# One thread a worker: the references are small, and workers would only fight over the cores.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# The user's own pytest set-up has no say in a verdict.
PYTEST_VARIABLES = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
# They capture output, keep every warning or report, or write into the user's folder.
UNUSED_PLUGINS = (
    *("cacheprovider", "capture", "doctest", "faulthandler", "junitxml", "logging", "pastebin", "stepwise"),
    *("threadexception", "tmpdir", "legacypath", "unraisableexception", "warnings", "terminalprogress"),
)


def worker_variables(**chosen: str) -> dict[str, str]:
    """Put the chosen settings into this process's environment, and return what every worker needs."""
    for name, value in chosen.items():
        os.environ[name] = value
        if not value:
            del os.environ[name]
    for name in THREAD_VARIABLES:
        os.environ.setdefault(name, "1")
    shared = ("NPU_TEST_", "NPU_SIM_", "FLAGS_", *THREAD_VARIABLES)
    return {name: value for name, value in os.environ.items() if name.startswith(shared)}


def run(
    job: Job,
    choose: Callable[[Collection], list[str]],
    record: Callable[[Result], None],
    workers: int = 1,
    machines: Sequence[str] = (),
) -> None:
    """Start `workers` on each machine, or on this one, and run what `choose` picks from their collection."""
    if not machines:
        startup.prepare()  # once, and where a compiler's complaint can be shown
    os.environ.update(PYTEST_VARIABLES)
    arguments = ["-c", os.devnull, "--rootdir", "/", "--noconftest", "--assert=plain"]
    arguments += ["-p", "xdist.plugin", "-p", "op_test_base.runner.worker"]
    arguments += [f"-pno:{name}" for name in (*UNUSED_PLUGINS, "terminal")]
    arguments += ["--dist", "load", f"--max-worker-restart={sys.maxsize}", *_gateways(workers, machines)]
    controller = _Controller(Scheduler(job, choose, record), machines)
    status = pytest.main(arguments, plugins=[controller])
    if controller.error:
        raise controller.error
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if not controller.scheduler.tests_finished:
        raise SetupError(f"pytest stopped early, with status {status}")


def collect(job: Job) -> Collection:
    found: list[Collection] = []

    def keep(collection: Collection) -> list[str]:
        found.append(collection)
        return []

    run(job, keep, lambda _: None)
    return found[0]


def default_workers() -> int:
    """One for each card that was named."""
    device = settings.device()
    return max(1, len(device.cards)) if device else 1


def _gateways(workers: int, machines: Sequence[str]) -> list[str]:
    if not machines:
        python = shlex.join([sys.executable, "-I", "-S", keeper.__file__])
        return [f"--tx=popen//python={python}//slot={slot}" for slot in range(workers)]
    arguments = []
    for number, machine in enumerate(machines):
        # The gateway only starts workers, so that a crash takes down neither it nor a socket server.
        python = f"{execnet.XSpec(machine).python or 'python'} -m {keeper.__name__}"
        if machine.startswith("socket="):  # its server is running already, so execnet refuses the key
            machine = re.sub("//python=.*?(?=//|$)", "", machine)
        arguments.append(f"--px={machine}//id=machine{number}//execmodel=thread")
        worker = f"--tx=popen//via=machine{number}//python={python}"
        worker += "".join(f"//env:{name}={value}" for name, value in PYTEST_VARIABLES.items())
        arguments += [f"{worker}//slot={slot}" for slot in range(workers)]
    return arguments


def _take_remote_remains(gateway: execnet.Gateway, path: str) -> tuple[str, str, str]:
    source = f"from {keeper.__name__} import take_remains; channel.send(take_remains(channel.receive()))"
    try:
        channel = gateway.remote_exec(source)
        channel.send(path)
        return channel.receive(60)
    except (OSError, EOFError) as error:
        raise SetupError(f"lost the machine {gateway.spec}: {error}") from None


class _Controller:
    """The pytest plugin of the controlling process."""

    def __init__(self, scheduler: Scheduler, machines: Sequence[str]) -> None:
        self.scheduler = scheduler
        self.machines = {f"machine{number}": machine for number, machine in enumerate(machines)}
        self.error: BaseException | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except (OSError, EOFError, execnet.HostNotFound, execnet.RemoteError) as error:
            where = ", ".join(self.machines.values()) or "this machine"
            raise SetupError(f"cannot start workers on {where}: {error}") from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except Finished:
            return True
        except (Exception, KeyboardInterrupt) as error:  # raised again once the workers are down
            self.error = error
            return True

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        error = excinfo.value
        raise error if isinstance(error, SetupError) else SetupError(f"pytest itself failed: {error}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self) -> Any:
        return self.scheduler

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: execnet.Gateway) -> None:
        if gateway.spec.via:  # while the worker still has that machine's own sys.path
            gateway.remote_exec("import op_test_base.runner.worker, xdist.plugin").waitclose()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Node) -> None:
        spec = node.gateway.spec
        take_remains: Callable[[str], tuple[str, str, str]] = keeper.take_remains
        if spec.via:
            take_remains = functools.partial(_take_remote_remains, node.nodemanager.group[spec.via])
        machine = self.machines[spec.via].partition("//")[0] if spec.via else None
        worker = WorkerState(machine, f"{spec.via}/{spec.slot}", take_remains)
        events = node.gateway.newchannel()
        events.setcallback(worker.events.append)
        node.workerinput.update(job=self.scheduler.enlist(node, worker), slot=int(spec.slot), events=events)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Node, error: object) -> None:
        self.scheduler.bury(node, None if error is None else str(error))
