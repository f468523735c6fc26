"""Switch the simulated NPU of this process while it runs."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from op_test_base.errors import SetupError
from op_test_base.sim import build, faults, settings


@dataclass(frozen=True)
class Calls:
    """The calls of one kernel in one dtype."""

    kernel: str
    dtype: str
    count: int
    triggers: frozenset[str]  # those that at least one of the calls met


@contextmanager
def planted(text: str) -> Iterator[None]:
    """Plant `kernel:fault[:trigger],...` for the length of a `with` block."""
    faults.check(text)
    if problem := _ask("plant", text.encode()):
        raise SetupError(problem)
    try:
        yield
    finally:
        _ask("plant", os.environ.get(settings.FAULT, "").encode())


@contextmanager
def trace() -> Iterator[list[Calls]]:
    """Give a list that, once the `with` block has ended, holds the kernel calls made in it."""
    calls: list[Calls] = []
    _ask("trace", 1)
    try:
        yield calls
    finally:
        for kernel, dtype, count, *triggers in map(str.split, _ask("trace", 0).splitlines()):
            calls.append(Calls(kernel, dtype, int(count), frozenset(triggers)))


def _ask(name: str, *arguments: bytes | int) -> str:
    function = _plugin()[f"npu_sim_{name}"]
    function.restype = ctypes.c_char_p
    return function(*arguments).decode()


@functools.cache
def _plugin() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], build.LIBRARY)), os.RTLD_NOLOAD)
    except (KeyError, OSError):
        raise SetupError("Paddle has not loaded the simulated NPU: set NPU_TEST_DEVICE=sim") from None
