"""Which kernels ran, and where. A tensor's place proves nothing, so this keeps Paddle's dispatch trace."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import IO
from unittest import mock

from op_test_base.backend import internals
from op_test_base.core import settings
from op_test_base.core.launches import Launch, by_thread, launches_in, other_lines, other_output, unfinished
from op_test_base.core.vocabulary import Mode

import paddle

# The C++ files that log each mode's choice of kernel, with the level at which they do.
_LOGS: dict[Mode, dict[str, int]] = {
    Mode.DYGRAPH: {
        "api": 6,
        "*_api": 6,
        "*_api_base": 6,
        "api_custom_impl": 6,
        "kernel_factory": 3,
        "data_transform": 3,
        "eager_functions": 7,
        "custom_operator_node": 7,
    },
    Mode.LEGACY: {"operator": 6, "interpreter_util": 4},
    Mode.STATIC: {},
}
_logging: list[tuple[Mode, ...]] = []  # a block may be traced inside another
_running: list[RunningTrace] = []


@cache
def install() -> None:
    """Claim the log lines early: glog binds each to its level the first time that it is reached."""
    for files in _LOGS.values():
        for pattern in files:
            internals.native.set_log_level(pattern, internals.native.default_log_level().value)
    # Executors announce themselves at every start.
    if "GLOG_minloglevel" not in os.environ and "GLOG_v" not in os.environ:
        internals.native.least_log_severity().value = 1
    _buffer_native_lines()


def _buffer_native_lines() -> None:
    """Under `python -u` or PYTHONUNBUFFERED, printing a program would take a system call for every token."""
    libc, size, by_line = ctypes.CDLL(None), 1 << 13, 1
    libc.malloc.restype = ctypes.c_void_p
    buffer = ctypes.c_void_p(libc.malloc(size))  # C's, since it is still used after Python has ended
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), buffer, by_line, ctypes.c_size_t(size))


class Trace:
    """As a context, it takes all that native code writes. Inside, `dispatches` adds Paddle's choices."""

    def __init__(self, is_on: bool = True) -> None:
        self.operators: set[str] = set()  # in a classic test, the legacy operators under test
        self._is_on = is_on
        self._modes: dict[Mode, None] = {}
        self._text: str | None = ""

    def __enter__(self) -> Trace:
        self._log = _log_file(os.getpid())
        self._start, self._text = self._log.tell(), None
        sys.stdout.flush()
        self._saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        for descriptor in self._saved:
            os.dup2(self._log.fileno(), descriptor)
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor, original in self._saved.items():
            os.dup2(original, descriptor)
            os.close(original)
        self._text = self._read()
        if self._text:
            self._log.truncate(self._log.seek(self._start))
        if _running and Mode.LEGACY not in self._modes:  # that executor has threads of its own
            self._text = _running[-1].of_this_thread(self._text)

    @contextlib.contextmanager
    def dispatches(self, *modes: Mode) -> Iterator[None]:
        if not self._is_on:
            yield
            return
        self._modes.update(dict.fromkeys(modes))
        severity = internals.native.least_log_severity()
        severity_before, outer = severity.value, {mode for each in _logging for mode in each}
        fresh = [mode for mode in modes if mode not in outer]
        _logging.append(modes)
        _switch(fresh, True)
        if any(_LOGS[mode] for mode in modes):
            severity.value = 0
        try:
            yield
        finally:
            severity.value = severity_before
            _switch(fresh, False)
            _logging.pop()

    def launches(self) -> list[Launch]:
        return launches_in(self._read(), self._modes)

    def output(self) -> str:
        return other_output(self._read())

    def drain(self) -> str:
        """All that was written so far, which is then forgotten."""
        if text := self._read():
            self._log.truncate(self._log.seek(self._start))
        return text

    def _read(self) -> str:
        if self._text is not None:
            return self._text
        return os.pread(self._log.fileno(), self._log.tell() - self._start, self._start).decode(
            errors="replace"
        )


class RunningTrace:
    """On for a whole run of a model, in every thread and mode. What else is written goes to `sys.stdout`."""

    def __init__(self) -> None:
        self.elsewhere: Counter[Launch] = Counter()  # of other threads and processes than the one that asked
        self._trace, self._stack = Trace(), contextlib.ExitStack()
        self._unfinished: dict[int, str] = {}

    def __enter__(self) -> RunningTrace:
        self._stack.enter_context(self._trace)
        self._stack.enter_context(self._trace.dispatches(*Mode))
        # Another Python that the model starts then logs its launches too.
        levels = ",".join(f"{files}={level}" for each in _LOGS.values() for files, level in each.items())
        self._stack.enter_context(mock.patch.dict(os.environ, GLOG_vmodule=levels, GLOG_minloglevel="0"))
        _running.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _running.remove(self)
        self._stack.close()

    def take(self) -> list[Launch]:
        """This thread's launches since the last call."""
        if not (text := self._trace.drain()):
            return []
        if lines := other_lines(text):
            print(*lines, sep="\n")
        return launches_in(self.of_this_thread(text), Mode)

    def skip(self) -> None:
        """Forget what this thread has done since: it was not the model's."""
        self.of_this_thread(self._trace.drain())

    def of_this_thread(self, log: str) -> str:
        texts = by_thread(log, own := threading.get_native_id())
        for thread in texts.keys() - {own}:
            text = self._unfinished.pop(thread, "") + texts[thread]
            self.elsewhere.update(launches_in(text[: (cut := unfinished(text))], Mode))
            self._unfinished |= {thread: text[cut:]} if text[cut:] else {}
        return self._unfinished.pop(own, "") + texts[own]


def note(line: str) -> None:
    """Add a line to the trace of dygraph, if that is on."""
    if any(Mode.DYGRAPH in modes for modes in _logging):
        os.write(2, f"{line}\n".encode())


def _switch(modes: list[Mode], is_on: bool) -> None:
    quiet = internals.native.default_log_level().value
    for mode in modes:
        for pattern, level in _LOGS[mode].items():
            internals.native.set_log_level(pattern, level if is_on else quiet)
    if Mode.STATIC in modes:
        paddle.set_flags({"FLAGS_print_ir": is_on})


@cache
def _log_file(process: int) -> IO[bytes]:
    """One per process. It is empty unless the process died while traced; then it holds the last words."""
    if folder := os.environ.get(settings.PROCESS_FOLDER):
        with contextlib.suppress(FileExistsError):  # the folder is that of the process which started this one
            return open(os.path.join(folder, settings.TRACE_FILE), "x+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
