"""The probes of one card: its copies, streams, programs, views and guard bands."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import CPUPlace, Device, internals, memory
from op_test_base.backend.errors import Caught, missing_callback, missing_kernel
from op_test_base.backend.memory import Embedded, GuardBands
from op_test_base.backend.modes.guards import STRIDE_KERNELS, dygraph_on
from op_test_base.backend.tensors import to_device, to_host
from op_test_base.backend.trace import Trace
from op_test_base.core.attempt import Step
from op_test_base.core.findings import Finding, Probe
from op_test_base.core.problem import call_hash, fingerprint
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Layout, Mode
from op_test_base.oracle.judge import Failure
from op_test_base.probes.carriers import carried, scattered
from op_test_base.probes.kernel_waits import KernelRecipes, usable_kernel
from op_test_base.probes.streams import Recipes
from op_test_base.supervisor.watchdog import Watchdog

import paddle

H2D, D2H, D2D = "memory_copy_h2d", "memory_copy_d2h", "memory_copy_d2d"
_SHAPES = ((1,), (3, 17), (2, 3, 1, 2, 22))
_LONG = 2**18 + 3  # more than a staging buffer is likely to hold
_FINEST_GUARD = 1024  # bytes: a coarser allocator hides the overrun of a vector unit in its padding


class Failed(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Prober:
    def __init__(self, device: Device, probe: Probe, watchdog: Watchdog) -> None:
        self.device, self.probe, self.watchdog = device, probe, watchdog

    def check(self, names: Sequence[str], what: str, expected: np.ndarray, act: Callable[[], Any]) -> None:
        """One step, in which only `names` can be at fault. Raises Failed."""
        sample = f"{what}, {expected.dtype}{list(expected.shape)}"
        step = Step(
            list(names),
            expected.dtype.name,
            sample,
            call_hash("probe", self.probe),
            [],
            Variant(Mode.DYGRAPH),
            callbacks=list(names),
        )
        with self.watchdog.taking(step), Trace(is_on=False) as trace, Caught() as caught:
            got = np.asarray(act())
            if got.shape == expected.shape and got.tobytes() == expected.tobytes():
                return
        failure = Failure(Kind.VALUES, f"{what} gave other values than were put in")
        if error := caught.error:
            if absent := missing_callback(error) or missing_kernel(error):
                raise Failed(Finding(self.probe, f"the plugin has no {absent}"))
            failure = Failure.raised(error)
        problem = replace(step, variant=None, dtype=None).problem(
            failure.kind, failure.text, names, trace.output()
        )
        raise Failed(Finding(self.probe, problem=problem))

    def check_if_there(self, callback: str, what: str, expected: np.ndarray, act: Callable[[], Any]) -> None:
        """A callback that is missing misses no wait, and has a test of its own."""
        try:
            self.check([callback], what, expected, act)
        except Failed as failure:
            if failure.finding.problem:
                raise

    def passes(self, names: Sequence[str], expected: np.ndarray, act: Callable[[], Any]) -> bool:
        try:
            self.check(names, "a copy", expected, act)
        except Failed:
            return False
        return True

    def in_each_dtype(self, kernel: str, check: Callable[[np.ndarray], None]) -> Finding:
        """Of those that the card has."""
        offered = [dtype for dtype in dtypes.ALL if dtype in self.device.dtypes] or dtypes.ALL
        absent = [dtype for dtype in offered if not self.device.has(kernel, dtype)]
        failures = {}
        for dtype in offered:
            try:
                for shape in () if dtype in absent else _SHAPES[1:]:
                    check(_values(dtype, shape))
            except Failed as failure:
                failures[dtype] = failure.finding
        concerned = [dtype for dtype in offered if dtype in absent or dtype in failures]
        finding = next(
            iter(failures.values()), Finding(self.probe, f"the plugin has no {kernel}" * bool(absent))
        )
        return replace(finding, dtypes=concerned if len(concerned) < len(offered) else [])

    def upload(self, array: np.ndarray) -> Any:
        return to_device(array, self.device.place)


def _copies(prober: Prober) -> None:
    held: list[Any] = []

    def upload(array: np.ndarray) -> np.ndarray:
        held[:] = [prober.upload(array)]
        return array

    # Paddle reads a whole block back, so only a size that fills its block shows the end of the copy.
    shapes = [_SHAPES[1], (_LONG,), (1 << 18,)]
    pairs = [*itertools.product(["float32"], shapes), *itertools.product(dtypes.ALL, [*_SHAPES[:2], (8192,)])]
    for array in itertools.starmap(_values, pairs):
        prober.check([H2D], "a copy to the device", array, partial(upload, array))
        try:
            prober.check([D2H], "a copy to the device and back", array, lambda: to_host(held[0]))
        except Failed as failure:
            if (problem := failure.finding.problem) and problem.kind == Kind.VALUES:
                problem = problem.accusing(_wrong_direction(prober, array))
                name = fingerprint(
                    problem.blamed or ["copies"], call_hash("probe", prober.probe), Kind.VALUES
                )
                failure.finding.problem = replace(problem, fingerprint=name)
            raise


def _wrong_direction(prober: Prober, array: np.ndarray) -> list[str]:
    """Values that the device made itself have crossed only one way. So have, in effect, those read twice."""
    dtype, ones = array.dtype.name, np.ones_like(array)
    if prober.device.has("full", dtype) and not prober.passes(
        [H2D, D2H], ones, lambda: to_host(prober.upload(ones))
    ):
        is_read_right = prober.passes([D2H], ones, lambda: to_host(paddle.full(array.shape, 1, dtype)))
        return [H2D] if is_read_right else [D2H]
    tensor, middle = prober.upload(array), array.size // 2
    whole = to_host(tensor).ravel()
    if middle:
        parts = (internals.tensors.elements(tensor, *ends) for ends in ((0, middle), (middle, array.size)))
        if (
            b"".join(to_host(internals.tensors.copy_to(part, CPUPlace())).tobytes() for part in parts)
            != whole.tobytes()
        ):
            return [D2H]
    return [H2D, D2H]


def _device_copies(prober: Prober) -> None:
    for array in [_values("float32", shape) for shape in (*_SHAPES, (_LONG,))]:

        def copied(array: np.ndarray = array) -> np.ndarray:
            target = prober.upload(np.zeros_like(array))
            target.copy_(prober.upload(array), True)
            return to_host(target)

        prober.check([D2D], "a copy within the card", array, copied)


def _streams(prober: Prober) -> None:
    recipes = Recipes(prober.device)
    for callback, what, recipe in recipes.in_order():
        prober.check_if_there(callback, what, recipes.new, recipe)


def _kernel_waits(prober: Prober) -> Finding | None:
    """Without a runner, a kernel that crashes here would end the run before its first test."""
    if not (prober.watchdog.is_on and (usable := usable_kernel(prober.device))):
        return None
    with Caught(), Trace(is_on=False):  # it has no second stream
        if Recipes(prober.device).shows_a_missing_wait():
            return None
    kernel, dtype = usable
    recipes, variant = KernelRecipes(prober.device, kernel, dtype), Variant(Mode.DYGRAPH)
    step = Step([kernel], dtype, kernel, call_hash("probe", prober.probe), variant=variant)
    with prober.watchdog.taking(step), Trace(is_on=False), Caught() as caught:
        recipes.run_alone()
    try:
        for callback, what, recipe in () if caught.error else recipes.in_order():
            prober.check_if_there(callback, f"{kernel}, and then {what}", recipes.agreeing, recipe)
    except Failed as failure:
        return replace(failure.finding, kernel=kernel)
    return Finding(prober.probe, f"{kernel} raises" * bool(caught.error), kernel=kernel)


def _programs(prober: Prober) -> None:
    array = _values("float32", _SHAPES[1])
    prober.check([D2H], "a program", array, lambda: carried([array], Variant(Mode.STATIC), prober.device)[0])


def _transfers(prober: Prober) -> None:
    """Many small tensors: a kernel that writes past a buffer on the host shows only in what it breaks."""
    arrays = [_values("float32", (size,)) for size in range(1, 17)]

    def fetched() -> np.ndarray:
        rounds = [
            [internals.tensors.fetched_by_kernel(prober.upload(array)) for array in arrays] for _ in range(8)
        ]
        return np.concatenate(list(map(to_host, rounds[-1])))

    if prober.device.has("memcpy_d2h", "float32") and prober.watchdog.is_on:
        prober.check(["memcpy_d2h"], "fetching tensors of 1 to 16 elements", np.concatenate(arrays), fetched)


def _views(prober: Prober) -> Finding | None:
    if not internals.state.flag(STRIDE_KERNELS):
        return Finding(prober.probe, f"{STRIDE_KERNELS} is off")
    array = _values("float32", _SHAPES[1])
    for step in (1, 2):
        view = partial(Embedded, array, prober.device.place, step)
        prober.check(["as_strided"], "a view", array, lambda: to_host(view().tensor))  # noqa: B023
    return None


def _contiguous(prober: Prober) -> Finding:
    def check(array: np.ndarray) -> None:
        variant = Variant(Mode.DYGRAPH, Layout.STRIDED)
        prober.check(
            ["contiguous"], "gathering a view", array, lambda: carried([array], variant, prober.device)[0]
        )

    return prober.in_each_dtype("contiguous", check)


def _strided_copy(prober: Prober) -> Finding:
    def check(array: np.ndarray) -> None:
        """Only a kernel's result is written into a view, so that kernel is tried alone before and after."""
        assigns = partial(
            prober.passes, ["assign"], array, lambda: to_host(paddle.assign(prober.upload(array)))
        )
        try:
            if assigns():
                prober.check(
                    ["strided_copy"], "writing into a view", array, lambda: scattered(array, prober.device)
                )
        except Failed:
            if assigns():
                raise

    return prober.in_each_dtype("strided_copy", check)


