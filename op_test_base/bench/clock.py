"""Time launches as on an asynchronous card. The caller holds `dygraph_on(device)`, and traces nothing."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from op_test_base.device import Device, internals
from op_test_base.device.tensors import to_device
from op_test_base.modes import dygraph
from op_test_base.records.call import Case
from op_test_base.records.vocabulary import Layout

import paddle

Launch = Callable[[], Any]

_LEAST_BATCH_SECONDS = 2e-4
_BATCH_BYTES, _MOST_BATCH_BYTES = 1 << 23, 1 << 29
_LONGEST_BATCH = 32  # well within any driver's queue, so that a launch does not wait for room in it
_BATCHES = 3
_LONG_SECONDS = 0.02  # a call that is timed once in a round, with no warming up
_BACKLOG_BYTES, _LONGEST_BACKLOG = 1 << 20, 1024
_MOST_QUEUED_BYTES = 1 << 24  # a larger call may wait for memory, or for room in a queue


@dataclass(frozen=True)
class Reading:
    """Seconds for one call."""

    total: float
    waited: float  # the part of it for which the device was still at work after the last launch


def wait(device: Device) -> None:
    if not device.is_cpu:
        paddle.device.synchronize(device.place)


def prepared(case: Case, device: Device, layout: Layout = Layout.DENSE) -> Launch:
    """The call on buffers of its own. With gradients, the launch is the backward pass alone."""
    inputs, _ = dygraph.placed(case, device, layout)
    if not case.wrt:
        return partial(case.function, inputs)
    outputs, _ = dygraph.call(replace(case, cotangents=()), inputs, [])
    pairs = zip(outputs, dygraph.cotangents_of(case, device))
    heads, upstreams = zip(*((out, up) for out, up in pairs if up is not None and not out.stop_gradient))
    return _backward(heads, [inputs[position] for position in case.wrt], upstreams)


def empty_backward(upstreams: Sequence[np.ndarray], device: Device) -> Launch:
    """A backward pass with no kernel in it. Paddle still copies the upstream gradients."""
    leaves = [to_device(array, device.place) for array in upstreams]
    for leaf in leaves:
        leaf.stop_gradient = False
    return _backward(leaves, leaves, [to_device(array, device.place) for array in upstreams])


def _backward(heads: Sequence[Any], inputs: Sequence[Any], upstreams: Sequence[Any]) -> Launch:
    return partial(
        paddle.grad, list(heads), list(inputs), list(upstreams), retain_graph=True, allow_unused=True
    )


def once(launches: Sequence[Launch], device: Device) -> Reading:
    """The results are kept until the end, so that they too lie in memory that no cache holds."""
    wait(device)
    gc.disable()
    try:
        started = time.perf_counter()
        results = [launch() for launch in launches]
        launched = time.perf_counter()
        wait(device)
        ended = time.perf_counter()
    finally:
        gc.enable()
    return Reading((ended - started) / len(results), (ended - launched) / len(results))


def is_long(seconds: float) -> bool:
    return seconds > _LONG_SECONDS


def batch_size(seconds: float, size: int) -> int:
    """It follows the bytes that a call moves as far as it can, so that two runs choose alike."""
    if is_long(seconds):
        return 1
    batch = max(2, _BATCH_BYTES // max(size, 1))
    while batch * seconds < _LEAST_BATCH_SECONDS:
        batch *= 4
    return max(1, min(batch, _LONGEST_BATCH, _MOST_BATCH_BYTES // max(size, 1)))


def read(prepare: Callable[[], Launch], batch: int, device: Device) -> Reading:
    """Every call of a batch has buffers of its own."""
    launches = [prepare() for _ in range(batch)]
    first = once(launches, device)
    if is_long(first.total):
        return first
    reading = sorted((once(launches, device) for _ in range(_BATCHES)), key=lambda each: each.total)[
        _BATCHES // 2
    ]
    idle = min(idle_wait(device) / batch, reading.waited)
    return Reading(reading.total - idle, reading.waited - idle)


@cache
def idle_wait(device: Device) -> float:
    return statistics.median(once([tuple], device).waited for _ in range(15))


def peak_memory(launch: Launch, device: Device) -> int | None:
    """The most that the call holds at one time beyond its inputs, as Paddle's allocator counts it."""
    if device.is_cpu or not internals.reset_peak_bytes(card := device.cards[0]):
        return None
    before = internals.allocated_bytes(card)
    launch()
    return max(0, internals.peak_bytes(card) - before)


def blocks_host(launch: Launch, size: int, device: Device) -> bool | None:
    """Whether the launch waits for earlier work. None if no backlog can be kept up for long enough to tell."""
    if size > _MOST_QUEUED_BYTES or not _is_asynchronous(device):
        return None
    if not _finishes_backlog(1, launch, device):
        return False
    reading = once([launch], device)
    # The backlog may have ended of itself, so it must outlast a pause as long as the launch.
    pause = partial(_spin, 2 * (reading.total - reading.waited))
    lengths = itertools.takewhile(
        lambda length: length <= _LONGEST_BACKLOG, (4**n for n in itertools.count())
    )
    if length := next((each for each in lengths if not _finishes_backlog(each, pause, device)), None):
        return all(_finishes_backlog(length, launch, device) for _ in range(3))
    return None


@cache
def _is_asynchronous(device: Device) -> bool:
    try:
        return not (device.is_cpu or all(_finishes_backlog(n, tuple, device) for n in (1, 16)))
    except (
        RuntimeError,
        NotImplementedError,
        OSError,
    ):  # the plugin has no events, or cannot be asked about one
        return False


def _finishes_backlog(copies: int, action: Launch, device: Device) -> bool:
    source, target = _backlog_buffers(device)
    wait(device)
    for _ in range(copies):
        target.copy_(source, False)
    event = paddle.device.current_stream().record_event()
    results = action()  # noqa: F841 (freeing them may wait)
    is_finished = event.query()
    wait(device)
    return is_finished


@cache
def _backlog_buffers(device: Device) -> list[Any]:
    return [to_device(np.zeros(_BACKLOG_BYTES // 4, np.float32), device.place) for _ in range(2)]


def _spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
