"""Show each wait that a runtime can miss, on a device whose copies are always done when they return.

Only a kernel leaves work pending there. Its result is read after the one wait, and again after all of them.
The two readings are equal on any honest card, whether or not the kernel is right.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from op_test_base.backend import CPUPlace, Device, internals, waits
from op_test_base.backend.tensors import to_device, to_host
from op_test_base.probes.streams import poll, wait_for_event_in_every_way

import paddle

_ELEMENTS = 1 << 16
_LAUNCHES = 4  # enough that a real card is still at work when the host goes on
_KERNELS: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(paddle, name) for name in ("abs", "exp", "tanh", "sqrt", "square", "sin")},
    **{name: getattr(paddle.nn.functional, name) for name in ("relu", "sigmoid", "softmax")},
    "scale": lambda x: paddle.scale(x, 2.0),
    "add": lambda x: paddle.add(x, x),
    "multiply": lambda x: paddle.multiply(x, x),
    "matmul": lambda x: paddle.matmul(x, x),
}


def usable_kernel(device: Device) -> tuple[str, str] | None:
    """A kernel and a dtype."""
    pairs = ((name, dtype) for dtype in ("float32", "float16") for name in _KERNELS)
    return next((pair for pair in pairs if device.has(*pair)), None)


class KernelRecipes:
    """Each returns, for every byte of a tensor, whether the two readings agree."""

    def __init__(self, device: Device, kernel: str, dtype: str) -> None:
        self._card, self._kernel, self._dtype = device.place, _KERNELS[kernel], dtype
        self._rng = np.random.default_rng(0)
        self._held: list[Any] = []  # else a tensor could be freed while a kernel reads it
        self.agreeing = np.ones(_ELEMENTS * np.dtype(dtype).itemsize, bool)

    def run_alone(self) -> None:
        self._pending(None)
        waits.in_every_way()

    def in_order(self) -> list[tuple[str, str, Callable[[], Any]]]:
        """As `streams.Recipes.in_order`."""
        after = self._read_after
        return [
            ("synchronize_stream", "Stream.synchronize", lambda: after(lambda stream: stream.synchronize())),
            ("synchronize_device", "synchronize", lambda: after(lambda _: paddle.device.synchronize())),
            ("query_stream", "polling a stream", lambda: after(poll)),
            ("async_memory_copy_d2h", "a copy to the host", self._copied_to_host),
            ("async_memory_copy_d2d", "a copy on the card", lambda: self._copied_on_card(None)),
            ("async_memory_copy_h2d", "a copy into its result", self._overwritten),
            (
                "record_event",
                "every wait for an event",
                lambda: self._copied_on_card(wait_for_event_in_every_way),
            ),
            (
                "synchronize_event",
                "Event.synchronize",
                lambda: after(lambda each: self._event(each).synchronize()),
            ),
            ("query_event", "polling an event", lambda: after(lambda stream: poll(self._event(stream)))),
            ("stream_wait_event", "wait_event", lambda: self._copied_on_card(_current_waits)),
        ]

    def _read_after(self, wait: Callable[[Any], object]) -> np.ndarray:
        """The kernel runs on a stream of its own, since a read waits for the current one by itself."""
        result = self._pending(stream := paddle.device.Stream())
        try:
            wait(stream)
            early = to_host(result)
        finally:
            waits.in_every_way(stream)
        return _agreement(early, to_host(result))

    def _copied_to_host(self) -> np.ndarray:
        result = self._pending(None)
        copy = internals.tensors.copy_to(result, CPUPlace(), False)
        waits.in_every_way()
        return _agreement(to_host(copy), to_host(result))

    def _copied_on_card(self, wait: Callable[[Any, Any], object] | None) -> np.ndarray:
        """On the current stream, after a wait for the kernel's if that is another."""
        copy, stream = to_device(self._values(), self._card), paddle.device.Stream()
        result = self._pending(stream if wait else None)
        try:
            if wait:
                wait(stream, self._event(stream))
            copy.copy_(result, False)
            paddle.device.current_stream().synchronize()
        finally:
            waits.in_every_way(stream)
        return _agreement(to_host(copy), to_host(result))

    def _overwritten(self) -> np.ndarray:
        source = to_device(values := self._values(), CPUPlace())
        result = self._pending(None)
        result.copy_(source, False)
        waits.in_every_way()
        return _agreement(to_host(result), values)

    def _pending(self, stream: Any) -> Any:
        """Of fresh values, so that the memory of an earlier result does not hold this one already."""
        self._held = [to_device(self._values(), self._card)]
        waits.in_every_way()
        with paddle.device.stream_guard(stream or paddle.device.current_stream()):
            self._held += [self._kernel(self._held[0]) for _ in range(_LAUNCHES)]
        return self._held[-1]

    def _event(self, stream: Any) -> Any:
        self._held.append(stream.record_event())  # dropping an event waits for it
        return self._held[-1]

    def _values(self) -> np.ndarray:
        return self._rng.uniform(0.5, 1, (256, _ELEMENTS // 256)).astype(self._dtype)


def _current_waits(_: Any, event: Any) -> None:
    paddle.device.current_stream().wait_event(event)


def _agreement(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.frombuffer(one.tobytes(), np.uint8) == np.frombuffer(other.tobytes(), np.uint8)
