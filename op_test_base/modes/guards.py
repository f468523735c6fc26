"""Put Paddle into a mode for a while, and leave it as the user's file had it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import paddle

if TYPE_CHECKING:
    from op_test_base.device import Device


def dygraph_on(device: Device) -> contextlib.AbstractContextManager[None]:
    return _mode(device, dynamic=True)


def static_on(device: Device) -> contextlib.AbstractContextManager[None]:
    return _mode(device, dynamic=False)


@contextlib.contextmanager
def _mode(device: Device, dynamic: bool) -> Iterator[None]:
    was_dynamic, device_before = paddle.in_dynamic_mode(), paddle.get_device()
    if was_dynamic != dynamic:
        (paddle.disable_static if dynamic else paddle.enable_static)()
    if paddle.get_device() != device.paddle_name:
        paddle.set_device(device.paddle_name)
    try:
        yield
    finally:
        if paddle.in_dynamic_mode() != was_dynamic:
            (paddle.disable_static if was_dynamic else paddle.enable_static)()
        if paddle.get_device() != device_before:
            paddle.set_device(device_before)


@contextlib.contextmanager
def flags(**values: Any) -> Iterator[None]:
    before = paddle.get_flags(list(values))
    paddle.set_flags(values)
    try:
        yield
    finally:
        paddle.set_flags(before)
