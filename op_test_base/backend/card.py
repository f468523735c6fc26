"""Take the card, in this process or in another. Paddle itself opens it only at its first use."""

from __future__ import annotations

import unittest
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pkgutil import resolve_name

from op_test_base.backend import internals
from op_test_base.backend.errors import Caught
from op_test_base.backend.places import current
from op_test_base.core.attempt import Access
from op_test_base.core.errors import first_line
from op_test_base.supervisor import child, patience, server
from op_test_base.supervisor.process import Died, Process
from op_test_base.supervisor.watchdog import Watchdog

import paddle

_BUSY = "it needs the card in another process, which did not get it. `npu-qualify run` lets them take turns"


def take(index: int = 0) -> str | None:
    """Why this process cannot have that of the chosen cards now, if it cannot."""
    if (device := current()).is_cpu:
        return None
    with Caught() as caught:
        paddle.set_device(f"{device.device_type}:{device.cards[index]}")
        paddle.device.Event()  # after a failure to make a tensor, Paddle would not try again
    paddle.set_device(device.paddle_name)
    child.die_at_once()  # the driver may have taken the signals
    return first_line(caught.error) if caught.error else None


def take_further(count: int | None, watchdog: Watchdog) -> None:
    """So that this process has so many cards, or all that Paddle sees. Raises SkipTest if it cannot."""
    if count is None:
        count = 1 if current().is_cpu else internals.runtime.selected_card_count(current().device_type)
    if count > 1 and len((device := current()).cards) < count:
        raise unittest.SkipTest(f"needs {count} cards, and {device.name} has {len(device.cards)} in use")
    for index in range(1, count):
        if all(take(index) for _ in patience.tries(watchdog.attempt.timeout)):
            raise unittest.SkipTest(f"needs {count} cards, and another process holds one")


def take_back(watchdog: Watchdog) -> None:
    """After the processes that were lent the card have ended."""
    attempt = watchdog.attempt
    if attempt.access is Access.LENT and all(take() for _ in patience.tries(attempt.timeout)):
        raise unittest.SkipTest(_BUSY)


def launch(entry: str, variables: Mapping[str, str], watchdog: Watchdog) -> Process:
    """Start `module:function` in a process that has the card. Raises SkipTest if none gets it."""
    attempt = watchdog.attempt
    is_lent = attempt.access is Access.LENT
    seconds = server.START_SECONDS if is_lent else patience.BESIDE_ANOTHER_SECONDS
    for _ in patience.tries(attempt.timeout) if is_lent else range(attempt.access is Access.SHARED):
        process = server.shared().launch(f"{__name__}:_serve", variables)
        process.send(entry)
        try:
            if process.receive(seconds * patience.scale(attempt.timeout)):
                return process
        except Died:
            continue
        process.close()
    watchdog.has_met_a_busy_card = True
    raise unittest.SkipTest(_BUSY)


def _serve(channel: Connection) -> None:
    entry, has_card = channel.recv(), take() is None
    channel.send(has_card)
    if has_card:
        resolve_name(entry)(channel)
