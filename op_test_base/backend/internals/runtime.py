"""Cards, places and their memory."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core, framework


def card_count(device_type: str) -> int:
    return core.get_custom_device_count(device_type)


def selected_card_count(device_type: str) -> int:
    """Those that Paddle may open by itself."""
    selected = os.environ.get(f"FLAGS_selected_{device_type}s", "").strip()
    return len(selected.split(",")) if selected else card_count(device_type)


def release_devices() -> None:
    """What Paddle does as a process ends: the plugin gets to close its driver."""
    for clear in (core.clear_executor_cache, core.clear_kernel_factory, core.clear_device_manager):
        clear()


def release_free_memory() -> None:
    if hasattr(core, "device_empty_cache"):  # not in Paddle 3.0
        core.device_empty_cache()


def connect_to_store() -> None:
    """Join the store at PADDLE_MASTER. Rank 0 would open one itself, so it poses as another meanwhile."""
    rank = os.environ["PADDLE_TRAINER_ID"]
    os.environ["PADDLE_TRAINER_ID"] = "1"
    try:
        core.create_or_get_global_tcp_store()
    finally:
        os.environ["PADDLE_TRAINER_ID"] = rank


def open_ring(ring_id: int, place: Any, rank: int, size: int) -> None:
    """Make the communicator that a program's operators find by their `ring_id`. All ranks must call it."""
    where = core.Place()
    where.set_place(place)
    store = core.create_or_get_global_tcp_store()
    core.CommContextManager.create_xccl_comm_context(store, str(ring_id), where, rank, size, "")


def allocated_bytes(card: int) -> int:
    """What live tensors hold on a card. `paddle.device.memory_allocated` came after Paddle 3.0."""
    return core.device_memory_stat_current_value("Allocated", card)


def reset_peak_bytes(card: int) -> bool:
    """Whether this Paddle can."""
    if reset := getattr(core, "device_memory_stat_reset_peak_value", None):
        reset("Allocated", card)
    return bool(reset)


def peak_bytes(card: int) -> int:
    return core.device_memory_stat_peak_value("Allocated", card)


def cpu_has_bfloat16() -> bool:
    return core.supports_bfloat16()


def rename_places(rename: Callable[[Any], Any]) -> None:
    """Pass through `rename` every device name that Paddle is given from now on."""
    parse = paddle.device._convert_to_place
    # `paddle.device` may be a stand-in for the module in which its functions look the name up.
    paddle.device._convert_to_place = parse.__globals__[parse.__name__] = lambda name: parse(rename(name))


def offer_half_types(has_kernels_in: Callable[[str], bool]) -> None:
    """Paddle denies both to a plugin that lacks the callbacks for these questions, whatever its kernels."""

    def answer(dtype: str, own: Callable[[Any], bool]) -> Callable[[Any], bool]:
        return lambda place: has_kernels_in(dtype) if isinstance(place, paddle.CustomPlace) else own(place)

    for dtype in ("float16", "bfloat16"):
        name = f"is_{dtype}_supported"
        setattr(core, name, answer(dtype, getattr(core, name, lambda place: False)))


def is_place(value: Any) -> bool:
    return isinstance(value, (core.Place, paddle.CPUPlace, paddle.CustomPlace))


def place_reader() -> Callable[[], Any]:
    """The function from which all of Paddle's Python code learns the current place."""
    return framework._current_expected_place_


def current_place() -> Any:
    return framework._current_expected_place_()
