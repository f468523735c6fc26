"""The helpers from which files take their places, and places that a file names for another device type."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import unittest
from typing import Any

from op_test_base.backend import CPUPlace, NPUPlace, current, internals

import paddle

_NEWEST_CUDA = 13000
_HELPER_MODULES = (__name__, "op_test_base.compat.gradient_checker")
_BUILT_IN = ("cpu", "gpu", "cuda", "xpu", "ipu", "dcu", "gpu_pinned", "xpu_pinned")


@functools.cache
def install() -> None:
    """Paddle would end the process at a device type that it does not know."""
    plugins = paddle.device.get_all_custom_device_type() or []
    make_place = paddle.CustomPlace.__init__

    def chosen(device_type: str, card: int) -> tuple[str, int]:
        """An unknown type means the chosen device; a card not in use, the chosen card of that number."""
        if device_type not in plugins and current().is_cpu:
            raise unittest.SkipTest(f"no plugin provides the device {device_type!r}")
        device = current()
        if device_type in plugins and device_type != device.device_type:
            return device_type, card
        is_other = card not in device.cards and 0 <= card < len(device.cards)
        return device.device_type, device.cards[card] if is_other else card

    def custom_place(self: Any, *args: Any) -> None:
        is_usual = len(args) == 2 and isinstance(args[0], str)
        make_place(self, *(chosen(*args) if is_usual else args))

    def chosen_name(name: Any) -> Any:
        match = re.fullmatch(r"(\w+)(?::(\d+))?", name) if isinstance(name, str) else None
        if match and match[1].lower() not in _BUILT_IN:
            name = "{}:{}".format(*chosen(match[1], int(match[2] or 0)))
        return name

    paddle.CustomPlace.__init__ = custom_place
    internals.runtime.rename_places(chosen_name)
    internals.runtime.offer_half_types(lambda dtype: dtype in current().dtypes)


def get_places(*first: Any, string_format: bool = False, isStr: bool = False, **ignored: Any) -> list[Any]:
    """Paddle's versions differ in their first parameter: a switch for strings, or a function."""
    return [current().paddle_name if string_format or isStr or True in first else current().place]


def get_devices() -> list[str]:
    return [get_device()]


def get_device(with_device_id: bool = False) -> str:
    """Paddle takes a name without a card for the first that is selected, which may not be this worker's."""
    device = current()
    return device.paddle_name if with_device_id or any(device.cards[:1]) else device.device_type


def get_device_class() -> type:
    return type(current().place)


def get_device_place(device_id: int = 0) -> Any:
    return NPUPlace(device_id)


def convert_place(place: Any) -> Any:
    return "cpu" if isinstance(place, CPUPlace) else place


def is_custom_device() -> bool:
    return not current().is_cpu


def get_cuda_version() -> int:
    """As in Paddle, a plugin counts as the newest CUDA, so that no test is skipped for an old one."""
    return _NEWEST_CUDA if is_custom_device() else -1


def check_cudnn_version_and_compute_capability(
    min_cudnn_version: int | None = None, min_device_capability: int | None = None
) -> bool:
    return is_custom_device()


def are_used_by(test_class: type) -> bool:
    """Whether the file of the class, or of a base, has imported a helper that runs tests on the device."""
    files = {sys.modules.get(base.__module__) for base in test_class.__mro__}
    return any(
        (value.__module__ in _HELPER_MODULES)
        if inspect.isfunction(value)
        else value.__name__ in (*_HELPER_MODULES, "op_test_base.compat.op_test")
        for file in filter(None, files)
        for value in vars(file).values()
        if inspect.isfunction(value) or inspect.ismodule(value)
    )
