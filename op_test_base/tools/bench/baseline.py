"""What a worker measures of the device itself: an empty launch, and the best rates of copies and products."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from op_test_base.backend import Device, current
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.tensors import to_device, to_host
from op_test_base.core.attempt import Step
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode
from op_test_base.formats.timings import BYTES
from op_test_base.runner.collector import Task
from op_test_base.tools.bench import clock
from op_test_base.tools.bench.orders import BACKWARD

import paddle

_READINGS = 5
_ENOUGH_SECONDS = 2e-3  # a launch that takes so long has reached its rate
_COPIED_ELEMENTS = (1 << 18, 1 << 21, 1 << 24, 1 << 26)
_MATRIX_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)


def empty_launch(task: Task) -> str:
    """Seconds, or nothing if the kernel that the task names cannot be launched."""
    kernel, one = task.argument, np.ones(1, np.float32)
    with _measuring(kernel, task) as device:
        tensor = to_device(one, device.place)
        api = getattr(paddle, kernel, paddle.nn.functional.relu)
        operands = [tensor] * (2 if kernel in ("add", "multiply") else 1)
        launch = clock.empty_backward(device) if kernel == BACKWARD else partial(api, *operands)
        return str(min(clock.read(lambda: launch, 32, device).total for _ in range(_READINGS)))
    return ""


def best_rate(task: Task) -> str:
    """Bytes, or operations in a dtype, per second. Only right results count."""
    kind, rates = task.argument, []
    with _measuring("matmul", task) as device:
        for size in _COPIED_ELEMENTS if kind == BYTES else _MATRIX_SIDES:
            prepare, expected = _copy(size, device) if kind == BYTES else _product(size, kind, device)
            if not np.array_equal(to_host(prepare()()), expected):
                break
            seconds = min(clock.read(prepare, 2, device).total for _ in range(2))
            rates.append((2 * expected.nbytes if kind == BYTES else 2 * size**3) / seconds)
            if seconds > _ENOUGH_SECONDS:
                break
    return str(max(rates, default=""))


def _copy(size: int, device: Device) -> tuple[Callable[[], clock.Launch], np.ndarray]:
    values = np.arange(size, dtype=np.float32)

    def prepare() -> clock.Launch:
        source, target = to_device(values, device.place), to_device(np.zeros_like(values), device.place)
        return lambda: (target.copy_(source, False), target)[1]

    return prepare, values


def _product(side: int, dtype: str, device: Device) -> tuple[Callable[[], clock.Launch], np.ndarray]:
    """One factor permutes the other's rows, so the product is exact in any dtype."""
    values = (np.arange(side * side) % 61).reshape(side, side).astype(dtype)
    factors = np.eye(side)[::-1].astype(dtype), values
    return lambda: partial(paddle.matmul, *(to_device(each, device.place) for each in factors)), values[::-1]


@contextlib.contextmanager
def _measuring(kernel: str, task: Task) -> Iterator[Device]:
    """A kernel that raises here only costs its figure; its own test reports it."""
    step = Step([kernel], None, "", "", variant=Variant(Mode.DYGRAPH))
    with dygraph_on(current()), task.watchdog.taking(step), Caught():
        yield current()
