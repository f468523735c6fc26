"""What happens inside a rank's process: join the others, then run tests as they are asked for."""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import importlib.util
import os
import signal
import sys
import traceback
import unittest
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from op_test_base.device import Device, internals
from op_test_base.device import trace as witness
from op_test_base.engine.ledger import KernelFailure
from op_test_base.records import settings
from op_test_base.records.evidence import Evidence

import paddle

_PR_SET_PDEATHSIG = 1
SHOW_STACK = signal.SIGUSR1
rank: int | None = None  # None in the process that started the ranks


@dataclass(frozen=True)
class Request:
    module: str
    file: str
    test_class: str
    method: str
    search_path: list[str]


@dataclass
class Reply:
    problem: str | None = None
    skip: str | None = None
    in_step: bool = True  # the body ran to its end, so no other rank is left waiting for this one
    evidence: Evidence = field(default_factory=Evidence)


def serve(parent: int, connections: Sequence[Connection], device: Device, folder: str) -> None:
    global rank
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    log = os.open(Path(folder, f"rank-{rank}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log, all_threads=False)
    faulthandler.register(SHOW_STACK, log, all_threads=False)
    connection = connections[rank]
    try:
        _join(device, device.cards[rank], folder)
    except Exception:
        return connection.send(Reply(traceback.format_exc(), in_step=False))
    connection.send(Reply())
    while True:
        connection.send(_run(connection.recv()))


def _join(device: Device, card: int, folder: str) -> None:
    os.environ[settings.DEVICE] = f"{device.name}:{card}"
    os.environ[settings.WITNESS_FOLDER] = folder
    os.environ[f"FLAGS_selected_{device.device_type}s"] = str(card)
    witness.install()
    paddle.set_device(f"{device.device_type}:{card}")
    internals.connect_to_store()
    paddle.distributed.init_parallel_env()


class _Result(unittest.TestResult):
    def __init__(self) -> None:
        super().__init__()
        self.reply = Reply()

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        super().addError(test, err)
        text = str(err[1]) if isinstance(err[1], KernelFailure) else self.errors[-1][1].strip()
        self.reply.problem, self.reply.in_step = self.reply.problem or text, False

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.addError(subtest, err)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.reply.skip = reason


def _run(request: Request) -> Reply:
    try:
        test = _find(request)
    except Exception:
        return Reply(f"could not load the test, whose class must be importable:\n{traceback.format_exc()}")
    result = _Result()
    unittest.TestSuite([test]).run(result)
    reply = result.reply
    reply.evidence = test.evidence
    if test.first_mismatch:
        reply.problem, reply.evidence = test.first_mismatch
    return reply


def _find(request: Request) -> Any:
    sys.path[:] = request.search_path
    if request.module not in sys.modules:
        # By its file: pytest can import a test under a name that no search would find.
        spec = importlib.util.spec_from_file_location(request.module, request.file)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[request.module] = module
        spec.loader.exec_module(module)
    test_class: Any = functools.reduce(getattr, request.test_class.split("."), sys.modules[request.module])
    return test_class(request.method)
