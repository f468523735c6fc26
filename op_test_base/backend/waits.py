"""Wait for the device in every way, so that one wait that returns early does no harm."""

from __future__ import annotations

from typing import Any

import paddle

# Those on which a probe has found a wrong wait. Paddle's own may be that one, so every copy waits first.
distrusted_cards: set[str] = set()


def in_every_way(*streams: Any, card: str | None = None) -> None:
    for stream in (*streams, paddle.device.current_stream(card)):
        stream.synchronize()
    paddle.device.synchronize(card)


def before_copying() -> None:
    for card in distrusted_cards:
        in_every_way(card=card)
