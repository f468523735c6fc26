"""Input arrays for samples, in the dtype under test and from the test's own seed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.core import settings
from op_test_base.core.draw import ChoiceKind
from op_test_base.core.sample import Sample
from op_test_base.core.spelling import dtype_name
from op_test_base.sampling import classes, value_classes
from op_test_base.sampling.choices import Choices
from op_test_base.sampling.choosers import Chooser, Sketch
from op_test_base.sampling.lengths import LONGEST, Axis, long_in_turn

_MOST_REMEMBERED = 1 << 16
_MOST_OCTAVES = {"float16": 8, "bfloat16": 40}  # beyond them values repeat, so that their sums stay finite


def seed_of(*names: str) -> int:
    """From the test's name and the run's seed alone, so that order and workers change nothing."""
    return fixed_seed(*names, str(settings.seed()))


def fixed_seed(*names: str) -> int:
    """For the choices of a space, which are the same in every run."""
    return int.from_bytes(hashlib.sha256("/".join(names).encode()).digest()[:8], "big")


class Make(Choices):
    """`make(3, 17)` is a random array of that shape. `make.rng` draws anything else."""

    def __init__(self, dtype: str, seed: int, gradient: bool = False) -> None:
        self.dtype = dtype
        self.gradient = gradient  # whether the samples are for a gradient check
        self.rng = np.random.default_rng(seed)
        self.chooser = Chooser()
        self.kinds: dict[str, str] = {}  # of the values that are not ordinary, by the name of their choice
        self.frozen: dict[int, np.ndarray] = {}  # by id: the optional inputs that get no gradient
        self.named: list[Sample] | None = None  # the test's samples, once they were made to be stretched
        self.stretches_all = False  # also the samples that differ from the first only in a switch
        self.is_left_out: Callable[[str], bool] = lambda label: False  # for a mistake of Paddle's own
        # By id: an array, a copy that shows whether it was changed since, and how to draw another.
        self._origins: dict[int, tuple[np.ndarray, bytes, Callable[..., np.ndarray]]] = {}
        self._kept = dict(self._origins)

    def begin(self, chooser: Chooser, seed: int) -> None:
        """Start on another sample of a space."""
        self.chooser = chooser
        if not isinstance(chooser, Sketch):  # whose elements nobody looks at
            self.rng = np.random.default_rng(seed)
        self.kinds, self.frozen, self._origins = {}, {}, dict(self._kept)

    def keep_origins(self) -> None:
        """The arrays made so far can be drawn again in every later sample."""
        self._kept = dict(self._origins)

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def is_integer(self) -> bool:
        return self.dtype in dtypes.INTEGERS

    @property
    def limits(self) -> Any:
        """`finfo` or `iinfo` of the dtype."""
        return np.iinfo(self.dtype) if self.is_integer else dtypes.finfo(np.dtype(self.dtype))

    def __call__(
        self,
        *shape: int,
        low: float | None = None,
        high: float | None = None,
        avoid: Sequence[float] = (),
        dtype: str | None = None,
    ) -> np.ndarray:
        """Uniform in [low, high]: by default [-2, 2] for floats and [-9, 9] for integers.

        No element is near a value in `avoid`, such as a kink or a zero divisor.
        """
        return self._drawn(partial(self._away_from, avoid, low, high, dtype or self.dtype), shape)

    def values(
        self, name: str, shape: Sequence[int], kinds: Sequence[str] = value_classes.ANY, **bounds: Any
    ) -> np.ndarray:
        """An array whose class of values is a choice: ordinary, or one of `kinds`."""
        return self.varied(name, self(*shape, **bounds), kinds)

    def varied(self, name: str, array: np.ndarray, kinds: Sequence[str] = value_classes.ANY) -> np.ndarray:
        """As `values`, with this array for the ordinary ones."""
        offered = value_classes.offered(kinds, dtype_name(array.dtype), self.gradient)
        if (kind := self.kind(name, offered)) == value_classes.ORDINARY:
            return array

        def how_far(low: int, high: int) -> int:
            return self._number(f"{name} scale", (low + high) // 2, low, high, (classes.ANY,), True)

        return value_classes.changed(array, kind, self.rng, how_far)

    def kind(self, name: str, kinds: Sequence[str]) -> str:
        """A choice among classes of values. Any but the first also labels the sample."""
        position = self._option(f"{name} values", tuple(kinds), ChoiceKind.VALUES)
        if position:
            self.kinds[name] = kinds[position]
        return kinds[position]

    def optional(self, name: str, array: np.ndarray) -> np.ndarray | None:
        """The array as an input that is trained, absent or, in a check of gradients, frozen."""
        state = self.choice(["trained", "absent", "frozen"][: 2 + self.gradient], name)
        if state == "frozen":
            self.frozen[id(array)] = array
        return None if state == "absent" else array

    def _drawn(self, draw: Callable[..., np.ndarray], shape: Sequence[int]) -> np.ndarray:
        array = draw(*shape)
        if array.size <= _MOST_REMEMBERED:
            self._origins[id(array)] = array, array.tobytes(), draw
        return array

    def again(self, array: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
        """Values that are drawn as the array's were, in another shape. None if it was not simply drawn."""
        return draw(*shape) if (draw := self._draw_of(array)) else None

    def drew_alike(self, one: np.ndarray, other: np.ndarray) -> bool:
        """Whether both have one shape, and come unchanged from one range. They may be parts of one draw."""
        draws = [self._draw_of(array if array.base is None else array.base) for array in (one, other)]
        return one.shape == other.shape and None not in draws and repr(draws[0]) == repr(draws[1])

    def _draw_of(self, array: np.ndarray) -> Callable[..., np.ndarray] | None:
        _, bits, draw = self._origins.get(id(array), (None, None, None))
        return draw if draw and bits == array.tobytes() else None

    def _away_from(
        self, avoid: Sequence[float], low: float | None, high: float | None, dtype: str, *shape: int
    ) -> np.ndarray:
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        reach = 9 if dtype in dtypes.INTEGERS else 2
        low = (-reach if high is None or high > -reach else high - reach) if low is None else low
        high = (reach if low < reach else low + reach) if high is None else high
        margin = 0.5 if dtype in dtypes.INTEGERS else (high - low) / 100
        values = self._uniform(shape, low, high, dtype)
        for _ in range(100):
            if not len(avoid):
                return values
            near = np.zeros(shape, bool)
            for point in avoid:
                near |= np.abs(dtypes.widen(values) - float(point)) < margin
            if not near.any():
                return values
            values[near] = self._uniform((int(near.sum()),), low, high, dtype)
        raise ValueError(f"[{low}, {high}] has no {dtype} values away from {list(avoid)}")

    def _uniform(self, shape: tuple[int, ...], low: float, high: float, dtype: str) -> np.ndarray:
        if dtype in dtypes.INTEGERS:
            limits = np.iinfo(dtype)
            bounds = max(math.ceil(low), limits.min), min(math.floor(high), limits.max)
            return np.asarray(self.rng.integers(*bounds, shape, endpoint=True)).astype(dtype)
        values: Any = self.rng.uniform(low, high, shape)
        if dtype in dtypes.COMPLEX:
            values = values + 1j * self.rng.uniform(low, high, shape)
        return dtypes.narrow(values, dtype)

    def array(self, values: Any, dtype: str | None = None) -> np.ndarray:
        """These values, rounded to the dtype."""
        return dtypes.narrow(values, dtype or self.dtype)

    def distinct(self, *shape: int) -> np.ndarray:
        """No two elements are equal and none is zero, as far as the dtype has enough values."""
        return self._drawn(self._distinct, shape)

    def _distinct(self, *shape: int) -> np.ndarray:
        count = math.prod(shape)
        order = self.rng.permutation(count)
        steps, signs = order // 2, 1 - 2 * (order % 2)
        if self.dtype == "bool":
            return self(*shape)
        if self.is_integer:
            return self.array(signs * (steps + 1)).reshape(shape)
        # Spread over as few octaves as hold that many values, from 1/2 upwards.
        per_octave = min(2 ** min(int(self.limits.nmant), 20), 2 ** math.ceil(math.log2(count / 4 + 1)))
        octaves, within = np.divmod(steps, per_octave)
        octaves %= _MOST_OCTAVES.get(self.dtype, count + 1)
        if self.dtype not in dtypes.HALVES:
            within = within + self.rng.uniform(0, 0.5, count)
        return self.array(signs * (1 + within / per_octave) * 2.0 ** (octaves - 1)).reshape(shape)

    def indices(self, size: int, *shape: int, dtype: str = "int64") -> np.ndarray:
        """Indices into an axis of this size; they may repeat."""
        return self(*shape, low=0, high=size - 1, dtype=dtype)

    def extremes(self, *shape: int) -> np.ndarray:
        """The dtype's hardest values, repeated to fill the shape.

        For floats NaN, infinities, both zeros, a denormal and the limits; for integers the limits and the
        neighbours of 2^24, 2^31 and 2^53.
        """
        values: list[Any]
        if self.dtype == "bool":
            values = [True, False]
        elif self.is_integer:
            edges = [2**power + 1 for power in (11, 24, 31, 53) if 2**power < self.limits.max]
            values = [self.limits.max, self.limits.min, 0, *edges, *(-edge for edge in edges)]
        else:
            limits = [float(self.limits.max), float(self.limits.min), float(self.limits.smallest_subnormal)]
            values = [np.nan, np.inf, -np.inf, 0.0, -0.0, *limits, 1 + float(self.limits.eps)]
        return np.resize(self.array(values), shape or len(values))

    def lengths(self, text: str) -> Iterator[tuple[int, ...]]:
        """`lengths("rows width=3")` gives a length for each name, one of them long, again and again.

        What follows a `;` is a further set of axes.
        """
        for number, part in enumerate(text.split(";")):
            for lengths in self.in_turn(list(map(Axis.parse, part.split())), is_further=number > 0):
                yield tuple(lengths.values())

    def in_turn(self, axes: Sequence[Axis], is_further: bool = False) -> Iterator[dict[str, int]]:
        """Further axes are long in float32 alone."""
        if self.dtype == "float32" or not is_further:
            longest = LONGEST[self.dtype == "float16"]
            yield from long_in_turn(axes, longest)

    def shape(self, min_rank: int = 1, max_rank: int = 5, elements: int = 600) -> tuple[int, ...]:
        """A random shape with at most about this many elements."""
        rank = int(self.rng.integers(min_rank, max_rank, endpoint=True))
        shares = self.rng.dirichlet(np.ones(rank)) if rank else ()
        return tuple(max(1, int(elements**share * self.rng.uniform(0.6, 1))) for share in shares)
