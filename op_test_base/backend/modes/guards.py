"""Put Paddle into a mode for a while, and leave it as the user's file had it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from op_test_base.backend import Device, internals

import paddle

STRIDE_KERNELS = "FLAGS_use_stride_kernel"


def dygraph_on(device: Device) -> contextlib.AbstractContextManager[None]:
    return _mode(device, dynamic=True)


def static_on(device: Device) -> contextlib.AbstractContextManager[None]:
    return _mode(device, dynamic=False)


@contextlib.contextmanager
def _mode(device: Device, dynamic: bool) -> Iterator[None]:
    was_dynamic, device_before = paddle.in_dynamic_mode(), paddle.get_device()
    used_pir = internals.state.uses_pir()
    internals.state.use_pir(True)
    if was_dynamic != dynamic:
        (paddle.disable_static if dynamic else paddle.enable_static)()
    if (device_before if was_dynamic == dynamic else paddle.get_device()) != device.paddle_name:
        paddle.set_device(device.paddle_name)
    try:
        yield
    finally:
        if paddle.in_dynamic_mode() != was_dynamic:
            (paddle.disable_static if was_dynamic else paddle.enable_static)()
        if paddle.get_device() != device_before:
            paddle.set_device(device_before)
        internals.state.use_pir(used_pir)


@contextlib.contextmanager
def flags(**values: Any) -> Iterator[None]:
    before = {name: held for name, value in values.items() if (held := internals.state.flag(name)) != value}
    if before:
        paddle.set_flags(values)
    try:
        yield
    finally:
        if before:
            paddle.set_flags(before)


def stride_kernels(are_on: bool) -> contextlib.AbstractContextManager[None]:
    """Without them, Paddle runs the device's kernel for operators such as transpose, and makes no view."""
    return flags(**{STRIDE_KERNELS: are_on})


def waiting_after_each_kernel() -> contextlib.AbstractContextManager[None]:
    """In a program."""
    return flags(FLAGS_benchmark=True)