def _guard_bands(prober: Prober) -> Finding | None:
    place, size = prober.device.place, 204
    guards = GuardBands([size], place)
    if not (guards.are_whole and memory.is_poisoned(internals.tensors.allocate(size, place))):
        return Finding(prober.probe, "the allocator does not put a result between guard bands")
    if (room := memory.granularity(place)) > _FINEST_GUARD:
        return Finding(prober.probe, f"the guard bands are off within the plugin's chunks of {room:,} bytes")
    return None


PROBES: dict[Probe, Callable[[Prober], Finding | None]] = {
    Probe.COPIES: _copies,
    Probe.DEVICE_COPIES: _device_copies,
    Probe.STREAMS: _streams,
    Probe.KERNEL_WAITS: _kernel_waits,
    Probe.PROGRAMS: _programs,
    Probe.TRANSFERS: _transfers,
    Probe.VIEWS: _views,
    Probe.CONTIGUOUS: _contiguous,
    Probe.STRIDED_COPY: _strided_copy,
    Probe.GUARD_BANDS: _guard_bands,
}


def probe(which: Probe, device: Device, watchdog: Watchdog) -> Finding:
    if device.is_cpu and which is not Probe.VIEWS:
        return Finding(which)
    try:
        with dygraph_on(device):
            return PROBES[which](Prober(device, which, watchdog)) or Finding(which)
    except Failed as failure:
        return failure.finding


def _values(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """No byte of them is zero, and neighbours differ."""
    count, kind = int(np.prod(shape)), np.dtype(dtype)
    if dtype == "bool":
        return (np.arange(count) % 3 != 1).reshape(shape)
    return (np.arange(count * kind.itemsize) % 59 + 1).astype(np.uint8).view(kind).reshape(shape)
