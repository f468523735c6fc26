"""Match many globs against many names, in time that grows with their sum rather than their product."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

_KEY_LENGTH = 6


def matches(name: str, glob: str) -> bool:
    """Only * and ? are special. fnmatch never goes back over a star that it has passed."""
    return fnmatchcase(name, glob.replace("[", "[[]"))


def is_glob(text: str) -> bool:
    return "*" in text or "?" in text


class GlobIndex:
    """Each glob is filed under a piece of its own text that few others have, and a name must contain."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._filed: dict[str, list[tuple[str, list[str]]]] = defaultdict(list)
        for glob in dict.fromkeys(globs):
            literals = [*filter(None, re.split(r"[*?]+", glob))]
            keys = [key for literal in literals for key in _pieces(literal, min(len(literal), _KEY_LENGTH))]
            key = min(keys, key=lambda key: (len(self._filed.get(key, ())), -len(key)), default="")
            self._filed[key].append((glob, literals))
        self._lengths = {len(key) for key in self._filed}

    def matching(self, name: str) -> list[str]:
        keys = {key for length in self._lengths for key in _pieces(name, length)} & self._filed.keys()
        return [
            glob
            for key in keys
            for glob, literals in self._filed[key]
            if all(map(name.__contains__, literals)) and matches(name, glob)
        ]


def _pieces(text: str, length: int) -> list[str]:
    return [text[start : start + length] for start in range(len(text) - length + 1)]
