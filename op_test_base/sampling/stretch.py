"""Make samples of real sizes from an ordinary one and a description of its axes, such as `mk kn`.

docs/writing-tests.md explains the notation.
"""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from op_test_base.core.sample import Argument, Sample
from op_test_base.sampling.lengths import Axis
from op_test_base.sampling.make import Make

_ALIKE = "*"
_ARRAY = re.compile(r"(?P<letters>[a-zA-Z.]+|-)(<(?P<indexed>[a-zA-Z]))?")
_ATTRIBUTE = re.compile(r"(?P<argument>\w+):(?P<letters>[a-zA-Z.]+)")


@dataclass(frozen=True)
class _Word:
    letters: str | None  # None leaves the array as it is
    indexed: str | None = None  # the axis into which its values are indices


@dataclass(frozen=True)
class _Description:
    arrays: Sequence[_Word]
    attributes: dict[Argument, str]
    stated: dict[str, Axis]

    @classmethod
    def parse(cls, text: str) -> _Description:
        arrays, attributes, stated = [], {}, {}
        for item in text.split():
            if match := _ARRAY.fullmatch(item):
                arrays.append(_Word(None if match["letters"] == "-" else match["letters"], match["indexed"]))
            elif match := _ATTRIBUTE.fullmatch(item):
                argument = match["argument"]
                attributes[int(argument) if argument.isdigit() else argument] = match["letters"]
            else:
                axis = Axis.parse(item)
                stated[axis.name] = axis
        return cls(arrays, attributes, stated)

    def fits(self, sample: Sample) -> bool:
        arrays, arguments = _arrays(sample), _arguments(sample)
        return (
            len(arrays) == len(self.arrays)
            and all(array.size for array in arrays)
            and all(
                word.letters is None or len(word.letters) == x.ndim for word, x in zip(self.arrays, arrays)
            )
            and all(
                name in arguments and np.size(arguments[name]) == len(letters)
                for name, letters in self.attributes.items()
            )
        )

    def least_lengths(self, sample: Sample) -> dict[str, int]:
        """For each letter, the shortest of the axes and numbers that it stands for."""
        places: list[tuple[str, Any]]
        places = [(word.letters or "", array.shape) for word, array in zip(self.arrays, _arrays(sample))]
        places += [(word, np.ravel(_arguments(sample)[name])) for name, word in self.attributes.items()]
        least: dict[str, int] = {}
        for letters, lengths in places:
            for letter, length in zip(letters, map(int, lengths)):
                least[letter] = min(least.get(letter, length), length)
        least.pop(".", None)
        return least


def of_samples(make: Make, samples: Sequence[Sample], text: str) -> Iterator[Sample]:
    """Each description in the text stretches the first sample that it fits, and that will be run."""
    samples = sorted(samples, key=lambda sample: make.is_left_out(sample.label))
    for number, part in enumerate(map(str.strip, text.split(";"))):
        is_further = number > 0
        if not part:
            continue
        if part == _ALIKE:
            yield from _stretched(
                make, _with_its_like(make, samples[0], samples), _alike(samples[0]), is_further
            )
            highest = max(filter(_is_uniform, samples), key=_rank, default=samples[0])
            if _rank(highest) > _rank(samples[0]):
                yield from _stretched(make, [highest], _alike(highest), True)
            continue
        description = _Description.parse(part)
        if sample := next(filter(description.fits, samples), None):
            yield from _stretched(make, _with_its_like(make, sample, samples), description, is_further)
        elif make.dtype == "float32" or not is_further:
            raise ValueError(f"the axes {part!r} fit no sample in {make.dtype}; the first is {samples[0]!r}")


def _with_its_like(make: Make, sample: Sample, samples: Sequence[Sample]) -> list[Sample]:
    """Those that differ in a switch, a word or a real number. A whole number may depend on a length."""

    def fixed(each: Sample) -> dict[Argument, str]:
        shown = each.call(
            lambda *args, **kwargs: Sample(*args, **kwargs), [(x.dtype, x.shape) for x in _arrays(each)]
        )
        arguments = _arguments(shown).items()
        return {name: repr(value) for name, value in arguments if not _is_free(value)}

    def is_like(other: Sample) -> bool:
        return other is not sample and other.label == sample.label and fixed(other) == fixed(sample)

    # Between equal lengths, a switch such as a transposition fits by chance.
    is_telling = all(len(set(x.shape)) == x.ndim for x in _arrays(sample))
    return [sample, *filter(is_like, samples if make.stretches_all and is_telling else ())]


