"""Time launches as on an asynchronous card. The caller holds `dygraph_on(device)`, and traces nothing."""

from __future__ import annotations

import contextlib
import gc
import itertools
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from op_test_base.backend import CPUPlace, Device, internals
from op_test_base.backend.modes import dygraph
from op_test_base.backend.modes.guards import stride_kernels
from op_test_base.backend.tensors import to_device
from op_test_base.core.call import Case
from op_test_base.core.vocabulary import Layout
from op_test_base.tools.bench.orders import Reading

import paddle

Launch = Callable[[], Any]

_LEAST_WAITS = 10  # a batch takes so many times as long as a wait for an idle device
_MOST_BATCH_SECONDS = 3e-3  # within the time slice of a busy host
_LONGEST_BATCH = 32  # well within any driver's queue, so that a launch does not wait for room in it
_ROUND_SECONDS, _MOST_BATCHES = 2e-3, 4
_LONG_SECONDS = 0.02  # a call that needs no warming up
_ROTATED_BYTES = 1 << 22
_BACKLOG_BYTES, _LONGEST_BACKLOG = 1 << 20, 1024
_MOST_QUEUED_BYTES = 1 << 24  # a larger call may wait for memory, or for room in a queue


def wait(device: Device) -> None:
    if not device.is_cpu:
        paddle.device.synchronize(device.place)


def prepared(case: Case, device: Device, layout: Layout = Layout.DENSE) -> Launch:
    """The call on buffers of its own. With gradients, the launch is the backward pass alone."""
    # Paddle makes views only with its stride kernels, which may be off for the call itself.
    with contextlib.nullcontext() if layout is Layout.DENSE else stride_kernels(True):
        inputs, _ = dygraph.placed(case, device, layout)
    if not case.wrt:
        return partial(case.function, inputs)
    outputs, _ = dygraph.call(replace(case, cotangents=()), inputs, [])
    pairs = zip(outputs, dygraph.cotangents_of(case, device))
    heads, upstreams = zip(*((out, up) for out, up in pairs if up is not None and not out.stop_gradient))
    return _backward(heads, [inputs[position] for position in case.wrt], upstreams)


def empty_backward(device: Device) -> Launch:
    """A backward pass with no kernel in it."""
    leaf, upstream = (to_device(np.ones(1, np.float32), device.place) for _ in range(2))
    leaf.stop_gradient = False
    return _backward([leaf], [leaf], [upstream])


def _backward(heads: Sequence[Any], inputs: Sequence[Any], upstreams: Sequence[Any]) -> Launch:
    loss = _HandOver.apply(*heads, upstreams=lambda: tuple(upstreams))
    one = to_device(np.ones(1, np.float32), CPUPlace())
    return partial(paddle.grad, [loss], list(inputs), [one], retain_graph=True, allow_unused=True)


class _HandOver(paddle.autograd.PyLayer):
    """A loss on the host. Paddle would copy upstream gradients that it is given, on the clock."""

    @staticmethod
    def forward(context: Any, *heads: Any, upstreams: Callable[[], Any]) -> Any:
        context.upstreams = upstreams
        return to_device(np.zeros(1, np.float32), CPUPlace())

    @staticmethod
    def backward(context: Any, _: Any) -> Any:
        return context.upstreams()


def once(launches: Sequence[Launch], device: Device) -> Reading:
    """The results are kept until the end, so that they too lie in memory that no cache holds."""
    wait(device)
    gc.disable()
    try:
        switches, busy, started = _preemptions(), time.thread_time(), time.perf_counter()
        results = [launch() for launch in launches]
        launched = time.perf_counter()
        wait(device)
        ended = time.perf_counter()
        stalled = max(0, 1 - (time.thread_time() - busy) / (ended - started)) * (_preemptions() > switches)
    finally:
        gc.enable()
    return Reading((ended - started) / len(results), (ended - launched) / len(results), stalled)


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


def is_long(seconds: float) -> bool:
    return seconds > _LONG_SECONDS


def batch_size(seconds: float, size: int, device: Device) -> int:
    """It follows the bytes that a call moves, as far as it can, so that two runs choose alike."""
    batch = min(_LONGEST_BATCH, max(2, _ROTATED_BYTES // size))
    while batch < _LONGEST_BATCH and batch * seconds < _LEAST_WAITS * idle_wait(device):
        batch *= 2
    while batch > 1 and batch * seconds > _MOST_BATCH_SECONDS:
        batch //= 2
    return batch


def read(prepare: Callable[[], Launch], batch: int, device: Device) -> Reading:
    """The fastest of a few batches, in which every call has buffers of its own."""
    launches = [prepare() for _ in range(batch)]
    readings: list[Reading] = []
    hosts = [_host_seconds()]
    while len(readings) < _MOST_BATCHES:
        readings.append(once(launches, device))
        hosts.append(_host_seconds())
        spent = batch * sum(each.total for each in readings)
        is_enough = len(readings) > 1 and not all(each.stalled for each in readings)
        if spent > (_ROUND_SECONDS if is_enough else _LONG_SECONDS):
            break
    best = min(readings, key=lambda each: each.total)
    before, after = hosts[readings.index(best) :][:2]
    idle = min(idle_wait(device) / batch, best.waited)
    return Reading(best.total - idle, best.waited - idle, best.stalled, (before + after) / 2)


def _host_seconds() -> float:
    """A fixed piece of computing and of copying, which tells how busy the host is just now."""
    angles, sources, target = _host_buffers()
    times = []
    for _ in range(2):
        started = time.perf_counter()
        np.sin(angles, out=target[: len(angles)])
        sum(range(500))
        computed = time.perf_counter()
        np.copyto(target, next(sources))
        times.append((computed - started, time.perf_counter() - computed))
    return statistics.geometric_mean(map(min, zip(*times)))


@cache
def _host_buffers() -> tuple[np.ndarray, Iterator[np.ndarray], np.ndarray]:
    target, *sources = np.ones((33, 1 << 16), np.float32)
    return np.linspace(0, 9, 4096, dtype=np.float32), itertools.cycle(sources), target


@cache
def idle_wait(device: Device) -> float:
    return min(once([tuple], device).waited for _ in range(15))


def peak_memory(launch: Launch, device: Device) -> int | None:
    """The most that the call holds at one time beyond its inputs, as Paddle's allocator counts it."""
    if device.is_cpu or not internals.runtime.reset_peak_bytes(card := device.cards[0]):
        return None
    before = internals.runtime.allocated_bytes(card)
    launch()
    return max(0, internals.runtime.peak_bytes(card) - before)


def blocks_host(launch: Launch, size: int, device: Device) -> bool | None:
    """Whether the launch waits for earlier work. None if no backlog lasts long enough to tell."""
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
