"""Keep a worker's memory level. Paddle never frees a little of every tensor and operator."""

from __future__ import annotations

import ctypes
import gc

import psutil

from op_test_base.backend import internals

_TESTS_BETWEEN = 200
_UNTIDY = 1.1  # growth since the last tidying that is worth a full collection
_MOST_GROWTH = 1.25  # relative, since a large runtime is also slow to start again


class Footprint:
    def __init__(self) -> None:
        self._tests = 0
        self._first: int | None = None  # after the first tests, once the device's libraries are loaded
        self._tidy = 0

    def count_test(self) -> bool:
        """Whether it is time to `settle` even in the middle of a file."""
        self._tests += 1
        return self._tests >= _TESTS_BETWEEN

    def settle(self) -> bool:
        """Give back what the tests have left. False if the process has grown too much to go on."""
        if self._tests < _TESTS_BETWEEN and _own_memory() <= _UNTIDY * self._tidy:
            return True
        self._tests = 0
        internals.programs.release_executors()
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what each thread freed
            trim(0)
        self._tidy = _own_memory()
        self._first = self._first or self._tidy
        return self._tidy <= _MOST_GROWTH * self._first


def _own_memory() -> int:
    """Without the pages of libraries, which are read as they are needed."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