def _is_free(value: Any) -> bool:
    """A layout gives the axes other roles."""
    return isinstance(value, (bool, float)) or (isinstance(value, str) and not value.isupper())


def _arrays(sample: Sample) -> list[np.ndarray]:
    return [array for _, _, array in sample.arrays()]


def _arguments(sample: Sample) -> dict[Argument, Any]:
    return dict([*enumerate(sample.args), *sample.kwargs.items()])


def _main_shape(sample: Sample) -> tuple[int, ...]:
    return max(_arrays(sample), key=np.size).shape


def _rank(sample: Sample) -> int:
    return len(_main_shape(sample))


def _is_uniform(sample: Sample) -> bool:
    """Beside the arrays of one shape there are only parameters of an element or two."""
    arrays = _arrays(sample)
    return bool(arrays) and all(x.size and (x.shape == _main_shape(sample) or x.size <= 2) for x in arrays)


def _alike(sample: Sample) -> _Description:
    shape = _main_shape(sample)
    letters = string.ascii_lowercase[: len(shape)]
    return _Description([_Word(letters if x.shape == shape else None) for x in _arrays(sample)], {}, {})


def _stretched(
    make: Make, alike: Sequence[Sample], description: _Description, is_further: bool
) -> Iterator[Sample]:
    least = description.least_lengths(alike[0])
    for name in description.stated.keys() - least.keys():
        raise ValueError(f"the length of {name} is stated, but no axis has that letter")
    axes = [description.stated.get(letter, Axis(letter)) for letter in least]
    axes = [replace(a, short=a.short or least[a.name]) if a.name.isupper() else a for a in axes]
    for lengths in make.in_turn(axes, is_further):
        for axis in axes:
            if axis.name.isupper() and axis.short:
                lengths[axis.name] += -lengths[axis.name] % axis.short
        sample = make.choice({str(at): each for at, each in enumerate(alike)}, f"attributes {len(alike)}")
        yield _Resizing(make, least, lengths).sample(sample, description)


class _Resizing:
    def __init__(self, make: Make, least: dict[str, int], lengths: dict[str, int]) -> None:
        self._make, self._least, self._lengths = make, least, lengths
        self._picks: dict[tuple[str, int], np.ndarray] = {}

    def sample(self, sample: Sample, description: _Description) -> Sample:
        arrays = [self._array(array, word) for array, word in zip(_arrays(sample), description.arrays)]
        resized = sample.with_arrays(arrays)
        args, kwargs = list(resized.args), resized.kwargs
        for name, letters in description.attributes.items():
            holder: Any = args if isinstance(name, int) else kwargs
            lengths = self._shape(np.ravel(holder[name]).tolist(), letters)
            holder[name] = type(holder[name])(lengths) if np.ndim(holder[name]) else lengths[0]
        resized.args = tuple(args)
        resized.is_stretched = True
        return resized

    def _shape(self, old: Sequence[int], letters: str) -> list[int]:
        return [self._length(length, letter) for length, letter in zip(old, letters)]

    def _length(self, old: int, letter: str) -> int:
        if letter == ".":
            return old
        least, length = self._least[letter], self._lengths[letter]
        return old * length // least if letter.isupper() else old - least + length

    def _array(self, array: np.ndarray, word: _Word) -> np.ndarray:
        if word.letters is None:
            return array
        shape = self._shape(array.shape, word.letters)
        if word.indexed:
            return self._indices(shape, word.letters, word.indexed).astype(array.dtype)
        if (drawn := self._make.again(array, shape)) is not None:
            return drawn
        for axis, (letter, old, new) in enumerate(zip(word.letters, array.shape, shape)):
            if old != new:  # the same slices of every array, so that those which belong together still do
                picks = self._picks.setdefault((letter, old), self._make.indices(old, new))
                array = array.take(picks, axis)
        return array

    def _indices(self, shape: list[int], letters: str, indexed: str) -> np.ndarray:
        """Along an axis with the letter of the one that they index, none repeats."""
        if indexed in letters:
            return np.argsort(self._make.rng.random(shape), letters.index(indexed))
        size = self._lengths[indexed]
        indices = self._make.indices(size, *shape)
        indices.flat[-1] = size - 1
        return indices
