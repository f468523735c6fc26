"""Keep a worker's memory level. Paddle never frees a little of every tensor and operator."""

from __future__ import annotations

import ctypes
import gc

import psutil

_TESTS_BETWEEN = 200
_MOST_GROWTH = 1.25  # relative, since a large runtime is also slow to start again


class Footprint:
    def __init__(self) -> None:
        self._tests = 0
        self._first: int | None = None  # after the first tests, once the device's libraries are loaded

    def count_test(self) -> bool:
        """Whether it is time to `settle` even in the middle of a file."""
        self._tests += 1
        return self._tests >= _TESTS_BETWEEN

    def settle(self) -> bool:
        """Give back what the tests have left. False if the process has grown too much to go on."""
        from op_test_base.device import internals  # needs Paddle, which starts after this module

        self._tests = 0
        internals.release_executors()
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what each thread freed
            trim(0)
        memory = psutil.Process().memory_info()
        own = memory.rss - getattr(memory, "shared", 0)  # not the pages of libraries, read as they are needed
        self._first = self._first or own
        return own <= _MOST_GROWTH * self._first
