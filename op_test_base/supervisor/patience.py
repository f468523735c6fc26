"""How long to wait for a card. Some take one process at a time, and their driver frees them slowly."""

from __future__ import annotations

import time
from collections.abc import Iterator

from op_test_base.core.settings import DEFAULT_TIMEOUT

# A second process that has not got a card in this time is waiting for the first to end.
BESIDE_ANOTHER_SECONDS = 20.0
_LEAST_SECONDS, _SHARE_OF_THE_TIMEOUT = 10.0, 0.2
_LEAST_TRIES, _FIRST_PAUSE, _LONGEST_PAUSE = 3, 0.1, 1.0


def scale(timeout: float) -> float:
    """A `--timeout` above the default raises every other deadline in proportion."""
    return max(1.0, timeout / DEFAULT_TIMEOUT)


def tries(timeout: float) -> Iterator[None]:
    """With a pause before each but the first, for as long as a driver may need to free a card."""
    end, count = time.monotonic() + max(_LEAST_SECONDS, _SHARE_OF_THE_TIMEOUT * timeout), 0
    while count < _LEAST_TRIES or time.monotonic() < end:
        time.sleep(min(_FIRST_PAUSE * count, _LONGEST_PAUSE))
        count += 1
        yield
