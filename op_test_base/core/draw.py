"""A sample of an argument space is a record of choices."""

from __future__ import annotations

from dataclasses import dataclass, field

from op_test_base.core.vocabulary import Word

UNBOUNDED = 1 << 40


class ChoiceKind(Word):
    OPTION = "option"  # its value is a position among its classes
    VALUES = "values"  # an option that says what a tensor holds
    LENGTH = "length"
    NUMBER = "number"


@dataclass(frozen=True)
class Choice:
    """What a space asks for: a whole number from `low` to `high`, which falls into one of the classes."""

    name: str
    kind: ChoiceKind
    low: int
    high: int
    typical: int
    classes: tuple[str, ...]
    is_minor: bool = False  # each of its classes occurs in a cover, but not in every pair
    group: str = ""  # of lengths that do not multiply with each other

    @property
    def is_option(self) -> bool:
        return self.kind in (ChoiceKind.OPTION, ChoiceKind.VALUES)

    def clamped(self, value: int) -> int:
        return max(self.low, min(self.high, value))


@dataclass(frozen=True)
class Draw:
    """The value of each choice, and the seed of the tensors' elements."""

    choices: dict[str, int]
    seed: int = 0


@dataclass(frozen=True)
class Drawing:
    """The calls that a test makes in place of its own: these draws, or else so many random ones."""

    draws: list[Draw] = field(default_factory=list)
    count: int = 0
    seed: int = 0
    elements: int = 0  # the bound on the product of a random call's lengths
    seconds: float = 0.0  # after which no further random call is begun
    shapes: list[list[int]] = field(default_factory=list)  # of a model, to stay near
    explained: list[list[str]] = field(default_factory=list)  # conditions whose calls are known to fail
