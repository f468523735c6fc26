"""A supervised process, from the outside: its messages, its watchdog, and what is left when it dies."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import re
import shutil
import signal
import struct
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from op_test_base.core import launches, settings
from op_test_base.core.attempt import Note
from op_test_base.core.vocabulary import Kind
from op_test_base.formats import schema
from op_test_base.supervisor import child

_POLL_SECONDS = 0.2
_WATCH_SECONDS, _LEAST_LOAD = 3.0, 0.05  # for which a late process is watched, and of one processor
_STACK_SECONDS = 0.5  # for a hung process to print its stack
_EXIT_SECONDS = 10.0  # its successor needs the card, but a process stuck in a driver may never die
_MOST_LOG = 1 << 22
_MACHINERY = r"unittest/|importlib/|parameterized/|op_test_base/|contextlib|runpy"
_NOISE = re.compile(rf'^(  File "(<|.*/({_MACHINERY}))|Extension modules: |-+$).*\n?', re.MULTILINE)


@dataclass(frozen=True)
class Death:
    status: int | None = None  # as in subprocess: minus the number of a signal
    hung: float | None = None  # the seconds in its last step, if the watchdog ended it
    note: Note = Note()
    log: str = ""
    trace: str = ""  # what it wrote while its dispatches were traced

    @property
    def kind(self) -> Kind:
        return Kind.CRASH if self.hung is None else Kind.TIMEOUT

    @property
    def signal(self) -> str | None:
        if self.hung is not None or not self.status or self.status > 0:
            return None
        names = {member.value: member.name for member in signal.Signals}
        return names.get(-self.status, f"signal {-self.status}")

    @property
    def how(self) -> str:
        if self.hung is not None:
            return f"did not end within {self.hung:.0f} s"
        if self.signal:
            return f"was killed by {self.signal}" + (" (out of memory?)" if self.signal == "SIGKILL" else "")
        return "was lost" if self.status is None else f"exited with status {self.status}"

    @property
    def output(self) -> str:
        """Its last words, without the stack frames that every test has."""
        return launches.other_output(_NOISE.sub("", f"{self.trace}\n{self.log}"))


class Died(Exception):
    def __init__(self, death: Death) -> None:
        super().__init__(f"the process {death.how}")
        self.death = death


class Process:
    def __init__(
        self, pid: int, channel: Connection, folder: str, reap: Callable[[float], int | None]
    ) -> None:
        """`reap` waits so many seconds for the exit status, and raises TimeoutError if there is none yet."""
        self.pid, self.channel, self._folder, self._reap = pid, channel, folder, reap
        self._status: int | None = None
        self._has_ended = self._is_closed = False
        self._message: list[Any] = []
        self._spared = 0.0  # up to its last message

    @classmethod
    def fork(cls, main: Callable[[Connection], object]) -> Process:
        """A copy of this process. No real driver survives that; the simulator does."""
        ours, theirs = multiprocessing.Pipe()
        folder = tempfile.mkdtemp(prefix="npu-qualify-", dir=os.environ.get(settings.PROCESS_FOLDER))
        if not (pid := os.fork()):
            ours.close()
            child.run(main, theirs, folder)
        theirs.close()

        def reap(seconds: float) -> int:
            deadline = time.monotonic() + seconds
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                if time.monotonic() >= deadline:
                    raise TimeoutError
                time.sleep(0.001)
            return os.waitstatus_to_exitcode(ended[1])

        return cls(pid, ours, folder, reap)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # it is dead, as `receive` will say
            self.channel.send(message)

    def receive(
        self, seconds: float = math.inf, give_up: Callable[[], bool] = bool, may_compile: bool = False
    ) -> Any:
        """Its next message. Raises Died if it ends, or is ended for being late or by `give_up`.

        With `may_compile`, the time of slow calls does not count: each has a deadline of its own.
        """
        started = time.monotonic()
        end = started + seconds
        while not self.poll(min(end - time.monotonic(), _POLL_SECONDS), started):
            step, now = self._step(), time.monotonic()
            if may_compile:
                pending = now - step.began + _POLL_SECONDS if step.working else 0.0
                end = started + seconds + step.spared - self._spared + pending
            if now >= end or give_up():
                raise Died(self._interrupt(now - max(step.began, started)))
        self._spared = self._step().spared if may_compile else 0.0
        return self._message.pop()

    def poll(self, seconds: float = 0.0, since: float = 0.0) -> bool:
        """Whether it has a message. Raises Died if it has ended, or is ended for missing its own deadline."""
        if self._message or self.channel.poll(max(seconds, 0)):
            self._message = self._message or [self._read_message()]
            return True
        if self._ends_within(0) and not self.channel.poll():  # one that it started may hold the channel open
            raise Died(self._bury())
        step, now = self._step(), time.monotonic()
        if now >= step.idle and not (now < step.working and self._is_working()):
            raise Died(self._interrupt(now - max(step.began, since)))
        return False

    def _is_working(self) -> bool:
        """A compiler keeps a processor busy, perhaps in a process of its own. Most hangs do not."""
        before = _processor_seconds(self.pid)
        has_spoken = self.channel.poll(_WATCH_SECONDS)
        is_busy = _processor_seconds(self.pid) - before > _LEAST_LOAD * _WATCH_SECONDS
        return is_busy or has_spoken or time.monotonic() < self._step().idle

    def _read_message(self) -> Any:
        try:
            return self.channel.recv()
        except (EOFError, OSError):
            self._ends_within(_EXIT_SECONDS)
            raise Died(self._bury()) from None

    def close(self, grace: float = 0.0) -> None:
        """End it and all that it started. `grace` is the time that it gets to release its card."""
        if self._is_closed:
            return
        self._is_closed = True
        self.channel.close()
        self._ends_within(grace)
        for kill in (os.killpg, *[os.kill] * (not self._has_ended)):  # it may not have its group yet
            with contextlib.suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)
        self._ends_within(_EXIT_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ends_within(self, seconds: float) -> bool:
        if not self._has_ended:
            with contextlib.suppress(TimeoutError):
                self._status, self._has_ended = self._reap(seconds), True
        return self._has_ended

    def _step(self) -> child.Deadline:
        try:
            return child.Deadline(
                *struct.unpack(child.DEADLINE_LAYOUT, Path(self._folder, child.DEADLINE).read_bytes())
            )
        except (OSError, struct.error):  # it has set none
            return child.Deadline()

    def _interrupt(self, seconds: float) -> Death:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, child.DUMP_STACK)
        self._ends_within(_STACK_SECONDS)
        return self._bury(seconds)

    def _bury(self, hung: float | None = None) -> Death:
        log, trace, note = map(self._read, (child.LOG, settings.TRACE_FILE, child.NOTE))
        self.close()
        return Death(self._status, hung, schema.loads(Note, note.partition("\n")[0] or "{}"), log, trace)

    def _read(self, name: str) -> str:
        try:
            return child.tail(os.path.join(self._folder, name), _MOST_LOG)
        except OSError:
            return ""


def _processor_seconds(pid: int) -> float:
    """Of the process and all its descendants, those that have ended too."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        for each in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += sum(each.cpu_times()[:4])
    return total


def ready(processes: Sequence[Process], seconds: float) -> list[Process]:
    """Those that have a message or have died, once any has or the time is up."""
    channels = wait([process.channel for process in processes], max(seconds, 0))
    return [process for process in processes if process.channel in channels]
