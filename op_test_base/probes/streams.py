"""Show each wait that a runtime can miss, with copies alone. Every recipe is right on any honest card."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from op_test_base.backend import CPUPlace, Device, internals, waits
from op_test_base.backend.tensors import to_device, to_host

import paddle

_ELEMENTS = 1 << 18  # enough that a real copy is still under way when the host goes on
_POLL_SECONDS = 5.0


class Recipes:
    """Each returns a tensor that should hold `new`."""

    def __init__(self, device: Device) -> None:
        self._card = device.place
        self.old, self.new = np.zeros(_ELEMENTS, np.float32), np.ones(_ELEMENTS, np.float32)

    def in_order(self) -> list[tuple[str, str, Callable[[], Any]]]:
        """The callback, what is tried, and the recipe. Each comes after those that it rests on."""
        current, after = paddle.device.current_stream, self._copied_after
        return [
            (
                "memory_copy_h2d",
                "clearing the source after a blocking copy",
                lambda: self._source_cleared(True),
            ),
            (
                "async_memory_copy_h2d",
                "clearing the source after a copy",
                lambda: self._source_cleared(False),
            ),
            ("async_memory_copy_h2d", "two copies at a time", self._two_copies),
            (
                "async_memory_copy_d2h",
                "a copy to the host behind other work",
                lambda: self._behind(CPUPlace()),
            ),
            (
                "async_memory_copy_d2d",
                "a copy on the card behind other work",
                lambda: self._behind(self._card),
            ),
            (
                "synchronize_stream",
                "reading after Stream.synchronize",
                lambda: after(lambda stream, _: stream.synchronize()),
            ),
            (
                "synchronize_device",
                "reading after synchronize",
                lambda: after(lambda *_: paddle.device.synchronize()),
            ),
            ("record_event", "waiting for an event in every way", lambda: after(wait_for_event_in_every_way)),
            (
                "stream_wait_event",
                "reading after wait_event",
                lambda: after(lambda _, event: current().wait_event(event)),
            ),
            (
                "synchronize_event",
                "reading after Event.synchronize",
                lambda: after(lambda _, event: event.synchronize()),
            ),
            ("query_event", "reading once an event is ready", lambda: after(lambda _, event: poll(event))),
            ("query_stream", "reading once a stream is idle", lambda: after(lambda stream, _: poll(stream))),
        ]

    def shows_a_missing_wait(self) -> bool:
        """Whether a copy is still pending when its call returns. If not, none of the recipes can fail."""
        return not np.array_equal(self._copied_after(lambda *_: None), self.new)

    def _source_cleared(self, blocking: bool) -> np.ndarray:
        source = to_device(self.new, CPUPlace())
        copy = internals.tensors.copy_to(source, self._card, blocking)
        internals.tensors.overwrite(source, self.old, CPUPlace())
        return _finished(copy)

    def _two_copies(self) -> np.ndarray:
        sources = [to_device(values, CPUPlace()) for values in (self.new, self.old)]
        copies = [internals.tensors.copy_to(source, self._card, False) for source in sources]
        return _finished(copies[0])

    def _behind(self, place: Any) -> np.ndarray:
        host, source, copy = (
            to_device(self.new, CPUPlace()),
            to_device(self.old, self._card),
            to_device(self.old, place),
        )
        waits.in_every_way()
        source.copy_(host, False)
        if isinstance(place, CPUPlace):
            return _finished(internals.tensors.copy_to(source, place, False))
        copy.copy_(source, False)
        return _finished(copy)

    def _copied_after(self, wait: Callable[[Any, Any], object]) -> np.ndarray:
        """Another stream overwrites a tensor. After the wait, the current stream copies it."""
        source, shared, seen = (to_device(values, self._card) for values in (self.new, self.old, self.old))
        stream = paddle.device.Stream()
        waits.in_every_way()
        with paddle.device.stream_guard(stream):
            shared.copy_(source, False)
        event = stream.record_event()  # kept alive, since dropping an event waits for it
        try:
            wait(stream, event)
            seen.copy_(shared, False)
        finally:
            stream.synchronize()
        return _finished(seen)


def _finished(tensor: Any) -> np.ndarray:
    waits.in_every_way()
    return to_host(tensor)


def poll(thing: Any) -> None:
    deadline = time.monotonic() + _POLL_SECONDS
    while not thing.query():
        if time.monotonic() > deadline:
            raise RuntimeError(f"it was not ready after {_POLL_SECONDS:g} s")


def wait_for_event_in_every_way(_: Any, event: Any) -> None:
    paddle.device.current_stream().wait_event(event)
    event.synchronize()
