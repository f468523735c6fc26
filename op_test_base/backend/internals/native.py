"""Functions of Paddle's C++ libraries that Python has no call for."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from paddle.base import libpaddle

# Paddle 3.0 has no Python call for these, but every build exports glog's own.
_SET_LOG_LEVEL = "_ZN6google12SetVLOGLevelEPKci"
_LEAST_SEVERITY = "_ZN3fLI17FLAGS_minloglevelE"
_DEFAULT_LOG_LEVEL = "_ZN3fLI7FLAGS_vE"
_PLUGIN_VERSIONS = (
    "_ZN3phi13DeviceManager16GetDriverVersionERKNS_5PlaceE",
    "_ZN3phi13DeviceManager17GetRuntimeVersionERKNS_5PlaceE",
)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(libpaddle.__file__)


def plugin_versions(place: Any) -> tuple[int, int]:
    """Of the driver and the runtime; 0 where the plugin gives none. Python has no call for them."""
    # pybind11 keeps the C++ object's address right after the header of the Python one.
    address = ctypes.c_void_p.from_address(id(place) + object.__basicsize__)
    query = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)
    driver, runtime = (
        query((name, _library()))(address) if hasattr(_library(), name) else 0 for name in _PLUGIN_VERSIONS
    )
    return driver, runtime


def set_log_level(source_files: str, level: int) -> None:
    """Set glog's verbosity for the C++ files that match a glob."""
    getattr(_library(), _SET_LOG_LEVEL)(source_files.encode(), level)


@functools.cache
def least_log_severity() -> ctypes.c_int:
    """glog's threshold: 0 shows information, 1 warnings, 2 errors."""
    return ctypes.c_int.in_dll(_library(), _LEAST_SEVERITY)


@functools.cache
def default_log_level() -> ctypes.c_int:
    """glog's verbosity for log lines that first ran before their file had a level of its own."""
    return ctypes.c_int.in_dll(_library(), _DEFAULT_LOG_LEVEL)


def missing_from_glog() -> list[str]:
    needed = (_SET_LOG_LEVEL, _LEAST_SEVERITY, _DEFAULT_LOG_LEVEL)
    return [f"glog's {name}" for name in needed if not hasattr(_library(), name)]
