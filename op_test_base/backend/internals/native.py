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
_MEMORY_STATS = "_ZN3phi13DeviceManager11MemoryStatsERKNS_5PlaceEPmS4_"
_CARD_OF_PLACE = "_ZN3phi13DeviceManager18GetDeviceWithPlaceERKNS_5PlaceE"
_MEMORY_SET = "_ZN3phi6Device9MemorySetEPvhm"
_PLUGIN_VERSIONS = (
    "_ZN3phi13DeviceManager16GetDriverVersionERKNS_5PlaceE",
    "_ZN3phi13DeviceManager17GetRuntimeVersionERKNS_5PlaceE",
)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(libpaddle.__file__)


def _address(place: Any) -> ctypes.c_void_p:
    """pybind11 keeps the C++ object's address right after the header of the Python one."""
    return ctypes.c_void_p.from_address(id(place) + object.__basicsize__)


def memory_of_card(place: Any) -> tuple[int, int]:
    """Its total and its free bytes, as the plugin gives them; both 0 if it does not."""
    total, free = ctypes.c_size_t(), ctypes.c_size_t()
    getattr(_library(), _MEMORY_STATS)(_address(place), ctypes.byref(total), ctypes.byref(free))
    return total.value, free.value


def set_memory(place: Any, address: int, value: int, size: int) -> None:
    """An error in the plugin ends the process, since no C++ exception passes through ctypes."""
    card = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)((_CARD_OF_PLACE, _library()))(_address(place))
    types = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint8, ctypes.c_size_t
    ctypes.CFUNCTYPE(None, *types)((_MEMORY_SET, _library()))(card, address, value, size)


def plugin_versions(place: Any) -> tuple[int, int]:
    """Of the driver and the runtime; 0 where the plugin gives none. Python has no call for them."""
    address = _address(place)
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
