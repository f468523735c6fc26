"""Switch the simulated NPU of this process while it runs."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from op_test_base.core.errors import SetupError
from op_test_base.sim import build, settings

_COUNTERS: list[ctypes.c_int64] = []  # the plugin holds their addresses


@dataclass(frozen=True)
class Calls:
    """The calls of one kernel in one dtype."""

    kernel: str
    dtype: str
    count: int
    triggers: frozenset[str]  # those that a call met; `length=N/AXIS` with the largest such N


@dataclass(frozen=True)
class Kernel:
    """What a kernel's registration says. An argument is `t` (tensor), `o` (optional), `l` (list) or `x`."""

    name: str
    dtypes: tuple[str, ...]
    inputs: str
    outputs: str
    kinds: frozenset[str]


def is_loaded() -> bool:
    try:
        return bool(_plugin())
    except SetupError:
        return False


def kernels() -> dict[str, Kernel]:
    """The kernels that the device offers."""
    rows = [line.split(";") for line in _ask("kernels").splitlines()]
    return {
        name: Kernel(name, tuple(dtypes.split()), inputs, outputs, frozenset(kinds.split()))
        for name, dtypes, inputs, outputs, kinds in rows
    }


def strike_counter() -> ctypes.c_int64:
    """From now on, counts the calls in which a fault struck, here and in forked children."""
    counter = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))
    _COUNTERS.append(counter)
    _ask("count_strikes", ctypes.byref(counter))
    return counter


@contextmanager
def planted(text: str) -> Iterator[None]:
    """Plant `kernel:fault[:trigger],...` for the length of a `with` block."""
    if problem := _ask("plant", settings.with_profile_faults(text).encode()):
        raise SetupError(problem)
    try:
        yield
    finally:
        _ask("plant", os.environ.get(settings.PLANTED, "").encode())


@contextmanager
def noise(seed: int) -> Iterator[None]:
    """Round differently for the length of a `with` block."""
    _ask("noise", str(seed).encode())
    try:
        yield
    finally:
        _ask("noise", os.environ.get(settings.NOISE, "").strip().encode())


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


@contextmanager
def arguments(kernel: str) -> Iterator[list[dict[str, str]]]:
    """Give a list that, once the `with` block has ended, holds the terms of each call of the kernel in it."""
    calls: list[dict[str, str]] = []
    _ask("arguments", kernel.encode())
    try:
        yield calls
    finally:
        for line in _ask("arguments", b"").splitlines():
            calls.append(dict(item.partition("=")[::2] for item in line.split("\t") if item))


def _ask(name: str, *arguments: object) -> str:
    function = _plugin()[f"npu_sim_{name}"]
    function.restype = ctypes.c_char_p
    return function(*arguments).decode()


@functools.cache
def _plugin() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(build.LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        raise SetupError("Paddle has not loaded the simulated NPU: set NPU_TEST_DEVICE=sim") from None
