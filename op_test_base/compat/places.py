"""Let a file written for one device type run on the chosen device."""

from __future__ import annotations

import functools
import re
import unittest
from typing import Any

from op_test_base.backend import current, internals

import paddle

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
