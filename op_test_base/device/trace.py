"""Which kernels ran, and where. A tensor's place proves nothing, so this reads Paddle's dispatch logs."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import IO, NamedTuple

from op_test_base.device import internals
from op_test_base.records import settings

import paddle


class Launch(NamedTuple):
    kernel: str
    dtype: str
    backend: str  # "CPU" or a plugin's device type
    view: bool = False  # a kernel that only rewrites strides
    op: str = ""  # the operator, in a legacy program


# The C++ files that log each mode's choice of kernel, with the level at which they do.
_LOGS = {
    "dygraph": {
        "api": 6,
        "*_api": 6,
        "*_api_base": 6,
        "api_custom_impl": 6,
        "kernel_factory": 3,
        "data_transform": 3,
    },
    "legacy": {"operator": 6, "interpreter_util": 4},
    "static": {},
}
_DYGRAPH = re.compile(
    r"API (?:dist branch: )?kernel key: \[(\w+), [^\n]*, (\w+)\]\n((?:[^\n]*\n){0,4}?)"
    r"[^\n]*\] (\w+) (?:API )?kernel: \{([^}]*)\}"
    r"([^\n]*\n[^\n]*\] Trans2Contiguous)?"
)
_LOWERED = re.compile(r'kernel_key:<backend:(\w+)\|[^|]*\|dtype:(\w+)>,kernel_name:"(\w+)"([^\n]*)')
_LEGACY_KERNEL = re.compile(r"Kernel Signature - name: (\w+);")
_LEGACY_CHOICE = re.compile(
    r"\] (\w+) : finally selected kernel_key: \{data_type\[(.+?)\]; .*?place\[Place\((\w+)"
)
_CPP_DTYPES = {
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
}


@cache
def install() -> None:
    """Claim the log lines early: glog binds each to its level the first time that it is reached."""
    for files in _LOGS.values():
        for pattern in files:
            internals.set_log_level(pattern, internals.default_log_level().value)
    # Executors announce themselves at every start.
    if "GLOG_minloglevel" not in os.environ and "GLOG_v" not in os.environ:
        internals.least_log_severity().value = 1
    _buffer_native_lines()


def _buffer_native_lines() -> None:
    """Under `python -u` or PYTHONUNBUFFERED, printing a program would take a system call for every token."""
    libc, size, by_line = ctypes.CDLL(None), 1 << 13, 1
    libc.malloc.restype = ctypes.c_void_p
    buffer = ctypes.c_void_p(libc.malloc(size))  # C's, since it is still used after Python has ended
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), buffer, by_line, ctypes.c_size_t(size))


@contextlib.contextmanager
def watch(launches: list[Launch], *modes: str) -> Iterator[None]:
    """Append to `launches` the kernels that Paddle dispatches inside the block, even if it raises."""
    levels = {pattern: level for mode in modes for pattern, level in _LOGS[mode].items()}
    descriptors = [2] * bool(levels) + [1] * ("static" in modes)
    severity, quiet = internals.least_log_severity(), internals.default_log_level().value
    severity_before = severity.value
    log = _log_file(os.getpid())
    sys.stdout.flush()
    saved = [os.dup(descriptor) for descriptor in descriptors]
    try:
        for descriptor in descriptors:
            os.dup2(log.fileno(), descriptor)
        for pattern, level in levels.items():
            internals.set_log_level(pattern, level)
        if levels:
            severity.value = 0
        if "static" in modes:
            paddle.set_flags({"FLAGS_print_ir": True})
        yield
    finally:
        if "static" in modes:
            paddle.set_flags({"FLAGS_print_ir": False})
        severity.value = severity_before
        for pattern in levels:
            internals.set_log_level(pattern, quiet)
        for descriptor, original in zip(descriptors, saved):
            os.dup2(original, descriptor)
            os.close(original)
        text = os.pread(log.fileno(), log.tell(), 0).decode(errors="replace")
        log.truncate(log.seek(0))
        for mode in modes:
            launches.extend(_PARSERS[mode](text))


@cache
def _log_file(process: int) -> IO[bytes]:
    """One per process. It is empty unless the process died while watched; then it holds the last words."""
    folder = os.environ.get(settings.WITNESS_FOLDER)
    if folder:
        return open(os.path.join(folder, f"witness-{process}.log"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _dygraph_launches(log: str) -> Iterator[Launch]:
    for backend, dtype, between, kernel, signature, gathered in _DYGRAPH.findall(log):
        is_view = "STRIDED" in signature
        backend = "CPU" if "fallbacking" in between else backend
        yield Launch(kernel, dtype, backend, is_view)
        # Paddle does not log its choice of the next two kernels. It looks them up under the tensor's own
        # place and dtype, and raises rather than fall back (PD_VISIT_KERNEL in phi/core/visit_type.h).
        # So they follow from the two calls that always lead to them.
        if is_view and kernel == "as_strided" and gathered:  # as_strided(...).contiguous()
            yield Launch("contiguous", dtype, backend)
        if is_view and kernel == "as_strided_grad":  # copies its upstream gradient into a view
            yield Launch("strided_copy", dtype, backend)


def _static_launches(log: str) -> Iterator[Launch]:
    for backend, dtype, kernel, attributes in _LOWERED.findall(log):
        # Paddle turns an attribute into a tensor with a `full` that it pins to the host.
        is_attribute = kernel.startswith("full") and "place:Place(cpu)" in attributes
        if backend != "Undefined":
            yield Launch(kernel, dtype, backend, op="attribute" if is_attribute else "")


def _legacy_launches(log: str) -> Iterator[Launch]:
    for operator_log in log.split("] Start run ")[1:]:
        if choice := _LEGACY_CHOICE.search(operator_log):
            op, cpp_type, place = choice.groups()
            kernel = _LEGACY_KERNEL.search(operator_log, 0, choice.start())
            cpp_type = cpp_type.rpartition("::")[2]
            dtype = _CPP_DTYPES.get(cpp_type, cpp_type.removesuffix("_t"))
            yield Launch(kernel[1] if kernel else op, dtype, "CPU" if place == "cpu" else place, op=op)


_PARSERS = {"dygraph": _dygraph_launches, "static": _static_launches, "legacy": _legacy_launches}
