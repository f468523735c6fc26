"""A set of rank processes, as seen from the process that starts them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import signal
import tempfile
import time
import warnings
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest import mock

from op_test_base.device import Device
from op_test_base.ranks import member
from op_test_base.ranks.member import Reply, Request
from op_test_base.ranks.store import HOST, Store
from op_test_base.records import settings

import paddle

_GRACE = 3.0  # seconds for the others to answer once a rank has dropped out
_LAST_WORDS = 25  # lines
_DISPATCH_LOG = re.compile(r"I\d{4} |\s*$")


class Team:
    """The ranks die with this process, however it ends."""

    def __init__(self, device: Device, size: int) -> None:
        self.is_usable = True
        with contextlib.ExitStack() as stack:
            parent_folder = os.environ.get(settings.WITNESS_FOLDER)
            self._folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="ranks-", dir=parent_folder)
            )
            store = Store()
            stack.callback(store.close)
            self._connections, theirs = zip(*(multiprocessing.Pipe() for _ in range(size)))
            # The ranks open its queues as they start, so it has to stay alive.
            self._spawned = _spawn(
                device, size, store.port, (os.getpid(), theirs, replace(device), self._folder)
            )
            self._processes = self._spawned.processes
            self._resources = stack.pop_all()

    def ask(self, request: Request | None, seconds: float) -> list[Reply]:
        """Every rank's reply to the request, or with None, to having been started."""
        self.is_usable = False  # and so it stays if the wait is interrupted
        for rank, connection in enumerate(self._connections if request else ()):
            for log in self._logs(rank):
                os.truncate(log, 0)
            with contextlib.suppress(OSError):  # a dead rank is reported below
                connection.send(request)
        replies: dict[int, Reply] = {}
        deadline, lost = time.monotonic() + seconds, None
        while waiting := [rank for rank in range(len(self._processes)) if rank not in replies]:
            signs = {self._connections[rank]: rank for rank in waiting}
            signs |= {self._processes[rank].sentinel: rank for rank in waiting}
            ready = wait(list(signs), max(deadline - time.monotonic(), 0))
            if not ready:
                why = (
                    f"did not answer in {seconds:g} s"
                    if lost is None
                    else f"was left waiting for rank {lost}"
                )
                replies |= self._interrupt(waiting, why)
            for rank in {signs[sign] for sign in ready}:
                replies[rank] = self._receive(rank)
                if lost is None and not replies[rank].in_step:
                    deadline, lost = min(deadline, time.monotonic() + _GRACE), rank
        self.is_usable = all(reply.in_step and reply.skip == replies[0].skip for reply in replies.values())
        return [replies[rank] for rank in sorted(replies)]

    def close(self) -> None:
        self.is_usable = False
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections):
            process.join()
            connection.close()
        self._resources.close()

    def _receive(self, rank: int) -> Reply:
        with contextlib.suppress(EOFError, OSError):
            if self._connections[rank].poll():
                return self._connections[rank].recv()
        self._processes[rank].join(_GRACE)
        status = self._processes[rank].exitcode or 0
        how = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return Reply(how + self._last_words(rank), in_step=False)

    def _interrupt(self, ranks: list[int], why: str) -> dict[int, Reply]:
        for rank in ranks:
            os.kill(self._processes[rank].pid, member.SHOW_STACK)
        time.sleep(0.3)
        return {rank: Reply(why + self._last_words(rank), in_step=False) for rank in ranks}

    def _logs(self, rank: int) -> list[Path]:
        names = (f"witness-{self._processes[rank].pid}.log", f"rank-{rank}.log")
        return [path for name in names if (path := Path(self._folder, name)).exists()]

    def _last_words(self, rank: int) -> str:
        words = []
        for log in self._logs(rank):
            lines = log.read_text(errors="replace").splitlines()
            words += [line for line in lines if not _is_noise(line)][-_LAST_WORDS:]
        return "".join(f"\n  {line[:300]}" for line in words)


def _is_noise(line: str) -> bool:
    """The witness's log, and the stack frames that every test has."""
    machinery = (
        "/unittest/",
        "/multiprocessing/",
        "/parameterized",
        "/op_test_base/",
        "/spawn.py",
        "<string>",
    )
    return bool(_DISPATCH_LOG.match(line)) or (
        line.startswith("  File") and any(p in line for p in machinery)
    )


def _spawn(device: Device, size: int, port: int, arguments: tuple[object, ...]) -> Any:
    environment = {
        "MASTER_ADDR": HOST,
        "MASTER_PORT": str(port),
        "PADDLE_MASTER": f"{HOST}:{port}",
        "PADDLE_DISTRI_BACKEND": "xccl",
        "PADDLE_XCCL_BACKEND": device.device_type,
        "GLOG_minloglevel": os.environ.get("GLOG_minloglevel", "1"),  # noqa: SIM112
        "PYTHONWARNINGS": os.environ.get("PYTHONWARNINGS", "ignore:No ccache found"),
    }
    with mock.patch.dict(os.environ, environment), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of the options that keep it on this host
        os.environ.pop(f"FLAGS_selected_{device.device_type}s", None)
        options = {"backend": "xccl", "ips": HOST, "started_port": port, "use_paddlecloud": False}
        return paddle.distributed.spawn(member.serve, arguments, size, join=False, daemon=True, **options)
