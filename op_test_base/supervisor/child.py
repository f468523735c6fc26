"""A supervised process, from the inside. In any other process, `note` and `allow` do nothing."""

from __future__ import annotations

import ctypes
import faulthandler
import math
import os
import resource
import signal
import struct
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from op_test_base.core import settings
from op_test_base.core.attempt import Note
from op_test_base.formats import schema

LOG, NOTE, DEADLINE = "output.log", "note", "deadline"
DEADLINE_LAYOUT = "dddd"
DUMP_STACK = signal.SIGUSR2
_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1

_files: dict[str, int] = {}
_spared = [0.0]


def run(main: Callable[[Connection], object], channel: Connection, folder: str) -> NoReturn:
    """The whole life of a process that has just been forked."""
    status = 1
    try:
        os.setsid()  # so that it can be ended with all that it starts
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # dumping a runtime's memory takes minutes
        os.environ[settings.PROCESS_FOLDER] = folder
        _files.update(
            {name: os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT) for name in (NOTE, DEADLINE)}
        )
        # Native code writes to the descriptors, and what it wrote must outlive the process.
        log = _files[LOG] = os.open(f"{folder}/{LOG}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = open(os.dup(log), "w", 1, "utf-8", "backslashreplace")  # noqa: SIM115
        die_at_once()
        main(channel)
        status = 0
    except (EOFError, BrokenPipeError):  # its owner has gone
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def die_at_once() -> None:
    """Take the fatal signals from Paddle and the driver. Paddle's handler hangs off the main thread."""
    if not _files:
        return
    faulthandler.disable()
    faulthandler.unregister(DUMP_STACK)
    for number in (*_FATAL, DUMP_STACK):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(_files[LOG], all_threads=False)
    faulthandler.register(DUMP_STACK, _files[LOG], all_threads=False, chain=True)  # and then end


def note(record: Note) -> None:
    """Leave word of what the process is doing, for the case that it dies. Each note replaces the last."""
    if _files:
        os.pwrite(_files[NOTE], schema.dumps_whole(record).encode() + b"\n", 0)


class Deadline(NamedTuple):
    began: float = 0.0
    idle: float = math.inf  # when the process is ended, unless it or one that it has started is working
    working: float = 0.0  # and when it is ended in any case; 0 if nothing is compiled in this step
    spared: float = 0.0  # all the seconds so far that may have gone into compiling


def allow(seconds: float | None, while_working: float = 0.0) -> None:
    """Have the watchdog end the process in so many seconds, unless it calls again. None lifts that."""
    if _files:
        now = time.monotonic()
        ends = now + (seconds or math.inf), while_working and now + while_working
        os.pwrite(_files[DEADLINE], struct.pack(DEADLINE_LAYOUT, now, *ends, _spared[0]), 0)


def spare(seconds: float) -> None:
    """From the next `allow` on, these do not count towards the time of the test."""
    _spared[0] += seconds


def take_output() -> str:
    """What the process has written since it last asked."""
    ctypes.CDLL(None).fflush(None)
    if not os.fstat(_files[LOG]).st_size:
        return ""
    text = tail(f"{os.environ[settings.PROCESS_FOLDER]}/{LOG}", 4000)
    os.ftruncate(_files[LOG], 0)
    return text.strip()


def tail(path: str, size: int) -> str:
    """The last whole lines of a file, or its last bytes if they are all one line."""
    with open(path, "rb") as file:
        cut = file.seek(max(0, os.path.getsize(path) - size))
        text = file.read().decode(errors="replace")
    return (text.partition("\n")[2] or text) if cut else text
