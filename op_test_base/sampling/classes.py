"""The classes of lengths and of whole numbers. They are defined here once, and reach every operator."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cache
from random import Random

from op_test_base.core.draw import Choice, ChoiceKind

EMPTY, ONE, SMALL, EQUAL, LONG = "0", "1", "small", "equal", "long"
UNDER_A_TILE, AT_A_TILE, OVER_A_TILE = "under a tile", "at a tile", "over a tile"
TYPICAL, LOWEST, HIGHEST, NEGATIVE, ANY = "typical", "lowest", "highest", "negative", "any"

_TILES = (8, 16, 32, 64, 128, 256)
_OFFSETS = {UNDER_A_TILE: (-1, -1, -2, -3), AT_A_TILE: (0,), OVER_A_TILE: (1, 1, 2, 3)}
_LEAST_LONG = _TILES[-1] + 1
_MOST_SMALL = 6
_MOST_TILES = 3  # in one length, unless the budget is a search's


@cache
def of_lengths(low: int, high: int, has_earlier: bool) -> tuple[str, ...]:
    names = [SMALL, ONE, *_OFFSETS, *[EQUAL] * has_earlier, LONG, EMPTY]
    return tuple(name for name in names if name == EQUAL or low <= _least(name, low) <= high)


def of_numbers(is_signed: bool, has_tiles: bool) -> tuple[str, ...]:
    """They do not depend on the bounds, which may follow from lengths that are not known yet."""
    return TYPICAL, LOWEST, HIGHEST, ANY, *[NEGATIVE] * is_signed, *[AT_A_TILE] * has_tiles


def least_length(choice: Choice, name: str) -> int:
    return _least(name, choice.low)


@cache
def _least(name: str, low: int) -> int:
    if name in _OFFSETS:
        offset = _OFFSETS[name][0]
        return max(1, math.ceil((low - offset) / _TILES[0])) * _TILES[0] + offset
    return {EMPTY: 0, ONE: 1, LONG: max(low, _LEAST_LONG)}.get(name, max(low, 2))


def length(choice: Choice, name: str, ceiling: float, rng: Random, is_wide: bool = False) -> int:
    """One of the class, if possible no longer than the ceiling."""
    least = least_length(choice, name)
    most = max(least, min(choice.high, int(ceiling)))
    if name == LONG:
        return max(log_uniform(least, most, rng), log_uniform(least, most, rng))
    if name == SMALL:
        return rng.randint(least, min(most, max(_MOST_SMALL, least + 3)))
    if name not in _OFFSETS:
        return least
    offset = rng.choice(_OFFSETS[name])
    tile = rng.choice([tile for tile in _TILES if tile + offset <= most] or _TILES[:1])
    room = max(1, (most - offset) // tile)
    found = tile * log_uniform(1, room if is_wide else min(room, _MOST_TILES), rng) + offset
    return found if choice.low <= found <= most else least


def number(choice: Choice, name: str, rng: Random) -> int:
    low, high = choice.low, choice.high
    if name == AT_A_TILE and (tiles := [tile for tile in _TILES if tile <= high]):
        tile = rng.choice(tiles[-4:])
        return choice.clamped(tile * rng.randint(1, min(_MOST_TILES, high // tile)))
    if name == NEGATIVE and low < 0:
        return choice.clamped(-log_uniform(1, -low, rng))
    if name in (ANY, AT_A_TILE, NEGATIVE):
        least = choice.clamped(0)
        return rng.choice([rng.randint(low, high), least + log_uniform(1, high - least + 1, rng) - 1])
    return {LOWEST: low, HIGHEST: high}.get(name, choice.typical)


def log_uniform(low: int, high: int, rng: Random) -> int:
    return max(low, min(high, int(low * ((high + 1) / low) ** rng.random())))


def cost(lengths: Mapping[str, int], choices: Iterable[Choice]) -> int:
    """The product of the lengths, in which only the longest of each group counts."""
    longest: dict[str, int] = {}
    for choice in choices:
        if choice.kind is ChoiceKind.LENGTH and choice.name in lengths:
            longest[choice.group] = max(longest.get(choice.group, 1), lengths[choice.name])
    return math.prod(longest.values())
