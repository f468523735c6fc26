"""Draws near another one."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from op_test_base.core.draw import Choice, ChoiceKind, Draw
from op_test_base.sampling.classes import log_uniform

_STEPS = (1, 1, 2, 3, 4, 5, 7, 8, 16, 32)
_MOST_SINGLE = 90


def one_at_a_time(draw: Draw, choices: Sequence[Choice], rng: Random) -> list[Draw]:
    """With each other option, and each length moved by each step: a remainder then shows as one."""
    found = []
    for choice in choices:
        old = draw.choices[choice.name]
        steps = _STEPS if choice.kind is ChoiceKind.LENGTH else ()
        values = (
            range(choice.high + 1) if choice.is_option else [choice.clamped(old + step) for step in steps]
        )
        found += [{**draw.choices, choice.name: value} for value in sorted({*values} - {old})]
    return [Draw(values, rng.getrandbits(31)) for values in rng.sample(found, min(len(found), _MOST_SINGLE))]


def changed(
    draw: Draw, choices: Sequence[Choice], which: Sequence[Choice], unasked: Sequence[str], rng: Random
) -> Draw:
    """With other values for some of its choices, and other elements.

    `unasked` are the lengths that other options would bring in. They may take over one of the draw's.
    """
    values = dict(draw.choices)
    lengths = [values[choice.name] for choice in choices if choice.kind is ChoiceKind.LENGTH]
    values |= {name: rng.choice(lengths) for name in unasked if lengths and rng.random() < 0.4}
    for choice in which:
        old = values[choice.name]
        tried = (choice.clamped(_another(choice, old, lengths, rng)) for _ in range(4))
        values[choice.name] = new = next((value for value in tried if value != old), old)
        if choice.kind is ChoiceKind.LENGTH and rng.random() < 0.25:  # lengths that were equal stay so
            values |= {
                each.name: new for each in choices if each.kind is choice.kind and values[each.name] == old
            }
    return Draw(values, rng.getrandbits(31))


def _another(choice: Choice, value: int, lengths: Sequence[int], rng: Random) -> int:
    if choice.is_option:
        return rng.randint(choice.low, choice.high)
    step = rng.choice(_STEPS) * rng.choice([1, -1])
    near = [value + step, value + step * rng.randint(1, 4), value * 2, value // 2, rng.choice(lengths or [1])]
    if choice.kind is ChoiceKind.NUMBER:
        return rng.choice([*near, *(rng.randint(choice.low, choice.high) for _ in range(3)), 0, -value])
    far = [
        log_uniform(1, max(64, 4 * value), rng),
        log_uniform(1, 2048, rng),
        rng.randint(1, 6),
        rng.randint(1, 3),
    ]
    return 0 if rng.random() < 0.02 else max(1, rng.choice([*near, *far, 8 * log_uniform(1, 32, rng)]))
